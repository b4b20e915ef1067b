"""Whole models with packed weights, against stock transformers on the same values."""

import pytest
import torch

from kvtui.errors import KvtuiError
from kvtui.messages import Status
from kvtui.model.experts import Experts
from kvtui.model.linear import PackedLinear, format_for, quantise
from kvtui.model.loading.random_models import random_config, random_type
from tests.tiny import Driven, stock


def rounded(weights, matrix):
    form = format_for(weights, *matrix.shape)
    return quantise(lambda start, stop: matrix[start:stop], matrix.shape, form, matrix.device).unpack()


def test_int8_and_int4_round_as_they_did_when_existing_caches_were_made():
    weight = (torch.randn(64, 256, generator=torch.Generator().manual_seed(0)) / 50).bfloat16()
    scales = (weight.abs().amax(1, keepdim=True).float() / 127).bfloat16().float()
    assert torch.equal(rounded("int8", weight), (weight / scales).round().clamp(-127, 127) * scales)
    groups = weight.float().view(64, 4, 64)
    low, high = groups.aminmax(dim=-1, keepdim=True)
    scales = ((high - low) / 15).bfloat16().float()
    middle = (low + 8 * scales).bfloat16().float()
    expected = ((groups - middle) / scales).round().clamp(-8, 7) * scales + middle
    torch.testing.assert_close(rounded("int4", weight), expected.flatten(1), atol=1e-7, rtol=0)


def stock_with_the_same_values(driven):
    model = stock(driven.session.settings.model, experts_implementation="eager")
    for weight in model.parameters():
        weight.copy_(weight.half())
    for name, module in driven.session.cache.model.module.named_modules():
        if isinstance(module, PackedLinear):
            own = model.get_submodule(name.replace(".own", ""))
            own.weight = torch.nn.Parameter(module.weight.unpack().cpu())
        elif isinstance(module, Experts) and driven.session.settings.weights:
            own, count = model.get_submodule(name.replace(".own", "")), module.mixture.experts
            gate, up, down = (matrix.unpack().unflatten(0, (count, -1)) for matrix in module.mixture.matrices)
            is_transposed = hasattr(own, "alpha")
            own.gate_up_proj.copy_(
                torch.stack([gate.mT, up.mT], -1).flatten(2) if is_transposed else torch.cat([gate, up], 1)
            )
            own.down_proj.copy_(down.mT if is_transposed else down)
    return model


@pytest.mark.parametrize(("architecture", "weights"), [
    ("qwen3", "int4"), ("qwen2.5", "int8"), ("llama3.2", "int4"), ("granite-moe", None), ("qwen3-moe", "int4"),
    ("qwen3.5-moe", "int8"), ("gpt-oss", "int4"),
])  # fmt: skip
def test_a_prefill_a_prompt_and_steps_give_the_logits_of_stock_transformers(
    architecture, weights, device, settings_for
):
    driven = Driven(settings_for(architecture, length=40, device=str(device), dtype="float16", weights=weights))
    cache, ids = driven.session.cache, driven.ids("Why?")
    kinds = {type(module) for module in cache.model.module.modules()}
    assert (PackedLinear in kinds, Experts in kinds) == (bool(weights), architecture.endswith(("moe", "oss")))
    sequence, full = cache.new_sequence(), cache.pool.get(driven.session.settings, driven.job)
    sequence.tokens += ids[cache.context.length :]
    found = [cache.runner.forward(sequence, count, full.attend) for count in (len(sequence.tokens) - 3, 1, 1, 1)]
    expected = stock_with_the_same_values(driven)(torch.tensor([ids]), logits_to_keep=4).logits[0]
    assert (torch.cat(found).cpu() - expected).norm() < 0.01 * expected.norm()  # K and V are float16
    if device.type == "cuda":
        assert len(driven.answer("Why?")) == 12
        assert "one CUDA graph" in driven.of(Status)[-1].kernel


def test_a_random_model_s_name_gives_its_shape_and_type():
    config = random_config("random:qwen3.5-35b-a3b:q4_k")
    assert (config.num_hidden_layers, config.num_experts, config.num_experts_per_tok) == (40, 256, 8)
    names = "random:qwen3.5-9b:q4_k", "random:qwen3.5-9b", "owner/repo:Q4_K"
    assert list(map(random_type, names)) == ["Q4_K", None, None]
    with pytest.raises(KvtuiError, match=r"cannot be packed as 'Q4_K_M'\. The types are Q4_0"):
        random_config("random:qwen3.5-9b:Q4_K_M")
    with pytest.raises(KvtuiError, match=r"no built-in random:big\. The built-in shapes are"):
        random_config("random:big:Q4_K")
