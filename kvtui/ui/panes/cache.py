"""The Cache pane: where the cache sits, what is streamed, and which files have changed since they were read."""

import threading
import time
from collections.abc import Callable, Iterable
from itertools import chain
from pathlib import Path

from msgspec.structs import asdict, astuple
from textual.content import Content
from textual.message import Message
from textual.widget import Widget

from kvtui.corpus.names import downloads_folder
from kvtui.corpus.text import ReadOptions
from kvtui.errors import Interrupted, KvtuiError
from kvtui.job import Job
from kvtui.messages import (
    BUILT_IN_DATASETS,
    AddedSource,
    Answered,
    AnswerStarted,
    Branch,
    Changes,
    Closed,
    Done,
    Event,
    FileSpan,
    NewConversation,
    Paging,
    Ready,
    Settings,
    Status,
    Tokens,
    Traffic,
    Usage,
)
from kvtui.ui.actions import key_of
from kvtui.ui.link import Link
from kvtui.ui.pacing import Pace
from kvtui.ui.phrases import MUTED, brief, flow, keep_end, lines, one_line, usage_bar
from kvtui.ui.specs import TAILM, stream_serves_full
from kvtui.units import NOT_MEASURED, format_bytes, format_duration

EVERY_S = 2.0
_SHARE_OF_TIME = 0.02  # a large folder is looked at less often
LABEL = 8
NAMED_CHANGES = 4
RESIDENT = Content.styled("▆", "$primary")  # short of the top, so that the legend below stays apart
STREAMED = Content.styled("░", "$text-accent")


class FilesChecked(Message):
    def __init__(self, poller: "FilePoller", found: Changes | str) -> None:
        super().__init__()
        self.poller, self.found = poller, found  # a string says why the files could not be listed


def can_change(settings: Settings, files: list[FileSpan]) -> bool:
    return settings.dataset not in BUILT_IN_DATASETS and any(file.digest for file in files)


class FilePoller:
    """Polls the text's and the added files for changes on its own thread, and pauses while the engine is `busy`."""

    def __init__(
        self,
        settings: Settings,
        ready: Ready,
        added: list[AddedSource],
        busy: Callable[[], bool],
        post: Callable[[FilesChecked], object],
    ) -> None:
        self._settings, self._opened, self._busy, self._post = settings, ready, busy, post
        self.added, self._stop = added, threading.Event()
        threading.Thread(target=self._poll, name="kvtui-files", daemon=True).start()

    def stop(self) -> None:
        self._stop.set()

    def _poll(self) -> None:
        from kvtui.corpus.changes import ChangeFinder  # the first window does not wait for its libraries
        from kvtui.kv.manifest import prefilled_ns

        finders = [(each.asked.paths, ChangeFinder(each.files)) for each in self.added]
        if can_change(self._settings, files := self._opened.files):
            finders.append((self._settings.dataset, ChangeFinder(files, prefilled_ns(Path(self._opened.folder)))))
        job, pause, options = Job(stop=self._stop), 0.0, ReadOptions.of(self._settings)
        downloads = downloads_folder(self._settings.cache_dir)
        before: Changes | str | None = None
        while not self._stop.wait(pause):
            started, found = time.monotonic(), before
            try:
                if not self._busy():
                    each = [astuple(finder.on_disk(paths, downloads, job, options)) for paths, finder in finders]
                    found = Changes(*(list(dict.fromkeys(chain(*names))) for names in zip(*each, strict=True)))
            except KvtuiError as error:
                found = str(error)
            except Interrupted:
                return
            if found is not None and found != before:
                self._post(FilesChecked(self, before := found))
            pause = min(max(EVERY_S, (time.monotonic() - started) / _SHARE_OF_TIME), 30 * EVERY_S)


class CachePane(Widget):
    BORDER_TITLE = "Cache of the text"

    def __init__(self, link: Link) -> None:
        super().__init__(classes="pane")
        self.link = link
        self.pace = Pace(self, self.update, link.rationed)
        self.traffic: Traffic | None = None
        self.latest: Traffic | None = None  # runs ahead of what is drawn
        self.measured_with: object = None
        self.poller: FilePoller | None = None
        self.changes: Changes | str | None = None

    def on_mount(self) -> None:
        self.link.follow(self)

    def on_unmount(self) -> None:
        self.forget_files()

    def forget_files(self) -> None:
        if self.poller:
            self.poller.stop()
        self.poller = self.changes = None

    def follow_files(self, settings: Settings) -> None:
        ready, replaying = self.link.ready, not self.link.rationed  # a recording's paths may be another machine's
        if self.poller and self.poller.added != self.link.added:
            self.forget_files()
        if self.poller is None and not replaying and ready and (self.link.added or can_change(settings, ready.files)):
            self.poller = FilePoller(settings, ready, self.link.added, lambda: self.link.answering, self.post_message)

    def on_files_checked(self, message: FilesChecked) -> None:
        if message.poller is self.poller:
            self.changes = message.found
            self.refresh(layout=True)

    def hear(self, event: Event) -> None:
        if isinstance(event, Closed | Ready):
            self.forget_files()
        match event:
            case Status(settings=settings):
                self.follow_files(settings)
                self.tooltip = Content(one_line(self.link.ready.folder)) if self.link.ready else None
                self.border_subtitle = "full does not fit, so it is streamed" if stream_serves_full(event) else ""
                # Traffic measured with other settings would be misleading.
                setup = (settings.retriever, settings.arena, settings.resident_tokens)
                if setup != self.measured_with:
                    self.measured_with, self.latest = setup, None
            case Branch() | Done(command=NewConversation(), outcome="ok") if self.link.status:
                self.follow_files(self.link.settings)
                self.latest = self.latest if isinstance(event, Branch) else None
            case Closed() | Ready() | AnswerStarted():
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
            return [
                row for name in ("RAM", "disk", "runs on", "search", "tailM") for row in fact(name, NOT_MEASURED, width)
            ]
        return [
            *change_rows(self.changes, width),
            *([place("GPU", status.device, width)] if status.device else ()),
            place("RAM", status.ram, width),
            place("disk", status.disk, width),
            *(labelled("weights", map(one_line, status.weights), width) if status.weights else ()),
            *(self.paging_rows(status.paging, width) if status.paging else ()),
            *fact("runs on", f"{ready.device}, {ready.dtype}, {status.attention}", width),
            *fact("search", status.kernel, width),
            *(fact("tailM", tail_state(status), width) if ready.has_text else ()),
        ]

    def paging_rows(self, paging: Paging, width: int) -> list[Content]:
        rows = labelled("pages", [page_map(paging, width - LABEL)], width)
        for name, parts in figures(paging, self.traffic).items():
            rows += labelled(name, parts, width) if name else flow(parts, width)
        return rows


