"""Rows by weight in Triton, against the torch reference. Without CUDA, Triton runs in its interpreter."""

import math

import numpy as np
import pytest
import torch

from kvtui.backends import cards, reference
from kvtui.backends.kv import KV
from kvtui.backends.kv_quant import pack, unpack
from kvtui.backends.memory import pinned_empty
from kvtui.backends.partial import join_queries
from kvtui.backends.sketch import Rule, Sketch, fit_key_maps, scratch_bytes, sketch_rows, value_map
from tests.attention import assert_partial, softmax64

cuda = pytest.importorskip("kvtui.backends.cuda")
ON_CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_CUDA else "cpu")
SAMPLES = 8192 if ON_CUDA else 512  # the interpreter is slow
only_on_cuda = pytest.mark.skipif(not ON_CUDA, reason="too long for Triton's interpreter")


class Context:
    def __init__(self, length, group, dim, queries, kv_heads=1, spread=2.5):
        torch.manual_seed(length + dim)
        self.query, self.scale = torch.randn(kv_heads * group, queries, dim, device=DEVICE), spread / dim**0.5
        self.keys, self.values = torch.randn(2, kv_heads, length, dim, device=DEVICE) + torch.randn(dim, device=DEVICE)
        forward, unmap = fit_key_maps(self.keys, torch.randn(kv_heads, 300, dim, device=DEVICE))
        rotation = value_map(kv_heads, dim, DEVICE)
        self.sketch = Sketch(*sketch_rows(self.keys, forward), unmap)
        self.of_values = Sketch(*sketch_rows(self.values, rotation), rotation)
        self.tail = cuda.prepare_tail(self.of_values, False)._replace(samples=SAMPLES)
        self.live = reference.scores(self.query, self.keys, self.scale).logsumexp(-1) + torch.randn_like(
            self.query[..., 0]
        )

    def search(self, rule, n=0, tokens=slice(None), cache=None):
        given = cuda.prepare(self.sketch, True), self.keys, self.values, n, self.scale
        tail = self.tail._replace(row_cache=cache)
        return cuda.search(self.query[:, tokens], *given, tail, rule, lambda: self.live[:, tokens])

    def expected(self, rule, n=0, samples=SAMPLES):
        given = self.sketch, self.keys, self.values, n, self.scale, self.of_values
        return reference.search(self.query, *given, rule, lambda: self.live, samples)


def assert_near_the_reference(context, rule, n):
    found, expected = context.search(rule, n), context.expected(rule, n)
    # Estimates are kept in 16 bits, which moves a key at the bound, and a few samples to a neighbouring key.
    assert ((found.rows - expected.rows).abs() <= 1 + 0.01 * expected.rows).all()
    torch.testing.assert_close(found.lse, expected.lse, atol=3e-3, rtol=0)
    same = found.rows == expected.rows
    torch.testing.assert_close(found.read[same], expected.read[same], atol=1e-3, rtol=0)
    sampling_error = (expected.out - context.expected(rule, samples=None).out).norm()
    assert (found.out - expected.out).norm() < 0.002 * expected.out.norm() + sampling_error
    torch.testing.assert_close(found.error, expected.error, atol=1e-12, rtol=0.15)
    if n:
        assert torch.equal(found.picks.positions[same].sort().values, expected.picks.positions[same].sort().values)
        scores = (each.picks.scores[same].sort().values for each in (found, expected))
        torch.testing.assert_close(*scores, atol=0.02, rtol=0)
    return found


@pytest.mark.parametrize(
    ("size", "rule", "n"),
    [
        ((40, 2, 64, 1), Rule(0.01), 8),
        ((700, 1, 80, 2, 2), Rule(0.02), 100),
        ((700, 2, 64, 1), Rule(0.5, least=20), 20),
        ((4500, 2, 256, 1), Rule(3e-4), 0),
        pytest.param((150_000, 6, 256, 3, 4), Rule(3e-4), 128, marks=only_on_cuda),
    ],
)
def test_rows_by_weight_are_the_reference_s(size, rule, n):
    found = assert_near_the_reference(Context(*size), rule, n)
    assert (found.rows >= min(size[0], 68 + rule.least)).all()


@pytest.mark.parametrize(("spread", "beside"), [(80, 0), (2.5, 200), (0, 0)])
def test_extreme_scores_give_a_finite_result_near_the_reference_s(spread, beside):
    """One key has all the weight, or the live tokens do, or all keys tie."""
    context, rule = Context(500, 2, 64, 1, spread=spread), Rule(0.01, least=3 if spread else 0)
    context.live += beside
    assert_near_the_reference(context, rule, 0)


def test_more_ties_than_there_is_room_for_stay_in_the_tail():
    context = Context(500, 2, 64, 1, spread=0)
    found, exact = context.search(Rule(0.5, least=5), 5), context.values.mean(1)
    assert (found.rows >= 68 + 5).all() and (found.rows < 100).all()
    assert (found.out - exact).norm() < 0.03 * exact.norm() and (found.lse - math.log(500)).abs().max() < 1e-3


@pytest.mark.parametrize(("capability", "dim"), [(75, 64), (75, 512), (86, 512)])
def test_other_cards_and_wide_heads_choose_the_same_rows(capability, dim, monkeypatch):
    monkeypatch.setattr(cards, "card_of", lambda _: cards.Card(capability, 2**16, is_real=False))
    assert_near_the_reference(Context(500, 3, dim, 1), Rule(0.01), 0)


