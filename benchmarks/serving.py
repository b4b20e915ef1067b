"""The server's figures, through HTTP, on servers that this starts on loopback. `--help` lists the commands."""

import json
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from typing import Any, NamedTuple

import cyclopts
import httpx
import psutil
from msgspec.structs import replace

from kvtui.cli import run
from kvtui.job import Job
from kvtui.messages import Settings
from kvtui.units import format_bytes, parse_tokens

Messages = list[dict[str, str]]
PROSE = "\n".join(topics.values())
MODEL, ANSWER_TOKENS, CLIENTS, SOAK_LIMIT = Settings().model, 64, 8, "40M"
QUESTION = "\n\nExplain at length, with examples, what this means."
app = cyclopts.App()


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
    """On CUDA the peaks since the last call; on a CPU, the RAM that is no file's."""
    import torch

    if not torch.cuda.is_initialized():
        info = psutil.Process().memory_info()
        return f"{format_bytes(info.rss - getattr(info, 'shared', 0))} of RAM"
    allocated, reserved = map(format_bytes, (torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()))
    torch.cuda.reset_peak_memory_stats()
    return f"{allocated} allocated on the device, {reserved} reserved"


@app.command(show=False)
def serve(options: str) -> None:
    signal.signal(signal.SIGUSR1, lambda *_: print(memory(), flush=True))
    sys.exit(run(["serve", "--port", "0", *json.loads(options)]))


class Server(NamedTuple):
    url: str
    process: psutil.Popen

    def memory(self) -> str:
        self.process.send_signal(signal.SIGUSR1)
        return str(self.process.stdout.readline().strip())

    def wait_until_idle(self) -> float:
        """As a person reads the answer. Gives the seconds."""
        began = time.perf_counter()
        while self.process.cpu_percent(0.2) > 10 and time.perf_counter() - began < 20:
            pass
        return time.perf_counter() - began - 0.2


@contextmanager
def server(folder: str, *options: str) -> Iterator[Server]:
    """Once /health answers."""
    command = [sys.executable, __file__, "serve", json.dumps(["--cache-dir", folder, *options])]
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


def ask(url: str, messages: Messages, tokens: int, hang_up_after: int | None = None, **fields: Any) -> Reply | None:
    body = {"messages": messages, "max_tokens": tokens, "stream": True, "stream_options": {"include_usage": True}}
    times, text, usage, report = [], "", {}, {}
    with httpx.Client(timeout=None, trust_env=False, verify=False) as client:  # no TLS, so it need load no certificates
        began = time.perf_counter()
        with client.stream("POST", f"{url}/chat/completions", json=body | fields) as reply:
            reply.raise_for_status()
            for count, line in enumerate(line for line in reply.iter_lines() if line.startswith("data: {")):
                if count == hang_up_after:
                    return None
                if "error" in (chunk := json.loads(line.removeprefix("data: "))):
                    raise RuntimeError(chunk["error"]["message"])
                usage, report = chunk.get("usage") or usage, chunk.get("kvtui") or report
                for choice in chunk["choices"]:
                    if (piece := choice["delta"].get("content")) or choice["finish_reason"]:
                        times.append(time.perf_counter())
                        text += piece or ""
    speed = (usage["completion_tokens"] - 1) / max(times[-1] - times[0], 1e-9)
    return Reply(text, times[0] - began, speed, usage, report)


def user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


class Prose:
    """Python's own documentation, cut by the model's tokenizer."""

    def __init__(self, model: str) -> None:
        from kvtui.session.session import Session

        self.template = Session().config(Settings(model=model), Job()).template
        self._ids = self.template.encode(PROSE)[0]

    def cut(self, start: int, tokens: int) -> str:
        return self.template.decode([self._ids[at % len(self._ids)] for at in range(start, start + tokens)])

    def message(self, start: int, tokens: int) -> dict[str, str]:
        return user(self.cut(start, tokens - len(self.template.encode(QUESTION)[0])) + QUESTION)


