"""The sampling settings that a model's publisher ships with it, under the names of `Sampling`."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from kvtui.errors import UsageError
from kvtui.messages import Sampling

_OTHER_NAMES = {"temp": "temperature", "penalty_repeat": "repeat_penalty", "repetition_penalty": "repeat_penalty"}
_DIGITS = 6  # a GGUF stores 0.95 as the nearest float32


def published_sampling(given: Mapping[str, Any]) -> dict[str, float]:
    """From a generation config, a GGUF's `general.sampling.*` or Ollama's parameters.

    A value out of range is left out: such as a top-k of -1, it means that the setting is off.
    """
    found: dict[str, Any] = {}
    for key, value in given.items():
        name = _OTHER_NAMES.get(key, key)
        if name in Sampling.__struct_fields__ and name != "seed" and type(value) in (int, float):
            with suppress(UsageError, ValueError, OverflowError):
                own: dict[str, Any] = {name: int(value) if name == "top_k" else round(float(value), _DIGITS)}
                Sampling(**own)
                found |= own
    samples = given.get("do_sample") or found.keys() & {"top_k", "top_p", "min_p"}
    return {"temperature": 1.0} | found if samples else found
