"""A sequence that knows its turns, so that it can become any branch of a chat, with the very K and V that it had."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from kvtui.engine.batch import Batch, BatchEntry
from kvtui.engine.boundary import Boundary
from kvtui.engine.decode import step_alone
from kvtui.engine.drafts.drafter import Drafter, most_drafts
from kvtui.engine.drafts.mtp import MtpWindow
from kvtui.engine.layer_caches import Observer, State
from kvtui.engine.loaded_context import LoadedContext
from kvtui.engine.prefix import Prefix
from kvtui.engine.report import StepMaker
from kvtui.engine.sequence import Sequence, Snapshot
from kvtui.errors import KvtuiError
from kvtui.job import Job
from kvtui.kv.store import BlockStore, TurnPart
from kvtui.messages import Settings
from kvtui.messages.computation import Computation, Run
from kvtui.retrieval.contract import Retriever
from kvtui.retrieval.registry import parse_spec


class HeldTurn(NamedTuple):
    before: Snapshot
    computation: Computation

    @property
    def prompt(self) -> list[int]:
        """The part of it that was read through the retriever."""
        return self.computation.prompt[self.computation.prefilled :]

    @property
    def start(self) -> int:
        """The index, among the live tokens, of the one whose logits gave the answer's first token."""
        return self.before.length + len(self.prompt) - 1

    @property
    def tokens(self) -> list[int]:
        """Of the answer, with the one that ended it."""
        return self.computation.answer

    @property
    def live_tokens(self) -> list[int]:
        return self.computation.tokens[self.computation.prefilled :]

    @property
    def retrievers(self) -> list[str]:
        return self.computation.retrievers

    @property
    def after(self) -> Snapshot:
        own = self.computation
        return Snapshot(self.before.length + len(self.live_tokens), self.start + len(own.answer), own.seed, own.draws)

    def computed_with(self, settings: Settings) -> list[Settings]:
        """For each token that it computed. Its first step computed all that was pending."""
        each = [[run.retrieval.applied_to(settings)] * run.steps for run in self.computation.runs]
        return each[0][:1] * (self.start - self.before.computed) + list(itertools.chain(*each))


