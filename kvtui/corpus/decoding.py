"""Bytes as text, with "\\n" for every line end and no byte-order mark."""

import io
from collections.abc import Iterator
from functools import partial
from typing import BinaryIO

from charset_normalizer import from_bytes

HEAD = 4 * 2**20  # bytes that decide whether a file is text, and in which encoding
BLOCK = 2**16  # characters


class Unreadable(Exception):
    """`why` is a few words for a list of skipped files; `advice` completes a sentence that starts with the name."""

    def __init__(self, why: str, advice: str) -> None:
        self.why, self.advice = why, advice


def not_text() -> Unreadable:
    advice = "is binary, or text in an encoding that kvtui does not read. Save it as plain text in UTF-8."
    return Unreadable("binary", advice)


def decode_text(data: bytes, legacy: str | None = None) -> str | None:
    """None for binary data. `legacy` is the encoding of what is not Unicode, where the data declares one."""
    encoding = _text_encoding(data, legacy)
    return None if encoding is None else io.TextIOWrapper(io.BytesIO(data), encoding).read().removeprefix("\ufeff")


def text_blocks(file: BinaryIO) -> Iterator[str]:
    """Nothing for a blank file."""
    head = file.read(HEAD)
    if len(head) < HEAD:
        text = decode_text(head)
        if text is None:
            raise not_text()
        if text.strip():
            yield text
        return
    encoding = _text_encoding(_whole_characters(head))
    if encoding is None:
        raise not_text()
    file.seek(0)
    with io.TextIOWrapper(file, encoding, errors="replace") as reader:
        yield reader.read(BLOCK).removeprefix("\ufeff")
        yield from iter(partial(reader.read, BLOCK), "")


def _text_encoding(data: bytes, legacy: str | None = None) -> str | None:
    # Sampling no text (chunk_size=0) leaves the first encoding that is valid. With samples, the library scores how
    # natural each reading looks, and takes some short UTF-8 texts for Windows-1252.
    encodings = ["utf_8", "utf_16", "utf_32", legacy or "cp1252"]
    match = from_bytes(data, steps=1, chunk_size=0, cp_isolation=encodings, preemptive_behaviour=False).best()
    return None if match is None or "\0" in str(match) or data.startswith(b"%PDF-") else match.encoding


def _whole_characters(head: bytes) -> bytes:
    """Cut where neither a UTF-8 continuation byte nor the second half of a UTF-16 pair follows."""
    for end in range(len(head) - 4, len(head) - 256, -4):
        if not 0x80 <= head[end] <= 0xBF and not any(0xDC <= byte <= 0xDF for byte in head[end : end + 2]):
            return head[:end]
    return head
