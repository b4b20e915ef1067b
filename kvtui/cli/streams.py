"""The process's standard streams and encoding, made safe before any command runs."""

import errno
import io
import os
import stat
import sys
from typing import Any, TextIO

from kvtui.errors import KvtuiError


class _Output(io.RawIOBase):
    """A stream that never raises. It keeps its first write error and drops later output, so the command can finish."""

    def __init__(self, stream: TextIO) -> None:
        self._buffer = stream.buffer
        self.failure: OSError | None = None
        self.fileno, self.isatty = stream.fileno, stream.isatty  # type: ignore[method-assign]

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        try:
            self._buffer.write(data)
            self._buffer.flush()
        except OSError as error:
            self.failure = self.failure or error
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.fileno())  # or Python's flush at exit fails too
        return len(data)


def prepare_streams() -> None:
    if os.name == "posix" and sys.getfilesystemencoding() == "ascii":  # the C locale, with Python's UTF-8 mode off
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    for name in ("stdin", "stdout", "stderr"):
        if (stream := getattr(sys, name)) is None:
            # The stream was closed. Put the null device on its descriptor, or a cache's file would get that number. The
            # device is opened read-only, so stdin is empty and every write fails.
            stream = os.fdopen(os.open(os.devnull, os.O_RDONLY), "r" if name == "stdin" else "w")
            setattr(sys, f"__{name}__", stream)
        if name != "stdin":  # an answer may hold what the locale cannot encode
            stream = io.TextIOWrapper(_Output(stream), stream.encoding, "backslashreplace", write_through=True)
        setattr(sys, name, stream)


def is_input_waiting() -> bool:
    """Whether stdin has unread data, without blocking or consuming any. Text typed at a terminal does not count."""
    try:
        descriptor = sys.stdin.fileno()
        if stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
            return os.lseek(descriptor, 0, os.SEEK_CUR) < status.st_size
        return not os.isatty(descriptor) and _bytes_in_pipe(descriptor) > 0
    except (OSError, ValueError):  # it is closed, or a device such as /dev/null
        return False


def _bytes_in_pipe(descriptor: int) -> int:
    if sys.platform == "win32":
        import _winapi
        import msvcrt

        return _winapi.PeekNamedPipe(msvcrt.get_osfhandle(descriptor))[0]
    import fcntl
    import termios

    return int.from_bytes(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)), sys.byteorder)


def stdout_failure() -> OSError | None:
    return getattr(getattr(sys.stdout, "buffer", None), "failure", None)


def require_written() -> None:
    """Raise if writing to stdout failed. A reader that closes the pipe early, as `head` does, is not a failure."""
    if (failure := stdout_failure()) and failure.errno != errno.EPIPE:
        cause = "it is closed" if failure.errno == errno.EBADF else failure.strerror
        raise KvtuiError(
            f"Cannot write to standard output: {cause}. Send it to a terminal, a pipe or a file with room."
        )
