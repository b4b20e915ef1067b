"""The decorators of numba kernels, and every use of numba's private API.

numba's disk cache notices a change only in a kernel's own file, though it compiles in the functions and constants of
other files. So the cache is keyed here on the kernel's module and on all that it imports from its package.
"""

import ast
import functools
import hashlib
import re
import sys
from collections.abc import Callable
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

from numba import njit
from numba.core.cgutils import get_or_insert_function, pack_array, unpack_tuple
from numba.core.registry import cpu_target

__all__ = ["FEATURES", "TRIPLE", "array_data", "get_or_insert_function", "inlined", "kernel"]
__all__ += ["pack_array", "threaded_kernel", "unpack_tuple"]

TRIPLE, _, FEATURES = cpu_target.target_context.codegen().magic_tuple()  # numba's disk cache is keyed by these too
_IMPORT = re.compile(rb"^[ \t]*((?:from [\w.]+ )?import (?:\([^)]*\)|[\w., ]+))", re.MULTILINE)
inlined = njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True)


def kernel(function: Callable[..., Any], parallel: bool = False) -> Any:
    compiled = njit(cache=True, nogil=True, error_model="numpy", parallel=parallel)(function)
    if compiled is not function:  # as it is under NUMBA_DISABLE_JIT
        compiled._cache._cache_file._source_stamp = source_hash(function.__module__)
    return compiled


def threaded_kernel(function: Callable[..., Any]) -> Any:
    """Only `threads` uses it, to start the threads that run every program."""
    return kernel(function, parallel=True)


def array_data(context: Any, builder: Any, array_type: Any, array: Any) -> Any:
    """In an intrinsic: the pointer to an array's first element."""
    return context.make_array(array_type)(context, builder, array).data


@functools.cache
def source_hash(module: str) -> str:
    """Of a module's source and that of the modules of its top-level package that it imports, transitively."""
    hashes: dict[str, bytes] = {}
    waiting = [module]
    while waiting:
        if (name := waiting.pop()) not in hashes:
            hashes[name], imported = _read(name)
            waiting += imported
    return hashlib.sha256(b"".join(hashes[name] for name in sorted(hashes))).hexdigest()


@functools.cache
def _read(module: str) -> tuple[bytes, list[str]]:
    """A module's hash, and the modules of its top-level package that it imports."""
    path = _file(module)
    if path is None:
        raise ImportError(f"The source of {module} is missing, and numba's disk cache is keyed on it.")
    source, names = path.read_bytes(), []
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    for node in ast.parse(b"\n".join(_IMPORT.findall(source))).body:  # parsing it all would take half a second
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            if base.partition(".")[0] == module.partition(".")[0]:
                names += [f"{base}.{alias.name}" if _file(f"{base}.{alias.name}") else base for alias in node.names]
    own = [name for name in names if name.partition(".")[0] == module.partition(".")[0]]
    return hashlib.sha256(source).digest(), own


def _file(module: str) -> Path | None:
    """Found without importing, as a kernel's package is only half imported when the kernel is defined."""
    top, *parts = module.split(".")
    path = Path(sys.modules[top].__path__[0], *parts)
    files = (path / "__init__.py", path.with_suffix(".py"))
    return next((file for file in files if file.is_file()), None)
