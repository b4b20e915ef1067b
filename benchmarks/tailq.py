"""How far `native+tailq` is from `full`, and why. Both commands use float32, and prefill what is not cached.

kl CONTEXT DATASET N,N... [SPEC...]   `eval`'s KL for each n, and for other specs at the default n.
                                      The spec `sampled` is the tail as CUDA computes it, in plain torch
error CONTEXT DATASET                 the squared error of attention's output, with each cause taken away in turn

The variable MODEL names another model.
"""

import itertools
import os
import sys
from collections import defaultdict
from statistics import mean
from unittest.mock import patch

import torch
from msgspec.structs import replace
from torch import Tensor

from kvtui.backends import reference
from kvtui.backends.partial import Partial, by_group, merge
from kvtui.backends.sketch import (
    FIRST_KEYS,
    LAST_KEYS,
    TAIL_SAMPLES,
    Sketch,
    candidate_count,
    sketch_rows,
)
from kvtui.engine import runner
from kvtui.engine.watching import QueryRecorder
from kvtui.eval.divergence import Divergence
from kvtui.eval.fidelity import DEFAULT_TOKENS
from kvtui.eval.questions import SCORING, built_in_questions
from kvtui.job import Job
from kvtui.messages import DEFAULT_MODEL, Settings
from kvtui.retrieval.contract import BuildContext, Retriever, RetrieverInfo
from kvtui.retrieval.pool import with_retriever
from kvtui.retrieval.registry import RETRIEVERS, Entry
from kvtui.session.environment import default_cache_dir
from kvtui.session.session import Session
from kvtui.units import parse_tokens


class Sampled(Retriever):
    def __init__(self, build: BuildContext) -> None:
        residency, self._n = build.residency, build.n
        self._rows, self._scale = residency.on_device(build.job), residency.shape.scale
        self._sketches = [
            [residency.sketches.layer(at, kind, build.job) for kind in ("keys", "values")] for at in residency.layers
        ]
        self.info = RetrieverInfo("torch", build.n, 0)

    def attend(self, layer: int, query: Tensor) -> Partial:
        keys, values = self._sketches[layer]
        return reference.search(query, keys, *self._rows[layer], self._n, self._scale, values, TAIL_SAMPLES)


def kl(session: Session, settings: Settings, counts: str, *specs: str) -> None:
    RETRIEVERS["sampled"] = Entry("__main__:Sampled", "the tail from a sample of the values")
    each = [replace(settings, n_retrieved=int(n)) for n in counts.split(",")]
    each += [replace(settings, retriever=spec) for spec in specs]
    for chosen in each:
        session.build_missing(chosen, Job())
    cache, job, sequence = session.cache, Job(), session.cache.new_sequence()
    full, candidates = cache.pool.get(with_retriever(settings, "full"), job), [cache.pool.get(one, job) for one in each]
    found = [Divergence() for _ in each]
    for question in built_in_questions(SCORING, cache):
        prompt = cache.template.turn(question, first=True, thinking=False)
        with patch.object(runner, "sample", wraps=runner.sample) as sample:  # its logits save `eval`'s second pass
            answer = cache.answer_alone(sequence, prompt, full, settings.max_new_tokens, job)
        expected = torch.stack([call.args[0] for call in sample.call_args_list])
        for retriever, divergence in zip(candidates, found, strict=True):
            sequence.trim(0)
            cache.runner.read(sequence, prompt[:-1], retriever, job)
            logits = torch.cat(list(cache.runner.score(sequence, prompt[-1:] + answer[:-1], retriever, job)))
            divergence.add(expected, logits, torch.tensor(answer, device=logits.device))
        if len(found[0].kl) >= DEFAULT_TOKENS:
            break
    for one, divergence in zip(each, found, strict=True):
        summary = divergence.summary()
        figures = f"{summary.kl['mean']:.7f} ± {summary.kl['stderr']:.7f}, same top {summary.same_top:.2%}"
        print(f"{one.retriever}, n={one.n_retrieved}: {figures}, over {len(divergence.kl)} tokens")


def _with_one_mean(rows: Tensor, sketch: Sketch) -> Tensor:
    """The rows as the same sketch would keep them if the whole context shared a mean."""
    centred = rows - rows.mean(1, True)
    pairs = torch.stack([centred, -centred], 2).flatten(1, 2)  # so that every block's own mean is zero
    forward = torch.linalg.pinv(sketch.unmap).mT
    return reference.rows_of(Sketch(*sketch_rows(pairs, forward), sketch.unmap))[:, ::2] + rows.mean(1, True)


def error(session: Session, settings: Settings) -> None:
    cache, job, results = session.cache, Job(), defaultdict(list)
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


if __name__ == "__main__":
    command, context, dataset, *rest = sys.argv[1:]
    given = Settings(
        model=os.environ.get("MODEL", DEFAULT_MODEL),
        context=parse_tokens(context),
        dataset=dataset,
        dtype="float32",
        max_new_tokens=96,
        cache_dir=default_cache_dir(),
    )
    with torch.inference_mode():
        (opened := Session()).load(given, Job())
        {"kl": kl, "error": error}[command](opened, given, *rest)
