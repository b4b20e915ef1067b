"""Exact attention over K and V that need not fit VRAM: a prefix is resident, and the rest streams through a ring."""

import bisect
import functools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from kvtui.backends import Tracker
from kvtui.backends.backend import Backend
from kvtui.backends.kv import KV
from kvtui.backends.lanes import Copies
from kvtui.backends.partial import Partial, empty_partial, merge
from kvtui.errors import KvtuiError
from kvtui.kv.residency import copy_rows
from kvtui.units import format_bytes

MIN_PAGE_TOKENS = 256
MIN_SLOTS = 2  # one being read while the next is filled
_SLOTS = 4
_RING_SHARE = 8  # the ring takes at most this fraction of the arena, unless its smallest size is more


class Split(NamedTuple):
    """How an arena is divided between the resident prefix and the ring, after the live tokens have their share."""

    resident: int  # tokens
    page: int = 0  # tokens of one layer
    slots: int = 0


def split_arena(
    arena: int, reserved: int, length: int, layers: int, row_bytes: int, backend: Backend, limit: int | None = None
) -> Split:
    """`row_bytes` is one token of one layer; `reserved` is what live tokens take; `limit` caps the resident prefix."""
    room, whole = arena - reserved, length * layers * row_bytes
    all_allowed = limit is None or limit >= length
    if all_allowed and whole <= room:
        return Split(length)
    smallest_ring = MIN_SLOTS * MIN_PAGE_TOKENS * row_bytes
    if room < smallest_ring:
        smallest = reserved + (min(smallest_ring, whole) if all_allowed else smallest_ring)
        raise KvtuiError(
            f"An arena of {format_bytes(arena)} is too small: live tokens take {format_bytes(reserved)} and the ring "
            f"at least {format_bytes(smallest_ring)}. The smallest that works is {smallest:,} bytes: "
            f"use --arena {math.ceil(smallest / 2**20)}MiB or more."
        )
    ring_tokens = min(room // _RING_SHARE, _SLOTS * backend.page_bytes) // row_bytes
    slots = _SLOTS if ring_tokens >= _SLOTS * MIN_PAGE_TOKENS else MIN_SLOTS
    page = max(1, min(ring_tokens // slots, length) // MIN_PAGE_TOKENS) * MIN_PAGE_TOKENS
    resident = (room - slots * page * row_bytes) // (layers * row_bytes)
    return Split(resident if limit is None else min(resident, limit), page, slots)


class Page(NamedTuple):
    layer: int
    start: int
    stop: int


class Span(Protocol):
    """Some tokens' rows, for each layer."""

    def __len__(self) -> int: ...

    def __getitem__(self, layer: int, /) -> KV: ...


class KVStreamer:
    """Attends to `length` rows of `source`, from the row `first` on. They are in RAM or in mapped files."""

    def __init__(self, source: Sequence[Span], length: int, scale: float, backend: Backend, first: int = 0) -> None:
        self.source, self.length, self.first, self.split = source, length, first, Split(0)
        self._starts = [0]  # of each span, and the end of the last
        self._measure_source()
        self.lane = backend.new_lane()
        self._scale, self._backend, self._kernels = scale, backend, backend.kernels
        self._layers = len(source[0])
        self._resident: list[KV] = []
        self._ring: list[KV] = []
        self._coming: Iterator[Page] = iter(())
        self._in_flight: deque[tuple[Page, int]] = deque()  # with their slots, oldest first

    @property
    def resident_bytes(self) -> int:
        return sum(rows.nbytes for rows in self._resident)

    @property
    def ring_bytes(self) -> int:
        return sum(rows.nbytes for rows in self._ring)

    def arrange(self, split: Split) -> None:
        """Free the old split before filling the new one, so that the two never stand side by side."""
        self.lane.traffic()  # waits for copies that an interrupted pass left running
        self._in_flight.clear()
        self._resident, self._ring, self.split = [], [], Split(0)
        self._backend.release()
        self.allocate(split)

    def allocate(self, split: Split) -> None:
        like, device = self.source[0][0], self._backend.device  # so that a page is copied in whole runs
        self._resident = [like.room_for(split.resident, device) for _ in range(self._layers)]
        self._ring = [like.room_for(split.page, device) for _ in range(split.slots)]
        self.split = split
        self._load_resident(0)

    def read_in_place(self) -> None:
        """Use the source without copying, in place of `allocate`. It must be one span on the device."""
        self._resident, self.split = [self.source[0][layer] for layer in range(self._layers)], Split(self.length)

    def settle(self) -> None:
        """Wait for the copies that an interrupted pass left running, so that the ring can be freed."""
        if self._in_flight:
            self.lane.traffic()
            self._in_flight.clear()

    def grow(self, length: int) -> None:
        """The source now holds this many tokens. Its last span may have been replaced by a longer one."""
        loaded, self.length = self.length, length
        self._measure_source()
        self._load_resident(loaded)

    def _measure_source(self) -> None:
        del self._starts[max(1, len(self._starts) - 1) :]
        for span in self.source[len(self._starts) - 1 :]:
            self._starts.append(self._starts[-1] + span[0].tokens)

    def _load_resident(self, start: int) -> None:
        stop = min(self.length, self.split.resident)
        for layer, rows in enumerate(self._resident):
            for target, source in self._copies(Page(layer, start, stop), rows.between(start, stop)):
                # A small block crosses PCIe whole, in fewer calls than its heads would take.
                (Tensor.copy_ if source.shape[1] <= MIN_PAGE_TOKENS else copy_rows)(target, source)

    def _copies(self, page: Page, into: KV) -> Copies:
        copies: Copies = []
        position = page.start
        while position < page.stop:
            span = bisect.bisect_right(self._starts, self.first + position) - 1
            offset = self.first + position - self._starts[span]
            rows = self.source[span][page.layer].between(offset, offset + page.stop - position)
            target = into.between(position - page.start, position - page.start + rows.tokens)
            copies += zip(target.parts, rows.parts, strict=True)
            position += rows.tokens
        return copies

    def _pages(self, first_layer: int, last_layer: int) -> Iterator[Page]:
        for layer in range(first_layer, last_layer + 1):
            for start in range(self.split.resident, self.length, self.split.page or 1):
                yield Page(layer, start, min(start + self.split.page, self.length))

    def _fill(self, slot: int) -> None:
        if page := next(self._coming, None):
            self.lane.fill(slot, self._copies(page, self._ring[slot]))
            self._in_flight.append((page, slot))

    def attend(self, layer: int, query: Tensor, tracker: Tracker | None = None) -> Partial:
        """Attend in one layer. The ring prefetches later layers' pages, and is empty again after the last."""
        if layer == 0:
            self.lane.count_pass()
        pages = list(self._pages(layer, layer))
        if pages and not (self._in_flight and self._in_flight[0][0] == pages[0] and layer):
            self._in_flight.clear()
            self._coming = self._pages(layer, self._layers - 1)
            for slot in range(len(self._ring)):
                self._fill(slot)
        attend = functools.partial(tracker.attend, layer) if tracker else self._kernels.attend
        resident = min(self.length, self.split.resident)
        found = attend(query, *self._resident[layer], self._scale, resident) if resident else empty_partial(query)
        for page in pages:
            _, slot = self._in_flight.popleft()
            self.lane.wait(slot)
            part = attend(query, *self._ring[slot], self._scale, page.stop - page.start)
            self._fill(slot)
            found = merge(found, part)
        return found
