"""The scheduler: continuous batching and chunked prefill, with an equal share of the engine's time for each request."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from kvtui.engine.context_pool import ContextPool
from kvtui.engine.decode import Pause, Round, Steps, run_round
from kvtui.engine.generate import run_request
from kvtui.engine.request import Request
from kvtui.errors import Interrupted

MAX_RUNNING = 8  # each holds live K and V; the others wait in order
LONGEST_STALL_S = 0.25  # a prefill delays the requests that are decoding by this much at most, plus one layer


@dataclass(eq=False)
class _Running:
    request: Request
    steps: Steps[None]
    seconds: float  # of the engine's time
    pause: Pause = Pause.WORKED


class Scheduler:
    """Any thread may `submit`. One thread calls `step`, and can wait on `changed` until there is work."""

    def __init__(
        self, contexts: ContextPool, changed: threading.Condition, give_way: Callable[[], None] = lambda: None
    ) -> None:
        """`give_way` frees VRAM. It is called between two steps, after a served request has run out of it."""
        self._give_way, self._ran_out = give_way, False
        self.contexts, self._changed = contexts, changed
        self._waiting, self._running = deque[Request](), list[_Running]()
        self._last_round = 0.0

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
        """Advance the request that has had the least time: by one chunk of a prefill, or by one round.

        All the other requests that are decoding take part in that round.
        """
        if self._ran_out:
            self._ran_out = False
            self._give_way()
        self._admit()
        self._keep_streaming()
        if not self._running:
            return
        first = min(self._running, key=lambda each: (each.pause is Pause.WAITING, each.seconds))
        self.contexts.between_layers = self._between_layers
        try:
            self._advance(self._decoding() if first.pause is Pause.DECODING else [first])
        finally:
            self.contexts.between_layers = None
        if first.pause is not Pause.WAITING or first not in self._running:  # what the others wait for may be there now
            for each in self._running:
                each.pause = Pause.WORKED if each.pause is Pause.WAITING else each.pause

    def _decoding(self) -> list[_Running]:
        return [each for each in self._running if each.pause is Pause.DECODING]

    def _keep_streaming(self) -> None:
        """Run a round if one is overdue, even between two layers of a prefill.

        Smaller chunks would do that too, but they round differently, so an answer would depend on the other requests.
        """
        is_held_up = 0 < len(decoding := self._decoding()) < len(self._running)
        if is_held_up and time.perf_counter() - self._last_round > LONGEST_STALL_S:
            self._advance(decoding)

    def _between_layers(self) -> None:
        if self._decoding():
            self.contexts.runner.model.backend.wait()  # or a GPU's queue could hold seconds of the prefill
            self._keep_streaming()

    def _advance(self, group: list[_Running]) -> None:
        started = time.perf_counter()
        if rounds := {each: asked for each in group if (asked := self._resume(each, partial(next, each.steps)))}:
            for together in self._sharing(rounds):
                self._run_round(together)
        ended = time.perf_counter()
        for each in group:
            each.seconds += ended - started
        if rounds and all(each in rounds for each in self._decoding()):
            self._last_round = ended

    def _admit(self) -> None:
        """Start queued requests. New and blocked ones are brought level with the least time used, so earn no credit."""
        with self._changed:
            least = min((each.seconds for each in self._running if each.pause is not Pause.WAITING), default=0.0)
            while self._waiting and (len(self._running) < MAX_RUNNING or self._waiting[0].turn):
                request = self._waiting.popleft()
                self._running.append(_Running(request, run_request(request, self.contexts), least))
        for each in self._running:
            each.seconds = max(each.seconds, least)

    def _sharing(self, rounds: dict[_Running, Round]) -> list[dict[_Running, Round]]:
        """Group the rounds into batches. A failure ends a whole batch, so a request that shares no pass runs alone.

        Among those are the retrievers that can fail by themselves: a Qdrant server's, and a user's own.
        """
        pass_tokens = self.contexts.runner.pass_tokens
        shared = {each: asked for each, asked in rounds.items() if pass_tokens(asked.entry.retriever) > 1}
        alone = [{each: asked} for each, asked in rounds.items() if each not in shared]
        return [shared, *alone] if shared else alone

    def _run_round(self, rounds: dict[_Running, Round]) -> None:
        outcomes: Sequence[object]
        try:
            outcomes = run_round(self.contexts.runner, list(rounds.values()))
        except BaseException as error:
            outcomes = [error] * len(rounds)
        for each, outcome in zip(rounds, outcomes, strict=True):
            failed = isinstance(outcome, BaseException)
            self._resume(each, partial(each.steps.throw if failed else each.steps.send, outcome))

    def _resume(self, running: _Running, resume: Callable[[], Pause | Round]) -> Round | None:
        """Gives the round that the request asks for, if any. A failure ends only this request."""
        job = running.request.job
        try:
            with job.running():
                is_preparing = running.pause is not Pause.DECODING  # a stop in mid-answer keeps the answer so far
                asked = running.steps.throw(Interrupted()) if is_preparing and job.stopped else resume()
        except BaseException as error:
            with self._changed:
                self._running.remove(running)
            self._ran_out |= isinstance(error, torch.OutOfMemoryError) and not running.request.turn
            running.request.on_end(None if isinstance(error, StopIteration) else error)
            return None
        if isinstance(asked, Round):
            return asked
        running.pause = asked
        return None

    def _abort(self, request: Request, error: BaseException) -> None:
        with self._changed:
            if request in self._waiting:
                self._waiting.remove(request)
        for running in [each for each in self._running if each.request is request]:
            self._resume(running, partial(running.steps.throw, error))
