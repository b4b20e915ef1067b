"""The block store: one index of hash-chained blocks and their states, and the look-up of a prompt's longest prefix.

An entry is a file. Those of a text are pinned by its manifest, and lie in its folder. The others lie in the store's own
folder, and are evicted beyond a limit. The index is built in RAM from the manifests and the files' headers, and a
file's time says when it was last used. So nothing on the disk can disagree with the files, whoever writes or is killed.
"""

import os
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from torch import Tensor

from kvtui.corpus.private import claim
from kvtui.errors import KvtuiError
from kvtui.job import Job
from kvtui.kv.atomic import remove_leftovers
from kvtui.kv.blocks import BLOCK, Block, Blocks, Chain, Place, Stored, common_length
from kvtui.kv.checksums import Named
from kvtui.kv.context import SavedContext
from kvtui.kv.faults import Damaged, cannot_write
from kvtui.kv.locks import Hold
from kvtui.kv.manifest import FORMAT_VERSION, SEGMENT_TOKENS, Identity, Manifest
from kvtui.kv.reuse import Text, pinned_files
from kvtui.kv.tensors import map_tensors, read_header, save_tensors
from kvtui.units import counted, format_bytes

_UNWRITTEN_BYTES = 2**30  # at most so many wait in RAM for the disk
_HEADER_BYTES = 4096
_TICK_S = 2  # the coarsest step of a file system's times
_SPARE_PARTS = 200  # eviction sorts all entries, so it frees one such part of the limit more than it must
MAX_BYTES = 2 * 10**9  # in RAM, and for all conversations
_AWAITED_CHATS, _AWAITED_S = 16, 3600  # at most so many chats are expected back, each for so long
RETRIEVED = Place("retrieved")  # of K and V that came through a retriever. No chain leads to that parent
Tensors = dict[str, Tensor]
TurnPart = Literal["kv", "state"]  # the K and V that a turn added; the recurrent and sliding-window state after it


class _Header(Named, frozen=True):
    parent: str = ""
    tokens: bytes = b""
    position: int | None = None


@dataclass(eq=False)
class Entry:
    path: Path
    place: Place
    text: Text | None = None  # which pins it
    size: int = 0
    used: float = 0.0  # when the last request that needed it began
    is_lost: bool = False  # nothing says where it stands

    @property
    def rank(self) -> tuple[bool, int, Path]:
        """Among equals the shortest text comes first, as it is the one that was appended to."""
        return not self.text, self.text.manifest.tokens if self.text else 0, self.path


class Match(NamedTuple):
    """The first `tokens` are stored: the first of them in a text, and the rest in the first rows of other entries."""

    tokens: int = 0
    text: Text | None = None
    from_text: int = 0
    rest: tuple[tuple[Entry, int], ...] = ()
    state: Entry | None = None


def place_in_header(path: Path) -> Place | None:
    with suppress(Damaged):
        if (header := read_header(path, _Header)).position is not None:
            return Place(header.parent, header.tokens, header.position)
    return None


