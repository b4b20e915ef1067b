"""The recordings of one run of kvtui: one file for each cache that it opens. numpy is imported only at the first."""

import itertools
import os
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from kvtui.corpus.private import make_folders
from kvtui.errors import KvtuiError, UsageError
from kvtui.kv.atomic import Draft
from kvtui.messages import Closed, Event, Listener, Machine, Notice, Ready, Settings, Step
from kvtui.recording.spool import Spool, remove_named_spools

if TYPE_CHECKING:
    from kvtui.recording.writer import Recorder


def _numbered(path: Path) -> Iterator[Path]:
    yield path
    for number in itertools.count(2):
        yield path.with_name(f"{path.stem}-{number}{path.suffix}")


def _require_free(path: Path) -> None:
    """Refuse a path that exists or cannot be written, before a prefill that may take minutes."""
    if os.path.lexists(path):
        raise UsageError(f"{path} exists, and --record never overwrites. Name another file, or delete that one.")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        raise UsageError(f"Cannot record to {path}: {folder} is not a folder that you can write to. Name another.")


class RunRecorder:
    """With `always`, a run that asked for no recording gets a temporary one, in a spool."""

    def __init__(self, settings: Settings, always: bool = False) -> None:
        self.kept: list[Path] = []  # the files that outlive the run
        self.failure = ""  # why the latest recording stopped early
        self._settings, self._always = settings, always
        self._asked = None if settings.record is None else Path(settings.record).expanduser()
        self._recorder: Recorder | None = None
        self._target: Path | Spool | None = None  # for the message, should not even its first bytes be written
        self._cache_dir = Path(settings.cache_dir).expanduser()
        self._machine: Machine | None = None
        self._writing = self._closed = False
        self._lock = threading.Lock()  # the app closes it while the engine's thread may still be running
        if self._asked is not None:
            _require_free(self._asked)
        remove_named_spools(self._cache_dir)

    @property
    def wanted(self) -> bool:
        """The user asked for a recording."""
        return self._asked is not None or self._settings.record_indices

    @property
    def path(self) -> Path | Spool | None:
        """The recording of the cache that was opened last. `Recording(path, live=True)` reads it at any moment."""
        return None if self._recorder is None else self._recorder.path

    def step(self, index: int) -> Step:
        """Read a step back, without its indices. `index` counts from the latest `Ready`. It is thread-safe."""
        recorder = self._recorder
        if recorder is None or not 0 <= index < len(recorder):
            raise KvtuiError(f"That token was not recorded. {self.failure}".strip())
        try:
            return recorder.step(index)
        except LookupError as error:
            raise KvtuiError("That token's conversation was deleted.") from error
        except (OSError, ValueError) as error:
            raise KvtuiError(f"Cannot read {recorder.path} back: it was moved or changed. Restart kvtui.") from error

    def before(self, listener: Listener) -> Listener:
        """Wrap a listener, so that each event is recorded first, and any notice from the recorder follows it."""

        def record_and_pass_on(event: Event) -> None:
            notice = self.record(event)
            listener(event)
            if notice:
                listener(notice)

        return record_and_pass_on

    def record(self, event: Event) -> Notice | None:
        """Record an event. A write error stops the recording and returns a warning, so that the chat can go on."""
        with self._lock:
            if self._closed or not (self.wanted or self._always):
                return None
            try:
                return self._record(event)
            except OSError as error:
                self._finish(whole=False)
                where = error.filename or self._target
                self.failure = (
                    f"Recording stopped, because {where} cannot be written: {error.strerror or error}. "
                    "What came before is kept. Make room there, or name another place with --record."
                )
                return Notice(self.failure, warning=True)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._finish()
            if not self.wanted:
                self._recorder = self._target = None

    def forget(self, conversation: str) -> None:
        """Erase a conversation from the latest recording, which is the one that exports are made from."""
        with self._lock:
            if (recorder := self._recorder) is None:
                return
            try:
                self._erase(recorder, conversation)
            except (OSError, ValueError) as error:  # without a recording, nothing can be exported from it either
                self._finish(whole=False)
                self._recorder = self._target = None
                cause = getattr(error, "strerror", None) or error
                self.failure = f"Recording stopped, because {recorder.path} cannot be rewritten: {cause}."
                left = "That file still holds the deleted conversation, so delete it too."
                raise KvtuiError(f"{self.failure} {left if self.wanted else 'It was discarded.'}") from error

    def _erase(self, recorder: "Recorder", conversation: str) -> None:
        from kvtui.recording.erasing import copy_without

        path = recorder.path
        with ExitStack() as stack:
            copy: Path | Spool
            if isinstance(path, Spool):
                copy = Spool(self._cache_dir, path.name)
            else:
                copy = stack.enter_context(Draft(path.parent)) / path.name
            with path.open("rb") as source, copy.open("xb") as target:
                steps, live_keys, erased = copy_without(conversation, source, target)
            if not erased:
                return
            if isinstance(copy, Path) and isinstance(path, Path):
                shutil.copymode(path, copy)
                copy = copy.replace(path)
            self._target = copy
            recorder.move_to(copy, steps, live_keys)

    def _record(self, event: Event) -> Notice | None:
        if isinstance(event, Machine):
            self._machine = event
        elif isinstance(event, Closed):
            self._finish()
        elif isinstance(event, Ready):
            self._finish()
            recorder = self._begin(event)
            for first in filter(None, (self._machine, event)):
                recorder(first)
            return Notice(f"Recording to {recorder.path}") if self.wanted else None
        elif self._writing and self._recorder is not None:
            self._recorder(event)
        return None

    def _begin(self, ready: Ready) -> "Recorder":
        from kvtui.recording.frames import SUFFIX
        from kvtui.recording.writer import Recorder

        self._recorder, self.failure = None, ""
        if self.wanted:
            first = self._asked or Path(ready.folder) / "recordings" / (time.strftime("%Y%m%d-%H%M%S") + SUFFIX)
            make_folders(first.parent)
            names = _numbered(first)
            while self._recorder is None:
                self._target = path = next(names)
                with suppress(FileExistsError):  # another process may take a name at any moment
                    self._recorder = Recorder(path)
            self.kept.append(path)
        else:
            self._target = self._cache_dir
            self._target = Spool(self._cache_dir, f"run{SUFFIX}")
            self._recorder = Recorder(self._target)
        self._writing = True
        return self._recorder

    def _finish(self, whole: bool = True) -> None:
        if self._writing and self._recorder is not None:
            self._writing = False
            with suppress(OSError):  # all that is lost is the end frame, and a reader says that it is missing
                self._recorder.close(whole)
