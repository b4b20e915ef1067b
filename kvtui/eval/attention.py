"""How far a retriever's attention is from exact, on the queries of real answers."""

import torch
from torch import Tensor

from kvtui.backends import reference
from kvtui.backends.partial import Partial, merge, relative_error
from kvtui.engine.error_bar import expected_error
from kvtui.kv.residency import KVResidency


def recall(residency: KVResidency, layer: int, query: Tensor, picked: Tensor) -> Tensor:
    """The share [heads, tokens] of the exact top n that is among the picked positions [heads, tokens, n]."""
    n, start = picked.shape[-1], 0
    best = query.new_empty(*query.shape[:2], 0, dtype=torch.float32)
    picked_scores = torch.empty_like(picked, dtype=torch.float32)
    for span in residency.context.spans(layer):
        scores = reference.scores(query, span.keys.to(residency.device), 1.0)
        inside = (picked >= start) & (picked < start + span.tokens)
        picked_scores = torch.where(
            inside, scores.gather(-1, (picked - start).clamp(0, span.tokens - 1)), picked_scores
        )
        best = torch.cat([best, scores], dim=-1)
        best = best.topk(min(n, best.shape[-1]), sorted=False).values
        start += span.tokens
    return (picked_scores >= best.amin(-1, keepdim=True)).float().mean(-1)  # by score, so that ties count as hits


class AttentionProbe:
    """Measures recall and attention error. Each measurement costs an exact pass, so it takes every eighth token."""

    _EVERY = slice(None, None, 8)

    def __init__(self, residency: KVResidency) -> None:
        self._residency, self._count = residency, 0
        self._error = 0.0
        self._recall: float | None = None
        self._estimated: float | None = None
        self._rows: float | None = None

    def __call__(self, layer: int, query: Tensor, context: Partial, live: Partial) -> None:
        query = query[:, self._EVERY]
        found, live = (Partial(part.out[:, self._EVERY], part.lse[:, self._EVERY]) for part in (context, live))
        exact = merge(self._residency.exact(layer, query), live)
        out = merge(found, live).out
        self._error += float(relative_error(out, exact.out).sum())
        if context.error is not None:
            expected = expected_error(out, context.error[:, self._EVERY], found.lse, live.lse)
            self._estimated = (self._estimated or 0.0) + float(expected.sum())
        if context.rows is not None:
            self._rows = (self._rows or 0.0) + float(context.rows[:, self._EVERY].sum())
        self._count += found.lse.numel()
        if context.picks is not None:
            hits = float(recall(self._residency, layer, query, context.picks.positions[:, self._EVERY]).sum())
            self._recall = (self._recall or 0.0) + hits

    @property
    def error(self) -> float:
        return self._error / self._count

    @property
    def estimated_error(self) -> float | None:
        """What the error bar says of the same heads and tokens."""
        return None if self._estimated is None else self._estimated / self._count

    @property
    def rows_read(self) -> float | None:
        """For a retriever whose heads read different counts."""
        return None if self._rows is None else self._rows / self._count

    @property
    def recall(self) -> float | None:
        return None if self._recall is None else self._recall / self._count
