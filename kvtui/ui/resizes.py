"""Following the terminal to any size."""

from typing import Any

from textual import events
from textual.app import App
from textual.geometry import Size
from textual.timer import Timer

MIN_WIDTH = 30  # below it frames can leave a widget no columns, and Textual fails to wrap text to none


def _widened(size: Size) -> Size:
    """A narrower terminal shows the left part of the screen."""
    return size.with_width(max(size.width, MIN_WIDTH))


class AnySize(App[None]):
    @property
    def size(self) -> Size:
        return _widened(super().size)

    async def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.Resize):
            event.size = event.virtual_size = event.container_size = _widened(event.size)
            if event.size == self.size and self.screen_stack:
                self.screen.refresh()  # the terminal has changed, though Textual will see no change
        await super().on_event(event)

    def set_timer(self, *arguments: Any, **options: Any) -> Timer:
        """Textual drops a short one if the thread is held up as it starts, and then follows no resize ever again."""
        timer = super().set_timer(*arguments, **options)
        timer._skip = False
        return timer
