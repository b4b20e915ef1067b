"""The model and its captured graphs. A runner steps any sequence, and keeps nothing that belongs to one."""

import math
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch import Tensor

from kvtui.backends.digest import UNKNOWN
from kvtui.backends.kv import KV
from kvtui.backends.memory import CannotPin
from kvtui.backends.partial import Partial
from kvtui.engine.layer_caches import Observer
from kvtui.engine.sampler import sample
from kvtui.engine.sequence import Sequence
from kvtui.engine.watching import StepSummary, Watcher, WatchOptions, summarise
from kvtui.job import Job
from kvtui.model.config import SLIDING
from kvtui.model.hook import run_model
from kvtui.model.loading.loader import Model
from kvtui.retrieval.contract import AttendContext, Retriever
from kvtui.retrieval.native import Native

if TYPE_CHECKING:
    from kvtui.engine.compiled_step import CompiledStep

_SCORED_AT_ONCE = 64  # bounds the logits held, and is few enough for the decode kernels


class StepOptions(NamedTuple):
    """The options that may change between two tokens. Sampling settings are the sequence's own."""

    retriever: Retriever
    max_new_tokens: int = 1
    watch: WatchOptions | None = None
    observe: Observer | None = None  # not called in a step that is captured or watched
    steer: Callable[[Tensor], Tensor] | None = None  # sees the logits, and gives those to sample from


class Sampled(NamedTuple):
    token: int
    summary: StepSummary | None  # if someone watches; on the host, and good until the sequence's next step
    finish: Literal["end", "length", "window"] | None = None


class _Output(NamedTuple):
    logits: Tensor  # [vocabulary]
    watched: list[Tensor]  # for `summarise`
    picks: Tensor | None  # they stay on the device, to tell what is new at the next step


class _Graph(NamedTuple):
    replay: Callable[[], object]
    captured_for: tuple[WatchOptions | None, int]  # and the retriever's layout
    token: Tensor  # the inputs
    last_picks: Tensor | None
    output: _Output  # `watched` is pinned, and the graph's last nodes copy into it


