"""Graph search: an hnswlib index over each KV head's centred keys, with the heads of a layer searched in parallel."""

import functools
from dataclasses import dataclass

import hnswlib
import numpy as np
import torch
from torch import Tensor

from kvtui.backends import reference
from kvtui.backends.backend import CPU
from kvtui.backends.partial import LiveLse, Partial, Picks, by_group
from kvtui.backends.sketch import FIRST_KEYS, LAST_KEYS
from kvtui.job import Job
from kvtui.kv.residency import end_positions, require_room, rows_at
from kvtui.retrieval.contract import BuildContext, Retriever, RetrieverInfo
from kvtui.retrieval.indexes.contract import Head
from kvtui.retrieval.indexes.hnsw.graph import EDGES, M, assemble, exact_top, find
from kvtui.retrieval.indexes.hnsw.index import GraphIndex, centred_keys, for_each, pool

_OVERHEAD = 100  # hnswlib's bytes for each key beside its vector and links: a lock, a label and its hash entry


@dataclass
class _Searchable:
    index: hnswlib.Index
    mean: np.ndarray
    keys: np.ndarray | None = None  # centred keys for an exact scan, kept once a search has found too few


class Hnsw(Retriever):
    def __init__(self, build: BuildContext) -> None:
        self._residency = residency = build.residency
        self._job, length, spec = build.job, residency.context.length, build.spec
        self._n = min(build.n, length)
        self._beam, self._warned = max(self._n, build.settings.hnsw_ef), False
        self._files = GraphIndex(residency.context, spec, build.settings)
        self._files.require()
        key_bytes = 4 * (residency.shape.dim + 2 * M + spec.proj * EDGES) + _OVERHEAD
        graph_bytes = len(residency.layers) * residency.shape.kv_heads * length * key_bytes

        def room_for(size: int) -> functools.partial[None]:
            return functools.partial(require_room, "`hnsw`", size, CPU, "Use `edge`, which stays on the disk.")

        name = "graphs" + " proj" * spec.proj
        self._graphs = residency.shared(name, self._job, "Opening the graphs", self._open, room_for(graph_bytes))
        self._values = residency.shared(
            "values", self._job, "Reading the values", self._read, room_for(residency.nbytes // 2)
        )
        self._end_positions = end_positions(length, FIRST_KEYS, LAST_KEYS)
        self._end_keys = [
            rows_at(residency, layer, self._end_positions).keys.cpu().float() for layer in residency.layers
        ]
        kernel = f"hnswlib on the CPU, ef {self._beam}"
        self.info = RetrieverInfo(kernel, self._n, 0, graph_bytes + residency.nbytes // 2, capturable=False)

    def _open(self, layer: int) -> list[_Searchable]:
        def open_head(layer: int, head: int, job: Job) -> _Searchable:
            keys, mean = centred_keys(self._residency.context, layer, head)
            return _Searchable(assemble(self._files.graph(Head(layer, head), keys, job), keys), mean)

        heads = [Head(layer, head) for head in range(self._residency.shape.kv_heads)]
        return list(for_each(open_head, heads, None, self._job))

    def _read(self, layer: int) -> Tensor:
        return torch.cat([span.values.cpu() for span in self._residency.context.spans(layer)], dim=1)

    def attend(self, layer: int, query: Tensor, live: LiveLse | None = None) -> Partial:
        scale, asked = self._residency.shape.scale, query.float().cpu()
        groups = by_group(asked, self._residency.shape.kv_heads).numpy()
        found = pool().map(functools.partial(self._search, layer), range(len(groups)), groups)
        positions, products = (
            torch.from_numpy(np.stack(each)).view(*query.shape[:2], -1) for each in zip(*found, strict=True)
        )
        self._warn_if_scanning(layer)
        # The sink and the latest keys matter too much to be left to the search, so they always get exact scores.
        at_an_end = (positions < FIRST_KEYS) | (positions >= self._residency.context.length - LAST_KEYS)
        ends = reference.scores(asked, self._end_keys[layer], scale)
        scores = torch.cat([(products * scale).masked_fill_(at_an_end, -torch.inf), ends], dim=-1)
        scores, slots = scores.topk(self._n, sorted=False)
        positions = torch.cat([positions, self._end_positions.expand_as(ends)], dim=-1).gather(-1, slots)
        out, lse, *_ = reference.attend_picks(Picks(positions, scores), self._values[layer])
        return Partial(
            out.to(query.device), lse.to(query.device), Picks(*(each.to(query.device) for each in (positions, scores)))
        )

    def _search(self, layer: int, head: int, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        graph: _Searchable = self._graphs[layer][head]
        found = find(graph.index, rows, self._n, self._beam) if graph.keys is None else None
        if found is None:
            if graph.keys is None:
                graph.keys = centred_keys(self._residency.context, layer, head)[0]
            positions = exact_top(rows, graph.keys, self._n, Job())
            found = positions, np.take_along_axis(rows @ graph.keys.T, positions, axis=1)
        return found[0], found[1] + (rows @ graph.mean)[:, None]

    def _warn_if_scanning(self, layer: int) -> None:
        if not self._warned and any(graph.keys is not None for graph in self._graphs[layer]):
            self._warned = True
            self.info = self.info._replace(kernel=f"{self.info.kernel}, some heads scanned")
            self._job.notice(f"A graph reaches fewer than {self._n} keys. Such heads are scanned exactly instead.")
