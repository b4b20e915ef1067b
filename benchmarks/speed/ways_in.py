"""The CPU time of a token through a pipe, `ask`, the Python API, HTTP and the app; and the waits after a launch."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import httpx
from cyclopts import App

from benchmarks.common import ROOT, Model, Switch
from benchmarks.speed.responsiveness import Terminal
from kvtui.messages import DEFAULT_MODEL

main = App(name="ways-in")
_QUESTION, _TOKENS = "Write a long story about a lighthouse keeper.", 48
_SCHEMA = {"type": "object", "properties": {"story": {"type": "string", "minLength": 400}}, "required": ["story"]}
_REQUESTS: dict[str, dict[str, Any]] = {
    "HTTP": {},
    "HTTP, top-k and a penalty": {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "presence_penalty": 1.0},
    "HTTP, top-p": {"temperature": 1.0, "top_p": 0.95},
    "HTTP, a temperature alone": {"temperature": 1.0},
    "HTTP, a schema": {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": _SCHEMA}}},
    "HTTP, logprobs": {"logprobs": True, "top_logprobs": 5},
}
_LAUNCH = [sys.executable, "-m", "benchmarks", "speed", "ways-in", "launch"]


@main.command(show=False)
def launch(log: Path, way: str, options: str) -> None:
    """Run kvtui. For each answer, log a token's CPU time in all threads, and the part of it that its pass took."""
    import kvtui
    from kvtui.cli import run
    from kvtui.engine.report import AnswerReport
    from kvtui.engine.runner import ModelRunner

    add, run_pass, in_passes, marks = AnswerReport.add, ModelRunner.run, [0.0], []

    def timed_pass(*given: Any) -> Any:
        started, found = time.thread_time(), run_pass(*given)
        in_passes[0] += time.thread_time() - started
        return found

    def timed_add(report: AnswerReport, *given: Any) -> None:
        add(report, *given)
        marks[len(report.tokens) - 1 :] = [(time.process_time(), in_passes[0])]
        if given[0].finish:
            whole, passes = ((last - first) / (len(marks) - 1) for first, last in zip(marks[0], marks[-1], strict=True))
            with log.open("a") as file:
                print(f"{whole * 1e3:.1f} ms a token, {(whole - passes) * 1e3:.1f} of them outside its pass", file=file)

    with patch.object(AnswerReport, "add", timed_add), patch.object(ModelRunner, "run", timed_pass):
        if way != "api":
            sys.exit(run(json.loads(options)))
        with kvtui.open_cache(**json.loads(options)) as chat:
            chat.ask(_QUESTION, on_text=print)


