"""Saved conversations, in an SQLite file that only the user can read. A thread writes, so no turn waits for a disk."""

import os
import sqlite3
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from kvtui.chat.tree import Addition, ChatTree, Place, Turn
from kvtui.corpus.private import make_folders
from kvtui.errors import KvtuiError
from kvtui.kv.atomic import remove_leftovers
from kvtui.kv.manifest import Origin
from kvtui.units import counted, format_bytes, printable

# Format 2 added `context`, `prefilled` and the tolerance to a turn's computation. A turn of format 1 gets the defaults.
# Format 3 added the table of additions, and a turn's `added`.
VERSION = 3
MAX_BYTES = 10**9
SAVE_EVERY_S = 0.5  # while an answer runs
MAX_LISTED = 500
MAX_TITLE = 200  # characters
BUSY_S = 10.0
_SCHEMA = (
    """CREATE TABLE conversations (
        id TEXT PRIMARY KEY, title TEXT, via TEXT NOT NULL, updated REAL NOT NULL,
        place TEXT NOT NULL, head TEXT, dropped INTEGER NOT NULL)""",
    """CREATE TABLE turns (
        number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE,
        conversation TEXT NOT NULL REFERENCES conversations ON DELETE CASCADE,
        prompt TEXT NOT NULL, answer TEXT NOT NULL, rest TEXT NOT NULL)""",
    "CREATE INDEX turns_by_conversation ON turns (conversation)",
    "CREATE INDEX conversations_by_time ON conversations (updated)",
)
_ADDITIONS = (
    """CREATE TABLE IF NOT EXISTS additions (
        number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE,
        conversation TEXT NOT NULL REFERENCES conversations ON DELETE CASCADE,
        waiting INTEGER NOT NULL, content TEXT NOT NULL)""",
    "CREATE INDEX IF NOT EXISTS additions_by_conversation ON additions (conversation)",
)
Result = TypeVar("Result")
_Time = Annotated[float, msgspec.Meta(ge=0, le=1e11)]  # a much later one has no date
_NOWHERE = Place("", Origin("", "", None, None, None, None))


class Summary(NamedTuple):
    id: str
    title: str  # the user's, or else the first question
    place: Place
    updated: float  # seconds since the epoch
    turns: int  # in all branches
    via: str  # which way in began it: "app" or "ask"
    excerpt: str = ""  # around what was searched for, or else the start of the last answer
    damage: str = ""  # why it cannot be read. Then only its id and title are known


class _Malformed(KvtuiError):
    """One conversation cannot be read, though the file can."""


