"""Tells kvtui's exports and prompt history by their first bytes, whatever their names. Every release's are known."""

import re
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
    """Empty for a file that kvtui did not write."""
    if _HISTORY.match(_head(path)):
        return "kvtui's prompt history"
    return EXPORT if is_export(path) else ""


def is_export(path: Path) -> bool:
    """The npz, the SVG and an analysis's plots are not told here: they are skipped as binaries and images."""
    head = _head(path)
    if path.suffix == ".csv" and head.startswith(b"layer,"):  # an analysis's table, beside its report or one below
        return any(_REPORT.match(_head(folder / "report.md")) for folder in path.parents[:2])
    return _ANY.match(head) is not None


def _head(path: Path) -> bytes:
    try:
        if not path.is_file():  # opening a pipe would wait for its writer
            return b""
        with path.open("rb") as file:
            return file.read(_HEAD)
    except OSError:  # reported when it is read
        return b""
