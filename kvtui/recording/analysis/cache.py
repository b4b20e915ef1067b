"""The keys and values that a recording was made with, read from the cache's folder without torch."""

from pathlib import Path
from typing import Literal

import ml_dtypes  # noqa: F401 - it teaches numpy bfloat16
import numpy as np
from safetensors import SafetensorError, safe_open

from kvtui.errors import KvtuiError
from kvtui.messages import Ready
from kvtui.store.manifest import Damaged, Manifest, read_manifest

WAY_OUT = "If you have it elsewhere, give that folder to `kvtui analyze --cache-dir`."


class Cache:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.shape, self._manifest = folder, manifest.shape, manifest
        self._paths = [folder / f"kv-{segment.name}.safetensors" for segment in manifest.segments]
        for path, segment in zip(self._paths, manifest.segments, strict=True):
            if (size := path.stat().st_size) != segment.size:
                raise Damaged(path, f"{size:,} bytes where the manifest says {segment.size:,}")

    def rows(self, kind: Literal["keys", "values"], layer: int, kv_head: int) -> np.ndarray:
        """float32 [tokens, dim]"""
        rows, start = np.empty((self._manifest.tokens, self.shape.dim), np.float32), 0
        for path, segment in zip(self._paths, self._manifest.segments, strict=True):
            try:
                with safe_open(path, "np") as file:
                    rows[start : start + segment.tokens] = file.get_slice(kind)[layer, kv_head]
            except (SafetensorError, OSError) as error:
                raise Damaged(path, str(error)) from error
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
