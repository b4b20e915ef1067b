"""RAM that is faulted in for the weights while the imports run."""

import sys
from pathlib import Path

import psutil
import pytest
import torch
from msgspec.structs import replace

from kvtui.backends.memory import HugePages
from kvtui.model.loading.head_start import fault_in_ram

SIZE = 2**27
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has huge pages")


@on_linux
def test_the_next_weights_get_pages_that_are_there_already():
    HugePages.fault_in(SIZE)
    HugePages._ahead.join()
    before = psutil.Process().memory_info().rss
    weights = HugePages().empty([SIZE], torch.uint8).fill_(1)
    assert psutil.Process().memory_info().rss - before < weights.nbytes // 2
    assert HugePages._ahead is None


@on_linux
def test_weights_that_come_early_are_not_overwritten():
    HugePages.fault_in(SIZE)
    thread, weights = HugePages._ahead, HugePages().empty([SIZE], torch.uint8)
    assert not thread.is_alive()
    assert weights.fill_(1).all()


def test_it_is_as_much_as_the_files_take_and_a_bad_name_is_left_to_the_load(settings_for, monkeypatch, tmp_path):
    settings, asked = settings_for(), []
    monkeypatch.setattr(HugePages, "fault_in", asked.append)
    for changes in ({}, {"weights": "int4"}, {"model": str(tmp_path / "none.gguf")}, {"model": "random:qwen3.5-9b"}):
        fault_in_ram(replace(settings, **changes))
    assert asked == [Path(settings.model, "model.safetensors").stat().st_size, 0]
