"""Packed weights, and both devices' kernels for them, against float64. Without CUDA, Triton's interpreter runs."""

import importlib

import gguf
import pytest
import torch
from transformers import GptOssConfig, Qwen3MoeConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from kvtui.backends import cpu, weight_quant
from kvtui.backends.weight_quant import FORMATS, Format, round_to
from kvtui.model.experts import Experts, is_experts
from tests.backends.formats import KINDS, pack, random_matrix, relative

HAS_CUDA = torch.cuda.is_available()


@pytest.fixture(params=["cpu", "cuda"])
def side(request, inference):
    """The kernels, and the device of their tensors."""
    if request.param == "cuda":
        pytest.importorskip("triton")
    torch.manual_seed(0)
    return importlib.import_module(f"kvtui.backends.{request.param}"), torch.device(
        request.param if HAS_CUDA else "cpu"
    )


def is_interpreted(kernels):
    return kernels.__name__.endswith("cuda") and not HAS_CUDA


@pytest.mark.parametrize("kind", KINDS)
def test_packing_keeps_every_value(kind, monkeypatch):
    monkeypatch.setattr(weight_quant, "_WEIGHTS_AT_ONCE", 1)  # a tile at a time
    packed, values = random_matrix(KINDS[kind], 37, 192)
    assert torch.equal(packed.unpack(), values.float())
    assert torch.equal(packed.rows(16, 35).unpack(), values[16:35].float())
    assert packed.nbytes == sum(
        part.nbytes for part in (packed.codes, packed.scales, packed.offsets) if part is not None
    )


@pytest.mark.parametrize("name", FORMATS)
def test_a_gguf_type_takes_little_more_than_in_its_file(name):
    weights_in_block, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    assert FORMATS[name].nbytes(16, 256) <= 1.15 * 16 * 256 / weights_in_block * block_bytes


@pytest.mark.parametrize("scale", [1e5, float("nan")])
def test_a_scale_that_float16_cannot_hold_is_refused(scale):
    with pytest.raises(ValueError, match="a scale is not a number, or is beyond"):
        pack(FORMATS["Q4_0"], torch.zeros(1, 32, dtype=torch.uint8), torch.tensor([[scale]]))


@pytest.mark.parametrize("name", FORMATS)
def test_rounding_takes_the_nearest_level(name):
    form, rows = FORMATS[name], torch.randn(3, 64, generator=torch.Generator().manual_seed(0))
    rows[0] = 0
    codes, *rest = round_to(form, rows)
    every = torch.stack([pack(form, torch.full_like(codes, code), *rest).unpack() for code in range(2**form.bits)])
    error = (pack(form, codes, *rest).unpack() - rows).abs()
    torch.testing.assert_close(error, (every - rows).abs().amin(0), atol=1e-6, rtol=0)
    assert error.norm() < 2.5 / 2**form.bits * rows.norm()


@pytest.mark.parametrize("kind", KINDS)
def test_products_and_rows_are_as_in_float64(kind, side):
    kernels, device = side
    rows, columns, counts = (13, 96, (1, 18)) if is_interpreted(kernels) else (83, 1248, (1, 3, 9, 14, 64))
    (packed, values), bias = random_matrix(KINDS[kind], rows, columns), torch.randn(rows)
    for tokens in counts:
        x = torch.randn(1, tokens, columns)
        found = kernels.multiply(x.to(device), packed.to(device), bias.to(device))
        assert found.shape == (1, tokens, rows)
        is_rounded = kernels is not cpu and packed.scales is not None  # weights, to float16
        assert relative(found, x.double() @ values.T + bias) < (4e-4 if is_rounded else 4e-5)
    ids = torch.tensor([[rows - 1, 0, 7, 7]])
    assert relative(kernels.look_up_packed(packed.to(device), ids.to(device)), values[ids]) < 1e-7


