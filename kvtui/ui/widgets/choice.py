"""One of a few values, on one line."""

from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.content import Content
from textual.message import Message
from textual.style import Style
from textual.widget import Widget

from kvtui.ui.phrases import MUTED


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
