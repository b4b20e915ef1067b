"""Several sequences in one forward pass, and the slots and prepared steps that let them share a runner."""

import weakref

import pytest
import torch

from kvtui.backends.partial import empty_partial
from kvtui.engine.batch import Batch, BatchEntry
from kvtui.engine.decode import sample_next
from kvtui.engine.watching import WatchOptions
from tests.tiny import CPU_ONLY, SUPPORTED, VOCABULARY, Driven, stock

NATIVE = {"retriever": "native+tailq", "dtype": "float16", "n_retrieved": 8}  # compiled on a CPU
FAMILIES = [name for name in SUPPORTED | CPU_ONLY if not name.endswith("vision") or name in CPU_ONLY]
ROUNDS = [(5, 1, 30), (1, 1, 1), (2, 70, 1), (1, 1, 1)]  # tokens of each sequence: past a window, and past a chunk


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

    def rounds(self, run):
        """Each sequence's logits after every token of `ROUNDS`."""
        entries, logits = [self.new() for _ in range(3)], [[], [], []]
        for index, counts in enumerate(ROUNDS):
            for seed, (entry, count) in enumerate(zip(entries, counts, strict=True)):
                entry.sequence.tokens.extend(noise(count, 3 * index + seed))
            outputs = run(Batch([entry._replace(keep=entry.sequence.pending) for entry in entries]))
            for found, output in zip(logits, outputs, strict=True):
                found.append(output.kept_logits.cpu().clone())
        return [entry.sequence.tokens for entry in entries], [torch.cat(each) for each in logits]

    def decode(self, entries, count, run):
        """For each entry and step, the logits and all of the summary."""
        found = [[] for _ in entries]
        for _ in range(count):
            for steps, entry, output in zip(found, entries, run(Batch(entries)), strict=True):
                logits, summary = output.logits.clone(), sample_next(entry, output).summary
                steps.append(
                    [logits, *(each.clone() for each in ((*summary[:-1], *summary.indices) if summary else ()))]
                )
        return found


@pytest.mark.parametrize("architecture", FAMILIES)
def test_sequences_in_one_pass_give_what_they_give_alone_and_what_stock_does(architecture, device, settings_for):
    if device.type == "cuda" and architecture in CPU_ONLY:
        pytest.skip("its heads are too wide for CUDA")
    made = Entries(settings := settings_for(architecture, length=60, device=str(device)))
    (tokens, together), (_, alone) = made.rounds(made.runner.execute), made.rounds(made.runner.run)
    model, context = stock(settings.model), made.cache.text.ids.tolist()
    for ids, joint, own in zip(tokens, together, alone, strict=True):
        expected = model(torch.tensor([context + ids]), use_cache=False).logits[0, len(context) :]
        assert relative(joint, own) < (1e-3 if device.type == "cuda" else 1e-4)
        assert relative(joint, expected) < 2e-3


def test_a_pass_runs_the_model_once_and_a_shared_retriever_once_a_layer(device, settings_for, monkeypatch):
    made = Entries(settings_for(length=60, device=str(device)))
    passes, queries, attend = [], [], made.retriever.attend
    monkeypatch.setattr(made.retriever, "attend", lambda at, query: queries.append(query.shape[1]) or attend(at, query))
    made.runner.model.module.register_forward_pre_hook(lambda _, given: passes.append(given[0].shape[1]))
    entries = [made.new(noise(4, 0)), made.new(noise(1, 1)), made.new(noise(6, 2), keep=2)]
    outputs = made.runner.execute(Batch(entries))
    assert (passes, queries) == ([11], [11, 11])
    for entry, output in zip(entries, outputs, strict=True):
        [alone] = made.runner.run(Batch([made.new(entry.sequence.tokens, keep=entry.keep)]))
        torch.testing.assert_close(output.kept_logits, alone.kept_logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize("retriever", ["full", "topk"])
def test_each_watched_entry_of_a_pass_reports_its_own_attention(retriever, device, settings_for):
    made = Entries(settings_for(length=60, device=str(device), retriever=retriever, n_retrieved=8))

    def metrics(run):
        entries = [made.new(noise(3 + seed, seed), watch=WatchOptions(8)) for seed in range(2)]
        return [[step[4] for step in steps] for steps in made.decode(entries, 3, run)]

    torch.testing.assert_close(
        metrics(made.runner.execute), metrics(made.runner.run), atol=1e-3, rtol=1e-3, equal_nan=True
    )


@pytest.mark.parametrize("architecture", ["llama", "qwen3.5", "granite-h", "gpt-oss"])
def test_a_batch_changes_no_bit_and_a_new_sequence_prepares_nothing(architecture, device, settings_for, monkeypatch):
    made = Entries(settings_for(architecture, length=300, device=str(device), **NATIVE))

    def new(seed):
        return made.new(noise(20 + seed, seed), watch=WatchOptions(8, indices=True))

    alone = [made.decode([new(seed)], 6, made.runner.run)[0] for seed in range(3)]
    monkeypatch.setattr(made.runner, "_build", lambda *_: pytest.fail("a step was prepared again"))
    together = made.decode([new(seed) for seed in range(3)], 6, made.runner.run)
    torch.testing.assert_close(together, alone, atol=0, rtol=0, equal_nan=True)


def test_a_slot_grows_alone_and_is_freed_with_its_sequence(device, settings_for, monkeypatch):
    made = Entries(settings_for(length=300, device=str(device), **NATIVE))
    monkeypatch.setattr(made.runner.model.backend, "min_live_capacity", 16)
    alone = [made.decode([made.new(noise(count, 0))], 6, made.runner.run)[0] for count in (3, 62)]
    short, long = (made.new(noise(count, 0)) for count in (3, 62))
    torch.testing.assert_close(made.decode([short, long], 6, made.runner.run), alone, atol=0, rtol=0)
    assert (short.sequence.capacity, long.sequence.capacity) == (16, 128)
    keys = weakref.ref(long.sequence.slot.full[0].kv.keys)
    del long
    assert keys() is None


def test_a_hybrid_decodes_from_its_very_first_token(device, settings_for):
    made = Entries(settings := settings_for("qwen3.5", length=60, device=str(device)))
    sequence, ids, found = made.runner.new_sequence(), noise(4, 0), []
    made.retriever.attend = lambda layer, query: empty_partial(query)
    made.retriever.layout_version += 1
    for token in ids:
        sequence.tokens.append(token)
        found.append(made.runner.run(Batch([made.new()._replace(sequence=sequence)]))[0].logits.cpu().clone())
    assert relative(torch.stack(found), stock(settings.model)(torch.tensor([ids])).logits[0]) < 2e-3


@pytest.mark.parametrize("architecture", ["llama", "qwen3.5", "gpt-oss"])
def test_rejected_drafts_leave_no_trace(architecture, device, settings_for):
    made = Entries(settings_for(architecture, length=300, device=str(device), **NATIVE))
    plain, drafted, ids = made.new(noise(5, 0)), made.new(noise(5, 0), hidden=True), noise(4, 1)
    expected = []
    for token in ids:
        expected.append(made.runner.run(Batch([plain]))[0].logits.clone())
        plain.sequence.tokens.append(token)
    drafted.sequence.tokens += [*ids[:2], 7, 8]
    [first] = made.runner.run(Batch([drafted._replace(keep=5)]))
    assert torch.equal(first.kept_logits[:3], torch.stack(expected[:3])) and len(first.hidden) == 9
    drafted.sequence.reject(2)
    drafted.sequence.tokens.append(ids[2])
    assert torch.equal(made.runner.run(Batch([drafted]))[0].logits, expected[3])
