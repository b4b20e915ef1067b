"""Time `native+tailq`'s search on CUDA for passes of several tokens, with no model.

Keys and queries are random, and made so that a head reads about 90 rows and a KV head about 28 new ones for each token,
as on the default model. Times are for all of the shape's attention layers, worked out from a few.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.common import Length
from kvtui.backends import cuda
from kvtui.backends.cuda.row_cache import RowCache
from kvtui.backends.kv import KV
from kvtui.backends.memory import pinned_empty
from kvtui.backends.partial import Partial
from kvtui.backends.sketch import Rule, Sketch, sketch_rows, value_map
from kvtui.bench.cuda_profile import graph_seconds

SHAPES = {"27b": (16, 24), "9b": (8, 16)}  # attention layers, and heads
KV_HEADS, DIM, RULE = 4, 256, Rule(3e-4)
SPREAD, PHRASE, PHRASE_SHARE = 3.2, 20, 0.62  # the scores' deviation; so many neighbours share so much of it
ROWS, MEMORY = 90, 0.985  # rows that a head reads; the correlation of one token's query with the next one's
LAYERS, PASSES, SLOTS = 2, 8, 32768


class Layer(NamedTuple):
    sketch: Sketch
    rows: KV
    tail: cuda.SampledValues

    def search(self, query: Tensor, live: Tensor, n: int = 0) -> Partial:
        return cuda.search(query, (self.sketch, True), *self.rows, n, DIM**-0.5, self.tail, RULE, lambda: live)


def random_layer(length: int, in_ram: bool, device: torch.device) -> Layer:
    pairs, rotation = (
        torch.empty(KV_HEADS, length, 2 * DIM, dtype=torch.bfloat16, device=device),
        value_map(1, DIM, device),
    )
    rows = KV.of_pairs(pairs.normal_())
    phrases = rows.keys[:, ::PHRASE].roll(1, -1).repeat_interleave(PHRASE, 1)[:, :length]
    rows.keys.mul_(SPREAD * (1 - PHRASE_SHARE) ** 0.5).add_(phrases, alpha=SPREAD * PHRASE_SHARE**0.5)

    def sketch(each: Tensor) -> Sketch:
        heads = [(*sketch_rows(head[None], rotation), rotation) for head in each]
        return Sketch(*map(torch.cat, zip(*heads, strict=True))).to(device)

    keys, tail = sketch(rows.keys), cuda.SampledValues(sketch(rows.values))
    if not in_ram:
        return Layer(keys, rows, tail)
    rows = KV.of_pairs(pinned_empty(pairs.shape, pairs.dtype).copy_(pairs))
    return Layer(keys, rows, tail._replace(row_cache=RowCache.for_rows(*rows, min(SLOTS, length), device)))


def random_passes(layer: Layer, heads: int, tokens: int) -> list[tuple[Tensor, Tensor]]:
    """Each pass's queries, and a live lse that leaves a head about ROWS keys above the tolerance."""
    device, length = layer.sketch.codes.device, layer.rows.tokens
    walk = [torch.randn(heads, DIM, device=device)]
    while len(walk) < tokens * (PASSES + 2):
        walk.append(MEMORY * walk[-1] + (1 - MEMORY**2) ** 0.5 * torch.randn_like(walk[-1]))
    queries = torch.nn.functional.normalize(torch.stack(walk, 1), dim=-1) * DIM**0.5
    total = SPREAD * float(torch.special.ndtri(torch.tensor(1 - ROWS / length))) - math.log(RULE.tolerance)
    context = math.log(length) + SPREAD**2 / 2
    live = torch.full((heads, tokens), total + math.log(max(1 - math.exp(context - total), 1e-3)), device=device)
    return [(query.contiguous(), live) for query in queries.split(tokens, 1)]


def run(layers: list[Layer], passes: list[tuple[Tensor, Tensor]], n: int = 0) -> list[Partial]:
    """From an empty row cache."""
    for layer in layers:
        if layer.tail.row_cache:
            layer.tail.row_cache.clear()
    return [layer.search(*each, n) for each in passes for layer in layers]


def layer_seconds(layers: list[Layer], passes: list[tuple[Tensor, Tensor]], n: int = 0) -> float:
    """Of one layer in one pass. The first two passes fill the row cache, and are left out."""
    whole, opening = (graph_seconds(partial(run, layers, each, n)) for each in (passes, passes[:2]))
    return (whole - opening) / (PASSES * len(layers))


def kernel_seconds(work: Callable[[], object]) -> dict[str, float]:
    """Each kernel's mean, run alone. In a graph they overlap."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    return {each.key: each.device_time / 1e6 for each in profile.key_averages() if each.key.startswith("_")}


def rows_read(layer: Layer, passes: list[tuple[Tensor, Tensor]]) -> tuple[float, float]:
    """For each token: the rows of a head without the ends, and those of a KV head that cross the bus."""
    run([layer], passes[:2])
    cache = layer.tail.row_cache
    before = int(cache.fetched) if cache else 0
    rows = torch.cat([layer.search(*each).rows for each in passes[2:]], 1)
    return float(rows.float().mean()) - 68, (int(cache.fetched) - before) / KV_HEADS / rows.shape[1] if cache else 0


def main(
    shape: str = "27b", context: Length = 262144, tokens: tuple[int, ...] = (1, 4, 8, 16), in_ram: bool = True
) -> None:
    torch.manual_seed(0)
    count, heads = SHAPES[shape]
    layers = [random_layer(context, in_ram, torch.device("cuda")) for _ in range(LAYERS)]
    for each in tokens:
        passes = random_passes(layers[0], heads, each)
        plain, watched = (1e3 * count * layer_seconds(layers, passes, n) for n in (0, 128))
        rows, new = rows_read(layers[0], passes)
        print(
            f"{each} tokens: {plain:.2f} ms, {watched:.2f} with picks; {rows:.0f} rows a head, {new:.0f} new a KV head"
        )
        parts = kernel_seconds(partial(run, layers, passes))
        print("  µs in a layer:", ", ".join(f"{name[1:]} {1e6 * seconds:.1f}" for name, seconds in parts.items()))
