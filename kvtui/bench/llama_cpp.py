"""Time llama.cpp with its own programs, which fill their own cache with random tokens.

`llama-bench` times one client, and `llama-batched-bench` several. Only `llama-server` drafts, so it runs where
acceptance is set.
"""

import contextlib
import os
import random
import secrets
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean, median
from typing import IO, NamedTuple, TypeVar

import httpx
import msgspec
import psutil
import torch

from kvtui.bench.clients import Workload
from kvtui.bench.timing import Timing
from kvtui.engine.synthetic import QUESTION
from kvtui.errors import KvtuiError, UsageError
from kvtui.job import Job
from kvtui.messages import Settings
from kvtui.session.plan import Plan
from kvtui.units import printable

NAME = "llama.cpp"
_SAMPLE_S = 0.1
_GPU_BATCH = 2048  # tokens of a prefill at once. Its default of 512 leaves a large GPU half idle
T = TypeVar("T")


class _Test(msgspec.Struct):
    """One line of llama-bench's output: a prompt or a generation, at one setting."""

    model_type: str
    backends: str
    flash_attn: bool | int
    n_gen: int
    samples_ns: list[int]
    samples_ts: list[float]


class _Batched(msgspec.Struct):
    """One line of llama-batched-bench's output."""

    speed_tg: float


class _Timings(msgspec.Struct):
    predicted_n: int
    predicted_ms: float
    draft_n_accepted: int = 0


class _Completion(msgspec.Struct):
    timings: _Timings


class _Measured(NamedTuple):
    rates: list[float]
    kernel: str
    tokens_per_round: float = 1.0
    first_token_s: float | None = None
    dtype: str = ""


def find_program(gguf: Path, settings: Settings, workload: Workload, arguments: Sequence[str] = ()) -> list[str]:
    """Return the program, its model and the user's flags. Call this before a prefill, so that a mistake fails early."""
    path = gguf.expanduser().absolute()
    name = "llama-server" if workload.accept else "llama-batched-bench" if workload.clients > 1 else "llama-bench"
    if not path.is_file():
        raise KvtuiError(f"--gguf {gguf} is not a file. Convert the model with llama.cpp's convert_hf_to_gguf.py.")
    if "," in str(path):
        raise UsageError(f"{name} would read {path} as a list, because of its comma. Move or link the file.")
    if workload.accept and settings.draft == "lookup":
        raise UsageError("llama.cpp drafts in every round only with MTP. With --accept and --gguf, use --draft mtp.")
    if (program := shutil.which(name)) is None:
        raise KvtuiError(f"{name} is not on the PATH. Build it from llama.cpp with -DGGML_NATIVE=ON.")
    return [program, "-m", str(path), *arguments]


def time_llama_cpp(program: list[str], plan: Plan, settings: Settings, workload: Workload, job: Job) -> Timing:
    """Close the session first, to free its memory."""
    on_cpu = not plan.backend.has_own_memory
    options = {"-t": torch.get_num_threads()} | ({"-ngl": 0} if on_cpu else {"-ngl": 999, "-ub": _GPU_BATCH})
    measure = _with_server if workload.accept else _with_batched_bench if workload.clients > 1 else _with_bench
    runner = _Runner(program, options, plan, job)
    found = measure(runner, plan, settings, workload)
    return Timing(
        retriever=NAME,
        context_tokens=plan.length,
        tokens_per_s=median(found.rates),
        first_token_s=found.first_token_s,
        peak_device_bytes=runner.peak_device,
        peak_ram_bytes=runner.peak_ram,
        synthetic=True,
        random_weights=False,
        runs=found.rates,
        new_tokens=settings.max_new_tokens,
        kernel=" ".join([found.kernel, *program[3:]]),
        ran_as=NAME,
        model=Path(program[2]).name,
        device=str(plan.device),
        hardware=plan.backend.describe(),
        dtype=found.dtype,
        weights=None,
        clients=workload.clients,
        draft="mtp" if workload.accept else "off",
        accept=workload.accept,
        round_s=workload.clients * found.tokens_per_round / median(found.rates),
        tokens_per_round=found.tokens_per_round,
    )


