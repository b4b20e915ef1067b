"""Tiny models as GGUF files, written the way that llama.cpp's converter writes them.

The `gguf-families` benchmark checks this writer against that converter, tensor by tensor and key by key.
"""

import math
import re

import gguf
import numpy as np
import torch
import transformers as hf

from kvtui.model.loading.random_models import byte_tokenizer
from tests.tiny import (
    BASE,
    EXPERTS,
    GEMMA3,
    GEMMA4,
    GEMMA4_LARGE,
    GEMMA4_SMALL,
    GRANITE,
    MAMBA,
    SUPPORTED,
    VOCABULARY,
    YARN,
)

Type = gguf.GGMLQuantizationType
ARCHITECTURES = {
    **{"granitemoehybrid": "granitehybrid", "mistral": "llama", "ministral3": "mistral3", "qwen3_moe": "qwen3moe"},
    **{"qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe", "gemma3_text": "gemma3", "gpt_oss": "gpt-oss"},
    "gemma4_text": "gemma4",
}
INTERLEAVED = ("llama", "mistral3", "smollm3", "granite", "granitehybrid")
# A file cannot say which of Gemma's or SmolLM3's layers differ, so these follow the published pattern.
CONFIGS = {name: make for name, make in SUPPORTED.items() if not name.endswith("vision") and name != "ministral"} | {
    "gemma3": lambda: hf.Gemma3TextConfig(
        **GEMMA3
        | {"num_hidden_layers": 6, "layer_types": None, "query_pre_attn_scalar": 32, "tie_word_embeddings": True},
        rope_parameters={
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
    ),
    "ministral3": lambda: hf.Ministral3Config(
        **BASE, head_dim=32, rope_parameters=YARN | {"llama_4_scaling_beta": 0.1, "mscale": 1.0, "mscale_all_dim": 1.0}
    ),
    "gemma4": lambda: hf.Gemma4TextConfig(
        **GEMMA4 | GEMMA4_SMALL, hidden_size_per_layer_input=32, use_double_wide_mlp=True
    ),
    "gemma4-moe": lambda: hf.Gemma4TextConfig(**GEMMA4 | GEMMA4_LARGE, hidden_size_per_layer_input=0),
    "smollm3": lambda: hf.SmolLM3Config(**BASE | {"num_hidden_layers": 4}),
    "granite-h-experts": lambda: hf.GraniteMoeHybridConfig(
        **GRANITE | {"num_local_experts": EXPERTS["num_experts"], "num_experts_per_tok": 2},
        **MAMBA,
        layer_types=["mamba", "attention"],
        position_embedding_type="nope",
    ),
}


def tiny_model(name):
    """No vector is left at its first value, where a reader that misplaced it would pass."""
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(CONFIGS[name]()).eval().requires_grad_(False)
    for key, weight in model.named_parameters():
        if weight.dim() == 1 or key.endswith("bias"):
            weight += 0.2 * torch.randn_like(weight)
        if name.startswith("gemma4") and key.endswith("q_norm.weight"):  # its scores are not scaled otherwise
            weight *= 0.1
    for key, buffer in model.named_buffers():
        if key.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5)
    return model


def architecture_of(config):
    if config.model_type == "granitemoehybrid" and len(set(config.layer_types)) == 1:
        return "granite"
    return ARCHITECTURES.get(config.model_type, config.model_type)


def _tiled(tensor, config, dim, size, first=0):
    """Value heads: the first of every key head, then the second."""
    tensor = tensor.movedim(dim, 0)
    heads = tensor[first:].unflatten(0, (config.linear_num_key_heads, -1, size)).transpose(0, 1).flatten(0, 2)
    return torch.cat([tensor[:first], heads]).movedim(0, dim)


