"""Time the app's first frame in a pseudo-terminal, and its response to keys during a prefill and an answer."""

import os
import pty
import select
import subprocess
import sys
import tempfile
import termios
import time

from benchmarks.common import (
    Length,
    Model,
    median_and_worst,
)
from kvtui.messages import DEFAULT_MODEL

F1, CTRL_Q = b"\x1bOP", b"\x11"


class Terminal:
    def __init__(self, cache_dir: str, *arguments: str, command: list[str] | None = None) -> None:
        """Another `command` than kvtui's own finds its cache as usual."""
        self.keys, screen = pty.openpty()
        termios.tcsetwinsize(screen, (40, 120))
        environment = os.environ | {"KVTUI_HOME": f"{cache_dir}/home", "TERM": "xterm-256color"}
        environment |= {} if command else {"KVTUI_CACHE": cache_dir}
        command = command or [sys.executable, "-m", "kvtui", *arguments]
        self.process = subprocess.Popen(command, stdin=screen, stdout=screen, stderr=screen, env=environment)

    def seconds_until(self, text: str, keys: bytes = b"", limit: float = 600) -> float:
        started, seen = time.perf_counter(), b""
        os.write(self.keys, keys)
        while text.encode() not in seen and time.perf_counter() - started < limit:
            if select.select([self.keys], [], [], 0.05)[0]:
                seen = seen[-200:] + os.read(self.keys, 65536)
        if text.encode() not in seen:
            self.process.kill()
            sys.exit(f"The app did not show {text!r} within {limit:.0f} s.")
        return time.perf_counter() - started

    def pause(self, seconds: float) -> None:
        """Keep reading the app's output, or it would block."""
        until = time.perf_counter() + seconds
        while (left := until - time.perf_counter()) > 0:
            if select.select([self.keys], [], [], left)[0]:
                os.read(self.keys, 65536)

    def quit(self) -> float:
        started = time.perf_counter()
        os.write(self.keys, CTRL_Q)
        while self.process.poll() is None:
            self.pause(0.01)
        return time.perf_counter() - started


def report(what: str, seconds: list[float]) -> None:
    print(f"{what}: {median_and_worst([1000 * each for each in seconds])}", flush=True)


def first_frames(what: str, cache_dir: str, *arguments: str) -> None:
    seconds = []
    for _ in range(3):
        terminal = Terminal(cache_dir, *arguments)
        seconds.append(terminal.seconds_until("Quit"))
        terminal.quit()
    report(what, seconds)


def measure(cache_dir: str, *flags: str) -> None:
    first_frames("first frame, first run", cache_dir)
    terminal = Terminal(cache_dir, *flags)
    terminal.seconds_until("Quit")
    terminal.seconds_until("Prefilling", b"\r")
    opened = []
    for _ in range(5):
        opened.append(terminal.seconds_until("Ctrl+R", F1))
        terminal.pause(0.4)
        os.write(terminal.keys, F1)
        terminal.pause(0.4)
    report("F1 to the help screen, during a prefill", opened)
    terminal.seconds_until("Try asking")
    terminal.pause(1)
    terminal.seconds_until("Answering", b"Explain every statement in the text at length.\r")
    report(
        "typing, during an answer",
        [terminal.pause(0.2) or terminal.seconds_until(key, key.encode()) for key in "αβγδεζηθικλμνξοπρστυ"],
    )
    report("quitting, during an answer", [terminal.quit()])
    first_frames("first frame, later runs", cache_dir)
    first_frames("first frame, with options", cache_dir, *flags)


def main(*, model: Model = DEFAULT_MODEL, context: Length = 2048) -> None:
    with tempfile.TemporaryDirectory() as folder:
        measure(folder, "-m", model, "--context", str(context), "-r", "native")
