"""A glob, matched one name at a time, so that a walk enters only the folders that can hold a match."""

import os
import re
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

_WILD = re.compile(r"[*?\[]")


@dataclass(frozen=True)
class Glob:
    rests: frozenset[tuple[str, ...]]  # the parts still to be matched, for each way of matching the names so far

    @property
    def matched(self) -> bool:
        """All that lies inside a matched folder is matched too."""
        return () in self.rests

    def after(self, name: str) -> "Glob":
        if self.matched:
            return EVERYTHING
        return Glob(frozenset(later for rest in self.rests for later in _after(rest, name)))


EVERYTHING = Glob(frozenset({()}))


def split_glob(path: Path) -> tuple[Path, Glob] | None:
    """The deepest folder that exists under this very name, and the pattern below it. None if that is no pattern."""
    base = next((parent for parent in path.parents if os.path.isdir(parent)), None)  # noqa: PTH112 (never raises)
    parts = path.relative_to(base).parts if base else ()
    return (base, Glob(frozenset({parts}))) if base and any(map(_WILD.search, parts)) else None


def _after(rest: tuple[str, ...], name: str) -> list[tuple[str, ...]]:
    """As in a shell, a wildcard does not match a leading dot."""
    part, hidden = rest[0], name.startswith(".")
    if part == "**":
        return [rest] * (not hidden) + (_after(rest[1:], name) if rest[1:] else [()] * (not hidden))
    fits = name == part or (fnmatch(name, part) and (not hidden or part.startswith(".")))
    return [rest[1:]] if fits else []
