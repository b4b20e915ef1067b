"""Keyword arguments as `Settings`. They are named after the flags, and take what the flags take."""

import difflib
import os
from typing import Any

import msgspec
from msgspec.structs import replace

from kvtui.corpus.names import join_sources
from kvtui.errors import UsageError
from kvtui.messages import Secret, Settings
from kvtui.retrieval.registry import parse_spec
from kvtui.units import parse_bytes, parse_tokens

CHANGEABLE = (
    *("retriever", "n_retrieved", "max_new_tokens", "temperature", "top_p", "seed", "thinking", "tailm_dir"),
    *("kv_stream", "arena", "resident_tokens", "hnsw_ef", "url", "api_key", "upsert"),
)
FIXED = ("model", "dataset", "context", "system", "device", "dtype", "weights", "cache_dir", "trust_remote_code")
_PARSERS = {"context": parse_tokens, "resident_tokens": parse_tokens, "arena": parse_bytes}
_TYPES = {field.name: field.type for field in msgspec.structs.fields(Settings)} | {"api_key": str | None}


def _checked(name: str, value: Any) -> Any:
    if name not in (known := FIXED + CHANGEABLE):
        guess = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name, known, 1))
        raise UsageError(f"There is no option {name}.{guess} The options are {', '.join(known)}.")
    if name == "dataset" and isinstance(value, list | tuple):
        value = "\n".join(_checked(name, each) for each in value)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if value == "":
        raise UsageError(f"{name} is empty. Give a value, or leave it out.")
    if name == "context" and isinstance(value, int):
        value = str(value)
    if isinstance(value, str) and name in _PARSERS:
        value = _PARSERS[name](value)
    try:
        value = msgspec.convert(value, _TYPES[name])
    except msgspec.ValidationError as error:
        raise UsageError(f"The option {name} has the wrong type. {error}.") from None
    if name == "weights" and value not in (None, "int8", "int4"):
        raise UsageError(f"weights is {value!r}. Use int8 or int4.")
    if name == "dataset":
        return join_sources([value])
    if name == "api_key" and value:
        return Secret(value)
    return str(parse_spec(value)) if name == "retriever" else value


def with_options(settings: Settings, options: dict[str, Any]) -> Settings:
    return replace(settings, **{name: _checked(name, value) for name, value in options.items()})
