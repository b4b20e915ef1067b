"""The controls of forms. Text fields never show a control code, yet return an untouched value exactly as it came."""

import os
from collections.abc import Callable
from typing import Any, ClassVar

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import HorizontalGroup, Vertical
from textual.content import Content
from textual.message import Message
from textual.style import Style
from textual.widget import Widget
from textual.widgets import Checkbox, Input, Label, OptionList, Static, TextArea

from kvtui.corpus.names import as_path, sources_of
from kvtui.errors import UsageError
from kvtui.ui.phrases import MUTED, lines, one_line, plain
from kvtui.units import parse_bytes, parse_tokens, printable

UNITS = (("GiB", 2**30), ("GB", 10**9), ("MiB", 2**20), ("MB", 10**6), ("KiB", 2**10))


def exact_size(count: int | None) -> str:
    """Format a size without rounding, so that parsing it gives the same number of bytes."""
    if count is None:
        return ""
    return next((f"{count // size}{unit}" for unit, size in UNITS if count and count % size == 0), str(count))


def parse_arena(text: str) -> int | None:
    return None if text.lower() in ("", "auto") else parse_bytes(text)


def parse_resident(text: str) -> int | None:
    if text.lower() in ("", "auto"):
        return None
    return 0 if text == "0" else parse_tokens(text)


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

    def number(self, name: str, kind: type = int) -> Any:
        try:
            return int(self.entered.replace(",", "")) if kind is int else float(self.entered)
        except ValueError:
            self.focus()
            raise UsageError(f"{name} is {self.entered!r}. Give a {'whole ' * (kind is int)}number.") from None

    def parsed(self, parse: Callable[[str], Any]) -> Any:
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
    """A checkbox that shows its state by a glyph. Textual's own differs by colour alone."""

    def __init__(self, label: str, value: bool, *, id: str) -> None:
        super().__init__(label, value, id=id, compact=True)

    def render(self) -> Content:
        box = ("[✓] ", "bold $text-success") if self.value else ("[ ] ", MUTED)
        return Content.assemble(box, (self.label.plain, "reverse" if self.has_focus else ""))

    def get_content_width(self, *_: object) -> int:
        return self.label.cell_length + 4


class Outcome(Static):
    """A screen's last notice, warning or error. Hidden while there is none."""

    def __init__(self, id: str = "outcome") -> None:
        super().__init__(id=id)
        self.display = False

    def tell(self, text: str, kind: str = "notice") -> None:
        self.update(plain(("✗ " if kind == "error" else "") + text))
        self.set_classes(kind)
        self.display = bool(text)


def labelled(label: str, *widgets: Widget, hint: str = "") -> HorizontalGroup:
    hints = [Label(hint, classes="hint")] if hint else []
    return HorizontalGroup(Label(label, classes="name"), *widgets, *hints, classes="row")


class Choice(Widget, can_focus=True):
    ALLOW_SELECT = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left", "move(-1)"),
        Binding("right,space", "move(1)"),
        Binding("enter", "submit"),
    ]

    class Changed(Message):
        pass

    class Submitted(Message):
        pass

    def __init__(self, labels: dict[str | None, str], value: str | None, *, id: str) -> None:
        super().__init__(id=id)
        self.labels, self.values = labels, list(labels)
        self.value = value if value in labels else self.values[0]
        self.auto_links = False

    def render(self) -> Content:
        return Content("   ").join(self.option(index, value) for index, value in enumerate(self.values))

    def option(self, index: int, value: str | None) -> Content:
        label = self.labels[value]
        if value == self.value:
            option = Content.assemble(("● ", "$text-accent"), (label, "reverse" if self.has_focus else ""))
        else:
            option = Content.styled(f"○ {label}", MUTED)
        return option.stylize(Style.from_meta({"@click": f"choose({index})"}))

    def action_choose(self, index: int) -> None:
        self.value = self.values[index]
        self.refresh()
        self.post_message(self.Changed())

    def action_move(self, by: int) -> None:
        self.action_choose((self.values.index(self.value) + by) % len(self.values))

    def action_submit(self) -> None:
        self.post_message(self.Submitted())


class Picker(Vertical):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("down", "enter_list", show=False)]

    class Picked(Message):
        def __init__(self, value: str | None) -> None:
            super().__init__()
            self.value = value

    def __init__(self, title: str, field: Field) -> None:
        super().__init__(classes="pane")
        self.border_title = title
        self.field = field
        self.options = OptionList(compact=True)
        self.choices: list[tuple[str | None, Content, str]] = []

    def compose(self) -> ComposeResult:
        yield self.field
        yield self.options

    def offer(self, choices: list[tuple[str | None, Content, str]]) -> None:
        """Set the choices, each a value, a title and a note. The screen handles a value of None itself."""
        self.choices = choices
        self.on_input_changed()

    def on_input_changed(self) -> None:
        values = [value for value, _, _ in self.choices]
        chosen = values.index(self.field.entered) if self.field.entered in values else None
        self.options.set_options(
            lines(
                Content.assemble(("● ", "$text-accent") if index == chosen else "○ " if value else "▸ ", title),
                Content.styled(f"  {one_line(note)}", MUTED),
            )
            for index, (value, title, note) in enumerate(self.choices)
        )
        self.options.highlighted = chosen

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        value = self.choices[event.option_index][0]
        if value is not None:
            self.field.fill(value)
        self.post_message(self.Picked(value))

    def action_enter_list(self) -> None:
        self.options.focus()
        if self.options.highlighted is None:
            self.options.action_first()
