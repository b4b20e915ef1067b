"""The requests that the app has served, each as a temporary recording."""

import itertools
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from kvtui.messages import Answered, Event, Ready, Tokens
from kvtui.recording.spool import Spool

if TYPE_CHECKING:
    from kvtui.recording.writer import Recorder

KEPT_REQUESTS = 100


class Served:
    """A listener for one request. The engine's thread writes the fields, and the screen reads them."""

    def __init__(self, title: str, prompt_tokens: int, path: Spool | None) -> None:
        self.title, self.prompt_tokens, self.path, self.began = title, prompt_tokens, path, time.time()
        self.cached_tokens: int | None = None
        self.new_tokens, self.state, self.answer, self.is_recorded = 0, "reading", "", False
        self._recorder: Recorder | None = None

    def __call__(self, event: Event) -> None:
        if isinstance(event, Ready):
            self.cached_tokens, self.state = self.prompt_tokens - event.prefilled_tokens, "answering"
        elif isinstance(event, Tokens):
            self.new_tokens += len(event.steps)
            self.answer += "".join(step.text for step in event.steps)
        self._record(event)
        if isinstance(event, Answered):
            self.end("done")

    def _record(self, event: Event) -> None:
        from kvtui.recording.writer import Recorder

        try:
            if isinstance(event, Ready) and self.path:
                self._recorder = Recorder(self.path)
            if self._recorder is not None:
                self._recorder(event)
                self.is_recorded = True
        except OSError:  # the reply matters more than its recording, and the screen says that there is none
            self._close()
            self.is_recorded = False

    def end(self, state: str) -> None:
        if self.state != "done":
            self.state = state
        self._close()

    def _close(self) -> None:
        if self._recorder is not None:
            with suppress(OSError):
                self._recorder.close()
        self._recorder = None


class RequestLog:
    def __init__(self, cache_dir: Path, url: str) -> None:
        self.url, self._cache_dir, self._numbers = url, cache_dir, itertools.count(1)
        self._served = deque[Served](maxlen=KEPT_REQUESTS)

    def newest_first(self) -> list[Served]:
        return list(self._served)

    def begin(self, title: str, prompt_tokens: int) -> Served:
        spool = None
        with suppress(OSError):
            spool = Spool(self._cache_dir, f"request {next(self._numbers)}")
        self._served.appendleft(served := Served(title, prompt_tokens, spool))
        return served

    def close(self) -> None:
        self._served.clear()