@pytest.mark.parametrize("tolerance", [1 / 700, 1 / 1500])
def test_heads_that_want_more_than_their_budget_double_their_tolerance(tolerance):
    context, rule = Context(600, 2, 64, 2, spread=0.3), Rule(tolerance)
    context.live[:, 0], context.live[:, 1] = -torch.inf, context.live[:, 1] + 9
    shares = reference.scores(context.query, context.keys, context.scale)[:, 0].softmax(-1)
    assert (shares > tolerance).sum() > 2 * (rule.budget + 68)
    found = assert_near_the_reference(context, rule, 0)
    assert ((found.rows - 68).sum(0) <= 2 * rule.budget).all()


@pytest.mark.parametrize("size", [(300, 3, 64, 3), pytest.param((70_000, 6, 256, 16, 4), marks=only_on_cuda)])
def test_a_query_s_result_is_the_same_to_the_bit_whatever_shares_its_pass(monkeypatch, size):
    """Nor do picks or a row cache change it, even a cache so small that rows contend for it."""
    # The interpreter multiplies with BLAS, whose order of sums depends on a row's place in its tile. A GPU's does not.
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: np.einsum("...ik,...kj", a.astype(dtype), b.astype(dtype)))
    context, rule, count = Context(*size), Rule(3e-4 if ON_CUDA else 0.01), size[3]
    whole = context.search(rule)
    if ON_CUDA:  # as if the context were too long for one scan's scratch
        monkeypatch.setattr(
            cuda.searching, "MOST_SCRATCH_BYTES", 5 * scratch_bytes(4 * size[1], size[0], rule.tolerance)
        )
    for step, slots, n in [(1, 4096, 0), (2, 0, 16), (4, 64, 0), (8, 1024, 16)] if ON_CUDA else [(2, 32, 4)]:
        cache = cuda.row_cache.RowCache.for_rows(context.keys, context.values, slots, DEVICE) if slots else None
        found = join_queries([context.search(rule, n, slice(at, at + step), cache) for at in range(0, count, step)])
        for field in ("out", "lse", "read", "error", "rows"):
            assert torch.equal(getattr(found, field), getattr(whole, field)), (step, field)


@only_on_cuda
def test_a_graph_s_branches_give_the_same_result():
    context, rule = Context(70_000, 6, 256, 4, 4), Rule(3e-4)
    expected = context.search(rule, 128)
    cache = cuda.row_cache.RowCache.for_rows(context.keys, context.values, 512, DEVICE)
    context.search(rule, 128, cache=cache)  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = [context.search(rule, n, cache=held) for n in (0, 128) for held in (None, cache, cache)]
    for _ in range(20):
        graph.replay()
        assert all(torch.equal(each.out, expected.out) and torch.equal(each.error, expected.error) for each in found)
        assert all(torch.equal(each.picks.positions, expected.picks.positions) for each in found[3:])


def in_ram(rows):
    return pinned_empty(rows.shape, rows.dtype).copy_(rows) if ON_CUDA else rows


def read(query, rows, positions, cache):
    counts = torch.full(positions.shape[:2], positions.shape[2], dtype=torch.int32, device=DEVICE)
    chosen = cuda.choose.Chosen(positions.to(DEVICE, torch.int32).contiguous(), counts)
    scores = torch.empty(positions.shape, device=DEVICE)
    return cuda.dense.merge_parts(*cuda.rows.attend_chosen(query.to(DEVICE), *rows, chosen, 0.2, cache, scores))


@pytest.mark.parametrize(("bits", "is_paired"), [(None, False), (None, True), ((8, 4), False)])
def test_a_row_crosses_the_bus_once_for_all_heads_tokens_and_passes(bits, is_paired):
    torch.manual_seed(0)
    tokens, exact = 16 if ON_CUDA else 1, torch.randn(2, 2, 60, 64)
    stored = [pack(each, size) for each, size in zip(exact, bits, strict=True)] if bits else exact
    stored = KV.of_pairs(in_ram(torch.cat([*stored], -1))) if is_paired else KV(*map(in_ram, stored))
    exact, query = [unpack(each, 64).clone() for each in stored], torch.randn(4, tokens, 64)
    cache, seen = cuda.row_cache.RowCache.for_rows(*stored, 60, DEVICE), torch.zeros(2, 60, dtype=torch.bool)
    for _ in range(2):
        positions = torch.rand(4, tokens, 60).topk(18).indices
        found = read(query, stored, positions, cache)
        assert_partial(found, softmax64(query, *exact, 0.2, positions), 1e-3 if bits else 1e-5)
        seen.scatter_(1, positions.view(2, -1), True)
        assert int(cache.fetched) == seen.sum()
        for each in stored:  # what the device holds must not come from RAM again
            each[seen] = 0


def test_the_row_cache_gives_up_the_rows_that_were_used_longest_ago():
    rows, query = KV(*map(in_ram, torch.randn(2, 1, 40, 64))), torch.randn(1, 1, 64)
    cache, fetched = cuda.row_cache.RowCache.for_rows(*rows, 16, DEVICE), []
    for first, last in [(0, 8), (8, 16), (0, 8), (16, 24), (0, 8), (8, 16), (0, 40)]:
        positions, before = torch.arange(first, last)[None, None], int(cache.fetched)
        assert_partial(read(query, rows, positions, cache), softmax64(query, *rows, 0.2, positions), 1e-5)
        fetched.append(int(cache.fetched) - before)
    assert fetched[:6] == [8, 8, 0, 8, 0, 8] and fetched[6] >= 24
