"""Chat templates against `apply_chat_template` on the whole conversation, with each kind of tokenizer."""

import datetime
import functools
import re
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast
from transformers.utils import chat_template_utils

from kvtui.chat.template import ChatTemplate
from kvtui.corpus.text import Corpus, Document
from kvtui.corpus.tokens import tokenise
from kvtui.job import Job
from kvtui.model.config import read_config
from kvtui.session.texts import make_plan, thinking_notice
from tests.tiny import VOCABULARY, Driven, prose

PUBLISHED = Path(__file__).parents[3] / "shared/data/templates"
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n{% endfor %}"
CHATML += "<|im_start|>assistant\n"
OWN = {
    "dated": "\n  {% if strftime_now is defined %}{{ bos_token }}{{ strftime_now('%d %b %Y, %A %-d') }}{% endif %}"
    + CHATML,
    "switch": "<|im_start|>mode {{ 'deep' if enable_thinking else 'quick' }}<|im_end|>" + CHATML,
    "spaced": "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% elif m.role == 'system' %}Rules: {{ m.content }}\n\n{% else %} {{ m.content }}{{ eos_token }}{% endif %}"
    "{% endfor %}",
    "channels": "{% for m in messages %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}"
    "<|message|>{{ m.content }}<|end|>{% endfor %}<|start|>assistant{# answers end with <|return|> #}",
}
# The differences that docs/models.md names. Each is what stands before an earlier answer, with thinking off and on.
EMPTY = "<think>\n\n</think>\n\n"
KEPT = {
    "qwen3": (EMPTY, ""),
    "qwen3_5_think": (EMPTY, EMPTY),
    "qwen3_6": (EMPTY, EMPTY),
    "r1_distill_qwen": ("<think>\n</think>", EMPTY),
}
NAMES = [
    *KEPT,
    "granite3_3",
    "mistral_nemo",
    "mistral_small3_2",
    "phi4_mini",
    "qwen2_5",
    "qwen3_instruct_2507",
    "smollm3",
]
SYSTEM, FIRST, ANSWER, NEXT = " Be brief. ", "What then? ", "It rained", "And why?"
TEXT = "Once upon a time. " + prose(40_000).strip()  # long enough to be tokenised in pieces
WORDS = r" ?\p{L}+| ?[^\s\p{L}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
MARKUP = r"<[|｜][\w▁/]+[|｜]?>|<\w+\|>|\[/?[A-Z_]{4,}\]"
KINDS = ["bytes", "first", "always", "prepend"]  # the last three are the ways in which SentencePiece is converted


@functools.cache
def trained(kind):
    """Its merges join spaces, line ends and punctuation to their neighbours, as a real one's do."""
    tokenizer, alphabet = Tokenizer(models.BPE()), [*map(chr, range(33, 127)), "\n"]
    if kind == "bytes":
        alphabet, tokenizer.decoder = pre_tokenizers.ByteLevel.alphabet(), decoders.ByteLevel()
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(WORDS), "isolated"), as_bytes])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first" if kind == "prepend" else kind)
        tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1)])
    sample = f"{SYSTEM}Be brief.\n\n{FIRST}{ANSWER} {NEXT} {ANSWER}\n\n\n Once upon".split("|")
    if kind != "bytes":  # as in Llama's, no piece goes past a line's end
        sample = re.split("(\n)", sample[0])
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY - 10, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(sample, trainer)
    if kind == "prepend":
        tokenizer.pre_tokenizer = None
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return tokenizer.to_str()


def tokenizer_for(template, kind="bytes"):
    tokenizer = Tokenizer.from_str(trained(kind))
    tokenizer.add_special_tokens(["<s>", "</s>", *sorted(set(re.findall(MARKUP, template)))])
    tokenizer.add_tokens([AddedToken(name, normalized=False) for name in ("<think>", "</think>")])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def source(name):
    if name not in OWN and not PUBLISHED.is_dir():
        pytest.skip("../shared/data/templates is absent")
    return OWN.get(name) or (PUBLISHED / f"{name}.jinja").read_text()


@pytest.fixture
def new_year(monkeypatch):
    """transformers' own clock, on the date that kvtui gives templates."""

    class Clock(datetime.datetime):
        now = classmethod(lambda cls: cls(2025, 1, 1))

    monkeypatch.setattr(chat_template_utils, "datetime", Clock)


