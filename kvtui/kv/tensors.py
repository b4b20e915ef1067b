"""Tensors in files: safetensors that appear whole, each with a versioned header, and scratch that can exceed RAM."""

import math
import mmap
import os
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from kvtui.corpus.private import make_folders
from kvtui.kv.atomic import appearing
from kvtui.kv.checksums import Named, StoredFile, checksum, metadata_for, opened
from kvtui.kv.faults import cannot_write
from kvtui.kv.manifest import FORMAT_VERSION, T, Versioned


def _checksum(tensor: Tensor) -> str:
    data = tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()
    return checksum(str(tensor.dtype).removeprefix("torch."), tensor.shape, data)


def save_tensors(path: Path, tensors: Mapping[str, Tensor], header: Versioned | None = None) -> None:
    stored = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    checksums = {name: _checksum(tensor) for name, tensor in stored.items()}
    with appearing(path) as draft:
        try:
            save_file(stored, draft, metadata_for(header or Named(FORMAT_VERSION, path.name), checksums))
        except SafetensorError as error:  # how it reports a full disk
            raise OSError(str(error).rpartition("error: ")[2]) from error


def read_header(path: Path, kind: type[T]) -> T:
    with opened(path, "pt") as stored:
        return stored.header(kind)


def map_tensors(path: Path, check: Collection[str] | None = None) -> dict[str, Tensor]:
    """Views of the memory-mapped file. Each is read once for its checksum, or only those named in `check`."""
    with opened(path, "pt") as stored:
        return _mapped(stored, check)


def read_file(path: Path, kind: type[T]) -> tuple[T, dict[str, Tensor]]:
    """A header and tensors that belong together, even if another process replaces the file meanwhile."""
    with opened(path, "pt") as stored:
        return stored.header(kind), _mapped(stored, None)


def _mapped(stored: StoredFile, check: Collection[str] | None) -> dict[str, Tensor]:
    tensors = {name: stored.file.get_tensor(name) for name in stored.names}
    for name, tensor in tensors.items():
        if stored.has_checksums and (check is None or name in check):
            stored.require(name, _checksum(tensor))
    return tensors


def mapped_empty(size: Sequence[int], dtype: torch.dtype, folder: Path) -> Tensor:
    """The file has no name, and goes when the tensor does."""
    count = math.prod(size) * dtype.itemsize
    if count == 0:
        return torch.empty(size, dtype=dtype)
    try:
        make_folders(folder)
        with tempfile.TemporaryFile(dir=folder) as file:
            if hasattr(os, "posix_fallocate"):  # a full disk is an error now, and not a SIGBUS later
                os.posix_fallocate(file.fileno(), 0, count)
            file.truncate(count)
            return torch.frombuffer(mmap.mmap(file.fileno(), count), dtype=dtype).view(*size)
    except OSError as error:
        raise cannot_write(folder, error) from error
