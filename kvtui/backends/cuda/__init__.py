"""The kernels for CUDA. None waits for the host, so each can be captured in a graph."""

from contextlib import nullcontext

import torch
from torch import Tensor

from kvtui.backends import reference
from kvtui.backends.cuda import dense, flash
from kvtui.backends.cuda.digesting import digest as digest
from kvtui.backends.cuda.layers import normalise as normalise
from kvtui.backends.cuda.newest import attend_newest as attend_newest
from kvtui.backends.cuda.overlap import meanwhile
from kvtui.backends.cuda.packed import look_up_packed as look_up_packed
from kvtui.backends.cuda.packed import mix as mix
from kvtui.backends.cuda.packed import multiply as multiply
from kvtui.backends.cuda.row_cache import fetch
from kvtui.backends.cuda.rows import attend_candidates, attend_picks, score_rows
from kvtui.backends.cuda.scan import best_positions, scan
from kvtui.backends.cuda.select import FAN, largest_in_blocks
from kvtui.backends.cuda.strongest import Tracker
from kvtui.backends.cuda.tailm import add_tail
from kvtui.backends.cuda.tailq import SampledValues, merge_tail, sample_tail
from kvtui.backends.digest import likeliest as likeliest
from kvtui.backends.memory import pinned_empty
from kvtui.backends.packing import bits_of
from kvtui.backends.partial import Partial, Picks, by_group, empty_partial
from kvtui.backends.reference import Tail
from kvtui.backends.sketch import FIRST_KEYS, TAIL_SAMPLES, Sketch, candidate_count

SEARCH = "Triton 4-bit scan"
TAIL = f"{TAIL_SAMPLES:,} values sampled"
TOP_N = "torch.topk + Triton"
_SCORES_AT_ONCE = 2**26
_MIN_ROWS = 16  # of a matrix product: fewer take as long


def dense_name(dtype: torch.dtype) -> str:
    return "Triton"


def attend(query: Tensor, keys: Tensor, values: Tensor, scale: float, length: int | Tensor | None = None) -> Partial:
    length = keys.shape[1] if length is None else length
    if isinstance(length, int) and length == 0:
        return empty_partial(query)
    if isinstance(length, Tensor) or bits_of(keys) or query.shape[1] <= dense.EXACT_TOKENS:
        return dense.attend(query, keys, values, scale, length)
    rows = by_group(query, len(keys)).to(keys.dtype)
    found = flash.attend(rows, keys[:, :length], values[:, :length], scale)
    return Partial(found.out.reshape(query.shape), found.lse.reshape(query.shape[:2]))


def attend_causal(query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Partial:
    if query.shape[1] <= dense.EXACT_TOKENS:
        keys, values = keys.float(), values.float()
    keys, values = (rows.repeat_interleave(len(query) // len(rows), dim=0) for rows in (keys, values))
    return flash.attend_causal(query.to(keys.dtype), keys, values, scale)


def tracker(layers: int, heads: int, n: int, opening: int) -> Tracker:
    return Tracker(layers, n, opening, attend)


def _in_chunks(query: Tensor, kv_heads: int, held: int) -> tuple[Tensor, ...]:
    """A few queries at a time, as each head's takes `held` scores, which can come to 64 MB a query."""
    return query.split(max(1, _MIN_ROWS * kv_heads // len(query), _SCORES_AT_ONCE // (len(query) * held)), dim=1)


def _joined(parts: list[Partial]) -> Partial:
    if len(parts) == 1:
        return parts[0]
    out, lse, picks, read = zip(*parts, strict=True)
    joined_picks = Picks(*(torch.cat(each, 1) for each in zip(*picks, strict=True)))
    return Partial(torch.cat(out, 1), torch.cat(lse, 1), joined_picks, None if read[0] is None else torch.cat(read, 1))


def top_n(query: Tensor, keys: Tensor, values: Tensor, n: int, scale: float) -> Partial:
    def exact(chunk: Tensor) -> Tensor:
        if keys.dtype == torch.float32:
            return reference.scores(chunk, keys, scale)
        rows = by_group(chunk, len(keys)).to(keys.dtype)
        return torch.bmm(rows, keys.mT, out_dtype=torch.float32).view(*chunk.shape[:2], -1)

    chunks = _in_chunks(query, *keys.shape[:2])
    positions = torch.cat([exact(chunk).topk(min(n, keys.shape[1])).indices for chunk in chunks], dim=1)
    return attend_picks(query, Picks(positions, score_rows(query, keys, positions, scale)), values)


def prepare(keys: Sketch, with_ends: bool) -> tuple[Sketch, bool]:
    return keys.to(keys.unmap.device), with_ends


def prepare_tail(values: Sketch, in_ram: bool) -> SampledValues:
    values = values.to(values.unmap.device)
    codes = pinned_empty(values.codes.shape, torch.uint8).copy_(values.codes) if in_ram else values.codes
    return SampledValues(values._replace(codes=codes))


def search(
    query: Tensor,
    sketch: tuple[Sketch, bool],
    keys: Tensor,
    values: Tensor,
    n: int,
    scale: float,
    tail: Tail | SampledValues | None,
    stages: int = 4,
) -> Partial:
    """Fewer `stages` (scan, select, gather, tail) are for timing: the result is then not filled in."""
    (scanning, with_ends), (kv_heads, length, _) = sketch, keys.shape
    count, is_sampled = candidate_count(n, length, with_ends), isinstance(tail, SampledValues)

    def chunk_partial(query: Tensor) -> Partial:
        scanned = scan(query, scanning, scale, with_ends, is_sampled)
        if stages == 1:
            return Partial(query, query)
        in_sketch = candidates = best_positions(scanned, scanning, with_ends, count)
        if not with_ends:
            candidates = (in_sketch - FIRST_KEYS).clamp_(0, length - 1)
        if stages == 2:
            return Partial(query, query)
        if not isinstance(tail, SampledValues):
            picks = largest_in_blocks(score_rows(query, keys, candidates, scale), candidates, min(n, length))
            kept = attend_picks(query, picks, values)
            return add_tail(kept, query, tail, scale) if isinstance(tail, Tail) and stages == 4 else kept
        assert scanned.estimates is not None
        cache = tail.row_cache
        with meanwhile(lambda: fetch(cache, keys, values, candidates), query.device) if cache else nullcontext():
            sampled = sample_tail(scanned.estimates, in_sketch, tail) if stages == 4 else None
        out, lse, scores = attend_candidates(query, keys, values, candidates, scale, cache)
        picks = largest_in_blocks(scores, candidates, min(n, length))
        found = merge_tail(out, lse, sampled, scanned, tail) if sampled else dense.merge_parts(out, lse)
        return found._replace(picks=picks)

    held = (length + 4 * TAIL_SAMPLES if is_sampled else length // FAN) + count * FAN
    return _joined([chunk_partial(chunk) for chunk in _in_chunks(query, kv_heads, held)])
