"""The prefilled context, read a span at a time."""

import contextlib
import functools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from kvtui.backends.kv import KV
from kvtui.errors import KvtuiError
from kvtui.job import Job
from kvtui.kv.blocks import Block, Blocks, Stored
from kvtui.kv.faults import Damaged, cannot_read
from kvtui.kv.locks import Hold
from kvtui.kv.manifest import (
    FORMAT_VERSION,
    MANIFEST,
    TEXT_FILE,
    Manifest,
    Segment,
    Shape,
    Versioned,
    first_segments,
    read_manifest,
    require_sizes,
    segment_path,
    state_path,
)
from kvtui.kv.tensors import map_tensors, read_file, save_tensors

# A tensor of this name flags the segment in which a reused prefix ends. That segment holds calibration queries for
# the whole prefix, because the earlier ones are shared with another cache and have queries for that cache's length.
REUSED = "reused"
# In the last segment of a text that was appended to: [layers, dim, dim], which moves the queries past its new end.
QUERY_MOVE = "query_move"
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
        """In order, and of any lengths. They may be on any device."""

    def queries(self, layer: int) -> Tensor:
        """Calibration queries [heads, samples, dim], rotated by RoPE to positions just past the context."""

    def state(self) -> dict[str, Tensor]:
        """Of the recurrent and sliding-window layers, at the context's end."""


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


def map_segments(folder: Path, segments: list[Segment], mapped: dict[str, Stored], job: Job) -> Blocks:
    """Those that are not `mapped` yet are checked, and added to it."""
    names = [segment.name for segment in segments if segment.name not in mapped]
    files = map_checked([segment_path(folder, name) for name in names], job)
    mapped.update(zip(names, map(Stored, files), strict=True))
    return Blocks(Block(each.name, each.tokens, mapped[each.name]) for each in segments)


class BlockContext:
    """A context whose K and V are stored blocks: those of a text, or of a prompt's older tokens."""

    length: int
    blocks: Blocks

    def spans(self, layer: int) -> Iterator[KV]:
        return self.blocks.spans(layer, 0, self.length)


class SavedContext(BlockContext):
    """A text's cache, which cannot be deleted while this exists. K and V are mapped and checksummed on first use."""

    saved = True

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest
        self.shape, self.length, self.fingerprint = manifest.shape, manifest.tokens, manifest.fingerprint
        self.dtype: torch.dtype = getattr(torch, manifest.identity.dtype)
        self.sketches: dict[torch.device, Any] = {}  # as `ContextSketches` has read them
        self._files: dict[str, Stored] = {}
        if manifest.fingerprint != folder.name:
            raise Damaged(folder / MANIFEST, "it belongs to another cache")
        try:
            self.hold = Hold(folder)
            require_sizes(folder, manifest)
        except OSError as error:
            raise cannot_read(error.filename or folder, error) from error

    def check(self, job: Job, just_prefilled: bool = False) -> None:
        """A prefill has written or checked every segment itself."""
        for name in self.manifest.pinned if just_prefilled else ():
            self._files[name] = Stored(map_tensors(segment_path(self.folder, name), check=()))
        map_tensors(self.folder / TEXT_FILE)
        self.blocks, _ = self.head(self.length, job), self.query_files

    def head(self, tokens: int, job: Job) -> Blocks:
        """The first tokens. Only their files are read."""
        return map_segments(self.folder, first_segments(self.manifest.segments, tokens), self._files, job)

    @functools.cached_property
    def blocks(self) -> Blocks:  # type: ignore[override]
        return self.head(self.length, Job())

    @functools.cached_property
    def query_files(self) -> list[dict[str, Tensor]]:
        """Those with its calibration queries. The ones before the end of a reused prefix are stale."""
        read = functools.partial(map_tensors, check=["queries", QUERY_MOVE])
        mapped, names = self._files, self.manifest.query_files
        files = [mapped[name].tensors if name in mapped else read(segment_path(self.folder, name)) for name in names]
        return files[max((index for index, tensors in enumerate(files) if REUSED in tensors), default=0) :]

    def queries(self, layer: int) -> Tensor:
        files = self.query_files
        queries = torch.cat([tensors["queries"][layer] for tensors in files], dim=1)
        if QUERY_MOVE in files[-1]:
            return (queries.float() @ files[-1][QUERY_MOVE][layer]).to(queries.dtype)
        return queries

    def state(self) -> dict[str, Tensor]:
        return map_tensors(state_path(self.folder, self.fingerprint))

    def mark_used(self) -> None:
        with contextlib.suppress(OSError):  # a read-only cache is still a cache
            os.utime(self.folder)


def is_whole(folder: Path, names: list[str]) -> bool:
    try:
        manifest = read_manifest(folder)
    except KvtuiError:  # opening it names the damage
        return True
    others = folder / TEXT_FILE, state_path(folder, names[-1])
    return manifest is not None and manifest.has_files_in(folder) and all(map(Path.exists, others))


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
