"""The base class of modal dialogs, which Esc closes, and two simple yes-or-no dialogs."""

from typing import ClassVar, TypeVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import HorizontalGroup, VerticalGroup
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import Button, Static
from textual.widgets.button import ButtonVariant

from kvtui.ui.phrases import one_line, plain

Result = TypeVar("Result")


class Dialog(ModalScreen[Result | None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "close")]

    def action_close(self) -> None:
        if self.app.screen is self:
            self.dismiss(None)


class Offer(Dialog[bool]):
    """Explains why something cannot run and, with `accept`, offers to fix it."""

    AUTO_FOCUS = "Button"
    VARIANT: ClassVar[ButtonVariant] = "primary"
    DECLINE = "Close"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("left", "app.focus_previous"), Binding("right", "app.focus_next")]

    def __init__(self, subject: str, text: str, accept: str = "") -> None:
        super().__init__()
        self.subject, self.text, self.accept = subject, text, accept

    def compose(self) -> ComposeResult:
        with VerticalGroup(classes="dialog") as box:
            box.border_title = Content(one_line(self.subject))
            yield Static(plain(self.text))
            with HorizontalGroup(classes="buttons"):
                if self.accept:
                    yield Button(self.accept, variant=self.VARIANT, compact=True)
                yield Button(self.DECLINE, id="decline", compact=True, action="screen.close")

    def on_button_pressed(self) -> None:
        self.dismiss(True)


class Confirm(Offer):
    """Confirms an action that cannot be undone. Enter alone declines."""

    AUTO_FOCUS, VARIANT, DECLINE = "#decline", "error", "Keep"
