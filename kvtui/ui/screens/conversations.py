"""Every saved conversation: search them, go on from one, rename or delete it."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import ClassVar

from textual import on
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical, VerticalGroup
from textual.content import Content
from textual.widgets import Input, OptionList, Static

from kvtui.chat.history import MAX_LISTED, ConversationStore, Summary
from kvtui.errors import KvtuiError
from kvtui.messages import Done, NewConversation
from kvtui.ui.link import Link
from kvtui.ui.phrases import MUTED, lines, one_line, short
from kvtui.ui.screens.caches import ago, table
from kvtui.ui.screens.dialog import Confirm, Dialog
from kvtui.ui.screens.job import JobScreen
from kvtui.ui.widgets.fields import Field, labelled
from kvtui.units import counted

_HEADINGS = ("Title", "Text", "Turns", "Last turn", "")


class Rename(Dialog[str]):
    def __init__(self, title: str) -> None:
        super().__init__()
        self.field = Field(title, id="title", placeholder="Leave it empty for the first question")

    def compose(self) -> ComposeResult:
        with VerticalGroup(classes="dialog") as box:
            box.border_title, box.border_subtitle = "Rename the conversation", "Enter renames · Esc cancels"
            yield self.field

    def on_input_submitted(self, event: Input.Submitted) -> None:
        event.stop()
        self.dismiss(self.field.entered)


class ConversationsScreen(JobScreen):
    DEFAULT_CSS = """
    ConversationsScreen #about { height: 6; }
    ConversationsScreen .row { padding: 0 2; }
    """
    AUTO_FOCUS = "#search"
    # The search field keeps the focus, so these must get past it.
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up", "move(-1)", priority=True),
        Binding("down", "move(1)", priority=True),
        Binding("pageup", "move(-10)", priority=True),
        Binding("pagedown", "move(10)", priority=True),
        Binding("ctrl+r", "rename", priority=True),
        Binding("ctrl+d", "delete", priority=True),
    ]

    def __init__(
        self,
        link: Link,
        store: ConversationStore,
        resume: Callable[[Summary], None],
        erase: Callable[[str], None],
        words: str,
    ) -> None:
        super().__init__(link)
        self.store, self.resume, self.erase = store, resume, erase
        self.found: list[Summary] = []
        self.search = Field(words, id="search", placeholder="Words from a title, a question, an answer or a path")
        self.header, self.options = Static(classes="notice"), OptionList(compact=True)
        self.list = Vertical(self.header, self.options, classes="pane form table")
        self.about = Static(id="about", classes="pane form about-row")
        self.to_delete: Summary | None = None  # once the engine has left it

    def compose(self) -> ComposeResult:
        yield self.heading("Conversations", "All that was said, the latest first")
        with Vertical(classes="page"):
            yield labelled("Search", self.search)
            yield self.list
            yield self.about
            yield self.progress_panel()
            yield self.outcome
        keys = ("Enter", "Open", "screen.open"), ("^R", "Rename", "screen.rename"), ("^D", "Delete", "screen.delete")
        yield self.key_bar(*keys)

    def on_mount(self) -> None:
        self.list.border_title = "Looking for conversations…"
        self.look()

    @property
    def chosen(self) -> Summary | None:
        return None if self.options.highlighted is None or self.job else self.found[self.options.highlighted]

    @on(Input.Changed, "#search")
    def look(self) -> None:
        self.run_worker(self.find, group="search", exclusive=True)  # type: ignore[arg-type]

    async def find(self, stay: bool = False) -> None:
        try:
            self.found = await asyncio.to_thread(self.store.search, self.search.entered, with_damaged=True)
        except KvtuiError as error:
            self.tell(str(error), "error")
        newest = "The latest " * (len(self.found) == MAX_LISTED)
        self.list.border_title = newest + counted(len(self.found), "conversation")
        self.fill((self.options.highlighted or 0) * stay)

    def on_resize(self) -> None:
        if self.is_mounted:
            self.call_after_refresh(lambda: self.fill(self.options.highlighted or 0))

    def fill(self, highlighted: int) -> None:
        header, *rows = table([list(map(Content, _HEADINGS)), *map(self.cells, self.found)], self.list.size.width - 1)
        self.header.update(header)
        self.options.set_options(rows)
        self.options.highlighted = min(highlighted, len(rows) - 1) if rows else None
        self.describe()

    def cells(self, each: Summary) -> list[Content]:
        if each.damage:
            return [Content(one_line(each.title)), *[Content("")] * 3, Content.styled("damaged", "$text-error")]
        is_open = each.id == self.link.conversation
        state = Content.styled("● open", "bold $text-accent") if is_open else Content("")
        texts = (
            one_line(each.title),
            short(each.place.origin.dataset),
            f"{each.turns:,}",
            ago(time.time() - each.updated),
        )
        return [*map(Content, texts), state]

    @on(OptionList.OptionHighlighted)
    def describe(self) -> None:
        if (each := self.chosen) is None:
            self.about.update("None holds all of those words." if self.search.entered else "Nothing is saved yet.")
            return
        if each.damage:
            self.about.update(Content(one_line(each.damage)))
            return
        rows = {
            "text": each.place.origin.dataset.replace("\n", ", "),
            "model": each.place.origin.model,
            "when": time.strftime("%Y-%m-%d %H:%M", time.localtime(each.updated)),
            "said": each.excerpt,
        }
        self.about.update(lines(*(Content.assemble((f"{k:<8}", MUTED), one_line(v)) for k, v in rows.items() if v)))

    def action_move(self, by: int) -> None:
        if self.found:
            self.options.highlighted = min(max((self.options.highlighted or 0) + by, 0), len(self.found) - 1)

    @on(Input.Submitted, "#search")
    def open_found(self) -> None:
        """Open the best match. Enter may arrive before the search for the typed text has ended."""

        async def when_found() -> None:
            if any(worker.group == "search" and not worker.is_finished for worker in self.workers):
                await self.find()
            self.action_open()

        self.run_worker(when_found())

    @on(OptionList.OptionSelected)
    def action_open(self) -> None:
        if (each := self.chosen) and each.damage:
            self.tell(each.damage, "error")
        elif each:
            self.leave()
            self.resume(each)

    def action_rename(self) -> None:
        if each := self.chosen:
            self.app.push_screen(Rename(each.title), partial(self.rename, each))

    def rename(self, each: Summary, title: str | None) -> None:
        if title is not None:
            self.run_worker(self.change(partial(self.store.rename, each.id, title), ""))

    def action_delete(self) -> None:
        if each := self.chosen:
            has = "is damaged, and" if each.damage else f"has {counted(each.turns, 'turn')}, which"
            text = f"“{each.title}” {has} cannot be brought back. Its cache stays."
            question = Confirm("Delete the conversation?", text, "Delete")
            self.app.push_screen(question, lambda agreed: self.release(each) if agreed else None)

    def release(self, each: Summary) -> None:
        if each.id == self.link.conversation:  # or its next turn would save it again
            self.to_delete = each
            if self.link.answering:
                self.link.stop()
            self.begin(NewConversation(), "Leaving the conversation", [])
        else:
            self.delete(each)

    def ended(self, done: Done) -> None:
        self.search.focus()
        if self.to_delete and done.outcome == "ok":
            self.delete(self.to_delete)

    def delete(self, each: Summary) -> None:
        self.run_worker(self.change(partial(self.erase, each.id), "Deleted the conversation."))

    async def change(self, work: Callable[[], None], report: str) -> None:
        try:
            await asyncio.to_thread(work)
        except KvtuiError as error:
            self.tell(str(error), "error")
        else:
            self.tell(report)
        await self.find(stay=True)
