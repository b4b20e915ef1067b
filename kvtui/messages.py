"""Everything that crosses between the engine and its consumers: settings, commands and events."""

import math
from collections.abc import Callable
from typing import Literal, Protocol

from msgspec import Struct
from msgspec.structs import astuple

from kvtui.errors import UsageError

DEFAULT_MODEL = "ibm-granite/granite-4.0-350m"
BUILT_IN_DATASETS = {"niah": "Needles hidden in Python's documentation", "squad": "SQuAD v1.1 paragraphs (a download)"}
MAX_RETRIEVED = 8192


class Settings(Struct, frozen=True, kw_only=True):
    # These choose the cache: a change takes an `Open`.
    model: str = DEFAULT_MODEL
    dataset: str = "niah"
    context: int | None = None
    system: str | None = None
    device: str | None = None
    dtype: str | None = None
    weights: str | None = None
    cache_dir: str = "cache"
    synthetic: bool = False
    # These can change between two tokens, by `Configure`.
    retriever: str = "native+tailm"
    n_retrieved: int = 128
    max_new_tokens: int = 512
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    thinking: bool = False
    tailm_dir: str | None = None
    tailm_check: bool = False
    kv_stream: bool = True
    arena: int | None = None  # bytes; None is fitted to free memory
    resident_tokens: int | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.n_retrieved <= MAX_RETRIEVED:
            raise UsageError(f"n is {self.n_retrieved}. Give a number of keys from 1 to {MAX_RETRIEVED:,}.")
        if self.max_new_tokens < 1:
            raise UsageError(f"The limit on new tokens is {self.max_new_tokens}. Give 1 or more.")
        if not 0 <= self.temperature < math.inf:
            raise UsageError(f"The temperature is {self.temperature}. Give 0 for greedy, or a number above it.")
        if not 0 < self.top_p <= 1:
            raise UsageError(f"top-p is {self.top_p}. Give a share above 0 and at most 1.")
        if self.seed is not None and self.seed < 0:
            raise UsageError(f"The seed is {self.seed}. Give 0 or more.")
        if self.resident_tokens is not None and self.resident_tokens < 0:
            raise UsageError(f"The number of resident tokens is {self.resident_tokens}. Give 0 or more.")


class Command(Struct, frozen=True, tag=True):
    """Commands run in the order sent. Each one ends with exactly one `Done`."""


class Estimate(Command, frozen=True):
    """What would `Open` cost? Answered by `Estimated`. Loads no weights."""

    settings: Settings


class Open(Command, frozen=True):
    """Load the model and its cache, then send `Ready`.

    With `build`, first compute what is missing. Without it, a missing cache is answered by `NotPrefilled`, and a
    retriever that is not built gives way to the nearest one that is, with a `Notice`.
    """

    settings: Settings
    build: bool = False


class Configure(Command, frozen=True):
    """Change the settings that need no new cache. Overtakes a running answer; answered by `Status`."""

    settings: Settings


class Watch(Command, frozen=True):
    """Whether steps carry picks. Off at first. Overtakes a running answer."""

    on: bool


class Ask(Command, frozen=True):
    prompt: str


class NewConversation(Command, frozen=True):
    pass


class BuildTail(Command, frozen=True):
    """Build tailM for the current n; answered by `TailBuilt`, then `Status`. Once gated, it is switched on."""

    fit: bool = True
    gate: bool = True
    questions_file: str | None = None


class Compare(Command, frozen=True):
    """Score the last answer against `full`; answered by `Compared`, or by `CompareIsSlow` unless `confirmed`."""

    confirmed: bool = False


class Event(Struct, frozen=True, tag=True):
    pass


class Done(Event, frozen=True):
    """The last event of a command. A failure's `error` names the cause and the way out."""

    command: Command
    outcome: Literal["ok", "stopped", "failed"] = "ok"
    error: str = ""
    traceback: str = ""


class Notice(Event, frozen=True):
    text: str
    warning: bool = False


Stage = Literal[
    "start", "read", "download", "load", "prefill", "sketch", "open", "record", "fit", "gate", "write", "score"
]


class Progress(Event, frozen=True):
    stage: Stage
    label: str
    done: int = 0
    total: int | None = None
    unit: str = ""  # "bytes", "tokens", "layers" or "questions"
    eta_s: float | None = None


class ModelChoice(Struct, frozen=True):
    name: str
    note: str
    fits: bool
    recommended: bool


class Machine(Event, frozen=True):
    """Sent once, when the engine has started."""

    description: str
    models: list[ModelChoice]


class Usage(Struct, frozen=True):
    """Bytes in one place, and how many that place can give."""

    used: int
    available: int


class Estimated(Event, frozen=True):
    settings: Settings
    context_tokens: int
    saved_tokens: int  # already prefilled; all of them when the cache is whole
    files: int
    left_out: str  # a sentence, or empty when the whole text fits
    download_bytes: int
    device: Usage | None  # None on a CPU
    ram: Usage
    disk: Usage
    prefill_s: float
    build_s: float  # sketch and tailM
    warnings: list[str]


class NotPrefilled(Event, frozen=True):
    settings: Settings


