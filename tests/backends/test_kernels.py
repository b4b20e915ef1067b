"""Each fast kernel against a float64 softmax or the torch reference. Without CUDA, Triton runs in its interpreter."""

import math
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvtui.backends import cpu, reference
from kvtui.backends.cpu.select import keep_best
from kvtui.backends.kv import KV
from kvtui.backends.kv_quant import pack, unpack
from kvtui.backends.memory import pinned_empty
from kvtui.backends.partial import empty_partial
from kvtui.backends.pass_table import PassTable, TableRows, TableSpan
from kvtui.backends.sketch import Rule, Sketch, fit_key_maps, sketch_rows, value_map
from tests.attention import assert_partial, recall_of, softmax64

ON_CUDA = torch.cuda.is_available()


@pytest.fixture(params=["numba", "triton"])
def backend(request):
    """The kernels, and the device of their tensors."""
    if request.param == "numba":
        return cpu, "cpu"
    pytest.importorskip("triton")
    from kvtui.backends import cuda

    return cuda, "cuda" if ON_CUDA else "cpu"


def sketch_of(keys):
    forward, unmap = fit_key_maps(keys, torch.randn(2, 300, keys.shape[-1], device=keys.device))
    return Sketch(*sketch_rows(keys, forward), unmap)


def tensors(length, group=4, dim=64, queries=2):
    torch.manual_seed(length + dim)
    return torch.randn(2 * group, queries, dim), *torch.randn(2, 2, length, dim)


