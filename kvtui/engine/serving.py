"""One request to the server, a step at a time: find its prefix, compute the rest, answer, and store the answer."""

import functools
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from kvtui.chat.citations import Tally
from kvtui.chat.context_text import ContextText
from kvtui.corpus.tokens import TokenisedText, newlines
from kvtui.engine.grown import MIN_RETRIEVED_TOKENS, GrownContext, context_length
from kvtui.engine.loaded_context import LoadedContext
from kvtui.engine.prefix import Held, Prefix, has_state, message_ends
from kvtui.engine.report import AnswerReport, StepMaker
from kvtui.engine.runner import StepOptions
from kvtui.engine.sequence import Sequence, Snapshot
from kvtui.engine.watching import WatchOptions
from kvtui.errors import KvtuiError
from kvtui.job import Job
from kvtui.kv.prompts import PromptStore
from kvtui.kv.residency import DoesNotFit
from kvtui.kv.reuse import common_length
from kvtui.kv.sketches import ContextSketches
from kvtui.messages import AnswerStarted, Citation, FileSpan, Passage, Settings, Usage
from kvtui.model.loading.loader import Model
from kvtui.recording.requests import Served
from kvtui.retrieval.contract import Retriever
from kvtui.retrieval.registry import parse_spec
from kvtui.session import status
from kvtui.session.plan import Plan

PROMPT_FILE = "prompt"  # what sources cite where there is no text
_LIVE_AFTER_TEXT = 2048  # tokens. Up to here, all requests share the text's own context
_IDLE_CONTEXTS = 8
_NEXT_MESSAGE = 1024  # tokens that a captured step has room for
_ANSWER_OPENING = 32  # tokens: the most that a template is taken to put between the last message and the answer
_QUESTION = 256  # tokens
Turns = Generator[bool | None, None, None]  # each item ends a turn; True says that it waits for another request


class Started(NamedTuple):
    cached_tokens: int
    retriever: str
    kernel: str
    device: str
    attention: str
    seconds: dict[str, float]  # since it was submitted: "queue", "look_up", "prefill" and "open"


class Generated(NamedTuple):
    token: int
    logprob: float | None
    alternatives: list[tuple[int, float]]
    is_end: bool


class Finished(NamedTuple):
    reason: Literal["end", "length", "window", "stopped"]
    completion_tokens: int
    tokens_per_s: float | None
    sources: list[Citation]
    streamed_bytes: int


class Failed(NamedTuple):
    message: str
    is_the_requests_fault: bool


class Request(NamedTuple):
    tokens: list[int]  # the whole rendered prompt
    settings: Settings
    on_event: Callable[[Started | Generated | Finished | Failed], None]  # called on the engine's thread
    sources: bool = False
    logprobs: int | None = None  # how many alternatives
    allowed: Callable[[list[int]], Tensor] | None = None  # the answer so far -> bool [vocabulary]
    title: str = ""


@dataclass(eq=False)
class Ticket:
    request: Request
    job: Job
    served: Served | None = None  # if the app shows it, its job also gets the events of a conversation
    should_finish: bool = False
    is_answered: bool = False
    is_cancelled: bool = False
    prefix: Prefix | None = None
    seconds: dict[str, float] = field(default_factory=dict)
    _lap_start: float = field(default_factory=time.perf_counter)

    def lap(self, name: str) -> None:
        before, self._lap_start = self._lap_start, time.perf_counter()
        self.seconds[name] = self.seconds.get(name, 0.0) + self._lap_start - before

    @property
    def is_watched(self) -> bool:
        return self.request.sources or self.served is not None

    def cancel(self) -> None:
        """No more events come. What is prefilled stays, and an answer that was finished is still stored."""
        self.is_cancelled = True
        if not self.is_answered:
            self.job.stop()

    def finish(self) -> None:
        self.should_finish = True


@dataclass(eq=False)
class _Open:
    cache: LoadedContext
    tokens: np.ndarray
    users: int = 0
    spare: list[Sequence] = field(default_factory=list)  # one at most, for its captured graph

    @functools.cached_property
    def spelling(self) -> tuple[str, np.ndarray]:
        return self.cache.template.spelling(self.tokens.tolist())


def needs_a_build(settings: Settings) -> bool:
    spec = parse_spec(settings.retriever)
    return spec.has_tailm or spec.entry.index is not None


