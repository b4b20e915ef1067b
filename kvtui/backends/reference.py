"""Each kernel in plain torch: what the fast ones are tested against, and what runs where speed is not the point."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from kvtui.backends.partial import LiveLse, Partial, Picks, by_group, merge
from kvtui.backends.sketch import (
    BLOCK_ROWS,
    CODE_CENTRE,
    DOUBLINGS,
    FIRST_KEYS,
    LAST_KEYS,
    QUERY_LEVELS,
    ROUNDING_NOISE,
    Rule,
    Sketch,
    candidate_count,
    code_energy,
)


class Tail(NamedTuple):
    """One layer's tailM, in float32."""

    mean: Tensor  # [kv_heads, dim] of the keys
    covariance: Tensor  # [kv_heads, dim, dim]
    weights: Tensor  # [heads, dim + 1, dim]: a query's direction -> the mean value of the keys it drops
    log_mass: Tensor  # [heads]: ln N + ln alpha + ln strength; -inf switches a head off


def scores(query: Tensor, keys: Tensor, scale: float) -> Tensor:
    """[heads, queries, dim] and [kv_heads, keys, dim] -> float32 [heads, queries, keys]."""
    return ((by_group(query, len(keys)).float() * scale) @ keys.float().mT).view(*query.shape[:2], -1)


def gather(rows: Tensor, positions: Tensor) -> Tensor:
    """[kv_heads, keys, dim] at [heads, queries, n] -> float32 [heads, queries, n, dim]."""
    kv_head = torch.arange(len(positions), device=rows.device) // (len(positions) // len(rows))
    return rows[kv_head[:, None, None], positions].float()


def attend_picks(picks: Picks, values: Tensor) -> Partial:
    out = (picks.scores.softmax(-1)[..., None, :] @ gather(values, picks.positions)).squeeze(-2)
    return Partial(out, picks.scores.logsumexp(-1), picks)


def _residuals(sketch: Sketch) -> Tensor:
    """[kv_heads, rows, width]"""
    return (torch.cat([sketch.codes & 15, sketch.codes >> 4], -1).float() - CODE_CENTRE) * sketch.scales[..., None]


def rows_of(sketch: Sketch) -> Tensor:
    """What a sketch has kept of its rows, [kv_heads, rows, dim]."""
    means = sketch.means.repeat_interleave(BLOCK_ROWS, 1)[:, : sketch.codes.shape[1]]
    return _residuals(sketch) @ sketch.unmap.mT + means


def scan(query: Tensor, sketch: Sketch, scale: float) -> Tensor:
    """Every key's estimated score, [heads, queries, keys]. The mapped query is rounded to int8."""
    rows = by_group(query, len(sketch.codes)).float()
    mapped = rows @ sketch.unmap
    step = mapped.abs().amax(-1, keepdim=True).clamp(min=1e-20) / QUERY_LEVELS
    bias = (rows @ sketch.means.mT).repeat_interleave(BLOCK_ROWS, -1)[..., : sketch.codes.shape[1]]
    estimates = ((mapped / step).round() * step) @ _residuals(sketch).mT + bias
    return estimates.view(*query.shape[:2], -1) * scale


def search(
    query: Tensor,
    sketch: Sketch,
    keys: Tensor,
    values: Tensor,
    n: int,
    scale: float,
    tail: Sketch | None = None,
    rule: Rule | None = None,
    live: LiveLse | None = None,
    samples: int | None = None,
) -> Partial:
    """Attention over the n best candidates. With the values' sketch as `tail`, and a rule, it is over all keys.

    The keys that the rule chooses are then exact, and the others come from the sketches. The picks are the n strongest
    of the keys read and the n best estimates, and one that was not read keeps its estimate. If n is 0 there are none.
    """
    estimates, n = scan(query, sketch, scale), min(n, keys.shape[1])
    is_end = torch.zeros(keys.shape[1], dtype=torch.bool, device=query.device)
    is_end[:FIRST_KEYS] = is_end[-LAST_KEYS:] = True
    if tail is None:
        candidates = estimates.masked_fill(is_end, torch.inf).topk(candidate_count(n, keys.shape[1])).indices
        best = ((gather(keys, candidates) @ query.float()[..., None]).squeeze(-1) * scale).topk(n)
        return attend_picks(Picks(candidates.gather(-1, best.indices), best.values), values)
    assert rule is not None
    exact, middle = scores(query, keys, scale), estimates.masked_fill(is_end, -torch.inf)
    total = torch.where(is_end, exact, estimates).logsumexp(-1)
    is_read = is_end | chosen_by_weight(middle, torch.logaddexp(total, live()) if live else total, rule, len(keys))
    read, unread = exact.masked_fill(~is_read, -torch.inf), estimates.masked_fill(is_read, -torch.inf)
    kept = Partial((by_group(read.softmax(-1), len(keys)) @ values.float()).view(query.shape), read.logsumexp(-1))
    out, lse, *_ = merge(kept, quantised_tail(unread, tail, samples))
    best = torch.where(is_read, exact, middle.masked_fill(~_is_among_best(middle, n), -torch.inf)).topk(n)
    picks = Picks(best.indices, best.values) if n else None
    error = tail_error(query * scale, (unread - lse[..., None]).exp(), sketch, tail, samples)
    return Partial(out, lse, picks, kept.lse, error, is_read.sum(-1, dtype=torch.int32))


