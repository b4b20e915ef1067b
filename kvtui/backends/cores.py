"""The number of compute threads. torch and the CPU kernels share one OpenMP pool."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from kvtui.backends.ram import cgroups
from kvtui.errors import UsageError
from kvtui.units import counted

TORCH_THREADS = torch.get_num_threads()  # before any choice: by OMP_NUM_THREADS, or a host program's own call
_chosen: int | None = None
_of_host = TORCH_THREADS


def _allowed_cpus() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _quotas(proc: Path) -> Iterator[float]:
    """The CPU quota, in cores, of every enclosing cgroup that has one."""
    for kind, folder in cgroups(proc, "cpu"):
        names = ["cpu.max"] if kind == "cgroup2" else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with suppress(OSError):  # a root cgroup, or one without the controller, has no such files
            quota, period = " ".join((folder / name).read_text() for name in names).split()
            if quota not in ("max", "-1"):
                yield int(quota) / int(period)


def usable_cores(proc: Path = Path("/proc/self"), topology: Path = Path("/sys/devices/system/cpu")) -> int:
    """The physical cores in this process's affinity, or fewer under a quota, which would stop all threads at once."""
    cpus = _allowed_cpus()
    try:
        cores = len({(topology / f"cpu{cpu}/topology/thread_siblings_list").read_text() for cpu in cpus})
    except OSError:  # not Linux
        cores = min(len(cpus), psutil.cpu_count(logical=False) or len(cpus))
    return max(1, min(cores, *map(math.floor, _quotas(proc)), len(cpus)))


def choose_threads(threads: int | None) -> None:
    """Apply `--threads` to the whole process. `Backend.activate` passes the count on to the kernels."""
    global _chosen, _of_host
    if threads and threads > (cpus := len(_allowed_cpus())):
        raise UsageError(
            f"--threads is {threads}, but this process may use {counted(cpus, 'CPU')}. Give at most {cpus}."
        )
    if torch.get_num_threads() != _chosen:  # a host program has set its own count since
        _of_host = torch.get_num_threads()
    _chosen = threads or min(_of_host, usable_cores())
    torch.set_num_threads(_chosen)


def chosen_threads() -> int:
    return _chosen or min(TORCH_THREADS, usable_cores())
