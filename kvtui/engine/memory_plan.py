"""One plan for all memory: which weights, sketches and rows lie in VRAM, and how large a prefill's chunk is.

A prefill and the answers after it need different things beside the weights, so each has a placement of its own. The
plan is arithmetic on sizes. The estimate shows it, and the session carries it out.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from kvtui.backends.backend import Backend
from kvtui.backends.pass_table import PASS_TOKENS
from kvtui.backends.sketch import MOST_SCRATCH_BYTES, scratch_bytes
from kvtui.kv.manifest import SEGMENT_TOKENS, Shape
from kvtui.kv.placement import ContextBytes, ContextPlacement
from kvtui.messages import Settings
from kvtui.model.config import ModelConfig
from kvtui.model.families import RECURRENT, SLIDING, layer_heads
from kvtui.model.loading.weights import Footprint
from kvtui.model.offload import Placement
from kvtui.retrieval.native import search_bytes
from kvtui.retrieval.quantised import packed_row_bytes
from kvtui.retrieval.registry import TAILQ, parse_spec

_ALLOCATOR_SLACK = 1.2
_SLAB_BYTES = 2**27  # a prefill, a long question and priming the MTP head widen packed weights a slab at a time
_STEP_BYTES = 224 * 2**20  # logits, drafts, and the libraries' workspaces
_LIVE_TOKENS, _QUESTION_TOKENS = 3072, 256  # a conversation of 2,048 tokens, while its buffers double
_STATES = 3  # of recurrent layers: the sequence's, its newest snapshot, and one for a trial or for priming
SMALLEST_CHUNK, _SMALLEST_FAST_CHUNK = 256, 1024
_RING_PAGES = 4
_SAMPLED_BYTES = 2**28  # streaming so much takes about as long as a round's samples of one layer's values in RAM


def token_bytes(shape: Shape, dtype: torch.dtype) -> int:
    """One token's K and V, over all layers."""
    return 2 * len(shape.layers) * shape.kv_heads * shape.dim * dtype.itemsize


def state_bytes(config: ModelConfig, dtype: torch.dtype) -> int:
    """Of one sequence's sliding windows and recurrent layers."""
    text, total = config.text_config, 0
    for number, kind in enumerate(config.layer_kinds):
        if kind == SLIDING:
            total += 2 * math.prod(layer_heads(text, number)[1:]) * text.sliding_window * dtype.itemsize
        elif kind == RECURRENT and hasattr(text, "mamba_n_heads"):
            inner, size = text.mamba_n_heads * text.mamba_d_head, text.mamba_d_state
            total += 4 * (inner * size + (inner + 2 * text.mamba_n_groups * size) * text.mamba_d_conv)
        elif kind == RECURRENT:
            inner, size = text.linear_num_value_heads * text.linear_value_head_dim, text.linear_key_head_dim
            total += 4 * (inner * size + (inner + 2 * text.linear_num_key_heads * size) * text.linear_conv_kernel_dim)
    return total


def _activation_bytes(config: ModelConfig, backend: Backend) -> int:
    """For each token of a chunk, in the layer that needs the most."""
    text, (heads, _, dim) = config.text_config, config.heads

    def size(*names: str) -> int:
        return next((value for name in names if isinstance(value := getattr(text, name, None), int) and value), 0)

    inner, chosen = size("moe_intermediate_size", "intermediate_size"), size("num_experts_per_tok", "top_k_experts")
    if chosen:  # on a CPU, experts take half a chunk at a time
        mlp = chosen * (
            text.hidden_size + 4 * inner if backend.has_own_memory else (4 * text.hidden_size + 3 * inner) // 2
        )
    else:
        mlp = 3 * size("shared_intermediate_size", "intermediate_size") * (1 + size("use_double_wide_mlp"))
    delta = (8 if backend.has_own_memory else 16) * size("linear_num_value_heads") * size("linear_value_head_dim")
    mamba = 4 * size("mamba_n_heads") * (size("mamba_chunk_size") + size("mamba_d_state") + 2 * size("mamba_d_head"))
    recurrent = delta + mamba if RECURRENT in config.layer_kinds else 0
    widest = max(6 * heads * dim, mlp, recurrent) if backend.has_own_memory else 4 * heads * dim + max(mlp, recurrent)
    per_layer = size("hidden_size_per_layer_input") * text.num_hidden_layers  # Gemma 4 holds them for the whole pass
    return int(4 * (6 * text.hidden_size + per_layer + max(widest, 3 * per_layer)) * _ALLOCATOR_SLACK)


