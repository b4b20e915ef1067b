"""Measure the recall and time of `hnsw` and `hnsw+proj` at each ef.

It searches a real cache's keys, and a tenth of them, with the queries of real answers.
"""

import time
from collections import defaultdict

import numpy as np
import torch

from benchmarks.common import (
    Length,
    Model,
)
from benchmarks.sessions import (
    answer_queries,
    open_session,
)
from kvtui.backends.partial import by_group
from kvtui.job import Job
from kvtui.messages import DEFAULT_MODEL
from kvtui.retrieval.indexes.contract import all_heads
from kvtui.retrieval.indexes.hnsw.graph import assemble, build_graph, exact_top, find, with_edges
from kvtui.retrieval.indexes.hnsw.index import centred_keys, recall
from kvtui.retrieval.indexes.hnsw.projection import projection_edges

N, BEAMS, QUESTIONS, ANSWER_TOKENS = 128, (128, 256, 512, 1024), 3, 24


@torch.inference_mode()
def main(context: Length, *, every: int = 1, model: Model = DEFAULT_MODEL) -> None:
    """
    Parameters
    ----------
    every
        Take only every so many KV heads.
    """
    session, job, results = open_session(model=model, context=context, retriever="full"), Job(), defaultdict(list)
    cache, recorder = session.cache, answer_queries(session, QUESTIONS, ANSWER_TOKENS)
    torch.set_num_threads(1)
    for layer, head in all_heads(cache.context.shape)[::every]:
        rows, calibration = (
            by_group(each, cache.context.shape.kv_heads)[head].float().numpy()
            for each in (recorder.layer(layer).query, cache.context.queries(layer))
        )
        whole = centred_keys(cache.context, layer, head)[0]
        for keys, beams in ((whole, BEAMS), (whole[::10].copy(), BEAMS[:1])):
            best, started = exact_top(rows, keys, N, job), time.process_time()
            graph = build_graph(keys, 1, job)
            plain_s = time.process_time() - started
            projected = with_edges(graph, projection_edges(graph, keys, calibration, job))
            builds = ("hnsw", graph, plain_s), ("hnsw+proj", projected, time.process_time() - started)
            for name, each, build_s in builds:
                index = assemble(each, keys)
                for beam in beams:
                    started = time.process_time()
                    found = find(index, rows, N, beam)
                    query_s = (time.process_time() - started) / len(rows)
                    results[name, len(keys), beam].append((recall(found, best), query_s * 1e6, build_s))
    for (name, keys, beam), figures in sorted(results.items()):
        found, micros, build_s = np.mean(figures, axis=0)
        print(f"{name}, {keys} keys, ef {beam}: recall {found:.3f}, {micros:.0f} us a query, {build_s:.2f} s a graph")
    print(f"{len(figures)} heads, {len(rows)} queries each, one core's CPU time")
