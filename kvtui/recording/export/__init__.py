"""A recording in other formats: the turns to export, each token with its sources. Writers are imported on use."""

import os
import pkgutil
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from kvtui.chat.citations import Source, Tally, sources
from kvtui.chat.context_text import ContextText
from kvtui.errors import KvtuiError
from kvtui.kv.atomic import appearing
from kvtui.kv.faults import cannot_write
from kvtui.messages import Step
from kvtui.messages.citations import WEAK_SUPPORT, Citation, is_weak
from kvtui.messages.error_bar import HIGH_ERROR, error_phrase, is_high
from kvtui.messages.step_arrays import Reading
from kvtui.recording.conversations import RecordedTurn
from kvtui.recording.reader import Recording
from kvtui.units import counted, format_duration, printable

_WRITERS = {  # by file extension
    "html": "page:write", "md": "markdown:write", "json": "text:write_json", "csv": "text:write_csv",
    "npz": "arrays:write",
}  # fmt: skip
FORMATS = tuple(_WRITERS)
HOLDS_TEXT = "An export holds passages of your text, and your questions."
SOURCES = 5  # of each token, and of each answer
_ENDINGS = {
    "length": "cut at the limit on new tokens",
    "window": "cut at the end of the model's window",
    "stopped": "stopped",
    "undone": "stopped, and forgotten by the model",
}


class Token(NamedTuple):
    number: int  # of its step in the recording
    step: Step  # without its arrays
    reading: Reading | None
    sources: list[Source]  # in the text
    with_turns: list[Source]  # the same lines ranked together with those of earlier turns


class Cited(NamedTuple):
    """The sources and the support of a whole answer."""

    sources: Sequence[Source | Citation]
    support: float | None


class ExportedTurns:
    """The turns to export: for each conversation, the branch that was last in view."""

    def __init__(self, recording: Recording, last_conversation: bool, progress: Callable[[float], None]) -> None:
        self.recording, self.ready, self.text = recording, recording.require_ready(), recording.text
        conversations, self.progress = recording.conversations, progress
        chosen = [
            at for at in range(len(conversations.branches)) if not last_conversation or at == conversations.latest
        ]
        self.turns = [turn for at in chosen for turn in conversations.branches[at]]
        self.steps = [number for turn in self.turns for number in turn.steps]
        shown = {turn.id for turn in self.turns}
        self._left_out = sum(t.conversation in chosen and t.count > 0 and t.id not in shown for t in recording.turns)
        self._read = 0

    def context(self, turn: RecordedTurn) -> ContextText:
        """The text, followed by any earlier turns that were in this answer's context."""
        return self.text.with_chat(turn.chat)

    def tokens(self, turn: RecordedTurn, tally: Tally | None = None, ranked: bool = True) -> Iterator[Token]:
        """Yield the answer's tokens, and add their picks to `tally`. With `ranked`, each token gets its sources."""
        text = self.context(turn)
        for number in turn.steps:
            self.progress(self._read / len(self.steps))
            self._read += 1
            reading, found, with_turns = self.recording.reading(number), [], []
            if reading and ranked:
                found = with_turns = sources(reading.positions, reading.weights, text, SOURCES)
                if turn.chat:
                    with_turns = sources(reading.positions, reading.weights, text, SOURCES, turns=True)
            if reading and tally:
                tally.add(reading.positions, reading.weights)
            yield Token(number, self.recording.bare_step(number), reading, found, with_turns)

    def cited(self, turn: RecordedTurn, tally: Tally | None = None) -> Cited:
        """The answer's sources. Pass a `tally` that `tokens` has filled, to avoid reading the steps again."""
        if turn.restored and turn.answered:
            return Cited(turn.answered.sources, turn.answered.support)
        if tally is None:
            tally = Tally(self.context(turn))
            deque(self.tokens(turn, tally, ranked=False), 0)
        return Cited(tally.sources(SOURCES), tally.support())

    def answer(self, turn: RecordedTurn) -> str:
        if turn.restored and turn.answered:
            return turn.answered.answer
        return "".join(self.recording.bare_step(number).text for number in turn.steps)

    def retrievers(self, turn: RecordedTurn) -> list[str]:
        if turn.restored and turn.answered:
            return turn.answered.retrievers
        return list(dict.fromkeys(self.recording.bare_step(number).retriever for number in turn.steps))

    def note_after(self, turn: RecordedTurn) -> str:
        """What changed after a conversation's last turn, such as the text that it cites."""
        conversations = self.recording.conversations
        last = conversations.branches[turn.conversation][-1]
        return conversations.notes.get(turn.conversation, "") if turn is last else ""

    def passage(self, turn: RecordedTurn, source: Source | Citation) -> str:
        """The source's text. A saved citation carries its own copy, because the files may have changed since."""
        return source.text if isinstance(source, Citation) else self.context(turn).excerpt(source.start, source.stop)

    def excerpt(self, turn: RecordedTurn, source: Source | Citation) -> str:
        """The source's text, on one line."""
        return " ".join(printable(self.passage(turn, source)).split())

    def overview(self) -> list[str]:
        ready = self.ready
        if not ready.layers:
            return [ready.model, "a saved conversation"]
        text = f"{ready.context_tokens:,} tokens in {counted(len(ready.files), 'file')}"
        return [ready.model, text if ready.has_text else "no text", f"{ready.device}, {ready.dtype}"]

    def notices(self) -> list[str]:
        left_out = f"Left out, as undone or on another branch: {counted(self._left_out, 'answer')}."
        return [notice for notice in (self.recording.cut_notice, self._left_out and left_out) if notice]

    def warnings(self, turn: RecordedTurn, cited: Cited) -> list[str]:
        error = turn.answered.estimated_error if turn.answered else None
        return [WEAK_SUPPORT] * is_weak(cited.support) + [HIGH_ERROR] * is_high(error)

    def figures(self, turn: RecordedTurn) -> list[str]:
        answered, retrievers = turn.answered, " → ".join(self.retrievers(turn))
        count = answered.new_tokens if answered and turn.restored else turn.count
        parts = [retrievers and f"retriever {retrievers}", counted(count, "token")]
        if answered:
            if answered.tokens_per_s is not None:
                parts.append(f"{answered.tokens_per_s:.1f} tokens a second")
            if answered.first_token_s is not None and answered.first_token_s < 1e9:
                parts.append(f"began after {format_duration(max(0.0, answered.first_token_s))}")
            if answered.read_share:
                what = "the text and earlier turns" if turn.chat else "the text"
                what = what if self.ready.has_text else "the conversation"
                parts.append(f"each head read {answered.read_share * 100:.3g}% of {what} in full")
            parts += error_phrase(answered.estimated_error), _ENDINGS.get(answered.finish, "")
        else:
            parts.append("unfinished")
        return [part for part in parts if part]


