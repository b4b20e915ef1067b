"""The app's client of the engine: pending commands, the latest state, and the widgets that subscribe to events."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from msgspec.structs import replace

from kvtui.messages import (
    AddedSource,
    AnswerStarted,
    Ask,
    Branch,
    BuildTail,
    Closed,
    Command,
    Configure,
    Done,
    EngineLink,
    Event,
    Listener,
    Machine,
    NewConversation,
    Open,
    Progress,
    Ready,
    Resume,
    Settings,
    Status,
    Tokens,
    Watch,
)
from kvtui.ui.specs import canonical


class Follower(Protocol):
    """A widget that receives every event while it is mounted."""

    @property
    def is_attached(self) -> bool: ...

    def hear(self, event: Event) -> None: ...


class Sender(Protocol):
    """A screen that handles the `Done` of its own commands."""

    @property
    def is_attached(self) -> bool: ...

    def finished(self, done: Done) -> None: ...


class Asked(NamedTuple):
    id: str  # of its turn
    prompt: str


class Sent(NamedTuple):
    command: Command
    sender: Sender | None
    changes: dict[str, Any] | None = None  # the settings that the user asked for


class Link:
    """Lives on the UI thread."""

    def __init__(self, engine: EngineLink, settings: Settings, rationed: bool = True) -> None:
        self.engine = engine
        self.rationed = rationed  # limit the frame rate; off in a replay, where no model runs
        self.preferred = settings.retriever  # the last one asked for, even if a fallback runs
        self.remember: Callable[[dict[str, Any]], None] = lambda changes: None  # called with changes that took effect
        self.settings = settings
        self.machine: Machine | None = None
        self.ready: Ready | None = None
        self.status: Status | None = None
        self.progress: Progress | None = None
        self.conversation = ""  # its id, once it has a turn
        self.asked: list[Asked] = []  # the turns in view
        self.branch: Branch | None = None  # the latest
        self.refused_n: int | None = None  # the tailM screen offers to build for it
        self.live = True
        self.pending: list[Sent] = []
        self.fallback: Sender | None = None  # gets each `Done` whose sender is gone
        self._followers: list[Follower] = []
        self._started = False

    def start(self, listener: Listener) -> None:
        self._started = True
        self.engine.start(listener)
        for sent in list(self.pending):
            self.engine.send(sent.command)

    def follow(self, follower: Follower) -> None:
        self._followers.append(follower)

    def send(self, command: Command, sender: Sender | None = None, changes: dict[str, Any] | None = None) -> None:
        self.pending.append(Sent(command, sender, changes))
        if self._started:
            self.engine.send(command)

    def stop(self) -> None:
        if self._started:
            self.engine.stop()
        else:
            for job in self.jobs:
                if not isinstance(job, Resume):
                    self.receive(Done(job, "stopped"))

    def configure(self, sender: Sender | None = None, **changes: Any) -> None:
        """Raises `UsageError` for a value out of range, or a spec that names nothing."""
        if "retriever" in changes:
            changes["retriever"] = canonical(changes["retriever"])
        command = Configure(self.wanted.choosing(**changes))
        if self.status or self.opening:
            self.send(command, sender, changes)
        else:
            # With no cache there is nothing to configure yet: the next `Open` carries the change.
            self.settings = command.settings
            self.pending.append(Sent(command, sender, changes))
            self.receive(Done(command))

    def set_live(self, live: bool) -> None:
        if live != self.live:
            self.live = live
            self.remember({"live": live})

    @property
    def wanted(self) -> Settings:
        """The settings once everything sent has run, so that two quick changes add up."""
        changes = [sent.command for sent in self.pending if isinstance(sent.command, Configure | Open)]
        return changes[-1].settings if changes else self.settings

    @property
    def added(self) -> list[AddedSource]:
        """The files that were added to the conversation in view."""
        return self.branch.added if self.branch else []

    @property
    def jobs(self) -> list[Command]:
        """The queued commands, which can be stopped. The first is running."""
        return [sent.command for sent in self.pending if not isinstance(sent.command, Configure | Watch)]

    @property
    def switching(self) -> bool:
        """Whether a change of retriever is slow enough to report progress, in which case it can be stopped."""
        return self.progress is not None and any(isinstance(sent.command, Configure) for sent in self.pending)

    @property
    def answering(self) -> bool:
        return any(isinstance(job, Ask) for job in self.jobs)

    @property
    def opening(self) -> bool:
        return any(isinstance(job, Open) for job in self.jobs)

    def is_running(self, command: Command | None) -> bool:
        return any(job is command for job in self.jobs[:1])

    def receive(self, event: Event) -> None:
        sender = None
        match event:
            case Machine():
                self.machine, self.progress = event, None
            case Closed():
                self.ready = self.status = None
            case Ready():
                self.ready, self.conversation, self.asked, self.branch = event, "", [], None
            case Branch():
                self.conversation, self.branch = event.conversation, event
                self.asked = [Asked(turn.id, turn.answered.prompt) for turn in event.turns]
            case AnswerStarted():
                self.conversation, self.progress = event.conversation, None
                self.asked.append(Asked(event.turn, event.prompt))
            case Tokens() if not self.switching:
                self.progress = None
            case Status():
                self.status, self.settings = event, event.settings
            case Progress():
                self.progress = event
            case Done():
                if isinstance(event.command, NewConversation) and event.outcome == "ok":
                    self.conversation, self.asked, self.branch = "", [], None
                event, sender = self._complete(event)
        self._followers = [follower for follower in self._followers if follower.is_attached]
        for follower in self._followers:
            follower.hear(event)
        if sender and isinstance(event, Done):
            sender.finished(event)

    def _complete(self, done: Done) -> tuple[Done, Sender | None]:
        sent = next((sent for sent in self.pending if sent.command == done.command), None)
        if sent is None:
            return done, self.fallback
        self.pending.remove(sent)
        changes = {"retriever": self.settings.retriever} if isinstance(sent.command, BuildTail) else sent.changes
        if changes and done.outcome == "ok":
            self.preferred = changes.get("retriever", self.preferred)
            self.remember(changes)
        if isinstance(done.command, Configure):
            n = done.command.settings.n_retrieved
            self.refused_n = n if done.outcome == "failed" and n != self.settings.n_retrieved else None
        if not isinstance(done.command, Watch):
            self.progress = None
        sender = sent.sender if sent.sender and sent.sender.is_attached else self.fallback
        # The same object that was sent, so that a screen can tell its command from an equal, earlier one.
        return replace(done, command=sent.command), sender
