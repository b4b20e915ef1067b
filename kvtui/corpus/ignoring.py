"""Which files are ignored. git lists those of a repository, and elsewhere pathspec reads the .gitignore files."""

import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pathspec import GitIgnoreSpec

from kvtui.corpus.git import git_environment

LINK, SUBMODULE, _FOLDER = "120000", "160000", "040000"  # modes in the index
_GIT_S = 20
_CLASSES = {
    "alnum": "a-zA-Z0-9",
    "alpha": "a-zA-Z",
    "digit": "0-9",
    "lower": "a-z",
    "upper": "A-Z",
}  # pathspec has none
Rules = list[tuple[str, GitIgnoreSpec]]  # each with the folder that it holds for, outermost first


class Ignores(NamedTuple):
    """What holds inside one folder."""

    listed: dict[str, str | None]  # by git: path -> mode if it is tracked, with the folders that lead to each
    rules: Rules  # where git lists nothing
    unasked: Path | None = None  # a repository about which git would not answer

    def mode(self, path: str) -> str | None:
        return self.listed.get(path.replace(os.sep, "/"))

    def ignores(self, entry: os.DirEntry[str], is_folder: bool) -> bool:
        path = entry.path.replace(os.sep, "/")
        if self.listed:  # git lists neither an empty folder nor a pipe
            return path not in self.listed and (any(Path(path).iterdir()) if is_folder else entry.is_file())
        verdicts = (spec.check_file(path[len(base) :] + "/" * is_folder).include for base, spec in reversed(self.rules))
        return next((verdict for verdict in verdicts if verdict is not None), False)

    def below(self, folder: Path, names: set[str]) -> "Ignores":
        """For a folder in this one that holds these names."""
        if ".git" in names or folder.is_symlink():
            return ignores_in(folder)
        return self if self.listed else self._replace(rules=self.rules + _rules(folder))


def ignores_in(folder: Path, ask_git: bool = True) -> Ignores:
    """Outside a repository, only the folder's own rules count. git lists nothing in a folder that it ignores."""
    root, unasked = next((each for each in (folder, *folder.parents) if os.path.lexists(each / ".git")), None), None
    try:
        if root and ask_git and (listed := _listed(folder)):
            return Ignores(listed, [])
    except (OSError, subprocess.SubprocessError):
        unasked = root
    above = [parent for parent in reversed(folder.parents) if root and parent.is_relative_to(root)]
    rules = _rules(root or folder, ".git/info/exclude", folder)
    rules += [rule for each in above for rule in _rules(each, named=folder)]
    return Ignores({}, rules + _rules(folder), unasked)


def _listed(folder: Path) -> dict[str, str | None]:
    """A repository's settings may name a program to watch its files, and a partial clone may fetch. Neither runs."""
    command = ["git", "-c", "core.fsmonitor=", "-c", "core.precomposeUnicode=false", "-C", str(folder), "ls-files"]
    command += ["-z", "-t", "--stage", "--others", "--exclude-standard"]
    environment = git_environment() | {"GIT_ALLOW_PROTOCOL": ""}
    done = subprocess.run(command, input=b"", capture_output=True, env=environment, timeout=_GIT_S, check=True)
    listed: dict[str, str | None] = {}
    for entry in os.fsdecode(done.stdout).split("\0")[:-1]:  # the untracked ones come first
        name, mode = (entry[2:], None) if entry[0] == "?" else (entry.partition("\t")[2], entry[2:8])
        for end in re.finditer("/|$", name):
            listed[f"{folder.as_posix().rstrip('/')}/{name[: end.start()]}"] = mode and (_FOLDER if end[0] else mode)
    return listed


def _rules(folder: Path, name: str = ".gitignore", named: Path | None = None) -> Rules:
    """Without the patterns that match `named`, a folder below this one."""
    base, patterns = folder.as_posix().rstrip("/") + "/", list[Any]()
    with suppress(OSError):
        text = (folder / name).read_text("utf-8-sig", "surrogateescape") if (folder / name).is_file() else ""
        for line in re.sub(r"\[:(\w+):\]", lambda found: _CLASSES.get(found[1], ""), text).splitlines():
            with suppress(ValueError, re.error):  # git, too, passes over it
                patterns += GitIgnoreSpec.from_lines([line]).patterns
    own = f"{named.as_posix()}/".removeprefix(base) if named else ""
    patterns = [each for each in patterns if not (own and each.match_file(own))]
    return [(base, GitIgnoreSpec(patterns))] if patterns else []
