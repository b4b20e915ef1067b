"""Fused modules for CUDA, where a step's time is otherwise lost between thousands of small operators."""

import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from kvtui.backends import cards
from kvtui.backends.backend import CPU
from kvtui.backends.cuda import delta, layers, quant_matmul, routing
from kvtui.backends.cuda.dense import EXACT_TOKENS
from kvtui.backends.cuda.overlap import meanwhile
from kvtui.backends.memory import CannotPin, pinned_empty
from kvtui.backends.pass_table import PASS_TOKENS
from kvtui.backends.weight_quant import TILE, Packed
from kvtui.job import Job
from kvtui.model.experts import Experts
from kvtui.model.families import WIDEST_HEAD
from kvtui.model.fused import trial_attention
from kvtui.model.fused.norm import FusedNorm
from kvtui.model.hook import Attend, DecodeCache, RecurrentStates, cache_keyword, set_state
from kvtui.model.linear import Linear, PackedLinear

_TRIALS = ((5, 1), (9, 1), (1, 1), (1, 8))  # (tokens, magnitude): large inputs reveal a clamp
_TOLERANCE = 1e-2  # the library's convolution may round to 10 bits


class CudaLinear(Linear):
    """A few tokens use kvtui's GEMV, whose launch can overlap the previous kernel. cuBLAS's cannot."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight.contiguous(), bias)

    def forward(self, x: Tensor) -> Tensor:
        if x.numel() <= quant_matmul.FEW_TOKENS * x.shape[-1]:
            return quant_matmul.multiply(x, self.weight, self.bias)
        return self._product(x) if self.bias is None else self._product(x).add_(self.bias)

    def _product(self, x: Tensor) -> Tensor:
        weight, rows = self.weight, x.reshape(-1, x.shape[-1])
        if weight.dtype == torch.float32:
            return x @ weight.T
        high = rows.to(weight.dtype)
        if len(rows) > EXACT_TOKENS:
            return torch.mm(high, weight.T, out_dtype=torch.float32).view(*x.shape[:-1], -1)
        both = torch.cat([high, (rows - high).to(weight.dtype)])  # the rounding, and what it left
        return torch.mm(both, weight.T, out_dtype=torch.float32).view(2, *x.shape[:-1], -1).sum(0)


class Projections:
    """Linear layers that read the same input. In a decode pass, those that are stored alike are one kernel.

    Their weights become views of one matrix.
    """

    def __init__(self, *linears: Any) -> None:
        self._linears, alike = linears, defaultdict[object, list[Any]](list)
        for each in linears:
            alike[self._storage(each)].append(each)
        self._groups = [(self._join(group) if len(group) > 1 else group[0], group) for group in alike.values()]

    @staticmethod
    def _storage(linear: Any) -> object:
        if not isinstance(linear, Linear) or linear.bias is not None or linear.out_features % TILE:
            return linear
        if isinstance(linear, PackedLinear):
            return linear.weight.format if linear.order is None else linear
        return linear.weight.dtype

    @staticmethod
    def _join(group: list[Any]) -> Linear:
        weights, start = [each.weight for each in group], 0
        is_packed = isinstance(weights[0], Packed)
        whole: Any = Packed.stacked(weights) if is_packed else torch.cat(weights)
        for each in group:
            stop = start + each.out_features
            each.weight, start = whole.rows(start, stop) if is_packed else whole[start:stop], stop
        return type(group[0])(whole, None)

    def __call__(self, x: Tensor) -> list[Tensor]:
        if len(x) > PASS_TOKENS:  # the parts of a joined product are strided, and a prefill would copy them
            return [each(x) for each in self._linears]
        found: dict[Any, Tensor] = {}
        for joined, group in self._groups:
            found.update(zip(group, joined(x).split([each.out_features for each in group], -1), strict=True))
        return [found[each] for each in self._linears]


class EmbeddingInRam(nn.Module):
    """A step reads one row, so the table need not take device memory.

    Until `pin`, the host gathers the rows. Where pinned memory is scarce, as in WSL2, the context's rows go first.
    """

    def __init__(self, table: Tensor | Packed, notice: Callable[..., None], factor: float) -> None:
        super().__init__()
        self.weight, self._notice, self._factor, self._is_reachable = table, notice, factor, False

    def pin(self) -> None:
        """Let the device read the table, as a captured step must."""
        if self._is_reachable:
            return
        try:
            self._move(lambda part: pinned_empty(part.shape, part.dtype).copy_(part))
        except CannotPin as error:
            self._notice(f"{error} The input embeddings go to the device instead.", warning=True)
            self._move(torch.Tensor.cuda)
        self._is_reachable = True

    def _move(self, move: Callable[[Tensor], Tensor]) -> None:
        self.weight = self.weight.map(move) if isinstance(self.weight, Packed) else move(self.weight)

    def forward(self, ids: Tensor) -> Tensor:
        return self._rows(ids) if self._factor == 1 else self._rows(ids) * self._factor

    def _rows(self, ids: Tensor) -> Tensor:
        table = self.weight
        if self._is_reachable:
            return quant_matmul.look_up_packed(table, ids) if isinstance(table, Packed) else layers.look_up(table, ids)
        rows = table.unpack(ids.flatten().cpu()) if isinstance(table, Packed) else table[ids.cpu()]
        return rows.to(ids.device).float().view(*ids.shape, -1)


class UnscaledNorm(nn.Module):
    """Gemma 4's RMS norm with no gain. torch's sums depend on the number of tokens, which would rule out drafts."""

    def __init__(self, own: Any, ones: Tensor) -> None:
        super().__init__()
        self._ones, self._epsilon = ones, getattr(own, "variance_epsilon", None) or own.eps

    @staticmethod
    def fits(block: Any) -> bool:
        return type(block).__name__ in ("Gemma4RMSNorm", "Gemma4UnifiedRMSNorm") and not block.with_scale

    def forward(self, x: Tensor) -> Tensor:
        return layers.normalise(x, self._ones[: x.shape[-1]], self._epsilon)


class GatedMLP(nn.Module):
    """For a few tokens, the gate, its activation and the product with `up_proj` are one kernel."""

    def __init__(self, own: Any) -> None:
        super().__init__()
        self.own = own

    @staticmethod
    def fits(block: Any) -> bool:
        first = [getattr(block, name, None) for name in ("gate_proj", "up_proj")]
        if {type(each) for each in first} not in ({CudaLinear}, {PackedLinear}):
            return False
        if any(getattr(each, "order", None) is not None for each in first):
            return False
        is_silu = type(getattr(block, "act_fn", None)).__name__.startswith("SiLU")
        return is_silu and hasattr(block, "down_proj") and len(inspect.signature(block.forward).parameters) == 1

    def forward(self, x: Tensor) -> Tensor:
        return self.own.down_proj(self._opened(x))

    def _opened(self, x: Tensor) -> Tensor:
        own, tokens = self.own, x.numel() // x.shape[-1]
        gate, up = own.gate_proj, own.up_proj
        if tokens <= quant_matmul.FEW_TOKENS:
            return quant_matmul.gated(x, (gate.weight, gate.bias), (up.weight, up.bias))
        if isinstance(up, PackedLinear):
            return silu(gate(x), inplace=True).mul_(up(x))
        if tokens > EXACT_TOKENS and gate.bias is None and up.bias is None:
            x = x.to(up.weight.dtype)  # a prefill's widest tensors stay in 16 bits
            return own.act_fn(x @ gate.weight.T) * (x @ up.weight.T)
        return own.act_fn(gate(x)) * up(x)


class GatedDelta(nn.Module):
    """Qwen3.5's linear attention in three kernels, or four in a prefill."""

    def __init__(self, own: Any) -> None:
        super().__init__()
        self.own, self._gain, weight = own, own.norm.weight.float(), own.in_proj_qkv.weight
        is_rounded = isinstance(weight, Packed) or weight.dtype != torch.float32  # as the products around it are
        self._takes_steps = is_rounded and cards.card_of(weight.device).has_matrix_units
        self.layer_idx, self.log_width = own.layer_idx, own.conv_dim + 2 * own.num_v_heads
        self._project = Projections(own.in_proj_a, own.in_proj_b, own.in_proj_z, own.in_proj_qkv)

    @staticmethod
    def fits(block: Any) -> bool:
        if type(block).__name__ not in ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet"):
            return False
        dims = block.head_k_dim, block.head_v_dim
        return block.conv_kernel_size <= 8 and all(dim >= 16 and dim.bit_count() == 1 for dim in dims)

    def forward(self, hidden_states: Tensor, **options: Any) -> Tensor:
        own, x = self.own, hidden_states[0]
        cache = next(options[name] for name in ("cache", "cache_params", "past_key_values") if name in options)
        decays, rates, gate, mixed = self._project(x)
        out = (self._decode if isinstance(cache, DecodeCache) else self._recur)(cache, mixed, decays, rates)
        return own.out_proj(layers.normalise(out, self._gain, own.layer_norm_epsilon, gate).view(1, len(x), -1))

    def replay(self, cache: DecodeCache) -> None:
        unread = self._gain.new_empty(1, self.log_width)
        self._decode(cache, *unread.split([self.own.conv_dim, self.own.num_v_heads, self.own.num_v_heads], 1))

    def _decode(self, cache: DecodeCache, mixed: Tensor, decays: Tensor, rates: Tensor) -> Tensor:
        own = self.own
        gates, dims = (own.A_log, own.dt_bias), (own.head_k_dim, own.head_v_dim)
        return delta.decode(mixed, decays, rates, own.conv1d.weight, gates, dims, cache.table, own.layer_idx)

    def _recur(self, cache: Any, mixed: Tensor, decays: Tensor, rates: Tensor) -> Tensor:
        own = self.own
        if not (saved := cache.layers[own.layer_idx]).has_previous_state[0]:
            recurrent = mixed.new_zeros(1, own.num_v_heads, own.head_k_dim, own.head_v_dim)
            set_state(saved, mixed.new_zeros(1, own.conv_dim, own.conv_kernel_size), recurrent, 0)
        mixed = delta.convolve(mixed, own.conv1d.weight, saved.conv_states[0])
        recur = delta.recur_in_steps if self._takes_steps and len(mixed) > EXACT_TOKENS else delta.recur
        return recur(mixed, decays, rates, own.A_log, own.dt_bias, saved.recurrent_states[0])