@dataclass(frozen=True)
class Needs:
    """What a model, a context and a retriever take, in bytes."""

    weights: Footprint
    context: ContextBytes  # what the retriever holds
    steps: int  # live tokens, recurrent states, drafts and a step's activations
    states: int  # the part of `steps` that is in VRAM before a retriever is built
    chunk: int  # tokens in a prefill's chunk, where memory allows
    served_chunk: int
    prefill_fixed: int
    prefill_token: int  # for each token of a chunk
    arena: int  # the most that a prefill keeps of the earlier tokens' K and V
    ring: int  # the least through which a prefill can stream K and V
    is_serving: bool = False  # prefills then run between steps, so both must fit at once

    @staticmethod
    def of(
        config: ModelConfig,
        weights: Footprint,
        backend: Backend,
        dtype: torch.dtype,
        length: int,
        settings: Settings,
        is_serving: bool = False,
    ) -> "Needs":
        shape = Shape(config.full_layers, *config.heads, scale=math.nan)
        token, state, activations = (
            token_bytes(shape, dtype),
            state_bytes(config, dtype),
            _activation_bytes(config, backend),
        )
        ring = min(token * length, _RING_PAGES * backend.page_bytes)
        steps = _STEP_BYTES + _STATES * state + _LIVE_TOKENS * token + _QUESTION_TOKENS * activations
        steps += _SLAB_BYTES * weights.is_quantised
        steps += min(MOST_SCRATCH_BYTES, PASS_TOKENS * scratch_bytes(shape.heads, length, settings.tolerance))
        for_maps = (
            SEGMENT_TOKENS // 8 * len(shape.layers) * shape.heads * shape.dim * 4
        )  # the sketches are fitted to these
        return Needs(
            weights,
            _context_bytes(shape, dtype, length, settings, ring),
            steps if backend.has_own_memory else 0,
            state,
            backend.prefill_chunk if is_serving else min(backend.prefill_chunk, length),
            backend.prefill_chunk,
            for_maps + (_STATES * state + 2 * _SLAB_BYTES) * backend.has_own_memory,
            activations + token,
            min(token * length, settings.arena or token * length),
            min(ring, settings.arena or ring),
            is_serving,
        )

    def prefill_bytes(self, chunk: int) -> int:
        """Beside the weights and the earlier tokens' K and V."""
        return self.prefill_fixed + chunk * self.prefill_token


def _context_bytes(shape: Shape, dtype: torch.dtype, length: int, settings: Settings, ring: int) -> ContextBytes:
    spec, layers = parse_spec(settings.retriever), len(shape.layers)
    rows = length * (layers * packed_row_bytes(shape, spec.packing) if spec.packing else token_bytes(shape, dtype))
    if spec.name == "native":
        return search_bytes(shape, dtype, length, spec.packing, spec.tail == TAILQ)
    if spec.name == "stream" or (spec.name == "full" and settings.kv_stream):
        arena = None if settings.arena is None or spec.name == "full" else min(rows, settings.arena)
        return ContextBytes(rows, least_rows=arena or min(rows, 2 * ring), most_rows=arena or rows)
    held = 0 if spec.entry.index else rows
    return ContextBytes(held, least_rows=held, most_rows=held)


class MemoryPlan(NamedTuple):
    """If nothing fits, it is the smallest there is, and `vram` or `pinned` says by how much."""

    prefill: Placement
    chunk: int  # tokens
    arena: int  # the prefill's room for the earlier tokens' K and V
    decode: Placement
    context: ContextPlacement
    served_chunk: int  # of a prefill that runs between steps, in what they leave
    prefill_vram: int
    decode_vram: int
    pinned: int  # the most that the weights take of RAM

    def vram(self, prefills: bool) -> int:
        return max(self.decode_vram, self.prefill_vram * prefills)


