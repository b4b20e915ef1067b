"""A conversation as a tree of turns, and the branch of it that is in view."""

import uuid
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from msgspec import Struct
from msgspec.structs import asdict, replace

from kvtui.corpus.names import sources_of
from kvtui.errors import KvtuiError
from kvtui.kv.manifest import MANIFEST, Origin
from kvtui.messages import AddedSource, Answered, Branch, Settings, ShownTurn
from kvtui.messages.computation import Computation


def new_id() -> str:
    """Random, so that two programs can add to one conversation without asking each other."""
    return uuid.uuid4().hex


class Place(Struct, frozen=True):
    """The cache that a turn was asked on."""

    folder: str
    origin: Origin

    @property
    def fingerprint(self) -> str:
        return Path(self.folder).name

    def shares_text(self, other: "Place") -> bool:
        """Whether the two texts have a path in common. The files' contents are not compared."""
        return not set(sources_of(self.origin.dataset)).isdisjoint(sources_of(other.origin.dataset))

    def applied_to(self, settings: Settings) -> Settings:
        """Return settings that open this cache. If it was deleted, they name its text's current files."""
        saved = self.folder if Path(self.folder, MANIFEST).exists() else None
        trusted = settings.trusts(self.origin.model)
        return replace(settings, **asdict(self.origin), saved=saved, trust_remote_code=trusted)


class AddedFile(Struct, frozen=True):
    name: str
    blocks: list[str]  # its text, or its pages
    paged: bool = False


class Addition(Struct, frozen=True):
    """Files, a paste or a system prompt, which the model reads just before a question."""

    id: str
    note: str  # for the transcript
    files: list[AddedFile] = []  # without those that the conversation had already
    source: AddedSource | None = None
    mention: str = ""  # as in `ToAdd`, unless it was read again because it changed
    system: str = ""


def latest_sources(additions: Iterable[Addition]) -> list[AddedSource]:
    """Paths that were added several times count as they were last."""
    return list({each.source.asked.paths: each.source for each in additions if each.source}.values())


def latest_system(additions: Iterable[Addition]) -> str:
    return ["", *(each.system for each in additions if each.system)][-1]


class Turn(Struct, frozen=True):
    id: str
    parent: str | None
    place: Place
    answered: Answered
    computation: Computation | None = None  # None if it failed, or ended before a token: the model never sees it
    dropped: int = 0  # how many of the branch's oldest turns the model did not see
    thinking: bool = False  # the answer began inside a reasoning block
    note: str = ""  # what had changed since the turn before
    asked: float = 0.0  # seconds since the epoch
    added: tuple[str, ...] = ()  # the ids of the additions before its question. Branches share them

    @property
    def reply(self) -> str:
        """The answer without its reasoning."""
        answer = self.answered.answer
        if self.thinking or answer.lstrip().startswith("<think>"):
            return answer.partition("</think>")[2].lstrip()
        return answer


