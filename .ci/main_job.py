"""Runs an installed kvtui in an empty folder: prefill, ask, export and replay. Needs a POSIX system, for the terminal.

python .ci/main_job.py "$(command -v kvtui)" [OPTION...]     # the options go to the pipe
"""

import json
import os
import pty
import select
import subprocess
import sys
import tempfile
import termios
import time
from pathlib import Path

CODE = "7391"
LINES = [f"Shelf {number} holds {number * 7 % 31} jars of jam." for number in range(1, 21)]
LINES.insert(9, f"The code of the cellar door is {CODE}.")
PATIENCE_S = 120


def require(condition: object, failure: str) -> None:
    if not condition:
        sys.exit(f"The installed kvtui failed: {failure}")


def ask(kvtui: str, options: list[str]) -> None:
    Path("notes.txt").write_text("\n".join(LINES), encoding="utf-8")
    command = [kvtui, "-d", "notes.txt", "-g", "24", "--json", "--record", "run.kvrec", *(options or ["-r", "native"])]
    done = subprocess.run(command, input=b"What is the code of the cellar door?\n", stdout=subprocess.PIPE, check=True)
    line = json.loads(done.stdout)
    require(CODE in line["answer"] and line["prefilled_tokens"], f"it answered {line}")


def export(kvtui: str) -> None:
    subprocess.run([kvtui, "export", "run.kvrec", "--to", "html", "-o", "run.html"], check=True)
    page = Path("run.html").read_text(encoding="utf-8")
    require(all(part in page for part in ("<style", "<script", "cellar door")), "the exported page is not whole")


def replay(kvtui: str) -> None:
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (40, 120))
    app = subprocess.Popen([kvtui, "replay", "run.kvrec"], stdin=theirs, stdout=theirs, stderr=theirs)
    drawn, deadline, quitting = b"", time.monotonic() + PATIENCE_S, False
    while app.poll() is None and time.monotonic() < deadline:
        if select.select([ours], [], [], 0.1)[0]:
            drawn += os.read(ours, 2**16)
        if b"cellar" in drawn and not quitting:
            quitting = bool(os.write(ours, b"\x11"))  # Ctrl+Q
    app.kill()
    require(quitting and app.wait() == 0, f"the replay ended with {app.wait()}, after {drawn[-2000:]!r}")


def main(kvtui: str, *options: str) -> None:
    kvtui = str(Path(kvtui).absolute())
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ.update(KVTUI_CACHE=f"{folder}/cache", KVTUI_HOME=f"{folder}/home", XDG_RUNTIME_DIR=folder)
        os.environ.pop("PYTHONPATH", None)
        ask(kvtui, list(options))
        export(kvtui)
        replay(kvtui)
    print("The installed kvtui prefilled, answered, exported and replayed.")


if __name__ == "__main__":
    main(*sys.argv[1:])
