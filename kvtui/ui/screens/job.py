"""The base of the screens that run one engine command at a time: its progress by stage, and Esc to cancel it."""

from collections.abc import Sequence
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.containers import HorizontalGroup, VerticalGroup
from textual.content import Content
from textual.widget import Widget
from textual.widgets import Button, Static

from kvtui.messages import Command, Done, Event, Progress, Stage
from kvtui.ui.link import Link
from kvtui.ui.pacing import Pace
from kvtui.ui.phrases import MUTED, bar, lines, one_line, percent, progress_figures, spinner
from kvtui.ui.textual_internals import FrugalScreen
from kvtui.ui.widgets.fields import Outcome
from kvtui.ui.widgets.key_bar import Key, KeyBar, key_for

TITLES: dict[Stage, str] = {
    "start": "Start the engine",
    "read": "Read the text",
    "download": "Download",
    "load": "Load the model",
    "prefill": "Prefill",
    "sketch": "Sketch the cache",
    "record": "tailM: record",
    "fit": "tailM: fit",
    "gate": "tailM: gate",
    "write": "tailM: write",
    "open": "Open the cache",
    "index": "Build the index",
    "score": "Score",
}


def heading(name: str, purpose: str) -> Content:
    return Content.assemble(("kvtui  ", "bold $text-accent"), (name, "bold"), (f"  {one_line(purpose)}", MUTED))


class Stages(Widget):
    def __init__(self) -> None:
        super().__init__(classes="pane")
        self.pace = Pace(self, self.refresh)
        self.plan: list[Stage] = []
        self.seen: list[Stage] = []
        self.current: Progress | None = None

    def on_mount(self) -> None:
        self.auto_refresh = 0.4

    def begin(self, title: str, plan: Sequence[Stage]) -> None:
        self.border_title = Content(one_line(title))
        self.plan, self.seen, self.current = list(plan), [], None
        self.refresh(layout=True)

    def advance(self, progress: Progress) -> None:
        moved_on = self.current is None or self.current.stage != progress.stage
        self.current = progress
        if progress.stage not in self.seen:
            self.seen.append(progress.stage)
        if moved_on:
            self.refresh(layout=True)
        else:
            self.pace.request()

    def render(self) -> Content:
        current = self.current
        # A stage that was passed over had nothing to do, such as the download of a model already here.
        reached = self.plan.index(current.stage) if current and current.stage in self.plan else -1
        # Some of the "open" stage runs early, which must not mark it as finished.
        ahead = [stage for stage in self.plan[reached + 1 :] if stage not in self.seen or stage == "open"]
        rows = [
            Content.assemble(("✓ ", "$text-success"), TITLES[stage])
            for stage in self.seen
            if current and stage != current.stage and stage not in ahead
        ]
        rows += self.describe(current) if current else [Content(f"{spinner(self.app)} Waiting for the engine")]
        rows += [Content.styled(f"○ {TITLES[stage]}", MUTED) for stage in ahead]
        return lines(*rows)

    def describe(self, progress: Progress) -> list[Content]:
        title = Content.assemble(
            (f"{spinner(self.app)} {TITLES[progress.stage]}", "bold $text-accent"),
            (f"  {one_line(progress.label)}", MUTED),
        )
        share = progress.done / progress.total if progress.total else None
        width = max(8, min(48, self.size.width - 50))
        gauge = Content.assemble("  ", bar(share or 0, width, "$accent"), f" {percent(share):>4}  ")
        return [title, gauge + one_line(progress_figures(progress))]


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
        self.outcome = Outcome()
        self.on_resize()

    def tell(self, text: str, kind: str = "notice") -> None:
        self.outcome.tell(text, kind)

    def on_resize(self) -> None:
        self.set_class(self.app.size.height >= 32, "-tall")

    def heading(self, name: str, purpose: str) -> Static:
        return Static(heading(name, purpose), classes="title")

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
        """Called when the job has ended, after any error has been shown."""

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
