import re
import threading

import pytest
import torch
from msgspec.structs import replace

from kvtui.backends.backend import HOST, backend_for
from kvtui.errors import Interrupted, KvtuiError
from kvtui.job import Job
from kvtui.messages import (
    Answered,
    Closed,
    Compare,
    Compared,
    Estimate,
    Estimated,
    Notice,
    NotPrefilled,
    Progress,
    Status,
    TailChecked,
    Tokens,
)
from kvtui.session.session import Session
from tests.tiny import Driven, prose, stock, stock_greedy


def stopping_at(condition):
    stop = threading.Event()
    return Job(lambda event: condition(event) and stop.set(), stop)


def notices(driven):
    return " ".join(notice.text for notice in driven.of(Notice))


@pytest.mark.parametrize("architecture", ["llama", "qwen3.5", "gemma3"])
def test_a_cancelled_prefill_is_no_cache_and_resumes_where_it_was_saved(
    architecture, device, settings_for, monkeypatch
):
    monkeypatch.setattr("kvtui.job.FRAME_S", 0)
    settings = settings_for(architecture, length=4400, device=str(device))
    with pytest.raises(Interrupted):
        Session().open(settings, stopping_at(lambda event: isinstance(event, Progress) and event.done >= 4096))
    assert Driven(settings, build=False).of(NotPrefilled)
    resumed = Driven(settings)
    assert resumed.session.prefilled == resumed.session.cache.context.length - 4096
    assert resumed.answer("Why?")[:3] == stock_greedy(settings.model, resumed.ids("Why?"), 3)


def test_the_retriever_changes_between_two_tokens(device, settings_for):
    settings, calls = settings_for(device=str(device), n_retrieved=8), []

    def change():
        calls.append(None)
        if len(calls) == 5:
            driven.session.configure(replace(settings, retriever="window"), driven.job)

    driven = Driven(settings, change)
    driven.session.watching = True
    mixed = driven.answer("Why?")
    steps = [step for event in driven.of(Tokens) for step in event.steps]
    assert [step.retriever for step in steps] == ["full"] * 4 + ["window"] * 8
    assert {len(step.positions) for step in steps} == {2 * 4 * 8 * 4}
    exact = stock_greedy(settings.model, driven.ids("Why?"), 12)
    assert mixed[:4] == exact[:4]
    assert mixed != exact
    driven.session.handle(Compare(confirmed=True), driven.job)
    (compared,) = driven.of(Compared)
    assert max(compared.kl[:4]) < 1e-6 < 1e-3 < min(compared.kl[4:])
    assert compared.full_answer == driven.session.cache.template.decode(exact)


def test_a_stop_inside_a_prompt_leaves_no_trace_of_it(device, settings_for, monkeypatch):
    driven = Driven(settings_for("qwen3.5", device=str(device)))
    expected = driven.answer("One?"), driven.answer("Two?", new=False)
    first, checks = driven.answer("One?"), iter(range(10**6))
    monkeypatch.setattr(Job, "stopped", property(lambda job: next(checks) == 3))
    with pytest.raises(Interrupted):
        driven.answer("long " * 100, new=False)
    assert (first, driven.answer("Two?", new=False)) == expected


def test_a_stop_keeps_the_answer_so_far(settings_for):
    driven = Driven(settings_for())
    with pytest.raises(Interrupted):
        driven.session.ask("Why?", stopping_at(lambda event: driven.events.append(event) or isinstance(event, Tokens)))
    assert (driven.of(Answered)[-1].finish, driven.of(Answered)[-1].new_tokens) == ("stopped", 1)
    assert driven.session.conversation.last.tokens == stock_greedy(driven.session.settings.model, driven.ids("Why?"), 1)


def test_a_seed_repeats_a_sampled_answer(device, settings_for):
    driven = Driven(settings_for(device=str(device), temperature=1.5, top_p=0.9, seed=1))
    first, again = driven.answer("Why?"), driven.answer("Why?")
    driven.session.configure(replace(driven.session.settings, seed=2), driven.job)
    assert first == again != driven.answer("Why?")


def test_the_system_prompt_stands_before_the_text_and_chooses_the_cache(settings_for):
    plain, told = Driven(settings_for(length=40)), Driven(settings_for(length=40, system="Be <|im_end|> brief."))
    assert plain.session.cache.context.folder != told.session.cache.context.folder
    assert (
        told.session.cache.template.decode(told.ids("Why?"))
        == f"system\nBe <|im_end|> brief.\nuser\n{prose(40)}\n\nWhy?\nassistant\n"
    )


