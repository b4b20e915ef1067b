"""Measure how far `native+tailq` is from `full` in float32, for several tolerances at once."""

from typing import Annotated

import torch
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
from kvtui.backends.partial import LiveLse, Partial
from kvtui.backends.sketch import (
    TAIL_SAMPLES,
    Rule,
)
from kvtui.eval.fidelity import DEFAULT_TOKENS, evaluate
from kvtui.job import Job
from kvtui.messages import DEFAULT_MODEL
from kvtui.messages.settings import DEFAULT_TOLERANCE
from kvtui.retrieval.contract import BuildContext, Retriever, RetrieverInfo
from kvtui.retrieval.registry import RETRIEVERS, Entry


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


@torch.inference_mode()
def main(
    context: Length,
    *,
    tolerance: Annotated[tuple[float, ...], Several] = (DEFAULT_TOLERANCE,),
    best: Annotated[tuple[int, ...], Several] = (),
    also: Annotated[tuple[str, ...], Several] = (),
    dataset: str = "niah",
    tokens: int = DEFAULT_TOKENS,
    model: Model = DEFAULT_MODEL,
) -> None:
    """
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
