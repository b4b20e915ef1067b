"""MTP drafts against the head's formula in stock transformers' layers, from safetensors and from GGUF."""

import copy
import random

import gguf
import numpy as np
import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from kvtui.backends.backend import CPU
from kvtui.backends.weight_quant import FORMATS, pack_rows
from kvtui.engine.batch import Batch, BatchEntry
from kvtui.engine.drafts import drafter, mtp
from kvtui.errors import UsageError
from kvtui.messages import Answered, NewConversation, Undo
from kvtui.model.linear import PackedLinear, quantise
from kvtui.model.loading.gguf.blocks import stored_tensor
from kvtui.model.loading.gguf.header import read_files
from kvtui.model.loading.random_models import byte_tokenizer
from tests import tiny_gguf
from tests.tiny import VOCABULARY, Driven

GGUF_NAMES = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
}


class Stock:
    """A tiny model whose MTP layer is a copy of a layer with other weights."""

    def __init__(self, architecture):
        self.model = tiny_gguf.tiny_model(architecture)
        self.config, decoder = self.model.config, self.model.model
        width, self.layer = self.config.hidden_size, copy.deepcopy(decoder.layers[-1])
        for weight in self.layer.parameters():
            weight.copy_(weight.flatten()[torch.randperm(weight.numel())].view_as(weight))
        self.own = {name: 0.3 * torch.randn(width) for name in GGUF_NAMES} | {
            "fc": 0.05 * torch.randn(width, 2 * width)
        }

    def save(self, folder):
        self.model.save_pretrained(folder)
        byte_tokenizer(VOCABULARY).save_pretrained(folder)
        head = {f"mtp.layers.0.{name}": each for name, each in self.layer.state_dict().items()}
        head |= {f"mtp.{name}.weight": each for name, each in self.own.items()}
        save_file(load_file(folder / "model.safetensors") | head, folder / "model.safetensors", {"format": "pt"})
        return folder

    def save_gguf(self, folder):
        longer, layers = copy.deepcopy(self.model), self.config.num_hidden_layers
        longer.model.layers.append(self.layer)
        longer.config.num_hidden_layers += 1
        tensors, metadata = tiny_gguf.tensors_of(longer), tiny_gguf.metadata_of(self.config)
        for name, each in self.own.items():
            tensors[f"blk.{layers}.nextn.{GGUF_NAMES[name]}.weight"] = (each + (name != "fc")).numpy()
        prefix = metadata["general.architecture"]
        metadata |= {f"{prefix}.block_count": layers + 1, f"{prefix}.nextn_predict_layers": 1}
        return tiny_gguf.write(folder / "model.gguf", metadata, tensors)

    def _norm(self, name, x):
        return torch.rms_norm(x, x.shape[-1:], 1 + self.own[name], self.config.rms_norm_eps)

    def drafts(self, tokens, count, window=None):
        """With no cache. With `window`, the drafts see only the first four of `tokens`, and so many of the last."""
        decoder, tokens, known = self.model.model, list(tokens), len(tokens)
        hidden = decoder(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state[0]
        hidden = torch.cat([torch.zeros_like(hidden[:1]), hidden])
        for _ in range(count):
            embedded, positions = decoder.embed_tokens(torch.tensor(tokens)), torch.arange(len(tokens))
            both = self._norm("pre_fc_norm_embedding", embedded), self._norm("pre_fc_norm_hidden", hidden)
            x = (torch.cat(both, -1) @ self.own["fc"].T)[None]
            mask = ((positions < 4) | (positions >= known - (window or known))).expand(1, 1, len(tokens), -1)
            out = self.layer(x, decoder.rotary_emb(x, positions.expand(3, 1, -1)), attention_mask=mask)
            hidden = torch.cat([hidden, self._norm("norm", out[0, -1:])])
            tokens.append(int(self.model.lm_head(hidden[-1]).argmax()))
        return tokens[known:]


@pytest.mark.parametrize(("architecture", "form", "window"), [
    ("qwen3.5", "save", None), ("qwen3.5", "save_gguf", 30), ("qwen3.5-moe", "save", 30),
    ("qwen3.5-moe", "save_gguf", None),
])  # fmt: skip
def test_drafts_are_those_of_the_heads_formula(architecture, form, window, settings_for, tmp_path, monkeypatch, device):
    if window:
        monkeypatch.setattr(mtp, "RECENT_KEYS", window)
        monkeypatch.setattr(mtp, "_KEYS", 4 + window)
    stock, draw = Stock(architecture), random.Random(0)
    settings = settings_for(length=40, model=str(getattr(stock, form)(tmp_path)), device=str(device))
    runner, context = Driven(settings).session.cache.runner, np.array(draw.choices(range(VOCABULARY), k=20))
    live, state, known = draw.choices(range(VOCABULARY), k=40), mtp.MtpWindow(), 1
    hidden = stock.model.model(torch.tensor([[*context, *live]]), use_cache=False).last_hidden_state[0, 20:].to(device)
    for added in (11, 1, 4, 2, 8, 3, 1, 4):
        state.add(tokens := live[: known + added], hidden[known - 1 : known - 1 + added])
        known += added
        if added != 2:  # a round without MTP, which the next catches up on
            found = runner.speculation.mtp.start(state, context, tokens, 3).tokens
            runner.speculation.mtp.warm_up(context, [1] * (added == 8))  # another sequence takes a turn
            assert found == stock.drafts([*context, *tokens], 3, window)


def test_mtp_changes_no_answer_across_turns_and_an_undo(settings_for, tmp_path, monkeypatch, device):
    monkeypatch.setattr(drafter.PassCosts, "seconds", lambda self, most: [1e3] * (most + 1))
    model = str(Stock("qwen3.5").save(tmp_path))
    driven = Driven(settings := settings_for(model=model, retriever="native+tailq", device=str(device)))

    def chat():
        answers = [list(driven.answer(question, new=False)) for question in ("One?", "Two?")]
        driven.session.handle(Undo(driven.session.conversation.last.computation.id), driven.job)
        return [*answers, driven.answer("Three?", new=False)]

    plain = chat()
    driven.session.handle(NewConversation(), driven.job)
    driven.session.configure(replace(settings, draft="mtp", draft_tokens=3), driven.job)
    assert chat() == plain
    assert [each.drafted_tokens > 0 for each in driven.of(Answered)] == [False] * 3 + [True] * 3


def test_a_pass_reads_the_drafts_that_are_still_on_the_device(settings_for, device):
    cache = (driven := Driven(settings := settings_for("qwen3.5", device=str(device)))).session.cache
    found = []
    for late in (None, torch.tensor([7, 8, 9], device=device)):
        entries = [BatchEntry(cache.new_sequence(), cache.pool.get(settings, driven.job), driven.job) for _ in range(2)]
        entries[0].sequence.tokens += [3, 4]
        entries[1].sequence.tokens += [5, 7, 8, 9] if late is None else [5, 0, 0, 0]
        found.append(
            cache.runner.run(Batch([entries[0], entries[1]._replace(keep=4, drafts=late)]))[1].kept_logits.clone()
        )
    assert torch.equal(*found)


def test_mtp_is_refused_for_a_checkpoint_without_the_head(settings_for):
    with pytest.raises(UsageError, match="has no MTP head"):
        Driven(settings_for("qwen3.5", draft="mtp"))


@pytest.mark.parametrize("kind", [None, "Q4_K", "Q6_K"])
def test_the_reduced_vocabulary_has_the_common_tokens_and_the_latest_others(kind, monkeypatch, device, inference):
    monkeypatch.setattr(mtp, "COMMON_TOKENS", 64)
    monkeypatch.setattr(mtp, "OTHER_TOKENS", 32)
    torch.manual_seed(0)
    head = torch.nn.Linear(256, 512, bias=False, device=device)
    rows = head.weight
    if kind:
        head = PackedLinear(quantise(lambda start, stop: rows[start:stop], (512, 256), FORMATS[kind], device))
    vocabulary = mtp.DraftVocabulary(head)
    for tokens in (range(300, 330), [7, 511, 305], range(100, 110)):
        vocabulary.include(tokens)
    found = {token for token in (*range(0, 512, 5), 511) if int(vocabulary.likeliest(rows[token][None])) == token}
    assert found == {*range(0, 64, 5), 100, 105, 310, 315, 320, 325, 511}


@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K", "IQ3_S", "Q8_0"])
def test_the_reduced_vocabulary_copies_rows_in_the_formats_that_cuda_keeps(kind, monkeypatch, tmp_path, inference):
    monkeypatch.setattr(mtp, "COMMON_TOKENS", 32)
    monkeypatch.setattr(mtp, "OTHER_TOKENS", 16)
    blocks = tiny_gguf.random_blocks(kind := gguf.GGMLQuantizationType[kind], 96, 512)
    path = tiny_gguf.write(tmp_path / "head.gguf", {"general.architecture": "llama"}, {"output.weight": (blocks, kind)})
    stored = stored_tensor(read_files((path,)).tensors["output.weight"], CPU, compact=True)
    vocabulary = mtp.DraftVocabulary(PackedLinear(pack_rows(stored.form, stored.shape, stored.read, CPU)))
    vocabulary.include(tokens := [95, 40, 33, 70])
    expected = torch.from_numpy(gguf.dequantize(blocks, kind))[tokens]
    torch.testing.assert_close(vocabulary._others.weight.unpack(torch.arange(4)), expected, atol=2e-3, rtol=2e-3)