class ConversationStore:
    """Any thread may use it, and any number of programs. Reads raise `KvtuiError`; a failed save only warns."""

    def __init__(
        self,
        folder: Path,
        via: str = "app",
        warn: Callable[[str], object] = lambda trouble: print(printable(trouble), file=sys.stderr),
        read_only: bool = False,
    ) -> None:
        """`warn` is called on any thread. No file is made until a turn is saved; if `read_only`, none is."""
        self.path, self.states = folder / "conversations.sqlite", folder / "states"
        self.on_trouble, self.read_only, self._via = warn, read_only, via
        self.trouble = ""  # why the latest save failed
        self.damaged: list[str] = []  # a warning for each conversation that was passed over
        self._writer = ThreadPoolExecutor(1, "kvtui-history")
        self._connection: sqlite3.Connection | None = None  # the writer's
        self._unsaved: dict[str, tuple[ChatTree, set[str]]] = {}  # the writer's: after a failure, for its next attempt

    def warn(self, trouble: str) -> None:
        self.on_trouble(trouble)

    def save(self, tree: ChatTree, turn: Turn | None = None) -> "Future[None]":
        """The tree as it is now, with a turn that is new or has grown."""
        tree = tree.copy()
        if turn:
            tree.update(turn)
        return self._submit(self._save, tree, turn)

    @contextmanager
    def following(self, tree: ChatTree, so_far: Callable[[], Turn]) -> Iterator[None]:
        """Meanwhile, save a running turn now and then. A thread does, as the next token may be seconds away."""
        ended, first = threading.Event(), so_far()
        first_writing = self.save(tree, first)

        def follow() -> None:
            saved, writing = first, first_writing
            while not ended.wait(SAVE_EVERY_S):
                if writing.done() and (turn := so_far()) != saved:
                    saved, writing = turn, self.save(tree, turn)

        follower = threading.Thread(target=follow, name="kvtui-answer", daemon=True)
        follower.start()
        try:
            yield
        finally:
            ended.set()
            follower.join()

    def rename(self, conversation: str, title: str) -> None:
        """An empty title gives the first question back."""
        title = " ".join(title.split())[:MAX_TITLE]
        statement = "UPDATE conversations SET title = ? WHERE id = ?"
        self._submit(self._write, lambda db: db.execute(statement, (title or None, conversation))).result()

    def delete(self, conversation: str) -> None:
        def erase() -> None:
            self._unsaved.pop(conversation, None)
            self._write(lambda db: db.execute("DELETE FROM conversations WHERE id = ?", (conversation,)))
            try:
                self._remove_stray_states(db := self._connected())
                db.execute("VACUUM")  # `secure_delete` misses the copies that are left when rows move between pages
                if db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:  # the log holds its text too
                    raise sqlite3.OperationalError("another program is reading it")
            except (OSError, sqlite3.DatabaseError) as error:
                raise KvtuiError(
                    f"The conversation is deleted, but traces of it may remain in {self.path.parent}: "
                    f"{getattr(error, 'strerror', None) or error}. Once that is mended, the next deletion removes them."
                ) from error

        self._submit(erase).result()

    def close(self) -> None:
        """Waits for what is still to be written."""

        def finish() -> None:
            self._flush()
            if self._connection:
                self._connection.close()

        self._submit(finish)
        self._writer.shutdown()

    def load(self, conversation: str) -> ChatTree:
        with self._reading() as db:
            if db is None or not db.execute("SELECT 1 FROM conversations WHERE id = ?", (conversation,)).fetchone():
                raise KvtuiError("That conversation has been deleted. Choose another, or start a new one.")
            with self._decoding(conversation):
                return _tree(db, conversation)

    def questions(self, conversation: str) -> list[str]:
        """Of all its branches, also if it is damaged."""
        with self._reading() as db:
            query = "SELECT CAST(prompt AS BLOB) FROM turns WHERE conversation = ?"
            return [_as_text(prompt) for (prompt,) in db.execute(query, (conversation,))] if db else []

    def last(self, cache_dir: Path | None = None, dataset: str | None = None) -> Summary | None:
        """The sound conversation that changed last; with `cache_dir`, of those whose cache lies or lay there.

        With `dataset`, only those about that text count.
        """
        with self._reading() as db:
            for conversation in _newest_first(db):
                assert db is not None
                try:
                    with self._decoding(conversation):
                        summary = _summary(db, conversation)
                        is_there = cache_dir is None or Path(summary.place.folder).is_relative_to(cache_dir)
                        if is_there and dataset in (None, summary.place.origin.dataset):
                            _tree(db, conversation)
                            return summary
                except _Malformed as error:
                    self._pass_over(error)
        return None

    def find(self, prefix: str) -> Summary:
        """The one conversation whose id begins with `prefix`."""
        with self._reading() as db:
            found = [each for each in _newest_first(db) if prefix and each.startswith(prefix)]
            if db is None or not found:
                raise KvtuiError(f"No saved conversation has the id {prefix[:40]!r}. `kvtui logs` lists them.")
            if len(found) > 1:
                raise KvtuiError(f"{len(found):,} conversations' ids begin with {prefix!r}. Give more of the id.")
            with self._decoding(found[0]):
                return _summary(db, found[0])

    def search(self, words: str = "", with_damaged: bool = False) -> list[Summary]:
        """The newest that hold every word, in any case: in their title, their text's name, or any turn.

        With `with_damaged` and no words, those that cannot be read are listed too, so that they can be deleted.
        """
        wanted, found = words.casefold().split(), list[Summary]()
        with self._reading() as db:
            for conversation in _newest_first(db):
                assert db is not None
                try:
                    with self._decoding(conversation):
                        found += filter(None, [_matching(db, conversation, wanted)])
                except _Malformed as error:
                    self._pass_over(error)
                    if with_damaged and not wanted:
                        found.append(Summary(conversation, conversation, _NOWHERE, 0.0, 0, "", damage=str(error)))
                if len(found) == MAX_LISTED:
                    break
        return found

    @contextmanager
    def _decoding(self, conversation: str) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError:  # the disk or a lock, which is not this conversation's fault
            raise
        except (ValueError, RecursionError, sqlite3.DatabaseError) as error:
            raise _Malformed(
                f"Conversation {conversation[:40]} in {self.path} is damaged ({error}). "
                "It is left as it is, and the others can be used. The app's list of conversations can delete it."
            ) from error

    def _pass_over(self, error: _Malformed) -> None:
        if str(error) not in self.damaged:
            self.damaged.append(str(error))
            self.warn(str(error))

    def _submit(self, work: Callable[..., None], *arguments: object) -> "Future[None]":
        try:
            return self._writer.submit(work, *arguments)
        except RuntimeError:  # it is closed: the program is ending, and did not wait for the engine
            (skipped := Future[None]()).set_result(None)
            return skipped

    def _save(self, tree: ChatTree, turn: Turn | None) -> None:
        if self.read_only:
            return
        changed = self._unsaved[tree.id][1] if tree.id in self._unsaved else set()
        self._unsaved[tree.id] = tree, changed | ({turn.id} if turn else set())
        self._flush()

    def _flush(self) -> None:
        try:
            for tree, changed in list(self._unsaved.values()):
                removed = self._write(lambda db: self._insert(db, tree, changed))  # noqa: B023
                del self._unsaved[tree.id]
                if removed:
                    self.warn(
                        f"The saved conversations passed {format_bytes(MAX_BYTES)}, so the oldest "
                        f"{counted(removed, 'conversation')} went. One that you rename is always kept."
                    )
            self.trouble = ""
        except KvtuiError as error:
            if (trouble := f"The conversation is not saved. {error}") != self.trouble:
                self.trouble = trouble
                self.warn(trouble)

    def _insert(self, db: sqlite3.Connection, tree: ChatTree, changed: set[str]) -> int:
        """With every turn that the file lacks: another program may have deleted the conversation meanwhile."""
        db.execute(
            "INSERT INTO conversations VALUES (?, NULL, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET "
            "updated = excluded.updated, place = excluded.place, head = excluded.head, dropped = excluded.dropped",
            (tree.id, self._via, time.time(), msgspec.json.encode(tree.place).decode(), tree.head, tree.dropped),
        )
        stored = {turn_id for (turn_id,) in db.execute("SELECT id FROM turns WHERE conversation = ?", (tree.id,))}
        db.executemany(
            "INSERT INTO turns VALUES (NULL, ?, ?, ?, ?, ?) "
            "ON CONFLICT (id) DO UPDATE SET answer = excluded.answer, rest = excluded.rest",
            [(t.id, tree.id, *_encoded(t)) for t in tree.turns.values() if t.id in changed or t.id not in stored],
        )
        waits = dict(db.execute("SELECT id, waiting FROM additions WHERE conversation = ?", (tree.id,)))
        for addition in tree.additions.values():
            is_waiting = addition.id in tree.waiting
            if addition.id not in waits:
                row = addition.id, tree.id, is_waiting, msgspec.json.encode(addition).decode()
                db.execute("INSERT INTO additions VALUES (NULL, ?, ?, ?, ?)", row)
            elif waits[addition.id] != is_waiting:
                db.execute("UPDATE additions SET waiting = ? WHERE id = ?", (is_waiting, addition.id))
        return self._prune(db, tree.id)

    def _prune(self, db: sqlite3.Connection, keep: str) -> int:
        """Down to nine tenths of the limit, so that not every turn deletes. The app's own conversations go last."""
        if _size(db) <= MAX_BYTES:
            return 0
        query = "SELECT id FROM conversations WHERE title IS NULL AND id != ? ORDER BY via = 'app', updated"
        removed = 0
        for (conversation,) in db.execute(query, (keep,)).fetchall():
            if _size(db) <= 0.9 * MAX_BYTES:
                break
            db.execute("DELETE FROM conversations WHERE id = ?", (conversation,))
            removed += 1
        self._remove_stray_states(db)
        return removed

    def _remove_stray_states(self, db: sqlite3.Connection) -> None:
        """Those of turns and conversations that are no longer saved, and the drafts of a killed program."""
        remove_leftovers(self.states)
        for path in list(self.states.glob("*.safetensors")):
            query = "SELECT 1 FROM turns WHERE id = ?1 UNION ALL SELECT 1 FROM conversations WHERE id = ?1"
            if not db.execute(query, (path.name.partition(".")[0],)).fetchone():
                path.unlink(missing_ok=True)

    def _write(self, change: Callable[[sqlite3.Connection], Result]) -> Result:
        with self._failing("write"), self._connected() as db:
            db.execute("BEGIN IMMEDIATE")
            if (version := self._version(db)) < VERSION:  # in this transaction, so a kill leaves the file as it was
                for statement in (() if version else _SCHEMA) + _ADDITIONS:
                    db.execute(statement)
                db.execute(f"PRAGMA user_version = {VERSION}")
            return change(db)

    def _connected(self) -> sqlite3.Connection:
        if self._connection and not self.path.exists():  # or the turns would go to a file that has no name
            self._connection.close()
            self._connection = None
        if self._connection is None:
            make_folders(self.path.parent)
            if not self.path.exists():  # closing a file drops this process's locks on it
                os.close(os.open(self.path, os.O_CREAT | os.O_WRONLY, 0o600))  # SQLite's other files take its mode
            db = sqlite3.connect(self.path, BUSY_S, isolation_level=None)
            try:
                self._version(db)
                _set_up(db)
            except BaseException:
                db.close()
                raise
            self._connection = db
        return self._connection

    def _version(self, db: sqlite3.Connection) -> int:
        """The file's format, or 0 while it has no tables."""
        if (version := db.execute("PRAGMA user_version").fetchone()[0]) > VERSION:
            raise KvtuiError(
                f"{self.path} has format {version}, and this kvtui reads {VERSION}. It is left as it is. Update kvtui."
            )
        return int(version)

    @contextmanager
    def _reading(self) -> Iterator[sqlite3.Connection | None]:
        """None while nothing is saved. A search may take long, so it has its own connection and thread."""
        self._submit(lambda: None).result()  # what this program has saved is there to be read
        with self._failing("read"):
            if not self.path.exists():
                yield None
                return
            with closing(sqlite3.connect(_reading_uri(self.path), BUSY_S, isolation_level=None, uri=True)) as db:
                db.text_factory = bytes.decode  # bad UTF-8 is then a ValueError, and not taken for a fault of the disk
                db.execute("BEGIN")
                yield db if self._version(db) else None

    @contextmanager
    def _failing(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.OperationalError) as error:
            raise KvtuiError(
                f"Cannot {verb} {self.path}: {getattr(error, 'strerror', None) or error}. "
                "Make room or allow writing there, or name another folder in KVTUI_HOME."
            ) from error
        except sqlite3.DatabaseError as error:
            raise KvtuiError(
                f"{self.path} is damaged ({error}). It is left as it is. Move it away, and kvtui begins a new one."
            ) from error


