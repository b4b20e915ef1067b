"""Put each job that writes to a cache through kills, second processes and bad disks. tests/kv/test_faults.py runs this.

It is a program of its own because it forks, which needs a process without thread pools.
"""

import os

# A pool of threads does not survive a fork.
os.environ |= {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "1", "NUMBA_THREADING_LAYER": "workqueue"}
os.environ |= {"TOKENIZERS_PARALLELISM": "false", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}

import random
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import cyclopts
import torch

from tests.faults import checks
from tests.faults.jobs import JOBS, trials


@torch.inference_mode()
def main(
    *jobs: str,
    kill: int = 0,
    pair: int = 0,
    full_disk: int = 0,
    read_only: int = 0,
    architecture: str = "llama",
    seed: int = 0,
):
    """Each count is spread over the jobs, by default all. The bad disks are mounted, so they need a mount namespace."""
    counts = {checks.kill: kill, checks.pair: pair, checks.full_disk: full_disk, checks.read_only: read_only}
    jobs, draw = jobs or tuple(JOBS), random.Random(seed)
    with ExitStack() as until:
        work = Path(until.enter_context(tempfile.TemporaryDirectory())).resolve()
        (disk := work / "disk").mkdir()
        if full_disk or read_only:
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1g", "tmpfs", disk], check=True)
            until.callback(subprocess.run, ["umount", disk])
        for place, trial in enumerate(trials(jobs, work, disk / "cache", architecture)):
            for check, count in counts.items():
                for _ in range(place, count, len(jobs)):
                    print(f"{trial.name}: {check(trial, draw)}", flush=True)


cyclopts.run(main)
