"""Where the app keeps what is not a cache."""

import os
from collections.abc import Callable
from pathlib import Path

from platformdirs import user_config_path, user_log_path, user_state_path


def _user_file(name: str, usual_folder: Callable[[str], Path]) -> Path:
    home = os.environ.get("KVTUI_HOME")
    return (Path(home).expanduser().absolute() if home else usual_folder("kvtui")) / name


def settings_path() -> Path:
    return _user_file("settings.json", user_config_path)


def history_path() -> Path:
    return _user_file("history.json", user_state_path)


def log_path() -> Path:
    return _user_file("kvtui.log", user_log_path)
