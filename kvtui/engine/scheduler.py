"""The scheduler: it shares the engine's time equally among requests, and batches those that are decoding."""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from kvtui.engine.batch import Batch, BatchEntry
from kvtui.engine.context_pool import ContextPool
from kvtui.engine.decode import Pause, Steps
from kvtui.engine.generate import run_request
from kvtui.engine.request import Request
from kvtui.errors import Interrupted

MAX_RUNNING = 8  # each holds live K and V; the others wait in order


@dataclass(eq=False)
class _Running:
    request: Request
    steps: Steps[None]
    seconds: float  # of the engine's time
    pause: Pause = Pause.WORKED


class Scheduler:
    """Any thread may `submit`. One thread calls `step`, and can wait on `changed` until there is work."""

    def __init__(self, contexts: ContextPool, changed: threading.Condition) -> None:
        self.contexts, self._changed = contexts, changed
        self._waiting, self._running = deque[Request](), list[_Running]()

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._running)

    def submit(self, request: Request) -> None:
        """A turn of the user's own chat does not wait behind served requests."""
        with self._changed:
            (self._waiting.appendleft if request.turn else self._waiting.append)(request)
            self._changed.notify()

    def run(self, request: Request, between_steps: Callable[[], None]) -> None:
        """Submit a request, and step until it has ended. Raises what it failed with."""
        ends: list[BaseException | None] = []
        request.on_end = ends.append
        self.submit(request)
        try:
            while not ends:
                between_steps()
                self.step()
        except BaseException as error:  # such as Ctrl+C between two steps
            self._abort(request, error)
            raise
        if failure := ends.pop():
            raise failure

    def drain(self) -> None:
        """Stop the requests that are not answered, and store the answers of those that are."""
        while self.has_work:
            with self._changed:
                for request in (*self._waiting, *(each.request for each in self._running)):
                    request.cancel()
            self.step()

    def step(self) -> None:
        """Advance the request that has had the least time: by one chunk of a prefill, or by one token.

        All the other requests that are decoding get a token from the same batch.
        """
        self._admit()
        if not self._running:
            return
        started, first = time.perf_counter(), min(self._running, key=lambda r: (r.pause is Pause.WAITING, r.seconds))
        group = [each for each in self._running if each is first or each.pause is first.pause is Pause.DECODING]
        entries = {each: entry for each in group if (entry := self._resume(each, partial(next, each.steps)))}
        if entries:
            self._run_batch(entries)
        for each in group:
            each.seconds += time.perf_counter() - started
        if first.pause is not Pause.WAITING or first not in self._running:  # what the others wait for may be there now
            for each in self._running:
                each.pause = Pause.WORKED if each.pause is Pause.WAITING else each.pause

    def _admit(self) -> None:
        """A newcomer starts level with the request that has had the least time, and waiting earns nothing."""
        with self._changed:
            least = min((each.seconds for each in self._running if each.pause is not Pause.WAITING), default=0.0)
            while self._waiting and (len(self._running) < MAX_RUNNING or self._waiting[0].turn):
                request = self._waiting.popleft()
                self._running.append(_Running(request, run_request(request, self.contexts), least))
        for each in self._running:
            each.seconds = max(each.seconds, least)

    def _run_batch(self, entries: dict[_Running, BatchEntry]) -> None:
        try:
            outputs = self.contexts.runner.run(Batch(list(entries.values())))
        except BaseException as error:
            for each in entries:
                self._resume(each, partial(each.steps.throw, error))
        else:
            for each, output in zip(entries, outputs, strict=True):
                self._resume(each, partial(each.steps.send, output))

    def _resume(self, running: _Running, resume: Callable[[], Pause | BatchEntry]) -> BatchEntry | None:
        """Gives the step that the request asks for, if any. A failure ends only this request."""
        job = running.request.job
        try:
            with job.running():
                is_preparing = running.pause is not Pause.DECODING  # a stop in mid-answer keeps the answer so far
                asked = running.steps.throw(Interrupted()) if is_preparing and job.stopped else resume()
        except BaseException as error:
            with self._changed:
                self._running.remove(running)
            running.request.on_end(None if isinstance(error, StopIteration) else error)
            return None
        if isinstance(asked, BatchEntry):
            return asked
        running.pause = asked
        return None

    def _abort(self, request: Request, error: BaseException) -> None:
        with self._changed:
            if request in self._waiting:
                self._waiting.remove(request)
        for running in [each for each in self._running if each.request is request]:
            self._resume(running, partial(running.steps.throw, error))
