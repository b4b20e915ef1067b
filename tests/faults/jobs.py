"""Each job that writes to a cache, on a tiny model, in a process forked from one that has already started up."""

import gc
import importlib
import multiprocessing
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from kvtui.errors import KvtuiError
from kvtui.job import Job
from kvtui.messages import Event, Settings, TailBuilt, Tokens
from kvtui.recording.run import RunRecorder
from kvtui.session.session import Session
from tests.qdrant_server import FakeQdrant, qdrant_server
from tests.tiny import TinyModels, prose

_LONG, _SHORT = 8400, 700  # tokens: three segments, and enough for a build
# What each changes in the settings: first for the cache that it starts from, if any, and then for itself.
JOBS: dict[str, tuple[dict[str, Any] | None, dict[str, Any]]] = {
    "prefill": (None, {"context": _LONG}),
    "reuse": ({"context": 4300}, {"context": _LONG}),
    "sketch": ({}, {"retriever": "native+tailq"}),
    "packing": ({}, {"retriever": "stream+q8"}),
    "tailm": ({"retriever": "native"}, {"retriever": "native+tailm"}),
    "hnsw": ({"retriever": "native+tailm"}, {"retriever": "hnsw+proj"}),
    "edge": ({}, {"retriever": "edge+hnsw", "hnsw_ef": _SHORT}),
    "qdrant": ({}, {"retriever": "qdrant", "upsert": True}),
    "recording": ({"retriever": "native"}, {"retriever": "native", "record_indices": True, "max_new_tokens": 40}),
}
_FORK = multiprocessing.get_context("fork")


class Run:
    """Opens the cache as a pipe does, and answers one question."""

    def __init__(self, session: Session, settings: Settings) -> None:
        self._reports, sender = _FORK.Pipe(duplex=False)
        self.process = _FORK.Process(target=_work, args=(session, settings, sender))
        self.process.start()
        sender.close()

    def reports(self) -> dict[str, Any]:
        """Waits for its end, and gives the last of each kind."""
        found = {}
        with closing(self._reports), suppress(EOFError):
            while True:
                found |= self._reports.recv()
        self.process.join()
        return found


def _work(session: Session, settings: Settings, sender: Any) -> None:
    steps = 0

    def listen(event: Event) -> None:
        nonlocal steps
        if isinstance(event, Tokens) and recorder.wanted:
            steps += len(event.steps)
            sender.send({"steps": steps, "recording": recorder.path})
        elif isinstance(event, TailBuilt):
            sender.send({"built_tail": True})

    try:
        with closing(recorder := RunRecorder(settings)):
            job, session.watching = Job(recorder.before(listen)), recorder.wanted
            session.open(settings, job, strict=True)
            session.ask("Why?", job, to_the_limit=True)
        sender.send({"failure": recorder.failure} if recorder.failure else {})
        sender.send({"answer": session.conversation.last.tokens, "prefilled": session.prefilled})
    except KvtuiError as error:
        sender.send({"failure": str(error)})


class Trial:
    """One job, what it gives when nothing goes wrong, and a cache folder that can be put back to its start."""

    def __init__(self, name: str, session: Session, base: Settings, work: Path, server: FakeQdrant) -> None:
        before, changes = JOBS[name]
        self.name, self.cache, self._session, self._start = name, Path(base.cache_dir), session, work / name
        self._settings, self._server = replace(base, **changes, url=server.url if name == "qdrant" else None), server
        self._start.mkdir()
        if before is not None:
            assert "answer" in Run(session, replace(base, cache_dir=str(self._start), **before)).reports()
        if name == "sketch":  # as in a cache that is older than they are
            shutil.rmtree(next(self._start.rglob("sketches")))
        self.reset()
        began = time.perf_counter()
        self.sound = self.run().reports()
        self.seconds = time.perf_counter() - began
        assert "answer" in self.sound, self.sound

    def reset(self) -> None:
        self._server.collections.clear()
        self._server.requests.clear()
        shutil.rmtree(self.cache, ignore_errors=True)
        shutil.copytree(self._start, self.cache)

    def run(self) -> Run:
        return Run(self._session, self._settings)

    def leftovers(self) -> list[Path]:
        hidden = (Path(parent, name) for parent, folders, files in os.walk(self.cache) for name in folders + files)
        return [path for path in hidden if path.name.startswith(".") and path.name not in (".lock", ".gitignore")]

    def require_sound(self, reports: dict[str, Any]) -> None:
        assert reports.get("answer") == self.sound["answer"] and "failure" not in reports, (self.name, reports)


def trials(names: list[str], work: Path, cache: Path, architecture: str) -> Iterator[Trial]:
    (text := work / "prose.txt").write_text(prose(_LONG))
    paths = {"model": str(TinyModels(work)[architecture]), "dataset": str(text), "cache_dir": str(cache)}
    base = Settings(**paths, context=_SHORT, device="cpu", dtype="float32", retriever="full", max_new_tokens=8)
    session = Session()  # the forks inherit its model and kernels
    session.open(replace(base, cache_dir=str(work / "warm"), context=300, retriever="native"), Job())
    session.ask("Why?", Job())
    gc.freeze()  # or each fork's first collection would copy the whole heap
    if "qdrant" in names:
        importlib.import_module("kvtui.retrieval.indexes.qdrant.upload")  # once, for all the forks
    with qdrant_server() as server:
        for name in names:
            yield Trial(name, session, base, work, server)
