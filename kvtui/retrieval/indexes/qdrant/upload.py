"""Upload a cache to Qdrant. The server's own counts show what is left to do, so no progress is stored locally."""

import functools
import ipaddress
import threading
import time
from urllib.parse import urlsplit

from kvtui.errors import KvtuiError
from kvtui.job import Job
from kvtui.kv.context import Context
from kvtui.messages import Settings
from kvtui.retrieval.indexes import points
from kvtui.retrieval.indexes.qdrant.collection import Collection, CollectionState, collections_of
from kvtui.retrieval.indexes.qdrant.server import connect

BATCH_BYTES = 4 * 2**20  # a server refuses 32 MiB, and encoding a batch holds the GIL
POLL_S, IDLE_S = 0.5, 60  # the polling interval, and how long to wait for a server that makes no progress
_NUMBER_CHARACTERS, _POINT_CHARACTERS = 26, 32  # at most, in JSON: one number, and a point's id and brackets
_UPLOADS_AT_ONCE = 4


def _is_local(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Upload:
    def __init__(self, context: Context, settings: Settings, job: Job) -> None:
        self._context, self._settings, self._job = context, settings, job
        self._server = connect(settings)
        self._collections = collections_of(context, self._server, job)
        self._total = len(self._collections) * context.length
        self._lock, self._held, self._sent = threading.Lock(), 0, 0

    def run(self, graph: bool) -> str:
        for node in self._server.nodes:
            url = urlsplit(node)
            if self._settings.api_key and url.scheme == "http" and not _is_local(url.hostname or ""):
                self._job.notice(f"The API key goes to {node} unencrypted. Prefer https.", warning=True)
        label, count = "Asking the server what it holds", len(self._collections)
        states = self._server.together(
            [collection.state for collection in self._collections],
            lambda done: self._job.progress("index", label, done, count, "collections"),
        )
        self._warn_of_layouts([state for state in states if state])
        work = [
            (collection, state)
            for collection, state in zip(self._collections, states, strict=True)
            if state is None or state.points != self._context.length
        ]
        self._held = self._total - len(work) * self._context.length
        lanes = [functools.partial(self._fill_each, work[lane::_UPLOADS_AT_ONCE]) for lane in range(_UPLOADS_AT_ONCE)]
        self._report()
        self._server.together(lanes, lambda done: self._report())
        if graph:
            self._build_graphs()
        self._server.report_failovers(self._job)
        there = f"{count} collections{' with graphs' * graph} at {self._server.url}"
        if not self._sent:
            return f"All {self._total:,} points were already in {there}."
        kept = f"; {self._total - self._sent:,} were there already" * (self._sent < self._total)
        return f"Uploaded {self._sent:,} points to {there}{kept}."

    def _report(self) -> None:
        self._server.report_failovers(self._job)
        self._job.progress("index", "Uploading to Qdrant", self._held, self._total, "points")

    def _warn_of_layouts(self, states: list[CollectionState]) -> None:
        for what, wanted, found in (
            ("shards", self._settings.qdrant_shards, {state.shards for state in states}),
            ("replicas", self._settings.qdrant_replicas, {state.replicas for state in states}),
        ):
            if wanted and (others := found - {wanted, None}):
                self._job.notice(
                    f"Collections that exist keep their number of {what}, {others.pop()}. "
                    f"Delete them on the server to upload them with {wanted}.",
                    warning=True,
                )

    def _fill_each(self, work: list[tuple[Collection, CollectionState | None]]) -> None:
        length = self._context.length
        for collection, state in work:
            # Points that are not positions of this context would be found by searches, and no upsert removes them.
            if state and state.points <= length and self._fill(collection, state) == length:
                continue
            if state:
                collection.delete()
                with self._lock:
                    self._held -= length * (state.points <= length)
            collection.create(self._settings)
            state = collection.state()
            if (count := self._fill(collection, state) if state else 0) != length:
                raise KvtuiError(
                    f"After the upload, {collection.name} at {self._server.url} holds {count:,} points of "
                    f"{length:,}. See the server's log, then upload again with --upsert."
                )

    def _fill(self, collection: Collection, state: CollectionState) -> int:
        """Send the batches that the server lacks in whole or in part, and return its new count."""
        context, start = self._context, 0
        value = points.encoded_width(context.shape.dim, context.dtype.itemsize)
        at_once = max(1, BATCH_BYTES // (_NUMBER_CHARACTERS * context.shape.dim + value + _POINT_CHARACTERS))
        for keys, values in points.head_blocks(context, collection.head, state.centre, at_once):
            batch = range(start, start + len(keys))
            lacking = not state.points or collection.least_count(state.replicas, batch) < len(keys)
            if lacking:
                collection.upsert(start, keys, values)
            start += len(keys)
            with self._lock:
                self._held += len(keys)
                self._sent += len(keys) * lacking
        return collection.least_count(state.replicas)

    def _build_graphs(self) -> None:
        waiting, linked, moved_at = self._collections, -1, time.monotonic()
        asked: set[Collection] = set()
        while True:
            states = self._server.together([each.state for each in waiting], lambda done: self._job.check())
            for collection, state in zip(waiting, states, strict=True):
                if state is None or state.trouble:
                    cause = self._server.quoted(state.trouble) if state else "it was deleted"
                    raise KvtuiError(f"Qdrant cannot build the graph of {collection.name}: {cause}. See its log.")
            open_ = {each: state for each, state in zip(waiting, states, strict=True) if state and not state.has_graph}
            waiting, before = list(open_), linked
            linked = self._total - sum(self._context.length - state.linked for state in open_.values())
            self._job.progress("index", "Qdrant is building its graphs", linked, self._total, "points")
            if not waiting:
                return
            if fresh := [each for each in waiting if each not in asked]:
                self._server.together([each.link for each in fresh], lambda done: self._job.check())
                asked.update(fresh)
                continue
            if linked != before or any(state.busy for state in open_.values()):
                moved_at = time.monotonic()
            elif time.monotonic() - moved_at > IDLE_S:
                raise KvtuiError(
                    f"Qdrant at {self._server.url} has been idle for {IDLE_S} s with {len(waiting)} graphs unbuilt. "
                    "Check that its optimizers are on, or search exactly with -r qdrant."
                )
            time.sleep(POLL_S)
