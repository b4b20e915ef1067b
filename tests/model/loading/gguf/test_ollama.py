"""Files with the keys that Ollama's own converter wrote."""

import functools

import numpy as np
import pytest
import torch

from kvtui.errors import KvtuiError
from kvtui.job import Job
from kvtui.model.config import read_config
from kvtui.model.loading.gguf.header import Header
from kvtui.model.loading.gguf.ollama import translate
from kvtui.model.loading.gguf.tensors import find_tensors
from kvtui.model.loading.gguf.tokenizer import read_tokenizer
from kvtui.model.loading.stored import weight_shapes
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


def renamed(tensors, *pairs):
    return {
        functools.reduce(lambda name, pair: name.replace(*pair), pairs, name): each for name, each in tensors.items()
    }


def mtp_weights(path):
    config = read_config(str(path), Job())
    stored = find_tensors(config.gguf.header(), config.hf_config, weight_shapes(config.on_meta()), torch.device("cpu"))
    return {name: each.floats() for name, each in stored.items() if "mtp." in name}


def test_qwen_3_5_with_a_legacy_mtp_head_gives_the_same_weights_as_llama_cpps_file(tmp_path):
    reference = tiny_model("qwen3.5-moe")
    tensors, metadata = tensors_of(reference), metadata_of(reference.config)
    layer = {name[len("blk.1.") :]: each for name, each in tensors.items() if name.startswith("blk.1.")}
    draw, width = np.random.default_rng(0), reference.config.hidden_size
    own = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "shared_head_norm": "norm", "eh_proj": "fc"}
    head = {name: draw.standard_normal((width, 2 * width) if name == "eh_proj" else width, "f4") for name in own}
    native = {f"blk.4.{name}": each for name, each in layer.items()}
    native |= {f"blk.4.nextn.{name}.weight": each for name, each in head.items()}
    counts = {"qwen35moe.block_count": 5, "qwen35moe.nextn_predict_layers": 1}
    expected = mtp_weights(write(tmp_path / "native.gguf", metadata | counts, tensors | native))
    legacy = {f"mtp.{own[name]}.weight": each - (each.ndim == 1) for name, each in head.items()}
    for name, each in layer.items():
        if "_exps" in name:
            legacy |= {f"mtp.layers.0.mlp.experts.{at}.{name[4:-12]}_proj.weight": one for at, one in enumerate(each)}
        else:
            legacy[f"mtp.layers.0.{name}"] = each - name.endswith("norm.weight")
    metadata |= {"qwen35moe.ssm.v_head_reordered": True, "qwen35moe.attention.head_count_kv": [0, 2, 0, 2]}
    model = load(write(tmp_path / "ollama.gguf", metadata, renamed(tensors, ("dt.bias", "dt")) | legacy | VISION))[0]
    assert logit_error(model, reference) < 1e-4
    assert len(expected) > 15
    torch.testing.assert_close(mtp_weights(tmp_path / "ollama.gguf"), expected)


def test_gpt_oss_gives_the_logits_of_transformers(tmp_path):
    reference = tiny_model("gpt-oss")
    metadata = renamed(metadata_of(reference.config), ("gpt-oss", "gptoss")) | {"general.architecture": "gptoss"}
    del metadata["gptoss.rope.scaling.type"]
    pairs = ("attn_output", "attn_out"), ("sinks.weight", "sinks"), ("post_attention_norm", "ffn_norm")
    path = write(tmp_path / "ollama.gguf", metadata, renamed(tensors_of(reference), *pairs))
    assert logit_error(load(path)[0], reference) < 1e-4
    assert words(read_config(str(path), Job()).template.tokenizer) == ["123", "45", "Ġcamel", "Case"]


def test_gemma_3_gets_its_epsilon_its_template_and_its_markers_and_loses_the_image_token(tmp_path):
    reference = tiny_model("gemma3")
    metadata = metadata_of(reference.config)
    del metadata["gemma3.attention.layer_norm_rms_epsilon"], metadata["tokenizer.chat_template"]
    tokens = ["<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>", *"▁\nHiusermodl", "Hi"]
    tokens += [f"<unused{number}>" for number in range(len(tokens), reference.config.vocab_size + 1)]
    own = {"model": "llama", "tokens": tokens, "merges": ["H i"], "token_type": [3, 3] + [1] * (len(tokens) - 2)}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    path = write(tmp_path / "ollama.gguf", metadata, tensors_of(reference) | VISION)
    assert logit_error(load(path)[0], reference) < 1e-4
    template = read_config(str(path), Job()).template
    ids = template.tokenizer(template.apply([{"role": "user", "content": "Hi"}]), add_special_tokens=False).input_ids
    start, end = "<start_of_turn>", "<end_of_turn>"
    assert [tokens[each] for each in ids] == ["<bos>", start, *"user\n", "Hi", end, "\n", start, *"model\n"]
    assert template.end_tokens == {1, 3}


def test_a_whole_file_that_lacks_a_tensor_is_not_to_be_downloaded_again(tmp_path):
    model = tiny_model("llama")
    tensors = {name: each for name, each in tensors_of(model).items() if name != "blk.0.attn_q.weight"}
    with pytest.raises(KvtuiError, match=r"lacks the tensor blk\.0\.attn_q\.weight\. Take another GGUF"):
        read_config(str(write(tmp_path / "tiny.gguf", metadata_of(model.config), tensors)), Job())
