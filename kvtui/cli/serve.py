"""`kvtui serve`: run the server and its engine until a signal ends them."""

import os
import signal
import sys
import threading
from contextlib import ExitStack, closing, suppress
from typing import TYPE_CHECKING, Annotated, NoReturn

from cyclopts import Parameter
from msgspec.structs import replace

from kvtui.cli.console import Reporter
from kvtui.cli.options import Options, as_flag
from kvtui.cli.text import check_text
from kvtui.corpus.names import cache_root
from kvtui.errors import UsageError
from kvtui.messages import Secret, Settings
from kvtui.session.worker import Engine, Host
from kvtui.units import parse_bytes

if TYPE_CHECKING:
    from kvtui.server.access import Access


class _Terminated(BaseException):
    """Unwinds the main thread on SIGTERM, as KeyboardInterrupt does on Ctrl+C."""


def _terminate(*_: object) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a second SIGTERM must not interrupt saving
    raise _Terminated


def access_from(host: str, port: int, serve_key: str | None) -> "Access":
    from kvtui.server.access import Access

    key = (os.environ.get("KVTUI_SERVE_KEY") or None) if serve_key is None else serve_key
    return Access(host, port, None if key is None else Secret(key))


def _unlimited(settings: Settings, options: Options) -> Settings:
    """Without -g and --thinking-budget, only the window ends a served answer or its reasoning."""
    limits = {name: getattr(options, name) for name in ("max_new_tokens", "thinking_budget")}
    return replace(settings, **{name: sys.maxsize if given is None else given for name, given in limits.items()})


def host_for_app(
    options: Options, settings: Settings, access: "Access", cache_limit: str | None, history: bool
) -> Host:
    """Start the app's server. It listens at once, so that a port in use is reported before the window opens."""
    from kvtui.recording.requests import RequestLog
    from kvtui.server.app import Server

    limit = None if cache_limit is None else parse_bytes(cache_limit)
    defaults = replace(_unlimited(settings, options), record=None, record_indices=False)
    server = Server(access, lambda line: None)
    requests = RequestLog(cache_root(settings.cache_dir), server.url)
    return Host(server, defaults, bool(options.dataset), limit, requests, stores_prompts=history)


def serve(
    *,
    options: Options | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    serve_key: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    cache_limit: str | None = None,
) -> None:
    """Serve OpenAI's chat API, with every prompt cached on disk. With -d, each request is answered over that text.

    Parameters
    ----------
    host
        Where to listen. Any address but loopback needs --serve-key.
    port
        0 takes a free one.
    serve_key
        What clients must give as their API key. Also KVTUI_SERVE_KEY, which other users of this machine cannot read.
    cache_limit
        Disk for the prompts that the server stores: 20G. Default: a quarter of the free disk.
    """
    options = options or Options()
    specs, _ = options.specs("{}")
    if len(specs) > 1:
        raise UsageError("A server has one default retriever. A request can choose another.")
    for name in ("json", "tailm_check"):
        if getattr(options, name):
            raise UsageError(f"{as_flag(name)} has no effect on a server. Leave it out.")
    for name in ("encoding", "exclude", "refresh"):
        if getattr(options, name) and not options.dataset:
            raise UsageError(f"{as_flag(name)} has no effect without a text. Add -d, or leave it out.")
    settings = _unlimited(options.settings(specs[0]), options)
    access, limit = access_from(host, port, serve_key), None if cache_limit is None else parse_bytes(cache_limit)
    from kvtui.server.app import Server

    reporter, earlier = Reporter(), signal.signal(signal.SIGTERM, _terminate)
    with suppress(_Terminated), ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGTERM, earlier)
        stack.callback(reporter.clear)
        server = stack.enter_context(closing(Server(access, reporter.say)))
        if options.dataset:
            check_text(settings, options)
        reporter.say(f"Listening on {server.url}. Loading the model.")
        engine = Engine(host=Host(server, settings, bool(options.dataset), limit))
        stack.callback(engine.close)
        stack.callback(server.close)  # this runs first, so that no request reaches a closed engine
        endpoint = engine.start_serving(reporter)
        reporter.say(f"Serving {endpoint.config.name} at {server.url}")
        while not threading.Event().wait(1):  # on Windows, a wait without a timeout blocks signals
            pass
