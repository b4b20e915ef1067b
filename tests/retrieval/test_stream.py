import re
import time

import pytest
import torch

from kvtui.backends import memory
from kvtui.errors import KvtuiError
from kvtui.job import Job
from tests.attention import assert_partial, random_context, random_query, retriever_for
from tests.conftest import needs_cuda

pytestmark = pytest.mark.usefixtures("inference")
TOKEN_BYTES = 2 * 2 * 2 * 64 * 4  # layers, K and V, KV heads, dim, float32
ARENA_TOKENS = 1500
SMALLEST_RING = 2 * 256 * TOKEN_BYTES // 2
CUDA = torch.device("cuda", 0)


def one_pass(stream, context, device, queries=1):
    for layer in range(len(context.keys)):
        query = random_query(context, device, queries)
        assert_partial(stream.attend(layer, query), context.exact(layer, query), 2e-5)


@pytest.mark.parametrize(
    "length", [ARENA_TOKENS - 1, ARENA_TOKENS, ARENA_TOKENS + 1, 4 * ARENA_TOKENS, 4 * ARENA_TOKENS + 77]
)
def test_stream_equals_exact_attention_on_both_sides_of_the_arena_s_size(length, device, tmp_path):
    context = random_context(tmp_path, length)
    stream = retriever_for("stream", context, device, arena=ARENA_TOKENS * TOKEN_BYTES)
    for queries in (1, 1, 7):
        one_pass(stream, context, device, queries)
    paging, traffic = stream.paging(), stream.traffic()
    assert (paging.streamed_tokens > 0) == (length > ARENA_TOKENS)
    assert paging.resident_bytes + paging.ring_bytes <= ARENA_TOKENS * TOKEN_BYTES
    assert (traffic.passes, traffic.streamed_bytes) == (3, 3 * (length - paging.resident_tokens) * TOKEN_BYTES)


@pytest.mark.parametrize("position", [100, 101, 355, 356, 611, 612, 1000, 1299])
def test_a_planted_key_is_found_in_every_page_and_at_their_edges(position, device, tmp_path):
    context = random_context(tmp_path, 1300, group=1)
    query = random_query(context, device)
    context.keys[1, :, position] = 4 * query[:, 0].cpu()
    stream = retriever_for("stream", context, device, arena=SMALLEST_RING + 100 * TOKEN_BYTES)
    assert (stream.paging().resident_tokens, stream.paging().page_tokens) == (100, 256)
    torch.testing.assert_close(
        stream.attend(1, query).out[:, 0].cpu(), context.values[1, :, position], atol=1e-3, rtol=0
    )


def test_the_split_moves_as_live_tokens_grow(device, tmp_path):
    context = random_context(tmp_path, 1000)
    stream = retriever_for("stream", context, device, arena=ARENA_TOKENS * TOKEN_BYTES)
    resident = []
    for live_tokens in (256, 512, 1024, 256):
        stream.make_room(live_tokens)
        one_pass(stream, context, device)
        assert stream.info.device_bytes + live_tokens * TOKEN_BYTES <= ARENA_TOKENS * TOKEN_BYTES
        resident.append(stream.paging().resident_tokens)
    assert resident == [1000, 1500 - 512 - 256, 1500 - 1024 - 256, 1000]


def test_a_pass_that_was_interrupted_does_not_spoil_the_next(device, tmp_path):
    context = random_context(tmp_path, 1300, layers=3)
    stream = retriever_for("stream", context, device, resident_tokens=0)
    stream.attend(0, random_query(context, device))
    one_pass(stream, context, device)


def test_too_small_an_arena_is_refused_with_the_smallest_that_works(device, tmp_path):
    context = random_context(tmp_path, 3000)
    with pytest.raises(KvtuiError, match="--arena") as refusal:
        retriever_for("stream", context, device, arena=1000, live_tokens=256)
    smallest = int(re.search(r"works is ([\d,]+) bytes", str(refusal.value))[1].replace(",", ""))
    one_pass(retriever_for("stream", context, device, arena=smallest, live_tokens=256), context, device)
    with pytest.raises(KvtuiError, match="too small"):
        retriever_for("stream", context, device, arena=smallest - 1, live_tokens=256)


@pytest.mark.parametrize(
    ("spec", "row_bytes"), [("stream+q8", 68 + 68), ("stream+q4", 36 + 36), ("stream+q8q4", 68 + 36)]
)
def test_packed_rows_cross_the_bus_packed(spec, row_bytes, device, tmp_path):
    context = random_context(tmp_path, 1068)
    stream = retriever_for(spec, context, device, resident_tokens=0)
    for layer in range(2):
        stream.attend(layer, random_query(context, device))
    assert stream.traffic().streamed_bytes == 2 * 2 * 1000 * row_bytes