def go_on(served: Server, chat: Messages, message: dict[str, str], tokens: int = ANSWER_TOKENS) -> Reply:
    reply = ask(served.url, [*chat, message], tokens, temperature=0)
    assert reply is not None
    # Random tokens do not come back from their text, so the chat parts there, as one does without its reasoning.
    chat += [message, {"role": "assistant", "content": "Yes." if reply.report.get("random_weights") else reply.text}]
    print(f"{reply}; then busy for {served.wait_until_idle():.1f} s", flush=True)
    return reply


class Engine:
    """The engine in this process, as `kvtui bench` times it."""

    def __init__(self, settings: Settings) -> None:
        import torch

        from kvtui.session.session import Session

        self._session = Session()
        with torch.inference_mode():
            self._session.open(settings, Job())

    def tokens_per_s(self) -> float:
        import torch

        with torch.inference_mode():
            self._session.conversation.reset()
            return self._session.ask(QUESTION, Job(), to_the_limit=True).tokens_per_s or 0.0


def summary(replies: list[Reply], engine_speeds: list[float]) -> None:
    waits, speed = [each.first_token_s for each in replies], median(each.tokens_per_s for each in replies)
    print(f"First token: median {median(waits):.3f} s, worst {max(waits):.3f} s. {speed:.1f} tokens/s through HTTP.")
    if engine_speeds:
        print(f"That is {speed / median(engine_speeds):.1%} of the engine's own {median(engine_speeds):.1f}.")
        print(f"It ran as {replies[-1].report['ran_as']}: {replies[-1].report['kernel']}.", flush=True)


@app.command
def turns(
    context: str, new: int, *, model: str = MODEL, count: int = 6, restart: bool = False, cache_dir: str | None = None
) -> None:
    """Follow-ups of NEW tokens in a chat that passes CONTEXT at its second or third. `bench` alternates with them.

    With --cache-dir, a second run finds the first prompt stored.
    """
    length, chat, starts = parse_tokens(context), Messages(), random.sample(range(50_000), count + 1)
    with tempfile.TemporaryDirectory(dir=".") as folder, ThreadPoolExecutor(1) as other:
        settings = Settings(model=model, synthetic=True, context=length, cache_dir=folder, max_new_tokens=ANSWER_TOKENS)
        reading, opening = other.submit(Prose, model), other.submit(Engine, settings)
        with server(cache_dir or folder, "-m", model) as served:
            prose, replies, speeds = reading.result(), [], []
            go_on(served, chat, prose.message(0, length - 2 * (new + ANSWER_TOKENS)))
            engine = opening.result()
            for start in starts[1:]:
                replies.append(go_on(served, chat, prose.message(start, new)))
                speeds.append(other.submit(engine.tokens_per_s).result())
            summary(replies, speeds)
        if restart:
            with server(cache_dir or folder, "-m", model) as served:
                print("After a restart:", end=" ")
                go_on(served, chat, prose.message(starts[0], new))


