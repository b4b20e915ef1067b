"""Pick a file or a folder from a tree."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import ClassVar

from rich.text import Text, TextType
from textual import on
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import HorizontalGroup, Vertical
from textual.content import Content
from textual.widgets import Button, DirectoryTree, Static

from kvtui.corpus.names import as_path
from kvtui.ui.phrases import keep_end, one_line
from kvtui.ui.screens.dialog import Dialog


class Files(DirectoryTree):
    ICON_NODE, ICON_NODE_EXPANDED, ICON_FILE = "▸ ", "▾ ", "  "
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "screen.choose"),
        Binding("right", "unfold"),
        Binding("left", "fold"),
    ]

    def process_label(self, label: TextType) -> Text:
        return Text(one_line(str(label)))

    def filter_paths(self, paths: Iterable[Path]) -> Iterable[Path]:
        return [path for path in paths if not path.name.startswith(".")]

    def action_unfold(self) -> None:
        if self.cursor_node and self.cursor_node.allow_expand:
            self.cursor_node.expand()

    def action_fold(self) -> None:
        node = self.cursor_node
        if node is None or node.is_root:
            self.path = Path(self.path).parent
        elif node.is_expanded:
            node.collapse()
        else:
            self.move_cursor(node.parent)


class BrowseScreen(Dialog[str]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("backspace", "up")]

    def __init__(self, near: str) -> None:
        super().__init__()
        # These never raise, as pathlib's do for an unknown ~user or a name that is too long.
        path = Path(os.path.abspath(as_path(near)))  # noqa: PTH100
        self.files = Files(next(folder for folder in (path, *path.parents) if os.path.isdir(folder)))  # noqa: PTH112
        self.where = Static(id="where")

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog") as box:
            box.border_title = "Choose a file or a folder"
            box.border_subtitle = "→ open · ← close · Backspace up · Enter choose"
            yield self.where
            yield self.files
            with HorizontalGroup(classes="buttons"):
                yield Button("Choose", variant="primary", compact=True, action="screen.choose")
                yield Button("Up", compact=True, action="screen.up")
                yield Button("Close", compact=True, action="screen.close")

    @property
    def path(self) -> Path:
        node = self.files.cursor_node
        return node.data.path if node and node.data else Path(self.files.path)

    @on(Files.NodeHighlighted)
    def name_path(self) -> None:
        self.where.update(Content(keep_end(one_line(str(self.path)), 68)))

    def action_up(self) -> None:
        self.files.path = Path(self.files.path).parent

    def action_choose(self) -> None:
        self.dismiss(str(self.path))
