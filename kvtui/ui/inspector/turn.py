"""One answer's tokens, without their picks, and the choice of heads to look at."""

from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from kvtui.messages import Examined, Step
from kvtui.units import printable


class Scope(NamedTuple):
    """One head, one layer, or everything. A layer is counted among those with full attention."""

    layer: int | None = None
    head: int | None = None

    @property
    def key(self) -> tuple[int, ...]:
        """Into an array of [layers, heads, ...]."""
        return tuple(part for part in self if part is not None)

    def name(self, layers: list[int]) -> str:
        if self.layer is None:
            return "All heads"
        return f"Layer {layers[self.layer]}" + ("" if self.head is None else f", head {self.head}")


@dataclass(eq=False)
class Turn:
    first: int  # its first step, counted since the cache was opened
    number: int | None  # as `Examine` counts; None once the model has forgotten it
    running: bool = True
    pieces: list[str] = field(default_factory=list)  # fit for a terminal
    starts: list[int] = field(default_factory=lambda: [0])  # of each piece in the text, and then its end
    probabilities: list[float | None] = field(default_factory=list)
    exact: dict[int, Examined] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.pieces)

    def __bool__(self) -> bool:
        return True

    def extend(self, steps: list[Step]) -> None:
        pieces = [text if (text := step.text).isprintable() else printable(text).expandtabs(4) for step in steps]
        self.pieces += pieces
        self.starts[-1:] = accumulate(map(len, pieces), initial=self.starts[-1])
        self.probabilities += [step.probability for step in steps]
