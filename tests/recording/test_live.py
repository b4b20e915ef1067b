"""The live scores that a recording works out, against those of the model that made it."""

import numpy as np
import pytest

from kvtui.messages import AnswerStarted, Ask, Ready, Tokens
from kvtui.recording.reader import Recording
from kvtui.recording.run import RunRecorder
from kvtui.recording.writer import Recorder
from tests.engine.test_watching import Exact, steps_of
from tests.tiny import Driven


def recorded(events, path):
    recorder = Recorder(path)
    for event in events:
        recorder(event)
    recorder.close()
    return Recording(path)


def test_live_scores_are_those_of_float64_attention(device, settings_for, tmp_path):
    driven = Driven(settings_for(device=str(device), retriever="full", record_indices=True, max_new_tokens=6))
    ready = driven.of(Ready)
    exact = Exact(driven, steps_of(driven))
    with recorded([*ready, *driven.events], tmp_path / "a") as recording:
        for index in (0, 1, 5, 2, 2):
            expected = exact.scores[index, ..., exact.length : exact.first + index + 1]
            np.testing.assert_allclose(recording.live_scores(index), expected.detach(), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_each_key_is_stored_once_and_scores_stay_right_when_turns_are_taken_back(settings_for, tmp_path, dtype):
    driven = Driven(settings_for(retriever="full", record_indices=True, max_new_tokens=4, dtype=dtype))
    expected, computed, turns, lengths = {}, 0, [], [0]
    for kept, prompt in ((0, "Why?"), (1, "And then?"), (1, "Who else?"), (2, "Well?"), (0, "Anew")):
        driven.answer(Ask(prompt, instead_of=turns[kept] if kept < len(turns) else None), new=False)
        sequence = driven.session.conversation.sequence
        computed += sequence.computed - lengths[kept]
        turns[kept:], lengths[kept + 1 :] = [driven.of(AnswerStarted)[-1].turn], [sequence.computed]
        steps = [step for event in driven.of(Tokens) for step in event.steps]
        keys = sequence.rows(0)["keys"].double().numpy()
        queries = np.frombuffer(steps[-1].indices.queries, "<f4").reshape(*keys.shape[:2], -1, keys.shape[-1])
        expected[len(steps) - 1] = np.einsum("lkgd,lktd->lkgt", queries, keys) * sequence.model.shape.scale
    with recorded(driven.events, tmp_path / "a") as recording:
        for index in (*expected, *reversed(expected)):
            found = recording.live_scores(index).reshape(expected[index].shape)
            np.testing.assert_allclose(found, expected[index], rtol=2**-11, atol=1e-6)
        assert sum(stored.keys.count for stored in recording._keys) <= computed
        assert [[turn.prompt for turn in branch] for branch in recording.conversations.branches] == [["Anew"]]


@pytest.mark.parametrize("erased", [0, 1, 2])
def test_the_other_conversations_keep_their_scores_when_one_is_erased(settings_for, tmp_path, erased):
    settings = settings_for(retriever="full", record_indices=True, max_new_tokens=3, record=str(tmp_path / "erased"))
    driven, ends, prompts = Driven(settings), [], ["Why is it?", "Why is that?", "Why is that so?", "Why is that so?"]
    for prompt in prompts:
        driven.answer(prompt)
        ends.append(len(driven.events))
    recorder = RunRecorder(settings)
    for event in driven.events[: ends[2]]:
        recorder.record(event)
    recorder.forget(driven.of(AnswerStarted)[erased].conversation)
    for event in driven.events[ends[2] :]:
        recorder.record(event)
    recorder.close()
    with recorded(driven.events, tmp_path / "whole") as whole, Recording(recorder.path) as rest:
        del prompts[erased]
        assert ([turn.prompt for turn in rest.turns], rest.cut) == (prompts, False)
        kept = [step for number, turn in enumerate(whole.turns) if number != erased for step in turn.steps]
        assert len(rest) == len(kept)
        for now, before in enumerate(kept):
            np.testing.assert_array_equal(rest.live_scores(now), whole.live_scores(before))
            assert recorder.step(before) == whole.step(before, indices=False)
