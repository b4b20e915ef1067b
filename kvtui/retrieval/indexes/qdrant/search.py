"""Searching a Qdrant server: for each layer one round of requests, a batch for each KV head."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kvtui.errors import IndexRefused
from kvtui.job import check_running
from kvtui.retrieval.contract import BuildContext
from kvtui.retrieval.indexes.points import Hits, PointRetriever, Queries
from kvtui.retrieval.indexes.qdrant.collection import collections_of
from kvtui.retrieval.indexes.qdrant.server import connect

RECOUNT_S = 10  # a collection that has lost points still answers with n of them; only a count shows it
HANGING_S = 1  # a stop within a step undoes the turn, so only a server slower than this is interrupted


class Qdrant(PointRetriever):
    def __init__(self, build: BuildContext) -> None:
        collections = _Collections(build)
        place, way_out = f"Qdrant at {collections.url}", "Check the server, or upload again with --upsert."
        super().__init__(build, "Qdrant server", collections.search, collections.centres, place, way_out)


class _Collections:
    """All the collections of a cache. Each must have as many points as the cache has tokens."""

    def __init__(self, build: BuildContext) -> None:
        context, job, heads = build.residency.context, build.job, build.residency.shape.kv_heads
        self._server, self._length = connect(build.settings), context.length
        self.url, self._job = self._server.url, job
        every = collections_of(context, self._server, job)
        found = self._server.together(
            [collection.state for collection in every],
            lambda done: job.progress("open", "Counting the server's points", done, len(every), "collections"),
        )
        self._server.report_failovers(job)
        self._require_counts([state.points if state else 0 for state in found], "this cache")
        states = [state for state in found if state]
        if build.spec.graph and (lacking := sum(not state.has_graph for state in states)):
            raise IndexRefused(
                "no graph",
                f"{lacking} of this cache's {len(every)} collections at {self.url} have no finished graph. "
                "Run with -r qdrant+hnsw --upsert, which has the server build them.",
                missing=True,
            )
        self.centres = torch.tensor([state.centre for state in states]).view(-1, heads, context.shape.dim)
        self._layers = [every[start : start + heads] for start in range(0, len(every), heads)]
        self._counted_at = [time.monotonic()] * len(self._layers)

    def _require_counts(self, counts: list[int], whose: str) -> None:
        if wrong := sum(count != self._length for count in counts):
            raise IndexRefused(
                "incomplete" if any(counts) else "not uploaded",
                f"Qdrant at {self.url} holds {sum(counts):,} points for {whose}, which has "
                f"{len(counts) * self._length:,}; {wrong} of {len(counts)} collections do not match. "
                "Upload the rest with --upsert. What is there is kept.",
                missing=True,
                action="choose_retriever",
            )

    def search(self, layer: int, queries: Sequence[Queries], n: int, beam: int | None) -> list[Hits]:
        collections, now = self._layers[layer], time.monotonic()
        tasks: list[Callable[[], Any]] = [
            functools.partial(collection.search, rows, n, beam)
            for collection, rows in zip(collections, queries, strict=True)
        ]
        if now - self._counted_at[layer] >= RECOUNT_S:
            tasks += [collection.count for collection in collections]

        def stop_if_hanging(done: int) -> None:
            if time.monotonic() - now > HANGING_S and done < len(tasks):
                check_running()

        replies = self._server.together(tasks, stop_if_hanging)
        self._server.report_failovers(self._job)
        if counts := replies[len(collections) :]:
            self._require_counts(counts, "one layer of this cache")
            self._counted_at[layer] = now
        return replies[: len(collections)]
