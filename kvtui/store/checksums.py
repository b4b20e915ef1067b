"""A safetensors file as kvtui stores it: its metadata has a header, and a checksum of that and of each tensor."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open

from kvtui.store.faults import Damaged, cannot_read
from kvtui.store.manifest import T, Versioned, decode_versioned

_HEADER, _CHECKSUMS = "kvtui", "xxh3"


class Named(Versioned, frozen=True):
    """The header of a file whose name says all, so that another file cannot take its place."""

    file: str | None = None


def checksum(dtype: str, shape: Sequence[int], data: np.ndarray) -> str:
    """Of a tensor's bytes, where they lie."""
    digest = xxhash.xxh3_64(f"{dtype}{list(shape)}".encode())
    digest.update(data.data)  # every version of xxhash releases the GIL here, and not all do in the one-call form
    return digest.hexdigest()


def metadata_for(header: Versioned, checksums: Mapping[str, str]) -> dict[str, str]:
    encoded = msgspec.json.encode(header)
    listed = msgspec.json.encode({_HEADER: xxhash.xxh3_64_hexdigest(encoded), **checksums})
    return {_HEADER: encoded.decode(), _CHECKSUMS: listed.decode()}


class StoredFile:
    """Its header has been checked. The first files had no checksums, and for them `has_checksums` is false."""

    def __init__(self, path: Path, file: Any) -> None:
        self.path, self.file, metadata = path, file, file.metadata() or {}
        self.names: list[str] = file.keys()
        self._header = metadata.pop(_HEADER, "")
        named = self.header(Named).file
        self.has_checksums = bool(metadata)
        self._checksums: dict[str, str] = {}
        if self.has_checksums:
            self._checksums = msgspec.json.decode(metadata.get(_CHECKSUMS, "{}"), type=dict[str, str])
            if self._checksums.keys() != {_HEADER, *self.names}:
                raise Damaged(path, "its checksums are not those of its tensors")
            if self._checksums[_HEADER] != xxhash.xxh3_64_hexdigest(self._header.encode()):
                raise Damaged(path, "its header's checksum is wrong")
        if named not in (None, path.name):
            raise Damaged(path, f"it was saved as {named}")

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
