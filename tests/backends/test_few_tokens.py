"""CUDA's decode kernel, against float64 and `gguf`'s dequantiser. Without CUDA, Triton's interpreter runs."""

import pytest
import torch
from torch.nn.functional import silu

from kvtui.backends.weight_quant import FORMATS, Gating, Mixture, pack_rows
from tests.backends.formats import GGUF_TYPES, KINDS, pack, random_gguf_tensor, random_matrix, relative

quant_matmul = pytest.importorskip("kvtui.backends.cuda.quant_matmul")
pytestmark = pytest.mark.usefixtures("inference")
HAS_CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_CUDA else "cpu")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", [name for name in GGUF_TYPES if name not in FORMATS or name.endswith(("_K", "_XS"))])
def test_a_compact_type_is_read_as_gguf_reads_it(name):
    stored, values = random_gguf_tensor(name, 21, 1280 if HAS_CUDA else 256, compact=True, device=DEVICE)
    weight, ids = pack_rows(stored.form, stored.shape, stored.read, DEVICE), torch.tensor([20, 0, 7])
    assert relative(quant_matmul.look_up_packed(weight, ids.to(DEVICE)), values[ids]) < 1e-6
    for tokens, tolerance in [(1, 8e-4), (7, 8e-4), (37, 8e-4), (70, 6e-3), (300, 6e-3)][: 5 if HAS_CUDA else 1]:
        x = torch.randn(tokens, values.shape[1])
        assert relative(quant_matmul.multiply(x.to(DEVICE), weight), x.double() @ values.double().T) < tolerance


@pytest.mark.parametrize(("rows", "width", "tokens"), [(1, 16, 1), (39, 200, 2), (6, 1028, 5)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_floats_in_rows_are_multiplied_as_in_float64(rows, width, tokens, dtype):
    x, biases = torch.randn(1, tokens, width), torch.randn(2, rows)
    weights = (torch.randn(2, rows, width) / width**0.5).to(dtype)
    plain, opening = (x.double() @ each.double().T for each in weights)
    up, gate = zip(weights.to(DEVICE), biases.to(DEVICE), strict=True)
    assert relative(quant_matmul.multiply(x.to(DEVICE), up[0]), plain) < 2e-6
    assert relative(quant_matmul.gated(x.to(DEVICE), gate, up), (plain + biases[0]) * silu(opening + biases[1])) < 2e-6


@pytest.mark.parametrize("size", [1e-30, 1, 7e4, 1e30])
@pytest.mark.parametrize("tokens", [1, 5])
def test_inputs_of_any_size_keep_far_more_than_float16s_precision(size, tokens):
    codes, x = torch.randint(16, (16, 160), dtype=torch.uint8), torch.randn(tokens, 160) * size
    x[:, 3] *= 1000
    codes[:, 3] = 8  # the outlier's weights are zero, so it must not drown the others
    weight = pack(FORMATS["Q4_0"], codes, torch.full((16, 5), 0.25)).to(DEVICE)
    assert relative(quant_matmul.multiply(x.to(DEVICE), weight), x.double() @ (codes.double().T - 8) / 4) < 2e-6


@pytest.mark.parametrize("kinds", [("Q4_K", "Q6_K"), ("torch.bfloat16", "MXFP4")])
def test_a_tokens_result_is_the_same_to_the_bit_in_any_pass(kinds):
    rows, width = (9000, 5152) if HAS_CUDA else (20, 416)
    (gate, gate_values), (up, up_values) = (random_matrix(KINDS[kind], rows, width) for kind in kinds)
    gate, up, x = (gate.to(DEVICE), None), (up.to(DEVICE), None), torch.randn(16, width, device=DEVICE)
    whole, given = quant_matmul.gated(x, gate, up), x.cpu().double()
    assert relative(whole, silu(given @ gate_values.T) * (given @ up_values.T)) < 6e-4
    plain = quant_matmul.multiply(x, *gate) if HAS_CUDA else None
    for count in range(1, 16) if HAS_CUDA else (1, 4):
        assert torch.equal(quant_matmul.gated(x[-count:], gate, up), whole[-count:])
        assert plain is None or torch.equal(quant_matmul.multiply(x[-count:], *gate), plain[-count:])


def test_experts_give_a_token_the_same_whoever_else_chose_them():
    experts, width, inner, tokens = (6, 1024, 512, 16) if HAS_CUDA else (3, 64, 32, 6)
    shapes = (inner, width), (inner, width), (width, inner)
    packed, values = zip(*(random_matrix(FORMATS["Q4_K"], experts * r, c) for r, c in shapes), strict=True)
    mixture = Mixture(experts, *(each.to(DEVICE) for each in packed), None, Gating())
    x, shares = torch.randn(tokens, width), torch.rand(tokens, 2)
    chosen = torch.stack([torch.zeros(tokens).long(), torch.randint(1, experts, (tokens,))], 1)  # all share the first
    chosen[1::2] = chosen[1::2].flip(1)

    def mixed(some):
        return quant_matmul.fused_moe(*(each[some].to(DEVICE) for each in (x, chosen, shares)), mixture)

    gate, up, down = (each.unflatten(0, (experts, -1))[chosen] for each in values)
    column, whole = x.double()[:, None, :, None], mixed(slice(None))
    assert relative(whole, ((down @ (silu(gate @ column) * (up @ column)))[..., 0] * shares[..., None]).sum(1)) < 1e-3
    for count in (1, 2, 3, 8) if HAS_CUDA else (1,):
        assert torch.equal(mixed(slice(-count, None)), whole[-count:])
