"""The top line: what is open, and how it runs."""

from textual.content import Content
from textual.widget import Widget

from kvtui.messages import Answered, AnswerStarted, Closed, Done, Event, Ready, Status, Tokens
from kvtui.ui.link import Link
from kvtui.ui.phrases import MUTED, one_line, short, speed
from kvtui.ui.specs import has_beam, stream_serves_full
from kvtui.ui.widgets.pace import Pace
from kvtui.units import counted


class TitleLine(Widget):
    def __init__(self, link: Link) -> None:
        super().__init__(classes="title")
        self.link = link
        self.pace = Pace(self, self.refresh, link.rationed)
        self.tokens_per_s: float | None = None

    def on_mount(self) -> None:
        self.link.follow(self)

    def hear(self, event: Event) -> None:
        match event:
            case Closed() | Ready() | AnswerStarted():
                self.tokens_per_s = None
            case Tokens() if self.link.live:
                self.tokens_per_s = event.tokens_per_s
                self.pace.request()
                return
            case Answered():
                self.tokens_per_s = event.tokens_per_s
            case Status() | Done():
                pass
            case _:
                return
        self.refresh()

    def render(self) -> Content:
        ready, settings = self.link.ready, self.link.settings
        what = short((ready or settings).model) + " · " + short((ready or settings).dataset)
        what = what if ready or self.link.opening else "no text is open"
        size = f" · {counted(ready.context_tokens, 'token')}" if ready else ""
        left = Content.assemble(("kvtui  ", "bold $text-accent"), what, (size, MUTED))
        right = Content.assemble(
            (f"  {one_line(settings.retriever)}", "bold"),
            (" (served by stream)" * stream_serves_full(self.link.status), "$text-warning"),
            (f" n={settings.n_retrieved}{f' ef={settings.hnsw_ef}' * has_beam(settings.retriever)} · ", MUTED),
            speed(self.tokens_per_s),
        )
        room = max(self.size.width - right.cell_length, 6)
        if left.cell_length > room:
            left = left[: len(left) - len(size)] + (f" · {ready.context_tokens:,}" if ready else "")
        return left.truncate(room, ellipsis=True, pad=True) + right
