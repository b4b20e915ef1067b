"""A shard's folder: Qdrant's files, and a label with their cache's fingerprint and their checksums."""

import errno
import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec

from kvtui.kv.catalogue import disk_sizes
from kvtui.kv.context import Context
from kvtui.kv.faults import Damaged
from kvtui.kv.manifest import FORMAT_VERSION, Versioned, decode_versioned
from kvtui.retrieval.indexes.contract import NOT_BUILT

LABEL = "kvtui.json"
NO_GRAPH = "no graph"
_BLOCK = 2**16
_ZEROS = bytes(_BLOCK)


class ShardLabel(Versioned, frozen=True):
    fingerprint: str
    name: str
    tokens: int
    graph: bool


class FullShardLabel(ShardLabel, frozen=True):
    centre: list[float]  # the mean that was subtracted from every key
    files: dict[str, str]  # path -> digest
    seal: str = ""  # a digest of the fields above

    def sealed(self) -> "FullShardLabel":
        digest = hashlib.sha256(msgspec.json.encode(msgspec.structs.replace(self, seal=""))).hexdigest()
        return msgspec.structs.replace(self, seal=digest[:16])


class Fault(Exception):
    """Why a shard cannot be used: a word or two, then perhaps a colon and details."""


def read_label(folder: Path, context: Context, graph: bool, kind: type[ShardLabel] = ShardLabel) -> ShardLabel:
    """Read and check a shard's label, without looking at Qdrant's files."""
    try:
        label = decode_versioned((folder / LABEL).read_bytes(), kind, folder / LABEL)
    except (OSError, Damaged):
        raise Fault(f"damaged: {LABEL} cannot be read" if folder.exists() else NOT_BUILT) from None
    if (label.version, label.fingerprint, label.tokens) != (FORMAT_VERSION, context.fingerprint, context.length):
        raise Fault("stale: built for another cache")
    if label.name != folder.name:
        raise Fault("stale: built for another head")
    if graph and not label.graph:
        raise Fault(NO_GRAPH)
    return label


def read_full_label(folder: Path, context: Context, graph: bool) -> FullShardLabel:
    label = read_label(folder, context, graph, FullShardLabel)
    assert isinstance(label, FullShardLabel)
    if label != label.sealed():
        raise Fault(f"damaged: {LABEL} has changed")
    return label


def verify(folder: Path, label: FullShardLabel, check: Callable[[], None]) -> None:
    """Check every file's digest. Qdrant has no checksums, and would search damaged vectors without an error."""
    for name, expected in label.files.items():
        try:
            if _digest(folder / name, check) != expected:
                raise Fault(f"damaged: {Path(name).name} has changed")
        except OSError as error:
            raise Fault(f"damaged: {Path(name).name} cannot be read ({error.strerror})") from None


def write_label(
    draft: Path, name: str, context: Context, graph: bool, centre: list[float], check: Callable[[], None]
) -> None:
    paths = sorted(filter(Path.is_file, draft.rglob("*")))
    files = {path.relative_to(draft).as_posix(): _digest(path, check) for path in paths}
    label = FullShardLabel(FORMAT_VERSION, context.fingerprint, name, context.length, graph, centre, files)
    (draft / LABEL).write_bytes(msgspec.json.encode(label.sealed()))


def allocated_bytes(folder: Path) -> int:
    """The disk space that is really used. Qdrant's files are sparse, and an empty shard appears to have 70 MB."""
    return disk_sizes(folder)[0]


def _digest(path: Path, check: Callable[[], None]) -> str:
    """Hash a file's length and its non-zero blocks, so that a sparse file and a filled copy have the same digest."""
    with path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        digest = hashlib.sha256(size.to_bytes(8, "little"))
        for start in _blocks_with_data(file, size):
            check()
            file.seek(start)
            if not _ZEROS.startswith(block := file.read(_BLOCK)):
                digest.update(start.to_bytes(8, "little"))
                digest.update(block)
    return digest.hexdigest()[:16]


def _blocks_with_data(file: BinaryIO, size: int) -> Iterator[int]:
    start = 0
    while start < size:
        try:
            start = file.seek(start, getattr(os, "SEEK_DATA", os.SEEK_SET)) // _BLOCK * _BLOCK
        except OSError as error:
            if error.errno == errno.ENXIO:  # only a hole is left
                return
            if error.errno != errno.EINVAL:  # the file system has no sparse files
                raise
        yield start
        start += _BLOCK
