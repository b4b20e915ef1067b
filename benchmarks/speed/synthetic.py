"""Check that a synthetic cache is no faster than a real one.

For each, it gives the speed, the picks' share of the attention mass, how clustered they are, and how many change at
each step.
"""

from statistics import median

import torch
from torch import Tensor

from benchmarks.common import (
    Length,
    Model,
)
from benchmarks.sessions import open_session, tokens_per_s
from kvtui.backends import reference
from kvtui.backends.sketch import FIRST_KEYS, LAST_KEYS
from kvtui.engine.watching import QueryRecorder
from kvtui.job import Job
from kvtui.messages import DEFAULT_MODEL
from kvtui.session.session import Session

_TOKENS, _BLOCK, _ROUNDS = 32, 16, 11


def pick_statistics(scores: Tensor, n: int) -> list[float]:
    """The picks' mass, blocks and share that is new, from scores [heads, steps, keys] without the always-read ends."""
    mass, picks = scores[..., FIRST_KEYS:-LAST_KEYS].softmax(-1).topk(n)
    blocks = 1 + ((picks.sort().values // _BLOCK).diff() != 0).sum(-1).float()
    repeated = (picks[:, 1:, :, None] == picks[:, :-1, None, :]).any(-1).float()
    return [float(mass.sum(-1).median()), float(blocks.mean()), 1 - float(repeated.mean())]


def report(session: Session, rates: tuple[float, ...]) -> None:
    settings, job = session.settings, Job()
    cache, tokens = session.cache, session.conversation.sequence.tokens[:-1]
    recorder, layers = QueryRecorder(len(cache.residency.layers)), []
    cache.runner.read(cache.new_sequence(), tokens, cache.pool.get(settings, job), job, recorder)
    for layer, query in enumerate(recorder.queries()):
        keys = torch.cat([span.keys for span in cache.context.spans(layer)], 1).to(query.device)
        scores = reference.scores(query[:, 1 - _TOKENS :], keys, cache.model.shape.scale)
        layers.append(pick_statistics(scores, settings.n_retrieved))
    mass, blocks, new = torch.tensor(layers).mean(0).tolist()
    print(
        f"{'synthetic' if settings.synthetic else 'real'}: the picks hold {mass:.0%} of the mass, lie in {blocks:.0f} "
        f"blocks of {_BLOCK} keys, and {new:.0%} are new at each step; {median(rates):.1f} tokens/s"
    )


@torch.inference_mode()
def main(context: Length, *, model: Model = DEFAULT_MODEL) -> None:
    sessions = [
        open_session(model=model, context=context, synthetic=each, max_new_tokens=_TOKENS) for each in (False, True)
    ]
    rounds = [[tokens_per_s(session) for session in sessions] for _ in range(_ROUNDS)]  # in turns, as speed drifts
    for session, rates in zip(sessions, zip(*rounds, strict=True), strict=True):
        report(session, rates)
