"""One completion, in any API: from a query to the engine, and from its tokens to deltas."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from msgspec.structs import replace

from kvtui.chat.grammar import Allowed, Constraints, Grammars
from kvtui.chat.render import ChatRenderer, Prompt, PromptTooLong
from kvtui.chat.replies import Call, MoreArguments, Part, RawReader, ReplyFormat, ReplyReader
from kvtui.engine.request import Failed, Generated, Request, RequestEvent, Started
from kvtui.errors import KvtuiError
from kvtui.messages import Answered, Settings
from kvtui.messages.citations import source_fields
from kvtui.server.protocol import (
    ApiError,
    Arguments,
    Begun,
    CallStart,
    Content,
    Delta,
    Ending,
    Json,
    Logprob,
    Overflow,
    Query,
    Reasoning,
    Update,
)
from kvtui.session.endpoint import Endpoint

_IMPOSSIBLE = -9999.0  # OpenAI's logprob for minus infinity, which JSON lacks


@contextmanager
def _as_api_errors() -> Iterator[None]:
    try:
        yield
    except PromptTooLong as error:
        raise Overflow(str(error), error.tokens, error.window) from error
    except KvtuiError as error:
        raise ApiError(400, str(error)) from error
    except RecursionError as error:
        raise ApiError(400, "The request is nested too deeply.") from error


class Completions:
    """What all requests to one endpoint share. Its methods are slow, so do not call them on the event loop."""

    def __init__(self, endpoint: Endpoint, settings: Settings) -> None:
        self.endpoint, self.settings, config = endpoint, settings, endpoint.config
        self.model = config.name
        self.form = ReplyFormat(config.template)
        self.grammars = Grammars(self.form, config.text_config.vocab_size)
        self._renderer = ChatRenderer(
            config.template, endpoint.window, endpoint.base_tokens, settings.system, settings.thinking
        )

    def prepare(self, query: Query, arrived: float) -> "Completion":
        """Validate and tokenise a request."""
        with _as_api_errors():
            settings = query.options.settings(self.settings).following(self.endpoint.config.sampling)
            self._check_retriever(settings)
            prompt, allowed = self._chat_prompt(query) if query.raw is None else (self._raw_prompt(query), None)
            token_bytes = None if query.logprobs is None else self.grammars.token_bytes()
            room = self.endpoint.window - len(prompt.tokens)
            # The engine always samples a token. For a limit of 0, that one is dropped.
            most = settings.max_new_tokens if query.max_tokens is None else max(query.max_tokens, 1)
            budget = min(settings.thinking_budget, room) if query.raw is None else room
            settings = replace(settings, max_new_tokens=min(most, room), thinking_budget=budget)
            return Completion(self, query, _Prepared(prompt, settings, allowed, token_bytes, arrived))

    def chat_tokens(self, query: Query) -> list[int]:
        """A chat's prompt, even if it is too long to be answered."""
        with _as_api_errors():
            return self._render(query, self._shown_tools(query)[0], is_counting=True).tokens

    def tokenize(self, text: str, with_bos: bool) -> list[int]:
        with _as_api_errors():
            return self._renderer.tokenize(text, with_bos)

    def detokenize(self, tokens: list[int], param: str) -> str:
        tokenizer = self.endpoint.config.template.tokenizer
        size = max(len(tokenizer), self.endpoint.config.text_config.vocab_size)
        if (wrong := next((token for token in tokens if not 0 <= token < size), None)) is not None:
            raise ApiError(
                400, f"{param} has the token {wrong}, and ids run from 0 to {size - 1}.", "invalid_value", param
            )
        return str(tokenizer.backend_tokenizer.decode(tokens, skip_special_tokens=False))

    def _check_retriever(self, settings: Settings) -> None:
        try:
            self.endpoint.check(settings)
        except KvtuiError as error:
            raise ApiError(400, f"kvtui.retriever: {error}", "invalid_value", "kvtui.retriever") from error

    def _raw_prompt(self, query: Query) -> Prompt:
        base, window = self.endpoint.base_tokens, self.endpoint.window
        if base and query.echo and query.logprobs is not None:
            message = "A prompt cannot be scored over a text. Start the server without -d, or leave out echo."
            raise ApiError(400, message, "unsupported_parameter", "echo")
        if not query.raw:
            raise ApiError(400, "The prompt is empty. Give some text or tokens.", "invalid_value", "prompt")
        tokens = self._renderer.tokenize(query.raw, not base) if isinstance(query.raw, str) else query.raw
        if len(base) + len(tokens) >= window:
            raise PromptTooLong(len(base) + len(tokens), window, is_whole=True)
        text = query.raw if isinstance(query.raw, str) else self.detokenize(tokens, "prompt")
        return Prompt(base + tokens, text, thinking=False)

    def _shown_tools(self, query: Query) -> tuple[list[Json], Allowed | None]:
        if query.tools and query.choice == "none":
            # If a mask can forbid calls, the tools stay in the prompt, so that the chat's prefix cache still matches.
            allowed = self.grammars.without_calls()
            return query.tools if allowed and self._renderer.shows_tools else [], allowed
        if query.tools and not (self._renderer.shows_tools and self.form.reads_calls):
            why = (
                "writes calls in a form that kvtui cannot read"
                if self._renderer.shows_tools
                else "has no place for them"
            )
            message = f"tools are not supported: the chat template of {self.model} {why}. Serve another model."
            raise ApiError(400, message, "unsupported_parameter", "tools")
        return query.tools, None

    def _render(self, query: Query, tools: list[Json], is_counting: bool = False) -> Prompt:
        if not query.messages:
            raise ApiError(400, "The request has no messages. Give at least one.", "invalid_value")
        variables = query.variables | (query.options.chat_template_kwargs or {})
        return self._renderer.render(query.messages, tools, variables, query.continues, is_counting)

    def _chat_prompt(self, query: Query) -> tuple[Prompt, Allowed | None]:
        functions, (tools, allowed) = query.functions(), self._shown_tools(query)
        prompt, must_call = self._render(query, tools), query.choice == "required"
        if query.continues and (query.schema is not None or must_call):
            raise ApiError(400, "A continued answer cannot be held to a schema or a call. Leave out one of the two.")
        is_narrowed = 0 < len(functions) < len(tools) or any(function.get("strict") for function in functions)
        if query.schema is not None or must_call or is_narrowed:
            constraints = Constraints(query.schema, functions, must_call, query.is_parallel, prompt.thinking)
            try:
                allowed = self.grammars.allowed(constraints, prompt.ending)
            except KvtuiError as error:
                param = "tools" if query.schema is None else query.schema_param
                raise ApiError(400, f"{param}: {error}", "invalid_value", param) from error
        return prompt, allowed


