"""Each family as a tiny random GGUF, against the transformers model that was written to it."""

import copy
import json
import math
import re
import shutil

import gguf
import numpy as np
import pytest
import torch

from kvtui.errors import KvtuiError
from kvtui.job import Job
from kvtui.model.families import FAMILIES
from kvtui.model.linear import PackedLinear
from kvtui.session.estimate import estimate
from tests.loaded import held_bytes, load, logit_error
from tests.model.test_architectures import logits_after, relative
from tests.tiny import Driven
from tests.tiny_gguf import (
    CONFIGS,
    Type,
    architecture_of,
    metadata_of,
    random_blocks,
    tensors_of,
    tiny_model,
    write,
    write_model,
)

PACKED_PRODUCTS = 0.002  # the kernels round their inputs


def rounded(name, kind):
    """A model whose matrices that type holds exactly."""
    model = tiny_model(name)
    for key, weight in model.named_parameters():
        if weight.dim() > 1 and not re.search(r"bias|conv1d|router|\.gate\.|expert_gate\.", key):
            rows = weight.mT if name == "gpt-oss" and weight.dim() == 3 else weight
            rows.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(rows.contiguous().numpy(), kind), kind)))
    return model


def test_every_family_with_a_gguf_architecture_is_among_them():
    written = {architecture_of(make()) for make in CONFIGS.values()}
    assert written == {family.gguf.architecture for family in FAMILIES.values() if family.gguf}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_packed_file_gives_the_logits_of_transformers_in_the_memory_estimated(name, tmp_path):
    kind = Type.MXFP4 if name == "gpt-oss" else Type.Q8_0
    reference = rounded(name, kind)
    model, estimated = load(write_model(tmp_path / "tiny.gguf", reference, kind))
    assert isinstance(model.lm_head, PackedLinear)
    assert logit_error(model, reference) < PACKED_PRODUCTS
    assert estimated.total == pytest.approx(held_bytes(model), rel=0.01)


@pytest.mark.parametrize("name", ["gemma4", "gemma4-moe"])
def test_gemma_4_answers_from_a_packed_file_as_transformers_does(name, device, settings_for, tmp_path):
    """The reference runs on the CPU and has the file's rounded weights. That rounding alone moves logits by 2%."""
    reference = rounded(name, Type.Q8_0)
    path = write_model(tmp_path / "tiny.gguf", reference, Type.Q8_0)
    driven = Driven(settings_for(model=str(path), length=200, device=str(device)))
    assert len(driven.answer("Why?")) == 12
    found = logits_after(driven, "Why?")
    expected = reference(torch.tensor([driven.ids("Why?")]), use_cache=False).logits[0, -len(found) :]
    assert relative(found, expected) < (0.02 if device.type == "cuda" else PACKED_PRODUCTS)  # it prefills in bfloat16


@pytest.mark.parametrize("is_gguf", [True, False])
def test_tokens_that_the_publisher_suppresses_are_never_chosen(is_gguf, settings_for, tiny, tmp_path):
    model = tiny_model("gemma4")

    def answer(barred):
        if is_gguf:
            keys = metadata_of(model.config) | {"tokenizer.ggml.suppress_tokens": barred}
            path = write(tmp_path / f"{len(barred)}.gguf", keys, tensors_of(model), Type.Q8_0)
        else:
            path = shutil.copytree(tiny["gemma4"], tmp_path / str(len(barred)))
            (path / "generation_config.json").write_text(json.dumps({"suppress_tokens": barred}))
        return Driven(settings_for(model=str(path), length=50)).answer("Why?")

    free = answer([10**6])
    barred = answer([free[3], 10**6])
    assert free[3] not in barred and barred[: free.index(free[3])] == free[: free.index(free[3])]


def test_gemma_4s_embeddings_for_each_layer_are_counted_as_staying_in_ram(tmp_path):
    _, estimated = load(write_model(tmp_path / "tiny.gguf", reference := tiny_model("gemma4"), Type.Q8_0))
    assert estimated.in_ram == reference.model.embed_tokens_per_layer.weight.numel() // 32 * 34


