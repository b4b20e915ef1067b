"""The model and the text that the app and `ask` use when the command line does not name them."""

import hashlib
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import asdict, replace

from kvtui.chat.tree import Place
from kvtui.corpus.names import cache_root, from_anywhere
from kvtui.kv.manifest import MANIFEST, Origin, by_last_use, cache_folders
from kvtui.messages import BUILT_IN_DATASETS, Settings
from kvtui.session.environment import fixed_model

# When another text or model is named, these settings of the earlier cache no longer apply.
_DEPENDENT_SETTINGS = {"dataset": ("context", "encoding", "exclude"), "model": ("dtype", "weights")}


class LastUsed(NamedTuple):
    text: Place
    model: Origin  # of another cache, if a built-in text was opened since
    is_local: bool = False  # whether any cache was used from this working folder

    def applied_to(self, settings: Settings, named: Collection[str]) -> Settings:
        """Fill in the settings that are not `named`. A text or a model that is named brings no saved options."""
        chosen = {*named, *(other for name in named for other in _DEPENDENT_SETTINGS.get(name, ()))}
        return self.continued(settings, chosen | ({"system"} if "dataset" in named else set()))

    def continued(self, settings: Settings, named: Collection[str]) -> Settings:
        """The same for a conversation, which keeps its options unless another text or model is named."""
        origin = replace(self.text.origin, model=self.model.model, dtype=self.model.dtype, weights=self.model.weights)
        chosen = {*named, "model"} if fixed_model() else {*named}
        for name, value in (("dataset", from_anywhere(settings.dataset)), ("model", settings.model)):
            if name in chosen and value != getattr(origin, name):
                chosen.update(_DEPENDENT_SETTINGS[name])
        settings = replace(settings, **{name: value for name, value in asdict(origin).items() if name not in chosen})
        is_same = all(getattr(settings, name) == value for name, value in asdict(self.text.origin).items())
        as_saved = is_same and "dataset" not in named and Path(self.text.folder, MANIFEST).exists()
        return replace(settings, saved=self.text.folder) if as_saved else settings


def _mark(cache: Path) -> Path:
    """An empty file in a cache's folder. Its time is the cache's last use from this working folder."""
    return cache / f"used-in-{hashlib.sha256(os.fsencode(Path.cwd())).hexdigest()[:16]}"


def mark_used_here(cache: Path) -> None:
    with suppress(OSError):  # a read-only cache can still be used
        _mark(cache).touch(0o600)


def _used_here_ns(cache: Path) -> int:
    try:
        return _mark(cache).stat().st_mtime_ns
    except OSError:
        return 0


def last_used(settings: Settings) -> LastUsed | None:
    """Caches that were used from this working folder come first. A built-in text counts only if there is no other."""
    caches = sorted(by_last_use(cache_folders(cache_root(settings.cache_dir))), key=lambda c: -_used_here_ns(c[0]))
    if not (places := [Place(str(folder), manifest.origin) for folder, manifest in caches]):
        return None
    own = (place for place in places if place.origin.dataset not in BUILT_IN_DATASETS)
    return LastUsed(next(own, places[0]), places[0].origin, _used_here_ns(caches[0][0]) > 0)
