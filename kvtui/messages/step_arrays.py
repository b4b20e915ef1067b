"""A step's bytes as arrays."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtui.messages import METRICS, NO_WEIGHT, WEIGHT_CODES_PER_HALVING, Step
from kvtui.messages.steps import SHOWN_METRICS

EMPTY = -1  # as a position
WEIGHT_OF_CODE = np.exp2(-np.arange(256) / WEIGHT_CODES_PER_HALVING).astype(np.float32)
WEIGHT_OF_CODE[NO_WEIGHT] = 0


class Reading(NamedTuple):
    """What each head read for one token. A pick of weight 0 is an empty slot, and its position means nothing."""

    metrics: dict[str, NDArray[np.float32]]  # by the names in SHOWN_METRICS; [layers, heads]
    positions: NDArray[np.int32]  # [layers, heads, k]
    weights: NDArray[np.float32]  # [layers, heads, k]: shares of that head's attention

    def picked(self) -> np.ndarray:
        return np.where(self.weights > 0, self.positions, EMPTY)


class AllPicks(NamedTuple):
    """What `--record-indices` adds, beside the live tokens' keys."""

    positions: NDArray[np.int32]  # [layers, heads, n]
    scores: NDArray[np.float32]  # [layers, heads, n]
    queries: NDArray[np.float32]  # [layers, heads, dim]

    def picked(self) -> np.ndarray:
        return np.where(self.scores > -np.inf, self.positions, EMPTY)


def _by_head(data: bytes, dtype: str, layers: int, heads: int) -> np.ndarray:
    values = np.frombuffer(data, dtype)
    return values.reshape(layers, heads, len(values) // (layers * heads))


def unpack(step: Step, layers: int, heads: int) -> Reading | None:
    """Decode a step's metrics and strongest picks. Returns None for an unwatched step."""
    if not step.metrics:
        return None
    metrics = np.frombuffer(step.metrics, "<f2").astype(np.float32).reshape(len(METRICS), layers, heads)
    errors = np.frombuffer(step.errors, "<f2") if step.errors else np.full(layers * heads, np.nan)
    grids = *metrics, errors.astype(np.float32).reshape(layers, heads)
    positions = _by_head(step.positions, "<i4", layers, heads)
    weights = WEIGHT_OF_CODE[np.frombuffer(step.weights, np.uint8)].reshape(positions.shape)
    return Reading(dict(zip(SHOWN_METRICS, grids, strict=True)), positions, weights)


def unpack_indices(step: Step, layers: int, heads: int) -> AllPicks | None:
    """None for a step that was recorded without `--record-indices`."""
    if step.indices is None:
        return None
    return AllPicks(
        _by_head(step.indices.positions, "<i4", layers, heads),
        _by_head(step.indices.scores, "<f4", layers, heads),
        _by_head(step.indices.queries, "<f4", layers, heads),
    )
