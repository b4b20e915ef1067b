"""Drafts and batches never change an answer: each is compared with the same request, alone and without drafts."""

import random
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace

from kvtui.engine import scheduler
from kvtui.engine.chat_sequence import ChatSequence
from kvtui.engine.drafts import drafter
from kvtui.engine.prefix import Prefix
from kvtui.engine.request import ChatTurn, Generated, Request
from kvtui.engine.runner import ModelRunner
from kvtui.kv.store import BlockStore
from kvtui.messages import Answered, NewConversation, Tokens
from tests.tiny import VOCABULARY, Driven, prose

SEEDED = {"temperature": 0.9, "seed": 7, "top_p": 0.9, "frequency_penalty": 0.4, "repeat_penalty": 1.2}
FAMILIES = ["llama", "qwen3.5", "granite-h", "gemma3", "qwen3-moe", "qwen3.5-moe"]


@pytest.fixture
def known(monkeypatch):
    """Answers that are known already. Drafts are copied from them with some mistakes, and cost nothing."""
    answers, draw = [], random.Random(0)

    def drafts(self, count):
        so_far = self._sequence.tokens[self._sequence.answer_start :]
        rest = next((each[len(so_far) :] for each in answers if each[: len(so_far)] == so_far), [])
        return [token if draw.random() < 0.8 else 5 for token in (rest + [5] * count)[:count]]

    def plan(self, drafters, retriever, sequences, room):
        return [min(room // len(drafters), each.most) for each in drafters]

    monkeypatch.setattr(drafter.Drafter, "drafts", drafts)
    monkeypatch.setattr(drafter.Speculation, "plan", plan)
    return answers


def submit(driven, question, settings, stop_after=None, **options):
    """A new chat's first turn."""
    cache, seen = driven.session.cache, SimpleNamespace(generated=[], steps=[], ends=[])

    def on_event(event):
        if isinstance(event, Answered):
            seen.finished = event
        elif isinstance(event, Generated):
            seen.generated.append(event)
            if len(seen.generated) == stop_after:
                request.finish()

    turn = ChatTurn(question, ChatSequence(cache), [], (None, 0), "", lambda: (settings, request.watched))
    job = type(driven.job)(lambda event: seen.steps.extend(event.steps) if isinstance(event, Tokens) else None)
    prompt = cache.template.turn(question, first=True, thinking=False)
    options = {"turn": turn, "ignore_end": True, "logprobs": 2} | options
    request = Request(prompt, settings, on_event, job=job, on_end=seen.ends.append, **options)
    driven.session.scheduler.submit(request)
    return seen


def drain(driven, *replies):
    while driven.session.scheduler.has_work:
        driven.session.scheduler.step()
    assert [each.ends for each in replies] == [[None]] * len(replies)
    return replies


def shares_passes(driven):
    cache = driven.session.cache
    return cache.runner.pass_tokens(cache.pool.get(driven.session.settings, driven.job)) > 1


def tokens_of(reply):
    return [each.token for each in reply.generated]


@pytest.mark.parametrize("architecture", FAMILIES)
def test_drafts_and_batches_change_no_token_logprob_or_digest(architecture, settings_for, known, device):
    settings = settings_for(architecture, retriever="native+tailq", max_new_tokens=20, device=str(device), draft="off")
    driven = Driven(settings)
    assert shares_passes(driven) or architecture == "granite-h"  # Mamba's layers take one token at a time
    asked = [
        ("One?", {}, False),
        ("And two?", SEEDED | {"record_indices": True}, True),
        ("Three!", SEEDED | {"top_k": 9, "seed": 1}, False),
    ]

    def ask(index, **changes):
        question, sampling, watched = asked[index]
        return submit(driven, question, replace(settings, **sampling | changes), watched=watched)

    plain = [drain(driven, ask(index))[0] for index in range(3)]
    known += map(tokens_of, plain)
    drafting = {"draft": "lookup", "draft_tokens": 3}
    alone = [drain(driven, ask(index, **drafting))[0] for index in range(3)]
    together = drain(driven, *(ask(index, **drafting) for index in range(3)))
    for replies in (alone, together):
        assert [each.generated for each in replies] == [each.generated for each in plain]
        assert [each.steps for each in replies] == [each.steps for each in plain]
        for finished in (each.finished for each in replies):
            assert finished.new_tokens == finished.rounds + finished.accepted_tokens == 20
            assert 0 < finished.accepted_tokens < finished.drafted_tokens or not shares_passes(driven)


def test_a_grammar_an_end_token_a_limit_and_a_stop_string_end_a_round_where_they_would(settings_for, known, device):
    settings = settings_for("qwen3.5", max_new_tokens=24, device=str(device), draft="off", **SEEDED)
    driven, told = Driven(settings), []

    def allowed(answer):
        assert answer[:-1] == (told[-1] if answer else [])  # a matcher cannot take a token back
        told.append(answer)
        mask = torch.arange(VOCABULARY) % 3 == len(answer) % 3
        return torch.arange(VOCABULARY) == 1 if len(answer) == 13 else mask & (torch.arange(VOCABULARY) > 1)

    cases = [
        ({}, {"allowed": allowed, "ignore_end": False}),
        *(({"max_new_tokens": limit}, {}) for limit in (24, 6, 7)),
        *(({}, {"stop_after": count}) for count in (6, 7)),
    ]

    def run(**more):
        return [drain(driven, submit(driven, "Go.", replace(settings, **own | more), **rest))[0] for own, rest in cases]

    known += map(tokens_of, plain := run())
    drafted = run(draft="auto", draft_tokens=7)
    assert [each.generated for each in drafted] == [each.generated for each in plain]
    ends = [("end", 14), ("length", 24), ("length", 6), ("length", 7), ("stopped", 6), ("stopped", 7)]
    assert [(each.finished.finish, each.finished.new_tokens) for each in drafted] == ends
    assert all(each.finished.accepted_tokens for each in drafted)


@pytest.mark.parametrize("architecture", ["llama", "qwen3.5", "gemma3"])
def test_a_conversation_with_drafts_goes_on_exactly_when_it_is_restored(architecture, settings_for, known, device):
    settings = settings_for(architecture, retriever="native+tailq", device=str(device), draft="off", **SEEDED)
    driven = Driven(settings)
    session = driven.session
    known += [list(driven.answer(question, new=at == 0)) for at, question in enumerate(("One?", "Two?", "Three?"))]
    rows = session.conversation.sequence.rows(0)
    session.configure(replace(settings, draft="auto", draft_tokens=3), driven.job)
    session.handle(NewConversation(), driven.job)
    assert [driven.answer(question, new=False) for question in ("One?", "Two?")] == known[:2]
    assert driven.of(Answered)[-1].accepted_tokens
    earlier = [turn.computation for turn in session.conversation.turns]
    restored = ChatSequence(session.cache)  # it has no files, so it computes those turns again
    restored.hold(earlier, session.settings, driven.job)
    assert torch.equal(restored.sequence.rows(0)["keys"], session.conversation.sequence.rows(0)["keys"])
    assert driven.answer("Three?", new=False) == known[2]
    assert torch.equal(session.conversation.sequence.rows(0)["keys"], rows["keys"])


def test_a_switch_and_a_stop_act_when_the_round_ends(settings_for, monkeypatch):
    monkeypatch.setattr(drafter.PassCosts, "seconds", lambda self, most: [1.0] * (most + 1))
    settings, counts = settings_for("qwen3.5", max_new_tokens=200, draft="auto", draft_tokens=3), []
    driven = Driven(settings)
    quoted, session = driven.session.cache.text.ids[200:].tolist(), driven.session
    session.scheduler.submit(
        request := Request(
            [5, 6],
            settings,
            ignore_end=True,
            allowed=lambda answer: torch.arange(VOCABULARY) == quoted[len(answer)],
            turn=ChatTurn("", session.conversation, [], (None, 0), "", lambda: (session.settings, False)),
            job=driven.job,
        )
    )
    for act in (lambda: session.configure(replace(settings, retriever="native"), driven.job), driven.job.stop):
        for _ in range(12):
            session.scheduler.step()
        counts.append(len(request.report.tokens))
        act()
    drain(driven)
    names = [step.retriever for event in driven.of(Tokens) for step in event.steps]
    assert names == ["full"] * counts[0] + ["native"] * (counts[1] - counts[0])
    assert (request.finish_reason, counts[1]) == ("stopped", counts[0] + 12 * 4)


def test_lookup_drafts_a_quotation_of_the_text(settings_for, monkeypatch):
    monkeypatch.setattr(drafter.PassCosts, "seconds", lambda self, most: [1 + 0.05 * at for at in range(most + 1)])
    driven = Driven(settings := settings_for(max_new_tokens=80, draft="auto"))
    quoted = driven.session.cache.text.ids[200:280].tolist()
    reply = submit(driven, "Quote.", settings, allowed=lambda answer: torch.arange(VOCABULARY) == quoted[len(answer)])
    assert tokens_of(*drain(driven, reply)) == quoted
    assert reply.finished.rounds < 20


def test_a_pass_holds_at_most_sixteen_tokens(settings_for, monkeypatch):
    monkeypatch.setattr(drafter.PassCosts, "seconds", lambda self, most: [1.0] * (most + 1))
    driven, sizes, run = (
        Driven(settings := settings_for(max_new_tokens=30, retriever="native+tailq", draft="auto")),
        [],
        ModelRunner.run,
    )
    monkeypatch.setattr(
        ModelRunner, "run", lambda self, batch: sizes.append([each.keep for each in batch.entries]) or run(self, batch)
    )
    drain(driven, *(submit(driven, f"{number}?", settings) for number in range(5)))
    assert max(map(len, sizes)) == 5
    assert max(map(sum, sizes)) == 16


@pytest.mark.parametrize("architecture", ["llama", "qwen3.5"])
def test_streams_go_on_inside_a_prefills_chunk_and_neither_changes(
    architecture, settings_for, monkeypatch, tmp_path, device
):
    driven = Driven(settings := settings_for(architecture, max_new_tokens=16, device=str(device), draft="off"))

    def served():
        return submit(driven, prose(230, 1), settings, turn=None, store=BlockStore(tmp_path, print))

    apart = [*drain(driven, submit(driven, "Go.", settings)), *drain(driven, served())]
    stream = submit(driven, "Go.", settings)
    while len(stream.generated) < 2:
        driven.session.scheduler.step()
    monkeypatch.setattr(scheduler, "LONGEST_STALL_S", 0)
    other, counts, add = served(), [], Prefix.observe
    monkeypatch.setattr(Prefix, "observe", lambda *given: counts.append(len(stream.generated)) or add(*given))
    assert [each.generated for each in drain(driven, stream, other)] == [each.generated for each in apart]
    assert counts[1] == counts[0] + 1  # between the first chunk's two layers of attention


def test_a_sequence_that_outgrows_the_arena_ends_no_other_in_its_round(settings_for):
    """The arena has room for 256 live tokens and a ring, and not for 512."""
    driven = Driven(settings := settings_for(retriever="stream", arena=2**19, max_new_tokens=60, draft="off"))
    template = driven.session.cache.template
    question = next(each for n in range(300) if len(template.turn(each := "x " * n, first=True, thinking=False)) > 230)
    short, long = submit(driven, "Go.", settings), submit(driven, question, settings)
    while driven.session.scheduler.has_work:
        driven.session.scheduler.step()
    assert "too small" in str(long.ends[0]) and len(long.generated) > 10
    assert short.ends == [None] and len(short.generated) == 60


def test_a_retriever_that_fails_ends_no_request_of_another(settings_for, monkeypatch):
    def is_down(*_):
        raise ConnectionError

    driven = Driven(settings := settings_for(max_new_tokens=30, draft="off"))
    sound, failing = (submit(driven, "Go.", replace(settings, retriever=name)) for name in ("full", "window"))
    while min(len(sound.generated), len(failing.generated)) < 3:
        driven.session.scheduler.step()
    window = driven.session.cache.pool.get(replace(settings, retriever="window"), driven.job)
    monkeypatch.setattr(type(window), "attend", is_down)
    drain(driven, sound)
    assert isinstance(failing.ends[0], ConnectionError) and len(sound.generated) == 30
