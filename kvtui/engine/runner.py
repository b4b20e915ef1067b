"""The model runner: it owns the sequences' memory and the captured steps, and runs each batch's forward pass."""

import math
import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from kvtui.engine.batch import PASS_TOKENS, Batch, BatchEntry, StepOutput
from kvtui.engine.cache_pool import CachePool
from kvtui.engine.captured_step import CannotCapture, CapturedStep
from kvtui.engine.drafts.drafter import Speculation
from kvtui.engine.forward import ModelInputs, Span, forward, forward_entries
from kvtui.engine.layer_caches import Observer, State
from kvtui.engine.sequence import Sequence
from kvtui.engine.watching import WatchOptions
from kvtui.job import Job
from kvtui.model.config import SLIDING
from kvtui.model.loading.loader import Model
from kvtui.retrieval.contract import AttendContext, Retriever
from kvtui.retrieval.native import Native

if TYPE_CHECKING:
    from kvtui.engine.compiled_step import CompiledStep

_SCORED_AT_ONCE = 64  # bounds the logits held, and is few enough for the decode kernels
_KEPT_STEPS = 16  # for each retriever: more than the requests that can run at once

_Size = tuple[tuple[int, WatchOptions | None], ...]  # each entry's capacity for live tokens, and its watch


class _Prepared(NamedTuple):
    """The steps that hold the addresses of one retriever's tensors, the least recently used first."""

    layout_version: int
    steps: "dict[_Size, CapturedStep | CompiledStep]"


