"""Shows that `edge+hnsw` uses its graph: recall moves with ef, and its time grows more slowly than exact search's.

uv run python benchmarks/edge_graph.py CONTEXT [SYNTHETIC_LENGTH ...]

First a few heads of a real cache with the queries of real answers, then one head of random keys at each length.
"""

import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from msgspec.structs import replace
from torch import Tensor

from kvtui.backends.backend import CPU, HOST
from kvtui.backends.kv import KV
from kvtui.cli.console import Reporter, headless
from kvtui.engine.loaded_context import LoadedContext
from kvtui.engine.synthetic import SyntheticContext
from kvtui.engine.watching import QueryRecorder
from kvtui.eval.questions import SCORING, built_in_questions
from kvtui.job import Job
from kvtui.kv.context import Context
from kvtui.kv.manifest import Shape
from kvtui.kv.residency import KVResidency
from kvtui.messages import Settings
from kvtui.retrieval.contract import BuildContext, build_retriever
from kvtui.retrieval.indexes.edge.index import ShardIndex
from kvtui.retrieval.indexes.edge.shard import allocated_bytes
from kvtui.retrieval.registry import parse_spec
from kvtui.session.environment import default_cache_dir
from kvtui.units import format_bytes, parse_tokens

N, BEAMS, LAYERS, ANSWER_TOKENS = 128, (128, 256, 512, 1024), 4, 24


class SomeLayers:
    """Of a saved cache. It counts as not saved, so its shards go to a temporary folder."""

    saved = False

    def __init__(self, whole: Context, layers: list[int], folder: Path) -> None:
        self._whole, self._layers, self.folder = whole, layers, folder
        self.shape = replace(whole.shape, layers=tuple(whole.shape.layers[layer] for layer in layers))
        self.dtype, self.length, self.fingerprint = whole.dtype, whole.length, whole.fingerprint

    def spans(self, layer: int) -> Iterator[KV]:
        return self._whole.spans(self._layers[layer])


def answer_queries(cache: LoadedContext, settings: Settings, layers: list[int], job: Job) -> Tensor:
    """[layers, heads, tokens, dim]."""
    full, sequence, recorder = (
        cache.pool.get(settings, job),
        cache.new_sequence(),
        QueryRecorder(len(cache.residency.layers)),
    )
    prompt = cache.template.turn(next(iter(built_in_questions(SCORING, cache))), first=True, thinking=False)
    answer = cache.answer_alone(sequence, prompt, full, ANSWER_TOKENS, job)
    sequence.trim(0)
    cache.runner.read(sequence, prompt, full, job)
    cache.runner.read(sequence, answer, full, job, recorder)
    return torch.stack([recorder.layer(layer).query for layer in layers])


def build(context: Context, spec: str) -> None:
    index, started = ShardIndex(context, parse_spec(spec), Settings()), sum(os.times()[:4])
    index.build(Job())
    seconds, size = sum(os.times()[:4]) - started, allocated_bytes(index.folder)
    shards = len(index.heads)
    print(f"  {spec}: {seconds / shards:.2f} s and {format_bytes(size / shards)} a shard")


def search(residency: KVResidency, spec: str, beam: int, queries: Tensor) -> tuple[Tensor, float]:
    """A token at a time, as in decoding. The picks, and CPU milliseconds for one head's query with its values."""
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


def main(tokens: int, *lengths: int) -> None:
    settings = Settings(context=tokens, retriever="full", device="cpu", cache_dir=default_cache_dir())
    with headless(Reporter()) as (session, job), tempfile.TemporaryDirectory() as folder:
        session.load(settings, job)
        whole = session.cache.context
        layers = torch.linspace(0, len(whole.shape.layers) - 1, LAYERS + 2)[1:-1].long().tolist()
        queries = answer_queries(session.cache, settings, layers, job)
        measure(f"Real keys of layers {layers}", SomeLayers(whole, layers, Path(folder)), queries)
        shape = Shape((0,), whole.shape.heads // whole.shape.kv_heads, 1, whole.shape.dim, whole.shape.scale)
        for length in lengths:
            context = SyntheticContext(shape, whole.dtype, length, HOST, Path(folder))
            measure("Random keys", context, context.queries(0)[None, :, :ANSWER_TOKENS].float())


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(*map(parse_tokens, sys.argv[1:]))
