"""The graphs of one cache on disk: a file of links for each head, and another of its projection edges."""

import functools
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from statistics import fmean
from typing import TypeVar

import numpy as np
import torch

from kvtui.backends.partial import by_group
from kvtui.errors import IndexRefused
from kvtui.job import FRAME_S, Job
from kvtui.kv.context import Context, read_answer_queries
from kvtui.kv.faults import Damaged
from kvtui.kv.locks import sole_writer
from kvtui.kv.manifest import FORMAT_VERSION, Shape, Versioned
from kvtui.kv.tensors import read_file, save_tensors
from kvtui.messages import Settings
from kvtui.retrieval.indexes.contract import Cost, Head, all_heads, head_name, not_built
from kvtui.retrieval.indexes.hnsw.graph import (
    EDGES,
    Graph,
    M,
    assemble,
    build_graph,
    exact_top,
    find,
    query_count,
    with_edges,
)
from kvtui.retrieval.registry import Spec

T = TypeVar("T")
# Seconds on one EPYC core to insert a key of 64 dimensions, and to rank one key for one calibration query.
_INSERT_S, _RANK_S = 60e-6, 12e-9


def centred_keys(context: Context, layer: int, head: int) -> tuple[np.ndarray, np.ndarray]:
    """Return centred float32 keys [keys, dim] and their mean. Centring keeps each query's ranking, and removes hubs."""
    keys = torch.cat([span.keys[head].cpu() for span in context.spans(layer)]).float().numpy()
    mean = keys.mean(0, dtype=np.float64).astype(np.float32)
    return keys - mean, mean


@functools.cache
def pool() -> ThreadPoolExecutor:
    """The thread pool for graphs. Threads suffice, because hnswlib, numba and torch all release the GIL."""
    return ThreadPoolExecutor(torch.get_num_threads(), "kvtui-graph")


def for_each(work: Callable[[int, int, Job], T], heads: Iterable[Head], label: str | None, job: Job) -> Iterator[T]:
    """Run `work` on each head in the pool, and yield the results in order. No work is left running on any exit."""
    inner = Job()
    futures = [pool().submit(work, *head, inner) for head in heads]
    try:
        for done, future in enumerate(futures):
            while True:
                job.check()
                if label:
                    job.progress("index", label, done, len(futures), "heads")
                if wait([future], FRAME_S).done:
                    break
            yield future.result()
    finally:
        inner.stop()
        wait([future for future in futures if not future.cancel()])


class _Header(Versioned, frozen=True):
    fingerprint: str
    head: str
    # This covers the arrays, and for projection edges their graph too. A damaged link would make hnswlib read any
    # memory.
    crc32: int


def _checksum(arrays: Iterable[np.ndarray]) -> int:
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(np.ascontiguousarray(array).ravel().data, checksum)
    return checksum


