"""What a retriever can tell a watcher beyond its partial. One whose picks say it all needs nothing from here."""

from typing import NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from kvtui.kernels.partial import Partial


class Watched(NamedTuple):
    context: Partial  # with picks, though perhaps only the last query's
    opening: Tensor | None = None  # [heads, 1, keys]: that query's scores for the opening, where every key was read
    read: Tensor | None = None  # [heads, queries]: the lse without the tail, where more keys were read than picked


@runtime_checkable
class Watchable(Protocol):
    def watch(self, layer: int, query: Tensor, n: int, opening: int) -> Watched:
        """In place of `attend`. One that reads every key picks the n strongest. The context holds `opening` keys."""