class Serving:
    """With a `text`, the open cache of `plan`, every prompt begins with its tokens."""

    def __init__(self, model: Model, store: PromptStore, plan: Plan, text: LoadedContext | None) -> None:
        self._model, self._store, self._plan = model, store, plan
        self._text = _Open(text, plan.text.ids) if text else None
        self._open: dict[str, _Open] = {}  # the least recently used first
        self._tickets: list[Ticket] = []  # in the order of their arrival

    def turns(self, ticket: Ticket) -> Turns:
        request, job, tokens = ticket.request, ticket.job, np.array(ticket.request.tokens, "<i4")
        base, ends = self._text.cache.context if self._text else None, message_ends(self._model, tokens)
        exact = self._exact_length(len(tokens), ends)
        prefix = ticket.prefix = Prefix(self._model, self._store, base, tokens[:exact])
        self._tickets.append(ticket)
        try:
            while self._is_being_computed(ticket):
                yield True
            ticket.lap("queue")
            prefix.look_up()
            ticket.lap("look_up")
            answer = yield from self._answer(ticket, prefix, self._context_length(ticket, exact, ends))
            # The steps' own K and V came through the retriever, and the next prompt will contain this answer.
            prefix.append(request.tokens[exact:] + answer)
            yield None
            yield from self._compute(prefix, job)
            with suppress(KvtuiError):  # the next turn will meet it again, and say so
                yield from self._get_ready(ticket, prefix, [*ends, prefix.length, prefix.length])
        finally:
            self._tickets.remove(ticket)
            ticket.prefix = None

    def _exact_length(self, tokens: int, ends: list[int]) -> int:
        """The rest is left to the first step, which gives the logits: the last token, or all after the last message.

        A model with state must stop at that message's end, and one more exact pass would read the whole prefix again.
        """
        earliest = max(tokens - _ANSWER_OPENING, len(self._text.tokens) if self._text else 1)
        return ends[-1] if has_state(self._model) and ends and ends[-1] >= earliest else tokens - 1

    def _context_length(self, ticket: Ticket, tokens: int, ends: list[int]) -> int:
        """Only the context can be cited or watched, so it is as long as it can be where that is the prompt itself."""
        return context_length(tokens, [] if ticket.is_watched and not self._text else ends)

    def _is_being_computed(self, ticket: Ticket) -> bool:
        """Whether an earlier request is about to store tokens that this one begins with."""
        assert ticket.prefix is not None
        earlier = (each.prefix for each in self._tickets[: self._tickets.index(ticket)] if each.prefix)
        return any(
            each.length < len(each.tokens) and common_length(each.tokens, ticket.prefix.tokens) > each.length
            for each in earlier
        )

    def _compute(self, prefix: Prefix, job: Job) -> Iterator[None]:
        computed = prefix.tokens[: prefix.length]
        residency = ((each.cache.residency, each.tokens) for each in self._held() if each.cache.residency.held_rows)
        held = (Held(each, common_length(computed, tokens)) for each, tokens in residency)
        return prefix.compute(max(held, key=lambda each: each.tokens, default=None), job)

    def _answer(self, ticket: Ticket, prefix: Prefix, length: int) -> Generator[bool | None, None, list[int]]:
        request, job, cached = ticket.request, ticket.job, prefix.length
        if cached < length:  # otherwise the retriever comes first, as the prefill can read its rows
            yield from self._compute(prefix, job)
            ticket.lap("prefill")
        opened, settings = self._context(prefix, length, request.settings)
        with self._using(opened):
            yield from _sketch(opened, settings, prefix.used, job)
            yield from self._make_room(opened, settings, job)
            ticket.lap("open")
            yield from self._compute(prefix, job)
            ticket.lap("prefill")
            yield from self._make_room(opened, settings, job)  # another request may have needed its memory
            cache, retriever = opened.cache, opened.cache.pool.get(settings, job)
            sequence = _filled(opened, prefix, request.tokens[prefix.length :], retriever)
            text = self._announce(ticket, opened, cached) if ticket.is_watched else None
            ticket.lap("open")
            ran = str(retriever.spec), status.kernel_name(cache, retriever), str(self._model.device)
            request.on_event(
                Started(cached, *ran, cache.residency.kernels.dense_name(self._model.dtype), ticket.seconds)
            )
            if ticket.served:
                shown = replace(settings, max_new_tokens=min(settings.max_new_tokens, self._model.window))
                job.emit(
                    status.status(cache, shown, retriever, sequence, Usage(len(request.tokens), self._model.window))
                )
                job.emit(AnswerStarted(request.title, thinking=False))
            answer = yield from self._generate(ticket, cache, sequence, settings, retriever, text)
            opened.spare[:] = [sequence]
        return answer

    def _get_ready(self, ticket: Ticket, prefix: Prefix, ends: list[int]) -> Turns:
        """While a person reads: open the context of the chat's next turn, whose messages end so, and capture a step."""
        job, length = ticket.job, self._context_length(ticket, prefix.length, ends)

        def is_wanted() -> bool:
            later = (each.prefix for each in self._tickets[self._tickets.index(ticket) + 1 :] if each.prefix)
            return not ticket.is_cancelled and not any(_begins(each.tokens, prefix.tokens[:length]) for each in later)

        if length < MIN_RETRIEVED_TOKENS or not is_wanted():
            return
        opened, settings = self._context(prefix, length, ticket.request.settings)
        with self._using(opened):
            for _ in _sketch(opened, settings, prefix.used, job):
                yield None
                if not is_wanted():
                    return
            runner, retriever = opened.cache.runner, opened.cache.pool.get(settings, job)
            if runner.captures(retriever):
                sequence = _filled(opened, prefix, [0], retriever)
                runner.reserve(sequence, len(sequence.tokens) + _NEXT_MESSAGE, retriever)
                watch = WatchOptions(settings.n_retrieved) if ticket.is_watched else None
                runner.prepare(sequence, StepOptions(retriever, watch=watch))
                opened.spare[:] = [sequence]

    def _context(self, prefix: Prefix, length: int, settings: Settings) -> tuple[_Open, Settings]:
        """With the settings that read it."""
        if self._text and (length < len(self._text.tokens) + _LIVE_AFTER_TEXT or needs_a_build(settings)):
            return self._text, settings
        if (name := prefix.name_at(length)) not in self._open:
            context, none = GrownContext(prefix, length), np.zeros(0, np.int32)
            self._close(lambda each: _begins(context.tokens, each.tokens))  # the same chat, a few turns ago
            files = self._plan.text.files if self._text else []
            cache = LoadedContext(self._model, context, TokenisedText(context.tokens, none, files, "", [], "", none))
            cache.residency.sketches = ContextSketches(context, self._model.device, context.sketches)
            self._open[name] = _Open(cache, context.tokens)
        self._open[name] = self._open.pop(name)
        return self._open[name], settings if length >= MIN_RETRIEVED_TOKENS else replace(settings, retriever="full")

    @contextmanager
    def _using(self, opened: _Open) -> Iterator[None]:
        """Afterwards the contexts that were used last stay, up to one window's worth of tokens."""
        opened.users += 1
        try:
            yield
        finally:
            opened.users -= 1
            kept, room = set[_Open](), self._model.window
            for each in reversed(self._open.values()):
                if MIN_RETRIEVED_TOKENS <= len(each.tokens) <= room and len(kept) < _IDLE_CONTEXTS:
                    kept.add(each)
                    room -= len(each.tokens)
            self._close(lambda each: each not in kept)

    def _close(self, is_unwanted: Callable[[_Open], bool]) -> None:
        self._open = {name: each for name, each in self._open.items() if each.users or not is_unwanted(each)}

    def free_memory(self, but: _Open | None = None) -> None:
        self._close(lambda _: True)
        if self._text and not self._text.users and self._text is not but:
            self._text.spare.clear()
            self._text.cache.pool.clear()
        self._model.backend.release()

    def _make_room(self, opened: _Open, settings: Settings, job: Job) -> Turns:
        """Build the retriever: in place of idle contexts if need be, and then once other requests have ended."""
        if not opened.cache.residency.is_held and not opened.cache.residency.fits_on_device:
            self.free_memory(opened)
        while True:
            try:
                opened.cache.pool.get(settings, job)
                return
            except DoesNotFit:
                if not self._holders(opened):
                    raise
            while (users := self._holders(opened)) and all(users):
                yield True
            self.free_memory(opened)

    def _held(self) -> list[_Open]:
        return [each for each in (*self._open.values(), self._text) if each and each.cache.residency.is_held]

    def _holders(self, but: _Open) -> list[int]:
        """The number of users of each other context that holds memory."""
        return [each.users for each in self._held() if each is not but]

    def _generate(
        self,
        ticket: Ticket,
        cache: LoadedContext,
        sequence: Sequence,
        settings: Settings,
        retriever: Retriever,
        text: ContextText | None,
    ) -> Generator[None, None, list[int]]:
        request, job, tally = ticket.request, ticket.job, Tally(text) if text else None
        report, steering = AnswerReport(cache, StepMaker(cache), sequence, job, tally), _Steering(request)
        room = self._model.window - len(request.tokens)
        watch = WatchOptions(settings.n_retrieved) if text else None
        options = StepOptions(retriever, min(settings.max_new_tokens, room), watch, steer=steering)
        sequence.sampling = settings.sampling
        report.will_use(retriever)
        for sampled in cache.runner.generate(sequence, lambda: options, cache.template.end_tokens, job):
            job.check()
            report.add(sampled, settings, retriever)
            request.on_event(Generated(sampled.token, *steering.chosen(sampled.token), sampled.finish == "end"))
            if sampled.finish or ticket.should_finish:
                break
            yield
        job.check()
        is_cut = sampled.finish == "length" and room < settings.max_new_tokens
        reason: Literal["end", "length", "window", "stopped"] = "window" if is_cut else sampled.finish or "stopped"
        job.emit(answered := report.result(request.title, reason))
        ticket.is_answered = True
        request.on_event(
            Finished(reason, len(report.tokens), answered.tokens_per_s, answered.sources, answered.streamed_bytes)
        )
        return report.tokens[:-1] if reason == "end" else report.tokens

    def _announce(self, ticket: Ticket, opened: _Open, cached: int) -> ContextText:
        """Gives the lines that sources cite: the text's, or else the prompt's own."""
        plan, length = self._plan, len(opened.tokens)
        files = plan.text.files if self._text else [FileSpan(PROMPT_FILE, 0)]
        passage = status.passage(plan) if self._text else _prompt_passage(opened, ticket.request.tokens)
        (text := ContextText(files, length)).add(passage)
        ready = status.ready(plan, opened.cache, len(ticket.request.tokens) - cached, None)
        dataset = plan.dataset if self._text else PROMPT_FILE
        ticket.job.emit(replace(ready, dataset=dataset, context_tokens=length, files=files, suggestions=[]))
        ticket.job.emit(passage)
        return text


