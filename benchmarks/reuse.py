"""A cache that reuses the beginning of another, against a fresh prefill of the same text.

uv run python benchmarks/reuse.py TEXT_FILE TOKENS_BEFORE TOKENS_AFTER [N [SCORED_TOKENS [MODEL]]]
"""

import sys
import tempfile

import torch
from msgspec.structs import replace

from kvtui.eval.divergence import Divergence
from kvtui.eval.fidelity import evaluate
from kvtui.job import Job
from kvtui.messages import DEFAULT_MODEL, Settings
from kvtui.retrieval.pool import with_retriever
from kvtui.session.session import Session

QUESTION = "What is this text about? Answer at length."


def main(text: str, before: str, after: str, n: str = "128", scored: str = "512", model: str = DEFAULT_MODEL) -> None:
    session, job, logits, ids = Session(), Job(), {}, []
    with tempfile.TemporaryDirectory() as folder:
        settings = Settings(model=model, dataset=text, context=int(after), n_retrieved=int(n), max_new_tokens=64)
        session.load(replace(settings, context=int(before), cache_dir=f"{folder}/reused"), job)
        for name in ("fresh", "reused"):
            session.open(chosen := replace(settings, cache_dir=f"{folder}/{name}"), job, strict=True)
            cache, full = session.cache, session.cache.pool.get(with_retriever(chosen, "full"), job)
            print(f"{name}: {session.prefilled:,} of {cache.context.length:,} tokens computed", flush=True)
            prompt = cache.template.turn(QUESTION, first=True, thinking=False)
            ids = ids or prompt + cache.answer_alone(cache.new_sequence(), prompt, full, 64, job)
            logits[name] = torch.cat(list(cache.runner.score(cache.new_sequence(), ids[:-1], full, job)))
            each = [with_retriever(chosen, spec) for spec in ("native", "native+tailm")]
            for result in evaluate(cache, each, job, int(scored)):
                kl = f"KL {result.kl['mean']:.5f} ± {result.kl['stderr']:.5f}"
                print(f"  {result.retriever}: {kl}, recall {result.recall:.4f}, error {result.attention_error:.2%}")
    divergence = Divergence()
    divergence.add(logits["fresh"], logits["reused"], torch.tensor(ids[1:], device=logits["fresh"].device))
    print(f"full, reused against fresh: KL {divergence.summary().kl['mean']:.1e} over {len(ids) - 1} tokens")


if __name__ == "__main__":
    with torch.inference_mode():
        main(*sys.argv[1:])
