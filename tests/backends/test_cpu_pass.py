"""The CPU's kernels for a decode pass: right, and the same to the bit for a token whatever shares the pass."""

import numba
import pytest
import torch
import transformers as hf
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

from kvtui.backends import cpu
from kvtui.backends.cpu import delta
from kvtui.backends.kv import KV
from kvtui.backends.partial import Partial, merge
from kvtui.backends.weight_quant import FORMATS, Format, Gating, Mixture
from kvtui.model.linear import named_format, quantise
from tests.tiny import QWEN35

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
PACKED = {name: named_format(name, 256) for name in ("int4", "int8", *FORMATS)}
PACKED |= {str(dtype): Format.plain(dtype) for dtype in FLOATS}
COUNTS = (2, 3, 5, 8, 11, 16)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def packed(form, rows, columns):
    weight = torch.randn(rows, columns) / columns**0.5
    return quantise(lambda start, stop: weight[start:stop], (rows, columns), form, torch.device("cpu"))


@pytest.mark.parametrize("form", [*FLOATS, *PACKED], ids=str)
def test_a_tokens_product_is_right_and_ignores_the_other_tokens(form):
    weight = packed(PACKED[form], 48, 256) if form in PACKED else (torch.randn(37, 256) / 16).to(form)
    values, x = weight.unpack(torch.arange(48)) if form in PACKED else weight, torch.randn(16, 256)
    alone = torch.cat([cpu.multiply(row[None], weight) for row in x])
    torch.testing.assert_close(alone.double(), x.double() @ values.double().T, atol=2e-4, rtol=0)
    assert all(torch.equal(cpu.multiply(x[-count:], weight), alone[-count:]) for count in COUNTS)


@pytest.mark.parametrize("form", ["Q4_K", "torch.bfloat16"])
def test_experts_ignore_the_other_tokens_even_when_all_choose_the_same(form):
    mixture = Mixture(3, *(packed(PACKED[form], 3 * 256, 256) for _ in range(3)), None, Gating())
    given = torch.randn(16, 256), torch.tensor([[0, 2], [2, 0]] * 8), torch.rand(16, 2)
    alone = torch.cat([cpu.fused_moe(*(each[None] for each in token), mixture) for token in zip(*given, strict=True)])
    for count in COUNTS:
        assert torch.equal(cpu.fused_moe(*(each[:count] for each in given), mixture), alone[:count])


def test_dense_attention_ignores_the_threads_the_other_queries_and_the_inspector(monkeypatch):
    query, (keys, values) = torch.randn(3, 5, 16), torch.randn(2, 1, 20_000, 16).bfloat16()
    together = cpu.attend(query, keys, values, 0.25)
    monkeypatch.setattr(numba, "get_num_threads", lambda: 7)
    for at, one in enumerate(query.split(1, 1)):
        watched = cpu.tracker(1, 3, 4, 2).attend(0, one, keys, values, 0.25, 20_000)
        for found in (cpu.attend(one, keys, values, 0.25), watched):
            assert torch.equal(found.out[:, 0], together.out[:, at]) and torch.equal(
                found.lse[:, 0], together.lse[:, at]
            )


def test_a_merge_ignores_the_other_queries():
    parts = [Partial(torch.randn(9, 16, 16), torch.randn(9, 16) * 3) for _ in range(2)]
    together = merge(*parts)
    for at in range(16):
        alone = merge(*(Partial(out[:, [at]], lse[:, [at]]) for out, lse, *_ in parts))
        assert torch.equal(alone.out, together.out[:, [at]]) and torch.equal(alone.lse, together.lse[:, [at]])


@pytest.mark.parametrize(("window", "has_sinks"), [(0, False), (300, True)])
def test_live_attention_is_causal_and_ignores_other_sequences_and_a_slots_size(window, has_sinks):
    """The spans begin a sequence, cross the end of a part, and reach a task's second part."""
    spans, sinks = [(0, 3), (254, 5), (2300, 4)], torch.randn(4, 1) if has_sinks else None
    texts = [(torch.randn(4, first + count, 32), *torch.randn(2, 2, first + count, 32)) for first, count in spans]

    def attend(wanted, spare):
        slots, fresh = [], []
        for text, first, count in wanted:
            size = (window or first) + spare
            rows, earlier = torch.full((2, 2, size, 32), torch.nan), torch.arange(max(0, first - size), first)
            rows[:, :, earlier % size] = torch.stack(text[1:])[:, :, earlier]
            slots.append((KV(*rows), first, count))
            fresh.append([each[:, first : first + count] for each in text])
        query, keys, values = (torch.cat(each, 1) for each in zip(*fresh, strict=True))
        return cpu.attend_live(query, (keys, values), slots, 0.2, sinks, window)

    together = attend([(text, *span) for text, span in zip(texts, spans, strict=True)], spare=15)
    tokens = [(text, first + at) for text, (first, count) in zip(texts, spans, strict=True) for at in range(count)]
    for at, (text, index) in enumerate(tokens):
        alone = attend([(text, index, 1)], spare=40)
        assert torch.equal(alone.out[:, 0], together.out[:, at]) and torch.equal(alone.lse[:, 0], together.lse[:, at])
        seen = slice(max(0, index + 1 - window) if window else 0, index + 1)
        keys, values = (each[:, seen].double().repeat_interleave(2, 0) for each in text[1:])
        scores = (keys @ text[0][:, index, :, None].double())[..., 0] * 0.2
        lse = (torch.cat([scores, sinks], 1) if has_sinks else scores).logsumexp(1, keepdim=True)
        expected = (scores - lse).exp()[:, None] @ values, lse
        torch.testing.assert_close((alone.out.double(), alone.lse.double()), expected, atol=1e-5, rtol=0)


@torch.no_grad()
def test_the_delta_rule_is_that_of_transformers_and_replays_accepted_drafts_to_the_bit():
    own = Qwen3_5GatedDeltaNet(hf.Qwen3_5TextConfig(**QWEN35), 0)
    own.A_log.uniform_(-4, 0)  # so that the state lasts
    own.norm.weight.normal_()
    x = torch.randn(12, own.hidden_size)
    inputs, gate = torch.cat([own.in_proj_qkv(x), own.in_proj_a(x), own.in_proj_b(x)], 1), own.in_proj_z(x)
    weights = delta.Weights(own.conv1d.weight, own.A_log, own.dt_bias, own.norm.weight, own.layer_norm_epsilon)
    shapes = (1, own.conv_dim, own.conv_kernel_size), (1, own.num_v_heads, own.head_k_dim, own.head_v_dim)
    states, drafted = ([torch.zeros(shape) for shape in shapes] for _ in range(2))
    alone = torch.cat([delta.advance(inputs[[at]], gate[[at]], 1, *states, weights) for at in range(12)])
    torch.testing.assert_close(own.out_proj(alone), own(x[None])[0], atol=1e-5, rtol=1e-4)
    wrong = torch.cat([inputs[:6], torch.randn_like(inputs[:3])])  # a token, five good drafts and three bad ones
    first = delta.advance(wrong, gate[:9], 1, *drafted, weights)[:6]
    second = delta.advance(inputs[1:], gate[6:], 11, *drafted, weights)
    assert torch.equal(torch.cat([first, second]), alone) and all(map(torch.equal, states, drafted))