def _is_among_best(estimates: Tensor, n: int) -> Tensor:
    best = estimates.topk(min(n, estimates.shape[-1])).indices
    return torch.zeros_like(estimates, dtype=torch.bool).scatter_(-1, best, True)


def chosen_by_weight(estimates: Tensor, total: Tensor, rule: Rule, kv_heads: int) -> Tensor:
    """Which keys to read, from their estimates [heads, queries, keys] and the lse of each head's whole attention.

    A token's heads of one KV head pool their budgets, as they read the same rows. While they want more than that, the
    tolerance of them all is doubled. The keys left out join the tail, whose error then counts them.
    """
    shares = (estimates - total[..., None]).unflatten(0, (kv_heads, -1))  # logs, [kv_heads, group, queries, keys]
    bound = torch.full_like(shares[:, :1, :, :1], math.log(rule.tolerance))
    for _ in range(DOUBLINGS):
        bound += math.log(2) * ((shares > bound).sum((1, 3), keepdim=True) > shares.shape[1] * rule.budget)
    return (shares > bound).flatten(0, 1) | _is_among_best(estimates, rule.least)


def tail_error(scaled: Tensor, weights: Tensor, keys: Sketch, values: Sketch, samples: int | None = None) -> Tensor:
    """The expected squared error [heads, queries] from the tail's weights [heads, queries, keys] and scaled queries.

    Rounding errors are independent, so each key adds its squared weight times two variances: that of its rounded
    value, and that of its estimated score times the value's squared length. A row's scale gives both.
    """
    (kv_heads, dim, width), tail = values.unmap.shape, by_group(weights, len(values.codes))
    key_squares, value_squares = (each.scales.square()[:, None] for each in (keys, values))
    energy = width * code_energy(width)  # a row's squared length, over its scale's square
    of_score = (by_group(scaled, kv_heads).float() @ keys.unmap).square().sum(-1, keepdim=True) * key_squares
    error = ROUNDING_NOISE * (tail.square() * value_squares * (dim + energy * of_score)).sum(-1)
    if samples:
        # Evenly spaced samples draw a key a whole number of times, and once more with the chance of what is left.
        spacing = tail.sum(-1, keepdim=True).clamp(min=1e-30) / samples
        chance = (tail / spacing).frac()
        error += (spacing.square() * chance * (1 - chance) * value_squares).sum(-1) * energy
    return error.view(weights.shape[:2])


def quantised_tail(estimates: Tensor, values: Sketch, samples: int | None = None) -> Partial:
    """Attention by estimated scores over the values' sketch.

    With `samples`, the mass and the blocks' means are still those of all keys, but the rest of the values is read at
    evenly spaced points of that mass.
    """
    weights = read = by_group(estimates.softmax(-1).nan_to_num_(0.0), len(values.codes))
    if samples:
        passed = (weights.cumsum(-1, dtype=torch.float64) * samples + 0.5).floor_()
        read = passed.diff(prepend=torch.zeros_like(passed[..., :1])).float() / samples
    out = (read @ _residuals(values)) @ values.unmap.mT + _by_block(weights) @ values.means
    return Partial(out.view(*estimates.shape[:2], -1), estimates.logsumexp(-1))


def _by_block(weights: Tensor) -> Tensor:
    """[..., keys] -> [..., blocks]"""
    padded = torch.nn.functional.pad(weights, (0, -weights.shape[-1] % BLOCK_ROWS))
    return padded.unflatten(-1, (-1, BLOCK_ROWS)).sum(-1)


def tail_features(query: Tensor) -> Tensor:
    """[..., dim] -> [..., dim + 1]: the direction, and a one."""
    return torch.nn.functional.pad(torch.nn.functional.normalize(query.float(), dim=-1), (0, 1), value=1.0)


def gaussian_tail(query: Tensor, weakest: Tensor, mean: Tensor, covariance: Tensor, scale: float) -> Tensor:
    """ln E[exp(score); score < weakest] for Gaussian keys, [heads, queries]."""
    rows = by_group(query, len(mean)).float() * scale
    centre = (rows * mean[:, None]).sum(-1).view_as(weakest)
    variance = ((rows @ covariance) * rows).sum(-1).view_as(weakest).clamp(min=1e-12)
    return centre + variance / 2 + torch.special.log_ndtr((weakest - centre - variance) / variance.sqrt())


def estimate_tail(query: Tensor, weakest: Tensor, tail: Tail, scale: float) -> Partial:
    lse = gaussian_tail(query, weakest, tail.mean, tail.covariance, scale) + tail.log_mass[:, None]
    return Partial(tail_features(query) @ tail.weights, lse)


def add_tail(kept: Partial, query: Tensor, tail: Tail, scale: float) -> Partial:
    assert kept.picks is not None
    return merge(kept, estimate_tail(query, kept.picks.scores.amin(-1), tail, scale))
