"""Measure how far `native+tailq` is from `full` in float32, and what causes the difference."""

import itertools
from collections import defaultdict
from statistics import mean
from typing import Annotated

import torch
from cyclopts import App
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
    sketch_rows,
)
from kvtui.engine.watching import QueryRecorder
from kvtui.eval.fidelity import DEFAULT_TOKENS, evaluate
from kvtui.eval.questions import SCORING, built_in_questions
from kvtui.job import Job
from kvtui.messages import DEFAULT_MODEL
from kvtui.messages.settings import DEFAULT_TOLERANCE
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
    tolerance: Annotated[tuple[float, ...], Several] = (DEFAULT_TOLERANCE,),
    best: Annotated[tuple[int, ...], Several] = (),
    also: Annotated[tuple[str, ...], Several] = (),
    dataset: str = "niah",
    tokens: int = DEFAULT_TOKENS,
    model: Model = DEFAULT_MODEL,
) -> None:
    """Give the KL that `kvtui eval` gives, for several tolerances at once.

    Parameters
    ----------
    tolerance
        Shares of a head's attention, above which a key is read exactly.
    best
        Fixed numbers of rows for each head, to compare with.
    also
        Other retrievers, at their defaults. `sampled` is the tail as CUDA computes it.
    tokens
        Score at least this many tokens of answers.
    """
    RETRIEVERS["sampled"] = Entry(f"{__name__}:Sampled", "the tail from a sample of the values")
    session = open_session(model=model, context=context, dataset=dataset, dtype="float32", max_new_tokens=96)
    each = [replace(session.settings, tolerance=share) for share in tolerance]
    each += [replace(session.settings, tolerance=1.0, n_retrieved=count, n_given=True) for count in best]
    each += [replace(session.settings, retriever=spec) for spec in also]
    for chosen in each:
        session.build_missing(chosen, Job())
    for result, chosen in zip(evaluate(session.cache, each, Job(), tokens), each, strict=True):
        kl = f"mean KL {result.kl['mean']:.7f} ± {result.kl['stderr']:.7f}"
        print(f"{chosen.retriever}, tolerance {chosen.tolerance:g}: {kl}, {result.rows_read:.0f} rows with the ends")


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
        is_end = torch.zeros(keys.shape[1], dtype=torch.bool, device=keys.device)
        is_end[:FIRST_KEYS] = is_end[-LAST_KEYS:] = True
        for name, (guess, rows) in cases.items():
            total = torch.logaddexp(torch.where(is_end, scores, guess).logsumexp(-1), live.lse)
            middle = guess.masked_fill(is_end, -torch.inf)
            is_read = is_end | reference.chosen_by_weight(middle, total, Rule(settings.tolerance), len(keys))
            read = scores.masked_fill(~is_read, -torch.inf)
            kept = Partial((by_group(read.softmax(-1), len(values)) @ values).view_as(query), read.logsumexp(-1))
            rest, true_mass = (
                guess.masked_fill(is_read, -torch.inf),
                scores.masked_fill(is_read, -torch.inf).logsumexp(-1),
            )
            out = (by_group(rest.softmax(-1), len(rows)) @ rows).view_as(query)
            found = merge(merge(kept, Partial(out, true_mass if name == "exact mass" else rest.logsumexp(-1))), live)
            results[name].append(1e6 * float((found.out - exact).square().sum() / exact.square().sum()))
        results["the tail's share, in %"].append(100 * float((true_mass - found.lse).exp().mean()))
        results["noise of a score"].append(float((estimates - scores).std()))
    print("; ".join(f"{name} {mean(figures):.3g}" for name, figures in results.items()), "(errors in millionths)")
