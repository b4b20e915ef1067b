"""One contract for every retriever: its partial is exact attention over the keys that it says it used."""

import pytest
import torch

from kvtui.messages import Settings
from kvtui.retrieval.registry import RETRIEVERS, parse_spec
from tests.attention import assert_partial, exact_scores, random_context, random_query, recall_of, retriever_for
from tests.qdrant_server import qdrant_server

pytestmark = pytest.mark.usefixtures("inference")
N = 32
SPECS = [
    name + suffix
    for name, entry in RETRIEVERS.items()
    for suffix in ("", *(f"+{each}" for each in entry.modifiers))
    if not entry.selector  # Quest and SnapKV promise no recall, and are in test_published.py
]
SHAPES = [(1, 4, 64), (N - 5, 7, 64), (1000, 1, 64), (1000, 4, 128), (700, 7, 256)]  # keys, group, dim
PACKING_ERROR = {None: 0.0, "q8": 0.02, "q8q4": 0.15, "q4": 0.3}
# In nats. Values have no part in the mass, and the errors of many keys' scores mostly cancel.
MASS_ERROR = {None: 0.0, "q8": 0.01, "q8q4": 0.01, "q4": 0.1}
DTYPES = [torch.float32, torch.bfloat16]
# An index takes a while to build, and its dtype matters only to how values are stored: those take turns.
CASES = [
    (text, dtype, *shape)
    for turn, text in enumerate([*SPECS, "native+q8+tailm", "native+q8+tailq", "native+q4+tailq"])
    for place, shape in enumerate(SHAPES)
    for dtype in ([DTYPES[(turn + place) % 2]] if parse_spec(text).entry.index else DTYPES)
]


@pytest.fixture(scope="module")
def settings():
    with qdrant_server() as server:
        yield Settings(url=server.url)


@pytest.mark.parametrize(("text", "dtype", "length", "group", "dim"), CASES, ids=str)
def test_a_retriever_attends_to_the_keys_it_reports(text, dtype, length, group, dim, device, settings, tmp_path):
    spec, context = parse_spec(text), random_context(tmp_path, length, group, dim, dtype, samples=600)
    retriever = retriever_for(text, context, device, N, resident_tokens=length // 3, settings=settings)
    tolerance = PACKING_ERROR[spec.packing] + 2e-5
    for layer, queries in ((0, 1), (1, 1), (1, 5)):
        query = random_query(context, device, queries)
        found, whole = retriever.attend(layer, query), context.exact(layer, query)
        assert (found.out.shape, found.lse.shape) == (query.shape, query.shape[:2])
        if spec.entry.exact or length <= N:
            assert_partial(found, whole, tolerance)
            assert (found.lse.cpu() - whole[1]).abs().max() < 2e-4 + MASS_ERROR[spec.packing]
        if spec.entry.exact:
            continue
        positions, scores = (part.cpu() for part in found.picks)
        assert positions.shape == (*query.shape[:2], min(N, length))
        assert (positions.sort().values.diff() > 0).all()
        expected = exact_scores(query, context.keys[layer], context.shape.scale).gather(-1, positions)
        assert (scores - expected).abs().max() < 1e-4 + 2 * PACKING_ERROR[spec.packing]
        kept = context.exact(layer, query, positions)
        if spec.name != "window":
            floor = 1.0 if spec.name != "native" and not spec.has_beam else 0.8 if spec.packing == "q4" else 0.95
            assert recall_of(positions, query, context.keys[layer]) >= floor
        if spec.tail == "tailq" and length > N:
            assert_partial(found, whole, 0.03 + PACKING_ERROR[spec.packing] / 2)
            assert (found.lse.cpu() - whole[1]).abs().max() < 0.05 + MASS_ERROR[spec.packing]
        elif spec.tail and length > N:
            assert (found.out.cpu() - whole[0]).norm() < (kept[0] - whole[0]).norm() / 2
            assert (found.lse.cpu() - whole[1]).abs().max() < 0.2
        elif spec.packing:  # ends that beat the weakest pick are kept beside the n, and add a little mass
            assert ((found.lse.cpu() - kept[1]).abs() < 0.35).all()
        else:
            assert_partial(found, kept, tolerance)


@pytest.mark.parametrize("text", ["native", "native+tailq", "native+tailm", "topk", "native+q8", "hnsw+proj+tailm"])
def test_equal_keys_give_n_distinct_picks(text, device, tmp_path):
    context = random_context(tmp_path, 900)
    context.keys[:] = context.keys[:, :, :1]
    found = retriever_for(text, context, device, N).attend(0, random_query(context, device))
    assert (found.picks.positions.sort().values.diff() > 0).all()
    assert found.out.isfinite().all()


@pytest.mark.parametrize("position", [0, 4, 450, 835, 836, 899])
@pytest.mark.parametrize("text", ["native", "native+q8", "native+tailq", "native+q8+tailq", "stream+q4", "hnsw"])
def test_a_planted_key_decides_the_output_wherever_it_stands(text, position, device, tmp_path):
    context = random_context(tmp_path, 900, group=1)
    query = random_query(context, device)
    context.keys[0, :, position] = 3 * query[:, 0].cpu()
    found = retriever_for(text, context, device, N).attend(0, query)
    assert torch.cosine_similarity(found.out[:, 0].cpu(), context.values[0, :, position]).min() > 0.98
    assert found.picks is None or (found.picks.positions == position).any(-1).all()


def test_window_keeps_the_first_four_and_the_last_keys(device, tmp_path):
    context = random_context(tmp_path, 700)
    found = retriever_for("window", context, device, 10).attend(0, random_query(context, device))
    assert found.picks.positions[0, 0].tolist() == [0, 1, 2, 3, *range(694, 700)]
