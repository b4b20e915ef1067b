"""On a CPU, a token's logits are the same to the bit whatever shares its pass, and are those of stock transformers."""

import numba
import pytest
import torch

from kvtui.backends.pass_table import PASS_TOKENS
from kvtui.engine.batch import Batch, BatchEntry
from kvtui.engine.watching import WatchOptions
from kvtui.job import Job
from tests.tiny import Driven, stock

TAILQ = {"retriever": "native+tailq", "n_retrieved": 8}
CASES = [
    ("granite", TAILQ | {"dtype": "bfloat16"}),
    ("smollm2", TAILQ),
    ("qwen3", TAILQ | {"dtype": "float16", "weights": "int4"}),
    ("llama", {"retriever": "stream", "resident_tokens": 256}),
    ("qwen3.5", {}),
    ("qwen3.5-moe", TAILQ | {"dtype": "bfloat16"}),
    ("qwen3-moe", {}),
    ("gemma3", {}),
    ("gemma4", {}),
    ("gpt-oss", {}),
]
# Each round: for each sequence, how many of its tokens are right, and how many wrong drafts follow them.
ROUNDS = [[(1, 3), (3, 0), (2, 4)], [(6, 2), (1, 0), (7, 0)], [(1, 15), None, None], [(2, 0), (6, 1), (1, 0)]]


@pytest.mark.parametrize(("architecture", "changes"), CASES, ids=[name for name, _ in CASES])
def test_drafts_other_sequences_and_threads_change_no_bit(architecture, changes, settings_for, monkeypatch):
    driven = Driven(settings_for(architecture, length=700, **changes))
    cache, prompt = driven.session.cache, driven.ids("Why?")
    runner, retriever = cache.runner, cache.pool.get(driven.session.settings, driven.job)
    assert runner.pass_tokens(retriever) == PASS_TOKENS
    texts = torch.randint(5, 250, (3, 10), generator=torch.Generator().manual_seed(0)).tolist()

    def begin(number):
        sequence = cache.new_sequence()
        runner.read(sequence, prompt[cache.context.length :] + [7] * number, retriever, driven.job)
        return sequence

    def step(sequence, token):
        sequence.tokens.append(token)
        return runner.run(Batch([BatchEntry(sequence, retriever, Job())]))[0].logits.clone()

    alone = [
        torch.stack([step(each, token) for token in text])
        for each, text in zip(map(begin, range(3)), texts, strict=True)
    ]
    sequences, found = [begin(number) for number in range(3)], [[], [], []]
    monkeypatch.setattr(numba, "get_num_threads", lambda: 5)
    for shares in ROUNDS:
        taking, entries = [(at, *share) for at, share in enumerate(shares) if share], []
        for at, right, wrong in taking:
            sequences[at].tokens += texts[at][len(found[at]) :][:right] + [3] * wrong
            watch = WatchOptions(8) if at == 1 else None
            entries.append(BatchEntry(sequences[at], retriever, Job(), watch, keep=right + wrong))
        for (at, right, wrong), output in zip(taking, runner.run(Batch(entries)), strict=True):
            found[at] += output.kept_logits[:right].clone()
            sequences[at].reject(wrong)
    torch.testing.assert_close([torch.stack(each) for each in found], alone, atol=0, rtol=0)
    if changes.get("retriever") != TAILQ["retriever"]:
        expected = stock(driven.session.settings.model)(torch.tensor([prompt + texts[0]])).logits[0, -10:]
        assert (alone[0] - expected).norm() < 1e-4 * expected.norm()
