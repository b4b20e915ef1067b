import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from kvtui.errors import KvtuiError
from kvtui.kv.tensors import map_tensors, save_tensors
from kvtui.messages import Settings
from kvtui.recording.run import RunRecorder
from tests.recorded import MadeUp


def run_faults(arguments, inside=()):
    command = [*inside, sys.executable, "-m", "tests.faults", *arguments.split()]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_kills_at_random_moments_and_a_second_process_lose_nothing(long):
    kills, pairs, jobs = (63, 9, "") if long else (3, 1, "recording prefill")
    log = run_faults(f"{jobs} --kill {kills} --pair {pairs}")
    assert (log.count("killed after"), log.count("two at once")) == (kills, pairs)


@pytest.mark.skipif(sys.platform != "linux", reason="mounts a disk in a Linux namespace")
def test_a_full_or_read_only_disk_is_named_and_loses_nothing(long):
    if not long:
        pytest.skip("needs --long")
    log = run_faults("--full-disk 18 --read-only 9", inside=["unshare", "--map-root-user", "--mount"])
    assert "No space left on device" in log and log.count("Once built") == 9


@contextmanager
def room_for(size):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_write_that_finds_no_room_names_its_file_and_keeps_the_old_one(tmp_path):
    save_tensors(path := tmp_path / "rows.safetensors", {"rows": torch.ones(4)})
    with pytest.raises(KvtuiError, match=f"Cannot write {re.escape(str(path))}: File too large"), room_for(2**20):
        save_tensors(path, {"rows": torch.ones(2**19)})
    assert list(tmp_path.iterdir()) == [path] and map_tensors(path)["rows"].tolist() == [1] * 4


def test_a_recording_that_cannot_even_begin_is_named_and_leaves_no_file(tmp_path):
    recorder, ready = RunRecorder(Settings(record=str(path := tmp_path / "run.kvrec"))), MadeUp().ready()
    with room_for(0):
        notice = recorder.record(ready)
    assert f"{path} cannot be written" in notice.text and not path.exists()
