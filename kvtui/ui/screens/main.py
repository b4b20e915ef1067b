"""The main screen: the panes with a prompt, which turns what is typed into commands."""

import time
from collections.abc import Callable
from typing import ClassVar

from textual import events, on
from textual.app import ComposeResult
from textual.content import Content
from textual.widget import Widget
from textual.widgets import OptionList

from kvtui.chat.mentions import mentioned
from kvtui.errors import UsageError
from kvtui.messages import (
    Add,
    AnswerStarted,
    Ask,
    Branch,
    Changes,
    Closed,
    Compare,
    Configure,
    Done,
    Estimate,
    Event,
    Examine,
    Flip,
    Open,
    Ready,
    Resume,
    Settings,
    Step,
    Tokens,
    Trim,
    Watch,
)
from kvtui.ui.actions import Invocation, key_of, parse, with_hint
from kvtui.ui.link import Asked, Link
from kvtui.ui.pacing import Pace
from kvtui.ui.panes.cache import CachePane
from kvtui.ui.panes.retrievers import RetrieverPane
from kvtui.ui.phrases import MUTED, bar, one_line, progress_figures, spinner
from kvtui.ui.remembered import History
from kvtui.ui.screens.panes import TABS, PaneScreen
from kvtui.ui.widgets.fields import exact_size
from kvtui.ui.widgets.key_bar import Key, key_for
from kvtui.ui.widgets.prompt import Hints, Prompt
from kvtui.units import counted, printable

DOING: dict[type, str] = {
    Open: "Opening the cache",
    Add: "Adding to the conversation",
    Resume: "Loading the conversation",
    Examine: "Running exact attention",
    Compare: "Comparing the answer with full",
}
LONG_WAIT_S = 1.0
STILL_RUNNING = "An answer is still running. Wait for it, or press Esc to stop it."
SAME_ANSWER = (
    f"The answer is the same as before. For another, set a temperature and no seed ({key_of('settings')}), "
    "or name a retriever: /regenerate full."
)
NOTHING_OPEN = with_hint("No text is open.", "open_text")
_IN_THE_BAR = (
    "help next view conversations new regenerate copy inspect prefill caches edit export settings compare tailm analyze"
)


def as_typed(prompt: str) -> str:
    return "/" * prompt.startswith("/") + printable(prompt)


class Activity(Widget):
    def __init__(self, link: Link) -> None:
        super().__init__()
        self.link = link
        self.pace = Pace(self, self.refresh)
        self.tokens = 0
        self.stopping = False
        self.since = time.monotonic()  # the latest event, or the latest moment with nothing to wait for

    def on_mount(self) -> None:
        self.link.follow(self)
        self.set_interval(0.4, self.tick)

    def tick(self) -> None:
        if not self.link.pending:
            self.since = time.monotonic()
        elif self.link.switching or not self.tokens or self.waited:
            self.refresh()

    @property
    def waited(self) -> float:
        """The seconds since the engine's last event, once the wait is long enough to show."""
        seconds = time.monotonic() - self.since
        return seconds if seconds >= LONG_WAIT_S else 0

    def hear(self, event: Event) -> None:
        if self.waited:  # the line says so, and no longer should
            self.refresh()
        self.since = time.monotonic()
        if isinstance(event, Tokens):
            self.tokens += len(event.steps)
            self.pace.request()
            return
        if isinstance(event, AnswerStarted) or not self.link.answering:
            self.tokens = 0
        if isinstance(event, Done) and not self.link.jobs:
            self.stopping = False
        self.refresh()

    def render(self) -> Content:
        jobs = [job for job in self.link.jobs if not isinstance(job, Estimate)]
        progress = self.link.progress
        change = self.change() if self.waited else ""
        if not (jobs or self.link.switching or change):
            return Content("")
        line = Content.styled(f"{spinner(self.app)} ", "$text-accent")
        if self.stopping:
            return line + "Stopping"
        if progress:
            line += one_line(progress.label)
            if progress.total:
                line += Content(" ") + bar(progress.done / progress.total, 8, "$accent")
            line += Content.styled(f" {one_line(progress_figures(progress))}".rstrip(), MUTED)
        elif change:
            line += change
        elif isinstance(jobs[0], Ask) and self.tokens:
            doing = f"Computing the next token with {self.link.settings.retriever}" if self.waited else "Answering"
            line += f"{one_line(doing)} · {counted(self.tokens, 'token')}"
        else:
            line += "Reading the question" if isinstance(jobs[0], Ask) else DOING.get(type(jobs[0]), "Working")
        waited = f" · {self.waited:,.0f} s" * bool(self.waited and not (progress and progress.total))
        return line + Content.styled(waited + " · Esc stops" * bool(jobs or self.link.switching), MUTED)

    def change(self) -> str:
        """The change of settings that the engine has not finished, unless that waits for a job of its own."""
        if self.link.jobs and not self.link.answering:
            return ""
        for command in (sent.command for sent in self.link.pending):
            if isinstance(command, Configure):
                wanted = command.settings.retriever
                return (
                    f"Switching to {one_line(wanted)}"
                    if wanted != self.link.settings.retriever
                    else "Applying the settings"
                )
            if isinstance(command, Watch):
                return f"Turning the inspector {'on' if command.on else 'off'}"
        return ""


