"""Quest and SnapKV against their definitions, which are written out here with loops in float64."""

import numpy as np
import pytest

from kvtui.backends.partial import by_group
from kvtui.retrieval import snapkv
from tests.attention import assert_partial, random_context, random_query, retriever_for

pytestmark = pytest.mark.usefixtures("inference")
SIZES = [(1, 32), (27, 32), (33, 32), (320, 64), (500, 160), (500, 1), (500, 10)]  # keys, n


def quest_keeps(query, keys, observed, n, scale):
    if n >= len(keys):
        return list(range(len(keys)))
    *pages, last = (list(range(at, min(at + 16, len(keys)))) for at in range(0, len(keys), 16))
    kept = last[-n:]
    for page in sorted(pages, key=lambda page: -np.maximum(query * keys[page].max(0), query * keys[page].min(0)).sum()):
        if len(kept) + len(page) <= n:
            kept += page
    return sorted(kept)


def snapkv_keeps(query, keys, observed, n, scale):
    n = min(n, len(keys))
    prefix = len(keys) - min(64, n // 2)
    weights = np.exp(scale * observed @ keys.T)
    votes = (weights / weights.sum(1, keepdims=True)).mean(0)[:prefix]
    ranked = sorted(range(prefix), key=lambda at: -votes[max(0, at - 2) : at + 3].sum())
    return sorted([*range(prefix, len(keys)), *ranked][:n])


@pytest.mark.parametrize(("length", "n"), SIZES)
@pytest.mark.parametrize(("name", "keeps"), [("quest", quest_keeps), ("snapkv", snapkv_keeps)])
def test_it_attends_to_the_keys_of_its_definition(name, keeps, length, n, device, tmp_path, monkeypatch):
    monkeypatch.setattr(snapkv, "_SCORES_AT_ONCE", 50_000)
    context = random_context(tmp_path, length)
    retriever, query = retriever_for(name, context, device, n), random_query(context, device, 3)
    found, keys = retriever.attend(1, query), context.keys[1].double().numpy()
    observed = by_group(retriever._residency.context.queries(1), len(keys)).double().cpu().numpy()
    for head, token in np.ndindex(*query.shape[:2]):
        kv_head, row = head // (len(query) // len(keys)), query[head, token].double().cpu().numpy()
        expected = keeps(row, keys[kv_head], observed[kv_head], n, context.shape.scale)
        assert sorted(found.picks.positions[head, token].tolist()) == expected
        assert retriever.info.keys_read == len(expected)
    assert_partial(found, context.exact(1, query, found.picks.positions), 2e-5)
