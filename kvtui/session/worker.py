"""The engine's thread. It alone touches the model, and imports torch only once it has started."""

import gc
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from kvtui.errors import Interrupted, KvtuiError
from kvtui.job import Job
from kvtui.messages import Close, Command, Configure, Done, Listener, Open, Progress, Resume, Settings, Watch
from kvtui.session.failures import explain

if TYPE_CHECKING:
    from kvtui.chat.history import ConversationStore
    from kvtui.session.session import Session


_OVERTAKE = Configure | Watch


@contextmanager
def importing(will_open: Callable[[], Settings | None]) -> Iterator[None]:
    """Imports torch. Call `gc.unfreeze` when the engine ends."""
    gc.disable()  # imports make millions of objects and no garbage: collecting would add a second
    try:
        from kvtui.model.loading.head_start import fault_in_ram

        if settings := will_open():
            fault_in_ram(settings)
        yield
    finally:
        gc.freeze()  # a collection holds the GIL, and going through torch's objects would hold up the keys
        gc.enable()


class Engine:
    def __init__(
        self,
        device: str | None = None,
        log: Path | None = None,
        history: "ConversationStore | None" = None,
        threads: int | None = None,
    ) -> None:
        """The tracebacks of unforeseen failures go to `log`."""
        self._device, self._log, self._history, self._threads = device, log, history, threads
        self._waiting: deque[tuple[Command, threading.Event]] = deque()
        self._changed = threading.Condition()
        self._stop = threading.Event()  # shared by all commands sent since the last stop
        self._closing = False
        self._thread: threading.Thread | None = None
        self._session: Session | None = None

    def start(self, listener: Listener) -> None:
        self._emit = listener
        self._thread = threading.Thread(target=self._run, name="kvtui-engine", daemon=True)
        self._thread.start()

    def send(self, command: Command) -> None:
        with self._changed:
            self._waiting.append((command, self._stop))
            self._changed.notify()

    def stop(self) -> None:
        with self._changed:
            self._stop.set()
            self._stop = threading.Event()

    def close(self, timeout: float) -> bool:
        """Stop everything, and say whether the thread ended in time."""
        with self._changed:
            self._closing = True
            self._stop.set()
            self._changed.notify()
        if self._thread:
            self._thread.join(timeout)
        gc.unfreeze()
        return not (self._thread and self._thread.is_alive())

    def _run(self) -> None:
        self._emit(Progress("start", "Starting the engine"))
        try:
            with importing(self._will_open):
                import torch

                from kvtui.session.session import Session
                from kvtui.session.survey import survey

            self._session = Session(self._between_tokens, self._history)
            self._emit(survey(self._device, self._threads))
        except Exception as error:  # a broken installation: say so to each command, rather than never answer
            while item := self._next():
                self._emit(self._failure(item[0], error))
            return
        with torch.inference_mode():  # it holds for one thread only
            while item := self._next():
                self._carry_out(*item)

    def _will_open(self) -> Settings | None:
        with self._changed:
            return next((command.settings for command, _ in self._waiting if isinstance(command, Open)), None)

    def _next(self) -> tuple[Command, threading.Event] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closing)
            return None if self._closing else self._waiting.popleft()

    def _between_tokens(self) -> None:
        """Carry out the waiting changes of settings, up to the next change of cache."""
        while self._waiting:
            with self._changed:
                item = next((item for item in self._waiting if isinstance(item[0], _OVERTAKE | Open | Close)), None)
                if item is None or not isinstance(item[0], _OVERTAKE):
                    return
                self._waiting.remove(item)
            self._carry_out(*item)

    def _carry_out(self, command: Command, stop: threading.Event) -> None:
        assert self._session is not None
        job = Job(self._emit, self._stop if isinstance(command, _OVERTAKE) else stop)
        try:
            if not isinstance(command, _OVERTAKE | Resume):  # the app shows that conversation already
                job.check()
            with job.running():
                self._session.handle(command, job)
        except Interrupted:
            self._emit(Done(command, "stopped"))
        except BaseException as error:  # a library's `sys.exit` or Rust panic would end this thread in silence
            self._emit(self._failure(command, error))
        else:
            self._emit(Done(command))

    def _failure(self, command: Command, error: BaseException) -> Done:
        action = error.action if isinstance(error, KvtuiError) else ""
        return Done(command, "failed", explain(error, self._log), "".join(traceback.format_exception(error)), action)
