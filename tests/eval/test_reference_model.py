"""`eval --reference-model` against stock transformers on both checkpoints."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import kvtui
from kvtui.errors import KvtuiError
from kvtui.job import Job
from kvtui.session.session import Session


def evaluate(settings, model, reference, **more):
    usual = {name: getattr(settings, name) for name in ("dataset", "cache_dir", "device", "dtype", "retriever")}
    return kvtui.evaluate(model=model, reference_model=reference, **usual, **more)


def test_the_kl_between_two_checkpoints_is_that_of_transformers(settings_for, tmp_path):
    settings, text = settings_for(length=200), tmp_path / "more.txt"
    rounded = shutil.copytree(settings.model, tmp_path / "rounded")
    weights = load_file(rounded / "model.safetensors")
    coarse = {name: each.to(torch.float8_e4m3fn).to(each.dtype) for name, each in weights.items()}
    save_file(coarse, rounded / "model.safetensors", {"format": "pt"})
    text.write_text("and so on, for a few more tokens")
    (found,) = evaluate(settings, rounded, settings.model, continuation=text.read_text())

    plan = Session().make_plan(settings, Job())
    ids = torch.tensor([plan.text.ids.tolist() + plan.config.template.encode(text.read_text())[0]])
    models = (AutoModelForCausalLM.from_pretrained(each, dtype=torch.float32) for each in (settings.model, rounded))
    log_p, log_q = (model(ids).logits[0, plan.length : -1].double().log_softmax(-1) for model in models)
    expected = (log_p.exp() * (log_p - log_q)).sum(-1)
    assert (found["model"], found["reference_model"]) == (str(rounded), settings.model)
    assert found["scored_tokens"] == len(expected)
    assert found["kl"]["mean"] == pytest.approx(float(expected.mean()), rel=1e-3)
    assert found["kl"]["mean"] > 100 * found["noise_floor"]


def test_another_vocabulary_is_refused_before_any_prefill(settings_for, tmp_path):
    settings = settings_for()
    other = shutil.copytree(settings.model, tmp_path / "other")
    config = json.loads((other / "config.json").read_text())
    (other / "config.json").write_text(json.dumps(config | {"vocab_size": config["vocab_size"] + 64}))
    with pytest.raises(KvtuiError, match="different vocabularies"):
        evaluate(settings, settings.model, other)
    assert not list(tmp_path.glob("cache/**/*.safetensors"))
