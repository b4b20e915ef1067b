"""Sending a completion: as server-sent events or one object, with keep-alives, until it ends or the client leaves."""

import asyncio
import secrets
import time
from collections import deque
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from kvtui.server.protocol import ApiError, ChatRequest

KEEP_ALIVE_S = 10.0
STATUS_S = 0.5  # a reply that is not streamed delays its headers this long, so an early error gets its status
_GATHER_S = 0.02  # tokens are batched this long, or this thread would take the GIL just as each step launches
_EVENT_STREAM = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}


class Delta(NamedTuple):
    content: str
    reasoning: str
    calls: list[dict[str, Any]]
    logprobs: list[dict[str, Any]]


class Ending(NamedTuple):
    finish_reason: str
    usage: dict[str, Any]
    report: dict[str, Any]  # the `kvtui` object


Update = Delta | Ending | ApiError


def error_response(error: ApiError) -> JSONResponse:
    return JSONResponse(error.body, error.status, _ERROR_HEADERS.get(error.status))


class Reply:
    def __init__(self, request: ChatRequest, model: str) -> None:
        self._request = request
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._with_usage = bool(request.stream_options and request.stream_options.include_usage)
        self._loop = asyncio.get_running_loop()
        self._updates = deque[Update | None]()  # None when the client has hung up
        self._arrived, self._is_gathering = asyncio.Event(), False
        self._deltas: list[Delta] = []

    def deliver(self, update: Update) -> None:
        """Queue an update for the client. It can be called from any thread."""
        if isinstance(update, Delta) and not self._request.stream:
            self._deltas.append(update)
            return
        self._updates.append(update)
        if not (self._is_gathering and isinstance(update, Delta)) and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._arrived.set)

    async def send(self, scope: Scope, receive: Receive, send: Send) -> Ending | ApiError | None:
        """Send the reply. Returns its ending or its error, or None if the client hung up."""

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            self._updates.append(None)
            self._arrived.set()

        watching = asyncio.create_task(watch())
        try:
            return await (self._stream(send) if self._request.stream else self._send_json(scope, receive, send))
        finally:
            watching.cancel()

    async def _next(self, seconds: float) -> Update | None:
        """Wait for the next update. Returns an empty delta if none comes in time."""
        if self._is_gathering:
            await self._wait(_GATHER_S)
            self._is_gathering = False
        await self._wait(seconds)
        self._is_gathering = bool(self._updates)
        return self._updates.popleft() if self._updates else Delta("", "", [], [])

    async def _wait(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not self._updates:
                    self._arrived.clear()
                    await self._arrived.wait()

    async def _stream(self, send: Send) -> Ending | ApiError | None:
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_STREAM})
        await _write(send, self._chunk({"role": "assistant", "content": ""}))
        # A keep-alive is an empty chunk, as some clients' timers do not count comments.
        while isinstance(update := await self._next(KEEP_ALIVE_S), Delta):
            fields = {"content": update.content, "reasoning_content": update.reasoning, "tool_calls": update.calls}
            await _write(send, self._chunk({name: value for name, value in fields.items() if value}, update.logprobs))
        if update is None:
            return None
        if isinstance(update, ApiError):
            last = _event(update.body)
        else:
            last = self._chunk({}, finish_reason=update.finish_reason, kvtui=update.report)
            if self._with_usage:
                last += _event(self._head | {"object": "chat.completion.chunk", "choices": [], "usage": update.usage})
        await _write(send, last + b"data: [DONE]\n\n", is_last=True)
        return update

    def _chunk(
        self,
        delta: dict[str, Any],
        logprobs: list[dict[str, Any]] | None = None,
        finish_reason: str | None = None,
        **extras: Any,
    ) -> bytes:
        scores = {"content": logprobs, "refusal": None} if logprobs else None
        choice = {"index": 0, "delta": delta, "logprobs": scores, "finish_reason": finish_reason}
        usage = {"usage": None} if self._with_usage else {}
        return _event(self._head | {"object": "chat.completion.chunk", "choices": [choice]} | usage | extras)

    async def _send_json(self, scope: Scope, receive: Receive, send: Send) -> Ending | ApiError | None:
        """Send the reply as one JSON object. Until it is ready, leading spaces keep the connection alive."""
        start = {"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"application/json")]}
        has_begun = False
        while isinstance(update := await self._next(KEEP_ALIVE_S if has_begun else STATUS_S), Delta):
            if not has_begun:
                await send(start)
            has_begun = True
            await _write(send, b" ")
        if update is None:
            return None
        body = update.body if isinstance(update, ApiError) else self._completion(update)
        if has_begun:
            await _write(send, msgspec.json.encode(body), is_last=True)
        else:
            await (error_response(update) if isinstance(update, ApiError) else JSONResponse(body))(scope, receive, send)
        return update

    def _completion(self, ending: Ending) -> dict[str, Any]:
        content = "".join(delta.content for delta in self._deltas)
        calls = [
            {name: call[name] for name in ("id", "type", "function")} for delta in self._deltas for call in delta.calls
        ]
        extras = {"reasoning_content": "".join(delta.reasoning for delta in self._deltas), "tool_calls": calls}
        message = {"role": "assistant", "content": content or (None if calls else ""), "refusal": None}
        scores = {"content": [entry for delta in self._deltas for entry in delta.logprobs], "refusal": None}
        choice = {
            "index": 0,
            "message": message | {name: value for name, value in extras.items() if value},
            "logprobs": scores if self._request.logprobs else None,
            "finish_reason": ending.finish_reason,
        }
        return self._head | {
            "object": "chat.completion",
            "choices": [choice],
            "usage": ending.usage,
            "kvtui": ending.report,
        }


def _event(data: dict[str, Any]) -> bytes:
    # Escape these three characters, which clients that use Python's `splitlines` would take for line ends.
    text = msgspec.json.encode(data).decode().translate({0x85: r"\u0085", 0x2028: r"\u2028", 0x2029: r"\u2029"})
    return f"data: {text}\n\n".encode()


async def _write(send: Send, body: bytes, is_last: bool = False) -> None:
    await send({"type": "http.response.body", "body": body, "more_body": not is_last})
