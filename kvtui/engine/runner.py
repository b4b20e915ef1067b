"""The model runner: it owns the sequences' memory and the captured steps, and runs each batch's forward pass."""

import itertools
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from kvtui.backends.digest import UNKNOWN
from kvtui.backends.kv import KV
from kvtui.backends.pass_table import PASS_TOKENS, PassTable
from kvtui.engine import decode_pass
from kvtui.engine.batch import Batch, BatchEntry, StepOutput
from kvtui.engine.cache_pool import CachePool
from kvtui.engine.captured_step import CannotCapture, CapturedStep
from kvtui.engine.decode_pass import Part, PassOutput
from kvtui.engine.drafts.drafter import Speculation
from kvtui.engine.error_bar import ErrorBars
from kvtui.engine.layer_caches import Observer, State
from kvtui.engine.sequence import Sequence
from kvtui.engine.watching import Watcher, WatchOptions
from kvtui.job import Job
from kvtui.model.config import SLIDING
from kvtui.model.hook import final_states, run_model
from kvtui.model.loading.loader import Model
from kvtui.retrieval.contract import AttendContext, Retriever
from kvtui.retrieval.native import Native

if TYPE_CHECKING:
    from kvtui.engine.compiled_step import CompiledStep

GRAPH_SIZES = (1, 2, 4, 8, 16)  # tokens. A pass is padded to the next
SCORED_AT_ONCE = 64  # bounds the logits held, and is few enough for the decode kernels
_KEPT_STEPS = 16  # for each retriever: every size, watched in two ways or not at all


class _Prepared(NamedTuple):
    """The captured or compiled steps of one retriever, the least recently used first."""

    layout_version: int
    steps: "dict[tuple[int, WatchOptions | None], CapturedStep | CompiledStep]"


class _Piece(NamedTuple):
    """Some of an entry's pending tokens, of which the last `kept` get logits."""

    entry: int
    tokens: int
    kept: int


@dataclass(slots=True)
class _Pass:
    retriever: Retriever
    watch: WatchOptions | None
    observe: Observer | None
    room: int  # for more tokens
    pieces: list[_Piece] = field(default_factory=list)

    def takes(self, entry: BatchEntry, tokens: int) -> bool:
        is_alike = entry.retriever is self.retriever and (not self.watch or entry.watch in (None, self.watch))
        return tokens <= self.room and is_alike and not (self.observe or entry.observe)


