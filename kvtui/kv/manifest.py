"""What a cache is and where it lives. The manifest is written last, so a folder without one is not a cache."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import msgspec
from msgspec import Struct

from kvtui.errors import KvtuiError
from kvtui.kv.atomic import appearing
from kvtui.kv.faults import Damaged, cannot_read
from kvtui.messages import FileSpan

FORMAT_VERSION = 1
MANIFEST_VERSION = 2  # since 2, a segment can be shorter than its file, and queries can lie in other files
MANIFEST, UNFINISHED, TEXT_FILE = "manifest.json", "unfinished.json", "text.safetensors"
SEGMENT_TOKENS = 4096
FINGERPRINT = "[0-9a-f]" * 16  # as a glob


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


class Origin(Struct, frozen=True, omit_defaults=True):
    """The settings that lead to this cache again."""

    model: str
    dataset: str
    context: int | None
    system: str | None
    dtype: str | None
    weights: str | None
    encoding: str | None = None
    exclude: tuple[str, ...] = ()


class Segment(Struct, frozen=True):
    """A block that a text pins: the first `tokens` rows of a file in its folder."""

    name: str
    tokens: int
    size: int  # of its file


class Calibration(Struct, frozen=True):
    """The calibration queries of a slightly shorter text, which are used where they lie."""

    tokens: int  # that text's length
    files: list[str]  # the names of its segments


class Versioned(Struct, frozen=True):
    NEWEST: ClassVar[int] = FORMAT_VERSION
    version: int


T = TypeVar("T", bound=Versioned)


class Unfinished(Versioned, frozen=True, forbid_unknown_fields=True):
    """Takes the manifest's place while the prefill runs, so that a list of caches can say what this one is."""

    NEWEST: ClassVar[int] = MANIFEST_VERSION
    origin: Origin
    tokens: int
    checksum: str = ""
    segments: list[Segment] = []  # as they are planned
    calibration: Calibration | None = None


class Manifest(Versioned, frozen=True, forbid_unknown_fields=True):
    NEWEST: ClassVar[int] = MANIFEST_VERSION
    fingerprint: str
    identity: Identity
    shape: Shape
    origin: Origin
    tokens: int
    segments: list[Segment]
    files: list[FileSpan]
    prefill_s: float
    checksum: str = ""  # of the other fields; the first manifests had none
    calibration: Calibration | None = None

    @property
    def query_files(self) -> list[str]:
        """The names of the files that have its calibration queries."""
        names = [segment.name for segment in self.segments]
        return [*self.calibration.files, names[-1]] if self.calibration else names

    @property
    def pinned(self) -> list[str]:
        """The names of all its files of K and V."""
        return list(dict.fromkeys([segment.name for segment in self.segments] + self.query_files))

    def has_files_in(self, folder: Path) -> bool:
        return all(segment_path(folder, name).exists() for name in self.pinned)


Description = TypeVar("Description", Manifest, Unfinished)


def segment_names(identity: Identity, ids: bytes) -> list[str]:
    """For little-endian int32 ids: each name hashes the model and all tokens up to that segment's end."""
    digest, names = hashlib.sha256(msgspec.json.encode(identity)), []
    for start in range(0, len(ids), 4 * SEGMENT_TOKENS):
        digest.update(ids[start : start + 4 * SEGMENT_TOKENS])
        names.append(digest.hexdigest()[:16])
    return names


def first_segments(segments: list[Segment], tokens: int) -> list[Segment]:
    """Those of the first tokens. The last may become a part of its file."""
    kept = []
    for segment in segments:
        if tokens > 0:
            kept.append(Segment(segment.name, min(tokens, segment.tokens), segment.size))
        tokens -= segment.tokens
    return kept


def segment_path(folder: Path, name: str) -> Path:
    return folder / f"kv-{name}.safetensors"


def state_path(folder: Path, name: str) -> Path:
    return folder / f"state-{name}.safetensors"


def cache_folders(cache_dir: Path, model_type: str = "*") -> list[Path]:
    """Finished or not."""
    return sorted(filter(is_cache_folder, cache_dir.glob(f"*/{model_type}/{FINGERPRINT}")))


def is_cache_folder(path: Path) -> bool:
    """By its files as well as its name: the cache's folder may be one that other programs use too."""
    own = (UNFINISHED, TEXT_FILE, segment_path(path, "*").name)
    return path.match(FINGERPRINT) and any(any(path.glob(name)) for name in own)


def decode_versioned(data: bytes | str, kind: type[T], path: Path) -> T:
    try:
        version = msgspec.json.decode(data, type=Versioned).version
        if version > kind.NEWEST:
            raise KvtuiError(f"{path} has format {version}, and this kvtui reads up to {kind.NEWEST}. Update kvtui.")
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Damaged(path, str(error)) from error


def sealed(fields: dict[str, Any]) -> dict[str, Any]:
    """With a `checksum` of the other fields."""
    digest = hashlib.sha256(msgspec.json.encode(fields | {"checksum": ""}, order="sorted"))
    return fields | {"checksum": digest.hexdigest()[:16]}


def require_sealed(text: str, path: Path) -> None:
    if (fields := msgspec.json.decode(text)) != sealed(fields):
        raise Damaged(path, "its checksum is wrong")


def read_description(path: Path, kind: type[Description]) -> Description | None:
    try:
        data = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise cannot_read(path, error) from error
    description = decode_versioned(data, kind, path)
    if description.checksum:
        require_sealed(data.decode(errors="replace"), path)
    return description


def write_description(path: Path, description: Manifest | Unfinished) -> None:
    with appearing(path) as draft:
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(sealed(msgspec.to_builtins(description)))))


def read_manifest(folder: Path) -> Manifest | None:
    return read_description(folder / MANIFEST, Manifest)


def prefilled_ns(folder: Path) -> int:
    """When the cache was made; 0 if it is gone."""
    try:
        return (folder / MANIFEST).stat().st_mtime_ns
    except OSError:
        return 0


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_description(folder / MANIFEST, manifest)


def require_sizes(folder: Path, manifest: Manifest) -> None:
    """Raises OSError for a segment that is missing."""
    for segment in manifest.segments:
        path = segment_path(folder, segment.name)
        if (size := path.stat().st_size) != segment.size:
            raise Damaged(path, f"{size:,} bytes where the manifest says {segment.size:,}")


def by_last_use(folders: Iterable[Path]) -> Iterator[tuple[Path, Manifest]]:
    """The finished caches among them, the latest first. Opening a cache touches its folder, and none of its files."""
    touched = []
    for folder in folders:
        with suppress(OSError):
            touched.append((folder.stat().st_mtime, folder))
    for _, folder in sorted(touched, reverse=True):
        with suppress(KvtuiError):  # reported when someone asks for that cache
            if manifest := read_manifest(folder):
                yield folder, manifest
