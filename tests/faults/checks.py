"""The faults. Each function causes one, asserts what must hold afterwards, and returns a line for the log."""

import random
import shutil
import subprocess
import time
from pathlib import Path

from kvtui.kv.catalogue import list_caches
from kvtui.recording.reader import Recording
from tests.faults.jobs import Trial


def _finished(cache: Path) -> dict[Path, tuple[int, int]]:
    """The files that no later start may lose or write again. A segment is finished once a state follows it."""
    patterns = ("manifest.json", "sketches/maps*", "tailm/n*", "hnsw/layer*", "edge/layer*/kvtui.json", "recordings/*")
    paths = [path for pattern in patterns for path in cache.glob(f"*/*/*/{pattern}") if path.suffix != ".draft"]
    for sketch in cache.glob("*/*/*/sketches/[!.]*"):  # that of an unfinished segment is made again with it
        folder = sketch.parents[1]
        paths += [sketch] * ((folder / "manifest.json").exists() or (folder / f"state-{sketch.name}").exists())
    for state in cache.glob("*/*/*/state-*"):
        paths.append(state.with_name(state.name.replace("state-", "kv-")))
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}


def kill(trial: Trial, draw: random.Random) -> str:
    """Kill the job at a random moment. Writes are brief, so half the kills wait until a file is being written."""
    while True:
        trial.reset()
        run, delay, aimed = trial.run(), draw.uniform(0, trial.seconds), draw.random() < 0.5
        run.process.join(delay)
        while aimed and run.process.is_alive() and not trial.leftovers():
            time.sleep(0.0002)
        run.process.kill()
        if "answer" not in (said := run.reports()):
            break
        trial.seconds *= 0.9  # it had finished, so this one does not count
    assert "failure" not in said, said
    finished, drafts = _finished(trial.cache), len(trial.leftovers())
    assert all(each.condition != "damaged" and not each.in_use for each in list_caches(trial.cache))
    if "recording" in said:
        with Recording(said["recording"]) as recording:
            assert len([recording.step(index) for index in range(len(recording))]) >= said["steps"]
    trial.require_sound(again := trial.run().reports())
    rewritten = [path for path, was in finished.items() if (path.stat().st_ino, path.stat().st_mtime_ns) != was]
    assert not rewritten, rewritten
    assert not trial.leftovers(), trial.leftovers()
    kept = f"{len(finished)} finished files, {said.get('steps', 0)} recorded steps and {drafts} drafts"
    return f"killed after {delay:.2f} s with {kept}; then {again['prefilled']:,} tokens prefilled"


def pair(trial: Trial, draw: random.Random) -> str:
    """Two processes do the same job at once, and a third uses what they leave."""
    trial.reset()
    first = trial.run()
    time.sleep(delay := draw.uniform(0, trial.seconds / 4))
    both = [run.reports() for run in (first, trial.run())]
    for reports in (*both, trial.run().reports()):
        trial.require_sound(reports)
    assert sum(each["prefilled"] for each in both) == trial.sound["prefilled"]
    assert sum("built_tail" in each for each in both) == ("built_tail" in trial.sound)
    assert not trial.leftovers(), trial.leftovers()
    return f"two at once, {delay:.2f} s apart"


def _refused(trial: Trial, reports: dict[str, object]) -> str:
    if "failure" not in reports:
        trial.require_sound(reports)
        return "it ran"
    assert str(trial.cache) in str(reports["failure"]), reports
    return str(reports["failure"])


def _remount(trial: Trial, option: str) -> bool:
    return not subprocess.run(["mount", "-o", f"remount,{option}", trial.cache.parent], capture_output=True).returncode


def full_disk(trial: Trial, draw: random.Random) -> str:
    """The disk shrinks to what it holds: as the job starts, or at a random moment."""
    trial.reset()
    size, run = shutil.disk_usage(trial.cache).total, trial.run()
    run.process.join(draw.choice([0, draw.uniform(0, trial.seconds / 3)]))
    while not _remount(trial, f"size={max(1, shutil.disk_usage(trial.cache).used)}"):  # unless the job wrote meanwhile
        assert _remount(trial, "rw"), "this disk cannot be remounted at all"
    message = _refused(trial, run.reports())
    assert _remount(trial, f"size={size}")
    trial.require_sound(trial.run().reports())
    assert not trial.leftovers(), trial.leftovers()
    return message


def read_only(trial: Trial, draw: random.Random) -> str:
    """The disk is read-only before the job, and again once all that the job needs is built."""
    trial.reset()
    messages = []
    for _ in range(2):
        assert _remount(trial, "ro")
        messages.append(_refused(trial, trial.run().reports()))
        assert _remount(trial, "rw")
        trial.require_sound(trial.run().reports())
    return " Once built: ".join(messages)
