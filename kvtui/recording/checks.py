"""What a recording's events must satisfy beyond their types, before anything sizes or indexes an array by them."""

import numpy as np

from kvtui.messages import Event, Examined, Passage, Ready, Step, Tokens
from kvtui.recording.steps import unpack, unpack_indices

MAX_CONTEXT_TOKENS, MAX_HEADS = 2**26, 2**15  # the heads of all layers together


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)


def check_event(event: Event, ready: Ready | None) -> None:
    """`ready` is the one before this event."""
    if isinstance(event, Ready):
        _require(ready is None, "a second cache is opened")
        _check_ready(event)
    elif isinstance(event, Tokens | Passage | Examined):
        if ready is None:
            raise ValueError("tokens come before a cache is open")
        if isinstance(event, Passage):
            _check_passage(event, ready)
        elif isinstance(event, Examined):
            _require(len(event.mass) == len(event.recall) == 4 * len(ready.layers) * ready.heads, "a grid is misshapen")
        else:
            bare = not any(step.metrics or step.positions or step.weights or step.indices for step in event.steps)
            _require(len(event.steps) <= 1 and bare, "a frame holds more than one bare step")


def _check_ready(ready: Ready) -> None:
    tokens, heads = ready.context_tokens, len(ready.layers) * ready.heads
    _require(0 < tokens <= MAX_CONTEXT_TOKENS, f"its context has {tokens:,} tokens")
    _require(0 < heads <= MAX_HEADS, f"its model has {heads:,} heads")
    _require(ready.kv_heads > 0 and ready.heads % ready.kv_heads == 0, f"its model has {ready.kv_heads:,} KV heads")
    starts = [0, *(file.start for file in ready.files), tokens]
    _require(starts == sorted(starts), "its files are out of order")


def _check_passage(passage: Passage, ready: Ready) -> None:
    count = len(passage.ends) // 4
    _require(count and len(passage.ends) == len(passage.lines), "a passage is misshapen")
    _require(0 <= passage.start <= ready.context_tokens - count, "a passage lies outside the context")
    ends = np.frombuffer(passage.ends, "<u4")
    _require((ends[1:] >= ends[:-1]).all() and ends[-1] <= len(passage.text), "a passage's tokens overlap")
    _require(np.frombuffer(passage.lines, "<u4").max() < 2**31 - 1, "a line's number is out of range")


def check_step(step: Step, ready: Ready) -> None:
    shape = len(ready.layers), ready.heads
    try:
        reading, indices = unpack(step, *shape), unpack_indices(step, *shape)
    except ValueError as error:
        raise ValueError("a step's arrays do not fit the model") from error
    if reading:
        picked = reading.positions[reading.weights > 0]
        _require(((picked >= 0) & (picked < ready.context_tokens)).all(), "a pick lies outside the context")
    if indices:
        _require(indices.positions.shape == indices.scores.shape, "a step's picks and scores differ in number")
        picked = indices.positions[indices.scores > -np.inf]
        _require(((picked >= 0) & (picked < ready.context_tokens)).all(), "a pick lies outside the context")