def _cut(pending: int, keep: int, width: int) -> list[tuple[int, int]]:
    """Split pending tokens into pieces of (tokens, kept). The last piece is the longest, so it holds all the drafts."""
    if width == 1:
        return [(1, 1)] * pending
    counts = [(pending - 1) % width + 1] + [width] * ((pending - 1) // width)
    return [(count, 0) for count in counts[:-1]] + [(counts[-1], keep)]


def _cat(parts: Iterable[Tensor | None]) -> Tensor | None:
    """Concatenate on the first part's device, without a sync: the last pass may still be writing its part to RAM."""
    given = [part for part in parts if part is not None]
    return torch.cat([part.to(given[0].device, non_blocking=True) for part in given]) if given else None


def _joined(parts: list[StepOutput]) -> StepOutput:
    if len(parts) == 1:
        return parts[0]
    hidden, kept = _cat(part.hidden for part in parts), [part for part in parts if len(part.kept_logits)]
    if len(kept) == 1:
        return kept[0]._replace(hidden=hidden)
    logits, watched, picks, _, bars = zip(*kept, strict=True)
    return StepOutput(
        torch.cat(logits), [digest for each in watched for digest in each], _cat(picks), hidden, _cat(bars)
    )


def _share_of(output: PassOutput, entry: BatchEntry, end: int, piece: _Piece) -> StepOutput:
    logits, hidden, bars, digests, picks = output
    kept = slice(end - piece.kept, end)
    hidden = hidden[end - piece.tokens : end] if entry.hidden and hidden is not None else None
    bars = None if bars is None else bars[kept]
    if not (entry.watch and digests) or picks is None:
        return StepOutput(logits[kept], [], None, hidden, bars)
    watched = [[each[token] for each in digests] for token in range(kept.start, end)]
    return StepOutput(logits[kept], watched, picks[kept], hidden, bars)


def _forward_chunk(
    sequence: Sequence, count: int, context: AttendContext, observe: Observer | None, keep: int, job: Job | None
) -> Tensor:
    """Run a chunk of a prefill or of a long prompt, and return the logits [keep, vocabulary] of its last tokens.

    The caller reserves room in the slot first, and advances the sequence afterwards.
    """
    model, slot, live = sequence.model, sequence.slot, sequence.computed
    position = sequence.start + live

    def attend(module: Any, query: Tensor, keys: Tensor, values: Tensor, options: dict[str, Any]) -> Tensor:
        if job:
            job.check()
        scale, cache = float(options.get("scaling") or query.shape[-1] ** -0.5), slot.attention[module.layer_idx]
        return cache.attend(query, KV(keys, values), scale, live, position, context, observe)

    slot.commit()
    ids = torch.tensor(sequence.tokens[live : live + count], device=model.device)
    positions = torch.arange(position, position + count, device=model.device)
    return run_model(model.module, ids, positions, slot.recurrent.cache, keep, kvtui_attend=attend)


class ModelRunner:
    def __init__(self, model: Model) -> None:
        self.model, self._backend, self._pool = model, model.backend, CachePool(model)
        self.speculation = Speculation(model)
        self._prepared = weakref.WeakKeyDictionary[Retriever, _Prepared]()
        self._can_capture = self._backend.graphs is not None
        self._is_invariant: bool = getattr(model.module, "kvtui_invariant", False)

    def new_sequence(self, start: int = 0, state: State | None = None, fingerprint: str = "") -> Sequence:
        """A sequence after a context of `start` tokens, which left the layers in `state`. Dropping it frees it."""
        return Sequence(self._pool, start, state, fingerprint)

    def pass_tokens(self, retriever: Retriever) -> int:
        """How many tokens share a pass: 1 where sharing would change their rounding. The results are the same."""
        return PASS_TOKENS if self._is_invariant and retriever.is_invariant else 1

    def run(self, batch: Batch) -> list[StepOutput]:
        """Compute each entry's pending tokens, in as few passes as hold them. After a failure, rewind the sequences."""
        entries, found = batch.entries, list[list[StepOutput]]()
        with self._backend.lock, self.model.offload.one_pass():
            for entry in entries:
                if not 1 <= entry.keep <= (most := min(entry.sequence.pending, PASS_TOKENS)):
                    raise ValueError(f"Logits are wanted for {entry.keep} tokens, and can be given for 1 to {most}.")
                self.reserve(entry.sequence, len(entry.sequence.tokens), entry.retriever)
                entry.sequence.expect_drafts(entry.keep - 1)
                if entry.sequence.pending > entry.keep:
                    entry.sequence.mark_prompt(len(entry.sequence.tokens) - entry.keep + 1)
            for entry in entries:
                found.append([] if self._is_short(entry) else [self._read_prompt(entry)])
            passes = self._plan(entries)
            for each in passes:
                self._run_pass(each, entries, found, lasting=each is not passes[-1])
            return [_joined(parts) for parts in found]

    def _is_short(self, entry: BatchEntry) -> bool:
        """Whether its prompt goes through decode passes. That changes the rounding, so the batch must not decide it."""
        prompt, retriever = entry.sequence.pending - entry.keep + 1, entry.retriever
        if not entry.sequence.slot.recurrent.is_set:
            return False
        if prompt <= (width := self.pass_tokens(retriever)):
            return True
        return width > 1 and self.captures(retriever) and prompt <= retriever.short_prompt

    def _read_prompt(self, entry: BatchEntry) -> StepOutput:
        """Compute an entry's pending tokens in chunks, except for its drafts."""
        sequence, retriever, job = entry[:3]
        end, chunk = len(sequence.tokens) - entry.keep + 1, retriever.prompt_chunk
        with job.running(), final_states(self.model.module, entry.hidden) as hidden:
            while end - sequence.computed > chunk:
                sequence.locate(retriever)
                self.forward(sequence, chunk, retriever.attend, entry.observe, job=job)
            sequence.locate(retriever)
            watcher = entry.watch and Watcher(sequence, retriever, entry.watch)
            attend, bars = (watcher or retriever).attend, ErrorBars(1, watcher or entry.observe)
            logits = self.forward(sequence, end - sequence.computed, attend, bars, job=job)
        output = StepOutput(logits, [], None, _cat(hidden), bars.result())
        if not watcher:
            return output
        attended, newest = watcher.attended(), torch.tensor([sequence.start + end - 1], device=self.model.device)
        picks = attended.picks.positions[None]
        watched = watcher.digest(attended, torch.full_like(picks, UNKNOWN), newest)
        return output._replace(watched=[[each[0] for each in watched]], picks=picks)

    def _plan(self, entries: list[BatchEntry]) -> list[_Pass]:
        """Pack the entries into passes, first fit, keeping each entry's pieces in order."""
        passes: list[_Pass] = []
        for index, entry in enumerate(entries):
            pending, width, at = entry.sequence.pending, self.pass_tokens(entry.retriever), 0
            for tokens, kept in _cut(pending, min(entry.keep, pending), width) if pending else ():
                while at < len(passes) and not passes[at].takes(entry, tokens):
                    at += 1
                if at == len(passes):
                    passes.append(_Pass(entry.retriever, None, entry.observe, width))
                chosen, at = passes[at], at + 1
                chosen.watch, chosen.room = chosen.watch or entry.watch, chosen.room - tokens
                chosen.pieces.append(_Piece(index, tokens, kept))
        return passes

    def _run_pass(self, plan: _Pass, entries: list[BatchEntry], found: list[list[StepOutput]], lasting: bool) -> None:
        parts = [self._part(entries[piece.entry], piece, found[piece.entry]) for piece in plan.pieces]
        size = sum(part.tokens for part in parts)
        parts[0].sequence.locate(plan.retriever)  # one that needs this gets one token a pass
        with entries[plan.pieces[0].entry].job.running():
            step = None if plan.observe else self._prepare(parts[0].sequence, plan.retriever, size, plan.watch)
            if step:
                output = step.run(parts, plan.watch, lasting)
            elif plan.watch:
                output = decode_pass.forward_watched(parts, self._table(parts), plan.retriever, plan.watch)
            else:
                attend = plan.retriever.attend if plan.observe else plan.retriever.attend_only
                output = decode_pass.forward(parts, self._table(parts), attend, plan.observe)
        for piece, part, end in zip(plan.pieces, parts, itertools.accumulate(p.tokens for p in parts), strict=True):
            part.sequence.advance(part.tokens, part.drafts)
            found[piece.entry].append(_share_of(output, entries[piece.entry], end, piece))

    def _part(self, entry: BatchEntry, piece: _Piece, earlier: list[StepOutput]) -> Part:
        sequence = entry.sequence
        if not piece.kept:
            entry.job.check()  # only in a prompt: a stop in mid-answer keeps the token
            return Part(sequence, piece.tokens, hidden=entry.hidden)
        if sequence.pending < entry.keep:  # this piece holds only drafts
            sequence.keep_state()
            previous = None if earlier[-1].picks is None else earlier[-1].picks[-1]
        else:
            previous = None if earlier or piece.tokens > piece.kept else sequence.last_picks
        if piece.kept > 1:
            sequence.slot.reserve_logs()
        return Part(sequence, piece.tokens, piece.kept - 1, previous, entry.hidden, entry.drafts)

    def _table(self, parts: list[Part]) -> PassTable:
        packed = decode_pass.pack(parts, sum(part.tokens for part in parts)).to(self.model.device)
        return PassTable.unpack(decode_pass.write_late_drafts(parts, packed))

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
        while count := min(sequence.pending, SCORED_AT_ONCE):
            sequence.locate(retriever)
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
            if count == 1 and sequence.slot.recurrent.is_set:
                parts = [Part(sequence)]
                logits = decode_pass.forward(parts, self._table(parts), context, observe).logits
            else:
                logits = _forward_chunk(sequence, count, context, observe, keep, job)
            sequence.advance(count)
            return logits

    def reserve(self, sequence: Sequence, tokens: int, retriever: Retriever | None = None) -> None:
        """Size the slot for this many live tokens. The retriever shrinks first, so its arena is never exceeded."""
        capacity = max(self._backend.live_capacity(tokens), sequence.capacity if sequence.computed else 0)
        if capacity < sequence.capacity:
            sequence.slot.resize(capacity, sequence.computed)
        if retriever:  # for the longest sequence, so that those which take turns do not move the arena's split
            retriever.make_room(max(capacity, self._pool.largest_capacity(sequence.fingerprint)))
        if capacity > sequence.capacity:
            sequence.slot.resize(capacity, sequence.computed)

    def captures(self, retriever: Retriever) -> bool:
        return self._can_capture and retriever.info.capturable

    def compiles(self, retriever: Retriever) -> bool:
        """Whether a step is one compiled call, as it can be on a CPU."""
        is_plain = hasattr(self.model.module, "kvtui_plain") and not self.model.sinks
        has_no_window = SLIDING not in self.model.config.layer_kinds
        return is_plain and has_no_window and isinstance(retriever, Native) and not retriever.is_packed

    def prepare(self, entry: BatchEntry, every_size: bool = False) -> None:
        """Make the sequence's next decode pass ready to run, or one of `every_size`, by capturing or compiling it."""
        sequence, retriever = entry[:2]
        with self._backend.lock:
            self.reserve(sequence, sequence.computed + 1, retriever)
            # The largest comes first, so that the others fit in its memory.
            for size in reversed(GRAPH_SIZES) if every_size else [entry.keep]:
                if sequence.slot.recurrent.is_set:
                    self._prepare(sequence, retriever, min(size, self.pass_tokens(retriever)), entry.watch)

    def _prepare(
        self, sequence: Sequence, retriever: Retriever, tokens: int, watch: WatchOptions | None
    ) -> "CapturedStep | CompiledStep | None":
        """The step for so many tokens, or None if they must go layer by layer."""
        if self.captures(retriever):
            key = 1 << (tokens - 1).bit_length(), watch
        elif self.compiles(retriever):
            key = PASS_TOKENS, None  # one serves all
        else:
            return None
        prepared = self._prepared.get(retriever)
        version = retriever.layout_version + self.model.offload.version  # both only grow
        if prepared is None or prepared.layout_version != version:
            prepared = self._prepared[retriever] = _Prepared(version, {})
        steps = prepared.steps
        try:
            step = steps.pop(key, None) or self._build(sequence, retriever, *key, next(iter(steps.values()), None))
        except CannotCapture:
            self._can_capture = False
            return None
        steps[key] = step
        if len(steps) > _KEPT_STEPS:
            del steps[next(iter(steps))]
        return step

    def _build(
        self, sequence: Sequence, retriever: Retriever, size: int, watch: WatchOptions | None, other: object
    ) -> "CapturedStep | CompiledStep":
        if self.captures(retriever):
            return CapturedStep(sequence, retriever, size, watch, other if isinstance(other, CapturedStep) else None)
        from kvtui.engine.compiled_step import CompiledStep  # CUDA never waits for numba

        assert isinstance(retriever, Native)
        return CompiledStep(self.model, retriever)
