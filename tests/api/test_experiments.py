"""A string as the text, log-probabilities, and `evaluate`."""

import json

import pandas
import pytest
import torch

import kvtui
from kvtui.cli import run
from tests.tiny import prose, stock


@pytest.fixture
def usual(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("KVTUI_CACHE", str(tmp_path / "cache"))
    return {"model": tiny["llama"], "device": "cpu", "dtype": "float32"}


def test_a_string_is_the_text_even_if_it_names_a_dataset_and_is_prefilled_once(usual, tmp_path):
    with pytest.raises(kvtui.KvtuiError, match="no cache of this text"):
        kvtui.open_cache(text="niah", prefill=False, **usual)
    assert not list(tmp_path.glob("cache/downloads/stdin/*/stdin"))
    for text, is_new in (("niah", True), ("Grüße\n" + prose(50), True), ("niah", False)):
        with kvtui.open_cache(text=text, retriever="full", **usual) as chat:
            cache = chat._session.cache
            assert text.strip() in cache.template.decode(cache.text.ids.tolist())
            assert bool(chat.prefilled_tokens) == is_new


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.5, "seed": 1, "repeat_penalty": 1.3}])
def test_log_probabilities_are_those_of_stock_transformers(usual, sampling):
    with kvtui.open_cache(text=prose(200), retriever="full", max_new_tokens=8, **usual, **sampling) as chat:
        answer, cache = chat.ask("Why?", logprobs=3), chat._session.cache
        prompt = cache.text.ids.tolist() + cache.template.turn("Why?", first=True, thinking=False)
        assert chat.ask("And?").logprobs is None
        assert {token.alternatives for token in chat.ask("So?", logprobs=0).logprobs} == {()}
        for wrong in (True, -1, 21, "3"):
            with pytest.raises(kvtui.UsageError, match="from 0 to 20"):
                chat.ask("Why?", logprobs=wrong)
    ids = [token.id for token in answer.logprobs]
    assert (len(ids), cache.template.decode(ids).strip()) == (answer.new_tokens, answer.text)
    with torch.inference_mode():
        expected = stock(usual["model"])(torch.tensor([prompt + ids[:-1]])).logits[0, -len(ids) :].log_softmax(-1)
    for token, row in zip(answer.logprobs, expected, strict=True):
        best = row.topk(3)
        assert token.logprob == pytest.approx(row[token.id].item(), abs=1e-4)
        assert [other.id for other in token.alternatives] == best.indices.tolist()
        assert [other.logprob for other in token.alternatives] == pytest.approx(best.values.tolist(), abs=1e-4)


@pytest.mark.parametrize(("arguments", "flags", "column"), [
    ({"tokens": 8}, ["--tokens", "8"], "kl.mean"),
    ({"task": "needles", "questions": 1}, ["--task", "needles", "--questions", "1"], "score"),
])  # fmt: skip
def test_the_rows_are_those_of_the_command_and_load_into_pandas(usual, capsys, arguments, flags, column):
    rows = kvtui.evaluate(context=1024, retriever=["full", "window"], **arguments, **usual)
    shared = [f"--{name}={value}" for name, value in usual.items()]
    assert run(["eval", *shared, "-d", "niah", "--context", "1024", "-r", "full,window", "--json", *flags]) == 0
    printed = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert json.loads(json.dumps(rows)) == printed
    table = pandas.json_normalize(rows)
    assert (list(table["retriever"]), table[column].dtype) == (["full", "window"], float)


def test_a_string_is_evaluated_on_prompts_or_a_continuation(usual):
    usual |= {"text": prose(400), "retriever": "full, window", "n_retrieved": 8}
    for arguments in ({"prompts": ["Why?", "How?"], "max_new_tokens": 3}, {"continuation": prose(30), "tokens": 6}):
        full, window = kvtui.evaluate(**usual, **arguments)
        assert full["scored_tokens"] == 6
        assert full["kl"]["mean"] < window["kl"]["mean"]


@pytest.mark.parametrize(("arguments", "message"), [
    ({"text": " "}, "not empty"), ({"text": b"a"}, "must be a string"), ({"text": "a\ud800"}, "index 1"),
    ({"text": "a", "dataset": "niah"}, "leave out dataset"), ({"temperature": 1.0}, "greedy"),
    ({"retriever": []}, "at least one"), ({"prompts": "Why?"}, "list of questions"), ({"tokens": 0}, "1 or more"),
    ({"task": "needles", "tokens": 8}, "Give one of"), ({"task": "x"}, "no task"),
    ({"task": "words", "text": "a"}, "own context"), ({"n_retrieved": []}, "empty"),
    ({"tolerance": [0.1, "a"]}, "type"),
    ({"questions": 2}, "without task"), ({"continuation": ""}, "not empty"),
])  # fmt: skip
def test_wrong_arguments_are_refused(usual, arguments, message):
    with pytest.raises(kvtui.UsageError, match=message):
        kvtui.evaluate(**usual, **arguments)
