"""Measure what saving a conversation costs in time and disk, and how soon a saved one goes on.

Turns with and without saving alternate, because a shared machine's speed drifts.
"""

import shutil
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

import torch

from benchmarks.common import (
    Length,
    Model,
)
from kvtui.chat.history import ConversationStore
from kvtui.job import Job
from kvtui.messages import DEFAULT_MODEL, AnswerStarted, Event, Settings
from kvtui.session.environment import default_cache_dir
from kvtui.session.session import Session
from kvtui.units import format_bytes, format_duration


def opened(settings: Settings, store: ConversationStore | None) -> Session:
    session = Session(history=store)
    session.watching = True
    session.open(settings, Job())
    return session


def timed_turn(session: Session, number: int) -> tuple[float, float]:
    """Seconds until the answer starts, and until the turn is over."""
    asked, started = time.perf_counter(), []

    def hear(event: Event) -> None:
        if isinstance(event, AnswerStarted):
            started.append(time.perf_counter() - asked)

    session.ask(f"Tell me about part {number + 1} of the text.", Job(hear), to_the_limit=True)
    return started[0], time.perf_counter() - asked


def measure(settings: Settings, turns: int, folder: Path) -> None:
    with closing(ConversationStore(folder / "saved")) as store:
        plain, saving = opened(settings, None), opened(settings, store)
        print(f"{settings.model}, {plain.plan.length:,} tokens, {plain.plan.backend.describe()}")
        pairs = [[timed_turn(session, number)[1] for session in (plain, saving)] for number in range(turns)]
        off, on = map(median, zip(*pairs, strict=True))
        print(f"A turn of {settings.max_new_tokens} tokens: {off:.3f} s unsaved, {on:.3f} s saved: {on / off - 1:+.1%}")
        last, tokens = store.last(), len(saving.conversation.sequence.tokens)
        assert last is not None
    saving.close()
    states = sum(path.stat().st_size for path in store.states.iterdir())
    print(
        f"{turns} turns, {tokens:,} tokens: {format_bytes(store.path.stat().st_size)}, K and V {format_bytes(states)}"
    )
    timed_turn(plain, turns)
    for name in ("with", "without"):
        copy = shutil.copytree(folder / "saved", folder / name)
        if name == "without":
            shutil.rmtree(copy / "states")
        with closing(ConversationStore(copy, read_only=True)) as store:
            restored = opened(settings, store)
            restored.resume(last.id, Job())
            waited = timed_turn(restored, turns)[0]
        ours, unbroken = (each.conversation.sequence.rows(0) for each in (restored, plain))
        same = all(torch.equal(ours[part], unbroken[part]) for part in ours)
        print(f"Going on {name} K and V: {format_duration(waited)}; the same bits as unbroken: {same}")
        restored.close()


@torch.inference_mode()
def main(*, model: Model = DEFAULT_MODEL, context: Length = 1024, max_new_tokens: int = 64, turns: int = 7) -> None:
    settings = Settings(
        model=model,
        context=context,
        max_new_tokens=max_new_tokens,
        cache_dir=default_cache_dir(),
        temperature=0.8,
        seed=1,
    )
    with tempfile.TemporaryDirectory() as folder:
        measure(settings, turns, Path(folder))
