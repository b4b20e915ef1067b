"""Limits on how often the app draws, because drawing takes the GIL from the model."""

import threading
import time
from collections.abc import Callable, Iterable
from itertools import groupby

from msgspec.structs import replace
from textual.widget import Widget

from kvtui.messages import Event, Tokens

FRAME_S = 0.25  # between two draws of an answer's text
INTERVAL_S = 1.0  # between two draws of a pane


def joined(events: Iterable[Event]) -> list[Event]:
    found: list[Event] = []
    for kind, run in groupby(events, type):
        if kind is Tokens:
            tokens = [event for event in run if isinstance(event, Tokens)]
            found.append(replace(tokens[-1], steps=[step for event in tokens for step in event.steps]))
        else:
            found += run
    return found


class Inbox:
    def __init__(self) -> None:
        self._events: list[Event] = []
        self._lock = threading.Lock()

    def put(self, event: Event) -> bool:
        """Queue an event, and return whether to wake the app. Tokens wake it only if the queue was empty."""
        with self._lock:
            self._events.append(event)
            return len(self._events) == 1 or not isinstance(event, Tokens)

    def take(self) -> list[Event]:
        with self._lock:
            events, self._events = self._events, []
        return joined(events)


class Pace:
    """Throttles a pane to one draw an interval. All panes share the intervals, and the last request is never lost."""

    def __init__(self, owner: Widget, draw: Callable[[], object], rationed: bool = True) -> None:
        self.owner, self.draw, self.rationed = owner, draw, rationed
        self._last_interval = -1
        self._draw_pending = False
        self._timer_set = False

    def request(self) -> None:
        interval = int(time.monotonic() / INTERVAL_S)
        self._draw_pending = self.rationed and interval == self._last_interval
        if not self._draw_pending:
            self._last_interval = interval
            self.draw()
        elif not self._timer_set:
            self._timer_set = True
            self.owner.set_timer(INTERVAL_S, self._catch_up)

    def _catch_up(self) -> None:
        self._timer_set = False
        if self._draw_pending:
            self.request()
