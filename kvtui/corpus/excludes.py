"""`--exclude`: patterns as in a .gitignore, matched against the names that files have in the text."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pathspec import GitIgnoreSpec

from kvtui.errors import UsageError

EXCLUDED = "excluded"


def pattern_for(name: str) -> str:
    """The one that matches only this file, or this folder if the name ends in a slash."""
    return "/" + re.sub(r"[\\*?\[\]]| $", r"\\\g<0>", name)


class Excludes:
    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns, self._used = patterns, set[str]()
        self._specs: list[tuple[GitIgnoreSpec, str]] = []
        for pattern in patterns:
            self._add(re.sub(r"^\./", "/", pattern), pattern)

    def _add(self, line: str, pattern: str) -> None:
        with suppress(ValueError, re.error):
            spec = GitIgnoreSpec.from_lines([re.sub("^[#!]", r"\\\g<0>", line)])
            if any(each.include for each in spec.patterns):
                self._specs.append((spec, pattern))
                return
        raise UsageError(f"--exclude {pattern!r} is not a pattern. Give one such as '*.log', tests or docs/old.md.")

    def also_from(self, folder: Path, prefix: str) -> None:
        """People also write the path as the shell does: `-d docs --exclude docs/old.md`, though it is named old.md."""
        starts = [f"{Path(*folder.parts[index:]).as_posix()}/" for index in range(len(folder.parts))]
        for pattern in self._patterns:
            path = pattern.removeprefix("./")
            for rest in (path.removeprefix(start) for start in starts if path.startswith(start) and path != start):
                self._add(pattern_for(prefix) + rest, pattern)

    def match(self, name: str) -> bool:
        """A folder's name ends in a slash."""
        self._used.update(found := [pattern for spec, pattern in self._specs if spec.match_file(name)])
        return bool(found)

    def notes(self) -> list[str]:
        return [f"--exclude {pattern} matches no file." for pattern in self._patterns if pattern not in self._used]