class BlockStore:
    """Use it from one thread. Unless `mode` is "write", what is put stays in RAM. With "ram", no file is read."""

    def __init__(
        self, folder: Path, warn: Callable[[str], None], mode: Literal["ram", "read", "write"] = "ram"
    ) -> None:
        self.folder, self.limit, self._mode, self._warn, self._warned = folder, MAX_BYTES, mode, warn, set[str]()
        self._awaited: list[tuple[np.ndarray, list[str], float]] = []  # each chat's tokens, entries and deadline
        self._writer, self._writes = ThreadPoolExecutor(1, "kvtui-save"), deque[tuple[Entry, Future[None]]]()
        self._hold: Hold | None = None
        self._clear("")

    def _clear(self, owner: str) -> None:
        self._owner, self.nbytes = owner, 0  # its names begin with the owner
        self._entries: dict[str, Entry] = {}  # those that can be evicted, by name
        self._texts: dict[Path, list[Entry]] = {}  # those that are pinned, by their folder
        self._children: dict[str, set[Entry]] = {}  # both, by parent
        self._listed: dict[Path, tuple[float | None, set[str]]] = {}  # each folder's time and names, when last listed
        self._in_use, self._in_ram = weakref.WeakValueDictionary[str, Stored](), dict[str, Stored]()
        self._open_texts = weakref.WeakValueDictionary[Path, SavedContext]()

    def serve(self, limit: Callable[[int], int], known: Mapping[str, Place]) -> None:
        """Take the folder for a server's prompts. `limit` is given the bytes that are stored already."""
        self._claim()
        for folder in self.folder.glob("??/"):
            remove_leftovers(folder)
        self._read_index(known)
        self.limit = limit(self.nbytes)
        self._make_room(0, float("inf"))

    def _claim(self) -> None:
        try:
            self._hold = Hold(self.folder, create=True)  # so that `kvtui caches` does not delete it
            claim(self.folder)
        except OSError as error:
            raise cannot_write(self.folder, error) from error

    def switch_to(self, conversation: str) -> None:
        """Its blocks' names begin with its id, by which the history deletes them. Others' only count for the limit."""
        self.wait()
        self._clear(f"{conversation}.")
        self._read_index({})

    def _read_index(self, known: Mapping[str, Place]) -> None:
        self.refresh(known)
        if lost := [name for name, each in self._entries.items() if each.is_lost]:
            self.delete(lost)
            self._warn(f"{counted(len(lost), 'file')} in {self.folder} cannot be indexed, and will be computed again.")

    def refresh(self, known: Mapping[str, Place] = {}) -> None:
        """Follow what other programs have stored and evicted here. Only the folders that have changed are listed."""
        if self._mode == "ram":
            return
        for folder in [self.folder] if self._owner else list(self.folder.glob("??/")):
            with suppress(OSError):  # nothing is stored there
                changed, (seen, before) = folder.stat().st_mtime, self._listed.get(folder, (None, set[str]()))
                if changed != seen:
                    is_settled = time.time() > changed + _TICK_S  # or another change could get the same time
                    names = {path.stem for path in folder.glob("*.safetensors")}
                    self._listed[folder] = changed if is_settled else None, names
                    self.delete([name for name in before - names if name not in self._in_use])
                    for name in [name for name in names if name not in self._entries]:
                        self._add_file(folder / f"{name}.safetensors", known.get(name))

    def _add_file(self, path: Path, place: Place | None) -> None:
        if not path.name.startswith(self._owner):
            place = RETRIEVED if path.stem.endswith((".kv", ".state")) else Place()
        try:
            place = place or place_in_header(path)
        except KvtuiError as error:  # a newer kvtui wrote it, or another user
            place = Place()
            self._warn_once(str(error).replace(str(path), f"A file in {self.folder}"))
        with suppress(OSError):  # another program has evicted it
            found = path.stat()
            self._add(Entry(path, place or Place(), None, found.st_size, found.st_mtime, is_lost=not place))

    def add_texts(self, folders: Iterable[Path], identity: Identity) -> None:
        """From now on a look-up also finds the blocks of these caches, if they are finished and of this model.

        A server never adds any: a client is told how many tokens were cached, and could so confirm guesses at a text.
        """
        for folder in folders:
            self._texts[folder] = []
            with suppress(KvtuiError):  # its damage is reported to whoever opens it
                self._texts[folder] += (self._add(Entry(*each)) for each in pinned_files(folder, identity))

    def _add(self, entry: Entry) -> Entry:
        self._children.setdefault(entry.place.parent, set()).add(entry)
        if not entry.text:
            self._entries[entry.path.stem], self.nbytes = entry, self.nbytes + entry.size
        return entry

    def _remove(self, entry: Entry) -> None:
        (siblings := self._children.get(entry.place.parent, set())).discard(entry)
        if not siblings:
            self._children.pop(entry.place.parent, None)
        if not entry.text:
            self.nbytes -= self._entries.pop(entry.path.stem).size

    def chain(self, identity: Identity, tokens: np.ndarray, base: Manifest | None = None) -> Chain:
        return Chain(identity, tokens, self._owner, base)

    def longest_prefix(self, chain: Chain, needs_state: bool) -> Match:
        """With `needs_state`, the longest that has the recurrent or window state at its end. No file is read."""
        runs, end, state = list[tuple[int, Entry]](), chain.first, None
        for start in range(chain.first, len(chain.tokens), BLOCK):
            if start > end:
                break
            found = self._nearest_pinned(chain, start), self._nearest(chain, start, start + SEGMENT_TOKENS)
            entry, count = max(found, key=lambda each: each[1])
            if entry and start + count > end:
                runs.append((start, entry))
                end = start + count
        if needs_state:
            if not (state := self._last_state(chain, end)):
                return Match()
            end = state.place.position
            if state.text:
                return Match(end, state.text, end, (), state)
        text, from_text, rest = None, 0, list[tuple[Entry, int]]()
        runs = [run for run in runs if run[0] < end]
        for (start, entry), stop in zip(runs, [*(start for start, _ in runs[1:]), end], strict=False):
            if entry.text:  # a text pins every block from the first on
                text, from_text, rest = entry.text, stop, []
            else:
                rest.append((entry, stop - start))
        return Match(end, text, from_text, tuple(rest), state)

    def _nearest_pinned(self, chain: Chain, start: int) -> tuple[Entry | None, int]:
        """The text's segment that begins at `start` and gives the most tokens, and how many those are."""
        found = []
        for entry in (each for each in self._children.get(chain.name(start), ()) if each.text):
            count = common_length(np.frombuffer(entry.place.tokens, "<i4"), chain.tokens[start:])
            if start + count >= BLOCK:  # the chat template is not worth opening a text for
                found.append((entry, count))
        found.sort(key=lambda each: (-each[1], each[0].rank))
        return found[0] if found else (None, 0)

    def _nearest(self, chain: Chain, start: int, stop: int) -> tuple[Entry | None, int]:
        """The same among the entries that can be evicted, for the tokens up to `stop`."""
        if not (entries := [each for each in self._children.get(chain.name(start), ()) if not each.text]):
            return None, 0
        wanted, tokens = chain.tokens[start:stop].tobytes(), [each.place.tokens for each in entries]
        before = max((each for each in tokens if each < wanted), default=b"")  # the best is a neighbour in order
        after = min((each for each in tokens if each >= wanted), default=b"")
        count = max(common_length(np.frombuffer(each, "<i4"), chain.tokens[start:stop]) for each in (before, after))
        equals = (each for each in entries if count and each.place.tokens.startswith(wanted[: 4 * count]))
        return min(equals, key=lambda each: each.rank, default=None), count

    def _last_state(self, chain: Chain, end: int) -> Entry | None:
        for start in reversed(range(chain.first, end, BLOCK)):
            parent, tokens, _ = chain.state_place(min(start + BLOCK, end))
            if found := [each for each in self._children.get(parent, ()) if tokens.startswith(each.place.tokens)]:
                return min(found, key=lambda each: (-each.place.position, each.rank))
        return None

    def open(self, match: Match, used: float, job: Job) -> tuple[SavedContext | None, Blocks, Tensors] | None:
        """Map and check a match's files. If one is damaged or gone it leaves the index, and another look-up is due."""
        text, blocks, state = None, Blocks(), Tensors()
        if match.text:
            folder = match.text.folder
            try:
                text = self._open_texts[folder] = self._open_texts.get(folder) or SavedContext(*match.text)
                blocks, _ = text.head(match.from_text, job), text.query_files
                state = map_tensors(match.state.path) if match.state and match.state.text else {}
            except KvtuiError as error:
                self._warn(f"The cache in {folder} begins with the same tokens, but is not reused: {error}")
                for entry in self._texts.pop(folder):
                    self._remove(entry)
                return None
        for entry, count in match.rest:
            if not (stored := self.get(entry.path.stem, used)):
                return None
            blocks.append(Block(entry.path.stem, count, stored))
        if match.state and not match.state.text:
            if not (stored := self.get(match.state.path.stem, used)):
                return None
            state = stored.tensors
        if self._hold:
            with suppress(OSError):  # `kvtui caches` shows when it was last used
                os.utime(self.folder)
        return text, blocks, state

    def get(self, name: str, used: float, retrieved: bool = False) -> Stored | None:
        """An entry that came through a retriever is given only to a caller that asks for such."""
        if not (entry := self._entries.get(name)) or (entry.place == RETRIEVED) != retrieved:
            return None
        self.touch([name], used)
        if (stored := self._in_use.get(name)) is None:
            try:
                stored = self._in_use[name] = Stored(map_tensors(entry.path))
            except KvtuiError:
                if entry.path.exists():
                    self._warn(f"{entry.path} is damaged or cannot be read, so its tokens are computed again.")
                self.delete([name])
        return stored

    def put(self, name: str, tensors: Tensors, used: float, place: Place) -> Stored:
        """What cannot be saved lives as long as the result does."""
        stored = Stored({key: each.cpu().contiguous() for key, each in tensors.items()})
        size = _HEADER_BYTES + 2 * len(place.tokens) + sum(each.nbytes for each in tensors.values())
        self._settle(_UNWRITTEN_BYTES)
        self.delete([name])
        if not self._make_room(size, used):
            cause = "--cache-limit is" if self._hold else "The limit for stored K and V is"
            self._warn_once(f"{cause} {format_bytes(self.limit)}, so only a part of a prompt is saved.")
            return stored
        path = (self.folder if self._owner else self.folder / name[:2]) / f"{name}.safetensors"
        entry, self._in_use[name] = self._add(Entry(path, place, None, size, used)), stored
        if self._mode == "write":
            self._writes.append((entry, self._writer.submit(self._write, entry, stored)))
        else:
            self._in_ram[name] = stored
        return stored

    def put_block(self, chain: Chain, start: int, tensors: Tensors, used: float) -> Block:
        """Exact rows. They are there already if only the state after them was missing, or another request was first."""
        count = tensors["keys"].shape[2]
        entry, shared = self._nearest(chain, start, start + count)
        if entry and shared == count and (stored := self.get(entry.path.stem, used)):
            return Block(entry.path.stem, count, stored)
        place = chain.place(start, start + count)
        return Block(name := chain.hash(place.parent, place.tokens), count, self.put(name, tensors, used, place))

    def put_turn(self, turn: str, kind: TurnPart, tensors: Tensors) -> None:
        if self._mode == "write" and 0 < sum(each.nbytes for each in tensors.values()) <= self.limit // 2:
            self.refresh()
            self.put(f"{turn}.{kind}", tensors, time.time(), RETRIEVED)

    def get_turn(self, turn: str, kind: TurnPart) -> Tensors | None:
        stored = self.get(f"{turn}.{kind}", time.time(), retrieved=True)
        return stored.tensors if stored else None

    def touch(self, names: list[str], used: float) -> None:
        for entry in filter(None, map(self._entries.get, names)):
            if entry.used < used:
                entry.used = used
                with suppress(OSError):  # it is still to be written, or its disk is read-only
                    os.utime(entry.path, (used, used))

    def expect(self, tokens: np.ndarray, names: list[str]) -> None:
        """Evict these entries last, until a prompt that begins with `tokens` expects others, or none.

        An agent that waits for its subagents has the least recently used prompt, and is sure to come back.
        """
        others = [each for each in self._awaited if common_length(each[0], tokens) < len(each[0])]
        self._awaited = (others + [(tokens, names, time.time() + _AWAITED_S)] * bool(names))[-_AWAITED_CHATS:]

    def delete(self, names: list[str]) -> None:
        for entry in filter(None, map(self._entries.get, names)):
            if any(entry is unwritten for unwritten, _ in self._writes):
                self.wait()
            if self._mode == "write":
                with suppress(OSError):  # it is gone, or its disk is read-only
                    entry.path.unlink()
            self._remove(entry)
            self._in_ram.pop(entry.path.stem, None)
            self._in_use.pop(entry.path.stem, None)

    def wait(self) -> None:
        """Until all is written."""
        self._settle(0)

    def close(self) -> None:
        self.wait()
        self._writer.shutdown()
        for hold in filter(None, [self._hold, *(text.hold for text in self._open_texts.values())]):
            hold.release()

    def _make_room(self, size: int, used: float) -> bool:
        """Evict the least recently used, and a prompt's end before its start, which is no use without it.

        The order is made again if it fell short because another program had used some of the entries.
        """
        while (over := self.nbytes + size - self.limit) > 0:
            now, doomed, freed, is_stale = time.time(), list[str](), 0, False
            awaited = set[str]().union(*(names for _, names, deadline in self._awaited if now < deadline))
            order = ((name in awaited, each.used, -each.place.position, name) for name, each in self._entries.items())
            for is_awaited, *_, name in sorted(each for each in order if each[1] < used):
                if freed >= over + (0 if is_awaited else self.limit // _SPARE_PARTS):
                    break
                if not self._was_used_elsewhere(entry := self._entries[name]):
                    doomed.append(name)
                    freed += entry.size
                else:
                    is_stale = True
            if freed >= over:
                self.delete(doomed)
            elif not is_stale:
                return False
        return True

    def _was_used_elsewhere(self, entry: Entry) -> bool:
        """Since this index last knew. If so, the entry takes its file's time."""
        with suppress(OSError):  # it is gone, or still to be written
            if (used := entry.path.stat().st_mtime) > entry.used + _TICK_S and entry.path.stem not in self._in_use:
                entry.used = used
                return True
        return False

    def _write(self, entry: Entry, stored: Stored) -> None:
        if self._hold and not self.folder.exists():  # it was removed by hand
            self._claim()
        save_tensors(entry.path, stored.tensors, _Header(FORMAT_VERSION, entry.path.name, *entry.place))
        with suppress(OSError):  # another program has evicted it
            os.utime(entry.path, (entry.used, entry.used))
        stored.tensors = map_tensors(entry.path, check=())

    def _settle(self, unwritten: int) -> None:
        """Wait until at most so many bytes are still to be written."""
        while self._writes and (self._writes[0][1].done() or sum(each.size for each, _ in self._writes) > unwritten):
            try:
                self._writes.popleft()[1].result()
            except KvtuiError as error:
                cause = getattr(error.__cause__, "strerror", None) or error.__cause__ or error
                self._warn_once(
                    f"Cannot save K and V in {self.folder}: {cause}. They will be computed again. Make room there."
                )

    def _warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self._warn(text)
