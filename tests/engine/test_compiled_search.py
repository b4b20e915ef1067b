"""The compiled step against stock transformers, over a context so long that its search must leave most keys out."""

import pytest
import torch

from kvtui.engine.batch import Batch, BatchEntry
from kvtui.engine.watching import WatchOptions
from kvtui.job import Job
from tests.tiny import Driven, stock


def run_steps(driven, tokens):
    """Each token's logits, and its picks [layers, heads, n]."""
    cache, logits, picks = driven.session.cache, [], []
    sequence, retriever = cache.new_sequence(), cache.pool.get(driven.session.settings, driven.job)
    assert cache.runner.compiles(retriever)
    entry = BatchEntry(sequence, retriever, Job(), watch=WatchOptions(8))
    for token in tokens:
        sequence.tokens.append(token)
        [output] = cache.runner.run(Batch([entry]))
        logits.append(output.logits.clone())
        picks.append(output.picks[0].clone())
    return torch.stack(logits), torch.stack(picks)


def stock_logits(folder, ids, start, picks=None):
    """Of the tokens from `start` on. With picks [tokens, layers, heads, n], they see no other key of the context."""
    model = stock(folder)
    for number, layer in enumerate(model.model.layers if picks is not None else ()):
        seen = torch.ones(picks.shape[2], len(ids), len(ids), dtype=torch.bool).tril()
        seen[:, start:, :start] = False
        seen[:, start:].scatter_(-1, picks[:, number].transpose(0, 1), True)
        layer.self_attn.register_forward_pre_hook(
            lambda _, given, named, seen=seen: (given, named | {"attention_mask": seen[None]}), with_kwargs=True
        )
    return model(torch.tensor([ids]), logits_to_keep=len(ids) - start).logits[0]


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize("architecture", ["granite3.3", "qwen3"])
def test_native_gives_stock_logits_over_the_keys_that_it_picked(architecture, settings_for):
    driven = Driven(settings_for(architecture, length=1200, retriever="native", n_retrieved=8, dtype="float16"))
    ids, start, folder = driven.ids("Why?"), driven.session.cache.context.length, driven.session.settings.model
    found, picks = run_steps(driven, ids[start:])
    assert error(found, stock_logits(folder, ids, start, picks)) < 0.005
    assert error(found, stock_logits(folder, ids, start)) > 0.05  # so the keys that were left out do matter


@pytest.mark.parametrize("architecture", ["granite3.3", "qwen3"])
def test_the_tail_makes_up_for_the_keys_that_were_left_out(architecture, settings_for):
    driven = Driven(settings_for(architecture, length=1200, retriever="native+tailq", n_retrieved=8, dtype="float16"))
    ids, start, folder = driven.ids("Why?"), driven.session.cache.context.length, driven.session.settings.model
    found, picks = run_steps(driven, ids[start:])
    whole = stock_logits(folder, ids, start)
    assert error(found, whole) < error(stock_logits(folder, ids, start, picks), whole) / 10
