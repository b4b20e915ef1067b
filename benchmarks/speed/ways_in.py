"""The CPU time of a token through each way in: a pipe, `ask`, the Python API, HTTP and the app."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import httpx
from cyclopts import App

from benchmarks.common import Model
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
