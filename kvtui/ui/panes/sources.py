"""The lines of the text that the answer has attended to most."""

from textual.content import Content
from textual.widget import Widget

from kvtui.messages import Answered, AnswerStarted, Closed, Done, Event, NewConversation, Ready, Tokens
from kvtui.ui.link import Link
from kvtui.ui.phrases import MUTED, keep_end, lines, one_line, percent
from kvtui.ui.widgets.pace import Pace


class SourcesPane(Widget):
    BORDER_TITLE = "Sources"

    def __init__(self, link: Link) -> None:
        super().__init__(classes="pane")
        self.link = link
        self.sources: list = []
        self.latest: list = []  # runs ahead of what is drawn
        self.answered = False
        self.pace = Pace(self, self.update)

    def on_mount(self) -> None:
        self.link.follow(self)

    def hear(self, event: Event) -> None:
        match event:
            case Closed() | Ready() | AnswerStarted() | Done(command=NewConversation(), outcome="ok"):
                self.latest, self.answered = [], False
            case Tokens():
                if self.link.live and self.latest != self.sources:
                    self.pace.request()
                return
            case Answered():
                self.answered = True
            case _:
                return
        self.update()

    def update(self) -> None:
        self.sources = self.latest
        self.refresh()

    def render(self) -> Content:
        if not self.sources:
            empty = "This answer has no picks to trace." if self.answered else "The lines an answer draws on."
            return Content.styled(empty, MUTED)
        width, height = self.size
        rows = []
        room = max(width - 6, 4) if width < 60 else 28
        places = [keep_end(f"{one_line(source.file)}:{source.line}", room) for source in self.sources]
        for source, place in zip(self.sources, places, strict=True):
            head = Content.assemble((f"{percent(source.share):>4} ", "bold $text-accent"), (place, "$text-primary"))
            text = Content(one_line(source.text).strip())
            rows += (
                [head, Content("     ") + text]
                if width < 60
                else [head + " " * (max(map(len, places)) - len(place) + 2) + text]
            )
        return lines(*rows[: height - height % 2 if width < 60 and height > 1 else height])
