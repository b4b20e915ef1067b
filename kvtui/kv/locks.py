"""Locks on folders: any number of processes may read one, and one at a time may build in it.

Every lock here ends with its process, however that dies.
"""

import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from kvtui.corpus.private import make_folders
from kvtui.job import FRAME_S, Job
from kvtui.kv.faults import cannot_write
from kvtui.messages import Stage

if sys.platform == "win32":

    def _lock(folder: Path, alone: bool, until: ExitStack) -> None:
        """Windows has no lock for a folder. It refuses to rename one whose files are open, which serves instead."""

else:
    import fcntl

    def _lock(folder: Path, alone: bool, until: ExitStack) -> None:
        """On the folder itself, so that it works on a full or read-only disk."""
        descriptor = os.open(folder, os.O_RDONLY)
        until.callback(os.close, descriptor)
        if alone:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        else:
            with suppress(OSError):  # where the file system has no locks, nobody can have it alone either
                fcntl.flock(descriptor, fcntl.LOCK_SH)
        if not os.path.samestat(os.fstat(descriptor), folder.stat()):
            raise FileNotFoundError(f"{folder} was replaced")


class Hold:
    """A shared lock, which keeps a folder from being removed until it is released or garbage-collected."""

    def __init__(self, folder: Path, create: bool = False) -> None:
        until = ExitStack()
        self.release = weakref.finalize(self, until.close)
        while True:
            if create:
                make_folders(folder)
            try:
                _lock(folder, False, until)
                return
            except FileNotFoundError:  # it was removed before the lock was had
                if not create:
                    raise


@contextmanager
def alone_in(folder: Path) -> Iterator[None]:
    """An exclusive lock. Raises BlockingIOError if any process, this one too, holds the folder."""
    with ExitStack() as until:
        _lock(folder, True, until)
        yield


@contextmanager
def sole_writer(folder: Path, job: Job, stage: Stage, waiting: str) -> Iterator[None]:
    from filelock import FileLock, Timeout  # the first window should not wait for it

    path = folder / ".lock"
    lock = FileLock(path, mode=0o600)
    with ExitStack() as until:
        try:
            hold = Hold(folder, create=True)
            until.callback(hold.release)
            while not lock.is_locked:
                try:
                    lock.acquire(timeout=FRAME_S)
                except Timeout:
                    job.progress(stage, waiting)
        except OSError as error:
            raise cannot_write(path, error) from error
        until.callback(lock.release)
        yield
