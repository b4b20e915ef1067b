"""What the inspector's panes show: which answer, which token, which heads and which metric."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from textual.widget import Widget

from kvtui.errors import KvtuiError, UsageError
from kvtui.messages import (
    Answered,
    AnswerStarted,
    Ask,
    ChatContext,
    Closed,
    Done,
    Event,
    Examine,
    Examined,
    Passage,
    Ready,
    Step,
    Tokens,
)
from kvtui.messages.citations import Citation
from kvtui.ui.actions import key_of
from kvtui.ui.inspector.answers import AnswerTokens, Scope, StepStore
from kvtui.ui.inspector.metrics import EXACT
from kvtui.ui.link import Link
from kvtui.ui.pacing import Pace

if TYPE_CHECKING:
    from kvtui.chat.citations import Source
    from kvtui.chat.context_text import ChatText, ContextText
    from kvtui.ui.inspector.digest import PooledDigest

MAX_STEPS = 1024  # of a longer answer, only the last steps are aggregated
NOT_KEPT = "This answer was saved with its sources, but without its tokens and heads."
NO_TOKENS = "This answer has no tokens or sources to show."
_MAX_BLOCKING_STEPS, _SLICE_S = 24, 0.01  # more steps than this are read in slices, with keys answered between them


class View(NamedTuple):
    """The snapshot that the panes draw. It lags behind the events, because the frame rate is limited."""

    turn: AnswerTokens
    length: int  # of the turn, when this was made
    steps: range
    step: Step | None  # None for a whole answer
    digest: "PooledDigest"

    @property
    def exact(self) -> Examined | None:
        return self.turn.exact.get(self.steps[0]) if self.step else None

    @property
    def when(self) -> str:
        if self.step:
            return f"token {self.steps[0] + 1:,}"
        return f"last {len(self.steps):,} tokens" if self.steps[0] else "whole answer"


class Inspector:
    is_attached = True  # as a follower of the link

    def __init__(
        self, owner: Widget, link: Link, read: Callable[[int], Step] | None, text: "ContextText | None" = None
    ) -> None:
        """`read` gives a step by its index since `Ready`. A replay gives the `text` that it holds."""
        self.owner, self.link, self._read, self._recorded_text = owner, link, read, text
        self.ready: Ready | None = None
        self.text, self.steps, self.count = text, StepStore(read), 0
        self.turns: list[AnswerTokens] = []
        self.turn: AnswerTokens | None = None
        self.cursor: int | None = None  # without one: the newest token while it runs, and then the whole answer
        self.scope, self.metric, self.peak = Scope(), "text", False
        self.view: View | None = None
        self.source = 0  # the rank of the one that is chosen
        self.trouble = ""  # why there is no view, though there is an answer
        self.listeners: list[Callable[[], object]] = []
        self._pace = Pace(owner, self.invalidate, link.rationed)
        self._stale = False
        self._next_turn_number = 0  # the next turn's number
        self._chat: ChatText | None = None  # what the next `ChatContext` may build on
        link.follow(self)

    def hear(self, event: Event) -> None:
        last = self.turns[-1] if self.turns else None
        match event:
            case Ready() | Closed():
                if self.link.ready is not self.ready:
                    self._open(self.link.ready)
                for turn in self.turns:
                    turn.forget_tokens()
                self.cursor, self.steps, self._chat = None, StepStore(self._read), None
            case Passage() if self.text:
                self.text.add(event)
            case AnswerStarted():
                self.turn, self.cursor = AnswerTokens(self.count, self._next_turn_number, key=event.turn), None
                self.turns.append(self.turn)
                if self.metric in EXACT:  # it is not known for a new token
                    self.metric = "text"
            case ChatContext() if last:
                from kvtui.chat.context_text import ChatText

                last.chat = self._chat = ChatText.after(self._chat, event)
            case Tokens() if last:
                self._extend(last, event.steps)
                return
            case Answered() | Done(command=Ask()) if last and last.running:
                last.running = False
                if not isinstance(event, Answered) or event.finish == "undone":
                    last.number = None
                else:
                    self._next_turn_number += 1
                last.cited = event.sources if isinstance(event, Answered) else ()
            case Examined():
                for turn in self.turns:
                    if turn.number == event.turn:
                        turn.exact[event.step] = event
            case _:
                return
        self.invalidate()

    def show_turns(self, turns: list[AnswerTokens]) -> None:
        """Replace the conversation's answers with these."""
        self.turns, self._next_turn_number = turns, len(turns)
        self.release()

    def _open(self, ready: Ready | None) -> None:
        from kvtui.chat.context_text import ContextText

        self.ready, self.count, self.scope, self.view = ready, 0, Scope(), None
        self.text = (self._recorded_text or ContextText(ready.files, ready.context_tokens)) if ready else None

    def _extend(self, turn: AnswerTokens, steps: list[Step]) -> None:
        turn.extend(steps)
        if self._recorded_text is None:  # a replay's events come without their picks
            for index, step in enumerate(steps, self.count):
                self.steps.keep(index, step)
        self.count += len(steps)
        if self.link.live and self.turn is turn and self.cursor is None:
            self._pace.request()

    @property
    def shape(self) -> tuple[int, int]:
        return (len(self.ready.layers), self.ready.heads) if self.ready else (0, 0)

    @property
    def step(self) -> int | None:
        if self.cursor is None and self.turn and self.turn.running and len(self.turn):
            return len(self.turn) - 1
        return self.cursor

    @property
    def sources(self) -> "Sequence[Source | Citation]":
        """The lines that the view read, in the text and in earlier turns, or those that a saved answer cited."""
        if self.view and self.view.digest.watched:
            return self.view.digest.sources
        return self.turn.cited if self.turn else ()

    @property
    def text_sources(self) -> "Sequence[Source | Citation]":
        """`sources` without earlier turns, numbered as they are under an answer."""
        return [source for source in self.sources if isinstance(source, Citation) or not source.in_turn]

    @property
    def readers(self) -> list[tuple[Scope, float]]:
        """The heads that read the chosen source, each with the share of its attention that went there."""
        if self.view and (sources := self.view.digest.sources[self.source :]):
            return self.view.digest.readers(sources[0].start, sources[0].stop)
        return []

    @property
    def engaged(self) -> bool:
        """Whether the user has chosen a token or an earlier answer."""
        return self.cursor is not None or (self.turn is not None and self.turn is not self.turns[-1])

    def choose(self, turn: AnswerTokens | None, cursor: int | None) -> None:
        self.turn = turn if turn in self.turns else self.turns[-1] if self.turns else None
        self.cursor = None if cursor is None or not (turn and len(turn)) else min(max(cursor, 0), len(turn) - 1)
        self.invalidate()

    def release(self) -> None:
        self.choose(self.turns[-1] if self.turns else None, None)

    def move(self, by: int) -> None:
        """Move the cursor. With no token chosen, forwards starts at the first token and backwards at the last."""
        if self.turn:
            self.choose(self.turn, self.step + by if self.step is not None else 0 if by > 0 else len(self.turn))

    def move_turn(self, by: int) -> None:
        if self.turn:
            self.choose(self.turns[min(max(self.turns.index(self.turn) + by, 0), len(self.turns) - 1)], None)

    def choose_source(self, rank: int) -> None:
        self.source = max(min(rank, len(self.sources) - 1), 0)
        self.tell()

    def pin(self, scope: Scope) -> None:
        self.scope = scope
        self.invalidate()

    def colour_by(self, metric: str) -> None:
        self.metric = metric
        self.tell()

    def examine(self) -> None:
        turn = self.turn
        if turn is None or self.step is None:
            raise UsageError(f"That check is for one token. Press {key_of('inspect')}, or click one, to choose it.")
        if self.step not in turn.exact:
            if self.link.answering:
                raise UsageError("The answer is still running. Wait for it, or press Esc to stop it.")
            if turn.number is None:
                raise UsageError("The model has forgotten this turn, so it cannot be run again. Choose another.")
            if (command := Examine(turn.number, self.step)) not in self.link.jobs:
                self.link.send(command)
        elif self.metric in EXACT:
            self.metric = EXACT[self.metric == EXACT[0]]
        self.colour_by(self.metric if self.metric in EXACT else EXACT[0])

    def tell(self) -> None:
        for listener in self.listeners:
            listener()

    def invalidate(self) -> None:
        """Schedule a new view. Many changes in a row, as in a seek, are coalesced into one."""
        if not self._stale:
            self._stale = True
            self.owner.call_next(self._update)

    def _update(self) -> None:
        self._stale, self.trouble, self.source = False, "", 0
        self.owner.workers.cancel_group(self.owner, "digest")
        turn, step = self.turn, self.step
        if turn and turn.running and self.cursor is None and not self.link.live:
            self.view, self.trouble = None, "Drawn when the answer ends. /live draws as it goes."
        elif turn is None or not len(turn):
            self.view, self.trouble = None, (NOT_KEPT if turn.cited else NO_TOKENS) if turn and not turn.running else ""
        elif step is not None:
            self._show(turn, range(step, step + 1), whole=False)
        elif len(turn) <= _MAX_BLOCKING_STEPS:
            self._show(turn, range(len(turn)), whole=True)
        else:
            if not (self.view and self.view.turn is turn):
                self._show(turn, range(len(turn) - 1, len(turn)), whole=False)  # until the rest is read
            self.owner.run_worker(self._aggregate, group="digest")  # type: ignore[arg-type]
        self.tell()

    def _digest(self, turn: AnswerTokens) -> "PooledDigest":
        from kvtui.ui.inspector.digest import PooledDigest

        assert self.text is not None
        return PooledDigest(self.shape, self.scope, self.text.with_chat(turn.chat))

    def _show(self, turn: AnswerTokens, steps: range, whole: bool) -> None:
        digest = self._digest(turn)
        try:
            for index in steps:
                digest.add(step := self.steps[turn.first + index])
        except KvtuiError as error:
            self.view, self.trouble = None, str(error)
        else:
            self.view = View(turn, len(turn), steps, None if whole else step, digest.finish())

    async def _aggregate(self) -> None:
        if (turn := self.turn) is None:
            return
        digest, steps, last_yield = self._digest(turn), range(len(turn))[-MAX_STEPS:], time.perf_counter()
        try:
            for index in steps:
                digest.add(self.steps[turn.first + index])
                if time.perf_counter() - last_yield > _SLICE_S:
                    await asyncio.sleep(0.001)
                    if self._stale:
                        return
                    last_yield = time.perf_counter()
        except KvtuiError as error:
            self.view, self.trouble = None, str(error)
        else:
            self.view = View(turn, len(turn), steps, None, digest.finish())
        self.tell()
