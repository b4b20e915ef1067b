"""A tailM build as three layer × KV head maps: error before, error after, and which heads are on."""

from rich.segment import Segment
from rich.style import Style

from kvtui.messages import TailMap
from kvtui.ui.colours import Ramp, level, ramp_for
from kvtui.ui.widgets.picture import DIM, Line, Picture, axis, bin_starts, remark

FLOOR = 0.01
GUTTER = 3
ON, SHRUNK, OFF = Segment("●", Style(color="#3fa66b")), Segment("◐", Style(color="#c98a1b")), Segment("×", DIM)


def binned(grid: list[list[float]], starts: list[int], head: int) -> list[list[float]]:
    """For each column, the values of the layers that share it."""
    ends = [*starts[1:], len(grid)]
    return [
        [layer[head] for layer in grid[start : max(end, start + 1)]] for start, end in zip(starts, ends, strict=True)
    ]


class TailGrid(Picture):
    def __init__(self) -> None:
        super().__init__()
        self.tail: TailMap | None = None
        self.numbers: list[int] = []

    def show(self, tail: TailMap | None, layer_numbers: list[int]) -> None:
        self.tail, self.numbers = tail, layer_numbers
        self.redraw()
        self.refresh(layout=True)

    def get_content_height(self, container: object, viewport: object, width: int) -> int:
        return len(self.draw(ramp_for(self.app), width, 5))

    def draw(self, ramp: Ramp, width: int, height: int) -> list[Line]:
        tail = self.tail
        if tail is None or not tail.strength or width < 12:
            return remark("Nothing is built for this n yet.", width, height)
        layers = len(tail.strength)
        abreast = 2 if width >= 2 * (layers + GUTTER + 2) else 1
        room = width // abreast
        starts = bin_starts(layers, room - GUTTER - 2, stretch=4)
        if not (tail.error_before and tail.error_after):
            return [[Segment("The errors are measured by the gate, which has not run.", DIM)]]
        before = self.errors(ramp, "Error without the tail", tail.error_before, starts)
        after = self.errors(ramp, "Error with the tail", tail.error_after, starts)
        legend: list[Line] = [
            [],
            [Segment("Relative attention error", DIM)],
            ramp.legend("1%", "100%", room),
            [ON, Segment(" on  ", DIM), SHRUNK, Segment(" shrunk  ", DIM), OFF, Segment(" off", DIM)],
            [Segment("layers across, KV heads down", DIM)],
        ]
        switches = self.switches(tail.strength, starts)
        if abreast == 1:
            return [*before, [], *after, [], *switches, *legend]
        room = min(room, max(len(starts) + 10, 32))
        return [*beside(before, after, room), *([[]] if width > 90 else []), *beside(switches, legend, room)]

    def errors(self, ramp: Ramp, title: str, grid: list[list[float]], starts: list[int]) -> list[Line]:
        rows = [
            ramp.row([level(max(values), FLOOR) for values in binned(grid, starts, head)])
            for head in range(len(grid[0]))
        ]
        return self.framed(title, rows, starts)

    def switches(self, strength: list[list[float]], starts: list[int]) -> list[Line]:
        rows = []
        for head in range(len(strength[0])):
            weakest = map(min, binned(strength, starts, head))
            marks = [ON if share >= 1 else SHRUNK if share > 0 else OFF for share in weakest]
            rows.append([Segment(" ") if x and starts[x] == starts[x - 1] else mark for x, mark in enumerate(marks)])
        return self.framed("Corrected heads", rows, starts)

    def framed(self, title: str, rows: list[Line], starts: list[int]) -> list[Line]:
        labels = [
            (x, str(self.numbers[starts[x]] if starts[x] < len(self.numbers) else starts[x]))
            for x in range(0, len(starts), 4 * starts.count(0))
        ]
        return [
            [Segment(" " * GUTTER + title, Style(bold=True))],
            *([Segment(f"{head:>2} ", DIM), *row] for head, row in enumerate(rows)),
            [Segment(" " * GUTTER + axis(labels, len(starts)), DIM)],
        ]


def beside(left: list[Line], right: list[Line], column: int) -> list[Line]:
    height = max(len(left), len(right))
    left, right = (side + [[]] * (height - len(side)) for side in (left, right))
    return [Segment.adjust_line_length(first, column) + second for first, second in zip(left, right, strict=True)]
