"""Headers of much-downloaded files at full size, in sparse files with a tiny vocabulary. No weight is read.

The keys are those that llama.cpp and Ollama print when they load the files. The tensors follow their loaders' tables.
"""

import math

import gguf
import numpy as np
import pytest
import torch

from kvtui.job import Job
from kvtui.model.config import read_config
from kvtui.model.loading import local
from kvtui.model.loading.gguf.blocks import loaded_bytes
from kvtui.model.loading.weights import footprint
from tests.tiny_gguf import Type, add_keys, tokenizer_keys

EPSILON = {"attention.layer_norm_rms_epsilon": 1e-6}


def sizes(layers, width, heads, kv_heads, dim, window):
    keys = ("block_count", "embedding_length", "attention.head_count", "attention.head_count_kv", "context_length")
    own = dict(zip(keys, (layers, width, heads, kv_heads, window), strict=True))
    return own | {"attention.key_length": dim, "attention.value_length": dim}


def attention(width, heads, kv_heads, dim):
    kv = dict.fromkeys(("attn_k", "attn_v"), (kv_heads * dim, width))
    norms = {"attn_q_norm": (dim,), "attn_k_norm": (dim,)}
    return {"attn_q": (heads * dim, width), "attn_output": (width, heads * dim), **kv, **norms}


def mlp(width, inner, suffix="", experts=()):
    shapes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    return {f"ffn_{role}{suffix}": (*experts, *shape) for role, shape in shapes.items()}


def named(prefix, weights, others=()):
    own = {f"{name}.weight": shape for name, shape in weights.items()} | dict(others)
    return {prefix + name: shape for name, shape in own.items()}


