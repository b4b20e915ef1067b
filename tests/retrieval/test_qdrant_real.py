"""What only a real Qdrant can show: that the mock answers as it does, and what the loss of a node does."""

import httpx
import pytest
from msgspec.structs import replace

from kvtui.errors import IndexRefused, KvtuiError
from kvtui.job import Job
from kvtui.messages import Notice, Secret, Settings
from kvtui.retrieval.indexes.qdrant import upload
from kvtui.retrieval.indexes.qdrant.collection import Collection
from tests.attention import random_context
from tests.qdrant_binary import KEY, needs_binary, real_nodes, wait_until
from tests.qdrant_server import qdrant_server
from tests.retrieval.qdrant_user import User
from tests.tiny import Driven

pytestmark = [needs_binary]
VECTORS = {"vectors": {"size": 2, "distance": "Dot"}}
SEARCH = {"searches": [{"query": [1, 0.5], "limit": 5, "params": {"exact": True}, "with_payload": True}]}
SCRIPT = [
    ("GET", "/exists", None),
    ("GET", "", None),
    ("DELETE", "", None),
    ("POST", "/points/count", {"exact": True}),
    ("POST", "/points/query/batch", SEARCH),
    ("PUT", "", VECTORS),
    ("PUT", "", VECTORS),
    ("GET", "/exists", None),
    ("GET", "/nothing", None),
    ("POST", "/points/query/batch", SEARCH),
    ("PUT", "/points?wait=true", {"batch": {"ids": [3, 4], "vectors": [[1, 2], [3, 4]], "payloads": [{"v": "a"}] * 2}}),
    ("PUT", "/points?wait=true", {"batch": {"ids": [5], "vectors": [[1, 2, 3]], "payloads": [{}]}}),
    ("PUT", "/points?wait=true", {"padding": "x" * 2**25}),
    ("POST", "/points/count", {"exact": True, "filter": {"must": [{"has_id": [2, 3]}]}}),
    ("POST", "/points/query/batch", SEARCH),
    ("PATCH", "", {"optimizers_config": {"indexing_threshold": 1}}),
    ("DELETE", "", None),
]


def replies(url):
    def steady(fields):
        return {name: value for name, value in fields.items() if name not in ("time", "version", "operation_id")}

    with httpx.Client(base_url=f"{url}/collections") as client:
        for key in ({}, {"api-key": "wrong"}):
            reply = client.get("/c/exists", headers=key)
            yield reply.status_code, reply.text
        for method, path, body in SCRIPT:
            reply = client.request(method, f"/c{path}", json=body, headers={"api-key": KEY})
            yield method, path, reply.status_code, reply.content and reply.json(object_hook=steady)


def test_the_mock_answers_as_qdrant_does():
    with real_nodes(1) as [node], qdrant_server(KEY) as fake:
        assert [pair for pair in zip(replies(fake.url), replies(node.url), strict=True) if pair[0] != pair[1]] == []


@pytest.fixture
def nodes():
    with real_nodes(3) as nodes:
        yield nodes


def on_cluster(settings, nodes):
    url = ",".join(node.url for node in nodes)
    return replace(settings, url=url, api_key=Secret(KEY), qdrant_shards=3, qdrant_replicas=2)


def all_active(node, names):
    layouts = [node.get(f"/collections/{name}/cluster") for name in names]
    return all(shard["state"] == "Active" for each in layouts for shard in each["local_shards"] + each["remote_shards"])


@pytest.mark.usefixtures("inference")
def test_an_upload_outlives_a_node_which_then_catches_up(nodes, tmp_path, monkeypatch):
    context = random_context(tmp_path, 300, layers=1)
    context.saved = True
    user, upsert, batches, events = User(context, on_cluster(Settings(), nodes)), Collection.upsert, [], []

    def kill_the_leader(self, *batch):
        batches.append(None)
        if len(batches) == 2:
            nodes[0].kill()
        upsert(self, *batch)

    monkeypatch.setattr(upload, "BATCH_BYTES", 200_000)
    monkeypatch.setattr(upload, "_UPLOADS_AT_ONCE", 1)  # so that the second collection is made without the node
    monkeypatch.setattr(Collection, "upsert", kill_the_leader)
    assert "Uploaded 600 points" in user.upload(job=Job(events.append))
    assert any(f"{nodes[0].url} failed" in event.text for event in events if isinstance(event, Notice))
    user.assert_exact(user.open())
    nodes[0].start()
    wait_until(lambda: all(all_active(node, user.names) for node in nodes))
    nodes[1].kill()  # some shards are now only on the node that missed the upload
    user.assert_exact(user.open(url=nodes[0].url, n=300))


@pytest.mark.usefixtures("inference")
def test_an_upload_that_missed_a_replica_resumes_with_that_replica(nodes, tmp_path, monkeypatch):
    """Collections of earlier versions fail a write that misses a replica, and keep that replica in service."""
    context = random_context(tmp_path, 300, layers=1)
    context.saved = True
    user = User(context, on_cluster(Settings(), nodes))
    user.upload()
    with httpx.Client(base_url=f"{nodes[0].url}/collections", headers={"api-key": KEY}, timeout=20) as client:
        client.patch(user.names[0], json={"params": {"write_consistency_factor": 2}}).raise_for_status()
        client.post(f"{user.names[0]}/points/delete?wait=true", json={"points": list(range(99))}).raise_for_status()
    nodes[2].kill()
    with pytest.raises(KvtuiError, match="failed while uploading"):
        user.upload()
    nodes[2].start()
    wait_until(lambda: all(all_active(node, user.names) for node in nodes))
    for node in nodes:
        with pytest.raises(IndexRefused, match="1 of 2 collections do not match"):
            user.open(url=node.url)
    assert "Uploaded 300 points" in user.upload()
    user.assert_exact(user.open(url=nodes[2].url, n=300))


def test_an_answer_outlives_one_node_and_ends_with_its_cause_without_two(nodes, settings_for):
    local, steps, victims = settings_for(length=300, retriever="topk", n_retrieved=16), [], []

    def kill_in_mid_answer():
        steps.append(None)
        if len(steps) == 4 and victims:
            victims.pop().kill()

    remote = on_cluster(replace(local, retriever="qdrant", upsert=True), nodes)
    driven, reference = Driven(remote, kill_in_mid_answer), Driven(local)
    steps.clear()
    victims.append(nodes[0])
    assert driven.answer("One?") == reference.answer("One?")
    assert not victims
    steps.clear()
    victims.append(nodes[1])
    with pytest.raises(KvtuiError, match=r"failed while (searching|counting) .* on 3 nodes") as failed:
        driven.answer("Two?", new=False)
    assert "HTTP 500" in str(failed.value)
