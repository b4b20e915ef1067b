"""The exports for scripts and spreadsheets: JSON and CSV."""

import codecs
import csv
import json
from collections.abc import Sequence
from typing import Any, BinaryIO

import msgspec

from kvtui.chat.citations import Source, Tally
from kvtui.messages.citations import Citation
from kvtui.recording.conversations import RecordedTurn
from kvtui.recording.export import SOURCES, ExportedTurns, Token
from kvtui.units import printable

JSON_VERSION = 1
_OF_THE_CACHE = ("model", "dataset", "context_tokens", "device", "dtype", "layers", "heads", "kv_heads", "files")
_OF_AN_ANSWER = ("finish", "first_token_s", "tokens_per_s", "read_share", "estimated_error")
_CSV_SOURCES = 3
_CSV_COLUMNS = (
    *("conversation", "turn", "prompt", "step", "seconds", "token", "text", "retriever", "probability"),
    *(f"source{rank}_{part}" for rank in range(1, _CSV_SOURCES + 1) for part in ("file", "line", "share", "text")),
)


def _source(exported: ExportedTurns, turn: RecordedTurn, source: Source | Citation) -> dict[str, Any]:
    place = {name: getattr(source, name) for name in ("file", "line", "place", "start", "stop", "peak")}
    return place | {"share": round(source.share, 4), "text": exported.passage(turn, source)}


def _earlier_turns(exported: ExportedTurns, turn: RecordedTurn, ranked: list[Source]) -> list[dict[str, Any]]:
    described = (_source(exported, turn, source) for source in ranked if source.in_turn)
    return [{name: value for name, value in each.items() if name not in ("file", "line")} for each in described]


def _token(exported: ExportedTurns, turn: RecordedTurn, token: Token) -> dict[str, Any]:
    return {
        "step": token.number,
        "seconds": round(exported.recording.seconds(token.number), 4),
        **{name: getattr(token.step, name) for name in ("token", "text", "retriever", "probability", "alternatives")},
        "sources": [_source(exported, turn, source) for source in token.sources],
        "earlier_turns": _earlier_turns(exported, turn, token.with_turns),
    }


def _turn(exported: ExportedTurns, turn: RecordedTurn) -> dict[str, Any]:
    tally = Tally(exported.context(turn))
    tokens = [_token(exported, turn, token) for token in exported.tokens(turn, tally)]
    cited = exported.cited(turn, tally)
    return {
        "conversation": turn.conversation,
        "restored": turn.restored,
        "note": turn.note,
        "prompt": turn.prompt,
        "answer": exported.answer(turn),
        "retrievers": exported.retrievers(turn),
        **{name: getattr(turn.answered, name, None) for name in _OF_AN_ANSWER},
        "sources": [_source(exported, turn, source) for source in cited.sources],
        "earlier_turns": _earlier_turns(exported, turn, tally.sources(SOURCES, turns=True)) if turn.chat else [],
        "context_tokens": None if turn.restored else exported.context(turn).length,
        "support": cited.support,
        "tokens": tokens,
    }


def write_json(exported: ExportedTurns, file: BinaryIO) -> None:
    document = {
        "version": JSON_VERSION,
        **{name: getattr(exported.ready, name) for name in _OF_THE_CACHE},
        "settings": exported.recording.settings,
        "cut": exported.recording.cut,
        "turns": [_turn(exported, turn) for turn in exported.turns],
    }
    # msgspec writes nan as null, as JSON needs; json writes ASCII, so that no control code can reach a terminal.
    file.write(json.dumps(msgspec.json.decode(msgspec.json.encode(document))).encode() + b"\n")


def _cell(value: object) -> object:
    """A spreadsheet runs a cell that begins like a formula, and shows one with an apostrophe before it."""
    if not isinstance(value, str):
        return round(value, 4) if isinstance(value, float) else value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@", "＝", "＋", "－", "＠")) else text


def write_csv(exported: ExportedTurns, file: BinaryIO) -> None:
    # Without the byte order mark, Excel reads UTF-8 as Latin-1.
    writer = csv.writer(codecs.getwriter("utf-8-sig")(file), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(_CSV_COLUMNS)

    def write_row(turn: RecordedTurn, row: list[object], sources: Sequence[Source | Citation]) -> None:
        for source in sources[:_CSV_SOURCES]:
            row += [source.file, source.line, source.share, exported.excerpt(turn, source)]
        writer.writerow([*map(_cell, row), *[None] * (len(_CSV_COLUMNS) - len(row))])

    for turn_number, turn in enumerate(exported.turns):
        if turn.restored:  # its tokens were not kept, so one row has the whole answer
            whole = [exported.answer(turn), " ".join(exported.retrievers(turn)), None]
            write_row(
                turn,
                [turn.conversation, turn_number, turn.prompt, None, None, None, *whole],
                exported.cited(turn).sources,
            )
        for number, step, _, sources, _ in exported.tokens(turn):
            prompt = turn.prompt if number == turn.first else ""  # it may be pages long
            row: list[object] = [turn.conversation, turn_number, prompt, number, exported.recording.seconds(number)]
            write_row(turn, [*row, step.token, step.text, step.retriever, step.probability], sources)
