"""Estimates a prefill's memory, disk space and time before it starts."""

import contextlib
import shutil
from pathlib import Path
from typing import NamedTuple

from kvtui.backends.backend import CPU, HOST
from kvtui.backends.sketch import sketch_width
from kvtui.engine.memory_plan import Needs, plan_memory, state_bytes
from kvtui.engine.prefill import prefill_work
from kvtui.engine.prefix import has_state
from kvtui.engine.text_prefix import CALIBRATION_POSITIONS, KEEP_STATE_EVERY
from kvtui.errors import IndexRefused, KvtuiError
from kvtui.job import Job
from kvtui.kv.context import SavedContext, is_whole
from kvtui.kv.manifest import SEGMENT_TOKENS, cache_folders, read_manifest
from kvtui.kv.reuse import PrefixHit, hit_in, own_hit
from kvtui.kv.sketches import Sketcher, sketch_bytes
from kvtui.kv.store import BlockStore
from kvtui.messages import INDEXES, Estimated, FilePreview, IndexOffer, Settings, Usage
from kvtui.model.loading.weights import Footprint, footprint
from kvtui.retrieval.indexes.contract import index_type
from kvtui.retrieval.registry import SERVER, parse_spec
from kvtui.session.fitting import describe, needs_of, packing_offer, shortfall, ways_out
from kvtui.session.plan import Plan, program_bytes
from kvtui.session.tail_build import FIT_TOKENS, GATE_TOKENS
from kvtui.units import format_bytes

_KERNEL_BYTES = 150_000_000  # the compiler and what it loads


def disk_usage(folder: Path) -> tuple[int, int]:
    """The total and free bytes of the disk that holds this folder, or will."""
    total, _, free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists()))
    return total, free


def other_texts(plan: Plan, job: Job) -> BlockStore:
    """A store with the blocks that the model's other caches pin."""
    cache_dir, model_type = plan.folder.parents[2], plan.folder.parent.name
    store = BlockStore(cache_dir, lambda text: job.notice(text, warning=True))
    store.add_texts(set(cache_folders(cache_dir, model_type)) - {plan.folder}, plan.identity)
    return store


def _best_hit(plan: Plan) -> PrefixHit:
    if (own := own_hit(plan.folder, plan.segments, plan.length)).tokens == plan.length:
        return own
    store = other_texts(plan, Job())
    match = store.longest_prefix(store.chain(plan.identity, plan.text.ids), has_state(plan.config))
    return hit_in(match.text, match.tokens, plan.length) if match.text and match.tokens > own.tokens else own


def saved_tokens(plan: Plan) -> int:
    """How many tokens are prefilled already, in the plan's own folder or as a prefix of another cache."""
    return _best_hit(plan).tokens


def _head_bytes(plan: Plan) -> int:
    """One head's vector at one token, over all layers."""
    return len(plan.config.full_layers) * plan.config.heads[2] * plan.dtype.itemsize


def kv_bytes(plan: Plan) -> int:
    return 2 * plan.config.heads[1] * _head_bytes(plan) * plan.length


def disk_bytes(plan: Plan) -> int:
    """The bytes still to be written. The files that are shared with another cache take no room."""
    if is_whole(plan.folder, plan.segments):
        return 0
    shape, length, count, hit = plan.shape, plan.length, len(plan.segments), _best_hit(plan)
    tokens, layers = length - hit.kept_tokens, len(shape.layers)
    # The first new segment gets the calibration queries of another cache's whole prefix, unless they stay as they are.
    samples = (
        0 if hit.calibration else min(length, CALIBRATION_POSITIONS) * (length if hit.manifest else tokens) // length
    )
    maps, maps_bytes = None, 3 * 4 * layers * shape.kv_heads * shape.dim * sketch_width(shape.dim)
    with contextlib.suppress(KvtuiError):
        maps = Sketcher.saved_in(hit.folder, CPU)
    has_maps = maps is not None and (maps.suits(length) or hit.calibration is not None)
    first = hit.kept_tokens // SEGMENT_TOKENS
    states = sum(index >= count - 2 or (index + 1) % KEEP_STATE_EVERY == 0 for index in range(first, count))
    return (
        kv_bytes(plan) * tokens // length
        + samples * shape.heads * _head_bytes(plan)
        + (4 * layers * shape.dim**2 if hit.calibration else 0)  # what moves the queries
        + (2 * sketch_bytes(shape, tokens) if has_maps else 2 * sketch_bytes(shape, length) + maps_bytes)
        + states * state_bytes(plan.config, plan.dtype)
        + 8 * length  # each token's id and line
    )


def _staged_bytes(plan: Plan) -> int:
    """The calibration queries that a prefill holds in RAM."""
    samples = min(plan.length, CALIBRATION_POSITIONS) * min(plan.length, SEGMENT_TOKENS) // plan.length
    return 2 * samples * plan.config.heads[0] * _head_bytes(plan)


class _Memory(NamedTuple):
    device: Usage | None
    ram: Usage
    warnings: list[str]
    notes: list[str]


def _on_gpu(plan: Plan, needs: Needs, settings: Settings, prefills: bool, program: int, ram: int) -> _Memory:
    backend, left = plan.backend, HOST.spare_bytes() + HOST.held_bytes() - program
    vram, beside = (
        backend.free_bytes() + backend.held_bytes() - needs.weights.gaps,
        needs.weights.gaps + backend.context_bytes,
    )
    memory = plan_memory(needs, vram, left)
    problem, placed = shortfall(plan, needs, memory, vram, left, prefills), describe(plan, needs.weights, memory.decode)
    is_slow = memory.decode.streamed_layers > 0
    warnings = (
        [f"{problem} {ways_out(needs, settings)}"]
        if problem
        else [placed * is_slow, packing_offer(plan, memory, settings, left)]
    )
    device = Usage(memory.vram(prefills) + beside, max(0, vram + beside))
    in_ram = Usage(program + memory.pinned + memory.context.ram, ram)
    return _Memory(device, in_ram, warnings, [placed] if placed and not (problem or is_slow) else [])


