"""The CUDA fused modules against stock transformers' own layers. Without CUDA, Triton runs in its interpreter."""

import copy

import pytest
import torch
import transformers as hf
from torch.nn.functional import scaled_dot_product_attention
from transformers.models.llama.modeling_llama import LlamaMLP

from kvtui.backends.memory import CannotPin
from kvtui.backends.weight_quant import FORMATS
from kvtui.job import Job
from kvtui.model.config import FULL, RECURRENT
from kvtui.model.fused.norm import fused_norm
from kvtui.model.hook import ATTENTION, RecurrentStates, cache_keyword
from kvtui.model.linear import PackedLinear
from tests.backends.formats import random_matrix
from tests.tiny import BASE, QWEN35, WIDE_HEADS

pytest.importorskip("triton")
from kvtui.backends.cuda import delta, layers
from kvtui.model.fused.cuda import (
    CudaLinear,
    GatedDelta,
    GatedMLP,
    HybridLayer,
    Projections,
    UnscaledNorm,
    embedding,
    fuse,
)

pytestmark = pytest.mark.usefixtures("inference")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def relative(found, expected):
    return float((found.cpu().double() - expected.cpu()).norm() / expected.norm())


def test_a_norm_takes_strided_rows():
    torch.manual_seed(0)
    x, gain = torch.randn(1, 9, 5, 96, device=DEVICE), torch.randn(48, device=DEVICE)
    for part in (x[..., :48], x[..., 48:].transpose(1, 2), x[..., ::2]):
        expected = torch.nn.functional.rms_norm(part.double(), [48], gain.double(), 0.1)
        assert relative(layers.normalise(part, gain, 0.1), expected) < 1e-5


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("can_pin", [False, True])
def test_embeddings_are_read_from_ram_before_and_after_pinning(is_packed, can_pin, monkeypatch):
    def refuse(*_):
        raise CannotPin("No RAM could be pinned.")

    if DEVICE != "cuda":
        monkeypatch.setattr("kvtui.model.fused.cuda.pinned_empty", lambda size, dtype: torch.empty(size, dtype=dtype))
        monkeypatch.setattr(torch.Tensor, "cuda", torch.Tensor.clone)
    if not can_pin:
        monkeypatch.setattr("kvtui.model.fused.cuda.pinned_empty", refuse)
    (packed, values), ids, events = random_matrix(FORMATS["Q6_K"], 50, 32), torch.tensor([[49, 0, 7, 7]]), []
    module = embedding(packed if is_packed else values.float(), Job(events.append), 16.0)
    for _ in range(3):
        assert torch.equal(module(ids.to(DEVICE)).cpu(), 16 * values[ids].float())
        module.pin()
    assert [event.text for event in events] == [
        "No RAM could be pinned. The input embeddings go to the device instead."
    ] * (not can_pin)


def test_gemma_4s_norms_without_a_gain_are_fused_and_give_its_logits():
    torch.manual_seed(0)
    own = hf.AutoModelForCausalLM.from_config(WIDE_HEADS["gemma4-vision"]().text_config).eval()
    for layer in own.model.layers:
        layer.self_attn.q_norm.weight.fill_(0.1)
    fuse(model := copy.deepcopy(own).to(DEVICE), Job())
    assert sum(isinstance(each, UnscaledNorm) for each in model.modules()) == 4
    ids = torch.tensor([[5, 9, 77]])
    assert relative(model(ids.to(DEVICE)).logits, own(ids).logits) < 1e-4


def test_layers_of_one_build_share_a_trial(monkeypatch):
    model, tried = hf.LlamaForCausalLM(hf.LlamaConfig(**BASE | {"num_hidden_layers": 3})).to(DEVICE), []
    for layer in model.model.layers:
        for name in ("gate_proj", "up_proj"):
            layer.mlp.set_submodule(name, CudaLinear(getattr(layer.mlp, name).weight.data, None))
    model.model.layers[1].mlp.limit = 7.0
    monkeypatch.setattr(
        "kvtui.model.fused.cuda._agrees", lambda _, block, *__: tried.append(block) or not hasattr(block, "limit")
    )
    fuse(model, Job())
    assert (len(tried), [isinstance(layer.mlp, GatedMLP) for layer in model.model.layers]) == (2, [True, False, True])


