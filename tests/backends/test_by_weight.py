"""tailq's rule and its predicted error, in the reference and in the CPU's kernels, against a float64 softmax."""

import math

import numba
import pytest
import torch

from kvtui.backends import cpu, reference
from kvtui.backends.cpu import searching
from kvtui.backends.partial import Partial, join_queries, merge, split_queries
from kvtui.backends.sketch import FIRST_KEYS, LAST_KEYS, Rule, Sketch, fit_key_maps, sketch_rows, value_map
from tests.attention import assert_partial, exact_scores, softmax64

ENDS = FIRST_KEYS + LAST_KEYS


class Layer:
    """Scores have a standard deviation of `spread`, and rows differ in length."""

    def __init__(self, length, group=4, dim=64, queries=3, spread=2.0, edit=lambda layer: None):
        torch.manual_seed(length + dim)
        self.query, self.scale = torch.randn(2 * group, queries, dim), spread / dim**0.5
        self.keys, self.values = torch.randn(2, 2, length, dim) * (0.7 + 0.6 * torch.rand(2, 2, length, 1))
        edit(self)
        forward, unmap = fit_key_maps(self.keys, torch.randn(2, 300, dim))
        rotation = value_map(2, dim, self.keys.device)
        self.sketch = Sketch(*sketch_rows(self.keys, forward), unmap)
        self.tail = Sketch(*sketch_rows(self.values, rotation), rotation)
        self.prepared = cpu.prepare(self.sketch, True), cpu.prepare_tail(self.tail, False)
        self.exact = softmax64(self.query, self.keys, self.values, self.scale)

    def search(self, kernels, rule, live=None, n=8, queries=slice(None)):
        sketch, tail = self.prepared if kernels is cpu else (self.sketch, self.tail)
        beside = None if live is None else lambda: live[:, queries]
        given = self.query[:, queries], sketch, self.keys, self.values, n, self.scale, tail
        return kernels.search(*given, rule, beside)

    def passing(self, share, live=None):
        """How many keys between the ends truly have this share, [heads, queries]."""
        total = self.exact[1] if live is None else torch.logaddexp(self.exact[1], live)
        scores = exact_scores(self.query, self.keys, self.scale)[..., FIRST_KEYS:-LAST_KEYS]
        return (scores - total[..., None] > math.log(share)).sum(-1)


@pytest.fixture(params=[reference, cpu], ids=["reference", "numba"])
def kernels(request):
    return request.param


@pytest.mark.parametrize(("length", "group", "dim"), [(700, 1, 64), (3000, 7, 80), (9000, 4, 64), (1500, 2, 256)])
@pytest.mark.parametrize(("rule", "n"), [(Rule(0.002), 8), (Rule(0.02), 100), (Rule(0.002, 70), 70)])
def test_numba_reads_and_predicts_what_the_reference_does(length, group, dim, rule, n):
    layer = Layer(length, group, dim)
    live = (layer.exact[1] + 2 * torch.randn(layer.exact[1].shape)).float()
    found, expected = layer.search(cpu, rule, live, n), layer.search(reference, rule, live, n)
    # The kernel's mass is within 4%, and the threshold with it. Heads that read the same rows must agree in all else.
    most, least = (
        layer.search(reference, rule._replace(tolerance=rule.tolerance * by), live).rows for by in (0.96, 1.02)
    )
    same = found.rows == expected.rows
    assert ((least <= found.rows) & (found.rows <= most)).all() and same.float().mean() > 0.5
    ours, theirs = ([part[same].sort().values for part in each.picks] for each in (found, expected))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)
    torch.testing.assert_close(found.lse[same], expected.lse[same], atol=1e-3, rtol=0)
    torch.testing.assert_close(found.read[same], expected.read[same], atol=1e-3, rtol=0)
    torch.testing.assert_close(found.error[same], expected.error[same], atol=0, rtol=0.03)
    rounding = (expected.out - layer.exact[0])[same].norm()
    assert (found.out - expected.out)[same].norm() < 0.4 * rounding  # from rounding weights


def test_a_key_is_read_when_its_share_of_all_attention_passes_the_tolerance(kernels):
    layer, counts = Layer(5000), []
    for live in (None, layer.exact[1].float() + 1.5):
        counts.append(layer.search(kernels, Rule(0.001), live).rows - ENDS)
        assert (layer.passing(0.0014, live) <= counts[-1]).all() and (counts[-1] <= layer.passing(0.0007, live)).all()
    assert counts[0].sum() > 4 * counts[1].sum() > 0


