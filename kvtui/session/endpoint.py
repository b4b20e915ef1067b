"""What the server sees of a session: the model's facts, and a way to submit requests."""

import time
from functools import partial

import numpy as np
from msgspec.structs import replace

from kvtui.chat.citations import Tally
from kvtui.chat.context_text import ContextText
from kvtui.corpus.names import cache_root
from kvtui.corpus.tokens import newlines
from kvtui.engine.chat_sequence import ChatSequence
from kvtui.engine.loaded_context import LoadedContext
from kvtui.engine.prefix import message_ends
from kvtui.engine.request import Failed, Request
from kvtui.engine.scheduler import Scheduler
from kvtui.errors import IndexRefused, Interrupted, KvtuiError, UsageError
from kvtui.job import Job
from kvtui.kv.catalogue import SERVED_PROMPTS, protect_caches
from kvtui.kv.store import BlockStore
from kvtui.messages import AnswerStarted, Event, FileSpan, Notice, Passage, Progress, Settings, Usage
from kvtui.recording.requests import Served
from kvtui.retrieval.registry import parse_spec
from kvtui.retrieval.tail.files import TailRefused
from kvtui.session import migrate, status
from kvtui.session.chat_context import ChatContextSender, served_messages
from kvtui.session.estimate import disk_usage
from kvtui.session.failures import explain
from kvtui.session.plan import Plan
from kvtui.session.worker import Host
from kvtui.units import format_bytes

DISK_SHARE = 4  # by default, stored prompts take up to a quarter of the space that is free for them
PROMPT_FILE = "prompt"  # what sources cite where there is no text
_QUIET_S = 2  # a request that takes longer shows its progress
_QUESTION = 256  # tokens


def check_retriever(settings: Settings, with_text: bool) -> None:
    if parse_spec(settings.retriever).needs_fixed_text and not with_text:
        raise UsageError(
            f"{settings.retriever} is built for one fixed text, and a conversation grows. "
            "Use native+tailq, stream or full, or start the server with -d."
        )


class Endpoint:
    """With a text, every prompt begins with `base_tokens`. Any thread may `check` and `submit`."""

    def __init__(self, scheduler: Scheduler, plan: Plan, host: Host, job: Job) -> None:
        self.scheduler, self._plan, self._host, self._emit = scheduler, plan, host, job.emit
        self.check(host.defaults)
        self.config, self.window = plan.config, scheduler.contexts.runner.model.window
        self.base_tokens: list[int] = plan.text.ids.tolist() if host.with_text else []
        self.left_out = plan.text.left_out if host.with_text else ""
        root = cache_root(host.defaults.cache_dir)

        def limit(stored: int) -> int:
            return (stored + disk_usage(root)[1]) // DISK_SHARE if host.cache_limit is None else host.cache_limit

        protect_caches(root)
        warn, is_on_disk = partial(job.notice, warning=True), host.stores_prompts
        self._store = BlockStore(root / SERVED_PROMPTS, warn, "write") if is_on_disk else BlockStore(root, warn)
        if is_on_disk:
            self._store.serve(limit, migrate.served_places(self._store.folder))
        place = self._store.folder if is_on_disk else "RAM only"
        job.notice(f"Prompts are stored in {place}, in up to {format_bytes(self._store.limit)}.")

    def check(self, settings: Settings) -> None:
        check_retriever(settings, self._host.with_text)

    def submit(self, request: Request) -> None:
        """Its prompt is what follows `base_tokens`."""
        log, length = self._host.requests, len(self.base_tokens) + len(request.prompt)
        served = log.begin(request.title, length) if log else None  # the app shows it like a conversation
        request.job, request.on_end = Job(partial(self._hear, request, served)), partial(self._ended, request, served)
        request.follows_text, request.store = self._host.with_text, self._store
        if request.watched or served:
            request.watched, request.on_start = True, partial(self._announce, request, served is not None)
        self.scheduler.submit(request)

    def close(self) -> None:
        """On the engine's thread."""
        self.scheduler.drain()
        self._store.close()

    def _hear(self, request: Request, served: Served | None, event: Event) -> None:
        if isinstance(event, Notice):
            self._emit(event)
        elif served:
            served(event)
        elif isinstance(event, Progress) and time.perf_counter() > request.submitted + _QUIET_S:
            self._emit(event)

    def _ended(self, request: Request, served: Served | None, error: BaseException | None) -> None:
        has_failed = error is not None and not isinstance(error, Interrupted)
        if served:
            served.end("failed" if has_failed else "hung up")
        if error is None or not has_failed:
            return
        failure = Failed(explain(error), isinstance(error, UsageError | IndexRefused | TailRefused))
        if not isinstance(error, KvtuiError):  # it may have run out of memory
            error.__traceback__ = None  # which holds the request's tensors
            self.scheduler.contexts.free_memory()
        if request.finish_reason:
            self._emit(Notice(f"An answer could not be stored. {failure.message}", warning=True))
        elif not request.job.stopped:
            request.on_event(failure)

    def _announce(self, request: Request, is_shown: bool, chat: ChatSequence, cached: int) -> Tally:
        """Gives what finds the answer's sources: among the text's lines, or else the prompt's own."""
        plan, cache, job, with_text = self._plan, chat.cache, request.job, self._host.with_text
        files = plan.text.files if with_text else [FileSpan(PROMPT_FILE, 0)]
        passage = status.passage(plan) if with_text else _prompt_passage(cache, request.prompt)
        (text := ContextText(files, plan.length if with_text else cache.context.length)).add(passage)
        if is_shown:
            length, dataset = len(self.base_tokens) + len(request.prompt), plan.dataset if with_text else PROMPT_FILE
            ready = status.ready(plan, cache, length - cached, None)
            job.emit(replace(ready, dataset=dataset, context_tokens=text.length, files=files, suggestions=[]))
            job.emit(passage)
            shown = replace(request.settings, max_new_tokens=min(request.settings.max_new_tokens, self.window))
            job.emit(status.status(chat, cache.usable(shown), Usage(length, self.window), job))
            job.emit(AnswerStarted(request.title, thinking=False))
        if moved := cache.context.length - text.length:
            messages = served_messages(request.prompt, message_ends(cache.model, np.array(request.prompt)))
            text = ChatContextSender(text, cache.template).send(messages, moved, job)
        return Tally(text)


def _prompt_passage(cache: LoadedContext, prompt: list[int]) -> Passage:
    """Every head reads the question, which is no source of its answer. Like a template, it gets no line number."""
    characters, ends = cache.spelling
    lines = 1 + np.searchsorted(newlines(characters), np.append(0, ends[:-1]))
    lines[_question_start(cache, prompt) :] = 0
    return Passage(0, characters, ends.astype("<i4").tobytes(), lines.astype("<i4").tobytes())


def _question_start(cache: LoadedContext, prompt: list[int]) -> int:
    """Where the last line of the last message begins. If that is too long for a question, where it ends."""
    stop = [len(prompt), *message_ends(cache.model, np.array(prompt))][-1]
    start = max(0, stop - _QUESTION)
    characters, ends = cache.template.spelling(prompt[start:stop])
    newline = characters.rstrip().rfind("\n")
    return stop if newline < 0 else start + 1 + int(np.searchsorted(ends, newline, "right"))
