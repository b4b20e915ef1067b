import hnswlib
import numpy as np
import pytest
import torch

from kvtui.backends.backend import CPU
from kvtui.errors import IndexRefused, Interrupted
from kvtui.job import Job
from kvtui.kv.residency import KVResidency
from kvtui.messages import Notice, Progress, Settings
from kvtui.retrieval.contract import BuildContext, build_retriever
from kvtui.retrieval.indexes.hnsw.graph import EDGES, Graph, M, assemble, build_graph, find, with_edges
from kvtui.retrieval.indexes.hnsw.index import GraphIndex
from kvtui.retrieval.indexes.hnsw.projection import TOP, projection_edges
from kvtui.retrieval.registry import parse_spec
from tests.attention import assert_partial, random_context, random_query, recall_of, retriever_for

pytestmark = pytest.mark.usefixtures("inference")


def gaussian(count, dim=16, seed=0):
    return np.random.default_rng(seed).standard_normal((count, dim), np.float32)


def saved(folder, length=400):
    context = random_context(folder, length)
    context.saved = True
    return context


def opened(spec, context):
    return build_retriever(BuildContext(parse_spec(spec), KVResidency(context, CPU), Job(), 32))


@pytest.mark.parametrize("threads", [1, 3])
def test_an_assembled_index_holds_each_key_under_its_position(threads):
    keys = gaussian(3000)
    index = assemble(build_graph(keys, threads, Job()), keys)
    assert np.array_equal(index.get_items(np.arange(3000)), keys)
    rows = gaussian(20, seed=1)
    assert np.array_equal(find(index, rows, 1, 200)[0][:, 0], (rows @ keys.T).argmax(1))


def test_an_assembled_index_searches_as_the_one_that_hnswlib_built():
    keys, rows, order = gaussian(3000), gaussian(50, seed=1), np.random.default_rng(0).permutation(3000)
    theirs = hnswlib.Index("ip", 16)
    theirs.init_index(3000, M=M, ef_construction=100)
    theirs.add_items(keys[order], order, num_threads=1)
    theirs.set_ef(1)  # so narrow that the result depends on every link
    expected = theirs.knn_query(rows, 1)[0]
    assert (expected[:, 0] != (rows @ keys.T).argmax(1)).any()
    graph = build_graph(keys, 1, Job())
    for each in (graph, with_edges(graph, np.full((3000, EDGES), -1, np.int32))):
        assert np.array_equal(find(assemble(each, keys), rows, 1, 1)[0], expected)


def without_links(count):
    links, upper = np.zeros((count, 1 + 2 * M), np.int32), np.zeros((0, 1 + M), np.int32)
    return Graph(np.arange(count, dtype=np.int32), links, np.zeros(count, np.int32), upper, np.zeros(1, np.int32))


def test_an_added_edge_is_followed():
    keys, edges = np.eye(16, dtype=np.float32)[:3], np.full((3, EDGES), -1, np.int32)
    assert find(assemble(without_links(3), keys), keys[2:], 2, 8) is None
    edges[0, 0] = 2
    assert find(assemble(with_edges(without_links(3), edges), keys), keys[2:], 2, 8)[0].tolist() == [[2, 0]]


def test_edges_join_the_keys_that_share_most_of_their_queries_and_are_not_yet_linked():
    keys, queries = gaussian(500), gaussian(60, seed=1)
    graph = build_graph(keys, 1, Job())
    edges = projection_edges(graph, keys, queries, Job())
    tops = [set(np.argsort(-keys @ query)[:TOP]) for query in queries]
    asked = [{index for index, top in enumerate(tops) if position in top} for position in graph.positions]
    for node in range(0, 500, 25):
        linked = {node, *graph.links[node, 1 : 1 + graph.links[node, 0]]}
        cosine = [
            0 if other in linked else len(asked[node] & asked[other]) / max(1, len(asked[other])) ** 0.5
            for other in range(500)
        ]
        expected = [value for value in sorted(cosine, reverse=True)[:EDGES] if value]
        assert [cosine[other] for other in edges[node] if other >= 0] == pytest.approx(expected)


def test_a_wider_beam_finds_more(tmp_path):
    context = random_context(tmp_path, 3000, layers=1)
    query, residency = random_query(context, CPU, 8), KVResidency(context, CPU)
    narrow, wide = (
        build_retriever(BuildContext(parse_spec("hnsw"), residency, Job(), 8, settings=Settings(hnsw_ef=ef)))
        for ef in (8, 512)
    )
    recalls = [
        recall_of(each.attend(0, query).picks.positions, query, context.keys[0]) for each in (narrow, wide, narrow)
    ]
    assert recalls[0] == recalls[2] < 0.9
    assert recalls[1] > 0.99


def test_a_graph_that_reaches_too_few_keys_is_scanned_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr("kvtui.retrieval.indexes.hnsw.index.build_graph", lambda keys, *_: without_links(len(keys)))
    context, events = random_context(tmp_path, 500), []
    retriever, query = retriever_for("hnsw", context, CPU, job=Job(events.append)), random_query(context, CPU, 3)
    found = [retriever.attend(layer, query) for layer in (1, 0)][-1]
    assert recall_of(found.picks.positions, query, context.keys[0]) == 1
    assert_partial(found, context.exact(0, query, found.picks.positions), 2e-5)
    assert sum(isinstance(event, Notice) and "scanned exactly" in event.text for event in events) == 1
    assert "scanned" in retriever.info.kernel


def test_a_stopped_build_is_refused_and_then_resumed(tmp_path):
    context = saved(tmp_path)
    index = GraphIndex(context, parse_spec("hnsw"), Settings())
    index.build(Job())
    plain = {path: path.stat().st_mtime_ns for path in tmp_path.glob("hnsw/*.safetensors")}
    index = GraphIndex(context, parse_spec("hnsw+proj"), Settings())
    job = Job(lambda event: job.stop() if isinstance(event, Progress) else None)
    with pytest.raises(Interrupted):
        index.build(job)
    with pytest.raises(IndexRefused, match="not built"):
        opened("hnsw+proj", context)
    assert "Recall is not measured" in index.build(Job())
    assert {path: path.stat().st_mtime_ns for path in plain} == plain
    query = random_query(context, CPU)
    assert recall_of(opened("hnsw+proj", context).attend(1, query).picks.positions, query, context.keys[1]) > 0.95


@pytest.mark.parametrize("name", ["layer01_head0", "layer00_head1.proj"])
@pytest.mark.parametrize("harm", ["altered", "cut", "swapped"])
def test_a_damaged_file_is_named_never_searched_and_rebuilt(name, harm, tmp_path):
    context = saved(tmp_path, 150)
    retriever_for("hnsw+proj", context, CPU)
    path = tmp_path / "hnsw" / f"{name}.safetensors"
    whole = path.read_bytes()
    other = (tmp_path / "hnsw" / "layer00_head0.safetensors").read_bytes()
    path.write_bytes({"altered": whole[:-4] + b"\x7f" * 4, "cut": whole[:-40], "swapped": other}[harm])
    with pytest.raises(IndexRefused, match=name):
        opened("hnsw+proj", context)
    retriever_for("hnsw+proj", context, CPU)
    assert path.read_bytes() == whole


def test_keys_far_off_centre_are_found_as_well_as_centred_ones(tmp_path):
    context = random_context(tmp_path, 2000, layers=1)
    context.keys += 30 * torch.randn(64)
    query = random_query(context, CPU, 8)
    assert (
        recall_of(retriever_for("hnsw", context, CPU).attend(0, query).picks.positions, query, context.keys[0]) > 0.95
    )
