"""What a cache is and where it lives. The manifest is written last, so a folder without one is not a cache."""

import hashlib
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from kvtui.errors import KvtuiError
from kvtui.messages import FileSpan

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
SEGMENT_TOKENS = 4096


class Identity(Struct, frozen=True):
    """All that decides K and V, apart from the tokens."""

    model: str
    revision: str
    dtype: str
    weights: str | None
    yarn_factor: float | None


class Shape(Struct, frozen=True):
    """Of the layers with full attention."""

    layers: tuple[int, ...]  # the model's numbers for them; everywhere else a layer is an index into this
    heads: int
    kv_heads: int
    dim: int
    scale: float


class Origin(Struct, frozen=True):
    """The settings that lead to this cache again."""

    model: str
    dataset: str
    context: int | None
    system: str | None
    dtype: str | None
    weights: str | None


class Segment(Struct, frozen=True):
    name: str
    tokens: int
    size: int  # of its file


class Versioned(Struct, frozen=True):
    version: int


T = TypeVar("T", bound=Versioned)


class Manifest(Versioned, frozen=True):
    fingerprint: str
    identity: Identity
    shape: Shape
    origin: Origin
    tokens: int
    segments: list[Segment]
    files: list[FileSpan]
    prefill_s: float


def segment_names(identity: Identity, ids: bytes) -> list[str]:
    """For little-endian int32 ids: each name hashes the model and all tokens up to that segment's end."""
    digest, names = hashlib.sha256(msgspec.json.encode(identity)), []
    for start in range(0, len(ids), 4 * SEGMENT_TOKENS):
        digest.update(ids[start : start + 4 * SEGMENT_TOKENS])
        names.append(digest.hexdigest()[:16])
    return names


def decode_versioned(data: bytes | str, kind: type[T], path: Path) -> T:
    try:
        version = msgspec.json.decode(data, type=Versioned).version
        if version > FORMAT_VERSION:
            raise KvtuiError(f"{path} has format {version}, and this kvtui reads up to {FORMAT_VERSION}. Update kvtui.")
        return msgspec.json.decode(data, type=kind)
    except msgspec.DecodeError as error:
        raise Damaged(path, str(error)) from error


class Damaged(KvtuiError):
    def __init__(self, path: Path, how: str) -> None:
        super().__init__(f"{path} is damaged ({how}). Delete it, and kvtui will compute it again.")


def read_manifest(folder: Path) -> Manifest | None:
    path = folder / MANIFEST
    return decode_versioned(path.read_bytes(), Manifest, path) if path.exists() else None


def write_manifest(folder: Path, manifest: Manifest) -> None:
    with appearing(folder / MANIFEST) as draft:
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(manifest)))


def last_used(cache_dir: Path) -> Origin | None:
    """Opening a cache touches its folder, and none of its files."""
    for path in sorted(cache_dir.glob(f"*/*/*/{MANIFEST}"), key=lambda path: -path.parent.stat().st_mtime):
        try:
            return decode_versioned(path.read_bytes(), Manifest, path).origin
        except (KvtuiError, OSError):  # reported when someone asks for that cache
            continue
    return None


@contextmanager
def appearing(path: Path, refusal: Callable[[Path, OSError], KvtuiError] | None = None) -> Iterator[Path]:
    """Yield a draft to write. It takes the name `path` only once it is whole and on the disk."""
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise (refusal or cannot_write)(path, error) from error
    finally:
        if draft.exists():
            draft.unlink()


def cannot_write(
    path: Path, error: OSError, way_out: str = "Make room there, or choose another folder with --cache-dir."
) -> KvtuiError:
    return KvtuiError(f"Cannot write {path}: {error.strerror or error}. {way_out}")
