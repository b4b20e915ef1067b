"""Lists the files of a folder without opening them."""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from kvtui.corpus.excludes import EXCLUDED, Excludes
from kvtui.corpus.filters import CACHE, EVERYTHING, Glob, is_own_cache, why_by_children, why_by_name, why_by_target
from kvtui.corpus.ignoring import LINK, SUBMODULE, Ignores, ignores_in
from kvtui.corpus.secrets import SECRETS, is_secret_path
from kvtui.corpus.text import Skipped, reading_order
from kvtui.errors import KvtuiError
from kvtui.units import printable

MOST_ENTRIES = 200_000  # files and folders looked at, for one text
_IGNORED, _NO_SUBMODULE = "ignored by .gitignore", "a submodule that is not fetched"
_HIDDEN, _OUTSIDE = "hidden, and not tracked by git", "a link that leaves the named folders"


class Found(NamedTuple):
    name: str
    path: str  # not a Path, which takes longer to make than a file takes to list
    status: os.stat_result
    is_named: bool = False  # by the user, and not found in a folder


class _Folder(NamedTuple):
    path: Path
    prefix: str  # of the names inside it
    entries: list[os.DirEntry[str]]
    ignores: Ignores
    glob: Glob
    is_hidden: bool = False  # or inside a hidden one, and not named

    def hides(self, name: str) -> bool:
        """A glob matches a leading dot only where it spells one, which names the file."""
        return self.is_hidden or (name.startswith(".") and self.glob.matched)

    def why_left_out(self, entry: os.DirEntry[str], is_folder: bool) -> str:
        # A file that a glob itself matches was asked for, as if the shell had expanded it.
        # git's list cannot tell an ignored folder from one that holds only such files, so there the rules decide.
        is_unlisted = (is_folder or self.glob.matched) and self.ignores.ignores(entry, is_folder)
        if is_unlisted and (self.glob.matched or self._is_ignored_by_rule(entry)):
            return _IGNORED
        return _HIDDEN if self.hides(entry.name) and self.ignores.mode(entry.path) is None else ""

    def _is_ignored_by_rule(self, entry: os.DirEntry[str]) -> bool:
        return not self.ignores.listed or ignores_in(self.path, by_rules=True).ignores(entry, True)