@pytest.mark.parametrize(("length", "group", "dim"), [(1, 1, 64), (129, 7, 80), (1100, 4, 128), (300, 4, 256)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_dense_attention_reads_only_the_first_keys_and_rounds_nothing(backend, length, group, dim, dtype):
    kernels, device = backend
    query, keys, values = tensors(length + 9, group, dim)
    query, keys, values = query.to(device), keys.to(device, dtype), values.to(device, dtype)
    keys[:, length:] = values[:, length:] = torch.nan
    found = kernels.attend(query, keys, values, 0.2, torch.tensor([length], device=device))
    assert_partial(found, softmax64(query, keys[:, :length], values[:, :length], 0.2), 1e-5)


@pytest.mark.parametrize("bits", [(8, 8), (4, 4), (8, 4)])
@pytest.mark.parametrize("dim", [64, 96, 256])
def test_dense_attention_unpacks_rows_itself(backend, bits, dim):
    kernels, device = backend
    query, keys, values = (each.to(device) for each in tensors(333, dim=dim))
    keys, values = pack(keys, bits[0]), pack(values, bits[1])
    expected = softmax64(query, unpack(keys, dim), unpack(values, dim), 0.1)
    assert_partial(kernels.attend(query, keys, values, 0.1), expected, 3e-3)


@pytest.mark.parametrize(("bits", "levels"), [(8, 127), (4, 8)])
def test_packing_errs_by_at_most_a_step_in_the_bytes_of_llama_cpp(bits, levels):
    rows = torch.randn(50, 64) * torch.logspace(-2, 2, 50)[:, None]
    rows[0] = 0
    packed = pack(rows, bits)
    steps = rows.view(50, 2, 32).abs().amax(-1, keepdim=True) / levels
    assert ((unpack(packed, 64) - rows).view(50, 2, 32).abs() <= steps * (0.57 if bits == 8 else 1.01)).all()
    assert packed.nbytes == 100 * {8: 34, 4: 18}[bits]


@pytest.mark.parametrize(
    ("length", "group", "dim"), [(700, 1, 64), (700, 7, 80), (3000, 2, 256), (70, 2, 64), (9000, 2, 64)]
)
def test_search_picks_what_the_reference_picks(backend, length, group, dim):
    kernels, device = backend
    query, keys, values = tensors(length, group, dim, queries=2 if group == 1 else 1)  # the interpreter is slow
    sketch = sketch_of(keys)
    expected = reference.search(query, sketch, keys, values, 24, 0.2)
    rows = [pinned_empty(each.shape, each.dtype).copy_(each) if device == "cuda" else each for each in (keys, values)]
    prepared = kernels.prepare(sketch.to(device), True)
    found = kernels.search(query.to(device), prepared, *rows, 24, 0.2, None)
    assert torch.equal(found.picks.positions.cpu().sort().values, expected.picks.positions.sort().values)
    assert_partial(found, softmax64(query, keys, values, 0.2, found.picks.positions), 1e-5)
    assert recall_of(found.picks.positions, query, keys) > 0.9


@pytest.mark.parametrize(("queries", "n"), [(1, 128), (9, 24), (1, 300)])
def test_search_takes_many_queries_and_many_picks(backend, queries, n):
    kernels, device = backend
    query, keys, values = tensors(12_000 if queries == 1 else 500, 1, queries=queries)
    sketch = sketch_of(keys)
    expected = reference.search(query, sketch, keys, values, n, 0.2).picks.positions
    prepared = kernels.prepare(sketch.to(device), True)
    found = kernels.search(query.to(device), prepared, keys.to(device), values.to(device), n, 0.2, None)
    assert torch.equal(found.picks.positions.cpu().sort().values, expected.sort().values)


@pytest.mark.skipif(not ON_CUDA, reason="too long for Triton's interpreter")
def test_triton_search_takes_more_picks_than_there_are_blocks():
    from kvtui.backends import cuda

    query, keys, values = (each.cuda() for each in tensors(135_168, 1, queries=1))
    found = cuda.search(query, cuda.prepare(sketch_of(keys), True), keys, values, 8192, 0.2, None)
    assert_partial(found, softmax64(query, keys, values, 0.2, found.picks.positions), 1e-5)
    assert float(reference.scores(query, keys, 0.2).topk(8192).values.sum() / found.picks.scores.sum()) < 1.001


@pytest.mark.parametrize("scale", [0.01, 0.2, 1.0, 8.0])
def test_the_tail_in_the_search_is_the_reference_tail(backend, scale):
    kernels, device = backend
    query, keys, values = tensors(400, 2, dim=80, queries=1 + (kernels is cpu or ON_CUDA))
    log_mass = torch.tensor([math.log(400)] * 3 + [-math.inf])
    tail = reference.Tail(keys.mean(1), keys.mT @ keys / 400, torch.randn(4, 81, 80), log_mass)
    sketch = sketch_of(keys)
    expected = reference.add_tail(reference.search(query, sketch, keys, values, 16, scale), query, tail, scale)
    sketch, tail = (type(each)(*(part.to(device) for part in each)) for each in (sketch, tail))
    found = kernels.search(
        query.to(device), kernels.prepare(sketch, True), keys.to(device), values.to(device), 16, scale, tail
    )
    assert_partial(found, expected[:2], 1e-3)


@pytest.mark.parametrize(("length", "group", "dim", "queries"), [(700, 1, 64, 3), (1500, 3, 80, 1), (4500, 2, 256, 1)])
def test_the_quantised_tail_is_the_reference_s_and_near_a_float64_softmax(backend, length, group, dim, queries):
    """The means drift along the context, and put every score far from zero."""
    kernels, device = backend
    query, keys, values = tensors(length, group, dim, queries)
    drift = torch.linspace(0, 1, length)[:, None] * torch.randn(2, 2, 1, dim) + 8 * torch.randn(2, 2, 1, dim)
    keys, values, scale = keys + drift[0], values + drift[1] / 8, 1.5 / dim**0.5
    sketch, rotation = sketch_of(keys), value_map(2, dim, keys.device)
    tail, samples = Sketch(*sketch_rows(values, rotation), rotation), None
    prepared = kernels.prepare(sketch.to(device), True), kernels.prepare_tail(tail.to(device), device == "cuda")
    if kernels is not cpu:
        samples = prepared[1].samples if ON_CUDA else 512  # the interpreter is slow
        prepared = prepared[0], prepared[1]._replace(samples=samples)
    found = kernels.search(
        query.to(device), prepared[0], keys.to(device), values.to(device), 8, scale, prepared[1], Rule(1.0, 16)
    )
    expected = reference.search(query, sketch, keys, values, 8, scale, tail, Rule(1.0, 16), None, samples)
    assert torch.equal(found.picks.positions.cpu().sort().values, expected.picks.positions.sort().values)
    torch.testing.assert_close((found.lse.cpu(), found.read.cpu()), (expected.lse, expected.read), atol=1e-3, rtol=0)
    # Estimates are kept in 16 bits, which moves a few samples to a neighbouring key.
    sampling_error = (
        expected.out - reference.search(query, sketch, keys, values, 8, scale, tail, Rule(1.0, 16)).out
    ).norm()
    assert (found.out.cpu() - expected.out).norm() < 0.003 * expected.out.norm() + 0.7 * sampling_error
    exact, without = softmax64(query, keys, values, scale), reference.search(query, sketch, keys, values, 8, scale)
    assert (found.out.cpu() - exact[0]).norm() < 0.1 * (without.out - exact[0]).norm()
    assert (found.lse.cpu() - exact[1]).abs().max() < 0.04


@pytest.mark.parametrize("length", [1, 300])
def test_triton_reads_keys_that_are_paired_with_their_values(length):
    cuda, device = pytest.importorskip("kvtui.backends.cuda"), torch.device("cuda" if ON_CUDA else "cpu")
    query, keys, values = (each.to(device) for each in tensors(length, 2, dim=80, queries=1))
    paired, sketch = KV.of_pairs(torch.cat([keys, values], -1)), cuda.prepare(sketch_of(keys), True)
    assert_partial(cuda.attend(query, *paired, 0.2), softmax64(query, keys, values, 0.2), 1e-5)
    found = cuda.search(query, sketch, *paired, 8, 0.2, None)
    assert_partial(found, softmax64(query, keys, values, 0.2, found.picks.positions), 1e-5)


def test_the_gaussian_tail_predicts_the_mass_of_gaussian_keys():
    query, keys, _ = tensors(200_000, dim=16)
    keys = keys * torch.linspace(0.5, 1.5, 16) + 0.3
    scores = reference.scores(query, keys, 0.3).sort().values
    covariance = torch.stack([torch.cov(head.T) for head in keys])
    predicted = reference.gaussian_tail(query, scores[..., -2000], keys.mean(1), covariance, 0.3) + math.log(200_000)
    assert (predicted - scores[..., :-2000].logsumexp(-1)).abs().max() < 0.03


@settings(derandomize=True, deadline=None, max_examples=100)
@given(
    st.lists(st.sampled_from([-math.inf, -1e30, -1.0, -0.0, 0.0, 1e-40, 0.5, 2.0, math.inf]), min_size=1),
    st.integers(1, 20),
)
def test_selection_keeps_the_largest_whatever_the_ties(values, n):
    scores, positions = np.array(values, np.float32), np.arange(len(values))
    kept = keep_best(scores, positions, len(values), n)
    assert sorted(values[at] for at in positions[:kept]) == sorted(values)[-n:]
    assert len(set(positions[:kept])) == kept


@pytest.mark.parametrize(
    ("width", "count"), [(1, 1), (324, 128), (8192, 324), (12288, 324), (135168, 324), (12288, 600)]
)
@pytest.mark.parametrize("levels", [3, 10**6])
def test_triton_selection_keeps_the_largest_whatever_the_ties(width, count, levels):
    select = pytest.importorskip("kvtui.backends.cuda.select")
    torch.manual_seed(0)
    values = (torch.randn(2, 1, width) * levels).round() - levels
    values[0, 0, :5], values[1, 0, -7:] = math.inf, -math.inf
    values[1, 0, 100:900] += 3 * levels  # the best ones stand together, as in a real text
    chosen = select.largest(values.to("cuda" if ON_CUDA else "cpu"), count).cpu()
    assert torch.equal(values.gather(-1, chosen).sort(descending=True).values, values.topk(count).values)
    assert (chosen.sort().values.diff() > 0).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("tokens", "rows", "dim"),
    [(1, 50, 96), (3, 50, 96), (8, 50, 96), (64, 50, 96), (100, 50, 96), (33, 130, 2080), (100, 130, 2080)],
)
def test_16_bit_weights_multiply_as_float32_ones_do(dtype, tokens, rows, dim):
    torch.manual_seed(0)
    x, weight = torch.randn(1, tokens, dim) / dim**0.5, torch.randn(rows, dim).to(dtype)
    expected = (x.double() @ weight.double().T).float()
    torch.testing.assert_close(cpu.multiply(x, weight), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("queries", "length", "group", "dim"), [(32, 1, 1, 16), (101, 333, 7, 96), (64, 1025, 4, 256), (70, 1025, 4, 256)]
)
@pytest.mark.parametrize("stored", ["bfloat16", "float16", "float32", 8, 4])
def test_many_queries_read_only_the_first_keys(queries, length, group, dim, stored):
    if isinstance(stored, int):
        dim = max(dim, 32)
    query, *rows = tensors(length + 9, group, dim, queries)
    for each in rows:
        each[:, length:] = torch.nan
    keys, values = (pack(each, stored) if isinstance(stored, int) else each.to(getattr(torch, stored)) for each in rows)
    expected = softmax64(query, unpack(keys, dim)[:, :length], unpack(values, dim)[:, :length], 0.7)
    tolerance = 1e-5 if queries <= 64 or stored == "float32" else 1e-3
    assert_partial(cpu.attend(query, keys, values, 0.7, length), expected, tolerance)


@pytest.mark.parametrize(("tokens", "group", "dim"), [(2, 1, 16), (67, 7, 80), (300, 4, 64)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-3)])
def test_a_chunk_sees_itself_and_nothing_later(tokens, group, dim, dtype, tolerance):
    query, keys, values = tensors(tokens, group, dim, tokens)
    keys = keys * torch.linspace(1, 4, tokens)[:, None]  # so that a later key would outweigh the earlier ones
    keys, values = keys.to(dtype), values.to(dtype)
    earlier = torch.arange(tokens).minimum(torch.arange(tokens)[:, None]).expand(len(query), -1, -1)
    assert_partial(cpu.attend_causal(query, keys, values, 0.3), softmax64(query, keys, values, 0.3, earlier), tolerance)


