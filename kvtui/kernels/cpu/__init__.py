"""The kernels for a CPU: numba, vectorised and threaded. Arithmetic is float32 whatever the stored type."""

import functools

import numba
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from kvtui.kernels import reference
from kvtui.kernels.cpu import dense, linear, scan, strongest
from kvtui.kernels.cpu import digest as digesting
from kvtui.kernels.cpu import search as searching
from kvtui.kernels.digest import Digest
from kvtui.kernels.packing import unpack
from kvtui.kernels.partial import Partial, Picks, by_group, empty_partial, merge
from kvtui.kernels.reference import Tail
from kvtui.kernels.sketch import FIRST_KEYS, LAST_KEYS, Sketch
from kvtui.messages import METRICS, STRONGEST

SEARCH = "numba 4-bit scan"
TOP_N = "torch.topk"
add_tail = reference.add_tail

_STAND_INS = {torch.bfloat16: torch.int16, torch.float16: torch.uint16}
_NO_TAIL = tuple(np.empty((0,) * rank, np.float32) for rank in (2, 3, 3, 1))
_MANY_TOKENS = 96  # from here on, widening to float32 for BLAS pays
_SCORES_AT_ONCE = 2**24
_KEYS_AT_ONCE = 4096
_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


def dense_name(dtype: torch.dtype) -> str:
    return "numba + SDPA"


def as_array(tensor: Tensor) -> np.ndarray:
    return tensor.view(_STAND_INS.get(tensor.dtype, tensor.dtype)).numpy()


@functools.cache
def _threads() -> int:
    """As many as torch uses, which is the physical cores. numba's default counts hyper-threads."""
    return min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)


def use_torch_thread_count() -> None:
    """numba's setting is per thread: call this on the one that runs the kernels."""
    numba.set_num_threads(_threads())


def _sdpa(query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Partial:
    # A group's heads go as rows, which is several times faster than `enable_gqa`.
    rows, dim = by_group(query, len(keys)).float(), query.shape[-1]
    out, lse = _flash(rows[None], unpack(keys, dim)[None], unpack(values, dim)[None], scale=scale)
    return Partial(out.reshape(query.shape), lse.reshape(query.shape[:2]))


def attend(query: Tensor, keys: Tensor, values: Tensor, scale: float, length: int | Tensor | None = None) -> Partial:
    count = keys.shape[1] if length is None else int(length)
    if count == 0:  # torch's operator would kill the process
        return empty_partial(query)
    shape = query.shape
    if shape[1] >= _MANY_TOKENS:
        blocks = (rows[:, :count].split(_KEYS_AT_ONCE, dim=1) for rows in (keys, values))
        return functools.reduce(merge, (_sdpa(query, k, v, scale) for k, v in zip(*blocks, strict=True)))
    rows = np.ascontiguousarray(query.float().numpy()).reshape(len(keys), -1, shape[2])
    out, lse = dense.attend(rows, scale, as_array(keys), as_array(values), count, _threads())
    return Partial(torch.from_numpy(out.reshape(shape)), torch.from_numpy(lse.reshape(shape[:2])))


def attend_causal(query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Partial:
    keys, values = (rows.float().repeat_interleave(len(query) // len(rows), dim=0)[None] for rows in (keys, values))
    out, lse = _flash(query.float()[None], keys, values, is_causal=True, scale=scale)
    return Partial(out[0], lse[0])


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
        rows, start = np.ascontiguousarray(query.float().numpy()), self._seen[layer]
        out, lse = strongest.attend(
            rows, scale, as_array(keys), as_array(values), length, _threads(), layer, start, *self._tracked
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


def prepare(sketch: Sketch) -> tuple[np.ndarray, ...]:
    """Interleave the codes of each sixteen keys. The ends and the padding get a scale of nan, so no scan picks them."""
    kv_heads, length, size = sketch.codes.shape
    padding = -length % scan.SPAN
    words = pad(sketch.codes, (0, 0, 0, padding)).view(torch.int16).view(kv_heads, -1, scan.TILE, size // 2)
    scales = pad(sketch.scales, (0, padding)).clone()
    scales[:, :FIRST_KEYS] = scales[:, max(0, length - LAST_KEYS) :] = torch.nan
    return tuple(part.contiguous().numpy() for part in (words.mT, scales, sketch.query_map))


@functools.lru_cache(maxsize=1)
def _scratch(kv_heads: int, group: int, keys: int) -> tuple[np.ndarray, ...]:
    """Scores, their maxima and positions. Kept between calls, because fresh pages cost as much as the scan."""
    rows = (kv_heads, group + -group % linear.QUAD)
    return (
        np.empty((*rows, keys), np.float32),
        np.empty((*rows, keys // 16), np.float32),
        np.empty((*rows, keys), np.int64),
    )


def search(
    query: Tensor, sketch: tuple[np.ndarray, ...], keys: Tensor, values: Tensor, n: int, scale: float, tail: Tail | None
) -> Partial:
    kv_heads, length, _ = keys.shape
    scratch = _scratch(kv_heads, len(query) // kv_heads, sketch[1].shape[1])
    arrays = _NO_TAIL if tail is None else tuple(part.numpy() for part in tail)
    rows = np.ascontiguousarray(query.float().numpy())
    found = searching.search(
        rows, scale, sketch, as_array(keys), as_array(values), min(n, length), arrays, scratch, _threads()
    )
    out, lse, positions, scores = map(torch.from_numpy, found)
    return Partial(out, lse, Picks(positions, scores))


def apply_linear(x: Tensor, weight: Tensor, array: np.ndarray) -> Tensor:
    """float32 x [..., dim] times weight [rows, dim], which `array` views. rows is even, and dim a multiple of 32."""
    rows, dim = array.shape
    tokens = x.numel() // dim
    if tokens >= _MANY_TOKENS:
        return torch.cat([x @ block.float().T for block in weight.split(8192)], dim=-1)
    if tokens == 1:
        out = np.empty(rows, np.float32)
        linear.times_vector(array, x.numpy().ravel(), out)
    else:
        quads = pad(x.reshape(tokens, dim), (0, 0, 0, -tokens % linear.QUAD)).contiguous().numpy()
        out = np.empty((len(quads) // linear.QUAD, rows, linear.QUAD), np.float32)
        linear.times_quads(array, quads, out)
        out = np.ascontiguousarray(out.swapaxes(1, 2)).reshape(-1, rows)[:tokens]
    return torch.from_numpy(out.reshape(*x.shape[:-1], rows))
