"""Terminal output for commands: progress, notices and questions go to stderr, and results to stdout."""

import gc
import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal

import msgspec
from rich.console import Console

from kvtui.corpus.names import is_stdin_copy, sources_of
from kvtui.job import Job
from kvtui.messages import BUILT_IN_DATASETS, NO_TEXT, Event, IndexBuilt, Notice, Progress, Settings, TailBuilt
from kvtui.session.worker import importing
from kvtui.units import format_bytes, format_duration, printable

if TYPE_CHECKING:
    from kvtui.session.session import Session

_LOG_EVERY_S = 10.0


def is_interactive() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()


def can_ask() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


def agrees(question: str) -> bool:
    print(f"{printable(question)} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def describe_progress(event: Progress) -> str:
    if not event.total:
        return event.label
    amount = f"{event.done:,} of {event.total:,} {event.unit}"
    if event.unit == "bytes":
        amount = f"{format_bytes(event.done)} of {format_bytes(event.total)}"
    return f"{event.label}: {amount}" + (f", {format_duration(event.eta_s)} left" if event.eta_s else "")


def describe_text(dataset: str) -> str:
    if dataset == NO_TEXT:
        return "no text"
    if about := BUILT_IN_DATASETS.get(dataset):
        return f"{dataset}, a built-in text: {about}"
    return ", ".join("a text from stdin" if is_stdin_copy(source) else source for source in sources_of(dataset))


class Reporter:
    """Prints events to stderr. Progress rewrites one line on a terminal, and adds a line now and then in a log."""

    def __init__(self, shows: Literal["all", "warnings", "nothing"] = "all") -> None:
        self._console, self._shows = Console(stderr=True), shows
        self._label, self._logged_at, self._line_open = "", 0.0, False

    def clear(self) -> None:
        if self._line_open:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
            self._line_open = False

    def say(self, text: str) -> None:
        if self._shows == "all":
            self.warn(text)

    def warn(self, text: str) -> None:
        if self._shows != "nothing":
            self.clear()
            print(printable(text), file=sys.stderr, flush=True)

    def __call__(self, event: Event) -> None:
        if isinstance(event, Notice) and event.warning:
            self.warn(f"Warning: {event.text}")
        elif self._shows != "all":
            return
        elif isinstance(event, Notice):
            self.say(event.text)
        elif isinstance(event, TailBuilt):
            self.say(f"Built tailM for n={event.tail.n_retrieved} in {format_duration(event.tail.seconds)}.")
        elif isinstance(event, IndexBuilt):
            self.say(f"{event.spec}: {event.report}")
        elif isinstance(event, Progress) and sys.stderr.isatty():
            line = printable(describe_progress(event))[: self._console.width - 1]
            print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
            self._line_open = True
        elif isinstance(event, Progress) and (
            event.label != self._label or time.monotonic() > self._logged_at + _LOG_EVERY_S
        ):
            self._label, self._logged_at = event.label, time.monotonic()
            self.say(describe_progress(event))


@contextmanager
def headless(
    reporter: Reporter,
    job: Job | None = None,
    will_open: Settings | None = None,
) -> Iterator[tuple["Session", Job]]:
    """Start a session on this thread, so that Ctrl+C interrupts the engine at once."""
    job = job or Job(reporter)
    job.progress("start", "Starting the engine")
    try:
        with importing(lambda: will_open):
            import torch

            from kvtui.session.session import Session

        with torch.inference_mode():
            yield Session(), job
    finally:
        gc.unfreeze()
        reporter.clear()


def print_json(result: Any) -> None:
    try:
        line = msgspec.json.encode(result)
    except UnicodeEncodeError:  # a file name that is not UTF-8, which `json` can escape
        line = json.dumps(msgspec.to_builtins(result)).encode()
    sys.stdout.buffer.write(line + b"\n")
    sys.stdout.buffer.flush()
