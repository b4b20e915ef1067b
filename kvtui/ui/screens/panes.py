"""The panes and the inspector's keys, which the live screen and the replay share."""

from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container
from textual.content import Content
from textual.style import Style
from textual.widget import Widget
from textual.widgets import Static

from kvtui.corpus.names import sources_of
from kvtui.errors import UsageError
from kvtui.messages import (
    NO_TEXT,
    Answered,
    AnswerStarted,
    Branch,
    Closed,
    Done,
    Event,
    Ready,
    Settings,
    Status,
    Step,
    Tokens,
)
from kvtui.messages.citations import Citation
from kvtui.ui import answer_actions, desktop
from kvtui.ui.inspector.answers import AnswerTokens, Scope
from kvtui.ui.inspector.metrics import METRICS
from kvtui.ui.inspector.state import Inspector
from kvtui.ui.link import Link
from kvtui.ui.pacing import Pace
from kvtui.ui.panes.cache import CachePane
from kvtui.ui.panes.conversation import ConversationPane
from kvtui.ui.panes.heads import HeadsPane
from kvtui.ui.panes.retrievers import RetrieverPane
from kvtui.ui.panes.sources import SourcesPane
from kvtui.ui.panes.token import TokenPane
from kvtui.ui.panes.trace import TracePane
from kvtui.ui.phrases import CURSOR, MUTED, one_line, short, speed
from kvtui.ui.specs import TAILQ, has_beam, retrieves, stream_serves_full
from kvtui.ui.textual_internals import FrugalScreen
from kvtui.ui.widgets.entries import AnswerEntry
from kvtui.ui.widgets.key_bar import Key, KeyBar, key_for
from kvtui.units import counted, printable

if TYPE_CHECKING:
    from kvtui.chat.citations import Source
    from kvtui.chat.context_text import ContextText

WIDE_VIEWS = ("all", "heads", "chat")
TABS = ("chat", "heads", "cache")
BROAD, TALL = 160, 54  # with either, the first view has room for every pane


def _keys_read(settings: Settings) -> str:
    """Under +tailq the count varies, and each answer gives its own."""
    if TAILQ in settings.retriever:
        return f" · {settings.least_rows:,}+ keys" if settings.least_rows else ""
    return f" · {counted(settings.n_retrieved, 'key')}" * retrieves(settings.retriever)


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
            case Status() | Done() | Branch():
                pass
            case _:
                return
        self.refresh()

    def render(self) -> Content:
        ready, settings = self.link.ready, self.link.settings
        opened = ready or self.link.wanted
        sources = sources_of((settings if ready else opened).dataset)
        text = ", ".join(map(short, sources)) if len(sources) > 1 else short(opened.dataset)
        has_text = ready.has_text if ready else opened.dataset != NO_TEXT
        added = {name for source in self.link.added for name in source.paths}
        files = [short(*added) if len(added) == 1 else counted(len(added), "file")] if added else []
        what = f"{short(opened.model)} · {' + '.join([text] * has_text + files) or 'no text'}"
        what = what if ready or self.link.opening else "no text is open"
        size = f" · {counted(ready.context_tokens, 'token')}" if ready and has_text else ""
        left = Content.assemble(("kvtui  ", "bold $text-accent"), what, (size, MUTED))
        right = Content.assemble(
            (f"  {one_line(settings.retriever)}", "bold"),
            (" (served by stream)" * stream_serves_full(self.link.status), "$text-warning"),
            (_keys_read(settings), MUTED),
            (f" · beam {settings.hnsw_ef}" * has_beam(settings.retriever) + " · ", MUTED),
            speed(self.tokens_per_s),
        )
        room = max(self.size.width - right.cell_length, 6)
        if left.cell_length > room:
            left, figure = left[: len(left) - len(size)], f" · {ready.context_tokens:,}" if ready and size else ""
            left += figure * (left.cell_length + len(figure) <= room)  # a number that is cut would mislead
        return left.truncate(room, ellipsis=True, pad=True) + right


