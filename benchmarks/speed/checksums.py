"""Time saving and opening random K and V with checksums, and with safetensors alone.

Each segment has 134 MB, so 256 make the cache of a million tokens. They stay in the page cache if it has room.
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from kvtui.backends import memory
from kvtui.job import Job
from kvtui.kv.atomic import appearing
from kvtui.kv.context import map_checked
from kvtui.kv.tensors import save_tensors

SIZE = (8, 4, 4096, 256)


def main(*, folder: Path = Path(), segments: int = 8) -> None:
    segment = {kind: torch.randn(SIZE, dtype=torch.bfloat16) for kind in ("keys", "values")}
    allocate = memory.pinned_empty if torch.cuda.is_available() else lambda size, dtype: torch.empty(size, dtype=dtype)

    def save_plain(path: Path) -> None:
        with appearing(path) as draft:
            save_file(segment, draft)

    def read(files: list[dict[str, torch.Tensor]]) -> list[torch.Tensor]:
        return [allocate(SIZE, rows.dtype).copy_(rows) for file in files for rows in file.values()]

    def report(name: str, work: Callable[[], object]) -> None:
        wall, cpu = time.perf_counter(), time.process_time()
        work()
        print(f"{name}: {time.perf_counter() - wall:.2f} s, and {time.process_time() - cpu:.2f} s of processor time")

    with tempfile.TemporaryDirectory(dir=folder) as name:
        paths = [Path(name, f"{number}.safetensors") for number in range(segments)]
        print(f"{len(paths) * 2 * segment['keys'].nbytes / 1e9:.1f} GB, {torch.get_num_threads()} threads")
        report("Saving without checksums", lambda: [save_plain(path) for path in paths])
        report("Saving with them", lambda: [save_tensors(path, segment) for path in paths])
        for _ in range(2):
            report("Reading into memory", lambda: read([load_file(path) for path in paths]))
            report("Checking, then reading", lambda: read(map_checked(paths, Job())))
            report("Checking alone", lambda: map_checked(paths, Job()))
