"""The conversation's text, with a cursor over the answers' tokens. Drawn by line, so its length costs nothing."""

import re
from bisect import bisect_right
from typing import ClassVar

from textual import events
from textual.binding import Binding, BindingType
from textual.cache import LRUCache
from textual.content import Content
from textual.geometry import Offset, Region, Size
from textual.message import Message
from textual.reactive import Reactive
from textual.scroll_view import ScrollView
from textual.selection import Selection
from textual.strip import Strip

from kvtui.ui.inspector.state import Inspector
from kvtui.ui.phrases import CURSOR, token_label
from kvtui.ui.textual_internals import update_scrollbars
from kvtui.ui.widgets.entries import AnswerEntry, TranscriptEntry
from kvtui.ui.widgets.key_bar import Key
from kvtui.ui.widgets.picture import segments
from kvtui.ui.widgets.rows import ADDED, Row


class Transcript(ScrollView, can_focus=True):
    class Selected(Message):
        """The mouse has finished a selection."""

    ALLOW_SELECT = False  # it follows a drag itself: Textual's takes all the rest once the pointer leaves the widget
    virtual_size = Reactive(Size(0, 0), repaint=False)  # a new line need not lay the screen out
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left", "screen.token(-1)"),
        Binding("right", "screen.token(1)"),
        Binding("up", "line(-1)"),
        Binding("down", "line(1)"),
        Binding("home", "edge(-1)"),
        Binding("end", "edge(1)"),
        Binding("enter", "screen.open_source"),
    ]
    KEYS: ClassVar[list[Key]] = [
        ("←→", "Token", "screen.token(1)"),
        ("[ ]", "Answer", "screen.answer(-1)"),
        ("Enter", "Open source", "screen.open_source"),
        ("m", "Measure", "screen.metric(1)"),
        ("x", "Check", "app.perform('exact')"),
    ]

    def __init__(self, inspector: Inspector) -> None:
        super().__init__()
        self.inspector = inspector
        self.auto_links = False
        self.entries: list[TranscriptEntry] = []
        self.rows: list[Row] = []
        self.following = True  # the end stays in sight until the user scrolls away from it
        self.cursor_row: int | None = None
        self.clicked: TranscriptEntry | None = None  # the one whose button was pressed last
        self._laid_out: list[TranscriptEntry] = []  # the entries as `rows` holds them
        self._skipped = 0  # the oldest get their rows when the user goes back to them, so a long chat opens at once
        self._first_rows = [0]  # the first row of each, and then their end
        self._chosen: object = None, None, range(0)
        self._marked = range(0)  # the rows that the cursor touches
        self._label_at: int | None = None  # in the cursor's row, for a token that has no cell of its own
        self._stale_from: int | None = None
        self._dragged_from: Offset | None = None
        self._strips: LRUCache[int, tuple[Row, int, Strip]] = LRUCache(256)  # a scroll shows the same rows again
        inspector.listeners.append(self.show_cursor)

    @property
    def room(self) -> int:
        """The text's width. A column is always kept for the scroll bar, so that its appearing rewraps nothing."""
        return self.size.width - 1

    def changed(self, entry: TranscriptEntry | None = None) -> None:
        """Rewrap this entry and move those after it. With no entry, check the positions of all."""
        backwards = range(len(self.entries) - 1, -1, -1)
        first = next((at for at in backwards if self.entries[at] is entry), 0) if entry else 0
        if entry:
            entry.changed()
        if self._stale_from is None:
            self.call_next(self.lay_out)
        self._stale_from = first if self._stale_from is None else min(first, self._stale_from)

    def on_resize(self) -> None:
        self._stale_from = 0
        self.lay_out()

    def lay_out(self) -> None:
        first, self._stale_from = self._stale_from, None
        if first is None or (width := self.room) < 1:
            return
        first, following, top = min(first, len(self._laid_out)), self.following, round(self.scroll_y)
        before, at_top = self.rows[top : top + self.size.height], bisect_right(self._first_rows, top) - 1
        anchor, into = self._laid_out[at_top : at_top + 1], top - self._first_rows[at_top]
        if not first:  # every entry takes a row, so this many fill the pane
            recent = max(len(self.entries) - self.size.height, 0)
            self._skipped = recent if following else min(self._skipped, recent)
        del self.rows[self._first_rows[first] :], self._first_rows[first + 1 :]
        self._laid_out[first:] = self.entries[first:]
        for at, entry in enumerate(self._laid_out[first:], first):
            self.rows += entry.rows(width) if at >= self._skipped else []
            self._first_rows.append(len(self.rows))
        if (size := Size(width, len(self.rows) - (self.rows[-1:] == [Row()]))) != self.virtual_size:
            self.virtual_size = size
            update_scrollbars(self)
        if following:
            self.scroll_to(y=self.max_scroll_y, animate=False, force=True)
        elif not first and anchor and anchor[0] in self._laid_out:  # what was being read stays in its place
            moved = self._first_rows[self._laid_out.index(anchor[0])] + into - top
            self.scroll_to(y=top + moved, animate=False, force=True, immediate=True)
            if moved:
                self._dragged_from = None if self._dragged_from is None else self._dragged_from + Offset(0, moved)
                self.screen.clear_selection()
        for y in range(top, top + self.size.height):
            if self.rows[y : y + 1] != before[y - top : y - top + 1]:
                self.refresh_line(y)
        self.show_cursor()

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        super().watch_scroll_y(old_value, new_value)
        self.following = new_value >= self.max_scroll_y
        if new_value < min(old_value, self.size.height):
            self.reach_back(self._skipped - self.size.height // 2)

    def reach_back(self, first: int) -> None:
        """Lay out the entries from this one on."""
        if max(first, 0) < self._skipped:
            self._skipped, self.following = max(first, 0), False
            self.changed()

    def entry_at(self, y: int) -> TranscriptEntry:
        return self._laid_out[bisect_right(self._first_rows, y) - 1]

    def token(self) -> range:
        """The offsets of the token under the cursor."""
        turn, cursor = self.inspector.turn, self.inspector.cursor
        return range(*turn.starts[cursor : cursor + 2]) if turn and cursor is not None else range(0)

    def locate_token(self, rows: range) -> range:
        token = self.token()
        if touched := [y for y in rows if any(offset in token for offset in self.rows[y].offsets)]:
            return range(touched[0], touched[-1] + 1)
        # A line's end, a mark such as ** or the answer's end stands after the last character before it.
        earlier = (
            (at, y, x + 1) for y in rows for x, at in enumerate(self.rows[y].offsets) if ADDED < at < token.start
        )
        _, y, self._label_at = max(earlier, default=(0, rows.start, 0))
        return range(y, y + 1)

    def show_cursor(self) -> None:
        turn, cursor = self.inspector.turn, self.inspector.cursor
        earlier = turn if turn and turn is not self.inspector.turns[-1] else None
        marked, self._label_at = range(0), None
        shown = turn if cursor is not None else earlier
        if own := shown and [at for at, entry in enumerate(self._laid_out) if entry.turn is shown]:
            if own[0] < self._skipped:
                self.reach_back(own[0])
                return
            question, answer = self._first_rows[own[0]], range(self._first_rows[own[-1]], self._first_rows[own[-1] + 1])
            marked = range(question, question + 1) if cursor is None else self.locate_token(answer)
        self.cursor_row = marked.start if marked else None
        if (chosen := (cursor, earlier, marked)) != self._chosen:
            self._chosen = chosen
            if self.cursor_row is not None:
                self.scroll_to_region(Region(0, self.cursor_row, 1, 1), animate=False, force=True, immediate=True)
                self.following = False
            else:
                self.following = True
                self.scroll_to(y=self.max_scroll_y, animate=False, force=True)
            for y in {*self._marked, *marked}:
                self.refresh_line(y)
            self._marked = marked

    def content(self, y: int) -> Content:
        row, turn, cursor = self.rows[y], self.inspector.turn, self.inspector.cursor
        if y not in self._marked or turn is None:
            return row.content()
        if cursor is None:
            return row.content().stylize("underline", 0, len(row.text.rstrip()))
        if self._label_at is not None:
            label = Row.added(token_label(turn.pieces[cursor])[:8], CURSOR)
            at = min(self._label_at, row.index_at(self.room - label.width))
            return (row[:at] + label + row[self._label_at :]).content().truncate(self.room)
        token = self.token()
        styles = [CURSOR if at in token else style for style, at in zip(row.styles, row.offsets, strict=True)]
        return Row(row.text, styles, row.offsets).content()

    def render_line(self, y: int) -> Strip:
        y, width = y + self.scroll_offset.y, self.size.width
        if y >= len(self.rows):
            return Strip.blank(width, self.rich_style)
        span = self.text_selection and self.text_selection.get_span(y)
        plain = not span and y not in self._marked
        if plain and (drawn := self._strips.get(y)) and drawn[:2] == (self.rows[y], width):
            return drawn[2]
        content = self.content(y)
        if span:
            content = content.stylize("reverse", span[0], None if span[1] < 0 else span[1])
        strip = Strip(segments(self, content)).crop_extend(0, width, self.rich_style)
        if plain:
            self._strips[y] = self.rows[y], width, strip
        return strip

    def notify_style_update(self) -> None:
        super().notify_style_update()
        self._strips.clear()

    def get_selection(self, selection: Selection) -> tuple[str, str]:
        """The selection's original text, without wrapping. An answer's figures are included only if selected alone."""
        parts: dict[TranscriptEntry, list[Row]] = {}
        for y, row in enumerate(self.rows):
            if span := selection.get_span(y):
                parts.setdefault(self.entry_at(y), []).append(row[span[0] : None if span[1] < 0 else span[1]])
        written = "\n\n".join(filter(None, (entry.selected(rows) for entry, rows in parts.items())))
        return written or "\n".join(row.text.rstrip() for rows in parts.values() for row in rows), "\n"

    def selection_updated(self, selection: Selection | None) -> None:
        self.refresh()

    def choose(self, y: int, x: int) -> None:
        """Select the token nearest to that cell, or else the turn."""
        entry, row = self.entry_at(y), self.rows[y]
        if entry.turn:
            at = row.index_at(x)
            near = min(((abs(x - at), each) for x, each in enumerate(row.offsets) if each != ADDED), default=None)
            token = bisect_right(entry.turn.starts, near[1]) - 1 if near and isinstance(entry, AnswerEntry) else None
            self.inspector.choose(entry.turn, token)

    def select_word(self, y: int, x: int) -> None:
        row = self.rows[y]
        at = row.index_at(x)
        for word in re.finditer(r"\w(?:[\w./:-]*\w)?|\S", row.text):
            if word.start() <= at < word.end():
                self.screen.selections = {self: Selection(Offset(word.start(), y), Offset(word.end(), y))}
                self.post_message(self.Selected())

    def character_under(self, event: events.MouseEvent) -> Offset:
        """The index and row of the character under the pointer, or of the nearest one outside the widget."""
        x, y = event.get_content_offset_capture(self)
        y = max(min(max(y, -1), self.size.height) + self.scroll_offset.y, 0)
        return Offset(self.rows[y].index_at(x) if y < len(self.rows) else 0, y)

    def on_mouse_down(self, event: events.MouseDown) -> None:
        if event.button == 1:
            self._dragged_from = self.character_under(event)
            self.screen.clear_selection()
            self.capture_mouse()

    def on_mouse_move(self, event: events.MouseMove) -> None:
        if self._dragged_from is not None:
            self.drag_to(self.character_under(event))

    def drag_to(self, reached: Offset) -> None:
        if self._dragged_from is not None and (reached != self._dragged_from or self.text_selection):
            first, last = sorted((self._dragged_from, reached), key=lambda each: each.transpose)
            self.screen.selections = {self: Selection(first, last + Offset(1, 0))}
            self.scroll_to_region(Region(0, reached.y, 1, 1), animate=False, force=True, immediate=True)

    def on_mouse_up(self, event: events.MouseUp) -> None:
        if self._dragged_from is not None:
            self.drag_to(self.character_under(event))
            self._dragged_from = None
            self.release_mouse()
            if self.text_selection:
                self.post_message(self.Selected())

    async def on_click(self, event: events.Click) -> None:
        event.stop()
        event.prevent_default()  # it would run a button's action a second time
        offset = event.get_content_offset(self)
        # Textual ends a drag with a click too.
        if offset is None or self.text_selection or (y := offset.y + self.scroll_offset.y) >= len(self.rows):
            return
        if action := event.style.meta.get("@click"):
            self.clicked = self.entry_at(y)
            if not action.startswith("screen.copy"):  # the others act on the chosen turn
                self.inspector.choose(self.clicked.turn, None)
            await self.run_action(action)
        elif event.chain > 1:
            self.select_word(y, offset.x)
        else:
            self.choose(y, offset.x)

    def action_line(self, by: int) -> None:
        if self.inspector.cursor is None or self.cursor_row is None:
            self.scroll_relative(y=by, animate=False)
            return
        token, row = self.token(), self.rows[self.cursor_row]
        own = [x for x, offset in enumerate(row.offsets) if offset in token]
        x = row[: own[len(own) > 1] if own else self._label_at].width
        for y in range(self._marked[-1] + 1 if by > 0 else self.cursor_row - 1, len(self.rows) if by > 0 else -1, by):
            if isinstance(self.entry_at(y), AnswerEntry) and max(self.rows[y].offsets, default=ADDED) != ADDED:
                self.choose(y, x)
                return

    def action_edge(self, side: int) -> None:
        if self.inspector.turn and self.inspector.cursor is not None:
            self.inspector.move(side * len(self.inspector.turn))
        else:
            if side < 0:
                self.reach_back(0)
                self.lay_out()
            self.scroll_to(y=self.max_scroll_y if side > 0 else 0, animate=False)
