"""The conversation with each answer's sources, to read or to paste."""

import re
from collections.abc import Iterator
from typing import BinaryIO

from kvtui.recording.export.transcript import SOURCES, Transcript
from kvtui.recording.sources import Tally
from kvtui.units import printable

# Markup anywhere; what begins a list or underlines a heading; and what would be linked unasked.
_MARKUP = re.compile(r"[\\`*_\[\]<>&|~#$@]|^[-+=:]|:(?=//)|(?<=www)\.", re.IGNORECASE)


def _line(text: str) -> str:
    text = _MARKUP.sub(r"\\\g<0>", " ".join(printable(text).split()))
    return re.sub(r"^(\d+)([.)])", r"\1\\\2", text)


def _block(text: str, prefix: str = "") -> str:
    """Keeps the lines and their indentation."""
    lines = [line.expandtabs(4) for line in printable(text).strip().split("\n")]
    kept = ["&nbsp;" * (len(line) - len(line.lstrip())) + _line(line) if line.strip() else "" for line in lines]
    breaks = ["  " if line and after else "" for line, after in zip(kept, [*kept[1:], ""], strict=True)]
    return "\n".join(prefix + line + end for line, end in zip(kept, breaks, strict=True))


def _paragraphs(transcript: Transcript) -> Iterator[str]:
    yield f"# kvtui: {_line(transcript.ready.dataset)}"
    yield _line(" · ".join(transcript.facts()))
    if transcript.recording.cut:
        yield f"**{_line(transcript.recording.cut_notice)}**"
    conversation = None
    for number, turn in enumerate(transcript.turns, 1):
        if turn.conversation != conversation:
            conversation = turn.conversation
            yield f"## Conversation {conversation + 1}"
        yield f"### Question {number}"
        yield _block(turn.prompt, "> ")
        yield _block(transcript.answer(turn))
        yield f"*{_line(' · '.join(transcript.figures(turn)))}*"
        tally = Tally(transcript.text)
        for _ in transcript.tokens(turn, tally, ranked=False):
            pass
        rows = [
            f"| {source.share:.0%} | {_line(f'{source.file}:{source.line}')} | {_line(transcript.excerpt(source))} |"
            for source in tally.sources(SOURCES)
        ]
        if rows:
            yield "\n".join(["| Share | Source | Passage |", "|--:|---|---|", *rows])


def write(transcript: Transcript, file: BinaryIO) -> None:
    file.write(("\n\n".join(filter(None, _paragraphs(transcript))) + "\n").encode())
