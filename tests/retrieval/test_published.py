"""Quest and SnapKV against their definitions, which are written out here with loops in float64."""

import io
import sys

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from kvtui.backends.partial import by_group
from kvtui.cli import run
from kvtui.eval import review
from kvtui.eval.fidelity import evaluate
from kvtui.retrieval import quest, snapkv
from tests.attention import assert_partial, random_context, random_query, retriever_for
from tests.tiny import Driven

pytestmark = pytest.mark.usefixtures("inference")
SIZES = [(1, 32), (27, 32), (33, 32), (320, 64), (500, 160), (500, 1), (500, 10)]  # keys, n


def quest_keeps(query, keys, observed, n, scale):
    if n >= len(keys):
        return list(range(len(keys)))
    *pages, last = (list(range(at, min(at + 16, len(keys)))) for at in range(0, len(keys), 16))
    kept = last[-n:]
    pages[1:] = sorted(
        pages[1:], key=lambda page: -np.maximum(query * keys[page].max(0), query * keys[page].min(0)).sum()
    )
    for page in pages:
        if len(kept) + len(page) <= n:
            kept += page
    return sorted(kept)


def snapkv_keeps(query, keys, observed, n, scale):
    n = min(n, len(keys))
    prefix = len(keys) - min(64, n // 2)
    weights = np.exp(scale * observed @ keys.T)
    votes = (weights / weights.sum(1, keepdims=True)).mean(0)[:prefix]
    ranked = sorted(range(prefix), key=lambda at: -votes[max(0, at - 2) : at + 3].sum())
    return sorted([*range(prefix, len(keys)), *ranked][:n])


@pytest.mark.parametrize(("length", "n"), SIZES)
@pytest.mark.parametrize(("name", "keeps"), [("quest", quest_keeps), ("snapkv", snapkv_keeps)])
def test_it_attends_to_the_keys_of_its_definition(name, keeps, length, n, device, tmp_path, monkeypatch):
    monkeypatch.setattr(snapkv, "_SCORES_AT_ONCE", 50_000)
    monkeypatch.setattr(quest, "DENSE_LAYERS", 0)
    context = random_context(tmp_path, length)
    retriever, query = retriever_for(name, context, device, n), random_query(context, device, 3)
    found, keys = retriever.attend(1, query), context.keys[1].double().numpy()
    observed = by_group(retriever._residency.context.queries(1), len(keys)).double().cpu().numpy()
    for head, token in np.ndindex(*query.shape[:2]):
        kv_head, row = head // (len(query) // len(keys)), query[head, token].double().cpu().numpy()
        expected = keeps(row, keys[kv_head], observed[kv_head], n, context.shape.scale)
        assert sorted(found.picks.positions[head, token].tolist()) == expected
        assert retriever.info.keys_read == len(expected)
    assert_partial(found, context.exact(1, query, found.picks.positions), 2e-5)


def test_quest_reads_all_of_the_first_two_layers_and_counts_those_rows(device, tmp_path):
    context = random_context(tmp_path, 500, layers=4)
    retriever, query = retriever_for("quest", context, device, 64), random_query(context, device, 2)
    for layer in range(4):
        found = retriever.attend(layer, query)
        assert found.picks.positions.shape == (8, 2, 52)  # three pages, and a last one of four keys
        assert_partial(found, context.exact(layer, query, None if layer < 2 else found.picks.positions), 2e-5)
    assert retriever.info.keys_read == (500 + 52) / 2


@pytest.mark.parametrize("question", ["Why?", "Why is that so? " * 6], ids=["one chunk", "two chunks"])
def test_snapkv_keeps_what_the_prompt_read_in_stock_transformers(question, device, settings_for):
    settings = settings_for(length=300, retriever="snapkv", n_retrieved=48, device=str(device))
    driven, picked = Driven(settings), {}
    cache = driven.session.cache
    prompt, length = cache.template.turn(question, True, False), cache.context.length

    def observe(layer, query, context, live):
        picked[layer] = context.picks and context.picks.positions[:, -1].sort().values.cpu()

    retriever = cache.pool.get(settings, driven.job)
    cache.answer_alone(cache.new_sequence(), prompt, retriever, 2, driven.job, observe)
    model = AutoModelForCausalLM.from_pretrained(settings.model, dtype=torch.float32, attn_implementation="eager")
    attentions = model(torch.tensor([cache.text.ids.tolist() + prompt]), output_attentions=True).attentions
    for layer, weights in enumerate(attentions):
        observed = weights[0, :, -min(64, len(prompt)) :, : length - 24].double().sum(1)
        for head, found in enumerate(picked[layer]):
            group = len(observed) // cache.model.shape.kv_heads
            votes = observed[head // group * group :][:group].sum(0)
            ranked = sorted(range(len(votes)), key=lambda at: -votes[max(0, at - 2) : at + 3].sum())
            assert found.tolist() == sorted([*ranked[:24], *range(length - 24, length)])


def test_eval_and_the_review_of_an_answer_see_the_snapkv_that_answered(settings_for):
    settings = settings_for(length=300, retriever="snapkv", n_retrieved=16, max_new_tokens=1)
    driven = Driven(settings)
    (first,) = evaluate(driven.session.cache, [settings], driven.job, prompts=["Why?", "Who was it?"])
    assert first.kl["max"] < 1e-8  # the prompt is read exactly, and it alone decides the first token
    settings = settings_for(length=300, retriever="snapkv", n_retrieved=16, max_new_tokens=6)
    driven, seen = Driven(settings), []
    driven.answer("Why?")
    conversation = driven.session.conversation
    last = conversation.last
    for logits in conversation.replay(conversation.fork_at(last.start), conversation.sequence.computed, driven.job):
        seen += logits.argmax(-1).tolist()
    assert seen == list(last.tokens)
    found = review.compare(conversation, settings, driven.job).kl
    assert found[0] < 1e-8 < min(found[1:])


@pytest.mark.parametrize(("name", "picks"), [("quest", 36), ("snapkv", 40)])
def test_a_run_is_recorded_and_analysed_even_with_fewer_than_n_picks(name, picks, settings_for, tmp_path, monkeypatch):
    monkeypatch.setattr(quest, "DENSE_LAYERS", 1)
    monkeypatch.setenv("KVTUI_CACHE", (settings := settings_for()).cache_dir)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Why?")))
    path, flags = str(tmp_path / "run.kvrec"), f"--context 292 --device cpu --dtype float32 -r {name} -n 40 -g 4"
    assert (
        run(["-m", settings.model, "-d", settings.dataset, *flags.split(), "--record-indices", "--record", path]) == 0
    )
    assert run(["export", path, "-o", str(tmp_path / "run.npz")]) == 0
    with np.load(tmp_path / "run.npz") as arrays:
        assert ((arrays["all_positions"] >= 0).sum(-1) == picks).all()
    assert run(["analyze", path]) == 0
