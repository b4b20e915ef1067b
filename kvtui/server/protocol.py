"""The types between the codecs and the engine: an API-neutral request, a stream of typed deltas, and errors."""

import secrets
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from kvtui.errors import KvtuiError
from kvtui.messages import Settings
from kvtui.retrieval.registry import parse_spec

MAX_MESSAGES, MAX_STOPS, MAX_STOP_LENGTH = 32_768, 64, 1024
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}

Json = dict[str, Any]
Stop = Annotated[str, Meta(max_length=MAX_STOP_LENGTH)]
StopList = Annotated[list[Stop], Meta(max_length=MAX_STOPS)]
ToolName = Annotated[str, Meta(pattern=r"\A[\w.-]{1,128}\Z")]


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


class Overflow(ApiError):
    """The prompt does not fit in the window. Clients match each API's wording to start compacting."""

    def __init__(self, message: str, tokens: int, window: int) -> None:
        super().__init__(400, message, "context_length_exceeded", "messages")
        self.tokens, self.window = tokens, window


class Extension(Struct, forbid_unknown_fields=True):
    retriever: Annotated[str, Meta(max_length=100)] | None = None
    tolerance: float | None = None
    sources: bool | None = None
    draft: Annotated[str, Meta(max_length=100)] | None = None
    draft_tokens: int | None = None


class Options(Struct, kw_only=True):
    """The fields that every API's request may have. Its `model` is ignored, as the one loaded model always answers."""

    stream: bool | None = None
    thinking_token_budget: Annotated[int, Meta(ge=-1)] | None = None  # vLLM's name; -1 leaves it to the server
    reasoning_budget_tokens: Annotated[int, Meta(ge=-1)] | None = None  # llama.cpp's two
    thinking_budget_tokens: Annotated[int, Meta(ge=-1)] | None = None
    seed: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_penalty: float | None = None
    repetition_penalty: float | None = None  # vLLM's name for it
    repeat_last_n: int | None = None
    chat_template_kwargs: Json | None = None
    kvtui: Extension | None = None

    def settings(self, defaults: Settings) -> Settings:
        """Return the server's default settings with this request's choices applied."""
        repeats = {self.repeat_penalty, self.repetition_penalty} - {None, 1}
        if self.repeat_last_n not in (None, -1) and (repeats or self.presence_penalty or self.frequency_penalty):
            message = "repeat_last_n is not supported. Leave it out: penalties count the whole answer."
            raise ApiError(400, message, "unsupported_parameter", "repeat_last_n")
        repeat = "repeat_penalty" if self.repetition_penalty is None else "repetition_penalty"
        budgets = self.thinking_token_budget, self.reasoning_budget_tokens, self.thinking_budget_tokens
        chosen: list[tuple[str, str, Any]] = [
            *(
                (name, name, getattr(self, name))
                for name in ("temperature", "min_p", "presence_penalty", "frequency_penalty")
            ),
            ("top_k", "top_k", 0 if self.top_k == -1 else self.top_k),  # -1 is vLLM's "off"
            ("top_p", "top_p", 1e-9 if self.top_p == 0 else self.top_p),  # the likeliest token alone
            (repeat, "repeat_penalty", getattr(self, repeat)),
            ("seed", "seed", self.seed and self.seed % 2**63),
            ("thinking_token_budget", "thinking_budget", next((n for n in budgets if n not in (None, -1)), None)),
            ("kvtui.retriever", "retriever", self.kvtui and self.kvtui.retriever),
            ("kvtui.tolerance", "tolerance", self.kvtui and self.kvtui.tolerance),
            ("kvtui.draft", "draft", self.kvtui and self.kvtui.draft),
            ("kvtui.draft_tokens", "draft_tokens", self.kvtui and self.kvtui.draft_tokens),
        ]
        for param, name, value in chosen:
            try:
                if value is not None:
                    defaults = defaults.choosing(**{name: str(parse_spec(value)) if name == "retriever" else value})
            except KvtuiError as error:
                raise ApiError(400, f"{param}: {error}", "invalid_value", param) from error
        return defaults


