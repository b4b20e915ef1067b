"""Every saved cache: open one, or delete one."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import ClassVar

from msgspec.structs import replace
from textual import on
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.content import Content
from textual.widgets import OptionList, Static

from kvtui.chat.tree import Place
from kvtui.corpus.names import cache_root
from kvtui.errors import KvtuiError
from kvtui.kv.catalogue import Listed, delete_cache, list_caches
from kvtui.kv.stdin import remove_unused
from kvtui.messages import Close, Done, Open, Settings
from kvtui.ui.actions import key_of
from kvtui.ui.link import Link
from kvtui.ui.phrases import MUTED, lines, one_line, short
from kvtui.ui.screens.dialog import Confirm
from kvtui.ui.screens.job import JobScreen
from kvtui.ui.widgets.key_bar import key_for
from kvtui.units import NOT_MEASURED, counted, format_bytes

_HEADINGS = ("Text", "Model", "Tokens", "Size", "Last use", "")
_NAMES = 2  # the first columns are flush left, and give way where room is short


def ago(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{seconds // length:.0f} {unit} ago"
    return "just now"


def discard(folder: Path, cache_dir: Path) -> None:
    """A cache, and the copy of its text if that came from stdin."""
    delete_cache(folder)
    remove_unused(cache_dir)


def table(rows: list[list[Content]], width: int) -> list[Content]:
    widths = [max(cell.cell_length for cell in column) for column in zip(*rows, strict=True)]
    spare = width - sum(widths) - (len(widths) - 1)
    gap = " " * min(max(1 + spare // (len(widths) - 1), 1), 4)
    for _ in range(-spare):
        longer = widths.index(max(widths[:_NAMES]))
        widths[longer] = max(widths[longer] - 1, 5)

    def fitted(cell: Content, column: int) -> Content:
        flush_right = _NAMES <= column < len(widths) - 1
        padded = cell.pad_left(widths[column] - cell.cell_length) if flush_right else cell
        return padded.truncate(widths[column], ellipsis=True, pad=True)

    return [Content(gap).join(fitted(cell, column) for column, cell in enumerate(row)) for row in rows]


def details(cache: Listed) -> Content:
    rows = {}
    if origin := cache.origin:
        rows["text"] = origin.dataset.replace("\n", ", ")
        rows["model"] = ", ".join(filter(None, (origin.model, origin.dtype, origin.weights)))
        rows["system"] = origin.system or ""
    if cache.served:
        rows["holds"] = "the prompts and answers that `kvtui serve` has stored, of every model"
    if cache.prefilled:
        rows["read"] = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(cache.prefilled))
        rows["read"] += "; a newer cache has the files as they were later" * cache.superseded
    rows["folder"] = str(cache.folder)
    if cache.own_size < cache.size:
        rows["shared"] = f"{format_bytes(cache.size - cache.own_size)} of it, with caches that begin alike"
    return lines(*(Content.assemble((f"{name:<8}", MUTED), one_line(text)) for name, text in rows.items() if text))


def names(caches: list[Listed]) -> dict[Path, str]:
    """Those that share a name and a model get the folder of their text, or else the start of their fingerprint."""

    def with_parent(cache: Listed) -> str:
        parent = PurePath(cache.origin.dataset.split("\n")[0]).parent.name if cache.origin else ""
        return f"{parent}/{cache.text}" if parent else cache.text

    alike = Counter((cache.text, cache.model) for cache in caches)
    still_alike = Counter((with_parent(cache), cache.model) for cache in caches)

    def name(cache: Listed) -> str:
        if alike[cache.text, cache.model] == 1:
            return cache.text
        is_enough = still_alike[with_parent(cache), cache.model] == 1
        return with_parent(cache) if is_enough else f"{cache.folder.name[:6]} {cache.text}"

    return {cache.folder: name(cache) for cache in caches}


class CacheList(Vertical):
    BORDER_TITLE = "Looking for caches…"

    def __init__(self) -> None:
        super().__init__(classes="pane form table")
        self.caches: list[Listed] = []
        self.names: dict[Path, str] = {}
        self.open_folder: Path | None = None
        self.header, self.options = Static(classes="notice"), OptionList(compact=True)

    def compose(self) -> ComposeResult:
        yield self.header
        yield self.options

    @property
    def chosen(self) -> Listed | None:
        return None if self.options.highlighted is None else self.caches[self.options.highlighted]

    def show(self, caches: list[Listed], open_folder: Path | None) -> None:
        self.caches, self.names, self.open_folder = caches, names(caches), open_folder
        self.border_title = counted(len(caches), "cache")
        self.on_resize()

    def on_resize(self) -> None:
        highlighted = self.options.highlighted or 0
        header, *rows = table([list(map(Content, _HEADINGS)), *map(self.cells, self.caches)], self.size.width - 1)
        self.header.update(header)
        self.options.set_options(rows)
        self.options.highlighted = min(highlighted, len(self.caches) - 1) if self.caches else None

    def cells(self, cache: Listed) -> list[Content]:
        if cache.folder == self.open_folder:
            state = Content.styled("● open", "bold $text-accent")
        elif cache.condition == "ready":
            state = Content.styled("in use" if cache.in_use else "superseded" * cache.superseded, MUTED)
        else:
            state = Content.styled(cache.condition, "$text-error" if cache.fault else "$text-warning")
        weights = f" {cache.origin.weights}" if cache.origin and cache.origin.weights else ""
        tokens = NOT_MEASURED if cache.tokens is None else f"{cache.tokens:,}"
        figures = tokens, format_bytes(cache.size), ago(time.time() - cache.last_used)
        return [
            *map(Content, (one_line(self.names[cache.folder]), one_line(short(cache.model) + weights), *figures)),
            state,
        ]


class CachesScreen(JobScreen):
    AUTO_FOCUS = "CacheList OptionList"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("delete,d", "delete")]

    def __init__(self, link: Link, prefill: Callable[[Settings], None], offered: Path | None = None) -> None:
        """The cursor starts on the cache that was `offered` for deletion."""
        super().__init__(link)
        self.prefill, self.offered = prefill, offered
        self.cache_dir = cache_root(link.wanted.cache_dir)
        self.list, self.details = CacheList(), Static(id="details", classes="pane form")
        self.to_delete: Listed | None = None  # to be deleted once the engine has let go of it

    def compose(self) -> ComposeResult:
        yield self.heading("Caches", "The texts that have been read, the last used first")
        with Vertical(classes="page"):
            yield self.list
            yield self.details
            yield self.progress_panel()
            yield self.outcome
        yield self.key_bar(("Enter", "Open", "focused.select"), ("D", "Delete", "screen.delete"), key_for("prefill"))

    def on_mount(self) -> None:
        self.run_worker(self.look())

    async def look(self) -> None:
        try:
            caches = await asyncio.to_thread(list_caches, self.cache_dir)
        except OSError as error:
            self.tell(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.", "error")
            return
        self.list.show(caches, Path(self.link.ready.folder) if self.link.ready else None)
        if self.offered in (folders := [cache.folder for cache in caches]):
            self.list.options.highlighted = folders.index(self.offered)
        self.list.border_subtitle = Content(one_line(str(self.cache_dir)))
        self.describe()

    @on(OptionList.OptionHighlighted)
    def describe(self) -> None:
        cache = self.list.chosen
        self.details.update(
            details(cache) if cache else f"Nothing has been read yet. {key_of('prefill')} prefills a text."
        )

    @on(OptionList.OptionSelected)
    def open(self) -> None:
        if self.job or not (cache := self.list.chosen):
            return
        if cache.folder == self.list.open_folder:
            self.leave()
        elif cache.served:
            self.tell("Only `kvtui serve` uses the served prompts. Press D to delete them.")
        elif cache.origin is None or cache.condition == "damaged":
            self.tell(cache.fault or "Nothing says what this unfinished cache was for. Press D to delete it.", "error")
        else:
            # The preferred retriever: the running one may be a fallback for this cache only.
            settings = Place(str(cache.folder), cache.origin).applied_to(self.link.wanted)
            settings = replace(settings, retriever=self.link.preferred, saved=None)
            if cache.condition == "unfinished":
                self.prefill(settings)
                return
            self.link.stop()
            job = Open(replace(settings, saved=str(cache.folder)))
            self.begin(job, f"{cache.model} · {cache.text}", ["read", "load", "open"])

    def action_delete(self) -> None:
        if self.job or not (cache := self.list.chosen):
            return
        is_open = cache.folder == self.list.open_folder
        text = f"This frees {format_bytes(cache.own_size)}. "
        if cache.served:
            text += "The server will prefill each prompt again when it next comes."
        elif cache.superseded:
            text += "A newer cache has this text, and earlier answers keep the passages that they cited."
        else:
            text += "Your files stay, but would have to be prefilled again."
        if cache.recordings:
            text += f" It also deletes the {counted(cache.recordings, 'recording')} in the cache's folder."
        if is_open:
            text += " The cache is open, so it is closed first. Its conversations stay."
        model = f" for {cache.model}" if cache.model else ""
        question = Confirm(f"Delete the cache of {cache.text}{model}?", text, "Delete")
        self.app.push_screen(question, lambda agreed: self.release(cache, is_open) if agreed else None)

    def release(self, cache: Listed, is_open: bool) -> None:
        if is_open:
            self.to_delete = cache
            self.link.stop()
            self.begin(Close(), f"Closing {cache.text}", [])
        else:
            self.run_worker(self.delete(cache))

    async def delete(self, cache: Listed) -> None:
        self.tell(f"Deleting the cache of {cache.text}…")
        try:
            await asyncio.to_thread(discard, cache.folder, self.cache_dir)
        except KvtuiError as error:
            self.tell(str(error), "error")
        else:
            self.tell(f"Deleted the cache of {cache.text}, which frees {format_bytes(cache.own_size)}.")
        await self.look()

    def ended(self, done: Done) -> None:
        to_delete, self.to_delete = self.to_delete, None
        if done.outcome == "ok" and to_delete is None:
            self.leave()
        else:
            self.list.options.focus()
            self.run_worker(self.delete(to_delete) if to_delete and done.outcome == "ok" else self.look())
