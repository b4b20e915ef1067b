"""The HTTP routes and their limits. They run on their own thread without torch, so they answer while it loads."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import uvicorn
from msgspec import Struct
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvtui.messages import Settings
from kvtui.server.access import Access
from kvtui.server.codecs.chat import ChatCodec
from kvtui.server.codecs.completions import CompletionsCodec
from kvtui.server.codecs.fields import converted, decode_body
from kvtui.server.codecs.messages import MessagesCodec
from kvtui.server.codecs.responses import ResponsesCodec
from kvtui.server.metrics import Metrics
from kvtui.server.protocol import ApiError, Codec, Ending, Json
from kvtui.server.reply import Reply, error_response
from kvtui.session.environment import log_path
from kvtui.session.failures import explain
from kvtui.units import counted, format_duration

if TYPE_CHECKING:
    from kvtui.server.completion import Completion, Completions
    from kvtui.session.endpoint import Endpoint

MAX_BODY = 32 * 2**20
MAX_REQUESTS = 64  # running or waiting
_GRACE_S = 2  # for clients to take their last bytes
STALLED_S = 60  # how long a client may take to send more of its request, or to read more of the reply
_CODECS: dict[str, type[Codec]] = {
    "/v1/chat/completions": ChatCodec,
    "/v1/responses": ResponsesCodec,
    "/v1/completions": CompletionsCodec,
    "/v1/messages": MessagesCodec,
}
_KEPT_NOTES = 100

Outcome = Ending | ApiError | Response | None  # a response is one that needed no generation; None is a hang-up
Handler = Callable[["Completions", bytes, Scope, Receive, Send], Awaitable[Outcome]]


class Server:
    """Listens from the start, and serves once it is given an endpoint. `log` gets each answer and refusal."""

    def __init__(self, access: Access, log: Callable[[str], None]) -> None:
        self._access, self._log = access, log
        self._completions: Completions | None = None
        message = "The model is not loaded yet. In the app, open a text first. Try again when /health answers 200."
        self._unready = ApiError(503, message, "loading")
        self._started, self._requests = int(time.time()), 0
        self._replies: dict[Reply, Completion] = {}
        self._notes: set[str] = set()  # those that were logged, since an agent repeats its tools in every request
        self._metrics = Metrics(lambda: len(self._replies) - self._waiting(), self._waiting)
        lookups = {"/v1/messages/count_tokens": _count_tokens, "/tokenize": _tokenize, "/detokenize": _detokenize}
        posts: dict[str, Handler] = {path: partial(self._answer, codec) for path, codec in _CODECS.items()}
        posts |= {path: partial(_look_up, function) for path, function in lookups.items()}
        self._paths = ", ".join([*posts, "/v1/models", "/metrics"]) + " and /health"
        self._routes = Starlette(
            routes=[
                Route("/health", self._health),
                Route("/metrics", self._show_metrics),
                Route("/v1/models", self._models),
                Route("/v1/models/{name:path}", self._model),
                *(Route(path, _AsgiApp(partial(self._post, each)), methods=["POST"]) for path, each in posts.items()),
            ],
            exception_handlers={ApiError: self._refuse, HTTPException: self._refuse},
        )
        self._keyed: ASGIApp = _AsgiApp(self._check_key)
        if access.origins:  # a preflight has no key, and a page can read a 401 only if that has these headers
            self._keyed = CORSMiddleware(
                self._keyed, access.origins, ["GET", "POST"], ["*"], allow_private_network=True
            )
        listener = access.listen()
        host, self.port = listener.getsockname()[:2]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.port}/v1"
        config = uvicorn.Config(
            _AsgiApp(self._check_access),
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="critical",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=75,  # longer than clients keep idle connections, so none closes as they send
            timeout_graceful_shutdown=_GRACE_S,
        )
        self._uvicorn = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._uvicorn.run, args=([listener],), name="server", daemon=True)
        self._thread.start()

    def serve(self, endpoint: "Endpoint", settings: Settings) -> None:
        """Start answering requests from this endpoint, with `settings` as their defaults."""
        from kvtui.server.completion import Completions

        self._completions = Completions(endpoint, settings)

    def pause(self) -> None:
        """Answer 503 until `serve` is called with another endpoint."""
        self._refuse_all(ApiError(503, "The app is opening a text. Try again when /health answers 200.", "loading"))

    def _refuse_all(self, error: ApiError) -> None:
        self._unready, self._completions = error, None
        for reply in list(self._replies):
            reply.deliver(error)

    def close(self) -> None:
        """Send an error to the waiting clients, and free the port."""
        self._refuse_all(ApiError(503, "The server is shutting down.", "shutting_down"))
        self._uvicorn.should_exit = True
        self._thread.join()

    def _ready(self) -> "Completions":
        if not (completions := self._completions):
            raise self._unready.with_traceback(None)
        return completions

    async def _check_access(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._guarded(self._access.check_source, self._keyed, scope, receive, send)

    async def _check_key(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == "/health":
            await self._routes(scope, receive, send)
        else:
            await self._guarded(self._access.check_key, self._routes, scope, receive, send)

    async def _guarded(
        self, check: Callable[[Headers], None], app: ASGIApp, scope: Scope, receive: Receive, send: Send
    ) -> None:
        try:
            check(Headers(scope=scope))
        except ApiError as error:
            await (await self._refuse(Request(scope), error))(scope, receive, send)
        else:
            await app(scope, receive, send)

    async def _refuse(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, f"There is no {_route(request.scope)}. The routes are {self._paths}.")
        assert isinstance(error, ApiError)
        if (request.scope["path"], error.status) != ("/health", 503):  # which is polled
            self._record(request.scope, error)
        return _error_response(request.scope, error)

    def _record(self, scope: Scope, outcome: Ending | ApiError | None) -> None:
        status = 499 if outcome is None else outcome.status if isinstance(outcome, ApiError) else 200
        self._metrics.outcomes.labels(status).inc()
        if isinstance(outcome, Ending):
            self._metrics.add(outcome)
        self._log(f"{_route(scope)}: {_log_line(outcome)}")

    def _waiting(self) -> int:
        return sum(completion.is_waiting for completion in self._replies.values())

    async def _show_metrics(self, _: Request) -> Response:
        return self._metrics.response()

    async def _health(self, _: Request) -> Response:
        self._ready()
        return JSONResponse({"status": "ok"})

    def _model_info(self) -> dict[str, Any]:
        completions = self._ready()
        card = {"id": completions.model, "object": "model", "created": self._started, "owned_by": "kvtui"}
        created = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._started))
        anthropic = {"type": "model", "display_name": completions.model, "created_at": created, "lifecycle": "active"}
        window = completions.endpoint.window
        return card | anthropic | {"max_model_len": window, "max_input_tokens": window - 1}

    async def _models(self, _: Request) -> Response:
        # Codex reads `models`. An entry there would replace its own instructions, so the list is empty.
        return JSONResponse({"object": "list", "data": [self._model_info()], "has_more": False, "models": []})

    async def _model(self, request: Request) -> Response:
        if request.path_params["name"] != (card := self._model_info())["id"]:
            raise ApiError(404, f"There is no such model. This server has {card['id']}.", "model_not_found", "model")
        return JSONResponse(card)

    async def _post(self, handle: Handler, scope: Scope, receive: Receive, send: Send) -> None:
        outcome: Outcome = None
        self._requests += 1
        try:
            completions = self._ready()
            if self._requests > MAX_REQUESTS:
                raise ApiError(429, f"{MAX_REQUESTS} requests are running or waiting. Try again soon.", "queue_full")
            body = await _body(Request(scope, receive))
            outcome = await handle(completions, body, scope, receive, partial(_send_in_time, send))
        except ClientDisconnect:
            pass
        except _NotReading:
            outcome = ApiError(408, f"A client took no more of its reply for {STALLED_S} s, so it was dropped.")
        except Exception as error:
            outcome = error if isinstance(error, ApiError) else ApiError(500, explain(error, log_path()))
            await _error_response(scope, outcome)(scope, receive, send)
        finally:
            self._requests -= 1
        if not isinstance(outcome, Response):
            self._record(scope, outcome)

    async def _answer(
        self, kind: type[Codec], completions: "Completions", body: bytes, scope: Scope, receive: Receive, send: Send
    ) -> Outcome:
        arrived = time.perf_counter()
        codec = await run_in_threadpool(lambda: kind(decode_body(body), completions.model))
        completion = await run_in_threadpool(completions.prepare, codec.query, arrived)
        for note in codec.query.notes:
            if note not in self._notes and len(self._notes) < _KEPT_NOTES:
                self._notes.add(note)
                self._log(note)
        self._replies[reply := Reply(codec, completion.prompt_tokens)] = completion
        outcome = None
        try:
            self._ready()  # `close` may have come in between
            completion.start(reply.deliver)
            return (outcome := await reply.send(scope, receive, send))
        finally:
            del self._replies[reply]
            if not isinstance(outcome, Ending):
                completion.cancel()


async def _look_up(
    function: Callable[["Completions", Json], Json],
    completions: "Completions",
    body: bytes,
    scope: Scope,
    receive: Receive,
    send: Send,
) -> Outcome:
    response = await run_in_threadpool(lambda: JSONResponse(function(completions, decode_body(body))))
    await response(scope, receive, send)
    return response


def _count_tokens(completions: "Completions", fields: Json) -> Json:
    return {"input_tokens": len(completions.chat_tokens(MessagesCodec(fields, completions.model).query))}


class _Tokenize(Struct):
    """Each field has vLLM's name and llama.cpp's, with that server's default."""

    prompt: str | None = None
    content: str | None = None
    add_special_tokens: bool = True
    add_special: bool = False


