"""Looks now and then whether the files of the open text have changed."""

import threading
import time
from collections.abc import Callable

from textual.message import Message

from kvtui.corpus.names import downloads_folder
from kvtui.errors import Interrupted, KvtuiError
from kvtui.job import Job
from kvtui.messages import BUILT_IN_DATASETS, Changes, FileSpan, Settings

EVERY_S = 2.0
_SHARE_OF_TIME = 0.02  # a large folder is looked at less often


class Looked(Message):
    def __init__(self, watch: "FileWatch", found: Changes | str) -> None:
        super().__init__()
        self.watch, self.found = watch, found  # a string says why the files could not be listed


def can_change(settings: Settings, files: list[FileSpan]) -> bool:
    return settings.dataset not in BUILT_IN_DATASETS and any(file.digest for file in files)


class FileWatch:
    """On a thread of its own, which rests while the engine is `busy`, so as not to slow an answer."""

    def __init__(
        self, settings: Settings, files: list[FileSpan], busy: Callable[[], bool], post: Callable[[Looked], object]
    ) -> None:
        self._settings, self._files, self._busy, self._post = settings, files, busy, post
        self._stop = threading.Event()
        threading.Thread(target=self._run, name="kvtui-files", daemon=True).start()

    def stop(self) -> None:
        self._stop.set()

    def _run(self) -> None:
        from kvtui.corpus.changes import ChangeFinder  # the first window does not wait for its libraries

        finder, job, pause = ChangeFinder(self._files), Job(stop=self._stop), 0.0
        downloads = downloads_folder(self._settings.cache_dir)
        before: Changes | str | None = None
        while not self._stop.wait(pause):
            started, found = time.monotonic(), before
            try:
                found = found if self._busy() else finder.on_disk(self._settings.dataset, downloads, job)
            except KvtuiError as error:
                found = str(error)
            except Interrupted:
                return
            if found is not None and found != before:
                self._post(Looked(self, before := found))
            pause = min(max(EVERY_S, (time.monotonic() - started) / _SHARE_OF_TIME), 30 * EVERY_S)
