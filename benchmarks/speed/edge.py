"""Measure the recall and time of Qdrant Edge's search, exact and with its graph at each ef.

It searches four layers of a real cache with the queries of a real answer, and then one head of a synthetic cache.
"""

import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import torch
from msgspec.structs import replace
from torch import Tensor

from benchmarks.common import (
    Length,
    Model,
    Several,
)
from benchmarks.sessions import (
    answer_queries,
    open_session,
)
from kvtui.backends.backend import CPU, HOST
from kvtui.backends.kv import KV
from kvtui.engine.synthetic import SyntheticContext
from kvtui.job import Job
from kvtui.kv.context import Context
from kvtui.kv.manifest import Shape
from kvtui.kv.residency import KVResidency
from kvtui.messages import DEFAULT_MODEL, Settings
from kvtui.retrieval.contract import BuildContext, build_retriever
from kvtui.retrieval.indexes.edge.index import ShardIndex
from kvtui.retrieval.indexes.edge.shard import allocated_bytes
from kvtui.retrieval.registry import parse_spec
from kvtui.units import format_bytes, parse_tokens

N, BEAMS, LAYERS, ANSWER_TOKENS = 128, (128, 256, 512, 1024), 4, 24


class SomeLayers:
    """A few layers of a saved cache. It counts as not saved, so its shards go to a temporary folder."""

    saved = False

    def __init__(self, whole: Context, layers: list[int], folder: Path) -> None:
        self._whole, self._layers, self.folder = whole, layers, folder
        self.shape = replace(whole.shape, layers=tuple(whole.shape.layers[layer] for layer in layers))
        self.dtype, self.length, self.fingerprint = whole.dtype, whole.length, whole.fingerprint

    def spans(self, layer: int) -> Iterator[KV]:
        return self._whole.spans(self._layers[layer])


def build(context: Context, spec: str) -> None:
    index, started = ShardIndex(context, parse_spec(spec), Settings()), sum(os.times()[:4])
    index.build(Job())
    seconds, size = sum(os.times()[:4]) - started, allocated_bytes(index.folder)
    shards = len(index.heads)
    print(f"  {spec}: {seconds / shards:.2f} s and {format_bytes(size / shards)} a shard")


def search(residency: KVResidency, spec: str, beam: int, queries: Tensor) -> tuple[Tensor, float]:
    """Search a token at a time, as decoding does. Returns the picks, and the CPU milliseconds of one head's query."""
    retriever = build_retriever(BuildContext(parse_spec(spec), residency, Job(), N, settings=Settings(hnsw_ef=beam)))
    steps = [(layer, query) for step in queries.split(1, dim=2) for layer, query in enumerate(step)]
    times = []
    for _ in range(3):  # the first brings the files into memory
        started = time.process_time()
        picks = [retriever.attend(*step).picks.positions for step in steps]
        times.append(time.process_time() - started)
    return torch.cat(picks), 1e3 * min(times) / queries[..., 0].numel()


def measure(title: str, context: Context, queries: Tensor) -> None:
    print(f"{title}: {context.length:,} keys, {queries[..., 0].numel():,} queries")
    residency = KVResidency(context, CPU)
    best, _ = search(residency, "topk", N, queries)
    for spec, beams in (("edge", BEAMS[:1]), ("edge+hnsw", BEAMS)):
        build(context, spec)
        for beam in beams:
            found, millis = search(residency, spec, beam, queries)
            recall = (found[..., None] == best[..., None, :]).any(-1).double().mean()
            method = "exact" if spec == "edge" else f"ef {beam}"
            print(f"    {method}: recall {recall:.4f}, {millis:.2f} ms a query", flush=True)


@torch.inference_mode()
def main(context: Length, *, random: Annotated[list[str] | None, Several] = None, model: Model = DEFAULT_MODEL) -> None:
    """
    Parameters
    ----------
    random
        The lengths at which to search a synthetic cache: 8k 32k 128k.
    """
    session = open_session(model=model, context=context, retriever="full", device="cpu")
    whole, recorder = session.cache.context, answer_queries(session, 1, ANSWER_TOKENS)
    layers = torch.linspace(0, len(whole.shape.layers) - 1, LAYERS + 2)[1:-1].long().unique().tolist()
    queries = torch.stack([recorder.layer(layer).query for layer in layers])
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        measure(f"Real keys of layers {layers}", SomeLayers(whole, layers, Path(folder)), queries)
        shape = Shape((0,), whole.shape.heads // whole.shape.kv_heads, 1, whole.shape.dim, whole.shape.scale)
        for length in map(parse_tokens, random or ()):
            keys = SyntheticContext(shape, whole.dtype, length, HOST, Path(folder))
            measure("Synthetic keys", keys, keys.queries(0)[None, :, :ANSWER_TOKENS].float())
