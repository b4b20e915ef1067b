"""Safetensors checkpoints, against transformers on the values that they stand for."""

import json
import shutil

import pytest
import torch

from kvtui.errors import KvtuiError
from kvtui.job import Job
from kvtui.model.config import read_config
from tests.loaded import held_bytes, load, logit_error
from tests.tiny import stock
from tests.tiny_gguf import tiny_model
from tests.tiny_quantised import METHODS, save_quantised

CASES = [("gpt-oss" if method == "mxfp4" else "qwen2.5", method) for method in METHODS]


@pytest.mark.parametrize(("name", "method"), [*CASES, ("qwen3-moe", "awq"), ("qwen3-moe", "fp8-blocks")])
def test_a_quantised_checkpoint_stays_packed_and_gives_its_values_logits(name, method, tmp_path):
    values = save_quantised(tiny_model(name), method, tmp_path / "model")
    model, estimated = load(tmp_path / "model")
    assert logit_error(model, stock(values)) < 0.005
    assert estimated.total == pytest.approx(held_bytes(model), rel=0.02)
    assert estimated.total < 1.1 * (tmp_path / "model" / "model.safetensors").stat().st_size


def test_experts_whose_columns_gptq_shuffled_load_wider(tmp_path):
    values = save_quantised(tiny_model("qwen3-moe"), "gptq-act-order", tmp_path / "model")
    model, estimated = load(tmp_path / "model")
    assert logit_error(model, stock(values)) < 0.03
    assert estimated.widened


@pytest.mark.parametrize("weights", [None, "int4"])
@pytest.mark.parametrize("name", ["qwen3.5-moe", "gpt-oss", "smollm2"])
def test_the_estimate_is_what_the_loaded_weights_take(name, weights, tiny):
    model, estimated = load(tiny[name], weights, torch.bfloat16)
    assert estimated.total == pytest.approx(held_bytes(model), rel=0.01)


def changed(folder, copy, **changes):
    shutil.copytree(folder, copy)
    (copy / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    return copy


def test_an_output_layer_in_the_files_is_used_although_the_configuration_ties_it(tiny, tmp_path):
    model, _ = load(changed(tiny["llama"], tmp_path / "model", tie_word_embeddings=True))
    assert logit_error(model, stock(tiny["llama"])) < 1e-4


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"quant_method": "bitsandbytes"}, "by bitsandbytes"),
        (METHODS["gptq"] | {"bits": 3}, "3-bit GPTQ"),
        (METHODS["awq"] | {"version": "GEMV"}, r"AWQ \(gemv\)"),
        (METHODS["w4a16"] | {"format": "nvfp4-pack-quantized"}, "nvfp4"),
    ],
)
def test_other_methods_are_refused_by_name_from_the_configuration_alone(given, said, tiny, tmp_path):
    with pytest.raises(KvtuiError, match=said):
        read_config(str(changed(tiny["llama"], tmp_path / "model", quantization_config=given)), Job())