class Phases(nn.Module):
    """Qwen3.5's rotary embedding in one kernel, in place of twelve. In text, its three kinds of position are equal."""

    def __init__(self, own: Any) -> None:
        super().__init__()
        self.own = own

    @staticmethod
    def fits(block: Any) -> bool:
        is_qwen = type(block).__name__ in ("Qwen3_5TextRotaryEmbedding", "Qwen3_5MoeTextRotaryEmbedding")
        return is_qwen and block.rope_type in ("default", "yarn") and block.inv_freq.dtype == torch.float32

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        positions = position_ids[(0,) * (position_ids.dim() - 1)]
        if len(positions) > PASS_TOKENS:
            return self.own(x, position_ids)
        return layers.phases(positions, self.own.inv_freq, float(self.own.attention_scaling))


class Router(nn.Module):
    """An MoE layer's choice of experts, in two kernels for a decode pass."""

    def __init__(self, own: Any) -> None:
        super().__init__()
        self.own = own

    @property
    def weight(self) -> Tensor:
        return self.own.weight

    @staticmethod
    def fits(block: Any) -> bool:
        return type(block).__name__ in ("Qwen3MoeTopKRouter", "Qwen3_5MoeTopKRouter", "GptOssTopKRouter")

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The logits, then the shares and the numbers of the chosen experts."""
        rows = x.reshape(-1, x.shape[-1])
        return self.own(rows) if len(rows) > PASS_TOKENS else self.route(rows, self.weight)

    def route(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Route with `weight`, which may have extra rows after the experts', such as the shared expert's gate."""
        own = self.own
        bias, among_chosen = getattr(own, "bias", None), getattr(own, "norm_topk_prob", True)
        return routing.route(x, weight, bias, own.num_experts, own.top_k, among_chosen)


