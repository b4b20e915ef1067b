"""A git URL as a folder: cloned once, without its history, and then used with no network."""

import hashlib
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired
from typing import Any
from urllib.parse import unquote

from kvtui.corpus.names import folder_safe
from kvtui.corpus.private import HASHED, claim
from kvtui.errors import KvtuiError
from kvtui.job import FRAME_S

_ENVIRONMENT = {
    "GIT_ALLOW_PROTOCOL": "https:http:ssh:git:file",  # not ext::, which runs a command
    "GIT_TERMINAL_PROMPT": "0",  # nobody could answer it under the app
    "GIT_LFS_SKIP_SMUDGE": "1",
    "GIT_HTTP_LOW_SPEED_LIMIT": "1",
    "GIT_HTTP_LOW_SPEED_TIME": "30",
}
_OTHER_REPOSITORY = ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE", "GIT_OBJECT_DIRECTORY")  # a hook has them set
_ABANDONED_S = 24 * 3600


def git_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _OTHER_REPOSITORY} | _ENVIRONMENT


def repository_name(source: str) -> str:
    last = unquote(source.partition("#")[0]).rstrip("/").removesuffix(".git").rstrip("/").replace(":", "/")
    return folder_safe(last.rpartition("/")[2])


def clone_folder(source: str, downloads: Path) -> Path:
    return downloads / "git" / f"{repository_name(source)}-{hashlib.sha256(os.fsencode(source)).hexdigest()[:12]}"


def clone(source: str, downloads: Path, tick: Callable[[], None], refresh: bool = False) -> Path:
    """`source` is a URL, with `#name` after it for a tag or a branch. `tick` may raise, to stop."""
    folder = clone_folder(source, downloads)
    if folder.is_dir() and not refresh:
        return folder
    if not shutil.which("git"):
        raise KvtuiError(f"Reading {source} takes git, which is not installed. Install it, or name a copy's folder.")
    try:
        claim(folder.parent, HASHED)
        for draft in folder.parent.glob(".clone-*"):  # left by a process that was killed
            if time.time() - draft.stat().st_mtime > _ABANDONED_S:
                shutil.rmtree(draft, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=".clone-", dir=folder.parent, ignore_cleanup_errors=True) as scratch:
            _run_clone(source, Path(scratch) / "work", tick)
            if refresh and folder.is_dir():  # only now, so that a failure leaves the old copy
                folder.rename(Path(scratch) / "old")
            (Path(scratch) / "work").rename(folder)
    except OSError as error:
        if refresh or not folder.is_dir():  # else another process was quicker
            raise KvtuiError(
                f"Cannot clone {source} into {folder}: {error.strerror or error}. Choose another --cache-dir."
            ) from error
    return folder


def describe_clone(source: str, folder: Path) -> str:
    day = time.strftime("%Y-%m-%d", time.localtime((folder / ".git").stat().st_mtime))
    return f"{source} is read as it was cloned on {day}. --refresh fetches it again."


def _run_clone(source: str, target: Path, tick: Callable[[], None]) -> None:
    url, _, reference = source.partition("#")
    # Links become plain files, so that a repository cannot point at the user's own files.
    command = ["git", "clone", "--quiet", "--depth=1", "--config=core.symlinks=false"]
    command += [f"--branch={reference}"] * bool(reference) + ["--", url, str(target)]
    # Without a terminal, ssh cannot ask questions on the app's screen.
    apart: dict[str, Any] = {"env": git_environment(), "umask": 0o077, "start_new_session": True}
    with Popen(command, stdin=DEVNULL, stdout=DEVNULL, stderr=PIPE, **apart) as process:
        try:
            while True:
                with suppress(TimeoutExpired):
                    said = process.communicate(timeout=FRAME_S)[1].decode(errors="replace")
                    break
                tick()
        except BaseException:
            process.kill() if sys.platform == "win32" else os.killpg(process.pid, signal.SIGKILL)  # with its helpers
            raise
    if process.returncode:
        lines = [line.removeprefix("fatal: ").strip().rstrip(".") for line in said.split("\n") if line.strip()]
        raise KvtuiError(
            f"git could not clone {source}: {'; '.join(lines[:2]) or f'exit status {process.returncode}'}. "
            "Check the URL and the network, or clone it yourself and name the folder."
        )
