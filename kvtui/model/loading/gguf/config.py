"""A GGUF file's metadata as a transformers configuration."""

import math
import re
from typing import Any

import numpy as np
from transformers import AutoConfig

from kvtui.errors import KvtuiError
from kvtui.model.families import FAMILIES, FULL, RECURRENT, SLIDING, Gguf, unsupported
from kvtui.model.loading.gguf.header import ANOTHER_FILE, Header, malformed

# Each GGUF key, and the configuration fields that it sets where they exist.
_FIELDS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size shared_intermediate_size",
    "ssm.conv_kernel": "linear_conv_kernel_dim mamba_d_conv",
    "ssm.state_size": "linear_key_head_dim mamba_d_state",
    "ssm.group_count": "linear_num_key_heads mamba_n_groups",
    "ssm.time_step_rank": "linear_num_value_heads mamba_n_heads",
}
_REQUIRED = (
    *("block_count", "context_length", "embedding_length"),
    *("attention.head_count", "attention.layer_norm_rms_epsilon"),
)
_YARN = {"beta_fast": "beta_fast", "beta_slow": "beta_slow", "attn_factor": "attention_factor", "truncate": "truncate"}
# The architecture's other keys that `_fields` and `_rope` read.
_READ = {
    *("block_count", "nextn_predict_layers", "expert_count", "expert_used_count", "ssm.inner_size"),
    *(f"attention.{key}" for key in ("causal", "head_count_kv", "key_length", "rope_pattern", "temperature_scale")),
    *("attention.sliding_window", "attention.sliding_window_pattern"),
    *(f"rope.{key}" for key in ("dimension_count", "dimension_sections", "freq_base", "freq_base_swa", "scale_linear")),
    *(f"rope.scaling.{key}" for key in ("type", "factor", "original_context_length", "finetuned")),
    *(f"rope.scaling.yarn_{key}" for key in (*_YARN, "log_multiplier")),
}
_READ_FOR_GEMMA4 = {
    *("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"),
    *("attention.shared_kv_layers", "embedding_length_per_layer_input"),
}
_WITHOUT_EFFECT = re.compile(
    # The tensors' names and shapes already give these.
    r"vocab_size|full_attention_interval|attention\.(value_length|head_dim|recurrent_layers)|tensor_data_layout"
    # These are for images and sound. In a text, every section of M-RoPE has the same position.
    r"|(vision|audio|mm|clip)\..*|\w+_token_(id|index)|spatial_merge_size|n_deepstack_layers|deepstack_mapping"
    r"|rope\.mrope_(section|interleaved)|mrope_sections"
    # These are for embeddings, and for a kind of norm that no family here has.
    r"|pooling_type|attention\.layer_norm_epsilon"
)
# Keys that are not read, and the values at which they change nothing.
_NEUTRAL = {
    **dict.fromkeys(("attention.max_alibi_bias", "attention.clamp_kqv", "attn_logit_softcapping"), (0,)),
    **dict.fromkeys(("rope.scaling.attn_factor", "rope.scaling.mscale", "rope.scaling.extrapolation_factor"), (1,)),
    **dict.fromkeys(("expert_group_count", "expert_group_used_count", "expert_weights_scale"), (0, 1)),
    **dict.fromkeys(("norm_top_k_prob", "expert_weights_norm", "ssm.v_head_reordered"), (True,)),
    "expert_gating_func": (0, 1),  # none named, or softmax
    "rope.scaling.alpha": (0,),
    "rope.scaling.yarn_ext_factor": (-1, 1),
}
_ROTATED_WEIGHTS = "prism."  # these keys lie outside the architecture's own
_MOST_LAYERS, _WIDEST_HEAD = 1024, 4096
_GEMMA3_27B_LAYERS = 62


def gguf_family(header: Header) -> tuple[str, Gguf]:
    """Return the file's `model_type` in transformers, and how its family is stored in GGUF."""
    for model_type, family in FAMILIES.items():
        if family.gguf and family.gguf.architecture == header.architecture:
            return model_type, family.gguf
    raise unsupported(header.name, f"kvtui does not read the GGUF architecture {header.architecture[:80]!r}")


def read_hf_config(header: Header) -> Any:
    model_type, family = gguf_family(header)
    if missing := [key for key in _REQUIRED if header.get(key) is None]:
        raise not_llama_cpps(header, f"it lacks the key {header.architecture}.{missing[0]}")
    if "token_embd.weight" not in header.tensors:
        raise not_llama_cpps(header, "it lacks the tensor token_embd.weight")
    if header.get("attention.causal") is False:
        raise unsupported(header.name, "it is an embedding model, whose attention is not causal")
    if unknown := [key for key in header.metadata if _is_unknown(header, key)]:
        more = f" (and {len(unknown) - 1:,} more)" * (len(unknown) > 1)
        raise KvtuiError(
            f"{header.name} has the key {unknown[0][:80]!r}{more}, which changes how the model computes in a way that "
            "kvtui does not know. Choose another GGUF of this model, or its safetensors."
        )
    usual = AutoConfig.for_model(model_type)
    try:
        hf_config = AutoConfig.for_model(model_type, **_fields(header, usual) | dict(family.config))
    except KvtuiError:
        raise
    except Exception as error:  # a key of the wrong type or size; the hub's validation errors share no other base
        raise malformed(header.name, f"its metadata makes no model ({' '.join(str(error).split())[:200]})") from error
    hf_config.name_or_path = str(header.metadata.get("general.name", ""))
    return hf_config


