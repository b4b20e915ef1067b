"""Time what a user waits for after a prefill, and after a text has grown."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from cyclopts import App

from benchmarks.common import (
    Length,
    Model,
)
from benchmarks.sessions import (
    QUESTION,
    temporary_session,
)
from kvtui.job import Job
from kvtui.messages import DEFAULT_MODEL, Event, Progress, Settings, Tokens
from kvtui.session.session import Session

main = App(name="waits")


@main.command
@torch.inference_mode()
def first_token(length: Length, *, model: Model = DEFAULT_MODEL) -> None:
    """Time a prefill, and the wait from its end to the first token of an answer."""
    began, stages = time.perf_counter(), dict[str, float]()

    def hear(event: Event) -> None:
        if isinstance(event, Progress):
            stages[event.label] = time.perf_counter()  # a prefill's last report comes when its last token is computed
        elif isinstance(event, Tokens):
            stages.setdefault("First token", time.perf_counter())

    with temporary_session(Job(hear), model=model, context=length, max_new_tokens=8) as session:
        session.ask(QUESTION, Job(hear), to_the_limit=True)
        tokens = session.plan.length
    end = stages["Prefilling"]
    print({label: round(then - end, 1) for label, then in stages.items() if then > end})
    wait = f"{stages['First token'] - end:.1f} s before the first token"
    print(f"{tokens:,} tokens: the prefill ends {end - began:.0f} s after the start, and {wait}")


@main.command
@torch.inference_mode()
def append(length: Length, *, model: Model = DEFAULT_MODEL) -> None:
    """Time a pipe that gives one token on a cached text, and again after a line is added to the text."""
    session, settings = Session(), Settings(model=model, context=length)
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
