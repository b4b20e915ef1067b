"""On a first run, a second process fills numba's disk cache while this one imports, downloads and prefills.

Nothing waits for it: a kernel that it has not reached is compiled where it is needed, as in any other run.
"""

import atexit
import functools
import gc
import inspect
import os
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

import numba
import torch

from kvtui.backends import cpu
from kvtui.backends.cpu import attention, digesting, error_bar, flash_prefill, gemm, gemv, jit, searching, threads

_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import main; main()"
# What the default retriever needs, in the order of use. `gemm` is last, because the first process begins with it.
_MODULES = (gemv, flash_prefill, attention, searching, error_bar, digesting, gemm)


def tasks() -> list[Any]:
    """The kernels that a `Program` calls. Each takes the address of its operands, and its number."""
    kernels = (each for module in _MODULES for each in vars(module).values() if hasattr(each, "py_func"))
    return [each for each in kernels if list(inspect.signature(each.py_func).parameters)[:-1] == ["given"]]


def _mark(kernel: Any) -> Path:
    """An empty file beside the compiled kernels, once they are all there."""
    versions = f"{numba.__version__}.{sys.implementation.cache_tag}"
    return Path(kernel.stats.cache_path, f"compiled-{jit.source_hash(cpu.__name__)[:16]}-{versions}")


@functools.cache
def start() -> None:
    if (kernels := tasks()) and not _mark(kernels[0]).exists():  # there are none under NUMBA_DISABLE_JIT
        command, nothing = [sys.executable, "-P", "-c", _START, *sys.path], subprocess.DEVNULL
        child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=nothing, stderr=nothing)
        atexit.register(child.wait)
        atexit.register(child.kill)


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(0)


def main() -> None:
    gc.freeze()  # or each collection goes through all of torch's objects
    threading.Thread(target=_end_with_parent, daemon=True).start()
    for kernel in (kernels := tasks()):
        threads._compiled(kernel)
    cpu.likeliest(torch.zeros(8), torch.tensor(0), 1)
    _mark(kernels[0]).touch()
    os._exit(0)
