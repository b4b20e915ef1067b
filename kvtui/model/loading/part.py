"""A file of a checkpoint, read a range at a time."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from kvtui.errors import KvtuiError

_READERS, _LEAST_PIECE = 8, 2**21  # one thread copies from the page cache at a fraction of PCIe's speed
_POOL = ThreadPoolExecutor(_READERS - 1, "kvtui-read")  # its threads start with the first large read


@dataclass(frozen=True)
class Part:
    """One file of a checkpoint, on disk or on the hub."""

    name: str
    size: int
    read: Callable[[int, int], bytearray]  # (start, count)
    path: Path | None = None

    @classmethod
    def on_disk(cls, path: Path) -> "Part":
        def read(start: int, count: int) -> bytearray:
            data = bytearray(count)  # a mapping would leave the whole file in the process's memory
            _fill_in_pieces(path, start, memoryview(data))
            return data

        return cls(str(path), path.stat().st_size, read, path)

    def read_into(self, start: int, target: memoryview) -> None:
        """Fill these bytes, with several threads if the file is on disk."""
        if self.path is None:
            target[:] = self.read(start, len(target))
        else:
            _fill_in_pieces(self.path, start, target)


def _fill_in_pieces(path: Path, start: int, target: memoryview) -> None:
    piece = max(_LEAST_PIECE, -(-len(target) // _READERS))
    others = [_POOL.submit(_fill, path, start + at, target[at : at + piece]) for at in range(piece, len(target), piece)]
    try:
        _fill(path, start, target[:piece])
    finally:
        for each in others:
            each.result()


def _fill(path: Path, start: int, target: memoryview) -> None:
    try:
        with path.open("rb") as file:
            file.seek(start)
            found = file.readinto(target)
    except OSError as error:
        raise KvtuiError(f"{path} cannot be read: {error.strerror}.") from error
    if found < len(target):
        raise KvtuiError(f"{path} became shorter while it was read. Try again once it is whole.")