def test_a_chunks_attention_is_the_same_on_any_number_of_threads(monkeypatch):
    query, keys, values = tensors(300, queries=300)
    given = query, keys.bfloat16(), values.bfloat16(), 0.3
    found = cpu.attend_causal(*given)
    monkeypatch.setattr("numba.get_num_threads", lambda: 99)
    assert torch.equal(cpu.attend_causal(*given).out, found.out)


def test_a_chunk_keeps_many_keys_that_are_each_far_weaker_than_the_first():
    query, keys, values = torch.ones(1, 70, 16), torch.zeros(1, 20_000, 16), torch.ones(1, 20_000, 16)
    keys[0, 0], values[0, 0] = 0.75, -1  # each of the rest weighs 6e-6 of it, and together they weigh 0.12
    keys, values = keys.bfloat16(), values.bfloat16()
    assert_partial(cpu.attend(query, keys, values, 1.0), softmax64(query, keys, values, 1.0), 1e-3)


@pytest.mark.parametrize("tokens", [40, 70])
def test_an_overflow_shows_in_a_chunks_attention(tokens):
    query, keys, values = tensors(tokens, queries=tokens)
    keys, values = keys.half(), values.half()
    keys[0, 3, 0] = torch.nan
    assert cpu.attend_causal(query, keys, values, 0.3).out[:4, 3:].isnan().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("context_keys", [0, 30])
