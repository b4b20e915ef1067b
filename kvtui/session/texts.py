"""From settings to a plan: the tokens come from a dataset's files, or from a saved cache's own folder."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from msgspec import structs

from kvtui.backends.backend import Backend, choose_backend
from kvtui.chat.template import ChatTemplate
from kvtui.corpus.changes import ChangeFinder
from kvtui.corpus.datasets import load_corpus
from kvtui.corpus.names import as_path, downloads_folder
from kvtui.corpus.reading import READER
from kvtui.corpus.squad import is_downloaded
from kvtui.corpus.text import Corpus, ReadOptions, reread_notice
from kvtui.corpus.tokens import TokenisedText, tokenise
from kvtui.errors import KvtuiError, UsageError
from kvtui.job import Job
from kvtui.kv.context import is_whole
from kvtui.kv.faults import Damaged
from kvtui.kv.manifest import (
    MANIFEST,
    TEXT_FILE,
    Identity,
    Manifest,
    Origin,
    by_last_use,
    prefilled_ns,
    read_manifest,
    segment_names,
)
from kvtui.kv.tensors import map_tensors
from kvtui.messages import BUILT_IN_DATASETS, NO_TEXT, Changes, OlderCache, Settings
from kvtui.messages.citations import place_name
from kvtui.model.config import ModelConfig
from kvtui.session import migrate
from kvtui.session.plan import Plan, context_room, is_made_by, plan_text, plan_tokens


def make_plan(settings: Settings, config: ModelConfig, job: Job) -> Plan:
    backend = choose_backend(settings.device)
    if settings.weights not in (None, "int8", "int4"):
        raise UsageError(f"--weights takes int8 or int4, not {settings.weights!r}.")
    if settings.saved is not None:
        return _reopened(as_path(settings.saved).resolve(), settings, config, backend, job)
    if settings.synthetic:
        return plan_tokens(np.zeros(settings.context or backend.default_context()), "synthetic", settings, config)
    if settings.dataset == NO_TEXT:
        return _opening_plan(settings, config)
    plan = _read_plan(settings, config, config.template, backend, job)
    if (plan.folder / MANIFEST).exists() or not any(plan.folder.parent.glob(f"*/{MANIFEST}")):
        return plan
    if (released := migrate.ReleasedTemplate(config.template)).may_have_cache(settings.system, settings.thinking):
        older = _read_plan(settings, config, released, backend, job)
        if (older.folder / MANIFEST).exists():
            return replace(older, notes=(*older.notes, migrate.RELEASED_TOKENS_NOTE))
    return plan


def opens_with_thinking(plan: Plan, thinking: bool) -> bool:
    """False if the template's switch stands before the context, and this cache has it the other way."""
    template, system = plan.config.template, plan.origin.system
    if not ((plan.text.files or not plan.has_text) and template.thinking_needs_prefill(system)):
        return True
    opening = plan.text.ids[: plan.text.files[0].start if plan.has_text else None]
    return thinking == (opening.tolist() == template.opening(system, True))


def thinking_notice(plan: Plan, thinking: bool) -> str:
    """Why this setting does not have its effect on this cache, or nothing if it does."""
    template = plan.config.template
    if not opens_with_thinking(plan, thinking):
        was, wanted = ("off", "on") if thinking else ("on", "off")
        return (
            f"This model's thinking switch stands before the text, and this cache has it {was}. "
            f"Turning it {wanted} needs another prefill: open the text again with thinking {wanted}."
        )
    if not thinking or template.thinking_changes(plan.origin.system):
        return ""
    if template.can_think:
        return "This model's thinking switch is part of its own system prompt, which --system replaces. Leave that out."
    if template.always_thinks:
        return "This model always reasons first, so turning thinking on or off changes nothing."
    return "This model has no thinking mode, so turning it on changes nothing."


