"""One line above the prompt that says what the engine is busy with."""

from textual.content import Content
from textual.widget import Widget

from kvtui.messages import AnswerStarted, Ask, Done, Estimate, Event, Examine, Open, Tokens
from kvtui.ui.link import Link
from kvtui.ui.phrases import MUTED, bar, one_line, progress_figures, spinner
from kvtui.ui.widgets.pace import Pace
from kvtui.units import counted

DOING: dict[type, str] = {Open: "Opening the cache", Examine: "Running exact attention"}


class Activity(Widget):
    def __init__(self, link: Link) -> None:
        super().__init__()
        self.link = link
        self.pace = Pace(self, self.refresh)
        self.tokens = 0
        self.stopping = False

    def on_mount(self) -> None:
        self.link.follow(self)
        self.set_interval(0.4, self.tick)

    def tick(self) -> None:
        if self.link.switching or (self.link.jobs and not self.tokens):
            self.refresh()

    def hear(self, event: Event) -> None:
        if isinstance(event, Tokens):
            self.tokens += len(event.steps)
            self.pace.request()
            return
        if isinstance(event, AnswerStarted) or not self.link.answering:
            self.tokens = 0
        if isinstance(event, Done) and not self.link.jobs:
            self.stopping = False
        self.refresh()

    def render(self) -> Content:
        jobs = [job for job in self.link.jobs if not isinstance(job, Estimate)]
        progress = self.link.progress
        if not (jobs or self.link.switching):
            return Content("")
        line = Content.styled(f"{spinner(self.app)} ", "$text-accent")
        if self.stopping:
            return line + "Stopping"
        if not self.link.switching and isinstance(jobs[0], Ask) and (self.tokens or not progress):
            line += f"Answering · {counted(self.tokens, 'token')}" if self.tokens else "Reading the question"
        elif progress:
            line += one_line(progress.label)
            if progress.total:
                line += Content(" ") + bar(progress.done / progress.total, 8, "$accent")
            line += Content.styled(f" {one_line(progress_figures(progress))}".rstrip(), MUTED)
        else:
            line += DOING.get(type(jobs[0]), "Working")
        return line + Content.styled(" · Esc stops", MUTED)
