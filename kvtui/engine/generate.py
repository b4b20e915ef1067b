"""One request from start to end: find its prefix, prefill the rest, load its context, decode, and store the answer."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import torch

from kvtui.backends.partial import empty_partial
from kvtui.engine.batch import BatchEntry
from kvtui.engine.boundary import Boundary, chat_tokens, choose_boundary, last_boundary, tokens_in_context
from kvtui.engine.chat_sequence import ChatSequence
from kvtui.engine.context_pool import ContextPool
from kvtui.engine.decode import Pause, Steps, decode
from kvtui.engine.grown import MIN_RETRIEVED_TOKENS, GrownContext
from kvtui.engine.loaded_context import LoadedContext
from kvtui.engine.prefill import prefill
from kvtui.engine.prefix import Prefix, message_ends
from kvtui.engine.report import AnswerReport
from kvtui.engine.request import Generated, Request, Started
from kvtui.engine.runner import SCORED_AT_ONCE, ModelRunner
from kvtui.engine.verify import Rules, Sampled
from kvtui.errors import Interrupted, KvtuiError
from kvtui.job import Job
from kvtui.kv.blocks import common_length
from kvtui.kv.context import SavedContext
from kvtui.messages import Progress, Settings
from kvtui.messages.computation import Computation
from kvtui.retrieval.pool import with_retriever
from kvtui.retrieval.registry import parse_spec

_LONG_PROMPT = 256  # tokens: reading more through the retriever reports its progress
_READING_FILES = "Reading the added files"


def run_request(request: Request, contexts: ContextPool) -> Steps[None]:
    if request.on_scores:
        yield from _score_prompt(request, contexts.runner, request.on_scores)
    text, turn = contexts.text if request.follows_text else None, request.turn
    earlier = turn.earlier if turn else []
    tokens, model = chat_tokens(earlier) + request.prompt, contexts.runner.model
    files_end = turn.files_end if turn else 0
    boundary = choose_boundary(model, text, earlier if turn else None, request.prompt, request.settings, files_end)
    with ExitStack() as stack:
        chat, prefix, cached = yield from _load(request, contexts, tokens, boundary, stack)
        chat.hold(earlier[boundary.turn :], request.settings, request.job)
        answer = yield from _answer(request, chat, len(tokens) - boundary.exact, cached)
    if prefix and not turn:
        yield from _store_answer(request, contexts, prefix, tokens[boundary.exact :], answer)


def restore_chat(request: Request, contexts: ContextPool) -> Steps[None]:
    """Bring a chat's sequence to the end of its earlier turns, and ask nothing."""
    assert request.turn is not None
    earlier, boundary = request.turn.earlier, last_boundary(request.turn.earlier)
    with ExitStack() as stack:
        chat, _, _ = yield from _load(request, contexts, chat_tokens(earlier), boundary, stack)
        chat.hold(earlier[boundary.turn :], request.settings, request.job)


def _score_prompt(request: Request, runner: ModelRunner, deliver: Callable[[list[Generated]], None]) -> Steps[None]:
    """Deliver the log-probabilities of the prompt's own tokens.

    The prefix cache holds no logits, so the whole prompt is computed. All of it is live, so attention is exact.
    """
    sequence, prompt = runner.new_sequence(), request.prompt
    sequence.tokens += prompt[:-1]
    deliver([Generated(prompt[0], None, [], False)])
    while count := min(sequence.pending, SCORED_AT_ONCE):
        tokens = prompt[sequence.computed + 1 : sequence.computed + 1 + count]
        logits = runner.forward(sequence, count, lambda layer, query, live=None: empty_partial(query), keep=count)
        logprobs = logits.float().log_softmax(-1)  # [count, vocabulary]
        own = logprobs.gather(-1, torch.tensor(tokens, device=logits.device)[:, None])[:, 0].tolist()
        values, indices = (each.tolist() for each in logprobs.topk(request.logprobs or 0))
        likeliest = [list(zip(*each, strict=True)) for each in zip(indices, values, strict=True)]
        deliver([Generated(*each, is_end=False) for each in zip(tokens, own, likeliest, strict=True)])
        yield Pause.WORKED


def prefill_ahead(request: Request, contexts: ContextPool) -> Steps[None]:
    """Prefill and store a chat up to the end of this prompt, with which its next turn will begin."""
    assert request.turn is not None
    prefix = _new_prefix(request, contexts, chat_tokens(request.turn.earlier) + request.prompt)
    with ExitStack() as stack:
        yield from _look_up(request, contexts, prefix, stack)
        yield from _prefill(contexts, prefix, request.job, _READING_FILES)


def _new_prefix(request: Request, contexts: ContextPool, tokens: list[int]) -> Prefix:
    """A template's opening is no base: it has too few queries to fit the sketches of what follows it."""
    text = contexts.text if request.follows_text else None
    base = text.context if text and text.has_text else None
    assert request.store is not None and (base is None or isinstance(base, SavedContext))
    ids = np.concatenate([text.text.ids if text else [], tokens])
    return Prefix(contexts.runner.model, request.store, base, ids)


