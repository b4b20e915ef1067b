"""Runs a document's reader in another process, within limits on memory and time.

A small file can expand without end, in ways that differ by format and by library, and native code that runs out of
memory aborts. So the limits are on the process, whatever runs in it.
"""

import atexit
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

import psutil

from kvtui.corpus.reading import Unreadable
from kvtui.errors import KvtuiError
from kvtui.units import format_bytes

T = TypeVar("T")
LEAST_BYTES, BYTES_PER_BYTE, MOST_BYTES = 10**9, 2000, 4 * 10**9
LEAST_S, S_PER_MB = 10.0, 60.0  # CPU time, so that a busy machine reads the same files
# Padding makes any file large, so the time left is at most this, and only text refills it.
MOST_S, S_PER_CHARACTER = 60.0, 0.001
_CHECK_S = 0.02
_IDLE_BYTES = 200 * 10**6  # a worker that still holds more is ended, which returns its memory
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_NEXT, _DROP = "next", "drop"
_WAY_OUT = "Split it, or save it as plain text."


class TooCostly(Unreadable):
    """Reading passed a limit, or ended the worker."""


class _Reply(NamedTuple):
    item: Any = None
    error: Exception | None = None
    is_end: bool = False


def bounded(size: int, function: Callable[..., Iterator[T]], *arguments: Any) -> Iterator[T]:
    """The items of `function(*arguments)`, each made when it is asked for. The limits grow with `size`, in bytes."""
    memory, seconds = min(LEAST_BYTES + BYTES_PER_BYTE * size, MOST_BYTES), LEAST_S + S_PER_MB * size / 10**6
    worker = _take()
    start, earned = worker.cpu_s(), MOST_S
    try:
        reply = worker.ask((function, arguments), memory, start, min(seconds, earned))
        while not reply.is_end:
            yield reply.item
            if isinstance(reply.item, str):
                earned = min(earned + S_PER_CHARACTER * len(reply.item), worker.cpu_s() - start + MOST_S)
            reply = worker.ask(_NEXT, memory, start, min(seconds, earned))
    finally:
        worker.release()
    if reply.error:
        raise reply.error


class _Worker:
    """Not multiprocessing's, which would import the caller's main script again."""

    def __init__(self) -> None:
        pipe = subprocess.PIPE
        # With -P, no module is taken from the current folder, which may be the text.
        command = [sys.executable, "-P", "-c", _START, *sys.path]
        try:
            self._child = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
            assert self._child.stdin and self._child.stdout
            self._requests, self._replies = self._child.stdin, self._child.stdout
            self._process = psutil.Process(pickle.load(self._replies))  # on Windows, the child is only a launcher
        except (OSError, EOFError, psutil.Error) as error:
            raise KvtuiError(
                f"Cannot start {sys.executable} to read documents: {error}. Free some memory, and try again."
            ) from error
        self._passed: TooCostly | None = None

    @property
    def is_alive(self) -> bool:
        return self._child.returncode is None and self._child.poll() is None

    def cpu_s(self) -> float:
        return float(sum(self._process.cpu_times()[:2]))

    def ask(self, request: object, memory: int, start: float, seconds: float) -> _Reply:
        if self.cpu_s() - start > seconds:  # many items, each too quick for the watch
            raise _too_slow(seconds)
        done = threading.Event()
        watch = threading.Thread(target=self._watch, args=(done, memory, start, seconds), daemon=True)
        watch.start()
        try:
            self._send(request)
            reply: _Reply = pickle.load(self._replies)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            self.end()
            raise self._passed or _crashed() from error
        except BaseException:  # an interrupt leaves the reply half read
            self.end()
            raise
        finally:
            done.set()
            watch.join()
        if self._passed or isinstance(reply.error, MemoryError):
            self.end()
            raise self._passed or _crashed()
        return reply

    def release(self) -> None:
        with suppress(OSError, psutil.Error):
            if self.is_alive and not _idle and self._process.memory_info().rss < _IDLE_BYTES:
                self._send(_DROP)
                _idle.append(self)
                return
        self.end()

    def end(self) -> None:
        with suppress(psutil.Error):
            self._process.kill()
        self._child.wait()
        self._replies.close()
        with suppress(OSError):
            self._requests.close()

    def _send(self, request: object) -> None:
        self._requests.write(pickle.dumps(request))
        self._requests.flush()

    def _watch(self, done: threading.Event, memory: int, start: float, seconds: float) -> None:
        """By polling, since only Linux enforces a resource limit on memory."""
        with suppress(psutil.Error):
            while not (self._passed or done.wait(_CHECK_S)):
                if self._process.memory_info().rss > memory:
                    self._passed = _over(f"{format_bytes(memory)} of memory")
                elif self.cpu_s() - start > seconds:
                    self._passed = _too_slow(seconds)
            if self._passed:
                self._process.kill()


_idle: list[_Worker] = []  # a folder's documents share one start of Python


def _take() -> _Worker:
    with suppress(IndexError):
        while not (worker := _idle.pop()).is_alive:
            worker.end()
        return worker
    return _Worker()


@atexit.register
def _end_idle() -> None:
    while _idle:
        _idle.pop().end()


def _over(limit: str) -> TooCostly:
    advice = f"takes more than {limit} to read, which is the limit for this file. {_WAY_OUT}"
    return TooCostly(f"over the limit of {limit} to read it", advice)


def _too_slow(seconds: float) -> TooCostly:
    return _over(f"{seconds:,.0f} s of CPU time")


def _crashed() -> TooCostly:
    why = "its reader crashed or ran out of memory"
    return TooCostly(why, f"cannot be read: {why}. {_WAY_OUT}")


def serve() -> None:
    """The worker's side."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C stops
    replies, requests = os.fdopen(os.dup(1), "wb"), SimpleQueue[Any]()
    os.dup2(2, 1)  # what a library prints must not pass for a reply
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()
    items: Iterator[Any] = iter(())
    reply: object = os.getpid()
    try:
        while True:
            pickle.dump(reply, replies)
            replies.flush()
            reply = None
            while (request := requests.get()) == _DROP:
                items = iter(())
            try:
                items = items if request == _NEXT else request[0](*request[1])
                reply = _Reply(next(items))
            except StopIteration:
                reply = _Reply(is_end=True)
            except Exception as error:
                reply = _Reply(error=error, is_end=True)
    finally:
        os._exit(1)


def _listen(requests: "SimpleQueue[Any]") -> None:
    """On a thread, so that the worker ends with its parent even in the middle of a file."""
    try:
        while True:
            requests.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)
