"""The answers that the inspector can show: their tokens, and a bounded store of their steps."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from kvtui.errors import KvtuiError
from kvtui.messages import Examined, Step
from kvtui.messages.citations import Citation

if TYPE_CHECKING:
    from kvtui.chat.context_text import ChatText

MAX_BYTES = 32 * 2**20
_OVERHEAD = 1024  # of a step's objects, so that steps without picks are bounded too


class Scope(NamedTuple):
    """One head, one layer, or everything. A layer is counted among those with full attention."""

    layer: int | None = None
    head: int | None = None

    @property
    def key(self) -> tuple[int, ...]:
        """The index of these heads in an array of [layers, heads, ...]."""
        return tuple(part for part in self if part is not None)

    def name(self, layers: list[int]) -> str:
        if self.layer is None:
            return "All heads"
        return f"Layer {layers[self.layer]}" + ("" if self.head is None else f", head {self.head}")


@dataclass(eq=False)
class AnswerTokens:
    """One answer's tokens. An answer from an earlier run or another cache has none, and only its citations."""

    first: int  # its first step, counted since the cache was opened
    number: int | None  # as `Examine` counts; None once the model has forgotten it
    running: bool = True
    pieces: list[str] = field(default_factory=list)  # as the model wrote them
    starts: list[int] = field(default_factory=lambda: [0])  # of each piece in the text, and then its end
    probabilities: list[float | None] = field(default_factory=list)
    exact: dict[int, Examined] = field(default_factory=dict)
    key: str = ""  # its id in the saved conversation
    cited: Sequence[Citation] = ()
    chat: "ChatText | None" = None  # the earlier turns that were in its context

    def __len__(self) -> int:
        return len(self.pieces)

    def __bool__(self) -> bool:
        return True

    def extend(self, steps: list[Step]) -> None:
        pieces = [step.text for step in steps]
        self.pieces += pieces
        self.starts[-1:] = accumulate(map(len, pieces), initial=self.starts[-1])
        self.probabilities += [step.probability for step in steps]

    def forget_tokens(self) -> None:
        self.pieces, self.starts, self.probabilities, self.exact = [], [0], [], {}
        self.number, self.running, self.chat = None, False, None


def _size(step: Step) -> int:
    return len(step.metrics) + len(step.positions) + len(step.weights) + len(step.errors) + _OVERHEAD


class StepStore:
    def __init__(self, read: Callable[[int], Step] | None) -> None:
        self._read = read
        self._held: OrderedDict[int, Step] = OrderedDict()
        self.nbytes = 0

    def keep(self, index: int, step: Step) -> None:
        if index not in self._held:
            self._held[index] = replace(step, indices=None)
            self.nbytes += _size(step)
        while self.nbytes > MAX_BYTES and len(self._held) > 1:
            self.nbytes -= _size(self._held.popitem(last=False)[1])

    def __getitem__(self, index: int) -> Step:
        if index not in self._held:
            if self._read is None:
                raise KvtuiError("These tokens are no longer in memory, and there is no recording to read them from.")
            self.keep(index, self._read(index))
        self._held.move_to_end(index)
        return self._held[index]
