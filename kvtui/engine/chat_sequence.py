"""A sequence as turns of a chat."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from kvtui.engine.layer_caches import Observer, State
from kvtui.engine.loaded_context import LoadedContext
from kvtui.engine.report import AnswerReport, Sources, StepMaker
from kvtui.engine.runner import StepOptions
from kvtui.engine.saved_states import Kind, SavedStates
from kvtui.engine.sequence import Sequence, Snapshot
from kvtui.engine.watching import WatchOptions
from kvtui.errors import KvtuiError
from kvtui.job import Job
from kvtui.messages import Finish, Progress, Settings
from kvtui.messages.computation import Computation, Run

# Asked before every token, so that a change takes effect between two: the settings, and whether anyone watches.
Current = Callable[[], tuple[Settings, bool]]
_LONG_PROMPT = 256  # tokens: reading more reports its progress


class Question(NamedTuple):
    id: str  # of its turn
    prompt: list[int]
    label: str  # for the progress of reading it


class Turn(NamedTuple):
    before: Snapshot
    computation: Computation

    @property
    def start(self) -> int:
        """The index, among the live tokens, of the one whose logits gave the answer's first token."""
        return self.before.length + len(self.computation.prompt) - 1

    @property
    def tokens(self) -> list[int]:
        """Of the answer, with the one that ended it."""
        return self.computation.answer

    @property
    def retrievers(self) -> list[str]:
        return self.computation.retrievers

    @property
    def after(self) -> Snapshot:
        own = self.computation
        return Snapshot(self.before.length + len(own.tokens), self.start + len(own.answer), own.seed, own.draws)

    def computed_with(self, settings: Settings) -> list[Settings]:
        """For each token that it computed. Its first step computed all that was pending."""
        each = [[run.retrieval.applied_to(settings)] * run.steps for run in self.computation.runs]
        return each[0][:1] * (self.start - self.before.computed) + list(itertools.chain(*each))


