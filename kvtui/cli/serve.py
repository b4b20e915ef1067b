"""`kvtui serve`: the server and its scheduler, until a signal ends them."""

import gc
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
from kvtui.corpus.private import claim
from kvtui.errors import UsageError
from kvtui.kv.catalogue import SERVED_PROMPTS, protect_caches
from kvtui.messages import Secret, Settings
from kvtui.session.worker import importing
from kvtui.units import parse_bytes

if TYPE_CHECKING:
    from kvtui.server.access import Access
    from kvtui.session.hosting import Host


class _Terminated(BaseException):
    """Unwinds the main thread on SIGTERM, as KeyboardInterrupt does on Ctrl+C."""


def _terminate(*_: object) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a second one must not cut the saving short
    raise _Terminated


def access_from(host: str, port: int, serve_key: str | None) -> "Access":
    from kvtui.server.access import Access

    key = (os.environ.get("KVTUI_SERVE_KEY") or None) if serve_key is None else serve_key
    return Access(host, port, None if key is None else Secret(key))


def _protect_prompts(settings: Settings) -> None:
    protect_caches(root := cache_root(settings.cache_dir))
    with suppress(OSError):  # the prompts' store reports it
        claim(root / SERVED_PROMPTS)


def host_for_app(options: Options, settings: Settings, access: "Access", cache_limit: str | None) -> "Host":
    """Listens at once, so that a port that is taken is said before the window opens."""
    from kvtui.recording.requests import RequestLog
    from kvtui.server.app import Server
    from kvtui.session.hosting import Host

    limit = None if cache_limit is None else parse_bytes(cache_limit)
    defaults = replace(
        settings, max_new_tokens=options.max_new_tokens or sys.maxsize, record=None, record_indices=False
    )
    server = Server(access, lambda line: None)
    _protect_prompts(settings)
    return Host(server, defaults, bool(options.dataset), limit, RequestLog(cache_root(settings.cache_dir), server.url))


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
    settings = options.settings(specs[0], max_new_tokens=sys.maxsize)  # without -g, only the window ends an answer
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
        stack.callback(gc.unfreeze)
        with importing(lambda: settings):
            from kvtui.engine.scheduler import Scheduler

        _protect_prompts(settings)
        scheduler = Scheduler(settings, bool(options.dataset), limit, reporter)
        stack.callback(scheduler.close)
        stack.callback(server.close)  # first, so that no request comes to a closed scheduler
        scheduler.start()
        server.serve(scheduler, settings)
        reporter.say(f"Serving {scheduler.config.name} at {server.url}")
        while not threading.Event().wait(1):  # on Windows, only a wait that ends lets a signal in
            pass
