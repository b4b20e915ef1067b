"""Measure the recall and time of a Qdrant server's search, exact and with its graph.

It uploads four layers of a real cache and searches them with the queries of a real answer, and then does the same with
one head of a synthetic cache. It deletes its collections afterwards. The key comes from QDRANT_API_KEY.
"""

import os
import tempfile
import time
from pathlib import Path
from typing import Annotated

import psutil
import torch
from msgspec.structs import replace
from torch import Tensor

from benchmarks.common import Length, Model, Several
from benchmarks.sessions import answer_queries, open_session
from benchmarks.speed.edge import ANSWER_TOKENS, LAYERS, N, SomeLayers
from kvtui.backends.backend import CPU, HOST
from kvtui.engine.synthetic import SyntheticContext
from kvtui.job import Job
from kvtui.kv.context import Context
from kvtui.kv.manifest import Shape
from kvtui.kv.residency import KVResidency
from kvtui.messages import DEFAULT_MODEL, Secret, Settings
from kvtui.retrieval.contract import BuildContext, build_retriever
from kvtui.retrieval.indexes.qdrant.collection import collections_of
from kvtui.retrieval.indexes.qdrant.index import ServerIndex
from kvtui.retrieval.indexes.qdrant.server import connect
from kvtui.retrieval.registry import parse_spec
from kvtui.units import parse_tokens

BEAMS = (128, 512)


def clocks(pid: int | None) -> Tensor:
    """The wall time, the client's CPU time and the server's, in seconds."""
    server = sum(psutil.Process(pid).cpu_times()[:2]) if pid else torch.nan
    return torch.tensor([time.perf_counter(), time.process_time(), server], dtype=torch.float64)


def search(context: Context, spec: str, settings: Settings, queries: Tensor, pid: int | None) -> tuple[Tensor, str]:
    """Search a token at a time, as decoding does. Returns the picks, and the times of one head's query."""
    retriever = build_retriever(BuildContext(parse_spec(spec), KVResidency(context, CPU), Job(), N, settings=settings))
    steps = [(layer, query) for step in queries.split(1, dim=2) for layer, query in enumerate(step)]
    retriever.attend(*steps[0])  # this opens the connections
    started = clocks(pid)
    picks = [retriever.attend(*step).picks.positions for step in steps]
    wall, client, server = (1e3 * (clocks(pid) - started) / queries[..., 0].numel()).tolist()
    return torch.cat(picks), f"{wall:.2f} ms a query; CPU {client:.2f} ms in kvtui and {server:.2f} ms in the server"


def measure(title: str, context: Context, queries: Tensor, settings: Settings, pid: int | None) -> None:
    print(f"{title}: {context.length:,} keys, {queries[..., 0].numel():,} queries")
    best, _ = search(context, "topk", settings, queries, None)
    try:
        for spec, beams in (("qdrant", BEAMS[:1]), ("qdrant+hnsw", BEAMS)):
            started = clocks(pid)
            ServerIndex(context, parse_spec(spec), settings).build(Job())
            print("  {}: built in {:.1f} s; CPU {:.1f} s and {:.1f} s".format(spec, *(clocks(pid) - started).tolist()))
            for beam in beams:
                found, times = search(context, spec, replace(settings, hnsw_ef=beam), queries, pid)
                recall = (found[..., None] == best[..., None, :]).any(-1).double().mean()
                print(f"    {'exact' if spec == 'qdrant' else f'ef {beam}'}: recall {recall:.4f}, {times}", flush=True)
    finally:
        server = connect(settings)
        server.together([collection.delete for collection in collections_of(context, server, Job())])


@torch.inference_mode()
def main(
    context: Length,
    *,
    url: str,
    pid: int | None = None,
    random: Annotated[list[str] | None, Several] = None,
    model: Model = DEFAULT_MODEL,
    dataset: str = "niah",
) -> None:
    """
    Parameters
    ----------
    url
        The server.
    pid
        The server's process, if it runs on this machine. Its CPU time is then reported too.
    random
        The lengths at which to search a synthetic cache: 8k 32k.
    dataset
        The text.
    """
    key = os.environ.get("QDRANT_API_KEY")
    settings = Settings(url=url, api_key=Secret(key) if key else None)
    session = open_session(model=model, dataset=dataset, context=context, retriever="full", device="cpu")
    whole, recorder = session.cache.context, answer_queries(session, 1, ANSWER_TOKENS)
    layers = torch.linspace(0, len(whole.shape.layers) - 1, LAYERS + 2)[1:-1].long().unique().tolist()
    queries = torch.stack([recorder.layer(layer).query for layer in layers])
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        measure(f"Real keys of layers {layers}", SomeLayers(whole, layers, Path(folder)), queries, settings, pid)
        shape = Shape((0,), whole.shape.heads // whole.shape.kv_heads, 1, whole.shape.dim, whole.shape.scale)
        for length in map(parse_tokens, random or ()):
            keys = SyntheticContext(shape, whole.dtype, length, HOST, Path(folder))
            measure("Synthetic keys", keys, keys.queries(0)[None, :, :ANSWER_TOKENS].float(), settings, pid)
