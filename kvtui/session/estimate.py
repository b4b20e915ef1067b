"""What a prefill will take in memory, disk and time, said before it starts."""

import contextlib
import math
import shutil
from pathlib import Path

from kvtui.backends.backend import CPU, HOST
from kvtui.backends.sketch import sketch_width
from kvtui.engine.prefill import prefill_work
from kvtui.engine.text_prefix import CALIBRATION_POSITIONS, KEEP_STATE_EVERY
from kvtui.errors import IndexRefused, KvtuiError
from kvtui.job import Job
from kvtui.kv.context import SavedContext, is_whole
from kvtui.kv.manifest import SEGMENT_TOKENS, read_manifest
from kvtui.kv.residency import leaves_room
from kvtui.kv.reuse import PrefixHit, prefix_hits
from kvtui.kv.sketches import Sketcher, sketch_bytes
from kvtui.messages import INDEXES, Estimated, FilePreview, IndexOffer, Settings, Usage
from kvtui.model.families import RECURRENT, SLIDING, layer_heads
from kvtui.model.loading.weights import Footprint, footprint
from kvtui.retrieval.indexes.contract import index_type
from kvtui.retrieval.quantised import packed_row_bytes
from kvtui.retrieval.registry import SERVER, TAILQ, parse_spec
from kvtui.session.plan import Plan, program_bytes
from kvtui.session.tail_build import FIT_TOKENS, GATE_TOKENS
from kvtui.units import format_bytes

_KERNEL_BYTES = 150_000_000  # the compiler and what it loads
_ALLOCATOR_SLACK = 1.2


def disk_usage(folder: Path) -> tuple[int, int]:
    """The total and free bytes of the disk that holds this folder, or will."""
    total, _, free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists()))
    return total, free


def _best_hit(plan: Plan) -> PrefixHit:
    return prefix_hits(plan.folder, plan.segments, plan.identity, plan.text.ids)[0]


def saved_tokens(plan: Plan) -> int:
    """In its own folder, or as a prefix of another cache."""
    return _best_hit(plan).tokens


def _head_bytes(plan: Plan) -> int:
    """One head's vector at one token, over all layers."""
    return len(plan.config.full_layers) * plan.config.heads[2] * plan.dtype.itemsize


def kv_bytes(plan: Plan) -> int:
    return 2 * plan.config.heads[1] * _head_bytes(plan) * plan.length


def disk_bytes(plan: Plan) -> int:
    """Still to be written. The files that are shared with another cache take no room."""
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
        + states * _state_bytes(plan)
        + 8 * length  # each token's id and line
    )


def _state_bytes(plan: Plan) -> int:
    """Of the sliding windows and the recurrent layers, which are saved at a segment's end."""
    text, total = plan.config.text_config, 0
    for number, kind in enumerate(plan.config.layer_kinds):
        if kind == SLIDING:
            total += 2 * math.prod(layer_heads(text, number)[1:]) * text.sliding_window * plan.dtype.itemsize
        elif kind == RECURRENT and hasattr(text, "mamba_n_heads"):
            inner, size = text.mamba_n_heads * text.mamba_d_head, text.mamba_d_state
            total += 4 * (inner * size + (inner + 2 * text.mamba_n_groups * size) * text.mamba_d_conv)
        elif kind == RECURRENT:
            inner, size = text.linear_num_value_heads * text.linear_value_head_dim, text.linear_key_head_dim
            total += 4 * (inner * size + (inner + 2 * text.linear_num_key_heads * size) * text.linear_conv_kernel_dim)
    return total


def _activation_floats(plan: Plan) -> int:
    """For each token of a chunk, in the layer that needs the most."""
    text, (heads, _, dim) = plan.config.text_config, plan.config.heads

    def size(*names: str) -> int:
        return next((value for name in names if isinstance(value := getattr(text, name, None), int) and value), 0)

    inner, chosen = size("moe_intermediate_size", "intermediate_size"), size("num_experts_per_tok")
    if chosen:  # experts take half a chunk at a time
        mlp = (
            chosen
            * (text.hidden_size + 4 * inner if plan.backend.has_own_memory else 4 * text.hidden_size + 3 * inner)
            // 2
        )
    else:
        mlp = 3 * size("shared_intermediate_size", "intermediate_size")
    delta = 16 * size("linear_num_value_heads") * size("linear_value_head_dim")
    mamba = 4 * size("mamba_n_heads") * (size("mamba_chunk_size") + size("mamba_d_state") + 2 * size("mamba_d_head"))
    recurrent = delta + mamba if RECURRENT in plan.config.layer_kinds else 0
    return int(6 * text.hidden_size + 4 * heads * dim + max(mlp, recurrent))


