"""Which files are ignored. git lists those of a repository, and elsewhere pathspec reads the .gitignore files."""

import os
import re
import subprocess
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pathspec import GitIgnoreSpec

from kvtui.corpus.git import git_environment

LINK, SUBMODULE, _FOLDER = "120000", "160000", "040000"  # modes in the index
_GIT_S = 20
# POSIX's classes, which pathspec does not know.
_CLASSES = {"alnum": "a-zA-Z0-9", "alpha": "a-zA-Z", "digit": "0-9", "lower": "a-z", "upper": "A-Z", "blank": " \t"}
_CLASSES |= {"punct": '"-.:-@[-`{-~!', "space": " \t\r", "xdigit": "0-9a-fA-F"}


class _Rule(NamedTuple):
    base: str  # the folder that it holds for
    pattern: Any
    folders_only: bool

    def matches(self, path: str, is_folder: bool) -> bool:
        """pathspec also matches all that is under a matching folder, and marks that with a group. git does not."""
        found = (is_folder or not self.folders_only) and self.pattern.regex.search(path[len(self.base) :])
        return bool(found and not found.lastgroup)


class Ignores(NamedTuple):
    """What holds inside one folder."""

    listed: dict[str, str | None]  # by git: path -> mode if it is tracked, with the folders that lead to each
    rules: list[_Rule]  # where git lists nothing; the last that matches counts
    unasked: Path | None = None  # a repository about which git would not answer

    def mode(self, path: str) -> str | None:
        return self.listed.get(path.replace(os.sep, "/"))

    def ignores(self, entry: os.DirEntry[str], is_folder: bool) -> bool:
        path = entry.path.replace(os.sep, "/")
        if self.listed:  # git lists neither an empty folder nor a pipe
            return path not in self.listed and (any(Path(path).iterdir()) if is_folder else entry.is_file())
        return next((rule.pattern.include for rule in reversed(self.rules) if rule.matches(path, is_folder)), False)

    def below(self, folder: Path, names: set[str]) -> "Ignores":
        """For a folder in this one that holds these names."""
        if ".git" in names or folder.is_symlink() or self.mode(str(folder)) == SUBMODULE:
            return ignores_in(folder)
        return self if self.listed else self._replace(rules=self.rules + _rules(folder))


def ignores_in(folder: Path, by_rules: bool = False) -> Ignores:
    """Outside a repository, only the folder's own rules count. git lists nothing in a folder that it ignores."""
    if not (root := next((each for each in (folder, *folder.parents) if os.path.lexists(each / ".git")), None)):
        return Ignores({}, _rules(folder))
    files, unasked = [".git/info/exclude"], None
    try:
        if not by_rules and (listed := _listed(folder)):
            return Ignores(listed, [])
        usual = f"--default={os.environ.get('XDG_CONFIG_HOME') or '~/.config'}/git/ignore"
        questions = ("config", "--type=path", usual, "core.excludesFile"), ("rev-parse", "--git-path", "info/exclude")
        files = [_git(root, *question).rstrip("\n") for question in questions]
    except (OSError, subprocess.SubprocessError):
        unasked = root
    rules = [rule for name in files for rule in _rules(root, name)]
    rules += [rule for each in reversed(folder.parents) if each.is_relative_to(root) for rule in _rules(each)]
    # The folder was asked for by name, and `*` would ignore all that is in it too.
    rules = [rule for rule in rules if not (rule.pattern.include and rule.matches(folder.as_posix(), True))]
    return Ignores({}, rules + _rules(folder), unasked)


def _git(folder: Path, *arguments: str) -> str:
    """A repository's settings may name a program to watch its files, and a partial clone may fetch. Neither runs."""
    command = ["git", "-c", "core.fsmonitor=", "-c", "core.precomposeUnicode=false", "-C", str(folder), *arguments]
    environment = git_environment() | {"GIT_ALLOW_PROTOCOL": ""}
    done = subprocess.run(command, input=b"", capture_output=True, env=environment, timeout=_GIT_S, check=True)
    return os.fsdecode(done.stdout)


def _listed(folder: Path) -> dict[str, str | None]:
    listed: dict[str, str | None] = {}
    for entry in _git(folder, "ls-files", "-z", "-t", "--stage", "--others", "--exclude-standard").split("\0")[:-1]:
        name, mode = (entry[2:], None) if entry[0] == "?" else (entry.partition("\t")[2], entry[2:8])  # ? comes first
        for end in re.finditer("/|$", name) if name != "./" else ():  # all that it lists in an unfetched submodule
            listed[f"{folder.as_posix().rstrip('/')}/{name[: end.start()]}"] = mode and (_FOLDER if end[0] else mode)
    return listed


def _rules(folder: Path, name: str = ".gitignore") -> list[_Rule]:
    base, rules = folder.as_posix().rstrip("/") + "/", list[_Rule]()
    with suppress(OSError):
        text = (folder / name).read_text("utf-8-sig", "surrogateescape") if (folder / name).is_file() else ""
        for line in re.sub(r"\[:(\w+):\]", lambda found: _CLASSES.get(found[1], ""), text).splitlines():
            line, slashes = re.subn("/ *$", "", line)
            # git, too, passes over a bad pattern. `re` warns about a good one such as [[a].
            with suppress(ValueError, re.error), warnings.catch_warnings(action="ignore", category=FutureWarning):
                patterns = GitIgnoreSpec.from_lines([line]).patterns
                rules += [_Rule(base, each, slashes > 0) for each in patterns if each.include is not None]
    return rules
