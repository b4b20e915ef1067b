"""The shards of one cache: which are usable, and building those that are not."""

import contextlib
import json
import math
import shutil
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

import torch

from kvtui.corpus.text import some_of
from kvtui.errors import IndexRefused, Interrupted, KvtuiError, UsageError
from kvtui.job import Job
from kvtui.kv.atomic import Draft
from kvtui.kv.context import Context
from kvtui.kv.faults import cannot_write
from kvtui.kv.locks import sole_writer
from kvtui.kv.manifest import Shape
from kvtui.messages import Settings
from kvtui.retrieval.indexes import points
from kvtui.retrieval.indexes.contract import NOT_BUILT, Cost, Head, how_to_build, not_built, wait_for
from kvtui.retrieval.indexes.edge import shard
from kvtui.retrieval.registry import Spec
from kvtui.units import format_bytes, printable

WRITER = Path(__file__).with_name("writer.py")
_BLOCK_TOKENS = 4096
_SHARD_BYTES, _POINT_BYTES, _LINK_BYTES, _PAYLOAD_BLOCK = 150_000, 38, 48, 128
# These were measured on one Zen 4 core, for keys of 64 dimensions.
_SHARD_S, _POINT_S, _GRAPH_S_PER_DOUBLING = 0.08, 2.2e-5, 1.3e-5

_temporary: weakref.WeakKeyDictionary[Context, Path] = weakref.WeakKeyDictionary()


class ShardBuild:
    """Builds shards on all cores, each in a writer process that a thread feeds. The caller must hold the lock."""

    def __init__(self, context: Context, folder: Path, heads: dict[str, Head], graph: bool) -> None:
        self._context, self._folder, self._heads, self._graph = context, folder, heads, graph
        self._workers = min(torch.get_num_threads(), len(heads))
        self._threads_each = torch.get_num_threads() // self._workers
        self._stopped, self._lock = threading.Event(), threading.Lock()
        self._writers: set[subprocess.Popen[bytes]] = set()

    def run(self, job: Job) -> None:
        label, total = "Building edge shards" + " with graphs" * self._graph, len(self._heads)
        job.progress("index", label, 0, total, "shards")
        pool = ThreadPoolExecutor(self._workers, "edge-build")
        try:
            futures = [pool.submit(self._build, name, head) for name, head in self._heads.items()]
            wait_for(futures, lambda done: job.progress("index", label, done, total, "shards"))
        finally:
            with self._lock:
                self._stopped.set()
                for writer in self._writers:
                    writer.kill()
            pool.shutdown(cancel_futures=True)

    def _check(self) -> None:
        if self._stopped.is_set():
            raise Interrupted

    def _build(self, name: str, head: Head) -> None:
        path, centre = self._folder / name, points.mean_key(self._context, head)
        try:
            with Draft(self._folder) as private:
                (draft := private / name).mkdir()
                self._write(draft, name, head, centre)
                shard.write_label(draft, name, self._context, self._graph, centre, self._check)
                with contextlib.suppress(FileNotFoundError):
                    path.rename(private / "old")  # a process that has it open keeps its mapped files
                draft.rename(path)
        except OSError as error:
            raise cannot_write(path, error) from error

    def _write(self, draft: Path, name: str, head: Head, centre: list[float]) -> None:
        # Redirect all three streams, or the writer would print over the app's screen.
        with tempfile.TemporaryFile() as output:
            with self._lock:
                self._check()
                command = [sys.executable, "-P", str(WRITER)]
                writer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output)
                self._writers.add(writer)
            assert writer.stdin is not None
            try:
                with contextlib.suppress(BrokenPipeError), writer.stdin:  # its output says why it ended
                    self._feed(writer.stdin, draft, head, centre)
            finally:
                status = writer.wait()
                with self._lock:
                    self._writers.discard(writer)
            if status:
                output.seek(0)
                lines = printable(output.read().decode(errors="replace")).strip().splitlines()
                cause = lines[-1] if lines and status > 0 else f"its process ended with status {status}"
                raise KvtuiError(
                    f"The shard {name} could not be built in {self._folder}: {cause}. Check the free memory and "
                    "disk space, then build again; finished shards are kept."
                )

    def _feed(self, pipe: IO[bytes], draft: Path, head: Head, centre: list[float]) -> None:
        context = self._context
        arguments = {
            "folder": str(draft),
            "tokens": context.length,
            "dim": context.shape.dim,
            "field": points.VALUE,
            "width": points.encoded_width(context.shape.dim, context.dtype.itemsize),
            "indexing": points.INDEXING_THRESHOLD,  # even without a graph, this compacts the segment for reading
            "graph": {
                "m": points.GRAPH_LINKS if self._graph else 0,
                "ef_construct": points.BUILD_BEAM,
                "full_scan_threshold": points.FULL_SCAN_THRESHOLD,
                "max_indexing_threads": self._threads_each,
            },
        }
        pipe.write(json.dumps(arguments).encode() + b"\n")
        for keys, values in points.head_blocks(context, head, centre, _BLOCK_TOKENS):
            pipe.writelines([b"%d\n" % len(keys), keys.numpy().tobytes(), points.encode_values(values)])


def _shard_bytes(dim: int, itemsize: int, length: int, graph: bool) -> int:
    payload = _PAYLOAD_BLOCK * math.ceil((points.encoded_width(dim, itemsize) + 16) / _PAYLOAD_BLOCK)
    return _SHARD_BYTES + length * (4 * dim + payload + _POINT_BYTES + _LINK_BYTES * graph)


def _listed(faults: dict[str, str]) -> str:
    return some_of([f"{name} ({fault})" for name, fault in faults.items()], 3)


