"""Temporary recordings go to an anonymous file, which disappears with the process even if that is killed."""

import io
import os
import tempfile
import threading
import weakref
from pathlib import Path
from typing import Any, BinaryIO

from kvtui.corpus.private import make_folders
from kvtui.kv.atomic import remove_leftovers


class Spool:
    """An anonymous file that any thread can open like a path. Its space is freed when it is garbage collected."""

    def __init__(self, cache_dir: Path, name: str) -> None:
        """`name` is only for messages."""
        self.name, self.lock = name, threading.Lock()
        try:
            make_folders(cache_dir)
            self.file = tempfile.TemporaryFile(buffering=0, dir=cache_dir)  # noqa: SIM115
        except OSError:  # the system's temporary folder is often RAM, so it is the last resort
            self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def __str__(self) -> str:
        return "the temporary recording"

    def open(self, mode: str) -> BinaryIO:
        return io.BufferedReader(_SpoolHandle(self)) if mode == "rb" else io.BufferedWriter(_SpoolHandle(self))


class _SpoolHandle(io.RawIOBase):
    """A handle with its own file position, which a duplicated descriptor would not have."""

    def __init__(self, spool: Spool) -> None:
        self._spool, self._position = spool, 0

    def readable(self) -> bool:
        return True

    def writable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        with self._spool.lock:
            self._spool.file.seek(self._position)
            self._position = self._spool.file.seek(offset, whence)
        return self._position

    def readinto(self, buffer: Any) -> int:
        with self._spool.lock:
            self._spool.file.seek(self._position)
            count = self._spool.file.readinto(buffer)
        self._position += count
        return count

    def write(self, data: Any) -> int:
        with self._spool.lock:
            self._spool.file.seek(self._position)
            count = self._spool.file.write(data)
        self._position += count
        return count


def remove_named_spools(cache_dir: Path) -> None:
    """Earlier releases spooled into folders, which a killed run left behind. One that is in use stays."""
    remove_leftovers(cache_dir, ".spool-{}")
    remove_leftovers(Path(tempfile.gettempdir()), ".spool-kvtui-{}")