def _load(
    request: Request, contexts: ContextPool, tokens: list[int], boundary: Boundary, stack: ExitStack
) -> Steps[tuple[ChatSequence, Prefix | None, int]]:
    """Gives a sequence after the boundary's exact tokens, their prefix if it had to be found, and how many were cached.

    Its context stays in use until `stack` is closed.
    """
    text, job, chat = contexts.text if request.follows_text else None, request.job, request.turn and request.turn.chat
    start = text.context.length if text else 0
    if chat and chat.begins_with(boundary, tokens):
        stack.enter_context(contexts.using(chat.cache))
        yield from contexts.build_retriever(chat.cache, chat.cache.usable(request.settings), job)
        return chat, None, start + boundary.exact
    prefix = _new_prefix(request, contexts, tokens[: boundary.exact])
    yield from _look_up(request, contexts, prefix, stack)
    cached, length = prefix.length, start + boundary.context
    label = "Moving the conversation into the context" if request.turn else "Reading a prompt"
    if request.turn and cached < start + request.turn.files_end and request.turn.files_end:
        label = _READING_FILES
    if cached < length:  # otherwise the retriever comes first, as the prefill can read its rows
        yield from _prefill(contexts, prefix, job, label)
        request.lap("prefill")
    cache = text if text and not boundary.context else contexts.grown(prefix, length)
    stack.enter_context(contexts.using(cache))
    if chat and chat.cache is not cache:  # or the two retrievers would stand side by side, each with an arena
        contexts.free_memory(cache)
    settings = cache.usable(request.settings)
    yield from _sketch(cache, settings, prefix.used, job)
    yield from contexts.build_retriever(cache, settings, job)
    request.lap("open")
    yield from _prefill(contexts, prefix, job, label)
    request.lap("prefill")
    yield from contexts.build_retriever(cache, settings, job)  # another request may have needed its memory
    chat = chat or ChatSequence(cache)
    chat.start_from(cache, boundary, prefix, cache.pool.get(settings, job))
    return chat, prefix, cached


def _look_up(request: Request, contexts: ContextPool, prefix: Prefix, stack: ExitStack) -> Steps[None]:
    """Find the cached prefix, after waiting for any earlier request that is still prefilling a part of it."""

    def will_store_more(other: Prefix) -> bool:
        is_computing = other.store is prefix.store and other.length < len(other.tokens)
        return is_computing and common_length(other.tokens, prefix.tokens) > other.length

    stack.enter_context(_announced(contexts, prefix))
    while any(map(will_store_more, contexts.prefixes[: contexts.prefixes.index(prefix)])):
        yield Pause.WAITING
    request.lap("queue")
    prefix.look_up(request.job)
    request.lap("look_up")


@contextmanager
def _announced(contexts: ContextPool, prefix: Prefix, first: bool = False) -> Iterator[None]:
    contexts.prefixes.insert(0 if first else len(contexts.prefixes), prefix)
    try:
        yield
    finally:
        contexts.prefixes.remove(prefix)


def _prefill(contexts: ContextPool, prefix: Prefix, job: Job, label: str = "") -> Steps[None]:
    def between_layers() -> None:
        if contexts.between_layers:
            contexts.between_layers()

    start = prefix.length
    if label == _READING_FILES and start < len(prefix.tokens):  # the first chunk may take seconds
        job.progress("open", label, 0, len(prefix.tokens) - start, "tokens")
    for _ in prefill(contexts.runner, prefix, job, contexts.longest_held(prefix), between_layers):
        if label:
            done, total = prefix.length - start, len(prefix.tokens) - start
            job.progress("open", label, done, total, "tokens")
        yield Pause.WORKED


def _sketch(cache: LoadedContext, settings: Settings, used: float, job: Job) -> Steps[None]:
    if isinstance(cache.context, GrownContext) and parse_spec(settings.retriever).name == "native":
        for _ in cache.context.sketch(used, job):
            yield Pause.WORKED


