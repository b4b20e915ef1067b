"""The server's engine thread. Requests take turns by token and by prefill chunk, with equal shares of time."""

import gc
import threading
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from msgspec.structs import replace

from kvtui.corpus.filters import CACHE_TAG
from kvtui.corpus.names import cache_root
from kvtui.engine.chat_sequence import ChatSequence
from kvtui.engine.grown import MIN_RETRIEVED_TOKENS
from kvtui.engine.loaded_context import LoadedContext
from kvtui.engine.serving import Failed as Failed
from kvtui.engine.serving import Finished as Finished
from kvtui.engine.serving import Generated as Generated
from kvtui.engine.serving import Request as Request
from kvtui.engine.serving import Serving, Turns, needs_a_build
from kvtui.engine.serving import Started as Started
from kvtui.engine.serving import Ticket as Ticket
from kvtui.engine.synthetic import SyntheticContext
from kvtui.errors import IndexRefused, Interrupted, KvtuiError, UsageError
from kvtui.job import Job
from kvtui.kv.atomic import appearing
from kvtui.kv.prompts import PromptStore
from kvtui.messages import Event, Listener, Notice, Settings
from kvtui.model.loading.loader import Model, load_model
from kvtui.recording.requests import RequestLog, Served
from kvtui.retrieval.tail.files import TailRefused
from kvtui.session import status
from kvtui.session.estimate import disk_usage
from kvtui.session.failures import explain
from kvtui.session.plan import Plan, plan_tokens
from kvtui.session.session import Session
from kvtui.units import format_bytes

MAX_RUNNING = 8  # each holds live K and V; the others wait in order
DISK_SHARE = 4  # by default, stored prompts take up to a quarter of the space that is free for them


@dataclass(eq=False)
class _Running:
    ticket: Ticket
    turns: Turns
    seconds: float  # of the engine's time
    waits: bool = False


