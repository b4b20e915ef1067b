"""Drawing takes the GIL from the model, so frames are rationed: the answer's text gets more than the panes."""

import time
from collections.abc import Callable

from textual.widget import Widget

TEXT_INTERVAL_S = 0.2
INTERVAL_S = 3 * TEXT_INTERVAL_S  # a multiple, so that the panes join a frame of the text


class Pace:
    """Draws on the first request of each interval, so that all panes share a frame, and never drops the last."""

    def __init__(
        self, owner: Widget, draw: Callable[[], object], rationed: bool = True, interval_s: float = INTERVAL_S
    ) -> None:
        self.owner, self.draw, self.rationed, self.interval_s = owner, draw, rationed, interval_s
        self._drawn_in = -1
        self._owed = False
        self._waiting = False

    def request(self) -> None:
        interval = int(time.monotonic() / self.interval_s)
        self._owed = self.rationed and interval == self._drawn_in
        if not self._owed:
            self._drawn_in = interval
            self.draw()
        elif not self._waiting:
            self._waiting = True
            self.owner.set_timer(self.interval_s, self._catch_up)

    def _catch_up(self) -> None:
        self._waiting = False
        if self._owed:
            self.request()
