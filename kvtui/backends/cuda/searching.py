"""`native`'s search on CUDA: which kernels run, and which of them beside each other."""

import functools

import torch
from torch import Tensor

from kvtui.backends.cuda.dense import merge_parts
from kvtui.backends.cuda.overlap import Branches
from kvtui.backends.cuda.row_cache import fetch
from kvtui.backends.cuda.rows import attend_candidates, attend_picks, score_rows
from kvtui.backends.cuda.scan import Scanned, best_positions, scan
from kvtui.backends.cuda.select import FAN, largest_in_blocks
from kvtui.backends.cuda.tailm import add_tail
from kvtui.backends.cuda.tailq import SampledValues, merge_tail, sample_tail
from kvtui.backends.partial import Partial, Picks
from kvtui.backends.reference import Tail
from kvtui.backends.sketch import FIRST_KEYS, TAIL_SAMPLES, Sketch, candidate_count

_SCORES_AT_ONCE = 2**26
_MIN_ROWS = 16  # of a matrix product: fewer take as long
_MAX_PARTS, _PART_BYTES = 4, 2**25  # of a layer's codes


def in_chunks(query: Tensor, kv_heads: int, held: int) -> tuple[Tensor, ...]:
    """A few queries at a time, as each head's takes `held` scores, which can come to 64 MB a query."""
    return query.split(max(1, _MIN_ROWS * kv_heads // len(query), _SCORES_AT_ONCE // (len(query) * held)), dim=1)


def _joined(parts: list[Partial], dim: int) -> Partial:
    if len(parts) == 1 or parts[0].picks is None:
        return parts[0]
    out, lse, picks, read = zip(*parts, strict=True)
    joined = Picks(*(torch.cat(each, dim) for each in zip(*picks, strict=True)))
    return Partial(torch.cat(out, dim), torch.cat(lse, dim), joined, None if read[0] is None else torch.cat(read, dim))


def _parts(query: Tensor, codes: Tensor, tail: Tail | SampledValues | None) -> int:
    """Rows from RAM take about as long as a long scan, so some heads' are fetched while the next are scanned."""
    if query.shape[1] > 1 or not isinstance(tail, SampledValues) or tail.row_cache is None:
        return 1
    most = max(1, min(_MAX_PARTS, codes.nbytes // _PART_BYTES))
    return max(count for count in range(1, most + 1) if len(codes) % count == 0)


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
    parts = _parts(query, scanning.codes, tail)

    def after_scan(part: int, query: Tensor, scanned: Scanned) -> Partial:
        if stages == 1:
            return Partial(query, query)
        own = slice(part * kv_heads // parts, (part + 1) * kv_heads // parts)
        in_sketch = candidates = best_positions(scanned, Sketch(*(each[own] for each in scanning)), with_ends, count)
        if not with_ends:
            candidates = (in_sketch - FIRST_KEYS).clamp_(0, length - 1)
        if stages == 2:
            return Partial(query, query)
        if not isinstance(tail, SampledValues):
            picks = largest_in_blocks(score_rows(query, keys, candidates, scale), candidates, min(n, length))
            kept = attend_picks(query, picks, values)
            return add_tail(kept, query, tail, scale) if isinstance(tail, Tail) and stages == 4 else kept
        assert scanned.estimates is not None
        own_tail = tail.of_heads(own)

        def read() -> tuple[Tensor, Tensor, Picks]:
            rows, cache = (keys[own], values[own]), own_tail.row_cache
            if cache:
                fetch(cache, *rows, candidates)
            out, lse, scores = attend_candidates(query, *rows, candidates, scale, cache)
            return out, lse, largest_in_blocks(scores, candidates, min(n, length))

        with Branches(query.device) as branches:
            out, lse, picks = branches.fork(_MAX_PARTS + part, read)
            sampled = sample_tail(scanned.estimates, in_sketch, own_tail) if stages == 4 else None
        found = merge_tail(out, lse, sampled, scanned, own_tail) if sampled else merge_parts(out, lse)
        return found._replace(picks=picks)

    def chunk_partial(query: Tensor) -> Partial:
        found = []
        with Branches(query.device) as branches:
            for part, scanned in enumerate(scan(query, scanning, scale, with_ends, is_sampled, parts)):
                work = functools.partial(after_scan, part, query.chunk(parts)[part], scanned)
                found.append(work() if part == parts - 1 else branches.fork(part, work))
        return _joined(found, 0)

    held = (length + 4 * TAIL_SAMPLES if is_sampled else length // FAN) + count * FAN
    return _joined([chunk_partial(chunk) for chunk in in_chunks(query, kv_heads, held)], 1)
