"""The main screen: arranges the panes, and turns what is typed into commands."""

from typing import ClassVar

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container
from textual.content import Content
from textual.message import Message
from textual.style import Style
from textual.widgets import Static

from kvtui.errors import UsageError
from kvtui.messages import Ask, Done, Estimate, Open, Settings, Watch
from kvtui.ui.actions import Invocation, parse
from kvtui.ui.link import Link
from kvtui.ui.panes.activity import Activity
from kvtui.ui.panes.cache import CachePane
from kvtui.ui.panes.conversation import ConversationPane
from kvtui.ui.panes.heads import HeadsPane
from kvtui.ui.panes.retrievers import RetrieverPane
from kvtui.ui.panes.sources import SourcesPane
from kvtui.ui.panes.title import TitleLine
from kvtui.ui.panes.trace import TracePane
from kvtui.ui.phrases import MUTED
from kvtui.ui.screens.styled_once import StyledOnce
from kvtui.ui.sizes import exact_size
from kvtui.ui.widgets.key_bar import KeyBar, key_for
from kvtui.ui.widgets.prompt import Hints, Prompt
from kvtui.units import printable

WIDE_VIEWS = ("all", "heads", "chat")
TABS = ("chat", "heads", "cache")
NOTHING_OPEN = "No text is open. Press Ctrl+O to choose one."


