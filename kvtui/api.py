"""What the package `kvtui` exports. torch is imported only once a cache is opened."""

import difflib
import inspect
import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

import msgspec
from msgspec.structs import replace

from kvtui.chat.mentions import to_add
from kvtui.corpus.decoding import encoding_named
from kvtui.corpus.names import cache_root, downloads_folder, join_sources, require_text
from kvtui.errors import KvtuiError, UsageError
from kvtui.job import Job
from kvtui.messages import (
    TAILM_RETRIEVER,
    Add,
    Event,
    Notice,
    Progress,
    Sampling,
    Secret,
    Settings,
    Tokens,
)
from kvtui.messages.citations import is_weak
from kvtui.retrieval.registry import RETRIEVERS, parse_spec, register
from kvtui.session.environment import default_cache_dir, require_utf8, server_from_environment
from kvtui.units import parse_bytes, parse_tokens

if TYPE_CHECKING:
    from kvtui.engine.request import Generated
    from kvtui.retrieval.custom import Layer, Select
    from kvtui.session.session import Session

_log = logging.getLogger("kvtui.api")
_Name = str | os.PathLike[str]
_MOST_ALTERNATIVES = 20


@dataclass(frozen=True)
class Source:
    """A line of the text that an answer read."""

    file: str
    line: int  # counted from 1; or else the page, chapter, slide, cell or row
    share: float  # its share of the answer's attention to the text, from 0 to 1
    text: str
    place: str  # such as "main.py:12" or "book.pdf p. 12"


@dataclass(frozen=True)
class Token:
    """A token with the model's own log-probability of it, before temperature, penalties and top-p."""

    id: int
    text: str
    logprob: float
    alternatives: tuple["Token", ...] = ()  # the likeliest tokens at its place, likeliest first


@dataclass(frozen=True)
class Answer:
    text: str
    retriever: str  # what really ran: `stream` serves a `full` that does not fit
    new_tokens: int
    first_token_s: float | None
    tokens_per_s: float | None  # None for an answer of one token
    finish: str  # "end", "length" at max_new_tokens, or "window" where the model's window is full
    sources: tuple[Source, ...] = ()  # strongest first
    weak_support: bool = False  # no passage stood out, so the text may not hold the answer
    rounds: int = 0  # the passes of the model that gave its tokens
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    estimated_error: float | None = None  # how far its attention is from exact, under +tailq
    logprobs: tuple[Token, ...] | None = None  # one for each new token, if `ask` was given `logprobs`

    def __str__(self) -> str:
        return self.text


def _token(generated: "Generated", spell: Callable[[int], str]) -> Token:
    assert generated.logprob is not None
    alternatives = tuple(Token(token, spell(token), logprob) for token, logprob in generated.alternatives)
    return Token(generated.token, spell(generated.token), generated.logprob, alternatives)


def _inference_mode() -> AbstractContextManager[Any]:
    import torch

    return torch.inference_mode()


class _Listener:
    """Logs notices and each new stage of the work, and passes an answer's text on."""

    def __init__(self, on_text: Callable[[str], object] | None = None) -> None:
        self._on_text, self._label, self._begun = on_text, "", False

    def __call__(self, event: Event) -> None:
        if isinstance(event, Notice):
            _log.log(logging.WARNING if event.warning else logging.INFO, event.text)
        elif isinstance(event, Progress) and event.label != self._label:
            self._label = event.label
            _log.info(event.label)
        elif isinstance(event, Tokens) and self._on_text:
            text = "".join(step.text for step in event.steps)
            if text := text if self._begun else text.lstrip():
                self._begun = True
                self._on_text(text)


