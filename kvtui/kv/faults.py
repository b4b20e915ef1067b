"""What can be wrong with a stored file, in words that name it."""

from pathlib import Path

from kvtui.errors import KvtuiError


class Damaged(KvtuiError):
    def __init__(self, path: Path, how: str) -> None:
        super().__init__(f"{path} is damaged ({how}). Delete it, and kvtui will compute it again.")


def cannot_read(path: Path, error: OSError) -> KvtuiError:
    return KvtuiError(
        f"Cannot read {path}: {error.strerror or error}. Check its permissions, or choose another --cache-dir."
    )


def cannot_write(
    path: Path, error: OSError, way_out: str = "Make room or allow writing there, or choose another --cache-dir."
) -> KvtuiError:
    return KvtuiError(f"Cannot write {path}: {error.strerror or error}. {way_out}")
