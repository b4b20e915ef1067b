"""Prefix reuse: finding a text's first tokens in another cache of the same model, and sharing its files."""

import itertools
import math
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvtui.corpus.private import make_folders
from kvtui.errors import KvtuiError
from kvtui.kv.atomic import appearing
from kvtui.kv.context import calibration_segments, resumable_segments
from kvtui.kv.manifest import (
    SEGMENT_TOKENS,
    TEXT_FILE,
    Identity,
    Manifest,
    cache_folders,
    read_manifest,
    segment_path,
    state_path,
)
from kvtui.kv.tensors import map_tensors

_WORTH_REUSING = 256  # tokens. Any two texts share a few, those of the chat template
# States that came with linked segments. A prefill must not resume from one: it would keep their old queries.
_CHECKPOINTS = "checkpoints"


class PrefixHit(NamedTuple):
    """The first `tokens` of a finished cache."""

    folder: Path
    manifest: Manifest
    tokens: int
    state: Path  # after those tokens

    @property
    def names(self) -> list[str]:
        """Of the segments that hold the prefix. It may end inside the last one."""
        return [segment.name for segment in self.manifest.segments[: math.ceil(self.tokens / SEGMENT_TOKENS)]]

    def queries(self, count: int) -> Tensor:
        """Calibration queries [layers, heads, count, dim], spread over the prefix, at the old cache's positions.

        A much longer cache has too few in the prefix, so later ones fill the count.
        """
        paths = [segment_path(self.folder, segment.name) for segment in self.manifest.segments]
        found = calibration_segments([map_tensors(path, check=["queries"]) for path in paths])
        queries = torch.cat([segment["queries"] for segment in found], dim=2)
        inside = min(queries.shape[2], max(count, queries.shape[2] * self.tokens // self.manifest.tokens))
        return queries[:, :, torch.linspace(0, inside - 1, count).round().long()]

    def link_into(self, folder: Path) -> None:
        """Hard-link all of the prefix's segments but the last, and their recurrent states for later prefix reuse."""
        for name in self.names[:-1]:
            link_file(segment_path(self.folder, name), segment_path(folder, name))
            if state := _state_after(self.folder, name):
                link_file(state, state_path(folder / _CHECKPOINTS, name))


def prefix_hits(folder: Path, names: list[str], identity: Identity, ids: np.ndarray) -> list[PrefixHit]:
    """The cached prefixes that are longer than what `folder` has saved itself, the longest first."""
    found: list[PrefixHit] = []
    if (own := _own_tokens(folder, names, len(ids))) < len(ids):
        for other in set(cache_folders(folder.parents[2], folder.parent.name)) - {folder}:
            with suppress(KvtuiError):  # its damage is reported to whoever opens it
                found += filter(None, [_hit_in(other, identity, ids)])
    worthwhile = [each for each in found if each.tokens >= max(own + 1, _WORTH_REUSING)]
    return sorted(worthwhile, key=lambda each: (-each.tokens, each.manifest.tokens, each.folder))


def ready_tokens(folder: Path, names: list[str], identity: Identity, ids: np.ndarray) -> int:
    """How many tokens a prefill into `folder` would not have to compute."""
    found = prefix_hits(folder, names, identity, ids)
    return found[0].tokens if found else _own_tokens(folder, names, len(ids))


def _own_tokens(folder: Path, names: list[str], length: int) -> int:
    return min(length, resumable_segments(folder, names) * SEGMENT_TOKENS)


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    """Of the tokens that both begin with."""
    count = min(len(first), len(second))
    return int(np.append(first[:count] != second[:count], True).argmax())


def _hit_in(folder: Path, identity: Identity, ids: np.ndarray) -> PrefixHit | None:
    manifest = read_manifest(folder)
    if manifest is None or manifest.identity != identity:
        return None
    if not all(segment_path(folder, segment.name).exists() for segment in manifest.segments):
        return None
    theirs = map_tensors(folder / TEXT_FILE, check=["ids"])["ids"].numpy()
    common = common_length(theirs, ids)
    last = state_path(folder, manifest.fingerprint)
    if not map_tensors(last, check=()):  # a model without state can carry on from any token
        return PrefixHit(folder, manifest, common, last)
    ends = itertools.accumulate(segment.tokens for segment in manifest.segments)
    for segment, end in reversed(list(zip(manifest.segments, ends, strict=True))):
        if end <= common and (state := _state_after(folder, segment.name)):
            return PrefixHit(folder, manifest, end, state)
    return None


def _state_after(folder: Path, name: str) -> Path | None:
    return next(filter(Path.exists, (state_path(folder, name), state_path(folder / _CHECKPOINTS, name))), None)


def link_file(source: Path, target: Path) -> None:
    """No stored file is ever changed in place, so two caches can share one."""
    try:
        make_folders(target.parent)
        target.hardlink_to(source)
    except OSError:  # it is there already, or on another disk, or on one without hard links
        if not target.exists():
            with appearing(target) as draft:
                shutil.copyfile(source, draft)
