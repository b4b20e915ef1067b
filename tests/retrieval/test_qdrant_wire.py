"""What goes over the wire to Qdrant, and what becomes of each way in which it can fail."""

import json
import logging
import socket
import threading
import traceback

import pytest
import torch

from kvtui.backends.backend import CPU
from kvtui.errors import IndexRefused, Interrupted, KvtuiError
from kvtui.job import Job
from kvtui.messages import Notice, Secret, Settings
from kvtui.retrieval.indexes.qdrant import server, upload
from kvtui.retrieval.indexes.qdrant.address import server_url
from tests.attention import random_context, random_query
from tests.qdrant_server import DROP, Reply, error, ok, qdrant_server
from tests.retrieval.qdrant_user import User

pytestmark = pytest.mark.usefixtures("inference")
KEY = 'swordfish/"7391"+tuna'


@pytest.fixture
def fake(monkeypatch):
    monkeypatch.setattr(server, "FIRST_PAUSE_S", 0.001)
    with qdrant_server(KEY) as fake:
        yield fake


@pytest.fixture
def user(fake, tmp_path):
    context = random_context(tmp_path, 120, layers=1)
    context.saved = True
    return User(context, Settings(url=fake.url, api_key=Secret(KEY)))


@pytest.fixture
def ask(user):
    user.upload()
    retriever = user.open()
    return lambda: retriever.attend(0, random_query(user.context, CPU))


def fail(fake, action, reply, times=10**6):
    """The first so many such requests to one collection get `reply`. Gives the list of all such requests."""
    seen = []

    def fault(request):
        if request.action == action and request.collection.endswith("head0"):
            seen.append(request)
            if len(seen) <= times:
                return reply(request) if callable(reply) else reply
        return None

    fake.fault = fault
    return seen


@pytest.mark.parametrize(
    ("url", "key", "obstacle"),
    [
        (None, None, "no --url"),
        ("http://me:swordfish@{place}", None, "bad --url"),
        ("http://{place}/?api_key=swordfish", None, "bad --url"),
        ("{place}", None, "bad --url"),
        ("ftp://{place}", None, "bad --url"),
        ("http://{place}swordfish", None, "bad --url"),
        ("http://[{place}", None, "bad --url"),
        ("http://{place}/\x1b[2J", None, "bad --url"),
        ("http://{place},", None, "bad --url"),
        ("http://{place},http://me:swordfish@{place}", None, "bad --url"),
        ("http://{place}", "swordfish\n", "bad --api-key"),
        ("http://{place}", "swordfishé", "bad --api-key"),
    ],
)
def test_a_bad_address_or_key_is_refused_without_being_shown(url, key, obstacle, user, fake):
    for action in (user.upload, user.open):
        with pytest.raises(IndexRefused) as refused:
            action(url=url and url.format(place=fake.url.removeprefix("http://")), api_key=key and Secret(key))
        assert (refused.value.obstacle, refused.value.missing) == (obstacle, False)
        assert "swordfish" not in "".join(traceback.format_exception(refused.value))
    assert fake.requests == []


def test_an_address_shows_the_port_that_is_used():
    assert server_url(Settings(url="https://[::1]/qdrant/")) == "https://[::1]:6333/qdrant"


@pytest.mark.parametrize(("key", "way_out"), [(None, "Give its key with"), (Secret("wrong"), "Check the key in")])
def test_a_refused_key_is_not_tried_again(key, way_out, user):
    with pytest.raises(KvtuiError, match=f"head.: HTTP 401.*{way_out} --api-key"):
        user.open(api_key=key)


def test_a_key_that_travels_in_the_clear_is_warned_of(user, monkeypatch):
    events = []
    user.upload(job=Job(events.append))
    monkeypatch.setattr(upload, "_is_local", lambda host: False)
    user.upload(job=Job(events.append))
    assert ["unencrypted" in event.text for event in events if isinstance(event, Notice)] == [True]


def test_an_address_with_no_qdrant_says_so(user, fake):
    with pytest.raises(KvtuiError, match="no Qdrant API"):
        user.open(url=f"{fake.url}/dashboard")
    with socket.socket() as deaf, pytest.raises(KvtuiError, match="after 4 attempts: no connection could be made"):
        deaf.bind(("127.0.0.1", 0))
        user.open(url=f"http://127.0.0.1:{deaf.getsockname()[1]}")


