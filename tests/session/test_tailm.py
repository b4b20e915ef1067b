import itertools
import shutil

import pytest
import torch
from msgspec.structs import replace

from kvtui.engine.watching import QueryRecorder
from kvtui.errors import KvtuiError
from kvtui.eval.questions import FITTING, GATING, SCORING, built_in_questions
from kvtui.kv.tensors import map_tensors
from kvtui.messages import BuildTail, Notice, Status, TailBuilt
from kvtui.retrieval.tail.fit import STRENGTHS, choose_strengths
from kvtui.session.tail_build import record_answers, selector_for
from tests.tiny import Driven


@pytest.fixture
def settings(settings_for):
    return settings_for(length=500, retriever="native+tailm", n_retrieved=16)


def test_a_build_is_made_once_and_its_heads_are_listed(settings):
    assert len(Driven(settings).of(TailBuilt)) == 1
    again = Driven(settings)
    assert not again.of(TailBuilt)
    assert any(notice.text.startswith("tailM corrects") for notice in again.of(Notice))


def test_an_ungated_build_is_refused_until_it_is_gated_without_refitting(settings, tmp_path):
    driven = Driven(replace(settings, retriever="native"))
    driven.session.handle(BuildTail(gate=False), driven.job)
    assert {each.spec: each.obstacle for each in driven.of(Status)[-1].choices}["native+tailm"] == "not validated"
    with pytest.raises(KvtuiError, match="not validated") as refusal:
        Driven(settings, strict=True)
    assert refusal.value.action == "build_tail"
    path = driven.session.cache.context.folder / "tailm" / "n16.safetensors"
    fitted = map_tensors(path)["weights"].clone()
    (questions := tmp_path / "questions.txt").write_text("First?\r\n\r\nSecond?\r\n", encoding="utf-16")
    driven.session.handle(BuildTail(fit=False, questions_file=str(questions)), driven.job)
    assert driven.session.settings.retriever == "native+tailm"
    assert driven.of(TailBuilt)[-1].tail.gate_tokens < 2 * (32 + 30)
    assert torch.equal(map_tensors(path)["weights"], fitted)


def test_an_answer_is_recorded_as_a_second_reading_would_record_it(settings):
    driven = Driven(replace(settings, retriever="native", n_retrieved=512))
    cache, job, question = driven.session.cache, driven.job, "Why so? " * 30
    selector = selector_for(cache, driven.session.settings, job)
    recorded = record_answers(cache, selector, [question], 32, "record", job).queries()
    prompt = cache.template.turn(question, first=True, thinking=False)
    answer = cache.answer_alone(cache.new_sequence(), prompt, selector, 32, job)
    cache.runner.read(cache.new_sequence(), prompt + answer[:-1], selector, job, again := QueryRecorder(len(recorded)))
    assert len(prompt) > 64 and len(answer) > 1
    torch.testing.assert_close(recorded, again.queries(), atol=1e-3, rtol=1e-3)


def test_a_build_for_another_n_is_refused_and_builds_sit_side_by_side(settings):
    Driven(settings)
    other = Driven(replace(settings, n_retrieved=8), build=False)
    assert other.session.settings.retriever == "native"
    assert "built for n=16, but n is 8. Build them for 8" in other.of(Notice)[-1].text
    with pytest.raises(KvtuiError, match="-n 16"):
        other.session.configure(replace(other.session.settings, retriever="topk+tailm"), other.job)
    other.session.handle(BuildTail(), other.job)
    assert other.of(Status)[-1].tail_builds == [8, 16]


def test_a_build_for_another_cache_or_model_is_refused_and_never_overwritten(settings, settings_for, tmp_path):
    elsewhere = {"retriever": "native+tailm", "n_retrieved": 16, "tailm_dir": str(tmp_path / "elsewhere")}
    assert not (Driven(replace(settings, **elsewhere)).session.cache.context.folder / "tailm").exists()
    saved = (tmp_path / "elsewhere" / "n16.safetensors").read_bytes()
    for other, cause in (
        (settings_for(length=400, **elsewhere), "the cache"),
        (settings_for("qwen3", **elsewhere), "the model"),
    ):
        with pytest.raises(KvtuiError, match=f"built for {cause}.*--tailm-dir"):
            Driven(other, strict=True)
        with pytest.raises(KvtuiError, match=f"built for {cause}"):
            (driven := Driven(other)).session.handle(BuildTail(), driven.job)
    assert (tmp_path / "elsewhere" / "n16.safetensors").read_bytes() == saved


def test_a_renamed_or_damaged_build_is_refused_and_can_be_built_again(settings):
    folder = Driven(settings).session.cache.context.folder / "tailm"
    shutil.copy(folder / "n16.safetensors", folder / "n8.safetensors")
    with pytest.raises(KvtuiError, match="built for n=16, but n is 8"):
        Driven(replace(settings, n_retrieved=8), strict=True)
    (folder / "n16.safetensors").write_bytes(b"broken")
    driven = Driven(settings)
    assert "n16.safetensors is damaged" in driven.of(Notice)[-1].text
    driven.session.handle(BuildTail(), driven.job)
    assert driven.session.settings.retriever == "native+tailm"


@pytest.mark.parametrize("length", [20, 3000])
def test_fit_gate_and_eval_never_ask_the_same_question(length, settings_for):
    cache = Driven(settings_for(length=length)).session.cache
    sets = [set(itertools.islice(built_in_questions(kind, cache), 60)) for kind in (FITTING, GATING, SCORING)]
    assert min(map(len, sets)) > 15
    assert len(set.union(*sets)) == sum(map(len, sets))


def test_the_gate_keeps_as_much_of_the_tail_as_helps():
    best = torch.tensor([0.0, 0.0, 0.5, 0.5, 1.0, 1.0])  # three KV heads of two query heads each
    errors = (torch.tensor(STRENGTHS)[:, None, None] - best[:, None]).abs().expand(-1, -1, 5) + 0.25
    assert choose_strengths(errors, 3) == ([0.0, 0.5, 1.0], [0.25, 0.75, 1.25], [0.25] * 3)