class Exists(KvtuiError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} exists. Name another file, or add --force to overwrite it.")


def export(
    recording: Recording,
    to: str,
    path: Path,
    overwrite: bool = False,
    last_conversation: bool = False,
    progress: Callable[[float], None] = lambda share: None,
) -> None:
    """`to` is one of FORMATS, or "kvrec" for a copy. `progress` may raise, and then nothing is written."""
    if isinstance(recording.path, Path) and path.is_file() and path.samefile(recording.path):
        raise KvtuiError(f"{path} is the recording itself. Name another file.")
    exported = ExportedTurns(recording, last_conversation, progress)
    if to in ("kvrec", "npz") and not exported.ready.layers:
        raise KvtuiError(f"No text is open, so there are no tokens for {to}. Choose html, md, json or csv.")
    with writing(path, overwrite) as file:
        if to == "kvrec":
            recording.copy_to(file)
        else:
            pkgutil.resolve_name(f"{__name__}.{_WRITERS[to]}")(exported, file)
        progress(1.0)


@contextmanager
def writing(path: Path, overwrite: bool) -> Iterator[BinaryIO]:
    """Write a file atomically: it appears whole or not at all."""

    def require_room() -> None:
        if path.exists() and not path.is_file():
            raise KvtuiError(f"{path} is {'a folder' if path.is_dir() else 'not a plain file'}. Name a file.")
        if os.path.lexists(path) and not overwrite:
            raise Exists(path)

    def refusal(_: Path, error: OSError) -> KvtuiError:
        return cannot_write(path, error, "Make room, or name another file.")

    require_room()
    with appearing(path.resolve(), refusal) as draft, draft.open("wb") as file:
        yield file
        require_room()  # it may have been made in the meantime
