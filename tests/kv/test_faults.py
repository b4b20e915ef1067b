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


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_kills_at_random_moments_and_a_second_process_lose_nothing():
    command = [sys.executable, "-m", "benchmarks.faults", "kill", "3", "pair", "1", "--jobs", "recording", "prefill"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (done.stdout.count("killed after"), done.stdout.count("two at once")) == (3, 1)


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