def _changed(name, tensor, config, architecture):
    if architecture in INTERLEAVED and re.search(r"[qk]_proj", name):
        dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        tensor = tensor.unflatten(0, (-1, 2, dim // 2)).transpose(1, 2).flatten(0, 2)
    if architecture.startswith(("gemma3", "qwen35")) and name.endswith("norm.weight") and "linear_attn" not in name:
        tensor = tensor + 1
    if name.endswith("A_log"):
        tensor = -tensor.exp()
    if name.endswith("conv1d.weight"):
        tensor = tensor[:, 0]
    if re.search(r"mamba\.(A_log|D)$", name):
        tensor = tensor[:, None]
    if name.endswith("mamba.norm.weight"):
        tensor = tensor.view(config.mamba_n_groups, -1)
    if "linear_attn" in name and "norm" not in name:
        size = 1 if re.search(r"_[ab]\.|A_log|dt_bias", name) else config.linear_value_head_dim
        dim = int("out_proj" in name)
        tensor = _tiled(tensor, config, dim, size, tensor.shape[dim] - size * config.linear_num_value_heads)
    return tensor


def tensors_of(model):
    config, architecture = model.config, architecture_of(model.config)
    kind = next(each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, found = gguf.get_tensor_name_map(kind, config.num_hidden_layers), {}
    scalars = [(f"{name}.weight", each) for name, each in model.named_buffers() if name.endswith("layer_scalar")]
    for name, tensor in (*model.named_parameters(), *scalars):
        block, tensor = "blk." + "".join(name.split(".")[2:3]), _changed(name, tensor.detach(), config, architecture)
        leaf = "bias" if name.endswith("bias") else "weight"
        shared = "_shexp" * bool(getattr(config, "num_local_experts", 0))
        if architecture == "gemma4" and ".experts." in name:
            found[names.get_name(name) + ".weight"] = tensor
        elif name.endswith(("router.scale", "router.per_expert_scale")):
            found[f"{block}.ffn_{'down_exps' if 'per_expert' in name else 'gate_inp'}.scale"] = tensor
        elif ".experts." in name:
            tensor = tensor.mT if architecture == "gpt-oss" and leaf == "weight" else tensor
            halves = (tensor[:, 0::2], tensor[:, 1::2]) if architecture == "gpt-oss" else tensor.chunk(2, 1)
            roles = {"down": tensor} if "down" in name else dict(zip(("gate", "up"), halves, strict=True))
            found |= {f"{block}.ffn_{role}_exps.{leaf}": each for role, each in roles.items()}
        elif "shared_mlp" in name:
            roles = {"down": tensor} if "output" in name else dict(zip(("gate", "up"), tensor.chunk(2), strict=True))
            found |= {f"{block}.ffn_{role}{shared}.weight": each for role, each in roles.items()}
        elif name.endswith("block_sparse_moe.router.weight"):
            found[f"{block}.ffn_gate_inp.weight"] = tensor
        else:
            name = name.replace("dt_bias", "dt_proj.bias").replace("sinks", "sinks.weight")
            found[names.get_name(name, (".weight", ".bias"))] = tensor
    rope = config.rope_parameters
    if architecture == "gemma4":
        found["rope_freqs.weight"] = torch.tensor([1.0] * 64 + [1e30] * 192)
    if rope.get("rope_type") == "llama3":
        dim = config.head_dim
        found["rope_freqs.weight"] = (
            rope["rope_theta"] ** -(torch.arange(0, dim, 2) / dim) / model.model.rotary_emb.inv_freq
        )
    if rope.get("rope_type") == "longrope":
        found |= {f"rope_factors_{each}.weight": torch.tensor(rope[f"{each}_factor"]) for each in ("long", "short")}
    return {name: tensor.contiguous().numpy() for name, tensor in found.items()}


def _gemma4_keys(config):
    layers = [config.per_layer_config[number] for number in range(config.num_hidden_layers)]
    own = config.num_hidden_layers - config.num_kv_shared_layers
    widths = [config.intermediate_size * (1 if number < own else 2) for number in range(len(layers))]
    experts = {"expert_count": config.num_experts, "expert_used_count": config.top_k_experts}
    sized = ("attention.key_length", "attention.value_length", "rope.dimension_count")
    return {
        "block_count": len(layers),
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
        "feed_forward_length": widths if config.use_double_wide_mlp else config.intermediate_size,
        "final_logit_softcapping": config.final_logit_softcapping,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in config.layer_types],
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
        **dict.fromkeys(sized, layers[-1].head_dim),
        **{f"{key}_swa": layers[0].head_dim for key in sized},
        **(experts | {"expert_feed_forward_length": config.moe_intermediate_size} if config.num_experts else {}),
    }


def keys_of(config):
    """The architecture's own, without its name."""
    if (architecture := architecture_of(config)) == "gemma4":
        return _gemma4_keys(config)

    def first(*names):
        return next((value for name in names if (value := getattr(config, name, None))), None)

    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    dim = first("head_dim") or config.hidden_size // config.num_attention_heads
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": first("intermediate_size"),
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": first("head_dim"),
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.sliding_window": first("sliding_window"),
        "attention.scale": first("attention_multiplier"),
        "attention.temperature_scale": rope.get("llama_4_scaling_beta"),
        "embedding_scale": first("embedding_multiplier"),
        "residual_scale": first("residual_multiplier"),
        "logit_scale": first("logits_scaling") and float(config.logits_scaling),
        "expert_count": first("num_experts", "num_local_experts"),
        "expert_used_count": first("num_experts_per_tok"),
        "expert_feed_forward_length": first("moe_intermediate_size"),
        "expert_shared_feed_forward_length": first("shared_expert_intermediate_size", "shared_intermediate_size"),
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.dimension_count": int(dim * rope["partial_rotary_factor"]) if "partial_rotary_factor" in rope else None,
    }
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if rope["rope_type"] in ("yarn", "longrope"):
        keys["rope.scaling.original_context_length"] = trained = rope["original_max_position_embeddings"]
        keys["rope.scaling.yarn_log_multiplier"] = rope.get("mscale_all_dim")
    if rope["rope_type"] == "longrope":
        keys["rope.scaling.attn_factor"] = math.sqrt(math.log(config.max_position_embeddings, trained))
    if architecture == "granitehybrid" or architecture.startswith("qwen35"):
        heads = first("mamba_n_heads", "linear_num_value_heads")
        keys |= {
            "ssm.conv_kernel": first("mamba_d_conv", "linear_conv_kernel_dim"),
            "ssm.state_size": first("mamba_d_state", "linear_key_head_dim"),
            "ssm.group_count": first("mamba_n_groups", "linear_num_key_heads"),
            "ssm.time_step_rank": heads,
            "ssm.inner_size": heads * first("mamba_d_head", "linear_value_head_dim"),
        }
    if architecture == "granitehybrid":
        keys["attention.head_count_kv"] = [0, config.num_key_value_heads]
        keys["rope.scaling.finetuned"] = False
    return {key: value for key, value in keys.items() if value is not None}


def tokenizer_keys():
    """Those of `byte_tokenizer`. A file must have a merge, so there is one that no text reaches."""
    tokenizer = byte_tokenizer(VOCABULARY)
    tokens = [*tokenizer.convert_ids_to_tokens(range(VOCABULARY - 1)), "ĀĀ"]
    own = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "merges": ["Ā Ā"], "bos_token_id": 0, "eos_token_id": 1}
    own["token_type"] = [3, 3] + [1] * (VOCABULARY - 2)
    return {f"tokenizer.ggml.{key}": value for key, value in own.items()} | {
        "tokenizer.chat_template": tokenizer.chat_template
    }


