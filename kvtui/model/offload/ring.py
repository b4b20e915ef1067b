"""Copying layers to the GPU ahead of their turn, on a second stream."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from kvtui.backends.backend import Backend
from kvtui.backends.lanes import Copies


class Ring:
    """Buffers in VRAM that layers take in turn. Each is refilled on a second stream as soon as its layer is done."""

    def __init__(self, backend: Backend, size: int, count: int) -> None:
        self.lane, self._buffers = backend.new_lane(), [backend.empty([size], torch.uint8) for _ in range(count)]
        self.layers: dict[int, Copies] = {}  # by layer number
        self._filled: dict[int, int] = {}  # the layer that each buffer holds for the running pass

    def buffer(self, number: int) -> Tensor:
        return self._buffers[number % len(self._buffers)]

    def start(self) -> None:
        firsts = {number % len(self._buffers): number for number in sorted(self.layers, reverse=True)}
        for number in sorted(firsts.values()):
            self._fill(number)

    def wait(self, number: int) -> None:
        self.lane.wait(number % len(self._buffers))

    def done(self, number: int) -> None:
        count = len(self._buffers)
        del self._filled[number % count]
        if later := [each for each in self.layers if each > number and (each - number) % count == 0]:
            self._fill(min(later))

    def _fill(self, number: int) -> None:
        self._filled[number % len(self._buffers)] = number
        self.lane.fill(number % len(self._buffers), self.layers[number])

    def _settle(self) -> list[int]:
        held, self._filled = sorted(self._filled.values()), {}
        for number in held:
            self.wait(number)
        return held

    @contextmanager
    def one_pass(self) -> Iterator[None]:
        """If another pass is under way, its layers are copied in again after this one."""
        outer = self._settle()
        try:
            yield
        finally:
            self._settle()
            for number in outer:
                self._fill(number)
                self.wait(number)
