"""Compare the memory estimate with the peak of a real run. Needs Linux.

Each model is loaded in a new process, which prefills a text and answers a question.
"""

import multiprocessing
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from benchmarks.common import (
    Length,
    process_status,
)
from kvtui.job import Job
from kvtui.messages import Event, Progress, Settings
from kvtui.model.loading.random_models import byte_tokenizer
from kvtui.model.loading.weights import footprint
from kvtui.session.estimate import estimate
from kvtui.session.plan import program_bytes
from kvtui.session.session import Session
from tests import tiny, tiny_gguf

_WIDER = {"hidden_size": 1024, "head_dim": 64, "num_attention_heads": 16, "num_key_value_heads": 4}
_WIDER |= {"intermediate_size": 4096, "shared_intermediate_size": 4096, "query_pre_attn_scalar": 64}
_WIDER |= {"mamba_n_heads": 32, "mamba_d_head": 64, "mamba_d_state": 128, "mamba_chunk_size": 256}
_WIDER |= {"linear_num_key_heads": 8, "linear_num_value_heads": 16}
_WIDER |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
_EXPERTS = {"num_experts": 32, "num_local_experts": 32, "intermediate_size": 512, "moe_intermediate_size": 512}


def widened(name: str, folder: Path) -> Path:
    """Save a family of `tests/tiny.py` with wider layers and more experts, as a Q8_0 file where GGUF has the family."""
    config = (tiny.SUPPORTED | tiny.WIDE_HEADS | tiny_gguf.CONFIGS)[name]()
    has_experts = getattr(config, "num_experts_per_tok", 0)
    sizes = _WIDER | (_EXPERTS if has_experts else {}) | ({"num_attention_heads": 32} if name == "phi4" else {})
    for field, size in sizes.items():
        is_per_layer = name.startswith("gemma4") and field in ("head_dim", "num_key_value_heads")
        if not is_per_layer and hasattr(config, field):
            setattr(config, field, size)
    config.initializer_range = 0.02
    model = AutoModelForCausalLM.from_config(config)
    if name in tiny_gguf.CONFIGS:
        return tiny_gguf.write_model(folder / f"{name}.gguf", model, tiny_gguf.Type.Q8_0)
    model.bfloat16().save_pretrained(path := folder / "model" / name)
    byte_tokenizer(config.vocab_size).save_pretrained(path)
    return path


@torch.inference_mode()
def measure(name: str, settings: Settings) -> None:
    session, marks = Session(), {}

    def note(event: Event) -> None:
        if isinstance(event, Progress) and event.label.startswith("Preparing"):
            marks.setdefault("loading", process_status("VmHWM"))

    plan = session.make_plan(settings, Job())
    expected, weights = (
        estimate(plan, settings, Job()),
        footprint(plan.config, plan.dtype, settings.weights, Job(), plan.backend.device).total,
    )
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak anew
    before, device_peak, job = process_status("VmRSS"), plan.backend.reset_peak(), Job(note)
    session.open(settings, job)
    session.ask("What is the code of the vault?", job)
    usage, peak = expected.device or expected.ram, device_peak() or process_status("VmHWM")
    sizes: dict[str, Any] = {
        "program": program_bytes(),
        "before": before,
        "weights": weights,
        "while loading": marks.get("loading", before) - before,
    }
    sizes |= {"estimate": usage.used, "peak": peak}
    figures = ", ".join(f"{label} {size / 1e6:,.0f}" for label, size in sizes.items())
    print(f"{Path(name).name}: {figures} MB ({usage.used / peak - 1:+.1%})", flush=True)


def main(*models: str, context: Length = 2048) -> None:
    """
    Parameters
    ----------
    models
        Such as model.gguf, Qwen/Qwen3-0.6B+int4, or a family of tests/tiny.py like qwen3.5-moe. Default: every family.
    """
    families = [*(name for name in tiny_gguf.CONFIGS if name not in ("smollm2", "llama3.2")), "ministral"]
    for name in models or families:
        with tempfile.TemporaryDirectory() as folder:
            model, _, weights = name.partition("+")
            model = str(widened(model, Path(folder))) if model in families else model
            options: dict[str, Any] = {"dataset": "niah", "context": context, "max_new_tokens": 4}
            settings = Settings(model=model, weights=weights or None, cache_dir=folder, **options)
            process = multiprocessing.get_context("spawn").Process(target=measure, args=(name, settings))
            process.start()
            process.join()
            if process.exitcode:
                sys.exit(f"The run of {name} ended with status {process.exitcode}.")