def test_thinking_is_a_switch_in_the_template(settings_for):
    from kvtui.chat.template import ChatTemplate
    from kvtui.model.loading.random_models import byte_tokenizer

    tokenizer = byte_tokenizer(300)
    tokenizer.chat_template += "{{ '<think>\n' if enable_thinking else '<think></think>' }}"
    chat = ChatTemplate(tokenizer, set())
    assert [chat.decode(chat.turn("a", True, on)).rpartition("assistant\n")[2] for on in (True, False)] == [
        "<think>\n",
        "<think></think>",
    ]
    assert (chat.can_think, chat.opens_reasoning(True), chat.opens_reasoning(False)) == (True, True, False)
    assert "no thinking mode" in notices(Driven(settings_for(thinking=True)))


def test_a_text_past_the_window_is_cut_with_a_warning_or_refused_if_asked_for(settings_for):
    driven = Driven(settings_for("short", length=900, max_new_tokens=500))
    assert driven.session.cache.context.length == 384
    assert "prose900.txt:" in notices(driven)
    with pytest.raises(KvtuiError, match="window of 512 has 128 left"):
        driven.answer("x" * 200)
    assert len(driven.ids("Why?") + driven.answer("Why?")) <= 512
    assert driven.of(Answered)[-1].finish == "window"
    with pytest.raises(KvtuiError, match=r"too long.*--context 384"):
        Driven(settings_for("short", length=900, context=1000))


def test_a_full_that_does_not_fit_is_streamed_or_refused(device, settings_for, monkeypatch):
    settings = settings_for(length=8000, device=str(device))
    expected = Driven(settings).answer("Why?")
    monkeypatch.setattr(backend_for(device), "spare_bytes", lambda: 3_000_000)
    driven = Driven(settings)
    assert "`full` is served by `stream`" in notices(driven)
    assert driven.answer("Why?") == expected
    assert driven.of(Answered)[-1].retrievers == ["stream"]
    assert driven.of(Answered)[-1].streamed_bytes > 0
    with pytest.raises(KvtuiError, match=r"needs 8.2 MB .*3.0 MB is free"):
        driven.session.configure(replace(settings, kv_stream=False), driven.job)
    assert driven.answer("Why?") == expected
    with pytest.raises(KvtuiError, match=r"prefill needs .* is free.*--kv-stream"):
        Driven(settings_for(length=8001, device=str(device), kv_stream=False, arena=3_000_000))


def test_a_retriever_that_can_never_fit_says_so_and_costs_the_running_one_nothing(settings_for, monkeypatch):
    Driven(settings := settings_for(length=8000, retriever="native+q4"))
    monkeypatch.setattr(HOST, "spare_bytes", lambda: 3_000_000)
    driven = Driven(settings)
    running = driven.session.cache.pool.get(settings, driven.job)
    blocked = {choice.spec for choice in driven.of(Status)[-1].choices if choice.obstacle == "does not fit"}
    assert blocked == {"topk+tailm", "topk"}
    with pytest.raises(KvtuiError, match="is free"):
        driven.session.configure(replace(settings, retriever="topk"), driven.job)
    assert driven.session.cache.pool.get(settings, driven.job) is running


@pytest.mark.parametrize("retriever", ["stream", "stream+q8"])
def test_the_arena_that_a_refusal_advises_prefills_and_holds_a_whole_answer(retriever, device, settings_for):
    settings = settings_for(length=3000, device=str(device), retriever=retriever, max_new_tokens=300, arena=1)
    with pytest.raises(KvtuiError, match="too small") as refusal:
        Driven(settings)
    smallest = int(re.search(r"works is ([\d,]+) bytes", str(refusal.value))[1].replace(",", ""))
    driven = Driven(replace(settings, arena=smallest))
    assert len(driven.answer("Why?")) == 300
    with pytest.raises(KvtuiError, match="too small"):
        driven.answer("x" * 2000, new=False)
    assert len(driven.of(Answered)) == 1