def _opening_plan(settings: Settings, config: ModelConfig) -> Plan:
    """For a chat without a text. Its cache holds only what the template puts before the first question."""
    ids = np.array(config.template.opening(settings.system, settings.thinking), np.int32)
    text = TokenisedText(ids, np.zeros_like(ids), [], "", [], *config.template.spelling(ids.tolist()))
    plan = plan_text(text, NO_TEXT, structs.replace(settings, context=None), config)
    return replace(plan, notes=("--context limits a text, so here it has no effect.",) * bool(settings.context))


def _read_plan(settings: Settings, config: ModelConfig, template: ChatTemplate, backend: Backend, job: Job) -> Plan:
    built_in = settings.dataset in BUILT_IN_DATASETS
    limit = settings.context or (backend.default_context() if built_in else config.native_window)
    corpus, text = _read_text(settings, config, template, limit, job)
    plan = replace(
        plan_text(text, corpus.name, settings, config),
        skipped=corpus.all_skipped(),
        notes=tuple(corpus.all_notes()),
        unreached=_unreached(corpus, text),
    )
    return plan if built_in or (plan.folder / MANIFEST).exists() else _beside_older(plan, corpus, job)


def cached_plan(plan: Plan, job: Job) -> Plan | None:
    """The plan, if it needs no prefill. Else that of the cache in which an earlier reader has the same files."""
    if is_whole(plan.folder, plan.segments):
        return plan
    if plan.older is None or not (names := plan.older.changes.reread) or plan.older.changes != Changes(reread=names):
        return None
    folder = Path(plan.older.folder)
    if (manifest := read_manifest(folder)) is None:
        return None
    older = _saved_plan(folder, manifest, plan.config, plan.backend, job)
    note = f"{reread_notice(names)} This cache has the earlier reading; prefill again for the new one."
    return replace(older, notes=(note,)) if is_whole(folder, older.segments) else None


def _unreached(corpus: Corpus, text: TokenisedText) -> tuple[str, ...]:
    names = [document.name for document in corpus.documents]
    return tuple(name for name in names[names.index(text.files[-1].name) + 1 :] if name not in corpus.skipped)


def _reopened(folder: Path, settings: Settings, config: ModelConfig, backend: Backend, job: Job) -> Plan:
    if (manifest := read_manifest(folder)) is None:
        raise KvtuiError(f"There is no cache in {folder} any more. Prefill the text again.")
    identity = manifest.identity
    if not is_made_by(folder, identity, config, backend):
        raise KvtuiError(
            f"{folder} was prefilled by {identity.model} at revision {identity.revision[:12]}, and {config.name} is at "
            f"{config.revision[:12]}: its weights, tokenizer or template are not the same. Prefill the text again.",
            action="open_text",
        )
    plan, dataset = _saved_plan(folder, manifest, config, backend, job), manifest.origin.dataset
    thinking = not opens_with_thinking(plan, False)
    if dataset in ("niah", NO_TEXT) or (dataset == "squad" and is_downloaded(downloads_folder(settings.cache_dir))):
        # Its questions are not saved with it, and making it again takes neither the user's files nor a network.
        again = structs.replace(settings, saved=None, thinking=thinking, **structs.asdict(manifest.origin))
        if (remade := make_plan(again, config, job)).folder == folder:
            return remade
    migrate.require_same_opening(folder, manifest, plan.text.ids, thinking, config)
    return plan


def _saved_plan(folder: Path, manifest: Manifest, config: ModelConfig, backend: Backend, job: Job) -> Plan:
    text = _saved_text(folder, manifest, config.template, job)
    segments = segment_names(manifest.identity, text.ids.astype("<i4").tobytes())
    return Plan(config, manifest.identity, backend, manifest.origin, folder.parents[1].name, text, segments, folder)


