"""Git's ignore rules, for a walk that goes down one folder at a time."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pathspec import GitIgnoreSpec


@dataclass(frozen=True)
class Rule:
    base: int  # how many characters of a path name the folder that the rule came from
    regex: re.Pattern[str]
    ignores: bool  # false for a negation
    folders_only: bool


def is_ignored(path: str, is_folder: bool, rules: list[Rule]) -> bool:
    """The last rule that matches decides. Whether a folder above is ignored is the walk's business."""
    text = path.replace(os.sep, "/")
    for rule in reversed(rules):
        if is_folder or not rule.folders_only:
            match = rule.regex.search(text[rule.base :])
            # pathspec also matches everything under a matching folder, and marks that with a group. Git does not.
            if match and match.lastgroup is None:
                return rule.ignores
    return False


def rules_inside(folder: Path, inherited: list[Rule]) -> list[Rule]:
    if _is_repository(folder):  # the rules of an outer repository stop here
        inherited = _read_rules(folder / ".git" / "info" / "exclude", folder)
    return inherited + _read_rules(folder / ".gitignore", folder)


def rules_above(folder: Path) -> list[Rule]:
    """From the repository's root down to the folder's parent; none outside a repository."""
    rules: list[Rule] = []
    inside = False
    for parent in reversed(folder.parents):
        if inside := inside or _is_repository(parent):
            rules = rules_inside(parent, rules)
    if is_ignored(str(folder), True, rules):  # but it was asked for by name, and `*` would ignore all inside it too
        return [rule for rule in rules if not is_ignored(str(folder), True, [rule])]
    return rules


def _is_repository(folder: Path) -> bool:
    return os.path.lexists(folder / ".git")


def _read_rules(file: Path, folder: Path) -> list[Rule]:
    try:
        # Patterns are bytes to git, so they are decoded as the names that they must match are.
        text = os.fsdecode(file.read_bytes()) if file.is_file() else ""
    except OSError:
        return []
    base = len(folder.as_posix().rstrip("/")) + 1
    rules = []
    for line in re.split(r"\r?\n", text.removeprefix("\ufeff")):
        folders_only = line.rstrip(" ").endswith("/")
        with suppress(ValueError, re.error):  # git, too, passes over a pattern that it cannot parse
            for pattern in GitIgnoreSpec.from_lines([line.rstrip(" ")[:-1] if folders_only else line]).patterns:
                if pattern.regex is not None:
                    rules.append(Rule(base, pattern.regex, bool(pattern.include), folders_only))
    return rules
