"""A Jupyter notebook, with a page for each cell and what it printed."""

import re
import warnings
from collections.abc import Iterator
from typing import Any, BinaryIO

import nbformat

from kvtui.corpus.decoding import decoded
from kvtui.corpus.formats.marks import without_colours
from kvtui.corpus.reading import Item

_OBJECT = re.compile(r"<[^\n]*>")  # the repr of something that shows itself in another way


def read(file: BinaryIO, legacy: str | None) -> Iterator[Item]:
    text, remarks = decoded(file.read(), legacy)
    yield from remarks
    with warnings.catch_warnings(action="ignore"):  # about cells without ids, which are of no use here
        cells = nbformat.convert(nbformat.reader.reads(text), 4).cells
    for cell in cells:
        printed = "\n".join(map(_as_shown, _outputs(cell.get("outputs", ())))).strip("\n")
        source = f"```\n{cell.source}\n```" if cell.cell_type == "code" and cell.source.strip() else cell.source
        yield f"{source}\nOutput:\n{printed}" if printed else source


def _outputs(outputs: list[Any]) -> list[str]:
    """A stream is stored in the pieces in which it was flushed."""
    found: list[list[str]] = []
    stream = None
    for output in outputs:
        if stream is None or output.get("name") != stream:
            found.append([])
        stream = output.get("name")
        found[-1].append(_output_text(output))
    return ["".join(pieces) for pieces in found]


def _output_text(output: Any) -> str:
    if output.output_type == "error":
        return f"{output.ename}: {output.evalue}"
    data = output.get("data", {})
    plain = str(output.get("text") or data.get("text/plain", ""))
    if rich := data.get("text/markdown") or data.get("text/latex"):
        return str(rich)
    if "text/html" in data and (not plain or _OBJECT.fullmatch(plain) or "<table" in data["text/html"]):
        from kvtui.corpus.formats.html import html_text

        return html_text(data["text/html"]).strip("\n") or plain
    return plain


def _as_shown(text: str) -> str:
    """A progress bar goes back to the start of its line, and only its last state is seen."""
    lines = without_colours(text).rstrip("\n").split("\n")
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)
