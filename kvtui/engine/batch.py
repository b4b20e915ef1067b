"""What one forward pass computes: the pending tokens of one or more sequences."""

from typing import NamedTuple

from torch import Tensor

from kvtui.engine.layer_caches import Observer
from kvtui.engine.sequence import Sequence
from kvtui.engine.watching import WatchOptions
from kvtui.job import Job
from kvtui.retrieval.contract import Retriever


class BatchEntry(NamedTuple):
    """One sequence's part of a step."""

    sequence: Sequence
    retriever: Retriever
    job: Job  # can interrupt a pass over a prompt
    watch: WatchOptions | None = None
    observe: Observer | None = None  # used if it is not watched. Its passes then run eagerly, layer by layer
    keep: int = 1  # how many of its last pending tokens get logits. All but the first of those are drafts
    hidden: bool = False  # whether the final hidden states are wanted
    drafts: Tensor | None = None  # drafts that the GPU is still computing. The sequence holds placeholders for them


class Batch(NamedTuple):
    entries: list[BatchEntry]


class StepOutput(NamedTuple):
    """One entry's results. They are valid until the next step."""

    kept_logits: Tensor  # [keep, vocabulary]
    watched: list[list[Tensor]]  # each kept token's digest, for `summarise`. It is empty if nobody watches
    picks: Tensor | None  # [keep, layers, heads, n], on the device. The last accepted token's become `last_picks`
    hidden: Tensor | None = None  # [tokens, width], after the final norm, of all the tokens that were pending
    error_bars: Tensor | None = None  # [keep, 2, layers, heads], as `error_bars` gives; from a graph, in pinned RAM

    @property
    def logits(self) -> Tensor:
        """The last token's logits, [vocabulary]."""
        return self.kept_logits[-1]
