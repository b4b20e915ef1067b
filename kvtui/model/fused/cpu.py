"""Fused modules for a CPU, where one token's thirty small operators a layer take a quarter of a step."""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from kvtui.backends.cpu import delta, gemv, layer
from kvtui.backends.cpu.linear import MANY_TOKENS, multiply
from kvtui.backends.cpu.simd import LANES, SCRATCH
from kvtui.backends.cpu.threads import Phase, Program
from kvtui.backends.cpu.weight_formats import COLUMNS, record
from kvtui.backends.weight_quant import TILE, Packed
from kvtui.job import Job
from kvtui.model.families import FAMILIES
from kvtui.model.fused import trial_attention
from kvtui.model.fused.norm import FusedNorm
from kvtui.model.hook import Attend, DecodeCache, RecurrentSpan, run_model
from kvtui.model.linear import Linear, PackedLinear

# How models name a layer's matrices. Where several are one, the gate or the queries come first.
_PROJECTIONS = (("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), ("self_attn.qkv_proj",))
_MLPS = (
    ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"),
    ("mlp.gate_up_proj", "mlp.down_proj"),
    ("shared_mlp.input_linear", "shared_mlp.output_linear"),
)
_UNTHREADED = 16384  # elements of which torch computes any activation on one thread
_OUTPUT = "self_attn.o_proj"
_NORMS, _HEAD_NORMS = ("input_layernorm", "post_attention_layernorm"), ("self_attn.q_norm", "self_attn.k_norm")


class FloatLinear(Linear):
    """Weights of 16 or 32 bits, and float32 arithmetic whose order, unlike torch's, is the same for 1 to 16 tokens."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight.detach().contiguous(), bias)

    def forward(self, x: Tensor) -> Tensor:
        return multiply(x, self.weight, self.bias)


def _has_experts(own: Any) -> bool:
    return hasattr(getattr(own, "mlp", None), "experts")


def _leaves(own: Any) -> dict[str, Any]:
    """The layer's modules with weights, all of which the fused kernels must replace."""
    modules = ((name, each) for name, each in own.named_modules() if hasattr(each, "weight"))
    return {name: each for name, each in modules if not (_has_experts(own) and name.startswith("mlp."))}


def _present(choices: tuple[tuple[str, ...], ...], leaves: dict[str, Any]) -> tuple[str, ...]:
    return next((names for names in choices if set(names) <= set(leaves)), ())


def _records(*linears: Any) -> Tensor:
    return torch.from_numpy(np.stack([record(each.weight, each.bias) for each in linears]))


def _is_readable(linear: Any) -> bool:
    return type(linear) in (FloatLinear, PackedLinear) and getattr(linear, "order", None) is None


class _Alone(NamedTuple):
    """A layer's programs outside a compiled step, and their operands."""

    before: Callable[[], None]
    after: Callable[[], None]
    x: np.ndarray
    angles: np.ndarray
    rows: np.ndarray
    attended: np.ndarray


class PlainLayer(nn.Module):
    """A decode pass or a chunk through a Llama-like layer in two calls. Experts use their own modules."""

    def __init__(self, own: Any, rotates: bool = True) -> None:
        super().__init__()
        self.own, self.rotates, attention, leaves = own, rotates, own.self_attn, _leaves(own)
        projections, mlp = ([leaves[name] for name in _present(names, leaves)] for names in (_PROJECTIONS, _MLPS))
        self.projections, self.output = _records(*projections), _records(leaves[_OUTPUT])
        self.gate_up: Tensor | None
        self.down: Tensor | None
        self.gate_up, self.down = (_records(*mlp[:-1]), _records(mlp[-1])) if mlp else (None, None)
        self.norms = [(leaves[name].weight, leaves[name].epsilon) for name in _NORMS]
        self.head_norms: gemv.Norm = gemv.NO_NORM
        if head_norms := [leaves[name] for name in _HEAD_NORMS if name in leaves]:
            self.head_norms = torch.stack([norm.weight for norm in head_norms]), head_norms[0].epsilon
        self.dim, self.scale = attention.head_dim, float(attention.scaling)
        self.heads, self.factor = leaves[_OUTPUT].in_features // self.dim, float(getattr(own, "residual_multiplier", 1))
        self.all_heads = sum(each.out_features for each in projections) // self.dim  # of Q, K and V
        # In tuples, which a module finds faster than its children.
        self._attention = (attention,)
        self._mixture = (own.post_attention_layernorm, own.mlp) if _has_experts(own) else None
        self.alone: dict[int, _Alone] = {}  # by the number of tokens

    def before(self, x: Tensor, angles: Tensor, rows: Tensor) -> list[Phase]:
        """From x [tokens, width] and cos and sin [tokens, 2, rotated] to Q, K and V: rows [all_heads, tokens, dim]."""
        joined = gemv.buffer("joined", len(x), self.all_heads * self.dim)
        rotation = layer.rotation(
            joined, self.heads, self.head_norms, angles if self.rotates else angles[..., :0], rows
        )
        return [*gemv.product(x, self.norms[0], self.projections, gemv.SET, 1.0, joined), rotation]

    def after(self, x: Tensor, attended: Tensor) -> list[Phase]:
        """Add to x the projection of attended [tokens, heads, dim], then the gated MLP, unless that is an MoE."""
        phases = gemv.product(attended.flatten(1), gemv.NO_NORM, self.output, gemv.ADD, self.factor, x)
        if self.gate_up is not None and self.down is not None:
            inner = gemv.buffer("inner", len(x), int(self.down[0, COLUMNS]))
            phases += gemv.product(x, self.norms[1], self.gate_up, gemv.GATE, 1.0, inner)
            phases += gemv.product(inner, gemv.NO_NORM, self.down, gemv.ADD, self.factor, x)
        return phases

    def split(self, rows: Any) -> tuple[Any, Any, Any]:
        values = (self.all_heads + self.heads) // 2
        return rows[: self.heads], rows[self.heads : values], rows[values:]

    def _programs(self, tokens: int, width: int, rotated: int) -> _Alone:
        x, angles = gemv.buffer("residual", tokens, width), torch.empty(tokens, 2, rotated)
        rows = gemv.buffer("rows", tokens, self.all_heads * self.dim).view(self.all_heads, tokens, self.dim)
        attended = gemv.buffer("attended", tokens, self.heads * self.dim).view(tokens, self.heads, self.dim)
        programs = Program(self.before(x, angles, rows)), Program(self.after(x, attended))
        return _Alone(*programs, x.numpy(), angles.numpy(), rows.numpy(), attended.numpy())

    def __call__(self, *given: Any, **options: Any) -> Tensor:
        return self.forward(*given, **options)  # nothing hooks it, and looking for hooks shows in a step

    @staticmethod
    def fits(own: Any) -> bool:
        leaves = _leaves(own)
        projections, mlp = _present(_PROJECTIONS, leaves), _present(_MLPS, leaves)
        matrices, head_norms = (*projections, _OUTPUT, *mlp), _present((_HEAD_NORMS,), leaves)
        if not projections or not (mlp or _has_experts(own)) or {*matrices, *_NORMS, *head_norms} != set(leaves):
            return False
        return (
            all(hasattr(own.self_attn, name) for name in ("head_dim", "scaling"))
            and all(_is_readable(leaves[name]) and leaves[name].out_features % TILE == 0 for name in matrices)
            and all(type(leaves[name]) is FusedNorm for name in (*_NORMS, *head_norms))
            and all(len(leaves[name].weight) == own.self_attn.head_dim for name in head_norms)
        )

    def forward(self, hidden_states: Tensor, *unnamed: Any, **options: Any) -> Tensor:
        (batch, tokens, _), given = hidden_states.shape, options.get("position_embeddings")
        if batch != 1 or given is None:
            return self.own(hidden_states, *unnamed, **options)
        attend = options["kvtui_attend"]
        out = (self._few if tokens < MANY_TOKENS else self._chunk)(hidden_states, given, attend)
        if self._mixture is None:
            return out
        norm, mlp = self._mixture
        return out + mlp(norm(out))

    def _chunk(self, hidden_states: Tensor, given: Tensor, attend: Attend) -> Tensor:
        x, angles = hidden_states[0].contiguous(), torch.stack([each[0] for each in given], 1)
        angles = angles if self.rotates else angles[..., :0]
        rows = layer.before_attention(x, self.norms[0], self.projections, self.heads, self.dim, self.head_norms, angles)
        attended = attend(*self._attention, *self.split(rows), {"scaling": self.scale})
        return layer.after_attention(x, attended, self.output, self.norms[1], self.gate_up, self.down, self.factor)[
            None
        ]

    def _few(self, hidden_states: Tensor, given: Tensor, attend: Attend) -> Tensor:
        (_, tokens, width), (cos, sin) = hidden_states.shape, (each.numpy()[0] for each in given)
        if (alone := self.alone.get(tokens)) is None or alone.angles.shape[2] != cos.shape[1]:
            alone = self._programs(tokens, width, cos.shape[1])
            if tokens <= gemv.AT_ONCE:
                self.alone[tokens] = alone
        alone.x[:], alone.angles[:, 0], alone.angles[:, 1] = hidden_states.numpy(), cos, sin
        alone.before()
        parts = map(torch.from_numpy, self.split(alone.rows.copy()))
        alone.attended[:] = attend(*self._attention, *parts, {"scaling": self.scale}).numpy().swapaxes(0, 1)  # type: ignore[arg-type, call-arg]
        alone.after()
        return torch.from_numpy(alone.x[None].copy())


class PlainModel:
    """An embedding, plain layers without experts, a norm and a head: a model whose whole step can be one program."""

    def __init__(self, model: Any) -> None:
        decoder, config = model.get_decoder(), model.config.get_text_config()
        self.layers: list[PlainLayer] = list(decoder.layers)
        self._table, self._rotary, self._head = (
            model.get_input_embeddings(),
            decoder.rotary_emb,
            model.get_output_embeddings(),
        )
        self.norm, self.vocabulary = decoder.norm, self._head.out_features
        self._factors = getattr(config, "embedding_multiplier", 1), 1 / getattr(config, "logits_scaling", 1)

    @staticmethod
    def fits(model: Any) -> bool:
        decoder = model.get_decoder()
        return (
            all(type(each) is PlainLayer and each.down is not None for each in decoder.layers)
            and type(getattr(decoder, "norm", None)) is FusedNorm
            and _is_readable(model.get_output_embeddings())
        )

    def inputs(self, tokens: list[int], positions: list[int]) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """x [1, tokens, width], and cos and sin [1, tokens, rotated]."""
        ids, places = torch.from_numpy(np.array([[tokens], [positions]]))
        x = self._table(ids) * self._factors[0]
        return x, self._rotary(x, places)

    def head(self, x: Tensor, logits: Tensor) -> list[Phase]:
        """From x [tokens, width] to logits [tokens, vocabulary], padded to whole tiles."""
        norm = self.norm.weight, self.norm.epsilon
        return gemv.product(x, norm, _records(self._head), gemv.SET, self._factors[1], logits)

    def room_for_logits(self, tokens: int) -> Tensor:
        return torch.empty(tokens, self.vocabulary + -self.vocabulary % TILE)


class GatedDelta(nn.Module):
    """Qwen3.5's linear attention in a decode pass. A chunk goes through its own module."""

    def __init__(self, own: Any) -> None:
        super().__init__()
        self.own, self.layer_idx, self.log_width = own, own.layer_idx, own.conv_dim + 2 * own.num_v_heads
        taps, speed, bias, gain = (
            each.detach().float().contiguous() for each in (own.conv1d.weight, own.A_log, own.dt_bias, own.norm.weight)
        )
        self._weights = delta.Weights(taps, speed, bias, gain, own.layer_norm_epsilon)

    @staticmethod
    def fits(block: Any) -> bool:
        if type(block).__name__ not in ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet"):
            return False
        has_vectors = all(dim % LANES == 0 and dim <= SCRATCH for dim in (block.head_k_dim, block.head_v_dim))
        return has_vectors and block.activation == block.norm.activation == "silu"

    def forward(self, hidden_states: Tensor, **options: Any) -> Tensor:
        own, x = self.own, hidden_states[0]
        if not (cache := [each for each in options.values() if isinstance(each, DecodeCache)]):
            return own(hidden_states, **options)
        spans, inputs = cache[0].spans, torch.cat([own.in_proj_qkv(x), own.in_proj_a(x), own.in_proj_b(x)], 1)
        parts = (each.split([span.tokens for span in spans]) for each in (inputs, own.in_proj_z(x)))
        return own.out_proj(torch.cat(list(map(self._advance, spans, *parts))))[None]

    def replay(self, cache: DecodeCache) -> None:
        for span in cache.spans:
            self._advance(span, torch.empty(0, self.log_width), torch.empty(0, self.own.value_dim))

    def _advance(self, span: RecurrentSpan, inputs: Tensor, gate: Tensor) -> Tensor:
        """The accepted drafts of the last pass go first, and this pass's drafts take their place in the log."""
        states, saved = span.states, span.states.cache.layers[self.layer_idx]
        if states.logged:
            inputs = torch.cat([states.logs[self.layer_idx][: states.logged], inputs])
        if span.drafts:
            states.logs[self.layer_idx][: span.drafts] = inputs[-span.drafts :]
        past = saved.conv_states[0] = saved.conv_states[0].contiguous()
        state = saved.recurrent_states[0] = saved.recurrent_states[0].contiguous()
        return delta.advance(inputs, gate, len(inputs) - span.drafts, past, state, self._weights)


def _token_by_token(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """A batch-invariant activation. torch rounds the last elements of a tensor or of a thread's share differently."""
    rows = x.reshape(-1, x.shape[-1])
    if len(rows) > gemv.AT_ONCE or (len(rows) == 1 and x.shape[-1] <= _UNTHREADED):
        return function(x)
    return torch.cat([function(part) for row in rows for part in row.split(_UNTHREADED)]).view(x.shape)


class _BatchInvariant(TorchFunctionMode):
    """Makes `linear` and `sigmoid` batch-invariant where a model calls them as functions, and not as modules."""

    def __torch_function__(self, function: Any, _: Any, given: Any = (), options: Any = None) -> Any:
        if function is nn.functional.linear and keeps(given[1].shape, given[1].dtype):
            return multiply(*given, **options or {})
        if function in (torch.sigmoid, Tensor.sigmoid):
            return _token_by_token(function, *given)
        return function(*given, **options or {})


def _invariantly(forward: Callable[..., Any], least: int, hidden_states: Tensor, *given: Any, **options: Any) -> Any:
    with _BatchInvariant() if least <= hidden_states.shape[:-1].numel() <= gemv.AT_ONCE else nullcontext():
        return forward(hidden_states, *given, **options)


def _make_batch_invariant(decoder: Any) -> None:
    """Patch what torch still runs: activations, routers, and Qwen3.5's gates on attention and the shared expert."""
    for name, module in decoder.named_modules():
        kind = type(module).__name__
        if name.endswith(("act_fn", "activation", "activation_fn")):
            module.forward = functools.partial(_token_by_token, module.forward)
        elif kind == "Linear":  # torch's own, of a width that the kernels do not take
            module.forward = functools.partial(_row_by_row, module.forward)
        elif kind.endswith("Router"):
            module.forward = functools.partial(_invariantly, module.forward, 1)
        elif kind.startswith("Qwen3_5") and kind.endswith(("Attention", "SparseMoeBlock")):
            module.forward = functools.partial(_invariantly, module.forward, 2)


def _row_by_row(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    if not 1 < len(rows := x.reshape(-1, x.shape[-1])) <= gemv.AT_ONCE:
        return forward(x)
    return torch.cat([forward(row[None].clone()) for row in rows]).view(*x.shape[:-1], -1)


def keeps(shape: Sequence[int], dtype: torch.dtype) -> bool:
    """Whether a matrix of floats is read as it is. Others are widened to float32."""
    return shape[1] % 32 == 0


def linear(weight: Tensor, bias: Tensor | None, device: torch.device) -> nn.Module | None:
    return FloatLinear(weight, bias) if keeps(weight.shape, weight.dtype) else None


def embedding(table: Tensor | Packed, job: Job, factor: float = 1.0) -> nn.Module | None:
    return None


def fuse(model: Any, job: Job) -> None:
    decoder, width = model.get_decoder(), model.config.get_text_config().hidden_size
    _make_batch_invariant(decoder)
    for name, block in list(decoder.named_modules()):
        if GatedDelta.fits(block):
            decoder.set_submodule(name, GatedDelta(block))
    model.kvtui_invariant = model.config.get_text_config().model_type in FAMILIES and _has_kernels(decoder)
    frequencies = getattr(getattr(decoder, "rotary_emb", None), "inv_freq", None)
    if frequencies is None:
        return
    layers = getattr(decoder, "layers", [])
    for index, own in enumerate(layers):
        candidates = (PlainLayer(own, rotates) for rotates in (True, False) if PlainLayer.fits(own))
        layers[index] = next((fused for fused in candidates if _agrees(fused, width, len(frequencies))), own)
    if layers and PlainModel.fits(model) and _agrees_whole(plain := PlainModel(model), model):
        model.kvtui_plain, model.kvtui_invariant = plain, True


def _has_kernels(module: nn.Module) -> bool:
    """False where torch is left with a convolution, as in Mamba, or with stacks of experts."""
    if isinstance(module, GatedDelta):
        return True
    return all(each.dim() < 3 for each in module.parameters(recurse=False)) and all(
        map(_has_kernels, module.children())
    )


def _agrees_whole(plain: PlainModel, model: Any) -> bool:
    """Compare the logits too, which catches whatever the model does before, between or after its layers."""
    token, position = 5, 77
    expected = run_model(model, torch.tensor([token]), torch.tensor([position]), None, kvtui_attend=trial_attention)[0]
    try:
        x, angles = plain.inputs([token], [position])
    except TypeError:  # its rotary embedding takes other arguments
        return False
    for each in plain.layers:
        x = each(x, position_embeddings=angles, kvtui_attend=trial_attention)
    Program(plain.head(x[0], found := plain.room_for_logits(1)))()
    return bool((found[:, : plain.vocabulary] - expected).norm() <= 1e-4 * expected.norm())


def _agrees(fused: PlainLayer, width: int, frequencies: int) -> bool:
    draw = torch.Generator().manual_seed(0)
    x, angles = torch.randn(1, 1, width, generator=draw), torch.randn(1, 1, frequencies, generator=draw)
    phases = tuple(each.repeat(1, 1, 2) for each in (angles.cos(), angles.sin()))
    far = torch.tensor([[2**20]])  # where a layer that scales its queries by position shows it
    options = {"position_embeddings": phases, "position_ids": far, "attention_mask": None}
    try:
        expected, found = (each(x, **options, kvtui_attend=trial_attention) for each in (fused.own, fused))
    except (TypeError, AttributeError, KeyError, RuntimeError):  # it takes other arguments: another kind of layer
        return False
    return torch.is_tensor(expected) and bool((found - expected).norm() <= 1e-4 * (expected - x).norm())
