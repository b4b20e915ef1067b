"""The one way to run kernels on threads. A program is a list of phases, run in one compiled call like a CUDA graph.

A phase is a number of tasks, each one call of a kernel. A thread claims the tasks of its own share first, so that it
reads memory in order, and then takes what the others have left. A phase ends when its tasks are done, whoever did
them, so a thread that is not running holds nobody up unless it is inside a task. No result depends on who ran what.

On a busy machine the system would stop a thread inside a task nearly every time. So each offers its core between two
tasks, a little more often than the system would take it.
"""

import ctypes
import functools
import os
import struct
import time
import typing
from collections.abc import Callable, Iterable
from typing import Annotated, Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import prange, types
from numba.extending import intrinsic
from numpy import ndarray

from kvtui.backends.cpu import jit
from kvtui.backends.cpu.codegen import I64, call

# Fields of a task's operands: a contiguous tensor, an array or None in Python, and a pointer in the task.
Floats = Annotated[Any, types.CPointer(types.float32)]
Longs = Annotated[Any, types.CPointer(types.int64)]
Ints = Annotated[Any, types.CPointer(types.int32)]
Bytes = Annotated[Any, types.CPointer(types.uint8)]

_TASK = types.none(types.int64, types.int64)  # the address of its operands, and its number
_APART = 16  # int64 between two counters, so that they share no pair of cache lines
_SPINS = 2000  # longer than a task takes. A thread then sleeps, which frees its core for the one that it waits for
_SLICE_NS, _TASKS_UNTIMED = 1_000_000, 16  # between two offers of its core, and between two looks at the clock
_SYSTEM = ctypes.CDLL("kernel32" if os.name == "nt" else None)
_SLEEP, _NAP = (_SYSTEM.Sleep, 0) if os.name == "nt" else (_SYSTEM.usleep, 30)
_CLOCK = getattr(time, "CLOCK_MONOTONIC", 0)


class Phase(NamedTuple):
    name: str  # the part of a step that its time counts as
    task: Any  # a kernel, or a `Callback`
    operands: tuple[Any, ...]
    numbers: range


Callback = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)


@functools.cache
def _fields(layout: type) -> list[Any]:
    hints = typing.get_type_hints(layout, include_extras=True).values()
    return [{int: types.int64, float: types.float32}.get(hint) or hint.__metadata__[0] for hint in hints]


@functools.cache
def _packer(layout: type) -> Callable[..., bytes]:
    return struct.Struct("".join("f4x" if kind == types.float32 else "q" for kind in _fields(layout))).pack


@intrinsic
def operands(_: Any, layout: Any, address: Any) -> Any:
    """In a task: the named tuple that its phase was given."""
    kinds = _fields(layout.instance_class)
    result = types.BaseTuple.from_types(kinds, layout.instance_class)

    def generate(context: Any, b: Any, signature: Any, given: Any) -> Any:
        places = (b.add(given[1], I64(8 * index)) for index in range(len(kinds)))
        pointers = map(b.inttoptr, places, (context.get_value_type(kind).as_pointer() for kind in kinds))
        return context.make_tuple(b, result, [b.load(pointer) for pointer in pointers])

    return result(layout, address), generate


def _counter(b: Any, address: Any) -> Any:
    return b.inttoptr(address, I64.as_pointer())


@intrinsic
def _read(_: Any, address: Any) -> Any:
    return types.int64(types.int64), lambda _c, b, _s, given: b.load_atomic(_counter(b, given[0]), "acquire", 8)


@intrinsic
def _add(_: Any, address: Any, amount: Any) -> Any:
    def generate(context: Any, b: Any, signature: Any, given: Any) -> Any:
        return b.atomic_rmw("add", _counter(b, given[0]), given[1], "acq_rel")

    return types.int64(types.int64, types.int64), generate


@intrinsic
def _replace(_: Any, address: Any, old: Any, new: Any) -> Any:
    """False if the counter no longer holds `old`."""

    def generate(context: Any, b: Any, signature: Any, given: Any) -> Any:
        return b.extract_value(b.cmpxchg(_counter(b, given[0]), given[1], given[2], "monotonic"), 1)

    return types.boolean(types.int64, types.int64, types.int64), generate


