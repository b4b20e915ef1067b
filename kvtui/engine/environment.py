"""The defaults that come from environment variables and the working folder."""

import os
from pathlib import Path
from typing import Any

from platformdirs import user_cache_dir

from kvtui.messages import Secret


def server_from_environment() -> dict[str, Any]:
    """As fields of `Settings`."""
    key = os.environ.get("QDRANT_API_KEY")
    return {"url": os.environ.get("QDRANT_URL") or None, "api_key": Secret(key) if key else None}


def default_cache_dir() -> str:
    return os.environ.get("KVTUI_CACHE") or ("cache" if Path("cache").is_dir() else user_cache_dir("kvtui"))