def _begins(tokens: np.ndarray, start: np.ndarray) -> bool:
    return np.array_equal(tokens[: len(start)], start)


def _sketch(opened: _Open, settings: Settings, used: float, job: Job) -> Iterator[None]:
    if isinstance(context := opened.cache.context, GrownContext) and parse_spec(settings.retriever).name == "native":
        yield from context.sketch(used, job)


def _prompt_passage(opened: _Open, prompt: list[int]) -> Passage:
    """Every head reads the question, which is no source of its answer. Like a template, it gets no line number."""
    characters, ends = opened.spelling
    lines = 1 + np.searchsorted(newlines(characters), np.append(0, ends[:-1]))
    lines[_question_start(opened.cache.model, prompt) :] = 0
    return Passage(0, characters, ends.astype("<i4").tobytes(), lines.astype("<i4").tobytes())


def _question_start(model: Model, prompt: list[int]) -> int:
    """Where the last line of the last message begins. If that is too long for a question, where it ends."""
    stop = [len(prompt), *message_ends(model, np.array(prompt))][-1]
    start = max(0, stop - _QUESTION)
    characters, ends = model.config.template.spelling(prompt[start:stop])
    newline = characters.rstrip().rfind("\n")
    return stop if newline < 0 else start + 1 + int(np.searchsorted(ends, newline, "right"))