def _tokenize(completions: "Completions", fields: Json) -> Json:
    request: _Tokenize = converted(fields, _Tokenize)
    if "messages" in fields:
        tokens = completions.chat_tokens(ChatCodec(fields, completions.model).query)
    elif request.prompt is not None:
        tokens = completions.tokenize(request.prompt, request.add_special_tokens)
    elif request.content is not None:
        tokens = completions.tokenize(request.content, request.add_special)
    else:
        raise ApiError(
            400, "There is nothing to tokenize. Give prompt, content or messages.", "invalid_value", "prompt"
        )
    return {"tokens": tokens, "count": len(tokens), "max_model_len": completions.endpoint.window}


def _detokenize(completions: "Completions", fields: Json) -> Json:
    text = completions.detokenize(converted(fields.get("tokens"), list[int], "tokens"), "tokens")
    return {"prompt": text, "content": text}


class _AsgiApp:
    """Wraps a method as an ASGI app. Given a bare method, Starlette and uvicorn would call it in another way."""

    def __init__(self, handle: Callable[[Scope, Receive, Send], Any]) -> None:
        self._handle = handle

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._handle(scope, receive, send)


class _NotReading(Exception):
    pass


async def _send_in_time(send: Send, message: Message) -> None:
    """Send with a timeout, because uvicorn waits for as long as the connection's buffers are full."""
    try:
        async with asyncio.timeout(STALLED_S):
            await send(message)
    except TimeoutError as error:
        raise _NotReading from error


