"""The model and its captured graphs. A runner steps any sequence, and keeps nothing that belongs to one."""

import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from kvtui.backends.digest import UNKNOWN
from kvtui.backends.kv import KV
from kvtui.backends.memory import CannotPin
from kvtui.backends.partial import Partial
from kvtui.engine.batch import Batch, BatchEntry, StepOutput
from kvtui.engine.layer_caches import Observer, State
from kvtui.engine.sequence import Sequence
from kvtui.engine.watching import Watcher, WatchOptions
from kvtui.job import Job
from kvtui.model.config import SLIDING
from kvtui.model.hook import run_model
from kvtui.model.loading.loader import Model
from kvtui.retrieval.contract import AttendContext, Retriever
from kvtui.retrieval.native import Native

if TYPE_CHECKING:
    from kvtui.engine.compiled_step import CompiledStep

_SCORED_AT_ONCE = 64  # bounds the logits held, and is few enough for the decode kernels


class _Graph(NamedTuple):
    replay: Callable[[], object]
    captured_for: tuple[WatchOptions | None, int]  # and the retriever's layout
    token: Tensor  # the inputs
    last_picks: Tensor | None
    output: StepOutput  # `watched` is pinned, and the graph's last nodes copy into it


class ModelRunner:
    def __init__(self, model: Model) -> None:
        self.model, self._backend = model, model.backend
        # A graph holds the addresses of one sequence's caches and one retriever's tensors, and goes with either.
        self._graphs: weakref.WeakKeyDictionary[Sequence, weakref.WeakKeyDictionary[Retriever, _Graph | CompiledStep]]
        self._graphs = weakref.WeakKeyDictionary()
        self._can_capture = self._backend.graphs is not None

    def new_sequence(self, start: int = 0, state: State | None = None, fingerprint: str = "") -> Sequence:
        """A sequence after a context of `start` tokens, which left the layers in `state`. Dropping it frees it."""
        return Sequence(self.model, start, state, fingerprint)

    def run(self, batch: Batch) -> list[StepOutput]:
        """Compute each entry's pending tokens. After a failure, rewind the sequences."""
        with self._backend.lock:
            return [self._step(entry) for entry in batch.entries]

    def _step(self, entry: BatchEntry) -> StepOutput:
        with entry.job.running():
            return self._read_prompt(entry) if entry.sequence.pending > 1 else self._next_token(entry)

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
            yield self.forward(sequence, count, _stoppable(retriever.attend, job), observe, count if every_token else 1)

    def forward(
        self, sequence: Sequence, count: int, context: AttendContext, observe: Observer | None = None, keep: int = 1
    ) -> Tensor:
        """Compute the next `count` pending tokens. Gives the logits [keep, vocabulary] of the last ones."""
        with self._backend.lock:
            if sequence.computed + count > sequence.capacity:
                self._resize(sequence, self._backend.live_capacity(sequence.computed + count))
            return self._forward(sequence, self._next_ids(sequence, count), context, observe, keep)

    def _forward(
        self, sequence: Sequence, ids: Tensor, context: AttendContext, observe: Observer | None, keep: int = 1
    ) -> Tensor:
        at = sequence.cursor
        positions = at.position_on_device
        if len(ids) > 1:
            positions = positions + torch.arange(len(ids), device=ids.device)

        def attend(module: Any, query: Tensor, keys: Tensor, values: Tensor, options: dict[str, Any]) -> Tensor:
            scale = float(options.get("scaling") or query.shape[-1] ** -0.5)
            return sequence.attention[module.layer_idx].attend(query, KV(keys, values), scale, at, context, observe)

        logits = run_model(self.model.module, ids, positions, sequence.recurrent.cache, keep, kvtui_attend=attend)
        sequence.advance(len(ids))
        return logits

    def _next_token(self, entry: BatchEntry) -> StepOutput:
        sequence, prepared = entry.sequence, self.prepare(entry)
        if isinstance(prepared, _Graph):
            return self._replay(sequence, prepared)
        if prepared and not entry.observe:
            return StepOutput(*prepared.run(sequence))
        return self._run(sequence, self._next_ids(sequence, 1), entry, sequence.last_picks)

    def _next_ids(self, sequence: Sequence, count: int) -> Tensor:
        return torch.tensor(sequence.tokens[sequence.computed : sequence.computed + count], device=self.model.device)

    def _read_prompt(self, entry: BatchEntry) -> StepOutput:
        sequence, retriever, job = entry[:3]
        self.reserve(sequence, len(sequence.tokens), retriever)
        while sequence.pending > retriever.prompt_chunk:
            self.forward(sequence, retriever.prompt_chunk, _stoppable(retriever.attend, job), entry.observe)
        return self._run(sequence, self._next_ids(sequence, sequence.pending), entry, None, job)

    def _run(
        self, sequence: Sequence, ids: Tensor, entry: BatchEntry, last_picks: Tensor | None, job: Job | None = None
    ) -> StepOutput:
        """The pass whose logits are sampled. For one token, this is what a graph holds."""
        watcher = entry.watch and Watcher(sequence, entry.retriever, entry.watch)
        attend = (watcher or entry.retriever).attend
        logits = self._forward(sequence, ids, _stoppable(attend, job) if job else attend, watcher or entry.observe)
        return StepOutput(logits[-1], *watcher.digest(last_picks)) if watcher else StepOutput(logits[-1], [], None)

    def reserve(self, sequence: Sequence, tokens: int, retriever: Retriever | None = None) -> None:
        """Room for this many live tokens. The retriever gives way first, so that its arena is never exceeded."""
        capacity = max(self._backend.live_capacity(tokens), sequence.capacity if sequence.computed else 0)
        if capacity < sequence.capacity:
            self._resize(sequence, capacity)
        # For the longest sequence, so that those which take turns do not move the arena's split to and fro.
        self._graphs.setdefault(sequence, weakref.WeakKeyDictionary())
        if retriever:
            retriever.make_room(
                max(capacity, *(other.capacity for other in self._graphs if other.fingerprint == sequence.fingerprint))
            )
        if capacity > sequence.capacity:
            self._resize(sequence, capacity)

    def _resize(self, sequence: Sequence, capacity: int) -> None:
        self._graphs[sequence] = weakref.WeakKeyDictionary()
        sequence.resize(capacity)

    def captures(self, retriever: Retriever) -> bool:
        return self._can_capture and retriever.info.capturable

    def compiles(self, retriever: Retriever) -> bool:
        """Whether a step is one compiled call, as it can be on a CPU."""
        is_plain = hasattr(self.model.module, "kvtui_plain") and not self.model.sinks
        has_no_window = SLIDING not in self.model.config.layer_kinds
        return is_plain and has_no_window and isinstance(retriever, Native) and not retriever.is_packed

    def prepare(self, entry: BatchEntry) -> "_Graph | CompiledStep | None":
        """Make the sequence's next step ready to run, capturing or compiling it if need be."""
        sequence, retriever = entry[:2]
        with self._backend.lock:
            self.reserve(sequence, sequence.computed + 1, retriever)
            if not self.captures(retriever) and not self.compiles(retriever):
                return None
            graphs, wanted = self._graphs[sequence], (entry.watch, retriever.layout_version)
            if retriever not in graphs or graphs[retriever].captured_for != wanted:
                graphs.pop(retriever, None)
                make = self._compile if self.compiles(retriever) else self._capture
                if graph := make(sequence, entry._replace(observe=None)):
                    graphs[retriever] = graph
            return graphs.get(retriever)

    def _compile(self, sequence: Sequence, entry: BatchEntry) -> "CompiledStep":
        from kvtui.engine.compiled_step import CompiledStep  # CUDA never waits for numba

        assert isinstance(entry.retriever, Native)
        return CompiledStep(sequence, entry.retriever, entry.watch)

    def _capture(self, sequence: Sequence, entry: BatchEntry) -> _Graph | None:
        graphs, token = self._backend.graphs, torch.zeros(1, dtype=torch.int64, device=self.model.device)
        assert graphs is not None
        if pin := getattr(self.model.module.get_input_embeddings(), "pin", None):
            pin()  # only now, as the context's rows have first claim on pinned RAM
        with sequence.trial():
            like = self._run(sequence, token, entry, None)  # compiles the kernels
        with sequence.trial():
            self._can_capture = not graphs.waits_for_host(lambda: self._run(sequence, token, entry, None))
        if not self._can_capture:
            return None
        try:
            pinned = [self._backend.empty_in_ram(each.shape, each.dtype) for each in like.watched]
        except CannotPin:  # they are then fetched from the device, as in a step that is not captured
            pinned = [torch.empty_like(each) for each in like.watched]
        last_picks, outputs = None if like.picks is None else torch.full_like(like.picks, UNKNOWN), list[StepOutput]()

        def work() -> None:
            outputs.append(self._run(sequence, token, entry, last_picks))
            for target, source in zip(pinned, outputs[0].watched, strict=True):
                target.copy_(source, non_blocking=True)

        with sequence.trial():
            replay = graphs.capture(work)
        captured_for = entry.watch, entry.retriever.layout_version
        return _Graph(replay, captured_for, token, last_picks, outputs[0]._replace(watched=pinned))

    def _replay(self, sequence: Sequence, graph: _Graph) -> StepOutput:
        graph.token.fill_(sequence.tokens[-1])
        if graph.last_picks is not None:
            if sequence.last_picks is not None and sequence.last_picks.shape == graph.last_picks.shape:
                graph.last_picks.copy_(sequence.last_picks)
            else:
                graph.last_picks.fill_(UNKNOWN)
        graph.replay()
        sequence.computed += 1  # the graph has advanced the count on the device
        return graph.output


def _stoppable(attend: AttendContext, job: Job) -> AttendContext:
    def checked(layer: int, query: Tensor) -> Partial:
        job.check()
        return attend(layer, query)

    return checked