def _filled(opened: _Open, prefix: Prefix, pending: list[int], retriever: Retriever) -> Sequence:
    """The prefix's tokens after the context become the live ones. A spare sequence keeps its size, and so its graph."""
    sequence = opened.spare.pop() if opened.spare else opened.cache.new_sequence()
    sequence.rewind(Snapshot())
    sequence.tokens += prefix.tokens[sequence.start : prefix.length].tolist() + pending
    count = len(sequence.tokens)
    opened.cache.runner.reserve(sequence, max(count, min(sequence.capacity, count + _NEXT_MESSAGE)), retriever)
    for layer, live in enumerate(sequence.full):
        prefix.copy_rows(layer, sequence.start, prefix.length, live.kv)
    for each in (sequence.recurrent, *sequence.attention.values()):
        each.restore(prefix.state, prefix.length)
    sequence.advance(prefix.length - sequence.start)
    return sequence


class _Steering:
    """Masks what a grammar forbids, and keeps the model's own log-probabilities."""

    def __init__(self, request: Request) -> None:
        self._request, self._answer = request, list[int]()

    def __call__(self, logits: Tensor) -> Tensor:
        if self._request.logprobs is not None:
            self._logprobs = logits.float().log_softmax(-1)
        if self._request.allowed is None:
            return logits
        allowed = self._request.allowed(self._answer).to(logits.device)
        if not allowed.any():
            raise KvtuiError("The grammar allows no token here.")
        return logits.masked_fill(~allowed, -torch.inf)

    def chosen(self, token: int) -> tuple[float | None, list[tuple[int, float]]]:
        self._answer.append(token)
        if self._request.logprobs is None:
            return None, []
        best = self._logprobs.topk(self._request.logprobs)
        return float(self._logprobs[token]), list(zip(best.indices.tolist(), best.values.tolist(), strict=True))
