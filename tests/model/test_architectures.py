"""Every architecture against stock transformers."""

import hashlib

import pytest
import torch
from msgspec.structs import replace
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import Qwen2Config, SmolLM3Config

from kvtui.backends.backend import backend_for
from kvtui.errors import KvtuiError
from kvtui.job import Job
from kvtui.messages import Status, Tokens
from kvtui.model.config import read_config
from kvtui.model.families import FAMILIES, Family
from kvtui.model.hook import ATTENTION
from kvtui.model.loading.probe import run_one_token
from kvtui.model.window import Window
from kvtui.session import tail_build
from tests.tiny import SUPPORTED, WIDE_HEADS, Driven, stock, stock_choices


def digests(folder):
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in folder.rglob("*") if path.is_file()}


def logits_after(driven, prompt):
    cache, job = driven.session.cache, driven.job
    ids = cache.template.turn(prompt, first=True, thinking=False)
    chunks = cache.runner.score(cache.new_sequence(), ids, cache.pool.get(driven.session.settings, job), job)
    return torch.cat(list(chunks)).cpu().float()


def stock_logits_after(driven, prompt, count, **options):
    model = stock(driven.session.settings.model, **options)
    return model(torch.tensor([driven.ids(prompt)]), use_cache=False, logits_to_keep=count).logits[0]


def relative(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize("architecture", SUPPORTED | WIDE_HEADS)
def test_full_from_a_reloaded_cache_gives_stock_transformers_tokens(architecture, device, settings_for, monkeypatch):
    monkeypatch.setattr(backend_for(device), "prefill_chunk", 256)
    settings = settings_for(architecture, device=str(device))
    assert Driven(settings).session.prefilled > 600
    reloaded = Driven(settings)
    assert reloaded.session.prefilled == 0
    tokens = reloaded.answer("What then?")
    assert (len(tokens), tokens) == (12, stock_choices(settings.model, reloaded.ids("What then?"), tokens))
    found = logits_after(reloaded, "Why?")
    assert relative(found, stock_logits_after(reloaded, "Why?", len(found))) < 1e-3
    if device.type == "cuda":
        assert "one CUDA graph" in reloaded.of(Status)[-1].kernel


@pytest.mark.parametrize("architecture", ["llama", "qwen3.5", "gemma3", "granite-h"])
def test_prompts_a_b_a_give_a_the_same_answer_and_leave_the_files_alone(architecture, device, settings_for):
    driven = Driven(
        settings_for(architecture, device=str(device), retriever="native+tailq", n_retrieved=32, dtype="bfloat16")
    )
    before = digests(driven.session.cache.context.folder)
    driven.session.watching = True

    def steps(prompt):
        """With each head's picks and weights, which would show a leak that leaves the tokens alone."""
        driven.events.clear()
        driven.answer(prompt)
        return [step for event in driven.of(Tokens) for step in event.steps]

    first, other, again = map(steps, ("Apples?", "Bananas, then?", "Apples?"))
    assert first == again != other
    assert digests(driven.session.cache.context.folder) == before


@pytest.mark.parametrize("architecture", ["llama", "qwen3.5", "gemma3"])
def test_a_second_turn_continues_the_conversation_as_the_template_would(architecture, device, settings_for):
    driven = Driven(settings_for(architecture, length=200, device=str(device)))
    first, second = driven.answer("One?"), driven.answer("Two?", new=False)
    between = driven.session.cache.template._markup(
        "<|im_end|>\n<|im_start|>user\nTwo?<|im_end|>\n<|im_start|>assistant\n"
    )
    assert second == stock_choices(driven.session.settings.model, driven.ids("One?") + first + between, second)


@pytest.mark.parametrize(("architecture", "retriever"), [
    *(("qwen3.5", each) for each in ("topk", "native", "native+tailq", "native+tailm", "window")),
    ("gpt-oss", "native+tailq"),
])  # fmt: skip
def test_selecting_every_key_equals_full(architecture, retriever, device, settings_for, monkeypatch):
    for name in ("FIT_TOKENS", "GATE_TOKENS"):  # no key is left for the tail, however well it is fitted
        monkeypatch.setattr(tail_build, name, 32)
    settings = settings_for(architecture, length=300, device=str(device))
    selecting = Driven(replace(settings, retriever=retriever, n_retrieved=512))
    full = Driven(settings)
    assert relative(logits_after(selecting, "Why?"), logits_after(full, "Why?")) < 1e-4
    assert selecting.answer("Why?") == full.answer("Why?")


@pytest.mark.parametrize("architecture", ["llama", "qwen3.5", "gemma3"])
def test_chunked_prefill_matches_one_pass(architecture, device, settings_for, tmp_path):
    """Over three segments; with the small arena, nearly all of the context is paged."""
    settings, found = settings_for(architecture, length=8300, device=str(device)), []
    for arena in (None, 3 * 2**20):
        driven = Driven(replace(settings, arena=arena, cache_dir=str(tmp_path / f"cache-{arena}")))
        assert any("paged through" in getattr(event, "text", "") for event in driven.events) == bool(arena)
        found.append(logits_after(driven, "Why?"))
    expected = stock_logits_after(driven, "Why?", len(found[0]))
    assert max(relative(each, expected) for each in found) < 2e-3


@pytest.mark.parametrize("retriever", ["full", "stream"])
def test_an_answer_outgrows_the_live_buffers(retriever, device, settings_for):
    settings = settings_for("gemma3", length=2000, device=str(device), retriever=retriever, arena=3 * 2**20)
    driven, prompt = Driven(settings), "x" * (1024 - 20)
    tokens = driven.answer(prompt)
    assert (len(tokens), tokens) == (12, stock_choices(settings.model, driven.ids(prompt), tokens))
    assert driven.session.conversation.sequence.capacity == 2048
    if retriever == "stream":
        before, after = (status.paging for status in driven.of(Status))
        assert after.resident_tokens < before.resident_tokens
        assert after.resident_bytes + after.ring_bytes + after.live_bytes <= 3 * 2**20


@pytest.mark.parametrize("architecture", ["llama", "qwen3.5", "gemma3", "granite-h"])
def test_calibration_queries_are_moved_as_the_model_would_place_them(architecture, settings_for):
    model = Driven(settings_for(architecture, length=50)).session.cache.model
    near, far = (run_one_token(model.config, model.module, model.device, position)[0] for position in (5, 3000))
    for layer, (before, after) in enumerate(zip(near, far, strict=True)):
        assert relative(model.rotary.move(layer, before, torch.tensor([2995])), after) < 1e-3
    assert set(model.rotary.pairings) == {"none" if architecture == "granite-h" else "halves"}


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.08), ("float16", 0.02)])
def test_narrow_weights_stay_near_float32_ones(dtype, tolerance, device, settings_for):
    driven = Driven(settings_for("qwen3", device=str(device), dtype=dtype))
    found = logits_after(driven, "Why?")
    assert relative(found, stock_logits_after(driven, "Why?", len(found))) < tolerance
    assert len(driven.answer("Why?")) == 12
    assert device.type == "cpu" or "one CUDA graph" in driven.of(Status)[-1].kernel


