"""Tensors in RAM: in huge pages for a CPU, and pinned so that CUDA kernels can read them in place."""

import contextlib
import math
import mmap
import os
import platform
import sys
import threading
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kvtui.errors import KvtuiError
from kvtui.units import format_bytes

_REGISTER_PORTABLE_AND_MAPPED = 3
_RUN_BYTES, _FAULT_BYTES = 2**26, 2**22
_MADV_FREE = 8  # Linux's number. A Python that was built with old headers lacks the name


class CannotPin(KvtuiError):
    pass


def _refusal(count: int, words: str) -> CannotPin:
    """CUDA calls any limit on pinning "out of memory", though RAM and the device may both have room."""
    if "out of memory" not in words:
        cause = f"CUDA says: {words}"
    elif "microsoft" in platform.release().lower():
        cause = "WSL2 limits pinned memory, whatever RAM is free"
    else:
        cause = "the driver's or the system's limit on pinned memory is reached"
    with contextlib.suppress(RuntimeError):  # the next launch would report this error as its own
        torch.zeros(1, device="cuda").add_(1)
    return CannotPin(f"{format_bytes(count)} of RAM could not be pinned: {cause}.")


def _unpin(address: int, pages: mmap.mmap) -> None:
    torch.cuda.cudart().cudaHostUnregister(address)


def _huge_pages(size: Sequence[int], dtype: torch.dtype) -> mmap.mmap:
    count = max(1, math.prod(size) * dtype.itemsize)
    pages = mmap.mmap(-1, count, flags=mmap.MAP_PRIVATE) if os.name == "posix" else mmap.mmap(-1, count)
    with contextlib.suppress(AttributeError, OSError):  # only Linux has huge pages to ask for
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def _as_tensor(array: np.ndarray, size: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(array)[: math.prod(size) * dtype.itemsize].view(dtype).view(*size)


def huge_empty(size: Sequence[int], dtype: torch.dtype) -> Tensor:
    """RAM in huge pages, where a scattered row costs no walk through the page tables."""
    return _as_tensor(np.frombuffer(_huge_pages(size, dtype), np.uint8), size, dtype)


class _FaultingIn(threading.Thread):
    """Pre-faults pages in the background. Each gets MADV_FREE, so it counts as free RAM until it is written to."""

    def __init__(self, count: int) -> None:
        super().__init__(name="kvtui-pages", daemon=True)
        self._pages, self._taken = _huge_pages([count], torch.uint8), False

    def run(self) -> None:
        array = np.frombuffer(self._pages, np.uint8)
        first = -array.ctypes.data % _FAULT_BYTES  # advice that ends inside a huge page would split it
        for start in range(first, len(array), _FAULT_BYTES):
            if self._taken:
                return
            array[start : start + _FAULT_BYTES : mmap.PAGESIZE] = 0  # numpy lets go of the GIL
            with contextlib.suppress(OSError):
                self._pages.madvise(_MADV_FREE, start, _FAULT_BYTES)

    def take(self) -> np.ndarray:
        self._taken = True
        self.join()  # from here on, its zeros would land in the weights
        return np.frombuffer(self._pages, np.uint8)


class HugePages:
    """A bump allocator for tensors that are freed together, so that small ones get huge pages too."""

    _ahead: _FaultingIn | None = None

    def __init__(self) -> None:
        ahead, HugePages._ahead = HugePages._ahead, None
        self._left = ahead.take() if ahead else np.empty(0, np.uint8)

    @staticmethod
    def fault_in(count: int) -> None:
        """Start pre-faulting `count` bytes in the background, for the next instance to use."""
        if count >= _RUN_BYTES and sys.platform == "linux":
            (ahead := _FaultingIn(_in_runs(count))).start()
            HugePages._ahead = ahead

    def empty(self, size: Sequence[int], dtype: torch.dtype) -> Tensor:
        count = math.prod(size) * dtype.itemsize
        if count > len(self._left):  # what is never touched takes no RAM
            self._left = np.frombuffer(_huge_pages([_in_runs(count)], torch.uint8), np.uint8)
        room, self._left = self._left[:count], self._left[count + -count % 64 :]
        return _as_tensor(room, size, dtype)


def _in_runs(count: int) -> int:
    return -(-count // _RUN_BYTES) * _RUN_BYTES


def pinned_empty(size: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Registered at its exact size: `pin_memory=True` rounds up to a power of two, and never gives memory back."""
    pages = _huge_pages(size, dtype)
    array, count = np.frombuffer(pages, np.uint8), len(pages)
    torch.from_numpy(array).zero_()  # faults the pages in on all cores; the driver would use one
    runtime = torch.cuda.cudart()
    status = runtime.cudaHostRegister(array.ctypes.data, count, _REGISTER_PORTABLE_AND_MAPPED)
    if status != runtime.cudaError.success:
        raise _refusal(count, runtime.cudaGetErrorString(status))
    # Tensors keep `array` alive, and the finaliser keeps the pages mapped until they are unregistered.
    weakref.finalize(array, _unpin, array.ctypes.data, pages).atexit = False
    return _as_tensor(array, size, dtype)


def pinned_briefly(size: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A pinned staging buffer for one copy. torch's allocator reuses these, so only the first few cost time."""
    try:
        return torch.empty(size, dtype=dtype, pin_memory=True)
    except RuntimeError as error:
        raise _refusal(math.prod(size) * dtype.itemsize, str(error).splitlines()[0]) from error
