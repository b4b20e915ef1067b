"""The app's engine, which can also serve requests: on its own thread, with the model and the text that are open."""

import threading
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from kvtui.job import Job
from kvtui.messages import Close, Command, Notice, Open, Settings
from kvtui.recording.requests import RequestLog
from kvtui.session.failures import explain
from kvtui.session.worker import Engine

if TYPE_CHECKING:
    from kvtui.chat.history import ConversationStore
    from kvtui.engine.scheduler import Scheduler


class Routes(Protocol):
    url: str

    def serve(self, scheduler: "Scheduler", settings: Settings) -> None: ...

    def pause(self) -> None: ...


class Host(NamedTuple):
    server: Routes
    defaults: Settings  # of each request
    with_text: bool
    cache_limit: int | None
    requests: RequestLog


class HostingEngine(Engine):
    """The app's commands come first. Requests take their turns between those, and between an answer's tokens."""

    def __init__(
        self, settings: Settings, log: Path | None, history: "ConversationStore | None", host: Host | None
    ) -> None:
        super().__init__(settings.device, log, history, settings.threads)
        self._host = host
        self._scheduler: Scheduler | None = None

    def _has_requests(self) -> bool:
        return self._scheduler is not None and self._scheduler.has_work

    def _next(self) -> tuple[Command, threading.Event] | None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closing or self._has_requests())
            if self._closing:
                self._stop_serving()
            if self._waiting or self._scheduler is None:
                return super()._next()
            self._scheduler.take_turn()

    def _between_tokens(self) -> None:
        super()._between_tokens()
        if self._scheduler and self._scheduler.has_work:
            self._scheduler.take_turn()

    def _carry_out(self, command: Command, stop: threading.Event) -> None:
        if isinstance(command, Open | Close):
            self._stop_serving()  # it holds the model, which may be about to change
        super()._carry_out(command, stop)
        if self._host and isinstance(command, Open) and self._session and self._session.is_open:
            try:
                self._serve(self._host)
            except Exception as error:
                self._stop_serving()
                self._emit(Notice(f"Requests are not served. {explain(error, self._log)}", warning=True))

    def _serve(self, host: Host) -> None:
        from kvtui.engine.scheduler import Scheduler

        assert self._session is not None
        scheduler = Scheduler(host.defaults, host.with_text, host.cache_limit, self._emit, self._changed, host.requests)
        scheduler.attach(self._session, Job(self._emit))
        self._scheduler = scheduler
        host.server.serve(scheduler, host.defaults)
        over = "Each is answered over this text" if host.with_text else "They use this model, but not this text"
        self._emit(Notice(f"Serving requests at {host.server.url}. {over}.", action="requests"))

    def _stop_serving(self) -> None:
        if self._host and (scheduler := self._scheduler):
            self._scheduler = None
            self._host.server.pause()
            scheduler.detach()
