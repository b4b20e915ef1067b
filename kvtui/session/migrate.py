"""Migrations: all that kvtui knows about the caches of earlier releases.

A cache is adopted where it lies. Its folder keeps its name, by which conversations and recordings find it, and its K
and V are never rewritten. Each change on the disk is one rename, so a kill leaves it done or not done, and a cache that
cannot be written is used as it is.

Release a3dcee4 differed in three ways:

- It named a model folder's revision by its files' times alone. Such a cache gets a stamp with the full revision.
- It tokenised a few places around the text differently. `ReleasedTemplate` gives those tokens, to find the cache.
- It kept a sketch of each whole layer in `sketch/`, which is removed once the segments have their own.

Release b8e1fb8 kept an SQLite index of the served prompts, whose files did not say where they stand in their chain.
"""

import hashlib
import os
import sqlite3
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import torch
from msgspec import json, structs

from kvtui.chat.template import ChatTemplate
from kvtui.errors import KvtuiError
from kvtui.kv.atomic import appearing, remove_unheld
from kvtui.kv.blocks import Place
from kvtui.kv.catalogue import SERVED_INDEX
from kvtui.kv.faults import Damaged
from kvtui.kv.manifest import Identity, Manifest, Versioned, by_last_use, cache_folders, decode_versioned
from kvtui.kv.sketches import Sketcher
from kvtui.kv.store import place_in_header
from kvtui.model.config import ModelConfig

RELEASED_TOKENS_NOTE = (
    "An earlier kvtui made this cache, with a few tokens around the text that differ from the chat template's. "
    "It works as it did; delete it to prefill the exact ones."
)
_STAMP, _STAMP_VERSION = "model.json", 1
_WHOLE_LAYER_SKETCHES = "sketch"


def upgrade(folder: Path, identity: Identity, segments: list[str], config: ModelConfig) -> None:
    """Bring a cache that has just been opened up to date, as far as its disk allows."""
    with suppress(KvtuiError, OSError):  # a read-only cache is still a cache
        stamp(folder, identity, config)
    with suppress(KvtuiError, OSError):  # damaged sketches are reported by the retriever that reads them
        _remove_whole_layer_sketches(folder, segments)


# Revisions by the files' times


class _Stamp(Versioned, frozen=True):
    revision: str  # the one that hashes the files' contents too


def identity_in_use(identity: Identity, config: ModelConfig, folder_of: Callable[[Identity], Path]) -> Identity:
    """The older identity if this model has caches under it, until a stamp shows that the model has changed.

    New texts take it too, so that they can reuse those caches' prefixes. `folder_of` says where the text would lie.
    """
    if not _is_in_folder(config) or (folder := folder_of(identity)).exists():
        return identity
    older = structs.replace(identity, revision=_revision_by_times(config))
    finished = by_last_use(cache_folders(folder.parents[2], folder.parent.name))
    folders = [each for each, manifest in finished if manifest.identity == older]
    folders += filter(Path.exists, [folder_of(older)])
    return older if folders and all(_stamp_agrees(each, config) for each in folders) else identity


def has_older_revision(folder: Path, identity: Identity, config: ModelConfig) -> bool:
    """Whether this cache was prefilled by the model as it is now, under the revision that a3dcee4 gave it."""
    return _is_in_folder(config) and identity.revision == _revision_by_times(config) and _stamp_agrees(folder, config)


def require_same_opening(
    folder: Path, manifest: Manifest, ids: np.ndarray, thinking: bool, config: ModelConfig
) -> None:
    """Until a cache is stamped, only the tokens before its text can show that the tokenizer has changed."""
    if not (_lacks_stamp(folder, manifest.identity, config) and manifest.files):
        return
    templates = config.template, ReleasedTemplate(config.template)
    if ids[: manifest.files[0].start].tolist() not in [t.opening(manifest.origin.system, thinking) for t in templates]:
        raise KvtuiError(
            f"The tokenizer or template of {config.name} has changed since {folder} was prefilled. "
            "Prefill the text again.",
            action="open_text",
        )


def stamp(folder: Path, identity: Identity, config: ModelConfig) -> None:
    """Record the model's contents beside a cache whose name does not cover them."""
    if _lacks_stamp(folder, identity, config):
        with appearing(folder / _STAMP) as draft:
            draft.write_bytes(json.encode(_Stamp(_STAMP_VERSION, config.revision)))


