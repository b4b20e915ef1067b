"""How a text pins blocks: which files it has for the store's index, and which it shares with the text that it reuses.

A cache pins the files that it shares by hard links in its own folder, so deleting one cache never breaks another.
"""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kvtui.corpus.private import make_folders
from kvtui.errors import KvtuiError
from kvtui.kv.atomic import appearing
from kvtui.kv.blocks import BLOCK, Chain, Place, whole_blocks
from kvtui.kv.manifest import (
    SEGMENT_TOKENS,
    TEXT_FILE,
    UNFINISHED,
    Calibration,
    Identity,
    Manifest,
    Segment,
    Unfinished,
    first_segments,
    read_description,
    read_manifest,
    segment_names,
    segment_path,
    state_path,
)
from kvtui.kv.tensors import map_tensors

_RETOKENISED = 4  # appending to a text may change so many of its last tokens
_RECALIBRATE_AT = 9 / 8  # a text that has grown by this factor gets calibration queries from its new part too
# States that came with linked segments. A prefill must not resume from one: it would keep their old queries.
_CHECKPOINTS = "checkpoints"


class Text(NamedTuple):
    folder: Path
    manifest: Manifest


def pinned_files(folder: Path, identity: Identity) -> Iterator[tuple[Path, Place, Text]]:
    """The segments and states in this folder, if it has a finished cache of this model."""
    manifest = read_manifest(folder)
    if not (manifest and manifest.identity == identity and manifest.tokens >= BLOCK and manifest.has_files_in(folder)):
        return
    chain = Chain(identity, map_tensors(folder / TEXT_FILE, check=["ids"])["ids"].numpy(), "")
    text, start, names = Text(folder, manifest), 0, segment_names(identity, chain.tokens.tobytes())
    if names[-1:] != [manifest.fingerprint]:  # these are not the tokens that were prefilled
        return
    for segment in manifest.segments:
        yield segment_path(folder, segment.name), chain.place(start, start := start + segment.tokens), text
    for count, name in enumerate(names, 1):
        if state := _state_after(folder, name):
            yield state, chain.state_place(min(count * SEGMENT_TOKENS, manifest.tokens)), text


class PrefixHit(NamedTuple):
    """Where a text's prefill begins: after the first `tokens`, which lie in `folder`."""

    folder: Path
    tokens: int
    kept: list[Segment]  # used as they are. The rows between these and `tokens` are copied
    calibration: Calibration | None = None  # the queries that the text takes over as they are
    manifest: Manifest | None = None  # of the other cache; None if `folder` is the text's own

    @property
    def kept_tokens(self) -> int:
        return sum(segment.tokens for segment in self.kept)

    def layout(self, names: list[str], length: int) -> list[Segment]:
        """All the segments that the text will have."""
        return self.kept + _new_segments(names, self.kept_tokens, length)

    def link_into(self, folder: Path, names: list[str]) -> None:
        """Hard-link the files that are kept, and the states among them for later prefix reuse."""
        for name in [segment.name for segment in self.kept] + (self.calibration.files if self.calibration else []):
            link_file(segment_path(self.folder, name), segment_path(folder, name))
        for name in names[: self.kept_tokens // SEGMENT_TOKENS]:
            if state := _state_after(self.folder, name):
                link_file(state, state_path(folder / _CHECKPOINTS, name))


def _new_segments(names: list[str], start: int, length: int) -> list[Segment]:
    """Each ends at a multiple of SEGMENT_TOKENS or at the text's end. One that begins elsewhere says so in its name."""
    segments = []
    while start < length:
        index, offset = divmod(start, SEGMENT_TOKENS)
        tokens = min(SEGMENT_TOKENS - offset, length - start)
        segments.append(Segment(f"{names[index]}-{start}" if offset else names[index], tokens, 0))
        start += tokens
    return segments


def own_hit(folder: Path, names: list[str], length: int) -> PrefixHit:
    """The leading segments that an earlier prefill has saved, up to the last one whose state is saved too."""
    described: Manifest | Unfinished | None = None
    with suppress(KvtuiError):  # a file's name says which rows it has, so any layout is safe to try
        described = read_manifest(folder) or read_description(folder / UNFINISHED, Unfinished)
    segments = (described and described.segments) or _new_segments(names, 0, length)
    hit, end, calibration = PrefixHit(folder, 0, []), 0, described.calibration if described else None
    if calibration and not all(segment_path(folder, name).exists() for name in calibration.files):
        return hit
    for count, segment in enumerate(segments, 1):
        if not segment_path(folder, segment.name).exists():
            break
        end += segment.tokens
        state = state_path(folder, names[(end - 1) // SEGMENT_TOKENS])
        if (end == length or not end % SEGMENT_TOKENS) and state.exists():
            hit = PrefixHit(folder, end, segments[:count], calibration)
    return hit


def hit_in(text: Text, tokens: int, length: int) -> PrefixHit:
    """For a text of this length, whose first tokens are another's."""
    folder, manifest = text
    if length <= manifest.tokens or tokens < manifest.tokens - _RETOKENISED:
        # The segment in which the texts part is copied. A link would keep rows of the old text after it is deleted.
        kept = first_segments(manifest.segments, (tokens - 1) // SEGMENT_TOKENS * SEGMENT_TOKENS)
        return PrefixHit(folder, tokens, kept, None, manifest)
    calibration = manifest.calibration or Calibration(manifest.tokens, [each.name for each in manifest.segments])
    is_near, kept = (
        length <= _RECALIBRATE_AT * calibration.tokens,
        first_segments(manifest.segments, whole_blocks(tokens)),
    )
    return PrefixHit(folder, tokens, kept, calibration if is_near else None, manifest)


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
