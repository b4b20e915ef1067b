"""Projection edges link keys that the same queries retrieve, because queries are distributed differently from keys."""

import numpy as np

from kvtui.backends.cpu.jit import kernel
from kvtui.job import Job
from kvtui.retrieval.indexes.hnsw.graph import EDGES, Graph, exact_top, query_count

TOP = 100  # keys that each calibration query retrieves


def projection_edges(graph: Graph, keys: np.ndarray, queries: np.ndarray, job: Job) -> np.ndarray:
    """Compute edges, int32 [nodes, EDGES], for `with_edges` from calibration queries [samples, dim]."""
    chosen = np.random.default_rng(0).permutation(len(queries))[: query_count(len(keys), len(queries))]
    tops = graph.nodes[exact_top(queries[chosen], keys, TOP, job)]
    queries_by_key = np.argsort(tops.ravel(), kind="stable") // tops.shape[1]
    counts = np.bincount(tops.ravel(), minlength=len(keys))
    edges = np.full((len(keys), EDGES), -1, np.int32)
    _link_co_retrieved(tops, queries_by_key, counts, graph.links, edges)
    return edges


@kernel
def _link_co_retrieved(
    tops: np.ndarray, queries_by_key: np.ndarray, counts: np.ndarray, links: np.ndarray, edges: np.ndarray
) -> None:
    """Link each key to those whose sets of queries have the highest cosine with its own. Raw counts favour hubs."""
    together, met, start = np.zeros(len(counts)), np.empty(len(counts), np.int32), 0
    for node in range(len(counts)):
        size = 0
        for query in queries_by_key[start : start + counts[node]]:
            for other in tops[query]:
                if together[other] == 0:
                    met[size] = other
                    size += 1
                together[other] += 1
        start += counts[node]
        together[node] = 0
        together[links[node, 1 : 1 + links[node, 0]]] = 0
        others = met[:size]
        affinity = together[others] / np.sqrt(counts[others])
        together[others] = 0
        for place in range(min(edges.shape[1], size)):
            best = affinity.argmax()
            if affinity[best] == 0:
                break
            edges[node, place], affinity[best] = others[best], 0
