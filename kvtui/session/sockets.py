"""The Unix sockets of this user's running engines: where they are, how to talk through one, and how to end one."""

import hashlib
import json
import os
import socket
import stat
import sys
import sysconfig
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Union

import msgspec

from kvtui.errors import KvtuiError
from kvtui.messages import Done, Event
from kvtui.messages.calls import Declined, Ended, Hello, Leave, Opened, Proceed, Question, Stop
from kvtui.session.environment import conversations_path

HAS_SOCKETS = hasattr(socket, "AF_UNIX") and os.name == "posix"
PACKAGE = Path(__file__).parents[1]
KEPT = "kept"  # a socket is named HOME-kept or HOME-PID, where HOME is a hash of the place of the conversations
GREETING_S = 2.0  # a process that Ctrl+Z has stopped accepts a connection, and never answers
LEAVING_S = 30.0
_LONGEST_PATH, _LONGEST_NAME = 103, 24  # bytes, as on macOS
_KINDS = (Hello, Leave, Question, Opened, Proceed, Stop, Declined, Ended, *Event.__subclasses__())
_Message: Any = Union[tuple(kind for kind in _KINDS if kind is not Done)]  # noqa: UP007
# The variables that can change which model is found, where it runs, or which files are read.
_VARIABLES = (
    *("CUDA_", "HF_", "HUGGING", "TRANSFORMERS_", "TORCH_", "PYTORCH_", "TRITON_", "NUMBA_", "OMP_", "MKL_", "LD_"),
    *("LLAMA_CACHE", "OLLAMA_MODELS", "PYTHONPATH", "HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "GIT_CONFIG"),
    *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY", "SSL_CERT_"),
)
_OF_PATHS = ("HOME", "CACHE", "_DIR", "PATH", "_MODELS", "_FILE")
_LISTS_OF_PATHS = ("PYTHONPATH", "LD_LIBRARY_PATH", "SSL_CERT_DIR")


class UnsafeFolder(KvtuiError):
    """There is no place for a socket that only this user can open."""


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]


def variables() -> dict[str, str]:
    """The environment, with the paths that matter to an engine made independent of the working folder."""
    found = dict(os.environ)
    for name, value in found.items():
        if value and name.startswith((*_VARIABLES, "KVTUI_HOME")) and name.endswith(_OF_PATHS):
            # `PATH=$PATH:more` leaves an empty entry, which would make each working folder another environment.
            paths = filter(None, value.split(os.pathsep)) if name in _LISTS_OF_PATHS else [value]
            found[name] = os.pathsep.join(os.path.abspath(os.path.expanduser(path)) for path in paths)  # noqa: PTH100, PTH111
    return found


def environment_key() -> str:
    """Equal for two processes that would give the same answer. Take it before importing torch, which sets variables."""
    chosen = sorted(item for item in variables().items() if item[0].upper().startswith(_VARIABLES))
    cpus = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    return _digest(sys.prefix, PACKAGE, chosen, cpus, sorted(os.getgroups()), sys.getfilesystemencoding())


def build_key() -> str:
    """It changes when kvtui is edited or upgraded, or any package is installed beside it."""
    sources = (f"{folder}/{name}" for folder, _, names in os.walk(PACKAGE) for name in names if name.endswith(".py"))
    return _digest([os.stat(path).st_mtime_ns for path in (sysconfig.get_path("purelib"), *sorted(sources))])  # noqa: PTH116


