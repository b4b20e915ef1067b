"""Compiles every Triton kernel for people's cards, with no GPU. Prints each one's shared memory as JSON.

Run it as `cards.py '{"75": 64}'`, with each card's KiB: the tests' own process has Triton's interpreter switched on.
The launches come from the kernels' real callers, on tensors with no memory, at heads of 256 and of 512.
"""

import ast
import importlib
import json
import pkgutil
import sys
from contextlib import nullcontext
from functools import reduce
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from kvtui.backends import cards, cuda, kv_quant
from kvtui.backends.cuda import delta, dense, layers, overlap, routing, rows, select, slots
from kvtui.backends.cuda.expert_cache import ExpertCache
from kvtui.backends.cuda.row_cache import RowCache
from kvtui.backends.kv import KV
from kvtui.backends.partial import Partial, Picks
from kvtui.backends.pass_table import TableRows
from kvtui.backends.reference import Tail
from kvtui.backends.sketch import BLOCK_ROWS, Rule, Sketch
from kvtui.backends.weight_quant import FORMATS, Gating, Mixture, Packed

HEADS, KV_HEADS, DIM, LENGTH, N = 16, 4, 256, 2**14, 128


def tensor(*size, dtype=torch.float32):
    return torch.empty(size, dtype=dtype, device="meta")


def in_turn(module):
    return patch.object(module, "meanwhile", lambda work, *_: nullcontext(work()))


def attention(dtype, dim=DIM):
    query, kv = tensor(HEADS, 1, dim), tensor(KV_HEADS, LENGTH, dim, dtype=dtype)
    partial, count = Partial(query, tensor(HEADS, 1)), tensor(1, dtype=torch.int64)
    with in_turn(cuda.live), patch.object(cuda.live, "waiter"):
        cuda.decode_attention(query, (kv[:, :1], kv[:, :1]), TableRows(count, 0, KV(kv, kv)), 1.0, lambda _: partial)
    slots.copy_states(count, tensor(2, 4, dtype=torch.int64), 2**20, back=True)
    cuda.tracker(1, HEADS, N, 4).attend(0, query, kv, kv, 1.0, LENGTH)
    packed = (
        tensor(KV_HEADS, LENGTH, kv_quant.packed_width(dim, b), dtype=t) for b, t in kv_quant.PACKED_TYPES.items()
    )
    dense.attend(query, *packed, 1.0, LENGTH)
    dense.attend(query, kv.float(), kv.float(), 1.0, LENGTH)


