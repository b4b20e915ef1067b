"""JSON: the turns, their tokens, and the sources of both, with all text as it was."""

import json
from typing import Any, BinaryIO

import msgspec

from kvtui.recording.export.transcript import SOURCES, Token, Transcript
from kvtui.recording.reader import Turn
from kvtui.recording.sources import Source, Tally

VERSION = 1
_OF_THE_CACHE = ("model", "dataset", "context_tokens", "device", "dtype", "layers", "heads", "kv_heads", "files")
_OF_AN_ANSWER = ("finish", "first_token_s", "tokens_per_s", "read_share")


def _source(transcript: Transcript, source: Source) -> dict[str, Any]:
    place = {name: getattr(source, name) for name in ("file", "line", "start", "stop", "peak")}
    return place | {"share": round(source.share, 4), "text": transcript.text.excerpt(source.start, source.stop)}


def _token(transcript: Transcript, token: Token) -> dict[str, Any]:
    return {
        "step": token.number,
        "seconds": round(transcript.recording.seconds(token.number), 4),
        **{name: getattr(token.step, name) for name in ("token", "text", "retriever", "probability", "alternatives")},
        "sources": [_source(transcript, source) for source in token.sources],
    }


def _turn(transcript: Transcript, turn: Turn) -> dict[str, Any]:
    tally = Tally(transcript.text)
    tokens = [_token(transcript, token) for token in transcript.tokens(turn, tally)]
    return {
        "conversation": turn.conversation,
        "prompt": turn.prompt,
        "answer": transcript.answer(turn),
        "retrievers": transcript.retrievers(turn),
        **{name: getattr(turn.answered, name, None) for name in _OF_AN_ANSWER},
        "sources": [_source(transcript, source) for source in tally.sources(SOURCES)],
        "tokens": tokens,
    }


def write(transcript: Transcript, file: BinaryIO) -> None:
    document = {
        "version": VERSION,
        **{name: getattr(transcript.ready, name) for name in _OF_THE_CACHE},
        "settings": transcript.recording.settings,
        "cut": transcript.recording.cut,
        "turns": [_turn(transcript, turn) for turn in transcript.turns],
    }
    # msgspec writes nan as null, as JSON needs; json writes ASCII, so that no control code can reach a terminal.
    file.write(json.dumps(msgspec.json.decode(msgspec.json.encode(document))).encode() + b"\n")
