"""What the model kept of each turn, in files: going on from a saved conversation then computes nothing again.

They can all be computed again, so the ones used longest ago go when the folder passes its limit.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Literal

from kvtui.engine.layer_caches import State
from kvtui.errors import KvtuiError
from kvtui.kv.tensors import map_tensors, save_tensors

MAX_BYTES = 2 * 10**9
Kind = Literal["kv", "state"]  # the K and V that a turn added; the recurrent and sliding-window state after it


class SavedStates:
    def __init__(self, folder: Path, warn: Callable[[str], object], read_only: bool = False) -> None:
        """`warn` is called on any thread."""
        self._folder, self._warn, self._read_only, self._warned = folder, warn, read_only, False
        self._writer = ThreadPoolExecutor(1, "kvtui-states")

    def _path(self, turn: str, kind: Kind) -> Path:
        return self._folder / f"{turn}.{kind}.safetensors"

    def write(self, turn: str, kind: Kind, tensors: State) -> None:
        """Nothing may change the tensors afterwards."""
        if not self._read_only and 0 < sum(tensor.nbytes for tensor in tensors.values()) <= MAX_BYTES // 2:
            # Copied here: a copy on another thread would break the capture of a CUDA graph.
            self._writer.submit(self._write, self._path(turn, kind), {name: t.cpu() for name, t in tensors.items()})

    def read(self, turn: str, kind: Kind) -> State | None:
        self.wait()
        if not (path := self._path(turn, kind)).exists():
            return None
        try:
            tensors = map_tensors(path)
        except KvtuiError:
            self._warn(f"{path} is damaged or cannot be read, so that turn is computed again.")
            return None
        with suppress(OSError):
            path.touch()
        return tensors

    def wait(self) -> None:
        self._writer.submit(lambda: None).result()

    def _write(self, path: Path, tensors: State) -> None:
        try:
            for folder in (self._folder.parent, self._folder):
                folder.mkdir(0o700, parents=True, exist_ok=True)
            save_tensors(path, tensors)
            path.chmod(0o600)
            self._prune()
        except (OSError, KvtuiError) as error:
            if not self._warned:
                self._warned, cause = True, error.__cause__ or error
                self._warn(
                    f"Cannot write to {self._folder}: {getattr(cause, 'strerror', None) or cause}. After a restart, "
                    "the first question will wait while the earlier turns are computed again. Make room there."
                )

    def _prune(self) -> None:
        files = []
        for path in self._folder.glob("*.safetensors"):
            with suppress(FileNotFoundError):  # another program prunes too
                files.append(((found := path.stat()).st_mtime, found.st_size, path))
        total = 0
        for _, size, path in sorted(files, reverse=True):
            if (total := total + size) > MAX_BYTES:
                path.unlink(missing_ok=True)
