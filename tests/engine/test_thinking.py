"""Reasoning has a budget of its own, and is closed when that is spent."""

import shutil

import pytest
import torch
from msgspec.structs import replace

from kvtui.chat.template import ChatTemplate
from kvtui.engine.thinking import ThinkingBudget
from kvtui.model.loading.random_models import byte_tokenizer
from tests.engine.drafts.test_rounds import SEEDED, drain, known, submit, tokens_of  # noqa: F401
from tests.tiny import VOCABULARY, Driven, stock_choices


@pytest.fixture
def driven(settings_for, tiny, tmp_path, device):
    """Its template opens the reasoning, which a random model never closes."""
    folder = shutil.copytree(tiny["llama"], tmp_path / "thinker")
    tokenizer = byte_tokenizer(VOCABULARY)
    tokenizer.chat_template = tokenizer.chat_template.replace("assistant\n", "assistant\n<think>\n")
    tokenizer.save_pretrained(folder)
    return Driven(settings_for(length=100, model=str(folder), max_new_tokens=5, thinking_budget=9, device=str(device)))


def test_the_reasoning_is_closed_and_the_answer_gets_all_its_tokens(driven):
    answered = driven.session.ask("Why?", driven.job)
    tokens, closing = driven.session.conversation.last.tokens, driven.session.cache.template.encode("\n</think>\n\n")[0]
    cut = len(tokens) - 5 - len(closing)
    assert (answered.finish, tokens[cut:-5]) == ("length", closing)
    assert 9 <= cut <= 17
    chosen = stock_choices(driven.session.settings.model, driven.ids("Why?"), tokens)
    assert (tokens[:cut], tokens[-5:]) == (chosen[:cut], chosen[-5:])


def test_drafts_change_nothing_and_max_tokens_counts_the_reasoning(driven, known):  # noqa: F811
    settings = replace(driven.session.settings, **SEEDED)
    [plain] = drain(driven, submit(driven, "Why?", settings, ignore_end=False))
    known.append(tokens_of(plain))
    drafting = replace(settings, draft="lookup")
    [drafted] = drain(driven, submit(driven, "Why?", drafting, ignore_end=False))
    assert drafted.generated == plain.generated
    assert drafted.finished.accepted_tokens > 3
    [capped] = drain(driven, submit(driven, "Why?", drafting, ignore_end=False, max_tokens=7))
    assert (tokens_of(capped), capped.finished.finish) == (tokens_of(plain)[:7], "length")


def follow(written, budget, special=(), grammar=None):
    """What is written, up to where tokens are forced, and then those. Also the count of the reasoning's tokens."""
    tokenizer = byte_tokenizer(300)
    tokenizer.add_special_tokens({"additional_special_tokens": list(special)})
    thinking, answer = ThinkingBudget(ChatTemplate(tokenizer, set()), [], budget, len(tokenizer)), []
    for token in tokenizer(written, add_special_tokens=False).input_ids:
        while (mask := thinking.allowed(grammar)) is not grammar and (allowed := mask(answer)).sum() == 1:
            answer.append(int(allowed.nonzero()))
            thinking.add(answer[-1])
        answer.append(token)
        thinking.add(token)
    return tokenizer.decode(answer), thinking.spent


HARMONY = ("<|channel|>", "<|message|>", "<|end|>", "<|return|>", "<|start|>")
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"


@pytest.mark.parametrize(("written", "budget", "special", "expected", "spent"), [
    ("<think>abcd", 9, (), "<think>ab\n</think>\n\ncd", 20),
    ("<think>a€b", 9, (), "<think>a€\n</think>\n\nb", 22),
    ("<think>a</think>bcdefg", 17, (), "<think>a</think>bcdefg", 16),
    ("Say <think> here", 2, (), "Say <think> here", 0),
    ("[THINK]abc", 0, ("[THINK]", "[/THINK]"), "[THINK][/THINK]abc", 2),
    ("<|channel>thought\nabc", 10, ("<|channel>", "<channel|>"), "<|channel>thought\na<channel|>bc", 11),
    (f"{ANALYSIS}abc", 11, HARMONY, f"{ANALYSIS}a{FINAL}bc", 29),
    (f"{ANALYSIS}a{FINAL}bc", 13, HARMONY, f"{ANALYSIS}a{FINAL}bc", 12),
])  # fmt: skip
def test_each_family_is_closed_in_its_own_markers(written, budget, special, expected, spent):
    assert follow(written, budget, special) == (expected, spent)


def test_no_token_is_forced_against_a_grammar():
    newline = byte_tokenizer(300)("\n", add_special_tokens=False).input_ids[0]
    assert follow("<think>abc", 8, grammar=lambda answer: torch.arange(300) != newline)[0] == "<think>abc"
