"""The requests that the app serves. Each opens as a conversation, with the heads and the lines that it read."""

import asyncio
import time
from typing import ClassVar

from textual import on
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.content import Content
from textual.widgets import OptionList, Static

from kvtui.errors import KvtuiError
from kvtui.recording.reader import Recording
from kvtui.recording.requests import RequestLog, Served
from kvtui.ui.phrases import MUTED, lines, one_line
from kvtui.ui.replay import ReplayScreen
from kvtui.ui.screens.caches import table
from kvtui.ui.screens.job import heading
from kvtui.ui.textual_internals import FrugalScreen
from kvtui.ui.widgets.key_bar import KeyBar, key_for
from kvtui.units import counted

_HEADINGS = ("Last message", "Came", "Prompt", "Cached", "Answer", "")
_REFRESH_S, _SHOWN_CHARACTERS = 0.5, 400


class RequestScreen(ReplayScreen):
    """One request, at its answer's end."""

    def __init__(self, recording: Recording) -> None:
        super().__init__(recording, playing=False)
        self.KEYS = [("Esc", "Back", "app.perform('stop')"), *self.KEYS]  # type: ignore[misc]

    def on_mount(self) -> None:
        self.call_after_refresh(self.action_seek, 1)

    def on_unmount(self) -> None:
        self.recording.close()

    def stop(self) -> None:
        if self.inspector.engaged or self.focused is not self.controls:
            super().stop()
        else:
            self.dismiss()


class RequestsScreen(FrugalScreen):
    DEFAULT_CSS = "RequestsScreen #about { height: 4; }"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss")]

    def __init__(self, log: RequestLog) -> None:
        super().__init__()
        self.requests, self.url = log, log.url
        self.found: list[Served] = []
        self._drawn: list[Content] = []
        self.header, self.options = Static(classes="notice"), OptionList(compact=True)
        self.list = Vertical(self.header, self.options, classes="pane form table")
        self.about = Static(id="about", classes="pane form about-row")

    def compose(self) -> ComposeResult:
        yield Static(heading("Requests", self.url), classes="title")
        yield Vertical(self.list, self.about, classes="page")
        yield KeyBar(("Esc", "Back", "screen.dismiss"), ("Enter", "See what it read", "screen.open"), key_for("help"))

    def on_mount(self) -> None:
        self.list.border_subtitle = "sizes in tokens"
        self.set_interval(_REFRESH_S, self.fill)
        self.call_after_refresh(self.fill)

    @property
    def chosen(self) -> Served | None:
        return None if self.options.highlighted is None else self.found[self.options.highlighted]

    def fill(self) -> None:
        """Refresh the list. The cursor stays on its request, unless that was the newest."""
        chosen, self.found = self.chosen if self.options.highlighted else None, self.requests.newest_first()
        drawn = table([list(map(Content, _HEADINGS)), *map(_cells, self.found)], self.list.size.width - 1)
        if drawn != self._drawn:
            self._drawn = drawn
            self.header.update(drawn[0])
            self.options.set_options(drawn[1:])
            self.options.highlighted = self.found.index(chosen) if chosen in self.found else 0 if self.found else None
        self.list.border_title = counted(len(self.found), "request")
        self.describe()

    @on(OptionList.OptionHighlighted)
    def describe(self) -> None:
        if each := self.chosen:
            said = {"asked": each.title[:_SHOWN_CHARACTERS], "answer": each.answer[:_SHOWN_CHARACTERS]}
            self.about.update(lines(*(Content.assemble((f"{k:<8}", MUTED), one_line(v)) for k, v in said.items())))
        else:
            self.about.update(Content(f"None has come yet. Give a client the base URL {self.url}"))

    @on(OptionList.OptionSelected)
    def action_open(self) -> None:
        if each := self.chosen:
            self.run_worker(self.show(each), exclusive=True)

    async def show(self, served: Served) -> None:
        try:
            if not served.new_tokens:
                raise KvtuiError("That request has no answer to look at.")
            if not (served.path and served.is_recorded):
                raise KvtuiError("That request could not be recorded. Make room in the cache's folder.")
            self.app.push_screen(RequestScreen(await asyncio.to_thread(Recording, served.path, live=True)))
        except KvtuiError as error:
            self.notify(str(error), markup=False)


def _cells(each: Served) -> list[Content]:
    cached = "" if each.cached_tokens is None else f"{each.cached_tokens:,}"
    came, title = time.strftime("%H:%M:%S", time.localtime(each.began)), one_line(each.title[:_SHOWN_CHARACTERS])
    state = Content.styled(each.state, MUTED if each.state == "done" else "bold $text-accent")
    return [*map(Content, (title, came, f"{each.prompt_tokens:,}", cached, f"{each.new_tokens:,}")), state]