def test_experts_in_16_bits_work_among_float32_activations(device, settings_for):
    driven = Driven(settings_for("experts", length=100, device=str(device), dtype="bfloat16"))
    found = logits_after(driven, "Why?")
    assert relative(found, stock_logits_after(driven, "Why?", len(found))) < 0.08
    assert len(driven.answer("Why?")) == 12


def test_yarn_stretches_the_window_and_says_so(settings_for, tiny, monkeypatch, tmp_path):
    model = stock(tiny["qwen3"], max_position_embeddings=512)
    model.save_pretrained(folder := tmp_path / "short-qwen3")
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (folder / name).write_bytes((tiny["qwen3"] / name).read_bytes())
    monkeypatch.setitem(FAMILIES, "qwen3", Family("Qwen3", yarn=(512, 2048)))
    driven = Driven(settings_for(length=1200, model=str(folder), context=2048))
    assert any("YaRN stretches it 4x" in getattr(event, "text", "") for event in driven.events)
    rope = model.config.rope_parameters | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    found = logits_after(driven, "Why?")
    assert relative(found, stock_logits_after(driven, "Why?", len(found), rope_parameters=rope)) < 1e-3
    assert relative(found, stock_logits_after(driven, "Why?", len(found))) > 0.1


def test_longrope_keeps_its_short_frequencies_for_a_short_text_and_says_so(settings_for):
    """A long text is covered with the other families. transformers changes frequencies at 256 tokens here."""
    driven = Driven(settings_for("phi4", length=100))
    assert any("window of 256 tokens" in getattr(event, "text", "") for event in driven.events)
    found = logits_after(driven, "Why?")
    assert relative(found, stock_logits_after(driven, "Why?", len(found))) < 1e-3
    roomy = driven.session.make_plan(replace(driven.session.settings, context=32768), driven.job)
    assert (roomy.config.window(roomy.identity.yarn_factor), roomy.folder != driven.session.plan.folder) == (
        32768,
        True,
    )


