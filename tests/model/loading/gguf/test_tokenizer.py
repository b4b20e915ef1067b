"""Against the tokenizers that the files are made from. The `gguf-files` benchmark compares with llama.cpp."""

import json

import numpy as np
import pytest
from transformers import AutoTokenizer

from kvtui.job import Job
from kvtui.messages import DEFAULT_MODEL
from kvtui.model.loading import hub
from kvtui.model.loading.gguf.header import Header
from kvtui.model.loading.gguf.tokenizer import read_tokenizer
from tests.tiny_gguf import tokenizer_keys

TEXT = "It's 1234567 o'CLOCK.\r\n\n  def f(x):\n\treturn x**2  # ½\nПривет, 世界! नमस्ते 🦙 e\u0301   "


def read(template=None, **own):
    own = {key: np.array(value) if key in ("token_type", "scores") else value for key, value in own.items()}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in own.items()} | {"tokenizer.chat_template": template}
    return read_tokenizer(Header("tiny.gguf", metadata, {}, ""))


def pieces(tokenizer, text):
    return tokenizer.convert_ids_to_tokens(tokenizer(text, add_special_tokens=False)["input_ids"])


@pytest.mark.real_model
def test_the_default_models_vocabulary_gives_the_ids_of_its_own_tokenizer():
    original = AutoTokenizer.from_pretrained(hub.describe_files(DEFAULT_MODEL, Job()))
    merges = json.loads(original.backend_tokenizer.to_str())["model"]["merges"]
    tokens = original.convert_ids_to_tokens(range(len(original)))
    tokenizer, _ = read(model="gpt2", pre="dbrx", tokens=tokens, merges=list(map(" ".join, merges)))
    assert tokenizer(TEXT)["input_ids"] == original(TEXT)["input_ids"]


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", ["Ġ12345", "ĠcamelCase", "'s"]),
        ("smollm", ["Ġ", *"12345", "ĠcamelCase", "'s"]),
        ("qwen2", ["Ġ", *"12345", "ĠcamelCase", "'s"]),
        ("llama-bpe", ["Ġ", "123", "45", "ĠcamelCase", "'s"]),
        ("tekken", ["Ġ", *"12345", "Ġcamel", "Case", "'s"]),
        ("gpt-4o", ["Ġ", "123", "45", "Ġcamel", "Case's"]),
    ],
)
def test_the_file_says_how_a_text_is_split(pre, words):
    tokenizer, _ = read(model="gpt2", pre=pre, tokens=["a", "aa"], merges=["a a"])
    assert [
        word for word, _ in tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str(" 12345 camelCase's")
    ] == words


@pytest.mark.parametrize(("has_prefix", "first"), [(True, ["▁"]), (False, [])])
def test_sentencepiece_merges_by_score_and_falls_back_to_bytes(has_prefix, first):
    tokens = ["<s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "c", "ab", "bc"]
    types, scores = [3, 6, 6] + [1] * 6, [0.0] * 7 + [-2.0, -1.0]
    tokenizer, _ = read(model="llama", tokens=tokens, token_type=types, scores=scores, add_space_prefix=has_prefix)
    assert pieces(tokenizer, "abc é") == [*first, "a", "bc", "▁", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(tokenizer("abc é")["input_ids"]) == "abc é"


@pytest.mark.parametrize(
    ("controls", "ends"),
    [
        (["<|eot_id|>", "<|eom_id|>", "<|python_tag|>"], ["<|eot_id|>", "<|eom_id|>"]),
        (["<|endoftext|>", "<|end|>"], ["<|endoftext|>", "<|end|>"]),
        (["<|return|>", "<|end|>", "<|call|>"], ["<|return|>", "<|call|>"]),
    ],
)
def test_an_answer_ends_where_the_family_ends_it(controls, ends):
    tokens = [*controls, "a", "aa", "<eos>"]  # the last is an ordinary token here
    types = [3] * len(controls) + [1] * 3
    _, found = read(model="gpt2", tokens=tokens, merges=["a a"], token_type=types, eos_token_id=0)
    assert [tokens[number] for number in sorted(found)] == ends


@pytest.mark.parametrize("template", ["{{ messages[0].content }}", "{{ bos_token }}{{ messages[0].content }}"])
def test_a_file_that_asks_for_a_first_token_gets_it_once(template):
    own = {key.rpartition(".")[2]: value for key, value in tokenizer_keys().items() if ".ggml." in key}
    tokenizer, _ = read(template, **own, add_bos_token=True)
    assert tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False) == "<|im_start|>Hi"
