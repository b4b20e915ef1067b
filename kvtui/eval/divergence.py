"""How far one model's next-token distributions are from another's: the figures of llama.cpp's KL table."""

import functools
import itertools
from collections.abc import Iterable

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from kvtui.backends.partial import LiveLse, Partial, merge
from kvtui.kv.residency import KVResidency
from kvtui.retrieval.contract import Retriever, RetrieverInfo

_PERCENTILES = {"p999": 99.9, "p99": 99, "p95": 95, "p90": 90, "median": 50, "p10": 10, "p5": 5, "p1": 1, "p01": 0.1}


class DivergenceSummary(Struct, frozen=True):
    kl: dict[str, float]
    same_top: float
    ppl_ratio: float
    rms_delta_p: float  # of the right token's probability, as a fraction


class Divergence:
    """Accumulates the divergence between two models' logits, and keeps four numbers for each token."""

    def __init__(self, tokens: Iterable[list[float]] = ()) -> None:
        self.tokens = list(tokens)  # KL, same top, and the two log-probabilities of the right token

    def add(self, reference: Tensor, candidate: Tensor, targets: Tensor) -> None:
        """Add logits [tokens, vocabulary], with the tokens [tokens] that really came next."""
        log_p, log_q = reference.double().log_softmax(-1), candidate.double().log_softmax(-1)
        kl = torch.where(log_p.isneginf(), 0.0, log_p.exp() * (log_p - log_q)).sum(-1).clamp(min=0)
        same = reference.argmax(-1) == candidate.argmax(-1)
        right = (log.gather(-1, targets[:, None])[:, 0] for log in (log_p, log_q))
        self.tokens += torch.stack([kl, same.double(), *right], dim=1).tolist()

    @property
    def kl(self) -> list[float]:
        return [token[0] for token in self.tokens]

    def summary(self) -> DivergenceSummary:
        kl, same, log_p, log_q = np.array(self.tokens).T
        stderr = kl.std(ddof=1) / np.sqrt(len(kl)) if len(kl) > 1 else 0.0
        percentiles = {name: np.percentile(kl, rank) for name, rank in _PERCENTILES.items()}
        table = {"mean": kl.mean(), "stderr": stderr, "max": kl.max(), **percentiles, "min": kl.min()}
        return DivergenceSummary(
            {name: float(value) for name, value in table.items()},
            float(same.mean()),
            float(np.exp((log_p - log_q).mean())),
            float(np.sqrt(np.square(np.exp(log_q) - np.exp(log_p)).mean())),
        )


class Reordered(Retriever):
    """Exact attention that sums in another order than `full`. Its KL from `full` is the noise floor."""

    def __init__(self, residency: KVResidency) -> None:
        self._residency, self.info = residency, RetrieverInfo("reordered", residency.context.length, 0)

    def attend(self, layer: int, query: Tensor, live: LiveLse | None = None) -> Partial:
        attend, scale = self._residency.kernels.attend, self._residency.shape.scale
        first = next(spans := self._residency.spans_on_device(layer))
        cut = first.tokens // 3  # even a short context is then summed in two parts
        pieces = itertools.chain(spans, [first.between(cut, first.tokens).to(self._residency.device)])
        found = functools.reduce(merge, (attend(query, *rows, scale) for rows in pieces))
        return merge(found, attend(query, *first, scale, cut))