class _Prepared(NamedTuple):
    prompt: Prompt
    settings: Settings
    allowed: Allowed | None
    token_bytes: Callable[[int], bytes] | None
    arrived: float


class Stops:
    """Holds back the end of a text while it could be the start of a stop string."""

    def __init__(self, stops: list[str]) -> None:
        self._stops, self.held = [stop for stop in stops if stop], ""
        self.found: str | None = None

    def add(self, text: str) -> str:
        """Add text, and return the part that is now certain to come before any stop string."""
        text, self.held = self.held + text, ""
        if starts := [(start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]:
            start, self.found = min(starts)
            return text[:start]
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                text, self.held = text[:start], text[start:]
                break
        return text

    def release(self) -> str:
        text, self.held = self.held, ""
        return text


class Completion:
    """One completion. It parses tokens on the engine's thread, so a stop string ends it before the next step."""

    def __init__(self, shared: Completions, query: Query, prepared: _Prepared) -> None:
        self._query, self._shared, self._prepared = query, shared, prepared
        self.prompt_tokens, prompt = len(prepared.prompt.tokens), prepared.prompt
        tools = [] if query.choice == "none" else query.tools
        self._reader = (
            ReplyReader(shared.form, prompt.ending, tools, streams=bool(query.options.stream))
            if query.raw is None
            else RawReader(shared.form.template, prompt.tokens)
        )
        self._stops = Stops(query.stops)
        self._question = next((each["content"] for each in reversed(query.messages) if each["role"] == "user"), "")
        sources = query.options.kvtui.sources if query.options.kvtui else None
        self._with_sources = bool(shared.endpoint.base_tokens) if sources is None else sources
        self._answer: list[str] = []
        self._tokens = self._reasoning_tokens = self._calls = 0
        self._first_token_s: float | None = None
        self._is_over = False  # set by a stop string, or by the one call that was allowed
        self._submitted: Request | None = None

    def start(self, deliver: Callable[[Update], None]) -> None:
        """Submit the request. `deliver` gets its deltas, and then an ending or an error."""
        query, prepared, self._deliver = self._query, self._prepared, deliver
        self._render_s = time.perf_counter() - prepared.arrived
        endpoint = self._shared.endpoint
        self._submitted = Request(
            prepared.prompt.tokens[len(endpoint.base_tokens) :],
            prepared.settings,
            self._on_event,
            watched=self._with_sources,
            logprobs=query.logprobs,
            allowed=prepared.allowed,
            title=self._question,
            max_tokens=None if query.max_tokens is None else max(query.max_tokens, 1),
            on_scores=self._on_scores if query.echo and query.logprobs is not None else None,
        )
        if query.echo:
            deliver([Content(prepared.prompt.ending)])
        endpoint.submit(self._submitted)

    @property
    def is_waiting(self) -> bool:
        """Whether the engine has yet to take it up."""
        return self._submitted is None or "queue" not in self._submitted.seconds

    def cancel(self) -> None:
        if self._submitted:
            self._submitted.cancel()

    def _on_scores(self, scores: list[Generated]) -> None:
        self._deliver([each for score in scores for each in self._logprob(score)])

    def _on_event(self, event: RequestEvent) -> None:
        if isinstance(event, Started):
            self._started = event
            self._deliver([Begun(event.cached_tokens)])
        elif isinstance(event, Failed):
            self._deliver(ApiError(400 if event.is_the_requests_fault else 500, event.message))
        elif isinstance(event, Answered):
            if not self._is_over:
                self._send(self._reader.finish(is_whole=event.finish == "end"), [], is_last=True)
            if self._submitted:
                self._submitted.has_called = self._calls > 0
            self._deliver(self._ending(event))
        elif not self._is_over:
            self._first_token_s = self._first_token_s or time.perf_counter() - self._prepared.arrived
            if self._query.max_tokens == 0:
                return
            self._tokens += 1
            if not event.is_end:
                self._send(self._reader.add(event.token), self._logprob(event))
            if self._is_over and self._submitted:
                self._submitted.finish()

    def _send(self, parts: list[Part], logprobs: list[Delta], is_last: bool = False) -> None:
        deltas: list[Delta] = []
        for part in parts:
            if self._is_over:
                break
            if isinstance(part, Call):
                deltas += [Content(self._stops.release()), CallStart(part.name), Arguments(part.arguments)]
                self._calls += 1
                self._is_over = part.is_whole and not self._query.is_parallel
            elif isinstance(part, MoreArguments):
                deltas.append(Arguments(part.text))
                self._is_over = part.is_last and not self._query.is_parallel
            elif part.kind == "content":
                deltas.append(Content(self._stops.add(part.text)))
                self._is_over = self._stops.found is not None
            else:
                deltas.append(Reasoning(part.text))
                self._reasoning_tokens = self._tokens
        deltas += [Content(self._stops.release())] if is_last else []
        self._answer += [delta.text for delta in deltas if isinstance(delta, Content)]
        if deltas := [delta for delta in deltas if getattr(delta, "text", None) != ""] + logprobs:
            self._deliver(deltas)

    def _logprob(self, event: Generated) -> list[Delta]:
        if not (token_bytes := self._prepared.token_bytes):
            return []
        alternatives = [(token_bytes(token), max(logprob, _IMPOSSIBLE)) for token, logprob in event.alternatives]
        return [Logprob(token_bytes(event.token), event.logprob and max(event.logprob, _IMPOSSIBLE), alternatives)]

    def _ending(self, event: Answered) -> Ending:
        prompt, started, stop = self.prompt_tokens, self._started, self._stops.found
        parts = {"render": self._render_s} | started.seconds
        parts["first_step"] = (self._first_token_s or 0.0) - sum(parts.values())
        report = {
            "prompt": self._question,
            "answer": "".join(self._answer).strip(),
            "retriever": self._prepared.settings.retriever,
            "ran_as": started.retriever,
            "kernel": started.kernel,
            "attention": started.attention,
            "context_tokens": prompt,
            "prefilled_tokens": prompt - started.cached_tokens,
            "new_tokens": self._tokens,
            "first_token_s": self._first_token_s,
            "first_token_parts_s": parts,
            "tokens_per_s": event.tokens_per_s,
            "rounds": event.rounds,
            "drafted_tokens": event.drafted_tokens,
            "accepted_tokens": event.accepted_tokens,
            "estimated_error": event.estimated_error,
            "finish": "stopped" if self._is_over else event.finish,
            "streamed_bytes": event.streamed_bytes,
            "left_out": self._shared.endpoint.left_out or None,
            "model": self._shared.model,
            "random_weights": self._shared.endpoint.config.folder is None,
            "device": started.device,
        }
        if self._with_sources:
            report["sources"] = source_fields(event.sources)
        counts = prompt, started.cached_tokens, self._tokens, self._reasoning_tokens
        if (event.finish in ("length", "window") and not self._is_over) or self._query.max_tokens == 0:
            is_full = event.finish == "window" or prompt + self._tokens >= self._shared.endpoint.window
            return Ending("window" if is_full else "length", None, *counts, report)
        if self._calls:
            return Ending("calls", None, *counts, report)
        return Ending("end" if stop is None else "stop", stop, *counts, report)
