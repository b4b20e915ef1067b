"""What a user waits for. Each command prints figures of docs/performance.md.

first MODEL LENGTH     from the end of a prefill to the first token
append MODEL LENGTH    a start on a text with one more line, beside a start on the unchanged text
prefill MODEL LENGTH   CUDA: the prefill with its sketches and saving, beside stock transformers' prefill alone
reopen MODEL LENGTH    CUDA, Linux: opening a saved cache of random rows, beside reading its files into pinned RAM
switch MODEL LENGTH    a question's first token, and changing to a retriever that has been used before
"""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch
from msgspec.structs import replace

from kvtui.backends.kv import KV
from kvtui.backends.memory import pinned_empty
from kvtui.engine.prefill import Prefill
from kvtui.job import Job
from kvtui.messages import Event, Progress, Settings, Tokens
from kvtui.model.loading.weights import load_weights
from kvtui.session.session import Session
from kvtui.units import parse_tokens

_QUESTION_TOKENS, _READERS = 32, 8


def seconds_by_label(session: Session, settings: Settings) -> Counter[str]:
    """Open the cache, and time each thing that its progress names."""
    heard, seconds = list[tuple[float, str]](), Counter[str]()

    def hear(event: Event) -> None:
        if isinstance(event, Progress):
            heard.append((time.perf_counter(), event.label))

    session.open(settings, Job(hear))
    for (then, label), (now, _) in itertools.pairwise([*heard, (time.perf_counter(), "")]):
        seconds[label] += now - then
    print({label: round(each, 1) for label, each in seconds.items()}, flush=True)
    return seconds


def first(model: str, length: str) -> None:
    session, began, stages = Session(), time.perf_counter(), dict[str, float]()

    def hear(event: Event) -> None:
        if isinstance(event, Progress):
            stages[event.label] = time.perf_counter()  # a prefill's last report comes when its last token is computed
        elif isinstance(event, Tokens):
            stages.setdefault("First token", time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        session.open(Settings(model=model, context=parse_tokens(length), cache_dir=folder, max_new_tokens=8), Job(hear))
        session.ask("What is the text about?", Job(hear), to_the_limit=True)
    end = stages["Prefilling"]
    print({label: round(then - end, 1) for label, then in stages.items() if then > end})
    wait = f"{stages['First token'] - end:.1f} s before the first token"
    print(f"{session.plan.length:,} tokens: the prefill ends {end - began:.0f} s after the start, and {wait}")


def append(model: str, length: str) -> None:
    """Whole starts of a pipe that gives one token, on as much of `niah` as a file."""
    session, settings = Session(), Settings(model=model, context=parse_tokens(length))
    with tempfile.TemporaryDirectory() as folder:
        (text := Path(folder, "text.txt")).write_text(session.make_plan(settings, Job()).text.characters, "utf-8")

        def start(more: str = "") -> float:
            with text.open("a", encoding="utf-8") as file:
                file.write(more)
            options = "-m", model, "-d", str(text), "-g", "1", "--cache-dir", f"{folder}/cache"
            started = time.perf_counter()
            done = subprocess.run([sys.executable, "-m", "kvtui", *options], input=b"Why?", capture_output=True)
            if done.returncode:
                sys.exit(done.stderr.decode())
            return time.perf_counter() - started

        start()
        pairs = [(start(), start(f"This is the added line number {number}.\n")) for number in range(3)]
    unchanged, longer = map(median, zip(*pairs, strict=True))
    print(f"{unchanged:.1f} s unchanged, and {longer:.1f} s with one more line: {longer / unchanged:.2f} times")


def prefill(model: str, length: str) -> None:
    session = Session()
    for tokens in (12 * 1024, parse_tokens(length)):  # the first one compiles the kernels
        with tempfile.TemporaryDirectory() as folder:
            seconds = seconds_by_label(
                session, Settings(model=model, context=tokens, retriever="native", cache_dir=folder)
            )
            plan = session.plan
    ours = seconds["Prefilling"] + seconds["Checking the cache"]
    print(f"{plan.length:,} tokens: {ours:.1f} s with saving and the sketches")
    session.close()
    stock = load_weights(plan.config, plan.backend, plan.dtype, Job(), stock=True)
    for ids in (plan.text.ids[:4096], plan.text.ids):
        started = time.perf_counter()
        stock(torch.from_numpy(ids).to(plan.device, torch.int64)[None], logits_to_keep=1).logits.cpu()
    theirs = time.perf_counter() - started
    print(f"stock transformers, in one pass: {theirs:.1f} s; kvtui is {theirs / ours:.2f} times as fast")


def _random_segment(self: Prefill, index: int) -> list[torch.Tensor]:
    """In place of `Prefill._compute`: a real prefill of a million tokens takes minutes."""
    for rows in self._source[index]:
        rows.copy_(KV(*torch.randn(2, *rows.keys.shape, device="cuda", dtype=rows.keys.dtype)))
    shape = self._model.shape
    return [torch.randn(len(shape.layers), shape.heads, 8, shape.dim).to(self._model.dtype)]


def _read_and_pin(files: list[Path]) -> float:
    started, sizes = time.perf_counter(), [path.stat().st_size for path in files]
    pinned = pinned_empty([sum(sizes)], torch.uint8)

    def read(path: Path, into: torch.Tensor) -> None:
        with path.open("rb") as file:
            file.readinto(into.numpy())

    with ThreadPoolExecutor(_READERS) as pool:
        list(pool.map(read, files, pinned.split(sizes)))
    return time.perf_counter() - started


def _forget(files: list[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def reopen(model: str, length: str) -> None:
    with tempfile.TemporaryDirectory() as folder, patch.object(Prefill, "_compute", _random_segment):
        session, settings = (
            Session(),
            Settings(model=model, context=parse_tokens(length), retriever="native", cache_dir=folder),
        )
        session.open(settings, Job())
        files = [*Path(folder).rglob("kv-*"), *Path(folder).rglob("sketches/*")]
        for source, before in (("the disk", _forget), ("the page cache", lambda files: None)):
            session.close()
            before(files)
            seconds = seconds_by_label(session, settings)
            ours = sum(
                seconds[label] for label in ("Checking the cache", "Pinning the cache", "Reading the keys' sketch")
            )
            session.close()
            before(files)
            plain = _read_and_pin(files)
            print(
                f"From {source}: {ours:.1f} s, {ours / plain:.2f} times the {plain:.1f} s to read and pin", flush=True
            )


def switch(model: str, length: str) -> None:
    session, job, waits = Session(), Job(), []
    settings = Settings(model=model, context=parse_tokens(length), synthetic=True, max_new_tokens=4)
    session.open(settings, job)
    template, question = session.cache.template, "Why?"
    while len(template.encode(question)[0]) < _QUESTION_TOKENS:
        question += " a"
    firsts = [session.ask(question, job).first_token_s for _ in range(5)]
    print(f"First token of {_QUESTION_TOKENS}:", ", ".join(f"{each:.3f}" for each in firsts), "s")
    specs = ["full", "native", "topk", "window", "native+tailq"]
    for spec in specs * 3:
        started = time.perf_counter()
        session.configure(replace(settings, retriever=spec), job)
        waits.append(time.perf_counter() - started)
        session.ask("Why?", job)
    print(f"Slowest change of retriever: {max(waits[len(specs) :]) * 1e3:.1f} ms")


if __name__ == "__main__":
    with torch.inference_mode():
        {each.__name__: each for each in (first, append, prefill, reopen, switch)}[sys.argv[1]](*sys.argv[2:])
