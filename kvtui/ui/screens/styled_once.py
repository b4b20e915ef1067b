"""A screen that appears sooner."""

from typing import Any

from textual import events, on
from textual.screen import Screen


class StyledOnce(Screen[Any]):
    """Textual styles every widget again whenever a screen is shown, even just after mounting has styled them."""

    _shown_before = False

    @on(events.ScreenResume)
    def skip_first_restyle(self, event: events.ScreenResume) -> None:
        if not self._shown_before:
            self._shown_before, event.refresh_styles = True, False
