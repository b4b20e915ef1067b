"""A conversation over a Qdrant server that fails, with the engine around it."""

import threading

import pytest
import torch
from msgspec.structs import replace

from kvtui.errors import Interrupted, KvtuiError
from kvtui.job import Job
from kvtui.messages import Answered, Notice, Secret, Status
from kvtui.retrieval.indexes.qdrant import search, server
from tests.qdrant_server import DROP, qdrant_server
from tests.tiny import Driven

KEY = "swordfish-7391"


def test_a_connection_lost_in_mid_answer_ends_it_with_its_cause_and_keeps_the_conversation(
    settings_for, monkeypatch, tmp_path
):
    monkeypatch.setattr(server, "FIRST_PAUSE_S", 0.001)
    local, steps = settings_for(length=300, retriever="topk", n_retrieved=16), []

    def lose_the_server():
        steps.append(None)
        if len(steps) == 4 and len(driven.of(Answered)) == 1:
            fake.fault = lambda request: DROP if request.collection.endswith("layer01_head0") else None

    with qdrant_server(KEY) as fake:
        remote = replace(local, retriever="qdrant", url=fake.url, api_key=Secret(KEY), upsert=True)
        driven, reference = Driven(remote, lose_the_server), Driven(local)
        assert driven.answer("One?") == reference.answer("One?")
        steps.clear()
        with pytest.raises(KvtuiError, match=r"layer01_head0, after 4 attempts: the connection was lost") as failed:
            driven.answer("Two?", new=False)
        assert len(steps) == 4
        fake.fault = lambda request: None
        assert driven.of(Answered)[-1].finish == "undone"
        assert driven.answer("Three?", new=False) == reference.answer("Three?", new=False)
    assert KEY not in f"{failed.value} {driven.events}"
    assert not any(KEY.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_upsert_is_for_the_first_text_only(settings_for):
    with qdrant_server() as fake:
        driven = Driven(settings_for(length=300, retriever="qdrant", url=fake.url, upsert=True))
        uploaded, private = set(fake.collections), settings_for(length=200).dataset
        driven.session.open(replace(driven.of(Status)[-1].settings, dataset=private), driven.job)
        assert uploaded and set(fake.collections) == uploaded
    assert driven.session.settings.retriever == "native"


@pytest.mark.parametrize("asked", [{"upsert": True}, {"upsert": False}, {"indexes": ("qdrant",)}], ids=str)
def test_a_server_that_refuses_leaves_a_chat_with_its_tail_and_is_marked_until_the_key_changes(asked, settings_for):
    with qdrant_server(KEY) as fake:
        remote = {"retriever": "qdrant+tailm", "url": fake.url, "api_key": Secret("wrong"), "n_retrieved": 16}
        settings = settings_for(length=300, upsert=asked.get("upsert", False), **remote)
        driven = Driven(settings, indexes=asked.get("indexes", ()))
        assert driven.session.settings.retriever == "native+tailm"
        assert "HTTP 401" in driven.of(Notice)[-1].text

        def obstacle():
            return next(each.obstacle for each in driven.of(Status)[-1].choices if each.spec == "qdrant+tailm")

        with pytest.raises(KvtuiError, match="HTTP 401"):
            driven.session.configure(settings, driven.job)
        assert obstacle() == "key refused"
        driven.session.configure(replace(driven.session.settings, api_key=Secret(KEY)), driven.job)
        assert obstacle() == ""


def test_a_stop_does_not_wait_for_a_server_that_hangs(settings_for, monkeypatch):
    monkeypatch.setattr(search, "HANGING_S", 0)
    job, released = Job(), threading.Event()

    def hang(request):
        job.stop()
        released.wait(60)

    with qdrant_server() as fake:
        driven = Driven(settings_for(length=300, retriever="qdrant", url=fake.url, upsert=True))
        retriever = driven.session.cache.pool.get(driven.session.settings, job)
        shape, fake.fault = driven.session.cache.model.shape, hang
        try:
            with job.running(), pytest.raises(Interrupted):
                retriever.attend(0, torch.ones(shape.heads, 1, shape.dim))
        finally:
            released.set()