def search(dtype, dim=DIM):
    query, kv = tensor(HEADS, 1, dim), tensor(KV_HEADS, LENGTH, dim, dtype=dtype)
    codes, means = tensor(KV_HEADS, LENGTH, dim // 2, dtype=torch.uint8), tensor(KV_HEADS, LENGTH // BLOCK_ROWS, dim)
    sketch = Sketch(codes, tensor(KV_HEADS, LENGTH), means, tensor(KV_HEADS, dim, dim))
    cache = RowCache.for_rows(kv, kv, 1024, kv.device)
    with in_turn(cuda.searching):
        for tokens in (1, 16):
            given = (sketch, True), kv, kv, N, 1.0, cuda.SampledValues(sketch, cache), Rule(3e-4)
            cuda.search(tensor(HEADS, tokens, dim), *given)
    select.largest(tensor(HEADS, 2**17), N)
    picks = Picks(tensor(HEADS, 1, N, dtype=torch.int64), tensor(HEADS, 1, N))
    rows.score_rows(query, kv, picks.positions, 1.0)
    tail = Tail(tensor(KV_HEADS, dim), tensor(KV_HEADS, dim, dim), tensor(HEADS, dim + 1, dim), tensor(HEADS))
    cuda.add_tail(rows.attend_picks(query, picks, kv), query, tail, 1.0)
    cuda.digest(picks, tensor(HEADS, 1), tensor(HEADS, 1), picks.positions, 4, tensor(1, dtype=torch.int64))


def wide_heads(dtype):
    """Gemma 4's. Only kernels with a matrix product are compiled again."""
    attention(dtype, 512)
    search(dtype, 512)


def model_layers(dtype):
    weight, x = tensor(4096, 4096, dtype=dtype), tensor(1, 4096)
    layers.normalise(x, x[0], 1e-6, x)
    layers.look_up(weight, tensor(1, dtype=torch.int64))
    gates, spans = tensor(1, 32), tensor(1, 8, dtype=torch.int64)
    delta.decode(tensor(1, 8192), gates, gates, tensor(8192, 4), (gates[0], gates[0]), (128, 128), spans, 0)
    mixed = delta.convolve(tensor(1, 8192), tensor(8192, 4, dtype=dtype), tensor(1, 8192, 4))
    for recur in (delta.recur, delta.recur_in_steps)[: 1 + cards.card_of(x.device).has_matrix_units]:
        recur(mixed, tensor(1, 32), tensor(1, 32), tensor(32), tensor(32), tensor(1, 32, 128, 128))
    queries, phases = tensor(1, 2 * HEADS * DIM), tensor(1, 1, 64)
    turned, _ = layers.turn_heads(queries, tensor(1, KV_HEADS * DIM), (tensor(DIM),) * 2, 1e-6, phases, phases)
    layers.phases(tensor(1, dtype=torch.int64), tensor(32), 1.0)
    layers.gate_heads(turned, queries)
    routing.route(x, tensor(257, 4096), None, 256, 8, among_chosen=True)
    overlap.add_clock(tensor(1, dtype=torch.int64), 1)


def packed_weights(dtype):
    """A table, whose look-up is assembly; floats; and experts."""
    codes, scales = tensor(256, 128, 4, 16, dtype=torch.int32), tensor(256, 128, 16, dtype=torch.float16)
    weight = Packed(FORMATS["MXFP4"], (4096, 4096), codes, scales, None)
    cuda.multiply(tensor(8, 4096), weight)
    cuda.multiply(tensor(1, 4096), tensor(4096, 4096, dtype=dtype))
    mixture = Mixture(1, weight, weight, weight, None, Gating())
    for tokens in (2, 128):
        cuda.fused_moe(tensor(tokens, 4096), tensor(tokens, 1, dtype=torch.int64), tensor(tokens, 1), mixture)
    cuda.look_up_packed(weight, tensor(1, dtype=torch.int64))


def expert_cache(_):
    cache = ExpertCache(tensor(256 * 2**14, dtype=torch.uint8), [2**14], 256, tensor(64 * 2**14, dtype=torch.uint8))
    cache.admit(cache.steered(tensor(1, 8), 0.8, 0))


def launched_kernels():
    """Those that no other kernel calls."""
    modules = [importlib.import_module(f"{cuda.__name__}.{each.name}") for each in pkgutil.iter_modules(cuda.__path__)]
    own = {
        value
        for module in modules
        for value in vars(module).values()
        if isinstance(value, triton.JITFunction) and value.fn.__module__ == module.__name__
    }
    return own - {helper for kernel in own for helper in called_by(kernel)}


def called_by(kernel):
    """Names are looked up in the kernel's own module, since two modules may use the same one."""
    calls = (ast.unparse(node.func) for node in ast.walk(kernel.parse()) if isinstance(node, ast.Call))
    for first, *rest in (call.split(".") for call in calls):
        found = reduce(lambda owner, name: getattr(owner, name, None), rest, kernel.fn.__globals__.get(first))
        if isinstance(found, triton.JITFunction):
            yield found


def multiplies_matrices(kernel):
    return "tl.dot(" in kernel.src or "ptx.mma(" in kernel.src or any(map(multiplies_matrices, called_by(kernel)))


def name_of(kernel):
    return f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.__name__}"


def compile_for(capability, shared_kib):
    """Each kernel's largest need of shared memory, in bytes."""
    needs, run = {}, triton.JITFunction.run

    def compile_only(kernel, *arguments, warmup, **options):
        # Without a matrix product a kernel takes a few KiB at any size, so one launch will do.
        if name_of(kernel) in needs and not multiplies_matrices(kernel):
            return
        compiled = run(kernel, *arguments, warmup=True, **options)
        needs[name_of(kernel)] = max(needs.get(name_of(kernel), 0), compiled.metadata.shared)

    target, card = GPUTarget("cuda", capability, 32), cards.Card(capability, shared_kib * 1024)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )
    with patch.object(triton.JITFunction, "run", compile_only), patch.object(cards, "card_of", lambda _: card):
        tight = [wide_heads] * (shared_kib < 128)  # the cards with more shared memory need no more of it
        for launch in (attention, search, *tight, model_layers, packed_weights, expert_cache):
            launch(torch.bfloat16 if capability >= 80 else torch.float16)
    return needs


if __name__ == "__main__":
    found = {capability: compile_for(int(capability), kib) for capability, kib in json.loads(sys.argv[1]).items()}
    print(json.dumps({"kernels": sorted(map(name_of, launched_kernels())), "shared": found}))
