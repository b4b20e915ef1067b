"""A token's logits, digest and hidden state are the same to the bit, whatever shares its decode pass."""

import random

import pytest
import torch

from kvtui.backends.kv import KV
from kvtui.engine.batch import Batch
from kvtui.engine.watching import WatchOptions
from kvtui.messages import Status
from tests.engine.test_batch import NATIVE, Entries, noise, relative
from tests.tiny import stock

WATCH = WatchOptions(8, indices=True)
PROMPTS = (3, 21, 1)


def on_host(output, at):
    tensors = output.kept_logits[at], output.hidden[at - len(output.kept_logits)], *(output.watched or [[]] * 16)[at]
    return [each.cpu().clone() for each in (*tensors, *([] if output.error_bars is None else [output.error_bars[at]]))]


def follow(made, entries, answers, drafts):
    """Force the answers. `drafts()` gives how many right and wrong drafts follow the next token."""
    found = [[] for _ in entries]
    while live := [index for index, steps in enumerate(found) if len(steps) <= len(answers[index])]:
        batch, wrong = [], []
        for index in live:
            done, (right, bad) = len(found[index]), drafts()
            guessed = answers[index][done : done + right]
            entries[index].sequence.tokens += answers[index][max(done - 1, 0) : done] + guessed + noise(bad, done)
            batch.append(entries[index]._replace(keep=1 + len(guessed) + bad))
            wrong.append(bad)
        for index, entry, output, bad in zip(live, batch, made.runner.run(Batch(batch)), wrong, strict=True):
            entry.sequence.reject(bad)
            found[index] += [on_host(output, at) for at in range(entry.keep - bad)]
            entry.sequence.last_picks = None if output.picks is None else output.picks[entry.keep - bad - 1]
    return found


def assert_invariant(made, watch, length=12):
    def new():
        return [made.new(noise(count, count), watch=watch, hidden=True) for count in PROMPTS]

    answers, singles, draw = [noise(length, 9 + seed) for seed in range(len(PROMPTS))], new(), random.Random(0)
    alone = [follow(made, [entry], [answer], lambda: (0, 0))[0] for entry, answer in zip(singles, answers, strict=True)]
    together = follow(made, shared := new(), answers, lambda: (draw.choice([0, 1, 2, 5]), draw.choice([0, 1, 3, 10])))
    torch.testing.assert_close(together, alone, atol=0, rtol=0, equal_nan=True)
    for one, other in zip(shared, singles, strict=True):
        torch.testing.assert_close(one.sequence.state(), other.sequence.state(), atol=0, rtol=0)
    return shared, together


@pytest.mark.parametrize(
    "architecture", ["llama", "qwen3.5", "qwen3.5-moe", "qwen3-moe", "gemma3", "gpt-oss", "granite-h"]
)
def test_drafts_and_batches_change_no_bit_and_give_what_stock_does(architecture, device, settings_for):
    made = Entries(settings := settings_for(architecture, length=60, device=str(device)))
    assert made.runner.pass_tokens(made.retriever) == (1 if architecture == "granite-h" else 16)
    model, context = stock(settings.model), made.cache.text.ids.tolist()
    for entry, steps in zip(*assert_invariant(made, None), strict=True):
        expected = model(torch.tensor([context + entry.sequence.tokens]), use_cache=False).logits[0, -len(steps) :]
        assert relative(torch.stack([step[0] for step in steps]), expected) < 2e-3


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("qwen3.5", {}),
        ("qwen3.5-moe", {"weights": "int4"}),
        ("gpt-oss", {}),
        ("llama", {"retriever": "native"}),
        ("llama", {"retriever": "native+q8+tailq"}),
        ("llama", {"retriever": "native+tailq+q8"}),
        ("llama", {"retriever": "full"}),
        ("llama", {"retriever": "stream", "resident_tokens": 100}),
        ("llama", {"retriever": "topk"}),
    ],
    ids=str,
)
def test_every_kept_token_is_watched_as_it_would_be_alone(architecture, changes, device, settings_for):
    assert_invariant(Entries(settings_for(architecture, length=600, device=str(device), **NATIVE | changes)), WATCH, 7)


def test_only_open_drafts_can_be_rejected(settings_for):
    made = Entries(settings_for("qwen3.5", length=60))
    made.runner.run(Batch([entry := made.new(noise(5, 0), keep=3)]))
    with pytest.raises(ValueError, match="only the last 2 are open"):
        entry.sequence.reject(3)
    entry.sequence.state()  # it now holds the drafts
    with pytest.raises(ValueError, match="only the last 0 are open"):
        entry.sequence.reject(1)
    assert (entry.sequence.computed, entry.sequence.tokens) == (5, noise(5, 0))


def test_the_status_says_when_a_pass_holds_one_token(settings_for):
    for retriever, is_said in (("full", False), ("topk", True)):
        made = Entries(settings_for(length=60, retriever=retriever))
        assert ("one token a pass" in made.driven.of(Status)[-1].kernel) == is_said


@pytest.mark.parametrize("position", [7, 24, 101])
def test_a_window_s_state_has_position_p_in_row_p_modulo_the_window(position, settings_for):
    """As stored caches have it, though the ring in use has spare rows."""
    cache = Entries(settings_for("gemma3", length=60)).cache.new_sequence().slot.attention[0]
    keys = torch.arange(1.0, position + 1)[None, :, None].expand(2, -1, 32)
    cache.attend(torch.ones(4, position, 32), KV(keys, keys), 1.0, 0, 0, None, None)
    state, expected = cache.state(position), torch.zeros(24)
    for at in range(position):
        expected[at % 24] = at + 1
    assert torch.equal(state["window.0"], expected[:, None].expand(2, 2, -1, 32))
    cache.ring.zero_()
    cache.restore(state, position)
    assert torch.equal(cache.state(position)["window.0"], state["window.0"])
