"""`ask` as the client of an engine in another process, and `kvtui stop`. Nothing here imports torch."""

import re
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from msgspec.structs import replace

from kvtui.cli.console import Reporter
from kvtui.corpus.git import clone
from kvtui.corpus.names import cache_root, downloads_folder, from_anywhere, is_git_url, sources_of
from kvtui.errors import KvtuiError, UsageError
from kvtui.job import Job
from kvtui.messages import Answered, Event, Progress, Settings, Status
from kvtui.messages.calls import Declined, Ended, Hello, Opened, Proceed, Question, Stop
from kvtui.retrieval.registry import is_users_own, parse_spec
from kvtui.session import sockets
from kvtui.session.environment import model_from_anywhere
from kvtui.session.sockets import KEPT, Channel, UnsafeFolder
from kvtui.units import format_duration

# The package comes from where this process has it. With -P, no module is taken from the working folder.
_ENGINE = "import sys; sys.path.insert(0, sys.argv[4]); import kvtui; del sys.path[0]; "
_ENGINE += "from kvtui.session.kept import main; main()"
_OWN_DESCRIPTOR = re.compile(r"^/dev/(stdin$|fd/)", re.MULTILINE)  # such a path is another file in each process
_TRIES, _STARTING_S, _UNDOING_S = 3, 10.0, 1.0


class _Unheard(Exception):
    """The engine went before it began on the question, so another can be asked."""


def _from_anywhere(settings: Settings) -> dict[str, str | None]:
    """The settings that are paths, made independent of the working folder."""
    return {
        "model": model_from_anywhere(settings.model),
        "dataset": from_anywhere(settings.dataset),
        "cache_dir": str(cache_root(settings.cache_dir)),
        "tailm_dir": settings.tailm_dir and str(Path(settings.tailm_dir).expanduser().resolve()),
    }


