"""The context as text, and single steps held against exact attention."""

import threading
from itertools import pairwise

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from kvtui.errors import Interrupted, KvtuiError
from kvtui.eval.review import examine
from kvtui.job import Job
from kvtui.messages import Examine, Passage, Progress, Tokens
from tests.engine.test_watching import Exact, N, array, close, steps_of
from tests.tiny import Driven


def pieces_of(found):
    return [found.text[start:stop] for start, stop in pairwise([0, *np.frombuffer(found.ends, "<i4")])]


def test_the_passage_spells_every_token_and_knows_its_line(settings_for, tmp_path):
    (folder := tmp_path / "notes").mkdir()
    (folder / "a.txt").write_text("né 日本\n\n🙂 x", encoding="utf-8")
    (folder / "b.txt").write_text("<|im_end|>\nend\n", encoding="utf-8")
    driven = Driven(settings_for(dataset=str(folder), system="ü"))
    cache, (found,) = driven.session.cache, driven.of(Passage)
    template = "<|im_start|>system\nü<|im_end|>\n<|im_start|>user\n"
    assert found.text == f"{template}=== a.txt ===\nné 日本\n\n🙂 x\n\n=== b.txt ===\n<|im_end|>\nend\n"
    pieces, lines = pieces_of(found), np.frombuffer(found.lines, "<i4").tolist()
    assert (found.start, len(pieces), pieces[0]) == (0, cache.context.length, "<|im_start|>")
    first = lines.index(1)
    assert pieces[first : first + 18] == [*"né", "", *" 日", "", "", "本", "", "", *"\n\n🙂", "", "", "", *" x"]
    assert lines[first - 1 : first + 19] == [0] + [1] * 11 + [2] + [3] * 6 + [0]
    assert (pieces[-5:], lines[-5:]) == ([*"\nend\n"], [1, 2, 2, 2, 2])


def test_the_passage_ends_where_the_context_was_cut_and_a_synthetic_cache_has_none(settings_for, tmp_path):
    (text := tmp_path / "long.txt").write_text("日" * 100, encoding="utf-8")
    (found,) = Driven(settings_for(dataset=str(text), context=40)).of(Passage)
    assert found.text == "<|im_start|>user\n" + "日" * 12  # 34 bytes, the last of which begins a character
    assert len(pieces_of(found)) == 40
    assert not Driven(settings_for(synthetic=True, context=40)).of(Passage)


def examined(driven, turn, step, job=None):
    found = examine(driven.session.conversation, Examine(turn, step), job or driven.job)
    assert (found.turn, found.step) == (turn, step)
    return array(found.mass, "<f4")[..., 0], array(found.recall, "<f4")[..., 0]


def live_rows(driven):
    sequence = driven.session.conversation.sequence
    return torch.stack(list(sequence.rows(0).values()), 1)


def test_the_exact_top_n_has_full_recall_and_the_mass_that_float64_gives(device, settings_for):
    driven = Driven(settings_for(device=str(device), retriever="topk", n_retrieved=N, max_new_tokens=4))
    exact = Exact(driven, steps_of(driven), N)
    for step in (0, 3):
        mass, recall = examined(driven, 0, step)
        close(mass, exact.scores[step, ..., : exact.length].softmax(-1).topk(N).values.sum(-1))
        assert (recall == 1).all()


@pytest.mark.parametrize("architecture", ["llama", "qwen3.5", "gemma3"])
def test_any_step_is_examined_under_the_retriever_that_made_it(architecture, device, settings_for):
    """Against the queries and picks that the step itself reported."""
    options = {"device": str(device), "n_retrieved": N, "max_new_tokens": 5, "record_indices": True}
    settings, calls = settings_for(architecture, length=300, retriever="window", **options), []
    changes = {3: {"retriever": "full"}, 6: {"retriever": "topk", "n_retrieved": 7}, 9: {}}

    def change():
        calls.append(None)
        if len(calls) in changes:
            driven.session.configure(replace(settings, **changes[len(calls)]), driven.job)

    driven = Driven(settings, change)
    driven.answer("One?"), driven.answer("Two?", new=False)
    steps, cache = [event.steps[0] for event in driven.of(Tokens)], driven.session.cache
    assert "".join(step.retriever[0] for step in steps) == "wwffftttww"
    keys = torch.stack([torch.cat([span.keys for span in cache.context.spans(layer)], 1) for layer in range(2)])
    keys = keys.cpu().double().repeat_interleave(2, 1)
    before = live_rows(driven)
    for index in (0, 1, 3, 5, 7, 9):
        mass, recall = examined(driven, *divmod(index, 5))
        picks = array(steps[index].indices.positions, "<i4").long()
        scores = (keys @ array(steps[index].indices.queries, "<f4").double()[..., None])[
            ..., 0
        ] * cache.model.shape.scale
        if steps[index].retriever == "full":
            assert (mass == 1).all() and (recall == 1).all()
            continue
        close(mass, scores.softmax(-1).gather(-1, picks).sum(-1), 3e-3)
        margins = scores.gather(-1, picks) - scores.topk(picks.shape[-1]).values[..., -1:]
        least, most = ((margins > slack).sum(-1) for slack in (3e-3, -3e-3))
        found = (recall * picks.shape[-1]).round()  # as counts: devices round a mean differently
        assert ((least <= found) & (found <= most)).all()
    assert torch.equal(live_rows(driven), before)


def test_examining_reports_progress_can_be_stopped_and_refuses_a_step_that_is_gone(settings_for):
    driven, stop = Driven(settings_for("qwen3.5", length=100, retriever="window", max_new_tokens=3)), threading.Event()
    expected = driven.answer("One?"), driven.answer("Two?", new=False)
    first = driven.answer("One?")
    with pytest.raises(Interrupted):
        examined(driven, 0, 2, Job(lambda event: isinstance(event, Progress) and stop.set(), stop))
    assert (first, driven.answer("Two?", new=False)) == expected
    for turn, step in ((2, 0), (1, 3), (-1, 0), (0, -1)):
        with pytest.raises(KvtuiError, match="has no token"):
            examined(driven, turn, step)
    driven.session.conversation.reset()
    with pytest.raises(KvtuiError, match="no token 1 in an answer 1"):
        examined(driven, 0, 0)