class ModelRunner:
    def __init__(self, model: Model, text_start: int = 0, window: float = math.inf) -> None:
        """The context's text begins at `text_start`, and no answer goes past the position `window`."""
        self.model, self._backend, self._text_start, self._window = model, model.backend, text_start, window
        # A graph holds the addresses of one sequence's caches and one retriever's tensors, and goes with either.
        self._graphs: weakref.WeakKeyDictionary[Sequence, weakref.WeakKeyDictionary[Retriever, _Graph | CompiledStep]]
        self._graphs = weakref.WeakKeyDictionary()
        self._can_capture = self._backend.graphs is not None

    def generate(
        self, sequence: Sequence, options: Callable[[], StepOptions], end_tokens: Collection[int], job: Job
    ) -> Iterator[Sampled]:
        """The one generation loop. `options` is asked before every token. After a stop, the last has no `finish`."""
        sequence.answer_start, sequence.last_picks = len(sequence.tokens), None
        while True:
            now = options()
            sampled = self.step(sequence, now, job)
            if sampled.token in end_tokens:
                sampled = sampled._replace(finish="end")
            elif len(sequence.tokens) - sequence.answer_start >= now.max_new_tokens:
                sampled = sampled._replace(finish="length")
            elif sequence.start + len(sequence.tokens) >= self._window:
                sampled = sampled._replace(finish="window")
            del now  # a change of retriever may need its memory
            yield sampled
            if sampled.finish or job.stopped:
                sequence.last_picks = None
                return

    def step(self, sequence: Sequence, options: StepOptions, job: Job) -> Sampled:
        """Compute the pending tokens, and add the next one. After a failure, rewind the sequence."""
        with self._backend.lock:
            if sequence.pending > 1:
                output = self._read_prompt(sequence, options, job)
            else:
                output = self._next_token(sequence, options)
            answer = sequence.tokens[sequence.answer_start :]
            logits = options.steer(output.logits) if options.steer else output.logits
            token = sample(logits, sequence.sampling, answer, sequence.draw())
            summary = summarise(sequence, output.logits, token, output.watched) if options.watch else None
            sequence.tokens.append(int(token))
            sequence.last_picks = output.picks
        return Sampled(sequence.tokens[-1], summary)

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

    def _next_token(self, sequence: Sequence, options: StepOptions) -> _Output:
        prepared = self.prepare(sequence, options)
        if isinstance(prepared, _Graph):
            return self._replay(sequence, prepared)
        if prepared and not options.observe:
            return _Output(*prepared.run(sequence, self._text_start))
        return self._run(sequence, self._next_ids(sequence, 1), options, sequence.last_picks)

    def _next_ids(self, sequence: Sequence, count: int) -> Tensor:
        return torch.tensor(sequence.tokens[sequence.computed : sequence.computed + count], device=self.model.device)

    def _read_prompt(self, sequence: Sequence, options: StepOptions, job: Job) -> _Output:
        retriever = options.retriever
        self.reserve(sequence, len(sequence.tokens), retriever)
        while sequence.pending > retriever.prompt_chunk:
            self.forward(sequence, retriever.prompt_chunk, _stoppable(retriever.attend, job), options.observe)
        return self._run(sequence, self._next_ids(sequence, sequence.pending), options, None, job)

    def _run(
        self, sequence: Sequence, ids: Tensor, options: StepOptions, last_picks: Tensor | None, job: Job | None = None
    ) -> _Output:
        """The pass whose logits are sampled. For one token, this is what a graph holds."""
        watcher = options.watch and Watcher(sequence, options.retriever, options.watch, self._text_start)
        attend = (watcher or options.retriever).attend
        logits = self._forward(sequence, ids, _stoppable(attend, job) if job else attend, watcher or options.observe)
        return _Output(logits[-1], *watcher.digest(last_picks)) if watcher else _Output(logits[-1], [], None)

    def reserve(self, sequence: Sequence, tokens: int, retriever: Retriever) -> None:
        """Room for this many live tokens. The retriever gives way first, so that its arena is never exceeded."""
        capacity = max(self._backend.live_capacity(tokens), sequence.capacity if sequence.computed else 0)
        if capacity < sequence.capacity:
            self._resize(sequence, capacity)
        # For the longest sequence, so that those which take turns do not move the arena's split to and fro.
        self._graphs.setdefault(sequence, weakref.WeakKeyDictionary())
        retriever.make_room(max(capacity, *(other.capacity for other in self._graphs)))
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

    def prepare(self, sequence: Sequence, options: StepOptions) -> "_Graph | CompiledStep | None":
        """Make the sequence's next step ready to run, capturing or compiling it if need be."""
        retriever = options.retriever
        with self._backend.lock:
            self.reserve(sequence, sequence.computed + 1, retriever)
            if not self.captures(retriever) and not self.compiles(retriever):
                return None
            graphs, wanted = self._graphs[sequence], (options.watch, retriever.layout_version)
            if retriever not in graphs or graphs[retriever].captured_for != wanted:
                graphs.pop(retriever, None)
                make = self._compile if self.compiles(retriever) else self._capture
                if graph := make(sequence, options._replace(observe=None)):
                    graphs[retriever] = graph
            return graphs.get(retriever)

    def _compile(self, sequence: Sequence, options: StepOptions) -> "CompiledStep":
        from kvtui.engine.compiled_step import CompiledStep  # CUDA never waits for numba

        assert isinstance(options.retriever, Native)
        return CompiledStep(sequence, options.retriever, options.watch)

    def _capture(self, sequence: Sequence, options: StepOptions) -> _Graph | None:
        graphs, token = self._backend.graphs, torch.zeros(1, dtype=torch.int64, device=self.model.device)
        assert graphs is not None
        if pin := getattr(self.model.module.get_input_embeddings(), "pin", None):
            pin()  # only now, as the context's rows have first claim on pinned RAM
        with sequence.trial():
            like = self._run(sequence, token, options, None)  # compiles the kernels
        with sequence.trial():
            self._can_capture = not graphs.waits_for_host(lambda: self._run(sequence, token, options, None))
        if not self._can_capture:
            return None
        try:
            pinned = [self._backend.empty_in_ram(each.shape, each.dtype) for each in like.watched]
        except CannotPin:  # they are then fetched from the device, as in a step that is not captured
            pinned = [torch.empty_like(each) for each in like.watched]
        last_picks, outputs = None if like.picks is None else torch.full_like(like.picks, UNKNOWN), list[_Output]()

        def work() -> None:
            outputs.append(self._run(sequence, token, options, last_picks))
            for target, source in zip(pinned, outputs[0].watched, strict=True):
                target.copy_(source, non_blocking=True)

        with sequence.trial():
            replay = graphs.capture(work)
        captured_for = options.watch, options.retriever.layout_version
        return _Graph(replay, captured_for, token, last_picks, outputs[0]._replace(watched=pinned))

    def _replay(self, sequence: Sequence, graph: _Graph) -> _Output:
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