def ollamas_qwen35(layers, width, kv_heads, inner, experts=0):
    keys = sizes(layers, width, 16, [0, 0, 0, kv_heads] * (layers // 4), 256, 262_144) | EPSILON
    keys |= {key: [11, 11, 10] for key in ("mrope_sections", "rope.mrope_section", "rope.dimension_sections")}
    keys |= {"rope.dimension_count": 64, "rope.freq_base": 1e7, "rope.mrope_interleaved": True}
    keys |= {"ssm.conv_kernel": 4, "ssm.group_count": 16, "ssm.inner_size": 4096, "ssm.state_size": 128}
    keys |= {"ssm.time_step_rank": 32, "ssm.v_head_reordered": True, "full_attention_interval": 4}
    keys |= {"image_token_id": 248_056, "vision_start_token_id": 248_053, "vision.block_count": 27}
    keys["feed_forward_length"], rest = 0 if experts else inner, mlp(width, inner)
    if experts:
        keys |= {"expert_count": experts, "expert_used_count": 8}
        keys |= {"expert_feed_forward_length": inner, "expert_shared_feed_forward_length": inner}
        rest = mlp(width, inner, "_shexp") | {"ffn_gate_inp": (experts, width), "ffn_gate_inp_shexp": (1, width)}
    rest |= dict.fromkeys(("attn_norm", "post_attention_norm"), (width,))
    full = attention(width, 16, kv_heads, 256) | {"attn_q": (8192, width)} | rest
    delta = {"attn_qkv": (8192, width), "attn_gate": (4096, width), "ssm_out": (width, 4096), "ssm_norm": (128,)}
    delta |= {"ssm_alpha": (32, width), "ssm_beta": (32, width), "ssm_conv1d": (8192, 4)} | rest
    tensors = named("", {"token_embd": (248_320, width), "output": (248_320, width), "output_norm": (width,)})
    for at in range(layers):
        tensors |= named(f"blk.{at}.", *((full,) if at % 4 == 3 else (delta, {"ssm_a": (32,), "ssm_dt": (32,)})))
        tensors |= named(f"blk.{at}.", mlp(width, inner, "_exps", (experts,)) if experts else {})
    norms = dict.fromkeys(("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"), (width,))
    tensors |= named("mtp.", norms | {"fc": (width, 2 * width)}) | named("mtp.layers.0.", full)
    for expert in range(experts):
        own = {f"{name[4:]}_proj": shape for name, shape in mlp(width, inner).items()}
        tensors |= named(f"mtp.layers.0.mlp.experts.{expert}.", own)
    return "qwen35moe" if experts else "qwen35", keys, tensors | {"v.pos_embed.weight": (2304, 1152)}


def qwen_27b(width=5120, inner=17_408):
    """As llama.cpp's converter writes Qwen3.6 and 3.8, with the MTP head as a last block."""
    keys = sizes(65, width, 24, 4, 256, 262_144) | EPSILON | {"feed_forward_length": inner, "nextn_predict_layers": 1}
    keys |= {"rope.dimension_sections": [11, 11, 10, 0], "rope.dimension_count": 64, "rope.freq_base": 1e7}
    keys |= {"ssm.conv_kernel": 4, "ssm.group_count": 16, "ssm.inner_size": 6144, "ssm.state_size": 128}
    keys |= {"ssm.time_step_rank": 48, "full_attention_interval": 4}
    rest = mlp(width, inner) | dict.fromkeys(("attn_norm", "post_attention_norm"), (width,))
    full = attention(width, 24, 4, 256) | {"attn_q": (12_288, width)} | rest
    delta = {"attn_qkv": (10_240, width), "attn_gate": (6144, width), "ssm_out": (width, 6144), "ssm_norm": (128,)}
    delta |= {"ssm_alpha": (48, width), "ssm_beta": (48, width), "ssm_conv1d": (10_240, 4)} | rest
    tensors = named("", {"token_embd": (248_320, width), "output": (248_320, width), "output_norm": (width,)})
    for at in range(65):
        is_full = at % 4 == 3 or at == 64
        tensors |= named(f"blk.{at}.", *((full,) if is_full else (delta, {"ssm_a": (48,), "ssm_dt.bias": (48,)})))
    norms = dict.fromkeys(("enorm", "hnorm", "shared_head_norm"), (width,))
    return "qwen35", keys, tensors | named("blk.64.nextn.", norms | {"eh_proj": (width, 2 * width)})


def ollamas_gpt_oss(layers, experts, width=2880):
    keys = sizes(layers, width, 64, 8, 64, 131_072) | {"attention.layer_norm_rms_epsilon": 1e-5}
    keys |= {"attention.sliding_window": 128, "expert_count": experts, "expert_used_count": 4}
    keys |= {"feed_forward_length": width, "rope.freq_base": 150_000.0}
    keys |= {"rope.scaling.factor": 32.0, "rope.scaling.original_context_length": 4096}
    own = {"attn_q": (4096, width), "attn_k": (512, width), "attn_v": (512, width), "attn_out": (width, 4096)}
    own |= {"ffn_gate_inp": (experts, width)} | mlp(width, width, "_exps", (experts,))
    others = {f"{name}.bias": shape[:-1] for name, shape in own.items()} | {"attn_sinks": (64,)}
    tensors = named("", {"token_embd": (201_088, width), "output": (201_088, width), "output_norm": (width,)})
    for at in range(layers):
        tensors |= named(f"blk.{at}.", own | {"attn_norm": (width,), "ffn_norm": (width,)}, others)
    return "gptoss", keys, tensors


def gemma_norms(width):
    return dict.fromkeys(("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"), (width,))


def ollamas_gemma3_4b(width=2560):
    keys = sizes(34, width, 8, 4, 256, 131_072) | {"attention.sliding_window": 1024, "feed_forward_length": 10_240}
    keys |= {"mm.tokens_per_image": 256, "vision.block_count": 27, "vision.attention.layer_norm_epsilon": 1e-6}
    tensors = named("", {"token_embd": (262_144, width), "output_norm": (width,), "mm.mm_soft_emb_norm": (1152,)})
    for at in range(34):
        tensors |= named(f"blk.{at}.", attention(width, 8, 4, 256) | mlp(width, 10_240) | gemma_norms(width))
    return "gemma3", keys, tensors


def gemma4(width, heads, kv_heads, inner, window, each_layer=0, shared=0, experts=0):
    slides = [(at + 1) % (6 if len(inner) % 6 == 0 else 5) != 0 for at in range(len(inner))]
    kv_heads = [kv_heads[not each] for each in slides]
    keys = sizes(len(inner), width, heads, kv_heads, 512, 131_072 if shared else 262_144) | EPSILON
    keys |= {f"{key}_swa": 256 for key in ("attention.key_length", "attention.value_length", "rope.dimension_count")}
    keys |= {"rope.freq_base": 1e6, "rope.freq_base_swa": 1e4, "rope.dimension_count": 512}
    keys |= {"attention.sliding_window": window, "attention.sliding_window_pattern": slides}
    keys |= {"attention.shared_kv_layers": shared, "embedding_length_per_layer_input": each_layer}
    keys |= {"feed_forward_length": inner if shared else inner[0], "final_logit_softcapping": 30.0}
    weights, own, others = {"rope_freqs": (256,), "token_embd": (262_144, width), "output_norm": (width,)}, {}, {}
    if each_layer:
        weights |= {"per_layer_token_embd": (262_144, each_layer * len(inner)), "per_layer_proj_norm": (each_layer,)}
        weights["per_layer_model_proj"] = each_layer * len(inner), width
        own = {"inp_gate": (each_layer, width), "proj": (width, each_layer), "post_norm": (width,)}
    if experts:
        keys |= {"expert_count": experts, "expert_used_count": 8, "expert_feed_forward_length": 704}
        own = dict.fromkeys(("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"), (width,))
        own |= {"ffn_gate_up_exps": (experts, 1408, width), "ffn_down_exps": (experts, width, 704)}
        own["ffn_gate_inp"], others = (experts, width), {"ffn_gate_inp.scale": (width,), "ffn_down_exps.scale": (128,)}
    tensors = named("", weights)
    for at, is_sliding in enumerate(slides):
        layer = attention(width, heads, kv_heads[at], 256 if is_sliding else 512) | mlp(width, inner[at]) | own
        if not (is_sliding or shared):
            del layer["attn_v"]
        tensors |= named(f"blk.{at}.", layer | gemma_norms(width) | {"layer_output_scale": (1,)}, others)
    return "gemma4", keys, tensors


def write_sparse(path, architecture, keys, tensors, usual=Type.Q4_K):
    writer, total = gguf.GGUFWriter(path, architecture), 0
    add_keys(writer, {f"{architecture}.{key}": value for key, value in keys.items()} | tokenizer_keys())
    for name, shape in tensors.items():
        is_matrix = len(shape) > 1 and shape[-1] % 32 == 0 and name.endswith("weight") and "gate_inp" not in name
        kind = Type.F32 if not is_matrix else Type.Q8_0 if shape[-1] % 256 else usual
        block, size = gguf.GGML_QUANT_SIZES[kind]
        writer.add_tensor_info(name, shape, np.dtype("f4"), size := math.prod(shape) // block * size, kind)
        total += size + -size % 32
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("ab") as file:
        file.write(bytes(-file.tell() % 32))
        end = file.tell() + total
        file.write(np.repeat(np.float32([1, 1e30]), [64, 192]).tobytes())  # Gemma 4's `rope_freqs` comes first
        file.truncate(end)
    return path


# The file, its layers with full attention and their heads, and the text model's billions of parameters.
FILES = {
    "qwen3.8-27B": (qwen_27b(), 16, (24, 4, 256), 26.90),
    "ollama qwen3.5:9b": (ollamas_qwen35(32, 4096, 4, 12_288), 8, (16, 4, 256), 8.95),
    "ollama qwen3.6:35b": (ollamas_qwen35(40, 2048, 2, 512, 256), 10, (16, 2, 256), 34.66),
    "ollama gpt-oss:120b": (ollamas_gpt_oss(36, 128), 18, (64, 8, 64), 116.83),
    "ollama gemma3:4b": (ollamas_gemma3_4b(), 5, (8, 4, 256), 3.88),
    "gemma-4-E2B": (gemma4(1536, 8, (1, 1), [6144] * 15 + [12_288] * 20, 512, 256, 20), 7, (8, 1, 512), 4.65),
    "gemma-4-E4B": (gemma4(2560, 8, (2, 2), [10_240] * 42, 512, 256, 18), 7, (8, 2, 512), 7.46),
    "gemma-4-12B": (gemma4(3840, 16, (8, 1), [15_360] * 48, 1024), 8, (16, 1, 512), 11.91),
    "gemma-4-26B-A4B": (gemma4(2816, 16, (8, 2), [2112] * 30, 1024, experts=128), 5, (16, 2, 512), 25.23),
    "gemma-4-31B": (gemma4(5376, 32, (16, 4), [21_504] * 60, 1024), 10, (32, 4, 512), 30.70),
}
PUBLISHED_TENSORS = {"ollama gpt-oss:120b": 687, "gemma-4-E2B": 601, "gemma-4-26B-A4B": 658, "gemma-4-31B": 833}
PUBLISHED_TENSORS |= {"gemma-4-12B": 667, "gemma-4-E4B": 720, "qwen3.8-27B": 866}


@pytest.mark.parametrize("name", FILES)
def test_every_weight_is_found_and_stays_near_its_size_in_the_file(name, tmp_path):
    described, layers, heads, billions = FILES[name]
    assert len(described[2]) == PUBLISHED_TENSORS.get(name, len(described[2]))
    path = write_sparse(tmp_path / "model.gguf", *described)
    config = read_config(str(path), Job())
    assert (len(config.full_layers), config.heads, config.has_mtp_head()) == (layers, heads, "qwen" in name)
    assert config.on_meta(mtp=False).num_parameters() / 1e9 == pytest.approx(billions, abs=0.03)
    assert 0.95 < footprint(config, torch.bfloat16, None, Job()).total / path.stat().st_size < 1.15
    assert [each.architecture for each in local._gguf(name, "Ollama", [path])] == [config.gguf.header().architecture]
    path.unlink()


@pytest.mark.parametrize("kind", ["Q2_K", "IQ3_S", "IQ2_XXS", "TQ1_0", "NVFP4"])
def test_a_27b_of_few_bits_stays_near_its_file_on_a_gpu_and_the_picker_counts_it_truly(kind, tmp_path):
    """The order of its value heads is undone while it loads, which splits each block of `ssm_out` in two."""
    path = write_sparse(tmp_path / "model.gguf", *qwen_27b(), Type[kind])
    config = read_config(str(path), Job())
    on_gpu = footprint(config, torch.bfloat16, None, Job(), torch.device("cuda"))
    assert on_gpu.total <= 1.15 * path.stat().st_size and not on_gpu.widened
    listed = sum(loaded_bytes(each, compact=True) for each in config.gguf.header().tensors.values())
    assert listed == pytest.approx(on_gpu.total, rel=0.01)
    path.unlink()
