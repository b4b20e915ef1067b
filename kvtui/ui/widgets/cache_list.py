"""Saved caches as the rows of a table, and one of them in full."""

import time
from pathlib import Path

from textual.app import ComposeResult
from textual.containers import Vertical
from textual.content import Content
from textual.widgets import OptionList, Static

from kvtui.store.catalogue import Listed
from kvtui.ui.phrases import MUTED, lines, one_line, short
from kvtui.units import NOT_MEASURED, counted, format_bytes

_HEADINGS = ("Text", "Model", "Tokens", "Size", "Last use", "")
_NAMES = 2  # the first columns are flush left, and give way where room is short


def ago(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{seconds // length:.0f} {unit} ago"
    return "just now"


def table(rows: list[list[Content]], width: int) -> list[Content]:
    widths = [max(cell.cell_length for cell in column) for column in zip(*rows, strict=True)]
    spare = width - sum(widths) - (len(widths) - 1)
    gap = " " * min(max(1 + spare // (len(widths) - 1), 1), 4)
    for _ in range(-spare):
        longer = widths.index(max(widths[:_NAMES]))
        widths[longer] = max(widths[longer] - 1, 5)

    def fitted(cell: Content, column: int) -> Content:
        flush_right = _NAMES <= column < len(widths) - 1
        padded = cell.pad_left(widths[column] - cell.cell_length) if flush_right else cell
        return padded.truncate(widths[column], ellipsis=True, pad=True)

    return [Content(gap).join(fitted(cell, column) for column, cell in enumerate(row)) for row in rows]


def details(cache: Listed) -> Content:
    facts = {}
    if origin := cache.origin:
        facts["text"] = origin.dataset.replace("\n", ", ")
        facts["model"] = ", ".join(filter(None, (origin.model, origin.dtype, origin.weights)))
        facts["system"] = origin.system or ""
    facts["folder"] = str(cache.folder)
    if cache.own_size < cache.size:
        facts["shared"] = f"{format_bytes(cache.size - cache.own_size)} of it, with caches that begin alike"
    return lines(*(Content.assemble((f"{name:<8}", MUTED), one_line(fact)) for name, fact in facts.items() if fact))


class CacheList(Vertical):
    BORDER_TITLE = "Looking for caches…"

    def __init__(self) -> None:
        super().__init__(classes="pane form")
        self.caches: list[Listed] = []
        self.open_folder: Path | None = None
        self.header, self.options = Static(classes="notice"), OptionList(compact=True)

    def compose(self) -> ComposeResult:
        yield self.header
        yield self.options

    @property
    def chosen(self) -> Listed | None:
        return None if self.options.highlighted is None else self.caches[self.options.highlighted]

    def show(self, caches: list[Listed], open_folder: Path | None) -> None:
        self.caches, self.open_folder = caches, open_folder
        self.border_title = counted(len(caches), "cache")
        self.on_resize()

    def on_resize(self) -> None:
        highlighted = self.options.highlighted or 0
        header, *rows = table([list(map(Content, _HEADINGS)), *map(self.cells, self.caches)], self.size.width - 1)
        self.header.update(header)
        self.options.set_options(rows)
        self.options.highlighted = min(highlighted, len(self.caches) - 1) if self.caches else None

    def cells(self, cache: Listed) -> list[Content]:
        if cache.folder == self.open_folder:
            state = Content.styled("● open", "bold $text-accent")
        elif cache.condition == "ready":
            state = Content.styled("in use" * cache.in_use, MUTED)
        else:
            state = Content.styled(cache.condition, "$text-error" if cache.fault else "$text-warning")
        weights = f" {cache.origin.weights}" if cache.origin and cache.origin.weights else ""
        tokens = NOT_MEASURED if cache.tokens is None else f"{cache.tokens:,}"
        figures = tokens, format_bytes(cache.size), ago(time.time() - cache.last_used)
        return [*map(Content, (one_line(cache.text), one_line(short(cache.model) + weights), *figures)), state]