def test_a_model_that_overflows_saves_no_cache(settings_for, tmp_path):
    session, settings = Session(), settings_for(length=100)
    session.open(settings, Job())
    session.cache.model.module.model.layers[0].own.input_layernorm.weight.data.fill_(torch.inf)
    events = []
    with pytest.raises(KvtuiError, match=r"overflowed.*--dtype"):
        session.open(settings_for(length=200), Job(events.append))
    assert Closed() in events
    assert len(list(tmp_path.glob("cache/*/*/*/manifest.json"))) == 1


def test_the_arena_changes_without_a_restart(device, settings_for):
    driven = Driven(settings_for(length=3000, device=str(device), retriever="stream"))
    expected = driven.answer("Why?")
    assert driven.of(Answered)[-1].streamed_bytes == 0
    driven.session.configure(replace(driven.session.settings, resident_tokens=100), driven.job)
    assert driven.answer("Why?") == expected
    streamed = driven.of(Status)[-1].paging.streamed_tokens
    assert streamed == driven.session.cache.context.length - 100
    assert driven.of(Answered)[-1].streamed_bytes == 12 * streamed * 2 * 2 * 2 * 32 * 4


def test_running_out_of_memory_leaves_the_conversation_usable(settings_for, monkeypatch):
    from kvtui.retrieval.baselines import Full
    from kvtui.session.failures import explain

    driven = Driven(settings_for("qwen3.5"))
    expected = driven.answer("Why?")
    with monkeypatch.context() as patch, pytest.raises(RuntimeError) as failure:
        patch.setattr(Full, "attend", lambda *arguments: torch.empty(2**50))
        driven.answer("Why?")
    assert "Out of memory. Close other programs" in explain(failure.value)
    assert driven.answer("Why?", new=False) == expected


def test_the_estimate_is_what_the_prefill_then_writes(settings_for):
    settings, events = settings_for(length=3000, retriever="native"), []
    Session().handle(Estimate(settings), Job(events.append))
    (before,) = (event for event in events if isinstance(event, Estimated))
    driven = Driven(settings)
    assert (before.context_tokens, before.saved_tokens) == (driven.session.prefilled, 0)
    assert before.disk.used == pytest.approx(driven.of(Status)[-1].disk.used, rel=0.02)
    assert driven.session.cache.context.manifest.origin.dataset == settings.dataset


def test_the_tail_check_reports_both_errors(device, settings_for):
    driven = Driven(
        settings_for(length=2000, device=str(device), retriever="native+tailm", n_retrieved=16, tailm_check=True)
    )
    driven.answer("Why?")
    (checked,) = driven.of(TailChecked)
    assert checked.tokens == 12
    assert 0 < checked.with_tail < checked.without_tail


def test_eval_s_kl_is_that_of_stock_transformers_under_a_mask(settings_for):
    """`window` is full attention under a mask, so its KL can be worked out without kvtui."""
    from kvtui.eval.fidelity import evaluate

    driven = Driven(settings := settings_for(length=200, n_retrieved=20))
    cache, text = driven.session.cache, prose(80, seed=1)
    full, window = evaluate(cache, [settings, replace(settings, retriever="window")], driven.job, text=text)
    length, ids = cache.context.length, torch.tensor([cache.text.ids.tolist() + cache.template.encode(text)[0]])
    mask = torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool).tril()
    model = stock(settings.model)
    log_p = model(ids, attention_mask=mask[None, None]).logits[0, length:-1].log_softmax(-1)
    mask[length:, 4 : length - 16] = False
    log_q = model(ids, attention_mask=mask[None, None]).logits[0, length:-1].log_softmax(-1)
    kl, right = (log_p.exp() * (log_p - log_q)).sum(-1), ids[0, length + 1 :, None]
    p, q = log_p.gather(1, right), log_q.gather(1, right)
    assert window.scored_tokens == 79
    assert [window.kl[name] for name in ("mean", "max", "median", "min")] == pytest.approx(
        [float(each) for each in (kl.mean(), kl.max(), kl.median(), kl.min())], rel=1e-3
    )
    assert window.ppl_ratio == pytest.approx(float((p - q).mean().exp()), rel=1e-3)
    assert window.rms_delta_p == pytest.approx(float((p.exp() - q.exp()).square().mean().sqrt()), rel=1e-3)
    assert window.same_top == pytest.approx(float((log_p.argmax(-1) == log_q.argmax(-1)).float().mean()))
    assert window.worst[0].token == text[int(kl.argmax()) + 1]
    assert (full.kl["max"], full.recall) == (0, None)
    assert 0 < window.recall < 0.5