def _floats(weight: Tensor | Packed) -> Tensor:
    return quant_matmul.widened(weight, torch.float32) if isinstance(weight, Packed) else weight.float()


class SharedMoE(nn.Module):
    """Qwen3.5's MoE block. In a decode pass the shared expert runs beside the others, and the router has its gate."""

    def __init__(self, own: Any) -> None:
        super().__init__()
        self.own, weight = own, own.gate.weight
        self._weight = torch.cat([weight, _floats(own.shared_expert_gate.weight)])
        own.gate.own.weight.data = self._weight[:-1]

    @staticmethod
    def fits(block: Any) -> bool:
        return type(block).__name__ == "Qwen3_5MoeSparseMoeBlock" and isinstance(block.gate, Router)

    def forward(self, x: Tensor) -> Tensor:
        routed, shared = self.parts(x)
        return routed if shared is None else routed + shared[1].sigmoid()[:, None] * shared[0]

    def parts(self, x: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor] | None]:
        """The output of the chosen experts, and the shared one's with its gate, if that is still to be added."""
        own, rows = self.own, x[0]
        if len(rows) > PASS_TOKENS:
            return own(x), None
        with meanwhile(lambda: own.shared_expert(rows), x.device) as shared:
            logits, shares, chosen = own.gate.route(rows, self._weight)
            routed = own.experts(rows, chosen, shares)
        return routed[None], (shared, logits[:, -1])


