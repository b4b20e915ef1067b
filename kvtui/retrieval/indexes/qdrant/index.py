"""A cache's collections on a server. Only the server knows whether they are whole, so the retriever asks it."""

import math

from kvtui.job import Job
from kvtui.kv.context import Context
from kvtui.kv.manifest import Shape
from kvtui.messages import Settings
from kvtui.retrieval.indexes.contract import Cost
from kvtui.retrieval.indexes.points import encoded_width
from kvtui.retrieval.indexes.qdrant.address import server_url
from kvtui.retrieval.registry import Spec

_POINT_BYTES, _LINK_BYTES = 120, 48
# These are for keys of 64 dimensions: the client's work on one Zen 4 core, and embedded Qdrant's linking on eight.
_COLLECTION_S, _POINT_S, _GRAPH_S_PER_DOUBLING = 0.2, 4e-5, 1.6e-6


class ServerIndex:
    def __init__(self, context: Context, spec: Spec, settings: Settings) -> None:
        self._context, self._spec, self._settings = context, spec, settings

    @staticmethod
    def cost(shape: Shape, length: int, spec: Spec) -> Cost:
        """Estimate one replica of a 16-bit cache on the server. The time is a guess, as that machine is unknown."""
        heads = len(shape.layers) * shape.kv_heads
        point = 4 * shape.dim + encoded_width(shape.dim, 2) + _POINT_BYTES + _LINK_BYTES * spec.graph
        seconds = (_POINT_S + spec.graph * _GRAPH_S_PER_DOUBLING * math.log2(length + 1)) * shape.dim / 64
        return Cost(heads * length * point, heads * (_COLLECTION_S + length * seconds))

    def require(self) -> None:
        server_url(self._settings)

    def build(self, job: Job) -> str:
        self.require()
        job.progress("index", "Connecting to Qdrant")
        from kvtui.retrieval.indexes.qdrant.upload import Upload  # only an upload needs the HTTP client

        return Upload(self._context, self._settings, job).run(self._spec.graph)
