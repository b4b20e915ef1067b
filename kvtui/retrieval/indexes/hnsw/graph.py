"""One KV head's graph: its links as plain arrays, and hnswlib's index assembled from them and the keys.

hnswlib has no call that adds a link, so this goes through its serialised state. A level-0 record there is, in 32-bit
words: the count of links, 2M links, the vector, and a 64-bit label. A test holds that layout for the pinned version.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from kvtui.job import Job

if TYPE_CHECKING:
    import hnswlib

M, BUILD_BEAM = 32, 100
_KEYS_AT_ONCE = 2048  # keys inserted between two checks for a stop
_LINKS_PER_M = 2
EDGES = 16  # projection edges of each node
_MIN_QUERIES, _KEYS_PER_QUERY = 2048, 5  # so that the average key is retrieved some twenty times
_SCORES_AT_ONCE = 2**23


class Graph(NamedTuple):
    """An HNSW graph as int32 arrays.

    Nodes are numbered in order of insertion, and each link list starts with a count.
    """

    positions: np.ndarray  # [nodes]: the position of each node's key
    links: np.ndarray  # [nodes, 1 + 2M] on level 0
    levels: np.ndarray  # [nodes]: each node's highest level
    upper: np.ndarray  # [sum of levels, 1 + M]: by node, then by level
    entry: np.ndarray  # [1]

    @property
    def nodes(self) -> np.ndarray:
        """The node of each key, [keys]."""
        return np.argsort(self.positions).astype(np.int32)


def _empty_index(keys: np.ndarray, m: int) -> "hnswlib.Index":
    import hnswlib  # not at the top: listing the retrievers imports this module

    index = hnswlib.Index("ip", keys.shape[1])
    index.init_index(len(keys), M=m, ef_construction=BUILD_BEAM)
    return index


def build_graph(keys: np.ndarray, threads: int, job: Job) -> Graph:
    """Build a graph over centred float32 keys [keys, dim]. With one thread it is deterministic."""
    index = _empty_index(keys, M)
    order = np.random.default_rng(0).permutation(len(keys))
    for start in range(0, len(keys), _KEYS_AT_ONCE):
        job.check()
        chunk = order[start : start + _KEYS_AT_ONCE]
        index.add_items(keys[chunk], chunk, num_threads=threads)
    state = index.__getstate__()[0]
    records = state["data_level0"].view(np.int32).reshape(len(keys), -1)
    return Graph(
        records[:, -2].copy(),
        records[:, : 1 + _LINKS_PER_M * M].copy(),
        state["element_levels"].astype(np.int32),
        state["link_lists"].view(np.int32).reshape(-1, 1 + M).copy(),
        np.array([state["enterpoint_node"]], np.int32),
    )


def exact_top(rows: np.ndarray, keys: np.ndarray, n: int, job: Job) -> np.ndarray:
    """[rows, dim] and [keys, dim] -> positions [rows, n]."""
    tops = []
    for chunk in torch.from_numpy(rows).split(max(1, _SCORES_AT_ONCE // len(keys))):
        job.check()
        tops.append((chunk @ torch.from_numpy(keys).T).topk(min(n, len(keys)), sorted=False).indices)
    return torch.cat(tops).numpy()


def query_count(keys: int, available: int) -> int:
    return min(available, max(_MIN_QUERIES, keys // _KEYS_PER_QUERY))


def with_edges(graph: Graph, edges: np.ndarray) -> Graph:
    """Add level-0 edges [nodes, an even number]; a row's unused places are at its end, and hold -1."""
    counts, extra = graph.links[:, :1], edges.shape[1]
    links = np.pad(graph.links, ((0, 0), (0, extra)))
    np.put_along_axis(links, 1 + counts + np.arange(extra), edges.clip(min=0), axis=1)
    links[:, 0] += (edges >= 0).sum(1, dtype=np.int32)
    return graph._replace(links=links, upper=np.pad(graph.upper, ((0, 0), (0, extra // _LINKS_PER_M))))


def assemble(graph: Graph, keys: np.ndarray) -> "hnswlib.Index":
    """Assemble a searchable hnswlib index, whose labels are positions."""
    import hnswlib

    labels = graph.positions.astype(np.uint64)
    parts = graph.links, keys[graph.positions].view(np.int32), labels[:, None].view(np.int32)
    state = _empty_index(keys, graph.upper.shape[1] - 1).__getstate__()[0] | {
        "ep_added": True,
        "cur_element_count": len(keys),
        "max_level": int(graph.levels[graph.entry[0]]),
        "enterpoint_node": int(graph.entry[0]),
        "label_lookup_external": labels,
        "label_lookup_internal": np.arange(len(keys), dtype=np.uint32),
        "element_levels": graph.levels,
        "data_level0": np.concatenate(parts, axis=1).view(np.int8).ravel(),
        "link_lists": graph.upper.view(np.int8).ravel(),
    }
    return hnswlib.Index(params=state)


def find(index: "hnswlib.Index", rows: np.ndarray, n: int, beam: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Positions and inner products [rows, n], or None where a search reaches fewer than n keys."""
    index.set_ef(beam)
    try:
        labels, distances = index.knn_query(rows, n, num_threads=1)
    except RuntimeError as error:
        if "contiguous 2D array" not in str(error):
            raise
        return None
    return labels.astype(np.int64), 1 - distances
