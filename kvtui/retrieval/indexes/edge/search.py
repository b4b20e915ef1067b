"""Searching embedded Qdrant shards. Their files are mapped, so the cache may be larger than RAM."""

import contextlib
import functools
import hashlib
from collections.abc import Iterator, Sequence

import qdrant_edge as edge
import torch

from kvtui.errors import KvtuiError
from kvtui.retrieval.contract import BuildContext
from kvtui.retrieval.indexes.edge import shard
from kvtui.retrieval.indexes.edge.index import ShardIndex
from kvtui.retrieval.indexes.points import Hits, PointRetriever, Queries

_Shards = dict[str, edge.EdgeShard]  # of one layer, by name
_QUERIES_AT_ONCE = 8  # a call holds the GIL, and the screen waits for it


class Edge(PointRetriever):
    def __init__(self, build: BuildContext) -> None:
        residency, job, context = build.residency, build.job, build.residency.context
        index = ShardIndex(context, build.spec, build.settings)
        index.require()

        @contextlib.contextmanager
        def refusing(name: str) -> Iterator[None]:
            try:
                yield
            except shard.Fault as fault:
                raise index.refusal(index.check(job) or {name: str(fault)}) from None

        def read_label(name: str) -> shard.FullShardLabel:
            with refusing(name):
                return shard.read_full_label(index.folder / name, context, build.spec.graph)

        def open_shard(name: str) -> edge.EdgeShard:
            with refusing(name):
                shard.verify(index.folder / name, labels[name], job.check)
            try:
                opened = edge.EdgeShard.load(str(index.folder / name))
            except Exception as error:  # qdrant-edge raises a bare Exception
                raise KvtuiError(
                    f"Qdrant cannot open {index.folder / name}: {error}. It needs to write there. If it may, "
                    f"build the shard again with --edge-only {name}."
                ) from error
            if (count := opened.info().points_count) != context.length:
                raise KvtuiError(
                    f"The shard {name} holds {count:,} points, and the cache has {context.length:,} tokens. "
                    f"Build it again with --edge-only {name}."
                )
            return opened

        def open_layer(layer: int) -> _Shards:
            return {name: open_shard(name) for name, head in index.heads.items() if head.layer == layer}

        labels = {name: read_label(name) for name in index.heads}
        # Shards are shared by a hash of their content, so that those from before a rebuild are not reused.
        seals = hashlib.sha256("".join(label.seal for label in labels.values()).encode()).hexdigest()
        shards = residency.shared(f"edge {seals}", job, "Checking and opening edge shards", open_layer, lambda: None)
        centres = torch.tensor([label.centre for label in labels.values()]).view(len(shards), -1, residency.shape.dim)
        way_out = "Run with -r edge --skip-prefill to check and repair them."
        super().__init__(build, "embedded Qdrant", functools.partial(_search, shards), centres, "the shards", way_out)


def _search(shards: list[_Shards], layer: int, queries: Sequence[Queries], n: int, beam: int | None) -> list[Hits]:
    params = edge.SearchParams(hnsw_ef=beam, exact=beam is None)
    return [_search_shard(*each, rows, n, params) for each, rows in zip(shards[layer].items(), queries, strict=True)]


def _search_shard(name: str, opened: edge.EdgeShard, queries: Queries, n: int, params: edge.SearchParams) -> Hits:
    requests = [edge.QueryRequest(n, query=edge.Query.Nearest(q), params=params, with_payload=True) for q in queries]
    found: Hits = []
    try:
        for start in range(0, len(requests), _QUERIES_AT_ONCE):
            found += opened.query_batch(edge.QueryBatchRequest(requests[start : start + _QUERIES_AT_ONCE]))
    except Exception as error:
        way_out = f"Build it again with --edge-only {name}."
        raise KvtuiError(f"The search of shard {name} failed: {error}. {way_out}") from error
    return found