def _is_in_folder(config: ModelConfig) -> bool:
    """The revisions of a GGUF and of a model from the hub have never changed."""
    return config.gguf is None and config.name == str(config.folder)


def _revision_by_times(config: ModelConfig) -> str:
    folder = Path(config.name)
    paths = sorted([*folder.glob("*.safetensors"), *(folder.glob("*.py") if config.trust_remote_code else ())])
    times = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    return hashlib.sha256((folder / "config.json").read_bytes() + repr(times).encode()).hexdigest()[:40]


def _lacks_stamp(folder: Path, identity: Identity, config: ModelConfig) -> bool:
    return _is_in_folder(config) and identity.revision != config.revision and not (folder / _STAMP).exists()


def _stamp_agrees(folder: Path, config: ModelConfig) -> bool:
    path = folder / _STAMP
    try:
        return not path.exists() or decode_versioned(path.read_bytes(), _Stamp, path).revision == config.revision
    except Damaged:  # then nothing says which model made the cache
        return False


# Tokens around the text


class ReleasedTemplate(ChatTemplate):
    """Tokenises a context as a3dcee4 did: each piece as if it began a text, and with thinking off."""

    def __init__(self, template: ChatTemplate) -> None:
        vars(self).update(vars(template))
        self._unmarked = self.tokenizer
        self._current = template

    def opening(self, system: str | None, thinking: bool = False) -> list[int]:
        system_mark, text_mark = "\ue000system\ue000", "\ue000first\ue000"
        before = self._render([text_mark], False, system_mark if system else None).split(text_mark)[0]
        head, _, rest = before.partition(system_mark)
        return self._markup(head) + self.encode(system or "")[0] + self._markup(rest)

    def lead(self, system: str | None, thinking: bool = False) -> str:
        return ""

    def may_have_cache(self, system: str | None, thinking: bool) -> bool:
        """Whether a3dcee4 could prefill with these settings, and had other tokens for them than today's."""
        current = self._current
        if thinking and current.thinking_needs_prefill(system):
            return False
        return current._unmarked is not self.tokenizer or current.opening(system) != self.opening(system)


# Sketches of whole layers


def _remove_whole_layer_sketches(folder: Path, segments: list[str]) -> None:
    if (old := folder / _WHOLE_LAYER_SKETCHES).exists():
        sketcher = Sketcher.saved_in(folder, torch.device("cpu"))
        if sketcher and all(map(sketcher.has, segments)):
            remove_unheld(old)


# The index of the served prompts


def served_places(folder: Path) -> dict[str, Place]:
    """The places of the files that only the old index knows. Its other rows go, and with the last row its file."""
    if not (path := folder / SERVED_INDEX).exists():
        return {}
    places, can_write = dict[str, Place](), os.access(folder, os.W_OK) and os.access(path, os.W_OK)
    uri = path.as_uri() + ("" if can_write or Path(f"{path}-wal").exists() else "?immutable=1")
    try:
        with closing(sqlite3.connect(uri, timeout=30, uri=True)) as index:
            rows = index.execute("SELECT name, parent, tokens, position, used FROM files").fetchall()
            for name, parent, tokens, position, used in rows:
                with suppress(OSError):  # it is gone, or its disk is read-only
                    if (file := folder / name[:2] / f"{name}.safetensors").exists() and not place_in_header(file):
                        places[name] = Place(parent, tokens, position)
                    if used:
                        os.utime(file, (used, used))
            with suppress(sqlite3.OperationalError), index:  # on a full or read-only disk it stays as it is
                index.execute("PRAGMA secure_delete = ON")
                index.executemany("DELETE FROM files WHERE name = ?", [row[:1] for row in rows if row[0] not in places])
                index.execute("UPDATE files SET used = 0 WHERE used")
    except sqlite3.DatabaseError as error:  # the store reports the files that a damaged index leaves without a place
        if isinstance(error, sqlite3.OperationalError) and "no such table" not in str(error):
            raise KvtuiError(f"Cannot read {path}: {error}. Stop any older kvtui that serves there.") from error
    for suffix in () if places else ("-wal", "-shm", ""):
        with suppress(OSError):
            Path(f"{path}{suffix}").unlink()
    return places
