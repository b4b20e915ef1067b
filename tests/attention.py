"""Attention in float64, written the slow way, and contexts made of given tensors."""

import torch

from kvtui.backends.kv import KV
from kvtui.job import Job
from kvtui.kv.manifest import Shape
from kvtui.kv.residency import KVResidency
from kvtui.messages import Settings
from kvtui.retrieval.contract import BuildContext, build_retriever
from kvtui.retrieval.indexes.contract import index_type
from kvtui.retrieval.registry import parse_spec
from kvtui.retrieval.tail.fit import TailFit


def exact_scores(query, keys, scale):
    keys = keys.cpu().double().repeat_interleave(len(query) // len(keys), dim=0)
    return query.cpu().double() @ keys.mT * scale


def softmax64(query, keys, values, scale, positions=None):
    """The output and the lse, over all keys or those at positions [heads, queries, n]."""
    scores = exact_scores(query, keys, scale)
    if positions is not None:
        kept = torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, positions.cpu(), True)
        scores = scores.masked_fill(~kept, -torch.inf)
    values = values.cpu().double().repeat_interleave(len(query) // len(values), dim=0)
    return scores.softmax(-1) @ values, scores.logsumexp(-1)


def assert_partial(found, expected, tolerance):
    out, lse = expected
    assert (found.out.cpu() - out).norm() / out.norm() < tolerance
    assert (found.lse.cpu() - lse).abs().max() < 10 * tolerance


def recall_of(positions, query, keys):
    best = exact_scores(query, keys, 1.0).topk(positions.shape[-1]).indices
    return float((positions.cpu()[..., None] == best[..., None, :]).any(-2).double().mean())


class TensorContext:
    saved = False
    fingerprint = "tensors"

    def __init__(self, keys, values, queries, scale, folder, span=300):
        """Each is [layers, heads, tokens, dim]."""
        self.keys, self.values, self._queries, self.folder, self._span = keys, values, queries, folder, span
        self.dtype, self.length = keys.dtype, keys.shape[2]
        self.shape = Shape(tuple(range(len(keys))), queries.shape[1], keys.shape[1], keys.shape[3], scale)

    def spans(self, layer):
        rows = KV(self.keys[layer], self.values[layer])
        return (rows.between(start, start + self._span) for start in range(0, self.length, self._span))

    def queries(self, layer):
        return self._queries[layer]

    def exact(self, layer, query, positions=None):
        return softmax64(query, self.keys[layer], self.values[layer], self.shape.scale, positions)


def random_context(folder, length, group=4, dim=64, dtype=torch.float32, layers=2, samples=96):
    """Keys and values are off centre, as real ones are."""
    torch.manual_seed(length)
    keys, values = (torch.randn(2, layers, 2, length, dim) + torch.randn(2, layers, 2, 1, dim) / 2).to(dtype)
    return TensorContext(keys, values, torch.randn(layers, 2 * group, samples, dim).to(dtype), dim**-0.5, folder)


def random_query(context, device, queries=1):
    shape = context.shape
    query = torch.randn(queries, shape.heads, shape.dim).to(context.dtype).transpose(0, 1)  # strided, as a model's is
    return query.to(device, torch.float32)


def retriever_for(spec, context, device, n=32, **options):
    spec, residency, job = parse_spec(spec), KVResidency(context, device), options.pop("job", Job())
    settings, tails = options.pop("settings", Settings()), None
    if spec.entry.index:
        index_type(spec)(context, spec, settings).build(job)
    if spec.has_tailm:
        fitter = parse_spec("topk") if spec.entry.index else spec._replace(tail=None)
        selector = build_retriever(BuildContext(fitter, residency, job, n, settings=settings))
        tails = [TailFit(residency, selector, layer).solve() for layer in residency.layers]
    return build_retriever(BuildContext(spec, residency, job, n, tails, settings=settings, **options))
