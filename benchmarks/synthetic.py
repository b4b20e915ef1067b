"""Does a synthetic cache flatter? How peaked, clustered and changeable its picks are, and how fast it answers.

uv run python benchmarks/synthetic.py ibm-granite/granite-4.0-350m 30k real synthetic
uv run python benchmarks/synthetic.py random:qwen3.5-9b 128k synthetic
"""

import sys
from statistics import median

import torch
from torch import Tensor

from kvtui.backends import reference
from kvtui.backends.sketch import FIRST_KEYS, LAST_KEYS
from kvtui.bench.timing import QUESTION
from kvtui.engine.watching import QueryRecorder
from kvtui.job import Job
from kvtui.messages import Settings
from kvtui.session.environment import default_cache_dir
from kvtui.session.session import Session
from kvtui.units import parse_tokens

_TOKENS, _BLOCK, _ROUNDS = 32, 16, 11


def shape_of(scores: Tensor, n: int) -> list[float]:
    """From scores [heads, steps, keys]. The ends are left out: every search reads them."""
    mass, picks = scores[..., FIRST_KEYS:-LAST_KEYS].softmax(-1).topk(n)
    blocks = 1 + ((picks.sort().values // _BLOCK).diff() != 0).sum(-1).float()
    repeated = (picks[:, 1:, :, None] == picks[:, :-1, None, :]).any(-1).float()
    return [float(mass.sum(-1).median()), float(blocks.mean()), 1 - float(repeated.mean())]


def rate(session: Session) -> float:
    session.conversation.reset()
    return session.ask(QUESTION, Job(), to_the_limit=True).tokens_per_s or 0.0


def report(session: Session, rates: tuple[float, ...]) -> None:
    settings, job = session.settings, Job()
    cache, tokens = session.cache, session.conversation.sequence.tokens[:-1]
    recorder, layers = QueryRecorder(len(cache.residency.layers)), []
    cache.runner.read(cache.new_sequence(), tokens, cache.pool.get(settings, job), job, recorder)
    for layer, query in enumerate(recorder.queries()):
        keys = torch.cat([span.keys for span in cache.context.spans(layer)], 1).to(query.device)
        scores = reference.scores(query[:, 1 - _TOKENS :], keys, cache.model.shape.scale)
        layers.append(shape_of(scores, settings.n_retrieved))
    mass, blocks, new = torch.tensor(layers).mean(0).tolist()
    print(
        f"{'synthetic' if settings.synthetic else 'real'}: the picks hold {mass:.0%} of the mass, lie in {blocks:.0f} "
        f"blocks of {_BLOCK} keys, and {new:.0%} are new at each step; {median(rates):.1f} tokens/s"
    )


if __name__ == "__main__":
    model, length, *kinds = sys.argv[1:]
    chosen = {"context": parse_tokens(length), "cache_dir": default_cache_dir(), "max_new_tokens": _TOKENS}
    with torch.inference_mode():
        sessions = [Session() for _ in kinds]
        for session, kind in zip(sessions, kinds, strict=True):
            session.open(Settings(model=model, synthetic=kind == "synthetic", **chosen), Job())
        rounds = [
            [rate(session) for session in sessions] for _ in range(_ROUNDS)
        ]  # in turn, as a machine's speed drifts
        for session, rates in zip(sessions, zip(*rounds, strict=True), strict=True):
            report(session, rates)
