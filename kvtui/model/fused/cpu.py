"""Fused modules for a CPU, where one token's thirty small operators a layer take a quarter of a step."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from kvtui.backends.cpu import gemv, layer
from kvtui.backends.cpu.linear import MANY_TOKENS, apply_linear
from kvtui.backends.cpu.threads import Phase, Program
from kvtui.backends.cpu.weight_formats import COLUMNS, record
from kvtui.backends.weight_quant import TILE, Packed
from kvtui.job import Job
from kvtui.model.fused.norm import FusedNorm
from kvtui.model.hook import Attend, run_model
from kvtui.model.linear import Linear, PackedLinear

# How models name a layer's matrices. Where several are one, the gate or the queries come first.
_PROJECTIONS = (("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), ("self_attn.qkv_proj",))
_MLPS = (
    ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"),
    ("mlp.gate_up_proj", "mlp.down_proj"),
    ("shared_mlp.input_linear", "shared_mlp.output_linear"),
)
_OUTPUT = "self_attn.o_proj"
_NORMS, _HEAD_NORMS = ("input_layernorm", "post_attention_layernorm"), ("self_attn.q_norm", "self_attn.k_norm")


class HalfLinear(Linear):
    """16-bit weights halve a step's time, but 16-bit arithmetic is slow and coarse."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight.detach().contiguous(), bias)

    def forward(self, x: Tensor) -> Tensor:
        product = apply_linear(x, self.weight)
        return product if self.bias is None else product.add_(self.bias)


def _has_experts(own: Any) -> bool:
    return hasattr(getattr(own, "mlp", None), "experts")


def _leaves(own: Any) -> dict[str, Any]:
    """The modules with weights that the fused kernels must stand for."""
    modules = ((name, each) for name, each in own.named_modules() if hasattr(each, "weight"))
    return {name: each for name, each in modules if not (_has_experts(own) and name.startswith("mlp."))}


def _present(choices: tuple[tuple[str, ...], ...], leaves: dict[str, Any]) -> tuple[str, ...]:
    return next((names for names in choices if set(names) <= set(leaves)), ())


def _records(*linears: Any) -> Tensor:
    return torch.from_numpy(np.stack([record(each.weight, each.bias) for each in linears]))


def _is_readable(linear: Any) -> bool:
    return type(linear) in (HalfLinear, PackedLinear) and getattr(linear, "order", None) is None


class _Alone(NamedTuple):
    """A layer's programs outside a compiled step, and their operands."""

    before: Callable[[], None]
    after: Callable[[], None]
    x: np.ndarray
    angles: np.ndarray
    rows: np.ndarray
    attended: np.ndarray


class PlainLayer(nn.Module):
    """A token or a chunk through a Llama-like layer in two calls. Experts and short prompts use its own modules."""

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
        self.alone: _Alone | None = None

    def before(self, x: Tensor, angles: Tensor, rows: Tensor) -> list[Phase]:
        """From x [width], and cos and sin [2, rotated], to queries, keys and values: rows [all_heads, 1, dim]."""
        rotation = layer.rotation(rows, self.heads, self.head_norms, angles if self.rotates else None)
        return [*gemv.product(x, self.norms[0], self.projections, gemv.SET, 1.0, rows), rotation]

    def after(self, x: Tensor, attended: Tensor) -> list[Phase]:
        """Add to x the attention's projection, and then the gated MLP, unless that is a mixture."""
        phases = gemv.product(attended, gemv.NO_NORM, self.output, gemv.ADD, self.factor, x)
        if self.gate_up is not None and self.down is not None:
            inner = torch.empty(int(self.down[0, COLUMNS]))
            phases += gemv.product(x, self.norms[1], self.gate_up, gemv.GATE, 1.0, inner)
            phases += gemv.product(inner, gemv.NO_NORM, self.down, gemv.ADD, self.factor, x)
        return phases

    def split(self, rows: Any) -> tuple[Any, Any, Any]:
        values = (self.all_heads + self.heads) // 2
        return rows[: self.heads], rows[self.heads : values], rows[values:]

    def _programs(self, width: int, rotated: int) -> _Alone:
        x, angles = torch.empty(1, 1, width), torch.empty(2, rotated)
        rows, attended = torch.empty(self.all_heads, 1, self.dim), torch.empty(self.heads, 1, self.dim)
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
        if batch != 1 or 1 < tokens < MANY_TOKENS or given is None:
            return self.own(hidden_states, *unnamed, **options)
        attend = options["kvtui_attend"]
        out = self._token(hidden_states, given, attend) if tokens == 1 else self._chunk(hidden_states, given, attend)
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

    def _token(self, hidden_states: Tensor, given: Tensor, attend: Attend) -> Tensor:
        cos, sin = (each.numpy() for each in given)
        if (alone := self.alone) is None or alone.angles.shape[1] != cos.size:
            alone = self.alone = self._programs(hidden_states.shape[2], cos.size)
        alone.x[:], alone.angles[0], alone.angles[1] = hidden_states.numpy(), cos, sin
        alone.before()
        parts = map(torch.from_numpy, self.split(alone.rows.copy()))
        alone.attended[:] = attend(*self._attention, *parts, {"scaling": self.scale}).numpy()  # type: ignore[arg-type, call-arg]
        alone.after()
        return torch.from_numpy(alone.x.copy())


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
        self._norm = decoder.norm.weight, decoder.norm.epsilon
        self._factors = getattr(config, "embedding_multiplier", 1), 1 / getattr(config, "logits_scaling", 1)

    @staticmethod
    def fits(model: Any) -> bool:
        decoder = model.get_decoder()
        return (
            all(type(each) is PlainLayer and each.down is not None for each in decoder.layers)
            and type(getattr(decoder, "norm", None)) is FusedNorm
            and _is_readable(model.get_output_embeddings())
        )

    def inputs(self, token: int, position: int) -> tuple[Tensor, Tensor]:
        """x [1, 1, width], and cos and sin [2, rotated]."""
        x = self._table(torch.tensor([[token]])) * self._factors[0]
        return x, torch.cat(self._rotary(x, torch.tensor([[position]])))[:, 0]

    def head(self, x: Tensor) -> tuple[list[Phase], Tensor]:
        """And the logits that they fill."""
        rows = self._head.out_features
        logits = torch.empty(rows + -rows % TILE)
        return gemv.product(x, self._norm, _records(self._head), gemv.SET, self._factors[1], logits), logits[:rows]


