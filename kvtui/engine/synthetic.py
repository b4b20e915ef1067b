"""A context of random keys and values, for timing lengths that nobody wants to prefill.

A search's speed depends on how many rows a head reads, and on how many of those are new. So the keys are fitted to the
model's own queries until both are as in a real text. `python -m benchmarks speed synthetic` compares the two.

There are two kinds of key. A few *hot* keys are read again and again, whatever the queries are, because they are long
and lie on a sphere of few dimensions. The *cold* keys are Gaussian, so one that is read has hardly ever been read
before, and no row cache of any size holds it. Neither kind responds to a head's mean query, so a model whose queries
barely move still reads new rows.
"""

import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from kvtui.backends import reference
from kvtui.backends.backend import Backend
from kvtui.backends.kv import KV
from kvtui.backends.partial import LiveLse, Partial, by_group, empty_partial
from kvtui.engine.runner import ModelRunner
from kvtui.engine.watching import QueryRecorder, Recorded
from kvtui.kv.manifest import Shape
from kvtui.kv.tensors import mapped_empty

QUESTION = "What is the text about?"  # what `bench` asks
FITTED_TOLERANCE = 3e-4  # the real model's figures below were measured with this one
ROWS = 94  # that a head reads at 7.5K. It reads 68 at 30K, but a longer context gets no credit for that fall
_MARGIN = 1.15  # later queries stray from those that were fitted, and then read fewer rows
_SPAN_VALUES = 2**24
_SAMPLES = 512
_FITTED_QUERIES = 768  # for each KV head
_PROBE_TOKENS, _PROBES = 32, 2  # the queries depend on the keys, so the fit is repeated
_HOT_DIMENSIONS, _HOT_PER_ROW = 8, 5  # the second counts hot keys for each row that a group's heads read in a step
_PHRASE_TOKENS, _PHRASE_SHARE = 20, 0.62  # so many neighbours have this share of their variance in common


def new_rows_per_head(length: int) -> float:
    """Rows that no head of the group read in the 16 steps before, for each query head.

    A real group of four has 0.31 of them for each row that one head reads at 7.5K, and 0.40 at 30K. That rise is
    assumed to go on.
    """
    return ROWS * (0.31 + 0.045 * math.log2(max(length / 7500, 1))) / 4


class _Layer(NamedTuple):
    """How one layer's keys and calibration queries are drawn."""

    mean_queries: Tensor  # [heads, 1, dim]
    query_spread: float  # the rms about those
    steady: Tensor  # [kv_heads, directions, dim], orthonormal: what the mean queries span
    hot: Tensor  # [kv_heads, _HOT_DIMENSIONS, dim]: maps a point of the sphere to a key
    cold: Tensor  # [kv_heads, 1, 1]: the standard deviation


def _draw(out: Tensor, seed: int) -> Tensor:
    return out.normal_(generator=torch.Generator(out.device).manual_seed(seed))


def _without(rows: Tensor, directions: Tensor) -> Tensor:
    return rows - rows @ directions.mT @ directions


