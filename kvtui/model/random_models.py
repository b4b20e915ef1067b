"""Built-in models with a real model's shape and random weights: for timing without a download."""

from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen3_5TextConfig

RANDOM_MODELS: dict[str, dict[str, int]] = {
    "random:qwen3.5-9b": {},  # the configuration's defaults
    "random:qwen3.5-27b": {
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_hidden_layers": 64,
        "num_attention_heads": 24,
        "linear_num_value_heads": 48,
    },
}

_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def random_config(name: str) -> Any:
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    return Qwen3_5TextConfig(**RANDOM_MODELS[name], max_position_embeddings=262144, rope_parameters=rope)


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
