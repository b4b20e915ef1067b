"""The estimate against the peak of a real run: loading, a prefill and an answer, each model in a new process. Linux.

    python -m benchmarks.peak_memory model.gguf Qwen/Qwen3-0.6B+int4 qwen3.5-moe
    python -m benchmarks.peak_memory            # every family

A name of `tests/tiny.py` stands for that family with wider layers and more experts: a Q8_0 file where GGUF has it.
"""

import argparse
import multiprocessing
import tempfile
from pathlib import Path
from typing import Any

import torch

from kvtui.job import Job
from kvtui.messages import Event, Progress, Settings
from kvtui.model.loading.weights import footprint
from kvtui.session.estimate import estimate
from kvtui.session.plan import program_bytes
from kvtui.session.session import Session

_WIDER = {"hidden_size": 1024, "head_dim": 64, "num_attention_heads": 16, "num_key_value_heads": 4}
_WIDER |= {"intermediate_size": 4096, "shared_intermediate_size": 4096, "query_pre_attn_scalar": 64}
_WIDER |= {"mamba_n_heads": 32, "mamba_d_head": 64, "mamba_d_state": 128, "mamba_chunk_size": 256}
_WIDER |= {"linear_num_key_heads": 8, "linear_num_value_heads": 16}
_WIDER |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
_EXPERTS = {"num_experts": 32, "num_local_experts": 32, "intermediate_size": 512, "moe_intermediate_size": 512}


def widened(name: str, folder: Path) -> Path:
    from transformers import AutoModelForCausalLM

    from kvtui.model.loading.random_models import byte_tokenizer
    from tests import tiny, tiny_gguf

    config = (tiny.SUPPORTED | tiny.CPU_ONLY | tiny_gguf.CONFIGS)[name]()
    has_experts = getattr(config, "num_experts_per_tok", 0)
    sizes = _WIDER | (_EXPERTS if has_experts else {}) | ({"num_attention_heads": 32} if name == "phi4" else {})
    for field, size in sizes.items():
        is_per_layer = name == "gemma4" and field in ("head_dim", "num_key_value_heads")
        if not is_per_layer and hasattr(config, field):
            setattr(config, field, size)
    config.initializer_range = 0.02
    model = AutoModelForCausalLM.from_config(config)
    if name in tiny_gguf.CONFIGS:
        return tiny_gguf.write_model(folder / f"{name}.gguf", model, tiny_gguf.Type.Q8_0)
    model.bfloat16().save_pretrained(path := folder / "model" / name)
    byte_tokenizer(config.vocab_size).save_pretrained(path)
    return path


def _status(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


@torch.inference_mode()
def measure(name: str, settings: Settings) -> None:
    session, marks = Session(), {}

    def note(event: Event) -> None:
        if isinstance(event, Progress) and event.label.startswith("Preparing"):
            marks.setdefault("loading", _status("VmHWM"))

    plan = session.make_plan(settings, Job())
    expected, weights = (
        estimate(plan, settings, Job()),
        footprint(plan.config, plan.dtype, settings.weights, Job()).total,
    )
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak anew
    before, device_peak, job = _status("VmRSS"), plan.backend.reset_peak(), Job(note)
    session.open(settings, job)
    session.ask("What is the code of the vault?", job)
    usage, peak = expected.device or expected.ram, device_peak() or _status("VmHWM")
    sizes: dict[str, Any] = {
        "program": program_bytes(),
        "before": before,
        "weights": weights,
        "while loading": marks.get("loading", before) - before,
    }
    sizes |= {"estimate": usage.used, "peak": peak}
    figures = ", ".join(f"{label} {size / 1e6:,.0f}" for label, size in sizes.items())
    print(f"{Path(name).name}: {figures} MB ({usage.used / peak - 1:+.1%})", flush=True)


def main() -> None:
    from tests.tiny_gguf import CONFIGS

    families = [*(name for name in CONFIGS if name not in ("smollm2", "llama3.2")), "ministral", "gemma4"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=families)
    parser.add_argument("--context", type=int, default=2048)
    given = parser.parse_args()
    for name in given.models:
        with tempfile.TemporaryDirectory() as folder:
            model, _, weights = name.partition("+")
            model = str(widened(model, Path(folder))) if model in families else model
            options: dict[str, Any] = {"dataset": "niah", "context": given.context, "max_new_tokens": 4}
            settings = Settings(model=model, weights=weights or None, cache_dir=folder, **options)
            process = multiprocessing.get_context("spawn").Process(target=measure, args=(name, settings))
            process.start()
            process.join()


if __name__ == "__main__":
    main()
