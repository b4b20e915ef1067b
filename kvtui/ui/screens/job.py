"""What the prefill, index, tailM and compare screens share: one command at a time, its progress, and Esc."""

from collections.abc import Sequence
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.containers import HorizontalGroup, VerticalGroup
from textual.content import Content
from textual.widgets import Button, Static

from kvtui.messages import Command, Done, Event, Progress, Stage
from kvtui.ui.link import Link
from kvtui.ui.phrases import MUTED, plain
from kvtui.ui.screens.frugal import FrugalScreen
from kvtui.ui.widgets.key_bar import Key, KeyBar, key_for
from kvtui.ui.widgets.stages import Stages


class JobScreen(FrugalScreen):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "back")]

    def __init__(self, link: Link) -> None:
        super().__init__()
        self.link = link
        self.job: Command | None = None
        self.stopping = False
        self.leaving = False
        self.answer: bool | None = None  # what the screen is dismissed with
        self.stages = Stages()
        self.outcome = Static(id="outcome")
        self.outcome.display = False
        self.on_resize()

    def on_resize(self) -> None:
        self.set_class(self.app.size.height >= 32, "-tall")

    def heading(self, name: str, purpose: str) -> Static:
        title = Content.assemble(("kvtui  ", "bold $text-accent"), (name, "bold"), (f"  {purpose}", MUTED))
        return Static(title, classes="title")

    def progress_panel(self) -> VerticalGroup:
        cancel = Button("Cancel", id="cancel", compact=True, action="screen.back")
        return VerticalGroup(self.stages, HorizontalGroup(cancel, classes="buttons"), id="progress")

    def key_bar(self, *keys: Key) -> KeyBar:
        return KeyBar(*keys, ("Esc", "Cancel or close", "screen.back"), key_for("help"))

    def on_mount(self) -> None:
        self.link.follow(self)

    def begin(self, job: Command, title: str, plan: Sequence[Stage]) -> None:
        self.job, self.stopping = job, False
        self.tell("")
        self.stages.begin(title, plan)
        if self.link.machine is None and self.link.progress:
            self.stages.advance(self.link.progress)
        self.add_class("-working")
        self.set_focus(None)  # a second Enter must not land on Cancel
        self.link.send(job, self)

    def hear(self, event: Event) -> None:
        if isinstance(event, Progress) and self.job and (event.stage == "start" or self.link.is_running(self.job)):
            self.stages.advance(event)

    def finished(self, done: Done) -> None:
        if done.command is self.job:
            self.job = None
            self.remove_class("-working")
            if done.outcome == "ok":
                self.tell("")
            elif done.outcome == "failed":
                self.tell(done.error, "error")
            else:
                self.tell("Stopped.", "warning")
            self.ended(done)

    def ended(self, done: Done) -> None:
        """The job is over, and its error, if any, is on screen."""

    def tell(self, text: str, kind: str = "notice") -> None:
        self.outcome.update(plain(("✗ " if kind == "error" else "") + text))
        self.outcome.set_classes(kind)
        self.outcome.display = bool(text)

    def action_back(self) -> None:
        """Loading weights cannot be cut short, so a second Esc leaves without waiting."""
        if self.job and not self.stopping:
            self.stopping = True
            self.tell("Stopping. Esc again leaves this screen.", "warning")
            self.link.stop()
        else:
            self.leave()

    def leave(self, answer: bool | None = None) -> None:
        self.leaving, self.answer = True, answer
        self.on_screen_resume()

    def on_screen_resume(self) -> None:
        # The help may lie on top when the job ends.
        if self.leaving and self.app.screen is self:
            self.dismiss(self.answer)
