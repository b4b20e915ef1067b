"""Files with the keys that Ollama's own converter wrote."""

import numpy as np
import pytest

from kvtui.job import Job
from kvtui.model.config import read_config
from kvtui.model.loading.gguf.header import Header
from kvtui.model.loading.gguf.ollama import translate
from kvtui.model.loading.gguf.tokenizer import read_tokenizer
from tests.loaded import load, logit_error
from tests.tiny_gguf import metadata_of, tensors_of, tiny_model, write, write_model

VISION = {"v.blk.0.attn_norm.weight": np.ones(8, np.float32)}


def words(tokenizer):
    return [word for word, _ in tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str("12345 camelCase")]


def test_ministral_3_gives_the_logits_of_transformers_under_a_new_revision(tmp_path):
    reference = tiny_model("ministral3")
    metadata = metadata_of(reference.config) | {"tokenizer.ggml.pre": "default", "mistral3.image_token_index": 10}
    del metadata["mistral3.rope.scaling.yarn_log_multiplier"], metadata["mistral3.attention.temperature_scale"]
    own = {".beta_fast": 32.0, ".beta_slow": 1.0, ".mscale": 1.0, ".mscale_all_dim": 1.0, "_beta": 0.1}
    metadata |= {f"mistral3.rope.scaling{key}": value for key, value in own.items()}
    path = write(tmp_path / "ollama.gguf", metadata, tensors_of(reference) | VISION)
    assert logit_error(load(path)[0], reference) < 1e-4
    config = read_config(str(path), Job())
    assert config.hf_config.rope_parameters["llama_4_scaling_beta"] == pytest.approx(0.1)
    assert words(config.template.tokenizer) == [*"12345", "Ġcamel", "Case"]
    assert config.gguf.revision != config.revision
    assert config.is_current()


@pytest.mark.parametrize("name", ["ministral3", "llama", "gemma3"])
def test_a_file_from_llama_cpp_keeps_the_revision_that_names_its_caches(name, tmp_path):
    config = read_config(str(write_model(tmp_path / "tiny.gguf", tiny_model(name))), Job())
    assert config.revision == config.gguf.revision


def test_a_long_gemma_3_gets_the_scale_that_its_file_leaves_out(tmp_path):
    reference = tiny_model("gemma3")
    metadata = {key: value for key, value in metadata_of(reference.config).items() if ".rope." not in key}
    metadata |= {"gemma3.rope.global.freq_base": 1e6, "gemma3.rope.local.freq_base": 1e4}
    path = write(tmp_path / "ollama.gguf", metadata | {"gemma3.context_length": 131_072}, tensors_of(reference))
    assert logit_error(load(path)[0], reference) < 1e-4


def llama3(eot="<|eot_id|>", **own):
    tokens = ["a", "aa", *map(str, range(2, 128_010))]
    tokens[128_001], tokens[128_006], tokens[128_009] = "<|end_of_text|>", "<|start_header_id|>", eot
    own |= {"model": "gpt2", "tokens": tokens, "merges": ["a a"], "eos_token_id": 128_001}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in own.items()} | {"general.architecture": "llama"}
    return translate(Header("llama3.gguf", metadata, {}, ""))


@pytest.mark.parametrize("own", [{}, {"pre": "default"}])
def test_an_old_llama_3_splits_text_and_ends_a_turn_as_llama_3_does(own):
    header, is_changed = llama3(**own)
    tokenizer, ends = read_tokenizer(header)
    assert (words(tokenizer), ends, is_changed) == (["123", "45", "ĠcamelCase"], {128_001, 128_009}, True)


@pytest.mark.parametrize("own", [{"pre": "llama-bpe"}, {"pre": "smaug-bpe"}, {"pre": "default", "eot": "other"}])
def test_other_llamas_are_left_as_they_are(own):
    header, is_changed = llama3(**own)
    assert (header.metadata["tokenizer.ggml.pre"], is_changed) == (own["pre"], False)
