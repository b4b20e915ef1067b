"""Going back in a conversation: answering again, editing a question, undoing, and flipping between branches."""

from kvtui.errors import UsageError
from kvtui.messages import Flip, Trim, Undo
from kvtui.ui.link import Asked, Link
from kvtui.ui.screens.main import STILL_RUNNING, MainScreen
from kvtui.ui.specs import canonical
from kvtui.units import counted


class TurnActions:
    """Each acts on the turn that the user chose in the transcript, or else on the last."""

    def __init__(self, link: Link, main: MainScreen) -> None:
        self.link, self.main = link, main

    def regenerate(self, spec: str) -> None:
        turn = self._chosen()
        self.main.ask(turn.prompt, turn.id, canonical(spec) if spec else None, typed=False)

    def go_on(self) -> None:
        turn = self._chosen()
        self.main.ask(turn.prompt, turn.id, typed=False, continues=True)

    def edit(self, number: str) -> None:
        """Put a question in the prompt for editing. Repeating this moves to the question before."""
        turns, turn = self.link.asked, self._chosen()
        if number:
            if not (number.isdecimal() and len(number) < 20 and 1 <= int(number) <= len(turns)):
                raise UsageError(f"There are {counted(len(turns), 'question')}. Write it like /edit {len(turns)}.")
            turn = turns[int(number) - 1]
        elif self.main.editing in turns:
            turn = turns[max(turns.index(self.main.editing) - 1, 0)]
        self.main.edit(turn)

    def undo(self) -> None:
        is_waiting = self.link.branch and self.link.branch.waiting and not self.link.asked
        self.link.send(Undo(None if is_waiting else self._chosen().id))

    def flip(self, by: str) -> None:
        """Switch branches. A click gives a direction; the key gives none, and first restores what was undone."""
        self._require_idle()
        chosen, last = self.main.conversation.chosen_key, self.link.asked[-1].id if self.link.asked else None
        self.main.flip(Flip(chosen if by or chosen != last else None, -1 if by == "-1" else 1))

    def trim(self, keep: str) -> None:
        self._require_idle()
        if keep and not (keep.isdecimal() and len(keep) < 20):
            raise UsageError(f"{keep[:40]!r} is not a number of turns to keep. Write it like /trim 2.")
        self.link.send(Trim(int(keep) if keep else None))

    def _chosen(self) -> Asked:
        self._require_idle()
        if not (turns := self.link.asked):
            raise UsageError("This conversation has no question yet.")
        return next((turn for turn in turns if turn.id == self.main.conversation.chosen_key), turns[-1])

    def _require_idle(self) -> None:
        if self.link.answering:
            raise UsageError(STILL_RUNNING)
