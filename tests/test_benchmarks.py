"""The benchmarks' command line, in processes of its own."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
COMMANDS = [f"{path.parent.name} {path.stem.replace('_', '-')}" for path in ROOT.glob("benchmarks/*/[!_]*.py")]
_SHOW_HELP = """
import contextlib, runpy, sys
for command in sys.argv[1:]:
    sys.argv = ["benchmarks", *command.split(), "--help"]
    with contextlib.suppress(SystemExit):
        runpy.run_module("benchmarks", run_name="__main__")
print("torch imported:", "torch" in sys.modules)
"""


def help_of(*commands):
    done = subprocess.run([sys.executable, "-c", _SHOW_HELP, *commands], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_lists_name_every_benchmark_without_importing_torch():
    shown = help_of("", "speed", "fidelity")
    assert [command for command in COMMANDS if f"│ {command.split()[1]} " not in shown] == []
    assert "torch imported: False" in shown


@pytest.mark.skipif(sys.platform == "win32", reason="one benchmark needs a pseudo-terminal")
def test_every_benchmark_imports_and_prints_its_help():
    shown = help_of(*COMMANDS)
    assert [command for command in COMMANDS if f"Usage: benchmarks {command}" not in shown] == []
    assert "torch imported: True" in shown