def not_llama_cpps(header: Header, why: str) -> KvtuiError:
    return KvtuiError(
        f"{header.name} is not a {header.architecture} model as llama.cpp writes one: {why}. {ANOTHER_FILE}"
    )


def _is_unknown(header: Header, key: str) -> bool:
    """Whether a key may change the arithmetic in an unknown way. Keys outside the architecture's are mostly notes."""
    if (own := key.removeprefix(f"{header.architecture}.")) == key:
        return key.startswith(_ROTATED_WEIGHTS)
    if own == "rope.scaling.attn_factor" and "rope_factors_long.weight" in header.tensors:  # LongRoPE reads it
        return False
    if header.architecture == "gemma4" and own in _READ_FOR_GEMMA4:
        return False
    is_neutral = any(np.array_equal(header.metadata[key], value) for value in _NEUTRAL.get(own, ()))
    return not (own in _FIELDS or own in _READ or is_neutral or _WITHOUT_EFFECT.fullmatch(own))


def _bounded(header: Header, key: str, value: Any, most: int) -> int:
    if not 0 < value <= most:
        raise malformed(header.name, f"it claims {value:,} for {key}, which can be from 1 to {most:,}")
    return int(value)


def _fields(header: Header, usual: Any) -> dict[str, Any]:
    get, tensors = header.get, header.tensors
    most = min(_MOST_LAYERS, len(tensors))
    # Multi-token prediction (MTP) blocks come last, and are no part of the model's own pass.
    layers = _bounded(header, "block_count", get("block_count") - get("nextn_predict_layers", 0), most)
    width, heads = get("embedding_length"), get("attention.head_count")
    dim = _bounded(header, "the size of a head", get("attention.key_length") or width // heads, _WIDEST_HEAD)
    kv_heads = np.atleast_1d(get("attention.head_count_kv", heads))
    found = {name: get(key) for key, names in _FIELDS.items() for name in names.split() if get(key) is not None}
    found |= {
        "num_hidden_layers": layers,
        "num_key_value_heads": int(kv_heads.max()),
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": any(name.endswith("attn_output.bias") for name in tensors),
        "mlp_bias": any(name.endswith("ffn_down.bias") for name in tensors),
        "mamba_conv_bias": any(name.endswith("ssm_conv1d.bias") for name in tensors),
        **dict.fromkeys(("num_experts", "num_local_experts"), get("expert_count", 0)),
        "num_experts_per_tok": get("expert_used_count", 0),
        "sliding_window": get("attention.sliding_window") or None,
        "position_embedding_type": "rope" if get("rope.scaling.finetuned", True) else "nope",
        "query_pre_attn_scalar": width // heads if layers == _GEMMA3_27B_LAYERS else dim,
        "rope_parameters": _rope(header, usual.rope_parameters, dim),
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    found.setdefault("attention_multiplier", dim**-0.5)
    if experts := found["num_experts"]:
        _bounded(header, "expert_used_count", found["num_experts_per_tok"], experts)
    _bounded(header, "context_length", found["max_position_embeddings"], 2**31)
    if window := found["sliding_window"]:
        _bounded(header, "sliding_window", window, 2**20)
    if inner := get("ssm.inner_size"):
        found |= dict.fromkeys(("linear_value_head_dim", "mamba_d_head"), inner // get("ssm.time_step_rank"))
        found["mamba_expand"] = inner // width
        found["layer_types"] = [
            RECURRENT if f"blk.{number}.ssm_out.weight" in tensors else FULL for number in range(layers)
        ]
    elif SLIDING in (getattr(usual, "layer_types", None) or ()):
        pattern = get("attention.sliding_window_pattern", usual.layer_types.index(FULL) + 1) if window else 1
        slides = (np.arange(1, layers + 1) % pattern if isinstance(pattern, int) else pattern)[:layers]
        found["layer_types"] = [SLIDING if each else FULL for each in slides]
    if (rotated := get("attention.rope_pattern")) is not None:
        found["no_rope_layers"] = [int(each) for each in rotated]
    if trained := get("rope.scaling.original_context_length"):
        found["original_max_position_embeddings"] = trained
    if header.architecture == "gemma4":  # its sizes differ by layer, so its configuration refuses to give one
        return {name: value for name, value in found.items() if hasattr(type(usual), name)} | _gemma4(
            header, found, dim
        )
    return {name: value for name, value in found.items() if hasattr(usual, name)} | {"head_dim": dim}


def _gemma4(header: Header, found: dict[str, Any], dim: int) -> dict[str, Any]:
    """Its sliding layers have heads of their own, and those that share K and V may have an MLP twice as wide."""
    get, kinds = header.get, found["layer_types"]
    kv_heads = np.resize(get("attention.head_count_kv", found["num_attention_heads"]), len(kinds))
    widths, full = np.atleast_1d(get("feed_forward_length")), kinds.index(FULL)
    return {
        "head_dim": _bounded(header, "attention.key_length_swa", get("attention.key_length_swa", dim), _WIDEST_HEAD),
        "global_head_dim": dim,
        "num_key_value_heads": int(kv_heads[0]),
        "num_global_key_value_heads": int(kv_heads[full]),
        "attention_k_eq_v": f"blk.{full}.attn_v.weight" not in header.tensors,
        "num_kv_shared_layers": get("attention.shared_kv_layers", 0),
        "intermediate_size": int(widths[0]),
        "use_double_wide_mlp": bool(widths[-1] != widths[0]),
        "hidden_size_per_layer_input": get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": found["vocab_size"],
        "enable_moe_block": bool(found["num_experts"]),
        "top_k_experts": found["num_experts_per_tok"],
    }


def _rope(header: Header, usual: dict[str, Any], dim: int) -> dict[str, Any]:
    get, tensors = header.get, header.tensors
    rope = {"rope_type": "default", "rope_theta": get("rope.freq_base", usual.get(FULL, {}).get("rope_theta", 1e4))}
    if (rotated := get("rope.dimension_count", dim)) != dim or "partial_rotary_factor" in usual:
        rope["partial_rotary_factor"] = _bounded(header, "rope.dimension_count", rotated, dim) / dim
    if (sections := get("rope.dimension_sections")) is not None:
        rope |= {"mrope_section": sections[:3].tolist(), "mrope_interleaved": True}
    kind, factor = get("rope.scaling.type", "linear"), get("rope.scaling.factor", get("rope.scale_linear"))
    trained = get("rope.scaling.original_context_length", get("context_length"))

    def factors(name: str) -> np.ndarray:
        if (info := tensors[f"{name}.weight"]).shape != (rotated // 2,):
            raise malformed(header.name, f"{info.name} has the shape {list(info.shape)}, not [{rotated // 2}]")
        return info.floats()

    if header.architecture == "gemma4":  # a huge divisor stops each frequency that is not rotated
        share = float((factors("rope_freqs") == 1).mean()) if "rope_freqs.weight" in tensors else 1.0
        rope |= {"rope_type": "proportional", "partial_rotary_factor": share}
    elif "rope_freqs.weight" in tensors:
        rope |= _llama3(header.name, factors("rope_freqs"), rope["rope_theta"])
    elif "rope_factors_long.weight" in tensors:
        rope |= {f"{each}_factor": factors(f"rope_factors_{each}").tolist() for each in ("long", "short")}
        rope |= {"rope_type": "longrope", "original_max_position_embeddings": trained}
        rope["attention_factor"] = get("rope.scaling.attn_factor", 1.0)
    elif kind == "yarn":
        rope |= {"rope_type": kind, "factor": float(factor), "original_max_position_embeddings": trained}
        given = {name: get(f"rope.scaling.yarn_{key}", usual.get(name)) for key, name in _YARN.items()}
        rope |= {name: value for name, value in given.items() if value is not None}
        if multiplier := get("rope.scaling.yarn_log_multiplier"):
            rope |= {"mscale": 1.0, "mscale_all_dim": multiplier}
    elif kind == "linear" and factor and factor != 1:
        rope |= {"rope_type": kind, "factor": factor}
    elif kind not in ("linear", "none", "default"):
        raise unsupported(header.name, f"its RoPE is scaled by {kind!r}")
    if "llama_4_scaling_beta" in usual:
        rope["llama_4_scaling_beta"] = get("attention.temperature_scale", 0.0)
        rope["original_max_position_embeddings"] = trained
    if SLIDING not in usual:
        return rope
    local = get("rope.freq_base_swa", usual[SLIDING]["rope_theta"])
    return {FULL: rope, SLIDING: {"rope_type": "default", "rope_theta": local}}


def _llama3(name: str, divisors: np.ndarray, theta: float) -> dict[str, Any]:
    """Recover Llama 3's RoPE settings from the divisor that the file stores for each frequency."""
    wavelengths, factor = 2 * math.pi * theta ** (np.arange(len(divisors)) / len(divisors)), float(divisors.max())
    for trained in (8192, *(2**power for power in range(4, 20))):
        blend = ((trained / wavelengths - 1) / 3).clip(0, 1)
        if np.allclose(divisors, 1 / ((1 - blend) / factor + blend), rtol=1e-3):
            band = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": trained}
            return {"rope_type": "llama3", "factor": factor, **band}
    raise unsupported(name, "its RoPE frequencies are scaled in another way than Llama 3's")
