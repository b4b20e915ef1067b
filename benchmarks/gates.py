"""Three ways to gate one tailM fit, scored on questions that neither the fit nor the gate has seen.

uv run python benchmarks/gates.py CACHE_DIR CONTEXT [DATASET [MODEL]]
"""

import sys
import tempfile

import torch
from msgspec.structs import replace

from kvtui.eval.fidelity import evaluate
from kvtui.eval.questions import GATING, built_in_questions
from kvtui.job import Job
from kvtui.messages import DEFAULT_MODEL, Settings
from kvtui.retrieval.contract import WithTail
from kvtui.retrieval.tail.fit import errors_by_strength
from kvtui.session.session import Session
from kvtui.session.tail_build import GATE_TOKENS, record_answers, selector_for


def on_or_off(errors: torch.Tensor) -> float:
    """On, if the tail is worse than none for at most 3% of queries, and at their 99th percentile at most 3 times."""
    ratio = errors[1] / errors[0]
    worse = ratio[ratio > 1]
    return float(len(worse) <= 0.03 * len(ratio) and (not len(worse) or worse.quantile(0.99) <= 3))


def main(cache_dir: str, context: str, dataset: str = "niah", model: str = DEFAULT_MODEL) -> None:
    session, job = Session(), Job()
    session.open(
        settings := Settings(
            cache_dir=cache_dir, context=int(context), dataset=dataset, model=model, max_new_tokens=96
        ),
        job,
    )
    cache, residency = session.cache, session.cache.residency
    build, selector = cache.pool.tails.load(settings), selector_for(cache, settings, job)
    questions = built_in_questions(GATING, cache)
    recorder = record_answers(cache, WithTail(selector, build.fitted, residency), questions, GATE_TOKENS, "record", job)
    errors = (
        errors_by_strength(residency, selector, tail, layer, recorder.layer(layer), [0.0, 1.0]).view(
            2, residency.shape.kv_heads, -1
        )
        for layer, tail in enumerate(build.fitted)
    )
    gates = {
        "shrinkage": build.summary.strength,
        "on or off": [[on_or_off(head) for head in layer.unbind(1)] for layer in errors],
        "all on": [[1.0] * residency.shape.kv_heads for _ in residency.layers],
    }
    with tempfile.TemporaryDirectory() as folder:
        each = [replace(settings, tailm_dir=f"{folder}/{name}") for name in gates]
        for chosen, strength in zip(each, gates.values(), strict=True):
            cache.pool.keep_tail(chosen, build._replace(summary=replace(build.summary, strength=strength)))
        for (name, strength), result in zip(gates.items(), evaluate(cache, each, job), strict=True):
            flat, kl = torch.tensor(strength), result.kl
            heads = f"{int((flat == 0).sum())} off, {int(((flat > 0) & (flat < 1)).sum())} shrunk"
            print(f"{name}: {heads}; KL {kl['mean']:.6f} ± {kl['stderr']:.6f}, error {result.attention_error:.3%}")


if __name__ == "__main__":
    with torch.inference_mode():
        main(*sys.argv[1:])