class GraphIndex:
    """The HNSW graphs of one context. An unsaved context has no files, so its graphs are built on every use."""

    def __init__(self, context: Context, spec: Spec, settings: Settings) -> None:
        self._context, self._spec, self._settings = context, spec, settings
        self._folder = context.folder / "hnsw"
        self._threads = max(1, torch.get_num_threads() // len(all_heads(context.shape)))

    @staticmethod
    def cost(shape: Shape, length: int, spec: Spec) -> Cost:
        keys, group = len(shape.layers) * shape.kv_heads * length, shape.heads // shape.kv_heads
        seconds = _INSERT_S * (1 + shape.dim / 64) / 2 + spec.proj * _RANK_S * query_count(length, 2048 * group)
        return Cost(keys * 4 * (4 + 2 * M + spec.proj * EDGES), keys * seconds / torch.get_num_threads())

    def _path(self, head: Head, proj: bool) -> Path:
        return self._folder / f"{head_name(self._context.shape, *head)}{'.proj' * proj}.safetensors"

    def require(self) -> None:
        paths = (self._path(head, proj) for head in all_heads(self._context.shape) for proj in {False, self._spec.proj})
        if self._context.saved and not all(path.exists() for path in paths):
            raise not_built(self._spec)

    def _save(self, path: Path, arrays: dict[str, np.ndarray], covers: Iterable[np.ndarray] = ()) -> None:
        if self._context.saved:
            header = _Header(
                FORMAT_VERSION, self._context.fingerprint, path.stem, _checksum([*covers, *arrays.values()])
            )
            save_tensors(path, {name: torch.from_numpy(array) for name, array in arrays.items()}, header)

    def _read(self, path: Path, names: Iterable[str], covers: Iterable[np.ndarray] = ()) -> list[np.ndarray]:
        header, tensors = read_file(path, _Header)
        if (header.fingerprint, header.head) != (self._context.fingerprint, path.stem):
            raise Damaged(path, "it belongs to another cache or head")
        arrays = [tensors[name].numpy() for name in names if name in tensors]
        if _checksum([*covers, *arrays]) != header.crc32:
            raise Damaged(path, "its checksum is wrong")
        return arrays

    def _read_or_build(self, head: Head, keys: np.ndarray, job: Job, build: bool) -> list[Graph]:
        """Read the plain graph and, for +proj, the one with projection edges. With `build`, rebuild what is damaged."""
        try:
            graph = Graph(*self._read(self._path(head, False), Graph._fields))
        except Damaged:
            if not build:
                raise
            graph = build_graph(keys, self._threads, job)
            self._save(self._path(head, False), graph._asdict())
        if not self._spec.proj:
            return [graph]
        try:
            (edges,) = self._read(self._path(head, True), ["edges"], graph)
        except Damaged:
            if not build:
                raise
            from kvtui.retrieval.indexes.hnsw.projection import projection_edges  # it imports numba

            calibration = by_group(self._context.queries(head[0]), self._context.shape.kv_heads)[head[1]]
            edges = projection_edges(graph, keys, calibration.float().cpu().numpy(), job)
            self._save(self._path(head, True), {"edges": edges}, graph)
        return [graph, with_edges(graph, edges)]

    def graph(self, head: Head, keys: np.ndarray, job: Job) -> Graph:
        try:
            return self._read_or_build(head, keys, job, build=not self._context.saved)[-1]
        except Damaged as error:
            raise IndexRefused("damaged", str(error), missing=True) from error

    def build(self, job: Job) -> str:
        context, n, beam = self._context, self._settings.n_retrieved, self._settings.hnsw_ef
        if not context.saved:
            return "A synthetic cache keeps its graphs in memory."
        probes = read_answer_queries(context)

        def build_head(layer: int, head: int, job: Job) -> list[float]:
            keys = centred_keys(context, layer, head)[0]
            graphs = self._read_or_build(Head(layer, head), keys, job, build=True)
            if probes is None:
                return []
            rows = by_group(probes[layer], context.shape.kv_heads)[head].float().numpy()
            best = exact_top(rows, keys, n, job)
            return [recall(find(assemble(graph, keys), rows, best.shape[1], beam), best) for graph in graphs]

        with sole_writer(self._folder, job, "index", "Waiting for another kvtui that is building these graphs"):
            recalls = list(for_each(build_head, all_heads(context.shape), "Building the graphs", job))
        built = f"{len(recalls)} graphs are ready."
        if probes is None:
            return f"{built} Recall is not measured: that takes answers' queries, which a build with the model records."
        plain, *projected = (f"{fmean(each):.3f}" for each in zip(*recalls, strict=True))
        figures = f"{plain} before and {projected[0]} after projection edges" if projected else plain
        asked = f"{probes.shape[2]} tokens of questions and answers that they were not built from"
        return f"{built} Recall@{n} at ef {max(n, beam)} is {figures}, on {asked}."


def recall(found: tuple[np.ndarray, np.ndarray] | None, best: np.ndarray) -> float:
    """The recall of the graph alone. A search that reaches too few keys counts as finding none."""
    return fmean(np.isin(row, picks).mean() for row, picks in zip(best, found[0], strict=True)) if found else 0.0
