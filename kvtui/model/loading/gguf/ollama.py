"""Files from Ollama's own converter, translated to llama.cpp's layout as Ollama's `llama/compat/` translates them."""

import re
from dataclasses import replace
from typing import Any

from kvtui.model.loading.gguf.header import ARCHITECTURE, Header, TensorInfo
from kvtui.model.loading.gguf.templates import template_for

ARCHITECTURES = {"gptoss": "gpt-oss"}  # Ollama's name -> llama.cpp's
LEGACY_MTP = (
    "mtp."  # Ollama's first Qwen3.5 files keep this head as the checkpoint has it, with no 1 added to its norms
)
_PRE, _EOT, _TEMPLATE = "tokenizer.ggml.pre", "tokenizer.ggml.eot_token_id", "tokenizer.chat_template"
_LLAMA3_END_OF_TEXT, _LLAMA3_START_HEADER, _LLAMA3_EOT = 128_001, 128_006, 128_009
# Ollama's key -> llama.cpp's, and the value that is assumed without it.
_RENAMED = {
    "mistral3": {
        "rope.scaling.beta_fast": ("rope.scaling.yarn_beta_fast", 32.0),
        "rope.scaling.beta_slow": ("rope.scaling.yarn_beta_slow", 1.0),
        "rope.scaling.mscale_all_dim": ("rope.scaling.yarn_log_multiplier", 0.0),
        "rope.scaling_beta": ("attention.temperature_scale", 0.0),
    },
    "gemma3": {
        "rope.global.freq_base": ("rope.freq_base", 1e6),
        "rope.local.freq_base": ("rope.freq_base_swa", 1e4),
    },
}
# For each of Ollama's architectures: patterns of its tensors' names, applied in turn, and llama.cpp's names.
_QWEN35_TENSORS = {
    r"\.ssm_dt$": ".ssm_dt.bias",
    r"^mtp\.layers\.0\.mlp\.experts\.(\d+)\.(gate|up|down)_proj\.weight": r"mtp.layers.0.ffn_\2_exps.weight.\1",
    r"^mtp\.fc\.": "mtp.layers.0.nextn.eh_proj.",
    r"^mtp\.pre_fc_norm_(e|h)\w+\.": r"mtp.layers.0.nextn.\1norm.",
    r"^mtp\.(shared_head\.)?norm\.": "mtp.layers.0.nextn.shared_head_norm.",
}
_TENSORS = {
    "qwen35": _QWEN35_TENSORS,
    "qwen35moe": _QWEN35_TENSORS,
    "gptoss": {
        r"\.attn_out\.": ".attn_output.",
        r"\.attn_sinks$": ".attn_sinks.weight",
        r"\.ffn_norm\.": ".post_attention_norm.",
    },
    "gemma4": {r"\.ffn_gate_inp\.per_expert_scale$": ".ffn_down_exps.scale", r"^model\.vision_tower\.": "v."},
}
_GEMMA3_SCALED_WINDOW = 131_072  # Gemma 3 from 4B up; Ollama's files may omit that RoPE is scaled by 8
_GEMMA3_1B_LAYERS = 26
_GEMMA3_EPSILON = "attention.layer_norm_rms_epsilon"


def translate(header: Header) -> tuple[Header, bool]:
    """Return the translated header, and whether the translation changes a text's tokens or its K and V."""
    theirs, is_ollamas = header.architecture, _is_ollamas(header)
    architecture = ARCHITECTURES.get(theirs, theirs)
    prefix, added = f"{architecture}.", dict[str, Any]()
    metadata = {
        prefix + key.removeprefix(f"{theirs}.") if key.startswith(f"{theirs}.") else key: value
        for key, value in header.metadata.items()
    }
    header = replace(header, metadata=metadata | {ARCHITECTURE: architecture}, tensors=_renamed_tensors(header))
    metadata = header.metadata
    for old, (new, assumed) in _RENAMED.get(architecture, {}).items():
        value = metadata.pop(prefix + old, assumed)
        if header.get(new) is None and not (isinstance(value, int | float) and value == assumed):
            added[prefix + new] = value
    names_no_split = str(metadata.get(_PRE, "")) in ("", "default")
    if architecture == "mistral3" and is_ollamas and names_no_split:
        added[_PRE] = "tekken"
    if theirs == "gptoss":
        added |= {_PRE: "gpt-4o", f"{prefix}rope.scaling.type": header.get("rope.scaling.type", "yarn")}
    if architecture == "gemma3" and is_ollamas:
        added |= _gemma3(header)
    if architecture in ("gemma3", "gemma4") and is_ollamas and metadata.get("tokenizer.ggml.model") != "gpt2":
        added["tokenizer.ggml.add_space_prefix"] = False
    if is_ollamas and _TEMPLATE not in metadata and (template := template_for(header)):
        added[_TEMPLATE] = template
    if _is_llama3(header) and names_no_split:
        added[_PRE] = "llama-bpe"
        # Ollama also replaces the EOS token. Here it stays an end token, as base models and some fine-tunes use it.
        if str(metadata.get(_EOT, _LLAMA3_END_OF_TEXT)) == str(_LLAMA3_END_OF_TEXT):
            added[_EOT] = _LLAMA3_EOT
    is_changed = any(str(metadata.get(key)) != str(value) for key, value in added.items())
    return _with_mtp_block(replace(header, metadata=metadata | added)), is_changed


