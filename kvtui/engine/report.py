"""The events of an answer as it is generated."""

import functools
import threading
import time
import weakref
from statistics import fmean
from typing import Protocol

import numpy as np

from kvtui.backends.digest import KEPT, TAIL
from kvtui.engine.loaded_context import LoadedContext
from kvtui.engine.sequence import Sequence
from kvtui.engine.verify import Sampled
from kvtui.engine.watching import IndicesMaker
from kvtui.job import Job
from kvtui.messages import Alternative, Answered, Citation, Finish, Indices, Settings, Step, Tokens, Traffic
from kvtui.messages.computation import Computation, Retrieval, Run
from kvtui.retrieval.contract import Retriever


class Sources(Protocol):
    def add_step(self, step: Step) -> None: ...

    def citations(self) -> list[Citation]: ...

    def support(self) -> float | None: ...


class StepMaker:
    """Turns a sampled token and its summary into the `Step` of a `Tokens` event."""

    def __init__(self, cache: LoadedContext) -> None:
        self._cache, self._spell = cache, functools.cache(cache.template.spell)
        self._tailless: weakref.WeakKeyDictionary[Retriever, np.ndarray] = weakref.WeakKeyDictionary()

    def make(
        self, settings: Settings, sampled: Sampled, text: str, retriever: Retriever, indices: Indices | None
    ) -> Step:
        name, seen = str(retriever.spec), sampled.summary
        if seen is None:
            return Step(sampled.token, text, name)
        if retriever not in self._tailless:
            self._tailless[retriever] = self._heads_without_tail(settings, retriever)
        metrics, tailless = seen.metrics.half().numpy(), self._tailless[retriever]
        metrics[TAIL][tailless] = 0
        metrics[KEPT][tailless] = 1 if retriever.info.keys_read >= self._cache.context.length else np.nan
        likeliest = zip(seen.likeliest.tolist(), seen.likelihoods.tolist(), strict=True)
        return Step(
            token=sampled.token,
            text=text,
            retriever=name,
            probability=float(seen.probability),
            alternatives=[Alternative(self._spell(token), probability) for token, probability in likeliest],
            metrics=metrics.tobytes(),
            positions=seen.positions.numpy().tobytes(),
            weights=seen.weights.numpy().tobytes(),
            indices=indices,
            errors=b"" if sampled.error_bar is None else sampled.error_bar[0].half().numpy().tobytes(),
        )

    def _heads_without_tail(self, settings: Settings, retriever: Retriever) -> np.ndarray:
        """A mask [layers, heads] of the heads with no tail estimate, including those that the gate switched off."""
        shape = self._cache.model.shape
        tail = self._cache.pool.tails.summary(settings) if retriever.spec.has_tailm else None
        if tail is None:
            return np.full((len(shape.layers), shape.heads), retriever.spec.tail is None)
        return np.repeat(np.equal(tail.strength, 0), shape.heads // shape.kv_heads, axis=1)


class AnswerReport:
    """Emits an answer's tokens, and totals its statistics. Another thread may read it while holding `lock`."""

    def __init__(
        self,
        cache: LoadedContext,
        steps: StepMaker,
        sequence: Sequence,
        job: Job,
        asked: float,
        sources: Sources | None,
    ) -> None:
        self._cache, self._steps, self._sequence, self._job, self._sources = cache, steps, sequence, job, sources
        self._indices = IndicesMaker(sequence)
        self._piece = cache.template.piecewise_decoder()
        self._asked, self._times, self._keys_read = asked, list[float](), 0.0
        self._errors: list[float] = []  # of the tokens that have an error bar
        self._traffic_before: dict[Retriever, Traffic] = {}
        self._traffic: Traffic | None = None
        self._runs: list[Run] = []
        self._ended, self._random_state = False, sequence.random_state
        self._rounds = self.drafted = 0
        self.lock = threading.Lock()
        self.tokens: list[int] = []
        self.retrievers: list[str] = []

    def will_use(self, retriever: Retriever) -> None:
        if retriever not in self._traffic_before and (before := retriever.traffic()):
            self._traffic_before[retriever] = before

    def add(self, sampled: Sampled, settings: Settings, retriever: Retriever) -> None:
        now = time.perf_counter()
        text = "" if sampled.finish == "end" else self._piece(sampled.token)
        step = self._steps.make(settings, sampled, text, retriever, self._indices(sampled.summary, sampled.computed))
        paged = [then.since(before) for each, before in self._traffic_before.items() if (then := each.traffic())]
        error, rows = None, retriever.info.keys_read
        if sampled.error_bar is not None:
            error, rows = sampled.error_bar.numpy().mean((1, 2)).tolist()
        with self.lock:
            self._times.append(now)
            self.tokens.append(sampled.token)
            self._rounds += sampled.drafted is not None
            self.drafted += sampled.drafted or 0
            self._keys_read += rows
            if error is not None:
                self._errors.append(error)
            self._traffic = Traffic.total(paged)
            self._ended, self._random_state = sampled.finish == "end", self._sequence.random_state
            self._count_step(Retrieval.of(settings), sampled.summary is not None)
            if self.retrievers[-1:] != [step.retriever]:
                self.retrievers.append(step.retriever)
            if self._sources:
                self._sources.add_step(step)
        self._job.emit(Tokens([step], self._tokens_per_s(), self._traffic))

    def _count_step(self, retrieval: Retrieval, watched: bool) -> None:
        goes_on = self._runs and (self._runs[-1].retrieval, self._runs[-1].watched) == (retrieval, watched)
        self._runs.append(Run(1 + (self._runs.pop().steps if goes_on else 0), retrieval, watched))

    def _tokens_per_s(self) -> float | None:
        times = self._times
        return (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else None

    def result(self, prompt: str, finish: Finish) -> Answered:
        count, cache = len(self.tokens), self._cache
        keys_read, errors = self._keys_read, self._errors
        if not cache.has_text and keys_read >= count * cache.context.length:  # an opening that was read whole
            keys_read, errors = 0, []
        return Answered(
            prompt=prompt,
            answer=self._cache.template.decode(self.tokens[: count - self._ended]),
            retrievers=list(self.retrievers),
            new_tokens=count,
            first_token_s=self._times[0] - self._asked if count else None,
            tokens_per_s=self._tokens_per_s(),
            read_share=keys_read / max(1, count) / max(1, cache.context.length),
            finish=finish,
            streamed_bytes=self._traffic.streamed_bytes if self._traffic else 0,
            sources=self._sources.citations() if self._sources else [],
            support=self._sources.support() if self._sources else None,
            rounds=self._rounds,
            drafted_tokens=self.drafted,
            accepted_tokens=count - self._rounds,
            # The mean of only some tokens would hide those that a coarser retriever read after a switch.
            estimated_error=fmean(errors) if 0 < len(errors) == count else None,
        )

    def computation(self, turn_id: str, first: bool, prompt: list[int], context: int, prefilled: int) -> Computation:
        ran = list(self._runs), list(self.retrievers), *self._random_state
        return Computation(turn_id, first, prompt, list(self.tokens), self._ended, *ran, context, prefilled)