def plan_memory(needs: Needs, vram: int, ram: int) -> MemoryPlan:
    """The fastest placement within `vram` bytes of tensors, and `ram` bytes for what is pinned."""
    weights, context = needs.weights, needs.context
    for_weights = ram - weights.in_ram - (context.rows if context.rows <= ram // 2 else 0)
    prefill, chunk, arena = _plan_prefill(needs, vram, for_weights)
    working = needs.steps + (needs.prefill_bytes(chunk) + needs.ring if needs.is_serving else 0)
    buffers = prefill.expert_buffers if needs.is_serving else 1
    decode = _place_for_steps(weights, context, vram - working, for_weights, buffers)
    held = weights.vram(decode) + working
    placed = context.place(vram - held)
    pinned = weights.in_ram + max(weights.pinned(prefill), weights.pinned(decode))
    prefill_vram = weights.vram(prefill) + needs.prefill_bytes(chunk) + arena
    left = vram - held - placed.vram + working - needs.steps
    served = next(
        (each for each in _chunks(needs.served_chunk, SMALLEST_CHUNK) if needs.prefill_bytes(each) <= left),
        SMALLEST_CHUNK,
    )
    return MemoryPlan(prefill, chunk, arena, decode, placed, served, prefill_vram, held + placed.vram, pinned)


def _place_for_steps(weights: Footprint, context: ContextBytes, vram: int, ram: int, buffers: int) -> Placement:
    """Either the context gives up all the VRAM it can, or the weights do. The one that loads PCIe less is taken."""
    tight, roomy = (place_weights(weights, vram - size, ram, buffers) for size in (context.least, context.ample))
    if weights.vram(roomy) > vram - context.ample or weights.pinned(roomy) > ram:
        return tight
    if roomy.streamed_layers:
        sampled = context.place(vram - weights.vram(tight)).value_layers_in_ram * _SAMPLED_BYTES
        return roomy if weights.streamed(roomy) < weights.streamed(tight) + sampled else tight
    return roomy if tight.is_offloaded and 2 * roomy.cached_experts > tight.cached_experts else tight


def _chunks(largest: int, smallest: int) -> Iterator[int]:
    yield largest
    while (largest := 1 << (largest - 1).bit_length() - 1 if largest > 1 else 0) >= smallest:
        yield largest


def _plan_prefill(needs: Needs, vram: int, ram: int) -> tuple[Placement, int, int]:
    """A smaller chunk is better than weights in RAM. Once they are there, the largest hides their copies best."""
    weights = needs.weights
    for chunk in _chunks(needs.chunk, _SMALLEST_FAST_CHUNK):
        if (left := vram - weights.vram(Placement()) - needs.prefill_bytes(chunk)) >= needs.ring:
            return Placement(), chunk, min(needs.arena, left)
    for chunk in _chunks(needs.chunk, SMALLEST_CHUNK):
        roomy = max(needs.ring, min(needs.arena, vram // 4))
        for arena, buffers in ((roomy, 3), (needs.ring, 3), (needs.ring, 2), (needs.ring, 1)):
            room = vram - needs.prefill_bytes(chunk) - arena
            placement = place_weights(weights, room, ram, buffers)
            if buffers > 2 and placement.expert_layers and placement.streamed_layers:
                continue  # with no expert cached, neither is worth more weights in RAM
            if weights.vram(placement) <= room and weights.pinned(placement) <= max(ram, 0):
                return placement, chunk, arena
    return placement, chunk, arena


def place_weights(weights: Footprint, vram: int, ram: int, buffers: int) -> Placement:
    """Experts leave first, as a token reads few of them. Where RAM allows, every layer caches the same number."""
    layers, all_experts = len(weights.layers), sum(each.experts for each in weights.layers)
    if weights.vram(Placement()) <= vram:
        return Placement()
    placement = Placement(layers if all_experts else 0, expert_buffers=buffers)
    while weights.vram(placement) > vram and placement.streamed_layers < layers:
        placement = placement._replace(streamed_layers=placement.streamed_layers + 1)
    if placement.streamed_layers or not all_experts:
        return placement
    while weights.pinned(placement) > ram:
        fewer = placement._replace(expert_layers=placement.expert_layers - 1)
        if weights.vram(fewer) > vram:
            break
        placement = fewer
    spare, one_each = vram - weights.vram(placement), weights.pinned(placement) // weights.experts
    cached = min(weights.experts - 1, spare // one_each)
    while cached and weights.vram(placement._replace(cached_experts=cached)) > vram:  # the allocator rounds up
        cached -= 1
    return placement._replace(cached_experts=cached)