class ModelRunner:
    def __init__(self, model: Model) -> None:
        self.model, self._backend, self._pool = model, model.backend, CachePool(model)
        self.speculation = Speculation(model)
        self._prepared = weakref.WeakKeyDictionary[Retriever, _Prepared]()
        self._most_captured = math.inf if self._backend.graphs else 0  # entries in a graph

    def new_sequence(self, start: int = 0, state: State | None = None, fingerprint: str = "") -> Sequence:
        """A sequence after a context of `start` tokens, which left the layers in `state`. Dropping it frees it."""
        return Sequence(self._pool, start, state, fingerprint)

    def run(self, batch: Batch) -> list[StepOutput]:
        """Compute each entry's pending tokens. After a failure, rewind the sequences."""
        # The batch is split here, and only here. The kernels for several tokens are slower than those for one, and
        # round differently, so in a shared pass an answer would depend on the other requests. Once the kernels are
        # batch-invariant, this method is `execute`.
        with self._backend.lock:
            return [self._run_alone(entry, entry is not batch.entries[-1]) for entry in batch.entries]

    def pass_tokens(self, retriever: Retriever) -> int:
        """How many tokens share one pass. A step with more gives the same results, but takes several passes."""
        return PASS_TOKENS

    def _run_alone(self, entry: BatchEntry, lasting: bool) -> StepOutput:
        """The prompt or the sampled token, and then one draft at a time."""
        sequence, hidden = entry.sequence, list[Tensor]()
        if not 1 <= entry.keep <= sequence.pending:
            raise ValueError(f"Logits are wanted for {entry.keep} of {sequence.pending} pending tokens.")
        sequence.before_drafts = []
        if entry.keep == 1 and not entry.hidden:
            return self.execute(Batch([entry]), lasting)[0]
        first, one = len(sequence.tokens) - entry.keep + 1, Batch([entry._replace(keep=1)])
        drafts, sequence.tokens[first:] = sequence.tokens[first:], []
        with ExitStack() as stack:
            if entry.hidden:
                norm = self.model.module.get_decoder().norm
                stack.enter_context(norm.register_forward_hook(lambda _, __, out: hidden.append(out[0])))
            outputs = self.execute(one, lasting=True)
            for draft in drafts:
                sequence.before_drafts.append(sequence.state() if sequence.has_state else {})
                sequence.tokens.append(draft)
                sequence.last_picks = None if outputs[-1].picks is None else outputs[-1].picks[-1]
                outputs += self.execute(one, lasting=True)
        logits, watched, picks, *_ = zip(*outputs, strict=True)
        return StepOutput(
            torch.cat(logits),
            [digest for each in watched for digest in each],
            torch.cat(picks) if entry.watch else None,
            torch.cat(hidden) if entry.hidden else None,
        )

    def execute(self, batch: Batch, lasting: bool = False) -> list[StepOutput]:
        """One forward pass over all entries. A prompt that is too long for it first has passes of its own.

        The next step may overwrite the outputs, unless they are `lasting`.
        """
        entries, sequences = batch.entries, [entry.sequence for entry in batch.entries]
        with self._backend.lock, self.model.offload.one_pass(), ExitStack() as jobs:
            for entry in entries:
                jobs.enter_context(entry.job.running())
                if not 1 <= entry.keep <= entry.sequence.pending:
                    raise ValueError(f"Logits are wanted for {entry.keep} of {entry.sequence.pending} pending tokens.")
                self.reserve(entry.sequence, len(entry.sequence.tokens), entry.retriever)
            is_decode = all(entry.sequence.pending == 1 and not entry.hidden for entry in entries)
            step = self._prepare(entries) if is_decode else None
            if isinstance(step, CapturedStep) or (step and not entries[0].observe):
                outputs = step.run(sequences, lasting) if isinstance(step, CapturedStep) else step.run(entries, lasting)
            else:
                for entry in entries:
                    self._read_first_chunks(entry)
                counts = [sequence.pending for sequence in sequences]
                last_picks = [sequence.last_picks if sequence.pending == 1 else None for sequence in sequences]
                outputs = forward_entries(entries, counts, ModelInputs.of(sequences, counts), last_picks)
            for sequence in sequences:
                sequence.computed = len(sequence.tokens)
            return outputs

    def _read_first_chunks(self, entry: BatchEntry) -> None:
        sequence, chunk = entry.sequence, entry.retriever.prompt_chunk
        while sequence.pending - chunk >= entry.keep:
            sequence.last_picks = None
            self.forward(sequence, chunk, entry.retriever.attend, entry.observe, job=entry.job)

    def read(
        self, sequence: Sequence, ids: list[int], retriever: Retriever, job: Job, observe: Observer | None = None
    ) -> None:
        """Add these tokens and compute them, without sampling."""
        for _ in self.score(sequence, ids, retriever, job, observe, every_token=False):
            pass

    def score(
        self,
        sequence: Sequence,
        ids: list[int],
        retriever: Retriever,
        job: Job,
        observe: Observer | None = None,
        every_token: bool = True,
    ) -> Iterator[Tensor]:
        """Teacher forcing: add these tokens, and yield the logits after each pending one, a chunk at a time."""
        sequence.tokens += ids
        self.reserve(sequence, len(sequence.tokens), retriever)
        while count := min(sequence.pending, _SCORED_AT_ONCE):
            yield self.forward(sequence, count, retriever.attend, observe, count if every_token else 1, job)

    def forward(
        self,
        sequence: Sequence,
        count: int,
        context: AttendContext,
        observe: Observer | None = None,
        keep: int = 1,
        job: Job | None = None,
    ) -> Tensor:
        """Compute the next `count` pending tokens. Gives the logits [keep, vocabulary] of the last ones."""
        with self._backend.lock, self.model.offload.one_pass():
            if sequence.computed + count > sequence.capacity:
                self.reserve(sequence, sequence.computed + count)
            span = Span(sequence, count, context, observe, keep, job)
            [logits] = forward([span], ModelInputs.of([sequence], [count]))
            sequence.computed += count
            return logits

    def reserve(self, sequence: Sequence, tokens: int, retriever: Retriever | None = None) -> None:
        """Room for this many live tokens. The retriever gives way first, so that its arena is never exceeded."""
        capacity = max(self._backend.live_capacity(tokens), sequence.capacity if sequence.computed else 0)
        if capacity < sequence.capacity:
            sequence.slot.resize(capacity, sequence.computed)
        if retriever:  # for the longest sequence, so that those which take turns do not move the arena's split
            retriever.make_room(max(capacity, self._pool.largest_capacity(sequence.fingerprint)))
        if capacity > sequence.capacity:
            sequence.slot.resize(capacity, sequence.computed)

    def captures(self, retriever: Retriever, entries: int = 1) -> bool:
        return entries <= self._most_captured and retriever.info.capturable

    def compiles(self, retriever: Retriever) -> bool:
        """Whether a step is one compiled call, as it can be on a CPU."""
        is_plain = hasattr(self.model.module, "kvtui_plain") and not self.model.sinks
        has_no_window = SLIDING not in self.model.config.layer_kinds
        return is_plain and has_no_window and isinstance(retriever, Native) and not retriever.is_packed

    def prepare(self, entry: BatchEntry) -> None:
        """Make the sequence's next decode step ready to run, capturing or compiling it if need be."""
        with self._backend.lock:
            self.reserve(entry.sequence, entry.sequence.computed + 1, entry.retriever)
            self._prepare([entry])

    def _prepare(self, entries: list[BatchEntry]) -> "CapturedStep | CompiledStep | None":
        """The step for one token of each entry, or None if it must go layer by layer."""
        retriever = entries[0].retriever
        if any(entry.retriever is not retriever or not entry.sequence.slot.recurrent.is_set for entry in entries):
            return None
        if not self.captures(retriever, len(entries)) and not (len(entries) == 1 and self.compiles(retriever)):
            return None
        version = retriever.layout_version + self.model.offload.version  # both only grow
        if retriever not in self._prepared or self._prepared[retriever].layout_version != version:
            self._prepared[retriever] = _Prepared(version, {})
        steps = self._prepared[retriever].steps
        size = tuple((entry.sequence.capacity, entry.watch) for entry in entries)
        try:
            steps[size] = steps.pop(size) if size in steps else self._build(entries, next(iter(steps.values()), None))
        except CannotCapture:
            self._most_captured = len(entries) - 1
            return None
        if len(steps) > _KEPT_STEPS:
            del steps[next(iter(steps))]
        return steps[size]

    def _build(self, entries: list[BatchEntry], other: object) -> "CapturedStep | CompiledStep":
        retriever = entries[0].retriever
        if self.captures(retriever):
            unobserved = [entry._replace(observe=None) for entry in entries]
            return CapturedStep(unobserved, other if isinstance(other, CapturedStep) else None)
        from kvtui.engine.compiled_step import CompiledStep  # CUDA never waits for numba

        assert isinstance(retriever, Native)
        return CompiledStep(self.model, retriever)
