import pytest
import torch

from kvtui.backends.sketch import FIRST_KEYS, LAST_KEYS
from kvtui.bench.rows import count_rows
from kvtui.engine.synthetic import QUESTION
from kvtui.engine.watching import QueryRecorder
from kvtui.job import Job
from kvtui.session.session import Session


@pytest.mark.parametrize("length", [7500, 30_000])
@torch.inference_mode()
def test_a_synthetic_cache_reads_no_fewer_rows_than_a_real_one_and_bench_counts_them(settings_for, length):
    settings = settings_for(
        "qwen3.5", retriever="native+tailq", synthetic=True, context=length, max_new_tokens=49, tolerance=3e-4
    )
    session, job = Session(), Job()
    session.open(settings, job)
    session.ask(QUESTION, job, to_the_limit=True)
    cache, tokens = session.cache, session.conversation.sequence.tokens[:-1]
    retriever, shape = cache.pool.get(settings, job), cache.model.shape
    recorder, group, rows, new = QueryRecorder(len(shape.layers)), shape.heads // shape.kv_heads, [], []
    cache.runner.read(cache.new_sequence(), tokens, retriever, job, recorder)
    for layer in range(len(shape.layers)):
        query, live = recorder.layer(layer)
        keys = torch.cat([span.keys for span in cache.context.spans(layer)], 1).repeat_interleave(group, 0).float()
        scores = torch.cat([query[:, -48:] @ keys.mT * shape.scale, live.lse[:, -48:, None]], -1)
        is_read = scores.softmax(-1)[..., FIRST_KEYS : -LAST_KEYS - 1] > settings.tolerance
        rows.append(float(is_read.sum(-1).float().mean()))
        for heads in is_read.split(group):
            steps = [set(heads[:, step].nonzero()[:, 1].tolist()) for step in range(48)]
            new += [len(steps[step].difference(*steps[step - 16 : step])) for step in range(16, 48)]
    rows, new = sum(rows) / len(rows), sum(new) / len(new)
    assert 90 < rows < 140  # the default model reads 94 at 7.5K
    assert 7 < new / group < 21  # and its groups of four heads meet 28 new ones
    counted = count_rows(cache, retriever, tokens, 48, settings.tolerance, job)
    assert counted.new_rows == pytest.approx(new, rel=0.2)
    assert counted.rows_read == pytest.approx(rows + FIRST_KEYS + LAST_KEYS, rel=0.1)
