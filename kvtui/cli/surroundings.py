"""What kvtui takes from where it is started."""

import os
import sys
from pathlib import Path

from platformdirs import user_cache_dir


def is_interactive() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()


def default_cache_dir() -> str:
    return os.environ.get("KVTUI_CACHE") or ("cache" if Path("cache").is_dir() else user_cache_dir("kvtui"))
