"""What the app asks of the user's other programs: the clipboard and the editor. Neither goes through a shell."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from textual.app import App, SuspendNotSupported

from kvtui.errors import UsageError

_COPY_S = 3
# How editors take a line, where it is not `+LINE FILE`.
_AT_LINE = {
    **dict.fromkeys(("code", "code-insiders", "codium", "cursor", "windsurf"), ("--goto", "{path}:{line}")),
    **dict.fromkeys(("subl", "zed", "hx", "helix"), ("{path}:{line}",)),
    **dict.fromkeys(("idea", "pycharm", "kate", "mate"), ("--line", "{line}", "{path}")),
    "notepad++": ("-n{line}", "{path}"),
    "notepad": ("{path}",),
}


def clipboard_commands() -> list[list[str]]:
    """Programs that set the clipboard. Many terminals ignore the escape code for it, as tmux does by default."""
    wanted = (
        ("TMUX" in os.environ, ["tmux", "load-buffer", "-w", "-"]),
        (sys.platform == "darwin", ["pbcopy"]),
        ("WAYLAND_DISPLAY" in os.environ, ["wl-copy", "--type", "text/plain"]),
        ("DISPLAY" in os.environ, ["xclip", "-selection", "clipboard"]),
        ("DISPLAY" in os.environ, ["xsel", "--input", "--clipboard"]),
    )
    return [command for present, command in wanted if present and shutil.which(command[0])]


def copy(app: App, text: str) -> None:
    app.copy_to_clipboard(text)

    def hand_over() -> None:
        for command in clipboard_commands():
            with suppress(OSError, subprocess.TimeoutExpired):  # the escape code may still have worked
                quiet = subprocess.DEVNULL
                subprocess.run(command, input=text.encode(), stdout=quiet, stderr=quiet, timeout=_COPY_S, check=False)

    if not app.is_headless:
        app.run_worker(hand_over, thread=True)


def editor_command(path: Path, line: int) -> list[str]:
    """The path is made absolute, so that no name reads as an option."""
    setting = os.environ.get("VISUAL", "").strip() or os.environ.get("EDITOR", "").strip()
    if not setting:
        raise UsageError("No editor is set. Start kvtui with EDITOR set, such as EDITOR=nano or EDITOR=code.")
    try:
        words = [setting] if shutil.which(setting) else shlex.split(setting, posix=os.name == "posix")
    except ValueError as error:
        raise UsageError(f"Cannot read the editor {setting!r}: {error}. Correct VISUAL or EDITOR.") from error
    if not shutil.which(program := os.path.expanduser(words[0].strip('"'))):  # noqa: PTH111
        raise UsageError(f"The editor {program!r} was not found. Correct VISUAL or EDITOR.")
    arguments = _AT_LINE.get(Path(program).stem.lower(), ("+{line}", "{path}"))
    return [program, *words[1:], *(each.format(path=path.absolute(), line=line) for each in arguments)]


def run_editor(app: App, command: list[str]) -> None:
    """Suspend the app while the editor runs. Ctrl+C in the editor must not stop the app."""
    handler = signal.signal(signal.SIGINT, lambda number, frame: None)
    try:
        with app.suspend():
            try:
                status = subprocess.run(command, check=False).returncode
                trouble = f"ended with status {status}" if status else ""
            except OSError as error:  # raised through `suspend`, it would leave the app suspended
                trouble = f"did not start: {error.strerror}"
    except SuspendNotSupported:
        trouble = "cannot be given this terminal"
    finally:
        signal.signal(signal.SIGINT, handler)
    if trouble:
        raise UsageError(f"The editor {command[0]!r} {trouble}.")
