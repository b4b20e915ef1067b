"""One head's collection on the server: its name, its state, and the requests that fill and search it."""

import hashlib
import math
from typing import NamedTuple

import msgspec
import torch
from qdrant_client import models
from torch import Tensor

from kvtui.errors import IndexRefused
from kvtui.job import Job
from kvtui.kv.context import Context
from kvtui.kv.manifest import FORMAT_VERSION, Versioned
from kvtui.messages import Settings
from kvtui.retrieval.indexes import points
from kvtui.retrieval.indexes.contract import Head
from kvtui.retrieval.indexes.qdrant.server import TOO_LARGE, RequestFailed, Server

_METADATA = "kvtui"


class CollectionLabel(Versioned, frozen=True):
    """The label that kvtui stores in a collection's metadata."""

    fingerprint: str
    tokens: int
    centre: str  # the mean that was subtracted from every key, in base64 so that JSON cannot round it


class CollectionState(NamedTuple):
    centre: list[float]
    points: int
    linked: int  # points in a graph
    has_graph: bool
    busy: bool
    shards: int | None
    replicas: int | None
    trouble: str | None  # the optimiser's error


def _fingerprint(context: Context, job: Job) -> str:
    """Return the context's fingerprint. An unsaved context has none, so its content is hashed."""
    if context.saved:
        return context.fingerprint
    digest = hashlib.sha256(msgspec.json.encode([context.shape, context.length, str(context.dtype)]))
    for layer in range(len(context.shape.layers)):
        for span in context.spans(layer):
            job.check()
            for rows in span:
                digest.update(rows.cpu().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def collections_of(context: Context, server: Server, job: Job) -> list["Collection"]:
    """Return the context's collections, ordered by layer and then by KV head."""
    fingerprint = _fingerprint(context, job)
    heads = points.heads_by_name(context.shape)
    return [Collection(server, context, fingerprint, name, head) for name, head in heads.items()]


class Collection:
    """One head's collection. Its methods send requests, so they must run as tasks of `Server.together`."""

    def __init__(self, server: Server, context: Context, fingerprint: str, name: str, head: Head) -> None:
        self._server, self._context, self._fingerprint = server, context, fingerprint
        self.name, self.head = f"kvtui_{fingerprint}_{name}", head

    def state(self) -> CollectionState | None:
        try:
            info = self._server.call(
                f"reading {self.name}",
                lambda client: client.get_collection(self.name) if client.collection_exists(self.name) else None,
            )
        except RequestFailed as error:
            if error.status != 404:
                raise
            # A real Qdrant never answers `exists` with a 404, so --upsert would not help.
            raise RequestFailed(f"There is no Qdrant API at {self._server.url} (HTTP 404). Check --url.", 404) from None
        if info is None:
            return None
        config, linked, busy = info.config, info.indexed_vectors_count or 0, info.status == "yellow"
        # Qdrant never links a segment that is smaller than the threshold.
        loose = info.segments_count * math.ceil(1024 * points.INDEXING_THRESHOLD / (4 * self._context.shape.dim))
        has_graph = config.hnsw_config.m > 0 and linked + loose >= self._context.length
        trouble = getattr(info.optimizer_status, "error", None)
        layout = config.params.shard_number, config.params.replication_factor
        return CollectionState(self._centre(config), self.count(), linked, has_graph, busy, *layout, trouble)

    def _centre(self, config: models.CollectionConfig) -> list[float]:
        context, vectors = self._context, config.params.vectors
        try:
            label = msgspec.convert((config.metadata or {}).get(_METADATA), CollectionLabel)
            centre = points.decode_values([label.centre], context.shape.dim, torch.float32)[0].tolist()
        except (ValueError, RuntimeError):
            label = None
        if (
            label is None
            or label != CollectionLabel(FORMAT_VERSION, self._fingerprint, context.length, label.centre)
            or not isinstance(vectors, models.VectorParams)
            or (vectors.size, vectors.distance) != (context.shape.dim, models.Distance.DOT)
        ):
            raise IndexRefused(
                "name taken",
                f"The collection {self.name} at {self._server.url} is not labelled as this cache's: another program "
                "or version made it, or the server is older than 1.16 and keeps no metadata. Delete the collection, "
                "then upload with --upsert.",
            )
        return centre

    def count(self, among: range | None = None) -> int:
        only = None if among is None else models.Filter(must=[models.HasIdCondition(has_id=list(among))])
        return self._server.call(f"counting {self.name}", lambda client: client.count(self.name, only, True)).count

    def create(self, settings: Settings) -> None:
        context = self._context
        centre = points.encode_values(torch.tensor([points.mean_key(context, self.head)])).decode()
        label = CollectionLabel(FORMAT_VERSION, self._fingerprint, context.length, centre)
        try:
            self._server.call(
                f"creating {self.name}",
                lambda client: client.create_collection(
                    self.name,
                    models.VectorParams(size=context.shape.dim, distance=models.Distance.DOT, on_disk=True),
                    shard_number=settings.qdrant_shards,
                    replication_factor=settings.qdrant_replicas,
                    # A write waits for every replica, so that a count holds for all of them.
                    write_consistency_factor=settings.qdrant_replicas,
                    hnsw_config=models.HnswConfigDiff(
                        m=points.GRAPH_LINKS,
                        ef_construct=points.BUILD_BEAM,
                        full_scan_threshold=points.FULL_SCAN_THRESHOLD,
                    ),
                    optimizers_config=models.OptimizersConfigDiff(indexing_threshold=0),  # no graph until `link`
                    metadata={_METADATA: msgspec.to_builtins(label)},
                ),
            )
        except RequestFailed as error:
            if error.status != 409:  # made by an attempt whose reply was lost, or by another kvtui
                raise

    def delete(self) -> None:
        self._server.call(f"deleting {self.name}", lambda client: client.delete_collection(self.name))

    def link(self) -> None:
        """Tell the server to start building the graph."""
        change = models.OptimizersConfigDiff(indexing_threshold=points.INDEXING_THRESHOLD)
        self._server.call(
            f"starting the graph of {self.name}",
            lambda client: client.update_collection(self.name, optimizers_config=change),
        )

    def upsert(self, start: int, keys: Tensor, values: Tensor) -> None:
        """Upload a batch of points. Ids are positions, so sending a batch twice is harmless."""
        text = points.encode_values(values).decode()
        width = len(text) // len(keys)
        batch = models.Batch(
            ids=list(range(start, start + len(keys))),
            vectors=keys.tolist(),
            payloads=[{points.VALUE: text[at : at + width]} for at in range(0, len(text), width)],
        )
        try:
            self._server.call(f"uploading to {self.name}", lambda client: client.upsert(self.name, batch, wait=True))
        except RequestFailed as error:
            if error.status != TOO_LARGE or len(keys) == 1:
                raise
            half = len(keys) // 2  # a proxy's limit may be far below Qdrant's own
            self.upsert(start, keys[:half], values[:half])
            self.upsert(start + half, keys[half:], values[half:])

    def search(self, queries: points.Queries, n: int, beam: int | None) -> points.Hits:
        if not queries:
            return []
        params = models.SearchParams(hnsw_ef=beam, exact=beam is None)
        requests = [models.QueryRequest(query=query, limit=n, params=params, with_payload=True) for query in queries]
        replies = self._server.call(
            f"searching {self.name}", lambda client: client.query_batch_points(self.name, requests)
        )
        return [reply.points for reply in replies]
