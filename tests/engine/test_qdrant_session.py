"""A conversation over a Qdrant server that fails, with the engine around it."""

import pytest
from msgspec.structs import replace

from kvtui.errors import KvtuiError
from kvtui.messages import Answered, Secret
from kvtui.retrieval.qdrant import server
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
