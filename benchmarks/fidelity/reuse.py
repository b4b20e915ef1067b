"""Compare a cache that reuses the prefix of another with a fresh prefill of the same text."""

import tempfile
from typing import Annotated

import torch
from cyclopts import Parameter
from msgspec.structs import replace

from benchmarks.common import (
    Length,
    Model,
)
from kvtui.eval.divergence import Divergence
from kvtui.eval.fidelity import evaluate
from kvtui.job import Job
from kvtui.messages import DEFAULT_MODEL, Settings
from kvtui.retrieval.pool import with_retriever
from kvtui.session.session import Session

QUESTION = "What is this text about? Answer at length."


@torch.inference_mode()
def main(
    text: str,
    before: Length,
    after: Length,
    *,
    n: Annotated[int, Parameter(name="-n")] = 128,
    scored: int = 512,
    model: Model = DEFAULT_MODEL,
) -> None:
    """
    Parameters
    ----------
    text
        A file, which is read up to BEFORE tokens and then up to AFTER.
    n
        Keys kept per query head.
    scored
        Score at least this many tokens of answers.
    """
    session, job, logits, ids = Session(), Job(), {}, []
    with tempfile.TemporaryDirectory() as folder:
        settings = Settings(model=model, dataset=text, context=after, n_retrieved=n, max_new_tokens=64)
        session.load(replace(settings, context=before, cache_dir=f"{folder}/reused"), job)
        for name in ("fresh", "reused"):
            session.open(chosen := replace(settings, cache_dir=f"{folder}/{name}"), job, strict=True)
            session.build_missing(with_retriever(chosen, "native+tailm"), job)
            cache, full = session.cache, session.cache.pool.get(with_retriever(chosen, "full"), job)
            print(f"{name}: {session.prefilled:,} of {cache.context.length:,} tokens computed", flush=True)
            prompt = cache.template.turn(QUESTION, first=True, thinking=False)
            ids = ids or prompt + cache.answer_alone(cache.new_sequence(), prompt, full, 64, job)
            logits[name] = torch.cat(list(cache.runner.score(cache.new_sequence(), ids[:-1], full, job)))
            each = [with_retriever(chosen, spec) for spec in ("native", "native+tailm")]
            for result in evaluate(cache, each, job, scored):
                kl = f"KL {result.kl['mean']:.5f} ± {result.kl['stderr']:.5f}"
                print(f"  {result.retriever}: {kl}, recall {result.recall:.4f}, error {result.attention_error:.2%}")
    divergence = Divergence()
    divergence.add(logits["fresh"], logits["reused"], torch.tensor(ids[1:], device=logits["fresh"].device))
    print(f"full, reused against fresh: KL {divergence.summary().kl['mean']:.1e} over {len(ids) - 1} tokens")
