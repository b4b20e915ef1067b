"""The tokenizer, chat template and end tokens that a GGUF file describes. It gives the ids that llama.cpp gives.

transformers' converter splits digits wrongly for SmolLM2 and granite 3, and normalises where llama.cpp does not.
"""

from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.tokenization_utils_base import generate_merges

from kvtui.errors import KvtuiError
from kvtui.model.loading.gguf.header import ARCHITECTURE, Header, malformed

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_SUFFIX}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: str, suffix: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


# `tokenizer.ggml.pre` -> the patterns that split a text in turn, and whether a word in the vocabulary skips the merges.
_SPLITS = {
    name: (patterns, whole_words)
    for names, patterns, whole_words in [
        ("llama3 llama-v3 llama-bpe falcon3", [_words(r"\p{N}{1,3}")], True),
        ("dbrx smaug-bpe", [_words(r"\p{N}{1,3}")], False),
        ("qwen2 deepseek-r1-qwen", [_words(r"\p{N}")], False),
        ("qwen35", [_words(r"\p{N}", r"\p{L}\p{M}")], False),
        ("tekken pixtral", [_cased_words(r"\p{N}")], True),
        ("gpt-4o", [_cased_words(r"\p{N}{1,3}", f"{_SUFFIX}?")], False),
        ("smollm starcoder refact", [r"\p{N}", _GPT2], False),
        ("gpt-2 granite-docling", [_GPT2], False),
        ("default", [r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"], False),
    ]
    for name in names.split()
}
# A file names one end token, where the model's generation config had several.
_ENDS = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>", "<|im_end|>", "<|end|>", "<|return|>"),
    *("<|call|>", "<end_of_turn>", "<turn|>", "<eos>"),
}
# The publisher's tokenizer has these as special tokens, and some files do not.
_CONTROL = {
    "gemma3": "<start_of_turn> <end_of_turn>",
    "gemma4": '<eos> <|turn> <turn|> <|think|> <|channel> <channel|> <|"|> '
    "<|tool_call> <tool_call|> <|tool_response> <tool_response|>",
}


def read_tokenizer(header: Header) -> tuple[Any, set[int]]:
    """Return the tokenizer, and the ids that end an answer."""
    prefix = "tokenizer.ggml."
    own = {key.removeprefix(prefix): value for key, value in header.metadata.items() if key.startswith(prefix)}
    try:
        return _tokenizer(header, own)
    except KvtuiError:
        raise
    except Exception as error:  # the tokenizers library raises a bare Exception
        cause = f"it lacks {prefix}{error.args[0]}" if isinstance(error, KeyError) else str(error)[:200]
        raise malformed(header.name, f"its tokenizer cannot be built ({cause})") from error


def _tokenizer(header: Header, own: dict[str, Any]) -> tuple[Any, set[int]]:
    tokens, kind = own["tokens"], own["model"]
    types = own["token_type"].tolist() if "token_type" in own else [TokenType.NORMAL] * len(tokens)
    vocabulary = {token: number for number, token in enumerate(tokens)}
    for token in vocabulary.keys() & _CONTROL.get(header.metadata.get(ARCHITECTURE, ""), "").split():
        types[vocabulary[token]] = TokenType.CONTROL
    if kind == "gpt2":
        backend = _byte_level(header.name, vocabulary, own)
    elif kind in ("llama", "gemma4"):
        backend = _sentencepiece(vocabulary, types, own)
    else:
        raise KvtuiError(
            f"{header.name} has a tokenizer of the kind {kind!r}, which kvtui lacks. Choose another model."
        )
    backend.add_tokens(
        [
            AddedToken(token, normalized=False, special=role != TokenType.USER_DEFINED)
            for token, role in zip(tokens, types, strict=True)
            if role in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
        ]
    )
    ids = {name: own.get(f"{name}_token_id", -1) for name in ("bos", "eos", "eot", "eom")}
    named = {name: tokens[number] for name, number in ids.items() if 0 <= number < len(tokens)}
    template = header.metadata.get("tokenizer.chat_template")
    adds_bos = "bos" in named and own.get("add_bos_token", kind == "llama")
    if template and adds_bos and "bos_token" not in template and named["bos"] not in template:
        template = "{{ bos_token }}" + template  # llama.cpp adds it by itself, so some files' templates leave it out
    ends = {token for token in _ENDS & vocabulary.keys() if types[vocabulary[token]] == TokenType.CONTROL}
    ends |= {token for name, token in named.items() if name != "bos"}
    if "<|return|>" in ends:  # then `<|end|>` only closes the reasoning
        ends.discard("<|end|>")
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=named.get("bos"), eos_token=named.get("eos"), chat_template=template
    )
    return tokenizer, {vocabulary[token] for token in ends}


def _merges(own: dict[str, Any]) -> list[tuple[str, str]]:
    cuts = ((merge, merge.index(" ", 1)) for merge in own["merges"])
    return [(merge[:cut], merge[cut + 1 :]) for merge, cut in cuts]


def _byte_level(name: str, vocabulary: dict[str, int], own: dict[str, Any]) -> Any:
    if (split := own.get("pre", "default")) not in _SPLITS:
        raise KvtuiError(
            f"{name} splits text by the rule {split!r}, which kvtui does not know. Use the model's safetensors, "
            "with --weights int4."
        )
    patterns, whole_words = _SPLITS[split]
    backend = Tokenizer(models.BPE(vocabulary, _merges(own), ignore_merges=whole_words))
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [*steps, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(vocabulary: dict[str, int], types: list[int], own: dict[str, Any]) -> Any:
    if "merges" in own:
        merges = _merges(own)
    else:
        pieces = {token: number for token, number in vocabulary.items() if types[number] == TokenType.NORMAL}
        scores = own["scores"].tolist()
        merges = generate_merges(pieces, {token: scores[number] for token, number in pieces.items()})
    backend = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    has_prefix = bool(own.get("add_space_prefix", True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁")] * has_prefix + [normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * has_prefix)
    return backend
