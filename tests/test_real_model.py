"""The default model's behaviour, on a context short enough for CI. docs/fidelity.md has the longer ones."""

import os

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file

from kvtui.chat.citations import sources
from kvtui.chat.context_text import ContextText
from kvtui.eval import tasks
from kvtui.eval.fidelity import evaluate
from kvtui.messages import Settings, Tokens
from kvtui.messages.step_arrays import unpack
from kvtui.session.status import passage
from tests.attention import TensorContext, assert_partial, recall_of, retriever_for
from tests.capture import capture
from tests.tiny import Driven

pytestmark = [pytest.mark.real_model, pytest.mark.usefixtures("inference")]


@pytest.fixture(scope="module")
def driven(tmp_path_factory):
    with torch.inference_mode():
        cache_dir = str(tmp_path_factory.mktemp("cache"))
        return Driven(Settings(context=2048, cache_dir=cache_dir, retriever="full", max_new_tokens=24, device="cpu"))


@pytest.fixture(scope="module")
def captured(request, tmp_path_factory):
    path = os.environ.get("KVTUI_TEST_CAPTURE")
    with torch.inference_mode():
        found = load_file(path) if path else capture(request.getfixturevalue("driven"))
    rows = found["keys"], found["values"], found["calibration"]
    return TensorContext(*rows, float(found["scale"]), tmp_path_factory.mktemp("scratch"), span=4096), found["queries"]


def test_kernels_on_captured_tensors(captured, device):
    context, queries = captured
    specs = ("native", "native+tailq", "native+tailm", "full", "stream+q8", "stream+q4")
    built = {spec: retriever_for(spec, context, device, 128, resident_tokens=100) for spec in specs}
    errors, recalls = dict.fromkeys(specs, 0.0), []
    for layer, query in enumerate(queries.to(device, torch.float32)):
        found, exact = built["native"].attend(layer, query), context.exact(layer, query)[0]
        assert_partial(found, context.exact(layer, query, found.picks.positions), 1e-4)
        recalls.append(recall_of(found.picks.positions, query, context.keys[layer]))
        for spec, retriever in built.items():
            error = (retriever.attend(layer, query).out.cpu() - exact).norm(dim=-1) / exact.norm(dim=-1)
            errors[spec] += float(error.mean()) / len(queries)
    print(f"{device}: recall {recalls}, errors {errors}")
    assert sum(recalls) / len(recalls) >= 0.97
    assert max(errors["full"], errors["stream+q8"]) < 0.01
    assert errors["native+tailq"] < errors["native+tailm"] / 4
    assert errors["stream+q4"] < 0.1
    assert errors["native+tailm"] < errors["native"] / 2


def test_native_finds_the_needles_that_full_finds_and_window_does_not(driven):
    cache, settings = driven.session.cache, driven.session.settings
    singles = [row for row in tasks.task_rows(cache.text, "needles", None) if row.kind == "single"][:3]
    scores = {
        spec: [each.score for each in tasks.ask(cache, replace(settings, retriever=spec), singles, driven.job).graded]
        for spec in ("full", "native+tailq", "window")
    }
    assert scores == {"full": [1, 1, 1], "native+tailq": [1, 1, 1], "window": [0, 0, 0]}


@pytest.mark.parametrize("retriever", ["native+tailq", "full"])
def test_the_needle_s_line_is_the_first_source_at_the_answer_s_tokens(retriever, driven, monkeypatch):
    session, cache = driven.session, driven.session.cache
    needle, shape = cache.text.questions[0], cache.model.shape
    monkeypatch.setattr(session, "watching", True)
    monkeypatch.setattr(session, "settings", replace(session.settings, retriever=retriever))
    session.conversation.reset()
    driven.events.clear()
    start = session.ask(needle.text, driven.job).answer.index(needle.answers[0])
    steps = [event.steps[0] for event in driven.of(Tokens)]
    ends = np.cumsum([len(step.text) for step in steps])
    first, last = np.searchsorted(ends, [start + 1, start + len(needle.answers[0])])
    text = ContextText(cache.text.files, cache.context.length)
    text.add(passage(session.plan))
    readings = [unpack(step, len(shape.layers), shape.heads) for step in steps]
    for chosen in (readings, *([reading] for reading in readings[first : last + 1])):
        source = sources(np.stack([r.positions for r in chosen]), np.stack([r.weights for r in chosen]), text)[0]
        assert (source.file, source.line) == (needle.document, needle.line)
        assert needle.answers[0] in text.excerpt(source.start, source.stop)


def test_the_passage_is_the_text_that_the_tokens_spell(driven):
    from kvtui.corpus.text import Corpus, Document
    from kvtui.corpus.tokens import tokenise

    chat, written = driven.session.cache.template, "  def f():\n\t日本語の𠮷 👩‍👩‍👧 naïve\n"
    found = tokenise(Corpus("a", [Document("a", 1, lambda: written)]), chat.encode, 100)
    assert found.characters == written
    assert (np.diff(found.ends) == 0).any()  # some characters are split
    for count, end in enumerate(found.ends, 1):
        spelled = chat.decode(found.ids[:count].tolist())
        assert (len(spelled), spelled.rstrip("\ufffd")) == (end, written[: len(spelled.rstrip("\ufffd"))])


def test_the_tail_wins_back_what_retrieval_loses(driven):
    specs = ("native", "native+tailq", "stream")
    each = [replace(driven.session.settings, retriever=spec, resident_tokens=0) for spec in specs]
    plain, counted, stream = evaluate(driven.session.cache, each, driven.job, tokens=24)
    assert counted.kl["mean"] < plain.kl["mean"] / 20
    assert counted.attention_error < plain.attention_error / 8
    assert max(counted.kl["mean"], stream.kl["mean"], stream.noise_floor) < 1e-4
    assert stream.streamed_bytes > 0


def test_a_special_token_in_a_prompt_stays_text(driven):
    chat = driven.session.cache.template
    turn = chat.turn("a<|end_of_text|>b<|start_of_role|>", first=False, thinking=False)
    assert sum(token in chat.end_tokens for token in turn) == 2  # the template's own, after each of two messages
    assert "a<|end_of_text|>b<|start_of_role|>" in chat.decode(turn)