def metadata_of(config):
    architecture = architecture_of(config)
    own = {f"{architecture}.{key}": value for key, value in keys_of(config).items()}
    return {"general.architecture": architecture} | own | tokenizer_keys()


def is_quantised(name, tensor):
    """As llama-quantize chooses."""
    return tensor.ndim > 1 and name.endswith("weight") and not re.search("norm|gate_inp|conv1d", name)


def add_keys(writer, metadata):
    for key, value in metadata.items():
        if key != "general.architecture":
            is_count = type(value) is int
            value_type = gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, value_type)


def write(path, metadata, tensors, kind=Type.F32, **options):
    """A tensor may also be (its bytes, their type)."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    add_keys(writer, metadata)
    for name, tensor in tensors.items():
        if not isinstance(tensor, tuple):
            own = kind if is_quantised(name, tensor) else Type.F32
            tensor = gguf.quantize(tensor, own), own
        writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_model(path, model, kind=Type.F32, **options):
    return write(path, metadata_of(model.config), tensors_of(model), kind, **options)


def random_blocks(kind, rows, columns, seed=0):
    """Bytes of any type, whose values are finite and of a weight's size: `gguf` cannot quantise most types."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    draw, kept, count = np.random.default_rng(seed), [], rows * columns // weights
    while sum(map(len, kept)) < count:
        blocks = draw.integers(0, 256, (4096, size), np.uint8)
        with np.errstate(all="ignore"):
            largest = np.abs(gguf.dequantize(blocks, kind)).max(1)
        kept.append(blocks[(largest > 0.05) & (largest < 4)])
    return np.concatenate(kept)[:count].reshape(rows, -1)
