"""Time chats through HTTP, on servers that this command starts on loopback."""

import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import httpx
import psutil
import torch
from cyclopts import App
from msgspec.structs import replace

from benchmarks import peers
from benchmarks.chats import Messages, Prose
from benchmarks.common import (
    Length,
    Model,
    Switch,
)
from benchmarks.sessions import tokens_per_s
from kvtui.cli import run
from kvtui.job import Job
from kvtui.messages import DEFAULT_MODEL, Settings
from kvtui.session.session import Session
from kvtui.units import format_bytes

ANSWER_TOKENS = 64
main = App(name="server")


class Reply(NamedTuple):
    text: str
    first_token_s: float
    tokens_per_s: float
    usage: dict[str, Any]
    report: dict[str, Any]

    def __str__(self) -> str:
        tokens, parts = self.usage["prompt_tokens"], self.report.get("first_token_parts_s", {})
        new = tokens - self.usage["prompt_tokens_details"]["cached_tokens"]
        spent = ", ".join(f"{name} {seconds:.3f}" for name, seconds in parts.items())
        first = f"first token in {self.first_token_s:.3f} s" + f" ({spent})" * bool(spent)
        return f"{tokens:,} tokens, {new:,} new; {first}; {self.tokens_per_s:.1f} tokens/s"


def memory() -> str:
    """On CUDA, the peak VRAM since the last call. On a CPU, the RAM that no file backs."""
    if not torch.cuda.is_initialized():
        info = psutil.Process().memory_info()
        return f"{format_bytes(info.rss - getattr(info, 'shared', 0))} of RAM"
    allocated, reserved = map(format_bytes, (torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()))
    torch.cuda.reset_peak_memory_stats()
    return f"{allocated} allocated on the device, {reserved} reserved"


@main.command(show=False)
def serve(options: str) -> None:
    """Run `kvtui serve` with a JSON list of options, and print its memory on SIGUSR1."""
    signal.signal(signal.SIGUSR1, lambda *_: print(memory(), flush=True))
    sys.exit(run(["serve", "--port", "0", *json.loads(options)]))


class Server(NamedTuple):
    url: str
    process: psutil.Popen

    def memory(self) -> str:
        self.process.send_signal(signal.SIGUSR1)
        return str(self.process.stdout.readline().strip())

    def wait_until_idle(self) -> float:
        """Let the server finish its background work, as it would while a person reads. Returns the seconds waited."""
        began = time.perf_counter()
        while self.process.cpu_percent(0.2) > 10 and time.perf_counter() - began < 20:
            pass
        return time.perf_counter() - began - 0.2


@contextmanager
def server(folder: str, *options: str) -> Iterator[Server]:
    """Start kvtui's server, and wait until its model is loaded."""
    command = [
        sys.executable,
        "-m",
        "benchmarks",
        "speed",
        "server",
        "serve",
        json.dumps(["--cache-dir", folder, *options]),
    ]
    with (
        tempfile.NamedTemporaryFile("w") as log,
        psutil.Popen(command, stderr=log, stdout=subprocess.PIPE, text=True) as process,
    ):
        try:
            while "Serving " not in (said := Path(log.name).read_text()):
                if process.poll() is not None:
                    sys.exit(said)
                time.sleep(0.05)
            yield Server(said.split()[-1], process)
        except Exception:
            print(Path(log.name).read_text(), file=sys.stderr)
            raise
        finally:
            process.terminate()


def ask(url: str, messages: Messages, tokens: int) -> Reply:
    body = {"messages": messages, "max_tokens": tokens, "stream": True, "stream_options": {"include_usage": True}}
    times, text, usage, report = [], "", {}, {}
    with httpx.Client(timeout=None, trust_env=False, verify=False) as client:  # no TLS, so it need load no certificates
        began = time.perf_counter()
        with client.stream("POST", f"{url}/chat/completions", json=body | {"temperature": 0}) as reply:
            reply.raise_for_status()
            for line in (line for line in reply.iter_lines() if line.startswith("data: {")):
                if "error" in (chunk := json.loads(line.removeprefix("data: "))):
                    raise RuntimeError(chunk["error"]["message"])
                usage, report = chunk.get("usage") or usage, chunk.get("kvtui") or report
                for choice in chunk["choices"]:
                    if (piece := choice["delta"].get("content")) or choice["finish_reason"]:
                        times.append(time.perf_counter())
                        text += piece or ""
    speed = (usage["completion_tokens"] - 1) / max(times[-1] - times[0], 1e-9)
    return Reply(text, times[0] - began, speed, usage, report)