@main.default
def measure(dataset: str = "LICENSE", *, model: Model = DEFAULT_MODEL, context: str = "8k") -> None:
    """On one thread and without drafts, so that every way does the same work. The text's cache is kept."""
    options = {"model": model, "dataset": dataset, "context": context, "max_new_tokens": _TOKENS}
    options |= {"threads": 1, "draft": "off"}
    flags = [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", str(value))]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["KVTUI_HOME"], log = folder, Path(folder, "log")

        def command(way: str, given: object) -> list[str]:
            return [*_LAUNCH, str(log), way, json.dumps(given)]

        def report(way: str) -> None:
            print(f"{way}: {log.read_text().strip()}", flush=True)
            log.unlink()

        for way, given in (("pipe", flags), ("ask", ["ask", _QUESTION, "--keep", "0", *flags]), ("api", options)):
            asked = _QUESTION if way == "pipe" else ""
            subprocess.run(command(way, given), input=asked, text=True, capture_output=True, check=True)
            report(way)
        serving = command("serve", ["serve", "--port", "0", *flags])
        with subprocess.Popen(serving, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
            try:
                url = next(
                    found[1] for line in server.stdout or () if (found := re.search(r"Serving .* at (\S+)", line))
                )
                for way, fields in _REQUESTS.items():
                    body = {"messages": [{"role": "user", "content": _QUESTION}], "stream": True, "seed": 0} | fields
                    httpx.post(f"{url}/chat/completions", json=body, timeout=None, trust_env=False).raise_for_status()
                    report(way)
            finally:
                server.terminate()
        terminal = Terminal(folder, command=command("app", flags))
        terminal.seconds_until("Try asking")
        os.write(terminal.keys, _QUESTION.encode())
        terminal.pause(2)
        terminal.seconds_until("first token", b"\r")
        terminal.quit()
        report("The app, with the inspector")


def _as_installed(tree: Path, folder: Path) -> dict[str, str]:
    """The environment of a user of this tree, whose own files and bytecode lie in `folder`."""
    own = {"KVTUI_HOME": "home", "KVTUI_CACHE": "cache", "XDG_RUNTIME_DIR": "", "PYTHONPYCACHEPREFIX": "bytecode"}
    folder.mkdir(parents=True, exist_ok=True)
    unset = ("PYTHONDONTWRITEBYTECODE", "KVTUI_KEEP", "KVTUI_MODEL")
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    return environment | {name: str(folder / path) for name, path in own.items()} | {"PYTHONPATH": str(tree)}


@main.command
def ask(*others: Path, dataset: str = "niah", context: str = "8k", runs: int = 5, folder: Path | None = None) -> None:
    """Time `ask` from its launch to its first token, on a saved cache: with no engine running, and again at once.

    Parameters
    ----------
    others
        More checkouts of kvtui, which take turns with this one.
    folder
        Keep the caches here, for the next run.
    """
    kvtui = [sys.executable, "-P", "-m", "kvtui"]

    def seconds(environment: dict[str, str], question: str) -> float:
        command, started = (
            [*kvtui, "ask", question, "-d", dataset, "--context", context, "-g", "8"],
            time.perf_counter(),
        )
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, env=environment, **streams) as asking:  # type: ignore[call-overload]
            asking.stdout.read(1)
            waited, errors = time.perf_counter() - started, asking.communicate()[1]
        if asking.returncode:
            sys.exit(errors.decode())
        return waited

    def pair(environment: dict[str, str]) -> tuple[float, float]:
        try:
            return seconds(environment, "What is this text about?"), seconds(
                environment, "Which statement comes first?"
            )
        finally:
            subprocess.run([*kvtui, "stop"], env=environment, capture_output=True, check=False)  # older trees lack it

    with tempfile.TemporaryDirectory() as scratch:
        trees = {tree: _as_installed(tree, Path(folder or scratch, tree.name).absolute()) for tree in (ROOT, *others)}
        rounds = [[pair(environment) for environment in trees.values()] for _ in range(1 + runs)]
    for tree, pairs in zip(trees, zip(*rounds[1:], strict=True), strict=True):  # the first round prefills
        for which, times in zip(("first", "second"), zip(*pairs, strict=True), strict=True):
            print(f"{tree}, the {which} ask: {median(times):.2f} s ({min(times):.2f} to {max(times):.2f})")


@main.command
def first_run(
    tree: Path = ROOT, *, context: str | None = None, bytecode: Switch = False, folder: Path | None = None
) -> None:
    """Time the app from Enter on its first screen to its prompt, with no model, kernel or cache on the disk.

    Parameters
    ----------
    tree
        A checkout of kvtui.
    bytecode
        Use the bytecode that the installer compiled. Without this there is none, even of Python's own library.
    folder
        Keep the cache here, as `ask` does.
    """
    with tempfile.TemporaryDirectory() as scratch:
        environment = _as_installed(tree, Path(folder or scratch, tree.name).absolute())
        environment |= {"HF_HUB_CACHE": f"{scratch}/hub", "NUMBA_CACHE_DIR": f"{scratch}/numba"}
        if bytecode:
            environment |= {"PYTHONPYCACHEPREFIX": "", "PYTHONDONTWRITEBYTECODE": "1"}
        with patch.dict(os.environ, environment, clear=True):
            flags = ["--context", context] if context else []
            terminal = Terminal(environment["KVTUI_HOME"], command=[sys.executable, "-P", "-m", "kvtui", *flags])
        waits = {"the first screen": terminal.seconds_until("Start")}
        waits["Enter to the download"] = terminal.seconds_until("Downloading the model", b"\r")
        waits["to the prefill"] = terminal.seconds_until("Prefilling")
        waits["to the prompt"] = terminal.seconds_until("Try asking")
        terminal.quit()
    print(f"{tree}: {sum(list(waits.values())[1:]):.1f} s from Enter to the prompt")
    print(", ".join(f"{what} {seconds:.1f} s" for what, seconds in waits.items()))