class Chat:
    """An open cache with its model and one conversation, made by `open_cache`. Calls from several threads queue."""

    def __init__(self, session: "Session") -> None:
        self._session: Session | None = session
        self._known = dict(RETRIEVERS)
        self._lock, self._answering = threading.RLock(), False
        self.folder = Path(session.cache.context.folder)
        self.context_tokens: int = session.cache.context.length
        self.prefilled_tokens: int = session.prefilled  # computed by this opening: 0 where the cache was reused

    @contextmanager
    def _using(self, changes_turns: bool = False) -> Iterator["Session"]:
        with self._lock, _inference_mode():
            if (session := self._session) is None:
                raise KvtuiError("This chat is closed. Call open_cache again.")
            if changes_turns and self._answering:
                raise UsageError("on_text cannot ask or reset the chat that is answering. Wait until `ask` returns.")
            for name, entry in RETRIEVERS.items():
                if self._known.setdefault(name, entry) is not entry:  # it was registered again with other code
                    for loaded in session.scheduler.contexts.loaded:
                        loaded.pool.forget(name)
                    self._known[name] = entry
            session.activate()
            yield session

    def ask(
        self, prompt: str, *, on_text: Callable[[str], object] | None = None, logprobs: int | None = None
    ) -> Answer:
        """Answer the next turn, and call `on_text` with each piece of the answer. An exception undoes the turn.

        With `logprobs`, the answer has each token's log-probability, and that many alternatives to it.
        """
        from kvtui.engine.request import Logprobs

        if logprobs is not None and (type(logprobs) is not int or not 0 <= logprobs <= _MOST_ALTERNATIVES):
            raise UsageError(f"logprobs is {logprobs!r}. Give a number of alternatives from 0 to {_MOST_ALTERNATIVES}.")
        scored = None if logprobs is None else Logprobs(logprobs)
        if not isinstance(prompt, str) or not prompt.strip():
            raise UsageError("The prompt must be a string that is not empty.")
        with self._using(changes_turns=True) as session:
            self._answering = True
            try:
                found = session.ask(prompt, Job(_Listener(on_text)), logprobs=scored)
            finally:
                self._answering = False
            spell = session.cache.template.spell
            tokens = None if scored is None else tuple(_token(each, spell) for each in scored.tokens)
        timing = found.first_token_s, found.tokens_per_s
        sources = tuple(Source(each.file, each.line, each.share, each.text, each.place) for each in found.sources)
        cited = sources, is_weak(found.support)
        more = {
            name: getattr(found, name) for name in ("rounds", "drafted_tokens", "accepted_tokens", "estimated_error")
        }
        return Answer(
            found.answer.strip(),
            found.retrievers[0],
            found.new_tokens,
            *timing,
            found.finish,
            *cited,
            **more,
            logprobs=tokens,
        )

    def add(self, *paths: _Name) -> None:
        """Read files, folders or globs into the conversation, before its next question."""
        if not paths or not all(isinstance(path, str | os.PathLike) and os.fspath(path) for path in paths):
            raise UsageError('add takes one or more paths, as in chat.add("notes.md", "src").')
        with self._using(changes_turns=True) as session:
            session.add(Add(to_add(os.fspath(path) for path in paths)), Job(_Listener()))

    def reset(self) -> None:
        """Start a new conversation on the same text."""
        with self._using(changes_turns=True) as session:
            session.conversation.reset()

    def configure(self, **options: Any) -> None:
        """Change the retriever or the sampling, and build what that needs. If it fails, nothing has changed."""
        if fixed := [name for name in options if name in FIXED]:
            why = "is set as the model loads" if fixed[0] in ("threads", "device_memory") else "chooses the cache"
            raise UsageError(f"{fixed[0]} {why}, so it cannot change in a chat. Give it to open_cache.")
        with self._using() as session:
            session.prepare(with_options(session.settings, options), Job(_Listener()), build=True)

    def close(self) -> None:
        """Free the model and the context. The cache stays on disk."""
        with self._lock:
            if self._answering:
                raise UsageError("on_text cannot close the chat that is answering. Raise an exception to stop it.")
            session, self._session = self._session, None
            if session:
                session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open_cache(
    dataset: _Name | Sequence[_Name] | None = None,
    *,
    text: str | None = None,
    prefill: bool = True,
    refresh: bool = False,
    **options: Any,
) -> Chat:
    """Open the cache of a text as `-d` names it, or of several, and build what is missing: the cache, tailM, an index.

    `text` is a string to open in place of a dataset. With neither, the dataset is `niah`; "none" is a chat without one.
    `options` are named after the flags: model, context, retriever, n_retrieved, device and so on.
    Without `prefill`, a text that has no cache is an error. `refresh` fetches the clone of a git URL again.
    """
    settings = with_options(_defaults(from_publisher=Sampling.__struct_fields__), options)
    with _dataset_of(dataset, text, settings) as name:
        return _open(replace(settings, dataset=name), prefill, refresh)


