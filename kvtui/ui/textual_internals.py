"""Every use of a private name of Textual. tests/ui/test_textual_internals.py fails by name when one changes."""

from collections.abc import Iterable
from typing import Any

from textual import events, on
from textual._compositor import ChopsUpdate, Compositor
from textual.app import App
from textual.geometry import Region
from textual.screen import Screen
from textual.strip import Strip
from textual.timer import Timer
from textual.widget import Widget
from textual.worker import WorkerFailed


class _FrugalCompositor(Compositor):
    """Renders only what changed. For one line, Textual's compositor renders every widget in that column in full."""

    _changed: tuple[Region, ...] = ()

    def render_partial_update(self) -> ChopsUpdate | None:
        self._changed = tuple(self._dirty_regions)
        try:
            return super().render_partial_update()
        finally:
            self._changed = ()

    def _get_renders(self, crop: Region | None = None) -> Iterable[tuple[Region, Region, list[Strip]]]:
        if not (uncovered := self._changed):
            yield from super()._get_renders(crop)
            return
        for widget, (region, clip) in self.visible_widgets.items():  # from front to back
            shown = region.intersection(clip)
            if shown and (touched := [each for each in uncovered if each.overlaps(shown)]):
                rows = Region.from_union(touched)
                part = Region(shown.x, rows.y, shown.width, rows.height).intersection(shown)
                yield part, part, widget.render_lines(part.translate(-region.offset))
                uncovered = tuple(each for each in uncovered if not shown.contains_region(each))


class FrugalScreen(Screen[Any]):
    """A screen that appears sooner, and whose small changes are cheap to draw."""

    def __init__(self) -> None:
        super().__init__()
        self._compositor = _FrugalCompositor()
        self._shown_before = False

    @on(events.ScreenResume)
    def skip_first_restyle(self, event: events.ScreenResume) -> None:
        """Textual styles every widget again whenever a screen is shown, even just after mounting has styled them."""
        if not self._shown_before:
            self._shown_before, event.refresh_styles = True, False


class PatchedApp(App[None]):
    crash: BaseException | None = None

    def set_timer(self, *arguments: Any, **options: Any) -> Timer:
        """Textual drops a short timer if the thread is held up as it starts, and then never follows a resize again."""
        timer = super().set_timer(*arguments, **options)
        timer._skip = False
        return timer

    def exit_from_signal(self, status: int) -> None:
        """The status is set at once, in case the event loop is stuck."""
        self._return_code = status
        if self._loop and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self.exit, None, status)

    def _handle_exception(self, error: Exception) -> None:
        """Replaces Textual's handler, which prints local variables and so the user's text."""
        if self.is_headless:
            super()._handle_exception(error)
        else:
            self.crash = self.crash or (error.error if isinstance(error, WorkerFailed) else error)
            self.panic()


def update_scrollbars(widget: Widget) -> None:
    """Update the scroll bars after a change of virtual size, without laying out the screen."""
    widget._scroll_update(widget.virtual_size)


def size_figure(figure: Any, width: int, height: int) -> None:
    """Size a figure as textual-plotext's widget does. `plotsize` alone leaves it as large as the terminal."""
    figure.plotsize(width, height)
    figure._set_size(width, height)