class MainScreen(PaneScreen):
    AUTO_FOCUS = "#prompt"
    KEYS: ClassVar[list[Key]] = [*map(key_for, _IN_THE_BAR.split()), ("^P", "Palette", "app.command_palette")]

    def __init__(
        self,
        link: Link,
        read: Callable[[int], Step] | None,
        covered: bool,
        history: History | None,
        perform: Callable[[str, str], None],
        prefill: Callable[[Settings, str], None],
    ) -> None:
        super().__init__(link, read)
        self.perform, self.prefill = perform, prefill
        self.postponed = covered  # the screen on top is painted sooner without these panes
        self.activity = Activity(link)
        self.controls = self.prompt = Prompt(link, Hints(), history)
        self.watching = True
        self.restored: Branch | None = None  # to show before the engine has started
        self.editing: Asked | None = None  # the prompt holds this question, to be asked in its place
        self.typed = True  # the question that was sent last came from the prompt, and goes back there if refused
        self.before_flip: list[Asked] = []

    def compose(self) -> ComposeResult:
        self.on_resize()  # a class set later would style every pane twice
        if not self.postponed:
            yield from self.panes(self.activity, self.prompt.hints, self.prompt)

    def on_mount(self) -> None:
        self.link.fallback = self
        self.link.follow(self)
        if self.restored:
            self.link.receive(self.restored)

    def hear(self, event: Event) -> None:
        if self.editing and self.editing not in self.link.asked and not self.link.opening:
            self.edit(None)
        if isinstance(event, Closed):
            self.call_next(self.show_switches)  # once the Cache pane has forgotten its files
        elif isinstance(event, Ready):
            self.prompt.show_placeholder()

    async def mount_panes(self) -> None:
        if self.postponed:
            self.postponed = False
            await self.recompose()
            self.set_focus(self.prompt)

    def on_key(self, event: events.Key) -> None:
        """Typing goes to the prompt, wherever the focus is."""
        if not self.prompt.has_focus and self.is_typing(event):
            event.stop()
            self.set_focus(self.prompt)
            self.prompt.insert(event.character or "")

    def on_editor_submitted(self, event: Prompt.Submitted) -> None:
        try:
            meant = parse(event.text)
        except UsageError as error:
            self.prompt.give_back(event.text)
            self.complain(str(error))
            return
        if isinstance(meant, Invocation):
            self.app.call_later(self.perform, *meant)
        elif meant:
            self.ask(meant, self.editing.id if self.editing else None)
        elif self.editing:
            self.edit(None)
        elif self.conversation.suggestions.display and self.conversation.display:
            self.conversation.suggestions.focus()

    @on(OptionList.OptionSelected, "#suggestions")
    def ask_suggested(self, event: OptionList.OptionSelected) -> None:
        self.prompt.focus()
        self.ask(self.conversation.unasked[event.option_index])

    @on(OptionList.OptionSelected, "RetrieverPane")
    def use_retriever(self, event: OptionList.OptionSelected) -> None:
        choice = self.query_one(RetrieverPane).choices[event.option_index]
        self.app.call_later(self.perform, "remedy" if choice.obstacle else "retriever", choice.spec)

    @property
    def nothing_open(self) -> bool:
        return self.link.ready is None and not self.link.opening

    def ask(
        self,
        prompt: str,
        instead_of: str | None = None,
        retriever: str | None = None,
        typed: bool = True,
        continues: bool = False,
    ) -> None:
        if typed and (self.link.answering or self.nothing_open):
            self.give_back(prompt)
        if self.link.answering:
            self.notify(STILL_RUNNING, markup=False)
        elif self.nothing_open:
            self.complain(NOTHING_OPEN)
        else:
            try:
                added = tuple(mentioned(prompt, self.prompt.pastes)) if typed else ()
            except UsageError as error:
                self.give_back(prompt)
                self.complain(str(error))
                return
            self.typed = typed
            self.edit(None)
            if self.views == TABS and self.view == "cache":
                self.show_view("chat")
            self.conversation.expect(prompt)
            self.link.send(Ask(prompt, instead_of, retriever, continues, added))
            self.activity.refresh()

    def add(self, command: Add) -> None:
        """While an answer runs, it waits for that to end."""
        if self.nothing_open:
            raise UsageError(NOTHING_OPEN)
        self.show_conversation()
        self.link.send(command)
        self.activity.refresh()

    def flip(self, command: Flip) -> None:
        self.before_flip = list(self.link.asked)
        self.link.send(command)

    def name_branch(self) -> None:
        """Say which branch is in view, since the question's own marker may be scrolled out of sight."""
        for number, turn in enumerate(self.link.branch.turns if self.link.branch else ()):
            if turn.id not in (each.id for each in self.before_flip):
                if turn.branch[1] > 1:
                    self.notify("Question {}: branch {} of {}".format(number + 1, *turn.branch), timeout=2)
                return

    def repeats(self, command: Ask) -> bool:
        """Whether answering again, with nothing changed, gave the same text."""
        if self.typed or command.retriever or not (command.instead_of and self.link.asked):
            return False
        old, new = map(self.conversation.answers.get, (command.instead_of, self.link.asked[-1].id))
        return bool(old and new and old.text == new.text)

    def show_conversation(self) -> None:
        if self.views == TABS and self.view != "chat":
            self.show_view("chat")

    def give_back(self, prompt: str) -> None:
        self.prompt.give_back(as_typed(prompt))

    @property
    def has_draft(self) -> bool:
        return self.prompt.text not in ("", self.editing and as_typed(self.editing.prompt))

    def edit(self, turn: Asked | None) -> None:
        """Put an earlier question in the prompt. With none, the prompt asks a new one again, and keeps a draft."""
        if not self.has_draft:
            self.prompt.clear()
        self.editing, self.prompt.border_title = turn, ""
        if turn:
            self.show_conversation()
            self.give_back(turn.prompt)
            self.set_focus(self.prompt)
            number = f"{self.link.asked.index(turn) + 1:,} of {len(self.link.asked):,}"
            self.prompt.border_title = f"Editing question {number} · {key_of('edit')} earlier · Esc cancels"

    def stop(self) -> None:
        """In an inspector pane, Esc returns to the prompt and leaves a running answer alone."""
        if self.editing and not self.pane_keys:
            self.edit(None)
        elif (self.link.jobs or self.link.switching) and not self.pane_keys:
            self.activity.stopping = True
            self.activity.refresh()
            self.link.stop()
        else:
            super().stop()

    def complain(self, error: str) -> None:
        self.conversation.note(error, "error")
        if not self.conversation.display or self.app.screen is not self:
            super().complain(error)

    def on_files_checked(self) -> None:
        self.show_switches()

    def show_switches(self) -> None:
        """Show warnings and non-default switches on the prompt's frame, which is visible in every view."""
        changes = [pane.changes for pane in self.query(CachePane) if isinstance(pane.changes, Changes)]
        settings, window = self.link.settings, self.link.status and self.link.status.window
        filled = window.used / max(window.available, 1) if window else 0
        switches = {
            f"files changed: {key_of('update')} updates": any(each != Changes(reread=each.reread) for each in changes),
            f"window {min(filled, 1):.0%} full": filled >= 0.5,
            "thinking": settings.thinking,
            "tailM check": settings.tailm_check,
            f"temperature {settings.temperature:g}": settings.temperature > 0,
            "penalties": (settings.presence_penalty, settings.frequency_penalty, settings.repeat_penalty) != (0, 0, 1),
            "KV streaming off": not settings.kv_stream,
            f"arena {exact_size(settings.arena)}": settings.arena is not None,
            f"resident {settings.resident_tokens}": settings.resident_tokens is not None,
            "inspector off": not self.watching,
            "live off": not self.link.live,
        }
        self.prompt.border_subtitle = " · ".join(name for name, on in switches.items() if on)

    def on_screen_resume(self) -> None:
        self.show_switches()
        self.prompt.show_placeholder()
        idle = self.nothing_open and self.app.screen is self
        if idle and self.conversation.is_mounted and not self.conversation.entries:
            self.conversation.note(NOTHING_OPEN)

    def finished(self, done: Done) -> None:
        self.show_switches()
        match done:
            case Done(command=Estimate()):
                return
            case Done(command=Examine(), outcome="failed"):
                super().complain(done.error)
                return
            case Done(command=Open(build=False) as command, outcome="failed"):
                self.app.call_later(self.prefill, command.settings, done.error)
                return
            case Done(command=Open(update=True), outcome="stopped") if not self.link.jobs:
                self.conversation.note(with_hint("Stopped before the text was up to date.", "update"), "warning")
            case Done(command=Open(), outcome="stopped") if not self.link.jobs:
                self.conversation.note(with_hint("Stopped before the cache was open.", "open_text"), "warning")
            case Done(command=Add(), outcome="stopped"):
                self.conversation.note("Stopped, so nothing was added.", "warning")
            case Done(command=Ask() as command) if self.conversation.withdraw():
                if done.action == "trim" and self.app.screen is self:
                    self.offer_trim(command, done.error)
                    return
                self.take_back(command)
            case Done(command=Ask() as command, outcome="ok") if self.repeats(command):
                self.conversation.note(SAME_ANSWER)
            case Done(command=Flip(), outcome="ok"):
                self.name_branch()
        if done.outcome == "failed":
            self.complain(done.error)

    def take_back(self, command: Ask) -> None:
        if self.typed:
            self.edit(next((turn for turn in self.link.asked if turn.id == command.instead_of), None))
            if not self.has_draft:
                self.prompt.clear()
            self.give_back(command.prompt)

    def offer_trim(self, command: Ask, error: str) -> None:
        from kvtui.ui.screens.dialog import Offer

        def answered(accepted: bool | None) -> None:
            if accepted:
                self.link.send(Trim(question=command.prompt))
                self.ask(command.prompt, command.instead_of, command.retriever, self.typed, command.continues)
            else:
                self.take_back(command)
                self.complain(error)

        text = f"{error.removesuffix(with_hint('', 'trim'))} Dropped turns stay on the screen; the model forgets them."
        self.app.push_screen(Offer("The model's window is full", text, "Go on without the oldest turns"), answered)
