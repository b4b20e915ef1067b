"""A job's progress, stage by stage."""

from collections.abc import Sequence

from textual.content import Content
from textual.widget import Widget

from kvtui.messages import Progress, Stage
from kvtui.ui.phrases import MUTED, bar, lines, one_line, percent, progress_figures, spinner
from kvtui.ui.widgets.pace import Pace

TITLES: dict[Stage, str] = {
    "start": "Start the engine",
    "read": "Read the text",
    "download": "Download",
    "load": "Load the model",
    "prefill": "Prefill",
    "sketch": "Sketch the keys",
    "record": "tailM: record",
    "fit": "tailM: fit",
    "gate": "tailM: gate",
    "write": "tailM: write",
    "open": "Open the cache",
    "index": "Build the index",
    "score": "Score",
}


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
        # Parts of opening run early, which does not finish it.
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
