"""Several sequences in one forward pass, and the slots and prepared steps that let them share a runner."""

import weakref

import pytest
import torch

from kvtui.backends.partial import empty_partial
from kvtui.engine.batch import Batch, BatchEntry
from kvtui.engine.decode import sample_next
from kvtui.engine.watching import WatchOptions
from tests.tiny import SUPPORTED, VOCABULARY, WIDE_HEADS, Driven, stock

NATIVE = {"retriever": "native+tailq", "dtype": "float16", "n_retrieved": 8}  # compiled on a CPU
FAMILIES = [name for name in SUPPORTED | WIDE_HEADS if not name.endswith("vision") or name in WIDE_HEADS]
ROUNDS = [(5, 1, 14), (1, 1, 1), (2, 90, 16), (1, 1, 1)]  # tokens of each sequence: past a window, and past a chunk


def noise(count, seed):
    return torch.randint(3, VOCABULARY, [count], generator=torch.Generator().manual_seed(seed)).tolist()


def relative(found, expected):
    return float((found - expected).norm() / expected.norm())


class Entries:
    def __init__(self, settings):
        self.driven = Driven(settings)
        self.cache = self.driven.session.cache
        self.runner, self.retriever = self.cache.runner, self.cache.pool.get(settings, self.driven.job)

    def new(self, tokens=(), **options):
        sequence = self.cache.new_sequence()
        sequence.tokens += tokens
        return BatchEntry(sequence, self.retriever, self.driven.job, **options)

    def rounds(self):
        """Each sequence's tokens, and its logits after each round of `ROUNDS`."""
        entries, logits = [self.new() for _ in range(3)], [{}, {}, {}]
        for index, counts in enumerate(ROUNDS):
            for seed, (entry, count) in enumerate(zip(entries, counts, strict=True)):
                entry.sequence.tokens.extend(noise(count, 3 * index + seed))
            outputs = self.runner.run(Batch([entry._replace(keep=min(entry.sequence.pending, 4)) for entry in entries]))
            for found, entry, output in zip(logits, entries, outputs, strict=True):
                first = entry.sequence.computed - len(output.kept_logits)
                found.update(enumerate(output.kept_logits.cpu().clone(), first))
        return [entry.sequence.tokens for entry in entries], logits

    def decode(self, entries, count):
        """For each entry and step, the logits and all of the summary."""
        found = [[] for _ in entries]
        for _ in range(count):
            for steps, entry, output in zip(found, entries, self.runner.run(Batch(entries)), strict=True):
                logits, summary = output.logits.clone(), sample_next(entry, output).summary
                steps.append(
                    [logits, *(each.clone() for each in ((*summary[:-1], *summary.indices) if summary else ()))]
                )
        return found


@pytest.mark.parametrize("architecture", FAMILIES)
def test_sequences_in_one_step_give_what_stock_does(architecture, device, settings_for):
    made = Entries(settings := settings_for(architecture, length=60, device=str(device)))
    model, context = stock(settings.model), made.cache.text.ids.tolist()
    for ids, found in zip(*made.rounds(), strict=True):
        expected = model(torch.tensor([context + ids]), use_cache=False).logits[0, len(context) :]
        assert relative(torch.stack(list(found.values())), expected[list(found)]) < 2e-3


def test_a_pass_runs_the_model_once_and_a_shared_retriever_once_a_layer(device, settings_for, monkeypatch):
    made = Entries(settings_for(length=60, device=str(device)))
    passes, queries, attend = [], [], made.retriever.attend
    made.retriever.info = made.retriever.info._replace(capturable=False)
    monkeypatch.setattr(made.retriever, "attend", lambda *given: queries.append(given[1].shape[1]) or attend(*given))
    made.runner.model.module.register_forward_pre_hook(lambda _, given: passes.append(given[0].shape[1]))
    made.runner.run(Batch([made.new(noise(count, count), keep=min(count, 2)) for count in (4, 1, 12, 6, 3)]))
    assert (passes, queries) == ([14, 12], [14, 14, 12, 12])


@pytest.mark.parametrize("architecture", ["llama", "qwen3.5", "granite-h", "gpt-oss", "gemma4", "gemma4-vision"])
def test_a_batch_changes_no_bit_and_a_new_sequence_prepares_nothing(architecture, device, settings_for, monkeypatch):
    made = Entries(settings_for(architecture, length=300, device=str(device), **NATIVE))

    def new(seed):
        return made.new(noise(20 + seed, seed), watch=WatchOptions(8, indices=True))

    made.runner.prepare(new(0), every_size=True)
    alone = [made.decode([new(seed)], 6)[0] for seed in range(3)]
    monkeypatch.setattr(made.runner, "_build", lambda *_: pytest.fail("a step was prepared again"))
    together = made.decode([new(seed) for seed in range(3)], 6)
    torch.testing.assert_close(together, alone, atol=0, rtol=0, equal_nan=True)


def test_a_slot_grows_alone_and_is_freed_with_its_sequence(device, settings_for, monkeypatch):
    made = Entries(settings_for(length=300, device=str(device), **NATIVE))
    monkeypatch.setattr(made.runner.model.backend, "min_live_capacity", 16)
    alone = [made.decode([made.new(noise(count, 0))], 6)[0] for count in (3, 62)]
    short, long = (made.new(noise(count, 0)) for count in (3, 62))
    torch.testing.assert_close(made.decode([short, long], 6), alone, atol=0, rtol=0)
    assert (short.sequence.capacity, long.sequence.capacity) == (16, 128)
    keys = weakref.ref(long.sequence.slot.full[0].kv.keys)
    del long
    assert keys() is None


def test_a_hybrid_decodes_from_its_very_first_token(device, settings_for):
    made = Entries(settings := settings_for("qwen3.5", length=60, device=str(device)))
    sequence, ids, found = made.runner.new_sequence(), noise(4, 0), []
    made.retriever.attend = lambda layer, query, live: empty_partial(query)
    made.retriever.layout_version += 1
    for token in ids:
        sequence.tokens.append(token)
        found.append(made.runner.run(Batch([made.new()._replace(sequence=sequence)]))[0].logits.cpu().clone())
    assert relative(torch.stack(found), stock(settings.model)(torch.tensor([ids])).logits[0]) < 2e-3
