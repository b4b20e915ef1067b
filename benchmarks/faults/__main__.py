"""Kills, second processes and bad disks, in turn over every job that writes to a cache.

uv run python -m benchmarks.faults kill 63
uv run python -m benchmarks.faults pair 9
unshare --map-root-user --mount uv run python -m benchmarks.faults full_disk 18 read_only 9

The last two mount a small disk of their own, which takes Linux.
"""

import os

# A pool of threads does not survive a fork.
os.environ |= {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "1", "NUMBA_THREADING_LAYER": "workqueue"}
os.environ |= {"TOKENIZERS_PARALLELISM": "false", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}

import argparse
import random
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch

from benchmarks.faults import checks
from benchmarks.faults.jobs import JOBS, trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checks", nargs="+", metavar="CHECK COUNT")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--architecture", default="llama")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    counts, draw = dict(zip(options.checks[::2], options.checks[1::2], strict=True)), random.Random(options.seed)
    with ExitStack() as until:
        work = Path(until.enter_context(tempfile.TemporaryDirectory())).resolve()
        (disk := work / "disk").mkdir()
        if counts.keys() & {"full_disk", "read_only"}:
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1g", "tmpfs", disk], check=True)
            until.callback(subprocess.run, ["umount", disk])
        for place, trial in enumerate(trials(options.jobs, work, disk / "cache", options.architecture)):
            for check, count in counts.items():
                for _ in range(place, int(count), len(options.jobs)):
                    print(f"{trial.name}: {getattr(checks, check)(trial, draw)}", flush=True)
    print("All held.")


with torch.inference_mode():
    main()