def socket_folder() -> Path:
    """Raises `UnsafeFolder`."""
    bases = (os.environ.get("XDG_RUNTIME_DIR", ""), os.environ.get("TMPDIR", ""), "/tmp")
    for base in (Path(base) for base in bases if os.access(base, os.W_OK) and Path(base).is_absolute()):
        if len(os.fsencode(folder := base / f"kvtui-{os.getuid()}")) + _LONGEST_NAME > _LONGEST_PATH:
            continue
        try:
            with suppress(FileExistsError):
                folder.mkdir(0o700)
            found = folder.lstat()
        except OSError as error:
            raise UnsafeFolder(f"Cannot make {folder}: {error.strerror}. Name another in XDG_RUNTIME_DIR.") from error
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
            raise UnsafeFolder(
                f"{folder} is not a folder that only you can open. Delete it, or name another in XDG_RUNTIME_DIR."
            )
        return folder
    raise UnsafeFolder("There is no folder with a short path for a socket. Name one in XDG_RUNTIME_DIR.")


def socket_path(name: str) -> Path:
    return socket_folder() / f"{_digest(os.path.realpath(conversations_path()))}-{name}"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Held to make or remove a socket, so that nobody takes a new one for stale."""
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def bind(path: Path) -> socket.socket:
    """Listen here. Hold the folder's lock."""
    listening = socket.socket(socket.AF_UNIX)
    try:
        path.unlink(missing_ok=True)
        listening.bind(os.fsencode(path))
        path.chmod(0o600)
        listening.listen()
    except OSError:
        listening.close()
        raise
    return listening


class Channel:
    """Messages as lines of JSON, which unlike msgpack can carry a file's name that is not UTF-8."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket, self._lines = connection, connection.makefile("rb")

    def send(self, message: msgspec.Struct) -> None:
        with suppress(OSError):  # `receive` tells that the other side is gone
            self._socket.settimeout(None)  # half a message would leave both sides waiting
            self._socket.sendall(json.dumps(msgspec.to_builtins(message)).encode() + b"\n")

    def receive(self, timeout: float | None = None) -> Any:
        """None if the other side has hung up, says something that is no message, or is silent for too long."""
        try:
            self._socket.settimeout(timeout)
            return msgspec.convert(json.loads(self._lines.readline()), _Message)
        except (OSError, ValueError, KvtuiError):
            return None

    def hang_up(self, how: int = socket.SHUT_RDWR) -> None:
        """Any thread may call this."""
        with suppress(OSError):
            self._socket.shutdown(how)

    def close(self) -> None:
        self._lines.close()
        self._socket.close()


def connect(path: Path) -> Channel | None:
    """None if nobody listens. The socket of a killed engine is removed. Hold the folder's lock."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(GREETING_S)
        connection.connect(os.fsencode(path))
    except OSError as error:
        connection.close()
        if isinstance(error, ConnectionRefusedError):
            path.unlink(missing_ok=True)
        return None
    return Channel(connection)


def greeted(paths: list[Path], patience_s: float | None = None) -> Iterator[tuple[Channel, Hello]]:
    """The engines that answer at these paths. Each channel is closed when the next is asked for."""
    for path in paths:
        with locked(path.parent):
            channel = connect(path)
        if channel:
            with closing(channel):
                if isinstance(hello := channel.receive(patience_s or GREETING_S), Hello):
                    yield channel, hello


def dismiss(channel: Channel, hello: Hello, force: bool = False) -> bool:
    """End a kept engine, and wait until its memory is free. False if it is answering, and so stays."""
    import psutil

    channel.send(Leave(force))
    if isinstance(channel.receive(LEAVING_S), Declined):
        return False
    deadline = time.monotonic() + LEAVING_S
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(hello.pid)
        # Its first thread is a zombie as soon as it exits, while the last one frees the memory.
        while process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
            if time.monotonic() > deadline:
                raise KvtuiError(f"The engine that `ask` left running does not end. Run `kill -9 {hello.pid}`.")
            time.sleep(0.01)
    return True


def claim_device(device: str) -> None:
    """End the idle engines that hold the device of this `Backend.unique_name`, whatever their KVTUI_HOME."""
    with suppress(UnsafeFolder):  # then no engine was started
        for channel, hello in greeted(list(socket_folder().glob(f"*-{KEPT}")) if HAS_SOCKETS else []):
            if hello.device == device and hello.pid != os.getpid():
                dismiss(channel, hello)
