"""Events on their way from the engine's thread to the app's. Tokens wait for the next frame, and travel together."""

import threading
from collections.abc import Iterable
from itertools import groupby

from msgspec.structs import replace

from kvtui.messages import Event, Tokens

FRAME_S = 0.25  # drawing takes the GIL from the model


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
        """Whether the app has to be woken: more tokens join those that already wait."""
        with self._lock:
            self._events.append(event)
            return len(self._events) == 1 or not isinstance(event, Tokens)

    def take(self) -> list[Event]:
        with self._lock:
            events, self._events = self._events, []
        return joined(events)
