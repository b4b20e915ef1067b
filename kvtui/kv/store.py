"""The block store: blocks, states and sketches by name, with an index in SQLite, evicted beyond a limit.

The server's prompts and the saved conversations each have one, in a folder of their own.

A row is written before its file and deleted after it. So a crash leaves no file that the limit does not count, and a
row without a file is only a miss. Each file's header repeats its row, so the index can be rebuilt from the files.
"""

import functools
import hashlib
import os
import sqlite3
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Concatenate, Literal, ParamSpec, TypeVar

import msgspec
import numpy as np
from torch import Tensor

from kvtui.corpus.private import claim
from kvtui.errors import KvtuiError
from kvtui.kv.atomic import remove_leftovers
from kvtui.kv.blocks import Stored, common_length
from kvtui.kv.checksums import Named
from kvtui.kv.faults import Damaged, cannot_write
from kvtui.kv.locks import Hold
from kvtui.kv.manifest import FORMAT_VERSION
from kvtui.kv.tensors import map_tensors, read_header, save_tensors
from kvtui.units import counted, format_bytes

FOLDER, VERSION = "served-prompts", 1
_UNWRITTEN_FILES = 32  # at most so many wait in RAM for the disk
_HEADER_BYTES = 4096
MAX_BYTES = 2 * 10**9  # in RAM, and for all conversations
_AWAITED_CHATS, _AWAITED_S = 16, 3600  # at most so many chats are expected back, each for so long
# The parent of K and V that came through a retriever. No chain of exact blocks leads to it.
RETRIEVED = "retrieved"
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
_INSERT = "INSERT OR REPLACE INTO files VALUES (?, ?, ?, ?, ?, ?)"
TurnPart = Literal["kv", "state"]  # the K and V that a turn added; the recurrent and sliding-window state after it
P = ParamSpec("P")
R = TypeVar("R")


class _Header(Named, frozen=True):
    parent: str = ""
    tokens: bytes = b""
    position: int | None = None  # the first files had none of these three


def _is_damage(error: sqlite3.DatabaseError) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def _repairing(method: Callable[Concatenate["BlockStore", P], R]) -> Callable[Concatenate["BlockStore", P], R]:
    """If it meets damage in the index, it runs again on a rebuilt one."""

    @functools.wraps(method)
    def run(store: "BlockStore", /, *arguments: P.args, **options: P.kwargs) -> R:
        try:
            return method(store, *arguments, **options)
        except sqlite3.DatabaseError as error:
            if not _is_damage(error):
                raise
        store._rebuild()
        return method(store, *arguments, **options)

    return run