@pytest.mark.parametrize("name", ["qwen3.5-moe", "gpt-oss"])
def test_the_peer_of_benchmarks_is_the_same_model_unpacked(name, tmp_path):
    reference = rounded(name, Type.Q8_0)
    model, _ = load(write_model(tmp_path / "tiny.gguf", reference, Type.Q8_0), stock=True)
    assert type(model.lm_head) is torch.nn.Linear
    assert logit_error(model, reference) < 1e-4


def test_tensors_that_the_converter_fused_are_parted_and_those_that_are_not_run_are_left(tmp_path):
    reference = tiny_model("qwen3.5-moe")
    tensors, metadata = tensors_of(reference), metadata_of(reference.config)
    fused = {
        "blk.0.attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "blk.0.ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
        "blk.1.attn_qkv": ("attn_q", "attn_k", "attn_v"),
        "blk.1.ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    }
    for name, parts in fused.items():
        tensors[f"{name}.weight"] = np.concatenate([tensors.pop(f"{name[:6]}{part}.weight") for part in parts], -2)
    tensors |= dict.fromkeys(["blk.4.nextn.enorm.weight", "v.blk.0.ln1.weight"], np.ones(8, np.float32))
    metadata |= {"qwen35moe.block_count": 5, "qwen35moe.nextn_predict_layers": 1}
    assert logit_error(load(write(tmp_path / "tiny.gguf", metadata, tensors))[0], reference) < 1e-4


def test_nvfp4_is_multiplied_by_the_scale_of_its_matrix_or_of_its_expert(tmp_path):
    model = tiny_model("qwen3.5-moe")
    plain, metadata, packed = tensors_of(model), metadata_of(model.config), {}
    for stem in ("blk.0.attn_qkv", "blk.1.attn_q", "blk.0.ffn_gate_exps", "blk.1.ffn_up_exps"):
        *experts, rows, columns = plain[f"{stem}.weight"].shape
        data = random_blocks(Type.NVFP4, rows * math.prod(experts), columns).reshape(*experts, rows, -1)
        scale = np.linspace(0.05, 0.2, math.prod(experts), dtype=np.float32)
        plain[f"{stem}.weight"] = gguf.dequantize(data, Type.NVFP4) * scale.reshape(*experts, 1, 1)
        packed |= {f"{stem}.weight": (data, Type.NVFP4), f"{stem}.scale": scale, f"{stem}.input_scale": 7 * scale}
    found, estimated = load(write(tmp_path / "packed.gguf", metadata, plain | packed))
    assert logit_error(found, load(write(tmp_path / "plain.gguf", metadata, plain))[0]) < PACKED_PRODUCTS
    assert not estimated.widened
    with pytest.raises(KvtuiError, match=r"blk.1.attn_q.scale has the shape \[3\]"):
        load(write(tmp_path / "bad.gguf", metadata, plain | packed | {"blk.1.attn_q.scale": np.ones(3, np.float32)}))


def test_weights_rounds_only_what_the_file_has_in_more_bits(tmp_path):
    model = tiny_model("llama")
    sizes = {}
    for kind in (Type.F16, Type.Q8_0, Type.Q4_0):
        loaded, estimated = load(write_model(tmp_path / f"{kind.name}.gguf", model, kind), "int4", torch.float16)
        form = loaded.lm_head.weight.format
        sizes[kind.name] = form.bits, form.group, estimated.rounded_again
        assert estimated.total == pytest.approx(held_bytes(loaded), rel=0.01)
    assert sizes == {"F16": (4, 64, False), "Q8_0": (4, 64, True), "Q4_0": (4, 32, False)}


def test_the_estimate_names_the_types_that_load_wider(settings_for, tmp_path):
    config = copy.deepcopy(tiny_model("llama").config)
    config.intermediate_size = 256
    model = type(tiny_model("llama"))(config)
    tensors = tensors_of(model)
    tensors["blk.0.ffn_down.weight"] = gguf.quantize(tensors["blk.0.ffn_down.weight"], Type.TQ2_0), Type.TQ2_0
    settings = settings_for(
        model=str(write(tmp_path / "tiny.gguf", metadata_of(config), tensors, Type.Q8_0)), length=100
    )
    [warning] = estimate(Driven(settings).session.plan, settings, Job()).warnings
    assert "TQ2_0 tensors load through a wider format" in warning
