"""The kernels for a CPU: numba, vectorised and threaded. Arithmetic is float32 whatever the stored type."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from kvtui.backends import reference
from kvtui.backends.cpu import dense, linear, live, native, step, strongest, tiled
from kvtui.backends.cpu import digest as digesting
from kvtui.backends.cpu.native import prepare as prepare
from kvtui.backends.cpu.native import prepare_tail as prepare_tail
from kvtui.backends.cpu.packed import fused_moe as fused_moe
from kvtui.backends.cpu.packed import look_up_packed as look_up_packed
from kvtui.backends.cpu.packed import multiply as multiply
from kvtui.backends.cpu.packed import times_rows
from kvtui.backends.cpu.team import Program
from kvtui.backends.digest import Digest
from kvtui.backends.partial import Partial, Picks, empty_partial
from kvtui.messages import METRICS, STRONGEST

SEARCH = "numba 4-bit scan"
TAIL = "every value weighed"
TOP_N = "torch.topk"
add_tail = reference.add_tail

_AS_INTEGERS = {torch.bfloat16: torch.int16, torch.float16: torch.uint16}
MANY_TOKENS = 32  # from here on, the tiled kernels earn back their widening and transposing
_SCORES_AT_ONCE = 2**24


def dense_name(dtype: torch.dtype) -> str:
    return "numba"


def as_array(tensor: Tensor) -> np.ndarray:
    return tensor.view(_AS_INTEGERS.get(tensor.dtype, tensor.dtype)).numpy()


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
    given = _rows(query, len(keys)), scale, as_array(keys), as_array(values)
    if query.shape[1] >= MANY_TOKENS:
        return _partial(query, *tiled.attend(*given, np.full(given[0].shape[1], count), query.shape[1]))
    return _partial(query, *dense.attend(*given, count, numba.get_num_threads()))


def attend_causal(query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Partial:
    given = _rows(query, len(keys)), scale, as_array(keys), as_array(values)
    return _partial(query, *tiled.attend(*given, np.arange(given[0].shape[1]) % query.shape[1] + 1, query.shape[1]))


def decode_attention(
    query: Tensor,
    new: tuple[Tensor, Tensor],
    rows: tuple[Tensor, Tensor],
    count: Tensor,
    scale: float,
    find_context: Callable[[], Partial],
) -> tuple[Tensor, Partial, Partial]:
    context = find_context()
    query, keys, values, *found = (each.float().contiguous() for each in (query, *new, *context[:2]))
    out, own = torch.empty(query.shape), Partial(torch.empty(query.shape), torch.empty(query.shape[:2]))
    work = live.workspace(len(query), query.shape[2], int(count) + 1)
    Program(live.phases((query, keys, values), rows, count, scale, Partial(found[0], found[1]), own, out, work))()
    return out, context, own


def normalise(x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    rows = floats(x)
    return torch.from_numpy(step.normalise(rows.reshape(-1, rows.shape[-1]), gain.numpy(), epsilon).reshape(rows.shape))


class _Tracker:
    def __init__(self, layers: int, heads: int, n: int, opening: int) -> None:
        sizes = ((n, np.int64), (n, np.float32), (opening, np.float32))
        self._tracked = tuple(np.empty((layers, heads, size), dtype) for size, dtype in sizes)
        self._seen = [0] * layers

    def attend(self, layer: int, query: Tensor, keys: Tensor, values: Tensor, scale: float, length: int) -> Partial:
        shape = query.shape
        if shape[1] > 1:
            self.attend(layer, query[:, -1:], keys, values, scale, length)
            return attend(query, keys, values, scale, length)
        rows, start = floats(query), self._seen[layer]
        out, lse = strongest.attend(
            rows, scale, as_array(keys), as_array(values), length, numba.get_num_threads(), layer, start, *self._tracked
        )
        self._seen[layer] += length
        return Partial(torch.from_numpy(out), torch.from_numpy(lse))

    def result(self) -> tuple[Picks, Tensor]:
        positions, scores, opening = map(torch.from_numpy, self._tracked)
        return Picks(positions, scores), opening


tracker = _Tracker


def likeliest(logits: Tensor, token: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    share, tokens, shares = digesting.likeliest(logits.float().contiguous().numpy(), int(token), count)
    return torch.from_numpy(share), torch.from_numpy(tokens), torch.from_numpy(shares)


def digest(picks: Picks, context: Tensor, live: Tensor, previous: Tensor, text_start: int, position: Tensor) -> Digest:
    size = *context.shape, min(STRONGEST, picks.scores.shape[-1])
    into = np.empty((len(METRICS), *context.shape), np.float32), np.empty(size, np.int32), np.empty(size, np.uint8)
    arrays = [part.contiguous().numpy() for part in (*picks, context, live, previous)]
    digesting.digest(tuple(arrays), text_start, int(position), into)
    return Digest(*map(torch.from_numpy, into))


def top_n(query: Tensor, keys: Tensor, values: Tensor, n: int, scale: float) -> Partial:
    keys, n = keys.float(), min(n, keys.shape[1])
    chunks = query.split(max(1, _SCORES_AT_ONCE // (len(query) * keys.shape[1])), dim=1)
    scores, positions = zip(
        *(reference.scores(chunk, keys, scale).topk(n, sorted=False) for chunk in chunks), strict=True
    )
    return reference.attend_picks(Picks(torch.cat(positions, 1), torch.cat(scores, 1)), values)


def search(query: Tensor, sketch: Any, keys: Tensor, values: Tensor, n: int, scale: float, tail: Any) -> Partial:
    query, rows, n = query.float().contiguous(), query.shape[:2], min(n, keys.shape[1])
    picks = Picks(torch.empty(*rows, n, dtype=torch.int64), torch.empty(*rows, n))
    found = Partial(torch.empty(query.shape), torch.empty(rows), picks, torch.empty(rows))
    Program(native.phases(found, query, sketch, keys, values, n, scale, tail))()
    return found if isinstance(tail, native.Interleaved) else found._replace(read=None)


def apply_linear(x: Tensor, weight: np.ndarray) -> Tensor:
    """float32 x [..., dim] times weight [rows, dim]. rows is even, and dim a multiple of 32."""
    (rows, dim), array = weight.shape, x.numpy()
    tokens, shape = array.size // dim, (*array.shape[:-1], rows)
    if tokens == 1:
        out: np.ndarray = np.empty(rows, np.float32)
        linear.times_vector(weight, array.ravel(), out)
        return torch.from_numpy(out.reshape(shape))
    flat = x.reshape(tokens, dim)
    if tokens >= MANY_TOKENS:
        return torch.from_numpy(times_rows(flat.contiguous().numpy(), weight).reshape(shape))
    quads = (pad(flat, (0, 0, 0, -tokens % linear.QUAD)) if tokens % linear.QUAD else flat).contiguous().numpy()
    out = np.empty((len(quads) // linear.QUAD, rows, linear.QUAD), np.float32)
    linear.times_quads(weight, quads, out)
    out = out.swapaxes(1, 2).reshape(-1, rows)
    return torch.from_numpy(np.ascontiguousarray(out[:tokens]).reshape(shape))