class BlockStore:
    """Nothing of this one reaches the disk. Use it from one thread.

    Tokens are little-endian int32, and `used` is when the request began.
    """

    _saves_files = False

    def __init__(self, folder: Path, warn: Callable[[str], None]) -> None:
        self.folder, self.limit, self._warn, self._warned = folder, MAX_BYTES, warn, set[str]()
        self._owner = ""  # what its names begin with
        self._awaited: list[tuple[np.ndarray, list[str], float]] = []  # each chat's tokens, entries and deadline
        self._in_use, self._in_ram = weakref.WeakValueDictionary[str, Stored](), dict[str, Stored]()
        self._writer, self._writes = ThreadPoolExecutor(1, "kvtui-save"), deque[tuple[str, Future[None]]]()
        self._index = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        self._index.executescript(_SCHEMA)

    def name_of(self, *parts: str | bytes) -> str:
        return self._owner + hashlib.sha256(msgspec.msgpack.encode(parts)).hexdigest()[:32]

    def switch_to(self, conversation: str) -> None:
        """From now on it holds this conversation's blocks, which no other shares."""
        self.wait()
        self._owner = f"{conversation}."
        self._index.execute("DELETE FROM files")
        self._in_ram.clear()
        self._in_use.clear()

    def expect(self, tokens: np.ndarray, names: list[str]) -> None:
        """Evict these entries last, until a prompt that begins with `tokens` expects others, or none.

        An agent that waits for its subagents has the least recently used prompt, and is sure to come back.
        """
        others = [each for each in self._awaited if common_length(each[0], tokens) < len(each[0])]
        self._awaited = (others + [(tokens, names, time.time() + _AWAITED_S)] * bool(names))[-_AWAITED_CHATS:]

    def _rebuild(self) -> None:
        """Only an index on the disk can be damaged."""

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

    @_repairing
    def nearest(self, parent: str, tokens: np.ndarray) -> tuple[str, int]:
        """The child of `parent` that begins with the most of these tokens, and how many. It is a neighbour in order."""
        found = [("", 0)]
        for side in (">= ? ORDER BY tokens", "< ? ORDER BY tokens DESC"):
            query = f"SELECT name, tokens FROM files WHERE parent = ? AND tokens {side} LIMIT 1"
            for name, theirs in self._index.execute(query, (parent, tokens.tobytes())).fetchall():
                found.append((name, common_length(np.frombuffer(theirs, "<i4"), tokens)))
        return max(found, key=lambda each: each[1])

    @_repairing
    def prefixes(self, parent: str, tokens: np.ndarray) -> list[tuple[str, int]]:
        """The children of `parent` that these tokens begin with, and their lengths, the longest first."""
        query = (
            "SELECT name, length(tokens) / 4 FROM files WHERE parent = ? AND tokens = substr(?, 1, length(tokens)) "
            "ORDER BY 2 DESC"
        )
        return self._index.execute(query, (parent, tokens.tobytes())).fetchall()

    @_repairing
    def touch(self, names: list[str], used: float) -> None:
        with suppress(sqlite3.OperationalError):  # on a full disk, what is stored still serves
            query = "UPDATE files SET used = ? WHERE name = ? AND used < ?"
            self._index.executemany(query, [(used, name, used) for name in names])

    @_repairing
    def get(self, name: str, used: float, retrieved: bool = False) -> Stored | None:
        """An entry that came through a retriever is given only to a caller that asks for such."""
        row = self._index.execute("SELECT parent FROM files WHERE name = ?", (name,)).fetchone()
        if not row or (row[0] == RETRIEVED) != retrieved:
            return None
        self.touch([name], used)
        if (stored := self._in_use.get(name)) is None:
            try:
                stored = self._in_use[name] = Stored(map_tensors(self._path(name)))
            except KvtuiError:
                if self._path(name).exists():
                    self._warn(f"{self._path(name)} is damaged or cannot be read, so its tokens are computed again.")
                self.delete([name])
        return stored

    @_repairing
    def put(
        self, name: str, tensors: dict[str, Tensor], used: float, position: int, parent: str = "", tokens: bytes = b""
    ) -> Stored:
        """`position` is where it ends in its prompt. What cannot be saved lives as long as the result does."""
        stored = Stored({key: each.cpu().contiguous() for key, each in tensors.items()})
        size = _HEADER_BYTES + 2 * len(tokens) + sum(each.nbytes for each in tensors.values())
        self._settle(_UNWRITTEN_FILES)
        try:
            if not self._make_room(size, used):
                self._warn_once(self._over_limit())
                return stored
            self._index.execute(_INSERT, (name, parent, tokens, position, size, used))
        except sqlite3.OperationalError as error:  # a full disk
            self._warn_once(self._cannot_save(error))
            return stored
        self._in_use[name] = stored
        if not self._saves_files:
            self._in_ram[name] = stored
            return stored
        header = _Header(FORMAT_VERSION, self._path(name).name, parent, tokens, position)
        self._writes.append((name, self._writer.submit(self._write, self._path(name), stored, header)))
        return stored

    @_repairing
    def delete(self, names: list[str]) -> None:
        for name in names:
            while any(name == unwritten for unwritten, _ in self._writes):
                self._settle(len(self._writes) - 1)
            if self._saves_files:
                with suppress(OSError):  # it is gone, or its disk is read-only
                    self._path(name).unlink()
            self._in_ram.pop(name, None)
            self._index.execute("DELETE FROM files WHERE name = ?", (name,))
            self._in_use.pop(name, None)

    def wait(self) -> None:
        """Until all is written."""
        self._settle(0)

    def close(self) -> None:
        self.wait()
        self._writer.shutdown()
        self._index.close()

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"

    def _over_limit(self) -> str:
        return f"Only {format_bytes(self.limit)} of K and V are kept, so some tokens will be computed again."

    def _cannot_save(self, cause: BaseException) -> str:
        return f"Prompts cannot be saved in {self.folder}: {cause}."

    def _make_room(self, size: int, used: float) -> bool:
        """Evict the least recently used, and a prompt's end before its start, which is no use without it."""
        over, doomed = self.nbytes + size - self.limit, []
        if over > 0:
            older = self._index.execute(
                "SELECT name, bytes FROM files WHERE used < ? ORDER BY used, position DESC", (used,)
            )
            now, spared = time.time(), deque[tuple[str, int]]()
            awaited = set[str]().union(*(names for _, names, deadline in self._awaited if now < deadline))
            while over > 0 and (row := older.fetchone()):
                if row[0] in awaited:
                    spared.append(row)
                else:
                    doomed.append(row[0])
                    over -= row[1]
            older.close()
            while over > 0 and spared:
                doomed.append((row := spared.popleft())[0])
                over -= row[1]
        if over <= 0:
            self.delete(doomed)
        return over <= 0

    @staticmethod
    def _write(path: Path, stored: Stored, header: _Header) -> None:
        save_tensors(path, stored.tensors, header)
        stored.tensors = map_tensors(path, check=())

    def _settle(self, unwritten: int) -> None:
        """Wait until at most so many files are still to be written."""
        while self._writes and (len(self._writes) > unwritten or self._writes[0][1].done()):
            try:
                self._writes.popleft()[1].result()
            except KvtuiError as error:
                self._warn_once(self._cannot_save(error.__cause__ or error))

    def _warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self._warn(text)


