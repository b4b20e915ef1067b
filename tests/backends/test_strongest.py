"""The kernels behind watching. Without CUDA, Triton's run in its interpreter."""

import math

import pytest
import torch

from kvtui.backends import cpu, digest
from kvtui.backends.kv_quant import pack, unpack
from kvtui.backends.partial import Picks, merge
from tests.attention import assert_partial, exact_scores, random_context, random_query, retriever_for, softmax64
from tests.backends.test_kernels import ON_CUDA, backend, tensors  # noqa: F401


def assert_strongest(picks, opening, scores, n, tolerance):
    """By score, so that a tie is no miss."""
    positions, found = (part.cpu() for part in picks)
    assert positions.shape == (*scores.shape[:2], n)
    assert (positions.sort().values.diff() > 0).all()
    assert (found - scores.gather(-1, positions)).abs().max() < tolerance
    assert (found.sort(descending=True).values - scores.topk(n).values).abs().max() < tolerance
    assert abs(opening.cpu().logsumexp(-1) - scores[..., : opening.shape[-1]].logsumexp(-1)).max() < tolerance


@pytest.mark.parametrize(
    ("runs", "group", "dim", "n", "kind"),
    [
        ([5], 1, 64, 5, "plain"),
        ([3, 131, 70], 7, 80, 24, "plain"),
        ([300, 301], 4, 64, 40, "equal"),
        ([300, 33], 4, 64, 16, "packed"),
        ([8300], 2, 16, 32, "plain"),
    ],
)
def test_a_tracker_finds_the_strongest_keys_of_all_runs(backend, runs, group, dim, n, kind, monkeypatch):  # noqa: F811
    kernels, device = backend
    if kernels is not cpu and not ON_CUDA:
        monkeypatch.setattr(kernels.dense, "_PROGRAMS", 4)  # the interpreter is slow to start each
    query, keys, values = (each.to(device) for each in tensors(sum(runs), group, dim, queries=1))
    keys = keys[:, :1].expand_as(keys) if kind == "equal" else keys
    stored = [pack(rows, 8) if kind == "packed" else rows for rows in (keys, values)]
    tracker, found = kernels.tracker(1, len(query), n, 5), None
    for run in zip(*(rows.split(runs, 1) for rows in stored), strict=True):
        slot = [torch.cat([rows, 9 * rows], 1) for rows in run]  # what lies past the length must not be seen
        part = tracker.attend(0, query, *slot, 0.2, run[0].shape[1])
        found = part if found is None else merge(found, part)
    keys, values, tolerance = *(unpack(rows, dim) for rows in stored), 5e-3 if kind == "packed" else 2e-5
    assert_partial(found, softmax64(query, keys, values, 0.2), tolerance)
    assert_strongest(*tracker.result(), exact_scores(query, keys, 0.2).transpose(0, 1), n, tolerance)


@pytest.mark.parametrize(("threads", "length"), [(1, 40_001), (3, 5000)])
def test_the_cpu_tracker_joins_segments_and_threads(threads, length, monkeypatch):
    monkeypatch.setattr("numba.get_num_threads", lambda: threads)
    query, keys, values = tensors(length, dim=16, queries=1)
    tracker = cpu.tracker(1, len(query), 128, length - 1000)
    assert_partial(tracker.attend(0, query, keys, values, 0.3, length), softmax64(query, keys, values, 0.3), 2e-5)
    assert_strongest(*tracker.result(), exact_scores(query, keys, 0.3).transpose(0, 1), 128, 2e-5)


@pytest.mark.usefixtures("inference")
@pytest.mark.parametrize(("length", "opening"), [(40, 9), (1500, 4), (1500, 500), (1500, 1490)])
@pytest.mark.parametrize(("spec", "tolerance"), [("full", 1e-4), ("stream", 1e-4), ("stream+q8", 0.05)])
def test_exact_retrievers_report_the_last_query_s_strongest(spec, tolerance, length, opening, device, tmp_path):
    context = random_context(tmp_path, length)
    retriever = retriever_for(spec, context, device, resident_tokens=100, arena=800_000)
    for queries in (1, 5):
        watch, scores = retriever.watch(32, opening), []
        for layer in range(2):
            query = random_query(context, device, queries)
            assert_partial(watch.attend(layer, query), context.exact(layer, query), tolerance)
            scores.append(exact_scores(query, context.keys[layer], context.shape.scale)[:, -1])
        seen = watch.result()
        assert seen.opening.shape == (2, len(query), opening)
        assert_strongest(seen.picks, seen.opening, torch.stack(scores), 32, tolerance)


@pytest.mark.parametrize("vocabulary", [5, 64, 100_003])
def test_the_likeliest_tokens_are_those_of_a_float64_softmax(backend, vocabulary):  # noqa: F811
    kernels, device = backend
    logits = torch.randn(vocabulary, generator=torch.Generator().manual_seed(0)) * 3 + 100
    logits[-1], logits[0] = logits.max() + 1, -math.inf
    share, tokens, shares = kernels.likeliest(logits.to(device), torch.tensor([2], device=device), 4)
    expected = logits.double().softmax(-1)
    assert tokens.tolist() == expected.topk(4).indices.tolist()
    assert [*share.tolist(), *shares.tolist()] == pytest.approx(expected[[2, *tokens.tolist()]].tolist(), rel=1e-4)


def test_a_digest_worked_out_by_hand(backend):  # noqa: F811
    """Of 32 parts of attention, the sink has 4, three picks 8, 2 and 2, the tail 8 and the live tokens 8."""
    kernels, device = backend

    def given(*rows, dtype=torch.float32):
        return torch.tensor([rows], dtype=dtype, device=device)

    positions = given([90, 0, 20, 60, 7], [3, 2, 1, 0, 4], dtype=torch.int64)
    previous = given([7, 0, 21, 99, 90], [-1] * 5, dtype=torch.int64)
    picks = Picks(positions, given([8, 4, 2, 2.0001, 0], [1] * 5).log() + 50)
    lse = given(24, 5).log() + 50, given(8, 15).log() + 50
    metrics, strongest, codes = kernels.digest(picks, *lse, previous, 5, torch.tensor([100], device=device))
    expected = [
        [12 / 32, 4 / 32, 16 / 24, 8 / 32, 1.75, math.log2((8 * 10 + 2 * 80 + 2 * 40) / 12), 2 / 5],
        [0, 5 / 20, 1, 0, math.log2(5), math.nan, math.nan],
    ]
    torch.testing.assert_close(metrics[:, 0].T.cpu(), torch.tensor(expected), atol=1e-4, rtol=0, equal_nan=True)
    assert strongest.tolist() == [[[90, 60, 20, 0, 0], [0] * 5]]
    assert codes.tolist() == [[[32, 64, 64, 255, 255], [255] * 5]]


@pytest.mark.parametrize("n", [1, 45, 128])
def test_a_digest_is_the_reference_digest(backend, n):  # noqa: F811
    kernels, device = backend
    torch.manual_seed(n)
    positions, previous = torch.rand(2, 2, 3, 200).argsort()[..., :n].contiguous()
    picks = Picks(positions, 3 * torch.randn(2, 3, n))
    given = picks.scores.logsumexp(-1) + torch.rand(2, 3), 5 * torch.randn(2, 3), previous
    expected = digest.digest(picks, *given, 20, torch.tensor([300]))
    moved = (Picks(*(part.to(device) for part in picks)), *(part.to(device) for part in given))
    found = kernels.digest(*moved, 20, torch.tensor([300], device=device))
    torch.testing.assert_close([part.cpu() for part in found], list(expected), atol=1e-4, rtol=0, equal_nan=True)