class HybridLayer(nn.Module):
    """A whole layer of Qwen3.5 in kvtui's kernels, so that no torch operator keeps their launches from overlapping.

    The kernel that adds its last residual also applies the next layer's first norm.
    """

    def __init__(self, own: Any) -> None:
        super().__init__()
        self.own, self.following = own, [own.input_layernorm]  # in a list, so that it stays the next layer's module
        if hasattr(own, "self_attn"):
            self._project = Projections(own.self_attn.q_proj, own.self_attn.k_proj, own.self_attn.v_proj)

    @staticmethod
    def fits(block: Any) -> bool:
        if type(block).__name__ not in ("Qwen3_5DecoderLayer", "Qwen3_5MoeDecoderLayer"):
            return False
        norms = [block.input_layernorm, block.post_attention_layernorm]
        if hasattr(block, "self_attn"):
            norms += [block.self_attn.q_norm, block.self_attn.k_norm]
        elif not isinstance(block.linear_attn, GatedDelta):
            return False
        return all(isinstance(norm, FusedNorm) for norm in norms)

    def forward(self, hidden_states: Tensor, **options: Any) -> Tensor:
        own, norm = self.own, self.own.post_attention_layernorm
        mix = self._attend if hasattr(own, "self_attn") else own.linear_attn
        normed = getattr(hidden_states, "kvtui_normed", None)
        x = mix(own.input_layernorm(hidden_states) if normed is None else normed, **options)
        normed = layers.normalise(x, norm.weight, norm.epsilon, residual=hidden_states.contiguous())
        out, shared = own.mlp.parts(normed) if isinstance(own.mlp, SharedMoE) else (own.mlp(normed), None)
        out, (norm, *_) = out.float().contiguous(), self.following
        normed = layers.normalise(out, norm.weight, norm.epsilon, residual=x, shared=shared)
        if norm is not own.input_layernorm:
            setattr(out, "kvtui_normed", normed)  # noqa: B010
        return out

    def _attend(self, x: Tensor, position_embeddings: tuple[Tensor, Tensor], kvtui_attend: Attend, **_: Any) -> Tensor:
        own, x = self.own.self_attn, x[0]
        queries, keys, values = self._project(x)
        values = values.view(len(x), -1, own.head_dim)
        gains = own.q_norm.weight, own.k_norm.weight
        turned = layers.turn_heads(queries, keys, gains, own.q_norm.epsilon, *position_embeddings)
        attended = kvtui_attend(own, *turned, values.transpose(0, 1), {"scaling": own.scaling})
        return own.o_proj(layers.gate_heads(attended, queries))[None]


def linear(weight: Tensor, bias: Tensor | None, device: torch.device) -> nn.Module | None:
    return CudaLinear(weight.to(device), bias)


def embedding(table: Tensor | Packed, job: Job, factor: float = 1.0) -> nn.Module | None:
    return EmbeddingInRam(table.to(CPU), job.notice, factor)


