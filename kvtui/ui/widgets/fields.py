"""Text entry that never shows a control code, yet hands back an untouched value exactly as it came."""

import os
from collections.abc import Callable

from textual import events
from textual.containers import HorizontalGroup
from textual.content import Content
from textual.message import Message
from textual.widget import Widget
from textual.widgets import Checkbox, Input, Label, TextArea

from kvtui.corpus.names import as_path, sources_of
from kvtui.errors import UsageError
from kvtui.ui.phrases import MUTED, one_line
from kvtui.units import printable


class Field(Input):
    def __init__(self, value: object, *, id: str, placeholder: str = "") -> None:
        self._given = "" if value is None else str(value)
        super().__init__(self.shown(self._given), placeholder=placeholder, id=id, compact=True)

    def shown(self, value: str) -> str:
        return one_line(value)

    def meant(self, typed: str) -> str:
        return typed

    @property
    def entered(self) -> str:
        return self._given if self.value == self.shown(self._given) else self.meant(self.value.strip())

    def fill(self, value: str) -> None:
        self._given, self.value = value, self.shown(value)
        self.cursor_position = len(self.value)

    def whole_number(self, name: str) -> int:
        try:
            return int(self.entered.replace(",", ""))
        except ValueError:
            self.focus()
            raise UsageError(f"{name} is {self.entered!r}. Give a whole number.") from None

    def number(self, name: str) -> float:
        try:
            return float(self.entered)
        except ValueError:
            self.focus()
            raise UsageError(f"{name} is {self.entered!r}. Give a number.") from None

    def parsed(self, parse: Callable[[str], int | None]) -> int | None:
        try:
            return parse(self.entered)
        except UsageError:
            self.focus()
            raise

    def on_paste(self, event: events.Paste) -> None:
        event.text = one_line(event.text)


class SourcesField(Field):
    """`Settings.dataset`, with a semicolon between two sources."""

    def shown(self, value: str) -> str:
        return one_line("; ".join(sources_of(value)))

    def meant(self, typed: str) -> str:
        return typed if os.path.lexists(as_path(typed)) else "\n".join(filter(None, map(str.strip, typed.split(";"))))


class Editor(TextArea):
    """Several lines, where Enter submits and Ctrl+J breaks the line."""

    class Submitted(Message):
        def __init__(self, text: str) -> None:
            super().__init__()
            self.text = text

    def __init__(self, text: str | None = None, *, id: str, placeholder: str = "") -> None:
        self._given = text or ""
        super().__init__(
            printable(self._given), id=id, placeholder=placeholder, compact=True, highlight_cursor_line=False
        )

    @property
    def entered(self) -> str:
        return self._given if self.text == printable(self._given) else self.text.strip()

    def submit(self) -> None:
        self.post_message(self.Submitted(self.text))

    def take_key(self, key: str) -> bool:
        if key == "enter":
            self.submit()
        elif key in ("ctrl+j", "shift+enter"):
            self.replace("\n", *self.selection, maintain_selection_offset=False)
        else:
            return False
        return True

    def on_key(self, event: events.Key) -> None:
        if self.take_key(event.key):
            event.stop()
            event.prevent_default()

    def on_paste(self, event: events.Paste) -> None:
        event.text = printable(event.text.replace("\r\n", "\n").replace("\r", "\n"))


class Tick(Checkbox):
    """Shows its state by a glyph; Textual's own differs by colour alone."""

    def __init__(self, label: str, value: bool, *, id: str) -> None:
        super().__init__(label, value, id=id, compact=True)

    def render(self) -> Content:
        box = ("[✓] ", "bold $text-success") if self.value else ("[ ] ", MUTED)
        return Content.assemble(box, (self.label.plain, "reverse" if self.has_focus else ""))

    def get_content_width(self, *_: object) -> int:
        return self.label.cell_length + 4


def labelled(label: str, *widgets: Widget, hint: str = "") -> HorizontalGroup:
    hints = [Label(hint, classes="hint")] if hint else []
    return HorizontalGroup(Label(label, classes="name"), *widgets, *hints, classes="row")
