"""Embedded Qdrant shards: right answers, a graph that is really used, and builds that can break off."""

import gc
import io
import shutil
import subprocess
import sys
import threading

import psutil
import pytest
import torch
from filelock import FileLock

from kvtui.backends.backend import CPU
from kvtui.errors import IndexRefused, Interrupted, KvtuiError, UsageError
from kvtui.job import Job
from kvtui.kv.residency import KVResidency
from kvtui.messages import Notice, Progress, Settings
from kvtui.retrieval.contract import BuildContext, build_retriever
from kvtui.retrieval.indexes.edge import index as edge_index
from kvtui.retrieval.indexes.edge import search
from kvtui.retrieval.indexes.edge.index import ShardIndex
from kvtui.retrieval.indexes.edge.shard import LABEL, allocated_bytes
from kvtui.retrieval.registry import parse_spec
from tests.attention import assert_partial, random_context, random_query, recall_of

pytestmark = pytest.mark.usefixtures("inference")
NAMES = ["layer00_head0", "layer00_head1", "layer01_head0", "layer01_head1"]


def saved(folder, length=400, **options):
    context = random_context(folder, length, **options)
    context.saved = True
    return context


def index_of(context, spec="edge"):
    return ShardIndex(context, parse_spec(spec), Settings())


def opened(context, spec="edge", n=32, residency=None, job=None, **settings):
    residency = residency or KVResidency(context, CPU)
    return build_retriever(BuildContext(parse_spec(spec), residency, job or Job(), n, settings=Settings(**settings)))


def assert_exact(retriever, context, layer=1, queries=3):
    query = random_query(context, CPU, queries)
    found = retriever.attend(layer, query)
    assert recall_of(found.picks.positions, query, context.keys[layer]) == 1
    assert_partial(found, context.exact(layer, query, found.picks.positions), 2e-5)


def labels(folder):
    """Each build of a shard has another, as Qdrant names its segments at random."""
    return {path.parent.name: path.read_bytes() for path in folder.glob(f"layer*/{LABEL}")}


def largest(shard, name):
    return max(shard.rglob(name), key=lambda path: (path.stat().st_blocks, path.stat().st_size))


def flip(path, offset=100):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1]))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    context = saved(tmp_path_factory.mktemp("original"))
    index_of(context, "edge+hnsw").build(Job())
    return context.folder / "edge"


@pytest.fixture
def built(original, tmp_path):
    subprocess.run(["cp", "-R", original, tmp_path / "edge"], check=True)  # shutil would write out the holes
    return saved(tmp_path)


@pytest.mark.parametrize(("dtype", "dim"), [(torch.bfloat16, 64), (torch.float16, 48), (torch.float32, 80)])
def test_exact_search_gives_the_picks_of_topk(dtype, dim, tmp_path, device):
    context = random_context(tmp_path, 700, dim=dim, dtype=dtype, layers=1)
    index_of(context).build(Job())
    edge, topk = (opened(context, spec, residency=KVResidency(context, device)) for spec in ("edge", "topk"))
    query = random_query(context, device, 19)  # more than one request holds
    found, expected = edge.attend(0, query), topk.attend(0, query)
    assert torch.equal(found.picks.positions.sort().values, expected.picks.positions.sort().values)
    assert_partial(found, context.exact(0, query, found.picks.positions), 2e-5)
    assert found.out.device == found.lse.device == found.picks.scores.device == query.device


def test_only_hnsw_walks_the_graph_and_its_recall_moves_with_ef(tmp_path):
    context = saved(tmp_path, 3000, layers=1)
    index_of(context).build(Job())
    before = opened(context, n=8, residency=(residency := KVResidency(context, CPU)))
    with pytest.raises(IndexRefused, match="without a graph") as refused:
        opened(context, "edge+hnsw")
    assert (refused.value.obstacle, refused.value.missing) == ("no graph", True)
    index_of(context, "edge+hnsw").build(Job())
    query = random_query(context, CPU, 8)

    def recall(spec, ef):
        retriever = opened(context, spec, 8, residency, hnsw_ef=ef)
        return recall_of(retriever.attend(0, query).picks.positions, query, context.keys[0]), retriever.info.kernel

    (narrow, kernel), (wide, _) = recall("edge+hnsw", 1), recall("edge+hnsw", 512)
    assert narrow < 0.8 and wide > 0.98
    assert kernel == "embedded Qdrant, graph search at ef 8"
    assert recall("edge", 1) == (1, "embedded Qdrant, exact scan")
    assert_exact(before, context, 0)  # its files have been replaced under it


