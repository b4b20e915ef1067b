"""Every cache in a folder: listing, protecting and deleting them. Nothing here loads torch or reads a tensor."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from kvtui.corpus.names import STDIN_COPY, downloads_folder
from kvtui.corpus.private import HASHED, claim, ignore_in_git
from kvtui.errors import KvtuiError
from kvtui.kv.atomic import remove_leftovers, remove_unheld
from kvtui.kv.locks import alone_in
from kvtui.kv.manifest import (
    FINGERPRINT,
    UNFINISHED,
    Origin,
    Unfinished,
    cache_folders,
    is_cache_folder,
    prefilled_ns,
    read_description,
    read_manifest,
    require_sizes,
)

Condition = Literal["ready", "unfinished", "damaged"]
SERVED_PROMPTS = "served-prompts"
SERVED_INDEX = "index.sqlite"  # of an earlier kvtui


class Listed(NamedTuple):
    folder: Path
    origin: Origin | None  # None where nothing readable describes it
    tokens: int | None
    condition: Condition  # changed bytes inside a tensor show only when the cache is opened
    fault: str  # why it is damaged, naming the file
    size: int  # on the disk, with all that was built from it
    own_size: int  # without the segments that other caches share: what deleting it frees
    recordings: int  # those that lie in its folder, and go with it
    last_used: float  # seconds since the epoch
    in_use: bool  # by any process, this one too
    prefilled: float = 0.0  # seconds since the epoch; 0 unless it was finished
    superseded: bool = False  # the same settings have been prefilled again since, from files that had changed

    @property
    def served(self) -> bool:
        """Whether it stands for all the prompts that servers have stored, of any model."""
        return self.folder.name == SERVED_PROMPTS

    @property
    def model(self) -> str:
        return "" if self.served else self.origin.model if self.origin else self.folder.parent.name

    @property
    def text(self) -> str:
        """Its short name. `origin.dataset` says where it is."""
        return "served prompts" if self.served else self.folder.parents[1].name


def list_caches(cache_dir: Path) -> list[Listed]:
    """The texts' caches and the served prompts. The one used last comes first."""
    found = list_texts(cache_dir)
    with suppress(FileNotFoundError):  # deleted meanwhile
        if holds_served_prompts(served := cache_dir / SERVED_PROMPTS):
            found.append(_listed_served(served))
    return sorted(found, key=lambda each: -each.last_used)


def list_texts(cache_dir: Path) -> list[Listed]:
    found = []
    for folder in cache_folders(cache_dir):
        with suppress(FileNotFoundError):  # deleted meanwhile
            found.append(listed(folder))
    newest = {each.origin: each for each in sorted(found, key=lambda each: each.prefilled) if each.condition == "ready"}
    return [each._replace(superseded=0 < each.prefilled < newest.get(each.origin, each).prefilled) for each in found]


def protect_caches(cache_dir: Path) -> None:
    """Make all that kvtui has stored here private and hide it from git, whichever kvtui stored it."""
    downloads = downloads_folder(str(cache_dir))
    folders = {each.parent: HASHED for each in cache_folders(cache_dir)}
    folders |= {each: HASHED for each in (downloads / "git", downloads / STDIN_COPY) if any(each.glob(HASHED[0]))}
    for folder, patterns in (*folders.items(), (cache_dir / SERVED_PROMPTS, ("*",))):
        with suppress(OSError):  # it is another user's, or was deleted meanwhile
            if folder.is_dir():
                claim(folder, patterns)
    for spool in cache_dir.glob(".spool-*/"):
        ignore_in_git(spool)


def delete_cache(folder: Path) -> None:
    """With all that was built from it. Caches that share its segments keep them."""
    if folder.exists() and not (is_cache_folder(folder) or holds_served_prompts(folder)):
        raise KvtuiError(f"{folder} is not a cache's folder, so it is left as it is.")
    try:
        if folder.name == SERVED_PROMPTS:
            _delete_served(folder)
        else:
            remove_unheld(folder)
    except BlockingIOError:
        raise KvtuiError(f"A running kvtui has {folder} open or is writing it. Close it there first.") from None
    except OSError as error:
        if not isinstance(error, FileNotFoundError) or folder.exists():
            raise KvtuiError(f"Cannot delete {folder}: {error.strerror or error}. Check its permissions.") from error
    remove_leftovers(folder.parent)


def disk_sizes(folder: Path) -> tuple[int, int]:
    """The bytes that its files take, and those of them that have no other name."""
    size = own = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):  # a draft comes and goes
                found = Path(parent, name).lstat()
                taken = 512 * found.st_blocks if hasattr(found, "st_blocks") else found.st_size
                size, own = size + taken, own + taken * (found.st_nlink == 1)
    return size, own


def listed(folder: Path) -> Listed:
    origin, tokens, fault = None, None, ""
    condition: Condition = "unfinished"
    try:
        manifest = read_manifest(folder)
        if description := manifest or read_description(folder / UNFINISHED, Unfinished):
            origin, tokens = description.origin, description.tokens
        if manifest:
            with suppress(FileNotFoundError):  # a prefill computes what is missing
                require_sizes(folder, manifest)
                condition = "ready"
    except (KvtuiError, OSError) as error:
        condition, fault = "damaged", str(error)
    recordings, used = len(list(folder.glob("recordings/*.kvrec"))), folder.stat().st_mtime
    return Listed(
        folder,
        origin,
        tokens,
        condition,
        fault,
        *disk_sizes(folder),
        recordings,
        used,
        _in_use(folder),
        prefilled_ns(folder) / 1e9,
    )


def holds_served_prompts(folder: Path) -> bool:
    """By its files as well as its name, like a text's cache."""
    return folder.name == SERVED_PROMPTS and any(any(folder.glob(name)) for name in (SERVED_INDEX, "??/*.safetensors"))


def _text_folders_in(served: Path) -> set[Path]:
    """A text that is itself named `served-prompts` has its caches in the same folder."""
    return {each.parent for each in served.glob(f"*/{FINGERPRINT}") if is_cache_folder(each)}


def _listed_served(folder: Path) -> Listed:
    size, own = disk_sizes(folder)
    for texts_size, texts_own in map(disk_sizes, _text_folders_in(folder)):
        size, own = size - texts_size, own - texts_own
    return Listed(folder, None, None, "ready", "", size, own, 0, folder.stat().st_mtime, _in_use(folder))


def _delete_served(folder: Path) -> None:
    """A kill may leave any part of it: a missing file is computed again."""
    with alone_in(folder):
        texts = _text_folders_in(folder)
        for path in set(folder.iterdir()) - texts - {folder / ".gitignore"}:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
        if not (texts or folder.is_symlink()):
            shutil.rmtree(folder)


def _in_use(folder: Path) -> bool:
    try:
        with alone_in(folder):
            return False
    except OSError as error:
        return isinstance(error, BlockingIOError)
