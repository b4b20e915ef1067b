"""Keeping what kvtui stores from other users, from git and from backups.

The umask is left alone: it would reach a program that imports kvtui, and a model cache that several users share.
"""

import os
import stat
from contextlib import suppress
from pathlib import Path

from kvtui.corpus.filters import CACHE_TAG

_TAG, _IGNORE = "CACHEDIR.TAG", ".gitignore"
# The folder of a cache, of a clone and of a copy of stdin each end in a hash. The others are on their way to be one.
HASHED = ("*" + "[0-9a-f]" * 12, ".*.draft", ".clone-*")


def make_private(path: Path) -> None:
    """Take away the permissions of everyone but the owner."""
    with suppress(OSError):  # it is missing or another user's, or its disk is read-only or has no permissions
        if (mode := stat.S_IMODE(path.stat().st_mode)) & 0o077:
            path.chmod(mode & ~0o077)


def private_opener(path: str, flags: int) -> int:
    """For `open`, so that a new file is private from its first byte."""
    return os.open(path, flags, 0o600)


def make_folders(folder: Path) -> None:
    """Each missing folder is private. `Path.mkdir` gives its mode to the last one only."""
    if not folder.parent.exists():
        make_folders(folder.parent)
    folder.mkdir(0o700, exist_ok=True)


def claim(folder: Path, patterns: tuple[str, ...] = ("*",)) -> None:
    """Make what matches these patterns in a folder private, and hide it from git. A missing folder is made.

    `--cache-dir` may name a folder that holds the user's own files. Those are never ignored, tagged or changed.
    """
    make_folders(folder)
    patterns = (*patterns, _TAG)
    ignore_in_git(folder, patterns)
    with suppress(OSError):  # a read-only cache is still a cache
        entries = [entry for entry in folder.iterdir() if entry.name != _IGNORE]
        ours = [entry for entry in entries if any(map(entry.match, patterns))]
        for entry in ours:
            if not entry.is_symlink():
                make_private(entry)
        if ours == entries:
            make_private(folder)
            _write_once(folder / _TAG, CACHE_TAG)


def ignore_in_git(folder: Path, patterns: tuple[str, ...] = ("*",)) -> None:
    """A .gitignore that is there already keeps its lines, and gains those that it lacks."""
    path = folder / _IGNORE
    with suppress(OSError):  # then the text cannot be written there either, and that write says so
        _write_once(path, "".join(f"/{pattern}\n" for pattern in (*patterns, _IGNORE)))
        lines = path.read_text(encoding="utf-8", errors="replace").split("\n")
        if missing := [f"/{pattern}\n" for pattern in patterns if f"/{pattern}" not in lines]:
            with path.open("a", encoding="utf-8") as file:
                file.write("\n" * bool(lines[-1]) + "".join(missing))


def _write_once(path: Path, text: str) -> None:
    if not path.exists() or not path.stat().st_size:  # a full disk leaves an empty file
        with open(path, "w", encoding="utf-8", opener=private_opener) as file:
            file.write(text)
