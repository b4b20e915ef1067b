"""Time llama.cpp with its own `llama-bench`, with flash attention off and on, and report the faster."""

import contextlib
import shutil
import subprocess
import tempfile
from pathlib import Path
from statistics import median

import msgspec
import psutil
import torch

from kvtui.bench.timing import Timing
from kvtui.engine.synthetic import QUESTION
from kvtui.errors import KvtuiError, UsageError
from kvtui.job import Job
from kvtui.messages import Settings
from kvtui.session.plan import Plan
from kvtui.units import printable

NAME, _PROGRAM = "llama.cpp", "llama-bench"
_SAMPLE_S = 0.5


class _Test(msgspec.Struct):
    """One line of llama-bench's output: a prompt or a generation, at one setting."""

    model_type: str
    backends: str
    flash_attn: bool | int
    n_gen: int
    samples_ns: list[int]
    samples_ts: list[float]


def find_program(gguf: Path) -> list[str]:
    """Return the start of llama-bench's command line. Call this before a prefill, so that a mistake fails early."""
    path = gguf.expanduser().absolute()
    if not path.is_file():
        raise KvtuiError(f"--gguf {gguf} is not a file. Convert the model with llama.cpp's convert_hf_to_gguf.py.")
    if "," in str(path):
        raise UsageError(f"{_PROGRAM} would read {path} as a list, because of its comma. Move or link the file.")
    if (program := shutil.which(_PROGRAM)) is None:
        raise KvtuiError(f"{_PROGRAM} is not on the PATH. Build it from llama.cpp with -DGGML_NATIVE=ON.")
    return [program, "-m", str(path)]


def time_llama_cpp(program: list[str], plan: Plan, settings: Settings, repeats: int, job: Job) -> Timing:
    """Time llama-bench, which fills its own cache with random tokens. Close the session first to free its memory."""
    on_cpu, question = not plan.backend.has_own_memory, plan.config.template.turn(QUESTION, first=True, thinking=False)
    options = {"-d": plan.length, "-p": len(question), "-n": settings.max_new_tokens, "-r": repeats}
    options |= {"-t": torch.get_num_threads(), "-ngl": 0 if on_cpu else 999}
    arguments = [str(word) for pair in options.items() for word in pair]
    tests, peak_ram = _run([*program, *arguments, "-fa", "0,1", "-o", "jsonl"], job)
    best = max((test for test in tests if test.n_gen), key=lambda test: median(test.samples_ts))
    prompt = next(test for test in tests if not test.n_gen and test.flash_attn == best.flash_attn)
    return Timing(
        retriever=NAME,
        context_tokens=plan.length,
        tokens_per_s=median(best.samples_ts),
        first_token_s=median(prompt.samples_ns) / 1e9,
        peak_device_bytes=0 if on_cpu else None,
        peak_ram_bytes=peak_ram,
        synthetic=True,
        random_weights=False,
        runs=best.samples_ts,
        new_tokens=best.n_gen,
        kernel=f"{best.model_type} on {best.backends}, flash attention {'on' if best.flash_attn else 'off'}",
        ran_as=NAME,
        model=Path(program[-1]).name,
        device="cpu" if on_cpu else best.backends,
        hardware=plan.backend.describe(),
        dtype=best.model_type.rpartition(" ")[2],
        weights=None,
    )


def _run(command: list[str], job: Job) -> tuple[list[_Test], int]:
    """Run llama-bench, and return its results and its peak RAM."""
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        process, peak_ram = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=errors), 0
        try:
            while process.poll() is None:
                job.progress("score", "Timing llama.cpp, which prefills twice")
                with contextlib.suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
                    peak_ram = max(peak_ram, process.memory_info().rss)
                    process.wait(_SAMPLE_S)
        finally:
            if process.poll() is None:
                process.kill()
                process.wait()
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            last = printable(errors.read().decode(errors="replace")).strip().rpartition("\n")[2]
            raise KvtuiError(f"{_PROGRAM} ended with status {process.returncode:d}: {last}")
        try:
            return msgspec.json.Decoder(_Test).decode_lines(output.read()), peak_ram
        except msgspec.DecodeError as error:
            raise KvtuiError(f"The output of {_PROGRAM} cannot be read: {error}. Use a newer llama.cpp.") from error
