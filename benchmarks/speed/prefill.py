"""Time a prefill, with its sketches and saving, beside llama.cpp or stock transformers."""

import gc
import itertools
import json
import subprocess
import tempfile
import time
from collections import defaultdict
from statistics import median

import torch
from cyclopts import App

from benchmarks.common import (
    Length,
    Model,
)
from kvtui.job import Job
from kvtui.kv.manifest import read_manifest
from kvtui.messages import DEFAULT_MODEL, Event, Progress, Settings
from kvtui.model.loading.weights import load_weights
from kvtui.session.session import Session

_LOADING_S = 3
main = App(name="prefill")


def _kvtui(session: Session, gguf: str, tokens: int) -> float:
    """Tokens a second from a loaded model to a saved cache, so the sketches, checksums and writing count too."""
    with tempfile.TemporaryDirectory() as folder:
        session.open(Settings(model=gguf, context=tokens, retriever="full", cache_dir=folder), Job())
        return session.plan.length / read_manifest(session.plan.folder).prefill_s


def _peer(program: str, gguf: str, tokens: int, flash: str, to_beat: float) -> float:
    """Tokens a second from llama-bench, or 0 if the run was ended because it could no longer reach `to_beat`."""
    options = ["-m", gguf, "-t", str(torch.get_num_threads()), "-p", str(tokens), "-n", "0", "-r", "1", "-fa", flash]
    has_option = "--no-warmup" in subprocess.run([program, "--help"], capture_output=True, text=True).stdout
    options += ["--no-warmup"] if has_option else []  # llama.cpp would warm up with a whole prefill
    limit = tokens / to_beat + _LOADING_S if to_beat else None
    try:
        done = subprocess.run([program, *options, "-o", "json"], capture_output=True, check=True, timeout=limit)
    except subprocess.TimeoutExpired:
        return 0
    return json.loads(done.stdout)[0]["avg_ts"]


@main.command
@torch.inference_mode()
def llama_bench(gguf: str, tokens: Length, /, *programs: str, rounds: int = 1) -> None:
    """On a CPU, take turns with each build of llama-bench in PROGRAMS, on the same GGUF file."""
    session, runs = Session(), defaultdict[str, list[float]](list)
    _kvtui(session, gguf, 256)  # loads the kernels
    gc.freeze()  # as the app does
    for _ in range(rounds):
        best = dict.fromkeys(programs, 0.0)
        for flash in "10":
            runs["kvtui"].append(_kvtui(session, gguf, tokens))
            for program in programs:
                best[program] = _peer(program, gguf, tokens, flash, best[program])
                runs[f"{program} -fa {flash}"].append(best[program])
    for name, rates in runs.items():
        print(f"{name}: {median(rates):.0f} tokens/s, of", *map(round, rates))
    gc.unfreeze()


@main.command
@torch.inference_mode()
def transformers(length: Length, *, model: Model = DEFAULT_MODEL) -> None:
    """Compare with stock transformers, which prefills in one pass and saves nothing."""
    session, heard = Session(), list[tuple[float, str]]()

    def hear(event: Event) -> None:
        if isinstance(event, Progress):
            heard.append((time.perf_counter(), event.label))

    for tokens in (min(length, 12 * 1024), length):  # the first one compiles the kernels
        heard.clear()
        with tempfile.TemporaryDirectory() as folder:
            session.open(Settings(model=model, context=tokens, retriever="native", cache_dir=folder), Job(hear))
            stages, plan = itertools.pairwise([*heard, (time.perf_counter(), "")]), session.plan
    ours = sum(end - start for (start, label), (end, _) in stages if label in ("Prefilling", "Checking the cache"))
    print(f"{plan.length:,} tokens: {ours:.1f} s with saving and the sketches")
    session.close()
    stock = load_weights(plan.config, plan.backend, plan.dtype, Job(), stock=True)
    for ids in (plan.text.ids[:4096], plan.text.ids):
        started = time.perf_counter()
        stock(torch.from_numpy(ids).to(plan.device, torch.int64)[None], logits_to_keep=1).logits.cpu()
    theirs = time.perf_counter() - started
    print(f"stock transformers, in one pass: {theirs:.1f} s; kvtui is {theirs / ours:.2f} times as fast")
