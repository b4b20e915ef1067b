import queue

import pytest
from msgspec.structs import replace

from kvtui.chat.template import ChatTemplate
from kvtui.messages import Answered, Ask, Configure, Done, NewConversation, Open, Tokens
from kvtui.session.failures import MAX_LOG_BYTES, explain
from kvtui.session.worker import Engine


@pytest.fixture
def engine(tmp_path):
    running, events = Engine(log=tmp_path / "logs" / "kvtui.log"), queue.Queue()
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


def test_the_log_never_quotes_a_question(engine, tmp_path, monkeypatch):
    monkeypatch.setattr("kvtui.session.session.Session.ask", lambda self, command, job: {}[command.prompt])
    engine.send(Ask("xyzzy"))
    assert "xyzzy" in engine.next(Done).error
    logged = (tmp_path / "logs" / "kvtui.log").read_text()
    assert "KeyError" in logged and "xyzzy" not in logged


@pytest.mark.parametrize("fault", [IndexError("planted"), SystemExit("planted")], ids=["error", "exit"])
def test_an_unforeseen_failure_is_told_and_logged_and_the_next_answer_is_as_if_it_never_was(
    engine, settings_for, tmp_path, monkeypatch, fault
):
    def failing_step(*_):
        raise fault

    for command in (Open(settings_for(length=100, max_new_tokens=4), build=True), Ask("Why?"), NewConversation()):
        engine.send(command)
    undisturbed = engine.next(Answered).answer
    while not isinstance(engine.next(Done).command, NewConversation):
        pass
    with monkeypatch.context() as patch:
        patch.setattr("kvtui.engine.runner.ModelRunner.run", failing_step)
        engine.send(Ask("How?"))
        error, log = engine.next(Done).error, tmp_path / "logs" / "kvtui.log"
    assert error == f"Unexpected {type(fault).__name__}: planted. Its traceback is in {log}"
    assert "in failing_step" in log.read_text()
    engine.send(Ask("Why?"))
    assert engine.next(Answered).answer == undisturbed


def test_a_log_is_bounded_and_one_that_cannot_be_written_is_not_pointed_to(tmp_path):
    (log := tmp_path / "kvtui.log").write_bytes(b"x" * (MAX_LOG_BYTES + 1))
    explain(ValueError("new"), log)
    assert log.stat().st_size < 100 and (tmp_path / "kvtui.log.1").stat().st_size == MAX_LOG_BYTES + 1
    assert "could not be written" in explain(ValueError("new"), log / "beneath a file")


def test_settings_overtake_an_answer_and_a_stop_ends_only_what_was_sent_before_it(engine, settings_for, monkeypatch):
    def endless_chat(*arguments):
        chat = ChatTemplate(*arguments)
        chat.end_tokens.clear()
        return chat

    monkeypatch.setattr("kvtui.model.config.ChatTemplate", endless_chat)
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
