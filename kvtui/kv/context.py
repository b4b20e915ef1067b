"""The prefilled context, read a span at a time."""

import contextlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from kvtui.backends.kv import KV
from kvtui.job import Job
from kvtui.kv.faults import Damaged, cannot_read
from kvtui.kv.locks import Hold
from kvtui.kv.manifest import (
    FORMAT_VERSION,
    MANIFEST,
    TEXT_FILE,
    Manifest,
    Shape,
    Versioned,
    require_sizes,
    segment_path,
    state_path,
)
from kvtui.kv.tensors import map_tensors, read_file, save_tensors

# A tensor of this name flags the segment in which a reused prefix ends. That segment holds calibration queries for
# the whole prefix, because the earlier ones are shared with another cache and have queries for that cache's length.
REUSED = "reused"
_ANSWER_QUERIES = "answer-queries.safetensors"
KEPT_TOKENS = 64  # of the answer queries


class Context(Protocol):
    shape: Shape
    dtype: torch.dtype
    length: int
    fingerprint: str
    folder: Path
    saved: bool  # whether what is built from it belongs in `folder`

    def spans(self, layer: int) -> Iterator[KV]:
        """In order, all of one length but the last. They may be on any device."""

    def queries(self, layer: int) -> Tensor:
        """Calibration queries [heads, samples, dim], rotated by RoPE to positions just past the context."""

    def state(self) -> dict[str, Tensor]:
        """Of the recurrent and sliding-window layers, at the context's end."""


def segment_rows(segment: dict[str, Tensor]) -> list[KV]:
    return [KV(keys, values) for keys, values in zip(segment["keys"], segment["values"], strict=True)]


def calibration_segments(segments: list[dict[str, Tensor]]) -> list[dict[str, Tensor]]:
    """The segments whose calibration queries are valid: all, or those from the end of a reused prefix on."""
    return segments[max((index for index, segment in enumerate(segments) if REUSED in segment), default=0) :]


def map_checked(paths: list[Path], job: Job) -> list[dict[str, Tensor]]:
    """On all cores. The checksums are taken through the mappings that are returned, so nothing is copied."""
    pool, files = ThreadPoolExecutor(torch.get_num_threads(), "kvtui-check"), []
    try:
        for done, tensors in enumerate(pool.map(map_tensors, paths), 1):
            job.progress("open", "Checking the cache", done, len(paths), "files")
            files.append(tensors)
    finally:
        pool.shutdown(cancel_futures=True)
    return files


class SavedContext:
    """A cache on disk, which cannot be deleted while this exists. K and V are mapped and checksummed on first use."""

    saved = True

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest
        self.shape, self.length, self.fingerprint = manifest.shape, manifest.tokens, manifest.fingerprint
        self.dtype: torch.dtype = getattr(torch, manifest.identity.dtype)
        self._checked: list[dict[str, Tensor]] = []
        if manifest.fingerprint != folder.name:
            raise Damaged(folder / MANIFEST, "it belongs to another cache")
        try:
            self._hold = Hold(folder)
            require_sizes(folder, manifest)
        except OSError as error:
            raise cannot_read(error.filename or folder, error) from error

    def check(self, job: Job, just_prefilled: bool = False) -> None:
        """A prefill has written or checked every segment itself."""
        if self._checked:
            return
        paths = [segment_path(self.folder, segment.name) for segment in self.manifest.segments]
        if just_prefilled:
            self._checked = [map_tensors(path, check=()) for path in paths]
        else:
            self._checked = map_checked([self.folder / TEXT_FILE, *paths], job)[1:]

    @property
    def _segments(self) -> list[dict[str, Tensor]]:
        self.check(Job())
        return self._checked

    def spans(self, layer: int) -> Iterator[KV]:
        return (KV(segment["keys"][layer], segment["values"][layer]) for segment in self._segments)

    def queries(self, layer: int) -> Tensor:
        return torch.cat([segment["queries"][layer] for segment in calibration_segments(self._segments)], dim=1)

    def state(self) -> dict[str, Tensor]:
        return map_tensors(state_path(self.folder, self.fingerprint))

    def mark_used(self) -> None:
        with contextlib.suppress(OSError):  # a read-only cache is still a cache
            os.utime(self.folder)


def is_whole(folder: Path, names: list[str]) -> bool:
    paths = [folder / MANIFEST, folder / TEXT_FILE, state_path(folder, names[-1])]
    return all(path.exists() for path in paths + [segment_path(folder, name) for name in names])


def resumable_segments(folder: Path, names: list[str]) -> int:
    """How many leading segments a prefill can skip: they are saved, and so is the state after the last of them."""
    count = 0
    for index, name in enumerate(names):
        if not segment_path(folder, name).exists():
            break
        if state_path(folder, name).exists():
            count = index + 1
    return count


class _QueriesHeader(Versioned, frozen=True):
    fingerprint: str


def save_answer_queries(context: Context, layers: list[Tensor]) -> None:
    """Keeps a sample of real queries, [heads, tokens, dim] a layer, to measure an index's recall without the model."""
    tokens = layers[0].shape[1]
    kept = torch.linspace(0, tokens - 1, min(tokens, KEPT_TOKENS)).long()
    queries = torch.stack([each[:, kept].to("cpu", context.dtype) for each in layers])
    header = _QueriesHeader(FORMAT_VERSION, context.fingerprint)
    save_tensors(context.folder / _ANSWER_QUERIES, {"queries": queries}, header)


def read_answer_queries(context: Context) -> Tensor | None:
    """[layers, heads, tokens, dim]."""
    if not (path := context.folder / _ANSWER_QUERIES).exists():
        return None
    header, tensors = read_file(path, _QueriesHeader)
    if header.fingerprint != context.fingerprint:
        raise Damaged(path, "it belongs to another cache")
    return tensors["queries"]