def _on_cpu(needs: Needs, settings: Settings, prefills: bool, program: int, ram: int) -> _Memory:
    weights, context, spec = needs.weights.total, needs.context, parse_spec(settings.retriever)
    used = program + weights + needs.prefill_bytes(needs.chunk) * prefills + context.sketches
    is_mapped = spec.name == "native" and not spec.packing and used + context.rows > ram
    is_streamed = spec.name == "stream" or (spec.name == "full" and settings.kv_stream and used + context.rows > ram)
    used += 0 if is_mapped or is_streamed else context.rows
    too_heavy = f"The weights take {format_bytes(weights)}: choose a smaller model, or one in fewer bits."
    warnings = {
        f"It needs {format_bytes(used)} of RAM, of {format_bytes(ram)}. "
        + (too_heavy if program + weights > ram else "Lower the context."): used > ram,
        f"RAM cannot hold K and V ({format_bytes(context.rows)}), so rows are read from the disk.": is_mapped
        and used <= ram,
    }
    return _Memory(None, Usage(used, ram), [text for text, applies in warnings.items() if applies], [])


def estimate(plan: Plan, settings: Settings, job: Job) -> Estimated:
    config, backend, shape, spec = plan.config, plan.backend, plan.shape, parse_spec(settings.retriever)
    loaded = footprint(config, plan.dtype, plan.identity.weights, job, plan.backend.device)
    needs, saved = needs_of(plan, loaded, settings), saved_tokens(plan)
    prefills = saved < plan.length and not settings.synthetic
    program = program_bytes() + _KERNEL_BYTES + _staged_bytes(plan) * prefills
    ram = min(HOST.total_bytes(), HOST.free_bytes() + HOST.held_bytes())  # what is open now would be closed first
    if backend.has_own_memory:
        memory = _on_gpu(plan, needs, settings, prefills, program, ram)
    else:
        memory = _on_cpu(needs, settings, prefills, program, ram)
    disk = Usage(disk_bytes(plan), disk_usage(plan.folder)[1])
    too_long = f"It needs {format_bytes(disk.used)} of disk, of {format_bytes(disk.available)}. Lower the context."
    said = [*memory.warnings, too_long * (disk.used > disk.available), yarn_notice(plan), *weight_notices(loaded, plan)]
    warnings = [text for text in said if text]
    width, rate = len(shape.layers) * shape.heads * shape.dim, backend.operations_per_s
    sizes = config.parameters[0] - config.parameters[1], width
    prefill_s = (prefill_work(plan.length, *sizes) - prefill_work(saved, *sizes)) / rate
    build_s = 0.0
    if spec.has_tailm and not any(plan.folder.glob("tailm/n*.safetensors")):
        step_s = backend.step_seconds(loaded.total)
        build_s = (FIT_TOKENS + GATE_TOKENS) * step_s + 4 * CALIBRATION_POSITIONS * width * plan.length / rate
    return Estimated(
        settings, plan.length, saved, len(plan.text.files), plan.text.left_out, config.missing_bytes(job),
        memory.device, memory.ram, disk, prefill_s, build_s, warnings, index_offers(plan, settings),
        plan.skipped, [*plan.notes, *memory.notes], plan.older, preview(plan),
    )  # fmt: skip


def preview(plan: Plan) -> list[FilePreview]:
    text, found = plan.text, []
    for file, stop in zip(text.files, [*(file.start for file in text.files[1:]), plan.length], strict=False):
        characters = text.characters[text.ends[file.start - 1] if file.start else 0 : text.ends[stop - 1]]
        found.append(FilePreview(file.name, stop - file.start, characters))
    return found + [FilePreview(name, 0, "") for name in plan.unreached]


def index_offers(plan: Plan, settings: Settings) -> list[IndexOffer]:
    context, offers = saved_context(plan), []
    for spec in map(parse_spec, INDEXES):
        kind, built = index_type(spec), False
        if context and spec.name != SERVER:  # only the server knows what it holds
            with contextlib.suppress(IndexRefused):
                kind(context, spec, settings).require()
                built = True
        obstacle = "no --url" if spec.name == SERVER and not settings.url else ""
        offers.append(IndexOffer(str(spec), *kind.cost(plan.shape, plan.length, spec), built, obstacle))
    return offers


def saved_context(plan: Plan) -> SavedContext | None:
    manifest = read_manifest(plan.folder) if is_whole(plan.folder, plan.segments) else None
    return SavedContext(plan.folder, manifest) if manifest else None


def yarn_notice(plan: Plan) -> str:
    """The notice about RoPE scaling, or an empty string."""
    return plan.config.windows.notice(plan.identity.yarn_factor)


def weight_notices(loaded: Footprint, plan: Plan) -> list[str]:
    types, size = ", ".join(sorted(loaded.widened)), format_bytes(loaded.total)
    notices = {
        f"Its {types} tensors load through a wider format, so the weights take {size}, more than the file.": types,
        f"--weights {plan.identity.weights} rounds weights that were already quantised.": loaded.rounded_again,
    }
    return [text for text, applies in notices.items() if applies]