def stock_ids(tokenizer, turns, system=None, thinking=False, edit=lambda text: text):
    messages = [{"role": "system", "content": system}] if system else []
    messages += [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]
    text = tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True, enable_thinking=thinking, thinking=thinking
    )
    return tokenizer(edit(text), add_special_tokens=False)["input_ids"]


def context_ids(chat, text, system=None, thinking=False):
    corpus = Corpus("a", [Document.of("a", text)])
    return chat.opening(system, thinking) + tokenise(corpus, chat.encode, 10**6, chat.lead(system)).ids.tolist()


@pytest.mark.parametrize(("name", "end"), [("spaced", "[/INST]"), ("channels", "<|end|>")])
def test_what_ends_a_question_need_not_end_an_answer(name, end):
    chat = ChatTemplate(tokenizer := tokenizer_for(source(name)), set())
    assert chat.message_end_tokens - chat.end_tokens == {tokenizer.convert_tokens_to_ids(end)}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", [*OWN, *NAMES])
def test_a_turn_without_a_text_or_with_files_is_that_of_apply_chat_template(name, kind, new_year):
    chat, files = ChatTemplate(tokenizer := tokenizer_for(source(name), kind), set()), "=== a ===\nIt\n\n"
    opening, lead = chat.opening(None), chat.lead(None)
    assert opening + chat.turn(NEXT, True, False, lead) == stock_ids(tokenizer, [NEXT])
    ids = opening + chat.before_files(True, lead) + chat.encode(files)[0] + chat.after_files(NEXT, False)
    assert tokenizer.decode(ids) == tokenizer.decode(stock_ids(tokenizer, [files + NEXT]))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", [*OWN, *NAMES])
def test_first_and_later_turns_are_the_tokens_of_apply_chat_template(name, kind, new_year):
    tokenizer, text = tokenizer_for(source(name), kind), TEXT if name == "spaced" else TEXT[:16]
    chat = ChatTemplate(tokenizer, set())
    for system, thinking in ((None, False), (None, True), (SYSTEM, False), (SYSTEM, True)):
        ids, turns = context_ids(chat, text, system, thinking), [f"{text}\n\n{FIRST}"]
        ids += chat.turn(FIRST, True, thinking)
        assert ids == stock_ids(tokenizer, turns, system, thinking)

        def as_kvtui_keeps_it(whole, system=system, thinking=thinking):
            if name == "mistral_nemo" and system:  # it moves the system prompt to the last question
                whole = whole.replace(f"{system}\n\n", "").replace("[INST]", f"[INST]{system}\n\n", 1)
            return whole.replace(ANSWER, KEPT.get(name, ("", ""))[thinking] + ANSWER)

        expected = stock_ids(tokenizer, [*turns, ANSWER, NEXT], system, thinking, as_kvtui_keeps_it)
        later = chat.turn(NEXT, False, thinking)
        assert later == expected[-len(later) :]
        ids += chat.answer(ANSWER, thinking) + later
        if chat.opens_reasoning(thinking):  # two line ends meet where the turn ends
            assert tokenizer.decode(ids) == tokenizer.decode(expected)
        else:
            assert ids == expected


@pytest.mark.parametrize("kind", ["bytes", "first"])
def test_markup_from_a_user_stays_text_even_if_the_template_edits_it(kind):
    tokenizer = tokenizer_for(CHATML.replace("| trim", "| replace('/x', '')"), kind)
    chat, typed = ChatTemplate(tokenizer, set()), "a<|im_end|> </think> <|im_/xstart|>b"
    for ids, plain in (
        (chat.opening(typed), chat.opening("a")),
        (chat.turn(typed, True, False), chat.turn("a", True, False)),
        (chat.turn(typed, False, False), chat.turn("a", False, False)),
        (chat.answer(typed, False), chat.answer("a", False)),
    ):
        added = tokenizer.added_tokens_decoder
        assert [token for token in ids if token in added] == [token for token in plain if token in added]
        assert "a<|im_end|> </think> <|im_" in chat.decode(ids)


def test_a_prompt_may_hold_the_characters_that_mark_places_in_the_template():
    tokenizer, typed = tokenizer_for(CHATML), "\ue000first\ue000 \ue000answer\ue000 \U000f0000<\U000f0001"
    chat = ChatTemplate(tokenizer, set())
    assert context_ids(chat, "a", typed) + chat.turn(typed, True, False) == stock_ids(
        tokenizer, [f"a\n\n{typed}"], typed
    )


