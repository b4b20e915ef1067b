"""How a text is named: `Settings.dataset` as its sources, and as the name of a folder in the cache."""

import os
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from kvtui.errors import UsageError
from kvtui.messages import BUILT_IN_DATASETS, NO_TEXT

STDIN, STDIN_COPY = "-", "stdin"  # as -d names it, and as the file that keeps it is named
WITHOUT_FILES = ("niah", "squad")
LONGEST_NAME = 64  # bytes
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)
_URL = re.compile(r"(https?|ssh|git|file)://|\w[\w.-]*@\w[\w.-]*:")
_PASSWORD = re.compile(r"\w+://[^/@:]*:[^/]*@|https?://[^/]*@")  # hosts take a token as the user's name


def join_sources(sources: Iterable[str]) -> str:
    """As `Settings.dataset`."""
    sources = list(sources)
    if any(map(_PASSWORD.match, sources)):
        raise UsageError(
            "The URL holds a password or a token, which the cache and recordings would keep. "
            "Leave it out, and use ssh or one of git's credential helpers."
        )
    if any("\0" in source for source in sources):
        raise UsageError("The text's name holds a NUL character, which no path can. Leave it out.")
    return "\n".join(sources)


def sources_of(dataset: str) -> list[str]:
    """One on each line, unless a file has that very name."""
    return [dataset] if os.path.lexists(dataset) else [line for line in dataset.split("\n") if line.strip()]


def require_text(dataset: object, purpose: str) -> None:
    if dataset == NO_TEXT:
        raise UsageError(
            f"{NO_TEXT} means no text, so there is nothing to {purpose}. Name a text; a file is ./{NO_TEXT}."
        )


def is_git_url(source: str) -> bool:
    return _URL.match(source) is not None and not os.path.lexists(source)


def is_stdin_copy(source: str) -> bool:
    return Path(source).match(f"downloads/{STDIN_COPY}/*/{STDIN_COPY}")


def is_utf8(path: str) -> bool:
    """Python holds the other bytes of a name as surrogates, which JSON rejects."""
    return not re.search("[\ud800-\udfff]", path)


def as_path(source: str) -> Path:
    return Path(os.path.expanduser(source))  # noqa: PTH111 (Path's raises on "~draft.txt")


def from_anywhere(dataset: str) -> str:
    """The same text, named so that the current folder does not matter."""
    if dataset in BUILT_IN_DATASETS:
        return dataset
    return join_sources(
        source if is_git_url(source) else str(absolute(as_path(source))) for source in sources_of(dataset)
    )


def absolute(path: Path) -> Path:
    """A link to a file keeps its own name, which says its format."""
    real = os.path.realpath(path)
    return Path(real) if os.path.isdir(real) else Path(os.path.realpath(path.parent), path.name)  # noqa: PTH112


def cache_root(cache_dir: str) -> Path:
    return Path(cache_dir).expanduser().resolve()


def downloads_folder(cache_dir: str) -> Path:
    return cache_root(cache_dir) / "downloads"


def folder_safe(name: str) -> str:
    """Letters and digits of any script stay. Two texts may share a name, since the fingerprint tells them apart."""
    name = unicodedata.normalize("NFC", name)
    kept = "".join(c if unicodedata.category(c)[0] in "LMN" or c in "._" else "-" for c in name)
    short = re.sub("-+", "-", kept).strip(".-").encode()[:LONGEST_NAME].decode(errors="ignore").rstrip(".-")
    return f"_{short}" if _WINDOWS_DEVICE.fullmatch(short) else short or "text"
