"""The families that kvtui is tested with, and what a configuration says of a model's attention."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kvtui.errors import KvtuiError

FULL, SLIDING, RECURRENT = "full_attention", "sliding_attention", "linear_attention"
_LAYER_KINDS = {FULL: FULL, "attention": FULL, SLIDING: SLIDING, RECURRENT: RECURRENT, "mamba": RECURRENT}
WIDEST_HEAD = 512


@dataclass(frozen=True)
class Gguf:
    """How llama.cpp's converter stores a family. Sizes and tensor names need no entry."""

    architecture: str
    interleaved: bool = False  # the rows of q_proj and k_proj pair neighbours for RoPE
    norm_offset: bool = False  # the norms' weights have 1 added
    config: Mapping[str, Any] = field(default_factory=dict)  # fields that llama.cpp hard-codes, so the file lacks them


@dataclass(frozen=True)
class Family:
    """What kvtui must know of a family beyond its configuration."""

    name: str
    gguf: Gguf | None = None  # None where its files carry another family's architecture
    yarn: tuple[int, int] | None = None  # the trained length, and the length that its makers reach with YaRN
    longest: int | None = None  # the limit with plain RoPE; beyond it the model needs dual-chunk attention


_QWEN_YARN, _QWEN35_YARN = (32_768, 131_072), (262_144, 1_048_576)
FAMILIES = {  # by the text model's `model_type`
    "granitemoehybrid": Family("granite 4.0", Gguf("granitehybrid", interleaved=True)),
    "granite": Family("granite 3.3", Gguf("granite", interleaved=True)),
    "llama": Family("Llama and SmolLM2", Gguf("llama", interleaved=True)),
    "smollm3": Family("SmolLM3", Gguf("smollm3", interleaved=True), yarn=(65_536, 131_072)),
    "mistral": Family("Mistral"),
    "ministral": Family("Ministral"),
    "ministral3": Family("Ministral 3", Gguf("mistral3", interleaved=True)),
    "phi3": Family("Phi-4", Gguf("phi3")),
    "qwen2": Family("Qwen2.5", Gguf("qwen2"), yarn=_QWEN_YARN, longest=262_144),
    "qwen3": Family("Qwen3", Gguf("qwen3"), yarn=_QWEN_YARN),
    "qwen3_moe": Family("Qwen3-MoE", Gguf("qwen3moe", config={"norm_topk_prob": True}), yarn=_QWEN_YARN),
    "qwen3_5_text": Family("Qwen3.5", Gguf("qwen35", norm_offset=True), yarn=_QWEN35_YARN),
    "qwen3_5_moe_text": Family("Qwen3.5-MoE", Gguf("qwen35moe", norm_offset=True), yarn=_QWEN35_YARN),
    "gemma3_text": Family("Gemma 3", Gguf("gemma3", norm_offset=True)),
    "gemma4_text": Family("Gemma 4", Gguf("gemma4")),
    "gemma4_unified_text": Family("Gemma 4 12B"),
    "gpt_oss": Family("gpt-oss", Gguf("gpt-oss")),
}


def unsupported(name: str, why: str) -> KvtuiError:
    tested = ", ".join(family.name for family in FAMILIES.values())
    return KvtuiError(f"{name} is not supported: {why}. Choose another model. These are tested: {tested}.")


def layer_heads(text_config: Any, number: int) -> tuple[int, int, int]:
    """Return one layer's number of query heads, number of KV heads and head size."""
    layer = text_config.per_layer_config[number] if getattr(text_config, "is_heterogeneous", False) else text_config
    dim = getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads
    return layer.num_attention_heads, getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads, dim


def layer_kinds(name: str, text_config: Any) -> tuple[str, ...]:
    """Return each layer's kind of attention, and refuse a model that the attention hook cannot reproduce."""
    text = text_config
    if getattr(text, "attn_logit_softcapping", None):
        raise unsupported(name, "it soft-caps its attention logits")
    if getattr(text, "kv_lora_rank", None):
        raise unsupported(name, "it uses latent attention")
    if (getattr(text, "rope_parameters", None) or {}).get("rope_type") == "dynamic":
        raise unsupported(name, "its dynamic RoPE changes with the length, so saved keys would go stale")
    default = SLIDING if slides(text, getattr(text, "sliding_window", None)) else FULL
    types = getattr(text, "layer_types", None) or [default] * text.num_hidden_layers
    if unknown := sorted(set(types) - set(_LAYER_KINDS)):
        raise unsupported(name, f"it has layers of type {', '.join(unknown)}")
    kinds = tuple(_LAYER_KINDS[kind] for kind in types)
    if FULL not in kinds:
        raise unsupported(name, "none of its layers has full attention, so there is no context to retrieve from")
    _require_heads(name, text, kinds)
    return kinds


def _require_heads(name: str, text_config: Any, kinds: tuple[str, ...]) -> None:
    """Refuse heads of a size that there are no kernels for."""
    for dim in {layer_heads(text_config, number)[2] for number, kind in enumerate(kinds) if kind != RECURRENT}:
        if dim % 16 or dim > WIDEST_HEAD:
            why = f"its heads have {dim} dimensions, and the kernels take multiples of 16 up to {WIDEST_HEAD}"
            raise unsupported(name, why)


def experts_per_token(text_config: Any) -> int:
    """How many experts a token is routed to. It is 0 in a dense model."""
    return getattr(text_config, "num_experts_per_tok", None) or getattr(text_config, "top_k_experts", None) or 0


def slides(text_config: Any, sliding_window: int | None) -> bool:
    """Whether a sliding window has any effect. Phi-4-mini's is longer than any text that it can read."""
    return bool(sliding_window and sliding_window < text_config.max_position_embeddings)