class PaneScreen(FrugalScreen):
    # The prompt takes every printable key, so these work only in a pane.
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("pageup", "page(-1)", priority=True),
        Binding("pagedown", "page(1)", priority=True),
        Binding("comma", "token(-1)"),
        Binding("full_stop", "token(1)"),
        Binding("left_square_bracket", "answer(-1)"),
        Binding("right_square_bracket", "answer(1)"),
        Binding("m", "metric(1)"),
        Binding("M", "metric(-1)"),
        Binding("p", "peak"),
        Binding("a", "all"),
        Binding("l", "layer"),
        Binding("f", "strongest"),
        Binding("r", "reader"),
        Binding("x", "app.perform('exact')"),
        Binding("plus,equals_sign", "zoom(0.25)"),
        Binding("minus", "zoom(4)"),
        Binding("z", "zoom(0)"),
    ]
    KEYS: ClassVar[list[Key]]  # for the key bar, unless a pane of the inspector has the focus
    controls: Widget  # below the conversation; it has the focus unless a pane was chosen

    def __init__(self, link: Link, read: Callable[[int], Step] | None, text: "ContextText | None" = None) -> None:
        super().__init__()
        self.link = link
        self.inspector = Inspector(self, link, read, text)
        self.conversation = ConversationPane(self.inspector, suggesting=text is None)
        self.trace = TracePane(self.inspector)
        self.key_bar = KeyBar(*self.KEYS)
        self.tabs = Static(id="tabs")
        self.tabs.auto_links = False
        self.views: tuple[str, ...] = ()
        self.view = self.preferred_view = ""
        self._citation_to_open: tuple[AnswerTokens, int] | None = (
            None  # a cited source, to open once its turn has been summed
        )
        self.inspector.listeners += [self.on_descendant_focus, self.open_awaited]

    def panes(self, *below: Widget) -> ComposeResult:
        link, inspector = self.link, self.inspector
        yield TitleLine(link)
        yield self.tabs
        with Container(id="body"):
            yield Container(self.conversation, TokenPane(inspector), *below, id="centre")
            with Container(id="side"):
                yield Container(HeadsPane(inspector), self.trace, SourcesPane(inspector), id="attention")
                yield Container(RetrieverPane(link), CachePane(link), id="engine")
        yield self.key_bar

    def on_resize(self) -> None:
        width, height = self.app.size
        views = WIDE_VIEWS if width >= 110 and height >= 28 else TABS
        self.set_class(width >= BROAD, "-broad")
        self.set_class(height >= TALL, "-tall")
        if views != self.views:
            self.views = views
            self.show_view(self.preferred_view if self.preferred_view in views else views[0])

    def next_view(self) -> None:
        self.action_show(self.views[(self.views.index(self.view) + 1) % len(self.views)])

    def action_show(self, view: str) -> None:
        """Show the view that the user chose, and remember it for the next start."""
        self.preferred_view = "" if view == self.views[0] else view  # a large terminal has another first view
        self.link.remember({"view": self.preferred_view})
        self.show_view(view)

    def show_view(self, view: str) -> None:
        self.view = view
        room = self.classes & {"-broad", "-tall"}
        self.set_classes([f"-{view}", "-tabs" if self.views == TABS else "-columns", *room])
        self.tabs.update(Content("").join(self.tab(name) for name in TABS))
        if self.controls.is_mounted:
            self.set_focus(self.controls if self.inspector.cursor is None or view == "cache" else self.cursor_pane)

    @property
    def cursor_pane(self) -> Widget:
        return self.trace if self.views == TABS and self.view == "heads" else self.conversation.transcript

    def tab(self, name: str) -> Content:
        label = Content.styled(f" {name.title()} ", CURSOR if name == self.view else MUTED)
        return label.stylize(Style.from_meta({"@click": f"screen.show('{name}')"}))

    @property
    def pane_keys(self) -> list[Key]:
        """The keys of the focused inspector pane, or none if no such pane has the focus."""
        if self.focused is self.conversation.transcript and not self.inspector.engaged:
            return []
        return getattr(self.focused, "KEYS", [])

    def on_descendant_focus(self) -> None:
        if self.pane_keys:
            self.key_bar.show(("Esc", "Back", "app.perform('stop')"), *self.pane_keys, key_for("view"), key_for("help"))
        else:
            self.key_bar.show(*self.KEYS)

    def complain(self, error: str) -> None:
        self.notify(printable(error), severity="error", markup=False)

    def inspect(self) -> None:
        inspector = self.inspector
        if not (inspector.turn and len(inspector.turn)):
            raise UsageError(inspector.trouble or "There is no answer to inspect yet.")
        inspector.choose(inspector.turn, inspector.step or 0)
        if self.view == "cache" or (self.view == "chat" and self.views == WIDE_VIEWS):
            self.show_view(self.views[0])
        self.set_focus(self.cursor_pane)

    def stop(self) -> None:
        self.inspector.release()
        self.set_focus(self.controls)

    def is_typing(self, event: events.Key) -> bool:
        """Whether a key that a pane has let through begins a prompt, and is not one of the inspector's."""
        if not event.is_printable:
            return False
        inspecting = self.inspector.engaged and len(self.inspector.turn or ())  # a saved turn has nothing to inspect
        if self.conversation.has_focus_within and not inspecting:
            return event.character not in ("[", "]", ",", ".")
        return event.key not in self.active_bindings

    def on_transcript_selected(self) -> None:
        """A selection is copied when the button is let go, and what is typed next goes to the prompt."""
        if text := self.get_selected_text():
            answer_actions.copy(self.app, text, "the selection")
            self.set_focus(self.controls)

    def on_text_area_changed(self) -> None:
        self.clear_selection()  # so that Ctrl+C stops the answer again

    def action_copy_text(self) -> None:
        """Handle Ctrl+C."""
        super().action_copy_text()
        desktop.copy(self.app, self.app.clipboard)
        self.clear_selection()

    def chosen_answer(self) -> AnswerEntry:
        answer = self.conversation.chosen
        if answer and answer.turn.running:
            self.conversation.draw_answer()
        if answer is None or not answer.text.strip():
            raise UsageError("There is no answer to copy yet.")
        return answer

    def copy_answer(self) -> None:
        answer = self.chosen_answer()
        answer_actions.copy(self.app, answer.reply or answer.text, "the answer")

    def copy_code(self, number: str) -> None:
        answer_actions.copy_code(self.app, self.chosen_answer(), number)

    def action_copy_block(self, start: int) -> None:
        if isinstance(answer := self.conversation.transcript.clicked, AnswerEntry):
            for fence, code in answer.code_blocks():
                if fence.start + answer.parts()[1] == start:
                    answer_actions.copy(self.app, code, "the code")

    def edit_source(self, number: str) -> None:
        from kvtui.ui.screens.passage import PassageScreen

        sources, top = self.inspector.sources, self.app.screen
        if isinstance(top, PassageScreen):
            source: Source | Citation = top.shown
        elif not sources:
            raise UsageError("There is no source to open yet. Ask a question first.")
        elif number:
            source = (cited := self.inspector.text_sources)[answer_actions.numbered(number, cited, "source")]
        else:
            source = sources[self.inspector.source]
        if top.in_turn if isinstance(top, PassageScreen) else getattr(source, "in_turn", False):
            raise UsageError(f"That is {source.place} of this conversation, and not a file. Choose another source.")
        self.app.run_worker(answer_actions.edit(self.app, self.link, source), group="editor", exclusive=True)

    def action_page(self, by: int) -> None:
        transcript = self.conversation.transcript
        transcript.scroll_relative(y=by * transcript.size.height, animate=False)

    def action_token(self, by: int) -> None:
        self.inspector.move(by)

    def action_answer(self, by: int) -> None:
        self.inspector.move_turn(by)

    def action_metric(self, by: int) -> None:
        names = list(METRICS)
        self.inspector.colour_by(names[(names.index(self.inspector.metric) + by) % len(names)])

    def action_peak(self) -> None:
        self.inspector.peak = not self.inspector.peak
        self.inspector.tell()

    def action_all(self) -> None:
        self.inspector.pin(Scope())

    def action_layer(self) -> None:
        if view := self.inspector.view:
            layer = self.inspector.scope.layer
            self.inspector.pin(Scope(view.digest.strongest_head().layer if layer is None else layer))

    def action_strongest(self) -> None:
        if view := self.inspector.view:
            self.inspector.pin(view.digest.strongest_head())

    def action_reader(self) -> None:
        """Cycle through the heads that read the chosen source, and then back to all heads."""
        scopes = [*(scope for scope, _ in self.inspector.readers), Scope()]
        scope = self.inspector.scope
        self.inspector.pin(scopes[(scopes.index(scope) + 1) % len(scopes) if scope in scopes else 0])

    def action_zoom(self, factor: float) -> None:
        if self.inspector.view and not self.trace.region:
            self.show_view("heads")
        self.trace.scale(factor)

    def action_open_source(self, rank: int = 0) -> None:
        if self.inspector.view and self.inspector.view.digest.watched:
            for source in self.inspector.sources[rank : rank + 1]:
                self.action_open_passage(source.peak)
        elif self.inspector.turn and self.inspector.turn.cited:
            self.open_saved(self.inspector.turn, rank)

    def action_open_cited(self, rank: int) -> None:
        if turn := self.inspector.turn:
            self._citation_to_open = turn, rank
            self.inspector.invalidate()

    def open_awaited(self) -> None:
        if self._citation_to_open:
            (turn, rank), view = self._citation_to_open, self.inspector.view
            if view is None or view.step is None or self.inspector.turn is not turn:
                self._citation_to_open = None
                if view and view.turn is turn:
                    self.action_open_passage(turn.cited[rank].peak)
                else:
                    self.open_saved(turn, rank)

    def open_saved(self, turn: AnswerTokens, rank: int) -> None:
        from kvtui.ui.screens.passage import SavedPassageScreen

        if self.app.screen is self:
            self.app.push_screen(SavedPassageScreen(turn.cited, rank))

    def action_open_passage(self, position: int) -> None:
        from kvtui.ui.screens.passage import ContextPassageScreen

        if self.inspector.view and self.app.screen is self:
            self.app.push_screen(ContextPassageScreen(self.inspector.view, position))
