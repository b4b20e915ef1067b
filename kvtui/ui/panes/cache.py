"""Where the cache sits, and what reads it."""

from textual.content import Content
from textual.widget import Widget

from kvtui.messages import Event, Status, Usage
from kvtui.ui.link import Link
from kvtui.ui.phrases import MUTED, lines, one_line, usage_bar
from kvtui.ui.specs import TAIL
from kvtui.units import NOT_MEASURED, format_bytes

LABEL = 7


class CachePane(Widget):
    BORDER_TITLE = "Cache"

    def __init__(self, link: Link) -> None:
        super().__init__(classes="pane")
        self.link = link

    def on_mount(self) -> None:
        self.link.follow(self)

    def hear(self, event: Event) -> None:
        if isinstance(event, Status):
            self.tooltip = Content(one_line(self.link.ready.folder)) if self.link.ready else None
            self.refresh(layout=True)

    def get_content_height(self, container: object, viewport: object, width: int) -> int:
        return len(self.rows(width))

    def render(self) -> Content:
        return lines(*self.rows(self.size.width))

    def rows(self, width: int) -> list[Content]:
        status, ready = self.link.status, self.link.ready
        if status is None or ready is None:
            return [row for name in ("device", "RAM", "disk", "tailM") for row in fact(name, NOT_MEASURED, width)]
        return [
            place("device", status.device, width),
            place("RAM", status.ram, width),
            place("disk", status.disk, width),
            *fact("tailM", tail_state(status), width),
            *fact("on", f"{ready.device}, {ready.dtype}", width),
            *fact("kernel", status.kernel, width),
            *fact("attn", status.attention, width),
        ]


def place(name: str, usage: Usage | None, width: int) -> Content:
    label = Content.styled(f"{name:<{LABEL}}", MUTED)
    if usage is None:
        return label + NOT_MEASURED
    size = f" {format_bytes(usage.used):>7}" + (f" of {format_bytes(usage.available):<7}" if width >= 34 else "")
    return label + usage_bar(usage, max(width - LABEL - len(size), 0)) + size


def fact(name: str, value: str, width: int) -> list[Content]:
    wrapped = Content(one_line(value)).wrap(max(width - LABEL, 4))
    return [Content.styled(f"{'' if index else name:<{LABEL}}", MUTED) + row for index, row in enumerate(wrapped)]


def tail_state(status: Status) -> str:
    if status.tail is None:
        return "not built (F4)"
    if not status.tail.gated:
        return "not gated (F4)"
    shares = [share for layer in status.tail.strength for share in layer]
    in_use = "" if TAIL in status.settings.retriever else ", not in use"
    return f"{sum(share > 0 for share in shares)}/{len(shares)} heads{in_use}"
