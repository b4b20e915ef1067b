"""The client's path, against a real Qdrant if KVTUI_TEST_QDRANT names its binary, and against the mock otherwise."""

import uuid

import pytest
import torch
from qdrant_client import QdrantClient, models

from kvtui.backends.backend import CPU
from kvtui.errors import IndexRefused, Interrupted
from kvtui.job import Job
from kvtui.messages import Notice, Secret, Settings
from kvtui.retrieval.indexes.qdrant import search, upload
from kvtui.retrieval.indexes.qdrant.collection import Collection
from tests.attention import assert_partial, random_context, random_query, recall_of
from tests.qdrant_binary import BINARY, KEY, real_nodes
from tests.qdrant_server import qdrant_server
from tests.retrieval.qdrant_user import User

pytestmark = [pytest.mark.usefixtures("inference"), pytest.mark.filterwarnings("ignore:Api key is used with")]


@pytest.fixture(scope="module")
def url():
    if BINARY:
        with real_nodes(1) as [node]:
            yield node.url
    else:
        with qdrant_server(KEY) as fake:
            yield fake.url


@pytest.fixture
def user(url, tmp_path):
    """With a cache of its own name, and Qdrant's own client to look at the server behind kvtui's back."""
    context = random_context(tmp_path, 300, dtype=torch.bfloat16)
    context.saved, context.fingerprint = True, f"test{uuid.uuid4().hex[:12]}"
    user = User(context, Settings(url=url, api_key=Secret(KEY)))
    user.client = QdrantClient(url, api_key=KEY, check_compatibility=False)
    yield user
    for name in user.names:
        user.client.delete_collection(name)
    user.client.close()


def counts(user):
    return [user.client.count(name).count for name in user.names]


def test_exact_search_gives_the_picks_of_topk(user, device):
    assert "Uploaded 1,200 points to 4 collections" in user.upload()
    qdrant, topk = user.open(device=device), user.open("topk", device=device)
    for layer, queries in ((0, 1), (1, 17)):
        query = random_query(user.context, device, queries)
        found, expected = qdrant.attend(layer, query), topk.attend(layer, query)
        assert torch.equal(found.picks.positions.sort().values, expected.picks.positions.sort().values)
        assert_partial(found, user.context.exact(layer, query, found.picks.positions), 2e-5)
        assert found.out.device == found.picks.positions.device == query.device
    assert (qdrant.info.kernel, qdrant.info.capturable) == ("Qdrant server, exact scan", False)


def test_points_are_positions_with_centred_keys(user):
    user.upload()
    keys, query = user.context.keys[1, 0].float(), torch.randn(64)
    request = models.QueryRequest(query=query.tolist(), limit=300, params=models.SearchParams(exact=True))
    found = user.client.query_batch_points(f"kvtui_{user.context.fingerprint}_layer01_head0", [request])[0].points
    scores = torch.tensor([point.score for point in sorted(found, key=lambda point: point.id)])
    assert torch.allclose(scores, (keys - keys.mean(0)) @ query, atol=1e-4)


def test_graph_search_waits_for_the_graphs(user):
    user.upload()
    with pytest.raises(IndexRefused, match=r"qdrant\+hnsw --upsert") as refused:
        user.open("qdrant+hnsw")
    assert (refused.value.obstacle, refused.value.missing) == ("no graph", True)
    assert "already in 4 collections with graphs" in user.upload("qdrant+hnsw")
    retriever, query = user.open("qdrant+hnsw", hnsw_ef=200), random_query(user.context, CPU)
    assert recall_of(retriever.attend(0, query).picks.positions, query, user.context.keys[0]) > 0.95
    assert retriever.info.kernel == "Qdrant server, graph search at ef 200"


def test_an_upload_that_broke_off_is_not_searched_and_resumes_without_duplicates(user, monkeypatch):
    with pytest.raises(IndexRefused, match=r"holds 0 points .* 1,200.*--upsert") as refused:
        user.open()
    assert (refused.value.obstacle, refused.value.missing) == ("not uploaded", True)
    monkeypatch.setattr(upload, "BATCH_BYTES", 200_000)
    monkeypatch.setattr(upload, "_UPLOADS_AT_ONCE", 1)
    upsert, batches = Collection.upsert, []

    def break_off(self, start, keys, values):
        batches.append(len(keys))
        if len(batches) == 5:  # one of a cluster's shards took its part, and another did not
            upsert(self, start + 40, keys[40:], values[40:])
            raise Interrupted
        upsert(self, start, keys, values)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(Collection, "upsert", break_off)
        user.upload()
    with pytest.raises(IndexRefused, match=f"holds {sum(batches) - 40} points") as refused:
        user.open()
    assert (refused.value.obstacle, refused.value.missing) == ("incomplete", True)
    events = []
    assert f"{sum(batches[:4])} were there already" in user.upload(job=Job(events.append))
    assert (events[-1].stage, events[-1].done, events[-1].total) == ("index", 1200, 1200)
    assert counts(user) == [300] * 4
    user.assert_exact(user.open())
    assert "All 1,200 points were already" in user.upload()


def test_a_point_too_many_stops_the_search_until_the_next_upload(user, monkeypatch):
    user.upload()
    retriever = user.open()
    user.client.upsert(user.names[0], models.Batch(ids=[5000], vectors=[[0.0] * 64], payloads=[{}]))
    monkeypatch.setattr(search, "RECOUNT_S", 0)
    with pytest.raises(IndexRefused, match="601 points for one layer"):
        retriever.attend(0, random_query(user.context, CPU))
    with pytest.raises(IndexRefused, match="1 of 4 collections do not match"):
        user.open()
    assert "Uploaded 300 points" in user.upload()
    assert counts(user) == [300] * 4
    user.assert_exact(retriever)


def test_a_collection_that_kvtui_did_not_make_is_left_alone(user):
    user.client.create_collection(user.names[1], models.VectorParams(size=64, distance=models.Distance.DOT))
    for action in (user.upload, user.open):
        with pytest.raises(IndexRefused, match=f"{user.names[1]}.*not labelled") as refused:
            action()
        assert not refused.value.missing
    assert user.client.count(user.names[1]).count == 0


def test_equal_keys_give_n_distinct_picks(user):
    user.context.keys[:] = user.context.keys[:, :, :1]
    user.upload()
    found = user.open().attend(0, query := random_query(user.context, CPU))
    assert (found.picks.positions.sort().values.diff() > 0).all()
    assert_partial(found, user.context.exact(0, query, found.picks.positions), 2e-5)


def test_shard_and_replica_counts_are_set_on_new_collections(user):
    user.upload(qdrant_shards=3, qdrant_replicas=2)
    params, events = user.client.get_collection(user.names[0]).config.params, []
    assert (params.shard_number, params.replication_factor) == (3, 2)
    user.upload(job=Job(events.append), qdrant_shards=5, qdrant_replicas=2)
    assert ["number of shards, 3" in event.text for event in events if isinstance(event, Notice)] == [True]