@pytest.mark.parametrize("least", [0, 40])
def test_a_head_that_rests_on_the_live_tokens_reads_only_the_ends_and_its_least(kernels, least):
    layer = Layer(2000)
    found = layer.search(kernels, Rule(0.001, least), layer.exact[1].float() + 200, n=100)
    assert (found.rows == ENDS + least).all()
    assert (found.picks.positions.sort().values.diff() > 0).all()
    assert_partial(found, layer.exact, 0.3)


@pytest.mark.parametrize("length", [1, 68, 69, 400])
def test_a_tolerance_that_every_key_passes_is_exact(kernels, length):
    layer = Layer(length, spread=0.5)
    found = layer.search(kernels, Rule(1e-6))
    assert_partial(found, layer.exact, 1e-5)
    assert (found.rows == length).all() and (found.error < 1e-20).all()


@pytest.mark.parametrize(("dim", "spread"), [(64, 0.5), (64, 2.0), (80, 1.0), (128, 2.0)])
@pytest.mark.parametrize("tolerance", [0.0003, 0.003])
def test_the_predicted_error_is_the_true_one(kernels, dim, spread, tolerance):
    layer = Layer(6000, dim=dim, queries=8, spread=spread)
    live = Partial(*(each.float() for each in layer.exact))  # half of the attention, so a quarter of the squared error
    found = merge(layer.search(kernels, Rule(tolerance), live.lse), live)
    true = (found.out - layer.exact[0]).square().sum()
    assert 0.85 < found.error.sum() / true < 1.2


def test_the_rounding_errors_of_similar_rows_average_out():
    """Half of the rows lean one way, far enough that a fixed step would clip the same column of each."""
    torch.manual_seed(0)
    rows, unmapped = torch.randn(1, 4096, 64), torch.eye(64)[None]
    rows[0, ::2, 5] += 8
    errors = (reference.rows_of(Sketch(*sketch_rows(rows, unmapped), unmapped)) - rows)[0, ::2]
    independent = errors.square().sum().sqrt() / len(errors)
    assert errors.mean(0).norm() < 2 * independent


def test_heads_share_a_budget_and_what_it_leaves_out_is_counted_in_the_error(kernels):
    """600 keys have 1.4 times the tolerance each. Four heads' budgets of 250 cover them for one head, not for two."""

    def plant(layer):
        layer.query[:] = 0
        layer.query[0, :, 0] = layer.query[1, 1, 0] = 8
        layer.keys[0, :, 0] = 0
        layer.keys[0, 100:3700:6, 0] = math.log(0.84 / 0.16 * 3400 / 600) / (8 * layer.scale)
        layer.keys[0, :, 1:] *= 0.02

    layer = Layer(4000, queries=2, edit=plant)
    found = layer.search(kernels, Rule(0.001))
    assert layer.passing(0.001)[:2].tolist() == [[600, 600], [0, 600]]
    assert (found.rows[:2] - ENDS).tolist() == [[600, 0], [0, 0]]
    true = (found.out - layer.exact[0]).square().sum(-1)
    assert found.error[0, 1] > 20 * found.error[0, 0] and 0.5 < found.error[0, 1] / true[0, 1] < 2


@pytest.mark.parametrize("group", [1, 3, 4])
def test_a_query_s_result_is_the_same_to_the_bit_beside_any_others_and_on_any_threads(group, monkeypatch):
    layer, rule = Layer(5000, group, queries=19), Rule(0.001)
    live = (layer.exact[1] + torch.randn(layer.exact[1].shape)).float()
    together, threads = layer.search(cpu, rule, live, 90), numba.get_num_threads()
    try:
        numba.set_num_threads(1)
        alone = [layer.search(cpu, rule, live, 90, slice(at, at + 1)) for at in range(19)]
    finally:
        numba.set_num_threads(threads)
    torch.testing.assert_close(split_queries(together, [1] * 19), alone, atol=0, rtol=0)
    monkeypatch.setattr(searching, "_MOST_BYTES", 4 * group * 5120 * 3)  # three tokens and one KV head at a time
    unpicked = layer.search(cpu, rule, live, 0)
    torch.testing.assert_close(unpicked, join_queries(alone)._replace(picks=None), atol=0, rtol=0)


@pytest.mark.parametrize("value", [math.nan, math.inf, 1e30])
def test_a_query_that_is_not_finite_spoils_no_other(value):
    layer, rule = Layer(3000), Rule(0.01)
    expected = layer.search(cpu, rule, n=100)
    layer.query[:, 1] = value
    found = layer.search(cpu, rule, n=100)
    assert torch.equal(found.out[:, ::2], expected.out[:, ::2])
    assert ((found.picks.positions >= 0) & (found.picks.positions < 3000)).all()
