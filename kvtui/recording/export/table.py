"""CSV: one row for each new token, with its strongest sources."""

import codecs
import csv
from typing import BinaryIO

from kvtui.recording.export.transcript import Transcript
from kvtui.units import printable

_SOURCES = 3
_COLUMNS = (
    *("conversation", "turn", "prompt", "step", "seconds", "token", "text", "retriever", "probability"),
    *(f"source{rank}_{part}" for rank in range(1, _SOURCES + 1) for part in ("file", "line", "share", "text")),
)


def _cell(value: object) -> object:
    """A spreadsheet runs a cell that begins like a formula, and shows one with an apostrophe before it."""
    if not isinstance(value, str):
        return round(value, 4) if isinstance(value, float) else value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@", "＝", "＋", "－", "＠")) else text


def write(transcript: Transcript, file: BinaryIO) -> None:
    # Without the byte order mark, Excel reads UTF-8 as Latin-1.
    writer = csv.writer(codecs.getwriter("utf-8-sig")(file), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(_COLUMNS)
    for turn_number, turn in enumerate(transcript.turns):
        for number, step, _, sources in transcript.tokens(turn):
            prompt = turn.prompt if number == turn.first else ""  # it may be pages long
            row: list[object] = [turn.conversation, turn_number, prompt, number, transcript.recording.seconds(number)]
            row += [step.token, step.text, step.retriever, step.probability]
            for source in sources[:_SOURCES]:
                row += [source.file, source.line, source.share, transcript.excerpt(source)]
            writer.writerow([*map(_cell, row), *[None] * (len(_COLUMNS) - len(row))])
