"""safetensors files that appear whole, each with a versioned header saying what it was made for."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from kvtui.store.manifest import FORMAT_VERSION, Damaged, T, Versioned, appearing, decode_versioned

_HEADER = "kvtui"


def save_tensors(path: Path, tensors: Mapping[str, Tensor], header: Versioned | None = None) -> None:
    metadata = {_HEADER: msgspec.json.encode(header or Versioned(FORMAT_VERSION)).decode()}
    with appearing(path) as draft:
        try:
            save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, draft, metadata)
        except SafetensorError as error:  # how it reports a full disk
            raise OSError(str(error)) from error


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise Damaged(path, str(error)) from error


def read_header(path: Path, kind: type[T]) -> T:
    with _opened(path) as file:
        return decode_versioned((file.metadata() or {}).get(_HEADER, ""), kind, path)


def map_tensors(path: Path) -> dict[str, Tensor]:
    """Views of the memory-mapped file: nothing is read until it is touched."""
    read_header(path, Versioned)
    with _opened(path) as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 - it is no dict
