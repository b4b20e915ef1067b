"""What consumers ask of the engine."""

from msgspec import Struct

from kvtui.messages.settings import Settings


class Command(Struct, frozen=True, tag=True):
    """Commands run in the order sent. Each one ends with exactly one `Done`."""


class Estimate(Command, frozen=True):
    """What would `Open` cost? Answered by `Estimated`. Loads no weights."""

    settings: Settings


class Open(Command, frozen=True):
    """Load the model and its cache, then send `Ready`.

    With `build`, first compute what is missing. Without it, a missing cache is answered by `NotPrefilled`, and a
    retriever that is not built gives way to the nearest one that is, with a `Notice`. The conversation goes on if the
    text has the same paths, whatever has changed in its files or in the model. Otherwise a new one begins.
    """

    settings: Settings
    build: bool = False
    indexes: tuple[str, ...] = ()  # specs whose index `build` also makes
    update: bool = False  # fetch the text's clones again; and if nothing has changed, leave the open cache as it is


class Close(Command, frozen=True):
    """Unload the cache and the model; answered by `Closed`."""


class Configure(Command, frozen=True):
    """Change the settings that need no new cache. Takes effect in mid-answer; answered by `Status`."""

    settings: Settings


class Watch(Command, frozen=True):
    """Whether steps carry picks. Off at first. Takes effect in mid-answer."""

    on: bool


class ToAdd(Struct, frozen=True):
    """Files or a paste, for a conversation to read. Saved conversations store it."""

    paths: str = ""  # absolute paths and globs, one on a line
    folder: str = ""  # the user's working folder: the files in it are named by their paths from there
    mention: str = ""  # the `@path` of a question that asked for it
    paste: str = ""  # a text, in place of paths


class Add(Command, frozen=True):
    """Read files into the conversation, or set its system prompt, from the next question on; answered by `Branch`."""

    files: ToAdd | None = None
    system: str = ""


class Ask(Command, frozen=True):
    prompt: str
    instead_of: str | None = None  # a turn's id: this one takes its place, and that one stays as another branch
    retriever: str | None = None  # for this answer only
    continues: bool = False  # the answer begins with all of `instead_of`'s, which was cut
    add: tuple[ToAdd, ...] = ()  # read just before the question
    rereads: bool = False  # so are the files that were added earlier and have changed


class NewConversation(Command, frozen=True):
    pass


class Resume(Command, frozen=True):
    """Go on from a saved conversation; answered by `Branch`. It opens no cache."""

    conversation: str


class Undo(Command, frozen=True):
    """Go back to before a turn, or the last; answered by `Branch`. `Flip` brings it back.

    If something was added since the last turn, only that is taken back.
    """

    turn: str | None = None


class Flip(Command, frozen=True):
    """Go to another branch at this turn or the nearest fork before it, or to what was undone; answered by `Branch`."""

    turn: str | None = None
    by: int = 1


class Trim(Command, frozen=True):
    """Go on without the oldest turns; answered by `Branch`. They stay in the transcript."""

    keep: int | None = None  # None keeps those that fill half of the room
    question: str = ""  # a question that did not fit; its tokens are subtracted from the room first


class BuildTail(Command, frozen=True):
    """Build tailM for the current n; answered by `TailBuilt`, then `Status`. Once gated, it is switched on."""

    fit: bool = True
    gate: bool = True
    questions_file: str | None = None


class BuildIndex(Command, frozen=True):
    """Build or upload what is missing of this spec's index; answered by `IndexBuilt`."""

    spec: str


class Examine(Command, frozen=True):
    """Compare one step of this conversation with exact attention; answered by `Examined`."""

    turn: int  # counted from 0 over the last `Branch`'s turns and the `Answered` events since, but for "undone" ones
    step: int  # within that answer


class Compare(Command, frozen=True):
    """Score the last answer against `full`; answered by `Compared`, or by `CompareIsSlow` unless `confirmed`."""

    confirmed: bool = False
