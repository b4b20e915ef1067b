"""`native+tailq` as a retriever, with and without packed rows, and the ways to set its tolerance."""

import math

import msgspec
import pytest
import torch

from kvtui.api import with_options
from kvtui.backends.partial import join_queries
from kvtui.cli.options import Options
from kvtui.errors import UsageError
from kvtui.messages import Settings
from kvtui.messages.computation import Retrieval
from kvtui.retrieval.pool import _key
from kvtui.server import protocol
from tests.attention import exact_scores, random_context, random_query, retriever_for

SPECS = ["native+tailq", "native+q8+tailq", "native+q4+tailq"]
CPU = torch.device("cpu")


@pytest.mark.parametrize("spec", SPECS)
def test_rows_are_read_by_their_share_and_the_error_is_predicted(spec, tmp_path):
    context = random_context(tmp_path, 3000, layers=1)
    context._queries *= 2
    query = 2 * random_query(context, CPU, 20)
    out, lse = context.exact(0, query)
    found = retriever_for(spec, context, CPU, settings=Settings(tolerance=0.001)).attend(0, query, lambda: lse.float())
    shares = exact_scores(query, context.keys[0], context.shape.scale)[..., 4:-64] - lse[..., None] - math.log(2)
    fewest, most = ((shares > math.log(share)).sum(-1) + 68 for share in (0.0015, 0.0006))
    assert (fewest <= found.rows).all() and (found.rows <= most).all()
    assert 0.7 < found.error.sum() / (found.out - out).square().sum() < 1.6


@pytest.mark.parametrize("spec", SPECS[:2])
def test_a_token_s_result_depends_neither_on_its_pass_nor_on_its_picks(spec, tmp_path):
    context = random_context(tmp_path, 1500, layers=1)
    retriever, query = retriever_for(spec, context, CPU), 2 * random_query(context, CPU, 16)
    live = 8 + torch.randn(query.shape[:2])
    alone = [retriever.attend(0, query[:, [at]], lambda at=at: live[:, [at]]) for at in range(16)]
    together = retriever.attend(0, query, lambda: live)
    torch.testing.assert_close(together, join_queries(alone), atol=0, rtol=0)
    assert torch.equal(retriever.attend_only(0, query, lambda: live).out, together.out)


def test_n_is_the_least_that_a_head_reads_only_when_it_is_given(tmp_path):
    context = random_context(tmp_path, 1500, layers=1)
    flags = [Options(tolerance=1.0, n_retrieved=n).settings(Options().specs("{}")[0][0]) for n in (None, 128)]
    keywords = [with_options(Settings(), {"tolerance": 1} | n) for n in ({}, {"n_retrieved": 128})]
    for settings, rows in zip([*flags, *keywords], [68, 196] * 2, strict=True):
        found = retriever_for("native+tailq", context, CPU, 128, settings=settings).attend(
            0, random_query(context, CPU)
        )
        assert (found.rows == rows).all() and found.picks.positions.shape[-1] == 128
    assert len({*map(_key, [*flags, Settings()])}) == 3
    assert _key(Settings(retriever="topk")) == _key(Settings(retriever="topk", tolerance=0.1))


def test_a_saved_turn_keeps_its_tolerance_and_an_older_one_its_n():
    now, then = Settings(tolerance=0.5, n_given=True), Settings(tolerance=0.01)
    saved = msgspec.to_builtins(Retrieval.of(then))
    assert msgspec.convert(saved, Retrieval).applied_to(now) == then
    del saved["tolerance"], saved["n_given"]
    assert msgspec.convert(saved, Retrieval).applied_to(now) == Settings()
    assert msgspec.convert(saved | {"n_retrieved": 512}, Retrieval).applied_to(now).least_rows == 512


@pytest.mark.parametrize("tolerance", [0, -1, 1e-7, 1.5, math.nan])
def test_a_tolerance_that_is_no_share_is_refused(tolerance):
    with pytest.raises(UsageError, match=r"Give a share from 0\.000001 to 1"):
        Settings(tolerance=tolerance)


def test_the_flag_is_refused_where_it_has_no_effect():
    with pytest.raises(UsageError, match="--tolerance has no effect with topk"):
        Options(retriever="topk", tolerance=0.001).specs("{}")


def test_a_request_sets_its_own_tolerance():
    assert protocol.Options(kvtui=protocol.Extension(tolerance=0.01)).settings(Settings()).tolerance == 0.01
    with pytest.raises(protocol.ApiError, match=r"kvtui\.tolerance: The tolerance is 0"):
        protocol.Options(kvtui=protocol.Extension(tolerance=0)).settings(Settings())