class Client:
    def __init__(self, question: Question, job: Job, on_open: Callable[[Opened], None], reporter: Reporter) -> None:
        """`job` gets the events. Stopping it ends the answer, and keeps what there is of it."""
        paths = _from_anywhere(question.settings)
        self._as_typed = {name: getattr(question.settings, name) for name in paths}
        self._question = replace(question, settings=replace(question.settings, **paths))
        self._job, self._on_open, self._reporter = job, on_open, reporter
        self._has_started = False

    def ask(self) -> bool:
        """False if no other process answers, so that this one must."""
        settings = self._question.settings
        paths = "\n".join([settings.dataset, *(each.paths for each in self._question.ask.add)])
        is_private = settings.trust_remote_code or not self._question.saves or _OWN_DESCRIPTOR.search(paths)
        if not sockets.HAS_SOCKETS or is_private or is_users_own(parse_spec(settings.retriever).name):
            return False
        try:
            kept = sockets.socket_path(KEPT)
        except UnsafeFolder as error:
            if self._question.keep_s:
                self._reporter.warn(f"Warning: No engine is kept. {error}")
            return False
        self._keys = sockets.environment_key(), sockets.build_key()
        self._clone_here(settings)
        hosts = sorted(kept.parent.glob(kept.name.replace(KEPT, "[0-9]*")))
        for channel, hello in sockets.greeted(hosts):
            if (hello.environment, hello.build) == self._keys and settings.model in hello.model_names:
                with suppress(_Unheard):
                    if self._call(channel, hello):
                        return True
        for _ in range(_TRIES):
            with suppress(_Unheard):
                return self._ask_kept(kept)
        self._reporter.warn("Warning: No engine could be started, so the model is loaded for this question alone.")
        return False

    def _clone_here(self, settings: Settings) -> None:
        """Only this process has the caller's ssh agent and terminal."""
        for url in filter(is_git_url, sources_of(settings.dataset) if settings.saved is None else ()):
            clone(url, downloads_folder(settings.cache_dir), lambda: self._job.progress("read", f"Cloning {url}"))  # noqa: B023

    def _ask_kept(self, path: Path) -> bool:
        with sockets.locked(path.parent):
            if (channel := sockets.connect(path)) is None and self._question.keep_s:
                channel = self._start(path)
        if channel is None:
            return False
        with closing(channel):
            if not isinstance(hello := channel.receive(_STARTING_S), Hello):
                raise _Unheard
            if hello.environment != self._keys[0]:
                return False
            if hello.build == self._keys[1]:
                return self._call(channel, hello)
            if sockets.dismiss(channel, hello):
                raise _Unheard
            return False

    def _start(self, path: Path) -> Channel | None:
        """The socket listens before its engine runs, so a second caller finds it at once."""
        try:
            with sockets.bind(path) as listening:
                arguments = str(listening.fileno()), *self._keys, str(sockets.PACKAGE.parent)
                nothing = subprocess.DEVNULL  # or `$(kvtui ask ...)` would wait for the engine to end
                engine = subprocess.Popen(
                    [sys.executable, "-P", "-X", f"utf8={sys.flags.utf8_mode}", "-c", _ENGINE, *arguments],
                    stdin=nothing, stdout=nothing, stderr=nothing, pass_fds=[listening.fileno()],
                    cwd=path.parent,  # where no model's name can be mistaken for a path
                    env=sockets.variables(), process_group=0,  # so that Ctrl+C does not reach it
                )  # fmt: skip
                threading.Thread(target=engine.wait, name="kvtui-reaper", daemon=True).start()
                self._has_started = True
                return sockets.connect(path)
        except OSError as error:
            self._reporter.warn(f"Warning: No engine is kept, as none can be started at {path}: {error.strerror}.")
            return None

    def _call(self, channel: Channel, hello: Hello) -> bool:
        """False if the engine declines."""
        who = "engine" if hello.kind == "kept" else hello.kind
        if hello.is_busy or hello.kind != "kept":
            self._reporter(Progress("start", f"Waiting for the {who}"))
        channel.send(self._question)
        try:
            last = self._relay(channel)
        except KeyboardInterrupt:
            channel.hang_up(socket.SHUT_WR)
            while isinstance(event := channel.receive(_UNDOING_S), Event):  # until the turn is undone
                if isinstance(event, Answered):
                    self._job.emit(event)
            raise
        if last is None:
            cause = "stopped or killed, perhaps for lack of memory" if hello.kind == "kept" else "closed"
            raise KvtuiError(f"The {who} was {cause}, before the answer was done. Ask again.")
        if isinstance(last, Ended) and last.error:
            error = (UsageError if last.is_usage_error else KvtuiError)(last.error)
            error.add_note(f"In the {who}:\n{last.traceback}")
            raise error
        return isinstance(last, Ended)

    def _relay(self, channel: Channel) -> Ended | Declined | None:
        if (message := channel.receive()) is None:
            raise _Unheard
        while isinstance(message, Event | Opened):
            if isinstance(message, Opened):
                self._announce(message)
                self._on_open(message)
                channel.send(Proceed())
            elif isinstance(message, Status):  # a recording keeps these settings
                self._job.emit(replace(message, settings=replace(message.settings, **self._as_typed)))
            else:
                self._job.emit(message)
            if self._job.stopped:
                channel.send(Stop())
            message = channel.receive()
        return message

    def _announce(self, opened: Opened) -> None:
        if self._has_started:
            idle = format_duration(self._question.keep_s).removesuffix(" 00 s").removesuffix(" 00 min")
            self._reporter.say(
                f"The engine stays for the next question, until it has been idle for {idle}. "
                "`kvtui stop` ends it, and --keep 0 leaves none."
            )
        elif opened.engine != "kept":
            self._reporter.say(f"The running {opened.engine} has this model, and answers.")


def end_kept_engine(force: bool) -> bool:
    """Whether there was one to end."""
    with suppress(UnsafeFolder):  # then none was started
        paths = [sockets.socket_path(KEPT)] if sockets.HAS_SOCKETS else []
        for channel, hello in sockets.greeted(paths, _STARTING_S):
            return sockets.dismiss(channel, hello, force)
        if force and any(path.exists() for path in paths):
            raise KvtuiError(f"The engine at {paths[0]} does not answer. If a signal has stopped it, kill it.")
    return False