def test_a_long_row_takes_inputs_of_any_size_and_shows_a_nan(side):
    kernels, device = side
    codes, x = torch.randint(16, (16, 288), dtype=torch.uint8), torch.randn(3, 288)
    packed = pack(FORMATS["Q4_K"], codes, torch.full((16, 9), 1 / 8), torch.full((16, 9), -1.0))
    values = codes.double() / 8 - 1  # which float16 holds, so that only the inputs' rounding shows
    x[:, 5], x[:, 64:96], x[2, 280] = 300, 0, torch.nan  # an outlier, and a block with nothing to scale by
    x *= torch.tensor([[1e-12], [1e6], [1]])
    found, expected = kernels.multiply(x.to(device), packed.to(device)), x.double() @ values.T
    assert relative(found[0], expected[0]) < 1e-4 and relative(found[1], expected[1]) < 1e-4
    assert found[2].isnan().all()


@pytest.mark.parametrize("tokens", [65, 300])
def test_a_prefill_is_rounded_to_16_bits_at_most(tokens, side):
    kernels, device = side
    (packed, values), x, bias = random_matrix(FORMATS["Q6_K"], 70, 64), torch.randn(tokens, 64), torch.randn(70)
    found = kernels.multiply(x.to(device), packed.to(device), bias.to(device))
    assert relative(found, x.double() @ values.T + bias) < 4e-3


@pytest.mark.parametrize("kind", KINDS)
def test_a_cpus_prefill_takes_inputs_of_any_size_and_shows_a_nan(kind):
    torch.manual_seed(0)
    (packed, values), x = random_matrix(KINDS[kind], 83, 2208), torch.randn(67, 2208)
    x[0], x[1], x[2], x[3] = values[0], -values[1], 0, 0  # a row itself gives the largest sums
    x[3, 7], x[4, 5], x[-1, 2200] = 1, 300, torch.nan
    x[5:7] *= torch.tensor([[1e-12], [1e6]])
    found, expected = cpu.multiply(x, packed), x.double() @ values.T
    assert ((found - expected).norm(dim=1) <= 3e-4 * expected.norm(dim=1))[:-1].all()
    assert found[-1].isnan().all()


@pytest.mark.parametrize("family", ["qwen3", "gpt-oss"])
def test_experts_give_what_transformers_own_do_and_only_the_chosen_are_read(family, side):
    kernels, device = side
    width, inner, counts = (32, 32, (1, 5, 65)) if is_interpreted(kernels) else (96, 160, (1, 5, 18, 64, 65))
    sizes = {"hidden_size": width, "intermediate_size": inner, "experts_implementation": "eager"}
    if family == "qwen3":
        own = Qwen3MoeExperts(Qwen3MoeConfig(**sizes, moe_intermediate_size=inner, num_experts=4))
    else:
        own = GptOssExperts(GptOssConfig(**sizes, num_local_experts=4))
    for weight in own.parameters():
        weight.normal_()[1] = torch.nan  # large enough for gpt-oss's clamps
    assert is_experts(own.bfloat16())
    both, biases = own.gate_up_proj, None
    stacks = *both.chunk(2, dim=1), own.down_proj
    if family == "gpt-oss":
        stacks = both[..., 0::2].mT, both[..., 1::2].mT, own.down_proj.mT
        biases = own.gate_up_proj_bias[:, 0::2], own.gate_up_proj_bias[:, 1::2], own.down_proj_bias
        biases = tuple(bias.to(device, torch.float32) for bias in biases)
    matrices = (pack(Format.plain(torch.bfloat16), stack.flatten(0, 1)).to(device) for stack in stacks)
    mixture = Experts(own, *matrices, biases).mixture
    for tokens in counts:
        x, shares = torch.randn(tokens, width), torch.rand(tokens, 2)
        chosen = torch.tensor([[3, 0], [0, 2], [2, 0]]).repeat(tokens, 1)[:tokens]
        found = kernels.fused_moe(x.to(device), chosen.to(device), shares.to(device), mixture)
        assert relative(found, own.double()(x.double(), chosen, shares.double())) < (1e-4 if tokens <= 64 else 2e-2)