_SUMMARY = f"""
    SELECT id, coalesce(title, (SELECT substr(prompt, 1, {MAX_TITLE}) FROM turns WHERE conversation = c.id
                                ORDER BY number LIMIT 1), 'No question yet'),
           place, updated, (SELECT count(*) FROM turns WHERE conversation = c.id), via
    FROM conversations c WHERE id = ?"""


def _reading_uri(path: Path) -> str:
    """A reader makes the write-ahead log's files, which it cannot do on a read-only disk, unless it is `immutable`."""
    is_writable = os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)
    return path.absolute().as_uri() + ("" if is_writable or Path(f"{path}-wal").exists() else "?immutable=1")


def _set_up(db: sqlite3.Connection) -> None:
    """With a write-ahead log a commit outlives its process without waiting for the disk, and readers block nobody."""
    deadline = time.monotonic() + BUSY_S
    while True:
        try:
            if db.execute("PRAGMA journal_mode").fetchone()[0] != "wal":
                db.execute("PRAGMA auto_vacuum = FULL")
                db.execute("PRAGMA journal_mode = WAL")
            break
        except sqlite3.OperationalError as error:  # two programs that change the mode at once do not wait by themselves
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
    for pragma in ("synchronous = NORMAL", "foreign_keys = ON", "secure_delete = ON"):
        db.execute(f"PRAGMA {pragma}")