def _place_in_header(path: Path) -> tuple[str, bytes, int] | None:
    """The parent, tokens and position in a file's row."""
    with suppress(Damaged):
        if (header := read_header(path, _Header)).position is not None:
            return header.parent, header.tokens, header.position
    return None


class PromptCache(BlockStore):
    """The server's store. It may hold many files, so its index is kept on the disk too."""

    _saves_files = True

    def __init__(self, cache_dir: Path, limit: Callable[[int], int], warn: Callable[[str], None]) -> None:
        """`limit` is given the bytes that are stored already."""
        super().__init__(cache_dir / FOLDER, warn)
        self._index.close()
        self._index_path = self.folder / "index.sqlite"
        try:
            if not self._open():
                self._open_anew()
            self._add_unlisted()
        except sqlite3.Error as error:
            raise KvtuiError(f"The index of {self.folder} cannot be used ({error}). Delete that folder.") from error
        for folder in self.folder.glob("??/"):
            remove_leftovers(folder)
        self.limit = limit(self.nbytes)
        self._make_room(0, float("inf"))

    def _open(self) -> bool:
        """Whether the index is sound."""
        try:
            self._hold = Hold(self.folder, create=True)  # so that `kvtui caches` does not delete it
            claim(self.folder)
            if not self._index_path.exists():  # closing a file that SQLite has open would release its locks
                self._index_path.touch(0o600)
        except OSError as error:
            raise cannot_write(self.folder, error) from error
        self._index = sqlite3.connect(self._index_path, timeout=30, isolation_level=None)
        try:
            if (version := self._index.execute("PRAGMA user_version").fetchone()[0]) > VERSION:
                raise KvtuiError(f"{self.folder} has format {version}, and this kvtui reads {VERSION}. Update kvtui.")
            self._index.executescript(_SCHEMA)
            return self._index.execute("PRAGMA integrity_check(1)").fetchall() == [("ok",)]
        except sqlite3.DatabaseError as error:
            if not _is_damage(error):
                raise
            return False

    def _open_anew(self) -> None:
        self._warn(f"{self._index_path} is damaged or gone, so it is rebuilt from the files.")
        self._index.close()
        for suffix in ("-wal", "-shm", ""):
            Path(f"{self._index_path}{suffix}").unlink(missing_ok=True)
        self._open()

    def _add_unlisted(self) -> None:
        """Files without a row count as the least recently used. One that cannot say what it holds is deleted."""
        listed, rows, deleted = {name for (name,) in self._index.execute("SELECT name FROM files")}, [], 0
        for path in [path for path in self.folder.glob("??/*.safetensors") if path.stem not in listed]:
            if place := _place_in_header(path):
                rows.append((path.stem, *place, path.stat().st_size, 0.0))
            else:
                path.unlink(missing_ok=True)
                deleted += 1
        with self._index:
            self._index.execute("BEGIN")
            self._index.executemany(_INSERT, rows)
        if deleted:
            self._warn(f"{counted(deleted, 'file')} in {self.folder} could not be indexed, and will be computed again.")

    def _rebuild(self) -> None:
        self.wait()
        self._open_anew()
        self._add_unlisted()
        self._make_room(0, float("inf"))

    def close(self) -> None:
        super().close()
        self._hold.release()

    @contextmanager
    def reading(self) -> Iterator[None]:
        if not self._index_path.exists():
            self._rebuild()
        with super().reading():
            yield

    def _path(self, name: str) -> Path:
        return self.folder / name[:2] / f"{name}.safetensors"

    def _over_limit(self) -> str:
        return f"--cache-limit is {format_bytes(self.limit)}, so only a part of a prompt is saved."


