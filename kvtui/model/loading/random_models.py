"""Built-in models with a real model's shape and random weights: for timing without a download."""

from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen3_5MoeTextConfig, Qwen3_5TextConfig

from kvtui.backends.weight_quant import FORMATS
from kvtui.errors import KvtuiError

_27B = {
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "linear_num_value_heads": 48,
}
# Each name's configuration class, and where the shape differs from that class's defaults.
RANDOM_MODELS: dict[str, tuple[Any, dict[str, int]]] = {
    "random:qwen3.5-9b": (Qwen3_5TextConfig, {}),
    "random:qwen3.5-27b": (Qwen3_5TextConfig, _27B),
    "random:qwen3.5-35b-a3b": (Qwen3_5MoeTextConfig, {}),
}

_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def random_type(name: str) -> str | None:
    """The GGUF type that `random:SHAPE:TYPE` is packed as. None for any other name."""
    if not name.startswith("random:") or name.count(":") < 2:
        return None
    if (given := name.split(":", 2)[2]).upper() not in FORMATS:
        raise KvtuiError(f"Random weights cannot be packed as {given!r}. The types are {', '.join(FORMATS)}.")
    return given.upper()


def random_config(name: str) -> Any:
    if (shape := ":".join(name.split(":")[:2])) not in RANDOM_MODELS:
        raise KvtuiError(f"There is no built-in {shape}. The built-in shapes are {', '.join(RANDOM_MODELS)}.")
    random_type(name)
    kind, sizes = RANDOM_MODELS[shape]
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    return kind(**sizes, max_position_embeddings=262144, rope_parameters=rope)


def byte_tokenizer(vocabulary: int) -> Any:
    """One token for each byte. The other ids are never encoded, and decode to their own number."""
    pieces = ["<|im_start|>", "<|im_end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    pieces += [f"Ġ{number}" for number in range(len(pieces), vocabulary)]
    tokenizer = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=pieces[0], eos_token=pieces[1], chat_template=_TEMPLATE
    )