@app.command
def llama_server(context: str, new: int, *, model: str, count: int = 6, flash: str = "off") -> None:
    """The same follow-ups from llama.cpp's `llama-server`, which must be on the PATH. The model is a GGUF file."""
    length, chat, prose = parse_tokens(context), Messages(), Prose(model)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    sizes = "-c", str(length + 2048 + count * new), "-t", str(psutil.cpu_count(logical=False)), "-np", "1"
    command = ["llama-server", "-m", model, "--host", "127.0.0.1", "--port", str(port), "-fa", flash, *sizes]
    with psutil.Popen(command, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as process:
        try:
            served = Server(f"http://127.0.0.1:{port}/v1", process)
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    if httpx.get(f"{served.url}/health", trust_env=False).is_success:
                        break
                time.sleep(0.2)
            go_on(served, chat, prose.message(0, length - 2 * (new + ANSWER_TOKENS)))
            summary([go_on(served, chat, prose.message(at, new)) for at in random.sample(range(50_000), count)], [])
        finally:
            process.terminate()


@app.command
def grown(context: str, *, model: str = MODEL) -> None:
    """A chat that grows from 200 tokens to CONTEXT, beside the same text prefilled at once: speed and memory."""
    length, chat, told = parse_tokens(context), Messages(), 0
    with tempfile.TemporaryDirectory(dir=".") as folder, ThreadPoolExecutor(1) as other:
        reading = other.submit(Prose, model)
        with server(folder, "-m", model) as served:
            prose = reading.result()
            for stop in (200, length // 16, length // 4, length * 3 // 4, length):
                go_on(served, chat, prose.message(told, stop - told), 8)
                told = stop
            (text := Path(folder, "chat.txt")).write_text("\n".join(message["content"] for message in chat[::2]))
            settings = Settings(model=model, dataset=str(text), context=length, cache_dir=f"{folder}/own")
            engine, replies, speeds = Engine(replace(settings, max_new_tokens=ANSWER_TOKENS)), [], []
            for turn in range(4):
                if turn == 1:  # the peaks so far are the prefills'
                    served.memory(), memory()
                replies.append(go_on(served, chat, prose.message(100 * turn, 80)))
                speeds.append(engine.tokens_per_s())
            summary(replies, speeds)
            print(f"Grown: {served.memory()}. Prefilled at once: {memory()}.")


@app.command
def soak(model: str, requests: int) -> None:
    """8 clients with hang-ups, in float32 under `full`. Each answer is compared with a fresh server's."""
    from kvtui.kv.prompts import FOLDER

    options, answered = ("-m", model, "--dtype", "float32", "-r", "full"), list[tuple[Messages, int, str]]()

    def client(url: str, seed: int) -> None:
        draw, chat = random.Random(seed), Messages()
        for _ in range(requests // CLIENTS):
            kept = draw.choice([0, max(0, len(chat) - 2), len(chat), len(chat)]) if len(chat) < 10 else 0
            start = draw.choice([0, 5000, draw.randrange(100_000)])
            asked = [*chat[:kept], user(PROSE[start : start + draw.choice([20, 20, 200, 700])])]
            tokens, hang_up = draw.randint(1, 8), draw.choice([None, None, None, 0, 1])
            if reply := ask(url, asked, tokens, hang_up):
                answered.append((asked, tokens, reply.text))
                chat = [*asked, {"role": "assistant", "content": reply.text}]

    with tempfile.TemporaryDirectory(dir=".") as folder:
        with (
            server(folder, *options, "--cache-limit", SOAK_LIMIT) as (url, process),
            ThreadPoolExecutor(CLIENTS) as pool,
        ):
            running, ram = [pool.submit(client, url, seed) for seed in range(CLIENTS)], []
            while not all(each.done() for each in running):
                ram.append(process.memory_info().rss)
                time.sleep(0.2)
            for each in running:
                each.result()
        disk = sum(path.stat().st_size for path in Path(folder, FOLDER).glob("*/*.safetensors"))
        shutil.rmtree(Path(folder, FOLDER))
        with server(folder, *options, "--cache-limit", "1") as (url, _):  # it stores nothing
            fresh = [ask(url, asked, tokens) for asked, tokens, _ in answered]
    same = sum(reply is not None and reply.text == text for reply, (_, _, text) in zip(fresh, answered, strict=True))
    halves = " and ".join(format_bytes(max(half)) for half in (ram[: len(ram) // 2], ram[len(ram) // 2 :]))
    print(f"{same} of {len(answered)} finished answers are a fresh server's. Peak RAM in each half: {halves}.")
    print(f"Disk: {format_bytes(disk)}, with --cache-limit {SOAK_LIMIT}.")


if __name__ == "__main__":
    app()
