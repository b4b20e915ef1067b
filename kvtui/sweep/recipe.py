"""A row's `repeat`: the command that measures it again, and the versions and inputs that it came from."""

import functools
import hashlib
import shlex
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from kvtui.corpus.names import as_path, from_anywhere, sources_of
from kvtui.messages import BUILT_IN_DATASETS, Sampling, Settings
from kvtui.retrieval.indexes.qdrant.address import server_url
from kvtui.retrieval.registry import SERVER, TAILQ, parse_spec
from kvtui.session.plan import Plan

# The settings that are named only if they differ from their defaults. The cache folder changes no result. The API key
# and the trust in a model's code must not be passed on.
_IF_CHANGED = (
    *("encoding", "exclude", "system", "weights", "threads", "device_memory", "thinking", "thinking_budget"),
    *("kv_stream", "arena", "draft", "draft_tokens", "synthetic", *Sampling.__struct_fields__),
)
_FLAGS = {"hnsw_ef": "retriever.hnsw-ef"}


def digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()[:16]


@functools.cache
def versions() -> dict[str, str]:
    """kvtui's is a digest of its source, because a checkout changes while its number does not."""
    source = digest(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    return {"kvtui": source, **{name: version(name) for name in ("torch", "transformers")}}


def from_any_folder(name: str) -> str:
    """A path as an absolute one. A model's name on a hub stays as it is."""
    return str(path.absolute()) if (path := as_path(name)).exists() else name


def options_of(settings: Settings, plan: Plan, with_text: bool = True) -> dict[str, Any]:
    """The settings that have an effect on this row. Those whose defaults depend on the machine are spelled out."""
    spec, usual = parse_spec(settings.retriever), Settings()
    with_text = with_text and not settings.synthetic
    is_sized_by_machine = settings.synthetic or (with_text and settings.dataset in BUILT_IN_DATASETS)
    options = {
        "model": from_any_folder(settings.model),
        "dataset": sources_of(from_anywhere(settings.dataset)) if with_text else None,
        "context": settings.context or (plan.backend.default_context() if is_sized_by_machine else None),
        "device": str(plan.device),
        "dtype": plan.identity.dtype,
        "retriever": settings.retriever,
        "n_retrieved": (settings.least_rows or None) if spec.tail == TAILQ else n_of(settings),
        "tolerance": tolerance_of(settings),
        "max_new_tokens": settings.max_new_tokens,
        "tailm_dir": from_any_folder(settings.tailm_dir) if spec.has_tailm and settings.tailm_dir else None,
        "resident_tokens": settings.resident_tokens if spec.name == "stream" else None,
        "hnsw_ef": settings.hnsw_ef if spec.has_beam else None,
        "url": server_url(settings) if spec.name == SERVER else None,
        **{name: getattr(settings, name) for name in _IF_CHANGED if getattr(settings, name) != getattr(usual, name)},
    }
    return {
        name: list(value) if isinstance(value, tuple) else value for name, value in options.items() if value is not None
    }


def n_of(settings: Settings) -> int | None:
    return None if parse_spec(settings.retriever).entry.exact else settings.n_retrieved


def tolerance_of(settings: Settings) -> float | None:
    return settings.tolerance if parse_spec(settings.retriever).tail == TAILQ else None


def command_line(command: str, options: dict[str, Any]) -> str:
    words = ["kvtui", command]
    for name, value in options.items():
        flag = _FLAGS.get(name, name.replace("_", "-"))
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            words += (f"--{flag}={each}" for each in (value if isinstance(value, list) else [value]))
    return shlex.join([*words, "--json"])


def origin(plan: Plan, inputs: str) -> dict[str, str]:
    """All that decides a row, beside its options. `inputs` is a digest of the tokens and questions."""
    return {"revision": plan.identity.revision, "inputs": inputs, "hardware": plan.backend.describe(), **versions()}
