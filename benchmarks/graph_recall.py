"""hnsw on a real cache's keys and answers' queries: recall against time, and how time grows with the keys.

uv run python benchmarks/graph_recall.py CONTEXT [EVERY_NTH_HEAD]
"""

import sys
import time
from collections import defaultdict

import numpy as np
import torch

from kvtui.backends.partial import by_group
from kvtui.cli.console import Reporter, headless
from kvtui.engine.watching import QueryRecorder
from kvtui.eval.questions import SCORING, built_in_questions
from kvtui.messages import Settings
from kvtui.retrieval.indexes.contract import all_heads
from kvtui.retrieval.indexes.hnsw.graph import assemble, build_graph, exact_top, find, with_edges
from kvtui.retrieval.indexes.hnsw.index import centred_keys, recall
from kvtui.retrieval.indexes.hnsw.projection import projection_edges
from kvtui.session.environment import default_cache_dir

N, BEAMS, QUESTIONS, ANSWER_TOKENS = 128, (128, 256, 512, 1024), 3, 24


def main(tokens: int, every: int = 1) -> None:
    settings = Settings(context=tokens, retriever="full", cache_dir=default_cache_dir())
    with headless(Reporter()) as (session, job):
        session.load(settings, job)
        cache, results = session.cache, defaultdict(list)
        full, sequence, recorder = (
            cache.pool.get(settings, job),
            cache.new_sequence(),
            QueryRecorder(len(cache.residency.layers)),
        )
        for _, question in zip(range(QUESTIONS), built_in_questions(SCORING, cache), strict=False):
            prompt = cache.template.turn(question, first=True, thinking=False)
            answer = cache.answer_alone(sequence, prompt, full, ANSWER_TOKENS, job)
            sequence.trim(0)
            cache.runner.read(sequence, prompt, full, job)
            cache.runner.read(sequence, answer, full, job, recorder)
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


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(*map(int, sys.argv[1:]))
