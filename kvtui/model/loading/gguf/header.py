"""Read a GGUF file's metadata and table of tensors, and check every count against the file's size.

`gguf.GGUFReader` trusts every count, and takes seconds over a vocabulary. Nothing here imports torch.
"""

import functools
import hashlib
import math
import os
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType, quants

from kvtui.errors import KvtuiError
from kvtui.model.loading.part import Part
from kvtui.units import format_bytes

# Each limit is several times the largest in a published model.
MOST_HEADER_BYTES, MOST_STRINGS, MOST_ENTRIES = 64 * 2**20, 2**21, 2**16
SPLIT = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
ARCHITECTURE = "general.architecture"
_FIRST_READ = 2**16
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")
_AGAIN = "Download it again."
ANOTHER_FILE = "Take another GGUF of this model, as in -m owner/repo:Q4_K_M."
_NOT_MODELS = {"mmproj": "a vision or audio projector", "adapter": "a LoRA adapter", "imatrix": "an importance matrix"}
_FOREIGN = {
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`",
    b"<": "a web page. Download the file itself",
    b"PK": "a zip archive or a PyTorch checkpoint. Give a .gguf file",
    **dict.fromkeys((b"lmgg", b"fmgg", b"tjgg"), "in GGML, the format before GGUF. Download a newer file"),
}


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: tuple[int, ...]  # in torch's order
    type: GGMLQuantizationType
    part: Part
    start: int

    @property
    def row_bytes(self) -> int:
        weights, size = GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // weights * size

    @property
    def size(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes

    def rows(self, start: int, stop: int) -> np.ndarray:
        """Read these rows as they are stored: uint8 [rows, bytes]."""
        data = self.part.read(self.start + start * self.row_bytes, (stop - start) * self.row_bytes)
        return np.frombuffer(data, np.uint8).reshape(-1, self.row_bytes)

    def floats(self) -> np.ndarray:
        return quants.dequantize(self.rows(0, math.prod(self.shape[:-1])), self.type).reshape(self.shape)


@dataclass(frozen=True)
class Header:
    name: str  # the name of the first file
    metadata: dict[str, Any]  # arrays of numbers are numpy arrays
    tensors: dict[str, TensorInfo]
    digest: str

    @property
    def architecture(self) -> str:
        return str(self.metadata[ARCHITECTURE])

    def get(self, key: str, default: Any = None) -> Any:
        """Look up a key under the architecture's prefix."""
        return self.metadata.get(f"{self.architecture}.{key}", default)


def damaged(name: str, why: str) -> KvtuiError:
    return KvtuiError(f"{name} is damaged: {why}. {_AGAIN}")


def malformed(name: str, why: str) -> KvtuiError:
    """For a whole file that was written wrongly, which another download would not mend."""
    return KvtuiError(f"{name} is damaged: {why}. {ANOTHER_FILE}")


class _Reader:
    def __init__(self, part: Part) -> None:
        self.part, self.at, self.strings_left = part, 0, MOST_STRINGS
        self.data = part.read(0, min(part.size, _FIRST_READ))

    def reach(self, end: int) -> None:
        name, size = self.part.name, self.part.size
        if end > MOST_HEADER_BYTES:
            raise damaged(name, f"its header claims {end:,} bytes, and {format_bytes(MOST_HEADER_BYTES)} is the limit")
        if end > size:
            raise KvtuiError(f"{name} is cut short: it ends inside its header, at {size:,} bytes. {_AGAIN}")
        if end > (held := len(self.data)):
            self.data += self.part.read(held, min(max(end, 4 * held), size, MOST_HEADER_BYTES) - held)

    def take(self, count: int) -> bytearray:
        self.reach(self.at + count)
        self.at += count
        return self.data[self.at - count : self.at]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def count(self, what: str, most: int, code: str = "Q") -> int:
        if (count := self.number(code)) > most:
            raise damaged(self.part.name, f"it claims {count:,} {what}, and {most:,} is the limit")
        return int(count)

    def strings(self, count: int) -> list[str]:
        found, data, at = [], self.data, self.at  # inlined, as calls would double the time for a vocabulary
        for _ in range(count):
            if (start := at + 8) > len(data):
                self.reach(start)
            if (at := start + _LENGTH.unpack_from(data, at)[0]) > len(data):
                self.reach(at)
            found.append(data[start:at].decode(errors="replace"))
        self.at = at
        return found

    def value(self, key: str) -> Any:
        kind, count = self.number("I"), None
        if kind == GGUFValueType.ARRAY:
            kind, count = self.number("I"), self.count(f"entries in {key[:80]}", self.strings_left)
        if kind == GGUFValueType.STRING:
            self.strings_left -= count or 0
            return self.strings(1)[0] if count is None else self.strings(count)
        if kind not in _NUMBERS:
            raise damaged(self.part.name, f"the key {key[:80]!r} has the unknown type {kind}")
        code = _NUMBERS[kind]
        if count is None:
            return self.number(code)
        return np.frombuffer(self.take(count * struct.calcsize(code)), f"<{code}")

    def counts(self) -> tuple[int, int]:
        """Check the magic and the version, and return the numbers of tensors and of keys."""
        name = self.part.name
        if not self.data.startswith(b"GGUF"):
            kinds = (kind for start, kind in _FOREIGN.items() if self.data.lstrip().startswith(start))
            other = "of another format. Give a .gguf file, or the folder of a safetensors model"
            raise KvtuiError(f"{name} is not a GGUF file: it is {next(kinds, other if self.data else 'empty')}.")
        self.take(4)
        if (version := self.number("I")) not in (2, 3):
            kind = "big-endian" if version in (2 << 24, 3 << 24) else f"version {version}"
            raise KvtuiError(f"{name} is GGUF {kind}, and kvtui reads little-endian versions 2 and 3. Get another.")
        return self.count("tensors", MOST_ENTRIES), self.count("keys", MOST_ENTRIES)

    def pairs(self, count: int) -> Iterator[tuple[str, Any]]:
        for _ in range(count):
            [key] = self.strings(1)
            yield key, self.value(key)

    def tensor(self) -> tuple[str, tuple[int, ...], GGMLQuantizationType, int]:
        name = self.strings(1)[0][:200]
        shape = tuple(self.number("Q") for _ in range(self.count(f"dimensions for {name}", 4, "I")))[::-1]
        number, offset = self.number("I"), self.number("Q")
        kind = GGMLQuantizationType(number) if number in GGML_QUANT_SIZES else None
        if kind is None or not _can_dequantise(kind):
            raise KvtuiError(
                f"{self.part.name} stores {name} as {kind.name if kind else f'type {number}'}, which kvtui cannot "
                "read. Choose a file of another type, such as Q4_K_M."
            )
        if not shape or 0 in shape or shape[-1] % GGML_QUANT_SIZES[kind][0]:
            raise damaged(self.part.name, f"{name} has the shape {list(shape)}, which {kind.name} cannot hold")
        return name, shape, kind, offset


def _can_dequantise(kind: GGMLQuantizationType) -> bool:
    return kind.name in ("F32", "F16") or hasattr(quants, kind.name)


def _read_part(part: Part) -> tuple[dict[str, Any], list[TensorInfo], bytearray]:
    reader = _Reader(part)
    tensor_count, key_count = reader.counts()
    metadata = dict(reader.pairs(key_count))
    entries = [reader.tensor() for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment.bit_count() != 1:
        raise damaged(part.name, "its alignment is not a power of two")
    end = first = reader.at + -reader.at % alignment
    tensors = [TensorInfo(name, shape, kind, part, first + offset) for name, shape, kind, offset in entries]
    for tensor in sorted(tensors, key=lambda each: each.start):
        if tensor.start < end:
            raise damaged(part.name, f"{tensor.name} overlaps the tensor before it")
        if (end := tensor.start + tensor.size) > part.size:
            raise KvtuiError(
                f"{part.name} is cut short or damaged: {tensor.name} ends at byte {end:,}, and the file has "
                f"{part.size:,}. {_AGAIN}"
            )
    return metadata, tensors, reader.data[: reader.at]


def read_header(parts: list[Part]) -> Header:
    """Read a model's header from all its files, which must be in order."""
    name, digest = parts[0].name, hashlib.sha256()
    metadata: dict[str, Any] = {}
    tensors: dict[str, TensorInfo] = {}
    for number, part in enumerate(parts):
        own, infos, data = _read_part(part)
        place = own.get("split.no", 0), own.get("split.count", 1)
        if not all(isinstance(each, int) for each in place):
            raise damaged(part.name, "its place among the parts is not a number")
        if (place[0], place[1] or 1) != (number, len(parts)):  # a merged file has a count of 0
            raise KvtuiError(
                f"{part.name} is part {place[0] + 1} of {place[1] or 1}, but its name makes it part {number + 1} of "
                f"{len(parts)}. Keep all parts in one folder, under the names that they came with."
            )
        for info in infos:
            if tensors.setdefault(info.name, info) is not info:
                raise damaged(part.name, f"it has {info.name} twice")
        metadata = metadata or own
        digest.update(data)
    kind = "mmproj" if str(metadata.get(ARCHITECTURE)) == "clip" else str(metadata.get("general.type"))
    if kind in _NOT_MODELS:
        raise KvtuiError(f"{name} is {_NOT_MODELS[kind]}, not a language model. Give the model's own file.")
    if not isinstance(metadata.get(ARCHITECTURE), str):
        raise damaged(name, "it names no architecture")
    if not np.array_equal(expected := metadata.get("split.tensors.count", len(tensors)), len(tensors)):
        raise damaged(name, f"its parts have {len(tensors):,} tensors of {expected}")
    return Header(name, metadata, tensors, digest.hexdigest())


def read_files(paths: list[Path]) -> Header:
    """Read the header of files on disk. The last result is cached until one of the files changes."""
    try:
        return _read_files(tuple((path, path.stat().st_size, path.stat().st_mtime_ns) for path in paths))
    except OSError as error:
        raise KvtuiError(f"{error.filename} cannot be read: {error.strerror}.") from error


@functools.lru_cache(1)
def _read_files(stamps: tuple[tuple[Path, int, int], ...]) -> Header:
    return read_header([Part.on_disk(path) for path, _, _ in stamps])


def parts_of(path: Path) -> list[Path]:
    """Return the paths of all files of the split model that this file belongs to."""
    if not os.path.isfile(path):  # noqa: PTH113 (pathlib raises on an odd name)
        raise KvtuiError(f"There is no file {path}. Check the path, or give owner/repo:Q4_K_M for a file on the hub.")
    # The file itself may be a link, as in the hub's folder, and its parts lie beside the link.
    folder = path.parent.resolve()
    paths = [folder / name for name in part_names(path.name)]
    if missing := [each.name for each in paths if not each.is_file()]:
        raise KvtuiError(
            f"{path} is one of {len(paths)} parts, and {missing[0]} is missing. Download all into the same folder."
        )
    return paths


def peek_architecture(path: Path) -> str | None:
    """Read only a GGUF's architecture, which comes before its vocabulary. Returns None for any other file."""
    try:
        reader = _Reader(Part.on_disk(path))
        return next((str(value) for key, value in reader.pairs(reader.counts()[1]) if key == ARCHITECTURE), None)
    except (KvtuiError, OSError):
        return None


def part_names(name: str) -> list[str]:
    """Return the names of all files of the split model that this file belongs to."""
    count = int(found[2]) if (found := SPLIT.search(name)) else 0
    return [SPLIT.sub(f"-{number + 1:05}-of-{count:05}", name) for number in range(count)] or [name]
