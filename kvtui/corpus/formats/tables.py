"""A table as one line for each row, with every value under its heading."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

_LONGEST_REPEATED = 200  # characters
_MOST_COVERED = 5_000_000  # places that merged cells add to one table


class Cell(NamedTuple):
    text: str
    columns: int = 1
    rows: int = 1


def table_lines(rows: Iterable[list[Cell]]) -> Iterator[str]:
    """As in HTML, a row leaves out the places that cells above it cover. A merged cell is repeated in each place."""
    hanging: dict[int, tuple[str, int]] = {}  # column -> its text, and the last row that it covers
    covered = 0
    for number, cells in enumerate(rows):
        hanging = {column: held for column, held in hanging.items() if held[1] >= number}
        places, column = {column: text for column, (text, _) in hanging.items()}, 0
        is_title = len(cells) == 1 and not hanging
        for cell in cells:
            while column in places:
                column += 1
            text = " ".join(cell.text.split()).replace("|", "\\|")
            again = text if len(text) <= _LONGEST_REPEATED else "(the same)"
            for offset in range(1 if is_title and cell.rows == 1 else cell.columns):
                places[column + offset] = again if offset else text
                if cell.rows > 1:
                    hanging[column + offset] = again, number + cell.rows - 1
        width = max(places, default=-1) + 1
        if (covered := covered + width - len(cells)) > _MOST_COVERED:
            raise ValueError(f"a table's merged cells cover more than {_MOST_COVERED:,} places")
        yield " ".join(" | ".join(places.get(column, "") for column in range(width)).split())