def _size(db: sqlite3.Connection) -> int:
    pages, free, size = (
        db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "freelist_count", "page_size")
    )
    return int((pages - free) * size)


def _encoded(turn: Turn) -> tuple[str, str, str]:
    """Prompt and answer have columns of their own, to be searched."""
    rest = replace(turn, answered=replace(turn.answered, prompt="", answer=""))
    return turn.answered.prompt, turn.answered.answer, msgspec.json.encode(rest).decode()


def _decoded(prompt: str, answer: str, rest: str) -> Turn:
    turn = msgspec.json.decode(rest, type=Turn)
    return replace(turn, answered=replace(turn.answered, prompt=prompt, answer=answer))


def _as_text(data: bytes | None) -> str:
    return (data or b"").decode(errors="replace")


def _newest_first(db: sqlite3.Connection | None) -> Iterator[str]:
    """Only the ids, so that no row's fault can end the query."""
    query = "SELECT CAST(id AS BLOB) FROM conversations ORDER BY updated DESC"
    return (_as_text(conversation) for (conversation,) in (db.execute(query) if db else ()))


def _tree(db: sqlite3.Connection, conversation: str) -> ChatTree:
    """SQLite lets any column hold any type, so this and `_summary` check them."""
    row = db.execute("SELECT place, head, dropped FROM conversations WHERE id = ?", (conversation,)).fetchone()
    place, head, dropped = msgspec.convert(row, tuple[str, str | None, Annotated[int, msgspec.Meta(ge=0)]])
    turns: dict[str, Turn] = {}
    query = "SELECT prompt, answer, rest FROM turns WHERE conversation = ? ORDER BY number"
    for row in db.execute(query, (conversation,)):
        turn = _decoded(*msgspec.convert(row, tuple[str, str, str]))
        if turn.id in turns or not (turn.parent is None or turn.parent in turns):
            raise ValueError("a turn follows none of the earlier ones")
        turns[turn.id] = turn
    if not (head is None or head in turns):
        raise ValueError("its last turn is missing")
    tree = ChatTree(msgspec.json.decode(place, type=Place), conversation, turns, head, dropped)
    query = "SELECT content, waiting FROM additions WHERE conversation = ? ORDER BY number"
    for row in db.execute(query, (conversation,)) if db.execute("PRAGMA user_version").fetchone()[0] >= 3 else ():
        content, is_waiting = msgspec.convert(row, tuple[str, int])
        tree.waiting += tree.keep([msgspec.json.decode(content, type=Addition)]) * bool(is_waiting)
    if not all(each in tree.additions for turn in turns.values() for each in turn.added):
        raise ValueError("a file that was added to it is missing")
    return tree


