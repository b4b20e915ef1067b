"""The HTTP routes and their limits. They run on their own thread without torch, so they answer while it loads."""

import asyncio
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from kvtui.messages import Settings
from kvtui.server.access import Access
from kvtui.server.protocol import ApiError
from kvtui.server.reply import Ending, Reply, error_response
from kvtui.session.environment import log_path
from kvtui.session.failures import explain
from kvtui.units import counted, format_duration

if TYPE_CHECKING:
    from kvtui.server.completion import Completions
    from kvtui.session.endpoint import Endpoint

MAX_BODY = 32 * 2**20
MAX_REQUESTS = 64  # running or waiting
_GRACE_S = 2  # for clients to take their last bytes
STALLED_S = 60  # how long a client may take to send more of its request, or to read more of the reply


class Server:
    """Listens from the start, and serves once it is given an endpoint. `log` gets a line for each completion."""

    def __init__(self, access: Access, log: Callable[[str], None]) -> None:
        self._access, self._log = access, log
        self._completions: Completions | None = None
        self._unready = ApiError(503, "The model is loading. Try again when /health answers 200.", "loading")
        self._started, self._requests = int(time.time()), 0
        self._replies: set[Reply] = set()
        self._routes = Starlette(
            routes=[
                Route("/health", self._health),
                Route("/v1/models", self._models),
                Route("/v1/models/{name:path}", self._model),
                Route("/v1/chat/completions", _AsgiApp(self._complete), methods=["POST"]),
            ],
            exception_handlers={ApiError: _refuse, HTTPException: _refuse},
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
        try:
            self._access.check(Headers(scope=scope), needs_key=scope["path"] != "/health")
        except ApiError as error:
            await error_response(error)(scope, receive, send)
        else:
            await self._routes(scope, receive, send)

    async def _health(self, _: Request) -> Response:
        self._ready()
        return JSONResponse({"status": "ok"})

    def _model_info(self) -> dict[str, Any]:
        completions = self._ready()
        card = {"id": completions.model, "object": "model", "created": self._started, "owned_by": "kvtui"}
        return card | {"max_model_len": completions.endpoint.window}

    async def _models(self, _: Request) -> Response:
        return JSONResponse({"object": "list", "data": [self._model_info()]})

    async def _model(self, request: Request) -> Response:
        if request.path_params["name"] != (card := self._model_info())["id"]:
            raise ApiError(404, f"There is no such model. This server has {card['id']}.", "model_not_found", "model")
        return JSONResponse(card)

    async def _complete(self, scope: Scope, receive: Receive, send: Send) -> None:
        outcome: Ending | ApiError | None = None
        self._requests += 1
        try:
            outcome = await self._answer(scope, receive, partial(_send_in_time, send))
        except ClientDisconnect:
            pass
        except _NotReading:
            outcome = ApiError(408, f"A client took no more of its reply for {STALLED_S} s, so it was dropped.")
        except Exception as error:
            outcome = error if isinstance(error, ApiError) else ApiError(500, explain(error, log_path()))
            await error_response(outcome)(scope, receive, send)
        finally:
            self._requests -= 1
        self._log(_log_line(outcome))

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> Ending | ApiError | None:
        completions = self._ready()
        if self._requests > MAX_REQUESTS:
            raise ApiError(429, f"{MAX_REQUESTS} requests are running or waiting. Try again soon.", "queue_full")
        completion = await run_in_threadpool(completions.prepare, await _body(Request(scope, receive)))
        self._replies.add(reply := Reply(completion.request, completions.model))
        outcome = None
        try:
            self._ready()  # `close` may have come in between
            completion.start(reply.deliver)
            return (outcome := await reply.send(scope, receive, send))
        finally:
            self._replies.discard(reply)
            if not isinstance(outcome, Ending):
                completion.cancel()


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


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        routes = "POST /v1/chat/completions, GET /v1/models and GET /health"
        error = ApiError(
            error.status_code, f"There is no {request.method} {request.url.path[:100]}. There are {routes}."
        )
    assert isinstance(error, ApiError)
    return error_response(error)


def _log_line(outcome: Ending | ApiError | None) -> str:
    if outcome is None:
        return "A client hung up."
    if isinstance(outcome, ApiError):
        return f"Error {outcome.status}: {outcome}"
    usage, report = outcome.usage, outcome.report
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    speed = f" at {report['tokens_per_s']:.1f} a second" if report["tokens_per_s"] else ""
    return (
        f"{counted(usage['prompt_tokens'], 'prompt token')}, {cached:,} cached; "
        f"first token in {format_duration(report['first_token_s'])}; {usage['completion_tokens']:,} new{speed}; "
        f"{report['ran_as']}; {outcome.finish_reason}"
    )