async def _body(request: Request) -> bytes:
    message = f"The request is larger than the limit of {MAX_BODY // 2**20} MiB. Serve a long text with -d."
    too_large = ApiError(413, message, "request_too_large")
    if int(request.headers.get("content-length", 0)) > MAX_BODY:
        raise too_large
    body, chunks = bytearray(), request.stream()
    try:
        # A client that stalls would keep its place in the queue for ever.
        while chunk := await asyncio.wait_for(anext(chunks, b""), STALLED_S):
            body += chunk
            if len(body) > MAX_BODY:
                raise too_large
    except TimeoutError as error:
        raise ApiError(408, f"No more of the request came for {STALLED_S} s. Send it again.") from error
    return bytes(body)


def _route(scope: Scope) -> str:
    """The path is as it was sent, so it has no line end that could forge a line of the log."""
    return f"{scope['method']} {scope['raw_path'][:100].decode(errors='replace')}"


def _error_response(scope: Scope, error: ApiError) -> Response:
    is_anthropic = scope["path"].startswith("/v1/messages") or "anthropic-version" in Headers(scope=scope)
    return error_response(error, MessagesCodec if is_anthropic else ChatCodec)


def _log_line(outcome: Ending | ApiError | None) -> str:
    if outcome is None:
        return "A client hung up."
    if isinstance(outcome, ApiError):
        return f"Error {outcome.status}: {outcome}"
    report, cached = outcome.report, outcome.cached_tokens
    speed = f" at {report['tokens_per_s']:.1f} a second" if report["tokens_per_s"] else ""
    return (
        f"{counted(outcome.prompt_tokens, 'prompt token')}, {cached:,} cached; "
        f"first token in {format_duration(report['first_token_s'])}; {outcome.new_tokens:,} new{speed}; "
        f"{report['ran_as']}; {outcome.finish_reason}"
    )
