"""The count of threads, from fake /proc and /sys trees, and as chosen."""

import os

import numba
import pytest
import torch

from kvtui.backends import cores
from kvtui.backends.backend import HOST
from kvtui.errors import UsageError
from kvtui.messages import Settings
from kvtui.session.survey import survey
from tests.tiny import Driven

V2, V1 = "cgroup2 cgroup2 rw", "cgroup cgroup rw,cpu,cpuacct"


@pytest.mark.parametrize(
    ("cpus", "mount", "files", "expected"),
    [
        (range(16), V2, {"a/b/cpu.max": "max 100000"}, 8),
        ([0, 1, 8], V2, {}, 2),
        (range(16), V2, {"a/b/cpu.max": "600000 100000", "a/cpu.max": "350000 100000"}, 3),
        (range(16), V2, {"a/b/cpu.max": "50000 100000"}, 1),
        (range(16), V1, {"a/b/cpu.cfs_quota_us": "100000", "a/b/cpu.cfs_period_us": "50000"}, 2),
        (range(16), V1, {"a/b/cpu.cfs_quota_us": "-1", "a/b/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_the_default_is_the_physical_cores_within_affinity_and_quota(
    cpus, mount, files, expected, tmp_path, monkeypatch
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(cpus), raising=False)
    siblings = {f"cpu{cpu}/topology/thread_siblings_list": f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)}
    own = {"cgroup": "3:cpu,cpuacct:/a/b\n0::/a/b", "mountinfo": f"36 27 0:32 / {tmp_path} rw - {mount}"}
    for name, text in (files | siblings | own).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert cores.usable_cores(tmp_path, tmp_path) == expected


def test_the_choice_reaches_torch_and_the_kernels_and_names_no_other_cache(settings_for, monkeypatch, request):
    request.addfinalizer(lambda: (cores.choose_threads(None), HOST.activate()))
    monkeypatch.setattr(cores, "_allowed_cpus", lambda: set(range(6)))
    context = HOST.default_context()
    cores.choose_threads(6)
    assert (torch.get_num_threads(), HOST.default_context()) == (6, context)
    Driven(settings_for(length=40, threads=1))
    assert (torch.get_num_threads(), numba.get_num_threads()) == (1, 1)
    with pytest.raises(UsageError, match="--threads is 7, but this process may use 6 CPUs"):
        Driven(settings_for(length=40, threads=7))
    with pytest.raises(UsageError, match="threads is 0"):
        Settings(threads=0)


def test_a_host_program_s_later_choice_stands(monkeypatch, request):
    before = torch.get_num_threads()
    request.addfinalizer(lambda: (torch.set_num_threads(before), HOST.activate()))
    for name, value in {"usable_cores": lambda: 8, "_chosen": None, "_of_host": before}.items():
        monkeypatch.setattr(cores, name, value)
    request.addfinalizer(monkeypatch.undo)
    for own in (5, 3):
        torch.set_num_threads(own)
        cores.choose_threads(1)
        cores.choose_threads(None)
        assert torch.get_num_threads() == own


def test_the_machine_is_described_with_the_threads_that_were_asked_for():
    try:
        assert ", 1 thread, " in survey("cpu", 1).description
    finally:
        cores.choose_threads(None)
