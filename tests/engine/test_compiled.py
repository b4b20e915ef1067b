"""A CPU's step as one compiled call, against the general path and stock transformers."""

import os

import numba
import pytest
import torch
import transformers as hf

from kvtui.backends.cpu import attention
from kvtui.engine.batch import Batch, BatchEntry
from kvtui.engine.decode import sample_next
from kvtui.engine.watching import WatchOptions
from kvtui.job import Job
from kvtui.messages import Status
from tests.tiny import BASE, GRANITE, Driven, stock

NATIVE = {"retriever": "native+tailq", "dtype": "float16"}


def steps(driven, tokens, earlier=(), **options):
    """The logits and the summary after each token, one step each."""
    cache, logits, summaries = driven.session.cache, [], []
    sequence, retriever = cache.new_sequence(), cache.pool.get(driven.session.settings, driven.job)
    cache.runner.read(sequence, list(earlier), retriever, driven.job)
    sequence.tokens.append(0)
    entry = BatchEntry(sequence, retriever, Job(), **options)
    for token in tokens:
        sequence.tokens[-1] = token
        [output] = cache.runner.run(Batch([entry]))
        logits.append(output.logits.clone())
        summary = sample_next(entry, output).summary
        summaries.append(summary and [each.clone() for each in (*summary[:-1], *summary.indices)])
    return torch.stack(logits), summaries


def is_one_call(driven):
    return {"one call a step": True, "layer by layer": False}[driven.of(Status)[-1].kernel.rpartition(", ")[2]]


def refuse(*_, **__):
    raise AssertionError("the step went through the model's own forward pass")


@pytest.mark.parametrize("architecture", ["granite3.3", "qwen2.5", "qwen3", "phi4", "smollm3"])
def test_it_gives_the_logits_of_stock_transformers(architecture, settings_for, monkeypatch):
    driven = Driven(settings_for(architecture, length=120, **NATIVE))  # so short that every key is a candidate
    ids, start = driven.ids("Why?"), driven.session.cache.context.length
    monkeypatch.setattr(driven.session.cache.model.module, "forward", refuse)
    found = steps(driven, ids[start:])[0]
    expected = stock(driven.session.settings.model)(torch.tensor([ids]), logits_to_keep=len(found)).logits[0]
    assert is_one_call(driven) and (found - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize(
    ("architecture", "changes"), [("granite", {"weights": "int4"}), ("smollm2", {"retriever": "native"})]
)
def test_it_gives_the_general_paths_logits_and_digest_to_the_bit(architecture, changes, settings_for, monkeypatch):
    """On any number of threads, and while the live tokens outgrow their buffers and their first part."""
    driven = Driven(settings_for(architecture, length=1200, n_retrieved=8, **NATIVE | changes))
    tokens, earlier, watch = range(40, 46), [7, 9] * (attention._PART // 2 - 1), WatchOptions(8, indices=True)
    assert is_one_call(driven)
    unwatched, watched = steps(driven, tokens, earlier)[0], steps(driven, tokens, earlier, watch=watch)
    monkeypatch.delattr(driven.session.cache.model.module, "kvtui_plain")
    monkeypatch.setattr(numba, "get_num_threads", lambda: os.cpu_count() + 3)  # more shares than there are threads
    general = steps(driven, tokens, earlier, watch=watch)
    torch.testing.assert_close((unwatched, watched), (general[0], general), atol=0, rtol=0, equal_nan=True)


def test_full_is_not_compiled_and_names_only_its_kernel(settings_for):
    driven = Driven(settings_for("llama", 300, n_retrieved=8, **NATIVE | {"retriever": "full"}))
    cache = driven.session.cache
    full = cache.pool.get(driven.session.settings, driven.job)
    assert not cache.runner.compiles(full)
    assert driven.of(Status)[-1].kernel == full.info.kernel


@pytest.mark.parametrize(
    ("architecture", "retriever"),
    [("llama", "native+tailq+q8"), ("qwen3-moe", "native"), ("ministral", "native")],
)
def test_other_retrievers_and_architectures_go_layer_by_layer(architecture, retriever, settings_for):
    assert not is_one_call(Driven(settings_for(architecture, 300, n_retrieved=8, **NATIVE | {"retriever": retriever})))


def test_a_model_that_does_more_around_its_layers_goes_layer_by_layer(settings_for, tiny, tmp_path):
    config = hf.LlamaConfig(**BASE, logits_scaling=GRANITE["logits_scaling"])  # which Llama's own code ignores
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "model")
    hf.AutoTokenizer.from_pretrained(tiny["llama"]).save_pretrained(tmp_path / "model")
    assert not is_one_call(Driven(settings_for(length=40, model=str(tmp_path / "model"), **NATIVE)))
