"""One writer at a time in a folder of the cache, across processes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from kvtui.job import FRAME_S, Job
from kvtui.messages import Stage
from kvtui.store.manifest import cannot_write


@contextmanager
def sole_writer(folder: Path, job: Job, stage: Stage, waiting: str) -> Iterator[None]:
    lock = FileLock(folder / ".lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        while not lock.is_locked:
            try:
                lock.acquire(timeout=FRAME_S)
            except Timeout:
                job.progress(stage, waiting)
    except OSError as error:
        raise cannot_write(folder, error) from error
    try:
        for draft in folder.glob(".*.draft"):  # left by a process that was killed
            draft.unlink()
        yield
    finally:
        lock.release()