def test_a_graph_that_reaches_too_few_keys_gives_way_to_a_scan_and_says_so(tmp_path):
    context, events = random_context(tmp_path, 900, layers=1), []
    context.keys[:] = context.keys[:, :, :1]
    index_of(context, "edge+hnsw").build(Job())
    retriever, query = opened(context, "edge+hnsw", 800, job=Job(events.append)), random_query(context, CPU)
    for _ in range(2):
        found = retriever.attend(0, query)
    assert found.picks.positions.shape[-1] == 800
    assert (found.picks.positions.sort().values.diff() > 0).all()
    assert_partial(found, context.exact(0, query, found.picks.positions), 2e-5)
    assert ["exact scan" in event.text for event in events if isinstance(event, Notice)] == [True]


def test_reading_and_copying_leave_shards_sound(built):
    for spec in ("edge", "edge+hnsw"):
        opened(built, spec).attend(0, random_query(built, CPU))
    page = largest(built.folder / "edge" / NAMES[0], "page_0.dat")
    page.write_bytes(page.read_bytes())  # as a copy without holes would be
    before, index = labels(built.folder / "edge"), index_of(built)
    assert index.check(Job()) == {}
    assert "sound" in index.build(Job())
    assert labels(index.folder) == before


DAMAGES = {
    "a key": lambda shard: flip(largest(shard, "matrix.dat")),
    "a value": lambda shard: flip(largest(shard, "page_0.dat")),
    "a hole": lambda shard: flip(largest(shard, "page_0.dat"), 2**24),
    "the links": lambda shard: largest(shard, "links*").write_bytes(b""),
    "a lost file": lambda shard: largest(shard, "id_tracker.mappings").unlink(),
    "the label": lambda shard: (shard / LABEL).write_bytes(b"\xff{"),
    "the centre": lambda shard: flip(shard / LABEL, (shard / LABEL).read_bytes().index(b".") + 1),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_damage_is_found_refused_and_repaired(damage, built):
    index = index_of(built)
    DAMAGES[damage](index.folder / NAMES[2])
    before = labels(index.folder)
    assert {name: fault.split(":")[0] for name, fault in index.check(Job()).items()} == {NAMES[2]: "damaged"}
    with pytest.raises(IndexRefused, match=NAMES[2]) as refused:
        opened(built)
    assert (refused.value.obstacle, refused.value.missing) == ("damaged", True)
    assert NAMES[2] in index.build(Job())
    assert [name for name in NAMES if labels(index.folder)[name] != before[name]] == [NAMES[2]]
    index_of(built, "edge+hnsw").require()  # the repair kept the graph
    assert_exact(opened(built), built)


def test_shards_of_another_cache_or_head_are_stale(built):
    index = index_of(built)
    shutil.rmtree(index.folder / NAMES[0])
    (index.folder / NAMES[1]).rename(index.folder / NAMES[0])
    assert index.check(Job()) == {NAMES[0]: "stale: built for another head", NAMES[1]: "not built"}
    built.fingerprint = "another"
    with pytest.raises(IndexRefused, match="another cache") as refused:
        index.require()
    assert refused.value.obstacle == "stale"


def test_a_later_format_is_not_overwritten(built):
    label = built.folder / "edge" / NAMES[0] / LABEL
    label.write_text('{"version": 99}')
    with pytest.raises(IndexRefused, match="Update kvtui") as refused:
        index_of(built).build(Job())
    assert not refused.value.missing
    assert label.read_text() == '{"version": 99}'


def test_only_the_named_shards_are_built_again(built):
    index = index_of(built)
    before = labels(index.folder)
    with pytest.raises(UsageError, match=r"'\.\./layer00_head0'.*layer00_head0 to layer01_head1"):
        index.build(Job(), [NAMES[0], "../layer00_head0"])
    index.build(Job(), [NAMES[3], NAMES[1], NAMES[1]])
    assert [name for name in NAMES if labels(index.folder)[name] != before[name]] == [NAMES[1], NAMES[3]]


def test_a_cancelled_build_leaves_whole_shards_and_no_process_and_resumes(tmp_path, monkeypatch):
    context, stop = saved(tmp_path, layers=3), threading.Event()
    index, children = index_of(context), psutil.Process().children()
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    feed = edge_index.ShardBuild._feed

    def stop_at_the_third(self, pipe, draft, head, centre):
        if head == (1, 0):
            stop.set()
            self._stopped.wait(30)
        feed(self, pipe, draft, head, centre)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(edge_index.ShardBuild, "_feed", stop_at_the_third)
        index.build(Job(stop=stop))
    assert sorted(path.name for path in index.folder.iterdir() if path.is_dir()) == NAMES[:2]
    assert psutil.Process().children() == children
    with pytest.raises(IndexRefused, match="4 of 6 edge shards are not built"):
        index.require()
    kept, events = labels(index.folder), []
    (index.folder / f".{'0' * 32}.draft").mkdir()
    assert "Built 4 of 6" in index.build(Job(events.append))
    assert kept.items() <= labels(index.folder).items()
    assert not list(index.folder.glob(".*.draft"))
    assert (events[-1].stage, events[-1].done, events[-1].total) == ("index", 4, 4)
    assert_exact(opened(context), context)


def test_a_second_builder_waits(built):
    stop, labels_seen = threading.Event(), []

    def listen(event: Progress):
        labels_seen.append(event.label)
        stop.set()

    with FileLock(built.folder / "edge" / ".lock"), pytest.raises(Interrupted):
        index_of(built).build(Job(listen, stop), NAMES[:1])
    assert labels_seen == ["Waiting for another kvtui that is building these shards"]


def test_a_writer_that_fails_is_reported_and_the_old_shard_stays(built, monkeypatch, tmp_path):
    (script := tmp_path / "writer.py").write_text("raise SystemExit('No space left on device')")
    monkeypatch.setattr(edge_index, "WRITER", script)
    with pytest.raises(KvtuiError, match=f"{NAMES[1]} could not be built.*No space left"):
        index_of(built).build(Job(), NAMES[1:2])
    assert index_of(built).check(Job()) == {}


def test_a_full_disk_is_refused_before_the_build(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(KvtuiError, match=r"4 edge shards need .* 1\.0 kB is free"):
        index_of(saved(tmp_path)).build(Job())


def test_contexts_that_are_not_saved_keep_apart_and_leave_nothing(tmp_path, monkeypatch):
    for stream in ("stdin", "stdout", "stderr"):  # with no descriptors, as in the app
        monkeypatch.setattr(sys, stream, io.StringIO())
    first, second = (random_context(tmp_path, 200, layers=1) for _ in range(2))
    second.keys.neg_()
    index_of(first).build(Job())
    with pytest.raises(IndexRefused, match="not built"):
        index_of(second).require()
    index_of(second).build(Job())
    assert_exact(opened(first), first, 0)
    assert_exact(opened(second), second, 0)
    del first, second
    gc.collect()
    assert list(tmp_path.iterdir()) == []


def test_retrievers_share_open_shards_which_hold_no_descriptors(built, monkeypatch):
    residency, descriptors = KVResidency(built, CPU), psutil.Process().num_fds()
    first = opened(built, residency=residency)
    assert_exact(first, built)
    assert psutil.Process().num_fds() <= descriptors
    monkeypatch.setattr(search.edge, "EdgeShard", None)
    assert opened(built, "edge+hnsw", 5, residency, hnsw_ef=300).info.keys_read == 5


def test_the_estimate_is_near_the_allocated_size(tmp_path):
    context = saved(tmp_path, 4000, layers=1, dtype=torch.bfloat16)
    index_of(context).build(Job())
    estimate = ShardIndex.cost(context.shape, context.length, parse_spec("edge")).size
    assert estimate == pytest.approx(allocated_bytes(tmp_path / "edge"), rel=0.25)
