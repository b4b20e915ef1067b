"""Lists the files of a folder without opening them."""

import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from kvtui.corpus.ignore import Rule, is_ignored, rules_above, rules_inside
from kvtui.corpus.secrets import has_secret_name
from kvtui.units import printable

VERSION_CONTROL = {".git", ".hg", ".svn"}


def walk(root: Path, skipped: list[tuple[str, str]]) -> Iterator[tuple[str, Path, int]]:
    """(name, path, size) in sorted order, under a resolved `root`. A skipped folder is one entry in `skipped`."""
    entered = {root}
    waiting = _entries(root, sorted(root.iterdir()), rules_above(root))
    while waiting:
        path, rules = waiting.pop()
        name = display_name(path.relative_to(root).as_posix())
        try:
            status = path.stat()
            is_folder = stat.S_ISDIR(status.st_mode)
            why = _why_skip(path, status, rules)
            if is_folder and not why:
                children = sorted(path.iterdir())
                why = _why_not_enter(path, children, root, entered)
                if not why:
                    entered.add(path.resolve())
                    waiting += _entries(path, children, rules)
        except OSError as error:
            is_folder, why = False, why_unreadable(error)
        if why:
            skipped.append((name + "/" * is_folder, why))
        elif not is_folder:
            yield name, path, status.st_size


def display_name(name: str) -> str:
    """On one line, and valid Unicode whatever bytes the file system allowed."""
    return printable(os.fsencode(name).decode(errors="replace").replace("\n", " "))


def why_unreadable(error: OSError) -> str:
    return "symlink loop" if error.errno == errno.ELOOP else f"unreadable ({error.strerror or error})"


def _entries(folder: Path, children: list[Path], inherited: list[Rule]) -> list[tuple[Path, list[Rule]]]:
    """Last first, for the stack."""
    rules = rules_inside(folder, inherited)
    return [(child, rules) for child in reversed(children)]


def _why_skip(path: Path, status: os.stat_result, rules: list[Rule]) -> str:
    is_folder = stat.S_ISDIR(status.st_mode)
    if path.name in VERSION_CONTROL:
        return "version control"
    if is_ignored(path, is_folder, rules):
        return "ignored by .gitignore"
    if has_secret_name(path.name) or (path.is_symlink() and has_secret_name(path.resolve().name)):
        return "may hold secrets"
    return "" if is_folder or stat.S_ISREG(status.st_mode) else "not a regular file"


def _why_not_enter(folder: Path, children: list[Path], root: Path, entered: set[Path]) -> str:
    target = folder.resolve()
    if folder.is_symlink() and any(above.resolve().is_relative_to(target) for above in folder.parents):
        return "symlink loop"
    if target in entered or (target != folder and target.is_relative_to(root)):
        return "link to a folder that is already listed"
    # A manifest is text: reading it would change the corpus, and so the fingerprint, after every prefill.
    names = {child.name for child in children}
    if "CACHEDIR.TAG" in names or ("manifest.json" in names and any(n.endswith(".safetensors") for n in names)):
        return "cache folder"
    return ""
