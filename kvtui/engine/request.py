"""A request for one answer, and its events. The app, `ask`, a pipe, the Python API and the server all submit these."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from kvtui.engine.chat_sequence import ChatSequence
from kvtui.engine.report import AnswerReport, Sources
from kvtui.engine.verify import Allowed
from kvtui.job import Job
from kvtui.kv.store import BlockStore
from kvtui.messages import Answered, Finish, Settings
from kvtui.messages.computation import Computation

# Returns the settings, and whether anyone watches. It is called before every round, so a change applies mid-answer.
Current = Callable[[], tuple[Settings, bool]]


class Started(NamedTuple):
    cached_tokens: int
    retriever: str
    kernel: str
    device: str
    attention: str
    seconds: dict[str, float]  # since it was submitted: "queue", "look_up", "prefill" and "open"


class Generated(NamedTuple):
    token: int
    logprob: float | None
    alternatives: list[tuple[int, float]]
    is_end: bool


class Failed(NamedTuple):
    message: str
    is_the_requests_fault: bool


RequestEvent = Started | Generated | Answered | Failed


@dataclass
class Logprobs:
    """Collects an answer's tokens with their log-probabilities."""

    alternatives: int
    tokens: list[Generated] = field(default_factory=list)

    def on_event(self, event: RequestEvent) -> None:
        if isinstance(event, Started):  # an answer starts again if VRAM runs out
            self.tokens.clear()
        elif isinstance(event, Generated):
            self.tokens.append(event)


class Timed(NamedTuple):
    """Marks a request as a benchmark's. See `Drafter.for_timing`."""

    accept: float | None = None  # accept drafts at random, for this mean of tokens a round
    drafts: int = 0  # in every round, with `accept`


class ChatTurn(NamedTuple):
    """Makes a request the next turn of a chat whose sequence is kept between requests.

    Such a turn is read through the retriever, which is quick. Any other prompt is prefilled exactly.
    """

    id: str
    chat: ChatSequence
    earlier: list[Computation]  # the turns before it, from the first that follows the text
    random_state: tuple[int | None, int]  # the seed and the count of draws after those turns
    label: str  # for the progress of reading the prompt
    current: Current
    files_end: int = 0  # where the last file that was added ends, among the chat's tokens


@dataclass(eq=False)
class Request:
    """Its callbacks run on the engine's thread. Any thread may call `cancel` and `finish`."""

    prompt: list[int]  # the tokens after the text and the earlier turns
    settings: Settings
    on_event: Callable[[RequestEvent], None] = lambda event: None
    watched: bool = False  # whether each step reports what its heads read, from which sources are found
    logprobs: int | None = None  # how many alternatives
    allowed: Allowed | None = None
    title: str = ""
    ignore_end: bool = False  # generate `max_new_tokens`
    # `settings.thinking_budget` limits the reasoning and `settings.max_new_tokens` the rest. This limits their sum.
    max_tokens: int | None = None
    timed: Timed | None = None
    on_scores: Callable[[list[Generated]], None] | None = None  # gets the prompt's own log-probabilities first
    turn: ChatTurn | None = None
    follows_text: bool = True  # if the engine has one open
    store: BlockStore | None = None  # for the blocks that it prefills
    job: Job = field(default_factory=Job)  # gets progress, notices and `Tokens`
    on_start: Callable[[ChatSequence, int], Sources | None] = lambda chat, cached_tokens: None
    on_end: Callable[[BaseException | None], None] = lambda error: None

    cancelled: threading.Event = field(default_factory=threading.Event, init=False)
    finishing: threading.Event = field(default_factory=threading.Event, init=False)
    has_called: bool = field(default=False, init=False)  # it called a tool, so a request with the result will follow
    finish_reason: Finish | None = field(default=None, init=False)  # once it is answered
    report: AnswerReport | None = field(default=None, init=False)  # from the first step on
    seconds: dict[str, float] = field(default_factory=dict, init=False)
    submitted: float = field(default_factory=time.perf_counter, init=False)

    def current(self) -> tuple[Settings, bool]:
        return self.turn.current() if self.turn else (self.settings, self.watched)

    def lap(self, name: str) -> None:
        """Add the time since the last lap to `seconds`."""
        elapsed = time.perf_counter() - self.submitted - sum(self.seconds.values())
        self.seconds[name] = self.seconds.get(name, 0.0) + elapsed

    def cancel(self) -> None:
        """No more events come. What is prefilled stays, and an answer that was finished is still stored."""
        self.cancelled.set()
        if not self.finish_reason:
            self.job.stop()

    def finish(self) -> None:
        """End the answer after the present token, as a stop string does."""
        self.finishing.set()