def _defaults(**fields: Any) -> Settings:
    return Settings(cache_dir=default_cache_dir(), **server_from_environment(), **fields)


@contextmanager
def _dataset_of(dataset: _Name | Sequence[_Name] | None, text: str | None, settings: Settings) -> Iterator[str]:
    """Yield `Settings.dataset`. A string is kept as a file, like a text from stdin, for as long as it has a cache."""
    if text is None:
        yield with_options(settings, {} if dataset is None else {"dataset": dataset}).dataset
        return
    if dataset is not None or settings.encoding or settings.exclude:
        raise UsageError("text is the whole text, so leave out dataset, encoding and exclude.")
    if not isinstance(text, str) or not text.strip():
        raise UsageError("text must be a string that is not empty. Give a file's path as dataset.")
    try:
        data = text.encode()
    except UnicodeEncodeError as error:
        raise UsageError(f"text holds a lone surrogate at index {error.start}. Remove or replace it.") from None
    from kvtui.kv import stdin

    with stdin.kept(data, cache_root(settings.cache_dir)) as path:
        yield str(path)


def _open(settings: Settings, prefill: bool, refresh: bool) -> Chat:
    from kvtui.corpus.datasets import refresh_clones
    from kvtui.session.session import Session

    session, job = Session(), Job(_Listener())
    session.watching = True  # for the sources
    if refresh:
        refresh_clones(settings.dataset, downloads_folder(settings.cache_dir), job)
    try:
        with _inference_mode():
            if not session.load(settings, job, build=prefill):
                raise KvtuiError(
                    f"{settings.cache_dir} holds no cache of this text for {settings.model} with these options. "
                    "Leave out prefill=False to make it."
                )
            session.prepare(settings, job, build=True)
            session.announce(job)
    except BaseException:
        session.close()
        raise
    return Chat(session)


def evaluate(
    dataset: _Name | Sequence[_Name] | None = None,
    *,
    text: str | None = None,
    retriever: str | Sequence[str] | None = None,
    tokens: int | None = None,
    prompts: Sequence[str] | None = None,
    continuation: str | None = None,
    task: _Name | None = None,
    questions: int | None = None,
    reference_model: _Name | None = None,
    **options: Any,
) -> list[dict[str, Any]]:
    """Measure retrievers as `kvtui eval --json` does, and return its rows.

    The text and `options` are as in `open_cache`, but `context`, `n_retrieved` and `tolerance` may be lists.
    `continuation` is what the file of `--text` would hold.
    """
    from kvtui.sweep.design import Evaluation, make_grid

    if continuation is not None and not _is_strings([continuation]):
        raise UsageError("continuation must be a string that is not empty.")
    if prompts is not None and not _is_strings(prompts):
        raise UsageError("prompts must be a list of questions, none of them empty.")
    task, reference_model = (None if each is None else str(each) for each in (task, reference_model))
    require_text(dataset, "measure")
    what = Evaluation(tokens, prompts, continuation, task, questions, reference_model)
    what.check(list(options), dataset is not None or text is not None, str)
    lists = [_as_list(name, options.pop(name, None)) for name in ("context", "n_retrieved", "tolerance")]
    base = with_options(_defaults(dataset=what.default_dataset, max_new_tokens=what.answer_tokens), options)
    specs = what.default_retrievers.format(base.retriever) if retriever is None else retriever
    if not _is_strings(specs := specs.split(",") if isinstance(specs, str) else specs):
        raise UsageError('retriever must name at least one retriever, as in ["native", "window"].')
    grid = make_grid([with_options(base, {"retriever": spec.strip()}) for spec in specs], *lists)

    from kvtui.session.session import Session
    from kvtui.sweep.evaluation import run_evaluation

    with _dataset_of(dataset, text, base) as source, _inference_mode(), closing(Session()) as session:
        grid = [[replace(settings, dataset=source) for settings in each] for each in grid]
        return [msgspec.to_builtins(row) for row in run_evaluation(session, grid, what, Job(_Listener()))]


