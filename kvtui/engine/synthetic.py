"""A context of random keys and values, for timing lengths that nobody wants to prefill.

Scores are as peaked as the default model's, and the best keys stand together as they do in a real text.
`python -m benchmarks speed synthetic` compares the two.
"""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from kvtui.backends.backend import Backend
from kvtui.backends.kv import KV
from kvtui.backends.partial import empty_partial
from kvtui.engine.runner import ModelRunner
from kvtui.engine.watching import QueryRecorder
from kvtui.kv.manifest import Shape
from kvtui.kv.tensors import mapped_empty

_SPAN_VALUES = 2**24
_SAMPLES = 512
_SCORE_SPREAD = 3.2  # standard deviation
_PHRASE_TOKENS, _PHRASE_SHARE = 20, 0.62  # so many neighbours have this share of their variance in common


class SyntheticContext:
    """CUDA draws each span again from its seed. A CPU draws them once, into a file, as a saved cache would be."""

    saved = False
    fingerprint = "synthetic"

    def __init__(self, shape: Shape, dtype: torch.dtype, length: int, backend: Backend, folder: Path) -> None:
        self.shape, self.dtype, self.length, self.folder = shape, dtype, length, folder
        self._device, self._in_file = backend.device, not backend.has_own_memory
        self._span = 4096 if self._in_file else _SPAN_VALUES // (shape.kv_heads * shape.dim)
        self._state: dict[str, Tensor] = {}
        self._query_sizes = [1.0] * len(shape.layers)
        self._drawn: dict[int, list[KV]] = {}

    @classmethod
    def for_model(cls, runner: ModelRunner, length: int, folder: Path) -> "SyntheticContext":
        """A few tokens through the model give it a recurrent state, and the size of the queries."""
        model = runner.model
        context = cls(model.shape, model.dtype, length, model.backend, folder)
        sequence, recorder = runner.new_sequence(), QueryRecorder(len(model.shape.layers))
        sequence.tokens += range(2, 10)
        runner.forward(sequence, sequence.pending, lambda layer, query, live=None: empty_partial(query), recorder)
        context._state = sequence.state()
        context._query_sizes = [max(float(each.float().square().mean().sqrt()), 1e-3) for each in recorder.queries()]
        return context

    def _draw(self, out: Tensor, seed: int) -> Tensor:
        return out.normal_(generator=torch.Generator(out.device).manual_seed(seed))

    def _generate(self, layer: int) -> Iterator[KV]:
        starts = range(0, self.length, self._span)
        row = self.shape.kv_heads * self.shape.dim
        file = mapped_empty([2 * row * self.length], self.dtype, self.folder) if self._in_file else None
        for index, start in enumerate(starts):
            count = 2 * row * min(self._span, self.length - start)
            if file is None:
                flat = torch.empty(count, dtype=self.dtype, device=self._device)
            else:
                flat = file[2 * row * start :][:count]
            rows = KV(
                *self._draw(flat, 1 + layer * len(starts) + index).view(2, self.shape.kv_heads, -1, self.shape.dim)
            )
            self._shape_keys(rows.keys, layer)
            yield rows

    def _shape_keys(self, keys: Tensor, layer: int) -> None:
        size = _SCORE_SPREAD / (self.shape.scale * self.shape.dim**0.5 * self._query_sizes[layer])
        phrases = keys[:, ::_PHRASE_TOKENS].roll(1, -1).repeat_interleave(_PHRASE_TOKENS, 1)[:, : keys.shape[1]]
        keys.mul_(size * (1 - _PHRASE_SHARE) ** 0.5).add_(phrases, alpha=size * _PHRASE_SHARE**0.5)

    def spans(self, layer: int) -> Iterator[KV]:
        if not self._in_file:
            return self._generate(layer)
        if layer not in self._drawn:
            self._drawn[layer] = list(self._generate(layer))
        return iter(self._drawn[layer])

    def queries(self, layer: int) -> Tensor:
        queries = torch.empty(self.shape.heads, _SAMPLES, self.shape.dim, dtype=self.dtype)
        return self._draw(queries, 2**31 + layer).mul_(self._query_sizes[layer])

    def state(self) -> dict[str, Tensor]:
        return self._state
