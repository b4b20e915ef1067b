"""An engine's side of its socket. Threads of its own read and write, so a slow caller never holds up the model."""

import os
import queue
import socket
import threading
import traceback
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from kvtui.errors import Interrupted
from kvtui.messages import Passage, Tokens
from kvtui.messages.calls import Declined, Ended, EngineKind, Hello, Leave, Opened, Proceed, Question, Stop
from kvtui.session.failures import explain
from kvtui.session.sockets import Channel, bind, build_key, environment_key, locked, socket_path

_PROCEED_S = 1.0  # a caller that Ctrl+Z has stopped must not stop the engine too


class Call:
    """One `ask` that waits for its answer."""

    def __init__(self, channel: Channel, question: Question) -> None:
        self.question, self.stop = question, threading.Event()
        self.is_over = False  # its last message is on its way, or its caller has hung up
        self.has_yielded = False  # its prefill was put off for the engine's own work
        self._channel, self._outbox = channel, queue.SimpleQueue[Struct]()
        self._may_proceed, self._has_tokens = threading.Event(), False

    def emit(self, message: Struct) -> None:
        settings = self.question.settings
        self._has_tokens |= isinstance(message, Tokens)
        if not isinstance(message, Passage) or settings.record or settings.record_indices:  # it holds the whole text
            self._outbox.put(message)

    def opened(self, opened: Opened) -> None:
        self.emit(opened)
        self._may_proceed.wait(_PROCEED_S)
        self.check()

    def check(self) -> None:
        if self.is_over:
            raise Interrupted

    def run(self) -> None:
        """Pass messages both ways, until the answer has ended and the caller has hung up."""
        writer = threading.Thread(target=self._write, name="kvtui-reply", daemon=True)
        writer.start()
        while isinstance(message := self._channel.receive(), Proceed | Stop):
            (self.stop if isinstance(message, Stop) else self._may_proceed).set()
        self.is_over = True
        self._may_proceed.set()
        if not self._has_tokens:  # in mid-answer a stop would keep the turn, and `check` undoes it
            self.stop.set()
        writer.join()

    def _write(self) -> None:
        try:
            while not isinstance(message := self._outbox.get(), Ended | Declined):
                self._channel.send(message)
        except Exception as error:  # or the caller would wait for ever
            message = Ended(explain(error), traceback=traceback.format_exc())
        self.is_over = True
        self._channel.send(message)


class CallListener:
    """Greets each caller, and hands its question to `on_call`, on the caller's own thread."""

    def __init__(
        self,
        listening: socket.socket,
        hello: Hello,
        describe: Callable[[], tuple[list[str], str]],
        on_call: Callable[[Call], None],
        on_leave: Callable[[], None] | None = None,
    ) -> None:
        """`describe` gives the model's names and the device. Without `on_leave`, no caller can end this engine."""
        self._listening, self._path = listening, Path(listening.getsockname())
        self._hello, self._describe, self._on_call, self._on_leave = hello, describe, on_call, on_leave
        self._calls: dict[Call, Channel] = {}
        self._lock, self._is_closed = threading.RLock(), False
        self._file = self._path.lstat()
        threading.Thread(target=self._accept, name="kvtui-socket", daemon=True).start()

    @classmethod
    def of_process(
        cls, kind: EngineKind, describe: Callable[[], tuple[list[str], str]], on_call: Callable[[Call], None]
    ) -> "CallListener":
        with locked((path := socket_path(str(os.getpid()))).parent):
            return cls(bind(path), Hello(os.getpid(), kind, environment_key(), build_key()), describe, on_call)

    @property
    def is_busy(self) -> bool:
        with self._lock:
            return not all(call.is_over for call in self._calls)

    @property
    def is_reachable(self) -> bool:
        """False once its socket has been deleted, as happens at logout."""
        try:
            return os.path.samestat(self._path.lstat(), self._file)
        except OSError:
            return False

    def close(self, force: bool = True) -> bool:
        """Take no more calls, and hang up on those that run. Without `force`, do so only if there is none."""
        with self._lock:
            if self.is_busy and not force:
                return False
            self._is_closed = True
            with suppress(OSError), locked(self._path.parent):
                if self.is_reachable:
                    self._path.unlink()
            with suppress(OSError):
                self._listening.shutdown(socket.SHUT_RDWR)  # which wakes the thread that accepts
            for channel in self._calls.values():
                channel.hang_up()
            return True

    def _accept(self) -> None:
        with closing(self._listening), suppress(OSError):
            while not self._is_closed:
                channel = Channel(self._listening.accept()[0])
                threading.Thread(target=self._talk, args=(channel,), name="kvtui-call", daemon=True).start()

    def _talk(self, channel: Channel) -> None:
        with closing(channel):
            names, device = self._describe()
            channel.send(replace(self._hello, model_names=names, device=device, is_busy=self.is_busy))
            match channel.receive():
                case Question() as question:
                    self._answer(Call(channel, question), channel)
                case Leave(force) if self._on_leave and self.close(force):
                    self._on_leave()
                case Leave():
                    channel.send(Declined())

    def _answer(self, call: Call, channel: Channel) -> None:
        with self._lock:
            if self._is_closed:
                return
            self._calls[call] = channel
            self._on_call(call)
        call.run()
        with self._lock:
            del self._calls[call]
