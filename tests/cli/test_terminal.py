"""The real command in a pseudo-terminal, and every way in which it can end."""

import os
import re
import select
import signal
import subprocess
import sys
import time

import pytest

pty, termios = pytest.importorskip("pty"), pytest.importorskip("termios")

# Without torch a start takes a fraction of a second. F4 crashes the app's own thread.
COMMAND = """
import sys
sys.modules["torch"] = None
from kvtui.cli import main
from kvtui.ui.app import KvtuiApp
KvtuiApp.do_tailm = lambda self: 1 / 0
main()
"""
F4 = b"\x1bOS"


class Terminal:
    def __init__(self, tmp_path, *arguments):
        self.keys, self.screen = pty.openpty()
        termios.tcsetwinsize(self.screen, (24, 80))
        self.modes, self.seen = termios.tcgetattr(self.screen), b""
        environment = os.environ | {"KVTUI_CACHE": str(tmp_path), "KVTUI_HOME": str(tmp_path), "TERM": "xterm"}
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.screen)
        self.process = subprocess.Popen([sys.executable, "-c", COMMAND, *arguments], env=environment, **streams)
        self.until(lambda: b"Quit" in self.seen)

    def until(self, condition):
        deadline = time.monotonic() + 60  # only so that a failure does not hang
        while not condition():
            assert time.monotonic() < deadline, self.seen[-2000:]
            self.read(0.02)
        while self.read(0):
            pass

    def read(self, timeout):
        if ready := select.select([self.keys], [], [], timeout)[0]:
            self.seen += os.read(self.keys, 65536)
        return ready

    def restored(self):
        """Each mode's last change switches it off, but for wrapping and the cursor."""
        modes = dict(re.findall(rb"\x1b\[\?(\d+)([hl])", self.seen))
        on = {int(mode) for mode, state in modes.items() if state == b"h"}
        return on == {7, 25} and termios.tcgetattr(self.screen) == self.modes


@pytest.fixture
def terminal(tmp_path):
    yield (started := Terminal(tmp_path))
    started.process.kill()
    started.process.wait()


@pytest.mark.parametrize(
    ("ending", "status"),
    [(b"\x11", 0), (b"\x03\x03", 130), (signal.SIGTERM, 143), (signal.SIGHUP, 129), (signal.SIGKILL, -9), (F4, 1)],
    ids=["quit", "ctrl+c", "term", "hup", "kill", "crash"],
)
def test_the_terminal_is_given_back_as_it_was(terminal, tmp_path, ending, status):
    assert not terminal.restored()
    os.write(terminal.keys, ending) if isinstance(ending, bytes) else terminal.process.send_signal(ending)
    terminal.until(lambda: terminal.process.poll() is not None and terminal.restored())
    parting = re.sub(rb"\x1b\[[?\d]*\w", b"", terminal.seen.rpartition(b"\x1b[?1049l")[2]).decode().strip()
    assert terminal.process.returncode == status
    if ending == F4:
        log = tmp_path / "kvtui.log"
        assert parting == f"kvtui: Unexpected ZeroDivisionError: division by zero. Its traceback is in {log}"
        assert "in action_perform" in log.read_text()
    else:
        assert parting.startswith("kvtui ended abruptly") if status < 0 else not parting


@pytest.mark.parametrize("is_signalled", [True, False])
def test_closing_the_window_ends_the_process(terminal, is_signalled):
    os.close(terminal.keys)
    if is_signalled:
        terminal.process.send_signal(signal.SIGHUP)
    assert terminal.process.wait(60) == 129
