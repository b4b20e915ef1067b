"""Drawing takes the GIL from the model, so the panes follow an answer less closely than its text does."""

import time
from collections.abc import Callable

from textual.widget import Widget

INTERVAL_S = 1.0


class Pace:
    """Draws on the first request of each interval, so that all panes share a frame, and never drops the last."""

    def __init__(self, owner: Widget, draw: Callable[[], object], rationed: bool = True) -> None:
        self.owner, self.draw, self.rationed = owner, draw, rationed
        self._drawn_in = -1
        self._owed = False
        self._waiting = False

    def request(self) -> None:
        interval = int(time.monotonic() / INTERVAL_S)
        self._owed = self.rationed and interval == self._drawn_in
        if not self._owed:
            self._drawn_in = interval
            self.draw()
        elif not self._waiting:
            self._waiting = True
            self.owner.set_timer(INTERVAL_S, self._catch_up)

    def _catch_up(self) -> None:
        self._waiting = False
        if self._owed:
            self.request()