def test_the_newest_token_is_stored_and_attends_to_all(backend, dtype, context_keys):
    kernels, device = backend
    if kernels is not cpu and dtype == torch.bfloat16 and not ON_CUDA:
        pytest.skip("Triton's interpreter cannot multiply bfloat16")
    query, keys, values = (each.to(device) for each in tensors(context_keys + 6, group=3, dim=80, queries=1))
    new, tolerance = [each[:, -1:].clone() for each in (keys, values)], 2e-5
    keys, values = keys.to(dtype), values.to(dtype)
    rows = torch.full((2, 2, 8, 80), torch.nan, dtype=dtype, device=device)
    rows[:, :, :5] = torch.stack([keys, values])[:, :, -6:-1]
    slot = torch.tensor([each.data_ptr() for each in rows], device=device)
    table = PassTable.unpack(PassTable.pack([TableSpan(slot.data_ptr(), [0], 99, 5, 8)], 1).to(device))
    place = [(KV(*rows), 5, 1)] if kernels is cpu else TableRows(table.tokens, 0, KV(*rows))
    context = kernels.attend(query, keys, values, 0.2, torch.tensor([context_keys], device=device))
    out, _, live = kernels.decode_attention(query, new, place, 0.2, lambda _: context)
    assert_partial(live, softmax64(query, keys[:, -6:], values[:, -6:], 0.2), tolerance)
    expected = softmax64(query, keys, values, 0.2)[0]
    assert (out.cpu() - expected).norm() < tolerance * expected.norm()
    assert rows[:, :, 6:].isnan().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_newest_token_is_rounded_as_torch_rounds(dtype):
    torch.manual_seed(0)
    bits = torch.randint(-(2**31), 2**31, (64, 1, 256)).int()
    bits[:16], bits[16:32] = bits[:16] & ~0x7FFF, bits[16:32] & ~0xFFF  # half of these are ties
    bits[0, 0, :4] = torch.tensor([0x7F800000, 0x7F7FFFFF, 0x7FFFFFFF, 0x7F800001])
    new, rows = bits.view(torch.float32), torch.empty(2, 64, 1, 256, dtype=dtype)
    cpu.decode_attention(new, (new, new), [(KV(*rows), 0, 1)], 1.0, lambda _: empty_partial(new))
    torch.testing.assert_close(rows[0], new.to(dtype), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "features"), [("generic", ""), ("haswell", "+avx,+avx2,+fma,+f16c")], ids=["generic", "avx2"]
)
def test_the_kernels_are_right_with_fewer_instructions(tmp_path, name, features):
    if features and torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("the other tests cover this processor's own instructions")
    tests = [
        "test_a_chunk_sees_itself_and_nothing_later[dtype1-0.001-67-7-80]",
        "test_16_bit_weights_multiply_as_float32_ones_do[33-130-2080-dtype0]",
    ]
    if not features:  # the search's one product for AVX2 is checked in test_other_processors.py
        tests.append("test_search_picks_what_the_reference_picks[numba-700-7-80]")
    target = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "pytest", "-n0", *(f"{__file__}::{test}" for test in tests)]
    done = subprocess.run(command, env=os.environ | target, capture_output=True, text=True)
    assert f"{len(tests)} passed" in done.stdout, done.stdout