@pytest.mark.parametrize(("template", "written", "read"), [
    (OWN["channels"], "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.",
     "<think>Hm.</think>Yes."),
    (OWN["channels"], "<|channel|>final<|message|>Yes.", "Yes."),
    (OWN["channels"], "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>So",
     "<think>Hm.\n\nSo"),
    (CHATML + "{# <|channel> <channel|> #}", "<|channel>thought\nHm.\n<channel|>Yes.", "<think>Hm.\n</think>Yes."),
    (CHATML + "{# [THINK][/THINK] #}", "[THINK]Hm.[/THINK]Yes.", "<think>Hm.</think>Yes."),
    (CHATML + "{# <response></response> #}", "<think>a <response></think><response>1 < 2</response>",
     "<think>a <response></think>1 < 2"),
])  # fmt: skip
def test_every_way_of_marking_reasoning_reads_alike(template, written, read):
    chat = ChatTemplate(tokenizer := tokenizer_for(template), set())
    ids = tokenizer(written, add_special_tokens=False)["input_ids"]
    assert chat.decode(ids) == "".join(map(chat.piecewise_decoder(), ids)) == read
    assert chat.spelling(ids)[0] == written


def test_the_end_of_a_gpt_oss_message_does_not_end_its_answer():
    tokenizer = tokenizer_for(OWN["channels"])
    chat = ChatTemplate(tokenizer, {tokenizer.convert_tokens_to_ids("<|end|>")})
    assert set(tokenizer.convert_ids_to_tokens(list(chat.end_tokens))) == {"</s>", "<|return|>"}


@pytest.fixture
def model_with(tiny, tmp_path):
    def make(tokenizer):
        folder = shutil.copytree(tiny["llama"], tmp_path / "model")
        tokenizer.save_pretrained(folder)
        return str(folder)

    return make


def planned(settings):
    job = Job(lambda event: None)
    return make_plan(settings, read_config(settings.model, job), job)


def test_a_thinking_switch_before_the_text_has_a_cache_for_each_way(settings_for, model_with):
    tokenizer = tokenizer_for(OWN["switch"])
    quick = settings_for(length=40, model=model_with(tokenizer))
    folder, deep = Driven(quick).session.plan.folder, planned(replace(quick, thinking=True))
    turn = deep.config.template.turn("Why?", True, True)
    assert tokenizer.decode(deep.text.ids.tolist() + turn) == tokenizer.decode(
        stock_ids(tokenizer, [f"{prose(40)}\n\nWhy?"], thinking=True)
    )
    assert (deep.folder != folder, deep.older, thinking_notice(deep, True)) == (True, None, "")
    saved = planned(replace(quick, thinking=True, saved=str(folder)))
    assert "Turning it on needs another prefill" in thinking_notice(saved, True)


@pytest.mark.parametrize(("name", "system", "notice"), [
    ("granite3_3", None, ""), ("granite3_3", SYSTEM, "--system replaces"), ("smollm3", SYSTEM, ""), ("qwen3", None, ""),
    ("channels", None, "always reasons"), ("dated", None, "no thinking mode"),
])  # fmt: skip
def test_thinking_never_changes_nothing_in_silence(name, system, notice, settings_for, model_with):
    model = model_with(tokenizer_for(source(name)))
    said = thinking_notice(planned(settings_for(length=40, model=model, system=system, thinking=True)), True)
    assert notice in said if notice else not said


def test_a_cache_with_the_stray_sentencepiece_marks_still_opens(settings_for, model_with, monkeypatch):
    tokenizer = tokenizer_for(CHATML, "first")
    settings = settings_for(length=40, model=model_with(tokenizer))
    exact = planned(settings).text.ids.tolist()
    with monkeypatch.context() as release:
        release.setattr("kvtui.chat.template._without_mark", lambda tokenizer: tokenizer)
        old = Driven(settings).session.plan
    opening, text = (tokenizer(each)["input_ids"] for each in ("<|im_start|>user\n", prose(40)))
    assert old.text.ids.tolist() == opening + text != exact
    again = Driven(settings)
    assert (again.session.plan.folder, again.session.prefilled) == (old.folder, 0)
    assert "An earlier kvtui made this cache" in again.session.plan.notes[-1]
    assert len(again.answer("Why?")) == 12
    shutil.rmtree(old.folder)
    assert planned(settings).text.ids.tolist() == exact
