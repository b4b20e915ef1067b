"""The kernels for a CPU: numba, vectorised and threaded. Arithmetic is float32 whatever the stored type."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from kvtui.backends import reference
from kvtui.backends.cpu import attention, digesting, flash_decode, flash_prefill, layer, searching, strongest
from kvtui.backends.cpu.digesting import digest as digest
from kvtui.backends.cpu.linear import MANY_TOKENS
from kvtui.backends.cpu.linear import fused_moe as fused_moe
from kvtui.backends.cpu.linear import look_up_packed as look_up_packed
from kvtui.backends.cpu.linear import multiply as multiply
from kvtui.backends.cpu.searching import prepare as prepare
from kvtui.backends.cpu.searching import prepare_tail as prepare_tail
from kvtui.backends.cpu.threads import Program
from kvtui.backends.kv import KV
from kvtui.backends.partial import LiveLse, Partial, Picks, empty_partial
from kvtui.backends.sketch import Rule

SEARCH = "numba 4-bit scan"
TAIL = "every value weighed"
TOP_N = "torch.topk"
add_tail = reference.add_tail
_SCORES_AT_ONCE = 2**24


def dense_name(dtype: torch.dtype) -> str:
    return "numba"


def use_threads(count: int) -> None:
    """numba's setting is per thread: call this on the one that runs the kernels."""
    numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(count)  # in starting, numba has set OpenMP's count to its own, with hyper-threads


def floats(tensor: Tensor) -> np.ndarray:
    return np.ascontiguousarray(tensor.float().numpy())


def _rows(query: Tensor, kv_heads: int) -> np.ndarray:
    return floats(query).reshape(kv_heads, -1, query.shape[2])


def _partial(query: Tensor, out: np.ndarray, lse: np.ndarray) -> Partial:
    return Partial(torch.from_numpy(out.reshape(query.shape)), torch.from_numpy(lse.reshape(query.shape[:2])))


def attend(query: Tensor, keys: Tensor, values: Tensor, scale: float, length: int | Tensor | None = None) -> Partial:
    count = keys.shape[1] if length is None else int(length)
    if count == 0:
        return empty_partial(query)
    given = _rows(query, len(keys)), scale, keys, values
    if query.shape[1] >= MANY_TOKENS:
        return _partial(query, *flash_prefill.attend(*given, np.full(given[0].shape[1], count), query.shape[1]))
    return _partial(query, *flash_decode.attend(*given, count))


def attend_causal(query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Partial:
    given = _rows(query, len(keys)), scale, keys, values
    return _partial(
        query, *flash_prefill.attend(*given, np.arange(given[0].shape[1]) % query.shape[1] + 1, query.shape[1])
    )


def attend_live(
    query: Tensor,
    new: tuple[Tensor, Tensor],
    spans: list[tuple[KV, int, int]],
    scale: float,
    sinks: Tensor | None = None,
    window: int = 0,
) -> Partial:
    """Store a pass's K and V, and attend causally. A span is a slot's rows, its first token's index, and its length.

    Index i lies in row i % rows, so a ring must hold the window and the span.
    """
    places = [
        (rows.keys.data_ptr(), rows.values.data_ptr(), rows.tokens, index)
        for rows, first, count in spans
        for index in range(first, first + count)
    ]
    query, keys, values = (each.float().contiguous() for each in (query, *new))
    live, dtype = Partial(torch.empty(query.shape), torch.empty(query.shape[:2])), spans[0][0].keys.dtype
    work = attention.workspace(*query.shape)
    Program(attention.phases((query, keys, values), np.array(places), dtype, scale, live, work, sinks, window))()
    return live


def merge_live(live: Partial, context: Partial) -> Tensor:
    """The output [heads, tokens, dim], rounded as in a compiled step."""
    heads, tokens, dim = live.out.shape
    found, out = Partial(context.out.float().contiguous(), context.lse.contiguous()), torch.empty(tokens, heads, dim)
    Program([attention.merging(live, found, out)])()
    return out.transpose(0, 1)


def decode_attention(
    query: Tensor,
    new: tuple[Tensor, Tensor],
    spans: list[tuple[KV, int, int]],
    scale: float,
    find_context: Callable[[LiveLse], Partial] | None,
    sink: Tensor | None = None,
    window: int = 0,
) -> tuple[Tensor, Partial | None, Partial]:
    live = attend_live(query, new, spans, scale, sink, window)
    if find_context is None:
        return live.out, None, live
    context = find_context(lambda: live.lse)
    return merge_live(live, context), context, live


def normalise(x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    rows = floats(x)
    return torch.from_numpy(
        layer.normalise_rows(rows.reshape(-1, rows.shape[-1]), gain.numpy(), epsilon).reshape(rows.shape)
    )


class _Tracker:
    def __init__(self, layers: int, heads: int, n: int, opening: int, queries: int = 1) -> None:
        sizes = ((n, np.int64), (n, np.float32), (opening, np.float32))
        self._tracked = tuple(np.empty((layers, heads * queries, size), dtype) for size, dtype in sizes)
        self._seen, self._queries = [0] * layers, queries

    def attend(self, layer: int, query: Tensor, keys: Tensor, values: Tensor, scale: float, length: int) -> Partial:
        if query.shape[1] > self._queries:
            self.attend(layer, query[:, -self._queries :], keys, values, scale, length)
            return attend(query, keys, values, scale, length)
        rows, tracked = _rows(query, len(keys)), [each[layer] for each in self._tracked]
        found = strongest.attend(rows, scale, keys, values, length, self._seen[layer], tracked)
        self._seen[layer] += length
        return _partial(query, *found)

    def result(self) -> tuple[Picks, Tensor]:
        positions, scores, opening = map(torch.from_numpy, self._tracked)
        return Picks(positions, scores), opening


tracker = _Tracker


def likeliest(logits: Tensor, token: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    share, tokens, shares = digesting.likeliest(logits.float().contiguous().numpy(), int(token), count)
    return torch.from_numpy(share), torch.from_numpy(tokens), torch.from_numpy(shares)


def top_n(query: Tensor, keys: Tensor, values: Tensor, n: int, scale: float) -> Partial:
    keys, n = keys.float(), min(n, keys.shape[1])
    chunks = query.split(max(1, _SCORES_AT_ONCE // (len(query) * keys.shape[1])), dim=1)
    scores, positions = zip(
        *(reference.scores(chunk, keys, scale).topk(n, sorted=False) for chunk in chunks), strict=True
    )
    return reference.attend_picks(Picks(torch.cat(positions, 1), torch.cat(scores, 1)), values)


def search(
    query: Tensor,
    sketch: Any,
    keys: Tensor,
    values: Tensor,
    n: int,
    scale: float,
    tail: Any,
    rule: Rule | None = None,
    live: LiveLse | None = None,
) -> Partial:
    query, rows, n = query.float().contiguous(), query.shape[:2], min(n, keys.shape[1])
    picks = Picks(torch.empty(*rows, n, dtype=torch.int64), torch.empty(*rows, n)) if n else None
    found = Partial(torch.empty(query.shape), torch.empty(rows), picks, torch.empty(rows))
    if rule:
        found = found._replace(error=torch.empty(rows), rows=torch.empty(rows, dtype=torch.int32))
    beside = live().float().contiguous() if rule and live else None
    Program(searching.phases(found, query, sketch, keys, values, n, scale, tail, rule, beside))()
    return found if rule else found._replace(read=None)
