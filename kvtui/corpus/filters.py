"""Which files of a folder belong in a text: globs, and those that are always left out.

These are secrets, which the cache and recordings would copy, and what programs wrote.
"""

import os
import re
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from kvtui.corpus.secrets import SECRETS, is_secret_name

CACHE_TAG = "Signature: 8a477f597d28d172789f06886806bc55\n# Made by kvtui. Backups and its own -d skip this folder.\n"
CACHE = "cache folder"
_LOCK = (
    r".*\.(lock|lockb|lockfile|lock\.(json|hcl))|.*-lock\.(json|ya?ml)|pylock\.(.*\.)?toml"
    r"|npm-shrinkwrap\.json|go(\.work)?\.sum|Package\.resolved|~\$.*|\.~lock\..*"
)
_BY_NAME = [
    (re.compile(pattern, re.IGNORECASE), why)
    for pattern, why in (
        (r"\.(git|hg|svn)", "version control"),
        (_LOCK, "lock file"),
        (r".*[.-]min\.([cm]?js|css)|.*\.([cm]?js|css|ts)\.map", "minified"),
        (r".*\.svg", "image"),
        (r"node_modules", "installed packages"),
        (r"__pycache__", CACHE),
        (r"kvtui\.log(\.\d+)?", "kvtui's log"),
    )
]
# With the start of its body, so that code and manuals which only mention the header are still read.
PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY(?: BLOCK)?-----(?:\s|\\n)+(?:[A-Za-z0-9+/]{40}|Proc-Type:|Version:|Comment:)"
)
_STDIN_COPIES = re.compile(r"/downloads/stdin/[0-9a-f]{20}$")
_BUNDLED = (".js", ".mjs", ".cjs", ".css")
_MINIFIED_LINE = 1000  # characters
_WILD = re.compile(r"[*?\[]")


def why_by_name(name: str) -> str:
    """Empty for a file or folder that is wanted."""
    if is_secret_name(name):
        return SECRETS
    return next((why for pattern, why in _BY_NAME if pattern.fullmatch(name)), "")


def why_by_target(target: Path) -> str:
    """For a link, which may lead into a folder of secrets."""
    above = {why_by_name(name) for name in target.parent.parts if name.startswith(".")}
    return SECRETS if SECRETS in above else why_by_name(target.name)


def why_by_children(names: set[str]) -> str:
    """For a folder that holds these."""
    if "pyvenv.cfg" in names or "conda-meta" in names:
        return "installed packages"
    # A manifest is text: reading it would change the corpus, and so the fingerprint, after every prefill.
    if "CACHEDIR.TAG" in names or ("manifest.json" in names and any(n.endswith(".safetensors") for n in names)):
        return CACHE
    return ""


def is_own_cache(folder: Path) -> bool:
    if _STDIN_COPIES.search(folder.as_posix()):  # the first release left these untagged
        return True
    tag = folder / "CACHEDIR.TAG"
    try:
        return tag.is_file() and tag.stat().st_size < 1024 and b"Made by kvtui" in tag.read_bytes()
    except OSError:
        return False


def why_by_content(name: str, start: str) -> str:
    if PRIVATE_KEY.search(start):
        return "holds a private key"
    if name.endswith(_BUNDLED):  # not prose, where a long line is a paragraph
        in_long_lines = sum(len(line) for line in start.split("\n") if len(line) > _MINIFIED_LINE)
        return "minified" if 2 * in_long_lines > len(start) else ""
    return ""


@dataclass(frozen=True)
class Glob:
    """Matched one name at a time, so that a walk enters only the folders that can hold a match."""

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
