"""What the inspector's panes share: they draw its view, or say why there is none."""

from typing import ClassVar

from textual.content import Content

from kvtui.ui.colours import Ramp, ramp_for
from kvtui.ui.inspector.state import Inspector, View
from kvtui.ui.phrases import one_line
from kvtui.ui.widgets.key_bar import Key
from kvtui.ui.widgets.picture import Line, Picture, remark

UNWATCHED = "The inspector was off for this answer. /watch turns it on."


class Inspecting(Picture):
    PURPOSE = ""  # shown until there is an answer
    WITHOUT_TEXT = ""  # shown in a chat without a text until it has a context, by the panes that need one
    KEYS: ClassVar[list[Key]] = []  # for the key bar, while it has the focus

    def __init__(self, inspector: Inspector) -> None:
        super().__init__(classes="pane")
        self.inspector = inspector
        self._frame = Content(self.BORDER_TITLE), Content("")
        self._drawn_subject: object = None

    def on_mount(self) -> None:
        self.inspector.listeners.append(self.hear)
        self.app.theme_changed_signal.subscribe(self, lambda _: self.update())

    @property
    def subject(self) -> object:
        """All that the pane's picture depends on."""
        return self.inspector.view, self.inspector.trouble, self.inspector.ready

    def hear(self) -> None:
        if (subject := self.subject) != self._drawn_subject:
            self._drawn_subject = subject
            self.update()

    @property
    def view(self) -> View | None:
        view = self.inspector.view
        return view if view and view.digest.watched and not self.is_all_live else None

    @property
    def is_all_live(self) -> bool:
        """Whether the answer had neither a text nor earlier turns in its context."""
        view, ready = self.inspector.view, self.inspector.ready
        return bool(self.WITHOUT_TEXT and ready and not ready.has_text and not (view and view.turn.chat))

    @property
    def scope_name(self) -> str:
        view, ready = self.view, self.inspector.ready
        return view.digest.scope.name(ready.layers) if view and ready else ""

    def update(self) -> None:
        view = self.view
        title, foot = self.frame(view, ramp_for(self.app)) if view else (self.BORDER_TITLE, Content(""))
        if title != self._frame[0].plain or not foot.is_same(self._frame[1]):
            self.border_title, self.border_subtitle = self._frame = Content(title), foot
        self.redraw()

    def frame(self, view: View, ramp: Ramp) -> tuple[str, Content]:
        """The border's title and subtitle."""
        raise NotImplementedError

    def paint(self, view: View, ramp: Ramp, width: int, height: int) -> list[Line]:
        raise NotImplementedError

    def draw(self, ramp: Ramp, width: int, height: int) -> list[Line]:
        if view := self.view:
            return self.paint(view, ramp, width, height)
        reason = UNWATCHED if self.inspector.view else self.inspector.trouble or self.PURPOSE
        if self.is_all_live and not self.inspector.trouble:
            reason = self.WITHOUT_TEXT
        return remark(one_line(reason), width, height)
