"""The HTTP client: concurrent requests with time-outs and bounded retries. No error message holds the API key."""

import json
import logging
import random
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar
from urllib.parse import quote

import httpx
from qdrant_client import QdrantClient
from qdrant_client.common.client_exceptions import QdrantException
from qdrant_client.http.exceptions import ResponseHandlingException, UnexpectedResponse

from kvtui.errors import IndexRefused, Interrupted
from kvtui.messages import Secret, Settings
from kvtui.retrieval.indexes.contract import wait_for
from kvtui.retrieval.indexes.qdrant.address import server_url
from kvtui.units import printable

T = TypeVar("T")
TIMEOUT_S = 20
ATTEMPTS, FIRST_PAUSE_S = 4, 0.25  # each pause is twice the last
PATIENCE_S = 30  # no attempt starts later than this after the first
_CONNECTIONS = 32
_TOO_MANY_REQUESTS, TOO_LARGE, _KEY_REFUSED = 429, 413, (401, 403)
_QUOTED_CHARACTERS = 300
_REPLY_LOGGERS = ("httpx", "httpcore.http11")  # they log a reply's status line and headers
_IS_IT_UP = "Check that it is running and that --url is right, then try again."


class RequestFailed(IndexRefused):
    def __init__(self, message: str, status: int | None) -> None:
        super().__init__("key refused" if status in _KEY_REFUSED else "server failed", message)
        self.status = status


class _Failure(NamedTuple):
    cause: str
    way_out: str
    status: int | None = None
    transient: bool = False
    pause: float = 0.0  # the wait that the server asked for


class _Redaction(logging.Filter):
    def __init__(self, key: str) -> None:
        super().__init__()
        forms = {key, json.dumps(key)[1:-1], repr(key)[1:-1], quote(key, safe="")} - {""}
        self._forms = sorted(forms, key=len, reverse=True)

    def apply(self, text: str) -> str:
        for form in self._forms:
            text = text.replace(form, "[API key]")
        return text

    def filter(self, record: logging.LogRecord) -> bool:
        if (redacted := self.apply(record.getMessage())) != record.getMessage():
            record.msg, record.args = redacted, ()
        return True


class Server:
    def __init__(self, url: str, key: Secret | None) -> None:
        self.url, self._has_key = url, bool(key and key.value)
        self._redaction = _Redaction(key.value if key else "")
        self._client = QdrantClient(
            url=url,
            headers={"api-key": key.value} if key and key.value else None,  # `api_key=` prints warnings
            timeout=TIMEOUT_S,
            limits=httpx.Limits(max_connections=_CONNECTIONS, max_keepalive_connections=_CONNECTIONS),
            check_compatibility=False,  # its thread prints warnings
            cloud_inference=True,  # or every request is searched for texts to embed
        )
        self._pool, self._thread = ThreadPoolExecutor(_CONNECTIONS, "qdrant"), threading.local()
        weakref.finalize(self, self._client.close)
        for logger in map(logging.getLogger, _REPLY_LOGGERS):
            logger.addFilter(self._redaction)
            weakref.finalize(self, logger.removeFilter, self._redaction)

    def together(self, tasks: Sequence[Callable[[], T]], waiting: Callable[[int], None] = lambda done: None) -> list[T]:
        """Run tasks that `call` the server, all at once. The first failure, or one in `waiting`, ends the others."""
        over = threading.Event()

        def run(task: Callable[[], T]) -> T:
            self._thread.over = over
            return task()

        futures = [self._pool.submit(run, task) for task in tasks]
        try:
            wait_for(futures, waiting)
        finally:
            over.set()
            for future in futures:
                future.cancel()
        return [future.result() for future in futures]

    def call(self, doing: str, request: Callable[[QdrantClient], T]) -> T:
        """Send a request with retries, from a task of `together`. The request must be safe to repeat."""
        over, deadline, attempt = self._thread.over, time.monotonic() + PATIENCE_S, 0
        while not over.is_set():
            attempt += 1
            try:
                return request(self._client)
            except Exception as error:  # not chained, as it may quote a reply that echoes the key
                failure = self._explain(error)
            pause = max(failure.pause, FIRST_PAUSE_S * 2 ** (attempt - 1) * random.uniform(1, 1.5))
            if not failure.transient or attempt == ATTEMPTS or time.monotonic() + pause > deadline:
                tries = f", after {attempt} attempts" * (attempt > 1)
                message = f"Qdrant at {self.url} failed while {doing}{tries}: {failure.cause}. {failure.way_out}"
                raise RequestFailed(message, failure.status)
            over.wait(pause)
        raise Interrupted

    def quoted(self, text: object) -> str:
        """Make the server's text safe to show. The key is redacted before truncating, which might leave part of it."""
        return " ".join(self._redaction.apply(printable(str(text))).split())[:_QUOTED_CHARACTERS].rstrip(".")

    def _explain(self, error: Exception) -> _Failure:
        if isinstance(error, UnexpectedResponse):
            return self._explain_status(error.status_code or 0, _error_text(error))
        if isinstance(error, QdrantException):  # a 429 with Retry-After
            pause = getattr(error, "retry_after_s", 0)
            words = f"{getattr(error, 'message', 'too many requests')} (retry after {pause} s)" if pause else ""
            return self._explain_status(_TOO_MANY_REQUESTS, words)._replace(pause=pause)
        source = error.source if isinstance(error, ResponseHandlingException) else error
        if isinstance(source, httpx.TimeoutException):
            return _Failure(f"no reply within {TIMEOUT_S} s", _IS_IT_UP, transient=True)
        if isinstance(source, httpx.TransportError):
            what = (
                "no connection could be made" if isinstance(source, httpx.ConnectError) else "the connection was lost"
            )
            return _Failure(f"{what} ({self.quoted(source) or type(source).__name__})", _IS_IT_UP, transient=True)
        # A parser's message is left out: it quotes the reply in pieces, which redaction would miss.
        cause = f"the reply is not what Qdrant's REST API gives ({type(source).__name__})"
        return _Failure(cause, "Check that --url names the REST port, usually 6333.")

    def _explain_status(self, status: int, words: str) -> _Failure:
        if "larger than allowed" in words:  # Qdrant says so with a 400, and a proxy with a 413
            status = TOO_LARGE
        cause = f"HTTP {status}" + (f", {self.quoted(words)}" if words.strip() else "")
        if status in _KEY_REFUSED:
            way_out = "Check the key in" if self._has_key else "Give its key with"
            return _Failure(cause, f"{way_out} --api-key or QDRANT_API_KEY.", status)
        if status == 404:
            return _Failure(cause, "Check --url, or upload the cache again with --upsert.", status)
        if status in (408, _TOO_MANY_REQUESTS) or status >= 500:
            return _Failure(cause, "The server is busy or unwell: see its log, then try again.", status, transient=True)
        return _Failure(cause, "Check --url, and the server's limits and log.", status)


def _error_text(error: UnexpectedResponse) -> str:
    try:
        return str(json.loads(error.content)["status"]["error"])
    except (ValueError, KeyError, TypeError):
        return error.content.decode(errors="replace")


_servers: weakref.WeakValueDictionary[tuple[str, Secret | None], Server] = weakref.WeakValueDictionary()


def connect(settings: Settings) -> Server:
    """Return the client for these settings. Retrievers that differ only in n or ef share one."""
    address = server_url(settings), settings.api_key
    server = _servers[address] = _servers.get(address) or Server(*address)
    return server