def fuse(model: Any, job: Job, within: str = "") -> None:
    """Replace the decoder's modules, or those whose names begin with `within`."""
    decoder, differing = model.get_decoder(), set()
    agreed = vars(model).setdefault("kvtui_agreed", {})  # streamed layers are fused one call at a time
    width, draw = model.config.get_text_config().hidden_size, torch.Generator().manual_seed(0)
    device = model.get_output_embeddings().weight.device
    trials = [(torch.randn(1, tokens, width, generator=draw) * size).to(device) for tokens, size in _TRIALS]
    for name, block in list(decoder.named_modules()):
        if UnscaledNorm.fits(block):  # it is given a head's values, or the router's input
            decoder.set_submodule(name, UnscaledNorm(block, torch.ones(max(width, WIDEST_HEAD), device=device)))
    for kind in (GatedMLP, GatedDelta, Router, SharedMoE, HybridLayer):  # the later ones are made of the earlier
        for name, block in list(decoder.named_modules()):
            if not f"{name}.".startswith(within) or not kind.fits(block):
                continue
            build, fused = _build_of(block), kind(block)
            if build not in agreed:
                agreed[build] = _agrees(fused, block, trials, decoder)
            if agreed[build]:
                decoder.set_submodule(name, fused)
            else:
                differing.add(type(block).__name__)
            torch.cuda.empty_cache()  # the weights that were joined
    if Phases.fits(getattr(decoder, "rotary_emb", None)):
        rotary, given = decoder.rotary_emb, (trials[0], torch.arange(5, device=device).expand(3, 1, -1) * 250_001)
        if torch.allclose(torch.cat(Phases(rotary)(*given)), torch.cat(rotary(*given)), atol=1e-5):
            decoder.rotary_emb = Phases(rotary)
        else:
            differing.add(type(rotary).__name__)
    for name in sorted(differing):
        job.notice(f"{name} differs from kvtui's faster kernel, so it runs as it is.")
    for layer, following in itertools.pairwise(decoder.layers):
        if isinstance(layer, HybridLayer) and isinstance(following, HybridLayer):
            layer.following = [following.own.input_layernorm]
    model.kvtui_invariant = _is_invariant(decoder)


def _build_of(block: nn.Module) -> tuple[object, ...]:
    """All but the weights' values. A trial of each of a large model's layers would take seconds, and show no more."""
    found: list[object] = []
    for module in block.modules():
        weight, settings = getattr(module, "weight", None), vars(module).items()
        found += [type(module), *(getattr(weight, each, None) for each in ("format", "dtype", "shape"))]
        found += [each for each in settings if each[0] != "layer_idx" and isinstance(each[1], float | int | str | None)]
    return tuple(found)


def _is_invariant(module: nn.Module) -> bool:
    """Whether all its weights are applied by batch-invariant kernels."""
    if isinstance(module, Linear | FusedNorm | UnscaledNorm | Experts | Router | nn.Embedding):
        return True
    if isinstance(module, GatedDelta):
        return all(_is_invariant(child) for name, child in module.own.named_children() if "proj" in name)
    is_norm = "Norm" in type(module).__name__
    has_matrices = any(weight.dim() > 1 for weight in module.parameters(recurse=False))
    return not (is_norm or has_matrices) and all(map(_is_invariant, module.children()))


@torch.no_grad()
def _agrees(fused: nn.Module, block: Any, trials: list[Tensor], decoder: Any) -> bool:
    def outputs(module: nn.Module) -> list[Tensor]:
        if isinstance(fused, Router):
            routed = (module(x[0]) for x in trials)  # experts that tie may be chosen in any order
            return [part for logits, shares, chosen in routed for part in (logits, shares, logits.gather(1, chosen))]
        if isinstance(fused, GatedMLP | SharedMoE):
            return [module(x).float() for x in trials]
        cache = RecurrentStates(tuple(decoder.config.layer_types), trials[0].device, trials[0].dtype).cache
        if isinstance(fused, GatedDelta):
            return [module(x, **{cache_keyword(type(block).forward, "cache_params"): cache}).float() for x in trials]
        options = {cache_keyword(type(block).forward, "past_key_values"): cache, "kvtui_attend": trial_attention}
        positions = (torch.arange(x.shape[1], device=x.device).expand(3, 1, -1) + 77 for x in trials)
        phases = map(decoder.rotary_emb, trials, positions)
        return [module(x, position_embeddings=each, **options) - x for x, each in zip(trials, phases, strict=True)]

    pairs = zip(outputs(fused), outputs(block), strict=True)
    return all((found - expected).norm() <= _TOLERANCE * expected.norm() for found, expected in pairs)
