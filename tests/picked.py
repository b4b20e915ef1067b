"""Recordings whose picks are given, and caches whose keys are, for checking an analysis."""

from dataclasses import dataclass, field
from pathlib import Path

import ml_dtypes
import numpy as np
from msgspec.structs import replace
from safetensors.numpy import save_file

from kvtui.job import Job
from kvtui.kv.manifest import Identity, Manifest, Origin, Segment, Shape, write_manifest
from kvtui.messages import METRICS, NO_WEIGHT, Answered, AnswerStarted, FileSpan, Indices, Step, Tokens
from kvtui.recording.analysis.exact import find_cache
from kvtui.recording.analysis.run import analyse
from kvtui.recording.reader import Recording
from kvtui.recording.writer import Recorder
from tests.recorded import MadeUp

SCALE = 0.25


@dataclass
class Picked:
    positions: np.ndarray  # [steps, layers, heads, n], with -1 for an empty place
    tokens: int
    kv_heads: int = 1
    opening: tuple[int, ...] = (0,)  # the steps that begin an answer
    indices: bool = True
    queries: np.ndarray | None = None  # [steps, layers, heads, dim]
    scores: np.ndarray | None = None  # like `positions`
    keys: np.ndarray | None = None  # [live tokens, layers, KV heads, dim], the same at every step
    settings: dict[int, tuple[str, int]] = field(default_factory=dict)  # from that step on: the retriever and n
    unwatched: tuple[int, ...] = ()
    folder: str = "/nowhere/0123"

    def step(self, index, retriever, n):
        if index in self.unwatched:
            return Step(1, "a", retriever)
        positions = self.positions[index, ..., :n]
        shape, empty = positions.shape[:2], positions < 0
        scores = np.where(empty, -np.inf, 0 if self.scores is None else self.scores[index])
        queries = np.ones((*shape, 4)) if self.queries is None else self.queries[index]
        keys = np.zeros((1, shape[0], self.kv_heads, queries.shape[-1])) if self.keys is None else self.keys
        positions = np.maximum(positions, 0)  # a reader must tell an empty place by its score or weight
        arrays = (positions, "<i4"), (scores, "<f4"), (queries, "<f4"), (keys, "<f4")
        return Step(
            1,
            "a",
            retriever,
            metrics=np.zeros((len(METRICS), *shape), "<f2").tobytes(),
            positions=positions[..., :8].astype("<i4").tobytes(),
            weights=np.where(empty, NO_WEIGHT, 64)[..., :8].astype("u1").tobytes(),
            indices=Indices(*(array.astype(dtype).tobytes() for array, dtype in arrays)) if self.indices else None,
        )

    def write(self, path: Path) -> Path:
        steps, layers, heads, n = self.positions.shape
        run = MadeUp(context=self.tokens, layers=layers, heads=heads, kv_heads=self.kv_heads, folder=self.folder)
        recorder = Recorder(path)
        recorder(replace(run.ready(), files=[FileSpan("a.txt", 0)]))
        for index in range(steps):
            if index == 0 or index in self.settings:
                retriever, run.n = self.settings.get(index, ("topk", n))
                recorder(run.status(retriever))
            if index in self.opening:
                recorder(AnswerStarted("?"))
            recorder(Tokens([self.step(index, retriever, run.n)], None))
            if index + 1 in (*self.opening, steps):
                recorder(Answered("?", "a", [retriever], 1, None, None, 0.0, "end"))
        recorder.close()
        return path


def random_picks(steps, layers, heads, n, tokens, seed=0):
    """Early positions are favoured, so that sets overlap by more than chance."""
    random = np.random.default_rng(seed)
    return np.argsort(random.random((steps, layers, heads, tokens)) + np.linspace(0, 0.7, tokens))[..., :n]


def write_cache(folder: Path, keys: np.ndarray, values: np.ndarray, heads: int, dtype=ml_dtypes.bfloat16) -> Path:
    """keys and values are [layers, KV heads, tokens, dim]; they go into two unequal segments."""
    layers, kv_heads, tokens, dim = keys.shape
    folder.mkdir(parents=True)
    segments = []
    for name, part in (("first", slice(0, 2 * tokens // 3)), (folder.name, slice(2 * tokens // 3, tokens))):
        path = folder / f"kv-{name}.safetensors"
        rows = {"keys": keys, "values": values}
        save_file(
            {kind: np.ascontiguousarray(each[:, :, part]).astype(dtype) for kind, each in rows.items()},
            path,
            {"kvtui": '{"version":1}'},
        )
        segments.append(Segment(name, part.stop - part.start, path.stat().st_size))
    identity = Identity("made/up", "1", np.dtype(dtype).name, None, None)
    shape, origin = Shape(tuple(range(layers)), heads, kv_heads, dim, SCALE), Origin("m", "d", None, None, None, None)
    write_manifest(folder, Manifest(1, folder.name, identity, shape, origin, tokens, segments, [], 0.0))
    return folder


def with_cache(folder: Path, **changes) -> Path:
    """A made-up recording with indices, and its cache."""
    run = MadeUp(**{"context": 512, "indices": True, "turns": 1, "folder": str(folder / "cache/d/m/0123")} | changes)
    rows = np.random.default_rng(0).normal(size=(2, run.layers, run.kv_heads, run.context, run.dim))
    write_cache(Path(run.folder), *rows, run.heads)
    return run.write(folder / "talk.kvrec")


def report_of(path: Path, cache_dir: Path | None = None):
    with Recording(path) as recording:
        return analyse(recording, find_cache(recording, cache_dir), Job())


def named(items, name):
    (item,) = (item for item in items if item.topic.name == name)
    return item