def _summary(db: sqlite3.Connection, conversation: str) -> Summary:
    row = db.execute(_SUMMARY, (conversation,)).fetchone()
    _, title, place, updated, turns, via = msgspec.convert(row, tuple[str, str, str, _Time, int, str])
    return Summary(conversation, " ".join(title.split()), msgspec.json.decode(place, type=Place), updated, turns, via)


def _matching(db: sqlite3.Connection, conversation: str, words: list[str]) -> Summary | None:
    summary = _summary(db, conversation)
    names = "\n".join((summary.title, summary.place.origin.dataset, summary.place.origin.model)).casefold()
    excerpt = _excerpt(db, conversation, [word for word in words if word not in names])
    return None if excerpt is None else summary._replace(excerpt=excerpt)


def _excerpt(db: sqlite3.Connection, conversation: str, words: list[str]) -> str | None:
    """None unless its turns hold all the words. SQLite's own LIKE knows the case of ASCII only."""
    missing, excerpt = set(words), ""
    query = "SELECT answer, prompt FROM turns WHERE conversation = ? ORDER BY number DESC"
    with closing(db.execute(query, (conversation,))) as rows:
        for text in (text for row in rows for text in msgspec.convert(row, tuple[str, str])):
            if not words:
                return text[:MAX_TITLE].strip()
            folded = text.casefold()
            if not excerpt and (at := folded.find(words[0])) >= 0:
                excerpt = "…" * (at > 30) + text[max(at - 30, 0) :][:MAX_TITLE]
            if not (missing := {word for word in missing if word not in folded}):
                return excerpt
    return None if missing else excerpt
