"""How far a retriever's attention is from exact, on the queries of real answers."""

from collections import defaultdict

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

    def __init__(self, residency: KVResidency, first: int = 0) -> None:
        self._residency, self._first = residency, first
        # Over `count` heads and tokens. A measure that the retriever does not have is missing.
        self.sums = defaultdict[str, float](float)

    def __call__(self, layer: int, query: Tensor, context: Partial, live: Partial) -> None:
        every, sums = slice(min(self._first, query.shape[1] - 1), None, 8), self.sums
        query = query[:, every]
        found, live = (Partial(part.out[:, every], part.lse[:, every]) for part in (context, live))
        exact, out = merge(self._residency.exact(layer, query), live), merge(found, live).out
        sums["count"] += found.lse.numel()
        sums["error"] += float(relative_error(out, exact.out).sum())
        if context.error is not None:
            sums["estimated"] += float(expected_error(out, context.error[:, every], found.lse, live.lse).sum())
        if context.rows is not None:
            sums["rows"] += float(context.rows[:, every].sum())
        if context.picks is not None:
            sums["recall"] += float(recall(self._residency, layer, query, context.picks.positions[:, every]).sum())