def keeps(shape: Sequence[int], dtype: torch.dtype) -> bool:
    """Whether a matrix of floats is read as it is. Others are widened to float32."""
    return dtype != torch.float32 and shape[0] % 2 == 0 and shape[1] % 32 == 0


def linear(weight: Tensor, bias: Tensor | None, device: torch.device) -> nn.Module | None:
    return HalfLinear(weight, bias) if keeps(weight.shape, weight.dtype) else None


def embedding(table: Tensor | Packed, job: Job) -> nn.Module | None:
    return None


def fuse(model: Any, job: Job) -> None:
    decoder, width = model.get_decoder(), model.config.get_text_config().hidden_size
    frequencies = getattr(getattr(decoder, "rotary_emb", None), "inv_freq", None)
    if frequencies is None:
        return
    layers = getattr(decoder, "layers", [])
    for index, own in enumerate(layers):
        candidates = (PlainLayer(own, rotates) for rotates in (True, False) if PlainLayer.fits(own))
        layers[index] = next((fused for fused in candidates if _agrees(fused, width, len(frequencies))), own)
    if layers and PlainModel.fits(model) and _agrees_whole(plain := PlainModel(model), model):
        model.kvtui_plain = plain


def _trial_attend(module: Any, query: Tensor, keys: Tensor, values: Tensor, options: dict[str, Any]) -> Tensor:
    return query * options["scaling"] + (keys + values).repeat_interleave(len(query) // len(keys), dim=0)


def _agrees_whole(plain: PlainModel, model: Any) -> bool:
    """Its layers agree one by one. This shows whatever else the model does before, between and after them."""
    token, position = 5, 77
    expected = run_model(model, torch.tensor([token]), torch.tensor([position]), None, kvtui_attend=_trial_attend)[0]
    try:
        x, angles = plain.inputs(token, position)
    except TypeError:  # its rotary embedding takes other arguments
        return False
    for each in plain.layers:
        x = each(x, position_embeddings=angles, kvtui_attend=_trial_attend)
    phases, found = plain.head(x)
    Program(phases)()
    return bool((found - expected).norm() <= 1e-4 * expected.norm())


def _agrees(fused: PlainLayer, width: int, frequencies: int) -> bool:
    draw = torch.Generator().manual_seed(0)
    x, angles = torch.randn(1, 1, width, generator=draw), torch.randn(1, 1, frequencies, generator=draw)
    phases = tuple(each.repeat(1, 1, 2) for each in (angles.cos(), angles.sin()))
    far = torch.tensor([[2**20]])  # where a layer that scales its queries by position shows it
    options = {"position_embeddings": phases, "position_ids": far, "attention_mask": None}
    try:
        expected, found = (each(x, **options, kvtui_attend=_trial_attend) for each in (fused.own, fused))
    except (TypeError, AttributeError, KeyError, RuntimeError):  # it takes other arguments: another kind of layer
        return False
    return torch.is_tensor(expected) and bool((found - expected).norm() <= 1e-4 * (expected - x).norm())
