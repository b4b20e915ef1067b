"""What `ask` and an engine in another process say to each other, beside the events. None of it is stored."""

from typing import Any, Literal

from msgspec import Struct

from kvtui.messages.commands import Ask
from kvtui.messages.settings import Settings

# Which process answers: `ask` itself, the engine that an `ask` left running, the app or `kvtui serve`.
EngineKind = Literal["caller", "kept", "app", "server"]


class Hello(Struct, frozen=True, tag=True):
    """An engine's first message. Every version of kvtui must be able to read it, and to send `Leave`."""

    pid: int
    kind: EngineKind
    environment: str
    build: str
    model_names: list[str] = []  # of the one that it would lend: as it was given, and in full
    device: str = ""  # empty until it is known
    is_busy: bool = False


class Leave(Struct, frozen=True, tag=True):
    """Ends a kept engine, which hangs up. One that is answering replies `Declined`, unless this is forced."""

    force: bool = False


class Question(Struct, frozen=True, tag=True):
    """All of one `ask`. The replies are events, among which is one `Opened`, and then `Ended`; or else `Declined`."""

    settings: Settings
    ask: Ask
    schema: dict[str, Any] | None = None
    conversation: str | None = None  # the id of the one to go on from
    saves: bool = True
    watching: bool = True
    keep_s: float = 0.0


class Opened(Struct, frozen=True, tag=True):
    """The cache that answers. The caller replies `Proceed`, or hangs up."""

    engine: EngineKind
    model: str
    random_weights: bool
    device: str
    folder: str
    context_tokens: int
    prefilled_tokens: int
    left_out: str


class Proceed(Struct, frozen=True, tag=True):
    pass


class Stop(Struct, frozen=True, tag=True):
    """Keep the answer so far. Hanging up undoes the turn, as Ctrl+C does."""


class Declined(Struct, frozen=True, tag=True):
    pass


class Ended(Struct, frozen=True, tag=True):
    error: str = ""
    is_usage_error: bool = False
    traceback: str = ""
