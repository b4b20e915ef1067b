"""What the server keeps of prompts: files of tensors by name, within a limit, with an index in SQLite.

A row is written before its file and deleted after it. So a crash leaves no file that the limit does not count, and a
row without a file is only a miss.
"""

import sqlite3
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from torch import Tensor

from kvtui.errors import KvtuiError
from kvtui.store.drafts import remove_leftovers
from kvtui.store.faults import cannot_write
from kvtui.store.reuse import common_length
from kvtui.store.tensors import map_tensors, save_tensors
from kvtui.units import format_bytes

FOLDER, VERSION = "served-prompts", 1
_UNWRITTEN_FILES = 32  # at most so many wait in RAM for the disk
_HEADER_BYTES = 4096
_SCHEMA = f"""
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA secure_delete = ON;
CREATE TABLE IF NOT EXISTS files (
    name TEXT PRIMARY KEY, parent TEXT, tokens BLOB, position INTEGER, bytes INTEGER, used REAL
);
CREATE INDEX IF NOT EXISTS by_tokens ON files (parent, tokens);
CREATE INDEX IF NOT EXISTS by_use ON files (used, position DESC, bytes);
PRAGMA user_version = {VERSION};
"""


class Stored:
    """The tensors are in RAM until they are on the disk, and views of the file after."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = tensors


class PromptStore:
    """Use it from one thread. Tokens are little-endian int32, and `used` is when the request began."""

    def __init__(self, cache_dir: Path, limit: Callable[[int], int], warn: Callable[[str], None]) -> None:
        """`limit` is given the bytes that are stored already."""
        self.folder, self._warn, self._warned = cache_dir / FOLDER, warn, set[str]()
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            self.folder.chmod(0o700)
        except OSError as error:
            raise cannot_write(self.folder, error) from error
        try:
            self._index = sqlite3.connect(self.folder / "index.sqlite", timeout=30, isolation_level=None)
            if (version := self._index.execute("PRAGMA user_version").fetchone()[0]) > VERSION:
                raise KvtuiError(f"{self.folder} has format {version}, and this kvtui reads {VERSION}. Update kvtui.")
            self._index.executescript(_SCHEMA)
        except sqlite3.Error as error:
            raise KvtuiError(f"The index of {self.folder} cannot be used ({error}). Delete that folder.") from error
        for folder in self.folder.glob("??/"):
            remove_leftovers(folder)
        self._in_use = weakref.WeakValueDictionary[str, Stored]()
        self._writer, self._writes = ThreadPoolExecutor(1, "kvtui-save"), deque[tuple[str, Future[None]]]()
        self.limit = limit(self.nbytes)
        self._make_room(0, float("inf"))

    @property
    def nbytes(self) -> int:
        return int(self._index.execute("SELECT total(bytes) FROM files").fetchone()[0])

    @contextmanager
    def reading(self) -> Iterator[None]:
        """One transaction for a look-up, which would otherwise lock and write the index once for each block."""
        self._index.execute("BEGIN")
        try:
            yield
        finally:
            with suppress(sqlite3.OperationalError):
                self._index.commit()
            self._index.rollback()

    def nearest(self, parent: str, tokens: np.ndarray) -> tuple[str, int]:
        """The child of `parent` that begins with the most of these tokens, and how many. It is a neighbour in order."""
        found = [("", 0)]
        for side in (">= ? ORDER BY tokens", "< ? ORDER BY tokens DESC"):
            query = f"SELECT name, tokens FROM files WHERE parent = ? AND tokens {side} LIMIT 1"
            for name, theirs in self._index.execute(query, (parent, tokens.tobytes())).fetchall():
                found.append((name, common_length(np.frombuffer(theirs, "<i4"), tokens)))
        return max(found, key=lambda each: each[1])

    def prefixes(self, parent: str, tokens: np.ndarray) -> list[tuple[str, int]]:
        """The children of `parent` that these tokens begin with, and their lengths, the longest first."""
        query = (
            "SELECT name, length(tokens) / 4 FROM files WHERE parent = ? AND tokens = substr(?, 1, length(tokens)) "
            "ORDER BY 2 DESC"
        )
        return self._index.execute(query, (parent, tokens.tobytes())).fetchall()

    def touch(self, names: list[str], used: float) -> None:
        with suppress(sqlite3.OperationalError):  # on a full disk, what is stored still serves
            query = "UPDATE files SET used = ? WHERE name = ? AND used < ?"
            self._index.executemany(query, [(used, name, used) for name in names])

    def get(self, name: str, used: float) -> Stored | None:
        if not self._index.execute("SELECT 1 FROM files WHERE name = ?", (name,)).fetchone():
            return None
        self.touch([name], used)
        if (stored := self._in_use.get(name)) is None:
            try:
                stored = self._in_use[name] = Stored(map_tensors(self._path(name)))
            except KvtuiError as error:
                if self._path(name).exists():
                    self._warn(f"{error} Its tokens are computed again.")
                self.delete([name])
        return stored

    def put(
        self, name: str, tensors: dict[str, Tensor], used: float, position: int, parent: str = "", tokens: bytes = b""
    ) -> Stored:
        """`position` is where it ends in its prompt. What cannot be saved lives as long as the result does."""
        stored = Stored({key: each.cpu().contiguous() for key, each in tensors.items()})
        size = _HEADER_BYTES + sum(each.nbytes for each in tensors.values())
        self._settle(_UNWRITTEN_FILES)
        try:
            if not self._make_room(size, used):
                self._warn_once(f"--cache-limit is {format_bytes(self.limit)}, so only a part of a prompt is saved.")
                return stored
            row = name, parent, tokens, position, size, used
            self._index.execute("INSERT OR REPLACE INTO files VALUES (?, ?, ?, ?, ?, ?)", row)
        except sqlite3.OperationalError as error:  # a full disk
            self._warn_once(f"Prompts cannot be saved in {self.folder}: {error}.")
            return stored
        self._in_use[name] = stored
        self._writes.append((name, self._writer.submit(self._write, self._path(name), stored)))
        return stored

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            while any(name == unwritten for unwritten, _ in self._writes):
                self._settle(len(self._writes) - 1)
            self._path(name).unlink(missing_ok=True)
            self._index.execute("DELETE FROM files WHERE name = ?", (name,))
            self._in_use.pop(name, None)

    def close(self) -> None:
        self._settle(0)
        self._writer.shutdown()
        self._index.close()

    def _path(self, name: str) -> Path:
        return self.folder / name[:2] / f"{name}.safetensors"

    def _make_room(self, size: int, used: float) -> bool:
        """Evict the least recently used, and a prompt's end before its start, which is no use without it."""
        over, doomed = self.nbytes + size - self.limit, []
        if over > 0:
            older = self._index.execute(
                "SELECT name, bytes FROM files WHERE used < ? ORDER BY used, position DESC", (used,)
            )
            while over > 0 and (row := older.fetchone()):
                doomed.append(row[0])
                over -= row[1]
            older.close()
        if over <= 0:
            self.delete(doomed)
        return over <= 0

    @staticmethod
    def _write(path: Path, stored: Stored) -> None:
        save_tensors(path, stored.tensors)
        stored.tensors = map_tensors(path, check=())

    def _settle(self, unwritten: int) -> None:
        """Wait until at most so many files are still to be written."""
        while self._writes and (len(self._writes) > unwritten or self._writes[0][1].done()):
            try:
                self._writes.popleft()[1].result()
            except KvtuiError as error:
                self._warn_once(f"Prompts cannot be saved in {self.folder}: {error.__cause__ or error}.")

    def _warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self._warn(text)