@functools.cache
def _sphere(count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Random points of the sphere; the quantiles of their cosines with any direction; their lse at each radius / 8."""
    points = normalize(_draw(torch.empty(count, _HOT_DIMENSIONS), 0), dim=-1)
    cosines = points.sort(0).values.mean(1)
    return points, cosines, (torch.arange(4096)[:, None] / 8 * cosines).logsumexp(1)


def _fit_sizes(hot: Tensor, cold: Tensor, live: Tensor, hot_keys: int, length: int) -> tuple[Tensor, Tensor]:
    """The factors [kv_heads] for hot and for cold keys, with which heads read `ROWS` rows and enough cold ones.

    For keys of unit size, `hot` [kv_heads, queries] is a query's highest possible hot score, and `cold` is the standard
    deviation of its cold scores. `live` is its live tokens' lse.
    """
    _, cosines, lse_by_radius = _sphere(hot_keys)
    peaks = torch.logspace(math.log10(8), math.log10(120), 48)[:, None, None]  # the candidates, as mean highest scores
    hot_size, cold_size = (each.mean(1, keepdim=True).clamp(min=1e-6) for each in (hot, cold))
    radius = (peaks * hot / hot_size).clamp(1e-3, 511)  # [candidates, kv_heads, queries]
    hot_lse = lse_by_radius[(8 * radius).round().long()]
    beside, extreme = torch.logaddexp(hot_lse, live), math.sqrt(2 * math.log(length + 1))
    spread, step = torch.full((len(peaks), len(hot), 1), 2.0), 1.0
    for _ in range(9):  # bisect the cold scores' mean standard deviation
        deviation = (spread * cold / cold_size).clamp(min=1e-3)
        # Past `extreme`, the best key holds a Gaussian sample's mass.
        cold_lse = torch.where(deviation < extreme, (extreme**2 + deviation**2) / 2, extreme * deviation)
        bound = torch.logaddexp(beside, cold_lse) + math.log(FITTED_TOLERANCE)
        cold_rows = (length - hot_keys) * torch.special.ndtr(-bound / deviation).mean(-1, keepdim=True)
        spread, step = spread + step * (new_rows_per_head(length) - cold_rows).sign(), step / 2
    rows = cold_rows[..., 0] + (hot_keys - torch.searchsorted(cosines, bound / radius)).float().mean(-1)
    # Rows first rise with the hot keys' size and then fall. Take the last size that reads enough, or as many as any.
    enough = rows >= rows.amax(0).clamp(max=_MARGIN * ROWS)
    best = (enough * torch.arange(len(peaks))[:, None]).argmax(0)
    return peaks.flatten()[best] / hot_size[:, 0], spread[best, torch.arange(len(hot)), 0] / cold_size[:, 0]


class SyntheticContext:
    """CUDA draws each span again from its seed. A CPU draws them once, into a file, as a saved cache would be."""

    saved = False
    fingerprint = "synthetic"

    def __init__(self, shape: Shape, dtype: torch.dtype, length: int, backend: Backend, folder: Path) -> None:
        self.shape, self.dtype, self.length, self.folder = shape, dtype, length, folder
        self._device, self._in_file = backend.device, not backend.has_own_memory
        self._span = 4096 if self._in_file else _SPAN_VALUES // (shape.kv_heads * shape.dim)
        self._state: dict[str, Tensor] = {}
        self._probed: list[Recorded] | None = None
        self._layers: dict[int, _Layer] = {}
        self._drawn: dict[int, list[KV]] = {}
        self._hot_keys = max(1, min(length // 4, _HOT_PER_ROW * ROWS * shape.heads // shape.kv_heads))

    @classmethod
    def for_model(cls, runner: ModelRunner, length: int, folder: Path, fitted: bool = True) -> "SyntheticContext":
        """A few tokens through the model give it a recurrent state. An answer after the context gives its queries."""
        model = runner.model
        context = cls(model.shape, model.dtype, length, model.backend, folder)
        sequence = runner.new_sequence()
        sequence.tokens += range(2, 10)
        runner.forward(sequence, sequence.pending, lambda layer, query, live=None: empty_partial(query))
        context._state = {name: part.cpu() for name, part in sequence.state().items()}  # as a saved cache's is
        for _ in range(_PROBES if fitted else 0):
            context._probed, context._layers = context._probe(runner), {}
        return context

    def _probe(self, runner: ModelRunner) -> list[Recorded]:
        """Sample an answer over the hot keys as they are fitted so far. They take nearly all of the attention."""
        layers, chance = range(len(self.shape.layers)), torch.Generator().manual_seed(0)
        keys = [self._hot_rows(layer) for layer in layers]
        values = _draw(torch.empty_like(keys[0]), 2**27)

        def attend(layer: int, query: Tensor, live: LiveLse | None = None) -> Partial:
            scores = reference.scores(query, keys[layer], self.shape.scale)
            out = by_group(scores.softmax(-1), len(values)) @ values.float()
            return Partial(out.view(query.shape), scores.logsumexp(-1))

        sequence, recorder = runner.new_sequence(self.length, self._state), QueryRecorder(len(layers))
        sequence.tokens += runner.model.config.template.turn(QUESTION, first=True, thinking=False)
        for step in range(1 + _PROBE_TOKENS):
            logits = runner.forward(sequence, sequence.pending, attend, recorder if step else None)
            sequence.tokens.append(int(logits[0].float().softmax(-1).cpu().multinomial(1, generator=chance)))
        return [recorder.layer(layer) for layer in layers]

    def _hot_rows(self, layer: int) -> Tensor:
        return (_sphere(self._hot_keys)[0] @ self._layer(layer).hot).to(self._device, self.dtype)

    def _fit(self, layer: int) -> _Layer:
        """Without a model's queries, it fits Gaussian ones."""
        shape = self.shape
        if self._probed is None:
            queries = _draw(torch.empty(shape.heads, _PROBE_TOKENS, shape.dim), 2**30 + layer)
            live = torch.zeros(queries.shape[:2])
        else:
            query, beside = self._probed[layer]
            queries, live = (each.float().cpu() for each in (query, beside.lse))
        means = queries.mean(1, keepdim=True)
        steady = torch.linalg.svd(by_group(means, shape.kv_heads), full_matrices=False).Vh[:, : shape.dim // 2]
        moving = _without(by_group(queries, shape.kv_heads), steady) * shape.scale
        hot = _without(_draw(torch.empty(shape.kv_heads, _HOT_DIMENSIONS, shape.dim), 2**29 + layer), steady)
        # Cold keys are read when a query happens to miss the hot ones, which is too rare for a few queries to show.
        # So the fit takes many more, with the lengths of these and the covariance of their directions.
        samples = moving.shape[1]
        mixes = _draw(torch.empty(shape.kv_heads, _FITTED_QUERIES, samples), 2**28 + layer) / samples**0.5
        each = torch.arange(_FITTED_QUERIES) % samples
        lengths, live = moving.norm(dim=-1)[:, each], by_group(live, shape.kv_heads)[:, each]
        reach = (mixes @ (normalize(moving, dim=-1) @ hot.mT)).norm(dim=-1) * lengths
        hot_size, cold_size = _fit_sizes(reach, lengths, live, self._hot_keys, self.length)
        spread = max(float((queries - means).square().mean().sqrt()), 1e-3)
        return _Layer(means, spread, steady, hot * hot_size[:, None, None], cold_size[:, None, None])

    def _layer(self, layer: int) -> _Layer:
        if layer not in self._layers:
            self._layers[layer] = self._fit(layer)
        return self._layers[layer]

    def _generate(self, layer: int) -> Iterator[KV]:
        starts, fit = range(0, self.length, self._span), self._layer(layer)
        steady, cold = fit.steady.to(self._device), fit.cold.to(self._device)
        hot_keys = self._hot_rows(layer)
        hot_at = torch.from_numpy(np.random.default_rng(layer).choice(self.length, self._hot_keys, replace=False))
        row = self.shape.kv_heads * self.shape.dim
        file = mapped_empty([2 * row * self.length], self.dtype, self.folder) if self._in_file else None
        for index, start in enumerate(starts):
            count = 2 * row * min(self._span, self.length - start)
            if file is None:
                flat = torch.empty(count, dtype=self.dtype, device=self._device)
            else:
                flat = file[2 * row * start :][:count]
            rows = KV(*_draw(flat, 1 + layer * len(starts) + index).view(2, self.shape.kv_heads, -1, self.shape.dim))
            rows.keys.copy_(_without(_in_phrases(rows.keys), steady).mul_(cold))
            inside = ((hot_at >= start) & (hot_at < start + rows.tokens)).nonzero()[:, 0]
            rows.keys[:, hot_at[inside] - start] = hot_keys[:, inside]
            yield rows

    def spans(self, layer: int) -> Iterator[KV]:
        if not self._in_file:
            return self._generate(layer)
        if layer not in self._drawn:
            self._drawn[layer] = list(self._generate(layer))
        return iter(self._drawn[layer])

    def queries(self, layer: int) -> Tensor:
        fit, noise = self._layer(layer), _draw(torch.empty(self.shape.heads, _SAMPLES, self.shape.dim), 2**31 + layer)
        return noise.mul_(fit.query_spread).add_(fit.mean_queries).to(self.dtype)

    def state(self) -> dict[str, Tensor]:
        return self._state


def _in_phrases(noise: Tensor) -> Tensor:
    """Gaussian keys [kv_heads, keys, dim] -> float32 ones of the same variance that resemble their neighbours."""
    phrases = noise[:, ::_PHRASE_TOKENS].roll(1, -1).repeat_interleave(_PHRASE_TOKENS, 1)[:, : noise.shape[1]]
    return (noise.float() * (1 - _PHRASE_SHARE) ** 0.5).add_(phrases, alpha=_PHRASE_SHARE**0.5)
