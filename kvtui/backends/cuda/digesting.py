"""`kernels.digest` in one Triton kernel: as seventy torch operators it takes a thirtieth of a step."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvtui.backends import digest as reference
from kvtui.backends.digest import CODES_PER_NAT, DISTANCE, ENTROPY, KEPT, NEW, SINK, TAIL, TEXT, UNKNOWN, Digest
from kvtui.backends.partial import Picks
from kvtui.messages import METRICS, NO_WEIGHT, STRONGEST

_MOST_PICKS = 256  # it compares every pair, so beyond this sorting is quicker
_AT_ONCE = 32


@triton.jit(do_not_specialize=["text_start"])
def _digest(
    positions: tl.tensor, scores: tl.tensor, context: tl.tensor, live: tl.tensor, previous: tl.tensor,
    position: tl.tensor, text: tl.tensor, sink: tl.tensor, kept: tl.tensor, tail: tl.tensor, entropy: tl.tensor,
    distance: tl.tensor, new: tl.tensor, strongest: tl.tensor, weights: tl.tensor, text_start: tl.tensor,
    n: tl.tensor, shown: tl.tensor, HEADS: tl.constexpr, N: tl.constexpr, AT_ONCE: tl.constexpr,
    CODES_PER_NAT: tl.constexpr, NO_WEIGHT: tl.constexpr, UNKNOWN: tl.constexpr,
) -> None:  # fmt: skip
    head, pick = tl.program_id(0), tl.arange(0, N)
    positions, scores, previous = positions + head * n, scores + head * n, previous + head * n
    place = tl.load(positions + pick, mask=pick < n, other=0).to(tl.int32)
    score = tl.load(scores + pick, mask=pick < n, other=float("-inf"))
    context_lse, live_lse = tl.load(context + head), tl.load(live + head)
    total = tl.maximum(context_lse, live_lse) + tl.log(1 + tl.exp(-tl.abs(context_lse - live_lse)))
    odds = tl.exp(score - tl.max(score, 0))
    among_picks, of_context = odds / tl.sum(odds, 0), tl.exp(context_lse - total)
    among_text = tl.where(place < text_start, 0.0, among_picks)
    share, in_text = tl.minimum(tl.sum(tl.exp(score - context_lse), 0), 1.0), tl.sum(among_text, 0)
    tl.store(text + head, of_context * share * in_text)
    tl.store(sink + head, of_context * share * tl.sum(among_picks - among_text, 0))
    tl.store(kept + head, share)
    tl.store(tail + head, of_context * (1 - share))
    tl.store(entropy + head, -tl.sum(among_picks * tl.log2(tl.maximum(among_picks, 1e-30)), 0))
    back = (tl.load(position + head // HEADS) - place).to(tl.float32)
    tl.store(distance + head, tl.log2(tl.sum(among_text * back, 0) / in_text))

    score = tl.where((place < text_start) | (score != score), float("-inf"), score)
    rank, repeats = tl.zeros([N], tl.int32), tl.zeros([N], tl.int32)
    for first in range(0, n, AT_ONCE):
        other = (first + tl.arange(0, AT_ONCE))[None, :]
        rival = tl.load(scores + other, mask=other < n, other=float("-inf"))
        in_opening = tl.load(positions + other, mask=other < n, other=0) < text_start
        rival = tl.where(in_opening | (rival != rival), float("-inf"), rival)
        ahead = (rival > score[:, None]) | ((rival == score[:, None]) & (other < pick[:, None]))
        rank += tl.sum(ahead.to(tl.int32), 1)
        repeats += tl.sum((tl.load(previous + other, mask=other < n, other=UNKNOWN) == place[:, None]).to(tl.int32), 1)
    fresh = tl.sum(((repeats == 0) & (pick < n)).to(tl.float32), 0) / n
    tl.store(new + head, tl.where(tl.load(previous) == UNKNOWN, float("nan"), fresh))
    code = tl.floor((total - score) * CODES_PER_NAT + 0.5)
    code = tl.where(code < NO_WEIGHT, tl.maximum(code, 0.0), NO_WEIGHT).to(tl.int32)
    wanted = (rank < shown) & (pick < n)
    tl.store(strongest + head * shown + rank, tl.where(code == NO_WEIGHT, 0, place), mask=wanted)
    tl.store(weights + head * shown + rank, code.to(tl.uint8), mask=wanted)


def digest(picks: Picks, context: Tensor, live: Tensor, previous: Tensor, text_start: int, position: Tensor) -> Digest:
    n = picks.scores.shape[-1]
    if n > _MOST_PICKS:
        return reference.digest(picks, context, live, previous, text_start, position)
    size = *context.shape, min(STRONGEST, n)
    metrics = context.new_empty(len(METRICS), *context.shape)
    found = Digest(metrics, context.new_empty(size, dtype=torch.int32), context.new_empty(size, dtype=torch.uint8))
    _digest[(context.numel(),)](
        *(part.contiguous() for part in (*picks, context, live, previous, position.expand(len(live)))),
        *(metrics[index] for index in (TEXT, SINK, KEPT, TAIL, ENTROPY, DISTANCE, NEW)), *found[1:], text_start, n,
        size[-1], size[1], max(_AT_ONCE, triton.next_power_of_2(n)), _AT_ONCE, CODES_PER_NAT, NO_WEIGHT, UNKNOWN,
    )  # fmt: skip
    return found