class Scheduler:
    def __init__(
        self,
        settings: Settings,
        with_text: bool,
        cache_limit: int | None,
        on_notice: Listener,
        changed: threading.Condition | None = None,
        log: RequestLog | None = None,
    ) -> None:
        """With text, every prompt must begin with `base_tokens`, those of the settings' dataset.

        Either `start` and `close` it, or `attach` it to a thread that waits on `changed` and gives it its turns.
        """
        self._settings, self._with_text, self._cache_limit, self._emit = settings, with_text, cache_limit, on_notice
        self._arrived, self._running, self._log = deque[Ticket](), list[_Running](), log
        self._changed, self._closing, self._start_up = changed or threading.Condition(), False, Job(on_notice)
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        """Returns once the model is ready."""
        ready = Future[None]()
        self._thread = threading.Thread(target=self._run, args=[ready], name="kvtui-engine", daemon=True)
        self._thread.start()
        ready.result()

    @property
    def has_work(self) -> bool:
        return bool(self._arrived or self._running)

    def check(self, settings: Settings) -> None:
        if needs_a_build(settings) and not self._with_text:
            raise UsageError(
                f"{settings.retriever} is built for one fixed text, and a conversation grows. "
                "Use native+tailq, stream or full, or start the server with -d."
            )

    def submit(self, request: Request) -> Ticket:
        with self._changed:
            served = self._log.begin(request.title, len(request.tokens)) if self._log else None
            ticket = Ticket(request, Job(partial(self._hear, served)), served)
            self._arrived.append(ticket)
            self._changed.notify()
        return ticket

    def close(self) -> None:
        """Stops the requests that are not answered, and stores the answers of those that are."""
        self._start_up.stop()
        self._cancel_all()
        if self._thread:
            self._thread.join()

    def detach(self) -> None:
        """As `close`, on the thread that gives the turns."""
        self._cancel_all()
        while self.has_work:
            self.take_turn()
        self._store.close()
        del self._serving

    def _cancel_all(self) -> None:
        with self._changed:
            self._closing = True
            for ticket in (*self._arrived, *(each.ticket for each in self._running)):
                ticket.cancel()
            self._changed.notify()

    def _hear(self, served: Served | None, event: Event) -> None:
        if isinstance(event, Notice):
            self._emit(event)
        elif served:
            served(event)

    def _run(self, ready: Future[None]) -> None:
        with torch.inference_mode():
            try:
                self._load(self._start_up)
            except BaseException as error:
                ready.set_exception(error)
                return
            gc.freeze()  # a collection would go through all of torch's objects, in the middle of an answer
            ready.set_result(None)
            while not self._closing:
                self.take_turn()
                with self._changed:
                    self._changed.wait_for(lambda: self.has_work or self._closing)
            self.detach()
            gc.unfreeze()

    def _load(self, job: Job) -> None:
        settings, session = self._settings, Session()
        self.check(settings)
        if self._with_text:
            session.open(settings, job, strict=True)
            self.attach(session, job)
            return
        # --context is then the longest prompt, which decides whether the window is stretched.
        config = session.config(settings, job)
        longest = replace(settings, context=settings.context or config.native_window)
        plan = plan_tokens(np.zeros(settings.context or 1), "served", longest, config)
        model = load_model(plan.config, plan.identity, plan.backend, job)
        context = SyntheticContext.for_model(model, MIN_RETRIEVED_TOKENS, cache_root(settings.cache_dir))
        ChatSequence(LoadedContext(model, context, plan.text)).warm_up(settings, False, job)
        for notice in status.caveats(plan, settings):
            job.emit(notice)
        self._begin(model, plan, None, job)

    def attach(self, session: Session, job: Job) -> None:
        """Serve with the model, and perhaps the text, that this session has open."""
        self.check(self._settings)
        self._begin(session.cache.model, session.plan, session.cache if self._with_text else None, job)

    def _begin(self, model: Model, plan: Plan, text: LoadedContext | None, job: Job) -> None:
        root = cache_root(self._settings.cache_dir)
        self.config, self.window = plan.config, model.window
        self.base_tokens: list[int] = plan.text.ids.tolist() if text else []
        self.left_out = plan.text.left_out if text else ""

        def limit(stored: int) -> int:
            return (stored + disk_usage(root)[1]) // DISK_SHARE if self._cache_limit is None else self._cache_limit

        self._store = PromptStore(root, limit, lambda words: job.notice(words, warning=True))
        with appearing(self._store.folder / "CACHEDIR.TAG") as draft:
            draft.write_text(CACHE_TAG)
        job.notice(f"Prompts are stored in {self._store.folder}, in up to {format_bytes(self._store.limit)}.")
        self._serving = Serving(model, self._store, plan, text)

    def take_turn(self) -> None:
        """For the request that has had the least time. A newcomer starts level with it."""
        with self._changed:
            least = min((each.seconds for each in self._running if not each.waits), default=0.0)
            while self._arrived and len(self._running) < MAX_RUNNING:
                ticket = self._arrived.popleft()
                self._running.append(_Running(ticket, self._serving.turns(ticket), least))
            for each in self._running:
                each.seconds = max(each.seconds, least)  # waiting earns nothing
        if self._running:
            self._advance(min(self._running, key=lambda each: (each.waits, each.seconds)))

    def _advance(self, running: _Running) -> None:
        ticket, started, failure = running.ticket, time.perf_counter(), None
        try:
            with ticket.job.running():
                ticket.job.check()
                running.waits = bool(next(running.turns))
        except (StopIteration, Interrupted):
            self._end(running, "hung up")
        except Exception as error:
            failure = Failed(explain(error), isinstance(error, UsageError | IndexRefused | TailRefused))
            is_foreseen = isinstance(error, KvtuiError)
            self._end(running, "failed")
        running.seconds += time.perf_counter() - started
        for each in self._running if not running.waits else ():
            each.waits = False
        if failure:  # outside the handler, whose traceback holds the request's memory
            if not is_foreseen:
                self._serving.free_memory()
            if ticket.is_answered:
                self._emit(Notice(f"An answer could not be stored. {failure.message}", warning=True))
            elif not ticket.job.stopped:
                ticket.request.on_event(failure)

    def _end(self, running: _Running, unless_done: str) -> None:
        running.turns.close()
        if running.ticket.served:
            running.ticket.served.end(unless_done)
        running.waits = False
        with self._changed:
            self._running.remove(running)
