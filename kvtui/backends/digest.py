"""Reduces one step's picks in all layers to the metrics and top picks of a `Step`, without a host sync."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from kvtui.backends.partial import Picks
from kvtui.messages.steps import METRICS, NO_WEIGHT, STRONGEST, WEIGHT_CODES_PER_HALVING

TEXT, SINK, KEPT, TAIL, ENTROPY, DISTANCE, NEW = map(
    METRICS.index, ("text", "sink", "kept", "tail", "entropy", "distance", "new")
)
CODES_PER_NAT = WEIGHT_CODES_PER_HALVING / math.log(2)
UNKNOWN = -1  # in place of the previous step's picks


class Digest(NamedTuple):
    metrics: Tensor  # float32 [METRICS, layers, heads]; all of the context's mass beyond the picks counts as tail
    positions: Tensor  # int32 [layers, heads, up to STRONGEST], strongest first; 0 where there is no weight
    weights: Tensor  # uint8 codes


def likeliest(logits: Tensor, token: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    odds = (logits.float() - logits.max()).exp_()  # `softmax` on CUDA gives a whole row to one block of threads
    shares = odds.div_(odds.sum())
    best = shares.topk(count)
    return shares.gather(0, token), best.indices, best.values


def _share_of_new(positions: Tensor, previous: Tensor) -> Tensor:
    known = previous.sort().values
    nearest = known.gather(-1, torch.searchsorted(known, positions).clamp_(max=known.shape[-1] - 1))
    return (nearest != positions).float().mean(-1).masked_fill_(known[..., -1] == UNKNOWN, math.nan)


def digest(picks: Picks, context: Tensor, live: Tensor, previous: Tensor, text_start: int, position: Tensor) -> Digest:
    """Picks and `previous` positions are [layers, heads, n], the two lse [layers, heads], and `position` [layers]."""
    positions, scores = picks
    total, in_opening = torch.logaddexp(context, live), positions < text_start
    among_picks, of_context = scores.softmax(-1), (context - total).exp()
    among_text = among_picks.masked_fill(in_opening, 0.0)
    kept, text = (scores - context[..., None]).exp().sum(-1).clamp_(max=1.0), among_text.sum(-1)
    metrics = {
        TEXT: of_context * kept * text,
        SINK: of_context * kept * (among_picks - among_text).sum(-1),
        KEPT: kept,
        TAIL: of_context * (1 - kept),
        ENTROPY: -(among_picks * among_picks.clamp(min=1e-30).log2()).sum(-1),
        DISTANCE: ((among_text * (position.view(-1, 1, 1) - positions)).sum(-1) / text).log2(),
        NEW: _share_of_new(positions, previous),
    }
    best, slots = scores.masked_fill(in_opening, -math.inf).topk(min(STRONGEST, scores.shape[-1]))
    codes = ((total[..., None] - best) * CODES_PER_NAT).nan_to_num_(NO_WEIGHT).round_().clamp_(0, NO_WEIGHT)
    strongest = positions.gather(-1, slots).masked_fill_(codes == NO_WEIGHT, 0)
    return Digest(torch.stack([metrics[index] for index in sorted(metrics)]), strongest.int(), codes.to(torch.uint8))
