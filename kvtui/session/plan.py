"""From a context's tokens to its cache: the model's identity, the segments' names and the folder. No weights load."""

import functools
import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import psutil
import torch

from kvtui.backends import cards
from kvtui.backends.backend import Backend, choose_backend
from kvtui.corpus.names import cache_root, from_anywhere
from kvtui.corpus.tokens import TokenisedText
from kvtui.errors import KvtuiError, UsageError
from kvtui.kv.manifest import Identity, Origin, Shape, segment_names
from kvtui.messages import NO_TEXT, OlderCache, Settings
from kvtui.model.config import ModelConfig
from kvtui.session import migrate

DTYPES = ("bfloat16", "float16", "float32")
CONVERSATION_TOKENS = 2048


@dataclass(frozen=True)
class Plan:
    config: ModelConfig
    identity: Identity
    backend: Backend
    origin: Origin
    dataset: str
    text: TokenisedText  # with the template's opening in front, so that its positions are the context's
    segments: list[str]
    folder: Path
    skipped: list[tuple[str, str]] = field(default_factory=list)
    notes: tuple[str, ...] = ()
    unreached: tuple[str, ...] = ()  # the files after the context's end
    older: OlderCache | None = None  # only while this one has no cache

    @property
    def length(self) -> int:
        return len(self.text.ids)

    @property
    def has_text(self) -> bool:
        return self.origin.dataset != NO_TEXT

    @property
    def device(self) -> torch.device:
        return self.backend.device

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.identity.dtype)

    @property
    def shape(self) -> Shape:
        """For sizes only: the attention's scale is not known until the model has run."""
        return Shape(self.config.full_layers, *self.config.heads, scale=math.nan)


@functools.cache
def program_bytes() -> int:
    """The process's RAM at its first plan: the libraries, a tokenizer and a text, and no weights yet."""
    return psutil.Process().memory_info().rss


def plan_tokens(ids: np.ndarray, name: str, settings: Settings, config: ModelConfig) -> Plan:
    """For tokens that come from no file. `name` is the folder that their caches lie in."""
    blank = np.zeros(len(ids), np.int32)
    return plan_text(TokenisedText(ids.astype(np.int32), blank, [], "", [], "", blank), name, settings, config)


def plan_text(text: TokenisedText, name: str, settings: Settings, config: ModelConfig) -> Plan:
    backend, ids = choose_backend(settings.device), text.ids.astype("<i4").tobytes()
    program_bytes()
    if settings.dtype not in (None, *DTYPES):
        raise UsageError(f"There is no dtype {settings.dtype!r}. Use {', '.join(DTYPES)}.")
    factors = [each for each in (None, *config.yarn_factors) if len(text.ids) <= context_room(config, each)]
    if config.windows.is_longrope and (settings.context or 0) > config.window(None):
        factors = factors[-1:]  # a short text, and room for a long conversation
    if not settings.synthetic and not (factors and ids):
        most = context_room(config, [None, *config.yarn_factors][-1])
        raise KvtuiError(f"The context has {len(text.ids):,} tokens, and {config.name} takes from 1 to {most:,}.")
    dtype, yarn_factor = settings.dtype or backend.default_dtype(), None if settings.synthetic else factors[0]
    cards.require_dtype(backend.device, dtype)
    dataset, root = from_anywhere(settings.dataset), cache_root(settings.cache_dir)
    chosen = settings.context, settings.system, settings.dtype, settings.weights, settings.encoding, settings.exclude
    origin = Origin(config.name, dataset, *chosen)

    def folder_of(identity: Identity) -> Path:
        return root / name / config.hf_config.model_type / segment_names(identity, ids)[-1]

    identity = Identity(config.name, _revision(config, backend), dtype, settings.weights, yarn_factor)
    identity = migrate.identity_in_use(identity, config, folder_of)
    return Plan(config, identity, backend, origin, name, text, segment_names(identity, ids), folder_of(identity))


def _revision(config: ModelConfig, backend: Backend) -> str:
    """Random weights are drawn by the device, and each kind draws its own."""
    return config.revision if config.folder else f"{config.revision} {backend.name}"


def is_made_by(folder: Path, identity: Identity, config: ModelConfig, backend: Backend) -> bool:
    """Whether the cache in this folder was prefilled by the model as it is now."""
    if identity.model != config.name:
        return False
    return identity.revision == _revision(config, backend) or migrate.has_older_revision(folder, identity, config)


def context_room(config: ModelConfig, yarn_factor: float | None) -> int:
    """The window, less what is kept for the conversation."""
    window = config.window(yarn_factor)
    return window - min(CONVERSATION_TOKENS, window // 4)
