"""Questions, answers, notices, and questions to start from."""

from textual.app import ComposeResult
from textual.containers import Vertical
from textual.content import Content
from textual.widgets import OptionList

from kvtui.messages import (
    Answered,
    AnswerStarted,
    Ask,
    Branch,
    Closed,
    Done,
    Event,
    IndexBuilt,
    NewConversation,
    Notice,
    Open,
    Ready,
    TailChecked,
    Tokens,
)
from kvtui.ui.inspector.answers import AnswerTokens
from kvtui.ui.inspector.state import Inspector
from kvtui.ui.phrases import MUTED, one_line
from kvtui.ui.widgets.entries import WARNING, AnswerEntry, QuestionEntry, TranscriptEntry
from kvtui.ui.widgets.transcript import Transcript

SUGGESTIONS = 6
# Warnings and errors have a sign, so that they show without colour.
KINDS = {"notice": ("", MUTED), "warning": ("! ", WARNING), "error": ("✗ ", "$text-error")}


class ConversationPane(Vertical):
    BORDER_TITLE = "Conversation"

    def __init__(self, inspector: Inspector, suggesting: bool) -> None:
        super().__init__(classes="pane")
        self.inspector, self.link, self.suggesting = inspector, inspector.link, suggesting
        self.transcript = Transcript(inspector)
        self.entries = self.transcript.entries
        self.suggestions = OptionList(id="suggestions")
        self.suggestions.border_title = "Try asking"
        self.suggestions.border_subtitle = "↓ and Enter, or click"
        self.suggestions.display = False
        self.unasked: list[str] = []
        self.waiting: QuestionEntry | None = None  # a question that the engine has not taken up yet
        self.answer: AnswerEntry | None = None
        self.opening: list[TranscriptEntry] = []  # notices of the running `Open`, which outlive its `Ready`
        self.answers: dict[str, AnswerEntry] = {}  # by turn, so that a branch that comes back has its tokens
        self.outdated = False  # another cache has opened, and whether these turns go on is not known yet

    def compose(self) -> ComposeResult:
        yield self.transcript
        yield self.suggestions

    def on_mount(self) -> None:
        self.link.follow(self)

    @property
    def chosen_key(self) -> str | None:
        """The id of the turn that the user chose, or else of the last."""
        return self.inspector.turn.key or None if self.inspector.turn else None

    @property
    def chosen(self) -> AnswerEntry | None:
        answers = (entry for entry in reversed(self.entries) if isinstance(entry, AnswerEntry))
        return next((answer for answer in answers if answer.turn is self.inspector.turn), None)

    def hear(self, event: Event) -> None:
        match event:
            case Ready() | Closed():
                for answer in self.answers.values():
                    answer.turn.forget_tokens()
                self.unasked = list(event.suggestions) if isinstance(event, Ready) else []
                self.outdated = isinstance(event, Ready)
                if self.outdated and not (self.link.opening and self.inspector.turns):
                    self.start_over()
                self.suggest()
            case Branch():
                self.show_branch(event)
            case Done(command=NewConversation(), outcome="ok"):
                self.start_over()
            case Notice():
                self.note(event.text, "warning" if event.warning else "notice")
            case IndexBuilt():
                self.note(f"{event.spec}: {event.report}")
            case Done(command=Open()):
                if self.outdated:
                    self.start_over()
                self.opening = []
            case AnswerStarted():
                question = self.waiting or self.expect(event.prompt)
                self.waiting, self.answer = None, AnswerEntry(self.inspector.turns[-1], event.thinking)
                question.turn, question.branch = self.answer.turn, event.branch
                self.answers[event.turn] = self.answer
                self.add(self.answer)
                self.transcript.changed(question)
            case Tokens() if self.link.live:
                self.draw_answer()
            case Answered() if self.answer:
                self.answer.finish(event)
                self.transcript.changed(self.answer)
            case TailChecked() if self.answer:
                self.answer.add_check(event)
                self.transcript.changed(self.answer)
            case Done(command=Ask()):
                if event.outcome != "ok" and self.answer and not self.answer.figures:
                    self.draw_answer()
                self.answer = None
                self.suggest()

    def draw_answer(self) -> None:
        if self.answer:
            self.answer.catch_up()
            self.transcript.changed(self.answer)

    def add(self, entry: TranscriptEntry) -> None:
        self.entries.insert(len(self.entries) - (self.waiting is not None), entry)
        self.transcript.changed(entry)

    def note(self, text: str, kind: str = "notice") -> TranscriptEntry:
        sign, style = KINDS[kind]
        self.add(note := TranscriptEntry(sign + text, style))
        self.transcript.following |= kind == "error"
        if any(isinstance(job, Open) for job in self.link.jobs[:1]):
            self.opening.append(note)
        return note

    def expect(self, prompt: str) -> QuestionEntry:
        """Show a question at once; the engine may be busy for a while yet."""
        self.add(question := QuestionEntry(prompt))
        self.waiting, self.transcript.following, self.suggestions.display = question, True, False
        return question

    def withdraw(self) -> bool:
        """Remove a question that the engine never started on, and return whether there was one."""
        if self.waiting is None:
            return False
        self.entries.remove(self.waiting)
        self.waiting = None
        self.transcript.changed()
        return True

    def show_branch(self, branch: Branch) -> None:
        entries: list[TranscriptEntry] = []
        for number, turn in enumerate(branch.turns):
            if turn.id not in self.answers:
                saved = AnswerTokens(0, None, running=False, key=turn.id, cited=turn.answered.sources)
                self.answers[turn.id] = AnswerEntry(saved, turn.thinking)
                self.answers[turn.id].finish(turn.answered)
            answer, question = self.answers[turn.id], QuestionEntry(turn.answered.prompt)
            answer.turn.number = number if turn.held else None
            question.turn, question.branch = answer.turn, turn.branch
            entries += [TranscriptEntry(turn.note, MUTED)] * bool(turn.note) + [question, answer]
        self.replace(entries + [TranscriptEntry(branch.note, MUTED)] * bool(branch.note))

    def start_over(self) -> None:
        self.answers.clear()
        self.replace([])

    def replace(self, entries: list[TranscriptEntry]) -> None:
        turns = [entry.turn for entry in entries if isinstance(entry, AnswerEntry)]
        self.transcript.following |= turns != self.inspector.turns  # else the user reads on where they were
        self.inspector.show_turns(turns)
        self.entries[:] = [*entries, *self.opening, *filter(None, [self.waiting])]
        self.answer, self.outdated = None, False
        self.transcript.changed()
        self.suggest()

    def suggest(self) -> None:
        """Show the suggested questions, until the first one is asked."""
        shown = self.unasked[:SUGGESTIONS] if self.suggesting and not self.inspector.turns else []
        self.suggestions.set_options(Content.styled("› ", "$text-accent") + one_line(question) for question in shown)
        self.suggestions.highlighted = 0 if shown else None
        self.suggestions.display = bool(shown) and not self.link.answering