@dataclass(eq=False)
class ChatTree:
    place: Place | None = None  # where the next turn is to be asked
    id: str = field(default_factory=new_id)
    turns: dict[str, Turn] = field(default_factory=dict)  # the oldest first
    head: str | None = None  # the last turn in view
    dropped: int = 0  # for the next turn
    additions: dict[str, Addition] = field(default_factory=dict)  # the oldest first
    waiting: tuple[str, ...] = ()  # the additions that no question has followed yet

    @property
    def is_empty(self) -> bool:
        return not (self.turns or self.additions)

    def copy(self) -> "ChatTree":
        return ChatTree(self.place, self.id, {**self.turns}, self.head, self.dropped, {**self.additions}, self.waiting)

    def keep(self, additions: list[Addition]) -> tuple[str, ...]:
        """Returns their ids."""
        self.additions |= {each.id: each for each in additions}
        return tuple(each.id for each in additions)

    def by_ids(self, ids: Iterable[str]) -> list[Addition]:
        return [self.additions[each] for each in ids]

    def added_in(self, turns: Iterable[Turn]) -> list[Addition]:
        """What the model has read with these turns."""
        return self.by_ids(each for turn in turns if turn.computation for each in turn.added)

    def turn(self, turn_id: str) -> Turn:
        if turn_id not in self.turns:
            raise KvtuiError("That turn belongs to another conversation. Choose one of this conversation's.")
        return self.turns[turn_id]

    def path(self, last: str | None) -> list[Turn]:
        """The turns from the conversation's first to this one."""
        turns = []
        while last is not None:
            turns.append(turn := self.turn(last))
            last = turn.parent
        return turns[::-1]

    def children(self) -> dict[str | None, list[str]]:
        found = defaultdict(list)
        for turn in self.turns.values():
            found[turn.parent].append(turn.id)
        return found

    def put(self, turn: Turn) -> None:
        """Add a turn, or a later state of one, and bring its branch into view."""
        self.update(turn)
        self.go_to(turn.id)

    def update(self, turn: Turn) -> None:
        """What was added goes on waiting until a turn has read it."""
        self.turns[turn.id] = turn
        self.waiting = tuple(each for each in self.waiting if not (turn.computation and each in turn.added))

    def go_to(self, head: str | None) -> None:
        self.head, self.dropped = head, self.turn(head).dropped if head else 0
        read = {each.id for each in self.added_in(self.path(head))}
        self.waiting = tuple(each for each in self.waiting if each not in read)

    def undo(self, turn_id: str | None) -> None:
        """What was added before the turn waits again. What its question named goes with it."""
        if (turn_id := turn_id or self.head) is None:
            raise KvtuiError("There is no turn to undo.")
        turn = self.turn(turn_id)
        self.waiting = tuple(each.id for each in self.added_in([turn]) if not each.mention) + self.waiting
        self.go_to(turn.parent)

    def flip(self, turn_id: str | None, by: int) -> None:
        """Switch to a sibling branch. If no turn is given and something was undone, restore that instead."""
        children = self.children()
        if turn_id is None and children[self.head]:
            self.go_to(self._newest_under(children[self.head]))
            return
        for turn in reversed(self.path(turn_id or self.head)):
            if len(siblings := children[turn.parent]) > 1:
                self.go_to(self._newest_under([siblings[(siblings.index(turn.id) + by) % len(siblings)]]))
                return
        raise KvtuiError("There is no other branch here. Answering again, or editing a question, makes one.")

    def _newest_under(self, roots: Iterable[str]) -> str:
        under = dict.fromkeys(roots)
        newest = next(reversed(under))
        for turn in self.turns.values():
            if turn.id in under or turn.parent in under:
                under[newest := turn.id] = None
        return newest

    def among_siblings(self, turn: Turn, children: dict[str | None, list[str]]) -> tuple[int, int]:
        return children[turn.parent].index(turn.id) + 1, len(children[turn.parent])

    def branch(
        self,
        last: str | None,
        note: str = "",
        held: Iterable[str] = (),
        dropped: int | None = None,
        coming: list[Addition] | None = None,
    ) -> Branch:
        """`dropped` and `coming`, which is what the next turn adds, are the tree's own unless they are given."""
        children, held, path = self.children(), set(held), self.path(last)
        coming = self.by_ids(self.waiting) if coming is None else coming
        seen = self.added_in(path[self.dropped if dropped is None else dropped :]) + coming
        shown = [
            ShownTurn(
                turn.id, turn.answered, turn.thinking, self.among_siblings(turn, children), turn.note, turn.id in held
            )
            for turn in path
        ]
        system = latest_system(self.added_in(path) + coming)
        return Branch(self.id, shown, with_additions(note, coming), latest_sources(seen), system, len(self.waiting))


def with_additions(note: str, additions: list[Addition]) -> str:
    return " ".join(filter(None, (note, *(each.note for each in additions))))
