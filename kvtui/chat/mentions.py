"""The paths that a user types: `@path` in a question, the arguments of /add, and their completions."""

import glob
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

from kvtui.corpus.names import absolute, as_path, is_utf8, join_sources
from kvtui.errors import UsageError
from kvtui.messages import ToAdd

PASTE = re.compile(r"@(paste-(\d{1,9}))\b")  # also in backticks, where a user pastes code
_CODE = r"```.*?(?:```|\Z)|`[^`\n]*`"  # a decorator in code is no mention, whatever files there are
_MENTION = re.compile(rf'{_CODE}|(?<![^\s(])@(?:"([^"\n]+)"|(\S+))', re.DOTALL)
_BEING_MENTIONED = re.compile(r'(?<![^\s(])@("[^"\n]*|[^\s"]*)\Z')
_BEING_ADDED = re.compile(r'/add +(?:(?:"[^"]*"|[^\s"]+) +)*("[^"\n]*|[^\s"]*)\Z', re.IGNORECASE)
_PUNCTUATION = re.compile(r"(['’]s|[.,;:!?)\]}'\"])\Z")
_LONGEST_PATH = 4096
_MOST_LISTED = 5000  # entries of a folder, for each key that is typed


def to_add(paths: Iterable[str], mention: str = "") -> ToAdd:
    """Absolute, because the engine may have another working folder."""
    asked = ToAdd(join_sources(str(absolute(as_path(path))) for path in paths), str(Path.cwd()), mention)
    if not is_utf8(asked.paths + asked.folder):
        raise UsageError("That path, or the working folder's, is not UTF-8, so it cannot be saved. Rename it.")
    return asked


def typed_paths(argument: str) -> list[str]:
    """Split as a shell would, unless a file has that very name."""
    if not os.path.lexists(as_path(argument)):
        with suppress(ValueError):
            words = shlex.split(argument, posix=os.name == "posix")  # on Windows a backslash is no escape
            return [word if os.path.lexists(as_path(word)) else word.strip('"').removeprefix("@") for word in words]
    return [argument]


def mentioned(question: str, pastes: Mapping[str, str] | None = None) -> list[ToAdd]:
    """What its `@path`s name. An `@` that names no file, folder or paste is plain text."""
    pasted = (name for name, _ in PASTE.findall(question))
    found = {f"@{name}": ToAdd(mention=f"@{name}", paste=pastes[name]) for name in pasted if pastes and name in pastes}
    for readings in _readings(question):
        if (path := _first_path(list(readings))) and readings[path] not in found:
            found[readings[path]] = to_add([path], readings[path])
    return list(found.values())


def possible_mentions(question: str) -> set[str]:
    """All that `mentioned` could find in it, whichever files and pastes there are."""
    pasted = {f"@{name}" for name, _ in PASTE.findall(question)}
    return pasted.union(*(readings.values() for readings in _readings(question)))


def _readings(question: str) -> Iterator[dict[str, str]]:
    """For each `@`, the paths that it may name, the longest first, and the mention of each."""
    for quoted, bare in _MENTION.findall(question):
        yield {quoted: f'@"{quoted}"'} if quoted else {name: f"@{name}" for name in _without_punctuation(bare)}


def is_in_plain_sight(asked: ToAdd) -> bool:
    """Whether it lies in the working folder and is not hidden, as it is named and with its links followed."""
    paths = Path(asked.paths), Path(os.path.realpath(asked.paths))
    return all(
        path.is_relative_to(asked.folder) and not any(part[0] == "." for part in path.relative_to(asked.folder).parts)
        for path in paths
    )


def _without_punctuation(word: str) -> list[str]:
    """The word, and the same with less and less of a sentence's punctuation after it."""
    names = [word] if len(word) <= _LONGEST_PATH else []
    while names and (shorter := _PUNCTUATION.sub("", names[-1])) != names[-1]:
        names.append(shorter)
    return names


def _first_path(names: list[str]) -> str | None:
    """A name without a letter, such as `@.` or `@*`, is more likely an operator than a wish for every file."""
    names = [name for name in names if re.search(r"\w", name) and "\0" not in name]
    if existing := next((name for name in names if os.path.lexists(as_path(name))), None):
        return existing
    is_glob = names and "*" in names[-1] and re.search(r"[./]", names[-1])
    return names[-1] if is_glob and any(glob.iglob(str(as_path(names[-1])), recursive=True)) else None  # noqa: PTH207


def being_typed(before_cursor: str) -> str | None:
    """The beginning of a path that ends at the cursor, with any opening quote."""
    found = _BEING_ADDED.match(before_cursor) or _BEING_MENTIONED.search(before_cursor[-_LONGEST_PATH:])
    return found[1] if found else None


def path_completions(typed: str) -> list[str]:
    """What may replace `typed`. A folder ends in a slash, and a name with a space is quoted."""
    folder, slash, start = typed.removeprefix('"').rpartition("/")
    names: list[str] = []
    with suppress(OSError, ValueError), os.scandir(as_path(folder + slash or ".")) as entries:
        for entry in islice(entries, _MOST_LISTED):
            is_hidden = entry.name.startswith(".") and not start
            if entry.name.lower().startswith(start.lower()) and entry.name.isprintable() and not is_hidden:
                names.append(entry.name + "/" * os.path.isdir(entry))  # noqa: PTH112 (never raises)
    paths = [folder + slash + name for name in sorted(names, key=lambda name: (name != start, name.lower()))]
    return [f'"{path}' + '"' * (path[-1] != "/") if re.search(r"[ ']", path) else path for path in paths]