def prefill_bytes(plan: Plan) -> tuple[int, int]:
    """What a prefill takes beside the weights and the cache: on the device, and in RAM."""
    chunk, queries = min(plan.length, plan.backend.prefill_chunk), plan.config.heads[0] * _head_bytes(plan)
    activations = int(4 * chunk * _activation_floats(plan) * _ALLOCATOR_SLACK)
    for_maps = SEGMENT_TOKENS // 8 * queries * 4 // plan.dtype.itemsize  # the sketches are fitted to these, in float32
    samples = min(plan.length, CALIBRATION_POSITIONS) * min(plan.length, SEGMENT_TOKENS) // plan.length
    return activations + for_maps + kv_bytes(plan) * chunk // plan.length, 2 * samples * queries


def estimate(plan: Plan, settings: Settings, job: Job) -> Estimated:
    config, backend, shape, spec = plan.config, plan.backend, plan.shape, parse_spec(settings.retriever)
    loaded = footprint(config, plan.dtype, plan.identity.weights, job)
    weights, table = loaded.total, loaded.in_ram
    kv = len(shape.layers) * plan.length * packed_row_bytes(shape, spec.packing) if spec.packing else kv_bytes(plan)
    sketch = sketch_bytes(shape, plan.length) if spec.name == "native" else 0
    values = sketch if spec.tail == TAILQ else 0
    too_large = weights + kv > backend.total_bytes()
    streams = spec.name == "stream" or (spec.name == "full" and settings.kv_stream and too_large)
    ram, disk = HOST.total_bytes(), Usage(disk_bytes(plan), disk_usage(plan.folder)[1])
    saved = saved_tokens(plan)
    working, staged = prefill_bytes(plan) if saved < plan.length else (0, 0)
    program = program_bytes() + _KERNEL_BYTES + staged
    if not backend.has_own_memory:
        on_device, in_ram = None, Usage(program + weights + working + sketch + values + (0 if streams else kv), ram)
    else:
        is_near = (
            spec.name == "native" and not spec.packing and leaves_room(kv, backend.total_bytes() - weights + table)
        )
        resident = is_near or (spec.name in ("full", "topk") and not streams)
        held = weights - table + sketch + (kv if resident else 0)
        fitting = min(values, max(0, backend.total_bytes() - held))  # the rest of the values' sketch stays in RAM
        on_device = Usage(max(held + fitting, weights - table + working), backend.total_bytes())
        in_ram = Usage(program + table + (0 if resident else kv) + values - fitting, ram)
    too_heavy = f"The weights alone take {format_bytes(weights)}: choose a smaller model, or one in fewer bits."
    places = (("device memory", on_device), ("RAM", in_ram), ("disk", disk))
    warnings = [
        f"It needs {format_bytes(usage.used)} of {place}, of {format_bytes(usage.available)}. "
        + (too_heavy if place != "disk" and weights - table > usage.available else "Lower the context.")
        for place, usage in places
        if usage and usage.used > usage.available
    ]
    warnings += filter(None, [yarn_notice(plan), *weight_notices(loaded, plan)])
    width, rate = len(shape.layers) * shape.heads * shape.dim, backend.operations_per_s
    sizes = config.parameters[0] - config.parameters[1], width
    prefill_s = (prefill_work(plan.length, *sizes) - prefill_work(saved, *sizes)) / rate
    build_s = 0.0
    if spec.has_tailm and not any(plan.folder.glob("tailm/n*.safetensors")):
        step_s = backend.step_seconds(weights)
        build_s = (FIT_TOKENS + GATE_TOKENS) * step_s + 4 * CALIBRATION_POSITIONS * width * plan.length / rate
    return Estimated(
        settings, plan.length, saved, len(plan.text.files), plan.text.left_out, config.missing_bytes(job),
        on_device, in_ram, disk, prefill_s, build_s, warnings, index_offers(plan, settings),
        plan.skipped, list(plan.notes), plan.older, preview(plan),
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
    """Empty where there is nothing to say."""
    return plan.config.windows.notice(plan.identity.yarn_factor)


def weight_notices(loaded: Footprint, plan: Plan) -> list[str]:
    types, size = ", ".join(sorted(loaded.widened)), format_bytes(loaded.total)
    notices = {
        f"Its {types} tensors load through a wider format, so the weights take {size}, more than the file.": types,
        f"--weights {plan.identity.weights} rounds weights that were already quantised.": loaded.rounded_again,
    }
    return [text for text, applies in notices.items() if applies]
