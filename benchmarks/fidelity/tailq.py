"""Measure how far `native+tailq` is from `full` in float32, and what causes the difference."""

import itertools
from collections import defaultdict
from statistics import mean
from typing import Annotated

import torch
from cyclopts import App, Parameter
from msgspec.structs import replace
from torch import Tensor

from benchmarks.common import (
    Length,
    Model,
    Several,
)
from benchmarks.sessions import (
    open_session,
)
from kvtui.backends import reference
from kvtui.backends.partial import LiveLse, Partial, by_group, merge
from kvtui.backends.sketch import (
    FIRST_KEYS,
    LAST_KEYS,
    TAIL_SAMPLES,
    Rule,
    Sketch,
    candidate_count,
    sketch_rows,
)
from kvtui.engine.watching import QueryRecorder
from kvtui.eval.fidelity import DEFAULT_TOKENS, evaluate
from kvtui.eval.questions import SCORING, built_in_questions
from kvtui.job import Job
from kvtui.messages import DEFAULT_MODEL
from kvtui.retrieval.contract import BuildContext, Retriever, RetrieverInfo
from kvtui.retrieval.registry import RETRIEVERS, Entry

main = App(name="tailq")


class Sampled(Retriever):
    """The tail as CUDA computes it, from a sample of the values, in plain torch."""

    def __init__(self, build: BuildContext) -> None:
        residency, self._n = build.residency, build.n
        self._rows, self._scale = residency.on_device(build.job), residency.shape.scale
        self._sketches = [
            [residency.sketches.layer(at, kind, build.job) for kind in ("keys", "values")] for at in residency.layers
        ]
        self._rule = Rule(build.settings.tolerance)
        self.info = RetrieverInfo("torch", build.n, 0)

    def attend(self, layer: int, query: Tensor, live: LiveLse | None = None) -> Partial:
        keys, values = self._sketches[layer]
        return reference.search(
            query, keys, *self._rows[layer], self._n, self._scale, values, self._rule, live, TAIL_SAMPLES
        )


@main.command
@torch.inference_mode()
def kl(
    context: Length,
    *,
    n: Annotated[tuple[int, ...], Several, Parameter(name="-n")] = (128,),
    also: Annotated[tuple[str, ...], Several] = (),
    dataset: str = "niah",
    tokens: int = DEFAULT_TOKENS,
    model: Model = DEFAULT_MODEL,
) -> None:
    """Give the KL that `kvtui eval` gives, for several n at once.

    Parameters
    ----------
    n
        Keys kept per query head.
    also
        Other retrievers, at the default n. `sampled` is the tail as CUDA computes it.
    tokens
        Score at least this many tokens of answers.
    """
    RETRIEVERS["sampled"] = Entry(f"{__name__}:Sampled", "the tail from a sample of the values")
    session = open_session(model=model, context=context, dataset=dataset, dtype="float32", max_new_tokens=96)
    each = [replace(session.settings, n_retrieved=count) for count in n]
    each += [replace(session.settings, retriever=spec) for spec in also]
    for chosen in each:
        session.build_missing(chosen, Job())
    for result, chosen in zip(evaluate(session.cache, each, Job(), tokens), each, strict=True):
        print(
            f"{chosen.retriever}, n={chosen.n_retrieved}: mean KL {result.kl['mean']:.7f} ± {result.kl['stderr']:.7f}"
        )


def _with_one_mean(rows: Tensor, sketch: Sketch) -> Tensor:
    """The rows as the same sketch would keep them if the whole context shared a mean."""
    centred = rows - rows.mean(1, True)
    pairs = torch.stack([centred, -centred], 2).flatten(1, 2)  # so that every block's own mean is zero
    forward = torch.linalg.pinv(sketch.unmap).mT
    return reference.rows_of(Sketch(*sketch_rows(pairs, forward), sketch.unmap))[:, ::2] + rows.mean(1, True)


@main.command
@torch.inference_mode()
def error(context: Length, *, dataset: str = "niah", model: Model = DEFAULT_MODEL) -> None:
    """Give the squared error of attention's output, with each cause removed in turn."""
    session = open_session(model=model, context=context, dataset=dataset, dtype="float32")
    cache, settings, job, results = session.cache, session.settings, Job(), defaultdict(list)
    residency, scale, recorder = cache.residency, cache.model.shape.scale, QueryRecorder(len(cache.residency.layers))
    for question in itertools.islice(built_in_questions(SCORING, cache), 3):
        prompt = cache.template.turn(question, first=True, thinking=False)
        cache.answer_alone(cache.new_sequence(), prompt, cache.pool.get(settings, job), 12, job, recorder)
    for layer in residency.layers[1::3]:
        (keys, values), recorded = residency.on_device(job)[layer], recorder.layer(layer)
        query, live = recorded.query[:, ::3], Partial(*(part[:, ::3] for part in recorded.live[:2]))
        key_sketch, value_sketch = (residency.sketches.layer(layer, kind, job) for kind in ("keys", "values"))
        scores, estimates = reference.scores(query, keys, scale), reference.scan(query, key_sketch, scale)
        exact, rounded = merge(residency.exact(layer, query), live).out, reference.rows_of(value_sketch)
        one_mean = (
            reference.scores(query, _with_one_mean(keys, key_sketch), scale),
            _with_one_mean(values, value_sketch),
        )
        cases = {
            "as built": (estimates, rounded),
            "exact scores": (scores, rounded),
            "exact values": (estimates, values),
            "exact mass": (estimates, rounded),
            "one mean for all keys": one_mean,
        }
        for name, (guess, rows) in cases.items():
            ranks = guess.clone()
            ranks[..., :FIRST_KEYS] = ranks[..., -LAST_KEYS:] = torch.inf
            best = ranks.topk(candidate_count(settings.n_retrieved, keys.shape[1])).indices
            kept = reference.attend_picks(reference.Picks(best, scores.gather(-1, best)), values)
            rest, true_mass = guess.scatter(-1, best, -torch.inf), scores.scatter(-1, best, -torch.inf).logsumexp(-1)
            out = (by_group(rest.softmax(-1), len(rows)) @ rows).view_as(query)
            found = merge(merge(kept, Partial(out, true_mass if name == "exact mass" else rest.logsumexp(-1))), live)
            results[name].append(1e6 * float((found.out - exact).square().sum() / exact.square().sum()))
        results["the tail's share, in %"].append(100 * float((true_mass - found.lse).exp().mean()))
        results["noise of a score"].append(float((estimates - scores).std()))
    print("; ".join(f"{name} {mean(figures):.3g}" for name, figures in results.items()), "(errors in millionths)")
