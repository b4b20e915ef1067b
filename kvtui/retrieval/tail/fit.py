"""Fit and gate one layer's tailM, which predicts from the query what the keys outside the top n contribute."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from kvtui.backends.partial import Partial, merge, relative_error
from kvtui.backends.reference import Tail, estimate_tail, gaussian_tail, tail_features
from kvtui.kv.residency import KVResidency
from kvtui.retrieval.contract import Retriever

_MIN_SAMPLES, _SAMPLES_PER_DIM = 512, 8  # four times as many cut the error by 3%
_QUERIES_AT_ONCE = 256
STRENGTHS = [step / 8 for step in range(9)]
_RIDGE = 0.01
_NEGLIGIBLE = 1e-3  # a smaller tail is lost in the rounding of exact - kept


def select_many(selector: Retriever, layer: int, queries: Tensor) -> tuple[Partial, Tensor]:
    """The kept keys' partial without its picks, and the weakest kept score [heads, queries]."""
    parts = []
    for chunk in queries.split(_QUERIES_AT_ONCE, dim=1):
        out, lse, picks, *_ = selector.attend(layer, chunk)
        assert picks is not None
        parts.append((out, lse, picks.scores.amin(-1)))
    out, lse, weakest = (torch.cat(each, dim=1) for each in zip(*parts, strict=True))
    return Partial(out, lse), weakest


class TailFit:
    """Fits a ridge regression from a query's direction to the mean dropped value, and a median offset for the mass."""

    def __init__(self, residency: KVResidency, selector: Retriever, layer: int) -> None:
        """Starts from the prefill's calibration queries."""
        self._residency, self._selector, self._layer = residency, selector, layer
        mean, self._covariance = residency.key_statistics(layer)
        self._mean = mean[:, 0].contiguous()
        heads, dim = residency.shape.heads, residency.shape.dim
        self._gram = torch.zeros(heads, dim + 1, dim + 1, dtype=torch.float64, device=residency.device)
        self._targets = self._gram.new_zeros(heads, dim + 1, dim)
        self._mass_gaps: list[Tensor] = []
        queries = residency.context.queries(layer)
        count = min(queries.shape[1], max(_MIN_SAMPLES, _SAMPLES_PER_DIM * dim))
        self.add(queries[:, torch.linspace(0, queries.shape[1] - 1, count).long()].to(residency.device))

    def add(self, queries: Tensor, importance: float = 1.0) -> None:
        residency = self._residency
        exact, (kept, weakest) = (
            residency.exact(self._layer, queries),
            select_many(self._selector, self._layer, queries),
        )
        share = -torch.expm1(kept.lse - exact.lse)  # [heads, samples]: of the context's mass, what was dropped
        usable = (share > _NEGLIGIBLE) & (self._selector.info.keys_read < residency.context.length)
        share = share.clamp(min=_NEGLIGIBLE)
        features = tail_features(queries).double()
        weighted = (features * usable[..., None] * importance).mT
        self._gram += weighted @ features
        self._targets += weighted @ (kept.out + (exact.out - kept.out) / share[..., None]).double()
        predicted = gaussian_tail(queries, weakest, self._mean, self._covariance, residency.shape.scale)
        self._mass_gaps.append((exact.lse + share.log() - predicted).masked_fill(~usable, math.nan))

    def solve(self) -> Tail:
        gram = self._gram.clone()
        diagonal = gram.diagonal(dim1=1, dim2=2)
        diagonal += _RIDGE * diagonal.mean(-1, keepdim=True) + 1e-12
        weights = torch.linalg.solve(gram, self._targets).float().contiguous()
        log_mass = torch.cat(self._mass_gaps, dim=1).nanmedian(-1).values  # nan for a head that drops nothing
        return Tail(self._mean, self._covariance, weights, log_mass.masked_fill(log_mass.isnan(), -math.inf))


def errors_by_strength(
    residency: KVResidency,
    selector: Retriever,
    tail: Tail,
    layer: int,
    recorded: tuple[Tensor, Partial],
    strengths: list[float],
) -> Tensor:
    """The error [strengths, heads, tokens] of each head's output, with the tail's mass scaled by each strength.

    `recorded` holds queries [heads, tokens, dim], and their partial over the live tokens.
    """
    query, live = recorded
    exact = merge(residency.exact(layer, query), live).out
    kept, weakest = select_many(selector, layer, query)
    kept, estimate = merge(kept, live), estimate_tail(query, weakest, tail, residency.shape.scale)
    scaled = (estimate._replace(lse=estimate.lse + shift) for shift in torch.tensor(strengths).log().tolist())
    return torch.stack([relative_error(merge(kept, each).out, exact) for each in scaled])


class Gate(NamedTuple):
    """How much of tailM each KV head should use, judged on answers that it was not fitted on."""

    strength: list[float]  # each [kv_heads]
    error_before: list[float]
    error_after: list[float]


def choose_strengths(errors: Tensor, kv_heads: int) -> Gate:
    """Choose each KV head's strength from errors [STRENGTHS, heads, tokens]: least squared error, weakest on a tie."""
    grouped = errors.reshape(len(STRENGTHS), kv_heads, -1)
    best = grouped.square().mean(-1).argmin(0)
    means = grouped.mean(-1)
    return Gate(
        [STRENGTHS[index] for index in best.tolist()], means[0].tolist(), means.gather(0, best[None])[0].tolist()
    )
