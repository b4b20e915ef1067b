"""A text from stdin is kept as a file, so that its cache can be opened, cited and prefilled again like any other."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kvtui.corpus.names import STDIN_COPY, downloads_folder, sources_of
from kvtui.corpus.private import HASHED, claim
from kvtui.kv.atomic import appearing, remove_leftovers, remove_unheld
from kvtui.kv.catalogue import list_texts
from kvtui.kv.faults import cannot_write
from kvtui.kv.locks import Hold


@contextmanager
def kept(data: bytes, cache_dir: Path) -> Iterator[Path]:
    """A file with these bytes. Afterwards it stays only if a cache was made of it."""
    path = _copies(cache_dir) / hashlib.sha256(data).hexdigest()[:20] / STDIN_COPY
    try:
        claim(_copies(cache_dir), HASHED)
        hold = Hold(path.parent, create=True)
    except OSError as error:
        raise cannot_write(path, error) from error
    try:
        if not path.exists() or path.read_bytes() != data:  # it may have been opened in an editor
            with appearing(path) as draft:
                draft.write_bytes(data)
        yield path
    finally:
        hold.release()
        remove_unused(cache_dir)


def remove_unused(cache_dir: Path) -> None:
    """The copies that no cache was made of, or whose caches have been deleted."""
    if copies := list(_copies(cache_dir).glob(HASHED[0])):
        origins = filter(None, (each.origin for each in list_texts(cache_dir)))
        # By the hash alone, since the cache's folder may have moved.
        used = {Path(source).parent.name for origin in origins for source in sources_of(origin.dataset)}
        remove_leftovers(_copies(cache_dir))
        for folder in copies:
            if folder.name not in used:
                with suppress(OSError):  # a running command holds it
                    remove_unheld(folder)


def _copies(cache_dir: Path) -> Path:
    return downloads_folder(str(cache_dir)) / STDIN_COPY
