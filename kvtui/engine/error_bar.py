"""Every token's error bar: how far each head's output is expected to be from exact attention, and the rows it read."""

import torch
from torch import Tensor

from kvtui.backends.elementwise import lerp, sigmoid
from kvtui.backends.partial import Partial
from kvtui.engine.layer_caches import Observer


def expected_error(out: Tensor, squared: Tensor, context: Tensor, live: Tensor) -> Tensor:
    """The error relative to the merged output [..., dim], from the context's squared error and the two lse [...]."""
    return squared.sqrt().mul_(sigmoid(context - live)).div_(out.norm(dim=-1).clamp_(min=1e-12))


def error_bars(out: Tensor, squared: Tensor, rows: Tensor, context: Tensor, live: Tensor) -> Tensor:
    """[layers, heads, tokens, ...] -> float32 [tokens, 2, layers, heads]: the expected error, and the rows read."""
    return torch.stack([expected_error(out, squared, context, live), rows.float()]).permute(3, 0, 1, 2).contiguous()


class ErrorBars:
    """An observer for a pass's last `keep` tokens. It only keeps references, and computes once after the last layer."""

    def __init__(self, keep: int, then: Observer | None = None) -> None:
        self._kept, self._then = slice(-keep, None), then
        self._layers: list[list[Tensor]] = []

    def __call__(self, layer: int, query: Tensor, context: Partial, live: Partial) -> None:
        if context.error is not None and context.rows is not None:
            parts = context.out, live.out, context.error, context.rows, context.lse, live.lse
            self._layers.append([part[:, self._kept] for part in parts])
        if self._then:
            self._then(layer, query, context, live)

    @property
    def has_errors(self) -> bool:
        return bool(self._layers)

    def result(self) -> Tensor | None:
        """As `error_bars`, or None if the retriever does not predict its error. It never waits for the host."""
        if not self._layers:
            return None
        from_context, from_live, squared, rows, context, live = map(torch.stack, zip(*self._layers, strict=True))
        out = lerp(from_context, from_live, sigmoid(live - context)[..., None])
        return error_bars(out, squared, rows, context, live)
