"""A private folder for the recording that the app keeps when no file was asked for."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

_PREFIX = ".spool-"


class Spool:
    """It lies in the cache folder, because the system's temporary one is often RAM; there only if that is read-only."""

    def __init__(self, cache_dir: Path) -> None:
        try:
            cache_dir.mkdir(parents=True, exist_ok=True)
            self.folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=cache_dir))
        except OSError:
            self.folder = Path(tempfile.mkdtemp(prefix=_PREFIX + "kvtui-"))
        # The lock dies with the process, so whoever can take it knows that the spool is stale.
        self._lock = FileLock(self.folder / "lock", thread_local=False)
        self._lock.acquire()
        self._remove_stale()

    def remove(self) -> None:
        self._lock.release()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _remove_stale(self) -> None:
        family = self.folder.name[: -len("12345678")]
        # By their recordings: a spool that has none yet may be about to take its lock.
        for folder in {path.parent for path in self.folder.parent.glob(f"{family}*/*.kvrec")} - {self.folder}:
            with suppress(OSError):  # a Timeout is one: that spool is in use
                with FileLock(folder / "lock", timeout=0):
                    pass
                shutil.rmtree(folder)