class ConversationCache(BlockStore):
    """The store of the saved conversations: each turn's K and V, and the exact blocks of turns that became context.

    A file's name begins with the id of its turn or conversation, by which the history deletes it. Several programs may
    write here at once, so each has its own index in RAM, and a file's time says when it was last used.
    """

    def __init__(self, folder: Path, warn: Callable[[str], None], read_only: bool) -> None:
        super().__init__(folder, warn)
        self._saves_files = not read_only

    def switch_to(self, conversation: str) -> None:
        """Other conversations' blocks count against the limit, but no look-up finds them."""
        super().switch_to(conversation)
        for path in self.folder.glob("*.safetensors"):
            with suppress(OSError, KvtuiError):  # another program has evicted it, or a newer one wrote it
                name, found = path.stem, path.stat()
                place = _place_in_header(path) if name.startswith(self._owner) else None
                unknown = RETRIEVED if name.endswith((".kv", ".state")) else "", b"", 0
                self._index.execute(_INSERT, (name, *(place or unknown), found.st_size, found.st_mtime))

    def put_turn(self, turn: str, kind: TurnPart, tensors: dict[str, Tensor]) -> None:
        if self._saves_files and 0 < sum(each.nbytes for each in tensors.values()) <= self.limit // 2:
            self.put(f"{turn}.{kind}", tensors, time.time(), 0, RETRIEVED)

    def get_turn(self, turn: str, kind: TurnPart) -> dict[str, Tensor] | None:
        stored = self.get(f"{turn}.{kind}", time.time(), retrieved=True)
        return stored.tensors if stored else None

    def touch(self, names: list[str], used: float) -> None:
        super().touch(names, used)
        for name in names:
            with suppress(OSError):
                os.utime(self._path(name), (used, used))

    def _cannot_save(self, cause: BaseException) -> str:
        return (
            f"Cannot write to {self.folder}: {getattr(cause, 'strerror', None) or cause}. After a restart, "
            "the first question will wait while the earlier turns are computed again. Make room there."
        )
