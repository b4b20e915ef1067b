"""A recording's conversations as they stood at its end, after turns were restored, replaced and undone."""

from dataclasses import dataclass, field, replace

from kvtui.chat.context_text import ChatText
from kvtui.messages import Answered, AnswerStarted, Branch, ShownTurn


@dataclass
class RecordedTurn:
    prompt: str
    first: int  # its first step, counted over the whole recording
    count: int = 0
    answered: Answered | None = None  # None if it failed, or the recording ends first
    conversation: int = 0  # counted from 0, over those that have a turn
    id: str = ""  # empty in format 1
    thinking: bool = False  # the answer begins inside a reasoning block
    note: str = ""  # what changed just before it
    restored: bool = False  # it was answered before the recording began, and so has no steps
    chat: ChatText | None = None  # the earlier turns that were in its context

    @property
    def steps(self) -> range:
        return range(self.first, self.first + self.count)


@dataclass
class Conversations:
    turns: list[RecordedTurn] = field(default_factory=list)  # every answer that was generated, in order
    branches: list[list[RecordedTurn]] = field(default_factory=list)  # of each conversation, the one last in view
    notes: dict[int, str] = field(default_factory=dict)  # by conversation: what has changed since its last turn
    latest: int = 0  # the conversation last in view
    _numbers: dict[str, int] = field(default_factory=dict)  # by a conversation's id
    _by_id: dict[str, RecordedTurn] = field(default_factory=dict)
    _first_notes: dict[str, str] = field(default_factory=dict)  # by id: what was added before its first turn
    _ended: bool = True

    def end(self) -> None:
        self._ended = True

    def ask(self, started: AnswerStarted, first: int) -> None:
        number = self._enter(started.conversation)
        turn = RecordedTurn(started.prompt, first, conversation=number, id=started.turn, thinking=started.thinking)
        turn.note = self.notes.pop(number, self._first_notes.pop(started.conversation, ""))
        self.turns.append(turn)
        self.branches[number].append(turn)
        if turn.id:
            self._by_id[turn.id] = turn

    def show(self, branch: Branch) -> None:
        if branch.turns or branch.conversation in self._numbers:
            number = self._enter(branch.conversation)
            self.branches[number] = [self._shown(turn, number) for turn in branch.turns]
            self.notes[number] = branch.note
        else:
            self._first_notes[branch.conversation] = branch.note

    def _shown(self, shown: ShownTurn, number: int) -> RecordedTurn:
        if recorded := self._by_id.get(shown.id):
            return replace(recorded, conversation=number, note=shown.note)
        answered = shown.answered
        return RecordedTurn(answered.prompt, 0, 0, answered, number, shown.id, shown.thinking, shown.note, True)

    def _enter(self, name: str) -> int:
        """Make this conversation the current one, and return its number. One without an id lasts until `end`."""
        if name in self._numbers:
            self.latest = self._numbers[name]
        elif name or self._ended:
            self.latest = len(self.branches)
            self.branches.append([])
        if name:
            self._numbers[name] = self.latest
        self._ended = False
        return self.latest