@intrinsic
def _call(_: Any, function: Any, arguments: Any) -> Any:
    """A C function at an address, with a tuple of integers."""

    def generate(context: Any, b: Any, signature: Any, given: Any) -> Any:
        values = jit.unpack_tuple(b, given[1])
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        b.call(b.inttoptr(given[0], kind.as_pointer()), values)
        return context.get_dummy_value()

    return types.none(types.int64, arguments), generate


@intrinsic
def _pause(_: Any) -> Any:
    def generate(context: Any, b: Any, signature: Any, given: Any) -> Any:
        if jit.TRIPLE.startswith("x86_64"):
            call(b, "llvm.x86.sse2.pause", ir.VoidType())
        return context.get_dummy_value()

    return types.none(), generate


@jit.inlined
def _nanoseconds(clock: int, room: int) -> int:
    if not clock:
        return 0
    _call(clock, (np.int32(_CLOCK), room))
    return _read(room) * 10**9 + _read(room + 8)


@jit.inlined
def _work(table: ndarray, counters: int, thread: int, threads: int, system: tuple[int, int, int]) -> None:
    """Tickets number the tasks of all phases. The first counter has the tasks done, and each other a share's next."""
    (sleep, clock, give_way), room = system, counters + 8 * _APART * (1 + thread) + 64
    before, untimed, offered = 0, 0, _nanoseconds(clock, room)
    for phase in range(len(table)):
        first, count, finished = table[phase, 2], table[phase, 3], 0
        for turn in range(threads):
            owner = (thread + turn) % threads
            low, high = before - (-count * owner // threads), before - (-count * (owner + 1) // threads)
            counter = counters + 8 * _APART * (1 + owner)
            while True:
                seen = _read(counter)
                ticket = max(seen, low)
                if ticket >= high:
                    break
                if _replace(counter, seen, ticket + 1):
                    _call(table[phase, 0], (table[phase, 1], first + ticket - before))
                    finished, untimed = finished + 1, (untimed + 1) % _TASKS_UNTIMED
                    if not untimed and _nanoseconds(clock, room) - offered > _SLICE_NS:
                        _add(counters, finished)
                        _call(give_way, ())
                        finished, offered = 0, _nanoseconds(clock, room)
        if finished:
            _add(counters, finished)
        before, spins = before + count, 0
        while _read(counters) < before:
            spins += 1
            if spins < _SPINS:
                _pause()
            else:
                _call(sleep, (np.uint32(_NAP),))


@jit.threaded_kernel
def _run(table: ndarray, counters: int, threads: int, system: tuple[int, int, int]) -> None:
    for thread in prange(threads):
        _work(table, counters, np.int64(thread), threads, system)


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def _compiled(kernel: Any) -> int:
    """Called through its address, a kernel is compiled once, and never again as a part of its caller."""
    return types.CompileResultWAP(kernel.get_compile_result(_TASK)).__wrapper_address__()


_CALLS = _address(_SLEEP), *((0, 0) if os.name == "nt" else map(_address, (_SYSTEM.clock_gettime, _SYSTEM.sched_yield)))


def _operand(value: Any) -> float:
    if isinstance(value, int | float):
        return value
    return 0 if value is None else value.ctypes.data if isinstance(value, ndarray) else value.data_ptr()


def pack_operands(given: tuple[Any, ...]) -> ndarray:
    """A named tuple as the bytes that `operands` reads. They hold bare addresses, so keep the tuple alive."""
    return np.frombuffer(_packer(type(given))(*map(_operand, given)), np.uint8)


class Program:
    """It keeps its operands alive. Their tensors must not be resized, and one thread runs it at a time."""

    def __init__(self, phases: Iterable[Phase]) -> None:
        self.phases = list(phases)
        distinct = {id(phase.operands): phase.operands for phase in self.phases}
        self._records = {key: pack_operands(given) for key, given in distinct.items()}
        places = {key: record.ctypes.data for key, record in self._records.items()}
        rows = [
            (_address(task) if isinstance(task, Callback) else _compiled(task), places[id(given)], at.start, len(at))
            for _, task, given, at in self.phases
        ]
        self._table = np.array(rows, np.int64)

    def __call__(self) -> None:
        threads = numba.get_num_threads()
        counters = (ctypes.c_int64 * (_APART * (1 + threads)))()
        _run(self._table, ctypes.addressof(counters), threads, _CALLS)
