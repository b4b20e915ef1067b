"""Time `native+tailq`'s search on CUDA for passes of several tokens, on a synthetic cache and with no model.

A time is for all of the shape's attention layers, and is worked out from a few.
"""

from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.common import Length
from kvtui.backends import cuda
from kvtui.backends.backend import CudaGraphs, choose_backend
from kvtui.backends.cards import Card
from kvtui.backends.cuda.row_cache import RowCache
from kvtui.backends.kv import KV
from kvtui.backends.memory import pinned_empty
from kvtui.backends.partial import Partial
from kvtui.backends.sketch import FIRST_KEYS, LAST_KEYS, Rule, Sketch, sketch_rows, value_map
from kvtui.bench.cuda_profile import graph_seconds
from kvtui.engine.synthetic import SyntheticContext
from kvtui.kv.manifest import Shape
from kvtui.messages.settings import DEFAULT_TOLERANCE

SHAPES = {"27b": (16, 24), "9b": (8, 16)}  # attention layers, and heads
KV_HEADS, DIM, SCALE, RULE = 4, 256, 1 / 16, Rule(DEFAULT_TOLERANCE)
PASSES, OPENING, SLOTS = 8, 32, 32768  # the passes that are timed follow so many tokens, which fill the row cache
LEAST_TOKENS = 2**17  # in all the layers that are made, so that the L2 cache cannot hold them


class Layer(NamedTuple):
    sketch: Sketch
    rows: KV
    tail: cuda.SampledValues
    queries: Tensor

    def search(self, query: Tensor, live: Tensor, n: int) -> Partial:
        return cuda.search(query, (self.sketch, True), *self.rows, n, SCALE, self.tail, RULE, lambda: live)


Passes = list[tuple[Layer, Tensor, Tensor]]  # each layer's queries and live lse, pass after pass


def synthetic_layers(heads: int, length: int, in_ram: bool) -> list[Layer]:
    backend, count = choose_backend("cuda"), max(2, LEAST_TOKENS // length)
    shape = Shape(tuple(range(count)), heads, KV_HEADS, DIM, SCALE)
    context = SyntheticContext(shape, torch.bfloat16, length, backend, Path())
    rotation = value_map(KV_HEADS, DIM, backend.device)

    def layer(index: int) -> Layer:
        size, sketched = (KV_HEADS, length, 2 * DIM), []
        pairs = pinned_empty(size, context.dtype) if in_ram else rotation.new_empty(size, dtype=context.dtype)
        rows, first = KV.of_pairs(pairs), 0
        for span in context.spans(index):
            pairs[:, first : first + span.tokens], first = torch.cat(span, -1), first + span.tokens
            sketched.append([sketch_rows(each, rotation) for each in span])
        keys, values = (
            Sketch(*(torch.cat(part, 1) for part in zip(*kind, strict=True)), rotation).to(backend.device)
            for kind in zip(*sketched, strict=True)
        )
        cache = RowCache.for_rows(*rows, min(SLOTS, length), backend.device) if in_ram else None
        return Layer(keys, rows, cuda.SampledValues(values, cache), context.queries(index).to(backend.device).float())

    return list(map(layer, range(count)))


def passes(layers: list[Layer], first: int, last: int, tokens: int) -> Passes:
    queries = ((layer, layer.queries[:, at : at + tokens]) for at in range(first, last, tokens) for layer in layers)
    return [(layer, query.contiguous(), query.new_zeros(query.shape[:2])) for layer, query in queries]


def run(work: Passes, n: int = 0, afresh: bool = True) -> list[Partial]:
    for cache in {id(layer): layer.tail.row_cache for layer, *_ in work}.values():
        if cache and afresh:
            cache.clear()
    return [layer.search(query, live, n) for layer, query, live in work]


def layer_seconds(opening: Passes, timed: Passes, n: int) -> float:
    return (graph_seconds(partial(run, opening + timed, n)) - graph_seconds(partial(run, opening, n))) / len(timed)


def kernel_seconds(opening: Passes, timed: Passes) -> dict[str, float]:
    """Each kernel's mean time when they take turns. In a pass they overlap."""
    in_turn = patch.object(cuda.searching, "meanwhile", lambda work, *_: nullcontext(work()))
    with in_turn, patch.object(Card, "starts_early", False):
        run(timed)  # compiles
        graph = CudaGraphs().capture(partial(run, timed, afresh=False))
    run(opening)
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        graph.replay()
        torch.cuda.synchronize()
    return {each.key: each.device_time / 1e6 for each in profile.key_averages() if each.key.startswith("_")}


def rows_read(layers: list[Layer], opening: Passes, timed: Passes) -> tuple[float, float]:
    """For each token: the rows of a head without the ends, and those of a KV head that cross the bus."""
    caches = [layer.tail.row_cache for layer in layers if layer.tail.row_cache]
    run(opening)
    before = sum(int(cache.fetched) for cache in caches)
    rows = torch.cat([found.rows for found in run(timed, afresh=False)], 1).float()
    fetched = sum(int(cache.fetched) for cache in caches) - before
    return float(rows.mean()) - FIRST_KEYS - LAST_KEYS, fetched / KV_HEADS / rows.shape[1]


def main(
    shape: Literal["27b", "9b"] = "27b",
    context: Length = 262144,
    tokens: tuple[int, ...] = (1, 4, 8, 16),
    in_ram: bool = True,
) -> None:
    count, heads = SHAPES[shape]
    layers = synthetic_layers(heads, context, in_ram)
    opening = passes(layers, 0, OPENING, OPENING // 2)
    for each in tokens:
        timed = passes(layers, OPENING, OPENING + PASSES * each, each)
        plain, watched = (1e3 * count * layer_seconds(opening, timed, n) for n in (0, 128))
        rows, new = rows_read(layers, opening, timed)
        print(f"{each} tokens: {plain:.2f} ms, or {watched:.2f} with picks; {rows:.0f} rows a head, {new:.0f} fetched")
        parts = kernel_seconds(opening, timed)
        print("  µs in a layer:", ", ".join(f"{name[1:]} {1e6 * seconds:.1f}" for name, seconds in parts.items()))