def test_a_gated_mlp_takes_two_formats_and_biases():
    torch.manual_seed(0)
    own = LlamaMLP(hf.LlamaConfig(hidden_size=32, intermediate_size=32, mlp_bias=True))
    block = copy.deepcopy(own).to(DEVICE)
    for name, kind in (("gate_proj", "Q4_0"), ("up_proj", "Q5_K")):
        (packed, values), plain = random_matrix(FORMATS[kind], 32, 32), getattr(own, name)
        plain.weight.copy_(values)
        block.set_submodule(name, PackedLinear(packed.to(DEVICE), plain.bias.to(DEVICE)))
    assert GatedMLP.fits(block)
    for x in (torch.randn(1, 1, 32), torch.randn(1, 12, 32)):
        assert relative(GatedMLP(block)(x.to(DEVICE)), own(x)) < 1e-3  # the weights are rounded to float16


def test_projections_that_are_stored_alike_are_joined_and_give_what_each_gave():
    torch.manual_seed(0)
    matrices = [random_matrix(FORMATS[kind], rows, 32) for kind, rows in (("Q4_K", 32), ("Q6_K", 16), ("Q4_K", 16))]
    plain = [torch.randn(rows, 32) for rows in (16, 5, 32)]
    linears = [PackedLinear(packed.to(DEVICE)) for packed, _ in matrices]
    linears += [CudaLinear(each.to(DEVICE), None) for each in plain]
    project = Projections(*linears)
    places = [getattr(each.weight, "codes", each.weight).untyped_storage().data_ptr() for each in linears]
    assert [places.index(place) for place in places] == [0, 1, 0, 3, 4, 3]
    for x in (torch.randn(1, 32), torch.randn(2, 32)):
        for found, values in zip(project(x.to(DEVICE)), [each for _, each in matrices] + plain, strict=True):
            assert relative(found, x.double() @ values.double().T) < 1e-3  # packed weights round to float16


def test_the_delta_rule_continues_from_the_models_own_state():
    torch.manual_seed(0)
    small = {"linear_key_head_dim": 32, "linear_value_head_dim": 16}
    own = hf.AutoModel.from_config(hf.Qwen3_5TextConfig(**QWEN35 | small)).layers[0].linear_attn
    own.A_log.uniform_(-4, 0)  # so slow a decay that every earlier token counts
    own.norm.weight.normal_()
    x, keyword = torch.randn(1, 27, 128), cache_keyword(type(own).forward, "cache_params")
    whole, pieces = (RecurrentStates((RECURRENT,), torch.device(DEVICE), torch.float32) for _ in range(2))
    expected = own(x, **{keyword: whole.cache})
    fused = GatedDelta(copy.deepcopy(own).to(DEVICE))
    found = [fused(part, **{keyword: pieces.cache}) for part in x.to(DEVICE).split([2, 1, 19, 1, 3, 1], dim=1)]
    assert relative(torch.cat(found, 1), expected) < 1e-3
    for name, state in whole.state().items():
        assert relative(pieces.state()[name], state) < 1e-3


