import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kvtui.errors import KvtuiError
from kvtui.store.tensors import map_tensors, save_tensors


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_kills_at_random_moments_and_a_second_process_lose_nothing():
    command = [sys.executable, "-m", "benchmarks.faults", "kill", "4", "pair", "2", "--jobs", "sketch", "recording"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (done.stdout.count("killed after"), done.stdout.count("two at once")) == (4, 2)


def test_a_write_that_finds_no_room_names_its_file_and_keeps_the_old_one(tmp_path):
    resource = pytest.importorskip("resource")
    save_tensors(path := tmp_path / "rows.safetensors", {"rows": torch.ones(4)})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(KvtuiError, match=f"Cannot write {re.escape(str(path))}: File too large"):
            save_tensors(path, {"rows": torch.ones(2**19)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [path] and map_tensors(path)["rows"].tolist() == [1] * 4
