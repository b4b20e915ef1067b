"""The retrievers: which runs, which could, and why the others cannot."""

from textual import events
from textual.content import Content
from textual.widgets import OptionList

from kvtui.messages import Closed, Event, RetrieverChoice, Status
from kvtui.ui.actions import key_of
from kvtui.ui.link import Link
from kvtui.ui.phrases import MUTED, lines, one_line

FOLDED = 2  # lines


class RetrieverPane(OptionList):
    """Lists the retrievers. On a short screen it shows only the running one until it gets the focus."""

    BORDER_TITLE = "Retriever of keys"

    def __init__(self, link: Link) -> None:
        super().__init__(classes="pane")
        self.link = link
        self.choices: list[RetrieverChoice] = []
        self.running = ""

    def on_mount(self) -> None:
        self.link.follow(self)

    def hear(self, event: Event) -> None:
        if isinstance(event, Status):
            running = event.settings.retriever
            listed = any(choice.spec == running for choice in event.choices)
            choices = event.choices if listed else [*event.choices, RetrieverChoice(running, "")]
            if (choices, running) != (self.choices, self.running):  # every answer ends with a status
                self.choices, self.running = choices, running
                self.list_choices()
                self.highlight_running()
        elif isinstance(event, Closed):
            self.choices = []
            self.list_choices()

    @property
    def folded(self) -> bool:
        return self.size.height <= FOLDED and not self.has_focus

    def on_resize(self) -> None:
        self.list_choices()

    def watch_has_focus(self, focused: bool) -> None:
        super().watch_has_focus(focused)
        self.list_choices()
        self.highlight_running()

    def focus_on_click(self) -> bool:
        return not self.folded  # it would unfold under the pointer, and the click would choose at random

    def on_click(self, event: events.Click) -> None:
        if self.folded:
            event.prevent_default()
            self.focus()

    def highlight_running(self) -> None:
        specs = [choice.spec for choice in self.choices]
        self.highlighted = specs.index(self.running) if specs and not self.folded else None

    def list_choices(self) -> None:
        highlighted, others = self.highlighted, len(self.choices) - 1
        self.border_subtitle = f"{key_of('next')} or a click: {others} more" if self.folded and others > 0 else ""
        if self.folded:
            self.set_options(self.in_brief(choice) for choice in self.choices if choice.spec == self.running)
            return
        # Notes are dropped, the least useful first, so that every retriever stays in sight.
        blocked = {choice.spec for choice in self.choices if choice.obstacle}
        every = {choice.spec for choice in self.choices}
        for noted in (every, {*blocked, self.link.settings.retriever}, blocked, set()):
            options = [self.describe(choice, choice.spec in noted) for choice in self.choices]
            if sum(option.plain.count("\n") + 1 for option in options) <= self.size.height:
                break
        self.set_options(options)
        self.highlighted = highlighted
        if highlighted is None:
            self.highlight_running()

    def in_brief(self, choice: RetrieverChoice) -> Content:
        rows = (self.describe(choice, noted=False) + Content.styled(f" {one_line(choice.summary)}", MUTED)).wrap(
            width := max(self.size.width, 8)
        )
        return lines(rows[0], Content(" ").join(rows[1:]).truncate(width, ellipsis=True))

    def describe(self, choice: RetrieverChoice, noted: bool) -> Content:
        spec = one_line(choice.spec)
        if choice.spec == self.link.settings.retriever:
            name = Content.styled(f"● {spec}", "bold $text-accent")
        else:
            name = Content.styled(f"○ {spec}", MUTED if choice.obstacle else "")
        gap = self.size.width - name.cell_length - len(choice.obstacle)
        if choice.obstacle and gap > 0:
            return name + " " * gap + Content.styled(one_line(choice.obstacle), MUTED)
        if not noted:
            return name + Content.styled(" !" if choice.obstacle else "", "$text-warning")
        note = Content(one_line(choice.obstacle or choice.summary)).wrap(max(self.size.width - 3, 8))
        style = "$text-warning" if choice.obstacle else MUTED
        return lines(name, *(Content.styled(f"  {row.plain}", style) for row in note if row.plain))
