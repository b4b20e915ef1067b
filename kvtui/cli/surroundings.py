"""What kvtui takes from where it is started."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

from platformdirs import user_config_path, user_log_path, user_state_path

from kvtui.engine.environment import default_cache_dir as default_cache_dir
from kvtui.engine.environment import server_from_environment as server_from_environment
from kvtui.units import printable


def is_interactive() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()


def can_ask() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


def agrees(question: str) -> bool:
    print(f"{printable(question)} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _user_file(name: str, usual_folder: Callable[[str], Path]) -> Path:
    home = os.environ.get("KVTUI_HOME")
    return (Path(home).expanduser().absolute() if home else usual_folder("kvtui")) / name


def settings_path() -> Path:
    return _user_file("settings.json", user_config_path)


def history_path() -> Path:
    return _user_file("history.json", user_state_path)


def log_path() -> Path:
    return _user_file("kvtui.log", user_log_path)
