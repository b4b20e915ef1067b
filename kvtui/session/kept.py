"""The engine that `ask` leaves running: it answers one call at a time, and ends when it has been idle for long."""

import os
import queue
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from kvtui.kv.locks import Hold
from kvtui.messages import Progress
from kvtui.messages.calls import Ended, Hello
from kvtui.session.calls import Call, CallListener
from kvtui.session.failures import UNEXPECTED, explain
from kvtui.session.worker import importing

if TYPE_CHECKING:
    from kvtui.kv.context import SavedContext
    from kvtui.session.session import Session

_FIRST_CALL_S, _LOOK_EVERY_S, _GRACE_S = 10.0, 0.25, 2.0


def _stamp(folder: Path) -> set[tuple[Path, int, int]]:
    """It changes when the cache's files do."""
    with suppress(OSError):
        files = (path for path in folder.rglob("*.*") if "recordings" not in path.relative_to(folder).parts)
        return {(path, (found := path.stat()).st_size, found.st_mtime_ns) for path in files}
    return set()


class KeptEngine:
    def __init__(self, listening: socket.socket, environment: str, build: str) -> None:
        self._calls, self._answering = queue.SimpleQueue[Call](), threading.Lock()
        self._session: Session | None = None
        self._context: SavedContext | None = None  # while idle. It is not held, so any program may delete the cache
        self._stamp: set[tuple[Path, int, int]] = set()
        self._device, self._until = "", time.monotonic() + _FIRST_CALL_S
        hello = Hello(os.getpid(), "kept", environment, build)
        self._listener = CallListener(listening, hello, lambda: ([], self._device), self._calls.put, self._leave)

    def run(self) -> NoReturn:
        while True:
            try:
                call = self._calls.get(timeout=_LOOK_EVERY_S)
            except queue.Empty:
                is_deleted = self._context is not None and not os.path.isdir(self._context.folder)  # noqa: PTH112
                is_unwanted = is_deleted or time.monotonic() > self._until or not self._listener.is_reachable
                if is_unwanted and self._listener.close(force=False):
                    self._leave()
            else:
                with self._answering:
                    self._answer(call)

    def _leave(self) -> NoReturn:
        """Files are written atomically, so an import or a kernel that outlasts the grace is not waited for."""
        self._answering.acquire(timeout=_GRACE_S)
        os._exit(0)

    def _answer(self, call: Call) -> None:
        try:
            session = self._session = self._session or self._start(call)
        except Exception as error:  # a broken installation
            call.emit(Ended(explain(error)))
            self._until = 0.0
            return
        import torch

        from kvtui.session.answering import answer_as_owner

        with torch.inference_mode():
            self._hold_cache(session)
            outcome = answer_as_owner(call, session)
            if isinstance(outcome, Ended):
                if outcome.error.startswith(UNEXPECTED):  # what state that left is not known
                    session.close()
                self._until = time.monotonic() + call.question.keep_s if session.is_open else 0.0
            self._device = session.backend.unique_name if session.backend else ""
            self._release_cache(session)
            call.emit(outcome)
            if session.is_open:
                session.rest()

    def _start(self, call: Call) -> "Session":
        call.emit(Progress("start", "Starting the engine"))
        with importing(lambda: call.question.settings):
            from kvtui.session.session import Session
        return Session()

    def _release_cache(self, session: "Session") -> None:
        from kvtui.kv.context import SavedContext

        self._context = None
        if session.is_open and isinstance(context := session.cache.context, SavedContext):
            self._context, self._stamp = context, _stamp(context.folder)
            context.hold.release()

    def _hold_cache(self, session: "Session") -> None:
        """A cache that has changed meanwhile is opened, and checked, again."""
        if context := self._context:
            self._context = None
            with suppress(OSError):
                context.hold = Hold(context.folder)
            if _stamp(context.folder) != self._stamp:
                session.unload_context()


def main() -> NoReturn:
    """The arguments are the descriptor of a socket that listens already, and the caller's two keys."""
    descriptor, environment, build = sys.argv[1:4]
    KeptEngine(socket.socket(fileno=int(descriptor)), environment, build).run()
