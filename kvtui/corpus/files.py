"""The user's files and folders as documents that are read only when their turn comes."""

import io
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from charset_normalizer import from_bytes

from kvtui.corpus.secrets import holds_private_key
from kvtui.corpus.text import Document
from kvtui.corpus.walk import display_name, walk, why_unreadable
from kvtui.errors import KvtuiError

HEAD = 4 * 2**20  # bytes that decide whether a file is text, and in which encoding
BLOCK = 2**16  # characters
ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


class NotText(Exception):
    """The file is binary, or in an encoding that is not read."""


def decode_text(data: bytes) -> str | None:
    """With "\\n" for every line end and no byte-order mark; None for binary data."""
    encoding = _text_encoding(data)
    return None if encoding is None else io.TextIOWrapper(io.BytesIO(data), encoding).read().removeprefix("\ufeff")


def read_text(path: Path | str) -> str:
    """A whole file that the user named, decoded like `decode_text`."""
    return "".join(_named_blocks(Path(path)))


def file_document(path: Path) -> Document:
    return _document(display_name(path.name), path.stat().st_size, partial(_named_blocks, path))


def folder_documents(folder: Path, skipped: list[tuple[str, str]]) -> list[Document]:
    """`skipped` grows now by what names alone tell, and later by what reading does."""
    reported: set[str] = set()

    def blocks(name: str, path: Path) -> Iterator[str]:
        why = ""
        try:
            text = _blocks(path)
            first = next(text, "")
            if not first:
                why = "empty"
            elif holds_private_key(first):
                why = "holds a private key"
            else:
                yield first
                yield from text
        except NotText:
            why = "binary"
        except OSError as error:
            why = why_unreadable(error)
        if why and name not in reported:
            reported.add(name)
            skipped.append((name, why))

    return [_document(name, size, partial(blocks, name, path)) for name, path, size in walk(folder.resolve(), skipped)]


def cannot_read(path: Path | str, error: OSError) -> KvtuiError:
    name = display_name(str(path))
    if isinstance(error, FileNotFoundError):
        return KvtuiError(f"There is no file {name}. Check the path.")
    way_out = (
        "Name a file inside it." if isinstance(error, IsADirectoryError) else "Check the path and its permissions."
    )
    return KvtuiError(f"Cannot read {name}: {error.strerror or error}. {way_out}")


def _document(name: str, size: int, stream: Callable[[], Iterator[str]]) -> Document:
    return Document(name, size, lambda: "".join(stream()), stream)


def _named_blocks(path: Path) -> Iterator[str]:
    try:
        yield from _blocks(path)
    except NotText:
        raise KvtuiError(
            f"{display_name(str(path))} is binary, or text in an encoding that kvtui does not read. "
            "Save it as plain text in UTF-8, or name another file."
        ) from None
    except OSError as error:
        raise cannot_read(path, error) from error


def _blocks(path: Path) -> Iterator[str]:
    """Nothing for a blank file."""
    with path.open("rb") as file:
        head = file.read(HEAD)
        if len(head) < HEAD or not file.seekable():  # a pipe cannot be read twice
            text = decode_text(head + file.read())
            if text is None:
                raise NotText
            if text.strip():
                yield text
            return
        encoding = _text_encoding(_whole_characters(head))
        if encoding is None:
            raise NotText
        file.seek(0)
        with io.TextIOWrapper(file, encoding, errors="replace") as reader:
            yield reader.read(BLOCK).removeprefix("\ufeff")
            yield from iter(partial(reader.read, BLOCK), "")


def _text_encoding(data: bytes) -> str | None:
    # Sampling no text (chunk_size=0) leaves the first encoding that is valid. With samples, the library scores how
    # natural each reading looks, and takes some short UTF-8 texts for Windows-1252.
    match = from_bytes(data, steps=1, chunk_size=0, cp_isolation=ENCODINGS, preemptive_behaviour=False).best()
    return None if match is None or "\0" in str(match) or data.startswith(b"%PDF-") else match.encoding


def _whole_characters(head: bytes) -> bytes:
    """Cut where neither a UTF-8 continuation byte nor the second half of a UTF-16 pair follows."""
    for end in range(len(head) - 4, len(head) - 256, -4):
        if not 0x80 <= head[end] <= 0xBF and not any(0xDC <= byte <= 0xDF for byte in head[end : end + 2]):
            return head[:end]
    return head
