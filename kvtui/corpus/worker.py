"""Runs a document's reader in another process, within limits on memory and time.

A small file can expand without end, in ways that differ by format and by library, and native code that runs out of
memory aborts. So the limits are on the process. It is not multiprocessing's, which imports the main script again.
"""

import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from subprocess import DEVNULL, PIPE, Popen
from typing import IO, Any, TypeVar

import psutil

from kvtui.corpus.reading import Unreadable
from kvtui.errors import KvtuiError
from kvtui.units import format_bytes

T = TypeVar("T")
LEAST_BYTES, BYTES_PER_BYTE, MOST_BYTES = 10**9, 2000, 4 * 10**9
LEAST_S, S_PER_MB = 10.0, 60.0  # CPU time, so that a busy machine reads the same files
# Padding makes any file large, so the time left is at most this, and only text refills it.
MOST_S, S_PER_CHARACTER = 60.0, 0.001
_CHECK_S = 0.02  # by polling, since only Linux enforces a resource limit on memory
_IDLE_BYTES = 200 * 10**6  # a worker that still holds more is ended, which returns its memory
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


class TooCostly(Unreadable):
    """Reading passed a limit, or ended the worker."""


def bounded(size: int, function: Callable[..., Iterator[T]], *arguments: Any) -> Iterator[T]:
    """The items of `function(*arguments)`, each made when it is asked for. The limits grow with `size`, in bytes."""
    memory, seconds = min(LEAST_BYTES + BYTES_PER_BYTE * size, MOST_BYTES), LEAST_S + S_PER_MB * size / 10**6
    worker = _take()
    start, earned = worker.cpu_s(), MOST_S
    try:
        worker.send((function, arguments))
        while not isinstance(reply := worker.next_item(memory, start, min(seconds, earned)), StopIteration):
            if isinstance(reply, Exception):
                raise reply
            yield reply
            if isinstance(reply, str):
                earned = min(earned + S_PER_CHARACTER * len(reply), worker.cpu_s() - start + MOST_S)
    finally:
        worker.release()


class _Worker:
    child: Any

    def __init__(self) -> None:
        command = [sys.executable, "-P", "-c", _START, *sys.path]  # with -P, no module comes from the current folder
        try:
            self.child = Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL)
            self._process = psutil.Process(pickle.load(self.child.stdout))  # on Windows, the child is only a launcher
        except (OSError, EOFError, psutil.Error) as error:
            way_out = "Free some memory, and try again."
            raise KvtuiError(f"Cannot start {sys.executable} to read documents: {error}. {way_out}") from error
        self._replies = _received(self.child.stdout, lambda replies: replies.put(MemoryError()))
        self._is_busy = False

    def cpu_s(self) -> float:
        return float(sum(self._process.cpu_times()[:2]))

    def send(self, request: object) -> None:
        with suppress(OSError):  # it has ended, which the next reply says
            self.child.stdin.write(pickle.dumps(request))
            self.child.stdin.flush()

    def next_item(self, memory: int, start: float, seconds: float) -> Any:
        self._is_busy, why = True, "its reader crashed or ran out of memory"
        self.send(None)
        with suppress(psutil.Error):
            while self.cpu_s() - start <= seconds and self._process.memory_info().rss <= memory:
                with suppress(Empty):
                    if isinstance(reply := self._replies.get(timeout=_CHECK_S), MemoryError):
                        break
                    self._is_busy = False
                    return reply
            else:
                is_slow = self.cpu_s() - start > seconds
                limit = f"{seconds:,.0f} s of CPU time" if is_slow else f"{format_bytes(memory)} of memory"
                why = f"over the limit of {limit} to read it"
        raise TooCostly(why, f"cannot be read: {why}. Split it, or save it as plain text.")

    def release(self) -> None:
        with suppress(psutil.Error):
            if not self._is_busy and not _idle and self._process.memory_info().rss < _IDLE_BYTES:
                self.send((iter, [()]))  # which closes the last document
                _idle.append(self)
                return
            self._process.kill()
        with suppress(OSError):
            self.child.stdin.close()
        self.child.wait()


_idle: list[_Worker] = []  # a folder's documents share one start of Python


def _take() -> _Worker:
    with suppress(IndexError):
        if (worker := _idle.pop()).child.poll() is None:
            return worker
    return _Worker()


def _received(stream: IO[bytes], at_end: Callable[["SimpleQueue[Any]"], object]) -> "SimpleQueue[Any]":
    """On a thread, so that each side learns at once that the other has ended."""

    def receive() -> None:
        with suppress(Exception), stream:
            while True:
                queue.put(pickle.load(stream))
        at_end(queue)

    queue = SimpleQueue[Any]()
    threading.Thread(target=receive, daemon=True).start()
    return queue


def serve() -> None:
    """The worker's side. A request is a function with its arguments, or None for that function's next item."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C stops
    replies, requests = os.fdopen(os.dup(1), "wb"), _received(os.fdopen(os.dup(0), "rb"), lambda _: os._exit(0))
    os.dup2(2, 1)  # what a library prints must not pass for a reply
    reply: object = os.getpid()
    while True:
        pickle.dump(reply, replies)
        replies.flush()
        reply = None
        try:
            while request := requests.get():
                items = request[0](*request[1])
            reply = next(items)
        except Exception as error:
            reply = error
