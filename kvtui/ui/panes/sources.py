"""The lines of the text that got the most attention."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, ClassVar

from textual import events
from textual.binding import Binding, BindingType
from textual.content import Content

from kvtui.messages.citations import Citation
from kvtui.ui.colours import LEVELS, Ramp
from kvtui.ui.inspector.state import View
from kvtui.ui.panes.inspecting import Inspecting
from kvtui.ui.phrases import CURSOR, MUTED, keep_end, one_line, percent
from kvtui.ui.widgets.key_bar import Key
from kvtui.ui.widgets.picture import Line, remark, segments

if TYPE_CHECKING:
    from kvtui.chat.citations import Source

INDENT = 5
NO_SOURCES = "These heads read nothing in the text."
NO_TEXT = "There is no text behind these keys, as with a synthetic cache."


def tinted(pieces: Iterable[str | None], weights: Iterable[float], strongest: float, ramp: Ramp) -> list[Content]:
    """Tint each token by its weight. The scale is linear, because a log scale would light up the whole line."""
    found = []
    for piece, weight in zip(pieces, weights, strict=True):
        text = one_line((piece or "").replace("\t", "    "))
        style = ramp.tint(min(int(weight / strongest * LEVELS), LEVELS - 1)) if strongest else ""
        found.append(Content.styled(text, style) if style and text else Content(text))
    return found


def share_of(source: "Source | Citation") -> Content:
    return Content.styled(f"{percent(source.share) if source.share >= 0.001 else '<.1%':>4} ", "bold $text-accent")


def excerpt(view: View | None, source: "Source | Citation", ramp: Ramp, room: int, rows: int) -> list[Content]:
    """As much of the line as fits, around its strongest token."""
    if isinstance(source, Citation):
        line = Content(one_line(source.text))
        peak = len(line) * (source.peak - source.start) // max(source.stop - source.start, 1)
    else:
        assert view is not None
        strongest = max(float(each.weights.max()) for each in view.digest.sources)
        tokens = tinted(view.digest.text.pieces(source.start, source.stop), source.weights.tolist(), strongest, ramp)
        line, peak = Content("").join(tokens), sum(map(len, tokens[: source.peak - source.start + 1]))
    first, last = len(line) - len(line.plain.lstrip()), len(line.plain.rstrip())
    fits = room * rows - 6 * (rows - 1)  # wrapping loses a few cells a row
    start = first
    if last - first > fits and peak - first > fits - 4:
        start = min(peak - fits * 2 // 3, last - fits + 1)
        start = line.plain.find(" ", start, start + 8) + 1 or start  # at a word, if one is near
    line = Content.styled("…", MUTED) + line[start:last] if start > first else line[start : max(last, start)]
    if rows == 1 or line.cell_length <= room:
        return [line.truncate(room, ellipsis=True)]
    wrapped = line.wrap(room)
    if len(wrapped) > rows:
        wrapped[rows - 1] = wrapped[rows - 1].truncate(room - 1) + Content.styled("…", MUTED)
    return wrapped[:rows]


class SourcesPane(Inspecting, can_focus=True):
    BORDER_TITLE = "Sources"
    WITHOUT_TEXT = "The lines of added files and earlier turns that an answer draws on."
    PURPOSE = "The lines of the text that an answer draws on."
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up", "move(-1)"),
        Binding("down", "move(1)"),
        Binding("left", "screen.token(-1)"),
        Binding("right", "screen.token(1)"),
        Binding("enter", "open"),
    ]
    KEYS: ClassVar[list[Key]] = [
        ("↑↓", "Source", ""),
        ("Enter", "Open", "focused.open"),
        ("←→", "Token", "screen.token(1)"),
        ("a", "All heads", "screen.all"),
    ]
    top = 0
    owners: tuple[int, ...] = ()  # the source on each line, as last drawn

    @property
    def subject(self) -> object:
        return super().subject, self.inspector.turn, self.chosen

    @property
    def chosen(self) -> int:
        return self.inspector.source

    def draw(self, ramp: Ramp, width: int, height: int) -> list[Line]:
        self.owners = ()
        if self.view is None and self.inspector.sources:
            return self.listed(ramp, width, height)
        return super().draw(ramp, width, height)

    def frame(self, view: View, ramp: Ramp) -> tuple[str, Content]:
        whole = "% of the text and earlier turns" if view.digest.text.has_turns else "% of the attention on the text"
        foot = whole if view.digest.scope.layer is None else f"{self.scope_name} only"
        return f"Sources: {view.when}", Content(foot)

    def paint(self, view: View, ramp: Ramp, width: int, height: int) -> list[Line]:
        if not view.digest.sources:
            picked = view.digest.picks.positions
            textless = len(picked) and not view.digest.text.holds(int(picked[0]))
            return remark(NO_TEXT if textless else NO_SOURCES, width, height)
        return self.listed(ramp, width, height)

    def listed(self, ramp: Ramp, width: int, height: int) -> list[Line]:
        view, sources = self.view, self.inspector.sources
        abreast = width >= 70 and height < 8
        shown = max(height if abreast else height // 2, 1)
        self.top = min(max(self.top, self.chosen - shown + 1), self.chosen)
        sources = sources[self.top : self.top + shown]
        room = 28 if abreast else max(width - INDENT, 4)
        places = [keep_end(one_line(source.place), room) for source in sources]
        column = max(map(len, places)) + INDENT + 2
        rows: list[tuple[int, Content]] = []
        for index, (source, place) in enumerate(zip(sources, places, strict=True), self.top):
            style = CURSOR if self.has_focus and index == self.chosen else "$text-primary"
            head = share_of(source) + Content.styled(place, style)
            if abreast:
                text = excerpt(view, source, ramp, max(width - column, 4), 1)[0]
                rows.append((index, head.truncate(column, pad=True) + text))
            elif len(rows) + 2 <= max(height, 2):
                spare = index == 0 == self.chosen and height >= 7  # the first source is worth a second line
                text_rows = excerpt(view, source, ramp, room, 1 + spare)
                rows += [(index, head), *((index, Content(" " * INDENT) + row) for row in text_rows)]
        self.owners = tuple(index for index, _ in rows)
        return [segments(self, row) for _, row in rows]

    def on_focus(self) -> None:
        self.redraw()

    def on_blur(self) -> None:
        self.redraw()

    def action_move(self, by: int) -> None:
        self.inspector.choose_source(self.chosen + by)

    async def action_open(self) -> None:
        await self.run_action(f"screen.open_source({self.chosen})")

    async def on_click(self, event: events.Click) -> None:
        if (offset := event.get_content_offset(self)) is not None and offset.y < len(self.owners):
            self.inspector.choose_source(self.owners[offset.y])
            await self.action_open()

    def on_mouse_scroll_up(self) -> None:
        self.action_move(min(self.top - 1 - self.chosen, 0))

    def on_mouse_scroll_down(self) -> None:
        self.action_move(max(self.owners, default=0) + 1 - self.chosen)
