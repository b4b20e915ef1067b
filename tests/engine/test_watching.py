"""What a step says of each head, against attention in float64 inside stock transformers."""

import math

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from transformers import AttentionInterface

from kvtui.backends.backend import backend_for
from kvtui.messages import METRICS, NO_WEIGHT, Tokens
from tests.tiny import Driven, stock

LAYERS, HEADS, N, STEPS = 2, 4, 24, 6
SYSTEM = "Be brief. " * 6  # a template that takes a share worth measuring


def steps_of(driven, prompt="Why?"):
    driven.events.clear()
    driven.answer(prompt)
    return [step for event in driven.of(Tokens) for step in event.steps]


def array(data, dtype):
    return torch.tensor(np.frombuffer(data, dtype)).view(LAYERS, HEADS, -1)


def metrics_of(step):
    grids = torch.tensor(np.frombuffer(step.metrics, "<f2")).double().view(len(METRICS), LAYERS, HEADS)
    return dict(zip(METRICS, grids, strict=True))


class Exact:
    """One pass over the whole conversation. With n, live tokens see only their n strongest keys of the context."""

    def __init__(self, driven, steps, n=None, prompt="Why?"):
        cache, asked = driven.session.cache, driven.ids(prompt)
        self.length, self.text_start, self.first = cache.context.length, driven.text_start, len(asked) - 1
        self.scores, self.queries, self.weights, length = [], [], [], self.length

        def attention(module, query, keys, values, mask, scaling, **options):
            keys, values = (rows.repeat_interleave(HEADS // rows.shape[1], 1) for rows in (keys, values))
            scores = query @ keys.mT * scaling
            scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
            seen = scores.clone()
            if n:
                context = seen[..., length:, :length]
                context[context < context.topk(n).values[..., -1:]] = -math.inf
            for kept, each in ((self.scores, scores), (self.queries, query), (self.weights, seen.softmax(-1))):
                kept.append(each[0, :, self.first :])
            return (seen.softmax(-1) @ values).transpose(1, 2), None

        AttentionInterface.register("float64", attention)
        self.ids = torch.tensor([asked + [step.token for step in steps[:-1]]])
        model = stock(driven.session.settings.model, attn_implementation="float64").double()
        self.probabilities = model(self.ids, use_cache=False).logits[0, self.first :].softmax(-1)
        # Each becomes [steps, layers, heads, ...].
        self.scores, self.queries, self.weights = (
            torch.stack(each).permute(2, 0, 1, 3) for each in (self.scores, self.queries, self.weights)
        )

    def picks(self, index):
        return self.scores[index, ..., : self.length].topk(N).indices

    def metrics(self, index):
        weights, picks = self.weights[index], self.picks(index)
        among = weights.gather(-1, picks)
        among, in_text = among / among.sum(-1, keepdim=True), among * (picks >= self.text_start)
        repeated = (picks[..., None] == self.picks(index - 1)[..., None, :]).any(-1)
        return {
            "text": weights[..., self.text_start : self.length].sum(-1),
            "sink": weights[..., : self.text_start].sum(-1),
            "tail": torch.zeros(LAYERS, HEADS).double(),
            "entropy": -(among * among.log2()).sum(-1),
            "distance": ((in_text * (self.first + index - picks)).sum(-1) / in_text.sum(-1)).log2(),
            "new": 1 - repeated.double().mean(-1) if index else torch.full((LAYERS, HEADS), math.nan).double(),
        }


def close(found, expected, tolerance=1e-3):
    torch.testing.assert_close(found.double(), expected.double(), rtol=tolerance, atol=tolerance, equal_nan=True)


@pytest.mark.parametrize("retriever", ["full", "stream", "topk"])
def test_all_that_a_step_carries_is_what_float64_attention_gives(retriever, device, settings_for):
    options = {"n_retrieved": N, "max_new_tokens": STEPS, "system": SYSTEM, "resident_tokens": 30}
    driven = Driven(settings_for(device=str(device), retriever=retriever, record_indices=True, **options))
    steps = steps_of(driven)
    exact = Exact(driven, steps, N if retriever == "topk" else None)
    for index, step in enumerate(steps):
        found = metrics_of(step)
        close(found.pop("kept"), torch.full((LAYERS, HEADS), math.nan if retriever == "topk" else 1.0))
        torch.testing.assert_close(found, exact.metrics(index), rtol=1e-3, atol=1e-3, equal_nan=True)

        strongest = exact.weights[index, ..., exact.text_start : exact.length].topk(8)
        codes, wanted = array(step.weights, "u1"), (-16 * strongest.values.log2()).clamp(max=NO_WEIGHT)
        assert (codes - wanted).abs().max() < 0.51
        assert torch.equal(array(step.positions, "<i4"), (strongest.indices + exact.text_start).int() * (codes < 255))

        positions = array(step.indices.positions, "<i4").long()
        assert torch.equal(positions.sort().values, exact.picks(index).sort().values)
        close(array(step.indices.scores, "<f4"), exact.scores[index].gather(-1, positions))
        close(array(step.indices.queries, "<f4"), exact.queries[index])


def test_the_shares_under_full_are_those_of_transformers_own_eager_attention(device, settings_for):
    driven = Driven(settings_for(device=str(device), max_new_tokens=2, record="anywhere"))
    cache, (_, step) = driven.session.cache, steps_of(driven)
    ids = torch.tensor([driven.ids("Why?") + driven.session.conversation.last.tokens[:1]])
    model = stock(driven.session.settings.model, attn_implementation="eager")
    weights = torch.cat(model(ids, output_attentions=True).attentions)[:, :, -1]
    close(metrics_of(step)["text"], weights[..., driven.text_start : cache.context.length].sum(-1))
    close(metrics_of(step)["sink"], weights[..., : driven.text_start].sum(-1))
    assert step.indices is None


def test_a_learned_sink_counts_among_the_sinks_share(device, settings_for):
    driven = Driven(settings_for("gpt-oss", device=str(device), max_new_tokens=2, record="anywhere"))
    cache, (_, step) = driven.session.cache, steps_of(driven)
    ids = torch.tensor([driven.ids("Why?") + driven.session.conversation.last.tokens[:1]])
    weights = stock(driven.session.settings.model)(ids, output_attentions=True).attentions[1][:, :, -1]
    learned = 1 - weights.sum(-1)  # transformers leaves its column out
    assert learned.max() > 0.1
    shares = dict(zip(METRICS, torch.tensor(np.frombuffer(step.metrics, "<f2")).view(-1, 1, HEADS), strict=True))
    close(shares["text"], weights[..., driven.text_start : cache.context.length].sum(-1))
    close(shares["sink"], weights[..., : driven.text_start].sum(-1) + learned)


def test_probabilities_are_those_before_temperature_and_top_p(device, settings_for):
    driven = Driven(settings_for(length=100, device=str(device), temperature=3.0, top_p=0.9, seed=0, record="x"))
    steps = steps_of(driven)
    spell = driven.session.cache.template.spell
    for step, shares in zip(steps, Exact(driven, steps).probabilities, strict=True):
        assert step.probability == pytest.approx(float(shares[step.token]), rel=2e-3)
        assert [each.text for each in step.alternatives] == list(map(spell, shares.topk(5).indices.tolist()))
        assert [each.probability for each in step.alternatives] == pytest.approx(shares.topk(5).values, rel=2e-3)
    assert any(step.probability < step.alternatives[-1].probability for step in steps)
    assert (spell(1), spell(300)) == ("<|im_end|>", " 300")


@pytest.mark.parametrize("retriever", ["topk+tailm", "native+tailm", "native+q8+tailm"])
def test_kept_and_tail_follow_the_tail_s_formula_and_a_head_without_one_says_so(retriever, device, settings_for):
    """In the first layer, whose queries no retriever can change."""
    from kvtui.messages import BuildTail
    from kvtui.session.tail_build import build_tail

    settings = settings_for(device=str(device), n_retrieved=N, max_new_tokens=3, record_indices=True)
    driven, wanted = Driven(settings), replace(settings, retriever=retriever)
    cache = driven.session.cache
    build_tail(cache, wanted, BuildTail(gate=False), driven.job)
    build = cache.pool.tails.load(wanted)
    cache.pool.keep_tail(wanted, build._replace(summary=replace(build.summary, gated=True, strength=[[1, 0], [1, 1]])))
    driven.session.configure(wanted, driven.job)
    steps = steps_of(driven)
    exact, scale = Exact(driven, steps), cache.model.shape.scale
    keys = torch.cat([span.keys[0] for span in cache.context.spans(0)]).cpu().double()
    for index, step in enumerate(steps):
        picks, scores = array(step.indices.positions, "<i4")[0, :2].long(), exact.scores[index, 0, :2]
        read = torch.zeros(2, exact.length, dtype=torch.bool).scatter_(-1, picks, True)
        if "q8" in retriever:  # n keys of the middle, and beside them the ends that beat the weakest
            read = scores[:, : exact.length] >= scores[:, 4 : exact.length - 64].topk(N).values[:, -1:]
        read_scores = scores[:, : exact.length].masked_fill(~read, math.nan)
        of_all = exact.queries[index, 0, :2] @ keys.T * scale
        mean, variance, weakest = of_all.mean(-1), of_all.var(-1, correction=0), read_scores.nan_to_num(99).amin(-1)
        below = torch.special.ndtr((weakest - mean - variance) / variance.sqrt())
        tail = (build.fitted[0].log_mass[:2].cpu() + mean + variance / 2).exp() * below
        context, found = tail + read_scores.exp().nansum(-1), metrics_of(step)
        tolerance = 1e-2 if "q8" in retriever else 2e-3
        close(found["kept"][0, :2], scores.gather(-1, picks).exp().sum(-1) / context, tolerance)
        close(found["tail"][0, :2], tail / (context + scores[:, exact.length :].exp().sum(-1)), tolerance)
        assert found["tail"][0, :2].max() > 3 * tolerance
        assert found["kept"].isnan().tolist() == [[False, False, True, True], [False] * 4]
        assert found["tail"][0, 2:].tolist() == [0, 0]


@pytest.mark.parametrize("retriever", ["native+tailq", "native+q8+tailq"])
def test_the_quantised_tail_s_share_is_that_of_the_keys_that_were_not_read(retriever, device, settings_for):
    """In the first layer. The scan may misjudge a few keys whose shares are near the tolerance."""
    options = {"retriever": retriever, "tolerance": 0.002, "n_retrieved": N, "max_new_tokens": 3, "record": "x"}
    driven = Driven(settings_for(device=str(device), **options))
    steps = steps_of(driven)
    exact = Exact(driven, steps)
    for step, weights in zip(steps, exact.weights[:, 0, :, : exact.length], strict=True):
        found, middle = {name: grid[0] for name, grid in metrics_of(step).items()}, weights[:, 4:-64]
        is_unread = (middle <= 0.002) & (middle < middle.topk(N).values[:, -1:])
        close(found["tail"], (middle * is_unread).sum(-1), 0.015)
        close(found["kept"], weights.topk(N).values.sum(-1) / weights.sum(-1), 0.015)
        close(found["text"] + found["sink"] + found["tail"], weights.sum(-1), 0.015)
        assert found["tail"].max() > 0.05


def test_what_is_new_survives_a_change_of_retriever_and_of_the_live_buffers(device, settings_for, monkeypatch):
    """On CUDA each of them captures the step again, with trial runs."""
    monkeypatch.setattr(backend_for(device), "min_live_capacity", 8)
    settings = settings_for(device=str(device), retriever="topk", n_retrieved=N, max_new_tokens=16, record_indices=True)
    changes, calls = {4: {"retriever": "full"}, 6: {"retriever": "window"}, 8: {}, 12: {"n_retrieved": 9}}, []

    def change():
        calls.append(driven.session.conversation.sequence.capacity)
        if (step := len(calls) - 1) in changes:
            driven.session.configure(replace(settings, **changes[step]), driven.job)

    driven = Driven(settings, change)
    steps = steps_of(driven)
    assert calls[3] < calls[-1]
    picks = [array(step.indices.positions, "<i4") for step in steps]
    for index, step in enumerate(steps):
        expected = 1 - (picks[index][..., None] == picks[index - 1][..., None, :]).any(-1).double().mean(-1)
        close(metrics_of(step)["new"], expected * (math.nan if index in (0, 12) else 1))


def test_steps_are_bare_and_exact_retrievers_select_nothing_until_someone_watches(device, settings_for, monkeypatch):
    driven = Driven(settings_for(device=str(device), max_new_tokens=4))
    with monkeypatch.context() as patch:
        patch.delattr(driven.session.cache.residency.kernels, "tracker")
        bare = steps_of(driven)
    assert {(step.probability, step.metrics, step.positions, step.indices) for step in bare} == {(None, b"", b"", None)}
    driven.session.watching = True
    watched = steps_of(driven)
    assert [step.token for step in watched] == [step.token for step in bare]
    assert [len(event.steps) for event in driven.of(Tokens)] == [1] * 4
    assert {(len(step.positions), step.indices) for step in watched} == {(LAYERS * HEADS * 8 * 4, None)}


@pytest.mark.parametrize(("retriever", "n", "length"), [("window", 3, 600), ("native", 128, 2), ("stream+q8", 128, 2)])
def test_too_few_picks_in_the_text_leave_empty_slots(retriever, n, length, device, settings_for):
    options = {"retriever": retriever, "n_retrieved": n, "max_new_tokens": 2, "record": "x"}
    driven = Driven(settings_for(length=length, device=str(device), **options))
    step, in_text = steps_of(driven)[-1], 0 if retriever == "window" else length
    codes, positions = array(step.weights, "u1"), array(step.positions, "<i4")
    assert (codes[..., in_text:] == NO_WEIGHT).all() and not positions[..., in_text:].any()
    assert (positions[codes < NO_WEIGHT] >= driven.text_start).all()
    assert metrics_of(step)["distance"].isnan().all() == (in_text == 0)
    assert (metrics_of(step)["kept"] == 1).all() == (in_text > 0)
