"""A safetensors file as kvtui stores it: with a header that has checksums of itself and of each tensor."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open

from kvtui.kv.faults import Damaged, cannot_read
from kvtui.kv.manifest import T, Versioned, decode_versioned, require_sealed, sealed

_HEADER = "kvtui"


class Named(Versioned, frozen=True):
    """A header with the file's own name, so that a file that was renamed or swapped is refused."""

    file: str | None = None


class _AnyHeader(Named, frozen=True):
    xxh3: dict[str, str] | None = None  # of each tensor
    checksum: str = ""


def checksum(dtype: str, shape: Sequence[int], data: np.ndarray) -> str:
    """Of a tensor's type, shape and bytes, without a copy."""
    digest = xxhash.xxh3_64(f"{dtype}{list(shape)}".encode())
    digest.update(data.data)  # every version of xxhash releases the GIL here, and not all do in the one-call form
    return digest.hexdigest()


def metadata_for(header: Versioned, checksums: Mapping[str, str]) -> dict[str, str]:
    """All under one key: safetensors writes several in any order, and equal files should have equal bytes."""
    return {_HEADER: msgspec.json.encode(sealed(msgspec.to_builtins(header) | {"xxh3": checksums})).decode()}


class StoredFile:
    """Its header has been checked. The first files had no checksums, and for them `has_checksums` is false."""

    def __init__(self, path: Path, file: Any) -> None:
        self.path, self.file, self._header = path, file, (file.metadata() or {}).get(_HEADER, "")
        self.names: list[str] = file.keys()
        found = self.header(_AnyHeader)
        self._checksums, self.has_checksums = found.xxh3 or {}, found.xxh3 is not None or bool(found.checksum)
        if self.has_checksums:
            require_sealed(self._header, path)
            if self._checksums.keys() != set(self.names):
                raise Damaged(path, "its checksums are not those of its tensors")
        if found.file not in (None, path.name):
            raise Damaged(path, f"it was saved as {found.file}")

    def header(self, kind: type[T]) -> T:
        return decode_versioned(self._header, kind, self.path)

    def require(self, name: str, found: str) -> None:
        if found != self._checksums[name]:
            raise Damaged(self.path, f"the checksum of its {name} is wrong")


@contextmanager
def opened(path: Path, framework: Literal["pt", "np"]) -> Iterator[StoredFile]:
    try:
        path.open("rb").close()  # safetensors calls every file that it cannot open missing
        with safe_open(path, framework) as file:
            yield StoredFile(path, file)
    except PermissionError as error:
        raise cannot_read(path, error) from error
    except (SafetensorError, OSError, msgspec.DecodeError) as error:
        raise Damaged(path, str(error)) from error
