import queue

import pytest
from msgspec.structs import replace

from kvtui.engine.worker import Engine
from kvtui.messages import Answered, Ask, Configure, Done, Open, Tokens
from kvtui.model.chat import Chat


@pytest.fixture
def engine():
    running, events = Engine(), queue.Queue()
    running.start(events.put)
    running.next = lambda kind: next(
        event for event in iter(lambda: events.get(timeout=120), None) if isinstance(event, kind)
    )
    yield running
    assert running.close(30)


def test_a_failure_is_answered_and_the_engine_carries_on(engine, settings_for):
    engine.send(Ask("Too soon?"))
    assert "No text is open" in engine.next(Done).error
    engine.send(Open(settings_for(dataset="/no/such/folder"), build=True))
    assert "/no/such/folder" in engine.next(Done).error
    engine.send(Open(settings_for(), build=True))
    assert engine.next(Done).outcome == "ok"


def test_settings_overtake_an_answer_and_a_stop_ends_only_what_was_sent_before_it(engine, settings_for, monkeypatch):
    def endless_chat(*arguments):
        chat = Chat(*arguments)
        chat.end_tokens.clear()
        return chat

    monkeypatch.setattr("kvtui.model.card.Chat", endless_chat)
    settings = settings_for("smollm2", max_new_tokens=20_000)
    engine.send(Open(settings, build=True))
    engine.send(Ask("First?"))
    engine.send(Ask("Never run"))
    engine.next(Tokens)
    engine.send(Configure(replace(settings, retriever="topk")))
    while engine.next(Tokens).steps[-1].retriever != "topk":
        pass
    engine.stop()
    engine.send(Configure(replace(settings, max_new_tokens=3)))
    engine.send(Ask("Third?"))
    stopped = engine.next(Answered)
    assert (stopped.retrievers, stopped.finish) == (["full", "topk"], "stopped")
    third = engine.next(Answered)
    assert (third.prompt, third.new_tokens) == ("Third?", 3)
