"""Metadata from Ollama's own converter, translated to llama.cpp's as Ollama's `llama/compat/` translates it."""

from dataclasses import replace
from typing import Any

from kvtui.model.loading.gguf.header import Header

_PRE, _EOT = "tokenizer.ggml.pre", "tokenizer.ggml.eot_token_id"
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
_GEMMA3_SCALED_WINDOW = 131_072  # Gemma 3 from 4B up; Ollama's files may omit that RoPE is scaled by 8


def translate(header: Header) -> tuple[Header, bool]:
    """Return the translated header, and whether the translation changes a text's tokens or its K and V."""
    prefix, renamed = f"{header.architecture}.", _RENAMED.get(header.architecture, {})
    metadata, added = dict(header.metadata), dict[str, Any]()
    for theirs, (ours, assumed) in renamed.items():
        value = metadata.pop(prefix + theirs, assumed)
        if header.get(ours) is None and not (isinstance(value, int | float) and value == assumed):
            added[prefix + ours] = value
    is_ollamas = len(metadata) < len(header.metadata) or any(name.startswith(("v.", "mm.")) for name in header.tensors)
    names_no_split = str(metadata.get(_PRE, "")) in ("", "default")
    if header.architecture == "mistral3" and is_ollamas and names_no_split:
        added[_PRE] = "tekken"
    if header.architecture == "gemma3" and is_ollamas and header.get("rope.scaling.factor") is None:
        window = header.get("context_length")
        if isinstance(window, int) and window >= _GEMMA3_SCALED_WINDOW:
            added[f"{prefix}rope.scaling.factor"] = 8.0
    if _is_llama3(header) and names_no_split:
        added[_PRE] = "llama-bpe"
        # Ollama also replaces the EOS token. Here it stays an end token, as base models and some fine-tunes use it.
        if str(metadata.get(_EOT, _LLAMA3_END_OF_TEXT)) == str(_LLAMA3_END_OF_TEXT):
            added[_EOT] = _LLAMA3_EOT
    return replace(header, metadata=metadata | added), bool(added)


def _is_llama3(header: Header) -> bool:
    tokens, template = header.metadata.get("tokenizer.ggml.tokens"), str(header.metadata.get("tokenizer.chat_template"))
    if header.architecture != "llama" or not isinstance(tokens, list) or len(tokens) <= _LLAMA3_EOT:
        return False
    return tokens[_LLAMA3_EOT] == "<|eot_id|>" and (
        tokens[_LLAMA3_START_HEADER] == "<|start_header_id|>"
        or any(marker in template for marker in ("<|start_header_id|>", "<|eot_id|>"))
    )
