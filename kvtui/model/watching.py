"""What each head attended to at a step, cut down on the device to what the panes show."""

import torch
from torch import Tensor

from kvtui.kernels.partial import Partial, Picks

STRONGEST = 16


class Watcher:
    def __init__(self, text_start: int) -> None:
        self._text_start = text_start  # the sink and the template stand before it
        self._seen: list[tuple[Tensor, Tensor, Picks | None]] = []

    def __call__(self, layer: int, query: Tensor, context: Partial, live: Partial) -> None:
        self._seen.append((context.lse, live.lse, context.picks))

    def summary(self) -> list[Tensor]:
        """For the last token: focus [layers, heads], and where there are picks, their positions and weights."""
        context, live = (torch.stack(part)[..., -1] for part in zip(*(seen[:2] for seen in self._seen), strict=True))
        total = torch.logaddexp(context, live)
        picks = [seen[2] for seen in self._seen if seen[2] is not None]
        if not picks:
            return [(context - total).exp()]
        positions, scores = (torch.stack(part)[:, :, -1] for part in zip(*picks, strict=True))
        weights = (scores - total[..., None]).exp() * (positions >= self._text_start)
        strongest = weights.topk(min(STRONGEST, weights.shape[-1]))
        return [weights.sum(-1), positions.gather(-1, strongest.indices).int(), strongest.values]
