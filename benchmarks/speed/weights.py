"""Measure how fast quantised weights are read, as a share of the memory bandwidth in the same run.

A step is one token's products with layers of the 9B shape, as many as fill the largest cache several times. Experts
have the 35B-A3B shape. The command fails if int8 or int4 is below 70%.
"""

import sys
import timeit
from collections.abc import Callable
from functools import partial
from statistics import median

import torch

from kvtui.backends.backend import Backend, choose_backend
from kvtui.backends.weight_quant import BLOCK, E4M3, TILE, Format, Gating, Mixture, Packed, round_to
from kvtui.bench import cpu_profile, cuda_profile
from kvtui.model.linear import named_format
from kvtui.model.loading.gguf.blocks import smallest_format
from tests.backends.formats import pack

LAYER = ((8192, 4096), (4096, 4096), (4096, 4096), (12288, 4096), (12288, 4096), (4096, 12288))
EXPERTS, CHOSEN, WIDTH, INNER = 256, 8, 2048, 512
NAMES = ("int8", "int4", "Q4_K", "Q5_K", "Q6_K", "MXFP4", "FP8")
AS_IN_FILES = ("Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "Q3_K", "IQ3_S", "IQ3_XXS", "Q2_K", "IQ2_S", "IQ2_XS", "IQ2_XXS")
TARGET, ROUNDS = 0.7, 5


def compact_matrix(name: str, rows: int, columns: int, device: torch.device) -> Packed:
    """Random bytes, in the format that a GGUF file's type has on CUDA."""
    form, tiles = smallest_format(name), rows // TILE
    codes = torch.randint(256, (tiles, columns // BLOCK, form.block_bytes * TILE), dtype=torch.uint8, device=device)
    scales, offsets = torch.rand(2, tiles, columns // form.group, TILE, device=device).half() / 1000
    return Packed(form, (rows, columns), codes.view(torch.int32), scales, offsets if form.has_offsets else None)


def matrix(name: str, rows: int, columns: int, device: torch.device) -> Packed:
    """A few random tiles, repeated."""
    if device.type == "cuda" and name in AS_IN_FILES:
        return compact_matrix(name, rows, columns, device)
    values = torch.randn(2 * TILE, columns) / 50
    if name == "FP8":
        few = pack(Format(8, 128, floats=E4M3), (values * 1000).to(E4M3), torch.full((2 * TILE, columns // 128), 1e-3))
    else:
        form = Format.plain(torch.bfloat16) if name == "bfloat16" else named_format(name, columns)
        few = pack(form, *round_to(form, values))
    whole = few.to(device).map(lambda part: part.repeat(rows // (2 * TILE), *[1] * (part.dim() - 1)))
    return Packed(few.format, (rows, columns), whole.codes, whole.scales, whole.offsets)


def seconds(backend: Backend, work: Callable[[], object]) -> float:
    return cuda_profile.graph_seconds(work) if backend.has_own_memory else min(timeit.repeat(work, number=1, repeat=2))


def share(backend: Backend, work: Callable[[], object], size: int) -> tuple[float, float]:
    """Bytes a second, and their share of the bandwidth. The two alternate, as a shared machine's speed drifts."""
    if backend.has_own_memory:
        rate = size / seconds(backend, work)
        return rate, rate / cuda_profile.memory_bandwidth(backend.device)
    rounds = [(size / seconds(backend, work), cpu_bandwidth()) for _ in range(ROUNDS)]
    return median(rate for rate, _ in rounds), median(rate / bandwidth for rate, bandwidth in rounds)


def cpu_bandwidth() -> float:
    cpu_profile.memory_bandwidth.cache_clear()
    return cpu_profile.memory_bandwidth()


def step(backend: Backend, name: str, shapes: tuple[tuple[int, int], ...], tokens: int = 1) -> tuple[float, float]:
    matrices, size = [], 2**30 if backend.has_own_memory else 2**28
    while sum(each.nbytes for each in matrices) < size:
        matrices += [matrix(name, *shape, backend.device) for shape in shapes]
    inputs = {columns: torch.randn(tokens, columns, device=backend.device) for _, columns in shapes}

    def work() -> None:
        for each in matrices:
            backend.kernels.multiply(inputs[each.shape[1]], each)

    return share(backend, work, sum(each.nbytes for each in matrices))


def prefill(backend: Backend, name: str, tokens: int) -> str:
    weight, x = matrix(name, 4096, 4096, backend.device), torch.randn(tokens, 4096, device=backend.device)
    taken = seconds(backend, partial(backend.kernels.multiply, x, weight))
    return f"{tokens} tokens {2 * tokens * 4096**2 / taken / 1e9:,.0f} GFLOP/s"


def experts(backend: Backend, name: str) -> str:
    device, shapes = backend.device, ((INNER, WIDTH), (INNER, WIDTH), (WIDTH, INNER))
    gate, up, down = (matrix(name, EXPERTS * rows, columns, device) for rows, columns in shapes)
    mix = partial(backend.kernels.fused_moe, mixture=Mixture(EXPERTS, gate, up, down, None, Gating()))
    x, choices = torch.randn(1, WIDTH, device=device), torch.randperm(EXPERTS, device=device).view(-1, 1, CHOSEN)
    shares = torch.rand(1, CHOSEN, device=device)
    rate, part = share(
        backend, lambda: [mix(x, each, shares) for each in choices], gate.nbytes + up.nbytes + down.nbytes
    )
    tokens = backend.prefill_chunk
    shares, chosen = torch.rand(tokens, EXPERTS, device=device).topk(CHOSEN)
    taken = seconds(backend, partial(mix, torch.randn(tokens, WIDTH, device=device), chosen, shares))
    operations = 6 * tokens * CHOSEN * WIDTH * INNER
    return f"{rate / 1e9:7.1f} GB/s {part:5.0%}   {tokens} tokens {operations / taken / 1e9:,.0f} GFLOP/s"


@torch.inference_mode()
def main(device: str, /, *formats: str) -> None:
    """
    Parameters
    ----------
    device
        cpu or cuda.
    formats
        Any of int8, int4, Q4_K, Q5_K, Q6_K, MXFP4 and FP8, which are the default. On CUDA, also GGUF's other K and IQ
        types.
    """
    backend, names = choose_backend(device), formats or NAMES
    backend.activate()
    print(backend.describe())
    missed = []
    for name in names:
        rate, part = step(backend, name, LAYER)
        prefills = (prefill(backend, name, tokens) for tokens in (32, 4096 if backend.has_own_memory else 256))
        print(f"{name:18}{rate / 1e9:7.1f} GB/s {part:5.0%}   {', '.join(prefills)}", flush=True)
        if backend.has_own_memory:
            passes = (f"{tokens} tokens {step(backend, name, LAYER, tokens)[1]:.0%}" for tokens in (4, 8, 16))
            print(f"{'':18}{', '.join(passes)}", flush=True)
        missed += [name] * (name in ("int8", "int4") and part < TARGET)
    for name in ("Q4_K", "bfloat16"):
        print(f"experts, {name:9}{experts(backend, name)}", flush=True)
    if missed:
        sys.exit(f"Below {TARGET:.0%} of the bandwidth: {', '.join(missed)}")
