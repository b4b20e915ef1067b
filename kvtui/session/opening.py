"""Getting a plan's context: from its folder, prefilling first whatever is not there."""

import time
from contextlib import closing
from functools import partial

import torch

from kvtui.corpus.private import HASHED, claim
from kvtui.engine.prefill import prefill
from kvtui.engine.prefix import row_bytes
from kvtui.engine.runner import ModelRunner
from kvtui.engine.synthetic import SyntheticContext
from kvtui.engine.text_prefix import TextPrefix
from kvtui.errors import KvtuiError
from kvtui.job import Job
from kvtui.kv.atomic import tidy
from kvtui.kv.catalogue import protect_caches
from kvtui.kv.context import Context, is_whole
from kvtui.kv.locks import sole_writer
from kvtui.kv.manifest import (
    MANIFEST,
    MANIFEST_VERSION,
    TEXT_FILE,
    UNFINISHED,
    Manifest,
    Segment,
    Unfinished,
    segment_path,
    write_description,
    write_manifest,
)
from kvtui.kv.reuse import PrefixHit, own_hit
from kvtui.kv.tensors import save_tensors
from kvtui.messages import Settings
from kvtui.model.loading.loader import Model
from kvtui.retrieval.streaming.streamer import Split, split_arena
from kvtui.session import migrate
from kvtui.session.estimate import disk_bytes, disk_usage, kv_bytes, other_texts, saved_context
from kvtui.session.fitting import Fitting
from kvtui.session.plan import Plan
from kvtui.units import format_bytes


def open_context(
    plan: Plan, runner: ModelRunner, fitting: Fitting, settings: Settings, job: Job
) -> tuple[Context, int]:
    """The context, and how many of its tokens had to be computed."""
    if settings.synthetic:
        return SyntheticContext.for_model(runner, plan.length, plan.folder.parents[2]), 0
    computed = 0
    tidy(plan.folder)
    protect_caches(plan.folder.parents[2])
    while (context := saved_context(plan)) is None:
        with sole_writer(plan.folder, job, "prefill", "Waiting for another kvtui that is prefilling this text"):
            if not is_whole(plan.folder, plan.segments):  # another process may have finished it meanwhile
                computed += fitting.retrying(partial(_prefill, plan, runner, fitting, settings, job), job)
    context.check(job, just_prefilled=computed > 0)
    migrate.upgrade(plan.folder, plan.identity, [each.name for each in context.manifest.segments], plan.config)
    context.mark_used()
    return context, computed


def _fit_arena(plan: Plan, model: Model, fitting: Fitting, settings: Settings) -> tuple[int, Split]:
    (chunk, arena), layers, row = fitting.for_prefill(), len(model.shape.layers), row_bytes(model)
    split = split_arena(arena, chunk * layers * row, plan.length, layers, row, model.backend)
    if split.slots and not settings.kv_stream:
        needed = kv_bytes(plan) * (plan.length + chunk) // plan.length
        raise KvtuiError(
            f"This prefill needs {format_bytes(needed)} for K and V ({needed:,} bytes), and {format_bytes(arena)} "
            f"is free for them ({arena:,}). Allow --kv-stream, which pages them, or lower --context."
        )
    return chunk, split


def _prefill(plan: Plan, runner: ModelRunner, fitting: Fitting, settings: Settings, job: Job) -> int:
    folder, started = plan.folder, time.perf_counter()
    if (needed := disk_bytes(plan)) > (free := disk_usage(folder)[1]):
        raise KvtuiError(
            f"The cache needs {format_bytes(needed)} more in {folder}, and {format_bytes(free)} is free. "
            "Make room, lower --context, or choose another --cache-dir."
        )
    claim(folder.parent, HASHED)
    _describe(plan, hit := own_hit(folder, plan.segments, plan.length))
    (folder / MANIFEST).unlink(missing_ok=True)  # it has the sizes of files that are about to be replaced
    migrate.stamp(folder, plan.identity, plan.config)
    if hit.tokens < plan.length:
        arena = _fit_arena(plan, runner.model, fitting, settings)
        with closing(other_texts(plan, job)) as store:
            prefix = TextPrefix(runner.model, store, plan.text.ids, plan.segments, hit, arena, job)
            _describe(plan, hit := prefix.hit)
            runner.model.backend.release()
            for _ in prefill(runner, prefix, job):
                pass
            del prefix  # with its pinned RAM
    runner.model.backend.release()
    text = plan.text
    save_tensors(folder / TEXT_FILE, {"ids": torch.from_numpy(text.ids), "lines": torch.from_numpy(text.lines)})
    layout = hit.layout(plan.segments, plan.length)
    segments = [Segment(each.name, each.tokens, segment_path(folder, each.name).stat().st_size) for each in layout]
    described = plan.segments[-1], plan.identity, runner.model.shape, plan.origin, plan.length, segments, text.files
    manifest = Manifest(MANIFEST_VERSION, *described, time.perf_counter() - started, calibration=hit.calibration)
    pinned = {segment_path(folder, name) for name in manifest.pinned}
    for unused in set(folder.glob(segment_path(folder, "*").name)) - pinned:
        unused.unlink()  # an earlier attempt began from another prefix
    write_manifest(folder, manifest)
    (folder / UNFINISHED).unlink()
    return plan.length - hit.tokens


def _describe(plan: Plan, hit: PrefixHit) -> None:
    """Record the files that the prefill will have, so that it can resume."""
    segments = hit.layout(plan.segments, plan.length)
    unfinished = Unfinished(MANIFEST_VERSION, plan.origin, plan.length, segments=segments, calibration=hit.calibration)
    write_description(plan.folder / UNFINISHED, unfinished)
