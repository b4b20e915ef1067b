"""The latest steps in memory, and the others read back from the recording."""

from collections import OrderedDict
from collections.abc import Callable

from msgspec.structs import replace

from kvtui.errors import KvtuiError
from kvtui.messages import Step

MAX_BYTES = 32 * 2**20
_OVERHEAD = 1024  # of a step's objects, so that steps without picks are bounded too


def _size(step: Step) -> int:
    return len(step.metrics) + len(step.positions) + len(step.weights) + _OVERHEAD


class Steps:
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
