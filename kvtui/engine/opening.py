"""Getting a plan's context: from its folder, prefilling first whatever is not there."""

import time

import torch

from kvtui.engine.estimate import disk_bytes, disk_usage, kv_bytes, saved_context, saved_tokens
from kvtui.engine.plan import Plan
from kvtui.errors import KvtuiError
from kvtui.job import Job
from kvtui.kernels import memory
from kvtui.kernels.partial import empty_partial
from kvtui.messages import Settings
from kvtui.model.live import LiveTokens
from kvtui.model.loaded import Model
from kvtui.model.prefill import Prefill, plan_prefill
from kvtui.retrieval.arena import Split
from kvtui.store.context import TEXT_FILE, Context, is_whole, segment_path
from kvtui.store.locks import sole_writer
from kvtui.store.manifest import (
    FORMAT_VERSION,
    SEGMENT_TOKENS,
    Manifest,
    Segment,
    appearing,
    write_manifest,
)
from kvtui.store.synthetic import SyntheticContext
from kvtui.store.tensors import save_tensors
from kvtui.units import format_bytes

_CACHE_TAG = (
    "Signature: 8a477f597d28d172789f06886806bc55\n# kvtui's caches. Backups and kvtui's own -d skip this folder.\n"
)


def open_context(plan: Plan, model: Model, settings: Settings, job: Job) -> tuple[Context, int]:
    """The context, and how many of its tokens had to be computed."""
    if settings.synthetic:
        live = LiveTokens(model)  # a few tokens give the recurrent layers a state to start from
        live.forward(torch.arange(2, 10, device=model.device), lambda layer, query: empty_partial(query))
        return SyntheticContext(
            model.shape, model.dtype, plan.length, model.device, plan.folder.parents[2], live.mark().state
        ), 0
    computed = 0
    if not is_whole(plan.folder, plan.segments):
        with sole_writer(plan.folder, job, "prefill", "Waiting for another kvtui that is prefilling this text"):
            if not is_whole(plan.folder, plan.segments):  # another process may have finished it meanwhile
                computed = _prefill(plan, model, settings, job)
    context = saved_context(plan)
    assert context is not None
    context.mark_used()
    return context, computed


def _fit_arena(plan: Plan, model: Model, settings: Settings) -> tuple[int, Split]:
    spare = memory.spare_bytes(model.device)
    arena = spare if settings.arena is None else min(settings.arena, spare)
    chunk, split = plan_prefill(model, plan.length, arena)
    if split.slots and not settings.kv_stream:
        needed = kv_bytes(plan) * (plan.length + chunk) // plan.length
        raise KvtuiError(
            f"This prefill needs {format_bytes(needed)} for K and V ({needed:,} bytes), and {format_bytes(arena)} "
            f"is free for them ({arena:,}). Allow --kv-stream, which pages them, or lower --context."
        )
    return chunk, split


def _prefill(plan: Plan, model: Model, settings: Settings, job: Job) -> int:
    folder, started = plan.folder, time.perf_counter()
    if (needed := disk_bytes(plan)) > (free := disk_usage(folder)[1]):
        raise KvtuiError(
            f"The cache needs {format_bytes(needed)} more in {folder}, and {format_bytes(free)} is free. "
            "Make room, lower --context, or choose another --cache-dir."
        )
    with appearing(folder.parent / "CACHEDIR.TAG") as draft:
        draft.write_text(_CACHE_TAG)
    ids, computed = torch.from_numpy(plan.text.ids), 0
    if saved_tokens(plan) < plan.length:
        computed = Prefill(model, ids, folder, plan.segments, *_fit_arena(plan, model, settings), job).run()
        memory.release(model.device)
    save_tensors(folder / TEXT_FILE, {"ids": ids, "lines": torch.from_numpy(plan.text.lines)})
    segments = [
        Segment(name, len(tokens), segment_path(folder, name).stat().st_size)
        for name, tokens in zip(plan.segments, ids.split(SEGMENT_TOKENS), strict=True)
    ]
    description = plan.identity, model.shape, plan.origin, plan.length, segments, plan.text.files
    manifest = Manifest(FORMAT_VERSION, plan.segments[-1], *description, time.perf_counter() - started)
    write_manifest(folder, manifest)
    return computed
