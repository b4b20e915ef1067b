"""Every saved cache: open one, or delete one."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

from msgspec.structs import asdict, replace
from textual import on
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.content import Content
from textual.widgets import OptionList, Static

from kvtui.corpus.names import cache_root
from kvtui.errors import KvtuiError
from kvtui.messages import Close, Done, Open, Settings
from kvtui.store.catalogue import Listed, delete_cache, list_caches
from kvtui.ui.link import Link
from kvtui.ui.phrases import one_line
from kvtui.ui.screens.dialog import Confirm
from kvtui.ui.screens.job import JobScreen
from kvtui.ui.widgets.cache_list import CacheList, details
from kvtui.ui.widgets.key_bar import key_for
from kvtui.units import counted, format_bytes


class CachesScreen(JobScreen):
    AUTO_FOCUS = "CacheList OptionList"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("delete,d", "delete")]

    def __init__(self, link: Link, prefill: Callable[[Settings], None]) -> None:
        super().__init__(link)
        self.prefill = prefill
        self.cache_dir = cache_root(link.wanted.cache_dir)
        self.list, self.details = CacheList(), Static(id="details", classes="pane form")
        self.doomed: Listed | None = None  # to be deleted once the engine has let go of it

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
        self.list.border_subtitle = Content(one_line(str(self.cache_dir)))
        self.describe()

    @on(OptionList.OptionHighlighted)
    def describe(self) -> None:
        cache = self.list.chosen
        self.details.update(details(cache) if cache else "Nothing has been read yet. Ctrl+O prefills a text.")

    @on(OptionList.OptionSelected)
    def open(self) -> None:
        if self.job or not (cache := self.list.chosen):
            return
        if cache.folder == self.list.open_folder:
            self.leave()
        elif cache.origin is None or cache.condition == "damaged":
            self.tell(cache.fault or "Nothing says what this unfinished cache was for. Press D to delete it.", "error")
        else:
            # Not the retriever that runs, which may stand in for one that the open cache lacks.
            settings = replace(self.link.wanted, **asdict(cache.origin), retriever=self.link.preferred, saved=None)
            settings = replace(settings, trust_remote_code=self.link.wanted.trusts(settings.model))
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
        text = f"This frees {format_bytes(cache.own_size)}. Your files stay, but would have to be prefilled again."
        if cache.recordings:
            text += f" It also deletes the {counted(cache.recordings, 'recording')} in the cache's folder."
        if is_open:
            text += " The cache is open, so its conversation ends."
        question = Confirm(f"Delete the cache of {cache.text} for {cache.model}?", text, "Delete")
        self.app.push_screen(question, lambda agreed: self.release(cache, is_open) if agreed else None)

    def release(self, cache: Listed, is_open: bool) -> None:
        if is_open:
            self.doomed = cache
            self.link.stop()
            self.begin(Close(), f"Closing {cache.text}", [])
        else:
            self.run_worker(self.delete(cache))

    async def delete(self, cache: Listed) -> None:
        self.tell(f"Deleting the cache of {cache.text}…")
        try:
            await asyncio.to_thread(delete_cache, cache.folder)
        except KvtuiError as error:
            self.tell(str(error), "error")
        else:
            self.tell(f"Deleted the cache of {cache.text}, which frees {format_bytes(cache.own_size)}.")
        await self.look()

    def ended(self, done: Done) -> None:
        doomed, self.doomed = self.doomed, None
        if done.outcome == "ok" and doomed is None:
            self.leave()
        else:
            self.list.options.focus()
            self.run_worker(self.delete(doomed) if doomed and done.outcome == "ok" else self.look())