def test_a_layer_is_one_round_of_concurrent_batches(ask, fake):
    both = threading.Barrier(2, timeout=30)  # neither head is answered until the other has asked
    fake.fault = lambda request: None if request.action != "query" or both.wait() >= 0 else DROP
    ask()
    assert [len(request.body["searches"]) for request in fake.seen("query")] == [4, 4]
    assert all(search["params"]["exact"] for request in fake.seen("query") for search in request.body["searches"])


TRANSIENT = {
    "HTTP 429, Rate limit exceeded": error(429, "Rate limit exceeded"),
    "HTTP 429": error(429, "Slow down", headers=[("Retry-After", "Wed, 21 Oct 2015 07:28:00 GMT")]),
    "HTTP 500, Service internal error": error(500, "Service internal error"),
    "HTTP 502, <h1>Bad Gateway</h1>": Reply(502, b"<h1>Bad\nGateway</h1>"),
    "connection was lost .*without sending a response": DROP,
    "connection was lost .*complete message body": ok([{"points": []}] * 4)._replace(cut=True),
}


@pytest.mark.parametrize("cause", TRANSIENT)
def test_a_passing_fault_is_retried_and_a_lasting_one_ends_with_its_cause(cause, user, fake):
    user.upload()
    retriever = user.open()
    seen = fail(fake, "query", TRANSIENT[cause], times=3)
    user.assert_exact(retriever)
    assert len(seen) == 4
    seen = fail(fake, "query", TRANSIENT[cause])
    with pytest.raises(KvtuiError, match=f"searching {user.names[0]}, after 4 attempts: .*{cause}"):
        user.assert_exact(retriever)
    assert len(seen) == 4
    fail(fake, "query", None)
    user.assert_exact(retriever)


def test_the_next_node_takes_over_from_one_that_fails_and_the_user_is_told(user, fake):
    with qdrant_server(KEY) as second:
        second.collections, events = fake.collections, []
        user.upload()
        retriever = user.open(url=f"{fake.url}, {second.url}", job=Job(events.append))
        fake.fault = lambda request: DROP
        user.assert_exact(retriever)
        asked = len(fake.requests)
        user.assert_exact(retriever)
        assert (len(fake.requests), len(second.seen("query"))) == (asked, 4)
        [notice] = [event.text for event in events if isinstance(event, Notice)]
        assert f"{fake.url} failed: the connection was lost" in notice and f"went to {second.url}" in notice
        second.fault = fake.fault
        with pytest.raises(KvtuiError, match="after 5 attempts on 2 nodes: the connection was lost"):
            user.assert_exact(retriever)
        for up, down in ((fake, second), (second, fake)):
            up.fault, down.fault = lambda request: error(500, "No replica is left"), lambda request: DROP
            with pytest.raises(KvtuiError, match=f"{up.url} failed .* No replica is left"):
                user.assert_exact(retriever)


def test_a_retry_after_beyond_all_patience_ends_at_once(ask, fake):
    seen = fail(fake, "query", error(429, "Rate limit exceeded", headers=[("Retry-After", "3600")]))
    with pytest.raises(KvtuiError, match="retry after 3600 s"):
        ask()
    assert len(seen) == 1


def test_a_silent_server_times_out(user, fake, monkeypatch):
    user.upload()
    monkeypatch.setattr(server, "_servers", {})
    monkeypatch.setattr(server, "TIMEOUT_S", 1)
    monkeypatch.setattr(server, "PATIENCE_S", 0.5)
    done = threading.Event()
    fake.fault = lambda request: DROP if done.wait(30) else None
    with pytest.raises(KvtuiError, match="no reply within 1 s"):
        user.open()
    done.set()


def hits(ids, payload="A" * 344):
    return ok([{"points": [{"id": id_, "version": 0, "score": 0.0, "payload": {"v": payload}} for id_ in ids]}] * 4)


WRONG = {
    "31 keys where 32": hits(range(31)),
    "not distinct": hits([7] * 32),
    "positions below 120": hits(range(100, 132)),
    "did not write": hits(range(32), "AAAA"),
    "another number of results": ok([]),
    "not what Qdrant's REST API gives": Reply(200, b"<html>"),
    "HTTP 404.*--upsert": error(404, "Not found"),
}


@pytest.mark.parametrize("cause", WRONG)
def test_a_wrong_reply_never_becomes_attention(cause, ask, fake):
    seen = fail(fake, "query", WRONG[cause])
    with pytest.raises(KvtuiError, match=cause):
        ask()
    assert len(seen) == 1


