"""Bytes as text, in the encoding that chardet finds. Every line ends in LF, and no byte-order mark is kept."""

import codecs
import io
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO

import webencodings

from kvtui.corpus.blobs import may_be_base64, without_base64
from kvtui.corpus.reading import Remark, Unreadable
from kvtui.errors import UsageError

HEAD = 4 * 2**20  # bytes that decide whether a file is text, and in which encoding
BLOCK = 2**16  # characters


def encoding_named(name: str) -> str:
    """Python's name for it, so that two spellings name one cache."""
    try:
        b"a".decode(name, "replace")  # `lookup` also knows codecs that are not for text
        return codecs.lookup(name).name
    except (LookupError, ValueError):
        raise UsageError(f"There is no encoding {name!r}. Give one such as cp1252, cp1251, gbk or shift_jis.") from None


def labelled_encoding(label: str) -> str | None:
    """What a browser takes the label of a page or a mail for."""
    if (found := webencodings.lookup(label)) is None or found.name == "replacement":
        return None
    aliases = {"gbk": "gb18030", "x-user-defined": "cp1252", "utf-16le": "utf-8", "utf-16be": "utf-8"}
    return aliases.get(found.name, found.codec_info.name)


def encoding_of(data: bytes, legacy: str | None = None) -> str | None:
    """`legacy` is for what is not Unicode. None for damaged UTF-8. Raises `Unreadable` for a binary."""
    from chardet import EncodingEra, detect

    found = detect(data, encoding_era=EncodingEra.MODERN_WEB, prefer_superset=True, max_bytes=max(len(data), 1))
    name = found["encoding"] and codecs.lookup(found["encoding"]).name
    if name in ("cp1252", None) and data.isascii() and b"\0" not in data:  # to chardet, a log in colours is binary
        return "utf-8"
    if not name or "\0" in data.decode(name, "replace"):  # chardet takes many a small binary for UTF-16
        why = "binary, or text with NULs" if name or found["mime_type"] == "application/octet-stream" else "binary"
        raise Unreadable(why, "is binary, or text with NUL or other control characters. Save it as plain UTF-8.")
    if name.startswith("utf"):
        return name
    # One accent gives chardet no confidence either, but damaged UTF-8 has sound characters too.
    last_resort = "cp1252" if data.decode(errors="ignore").isascii() else None
    return legacy or (name if round(found["confidence"], 2) else last_resort)


def decoded(data: bytes, legacy: str | None = None, label: str | None = None) -> tuple[str, list[Remark]]:
    """`label` is the encoding that the data declares. Only `legacy` and a byte-order mark count for more."""
    encoding = encoding_of(data, legacy or label) or "utf-8"
    if label and not legacy and encoding == "utf-8" and not data.isascii():
        encoding = label
    text = io.TextIOWrapper(io.BytesIO(data), encoding, "replace").read()
    return text, _remarks(text, encoding, legacy)


def decode_text(data: bytes) -> str | None:
    """None for what is not text."""
    with suppress(Unreadable):
        return decoded(data)[0]
    return None


def text_blocks(file: BinaryIO, legacy: str | None = None) -> Iterator[str | Remark]:
    """No text for a blank file."""
    if not (encoding := encoding_of(head := file.read(HEAD), legacy)):
        way_out = "--encoding utf-8 reads it with \ufffd"
        advice = f"is damaged UTF-8, or in an encoding that you must name. {way_out} for each invalid byte."
        raise Unreadable(f"damaged UTF-8 or an unknown encoding ({way_out})", advice)
    file.seek(0)
    with io.TextIOWrapper(file, encoding, errors="replace") as reader:
        block = reader.read() if len(head) < HEAD else _block(reader)
        while block if len(head) == HEAD else block.strip():
            yield from [Remark("NUL characters are left out of {}.")] * ("\0" in block)
            yield from [*_remarks(block, encoding, legacy), *without_base64(block.replace("\0", ""))]
            block = _block(reader)


def _block(reader: io.TextIOWrapper) -> str:
    """It ends at a line's end, and outside base64, where either comes soon."""
    lines = [reader.read(BLOCK), reader.readline(HEAD)]
    while len(lines) < BLOCK and (len(lines) == 2 or may_be_base64(lines[-1])):
        lines.append(reader.readline(BLOCK))
        if not lines[-1].endswith("\n"):
            break
    return "".join(lines)


def _remarks(text: str, encoding: str, legacy: str | None) -> list[Remark]:
    way_out = "" if legacy else " If that is wrong, give --encoding."
    named = [] if encoding.startswith("utf") else [Remark(f"Read as {encoding}: {{}}.{way_out}")]
    return named + [Remark("Damaged characters stand as \ufffd in {}.")] * ("\ufffd" in text)
