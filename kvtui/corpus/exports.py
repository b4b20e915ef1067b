"""Tells kvtui's exports and prompt history by their first bytes, whatever their names. Every release's are known."""

import re
from contextlib import suppress
from pathlib import Path

EXPORT = "an export of kvtui's"
_HISTORY = re.compile(rb'\{\s*"version": \d+,\s*"prompts": \[')
_HEAD = 4096  # bytes
_REPORT = re.compile(rb"# Analysis of [^\n]+ on [^\n]+, [\d,]+ tokens\r?\n")
_KINDS = {
    "html": rb"<!doctype html>.*default-src 'none'; style-src 'sha256-.*<title>kvtui: ",
    "md": rb"# kvtui: [^\n]*\n\s*[^\n]+ \xc2\xb7 (?:[\d,]+ tokens in [\d,]+ files? \xc2\xb7 |a saved conversation)",
    "json": rb'\{\s*"version": \d+,\s*"model": "[^\n]*?",\s*"dataset": "[^\n]*?",\s*"context_tokens": \d+,\s*"device"',
    "csv": rb'"?conversation"?,"?turn"?,"?prompt"?,"?step"?,"?seconds"?,"?token"?,"?text"?,"?retriever"?,',
    "kvrec": rb"\x89kvtui recording\r\n",
    "analysis": _REPORT.pattern,
}
_ANY = re.compile(rb"(?:\xef\xbb\xbf)?(?:%b)" % b"|".join(_KINDS.values()), re.DOTALL)


def why_own(path: Path) -> str:
    """Empty for another program's file. The npz, the SVG and plots are skipped anyway, as binaries and images."""
    if _HISTORY.match(head := _head(path)):
        return "kvtui's prompt history"
    is_table = path.suffix == ".csv" and head.startswith(b"layer,")  # an analysis's, beside its report or one below
    reports = [_head(folder / "report.md") for folder in path.parents[:2]] if is_table else []
    return EXPORT if _ANY.match(head) or any(map(_REPORT.match, reports)) else ""


def _head(path: Path) -> bytes:
    with suppress(OSError):  # reported when it is read
        if path.is_file():  # opening a pipe would wait for its writer
            with path.open("rb") as file:
                return file.read(_HEAD)
    return b""
