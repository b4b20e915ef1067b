"""Atomic writes. A draft is a hidden folder that its process locks, so an unlocked one was left by a crash."""

import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kvtui.corpus.private import ignore_in_git, make_private
from kvtui.errors import KvtuiError
from kvtui.kv.faults import cannot_write
from kvtui.kv.locks import Hold, alone_in

_DRAFT = ".{}.draft"
_ANY_ID = "[0-9a-f]" * 32


class Draft:
    """A private folder in `parent`. Making one clears away those that killed processes left there."""

    def __init__(self, parent: Path, name: str = _DRAFT) -> None:
        remove_leftovers(parent, name)
        self.folder = parent / name.format(uuid.uuid4().hex)
        self._hold = Hold(self.folder, create=True)
        ignore_in_git(self.folder)

    def __enter__(self) -> Path:
        return self.folder

    def __exit__(self, *_: object) -> None:
        self.remove()

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self._hold.release()


def remove_unheld(path: Path) -> None:
    """Raises BlockingIOError if it is held. It becomes a draft first, so that it is never seen half removed."""
    with alone_in(path):
        doomed = path.rename(path.with_name(_DRAFT.format(uuid.uuid4().hex)))
        if doomed.is_dir() and not doomed.is_symlink():
            shutil.rmtree(doomed)
        else:
            doomed.unlink()


def remove_leftovers(parent: Path, name: str = _DRAFT) -> None:
    for draft in list(parent.glob(name.format(_ANY_ID))):
        with suppress(OSError):  # it is in use, or not ours to remove
            remove_unheld(draft)


def tidy(cache: Path) -> None:
    """Remove the leftovers in a cache and beside it, where nothing more may ever be written."""
    for folder in (cache.parent, cache, *cache.glob("[!.]*/"), *cache.glob("analysis/**/")):
        remove_leftovers(folder)


@contextmanager
def appearing(path: Path, refusal: Callable[[Path, OSError], KvtuiError] = cannot_write) -> Iterator[Path]:
    """Yield a file to write. It becomes `path` only once it is whole, private and on the disk."""
    try:
        with Draft(path.parent) as folder:
            yield (draft := folder / "file")
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            make_private(draft)
            draft.replace(path)
    except OSError as error:
        raise refusal(path, error) from error