class Closed(Event, frozen=True):
    """The open cache and its conversation are gone, to make room for another."""


class FileSpan(Struct, frozen=True):
    name: str
    start: int  # position of its first token


class Ready(Event, frozen=True):
    """A cache is open, with an empty conversation. `Status` follows."""

    model: str
    dataset: str
    context_tokens: int
    prefilled_tokens: int  # computed by this `Open`
    folder: str
    device: str
    dtype: str
    layers: list[int]  # the model's numbers for its full-attention layers
    heads: int
    kv_heads: int
    files: list[FileSpan]
    suggestions: list[str]


class RetrieverChoice(Struct, frozen=True):
    spec: str
    summary: str
    obstacle: str = ""  # a few words; empty when it can run
    remedy: str = ""  # the whole message
    needs_tail: bool = False  # the tailM screen removes the obstacle


class TailMap(Struct, frozen=True):
    """A tailM build. The grids are [layer][KV head]; errors are relative, and None until it is gated."""

    n_retrieved: int
    folder: str
    gated: bool
    strength: list[list[float]]  # the share of the estimated mass that is used; 0 is off
    error_before: list[list[float]] | None
    error_after: list[list[float]] | None
    gate_tokens: int
    seconds: float


class Paging(Struct, frozen=True):
    """How `stream` has split the context. Every layer is split alike; bytes are for all layers."""

    arena_bytes: int
    resident_bytes: int
    ring_bytes: int
    live_bytes: int
    resident_tokens: int  # the context's first ones
    streamed_tokens: int
    page_tokens: int
    slots: int
    source: str  # where streamed pages come from: "pinned RAM" or "mapped file"


class Traffic(Struct, frozen=True):
    """Counted in the copy path."""

    streamed_bytes: int = 0
    copy_s: float = 0.0  # the time for which copies ran
    stall_s: float = 0.0  # the time for which attention waited for them
    passes: int = 0  # over the whole context: one for each token, or chunk of a prompt

    def since(self, earlier: "Traffic") -> "Traffic":
        return Traffic(*(now - then for now, then in zip(astuple(self), astuple(earlier), strict=True)))

    @staticmethod
    def total(parts: "list[Traffic]") -> "Traffic | None":
        return Traffic(*map(sum, zip(*map(astuple, parts), strict=True))) if parts else None


class Status(Event, frozen=True):
    """What is really running. Sent after every change."""

    settings: Settings
    kernel: str
    attention: str  # the implementation of dense attention
    choices: list[RetrieverChoice]
    device: Usage | None  # the cache's bytes, against the size of the place
    ram: Usage
    disk: Usage
    tail: TailMap | None  # the build for the current n
    tail_builds: list[int]  # every n that has one
    paging: Paging | None = None  # set while `stream` runs, also when it serves a `full` that does not fit


class Source(Struct, frozen=True):
    file: str
    line: int
    share: float
    text: str


class Step(Struct, frozen=True):
    """One new token. The arrays are little-endian, and empty unless someone watches."""

    token: int
    text: str
    retriever: str
    # float32 [layers, heads]: attention on the text, leaving out the sink, the template and live tokens.
    # Without picks it is the attention on the whole context.
    focus: bytes = b""
    positions: bytes = b""  # int32 [layers, heads, k]: each head's strongest picks in the text
    weights: bytes = b""  # float32 [layers, heads, k]: their share of that head's attention


class AnswerStarted(Event, frozen=True):
    prompt: str
    thinking: bool = False  # the answer begins inside a reasoning block, which `</think>` ends


class Tokens(Event, frozen=True):
    """The steps since the last such event, about ten times a second."""

    steps: list[Step]
    tokens_per_s: float | None
    sources: list[Source]  # the lines that this answer has attended to most so far
    traffic: Traffic | None = None  # of this answer so far, while `stream` runs


class Answered(Event, frozen=True):
    prompt: str
    answer: str
    retrievers: list[str]  # in the order used
    new_tokens: int
    first_token_s: float | None
    tokens_per_s: float | None
    read_share: float  # of the context's keys, per head and step
    finish: Literal["end", "length", "window", "stopped", "undone"]  # the last: the model has forgotten this turn
    streamed_bytes: int = 0


class TailBuilt(Event, frozen=True):
    tail: TailMap


class TailChecked(Event, frozen=True):
    """Follows `Answered` under `tailm_check`: mean relative distance from exact attention over that answer."""

    without_tail: float
    with_tail: float
    tokens: int


class CompareIsSlow(Event, frozen=True):
    seconds: float


class Compared(Event, frozen=True):
    retrievers: list[str]
    pieces: list[str]  # the answer, token by token
    kl: list[float]
    mean: float
    p99: float
    max: float
    same_top: float
    full_answer: str


Listener = Callable[[Event], None]


class EngineLink(Protocol):
    """The engine as its consumers see it. No method blocks; the listener is called on the engine's thread."""

    def start(self, listener: Listener) -> None: ...

    def send(self, command: Command) -> None: ...

    def stop(self) -> None:
        """End the commands sent so far, running or waiting, as "stopped". `Configure` and `Watch` still apply."""
