"""A private folder for the recording that the app keeps when no file was asked for."""

import tempfile
from pathlib import Path

from kvtui.store.drafts import Draft


def new_spool(cache_dir: Path) -> Draft:
    """It lies in the cache folder, because the system's temporary one is often RAM; there only if that is read-only."""
    try:
        return Draft(cache_dir, ".spool-{}")
    except OSError:
        return Draft(Path(tempfile.gettempdir()), ".spool-kvtui-{}")