def place(name: str, usage: Usage, width: int) -> Content:
    label = Content.styled(f"{name:<{LABEL}}", MUTED)
    size = f" {format_bytes(usage.used):>7}" + (f" of {format_bytes(usage.available):<7}" if width >= 34 else "")
    return label + usage_bar(usage, max(width - LABEL - len(size), 0)) + size


def fact(name: str, value: str, width: int) -> list[Content]:
    return labelled(name, [one_line(value)], width)


def labelled(name: str, parts: Iterable[Content | str], width: int) -> list[Content]:
    wrapped = flow(parts, max(width - LABEL, 4))
    return [Content.styled(f"{'' if index else name:<{LABEL}}", MUTED) + row for index, row in enumerate(wrapped)]


def change_rows(changes: Changes | str | None, width: int) -> list[Content]:
    """The files that changed since the prefill. They come first, since a short pane shows only its top."""
    if changes is None or changes == Changes():
        return []
    if isinstance(changes, str):
        return fact("files", f"not checked: {changes}", width)
    files = [(kind, name) for kind, names in asdict(changes).items() for name in names]
    rows = [
        Content.styled(f"{kind:<{LABEL}}", "$text-warning") + keep_end(one_line(name), width - LABEL)
        for kind, name in files[:NAMED_CHANGES]
    ]
    more = [f"{len(files) - NAMED_CHANGES:,} more"] if len(files) > NAMED_CHANGES else []
    more += ["the reader has improved"] if changes.reread else []
    return rows + flow([Content.styled(part, MUTED) for part in (*more, f"{key_of('update')} reads them again")], width)


def tail_state(status: Status) -> str:
    if not (status.tail and status.tail.gated):
        return f"{'untested' if status.tail else 'no'} fitted correction ({key_of('tailm')})"
    shares = [share for layer in status.tail.strength for share in layer]
    in_use = TAILM in status.settings.retriever
    return (
        f"corrects {sum(share > 0 for share in shares)} of {len(shares)} heads" if in_use else "fitted, but not in use"
    )


def page_map(paging: Paging, width: int) -> Content:
    """The context from left to right, then its number of pages."""
    resident, streamed = (
        -(-tokens // max(paging.page_tokens, 1)) for tokens in (paging.resident_tokens, paging.streamed_tokens)
    )
    count = f" {resident + streamed:,}"
    cells = max(width - len(count), 2)
    # Each kind keeps a cell, so that one page among thousands still shows.
    filled = min(max(round(cells * resident / max(resident + streamed, 1)), resident > 0), cells - (streamed > 0))
    return Content("").join([*[RESIDENT] * filled, *[STREAMED] * (cells - filled), Content(count)])


def wait(seconds: float | None) -> str:
    if seconds is None or seconds >= 1:
        return format_duration(seconds)
    return f"{seconds * 1000:.{1 if seconds < 0.1 else 0}f} ms"


def figures(paging: Paging, traffic: Traffic | None) -> dict[str, list[Content | str]]:
    """The streaming figures by label, each split into parts that a line may break between."""
    resident = RESIDENT + f" {brief(paging.resident_tokens)} resident"
    arena: list[Content | str] = [
        format_bytes(paging.arena_bytes),
        f"{format_bytes(paging.resident_bytes)} resident",
        f"{format_bytes(paging.ring_bytes)} buffer",
        f"{format_bytes(paging.live_bytes)} chat",
    ]
    if not paging.streamed_tokens:
        return {"tokens": [resident], "memory": arena, "": ["nothing is streamed"]}
    copied = bus = stall = stall_in_all = NOT_MEASURED
    if traffic and traffic.passes:
        copied = f"{format_bytes(traffic.streamed_bytes / traffic.passes)}/token"
        stall, stall_in_all = f"{wait(traffic.stall_s / traffic.passes)}/token", f"{wait(traffic.stall_s)} in all"
    if traffic and traffic.copy_s > 0:
        bus = f"{format_bytes(traffic.streamed_bytes / traffic.copy_s)}/s"
    return {
        "tokens": [resident, STREAMED + f" {brief(paging.streamed_tokens)} streamed"],
        "memory": arena,
        "speed": [bus, f"from {one_line(paging.source)}"],
        "copied": [copied],
        "waited": [stall] if stall == NOT_MEASURED else [stall, stall_in_all],
    }
