"""An answer's error bar, against the error that a float64 softmax over the same queries shows."""

import math

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from kvtui.engine.request import ChatTurn, Request
from kvtui.eval.fidelity import evaluate
from kvtui.messages import Answered, Tokens
from kvtui.messages.step_arrays import unpack
from tests.tiny import Driven

PROMPT, STEPS = "Why?", 12


def answered(driven):
    driven.events.clear()
    driven.answer(PROMPT)
    return driven.of(Answered)[-1]


def measured(driven):
    """The relative errors [steps, layers, heads] of the last answer, and the mean of rows read."""
    cache, errors, rows = driven.session.cache, [], []
    shape, tokens = cache.model.shape, driven.session.conversation.sequence.tokens[:-1]

    def observe(layer, query, context, live):
        spans = zip(*cache.context.spans(layer), strict=True)
        keys, values = (
            torch.cat(each, 1).double().repeat_interleave(shape.heads // shape.kv_heads, 0) for each in spans
        )
        weights = torch.cat([query.double() @ keys.mT * shape.scale, live.lse[..., None]], -1).softmax(-1)
        exact = weights[..., :-1] @ values + weights[..., -1:] * live.out
        share = torch.sigmoid(context.lse - live.lse)[..., None]
        found = share * context.out + (1 - share) * live.out
        errors.append(((found - exact).norm(dim=-1) / exact.norm(dim=-1))[:, -STEPS:])
        rows.append(context.rows[:, -STEPS:].float().mean())

    retriever = cache.pool.get(driven.session.settings, driven.job)
    cache.runner.read(cache.new_sequence(), tokens, retriever, driven.job, observe)
    return torch.stack(errors).permute(2, 0, 1).numpy(), float(torch.stack(rows).mean())


@pytest.mark.parametrize("architecture", ["llama", "qwen3.5"])  # a compiled step, and one that goes layer by layer
def test_every_answer_predicts_its_error_whether_watched_or_drafted(settings_for, architecture):
    driven = Driven(settings_for(architecture, 3000, retriever="native+tailq", tolerance=0.003, draft="off"))
    driven.session.watching = False
    plain, (true, rows) = answered(driven), measured(driven)
    assert 0.6 < plain.estimated_error / true.mean() < 1.5
    assert plain.read_share * driven.session.cache.context.length == pytest.approx(rows, rel=0.02)

    driven.session.watching = True
    driven.session.settings = replace(driven.session.settings, draft="lookup")
    assert answered(driven).estimated_error == pytest.approx(plain.estimated_error, rel=1e-4)
    steps = [step for event in driven.of(Tokens) for step in event.steps]
    by_head = np.stack([unpack(step, *true.shape[1:]).metrics["error"] for step in steps])
    assert by_head.mean() == pytest.approx(plain.estimated_error, rel=0.01)
    assert (
        np.corrcoef(np.log(by_head.ravel() + 1e-5), np.log(true.ravel() + 1e-5))[0, 1] > 0.5
    )  # shuffled heads give 0 ± 0.1


def test_an_answer_that_was_partly_read_without_a_prediction_has_no_error_bar(settings_for):
    driven = Driven(settings := settings_for(retriever="native+tailq", max_new_tokens=6, draft="off"))
    session, window = driven.session, replace(settings, retriever="window")
    chosen = iter([settings] * 3)
    turn = ChatTurn(
        "",
        session.conversation,
        [],
        (None, 0),
        "",
        lambda: (next(chosen, window), False),
    )
    session.scheduler.run(request := Request([5, 6], settings, ignore_end=True, turn=turn), lambda: None)
    switched = request.report.result("", "length")
    assert (switched.retrievers, switched.estimated_error) == (["native+tailq", "window"], None)


def test_a_retriever_that_predicts_nothing_has_no_error_bar(settings_for):
    driven = Driven(settings_for(retriever="native"))
    driven.session.watching = True
    assert answered(driven).estimated_error is None
    assert math.isnan(unpack(driven.of(Tokens)[0].steps[0], 2, 4).metrics["error"].max())


def test_eval_gives_the_estimate_on_the_scale_of_the_measured_error(settings_for):
    settings = settings_for(length=3000, retriever="native+tailq", tolerance=0.003, max_new_tokens=40)
    driven, full = Driven(settings), replace(settings, retriever="full")
    searched, exact = evaluate(driven.session.cache, [settings, full], driven.job, prompts=[PROMPT, "Who?"])
    assert 0.6 < searched.estimated_error / searched.attention_error < 1.5
    assert 68 < searched.rows_read < 68 + 1 / 0.003 and searched.tolerance == 0.003
    assert (exact.estimated_error, exact.tolerance, exact.rows_read) == (None, None, exact.context_tokens)
