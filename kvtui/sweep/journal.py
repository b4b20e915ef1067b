"""The results of a sweep that has not ended, so that the same sweep goes on after a kill."""

import inspect
import json
import pkgutil
import shutil
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from kvtui.corpus.names import cache_root
from kvtui.corpus.private import ignore_in_git, make_folders, private_opener
from kvtui.job import Job
from kvtui.messages import Settings
from kvtui.retrieval.registry import parse_spec
from kvtui.sweep.recipe import digest, versions
from kvtui.units import counted

_VERSION = 1
T = TypeVar("T")


def _own_code(selector: Callable[..., Any] | str) -> list[bytes] | None:
    """The files of a user's retriever and of the user's other modules, or None if they do not say what it does."""
    try:
        code = pkgutil.resolve_name(selector) if isinstance(selector, str) else selector
        if "<" in code.__qualname__:  # a closure or a lambda may hold anything
            return None
        loaded = (vars(module).get("__file__") for module in list(sys.modules.values()) if inspect.ismodule(module))
        installed = sys.prefix, sys.base_prefix, str(Path(__file__).parents[1])
        files = {name for name in loaded if name and not name.startswith(installed) and Path(name).is_file()}
        return [
            code.__qualname__.encode(),
            *(Path(name).read_bytes() for name in sorted({inspect.getfile(code), *files})),
        ]
    except Exception:  # as for a notebook's cell. If it cannot be imported, building it will say why
        return None


class Journal:
    """A line of JSON for each finished piece of work, in a folder that is named after the sweep and the code."""

    def __init__(self, each: Iterable[Settings], what: object, job: Job) -> None:
        """`what` is all that the sweep is given beside its settings."""
        each, self._job, self._found = list(each), job, dict[str, Any]()
        selectors = dict.fromkeys(filter(None, (parse_spec(settings.retriever).entry.selector for settings in each)))
        code = [_own_code(selector) for selector in selectors if not str(selector).startswith("kvtui.")]
        name = digest([repr((each, what, versions())).encode(), *(part for files in code for part in files or ())])
        self._path = cache_root(each[0].cache_dir) / f".sweep-{name}" / "journal.jsonl"
        self._is_kept, self._has_told = None not in code, False
        with suppress(OSError):  # there is none
            for line in self._path.read_bytes().splitlines() if self._is_kept else ():
                with suppress(ValueError):  # a kill cut it short
                    version, key, value = json.loads(line)
                    self._found |= {key: value} if version == _VERSION else {}

    def once(self, key: object, kind: type[T], work: Callable[[], T]) -> T:
        """The result of `work`, unless an earlier run left it. `key` must name the inputs that may have changed."""
        name = digest([repr(key).encode()])
        if name in self._found:
            if not self._has_told:
                self._has_told, done = True, counted(len(self._found), "piece")
                self._job.notice(f"Going on after {done} of work. To start again, delete {self._path.parent}.")
            return msgspec.convert(self._found[name], kind)
        result = work()
        if self._is_kept:
            self._append(json.dumps([_VERSION, name, msgspec.to_builtins(result)]))  # msgspec would lose an infinity
        return result

    def _append(self, line: str) -> None:
        try:
            make_folders(self._path.parent)
            ignore_in_git(self._path.parent)
            with open(self._path, "a", encoding="ascii", opener=private_opener) as file:
                file.write(f"\n{line}")  # after a line that was cut short, it still begins its own
        except OSError as error:
            self._is_kept = False
            self._job.notice(f"Cannot write {self._path}: {error.strerror}. A kill would lose this run's work.", True)

    def remove(self) -> None:
        """Once a sweep has ended, the same command measures anew."""
        shutil.rmtree(self._path.parent, ignore_errors=True)