class HostReads(TorchDispatchMode):
    """The operators that would stop a CUDA graph's capture, as they bring a tensor's values to the host."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, given=(), options=None):
        if operator.__name__.partition(".")[0] in ("_local_scalar_dense", "is_nonzero", "nonzero"):
            self.seen.append(operator)
        return operator(*given, **options or {})


@pytest.mark.parametrize("architecture", ["phi4", "ministral3", "ministral3-vision", "smollm3"])
def test_no_rope_reads_its_position_on_the_host(architecture, tiny, inference):
    config = read_config(str(tiny[architecture]), Job(lambda event: None))
    stretched = config.config_for([None, *config.yarn_factors][-1])
    model, cpu = config.auto_class.from_config(stretched, attn_implementation=ATTENTION), torch.device("cpu")
    with HostReads() as reads:
        run_one_token(config, model, cpu, 300)
    assert reads.seen == []


QWEN_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768, "rope_theta": 1e6}
DUAL_CHUNK = {"chunk_size": 262144, "local_size": 8192, "original_max_position_embeddings": 262144}


@pytest.mark.parametrize(("config", "windows"), [
    (Qwen2Config(max_position_embeddings=32768), [32768, 65536, 131072]),
    (Qwen2Config(max_position_embeddings=32768, rope_parameters=QWEN_YARN), [32768, 131072]),
    (Qwen2Config(max_position_embeddings=1010000, dual_chunk_attention_config=DUAL_CHUNK), [262144]),
    (Qwen2Config(max_position_embeddings=1010000), [262144]),  # as a GGUF file gives it
    (SmolLM3Config(max_position_embeddings=65536), [65536, 131072]),
])  # fmt: skip
def test_the_windows_are_those_that_the_makers_state(config, windows):
    window = Window(config)
    assert [window.native, *map(window.tokens, window.factors)] == windows


@pytest.mark.parametrize("architecture", ["gemma3", "gemma4"])
def test_a_sliding_window_holds_for_the_last_of_33_queries(architecture, device, settings_for, monkeypatch):
    """SDPA's CUDA kernel takes 32 or 64 queries at a time, and has a path of its own for one that is left."""
    monkeypatch.setattr(backend_for(device), "prefill_chunk", 65)
    driven = Driven(settings_for(architecture, length=65 * 3 - 6, device=str(device)))
    found = logits_after(driven, prompt := "x" * (65 - 15))
    assert (driven.session.cache.context.length, len(found)) == (65 * 3, 65)
    assert relative(found, stock_logits_after(driven, prompt, len(found))) < 1e-3


def test_the_sketches_find_the_strongest_keys_of_gemma_4s_wide_heads(device, settings_for):
    driven = Driven(settings_for("gemma4", device=str(device), dtype="bfloat16", n_retrieved=128))

    def logits(retriever):
        driven.session.configure(replace(driven.session.settings, retriever=retriever), driven.job)
        return logits_after(driven, "Why?")

    exact, top, native, tail = map(logits, ("full", "topk", "native", "native+tailq"))
    assert relative(native, top) < relative(top, exact) / 10
    assert relative(tail, exact) < relative(top, exact) / 10


@pytest.mark.parametrize(("architecture", "cause"), [
    ("soft-capping", "soft-caps"),
    ("all-sliding", "none of its layers has full attention"), ("chunked", "chunked_attention"),
])  # fmt: skip
def test_what_the_hook_cannot_reproduce_is_refused_by_name(architecture, cause, settings_for):
    with pytest.raises(KvtuiError, match=f"{cause}.*Choose another model"):
        Driven(settings_for(architecture))


@pytest.mark.parametrize("architecture", ["llama", "qwen3.5", "gemma3", "gpt-oss"])
def test_the_transformers_peer_answers_from_the_same_context(architecture, device, settings_for):
    from kvtui.model.stock import StockModel

    driven = Driven(settings_for(architecture, device=str(device)))
    cache = driven.session.cache
    peer = StockModel(cache.model.config, cache.context, cache.model.backend, driven.job)
    assert peer.generate(cache.template.turn("Why?", True, False), 12, driven.job)[0] == driven.answer("Why?")