def _beside_older(plan: Plan, corpus: Corpus, job: Job) -> Plan:
    """Add to the plan the cache that this text had before its files changed, if there is one."""
    found = last_of_origin(plan.folder.parent, plan.origin, plan.identity)
    if found is None:
        return plan
    folder, manifest = found
    files, prefilled = manifest.files, prefilled_ns(folder)
    try:
        changes = ChangeFinder(files, prefilled).among(corpus, job)
        if changes == Changes() and any(file.reader < READER for file in files):
            older = _saved_plan(folder, manifest, plan.config, plan.backend, job)
            opening = plan.text.files[0].start
            # An earlier kvtui only ordered or headed the same files in another way.
            if np.array_equal(older.text.ids[:opening], plan.text.ids[:opening]):
                return replace(older, skipped=plan.skipped, notes=plan.notes, unreached=plan.unreached)
    except Damaged:  # said if someone opens it; it must not stand in the way of a new prefill
        return plan
    if changes == Changes() and plan.config.template.thinking_needs_prefill(plan.origin.system):
        return plan  # it is the same text, with thinking the other way
    return replace(plan, older=OlderCache(str(folder), changes))


def _read_text(
    settings: Settings, config: ModelConfig, template: ChatTemplate, limit: int, job: Job
) -> tuple[Corpus, TokenisedText]:
    factors = [None, *config.yarn_factors]
    factor = next((each for each in factors if limit <= config.window(each)), factors[-1])
    window, room = config.window(factor), context_room(config, factor)
    too_long = KvtuiError(
        f"The text is too long for {config.name}: {limit:,} tokens were asked for, and its window of {window:,} holds "
        f"{room:,} beside the conversation. Use --context {room} to read that much, or a model with a longer window."
    )
    refuses_more = settings.context is not None and limit > window
    if refuses_more and settings.dataset in ("niah", "qdrant"):
        raise too_long
    opening = template.opening(settings.system, settings.thinking)
    lead = template.lead(settings.system, settings.thinking)
    budget = min(limit, room) - len(opening)
    if budget < 1:
        raise KvtuiError(
            f"The chat template and system prompt take {len(opening):,} tokens, which leaves none of "
            f"{min(limit, room):,} for the text. Raise --context, or shorten --system."
        )

    def encode(piece: str) -> tuple[list[int], list[tuple[int, int]]]:
        job.progress("read", "Reading the text")
        return template.encode(piece)

    downloads = downloads_folder(settings.cache_dir)
    options = ReadOptions.of(settings)
    corpus = load_corpus(settings.dataset, budget, lambda piece: len(encode(piece)[0]), downloads, job, options)
    text = tokenise(corpus, encode, budget, lead)
    if refuses_more and text.left_out:
        raise too_long
    front, (spelled, spelled_ends) = np.array(opening, np.int32), template.spelling(opening)
    return corpus, replace(
        text,
        ids=np.concatenate([front, text.ids]),
        lines=np.concatenate([np.zeros_like(front), text.lines]),
        files=[structs.replace(file, start=file.start + len(front)) for file in text.files],
        characters=spelled + lead + text.characters,
        ends=np.concatenate([spelled_ends, text.ends + len(spelled + lead)]),
    )


def _saved_text(folder: Path, manifest: Manifest, template: ChatTemplate, job: Job) -> TokenisedText:
    job.progress("read", "Reading the saved text")
    tensors = map_tensors(folder / TEXT_FILE)
    ids, lines = tensors["ids"].numpy().copy(), tensors["lines"].numpy().copy()
    if segment_names(manifest.identity, ids.astype("<i4").tobytes())[-1:] != [manifest.fingerprint]:
        raise Damaged(folder / TEXT_FILE, "its tokens are not those that were prefilled")
    if not manifest.files:  # it was prefilled from bare tokens
        return TokenisedText(ids, lines, [], "", [], *template.spelling(ids.tolist()))
    last = manifest.files[-1]
    place = place_name(last.name, max(1, int(lines[-1])), last.paged)
    left_out = f"This cache ends at {place}, leaving out the rest of the text." if last.cut else ""
    return TokenisedText(ids, lines, manifest.files, left_out, [], *template.spelling(ids.tolist()))


def last_of_origin(caches: Path, origin: Origin, identity: Identity) -> tuple[Path, Manifest] | None:
    """Of the caches in this folder, the one used last that came from the same settings and model."""
    for folder, manifest in by_last_use(path.parent for path in caches.glob(f"*/{MANIFEST}")):
        if (manifest.origin, manifest.identity) == (origin, identity):
            return folder, manifest
    return None
