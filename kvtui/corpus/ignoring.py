"""Which files are ignored. In a repository git says so, and elsewhere pathspec reads the .gitignore files."""

import os
import re
import subprocess
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from kvtui.corpus.git import git_environment

LINK, SUBMODULE, _FOLDER = "120000", "160000", "040000"  # modes in the index
_GIT_S = 20
_CLASSES = {
    **{"alnum": "a-zA-Z0-9", "alpha": "a-zA-Z", "blank": " \t", "cntrl": "\x01-\x1f\x7f", "digit": "0-9"},
    **{"graph": '"-.0-~!', "lower": "a-z", "print": " -.0-~", "punct": '"-.:-@[-`{-~!', "space": " \t\r"},
    **{"upper": "A-Z", "xdigit": "0-9a-fA-F"},
}
_BRACKETS = re.compile(r"\\.|\[[!^]?\]?(?:\[:\w+:\]|[^\]])*\]")


class Rule(NamedTuple):
    """One line of a .gitignore."""

    base: int  # how many characters of a path name the folder that the rule came from
    regex: re.Pattern[str]
    ignores: bool  # false for a negation
    folders_only: bool


def parse_rule(line: str, base: int = 0) -> Rule | None:
    """None for a comment, and for a pattern that git, too, would pass over."""
    folders_only = line.rstrip(" ").endswith("/")
    line = _BRACKETS.sub(_with_ranges, line.rstrip(" ")[:-1] if folders_only else line)
    with suppress(ValueError, re.error), warnings.catch_warnings(action="ignore", category=FutureWarning):
        for pattern in GitIgnoreSpec.from_lines([line]).patterns:
            if pattern.regex is not None:
                return Rule(base, pattern.regex, bool(pattern.include), folders_only)
    return None


def _with_ranges(brackets: re.Match[str]) -> str:
    """pathspec does not know POSIX's classes."""
    return brackets[0][0] + re.sub(r"\[:(\w+):\]", lambda name: _CLASSES.get(name[1], name[0]), brackets[0][1:])


def last_match(path: str, is_folder: bool, rules: list[Rule]) -> Rule | None:
    """Whether a folder above is ignored is the caller's business."""
    for rule in reversed(rules):
        if is_folder or not rule.folders_only:
            match = rule.regex.search(path[rule.base :])
            # pathspec also matches everything under a matching folder, and marks that with a group. Git does not.
            if match and match.lastgroup is None:
                return rule
    return None


class Ignores(NamedTuple):
    """What holds inside one folder."""

    rules: list[Rule] | None  # None where git has answered
    tracked: dict[str, str]  # path -> mode, with the folders that lead to each
    ignored: frozenset[str] = frozenset()  # by git
    unasked: Path | None = None  # a repository about which git would not answer

    def mode(self, path: str) -> str | None:
        return self.tracked.get(path.replace(os.sep, "/"))

    def ignores(self, path: str, is_folder: bool) -> bool:
        rule = last_match(path := path.replace(os.sep, "/"), is_folder, self.rules or [])
        return path not in self.tracked and (rule.ignores if rule else path in self.ignored)

    def below(self, folder: Path, names: set[str]) -> "Ignores":
        """For a folder in this one that holds these names."""
        if ".git" in names or folder.is_symlink():
            return ignores_in(folder)
        return self if self.rules is None else self._replace(rules=self.rules + _rules(folder))


def ignores_in(folder: Path) -> Ignores:
    """Outside a repository, only the folder's own rules count."""
    root = next((each for each in (folder, *folder.parents) if os.path.lexists(each / ".git")), None)
    if root is None:
        return Ignores(_rules(folder), {})
    top = folder.as_posix().rstrip("/")
    try:
        modes = {entry.partition("\t")[2]: entry[:6] for entry in _git(folder, "ls-files", "-z", "--stage")}
        tracked = {f"{top}/{name}": mode for name, mode in (dict.fromkeys(_above(modes), _FOLDER) | modes).items()}
        if folder != root and _git(folder.parent, "check-ignore", "--no-index", "--", f"./{folder.name}"):
            return Ignores(_rules_down_to(folder, root), tracked)  # named, though git would list nothing in it
        ignored = _git(folder, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
    except (OSError, subprocess.SubprocessError):
        return Ignores(_rules_down_to(folder, root), {}, unasked=root)
    names = {name.rstrip("/") for name in ignored}  # with the folders that only hold ignored files
    return Ignores(None, tracked, frozenset(f"{top}/{name}" for name in names - _above(names)))


def _above(names: Iterable[str]) -> set[str]:
    return {name[: slash.start()] for name in names for slash in re.finditer("/", name)}


def _git(folder: Path, *arguments: str) -> list[str]:
    """A repository's own settings may name a program to watch its files. None is run."""
    command = ["git", "-c", "core.fsmonitor=", "-C", str(folder), *arguments]
    environment = git_environment() | {"GIT_ALLOW_PROTOCOL": ""}  # nor may a partial clone fetch anything
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=environment, timeout=_GIT_S)
    if done.returncode != 1:  # which is how check-ignore says no
        done.check_returncode()
    return [os.fsdecode(name) for name in done.stdout.split(b"\0") if name]


def _rules_down_to(folder: Path, root: Path) -> list[Rule]:
    """Without those that ignore the folder itself: it was named, and `*` would ignore all inside it too."""
    rules = _rules(root, ".git/info/exclude")
    rules += [rule for parent in reversed(folder.parents) if parent.is_relative_to(root) for rule in _rules(parent)]
    kept = [rule for rule in rules if not (rule.ignores and last_match(folder.as_posix(), True, [rule]))]
    return (rules if folder == root else kept) + _rules(folder)


def _rules(folder: Path, name: str = ".gitignore") -> list[Rule]:
    try:
        lines = (folder / name).read_text("utf-8-sig", "surrogateescape") if (folder / name).is_file() else ""
    except OSError:
        return []
    return list(filter(None, (parse_rule(line, len(folder.as_posix().rstrip("/")) + 1) for line in lines.split("\n"))))
