"""What kvtui takes from where it is started."""

import os
import sys
from pathlib import Path
from typing import Any

from platformdirs import user_cache_dir

from kvtui.messages import Secret
from kvtui.units import printable


def is_interactive() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()


def can_ask() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


def agrees(question: str) -> bool:
    print(f"{printable(question)} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def server_from_environment() -> dict[str, Any]:
    """As fields of `Settings`."""
    key = os.environ.get("QDRANT_API_KEY")
    return {"url": os.environ.get("QDRANT_URL") or None, "api_key": Secret(key) if key else None}


def default_cache_dir() -> str:
    return os.environ.get("KVTUI_CACHE") or ("cache" if Path("cache").is_dir() else user_cache_dir("kvtui"))