def _is_strings(given: object) -> bool:
    return isinstance(given, list | tuple) and bool(given) and all(isinstance(s, str) and s.strip() for s in given)


def _as_list(name: str, given: Any) -> list[Any]:
    """The values of an option that is swept: one, or a list, a range or a numpy array of them."""
    if given is None:
        return []
    given = given.tolist() if hasattr(given, "tolist") else given
    if not (values := list(given) if isinstance(given, list | tuple | range) else [given]):
        raise UsageError(f"{name} is empty. Give a value, or leave it out.")
    return [_checked(name, value) for value in values]


CHANGEABLE = (
    *("retriever", "n_retrieved", "tolerance", "max_new_tokens", "thinking", "tailm_dir", *Sampling.__struct_fields__),
    *("kv_stream", "arena", "resident_tokens", "hnsw_ef", "url", "api_key", "upsert", "draft", "draft_tokens"),
    "thinking_budget",
)
FIXED = (
    *("model", "dataset", "encoding", "exclude", "context", "system", "device", "dtype", "weights", "cache_dir"),
    *("trust_remote_code", "threads", "device_memory"),
)
_PARSERS = {
    "context": parse_tokens,
    "resident_tokens": parse_tokens,
    "arena": parse_bytes,
    "device_memory": parse_bytes,
}
_TYPES = {field.name: field.type for field in msgspec.structs.fields(Settings)} | {"api_key": str | None}


def _checked(name: str, value: Any) -> Any:
    if name not in (known := FIXED + CHANGEABLE):
        guess = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name, known, 1))
        raise UsageError(f"There is no option {name}.{guess} The options are {', '.join(known)}.")
    if name == "dataset" and isinstance(value, list | tuple):
        value = "\n".join(_checked(name, each) for each in value)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if value == "":
        raise UsageError(f"{name} is empty. Give a value, or leave it out.")
    if name == "exclude" and isinstance(value, str):
        value = [value]
    if name == "context" and isinstance(value, int):
        value = str(value)
    if isinstance(value, str) and name in _PARSERS:
        value = _PARSERS[name](value)
    try:
        value = msgspec.convert(value, _TYPES[name])
    except msgspec.ValidationError as error:
        raise UsageError(f"The option {name} has the wrong type. {error}.") from None
    if name == "weights" and value not in (None, "int8", "int4"):
        raise UsageError(f"weights is {value!r}. Use int8 or int4.")
    if name == "dataset":
        return join_sources([value])
    if name == "encoding" and value:
        return encoding_named(value)
    if name == "exclude":
        return tuple(sorted(set(value)))
    if name == "api_key" and value:
        return Secret(value)
    return str(parse_spec(value)) if name == "retriever" else value


def with_options(settings: Settings, options: dict[str, Any]) -> Settings:
    if options.get("tailm_dir") and settings.retriever == Settings().retriever:
        options = {"retriever": TAILM_RETRIEVER} | options
    settings = settings.choosing(**{name: _checked(name, value) for name, value in options.items()})
    settings = replace(settings, n_given=settings.n_given or "n_retrieved" in options)
    require_utf8(settings)
    return settings


_Build = TypeVar("_Build", bound="Callable[[Layer], Select]")


def retriever(name: str) -> Callable[[_Build], _Build]:
    """Register a function or class that takes a `Layer` and returns a function from queries to key positions.

    Queries are float32 [kv_heads, rows, dim], and positions are integers [kv_heads, rows, n], distinct in each row. The
    first line of its docstring describes it in the app.
    """
    if callable(name):
        raise UsageError('A retriever needs a name. Write @kvtui.retriever("mine").')

    def add(build: _Build) -> _Build:
        register(name, inspect.cleandoc(build.__doc__ or "your own").partition("\n")[0], build)
        return build

    return add