def _is_ollamas(header: Header) -> bool:
    """llama.cpp's converter writes none of these, and keeps the vision and audio towers in a file of their own."""
    own = (*_RENAMED.get(header.architecture, ()), "mm.tokens_per_image", "ssm.v_head_reordered")
    return (
        header.architecture in ARCHITECTURES
        or any(header.get(key) is not None for key in own)
        or any(name.startswith(("v.", "a.", "mm.", "model.vision_tower.")) for name in header.tensors)
        or "tokenizer.ggml.add_padding_token" in header.metadata
        or (header.architecture == "gemma3" and header.get(_GEMMA3_EPSILON) is None)
        or (header.architecture == "gemma4" and str(header.metadata.get("tokenizer.ggml.model")) == "llama")
    )


def _renamed_tensors(header: Header) -> dict[str, TensorInfo]:
    """Each keeps its own `name`, which is the one that an error should give."""
    renamed = {}
    for name, info in header.tensors.items():
        for pattern, replacement in _TENSORS.get(header.architecture, {}).items():
            name = re.sub(pattern, replacement, name)
        renamed[name] = info
    return renamed


def _with_mtp_block(header: Header) -> Header:
    """Make a legacy MTP head the block after the last layer."""
    layers, legacy = header.get("block_count"), f"{LEGACY_MTP}layers.0."
    is_legacy = f"{legacy}nextn.eh_proj.weight" in header.tensors and not header.get("nextn_predict_layers")
    if not (is_legacy and isinstance(layers, int)):
        return header
    tensors = {name.replace(legacy, f"blk.{layers}."): info for name, info in header.tensors.items()}
    counts = {f"{header.architecture}.block_count": layers + 1, f"{header.architecture}.nextn_predict_layers": 1}
    return replace(header, metadata=header.metadata | counts, tensors=tensors)


def _gemma3(header: Header) -> dict[str, Any]:
    added: dict[str, Any] = {f"gemma3.{_GEMMA3_EPSILON}": header.get(_GEMMA3_EPSILON, 1e-6)}
    window = header.get("context_length")
    if header.get("rope.scaling.factor") is None and isinstance(window, int) and window >= _GEMMA3_SCALED_WINDOW:
        added["gemma3.rope.scaling.factor"] = 8.0
    if header.get("block_count") == _GEMMA3_1B_LAYERS and header.get("final_logit_softcapping"):
        added["gemma3.final_logit_softcapping"] = None  # the file has one, and the publisher's model has none
    if table := header.tensors.get("token_embd.weight"):  # the image's token has no row in it
        for key in (f"tokenizer.ggml.{name}" for name in ("tokens", "scores", "token_type")):
            if hasattr(listed := header.metadata.get(key, ()), "__len__") and len(listed) > table.shape[0]:
                added[key] = listed[: table.shape[0]]
    return added


def _is_llama3(header: Header) -> bool:
    tokens, template = header.metadata.get("tokenizer.ggml.tokens"), str(header.metadata.get(_TEMPLATE))
    if header.architecture != "llama" or not isinstance(tokens, list) or len(tokens) <= _LLAMA3_EOT:
        return False
    return tokens[_LLAMA3_EOT] == "<|eot_id|>" and (
        tokens[_LLAMA3_START_HEADER] == "<|start_header_id|>"
        or any(marker in template for marker in ("<|start_header_id|>", "<|eot_id|>"))
    )
