"""`native`'s search on CUDA: which kernels run, and which of them beside each other."""

from torch import Tensor

from kvtui.backends.cuda.dense import merge_parts
from kvtui.backends.cuda.overlap import meanwhile
from kvtui.backends.cuda.row_cache import fetch
from kvtui.backends.cuda.rows import attend_candidates, attend_picks, score_rows
from kvtui.backends.cuda.scan import best_positions, scan
from kvtui.backends.cuda.select import FAN, largest_in_blocks
from kvtui.backends.cuda.tailm import add_tail
from kvtui.backends.cuda.tailq import SampledValues, merge_tail, sample_tail
from kvtui.backends.partial import LiveLse, Partial, Picks, join_queries
from kvtui.backends.reference import Tail
from kvtui.backends.sketch import FIRST_KEYS, TAIL_SAMPLES, Rule, Sketch, candidate_count

_SCORES_AT_ONCE = 2**26
_MIN_ROWS = 16  # of a matrix product: fewer take as long


def in_chunks(query: Tensor, kv_heads: int, held: int) -> tuple[Tensor, ...]:
    """A few queries at a time, as each head's takes `held` scores, which can come to 64 MB a query."""
    return query.split(max(1, _MIN_ROWS * kv_heads // len(query), _SCORES_AT_ONCE // (len(query) * held)), dim=1)


def search(
    query: Tensor,
    sketch: tuple[Sketch, bool],
    keys: Tensor,
    values: Tensor,
    n: int,
    scale: float,
    tail: Tail | SampledValues | None,
    rule: Rule | None = None,
    live: LiveLse | None = None,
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

        def read() -> tuple[Tensor, Tensor, Picks]:
            if cache:
                fetch(cache, keys, values, candidates)
            out, lse, scores = attend_candidates(query, keys, values, candidates, scale, cache)
            return out, lse, largest_in_blocks(scores, candidates, min(n, length))

        with meanwhile(read, query.device) as (out, lse, picks):
            sampled = sample_tail(scanned.estimates, in_sketch, tail) if stages == 4 else None
        found = merge_tail(out, lse, sampled, scanned, tail) if sampled else merge_parts(out, lse)
        return found._replace(picks=picks)

    held = (length + 4 * TAIL_SAMPLES if is_sampled else length // FAN) + count * FAN
    return join_queries([chunk_partial(chunk) for chunk in in_chunks(query, kv_heads, held)])
