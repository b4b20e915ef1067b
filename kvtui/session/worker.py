"""The engine's thread. It alone touches the model, and imports torch only once it has started."""

import gc
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from kvtui.errors import Interrupted, KvtuiError
from kvtui.job import Job
from kvtui.messages import Close, Command, Configure, Done, Listener, Notice, Open, Progress, Resume, Settings, Watch
from kvtui.messages.calls import EngineKind
from kvtui.session.environment import model_from_anywhere
from kvtui.session.failures import explain

if TYPE_CHECKING:
    from kvtui.chat.history import ConversationStore
    from kvtui.engine.scheduler import Scheduler
    from kvtui.recording.requests import RequestLog
    from kvtui.session.calls import Call, CallListener
    from kvtui.session.endpoint import Endpoint
    from kvtui.session.plan import Plan
    from kvtui.session.session import Session


_MID_ANSWER = Configure | Watch


@contextmanager
def importing(will_open: Callable[[], Settings | None]) -> Iterator[None]:
    """Import torch and the engine with garbage collection off. Call `gc.unfreeze` when the engine ends."""
    gc.disable()  # imports make millions of objects and no garbage: collecting would add a second
    try:
        from kvtui.model.loading.head_start import compile_kernels, fault_in_ram

        if settings := will_open():
            fault_in_ram(settings)
            compile_kernels(settings.device, settings.threads)
        yield
    finally:
        gc.freeze()  # a collection of torch's objects would hold the GIL long enough to delay key presses
        gc.enable()


class Routes(Protocol):
    url: str

    def serve(self, endpoint: "Endpoint", settings: Settings) -> None: ...

    def pause(self) -> None: ...


class Host(NamedTuple):
    """A server whose requests the engine answers."""

    server: Routes | None  # None where the caller submits the requests itself
    defaults: Settings  # the defaults of each request
    with_text: bool
    cache_limit: int | None
    requests: "RequestLog | None" = None  # the log from which the app shows requests
    stores_prompts: bool = True  # on the disk; otherwise they stay in RAM


