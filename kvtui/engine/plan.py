"""From settings to the exact tokens of a context, and so to its cache, without loading any weights."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from kvtui.corpus.datasets import load_corpus
from kvtui.corpus.tokens import TokenisedText, tokenise
from kvtui.engine.machine import built_in_context, choose_device, choose_dtype
from kvtui.errors import KvtuiError, UsageError
from kvtui.job import Job
from kvtui.messages import BUILT_IN_DATASETS, FileSpan, Settings
from kvtui.model.card import ModelCard
from kvtui.store.manifest import Identity, Origin, Shape, segment_names

CONVERSATION_TOKENS = 2048


@dataclass(frozen=True)
class Plan:
    card: ModelCard
    identity: Identity
    device: torch.device
    origin: Origin
    dataset: str
    text: TokenisedText  # with the template's opening in front, so that its positions are the context's
    skipped: list[tuple[str, str]]
    segments: list[str]
    folder: Path

    @property
    def length(self) -> int:
        return len(self.text.ids)

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.identity.dtype)

    @property
    def shape(self) -> Shape:
        """For sizes only: the attention's scale is not known until the model has run."""
        return Shape(self.card.full_layers, *self.card.heads, scale=math.nan)

    @property
    def text_start(self) -> int:
        return self.text.files[0].start if self.text.files else 0


def make_plan(settings: Settings, card: ModelCard, job: Job) -> Plan:
    device = choose_device(settings.device)
    if settings.weights not in (None, "int8", "int4"):
        raise UsageError(f"--weights takes int8 or int4, not {settings.weights!r}.")
    cache_dir = Path(settings.cache_dir).expanduser().resolve()
    built_in = settings.dataset in BUILT_IN_DATASETS
    skipped: list[tuple[str, str]] = []
    if settings.synthetic:
        blank = np.zeros(settings.context or built_in_context(device), np.int32)
        name, text, yarn_factor = "synthetic", TokenisedText(blank, blank, [], "", [], "", blank), None
    else:
        limit = settings.context or (built_in_context(device) if built_in else card.native_window)
        name, text, skipped = _read_text(settings, card, limit, cache_dir, job)
        yarn_factor = next(factor for factor in (None, *card.yarn_factors) if len(text.ids) <= _room(card, factor))
    dtype = choose_dtype(settings.dtype, device)
    # Random weights are drawn by the device, and each kind draws its own.
    revision = card.revision if card.folder else f"{card.revision} {device.type}"
    identity = Identity(card.name, revision, dtype, settings.weights, yarn_factor)
    segments = segment_names(identity, text.ids.astype("<i4").tobytes())
    dataset = settings.dataset if built_in else str(Path(settings.dataset).expanduser().resolve())
    origin = Origin(card.name, dataset, settings.context, settings.system, settings.dtype, settings.weights)
    folder = cache_dir / name / card.config.model_type / segments[-1]
    return Plan(card, identity, device, origin, name, text, skipped, segments, folder)


def _room(card: ModelCard, yarn_factor: float | None) -> int:
    window = card.window(yarn_factor)
    return window - min(CONVERSATION_TOKENS, window // 4)


def _read_text(
    settings: Settings, card: ModelCard, limit: int, cache_dir: Path, job: Job
) -> tuple[str, TokenisedText, list[tuple[str, str]]]:
    factors = [None, *(card.yarn_factors if settings.context else ())]
    factor = next((each for each in factors if limit <= card.window(each)), factors[-1])
    window, room = card.window(factor), _room(card, factor)
    too_long = KvtuiError(
        f"The text is too long for {card.name}: {limit:,} tokens were asked for, and its window of {window:,} holds "
        f"{room:,} beside the conversation. Use --context {room} to read that much, or a model with a longer window."
    )
    refuses_more = settings.context is not None and limit > window
    if refuses_more and settings.dataset == "niah":
        raise too_long
    opening = card.chat.opening(settings.system)
    budget = min(limit, room) - len(opening)
    if budget < 1:
        raise KvtuiError(
            f"The chat template and system prompt take {len(opening):,} tokens, which leaves none of "
            f"{min(limit, room):,} for the text. Raise --context, or shorten --system."
        )

    def encode(piece: str) -> tuple[list[int], list[tuple[int, int]]]:
        job.progress("read", "Reading the text")
        return card.chat.encode(piece)

    corpus = load_corpus(settings.dataset, budget, lambda piece: len(encode(piece)[0]), cache_dir / "downloads")
    text = tokenise(corpus, encode, budget)
    if refuses_more and text.left_out:
        raise too_long
    front, pieces = np.array(opening, np.int32), list(map(card.chat.piecewise_decoder(special=True), opening))
    template, template_ends = "".join(pieces), np.cumsum(list(map(len, pieces)), dtype=np.int32)
    text = replace(
        text,
        ids=np.concatenate([front, text.ids]),
        lines=np.concatenate([np.zeros_like(front), text.lines]),
        files=[FileSpan(file.name, file.start + len(front)) for file in text.files],
        characters=template + text.characters,
        ends=np.concatenate([template_ends, text.ends + len(template)]),
    )
    return corpus.name, text, corpus.skipped
