"""What a user does with one cache and one Qdrant server."""

from msgspec.structs import replace

from kvtui.backends.backend import CPU
from kvtui.job import Job
from kvtui.kv.residency import KVResidency
from kvtui.retrieval.contract import BuildContext, build_retriever
from kvtui.retrieval.indexes.qdrant.index import ServerIndex
from kvtui.retrieval.registry import parse_spec
from tests.attention import assert_partial, random_query, recall_of


class User:
    def __init__(self, context, settings):
        self.context, self.settings = context, settings
        heads = [(layer, head) for layer in context.shape.layers for head in range(context.shape.kv_heads)]
        self.names = [f"kvtui_{context.fingerprint}_layer{layer:02d}_head{head}" for layer, head in heads]

    def upload(self, spec="qdrant", job=None, **changes):
        return ServerIndex(self.context, parse_spec(spec), replace(self.settings, **changes)).build(job or Job())

    def open(self, spec="qdrant", n=32, device=CPU, job=None, **changes):
        residency, settings = KVResidency(self.context, device), replace(self.settings, **changes)
        return build_retriever(BuildContext(parse_spec(spec), residency, job or Job(), n, settings=settings))

    def assert_exact(self, retriever):
        for layer in self.context.shape.layers:
            found = retriever.attend(layer, query := random_query(self.context, CPU))
            assert found.picks.positions.shape[-1] == retriever.info.keys_read
            assert recall_of(found.picks.positions, query, self.context.keys[layer]) == 1
            assert_partial(found, self.context.exact(layer, query, found.picks.positions), 2e-5)