def _answer(request: Request, chat: ChatSequence, unread: int, cached: int) -> Steps[list[int]]:
    """Decode the answer, and return its tokens without the end token. The last `unread` tokens are not computed yet.

    A stop keeps the answer so far. A failure, or a stop before the first token, leaves no trace of the turn.
    """
    cache, sequence, job, turn = chat.cache, chat.sequence, request.job, request.turn
    prompt, settings = request.prompt[-unread:], cache.usable(request.settings)
    sources = request.on_start(chat, cached)
    request.lap("open")
    request.on_event(_started(cache, settings, cached, request))
    if turn:
        sequence.reseed(*turn.random_state)
    report = request.report = AnswerReport(cache, chat.steps, sequence, job, request.submitted, sources)
    drafter, before = chat.new_drafter(), sequence.snapshot()

    def report_reading(*_: object) -> None:
        label = turn.label if turn else "Reading the prompt"
        job.progress("open", label, max(len(prompt) - sequence.pending, 0), len(prompt), "tokens")

    def next_step() -> tuple[BatchEntry, int]:
        nonlocal settings
        wanted, watching = request.current()
        if chat.reader(wanted) is not cache:  # it takes over at the next turn
            wanted = with_retriever(wanted, settings.retriever)
        settings = cache.usable(wanted)
        sequence.sampling, entry = settings.sampling, chat.entry(settings, watching, job)
        cache.runner.reserve(sequence, len(sequence.tokens), entry.retriever)  # in a round, a refusal would end all
        drafter.configure(settings)
        report.will_use(entry.retriever)
        is_cold = report.tokens or (turn and settings.retriever != wanted.retriever)
        if chat.is_first_use(entry) and is_cold:  # not `job.progress`, which would undo a stopped answer
            job.emit(Progress("open", f"Preparing the kernels of {settings.retriever} (compiled once)"))
        is_long = sequence.pending > _LONG_PROMPT
        return entry._replace(observe=report_reading) if is_long else entry, settings.max_new_tokens

    def on_token(sampled: Sampled) -> bool:
        if request.cancelled.is_set():
            raise Interrupted
        chat.note_computed(settings)
        report.add(sampled, settings, cache.pool.get(settings, job))
        request.on_event(Generated(sampled.token, sampled.logprob, list(sampled.alternatives), sampled.finish == "end"))
        return request.finishing.is_set()

    sequence.tokens += prompt
    if request.timed:
        drafter.for_timing(*request.timed)
    rules = Rules(() if request.ignore_end else cache.template.end_tokens, request.allowed, request.logprobs)
    thinking = None if request.ignore_end else cache.thinking_budget(request.prompt, settings.thinking_budget)

    def should_stop() -> bool:
        return job.stopped or request.finishing.is_set()

    try:
        reason = yield from decode(
            next_step, rules, cache.window, on_token, should_stop, drafter, thinking, request.max_tokens
        )
        if request.cancelled.is_set():
            raise Interrupted
    except BaseException:
        chat.rewind(before)
        raise
    request.finish_reason, answered = reason, report.result(request.title, reason)
    if turn:
        chat.add_turn(before, computation_of(request))
    else:
        job.emit(answered)
    request.on_event(answered)
    return report.tokens[:-1] if reason == "end" else report.tokens


def computation_of(request: Request) -> Computation:
    """The record of how a chat's turn was computed. The turn must have at least one token."""
    assert request.turn is not None and request.report is not None
    turn, boundary = request.turn, request.turn.chat.boundary
    prefilled = max(0, boundary.exact - sum(len(each.tokens) for each in turn.earlier))
    return request.report.computation(turn.id, not turn.earlier, request.prompt, boundary.context, prefilled)


def _started(cache: LoadedContext, settings: Settings, cached: int, request: Request) -> Started:
    retriever, model = cache.pool.get(settings, request.job), cache.model
    ran = str(retriever.spec), cache.kernel_name(retriever), str(model.device)
    return Started(cached, *ran, model.backend.kernels.dense_name(model.dtype), request.seconds)


def _store_answer(
    request: Request, contexts: ContextPool, prefix: Prefix, rest: list[int], answer: list[int]
) -> Steps[None]:
    """Prefill the answer exactly into the prefix cache. Its K and V from decoding came through the retriever."""
    prefix.append(rest)
    ends = message_ends(prefix.model, prefix.tokens)
    prefix.append(answer)
    with _announced(contexts, prefix, first=True):
        yield Pause.WORKED
        yield from _prefill(contexts, prefix, request.job)
        prefix.store.expect(prefix.tokens[: ends[-1] if ends else None], prefix.names() if request.has_called else [])
        with suppress(KvtuiError):  # the next turn will hit the same error, and report it
            yield from _load_next_context(request, contexts, prefix, [*ends, prefix.length, prefix.length])


def _load_next_context(request: Request, contexts: ContextPool, prefix: Prefix, ends: list[int]) -> Steps[None]:
    """Use the idle time to load the next turn's context and capture its step. `ends` are its messages' ends."""
    job, text = request.job, contexts.text if prefix.base else None
    grown = tokens_in_context(text, prefix.length, ends, request.settings)
    length = grown + (text.context.length if text else 0)

    def is_wanted() -> bool:
        others = (each for each in contexts.prefixes if each is not prefix)
        has_come = any(common_length(each.tokens, prefix.tokens) >= length for each in others)
        return not (request.cancelled.is_set() or has_come)

    if not grown or length < MIN_RETRIEVED_TOKENS or not is_wanted():
        return
    with contexts.using(cache := contexts.grown(prefix, length)):
        for pause in _sketch(cache, request.settings, prefix.used, job):
            yield pause
            if not is_wanted():
                return
        ChatSequence(cache).make_ready(request.settings, request.watched, job)
