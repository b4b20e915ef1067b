"""Sending a completion: as server-sent events or one object, with keep-alives, until it ends or the client leaves."""

import asyncio
from collections import deque
from contextlib import suppress

import msgspec
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from kvtui.server.protocol import ApiError, Codec, Ending, Json, Update

KEEP_ALIVE_S = 10.0
STATUS_S = 0.5  # a reply that is not streamed delays its headers this long, so an early error gets its status
_GATHER_S = 0.02  # tokens are batched this long, or this thread would take the GIL just as each step launches
_EVENT_STREAM = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}


def error_response(error: ApiError, codec: type[Codec]) -> JSONResponse:
    return JSONResponse(codec.error_body(error), error.status, _ERROR_HEADERS.get(error.status))


class Reply:
    def __init__(self, codec: Codec, prompt_tokens: int) -> None:
        self._codec, self._prompt_tokens, self._streams = codec, prompt_tokens, codec.query.options.stream
        self._loop = asyncio.get_running_loop()
        self._updates = deque[Update | None]()  # None when the client has hung up
        self._arrived, self._is_gathering = asyncio.Event(), False

    def deliver(self, update: Update) -> None:
        """Queue an update for the client. It can be called from any thread."""
        if isinstance(update, list) and not self._streams:
            self._codec.add(update)
            return
        self._updates.append(update)
        if not (self._is_gathering and isinstance(update, list)) and not self._loop.is_closed():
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
            return await (self._stream(send) if self._streams else self._send_json(scope, receive, send))
        finally:
            watching.cancel()

    async def _next(self, seconds: float) -> Update | None:
        """Wait for the next update. Returns no deltas if none comes in time."""
        if self._is_gathering:
            await self._wait(_GATHER_S)
            self._is_gathering = False
        await self._wait(seconds)
        self._is_gathering = bool(self._updates)
        return self._updates.popleft() if self._updates else []

    async def _wait(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not self._updates:
                    self._arrived.clear()
                    await self._arrived.wait()

    async def _stream(self, send: Send) -> Ending | ApiError | None:
        codec, written = self._codec, self._loop.time()
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_STREAM})
        await _write(send, self._events(codec.start(self._prompt_tokens)))
        while isinstance(update := await self._next(written + KEEP_ALIVE_S - self._loop.time()), list):
            events = codec.add(update) if update else []
            if events or self._loop.time() >= written + KEEP_ALIVE_S:
                await _write(send, self._events(events or codec.keep_alive()))
                written = self._loop.time()
        if update is None:
            return None
        last = self._events(codec.fail(update) if isinstance(update, ApiError) else codec.end(update))
        await _write(send, last if codec.names_events else last + b"data: [DONE]\n\n", is_last=True)
        return update

    def _events(self, events: list[Json]) -> bytes:
        return b"".join(_event(each, self._codec.names_events) for each in events)

    async def _send_json(self, scope: Scope, receive: Receive, send: Send) -> Ending | ApiError | None:
        """Send the reply as one JSON object. Until it is ready, leading spaces keep the connection alive."""
        start = {"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"application/json")]}
        has_begun = False
        while isinstance(update := await self._next(KEEP_ALIVE_S if has_begun else STATUS_S), list):
            if not has_begun:
                await send(start)
            has_begun = True
            await _write(send, b" ")
        if update is None:
            return None
        if isinstance(update, ApiError):
            response = error_response(update, type(self._codec))
        else:
            self._codec.end(update)
            response = JSONResponse(self._codec.whole(update))
        if has_begun:
            await _write(send, bytes(response.body), is_last=True)
        else:
            await response(scope, receive, send)
        return update


def _event(data: Json, is_named: bool) -> bytes:
    # Escape these three characters, which clients that use Python's `splitlines` would take for line ends.
    text = msgspec.json.encode(data).decode().translate({0x85: r"\u0085", 0x2028: r"\u2028", 0x2029: r"\u2029"})
    name = f"event: {data['type']}\n" if is_named else ""
    return f"{name}data: {text}\n\n".encode()


async def _write(send: Send, body: bytes, is_last: bool = False) -> None:
    await send({"type": "http.response.body", "body": body, "more_body": not is_last})
