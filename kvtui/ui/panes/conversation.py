"""Questions, answers, notices, and questions to start from."""

from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.content import Content
from textual.geometry import Size
from textual.message import Message
from textual.reactive import Reactive
from textual.widget import Widget
from textual.widgets import OptionList, Static

from kvtui.messages import (
    Answered,
    AnswerStarted,
    Ask,
    Closed,
    Done,
    Event,
    NewConversation,
    Notice,
    Open,
    Ready,
    TailChecked,
    Tokens,
)
from kvtui.ui.link import Link
from kvtui.ui.phrases import one_line, plain
from kvtui.ui.widgets.answer import Answer
from kvtui.ui.widgets.pace import TEXT_INTERVAL_S, Pace

MAX_ENTRIES = 300  # every entry adds to the cost of a layout
MAX_QUESTION = 2000


class ConversationPane(VerticalScroll):
    BORDER_TITLE = "Conversation"
    virtual_size = Reactive(Size(0, 0), repaint=False)  # as for an answer's blocks: one layout for a new line

    class Suggested(Message):
        def __init__(self, question: str) -> None:
            super().__init__()
            self.question = question

    def __init__(self, link: Link) -> None:
        super().__init__(classes="pane")
        self.link = link
        self.pace = Pace(self, self.draw_answer, TEXT_INTERVAL_S)
        self.suggestions = OptionList(id="suggestions")
        self.suggestions.border_title = "Try asking"
        self.suggestions.border_subtitle = "↓ and Enter, or click"
        self.suggestions.display = False
        self.unasked: list[str] = []
        self.entries: list[Widget] = []
        self.waiting: Static | None = None  # a question that the engine has not taken up yet
        self.answer: Answer | None = None
        self.opening: list[Widget] = []  # notices of the running `Open`, which outlive its `Ready`

    def compose(self) -> ComposeResult:
        yield self.suggestions

    def on_mount(self) -> None:
        self.link.follow(self)

    def hear(self, event: Event) -> None:
        match event:
            case Ready():
                self.start_over(keep=self.opening)
            case Closed():
                self.note("That text is closed, and its conversation with it.")
                self.unasked = []
                self.suggest()
            case Done(command=NewConversation(), outcome="ok"):
                self.start_over(keep=[])
            case Notice():
                note = self.note(event.text, "warning" if event.warning else "notice")
                if any(isinstance(job, Open) for job in self.link.jobs[:1]):
                    self.opening.append(note)
            case Done(command=Open()):
                self.opening = []
            case AnswerStarted():
                if self.waiting is None:
                    self.expect(event.prompt)
                self.waiting, self.answer = None, Answer(event.thinking)
                self.unasked = [question for question in self.unasked if question != event.prompt]
                self.add(self.answer)
            case Tokens() if self.answer:
                self.answer.extend([step.text for step in event.steps])
                if self.link.live:
                    self.pace.request()
            case Answered() if self.answer:
                self.answer.finish(event)
            case TailChecked() if self.answer:
                self.answer.add_check(event)
            case Done(command=Ask()):
                if self.answer and event.outcome != "ok":
                    self.answer.draw()
                self.answer = None
                self.suggest()

    def draw_answer(self) -> None:
        if self.answer:
            self.answer.draw()

    def watch_virtual_size(self) -> None:
        # Textual's anchor also pulls a short conversation down to the foot of the pane, so it waits for a long one.
        long = self.virtual_size.height > self.size.height > 0
        if long != self.is_anchored:
            self.anchor(long)
            if not long:
                self.scroll_home(animate=False, immediate=True)

    def add(self, entry: Widget) -> None:
        self.entries.append(entry)
        self.mount(entry, before=self.waiting or self.suggestions)
        if len(self.entries) > MAX_ENTRIES and self.entries[0] not in (self.waiting, self.answer):
            self.entries.pop(0).remove()

    def note(self, text: str, kind: str = "notice") -> Static:
        """`kind` is notice, warning or error. The last two have a sign, so that they show without colour."""
        note = Static(plain({"warning": "! ", "error": "✗ "}.get(kind, "") + text), classes=kind)
        self.add(note)
        if kind == "error":
            self.scroll_end(animate=False)
        return note

    def expect(self, prompt: str) -> None:
        """Show a question at once; the engine may be busy for a while yet."""
        more = len(prompt) - MAX_QUESTION
        shown = prompt if more <= 0 else f"{prompt[:MAX_QUESTION]}… and {more:,} more characters"
        question = Static(Content.styled("› ", "$text-accent") + plain(shown), classes="question")
        self.add(question)
        self.waiting = question
        self.suggestions.display = False
        self.scroll_end(animate=False)

    def withdraw(self) -> bool:
        """Take back a question that was never taken up, and say whether there was one."""
        if self.waiting is None:
            return False
        self.entries.remove(self.waiting)
        self.waiting.remove()
        self.waiting = None
        return True

    def start_over(self, keep: list[Widget]) -> None:
        kept = [entry for entry in self.entries if entry in keep or entry is self.waiting]
        self.remove_children([entry for entry in self.entries if entry not in kept])
        self.entries, self.answer = kept, None
        self.unasked = list(self.link.ready.suggestions) if self.link.ready else []
        self.suggest()

    def suggest(self) -> None:
        # Once there is an answer to read, the suggestions should not push it out of sight.
        answered = any(isinstance(entry, Answer) for entry in self.entries)
        shown = self.unasked[: 2 if answered else 6]
        self.suggestions.set_options(Content.styled("› ", "$text-accent") + one_line(question) for question in shown)
        self.suggestions.highlighted = 0 if shown else None
        self.suggestions.display = bool(shown) and not self.link.answering

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        event.stop()
        self.post_message(self.Suggested(self.unasked[event.option_index]))
