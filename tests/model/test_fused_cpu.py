"""The CPU's fused layer, by the token and by the chunk, against stock transformers in float32."""

import pytest
import torch
import transformers as hf

from kvtui.model.fused.cpu import PlainLayer
from tests.tiny import BASE, Driven, stock


def fused(driven):
    return [type(layer) is PlainLayer for layer in driven.session.cache.model.module.get_decoder().layers]


@pytest.mark.parametrize("architecture", ["granite", "smollm2", "qwen2.5", "qwen3", "phi4", "smollm3", "qwen3-moe"])
def test_steps_and_chunks_give_the_logits_of_stock_transformers(architecture, settings_for):
    driven = Driven(settings_for(architecture, length=40, dtype="float16"))
    assert fused(driven) == [True, True]
    cache, ids = driven.session.cache, driven.ids("Why?")
    sequence, full = cache.new_sequence(), cache.pool.get(driven.session.settings, driven.job)
    sequence.tokens += ids[cache.context.length :]
    found = [torch.cat([cache.runner.forward(sequence, 1, full.attend) for _ in sequence.tokens])]
    for count in (33, 70):  # the second is long enough to be rounded
        more = (ids * 2)[:count]
        ids, sequence.tokens = ids + more, sequence.tokens + more
        found.append(cache.runner.forward(sequence, count, full.attend, keep=count))
    expected = stock(driven.session.settings.model)(torch.tensor([ids]), logits_to_keep=len(sequence.tokens)).logits[0]
    for ours, theirs in zip(found, expected.split([len(each) for each in found]), strict=True):
        assert (ours - theirs).norm() < 0.01 * theirs.norm()


@pytest.mark.parametrize(
    ("config", "replaced"),
    [
        (lambda: hf.LlamaConfig(**BASE, hidden_act="gelu"), [False, False]),
        (lambda: hf.HeliumConfig(**BASE, head_dim=32), [False, False]),
        (lambda: hf.Ministral3Config(**BASE, head_dim=32), [False, False]),
    ],
    ids=["gelu", "neighbours rotated together", "queries scaled by position"],
)
def test_a_layer_that_differs_stays_as_it_is(config, replaced, settings_for, tiny, tmp_path):
    hf.AutoModelForCausalLM.from_config(config()).save_pretrained(tmp_path / "model")
    hf.AutoTokenizer.from_pretrained(tiny["llama"]).save_pretrained(tmp_path / "model")
    assert fused(Driven(settings_for(length=40, model=str(tmp_path / "model"), dtype="float16"))) == replaced
