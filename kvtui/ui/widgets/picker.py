"""A field above a list of ready-made values for it."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.content import Content
from textual.message import Message
from textual.widgets import OptionList

from kvtui.ui.phrases import MUTED, lines, one_line
from kvtui.ui.widgets.fields import Field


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
        """Value, title and note of each. A value of None is left to the screen."""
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
