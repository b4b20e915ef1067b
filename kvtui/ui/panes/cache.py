"""Where the cache sits, and what reads it."""

from collections.abc import Iterable

from msgspec.structs import asdict
from textual.content import Content
from textual.widget import Widget

from kvtui.messages import (
    Answered,
    AnswerStarted,
    Changes,
    Closed,
    Done,
    Event,
    NewConversation,
    Paging,
    Ready,
    Settings,
    Status,
    Tokens,
    Traffic,
    Usage,
)
from kvtui.ui.link import Link
from kvtui.ui.panes.file_watch import FileWatch, Looked, can_change
from kvtui.ui.panes.paging import figures, page_map
from kvtui.ui.phrases import MUTED, flow, keep_end, lines, one_line, usage_bar
from kvtui.ui.specs import TAIL, stream_serves_full
from kvtui.ui.widgets.pace import Pace
from kvtui.units import NOT_MEASURED, format_bytes

LABEL = 7
NAMED_CHANGES = 4


class CachePane(Widget):
    BORDER_TITLE = "Cache"

    def __init__(self, link: Link) -> None:
        super().__init__(classes="pane")
        self.link = link
        self.pace = Pace(self, self.update, link.rationed)
        self.traffic: Traffic | None = None
        self.latest: Traffic | None = None  # runs ahead of what is drawn
        self.measured_with: object = None
        self.file_watch: FileWatch | None = None
        self.changes: Changes | str | None = None

    def on_mount(self) -> None:
        self.link.follow(self)

    def on_unmount(self) -> None:
        self.forget_files()

    def forget_files(self) -> None:
        if self.file_watch:
            self.file_watch.stop()
        self.file_watch = self.changes = None

    def follow_files(self, settings: Settings) -> None:
        ready, replaying = self.link.ready, not self.link.rationed  # a recording's paths may be another machine's
        if self.file_watch is None and not replaying and ready and can_change(settings, ready.files):
            self.file_watch = FileWatch(settings, ready.files, lambda: self.link.answering, self.post_message)

    def on_looked(self, looked: Looked) -> None:
        if looked.watch is self.file_watch:
            self.changes = looked.found
            self.refresh(layout=True)

    def hear(self, event: Event) -> None:
        if isinstance(event, Closed | Ready):
            self.forget_files()
        match event:
            case Status(settings=settings):
                self.follow_files(settings)
                self.tooltip = Content(one_line(self.link.ready.folder)) if self.link.ready else None
                self.border_subtitle = "stream serves full" if stream_serves_full(event) else ""
                # Another arena's figures would pass for this one's.
                setup = (settings.retriever, settings.arena, settings.resident_tokens)
                if setup != self.measured_with:
                    self.measured_with, self.latest = setup, None
            case Closed() | Ready() | AnswerStarted() | Done(command=NewConversation(), outcome="ok"):
                self.latest = None
            case Tokens(traffic=Traffic()):
                self.latest = event.traffic
                if self.link.live:
                    self.pace.request()
                return
            case Answered():
                pass
            case _:
                return
        self.traffic = self.latest
        self.refresh(layout=True)

    def update(self) -> None:
        self.traffic = self.latest
        # Laying the screen out costs more than drawing the pane, and is needed only for another height.
        fitted = bool(self.size) and self.styles.is_auto_height
        self.refresh(layout=fitted and len(self.rows(self.size.width)) != self.size.height)

    def get_content_height(self, container: object, viewport: object, width: int) -> int:
        return len(self.rows(width))

    def render(self) -> Content:
        return lines(*self.rows(self.size.width))

    def rows(self, width: int) -> list[Content]:
        status, ready = self.link.status, self.link.ready
        if status is None or ready is None:
            return [row for name in ("device", "RAM", "disk", "tailM") for row in fact(name, NOT_MEASURED, width)]
        return [
            *change_rows(self.changes, width),
            place("device", status.device, width),
            place("RAM", status.ram, width),
            place("disk", status.disk, width),
            *(self.paging_rows(status.paging, width) if status.paging else ()),
            *fact("tailM", tail_state(status), width),
            *fact("on", f"{ready.device}, {ready.dtype}", width),
            *fact("kernel", status.kernel, width),
            *fact("attn", status.attention, width),
        ]

    def paging_rows(self, paging: Paging, width: int) -> list[Content]:
        rows = labelled("pages", [page_map(paging, width - LABEL)], width)
        for name, parts in figures(paging, self.traffic).items():
            rows += labelled(name, parts, width) if name else flow(parts, width)
        return rows


def place(name: str, usage: Usage | None, width: int) -> Content:
    label = Content.styled(f"{name:<{LABEL}}", MUTED)
    if usage is None:
        return label + NOT_MEASURED
    size = f" {format_bytes(usage.used):>7}" + (f" of {format_bytes(usage.available):<7}" if width >= 34 else "")
    return label + usage_bar(usage, max(width - LABEL - len(size), 0)) + size


def fact(name: str, value: str, width: int) -> list[Content]:
    return labelled(name, [one_line(value)], width)


def labelled(name: str, parts: Iterable[Content | str], width: int) -> list[Content]:
    wrapped = flow(parts, max(width - LABEL, 4))
    return [Content.styled(f"{'' if index else name:<{LABEL}}", MUTED) + row for index, row in enumerate(wrapped)]


def change_rows(changes: Changes | str | None, width: int) -> list[Content]:
    """None while the files are as they were. They come first, since a low pane shows only its top."""
    if changes is None or changes == Changes():
        return []
    if isinstance(changes, str):
        return fact("files", f"not checked: {changes}", width)
    files = [(kind, name) for kind, names in asdict(changes).items() for name in names]
    rows = [
        Content.styled(f"{kind:<{LABEL + 1}}", "$text-warning") + keep_end(one_line(name), width - LABEL - 1)
        for kind, name in files[:NAMED_CHANGES]
    ]
    more = [f"{len(files) - NAMED_CHANGES:,} more"] if len(files) > NAMED_CHANGES else []
    return rows + flow([Content.styled(part, MUTED) for part in (*more, "Ctrl+O prefills again")], width)


def tail_state(status: Status) -> str:
    if status.tail is None:
        return "not built (F4)"
    if not status.tail.gated:
        return "not gated (F4)"
    shares = [share for layer in status.tail.strength for share in layer]
    in_use = "" if TAIL in status.settings.retriever else ", not in use"
    return f"{sum(share > 0 for share in shares)}/{len(shares)} heads{in_use}"
