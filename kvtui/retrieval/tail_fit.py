"""Fitting tailM for one layer: what the keys that top-n drops add up to, as a function of the query."""

import math

import torch
from torch import Tensor

from kvtui.kernels.partial import Partial
from kvtui.kernels.reference import Tail, gaussian_tail, tail_features
from kvtui.kernels.sketch import mean_row
from kvtui.retrieval.contract import Retriever
from kvtui.retrieval.tiers import Tiers

_SAMPLES = {"cpu": 1024, "cuda": 2048}
_QUERIES_AT_ONCE = 256
_RIDGE = 0.01
_NEGLIGIBLE = 1e-3  # a smaller tail is lost in the rounding of exact - kept


def key_statistics(tiers: Tiers, layer: int) -> tuple[Tensor, Tensor]:
    """The mean [kv_heads, dim] and the covariance [kv_heads, dim, dim]."""
    mean = mean_row((span.keys for span in tiers.context.spans(layer)), tiers.device)
    centred = (span.keys.to(tiers.device) - mean for span in tiers.context.spans(layer))
    return mean[:, 0].contiguous(), torch.stack([rows.mT @ rows for rows in centred]).sum(0) / tiers.context.length


def select_many(selector: Retriever, layer: int, queries: Tensor) -> tuple[Partial, Tensor]:
    """The kept keys' partial without its picks, and the weakest kept score [heads, queries]."""
    parts = []
    for chunk in queries.split(_QUERIES_AT_ONCE, dim=1):
        out, lse, picks = selector.attend(layer, chunk)
        assert picks is not None
        parts.append((out, lse, picks.scores.amin(-1)))
    out, lse, weakest = (torch.cat(each, dim=1) for each in zip(*parts, strict=True))
    return Partial(out, lse), weakest


def fit_tail(tiers: Tiers, selector: Retriever, layer: int) -> Tail:
    queries = tiers.context.queries(layer)
    chosen = torch.linspace(0, queries.shape[1] - 1, min(queries.shape[1], _SAMPLES[tiers.device.type])).long()
    queries = queries[:, chosen].to(tiers.device)
    mean, covariance = key_statistics(tiers, layer)
    exact, (kept, weakest) = tiers.exact(layer, queries), select_many(selector, layer, queries)
    share = -torch.expm1(kept.lse - exact.lse)  # [heads, samples]: of the context's mass, what was dropped
    usable = (share > _NEGLIGIBLE) & (selector.facts.keys_read < tiers.context.length)
    share = share.clamp(min=_NEGLIGIBLE)
    dropped_value = kept.out + (exact.out - kept.out) / share[..., None]
    weights = _ridge(tail_features(queries), dropped_value, usable.float())
    predicted = gaussian_tail(queries, weakest, mean, covariance, tiers.shape.scale)
    log_mass = (exact.lse + share.log() - predicted).masked_fill(~usable, math.nan).nanmedian(-1).values
    return Tail(mean, covariance, weights, log_mass.nan_to_num(nan=-math.inf, neginf=-math.inf))


def _ridge(features: Tensor, targets: Tensor, importance: Tensor) -> Tensor:
    """[heads, samples, features], [heads, samples, dim] and [heads, samples] -> [heads, features, dim]."""
    weighted = (features * importance[..., None]).double().mT
    gram = weighted @ features.double()
    diagonal = gram.diagonal(dim1=1, dim2=2)
    diagonal += _RIDGE * diagonal.mean(-1, keepdim=True) + 1e-12
    return torch.linalg.solve(gram, weighted @ targets.double()).float().contiguous()