@pytest.mark.parametrize("keys", ["random", "equal"])
def test_a_prefill_s_delta_rule_is_the_token_by_token_one_in_float64(keys):
    torch.manual_seed(0)
    tokens, heads, dim = (150, 2, 32) if DEVICE == "cpu" else (1000, 4, 128)
    mixed, (decays, rates) = torch.randn(tokens, 2 + heads, dim), torch.randn(2, tokens, heads)
    if keys == "equal":
        mixed[:, 1], rates = mixed[0, 1].clone(), rates + 4
    log_speed, bias, state = torch.linspace(-7, 2, heads), torch.randn(heads), torch.randn(1, heads, dim, dim)
    memory, expected = state[0].double(), []
    for row, decay, rate in zip(mixed.double(), decays.double(), rates.double(), strict=True):
        q, k = torch.nn.functional.normalize(row[:2], dim=1)
        memory = memory * (-log_speed.exp() * torch.nn.functional.softplus(decay + bias)).exp()[:, None, None]
        memory = memory + k[:, None] * ((row[2:] - k @ memory) * rate.sigmoid()[:, None])[:, None]
        expected.append(q @ memory / dim**0.5)
    given = [each.to(DEVICE) for each in (mixed.flatten(1), decays, rates, log_speed, bias, state)]
    assert relative(delta.recur_in_steps(*given), torch.stack(expected)) < 2e-3
    assert relative(given[-1][0], memory) < 2e-3


@pytest.mark.parametrize("number", [0, 1], ids=["linear attention", "attention"])
def test_a_whole_hybrid_layer_is_the_model_s_own(number):
    torch.manual_seed(0)
    decoder = hf.AutoModel.from_config(hf.Qwen3_5TextConfig(**QWEN35 | {"linear_value_head_dim": 16})).to(DEVICE)
    own, x = decoder.layers[number], torch.randn(1, 3, 128, device=DEVICE)
    for name, weight in own.named_parameters():
        weight += torch.randn_like(weight) * (0.5 if "norm" in name else 0.05)
    block = copy.deepcopy(own)
    for name, module in list(block.named_modules()):
        if found := fused_norm(module) or (GatedDelta.fits(module) and GatedDelta(module)):
            block.set_submodule(name, found)
    assert HybridLayer.fits(block)

    def attend(module, query, keys, values, options):
        assert module.layer_idx == number
        return scaled_dot_product_attention(
            query, keys, values, None, 0, True, scale=options["scaling"], enable_gqa=True
        )

    decoder.config._attn_implementation = ATTENTION
    phases = decoder.rotary_emb(x, torch.arange(500, 503, device=DEVICE).expand(3, 1, -1))
    keyword = cache_keyword(type(own).forward, "past_key_values")

    def added(layer):
        cache = RecurrentStates((RECURRENT, FULL), x.device, x.dtype).cache
        return layer(x, position_embeddings=phases, kvtui_attend=attend, **{keyword: cache}) - x

    assert relative(added(HybridLayer(block)), added(own)) < 1e-3


class ClampedMLP(LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=7)) * self.up_proj(x))


@pytest.mark.parametrize(("activation", "clamps"), [("silu", False), ("silu", True), ("gelu", False)])
def test_only_a_block_that_gives_the_same_is_replaced(activation, clamps):
    torch.manual_seed(0)
    config = hf.LlamaConfig(**BASE | {"num_hidden_layers": 1, "intermediate_size": 32}, hidden_act=activation)
    model, events = hf.AutoModelForCausalLM.from_config(config).to(DEVICE), []
    layer = model.model.layers[0]
    if clamps:
        layer.mlp.__class__ = ClampedMLP
    for name in ("gate_proj", "up_proj"):
        layer.mlp.set_submodule(name, CudaLinear(getattr(layer.mlp, name).weight.detach(), None))
    fuse(model, Job(events.append))
    assert isinstance(layer.mlp, GatedMLP) == (activation == "silu" and not clamps)
    assert ["ClampedMLP differs" in event.text for event in events] == [True] * clamps


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a CUDA device")
@pytest.mark.parametrize(("tokens", "tolerance"), [(1, 2e-5), (64, 2e-5), (65, 4e-3)])
def test_only_a_prefill_s_activations_are_rounded(tokens, tolerance):
    x, weight = torch.randn(1, tokens, 200), torch.randn(48, 200).bfloat16()
    found = CudaLinear(weight.cuda(), None)(x.cuda())
    assert found.dtype == torch.float32
    assert relative(found, x.double() @ weight.double().T) < tolerance