def test_slow_copies_on_a_cpu_are_waited_for(tmp_path, monkeypatch):
    context, device = random_context(tmp_path, 1300), torch.device("cpu")
    stream = retriever_for("stream", context, device, arena=SMALLEST_RING)
    copy = stream.streamer.lane.copy
    monkeypatch.setattr(stream.streamer.lane, "copy", lambda copies: (time.sleep(0.01), copy(copies)))
    one_pass(stream, context, device)


def differing_steps(tmp_path, monkeypatch, slowed, steps, captured, sabotage=None):
    """With the smallest ring: the steps whose outputs are not bit for bit those of an unhurried pass."""
    context = random_context(tmp_path, 1000)
    stream = retriever_for("stream", context, CUDA, arena=SMALLEST_RING)
    assert (stream.paging().slots, stream.paging().page_tokens, stream.paging().resident_tokens) == (2, 256, 0)
    queries, query = [random_query(context, CUDA) for _ in range(7)], random_query(context, CUDA)

    def step():
        return torch.stack([stream.attend(layer, query).out for layer in range(2)])

    expected = [(query.copy_(each), step())[1] for each in queries]
    for each, outputs in zip(queries, expected, strict=True):
        assert (outputs[1].cpu() - context.exact(1, each)[0]).abs().max() < 1e-4
    owner, name = (stream.streamer.lane, "copy") if slowed == "copies" else (stream.streamer._kernels, "attend")
    plain = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: (torch.cuda._sleep(600_000), plain(*arguments))[1])
    if sabotage:
        monkeypatch.setattr(torch.cuda.Stream, sabotage, lambda *arguments: None)
    graph = torch.cuda.CUDAGraph()
    if captured:
        with torch.cuda.graph(graph):
            outputs = step()
    wrong = torch.zeros((), device=CUDA)
    for index in range(steps):
        query.copy_(queries[index % 7])
        if captured:
            graph.replay()
        wrong += ((outputs if captured else step()) != expected[index % 7]).any()
    return int(wrong)


@needs_cuda
@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("slowed", ["copies", "compute"])
def test_no_slot_is_read_early_or_overwritten(slowed, captured, tmp_path, monkeypatch):
    assert differing_steps(tmp_path, monkeypatch, slowed, 2000, captured) == 0


@needs_cuda
@pytest.mark.parametrize(("slowed", "sabotage"), [("copies", "wait_event"), ("compute", "wait_stream")])
def test_the_race_test_fails_without_the_events(slowed, sabotage, tmp_path, monkeypatch):
    assert differing_steps(tmp_path, monkeypatch, slowed, 50, False, sabotage) > 0
    torch.cuda.synchronize()


@needs_cuda
@pytest.mark.parametrize("spec", ["native", "native+tailq", "native+tailm"])
def test_native_gives_the_same_from_pinned_rows_as_from_the_device(spec, tmp_path, monkeypatch):
    context = random_context(tmp_path, 9000)
    near = retriever_for(spec, context, CUDA)
    monkeypatch.setattr("kvtui.kv.placement._ROWS_SHARE", 0)
    far = retriever_for(spec, context, CUDA)
    assert (near.info.ram_bytes, far.info.ram_bytes) == (0, 9000 * TOKEN_BYTES)
    for layer, queries in ((0, 1), (1, 1), (0, 5)):
        query = random_query(context, CUDA, queries)
        torch.testing.assert_close(far.attend(layer, query)[:2], near.attend(layer, query)[:2], atol=1e-4, rtol=0)


@needs_cuda
@pytest.mark.parametrize("queries", [65, 1024])
def test_a_long_question_streams_through_a_library_s_kernel(queries, tmp_path):
    context = random_context(tmp_path, 9000, dtype=torch.bfloat16)
    stream = retriever_for("stream", context, CUDA, resident_tokens=8500)
    query = random_query(context, CUDA, queries)
    assert_partial(stream.attend(0, query), context.exact(0, query), 2e-2)


@needs_cuda
def test_memory_that_cannot_be_pinned_is_reported_with_its_cost(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_REGISTER_PORTABLE_AND_MAPPED", 2**20)  # a flag that the driver refuses
    context, events = random_context(tmp_path, 1300), []
    stream = retriever_for("stream", context, CUDA, resident_tokens=0, job=Job(events.append))
    one_pass(stream, context, CUDA)
    assert any(re.search("could not be pinned.*more slowly", getattr(event, "text", "")) for event in events)
    assert not stream.info.capturable
    monkeypatch.setattr("kvtui.kv.placement._ROWS_SHARE", 0)
    with pytest.raises(KvtuiError, match=r"could not be pinned.*use `stream`"):
        retriever_for("native", context, CUDA)