@dataclass
class Query:
    """An API-neutral request. Messages and tools have the form that chat templates read."""

    options: Options
    messages: list[Json] = field(default_factory=list)
    continues: bool = False  # whether the answer goes on from the last message
    raw: str | list[int] | None = None  # a prompt that takes the place of the messages, with no template around it
    tools: list[Json] = field(default_factory=list)
    choice: Literal["none", "auto", "required"] = "auto"
    only: set[str] | None = None  # the tools that the answer may call, if not all
    is_parallel: bool = True
    schema: Json | None = None
    schema_param: str = "response_format"  # the field that gave it
    variables: Json = field(default_factory=dict)  # for the template, before `chat_template_kwargs`
    max_tokens: int | None = None
    stops: list[str] = field(default_factory=list)
    logprobs: int | None = None  # how many alternatives
    echo: bool = False  # whether the raw prompt comes back before the answer
    notes: list[str] = field(default_factory=list)  # for the log

    def functions(self) -> list[Json]:
        """The functions that the answer may call."""
        functions = [tool["function"] for tool in self.tools]
        if self.only is not None and not (self.only and self.only <= {each["name"] for each in functions}):
            raise ApiError(400, "tool_choice must name functions that are among the tools.", param="tool_choice")
        if self.choice == "required" and not functions:
            raise ApiError(400, "tool_choice is required, but there are no tools. Give some.", param="tool_choice")
        return [each for each in functions if self.choice != "none" and (not self.only or each["name"] in self.only)]


def effort_variables(effort: str | None) -> Json:
    if effort is None:
        return {}
    return {"enable_thinking": False} if effort == "none" else {"enable_thinking": True, "reasoning_effort": effort}


# An agent sends its reasoning back. A template that dropped it at each new question would change the cached prefix.
KEEP_REASONING = {"preserve_thinking": True}


class Begun(NamedTuple):
    """The prefill is done, and decoding begins."""

    cached_tokens: int


class Content(NamedTuple):
    text: str


class Reasoning(NamedTuple):
    text: str


class CallStart(NamedTuple):
    name: str


class Arguments(NamedTuple):
    """More of the last call's JSON."""

    text: str


class Logprob(NamedTuple):
    token: bytes
    logprob: float | None  # a prompt's first token has none
    alternatives: list[tuple[bytes, float]]

    @property
    def entry(self) -> Json:
        """As OpenAI's chat and Responses APIs give it."""

        def entry(token: bytes, logprob: float | None) -> Json:
            return {"token": token.decode(errors="replace"), "logprob": logprob, "bytes": list(token)}

        return entry(self.token, self.logprob) | {"top_logprobs": [entry(*each) for each in self.alternatives]}


Delta = Begun | Content | Reasoning | CallStart | Arguments | Logprob


class Ending(NamedTuple):
    reason: Literal["end", "stop", "calls", "length", "window"]
    stop: str | None  # the stop string that was found
    prompt_tokens: int
    cached_tokens: int
    new_tokens: int
    reasoning_tokens: int
    report: Json  # the `kvtui` object

    @property
    def is_cut(self) -> bool:
        return self.reason in ("length", "window")

    @property
    def finish_reason(self) -> str:
        """OpenAI's name for the reason."""
        return "length" if self.is_cut else "tool_calls" if self.reason == "calls" else "stop"


Update = list[Delta] | Ending | ApiError


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


class Codec(ABC):
    """One request and its reply in one API. A reply that is not streamed passes through `add` and `end` too."""

    names_events = False  # whether each event has an `event:` line. Otherwise the stream ends with `[DONE]`
    query: Query

    def __init__(self, fields: Json, model: str) -> None:
        self.model, self.created = model, int(time.time())
        self.query = self.parse(fields)

    @abstractmethod
    def parse(self, fields: Json) -> Query: ...

    def start(self, prompt_tokens: int) -> list[Json]:
        """The events that open a stream."""
        return []

    @abstractmethod
    def add(self, deltas: list[Delta]) -> list[Json]:
        """The events for these deltas."""

    @abstractmethod
    def keep_alive(self) -> list[Json]:
        """Empty events that keep a stream alive. Some clients time out in spite of SSE comments."""

    @abstractmethod
    def end(self, ending: Ending) -> list[Json]:
        """The events that close a stream."""

    @abstractmethod
    def whole(self, ending: Ending) -> Json:
        """The reply as one object, after `end`."""

    def fail(self, error: ApiError) -> list[Json]:
        """The events that close a stream which has failed."""
        return [self.error_body(error)]

    @staticmethod
    def error_body(error: ApiError) -> Json:
        kind = "server_error" if error.status >= 500 else _ERROR_TYPES.get(error.status, "invalid_request_error")
        return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}
