"""A file of a checkpoint, read a range at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kvtui.errors import KvtuiError


@dataclass(frozen=True)
class Part:
    """One file of a checkpoint, on disk or on the hub."""

    name: str
    size: int
    read: Callable[[int, int], bytearray]  # (start, count)

    @classmethod
    def on_disk(cls, path: Path) -> "Part":
        def read(start: int, count: int) -> bytearray:
            data = bytearray(count)  # a mapping would leave the whole file in the process's memory
            try:
                with path.open("rb") as file:
                    file.seek(start)
                    found = file.readinto(data)
            except OSError as error:
                raise KvtuiError(f"{path} cannot be read: {error.strerror}.") from error
            if found < count:
                raise KvtuiError(f"{path} became shorter while it was read. Try again once it is whole.")
            return data

        return cls(str(path), path.stat().st_size, read)