class Engine:
    """Runs commands and served requests on one thread. Commands go first, and requests share their answers' steps."""

    def __init__(
        self,
        device: str | None = None,
        log: Path | None = None,
        history: "ConversationStore | None" = None,
        threads: int | None = None,
        host: Host | None = None,
        device_memory: int | None = None,
        kind: EngineKind | None = None,
    ) -> None:
        """The tracebacks of unforeseen failures go to `log`. With a `kind`, it also answers `ask`s from a socket."""
        self._device, self._log, self._history, self._threads = device, log, history, threads
        self._device_memory = device_memory
        self._waiting: deque[tuple[Command, threading.Event]] = deque()
        self._changed = threading.Condition()
        self._stop = threading.Event()  # shared by all commands sent since the last stop
        self._closing = False
        self._thread: threading.Thread | None = None
        self._session: Session | None = None
        self._host = host
        self._endpoint: Endpoint | None = None
        self._kind, self._calls = kind, deque["Call"]()
        self._listener: CallListener | None = None
        self._opening: Settings | None = None  # an `ask` for this model waits for it, rather than load it twice

    def start(self, listener: Listener) -> None:
        """Start the thread that runs commands. With a host, each text that opens is also served."""
        self._start(listener, self._run)

    def start_serving(self, listener: Listener) -> "Endpoint":
        """Start a thread that only serves the host's requests. Returns once the model is ready, or raises its error."""
        ready: Future[Endpoint] = Future()
        self._opening = self._host.defaults if self._host else None
        self._start(listener, lambda: self._run_server(ready))
        return ready.result()

    def _start(self, listener: Listener, run: Callable[[], None]) -> None:
        self._emit = listener

        def listen_and_run() -> None:
            self._listen()
            run()

        self._thread = threading.Thread(target=listen_and_run, name="kvtui-engine", daemon=True)
        self._thread.start()

    def _listen(self) -> None:
        from kvtui.session.calls import CallListener
        from kvtui.session.sockets import HAS_SOCKETS

        def describe() -> tuple[list[str], str]:
            names, opening = self._session.shared_names if self._session else [], self._opening
            if opening and (name := model_from_anywhere(opening.model)) not in names:
                return [name], ""
            return names, ""

        def on_call(call: "Call") -> None:
            with self._changed:
                self._calls.append(call)
                self._changed.notify()

        with suppress(KvtuiError, OSError), self._changed:  # `ask` meets the same fault, and reports it
            if self._kind and HAS_SOCKETS and not self._closing:
                self._listener = CallListener.of_process(self._kind, describe, on_call)

    def send(self, command: Command) -> None:
        with self._changed:
            self._waiting.append((command, self._stop))
            if isinstance(command, Open):
                self._opening = command.settings
            self._changed.notify()

    def stop(self) -> None:
        with self._changed:
            self._stop.set()
            self._stop = threading.Event()

    def close(self, timeout: float | None = None) -> bool:
        """Stop all work except saving finished answers, and return whether the thread ended in time."""
        with self._changed:
            self._closing = True
            self._stop.set()
            self._changed.notify()
        if self._listener:
            self._listener.close()
        if self._thread:
            self._thread.join(timeout)
        gc.unfreeze()
        return not (self._thread and self._thread.is_alive())

    def _run(self) -> None:
        self._emit(Progress("start", "Starting the engine"))
        try:
            with importing(self._will_open):
                import torch

                from kvtui.backends.backend import choose_backend
                from kvtui.model.loading.head_start import compile_kernels

                compile_kernels(self._device, self._threads)  # a first run has nothing to open yet
                from kvtui.session.session import Session
                from kvtui.session.sockets import claim_device
                from kvtui.session.survey import survey

            self._session = Session(self._between_tokens, self._history, self._changed)
            self._session.is_serving = self._host is not None
            claim_device(choose_backend(self._device).unique_name)  # before its free memory is measured
            self._emit(survey(self._device, self._threads, self._device_memory))
        except Exception as error:  # a broken installation: say so to each command, rather than never answer
            if self._listener:
                self._listener.close()
            self._calls.clear()
            while item := self._next_command():
                self._emit(self._failure(item[0], error))
            return
        with torch.inference_mode():  # the mode is per thread
            while item := self._next_command():
                self._execute(*item)

    def _run_server(self, ready: "Future[Endpoint]") -> None:
        assert self._host is not None
        host, job = self._host, Job(self._emit, self._stop)
        try:
            with importing(lambda: host.defaults):
                import torch

                from kvtui.session.endpoint import check_retriever
                from kvtui.session.session import Session

            check_retriever(host.defaults, host.with_text)
            session = self._session = Session(changed=self._changed)
            session.is_serving = True
            session.watching = host.with_text  # answers over a text have sources, so those kernels are warmed up
            with torch.inference_mode():
                if host.with_text:
                    session.open(host.defaults, job, strict=True)
                loaded = (
                    (session.scheduler, session.plan)
                    if host.with_text
                    else session.load_without_text(host.defaults, job)
                )
                endpoint = self._serve(host, *loaded)
        except BaseException as error:
            ready.set_exception(error)
            return
        gc.freeze()  # a collection would go through all of the model's objects, in the middle of an answer
        ready.set_result(endpoint)
        with torch.inference_mode():
            self._next_command()

    def _serve(self, host: Host, scheduler: "Scheduler", plan: "Plan") -> "Endpoint":
        from kvtui.session.endpoint import Endpoint

        self._endpoint = Endpoint(scheduler, plan, host, Job(self._emit))
        if host.server:
            host.server.serve(self._endpoint, host.defaults)
        return self._endpoint

    def _serve_open_text(self, host: Host, session: "Session") -> None:
        try:
            self._serve(host, session.scheduler, session.plan)
        except Exception as error:
            self._stop_serving()
            self._emit(Notice(f"Requests are not served. {explain(error, self._log)}", warning=True))
        else:
            over = "Each is answered over this text" if host.with_text else "They use this model, but not this text"
            self._emit(Notice(f"Serving requests at {host.server and host.server.url}. {over}.", action="requests"))

    def _stop_serving(self) -> None:
        if self._host and (endpoint := self._endpoint):
            self._endpoint = None
            if self._host.server:
                self._host.server.pause()
            endpoint.close()

    def _will_open(self) -> Settings | None:
        with self._changed:
            return next((command.settings for command, _ in self._waiting if isinstance(command, Open)), None)

    def _next_command(self) -> tuple[Command, threading.Event] | None:
        """Answer requests and calls until a command arrives, and return it. Returns None when the engine closes."""
        while True:
            with self._changed:
                while not (self._closing or self._calls or self._has_own_work()):
                    self._changed.wait()
                if self._waiting and not self._closing:
                    return self._waiting.popleft()
            if self._closing:
                self._stop_serving()
                return None
            if self._calls and not (self._calls[0].has_yielded and self._has_own_work()):
                self._answer(self._calls[0])
            else:
                self._step_requests()

    def _has_own_work(self) -> bool:
        return bool(self._waiting or (self._endpoint and self._endpoint.scheduler.has_work))

    def _step_requests(self) -> None:
        if self._endpoint and self._endpoint.scheduler.has_work:
            self._endpoint.scheduler.step()

    def _answer(self, call: "Call") -> None:
        from kvtui.session.answering import answer_as_guest

        def do_own_work() -> None:
            while self._waiting and not isinstance(self._waiting[0][0], Open | Close):  # those may change the model
                self._execute(*self._waiting.popleft())
            self._step_requests()

        assert self._session is not None and self._kind is not None
        if answer_as_guest(call, self._session, self._kind, self._has_own_work, do_own_work):
            self._calls.popleft()
        else:
            call.has_yielded = True

    def _between_tokens(self) -> None:
        """Apply the queued changes of settings that come before the next change of cache."""
        while self._waiting:
            with self._changed:
                item = next((item for item in self._waiting if isinstance(item[0], _MID_ANSWER | Open | Close)), None)
                if item is None or not isinstance(item[0], _MID_ANSWER):
                    return
                self._waiting.remove(item)
            self._execute(*item)

    def _execute(self, command: Command, stop: threading.Event) -> None:
        assert self._session is not None
        job = Job(self._emit, self._stop if isinstance(command, _MID_ANSWER) else stop)
        if isinstance(command, Open | Close):
            self._stop_serving()  # the model may be about to change
        try:
            if not isinstance(command, _MID_ANSWER | Resume):  # the app already shows a resumed conversation
                job.check()
            with job.running():
                self._session.handle(command, job)
        except Interrupted:
            self._emit(Done(command, "stopped"))
        except BaseException as error:  # a library's `sys.exit` or Rust panic would end this thread in silence
            self._emit(self._failure(command, error))
        else:
            self._emit(Done(command))
        if isinstance(command, Open) and command.settings is self._opening:
            self._opening = None
        if self._host and isinstance(command, Open) and self._session.is_open:
            self._serve_open_text(self._host, self._session)

    def _failure(self, command: Command, error: BaseException) -> Done:
        action = error.action if isinstance(error, KvtuiError) else ""
        return Done(command, "failed", explain(error, self._log), "".join(traceback.format_exception(error)), action)