class ChatSequence:
    def __init__(
        self, cache: LoadedContext, saved: SavedStates | None = None, on_reset: Callable[[], None] = lambda: None
    ) -> None:
        self._cache, self._steps, self.sequence = cache, StepMaker(cache), cache.new_sequence()
        self._saved, self._on_reset = saved, on_reset
        self._has_run: set[tuple[str, bool]] = set()  # retrievers, watched or not, whose kernels are loaded
        self.turns: list[Turn] = []
        self.computed_with: list[Settings] = []  # for each live token, so that it can be computed again alike

    @property
    def last(self) -> Turn | None:
        return self.turns[-1] if self.turns else None

    def new_report(self, job: Job, sources: Sources) -> AnswerReport:
        return AnswerReport(self._cache, self._steps, self.sequence, job, sources)

    def answer(
        self, question: Question, report: AnswerReport, current: Current, job: Job, to_the_limit: bool
    ) -> Finish:
        """A stop keeps the answer so far. A failure, or a stop before the first token, leaves no trace of the turn."""
        sequence, before = self.sequence, self.sequence.snapshot()
        sequence.tokens += question.prompt
        try:
            finish = self._generate(question, report, current, job, to_the_limit)
        except BaseException:
            self._rewind(before)
            raise
        computation = report.computation(question.id, not self.turns, question.prompt)
        assert computation is not None
        self._finish(Turn(before, computation))
        return finish

    def _finish(self, turn: Turn) -> None:
        self.sequence.trim(turn.after.length)  # the template opens the next turn with its own end token
        self.turns.append(turn)

    def _generate(
        self, question: Question, answer: AnswerReport, current: Current, job: Job, to_the_limit: bool
    ) -> Finish:
        cache, sequence, settings = self._cache, self.sequence, Settings()

        def report_reading(*_: object) -> None:
            total = len(question.prompt)
            job.progress("open", question.label, max(total - sequence.pending, 0), total, "tokens")

        def options() -> StepOptions:
            nonlocal settings
            settings, watching = current()
            sequence.sampling, now = settings.sampling, self._options(settings, watching, job)
            answer.will_use(now.retriever)
            if (kernels := (settings.retriever, now.watch is not None)) not in self._has_run:
                if answer.tokens:  # not `job.progress`, which would undo a stopped answer
                    job.emit(Progress("open", f"Preparing the kernels of {settings.retriever} (compiled once)"))
                self._has_run.add(kernels)
            return now._replace(observe=report_reading) if sequence.pending > _LONG_PROMPT else now

        for sampled in cache.runner.generate(sequence, options, () if to_the_limit else cache.template.end_tokens, job):
            self.computed_with += [settings] * (sequence.computed - len(self.computed_with))
            answer.add(sampled, settings, cache.pool.get(settings, job))
        return sampled.finish or "stopped"

    def require_room(self, live_tokens: int, prompt_tokens: int, settings: Settings, job: Job) -> None:
        """In the window and in an arena: now, rather than in the middle of the answer."""
        cache, tokens = self._cache, live_tokens + prompt_tokens
        cache.require_room(live_tokens, prompt_tokens)
        cache.warn_if_short_of_room(live_tokens, prompt_tokens, settings.max_new_tokens, job)
        longest = tokens + min(settings.max_new_tokens, cache.room(tokens))
        cache.pool.get(settings, job).require_room(cache.model.backend.live_capacity(longest))

    def _options(self, settings: Settings, watching: bool, job: Job) -> StepOptions:
        watched = watching or settings.record is not None or settings.record_indices
        watch = WatchOptions(settings.n_retrieved, settings.record_indices) if watched else None
        return StepOptions(self._cache.pool.get(settings, job), settings.max_new_tokens, watch)

    def make_ready(self, settings: Settings, watching: bool, job: Job) -> None:
        """Fails now if the next step could not run with these settings."""
        self._cache.runner.prepare(self.sequence, self._options(settings, watching, job))

    def warm_up(self, settings: Settings, watching: bool, job: Job) -> None:
        """Compile and capture now, so that the first answer does not wait for it."""
        options = self._options(settings, watching, job)
        job.progress("open", "Preparing the kernels (compiled once, on the first run)")
        with self.sequence.trial():
            self.sequence.tokens += [0] * 8
            for _ in ("a prompt", "one token"):
                self._cache.runner.step(self.sequence, options, job)

    def reset(self) -> None:
        self._rewind(Snapshot())
        self.turns = []
        self._on_reset()

    def save_last(self) -> None:
        """So that `hold` need not compute it again."""
        if self._saved and (turn := self.last):
            self._saved.write(turn.computation.id, "kv", self.sequence.rows(turn.before.computed))
            self._saved.write(turn.computation.id, "state", self.sequence.kept_state(self.sequence.computed) or {})

    def hold(self, wanted: list[Computation], settings: Settings, job: Job) -> None:
        """Become these turns, with the very K, V and state that they left: from memory, from files, or step by step."""
        turns: list[Turn] = []
        for computation in wanted:
            turns.append(Turn(turns[-1].after if turns else Snapshot(), computation))
        same = (mine.computation.id == other.id for mine, other in zip(self.turns, wanted, strict=False))
        shared = len(list(itertools.takewhile(bool, same)))
        if not turns or not shared == len(turns) == len(self.turns):
            self._restore(turns, shared, settings, job)
        for turn in turns[len(self.turns) :]:
            self._repeat(turn, turns[-1].after.computed, settings, job)
            self.save_last()

    def _restore(self, turns: list[Turn], shared: int, settings: Settings, job: Job) -> None:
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
            self._cache.runner.reserve(sequence, last.after.length, self._cache.pool.get(settings, job))
            tokens = [token for turn in turns[:count] for token in turn.computation.tokens]
            sequence.splice(
                turns[kept - 1].after.computed if kept else 0, rows[: count - kept], state, tokens, last.after
            )
            self.turns = turns[:count]
            self.computed_with = [each for turn in self.turns for each in turn.computed_with(settings)]
            return
        self._rewind(Snapshot())
        self.turns = []

    def _read(self, turn: Turn, kind: Kind) -> State | None:
        return self._saved.read(turn.computation.id, kind) if self._saved else None

    def _repeat(self, turn: Turn, total: int, settings: Settings, job: Job) -> None:
        """With the passes and retrievers that it had: in chunks, rounding would differ, and a pick with it."""
        sequence, own, before = self.sequence, turn.computation, self.sequence.snapshot()
        sequence.tokens += own.prompt
        tokens = iter(own.answer)
        try:
            for run in own.runs:
                then = self._as_in(run, settings, job)
                for token in itertools.islice(tokens, run.steps):
                    job.progress("open", "Computing the earlier turns again", sequence.computed, total, "tokens")
                    watch = WatchOptions(then.n_retrieved) if run.watched else None
                    self._cache.runner.step(sequence, StepOptions(self._cache.pool.get(then, job), watch=watch), job)
                    sequence.tokens[-1] = token
                    self.computed_with += [then] * (sequence.computed - len(self.computed_with))
        except BaseException:
            self._rewind(before)
            raise
        sequence.reseed(own.seed, own.draws)
        self._finish(turn)

    def _as_in(self, run: Run, settings: Settings, job: Job) -> Settings:
        try:
            self._cache.pool.get(then := run.retrieval.applied_to(settings), job)
        except KvtuiError as error:
            job.notice(
                f"An earlier answer came from {run.retrieval.retriever}, which cannot run now. {error} "
                f"It is computed again with {settings.retriever}, so what follows may differ a little.",
                warning=True,
            )
            return settings
        return then

    def _rewind(self, snapshot: Snapshot) -> None:
        self.sequence.rewind(snapshot)
        del self.computed_with[self.sequence.computed :]

    def replay(
        self, sequence: Sequence, stop: int, job: Job, observe: Observer | None = None, every_token: bool = True
    ) -> Iterator[Tensor]:
        """Compute the live tokens up to `stop` in another sequence, with the retrievers used here. Yields logits."""
        sequence.trim(sequence.computed)
        for settings, run in itertools.groupby(self.computed_with[sequence.computed : stop]):
            ids = self.sequence.tokens[sequence.computed :][: len(list(run))]
            yield from self._cache.runner.score(
                sequence, ids, self._cache.pool.get(settings, job), job, observe, every_token
            )
