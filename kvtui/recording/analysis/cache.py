"""The keys and values that a recording was made with, read from the cache's folder without torch."""

from pathlib import Path
from typing import Literal

import ml_dtypes  # noqa: F401 - it teaches numpy bfloat16
import numpy as np

from kvtui.errors import KvtuiError
from kvtui.messages import Ready
from kvtui.store.checksums import checksum, opened
from kvtui.store.locks import Hold
from kvtui.store.manifest import Manifest, read_manifest, require_sizes, segment_path

WAY_OUT = "If you have it elsewhere, give that folder to `kvtui analyze --cache-dir`."


class Cache:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.shape, self._manifest = folder, manifest.shape, manifest
        self._hold = Hold(folder)
        self._checked: set[tuple[str, str]] = set()
        require_sizes(folder, manifest)

    def rows(self, kind: Literal["keys", "values"], layer: int, kv_head: int) -> np.ndarray:
        """float32 [tokens, dim]"""
        rows, start = np.empty((self._manifest.tokens, self.shape.dim), np.float32), 0
        for segment in self._manifest.segments:
            with opened(segment_path(self.folder, segment.name), "np") as stored:
                if stored.has_checksums and (segment.name, kind) not in self._checked:
                    whole = stored.file.get_tensor(kind)
                    stored.require(kind, checksum(whole.dtype.name, whole.shape, whole.view(np.uint8)))
                    self._checked.add((segment.name, kind))
                rows[start : start + segment.tokens] = stored.file.get_slice(kind)[layer, kv_head]
            start += segment.tokens
        return rows


def find_cache(ready: Ready, cache_dir: Path | None) -> Cache:
    """Where it was recorded, or else in `cache_dir`. The error says why there is none."""
    recorded = Path(ready.folder)
    fingerprint, folders = recorded.name, [recorded]
    if cache_dir is not None:
        folders += [cache_dir, *(folder for folder in sorted(cache_dir.glob("*/*/*")) if folder.name == fingerprint)]
    wanted = (fingerprint, ready.context_tokens, tuple(ready.layers), ready.heads, ready.kv_heads)
    obstacles = []
    for folder in folders:
        try:
            if (manifest := read_manifest(folder)) is None:
                continue
            shape = manifest.shape
            if (manifest.fingerprint, manifest.tokens, shape.layers, shape.heads, shape.kv_heads) == wanted:
                return Cache(folder, manifest)
            obstacles.append(f"{folder} holds another cache than the recording's. {WAY_OUT}")
        except KvtuiError as error:
            obstacles.append(str(error))
        except OSError as error:
            obstacles.append(f"Cannot read {error.filename}: {error.strerror}. {WAY_OUT}")
    elsewhere = f" or in {cache_dir}" if cache_dir else ""
    absent = f"The recording's cache is not at {recorded}{elsewhere}. {WAY_OUT}"
    raise KvtuiError(obstacles[0] if obstacles else absent)
