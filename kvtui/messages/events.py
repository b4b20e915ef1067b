"""What the engine reports. Recordings store these by name, so a field is never renamed and a new one has a default."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import astuple

from kvtui.errors import Action
from kvtui.messages.citations import Citation
from kvtui.messages.commands import Command, ToAdd
from kvtui.messages.settings import NO_TEXT, Settings
from kvtui.messages.steps import Step


class Event(Struct, frozen=True, tag=True):
    pass


class Done(Event, frozen=True):
    """The last event of a command. A failure's `error` names the cause and the way out."""

    command: Command
    outcome: Literal["ok", "stopped", "failed"] = "ok"
    error: str = ""
    traceback: str = ""
    action: Action = ""


class Notice(Event, frozen=True):
    text: str
    warning: bool = False
    action: Action = ""


Stage = Literal[
    "start", "read", "download", "load", "prefill", "sketch", "open", "index", "record", "fit", "gate", "write", "score"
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
    """The bytes used of a resource such as RAM, VRAM or disk, and the bytes available."""

    used: int
    available: int


class IndexOffer(Struct, frozen=True):
    spec: str
    size: int  # bytes, on the disk or the server
    seconds: float
    built: bool
    obstacle: str = ""  # why it cannot be built, in a few words


class Changes(Struct, frozen=True):
    """The files that differ from a prefilled text, by name."""

    changed: list[str] = []
    added: list[str] = []
    removed: list[str] = []
    reread: list[str] = []  # unchanged files that this version of kvtui converts differently


class OlderCache(Struct, frozen=True):
    """A cache of the same text, from before its files changed."""

    folder: str  # for `Settings.saved`
    changes: Changes


class FilePreview(Struct, frozen=True):
    name: str
    tokens: int  # with its heading; 0 for a file that the context does not reach
    text: str  # what those tokens spell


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
    indexes: list[IndexOffer] = []
    skipped: list[tuple[str, str]] = []  # file, why
    notes: list[str] = []
    older: OlderCache | None = None
    preview: list[FilePreview] = []


class NotPrefilled(Event, frozen=True):
    settings: Settings


class Closed(Event, frozen=True):
    """The open cache is gone, to make room for another."""


class FileSpan(Struct, frozen=True):
    name: str
    start: int  # position of its first token
    characters: int = 0  # of its text that the context holds
    digest: str = ""  # of those characters; empty where it was not kept
    cut: bool = False  # the context ends in or just after this file, before the text does
    reader: int = 0  # the version of kvtui's reading that gave those characters
    paged: bool = False  # its lines are pages


class Ready(Event, frozen=True):
    """A cache is open. `Branch` follows if a conversation goes on over it, and then `Status`."""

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
    supersedes: str = ""  # the folder of the cache that this text had before, if this one is new

    @property
    def has_text(self) -> bool:
        return bool(self.files) or self.dataset != NO_TEXT


class Passage(Event, frozen=True):
    """Consecutive tokens of the context. The whole context follows `Ready` as one; a recording keeps parts of it."""

    start: int  # the position of its first token
    text: str
    ends: bytes  # int32 [tokens]: where each token ends in `text`, in characters
    lines: bytes  # int32 [tokens]: each token's line in its file; 0 is the template or a file's heading


class ChatSpan(Struct, frozen=True):
    """A part of a conversation that has moved into the context. It ends where the next one starts."""

    start: int  # the position of its first token
    turn: int  # counted from 1 along the branch; where `role` is empty, the number of a served request's message
    role: str = ""  # such as "question" or "answer"
    file: FileSpan | None = None  # set for a file that was added in this turn, which is cited as the text's files are

    @property
    def name(self) -> str:
        if self.file:
            return self.file.name
        return f"turn {self.turn}, {self.role}" if self.role else f"message {self.turn}"


class ChatContext(Event, frozen=True):
    """The running answer's context is the text followed by earlier turns. It comes before the answer's first token.

    An answer without this event has only the text as its context. The positions from the text's end up to `start` are
    as in the previous such event. After `Ready`, `NewConversation` or `Resume`, `start` is the text's end.
    """

    context_tokens: int  # including the text's; the live tokens begin at this position
    start: int
    spans: list[ChatSpan] = []  # from `start` on
    passages: list[Passage] = []  # the text of those spans, with lines counted within each


class RetrieverChoice(Struct, frozen=True):
    spec: str
    summary: str
    obstacle: str = ""  # a few words; empty when it can run
    remedy: str = ""  # the whole message
    needs_tail: bool = False  # the tailM screen removes the obstacle
    needs_index: bool = False  # `BuildIndex` does
    action: Action = ""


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
    """What `stream` copied to the device, as measured where the copies are made."""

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
    window: Usage | None = None  # the conversation's tokens, against those that the model's window has beside the text
    weights: list[str] = []  # where they lie, on a GPU


class AnswerStarted(Event, frozen=True):
    prompt: str
    thinking: bool = False  # the answer begins inside a reasoning block, which `</think>` ends
    turn: str = ""  # its id, as `Branch` will give it
    branch: tuple[int, int] = (1, 1)  # which of how many turns that were asked at this place
    conversation: str = ""  # as `Branch` gives it


class Tokens(Event, frozen=True):
    """The steps since the last such event. The engine sends each at once, and a screen joins those of one frame."""

    steps: list[Step]
    tokens_per_s: float | None
    traffic: Traffic | None = None  # of this answer so far, while `stream` runs


Finish = Literal["end", "length", "window", "stopped", "undone"]  # an "undone" turn is not in the history


class Answered(Event, frozen=True):
    prompt: str
    answer: str
    retrievers: list[str]  # in the order used
    new_tokens: int
    first_token_s: float | None
    tokens_per_s: float | None
    read_share: float  # of the context's keys, per head and step
    finish: Finish
    streamed_bytes: int = 0
    sources: list[Citation] = []  # strongest first; none unless its steps were watched
    support: float | None = None  # see `is_weak`; None unless its steps were watched
    estimated_error: float | None = None  # the mean of its heads' expected relative errors, where they are predicted
    rounds: int = 0  # the passes that gave its tokens, with the one that read the prompt
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # those of the drafts that are in the answer

    @property
    def tokens_per_round(self) -> float | None:
        """After the first token, which no draft can hasten. None if nothing was drafted."""
        return (self.new_tokens - 1) / (self.rounds - 1) if self.drafted_tokens else None


class ShownTurn(Struct, frozen=True):
    id: str
    answered: Answered
    thinking: bool = False  # as in `AnswerStarted`
    branch: tuple[int, int] = (1, 1)
    note: str = ""  # what changed just before it, such as the text or the model
    held: bool = True  # the model on the open cache can run it again; `Examine` counts every turn all the same


class AddedSource(Struct, frozen=True):
    """What was on the disk when some paths were added to a conversation. Saved conversations store it."""

    asked: ToAdd
    files: list[FileSpan]  # named as -d would name them, so that a change can be found
    paths: dict[str, str]  # by the name that each is cited under


class Branch(Event, frozen=True):
    """The conversation is now these turns, in place of all that came before. The next answer follows them."""

    conversation: str  # its id
    turns: list[ShownTurn]
    note: str = ""  # stands after the last turn
    added: list[AddedSource] = []  # all that the next answer will see
    system: str = ""  # the system prompt that was set in the conversation, if any
    waiting: int = 0  # how many additions wait for a question


class TailBuilt(Event, frozen=True):
    tail: TailMap


class IndexBuilt(Event, frozen=True):
    spec: str
    report: str


class Examined(Event, frozen=True):
    turn: int
    step: int
    mass: bytes  # float32 [layers, heads]: the picks' exact share of the context's mass
    recall: bytes  # float32 [layers, heads]: the share of the exact top n that was picked


class TailChecked(Event, frozen=True):
    """Follows `Answered` under `tailm_check`: mean relative distance from exact attention over that answer."""

    without_tail: float
    with_tail: float
    tokens: int


class CompareIsSlow(Event, frozen=True):
    seconds: float


def within_rounding(kl: float, noise_floor: float) -> bool:
    return kl <= 2 * noise_floor


class Compared(Event, frozen=True):
    retrievers: list[str]
    pieces: list[str]  # the answer, token by token
    kl: list[float]
    mean: float
    p99: float
    max: float
    same_top: float
    full_answer: str
    noise_floor: float | None = None  # the mean KL between two exact runs. Older recordings lack it