class MainScreen(StyledOnce):
    AUTO_FOCUS = "#prompt"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("pageup", "page(-1)", priority=True),
        Binding("pagedown", "page(1)", priority=True),
    ]

    class Invoked(Message):
        def __init__(self, invocation: Invocation) -> None:
            super().__init__()
            self.invocation = invocation

    class OpenFailed(Message):
        def __init__(self, settings: Settings, error: str) -> None:
            super().__init__()
            self.settings, self.error = settings, error

    def __init__(self, link: Link, covered: bool) -> None:
        super().__init__()
        self.link = link
        self.postponed = covered  # the screen on top is painted sooner without these panes
        self.conversation = ConversationPane(link)
        self.activity = Activity(link)
        self.prompt = Prompt(link, Hints())
        self.tabs = Static(id="tabs")
        self.tabs.auto_links = False
        self.views: tuple[str, ...] = ()
        self.view = ""
        self.watching = False

    def compose(self) -> ComposeResult:
        self.on_resize()  # a class set later would style every pane twice
        if self.postponed:
            return
        trace = TracePane(self.link)
        yield TitleLine(self.link)
        yield self.tabs
        with Container(id="body"):
            yield Container(CachePane(self.link), RetrieverPane(self.link), id="left")
            yield Container(self.conversation, self.activity, self.prompt.hints, self.prompt, id="centre")
            yield Container(HeadsPane(self.link, trace), trace, SourcesPane(self.link), id="right")
        names = ("help", "next", "view", "prefill", "tailm", "compare", "new", "settings")
        yield KeyBar(*map(key_for, names), ("^P", "Palette", "app.command_palette"))

    def on_mount(self) -> None:
        self.link.fallback = self

    async def furnish(self) -> None:
        if self.postponed:
            self.postponed = False
            await self.recompose()
            self.set_focus(self.prompt)

    def on_resize(self) -> None:
        width, height = self.app.size
        views = WIDE_VIEWS if width >= 110 and height >= 28 else TABS
        if views != self.views:
            self.views = views
            self.action_show(views[0])

    def next_view(self) -> None:
        self.action_show(self.views[(self.views.index(self.view) + 1) % len(self.views)])

    def action_show(self, view: str) -> None:
        self.view = view
        tabbed = self.views == TABS
        self.set_classes([f"-{view}", "-tabs" if tabbed else "-columns"])
        self.tabs.update(Content("").join(self.tab(name) for name in TABS))
        if self.prompt.is_mounted:
            self.prompt.focus()
        # With tabs the heads are one key away, and should have the last answer to show when it is pressed.
        if (watching := tabbed or view != "chat") != self.watching:
            self.watching = watching
            self.link.send(Watch(watching))

    def tab(self, name: str) -> Content:
        label = Content.styled(f" {name.title()} ", "bold reverse $text-primary" if name == self.view else MUTED)
        return label.stylize(Style.from_meta({"@click": f"screen.show('{name}')"}))

    def action_page(self, by: int) -> None:
        scroll = self.conversation.scroll_page_down if by > 0 else self.conversation.scroll_page_up
        scroll(animate=False)

    def on_key(self, event: events.Key) -> None:
        """Typing after a look at the conversation or the suggestions lands in the prompt."""
        if event.character and event.is_printable and self.conversation.has_focus_within:
            self.set_focus(self.prompt)
            self.prompt.insert(event.character)

    def on_editor_submitted(self, event: Prompt.Submitted) -> None:
        try:
            meant = parse(event.text)
        except UsageError as error:
            self.prompt.give_back(event.text)
            self.complain(str(error))
            return
        if isinstance(meant, Invocation):
            self.post_message(self.Invoked(meant))
        elif meant:
            self.ask(meant)
        elif self.conversation.suggestions.display and self.conversation.display:
            self.conversation.suggestions.focus()

    def on_conversation_pane_suggested(self, event: ConversationPane.Suggested) -> None:
        self.prompt.focus()
        self.ask(event.question)

    def on_retriever_pane_chosen(self, event: RetrieverPane.Chosen) -> None:
        self.post_message(
            self.Invoked(Invocation("remedy" if event.choice.obstacle else "retriever", event.choice.spec))
        )

    @property
    def nothing_open(self) -> bool:
        return self.link.ready is None and not self.link.opening

    def ask(self, prompt: str) -> None:
        if self.link.answering:
            self.give_back(prompt)
            self.notify("An answer is still running. Wait for it, or press Esc to stop it.", markup=False)
        elif self.nothing_open:
            self.give_back(prompt)
            self.complain(NOTHING_OPEN)
        else:
            if self.views == TABS and self.view == "cache":
                self.action_show("chat")
            self.conversation.expect(prompt)
            self.link.send(Ask(prompt))
            self.activity.refresh()

    def give_back(self, prompt: str) -> None:
        self.prompt.give_back("/" * prompt.startswith("/") + printable(prompt))

    def stop(self) -> None:
        if self.link.jobs or self.link.switching:
            self.activity.stopping = True
            self.activity.refresh()
            self.link.stop()
        else:
            self.prompt.focus()

    def complain(self, error: str) -> None:
        self.conversation.note(error, "error")
        if not self.conversation.display or self.app.screen is not self:
            self.notify(printable(error), severity="error", markup=False)

    def show_switches(self) -> None:
        """The prompt's frame names whatever is switched away from its default."""
        settings = self.link.settings
        switches = {
            "thinking": settings.thinking,
            "tailM check": settings.tailm_check,
            f"temperature {settings.temperature:g}": settings.temperature > 0,
            "kv-stream off": not settings.kv_stream,
            f"arena {exact_size(settings.arena)}": settings.arena is not None,
            f"resident {settings.resident_tokens}": settings.resident_tokens is not None,
            "live off": not self.link.live,
        }
        self.prompt.border_subtitle = " · ".join(name for name, on in switches.items() if on)

    def on_screen_resume(self) -> None:
        self.show_switches()
        idle = self.nothing_open and self.app.screen is self
        if idle and self.conversation.is_mounted and not self.conversation.entries:
            self.conversation.note(NOTHING_OPEN)

    def finished(self, done: Done) -> None:
        self.show_switches()
        match done:
            case Done(command=Estimate()):
                return
            case Done(command=Open(build=False) as command, outcome="failed"):
                self.post_message(self.OpenFailed(command.settings, done.error))
                return
            case Done(command=Open(), outcome="stopped") if not self.link.jobs:
                self.conversation.note("Stopped before the cache was open. Press Ctrl+O to try again.", "warning")
            case Done(command=Ask() as command) if self.conversation.withdraw():
                self.give_back(command.prompt)
        if done.outcome == "failed":
            self.complain(done.error)
