"""One chat completion: from a request's body to the engine, and from its tokens to the pieces of a reply."""

import secrets
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec.structs import replace

from kvtui.chat.grammar import Allowed, Constraints, Grammars
from kvtui.chat.render import ChatRenderer, Prompt, PromptTooLong
from kvtui.chat.replies import Call, ReplyFormat, ReplyReader, Text
from kvtui.engine.request import Failed, Finished, Generated, Request, Started
from kvtui.errors import KvtuiError
from kvtui.messages import Settings
from kvtui.messages.citations import source_fields
from kvtui.server.protocol import ApiError, ChatRequest, parse_request
from kvtui.server.reply import Delta, Ending, Update
from kvtui.session.endpoint import Endpoint

_IMPOSSIBLE = -9999.0  # OpenAI's logprob for minus infinity, which JSON lacks


class Completions:
    """The renderer, reply format and grammars that all requests to one endpoint share."""

    def __init__(self, endpoint: Endpoint, settings: Settings) -> None:
        self.endpoint, self.settings, config = endpoint, settings, endpoint.config
        self.model = config.name
        self.form = ReplyFormat(config.template)
        self.grammars = Grammars(self.form, config.text_config.vocab_size)
        self._renderer = ChatRenderer(
            config.template, endpoint.window, endpoint.base_tokens, settings.system, settings.thinking
        )

    def prepare(self, body: bytes) -> "Completion":
        """Validate and tokenise a request. This is slow, so do not call it on the event loop."""
        arrived, request = time.perf_counter(), parse_request(body)
        try:
            settings = request.settings(self.settings)
            self._check_retriever(settings)
            prompt, allowed = self._prompt(request)
            token_bytes = self.grammars.token_bytes() if request.logprobs else None
            room = self.endpoint.window - len(prompt.tokens)
            limits = {name: min(getattr(settings, name), room) for name in ("max_new_tokens", "thinking_budget")}
            settings = replace(settings, **limits)
            return Completion(self, request, _Prepared(prompt, settings, allowed, token_bytes, arrived))
        except PromptTooLong as error:
            raise ApiError(400, str(error), "context_length_exceeded", "messages") from error
        except KvtuiError as error:
            raise ApiError(400, str(error)) from error
        except RecursionError as error:
            raise ApiError(400, "The request is nested too deeply.") from error

    def _check_retriever(self, settings: Settings) -> None:
        try:
            self.endpoint.check(settings)
        except KvtuiError as error:
            raise ApiError(400, f"kvtui.retriever: {error}", "invalid_value", "kvtui.retriever") from error

    def _prompt(self, request: ChatRequest) -> tuple[Prompt, Allowed | None]:
        messages = [message.for_template(f"messages[{number}]") for number, message in enumerate(request.messages)]
        tools, schema, (choice, functions), allowed = request.tools or [], request.schema, request.choice(), None
        if tools and choice == "none":
            # If a mask can forbid calls, the tools stay in the prompt, so that the chat's prefix cache still matches.
            allowed = self.grammars.without_calls()
            tools = tools if allowed and self._renderer.shows_tools else []
        elif tools and not (self._renderer.shows_tools and self.form.reads_calls):
            why = (
                "writes calls in a form that kvtui cannot read"
                if self._renderer.shows_tools
                else "has no place for them"
            )
            message = f"tools are not supported: the chat template of {self.model} {why}. Serve another model."
            raise ApiError(400, message, "unsupported_parameter", "tools")
        prompt = self._renderer.render(messages, tools, request.variables)
        is_narrowed = 0 < len(functions) < len(tools) or any(function.get("strict") for function in functions)
        if schema is not None or choice == "required" or is_narrowed:
            constraints = Constraints(schema, functions, choice == "required", request.is_parallel, prompt.thinking)
            try:
                allowed = self.grammars.allowed(constraints, prompt.ending)
            except KvtuiError as error:
                param = "tools" if schema is None else "response_format"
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
        self._stops, self.held, self.found = stops, "", False

    def add(self, text: str) -> str:
        """Add text, and return the part that is now certain to come before any stop string."""
        text, self.held = self.held + text, ""
        if starts := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.found = True
            return text[: min(starts)]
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

    def __init__(self, shared: Completions, request: ChatRequest, prepared: _Prepared) -> None:
        self.request, self._shared, self._prepared = request, shared, prepared
        tools = [] if request.tool_choice == "none" else request.tools or []
        self._reader = ReplyReader(shared.form, prepared.prompt.ending, tools)
        self._stops = Stops(request.stops)
        asked = [message for message in request.messages if message.role == "user"]
        self._question = asked[-1].text("") if asked else ""
        sources = request.kvtui.sources if request.kvtui else None
        self._with_sources = bool(shared.endpoint.base_tokens) if sources is None else sources
        self._answer: list[str] = []
        self._tokens = self._calls = 0
        self._first_token_s: float | None = None
        self._is_over = False  # set by a stop string, or by the one call that was allowed
        self._submitted: Request | None = None

    def start(self, deliver: Callable[[Update], None]) -> None:
        """Submit the request. `deliver` gets its deltas, and then an ending or an error."""
        request, prepared, self._deliver = self.request, self._prepared, deliver
        self._render_s = time.perf_counter() - prepared.arrived
        endpoint = self._shared.endpoint
        self._submitted = Request(
            prepared.prompt.tokens[len(endpoint.base_tokens) :],
            prepared.settings,
            self._on_event,
            watched=self._with_sources,
            logprobs=(request.top_logprobs or 0) if request.logprobs else None,
            allowed=prepared.allowed,
            title=self._question,
            max_tokens=request.max_completion_tokens or request.max_tokens,
        )
        endpoint.submit(self._submitted)

    def cancel(self) -> None:
        if self._submitted:
            self._submitted.cancel()

    def _on_event(self, event: Started | Generated | Finished | Failed) -> None:
        if isinstance(event, Started):
            self._started = event
        elif isinstance(event, Failed):
            self._deliver(ApiError(400 if event.is_the_requests_fault else 500, event.message))
        elif isinstance(event, Finished):
            if not self._is_over:
                self._send(self._reader.finish(is_whole=event.reason == "end"), None, is_last=True)
            self._deliver(self._ending(event))
        elif not self._is_over:
            self._tokens += 1
            self._first_token_s = self._first_token_s or time.perf_counter() - self._prepared.arrived
            if not event.is_end:
                self._send(self._reader.add(event.token), self._logprobs(event))
            if self._is_over and self._submitted:
                self._submitted.finish()

    def _send(self, parts: list[Text | Call], logprobs: dict[str, Any] | None, is_last: bool = False) -> None:
        content, reasoning, calls = "", "", []
        for part in parts:
            if self._is_over:
                break
            if isinstance(part, Call):
                content += self._stops.release()
                function = {"name": part.name, "arguments": part.arguments}
                calls.append(
                    {
                        "index": self._calls,
                        "id": f"call_{secrets.token_hex(12)}",
                        "type": "function",
                        "function": function,
                    }
                )
                self._calls += 1
                self._is_over = not self.request.is_parallel
            elif part.kind == "content":
                content += self._stops.add(part.text)
                self._is_over = self._stops.found
            else:
                reasoning += part.text
        content += self._stops.release() if is_last else ""
        self._answer.append(content)
        if content or reasoning or calls or logprobs:
            self._deliver(Delta(content, reasoning, calls, [logprobs] if logprobs else []))

    def _logprobs(self, event: Generated) -> dict[str, Any] | None:
        if not (token_bytes := self._prepared.token_bytes) or event.logprob is None:
            return None

        def entry(token: int, logprob: float) -> dict[str, Any]:
            raw = token_bytes(token)
            return {"token": raw.decode(errors="replace"), "logprob": max(logprob, _IMPOSSIBLE), "bytes": list(raw)}

        return entry(event.token, event.logprob) | {"top_logprobs": [entry(*each) for each in event.alternatives]}

    def _ending(self, event: Finished) -> Ending:
        prompt, started = len(self._prepared.prompt.tokens), self._started
        is_cut = event.reason in ("length", "window") and not self._is_over
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": self._tokens,
            "total_tokens": prompt + self._tokens,
            "prompt_tokens_details": {"cached_tokens": started.cached_tokens},
        }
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
            "finish": "stopped" if self._is_over else event.reason,
            "streamed_bytes": event.streamed_bytes,
            "left_out": self._shared.endpoint.left_out or None,
            "model": self._shared.model,
            "random_weights": self._shared.endpoint.config.folder is None,
            "device": started.device,
        }
        if self._with_sources:
            report["sources"] = source_fields(event.sources)
        return Ending("length" if is_cut else "tool_calls" if self._calls else "stop", usage, report)