class Walker:
    """Lists the sources of one text, which share the limit and the list of what was skipped."""

    def __init__(self, skipped: Skipped, excludes: Excludes, tick: Callable[[], None]) -> None:
        self._skipped, self._excludes, self._tick = skipped, excludes, tick
        self.unasked: set[Path] = set()  # repositories about which git would not answer
        self._entered: set[Path] = set()
        self._roots: list[Path] = []  # not those of later sources, which must not change the text before them
        self._seen = 0

    def folder(self, root: Path, prefix: str = "", glob: Glob = EVERYTHING) -> list[Found]:
        """In reading order, under a resolved `root`. A skipped folder is one entry in `skipped`."""
        if is_own_cache(root):
            self._skipped[prefix or f"{display_name(root.name)}/"] = CACHE
            return []
        self._entered = {root}
        self._roots.append(root.resolve())
        folders = [_Folder(root, prefix, self._list(root, root), ignores_in(root), glob)]
        for folder in folders:  # it grows. Files are judged afterwards, so that too many are refused quickly
            folders += self._subfolders(folder, root)
        self.unasked.update(filter(None, (folder.ignores.unasked for folder in folders)))
        found = [file for folder in folders for file in self._files(folder, root)]
        return sorted(found, key=lambda file: reading_order(file.name))

    def file(self, name: str, path: str, root: Path | None = None) -> Found | None:
        """`root` is the named folder in which it was found. Folders above that one do not make it a secret."""
        self._tick()
        try:
            status = os.stat(path)  # noqa: PTH116
            target = os.path.realpath(path) if os.path.islink(path) else path  # noqa: PTH114
            why = why_by_name(os.path.basename(path))  # noqa: PTH119
            why = why or (SECRETS if _is_secret(path, root) else "")
            why = why or (why_by_target(Path(target)) if target != path else "")
            why = why or (SECRETS if target != path and _is_secret(target, None) else "")
            why = why or ("" if stat.S_ISREG(status.st_mode) else "not a regular file")
        except OSError as error:
            why = why_unreadable(error)
        if why:
            self._skipped[name] = why
        return None if why else Found(name, path, status)

    def _list(self, folder: Path, root: Path) -> list[os.DirEntry[str]]:
        self._tick()
        with os.scandir(folder) as listing:
            entries = list(islice(listing, MOST_ENTRIES - self._seen + 1))
        self._seen += len(entries)
        if self._seen > MOST_ENTRIES:
            raise KvtuiError(
                f"The text passes the limit of {MOST_ENTRIES:,} files and folders in {display_name(str(root))}. "
                "Name the folders inside it that you need, or leave the others out with --exclude or a .gitignore."
            )
        return entries

    def _subfolders(self, parent: _Folder, root: Path) -> Iterator[_Folder]:
        for entry in sorted(filter(_is_folder, parent.entries), key=lambda entry: entry.name):
            if not (glob := parent.glob.after(entry.name)).rests:
                continue
            path, name = parent.path / entry.name, f"{parent.prefix}{display_name(entry.name)}/"
            try:
                why = why_by_name(entry.name) or parent.why_left_out(entry, True)
                why = why or (EXCLUDED if self._excludes.match(name) else "")
                why = why or (self._why_not_follow(path, parent.ignores) if entry.is_symlink() else "")
                why = why or (CACHE if is_own_cache(path) else "")
                entries = [] if why else self._list(path, root)
                why = why or why_by_children(names := {child.name for child in entries})
                why = why or (_NO_SUBMODULE if not names and parent.ignores.mode(entry.path) == SUBMODULE else "")
            except OSError as error:
                why = why_unreadable(error)
            if why:
                self._skipped[name] = why
            else:
                yield _Folder(path, name, entries, parent.ignores.below(path, names), glob, parent.hides(entry.name))

    def _why_not_follow(self, link: Path, ignores: Ignores) -> str:
        target = link.resolve()
        if any(above.resolve().is_relative_to(target) for above in link.parents):
            return "symlink loop"
        if not self._entered.isdisjoint((target, *target.parents)):
            return "link to a folder that is already listed"
        if why := self._why_not_target(target, ignores) or why_by_target(target):
            return why
        self._entered.add(target)
        return ""

    def _why_not_target(self, target: Path, ignores: Ignores) -> str:
        """A link must not lead to what a walk of the named folders would keep private."""
        roots = [root for root in self._roots if target.is_relative_to(root)]
        if not roots:
            return _OUTSIDE
        below = target.relative_to(root := max(roots, key=lambda root: len(root.parts)))
        if _is_secret(str(target), root) or SECRETS in map(why_by_name, below.parts):
            return SECRETS
        if any(is_own_cache(root / folder) for folder in (below, *below.parents)):
            return CACHE
        is_hidden = any(name.startswith(".") for name in below.parts)
        return _HIDDEN if is_hidden and ignores.mode(str(target)) is None else ""

    def _files(self, folder: _Folder, root: Path) -> Iterator[Found]:
        for entry in folder.entries:
            if _is_folder(entry) or not folder.glob.after(entry.name).matched:
                continue
            name = folder.prefix + display_name(entry.name)
            if why := folder.why_left_out(entry, False):
                self._skipped[name] = SECRETS if why == _HIDDEN and why_by_name(entry.name) == SECRETS else why
            elif folder.ignores.mode(entry.path) == LINK and not entry.is_symlink():  # it holds only its target's name
                self._skipped[name] = "a link in a clone"
            elif found := self.file(name, entry.path, root):
                if entry.is_symlink() and (why := self._why_not_target(Path(entry.path).resolve(), folder.ignores)):
                    self._skipped[name] = why
                else:
                    yield found


def _is_secret(path: str, root: Path | None) -> bool:
    """By the path from the named folder's own name down, or else by the file's folder and name."""
    above = str(root.parent) if root else os.path.dirname(os.path.dirname(path))  # noqa: PTH120
    return is_secret_path(path.removeprefix(above).replace(os.sep, "/"))


def display_name(name: str) -> str:
    """On one line, and valid Unicode whatever bytes the file system allowed."""
    return printable(os.fsencode(name).decode(errors="replace").replace("\n", " "))


def why_unreadable(error: OSError) -> str:
    return "symlink loop" if error.errno == errno.ELOOP else f"unreadable ({error.strerror or error})"


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself; it is reported as a file
        return False