class ChatSequence:
    """Its live tokens are those that were prefilled exactly, up to `base`, and then those of `turns`."""

    def __init__(
        self, text: LoadedContext, saved: BlockStore | None = None, on_reset: Callable[[], None] = lambda: None
    ) -> None:
        self.text, self._saved, self._on_reset = text, saved, on_reset
        self._has_run: set[tuple[str, bool]] = set()  # retrievers, watched or not, whose kernels are loaded
        self._begin(text, Boundary(), [])

    def _begin(self, cache: LoadedContext, boundary: Boundary, exact: list[int]) -> None:
        self.cache, self.boundary, self._exact = cache, boundary, exact
        self.steps, self.sequence, self.base = StepMaker(cache), cache.new_sequence(), Snapshot()
        self.turns: list[HeldTurn] = []
        self._mtp_window = MtpWindow()
        self.computed_with: list[Settings] = []  # for each live token after `base`, so that it can be repeated

    def begins_with(self, boundary: Boundary, tokens: list[int]) -> bool:
        return (self.boundary, self._exact) == (boundary, tokens[: boundary.exact])

    def start_from(self, cache: LoadedContext, boundary: Boundary, prefix: Prefix, retriever: Retriever) -> None:
        """Follow this context. The prefix's tokens after it become the first live tokens."""
        self._begin(cache, boundary, prefix.tokens[prefix.length - boundary.exact : prefix.length].tolist())
        sequence, live = self.sequence, prefix.tokens[cache.context.length : prefix.length].tolist()
        try:
            cache.runner.reserve(sequence, len(live) + 1, retriever)
            for layer in range(len(cache.model.shape.layers)):
                prefix.copy_rows(layer, sequence.start, prefix.length, sequence.kv(layer, len(live)))
            sequence.adopt(live, prefix.state)
        except BaseException:
            self._begin(self.text, Boundary(), [])
            raise
        self.base = sequence.snapshot()

    def reset(self) -> None:
        if self.boundary == Boundary():
            self._forget_turns()
        else:
            self.cache.pool.drop_all()
            self._begin(self.text, Boundary(), [])
        self._on_reset()

    @property
    def last(self) -> HeldTurn | None:
        return self.turns[-1] if self.turns else None

    def reader(self, settings: Settings) -> LoadedContext:
        """The context that these settings can read. tailM and the indexes are built for the text alone."""
        return self.text if parse_spec(settings.retriever).needs_fixed_text else self.cache

    def entry(self, settings: Settings, watching: bool, job: Job) -> BatchEntry:
        watched = watching or settings.record is not None or settings.record_indices
        watched = watched and self.cache.context.length > 0  # a prompt of one token leaves no keys to pick
        watch = self.text.watch_options(settings.n_retrieved, settings.record_indices) if watched else None
        hidden = self.cache.runner.speculation.uses_mtp(settings)
        return BatchEntry(
            self.sequence, self.cache.pool.get(self.cache.usable(settings), job), job, watch, hidden=hidden
        )

    def new_drafter(self) -> Drafter:
        """For the next answer."""
        cache = self.cache
        return Drafter(
            cache.runner.speculation, self.sequence, lambda: cache.lookup_index, self._mtp_window, cache.text.ids
        )

    def is_first_use(self, entry: BatchEntry) -> bool:
        kernels = str(entry.retriever.spec), entry.watch is not None
        is_first = kernels not in self._has_run
        self._has_run.add(kernels)
        return is_first

    def make_ready(self, settings: Settings, watching: bool, job: Job) -> None:
        """Fails now if a step could not run with these settings."""
        chat = self if self.reader(settings) is self.cache else ChatSequence(self.text)
        chat.cache.runner.prepare(chat.entry(settings, watching, job))

    def warm_up(self, settings: Settings, watching: bool, job: Job, trial: bool = True) -> None:
        """Compile and capture now, so that the first answer does not wait for it. A `trial` also runs some steps."""
        chat = self if self.reader(settings) is self.cache else ChatSequence(self.text)
        entry = chat.entry(settings, watching, job)
        job.progress("open", "Preparing the kernels (compiled once, on the first run)")
        chat.cache.runner.prepare(entry, every_size=True)
        if not trial:
            return
        with chat.sequence.trial():
            chat.sequence.tokens += [0] * 8
            for _ in ("a prompt", "one token"):
                step_alone(chat.cache.runner, entry)
            chat._warm_up_drafts(settings, entry)

    def _warm_up_drafts(self, settings: Settings, entry: BatchEntry) -> None:
        runner, sequence = self.cache.runner, self.sequence
        most = min(most_drafts(settings), runner.pass_tokens(entry.retriever) - 1)
        if not most:
            return
        sizes = sorted({min(size, most) for size in ((1, 3, 7, 15) if runner.speculation.has_graphs else (3,))})
        for drafts in sizes:
            sequence.tokens += [0] * drafts
            runner.run(Batch([entry._replace(keep=1 + drafts)]))
            sequence.reject(drafts)
            sequence.tokens.append(0)
        if entry.hidden:
            runner.speculation.mtp.warm_up(self.cache.text.ids, runner.speculation.mtp_sizes(sizes[-1]))
        if settings.draft != "mtp":
            self.cache.lookup_index.find(sequence.tokens)

    def note_computed(self, settings: Settings) -> None:
        """After a step with these settings."""
        self.computed_with += [settings] * (self.sequence.computed - self.base.computed - len(self.computed_with))

    def add_turn(self, before: Snapshot, computation: Computation) -> None:
        turn = HeldTurn(before, computation)
        self.sequence.trim(turn.after.length)  # the template opens the next turn with its own end token
        self.turns.append(turn)

    def rewind(self, snapshot: Snapshot) -> None:
        self.sequence.rewind(snapshot)
        del self.computed_with[self.sequence.computed - self.base.computed :]

    def _forget_turns(self) -> None:
        self.rewind(self.base)
        self.turns = []

    def save_last(self) -> None:
        """So that `hold` need not compute it again."""
        if self._saved and (turn := self.last):
            self._saved.put_turn(turn.computation.id, "kv", self.sequence.rows(turn.before.computed))
            self._saved.put_turn(turn.computation.id, "state", self.sequence.kept_state(self.sequence.computed) or {})

    def hold(self, wanted: list[Computation], settings: Settings, job: Job) -> None:
        """Become these turns after `base`: from memory, from files, or by repeating their steps."""
        turns, settings = list[HeldTurn](), self.cache.usable(settings)
        for computation in wanted:
            turns.append(HeldTurn(turns[-1].after if turns else self.base, computation))
        same = (mine.computation.id == other.id for mine, other in zip(self.turns, wanted, strict=False))
        shared = len(list(itertools.takewhile(bool, same)))
        if not shared == len(turns) == len(self.turns):
            self._restore(turns, shared, settings, job)
        for turn in turns[len(self.turns) :]:
            self._repeat(turn, turns[-1].after.computed, settings, job)
            self.save_last()

    def _restore(self, turns: list[HeldTurn], shared: int, settings: Settings, job: Job) -> None:
        """As many of the first turns as need no computing."""
        rows: list[State] = []
        for turn in turns[shared:]:
            job.progress("open", "Loading the earlier turns", len(rows), len(turns) - shared, "turns")
            if (found := self._read(turn, "kv")) is None:
                break
            rows.append(found)
        for count in range(shared + len(rows), 0, -1):
            last, sequence = turns[count - 1], self.sequence
            state = sequence.kept_state(last.after.computed) if count <= shared or not sequence.has_state else None
            if state is None and (state := self._read(last, "state")) is None:
                continue
            kept = min(count, shared)
            self.cache.runner.reserve(sequence, last.after.length, self.cache.pool.get(settings, job))
            tokens = sequence.tokens[: self.base.length] + [t for turn in turns[:count] for t in turn.live_tokens]
            computed = (turns[kept - 1].after if kept else self.base).computed
            sequence.splice(computed, rows[: count - kept], state, tokens, last.after)
            self.turns = turns[:count]
            self.computed_with = [each for turn in self.turns for each in turn.computed_with(settings)]
            return
        self._forget_turns()

    def _read(self, turn: HeldTurn, kind: TurnPart) -> State | None:
        return self._saved.get_turn(turn.computation.id, kind) if self._saved else None

    def _repeat(self, turn: HeldTurn, total: int, settings: Settings, job: Job) -> None:
        """In decode passes, with the retrievers that it had: in chunks, rounding would differ, and a pick with it."""
        sequence, own, before = self.sequence, turn.computation, self.sequence.snapshot()
        sequence.tokens += turn.prompt
        tokens, runner = iter(own.answer), self.cache.runner
        try:
            for run in own.runs:
                then = self._as_in(run, settings, job)
                retriever, steps = self.cache.pool.get(then, job), list(itertools.islice(tokens, run.steps))
                watch = self.text.watch_options(then.n_retrieved) if run.watched else None
                for start in range(0, len(steps), width := runner.pass_tokens(retriever)):
                    job.progress("open", "Computing the earlier turns again", sequence.computed, total, "tokens")
                    *drafts, last = steps[start : start + width]
                    sequence.tokens += drafts
                    runner.run(Batch([BatchEntry(sequence, retriever, job, watch, keep=1 + len(drafts))]))
                    sequence.reject(0)
                    sequence.tokens.append(last)
                    self.note_computed(then)
        except BaseException:
            self.rewind(before)
            raise
        sequence.reseed(own.seed, own.draws)
        self.add_turn(before, own)

    def _as_in(self, run: Run, settings: Settings, job: Job) -> Settings:
        try:
            self.cache.pool.get(then := run.retrieval.applied_to(settings), job)
        except KvtuiError as error:
            job.notice(
                f"An earlier answer came from {run.retrieval.retriever}, which cannot run now. {error} "
                f"It is computed again with {settings.retriever}, so what follows may differ a little.",
                warning=True,
            )
            return settings
        return then

    def fork_at(self, count: int) -> Sequence:
        """A copy of the first live tokens, which include those up to `base`. Some may have to be computed again."""
        sequence = self.sequence.fork() if count else self.cache.new_sequence()
        sequence.trim(count)
        return sequence

    def settings_at(self, index: int) -> Settings:
        """Those that this live token was computed with."""
        return self.computed_with[index - self.base.computed]

    def replay(
        self, sequence: Sequence, stop: int, job: Job, observe: Observer | None = None, every_token: bool = True
    ) -> Iterator[Tensor]:
        """Compute the live tokens up to `stop` in a fork, with the retrievers used here. Yields logits."""
        sequence.trim(sequence.computed)
        for settings, run in itertools.groupby(map(self.settings_at, range(sequence.computed, stop))):
            ids = self.sequence.tokens[sequence.computed :][: len(list(run))]
            retriever = self.cache.pool.get(settings, job)
            yield from self.cache.runner.score(sequence, ids, retriever, job, observe, every_token)
