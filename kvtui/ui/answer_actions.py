"""Taking an answer elsewhere: its text and code to the clipboard, and its sources to an editor."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from textual.app import App

from kvtui.corpus.names import downloads_folder
from kvtui.errors import KvtuiError, UsageError
from kvtui.messages.citations import Citation, unit_of
from kvtui.ui import desktop
from kvtui.ui.link import Link
from kvtui.ui.widgets.entries import AnswerEntry
from kvtui.units import counted, printable

if TYPE_CHECKING:
    from kvtui.chat.citations import Source

_SAY_AFTER_S = 1


def numbered(number: str, items: Sequence[object], noun: str) -> int:
    """The index that a command's argument names, counted from 1."""
    if not (number.isdecimal() and len(number) < 9 and 1 <= int(number) <= len(items)):
        raise UsageError(f"There is no {noun} {number[:20]}. The answer has {counted(len(items), noun)}.")
    return int(number) - 1


def copy(app: App, text: str, what: str) -> None:
    desktop.copy(app, text)
    lines = len(text.splitlines())
    size = counted(lines, "line") if lines > 1 else counted(len(text), "character")
    app.notify(f"Copied {what}: {size}", timeout=2, markup=False)


def copy_code(app: App, answer: AnswerEntry, number: str) -> None:
    from kvtui.ui.screens.code import CodeScreen

    blocks = [(fence.info, code) for fence, code in answer.code_blocks()]
    if not blocks:
        raise UsageError("This answer has no code block. Select a part of it with the mouse to copy that.")

    def copy_block(index: int | None) -> None:
        if index is not None:
            copy(app, blocks[index][1], "the code")

    if number or len(blocks) == 1:
        copy_block(numbered(number or "1", blocks, "code block"))
    else:
        app.push_screen(CodeScreen(blocks), copy_block)


async def edit(app: App, link: Link, source: "Source | Citation") -> None:
    """Open a source in the editor. Only the text's and the added files count, so a cited name leads nowhere else."""
    from kvtui.corpus.datasets import path_of
    from kvtui.corpus.formats import FORMATS

    waiting = app.set_timer(_SAY_AFTER_S, lambda: app.notify("Looking for the file", markup=False))
    try:
        if unit_of(source.file, source.paged) or f".{source.file.rpartition('.')[2].lower()}" in FORMATS:
            raise UsageError(
                f"{source.place} is in a document that kvtui converted to text. Open it in its own program."
            )
        settings, added = link.settings, {name: Path(path) for each in link.added for name, path in each.paths.items()}
        path = added.get(source.file)
        if path is None and link.ready and link.ready.has_text:
            path = await asyncio.to_thread(path_of, settings.dataset, source.file, downloads_folder(settings.cache_dir))
        if path is None or not path.is_file():
            raise UsageError(
                f"{source.file} is not a file on this disk: the text is built in, piped or pasted, or it has moved."
            )
        waiting.stop()
        desktop.run_editor(app, desktop.editor_command(path, max(source.line, 1)))
    except KvtuiError as error:
        app.notify(printable(str(error)), severity="error", markup=False)
    finally:
        waiting.stop()
