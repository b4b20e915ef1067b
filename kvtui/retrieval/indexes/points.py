"""K and V as Qdrant points, for `edge` and `qdrant` alike.

A point's id is its position, its vector is the key less the head's mean key, and its payload is the value's own bytes
in base64: that is exact, and a third of the size of the same numbers in JSON.
"""

import base64
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from kvtui.backends.partial import LiveLse, Partial, Picks, by_group
from kvtui.errors import KvtuiError
from kvtui.kv.context import Context
from kvtui.kv.manifest import Shape
from kvtui.retrieval.contract import BuildContext, Retriever, RetrieverInfo
from kvtui.retrieval.indexes.contract import Head, all_heads, head_name

VALUE = "v"  # the payload's one field
GRAPH_LINKS, BUILD_BEAM = 16, 100
# Both are in KiB of vectors, and are the lowest that Qdrant accepts. Its defaults silently make graph searches exact.
INDEXING_THRESHOLD, FULL_SCAN_THRESHOLD = 1, 10
_HITS_AT_ONCE, _QUERIES_AT_ONCE = 16384, 64  # in one request


class Hit(Protocol):
    @property
    def id(self) -> Any: ...
    @property
    def score(self) -> float: ...
    @property
    def payload(self) -> dict[str, Any] | None: ...


Queries = Sequence[list[float]]
Hits = list[Sequence[Hit]]  # for each query
# A layer, each KV head's queries, n, and the beam or None for exact search -> each KV head's hits.
Search = Callable[[int, Sequence[Queries], int, int | None], list[Hits]]


def heads_by_name(shape: Shape) -> dict[str, Head]:
    return {head_name(shape, *head): head for head in all_heads(shape)}


def mean_key(context: Context, head: Head) -> list[float]:
    sums = [span.keys[head.kv_head].sum(0, dtype=torch.float64) for span in context.spans(head.layer)]
    return (torch.stack(sums).sum(0) / context.length).float().tolist()


def encoded_width(dim: int, itemsize: int) -> int:
    """The number of base64 characters in one value."""
    return 4 * -(-dim * itemsize // 3)


def encode_values(values: Tensor) -> bytes:
    """Encode values [tokens, dim] as base64. Rows are padded to a multiple of 3 bytes, so the text splits by rows."""
    raw = values.cpu().contiguous().view(torch.uint8)
    return base64.b64encode(torch.nn.functional.pad(raw, (0, -raw.shape[1] % 3)).numpy().tobytes())


def decode_values(texts: list[str], dim: int, dtype: torch.dtype) -> Tensor:
    raw = torch.frombuffer(bytearray(base64.b64decode("".join(texts))), dtype=torch.uint8)
    rows = raw.view(len(texts), encoded_width(dim, dtype.itemsize) // 4 * 3)
    return rows[:, : dim * dtype.itemsize].flatten().view(dtype).view(len(texts), dim)


def head_blocks(context: Context, head: Head, centre: list[float], tokens: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield a head's centred float32 keys and its values in order, at most `tokens` at a time."""
    for span in context.spans(head.layer):
        for keys, values in zip(*(rows[head.kv_head].split(tokens) for rows in span), strict=True):
            yield keys.cpu().float() - torch.tensor(centre), values


class PointRetriever(Retriever):
    """Attends to the points that `search` finds. It must find exactly n, or that is an error."""

    def __init__(
        self, build: BuildContext, name: str, search: Search, centres: Tensor, place: str, way_out: str
    ) -> None:
        """centres is [layers, kv_heads, dim]."""
        context = build.residency.context
        self._context, self._search, self._centres = context, search, centres
        self._place, self._way_out, self._notice = place, way_out, build.job.notice
        self._n = min(build.n, context.length)
        walks = build.spec.graph and 4 * context.shape.dim * context.length > 1024 * FULL_SCAN_THRESHOLD
        self._beam = max(build.settings.hnsw_ef, self._n) if walks else None
        method = "exact scan" if self._beam is None else f"graph search at ef {self._beam}"
        self.info = RetrieverInfo(f"{name}, {method}", self._n, 0, capturable=False)
        self._warned = False

    def attend(self, layer: int, query: Tensor, live: LiveLse | None = None) -> Partial:
        shape = self._context.shape
        rows = by_group(query.cpu().float(), shape.kv_heads)
        at_once = max(shape.heads // shape.kv_heads, min(_QUERIES_AT_ONCE, _HITS_AT_ONCE // self._n))
        parts = [self._attend_rows(layer, chunk) for chunk in rows.split(at_once, dim=1)]
        out, positions, scores = (
            torch.cat(each, dim=1).view(*query.shape[:2], -1).to(query.device) for each in zip(*parts, strict=True)
        )
        return Partial(out, scores.logsumexp(-1), Picks(positions, scores))

    def _attend_rows(self, layer: int, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """[kv_heads, rows, dim] -> the output, and the picks' positions and scores."""
        context, size = self._context, (*rows.shape[:2], self._n)
        hits = [hit for head in self._find(layer, rows.tolist()) for found in head for hit in found]
        try:
            positions = torch.tensor([hit.id for hit in hits], dtype=torch.int64).view(size)
            values = decode_values([(hit.payload or {})[VALUE] for hit in hits], context.shape.dim, context.dtype)
        except (KeyError, TypeError, ValueError, RuntimeError):
            raise self._bad_reply(layer, "points that kvtui did not write") from None
        if positions.min() < 0 or positions.max() >= context.length or (positions.sort().values.diff() == 0).any():
            raise self._bad_reply(layer, f"ids that are not distinct positions below {context.length:,}")
        centred = torch.tensor([hit.score for hit in hits], dtype=torch.float32).view(size)
        scores = (centred + rows @ self._centres[layer, :, :, None]) * context.shape.scale
        out = (scores.softmax(-1)[..., None, :] @ values.view(*size, -1).float()).squeeze(-2)
        return out, positions, scores

    def _find(self, layer: int, queries: list[Queries]) -> list[Hits]:
        found = self._search(layer, queries, self._n, self._beam)
        if [len(head) for head in found] != [len(head) for head in queries]:
            raise self._bad_reply(layer, "another number of results than there were queries")
        short = [[row for row, hits in enumerate(head) if len(hits) < self._n] for head in found]
        if self._beam is not None and any(short):  # duplicate keys, for example, can disconnect a graph
            again = [[head[row] for row in rows] for head, rows in zip(queries, short, strict=True)]
            for head, rows, scanned in zip(found, short, self._search(layer, again, self._n, None), strict=True):
                for row, hits in zip(rows, scanned, strict=False):
                    head[row] = hits
            if not self._warned:
                self._warned = True
                self._notice(
                    f"A graph reached fewer than {self._n:,} keys. Such queries are answered by an exact scan."
                )
        for count in {len(hits) for head in found for hits in head} - {self._n}:
            raise self._bad_reply(layer, f"{count:,} keys where {self._n:,} were asked for")
        return found

    def _bad_reply(self, layer: int, what: str) -> KvtuiError:
        return KvtuiError(f"For layer {self._context.shape.layers[layer]}, {self._place} gave {what}. {self._way_out}")