def go_on(served: Server, chat: Messages, message: dict[str, str], tokens: int = ANSWER_TOKENS) -> Reply:
    reply = ask(served.url, [*chat, message], tokens)
    # The text of random tokens does not encode to the same tokens, so a fixed reply stands in for it.
    chat += [message, {"role": "assistant", "content": "Yes." if reply.report.get("random_weights") else reply.text}]
    print(f"{reply}; then busy for {served.wait_until_idle():.1f} s", flush=True)
    return reply


@torch.inference_mode()
def open_engine(settings: Settings) -> Session:
    """Open the engine in this process, to time it as `kvtui bench` does."""
    session = Session()
    session.open(settings, Job())
    return session


engine_speed = torch.inference_mode()(tokens_per_s)


def summary(replies: list[Reply], engine_speeds: list[float]) -> None:
    waits, speed = [each.first_token_s for each in replies], median(each.tokens_per_s for each in replies)
    print(f"First token: median {median(waits):.3f} s, worst {max(waits):.3f} s. {speed:.1f} tokens/s through HTTP.")
    if engine_speeds:
        print(f"That is {speed / median(engine_speeds):.1%} of the engine's own {median(engine_speeds):.1f}.")
        print(f"It ran as {replies[-1].report['ran_as']}: {replies[-1].report['kernel']}.", flush=True)


@main.command
def turns(
    length: Length,
    new: int,
    *,
    model: Model = DEFAULT_MODEL,
    count: int = 6,
    restart: Switch = False,
    cache_dir: str | None = None,
) -> None:
    """Follow-ups of NEW tokens in a chat that passes LENGTH at its second or third. `bench` alternates with them.

    With --cache-dir, a second run finds the first prompt stored.
    """
    chat, starts = Messages(), random.sample(range(50_000), count + 1)
    with tempfile.TemporaryDirectory(dir=".") as folder, ThreadPoolExecutor(1) as other:
        settings = Settings(model=model, synthetic=True, context=length, cache_dir=folder, max_new_tokens=ANSWER_TOKENS)
        reading, opening = other.submit(Prose, model), other.submit(open_engine, settings)
        with server(cache_dir or folder, "-m", model) as served:
            prose, replies, speeds = reading.result(), [], []
            go_on(served, chat, prose.message(0, length - 2 * (new + ANSWER_TOKENS)))
            engine = opening.result()
            for start in starts[1:]:
                replies.append(go_on(served, chat, prose.message(start, new)))
                speeds.append(other.submit(engine_speed, engine).result())
            summary(replies, speeds)
        if restart:
            with server(cache_dir or folder, "-m", model) as served:
                print("After a restart:", end=" ")
                go_on(served, chat, prose.message(starts[0], new))


@main.command
def llama_server(length: Length, new: int, *, model: str, count: int = 6, flash: str = "off") -> None:
    """The same follow-ups from llama.cpp's `llama-server`, which must be on the PATH. The model is a GGUF file."""
    chat, prose = Messages(), Prose(model)
    with peers.llama_server("llama-server", model, length + 2048 + count * new, flash) as (url, process):
        served = Server(f"{url}/v1", process)
        go_on(served, chat, prose.message(0, length - 2 * (new + ANSWER_TOKENS)))
        summary([go_on(served, chat, prose.message(at, new)) for at in random.sample(range(50_000), count)], [])


@main.command
def grown(length: Length, *, model: Model = DEFAULT_MODEL) -> None:
    """A chat that grows from 200 tokens to LENGTH, beside the same text prefilled at once: speed and memory."""
    chat, told = Messages(), 0
    with tempfile.TemporaryDirectory(dir=".") as folder, ThreadPoolExecutor(1) as other:
        reading = other.submit(Prose, model)
        with server(folder, "-m", model) as served:
            prose = reading.result()
            for stop in (200, length // 16, length // 4, length * 3 // 4, length):
                go_on(served, chat, prose.message(told, stop - told), 8)
                told = stop
            (text := Path(folder, "chat.txt")).write_text("\n".join(message["content"] for message in chat[::2]))
            settings = Settings(model=model, dataset=str(text), context=length, cache_dir=f"{folder}/own")
            engine, replies, speeds = open_engine(replace(settings, max_new_tokens=ANSWER_TOKENS)), [], []
            for turn in range(4):
                if turn == 1:  # the peaks so far are the prefills'
                    served.memory(), memory()
                replies.append(go_on(served, chat, prose.message(100 * turn, 80)))
                speeds.append(engine_speed(engine))
            summary(replies, speeds)
            print(f"Grown: {served.memory()}. Prefilled at once: {memory()}.")
