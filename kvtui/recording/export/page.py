"""One HTML page that holds all it needs. Its policy admits only its own style and script, and no request."""

import base64
import hashlib
import zlib
from importlib.resources import files
from typing import Any, BinaryIO

import jinja2
import msgspec

from kvtui.recording.export.page_data import PageData
from kvtui.recording.export.transcript import SOURCES, Transcript
from kvtui.recording.sources import Tally
from kvtui.units import printable


def _asset(name: str) -> str:
    return (files(__package__) / name).read_text(encoding="utf-8")


def _digest(source: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


def _packed(data: PageData) -> str:
    """The JSON's size, the JSON, and the planes: deflated, in base64."""
    description, planes = data.finish()
    head, deflater = msgspec.json.encode(description), zlib.compressobj()
    # A block for each part, so that each has a Huffman code of its own.
    parts = [len(head).to_bytes(4, "little") + head, *planes]
    blocks = [deflater.compress(part) + deflater.flush(zlib.Z_BLOCK) for part in parts]
    return base64.b64encode(b"".join((*blocks, deflater.flush()))).decode()


def write(transcript: Transcript, file: BinaryIO) -> None:
    data = PageData(transcript)
    turns: list[dict[str, Any]] = []
    for turn in transcript.turns:
        tally, pieces = Tally(transcript.text), []
        for token in transcript.tokens(turn, tally):
            data.add_token(token)
            pieces.append(token.step.text)
        data.end_turn(turn.count, tally.sources(SOURCES))
        turns.append({"turn": turn, "pieces": pieces, "figures": transcript.figures(turn)})
    style, script = _asset("page.css"), _asset("page.js")
    environment = jinja2.Environment(
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.from_string(_asset("page.html")).render(
        dataset=transcript.ready.dataset,
        facts=transcript.facts(),
        cut=transcript.recording.cut_notice,
        turns=turns,
        style=style,
        script=script,
        style_digest=_digest(style),
        script_digest=_digest(script),
        data=_packed(data),
    )
    file.write(page.encode())
