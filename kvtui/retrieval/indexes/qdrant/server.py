"""The REST client: concurrent requests with time-outs, retries and failover. No error message holds the API key."""

import functools
import json
import logging
import random
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, NamedTuple, TypeVar
from urllib.parse import quote

import httpx
import msgspec

from kvtui.errors import IndexRefused, Interrupted
from kvtui.job import Job
from kvtui.messages import Secret, Settings
from kvtui.retrieval.indexes.contract import wait_for
from kvtui.retrieval.indexes.qdrant.address import server_nodes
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


class _Reply(msgspec.Struct, Generic[T]):
    result: T


@functools.cache
def _decoder(result: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(_Reply[result])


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
    """One server, or a cluster. Any node answers for the whole cluster, so one is asked until it fails."""

    def __init__(self, nodes: Sequence[str], key: Secret | None) -> None:
        self.nodes, self.url, self._has_key = nodes, ",".join(nodes), bool(key and key.value)
        self._node, self._lock = 0, threading.Lock()
        self._failovers: deque[str] = deque(maxlen=len(nodes))
        self._redaction = _Redaction(key.value if key else "")
        # Compressing a reply nearly doubles the server's work on a search, and values hardly shrink.
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        self._client = httpx.Client(
            headers=headers | ({"api-key": key.value} if key and key.value else {}),
            timeout=TIMEOUT_S,
            limits=httpx.Limits(max_connections=_CONNECTIONS, max_keepalive_connections=_CONNECTIONS),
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

    def call(
        self, doing: str, method: str, path: str, body: object = None, result: Any = object, retry: bool = True
    ) -> Any:
        """Send a request from a task of `together`, and decode its result as that type. It must be safe to repeat."""
        over, deadline, attempt = self._thread.over, time.monotonic() + PATIENCE_S, 0
        content = None if body is None else msgspec.json.encode(body)
        first, others = self._node, len(self.nodes) - 1
        answered: tuple[int, _Failure] | None = None
        while not over.is_set():
            attempt, node = attempt + 1, (first + attempt) % len(self.nodes)
            try:
                reply = self._client.request(method, self.nodes[node] + path, content=content)
                if reply.is_success:
                    return _decoder(result).decode(reply.content).result
                failure = self._explain_reply(reply)
                answered = node, failure
            except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:  # not chained, as it may quote the key
                failure = self._explain(error)
            # The other nodes are tried at once, and the pauses begin when all have failed.
            backoff = FIRST_PAUSE_S * 2 ** (attempt - others - 1) * random.uniform(1, 1.5) * (attempt > others)
            pause = max(failure.pause, backoff)
            if retry and failure.transient and others:
                self._fail_over(node, failure.cause)
            if not (retry and failure.transient) or attempt == ATTEMPTS + others or time.monotonic() + pause > deadline:
                if others and answered:  # a node that is up knows more than a refused connection tells
                    node, failure = answered
                tries = f", after {attempt} attempts" * (attempt > 1) + f" on {others + 1} nodes" * (
                    attempt > others > 0
                )
                message = (
                    f"Qdrant at {self.nodes[node]} failed while {doing}{tries}: {failure.cause}. {failure.way_out}"
                )
                raise RequestFailed(message, failure.status)
            over.wait(pause)
        raise Interrupted

    def _fail_over(self, node: int, cause: str) -> None:
        with self._lock:
            if self._node == node:  # concurrent requests fail together, and must not skip a node each
                self._node = (node + 1) % len(self.nodes)
                self._failovers.append(
                    f"Qdrant at {self.nodes[node]} failed: {cause}. Requests went to {self.nodes[self._node]} instead."
                )

    def report_failovers(self, job: Job) -> None:
        while self._failovers:
            job.notice(self._failovers.popleft(), warning=True)

    def quoted(self, text: object) -> str:
        """Make the server's text safe to show. The key is redacted before truncating, which might leave part of it."""
        return " ".join(self._redaction.apply(printable(str(text))).split())[:_QUOTED_CHARACTERS].rstrip(".")

    def _explain(self, error: Exception) -> _Failure:
        if isinstance(error, httpx.TimeoutException):
            return _Failure(f"no reply within {TIMEOUT_S} s", _IS_IT_UP, transient=True)
        if isinstance(error, httpx.TransportError):
            what = "no connection could be made" if isinstance(error, httpx.ConnectError) else "the connection was lost"
            return _Failure(f"{what} ({self.quoted(error) or type(error).__name__})", _IS_IT_UP, transient=True)
        # A parser's message is left out: it quotes the reply in pieces, which redaction would miss.
        cause = f"the reply is not what Qdrant's REST API gives ({type(error).__name__})"
        return _Failure(cause, "Check that --url names the REST port, usually 6333.")

    def _explain_reply(self, reply: httpx.Response) -> _Failure:
        status, words, wait = reply.status_code, _error_text(reply), reply.headers.get("Retry-After", "")
        pause = int(wait) if status == _TOO_MANY_REQUESTS and wait.isdecimal() and len(wait) < 10 else 0
        if "larger than allowed" in words:  # Qdrant says so with a 400, and a proxy with a 413
            status = TOO_LARGE
        cause = f"HTTP {status}" + (f", {self.quoted(words)}" if words.strip() else "")
        cause += f" (retry after {pause} s)" * bool(pause)
        if status in _KEY_REFUSED:
            way_out = "Check the key in" if self._has_key else "Give its key with"
            return _Failure(cause, f"{way_out} --api-key or QDRANT_API_KEY.", status)
        if status == 404:
            return _Failure(cause, "Check --url, or upload the cache again with --upsert.", status)
        if status in (408, _TOO_MANY_REQUESTS) or status >= 500:
            return _Failure(cause, "The server is busy or unwell: see its log, then try again.", status, True, pause)
        return _Failure(cause, "Check --url, and the server's limits and log.", status)


def _error_text(reply: httpx.Response) -> str:
    try:
        return str(json.loads(reply.content)["status"]["error"])
    except (ValueError, KeyError, TypeError):
        return reply.content.decode(errors="replace")


_servers: weakref.WeakValueDictionary[tuple[tuple[str, ...], Secret | None], Server] = weakref.WeakValueDictionary()


def connect(settings: Settings) -> Server:
    """Return the client for these settings. Retrievers that differ only in n or ef share one."""
    address = server_nodes(settings), settings.api_key
    server = _servers[address] = _servers.get(address) or Server(*address)
    return server
