"""Bytes as text. Every line ends in LF, and no byte-order mark is kept."""

import codecs
import io
import re
from collections.abc import Iterator
from typing import BinaryIO

from kvtui.corpus.blobs import may_be_base64, without_base64
from kvtui.corpus.reading import Remark, Unreadable
from kvtui.errors import UsageError
from kvtui.units import counted

HEAD = 4 * 2**20  # bytes that decide whether a file is text, and in which encoding
BLOCK = 2**16  # characters
_CONTROL = re.compile("[\x01-\x08\x0e-\x19\x1c-\x1f\x80-\x84\x86-\x9f]")


def encoding_named(name: str) -> str:
    """Python's name for it, so that two spellings name one cache."""
    try:
        b"a".decode(name, "replace")  # `lookup` also knows codecs that are not for text
        return codecs.lookup(name).name
    except (LookupError, ValueError):
        raise UsageError(f"There is no encoding {name!r}. Give one such as cp1252, cp1251, gbk or shift_jis.") from None


def encoding_of(data: bytes, legacy: str | None = None) -> str:
    """`legacy` is for what is not Unicode, and is guessed if None. Raises `Unreadable` for what is not text."""
    if data.startswith(b"%PDF-"):
        raise _binary()
    sound, damaged = _as_utf8(data)
    is_seven_bit = data.isascii() and b"\x1b$" in data  # the escape of ISO-2022-JP
    is_utf8 = (data.isascii() or len(data) == HEAD or sound > 0) and damaged <= (0 if legacy else sound)
    if is_utf8 and b"\0" not in data and not is_seven_bit:
        return "utf-8"

    import chardet

    era = chardet.EncodingEra.MODERN_WEB
    found = chardet.detect(data, encoding_era=era, max_bytes=len(data), prefer_superset=True, compat_names=False)
    name = (found["encoding"] or "").removesuffix("-sig")
    encoding = name if name.startswith("utf") else legacy or name or "utf-8"
    text = data.decode(encoding, "replace")
    if (
        "\0" in text
        and len(words := text.replace("\0", "").split()) > 1
        and "".join(words).isprintable()
        and not damaged
    ):
        advice = f"is text with {counted(text.count(chr(0)), 'NUL character')}, as a crash leaves them. Remove them"
        raise Unreadable("text with NUL characters", f"{advice}, as `tr -d '\\000'` does.")
    if "\0" in text or not (name or is_seven_bit) or _only_looks_wide(data, text, encoding):
        raise _binary()
    return encoding


def _only_looks_wide(data: bytes, text: str, encoding: str) -> bool:
    """Small integers, or legacy text with a stray NUL, pass for UTF-16 or UTF-32 without a byte-order mark."""
    if not encoding.endswith(("-le", "-be")) or text.startswith("\ufeff"):
        return False
    lost_its_lines = data.count(b"\n") > 2 * data.count(b"\0") and " " not in text  # a wide line end has a NUL
    return lost_its_lines or bool(_CONTROL.search(text)) or not (text.isascii() or re.search(r"\W", text))


def _as_utf8(data: bytes) -> tuple[int, int]:
    """How many characters beyond ASCII are sound, and how many are damaged. A cut last one is neither."""
    text = codecs.utf_8_decode(data, "replace", False)[0]
    damaged = text.count("\ufffd") - data.count("\ufffd".encode())
    return len(text) - len(text.encode("ascii", "ignore")) - damaged, damaged


def _binary() -> Unreadable:
    return Unreadable("binary", "is binary, or text in an encoding that kvtui does not read. Save it as UTF-8.")


def decoded(data: bytes, legacy: str | None = None, label: str | None = None) -> tuple[str, list[Remark]]:
    """`label` is the encoding that the data declares. Only `legacy` and a byte-order mark count for more."""
    encoding = encoding_of(data, legacy or label)
    if label and not legacy and encoding == "utf-8" and not (data.isascii() or data.startswith(codecs.BOM_UTF8)):
        encoding = label  # it also reads as UTF-8, so the remark gives the way out
    else:
        legacy = legacy or label
    return (text := _text(data, encoding)), _remarks(text, encoding, legacy)


def _text(data: bytes, encoding: str) -> str:
    return io.TextIOWrapper(io.BytesIO(data), encoding, "replace").read().removeprefix("\ufeff")


def decode_text(data: bytes) -> str | None:
    """None for what is not text."""
    try:
        return decoded(data)[0]
    except Unreadable:
        return None


def text_blocks(file: BinaryIO, legacy: str | None = None) -> Iterator[str | Remark]:
    """No text for a blank file."""
    encoding = encoding_of(head := file.read(HEAD), legacy)
    if encoding == "utf-8" and not legacy and not head.startswith(codecs.BOM_UTF8) and _as_utf8(head)[1]:
        way_out = "--encoding utf-8 reads it with \ufffd"
        raise Unreadable(f"damaged UTF-8 ({way_out})", f"is damaged UTF-8. {way_out} for each invalid byte.")
    if len(head) < HEAD:
        text = _text(head, encoding)
        yield from [*_remarks(text, encoding, legacy), *without_base64(text)] if text.strip() else []
        return
    file.seek(0)
    with io.TextIOWrapper(file, encoding, errors="replace") as reader:
        block = _block(reader).removeprefix("\ufeff")
        while block:
            yield from _remarks(block, encoding, legacy)
            yield from [Remark("NUL characters are left out of {}.")] * ("\0" in block)
            yield from without_base64(block.replace("\0", ""))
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
