"""Where a context's sketches and rows lie, given the VRAM that the weights and the steps leave. Sizes are bytes."""

import math
from typing import NamedTuple

_LEAST_ROW_CACHE, _AMPLE_ROW_CACHE, _MOST_ROW_CACHE = 2**26, 2**27, 2**31
_ROWS_SHARE = 0.5  # of the spare VRAM. The rest is for long conversations, served prompts and other retrievers


class ContextPlacement(NamedTuple):
    sketches: int  # in VRAM
    rows: int  # in VRAM: all of K and V, a cache of recent rows, or an arena
    has_all_rows: bool
    value_layers_in_ram: int  # of the values' sketch
    ram: int

    @property
    def vram(self) -> int:
        return self.sketches + self.rows


class ContextBytes(NamedTuple):
    rows: int  # all of K and V
    least_rows: int  # in VRAM
    most_rows: int  # that are of use there
    sketches: int = 0  # a retriever that has any reads single rows, which it can do from RAM
    value_codes: int = 0  # one layer's part of `sketches` that can stay in RAM
    layers: int = 0
    is_packed: bool = False  # packed rows always lie in RAM

    @staticmethod
    def for_search(rows: int, sketch: int, value_codes: int, layers: int, is_packed: bool) -> "ContextBytes":
        """With `value_codes`, the values have a sketch too, and recent rows are cached."""
        least, most = (min(rows, size) if value_codes else 0 for size in (_LEAST_ROW_CACHE, _MOST_ROW_CACHE))
        return ContextBytes(rows, least, most, sketch * (2 if value_codes else 1), value_codes, layers, is_packed)

    @property
    def least(self) -> int:
        """The VRAM without which it cannot run."""
        return self.sketches - self.layers * self.value_codes + self.least_rows

    @property
    def ample(self) -> int:
        """The VRAM beyond which it gains little."""
        return self.sketches + min(self.most_rows, _AMPLE_ROW_CACHE if self.sketches else self.most_rows)

    def place(self, spare: int) -> ContextPlacement:
        left = spare - self.sketches
        if not self.sketches:
            held = max(self.least_rows, min(self.most_rows, left))
            return ContextPlacement(0, held, held == self.rows, 0, 0 if held == self.rows else self.rows)
        if self.rows <= left * _ROWS_SHARE and not self.is_packed:
            return ContextPlacement(self.sketches, self.rows, True, 0, 0)
        short = self.least_rows - left
        moved = min(self.layers, math.ceil(short / self.value_codes)) if short > 0 and self.value_codes else 0
        wanted = max(self.least_rows, min(left, _AMPLE_ROW_CACHE), int(left * _ROWS_SHARE))
        codes = moved * self.value_codes
        return ContextPlacement(self.sketches - codes, min(self.most_rows, wanted), False, moved, self.rows + codes)