def test_a_graph_that_reaches_too_few_keys_gives_way_to_a_scan(user, fake):
    user.upload("qdrant+hnsw")
    fake.reach = 20
    user.assert_exact(user.open("qdrant+hnsw", hnsw_ef=4))
    asked = [request.body["searches"][0]["params"] for request in fake.seen("query")]
    assert [(params["exact"], params.get("hnsw_ef")) for params in asked] == [(False, 32)] * 2 + [(True, None)] * 2


def test_a_server_that_builds_no_graph_is_given_up(user, fake, monkeypatch):
    fake.builds_graphs = False
    monkeypatch.setattr(upload, "IDLE_S", 0)
    with pytest.raises(KvtuiError, match="2 graphs unbuilt"):
        user.upload("qdrant+hnsw")


ECHOES = {
    "an error": error(403, f"The key {KEY} may not read"),
    "where it is cut": Reply(500, f"{'x' * 290}{KEY}".encode()),
    "other JSON": Reply(500, json.dumps({"headers": {"api-key": KEY}}).encode()),
    "a rate limit": error(429, KEY, headers=[("Retry-After", "3600")]),
    "headers": error(429, "", headers=[("Retry-After", KEY)], reason=KEY),
    "a broken header": Reply(200, b"", headers=[(f"bad {KEY}", "")]),
    "a result": ok([{"points": KEY}]),
    "a payload": hits(range(32), KEY),
}


@pytest.mark.parametrize("echo", ECHOES)
def test_a_key_that_the_server_echoes_shows_nowhere(echo, ask, fake, user, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    fail(fake, "query", ECHOES[echo])
    with pytest.raises(KvtuiError) as failed:
        ask()
    shown = [*traceback.format_exception(failed.value), repr(failed.value), caplog.text, *capfd.readouterr()]
    assert "swordf" not in "".join([*shown, repr(user.settings), repr(vars(server.connect(user.settings)))])


def test_a_head_of_more_than_32_mib_goes_in_bounded_batches(fake, tmp_path):
    context = random_context(tmp_path, 5400, dim=256, layers=1, samples=1)
    context = type(context)(context.keys[:, :1], context.values[:, :1], torch.zeros(1, 1, 1, 256), 1.0, tmp_path, 10**6)
    User(context, Settings(url=fake.url, api_key=Secret(KEY))).upload()
    sizes = [request.size for request in fake.seen("upsert")]
    assert sum(sizes) > fake.max_bytes == 32 * 2**20
    assert upload.BATCH_BYTES / 2 < max(sizes) <= upload.BATCH_BYTES


def test_batches_shrink_to_a_lower_limit(user, fake):
    fake.max_bytes = 50_000
    user.upload()
    user.assert_exact(user.open())
    fake.collections.clear()
    fake.max_bytes = 1200
    with pytest.raises(KvtuiError, match=r"uploading.*larger than allowed"):
        user.upload()


@pytest.mark.parametrize("action", ["create", "upsert"])
def test_a_write_whose_reply_is_lost_is_repeated_harmlessly(action, user, fake):
    seen = fail(fake, action, lambda request: fake.serve(request)._replace(cut=True), times=1)
    user.upload()
    assert len(seen) == 2
    user.assert_exact(user.open())


def test_an_upload_that_the_server_forgets_is_an_error(user, fake):
    fail(fake, "upsert", ok({"operation_id": 0, "status": "completed"}))
    with pytest.raises(KvtuiError, match="holds 0 points of 120"):
        user.upload()


def test_an_upload_stops_while_the_server_is_silent(user, fake):
    stop, done = threading.Event(), threading.Event()
    fail(fake, "upsert", lambda request: stop.set() or (done.wait(30) and DROP))
    with pytest.raises(Interrupted):
        user.upload(job=Job(stop=stop))
    assert fake.collections[user.names[0]].points == {}
    done.set()


def test_contexts_that_are_not_saved_are_named_by_content(fake, user, tmp_path):
    users = [User(random_context(tmp_path, 120, layers=1), user.settings) for _ in range(2)]
    users[1].context.values[0, 1, -1, -1] += 1
    for each in users:
        each.upload()
    assert len(fake.collections) == 4
    users[1].assert_exact(users[1].open(n=120))


def test_retrievers_share_their_connections(user, monkeypatch):
    user.upload()
    first = user.open()
    monkeypatch.setattr(server, "Server", None)
    for retriever in (first, user.open(n=5)):
        user.assert_exact(retriever)
