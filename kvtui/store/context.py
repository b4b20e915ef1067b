"""The prefilled context, read a span at a time."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from kvtui.store.manifest import MANIFEST, Damaged, Manifest, Shape
from kvtui.store.tensors import map_tensors

TEXT_FILE = "text.safetensors"


class Rows(NamedTuple):
    keys: Tensor  # [kv_heads, tokens, dim], or packed
    values: Tensor

    @property
    def tokens(self) -> int:
        return self.keys.shape[1]

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + self.values.nbytes

    def between(self, start: int, stop: int) -> "Rows":
        return Rows(self.keys[:, start:stop], self.values[:, start:stop])

    def to(self, device: torch.device) -> "Rows":
        return Rows(self.keys.to(device).contiguous(), self.values.to(device).contiguous())

    def copy_(self, source: "Rows") -> None:
        self.keys.copy_(source.keys)
        self.values.copy_(source.values)


class Context(Protocol):
    shape: Shape
    dtype: torch.dtype
    length: int
    fingerprint: str
    folder: Path
    saved: bool  # whether what is built from it belongs in `folder`

    def spans(self, layer: int) -> Iterator[Rows]:
        """In order, all of one length but the last. They may be on any device."""

    def queries(self, layer: int) -> Tensor:
        """Calibration queries [heads, samples, dim], phased as if they stood just past the context."""

    def state(self) -> dict[str, Tensor]:
        """Of the recurrent and sliding-window layers, at the context's end."""


def segment_path(folder: Path, name: str) -> Path:
    return folder / f"kv-{name}.safetensors"


def state_path(folder: Path, name: str) -> Path:
    return folder / f"state-{name}.safetensors"


def segment_rows(segment: dict[str, Tensor]) -> list[Rows]:
    return [Rows(keys, values) for keys, values in zip(segment["keys"], segment["values"], strict=True)]


class SavedContext:
    saved = True

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest
        self.shape, self.length, self.fingerprint = manifest.shape, manifest.tokens, manifest.fingerprint
        self.dtype: torch.dtype = getattr(torch, manifest.identity.dtype)
        self._segments = []
        for segment in manifest.segments:
            path = segment_path(folder, segment.name)
            if (size := path.stat().st_size) != segment.size:
                raise Damaged(path, f"{size:,} bytes where the manifest says {segment.size:,}")
            self._segments.append(map_tensors(path))

    def spans(self, layer: int) -> Iterator[Rows]:
        return (Rows(segment["keys"][layer], segment["values"][layer]) for segment in self._segments)

    def queries(self, layer: int) -> Tensor:
        return torch.cat([segment["queries"][layer] for segment in self._segments], dim=1)

    def state(self) -> dict[str, Tensor]:
        return map_tensors(state_path(self.folder, self.fingerprint))

    def mark_used(self) -> None:
        with contextlib.suppress(OSError):  # a read-only cache is still a cache
            self.folder.touch()


def is_whole(folder: Path, names: list[str]) -> bool:
    paths = [folder / MANIFEST, folder / TEXT_FILE, state_path(folder, names[-1])]
    return all(path.exists() for path in paths + [segment_path(folder, name) for name in names])


def resumable_segments(folder: Path, names: list[str]) -> int:
    """How many segments from the start are saved, up to one whose end has a state."""
    count = 0
    for index, name in enumerate(names):
        if not segment_path(folder, name).exists():
            break
        if state_path(folder, name).exists():
            count = index + 1
    return count
