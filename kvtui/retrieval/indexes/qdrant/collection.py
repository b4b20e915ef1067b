"""One head's collection on the server: its name, its state, and the requests that fill and search it."""

import hashlib
import math
from typing import Any, NamedTuple

import msgspec
import torch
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


class _Hit(msgspec.Struct, gc=False):
    id: int | str
    score: float
    payload: dict[str, Any] | None = None


class _Found(msgspec.Struct):
    points: list[_Hit]


class _Exists(msgspec.Struct):
    exists: bool


class _Count(msgspec.Struct):
    count: int


class _Params(msgspec.Struct):
    vectors: dict[str, Any] | None = None
    shard_number: int | None = None
    replication_factor: int | None = None


class _Graph(msgspec.Struct):
    m: int


class _Config(msgspec.Struct):
    params: _Params
    hnsw_config: _Graph
    metadata: dict[str, Any] | None = None


class _Info(msgspec.Struct):
    status: str
    optimizer_status: str | dict[str, str]
    segments_count: int
    config: _Config
    indexed_vectors_count: int | None = None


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

    def _call(self, doing: str, method: str, path: str = "", body: object = None, **options: Any) -> Any:
        return self._server.call(f"{doing} {self.name}", method, f"/collections/{self.name}{path}", body, **options)

    def state(self) -> CollectionState | None:
        try:
            exists = self._call("reading", "GET", "/exists", result=_Exists).exists
        except RequestFailed as error:
            if error.status != 404:
                raise
            # A real Qdrant never answers `exists` with a 404, so --upsert would not help.
            raise RequestFailed(f"There is no Qdrant API at {self._server.url} (HTTP 404). Check --url.", 404) from None
        if not exists:
            return None
        info: _Info = self._call("reading", "GET", result=_Info)
        config, linked, busy = info.config, info.indexed_vectors_count or 0, info.status == "yellow"
        # Qdrant never links a segment that is smaller than the threshold.
        loose = info.segments_count * math.ceil(1024 * points.INDEXING_THRESHOLD / (4 * self._context.shape.dim))
        has_graph = config.hnsw_config.m > 0 and linked + loose >= self._context.length
        trouble = info.optimizer_status.get("error") if isinstance(info.optimizer_status, dict) else None
        layout = config.params.shard_number, config.params.replication_factor
        centre, count = self._centre(config), self.least_count(config.params.replication_factor)
        return CollectionState(centre, count, linked, has_graph, busy, *layout, trouble)

    def _centre(self, config: _Config) -> list[float]:
        context, vectors = self._context, config.params.vectors or {}
        try:
            label = msgspec.convert((config.metadata or {}).get(_METADATA), CollectionLabel)
            centre = points.decode_values([label.centre], context.shape.dim, torch.float32)[0].tolist()
        except (ValueError, RuntimeError):
            label = None
        if (
            label is None
            or label != CollectionLabel(FORMAT_VERSION, self._fingerprint, context.length, label.centre)
            or (vectors.get("size"), vectors.get("distance")) != (context.shape.dim, "Dot")
        ):
            raise IndexRefused(
                "name taken",
                f"The collection {self.name} at {self._server.url} is not labelled as this cache's: another program "
                "or version made it, or the server is older than 1.16 and keeps no metadata. Delete the collection, "
                "then upload with --upsert.",
            )
        return centre

    def count(self, among: range | None = None) -> int:
        """Count the points, in any one replica of each shard."""
        count: int = self._call("counting", "POST", "/points/count", _counting(among), result=_Count).count
        return count

    def least_count(self, replicas: int | None, among: range | None = None) -> int:
        """Count the points in the replica of each shard that has fewest. A write that broke off may have missed one."""
        if replicas and replicas > 1:
            try:
                path = "/points/count?consistency=all"
                count: int = self._call("counting", "POST", path, _counting(among), result=_Count, retry=False).count
            except RequestFailed:
                pass  # A replica is down, so no search reads it either. Any other failure recurs below.
            else:
                return count
        return self.count(among)

    def create(self, settings: Settings) -> None:
        context = self._context
        centre = points.encode_values(torch.tensor([points.mean_key(context, self.head)])).decode()
        label = CollectionLabel(FORMAT_VERSION, self._fingerprint, context.length, centre)
        layout = {"shard_number": settings.qdrant_shards, "replication_factor": settings.qdrant_replicas}
        config = {
            "vectors": {"size": context.shape.dim, "distance": "Dot", "on_disk": True},
            **{name: number for name, number in layout.items() if number},
            # Qdrant then retires a replica that misses a write, and restores it later. With a higher factor the write
            # fails instead, and the replica stays in service without those points.
            "write_consistency_factor": 1,
            "hnsw_config": {
                "m": points.GRAPH_LINKS,
                "ef_construct": points.BUILD_BEAM,
                "full_scan_threshold": points.FULL_SCAN_THRESHOLD,
            },
            "optimizers_config": {"indexing_threshold": 0},  # no graph until `link`
            "metadata": {_METADATA: label},
        }
        try:
            self._call("creating", "PUT", body=config)
        except RequestFailed as error:
            if error.status != 409:  # made by an attempt whose reply was lost, or by another kvtui
                raise

    def delete(self) -> None:
        self._call("deleting", "DELETE")

    def link(self) -> None:
        """Tell the server to start building the graph."""
        change = {"optimizers_config": {"indexing_threshold": points.INDEXING_THRESHOLD}}
        self._call("starting the graph of", "PATCH", body=change)

    def upsert(self, start: int, keys: Tensor, values: Tensor) -> None:
        """Upload a batch of points. Ids are positions, so sending a batch twice is harmless."""
        text = points.encode_values(values).decode()
        width = len(text) // len(keys)
        batch = {
            "ids": list(range(start, start + len(keys))),
            "vectors": keys.tolist(),
            "payloads": [{points.VALUE: text[at : at + width]} for at in range(0, len(text), width)],
        }
        try:
            self._call("uploading to", "PUT", "/points?wait=true", {"batch": batch})
        except RequestFailed as error:
            if error.status != TOO_LARGE or len(keys) == 1:
                raise
            half = len(keys) // 2  # a proxy's limit may be far below Qdrant's own
            self.upsert(start, keys[:half], values[:half])
            self.upsert(start + half, keys[half:], values[half:])

    def search(self, queries: points.Queries, n: int, beam: int | None) -> points.Hits:
        if not queries:
            return []
        params = {"exact": True} if beam is None else {"exact": False, "hnsw_ef": beam}
        searches = [{"query": query, "limit": n, "params": params, "with_payload": True} for query in queries]
        replies = self._call("searching", "POST", "/points/query/batch", {"searches": searches}, result=list[_Found])
        return [reply.points for reply in replies]


def _counting(among: range | None) -> dict[str, Any]:
    return {"exact": True} | ({} if among is None else {"filter": {"must": [{"has_id": list(among)}]}})
