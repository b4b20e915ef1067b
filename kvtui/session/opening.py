"""Getting a plan's context: from its folder, prefilling first whatever is not there."""

import time

import torch

from kvtui.corpus.private import HASHED, claim
from kvtui.engine.prefill import Prefill, plan_prefill
from kvtui.engine.runner import ModelRunner
from kvtui.engine.synthetic import SyntheticContext
from kvtui.errors import KvtuiError
from kvtui.job import Job
from kvtui.kv.atomic import tidy
from kvtui.kv.catalogue import protect_caches
from kvtui.kv.context import Context, is_whole, resumable_segments
from kvtui.kv.locks import Hold, sole_writer
from kvtui.kv.manifest import (
    FORMAT_VERSION,
    MANIFEST,
    SEGMENT_TOKENS,
    TEXT_FILE,
    UNFINISHED,
    Manifest,
    Segment,
    Unfinished,
    segment_path,
    write_description,
    write_manifest,
)
from kvtui.kv.reuse import prefix_hits
from kvtui.kv.tensors import save_tensors
from kvtui.messages import Settings
from kvtui.model.loading.loader import Model
from kvtui.retrieval.streaming.streamer import Split
from kvtui.session import migrate
from kvtui.session.estimate import disk_bytes, disk_usage, kv_bytes, saved_context
from kvtui.session.plan import Plan
from kvtui.units import format_bytes


def open_context(plan: Plan, runner: ModelRunner, settings: Settings, job: Job) -> tuple[Context, int]:
    """The context, and how many of its tokens had to be computed."""
    if settings.synthetic:
        return SyntheticContext.for_model(runner, plan.length, plan.folder.parents[2]), 0
    computed = 0
    tidy(plan.folder)
    protect_caches(plan.folder.parents[2])
    while (context := saved_context(plan)) is None:
        with sole_writer(plan.folder, job, "prefill", "Waiting for another kvtui that is prefilling this text"):
            if not is_whole(plan.folder, plan.segments):  # another process may have finished it meanwhile
                computed += _prefill(plan, runner, settings, job)
    context.check(job, just_prefilled=computed > 0)
    migrate.upgrade(plan.folder, plan.identity, plan.segments, plan.config)
    context.mark_used()
    return context, computed


def _fit_arena(plan: Plan, model: Model, settings: Settings) -> tuple[int, Split]:
    spare = model.backend.spare_bytes()
    arena = spare if settings.arena is None else min(settings.arena, spare)
    chunk, split = plan_prefill(model, plan.length, arena)
    if split.slots and not settings.kv_stream:
        needed = kv_bytes(plan) * (plan.length + chunk) // plan.length
        raise KvtuiError(
            f"This prefill needs {format_bytes(needed)} for K and V ({needed:,} bytes), and {format_bytes(arena)} "
            f"is free for them ({arena:,}). Allow --kv-stream, which pages them, or lower --context."
        )
    return chunk, split


def _prefill(plan: Plan, runner: ModelRunner, settings: Settings, job: Job) -> int:
    folder, started = plan.folder, time.perf_counter()
    if (needed := disk_bytes(plan)) > (free := disk_usage(folder)[1]):
        raise KvtuiError(
            f"The cache needs {format_bytes(needed)} more in {folder}, and {format_bytes(free)} is free. "
            "Make room, lower --context, or choose another --cache-dir."
        )
    claim(folder.parent, HASHED)
    write_description(folder / UNFINISHED, Unfinished(FORMAT_VERSION, plan.origin, plan.length))
    (folder / MANIFEST).unlink(missing_ok=True)  # it has the sizes of files that are about to be replaced
    ids = torch.from_numpy(plan.text.ids)
    migrate.stamp(folder, plan.identity, plan.config)
    is_saved = resumable_segments(folder, plan.segments) == len(plan.segments)
    computed = 0 if is_saved else _compute(plan, runner, settings, job)
    runner.model.backend.release()
    save_tensors(folder / TEXT_FILE, {"ids": ids, "lines": torch.from_numpy(plan.text.lines)})
    segments = [
        Segment(name, len(tokens), segment_path(folder, name).stat().st_size)
        for name, tokens in zip(plan.segments, ids.split(SEGMENT_TOKENS), strict=True)
    ]
    description = plan.identity, runner.model.shape, plan.origin, plan.length, segments, plan.text.files
    write_manifest(folder, Manifest(FORMAT_VERSION, plan.segments[-1], *description, time.perf_counter() - started))
    (folder / UNFINISHED).unlink()
    return computed


def _compute(plan: Plan, runner: ModelRunner, settings: Settings, job: Job) -> int:
    """From the longest cached prefix that is not damaged."""
    arena = _fit_arena(plan, runner.model, settings)
    given = runner, torch.from_numpy(plan.text.ids), plan.folder, plan.segments, job
    for hit in prefix_hits(plan.folder, plan.segments, plan.identity, plan.text.ids):
        try:
            hold, prefill = Hold(hit.folder), Prefill(*given, hit)
        except (KvtuiError, OSError) as error:
            job.notice(f"The cache in {hit.folder} begins as this text does, but is not reused: {error}", warning=True)
            continue
        try:
            return prefill.run(*arena)
        finally:
            hold.release()
    return Prefill(*given).run(*arena)
