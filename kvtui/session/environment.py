"""Defaults from environment variables, checks of paths, and the locations of the app's own files."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from platformdirs import user_cache_dir, user_config_path, user_data_path, user_log_path, user_state_path

from kvtui.corpus.names import absolute, as_path, from_anywhere
from kvtui.corpus.private import make_private
from kvtui.errors import UsageError
from kvtui.kv.catalogue import SERVED_PROMPTS, holds_served_prompts
from kvtui.kv.manifest import cache_folders
from kvtui.messages import DEFAULT_MODEL, Secret, Settings


def server_from_environment() -> dict[str, Any]:
    """Read Qdrant's URL and API key from the environment, as fields of `Settings`."""
    key = os.environ.get("QDRANT_API_KEY")
    return {"url": os.environ.get("QDRANT_URL") or None, "api_key": Secret(key) if key else None}


def fixed_model() -> str | None:
    return os.environ.get("KVTUI_MODEL") or None


def default_model() -> str:
    return fixed_model() or DEFAULT_MODEL


def model_from_anywhere(model: str) -> str:
    """The same model, named so that the working folder does not matter."""
    return str(absolute(path)) if os.path.lexists(path := as_path(model)) else model


def default_cache_dir() -> str:
    if chosen := os.environ.get("KVTUI_CACHE") or ("cache" if _is_ours(Path("cache")) else None):
        return chosen
    make_private(Path(folder := user_cache_dir("kvtui")))  # its subfolders reveal the texts' names
    return folder


def _is_ours(folder: Path) -> bool:
    """Whether this `cache` folder is kvtui's and not another project's: it holds caches, or is in kvtui's checkout."""
    is_checkout = (folder.parent / "kvtui" / "session" / "environment.py").is_file()
    return folder.is_dir() and bool(
        is_checkout or holds_served_prompts(folder / SERVED_PROMPTS) or cache_folders(folder)
    )


def require_utf8(settings: Settings) -> None:
    """Refuse settings that are not UTF-8. Python holds them as surrogates, which tokenizers and JSON reject."""
    given = {
        "The path of -m": os.path.realpath(settings.model) if os.path.lexists(settings.model) else settings.model,
        "The path of -d": from_anywhere(settings.dataset),
        "The path of the cache's folder": os.path.realpath(as_path(settings.cache_dir)),
        "The path of --tailm-dir": settings.tailm_dir and os.path.realpath(as_path(settings.tailm_dir)),
        "--exclude": " ".join(settings.exclude),
        "--system": settings.system,
        "--device": settings.device,
        "Qdrant's address": settings.url,
        "Qdrant's API key": settings.api_key and settings.api_key.value,
    }
    for what, text in given.items():
        if text and (found := re.search("[\udc80-\udcff]", text)):
            if what.startswith("The path"):
                shown = os.fsencode(text).decode(errors="backslashreplace")
                raise UsageError(f"{what}, {shown}, is not UTF-8. Rename it, or choose another.")
            raise UsageError(f"{what} is not UTF-8 at character {found.start() + 1}. Convert it to UTF-8.")


def require_sound_file(model: str) -> None:
    """Refuse a damaged GGUF at once: the engine would too, but only after the seconds that importing torch takes."""
    if os.path.isfile(path := as_path(model)):  # noqa: PTH113 (pathlib raises on an odd name)
        from kvtui.model.loading.gguf.header import parts_of, read_files

        read_files(parts_of(path))


def _user_file(name: str, usual_folder: Callable[[str], Path]) -> Path:
    home = os.environ.get("KVTUI_HOME")
    path = (Path(home).expanduser().absolute() if home else usual_folder("kvtui")) / name
    for each in (path, path.with_name(f"{name}.1")):  # older or restored files may be readable by others
        make_private(each)
    return path


def settings_path() -> Path:
    return _user_file("settings.json", user_config_path)


def history_path() -> Path:
    return _user_file("history.json", user_state_path)


def conversations_path() -> Path:
    """The folder of saved conversations."""
    return _user_file("conversations", user_data_path)


def log_path() -> Path:
    return _user_file("kvtui.log", user_log_path)
