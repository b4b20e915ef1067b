"""`kvtui serve`: run the server and its engine until a signal ends them."""

import json
import os
import shlex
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
from kvtui.messages import NO_TEXT, Secret, Settings
from kvtui.session.worker import Engine, Host
from kvtui.units import parse_bytes

if TYPE_CHECKING:
    from kvtui.server.access import Access


class _Terminated(BaseException):
    """Unwinds the main thread on SIGTERM, as KeyboardInterrupt does on Ctrl+C."""


def _terminate(*_: object) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a second SIGTERM must not interrupt saving
    raise _Terminated


def access_from(host: str, port: int, serve_key: str | None, origins: tuple[str, ...] = ()) -> "Access":
    from kvtui.server.access import Access

    key = (os.environ.get("KVTUI_SERVE_KEY") or None) if serve_key is None else serve_key
    return Access(host, port, None if key is None else Secret(key), origins)


def _has_text(options: Options) -> bool:
    return options.dataset not in (None, [NO_TEXT])


def _unlimited(settings: Settings, options: Options) -> Settings:
    """Without -g and --thinking-budget, only the window ends a served answer or its reasoning."""
    limits = {name: getattr(options, name) for name in ("max_new_tokens", "thinking_budget")}
    return replace(settings, **{name: sys.maxsize if given is None else given for name, given in limits.items()})


def client_lines(url: str, window: int, has_key: bool) -> list[str]:
    """For each client, a command that connects it in a POSIX shell. The key itself is never printed."""
    url = url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
    key = '"$KVTUI_SERVE_KEY"' if has_key else "none"
    claude = f"ANTHROPIC_BASE_URL={shlex.quote(url.removesuffix('/v1'))} ANTHROPIC_AUTH_TOKEN={key}"
    provider = f'name="kvtui",base_url="{url}"' + ',env_key="KVTUI_SERVE_KEY"' * has_key
    codex = ["model_provider=kvtui", f"model_providers.kvtui={{{provider}}}", f"model_context_window={window}"]
    opencode = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": url, "apiKey": "{env:KVTUI_SERVE_KEY}" if has_key else "none"},
        "models": {"kvtui": {"limit": {"context": window, "output": min(window // 4, 32_000)}}},
    }
    config = json.dumps({"model": "kvtui/kvtui", "provider": {"kvtui": opencode}}, separators=(",", ":"))
    return [
        f"Claude Code: {claude} CLAUDE_CODE_MAX_CONTEXT_TOKENS={window} claude --model kvtui",
        f"Codex: codex -m kvtui {' '.join(f'-c {shlex.quote(each)}' for each in codex)}",
        f"opencode: OPENCODE_CONFIG_CONTENT={shlex.quote(config)} opencode",
        f"Others: OPENAI_BASE_URL={shlex.quote(url)} OPENAI_API_KEY={key}",
    ]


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
    return Host(server, defaults, _has_text(options), limit, requests, stores_prompts=history)


def serve(
    *,
    options: Options | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    serve_key: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    cache_limit: str | None = None,
    allow_origin: Annotated[list[str] | None, Parameter(negative=())] = None,
    history: Annotated[bool, Parameter(name="--history", negative="--no-history", show_default=False)] = True,
) -> None:
    """Serve OpenAI's and Anthropic's APIs, with every prompt cached on disk. With -d, answers are over that text.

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
    allow_origin
        Also answer the desktop app or web page with this origin, such as app://obsidian.md. It can be repeated.
    history
        With --no-history, prompts stay in RAM and are never written to disk.
    """
    options = options or Options()
    specs, _ = options.specs("{}")
    if len(specs) > 1:
        raise UsageError("A server has one default retriever. A request can choose another.")
    for name in ("json", "tailm_check"):
        if getattr(options, name):
            raise UsageError(f"{as_flag(name)} has no effect on a server. Leave it out.")
    for name in ("encoding", "exclude", "refresh"):
        if getattr(options, name) and not _has_text(options):
            raise UsageError(f"{as_flag(name)} has no effect without a text. Add -d, or leave it out.")
    settings = _unlimited(replace(options.settings(specs[0]), from_publisher=options.left_to_publisher()), options)
    if cache_limit is not None and not history:
        raise UsageError("--cache-limit has no effect with --no-history, which stores nothing on disk. Leave it out.")
    access = access_from(host, port, serve_key, tuple(allow_origin or ()))
    limit = None if cache_limit is None else parse_bytes(cache_limit)
    from kvtui.server.app import Server

    reporter, earlier = Reporter(), signal.signal(signal.SIGTERM, _terminate)
    with suppress(_Terminated), ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGTERM, earlier)
        stack.callback(reporter.clear)
        server = stack.enter_context(closing(Server(access, reporter.say)))
        if options.dataset:
            check_text(settings, options)
        reporter.say(f"Listening on {server.url}. Loading the model.")
        hosted = Host(server, settings, _has_text(options), limit, stores_prompts=history)
        engine = Engine(host=hosted, kind="server")
        stack.callback(engine.close)
        stack.callback(server.close)  # this runs first, so that no request reaches a closed engine
        endpoint = engine.start_serving(reporter)
        for line in client_lines(server.url, endpoint.window, has_key=access.key is not None):
            reporter.say(line)
        reporter.say(f"Serving {endpoint.config.name} at {server.url}")
        while not threading.Event().wait(1):  # on Windows, a wait without a timeout blocks signals
            pass