class ShardIndex:
    """`edge` searches any shard, and `edge+hnsw` those that were built with a graph."""

    def __init__(self, context: Context, spec: Spec, settings: Settings) -> None:
        self._context, self._spec = context, spec
        self.heads = points.heads_by_name(context.shape)

    @property
    def folder(self) -> Path:
        """The shards' folder. An unsaved context has no fingerprint, so its first build makes a temporary one."""
        context = self._context
        return context.folder / "edge" if context.saved else _temporary.get(context, context.folder / "edge-unbuilt")

    @staticmethod
    def cost(shape: Shape, length: int, spec: Spec) -> Cost:
        """Estimate the size and the build time for a 16-bit cache."""
        shards = len(shape.layers) * shape.kv_heads
        linking = spec.graph * _GRAPH_S_PER_DOUBLING * math.log2(length + 1) * math.sqrt(shape.dim / 64)
        seconds = _SHARD_S + length * (_POINT_S * shape.dim / 64 + linking)
        size = _shard_bytes(shape.dim, 2, length, spec.graph)
        return Cost(shards * size, seconds * math.ceil(shards / torch.get_num_threads()))

    def require(self) -> None:
        if faults := self._faults(lambda path: shard.read_label(path, self._context, self._spec.graph)):
            raise self.refusal(faults)

    def check(self, job: Job) -> dict[str, str]:
        """Verify every file, and return the reason for each shard that cannot be used."""

        def inspect(path: Path) -> None:
            job.progress("index", "Checking edge shards", order[path.name], len(order), "shards")
            shard.verify(path, shard.read_full_label(path, self._context, self._spec.graph), job.check)

        order = {name: place for place, name in enumerate(self.heads)}
        return self._faults(inspect)

    def _faults(self, inspect: Callable[[Path], object]) -> dict[str, str]:
        faults, folder = {}, self.folder
        for name in self.heads:
            try:
                inspect(folder / name)
            except shard.Fault as fault:
                faults[name] = str(fault)
            except KvtuiError as error:  # a build would overwrite what a later kvtui wrote
                raise IndexRefused("newer format", str(error)) from error
        return faults

    def refusal(self, faults: dict[str, str]) -> IndexRefused:
        kinds = {fault.partition(":")[0] for fault in faults.values()}
        obstacle = next(kind for kind in ("damaged", "stale", NOT_BUILT, shard.NO_GRAPH) if kind in kinds)
        spec, count = self._spec._replace(tail=None), f"{len(faults)} of {len(self.heads)} edge shards"
        if kinds == {NOT_BUILT}:
            if len(faults) == len(self.heads):
                return not_built(spec)
            state = f"{count} are not built"
        elif kinds == {shard.NO_GRAPH}:
            state = f"{count} were built without a graph"
        else:
            state = f"{count} in {self.folder} cannot be used: {_listed(faults)}"
        return IndexRefused(obstacle, f"{state}. {how_to_build(spec)}", missing=True, action="choose_retriever")

    def build(self, job: Job, only: Sequence[str] = ()) -> str:
        """Build the shards that are missing or faulty. With `only`, rebuild just those shards, whatever their state."""
        for name in only:
            if name not in self.heads:
                first, last = min(self.heads), next(reversed(self.heads))
                raise UsageError(f"There is no shard {name!r}. This cache has {len(self.heads)}, {first} to {last}.")
        with self._sole_builder(job):
            faults = {} if only else self.check(job)
            heads = {name: head for name, head in self.heads.items() if name in faults or name in only}
            graph = self._spec.graph or self._mostly_graphs()
            if heads:
                self._require_room(list(heads), graph)
                ShardBuild(self._context, self.folder, heads, graph).run(job)
            size = format_bytes(shard.allocated_bytes(self.folder))
        if not heads:
            return f"All {len(self.heads)} edge shards are sound, and take {size} on disk."
        repaired = {name: fault for name, fault in faults.items() if fault not in (NOT_BUILT, shard.NO_GRAPH)}
        built = f"Built {len(heads)} of {len(self.heads)} edge shards{' with graphs' * graph}; {size} on disk."
        return f"{built} Replaced {_listed(repaired)}." if repaired else built

    def _mostly_graphs(self) -> bool:
        """Whether most shards have graphs.

        A repair under `edge` then builds them too, so that `edge+hnsw` still works.
        """
        without = self._faults(lambda path: shard.read_label(path, self._context, graph=True))
        return 2 * len(without) < len(self.heads)

    def _require_room(self, names: list[str], graph: bool) -> None:
        context = self._context
        each = _shard_bytes(context.shape.dim, context.dtype.itemsize, context.length, graph)
        drafts = min(torch.get_num_threads(), len(names))  # a draft holds its points twice while it is compacted
        needed = each * (drafts + max(drafts, sum(not (self.folder / name).exists() for name in names)))
        if needed > (free := shutil.disk_usage(self.folder).free):
            raise KvtuiError(
                f"{len(names)} edge shards need {format_bytes(needed)} in {self.folder}, and {format_bytes(free)} is "
                "free. Make room there, or choose another folder with --cache-dir."
            )

    @contextlib.contextmanager
    def _sole_builder(self, job: Job) -> Iterator[None]:
        context = self._context
        try:
            if not context.saved and context not in _temporary:
                draft = Draft(context.folder)
                _temporary[context] = draft.folder
                weakref.finalize(context, draft.remove)
        except OSError as error:
            raise cannot_write(context.folder, error) from error
        with sole_writer(self.folder, job, "index", "Waiting for another kvtui that is building these shards"):
            yield
