"""Tensors backed by a file, so that they can exceed RAM."""

import math
import mmap
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from kvtui.store.faults import cannot_write


def mapped_empty(size: Sequence[int], dtype: torch.dtype, folder: Path) -> Tensor:
    """The file has no name, and goes when the tensor does."""
    count = math.prod(size) * dtype.itemsize
    if count == 0:
        return torch.empty(size, dtype=dtype)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            if hasattr(os, "posix_fallocate"):  # a full disk is an error now, and not a SIGBUS later
                os.posix_fallocate(file.fileno(), 0, count)
            file.truncate(count)
            return torch.frombuffer(mmap.mmap(file.fileno(), count), dtype=dtype).view(*size)
    except OSError as error:
        raise cannot_write(folder, error) from error