class _Runner:
    """Runs one of llama.cpp's programs, and watches the memory that it takes."""

    def __init__(self, program: list[str], options: dict[str, int], plan: Plan, job: Job) -> None:
        self._program, self._options, self._backend, self._job = program, options, plan.backend, job
        self.name, self.peak_ram, self.peak_device = Path(program[0]).name, 0, 0
        self._free_before = self._free_device()

    def _free_device(self) -> int:
        return torch.cuda.mem_get_info(self._backend.device)[0] if self._backend.has_own_memory else 0

    @contextlib.contextmanager
    def started(self, options: dict[str, object], *switches: str, **environment: str) -> Iterator[IO[bytes]]:
        """Gives the program's output. The program is ended afterwards."""
        words = [str(word) for pair in (self._options | options).items() for word in pair]
        command = [*self._program[:3], *words, *switches, *self._program[3:]]
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as self._errors:
            self._process = psutil.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=self._errors, env=os.environ | environment
            )
            try:
                yield output
            finally:
                if self._process.poll() is None:
                    self._process.kill()
                    self._process.wait()

    def wait(self, is_done: Callable[[], bool] | None = None) -> None:
        """Until `is_done`, or without it, until the program has ended well."""
        while (status := self._process.poll()) is None:
            if is_done and is_done():
                return
            self._job.progress("score", "Timing llama.cpp, which prefills for itself")
            self.peak_device = max(self.peak_device, self._free_before - self._free_device())
            with contextlib.suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
                self.peak_ram = max(self.peak_ram, self._process.memory_info().rss)
                self._process.wait(_SAMPLE_S)
        if status or is_done:
            self._errors.seek(0)
            last = printable(self._errors.read().decode(errors="replace")).strip().rpartition("\n")[2]
            raise KvtuiError(f"{self.name} ended with status {status:d}: {last}")

    def lines(self, kind: type[T], options: dict[str, object], *switches: str) -> list[T]:
        """Run the program to its end, and read the JSON lines among what it prints."""
        with self.started(options, *switches) as output:
            self.wait()
            output.seek(0)
            found = [self.decoded(line, kind) for line in output if line.startswith(b"{")]
        if not found:
            raise KvtuiError(f"{self.name} printed no results. Use a newer llama.cpp.")
        return found

    def decoded(self, data: bytes, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(data, type=kind)
        except msgspec.DecodeError as error:
            raise KvtuiError(f"The output of {self.name} cannot be read: {error}. Use a newer llama.cpp.") from error


def _with_bench(runner: _Runner, plan: Plan, settings: Settings, workload: Workload) -> _Measured:
    """On a CPU either kind of attention can be the faster, so both are timed."""
    question = plan.config.template.turn(QUESTION, first=True, thinking=False)
    options: dict[str, object] = {"-d": plan.length, "-p": len(question), "-n": settings.max_new_tokens}
    options |= {"-r": workload.repeats, "-fa": "1" if plan.backend.has_own_memory else "0,1", "-o": "jsonl"}
    tests = runner.lines(_Test, options)
    best = max((test for test in tests if test.n_gen), key=lambda test: median(test.samples_ts))
    prompt = next(test for test in tests if not test.n_gen and test.flash_attn == best.flash_attn)
    kernel = f"{best.model_type} on {best.backends}, flash attention {'on' if best.flash_attn else 'off'}"
    return _Measured(best.samples_ts, kernel, 1.0, median(prompt.samples_ns) / 1e9, best.model_type.rpartition(" ")[2])


def _shared_cache(plan: Plan, settings: Settings, workload: Workload) -> dict[str, object]:
    """With `-kvu`, the clients share one copy of the prompt's K and V."""
    return {"-c": plan.length + workload.clients * (settings.max_new_tokens + 32), "-fa": "on"}


def _with_batched_bench(runner: _Runner, plan: Plan, settings: Settings, workload: Workload) -> _Measured:
    """It prefills again for each repeat, and does not sample."""
    options = _shared_cache(plan, settings, workload) | {"-npp": plan.length, "-ntg": settings.max_new_tokens}
    options |= {"-npl": ",".join([str(workload.clients)] * workload.repeats), "--output-format": "jsonl"}
    return _Measured([each.speed_tg for each in runner.lines(_Batched, options, "-kvu", "-pps")], runner.name)


def _with_server(runner: _Runner, plan: Plan, settings: Settings, workload: Workload) -> _Measured:
    """The server listens on a free port of loopback, and only to a key that is made for this run."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host, port = probe.getsockname()
    key, drafts, vocabulary = secrets.token_hex(), workload.drafts(settings), plan.config.text_config.vocab_size
    options = _shared_cache(plan, settings, workload) | {"--host": host, "--port": port, "-np": workload.clients}
    options |= {"--spec-type": "draft-mtp", "--spec-draft-n-max": drafts, "--spec-synth-len": workload.accept}
    prompt = random.Random(0).choices(range(vocabulary // 4, vocabulary // 2), k=plan.length)  # no special tokens
    body = {"prompt": prompt, "n_predict": settings.max_new_tokens, "n_cmpl": workload.clients, "ignore_eos": True}
    body |= {"temperature": settings.temperature, "response_fields": ["timings"]}
    headers, runs = {"Authorization": f"Bearer {key}"}, list[list[_Timings]]()
    with (
        httpx.Client(base_url=f"http://{host}:{port}", headers=headers, timeout=None, trust_env=False) as client,
        ThreadPoolExecutor(1) as thread,
        runner.started(options, "-kvu", "--offline", LLAMA_API_KEY=key),
    ):
        runner.wait(lambda: is_ready(client))
        for _ in range(workload.repeats):
            runner.wait((reply := thread.submit(client.post, "/completion", json=body)).done)
            if reply.exception() or reply.result().is_error:
                why = str(reply.exception() or reply.result().text)
                raise KvtuiError(f"{runner.name} did not answer: {printable(why)[:300]}")
            content = reply.result().content
            listed = content if workload.clients > 1 else b"[%b]" % content
            runs.append([each.timings for each in runner.decoded(listed, list[_Completion])])
    # Its clock starts at the first token, as kvtui's does.
    rates = [sum(1e3 * (each.predicted_n - 1) / each.predicted_ms for each in run) for run in runs]
    lengths = ((each.predicted_n - 1) / (each.predicted_n - 1 - each.draft_n_accepted) for run in runs for each in run)
    return _Measured(rates, f"{runner.name}, {drafts} MTP drafts", fmean(lengths))


def is_ready(client: httpx.Client) -> bool:
    try:
        return client.get("/health").is_success
    except httpx.TransportError:
        return False
