"""Time a model under a limit on VRAM, and hold the estimate against the device's peak."""

import os
import subprocess
import tempfile
import time
from contextlib import closing

import numpy as np
import torch
from msgspec.structs import replace

from benchmarks.common import Model
from benchmarks.sessions import QUESTION
from kvtui.bench.clients import Workload, run_clients
from kvtui.job import Job
from kvtui.kv.manifest import SEGMENT_TOKENS
from kvtui.messages import Notice, Settings
from kvtui.session.estimate import estimate
from kvtui.session.fitting import summary
from kvtui.session.plan import Plan, plan_tokens
from kvtui.session.session import Session
from kvtui.units import format_bytes, parse_bytes, parse_tokens

_HOT = 50.0  # a temperature at which the tokens are as good as random


def _print_notice(event: object) -> None:
    """A plan that ran out of memory and shrank says so only in a notice."""
    if isinstance(event, Notice):
        print(f"  {event.text}", flush=True)


def _peak_bytes() -> int:
    """torch's peak reservation, and what the driver counts for this process beside torch's."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    used = dict(line.split(", ") for line in subprocess.check_output(query, text=True).splitlines())
    return torch.cuda.max_memory_reserved() + int(used[str(os.getpid())]) * 2**20 - torch.cuda.memory_reserved()


def _compare(session: Session, estimated: int) -> None:
    model, peak = session.cache.model, _peak_bytes()
    print(f"  weights: {', '.join(summary(model.weights, model.offload.placement))}")
    print(f"  estimate {estimated / 2**30:.2f} GiB, peak {peak / 2**30:.2f} GiB: {estimated / peak - 1:+.1%}")
    print(f"  between tensors: {format_bytes(model.backend.stranded_bytes())}")


def _estimated(plan: Plan, settings: Settings) -> int:
    device = estimate(plan, settings, Job()).device
    assert device is not None
    return device.used


def _time(session: Session, label: str, settings: Settings, workload: Workload) -> None:
    session.prepare(settings, Job(_print_notice))
    for each in (replace(settings, max_new_tokens=min(16, settings.max_new_tokens)), settings):
        session.conversation.reset()
        run = run_clients(session, QUESTION, each, workload, Job(_print_notice))
    hits = "" if run.expert_hit_rate is None else f", {run.expert_hit_rate:.1%} hits"
    crossed = run.bus_bytes or 0
    bus = f"{format_bytes(crossed)} a token over PCIe, or {format_bytes(crossed * run.tokens_per_s)}/s"
    print(f"  {label}: {run.tokens_per_s:.1f} tokens/s{hits}, {bus}", flush=True)


def _decode(session: Session, settings: Settings) -> None:
    offload, plain, drafted = (
        session.cache.model.offload,
        replace(settings, draft="off"),
        replace(settings, draft="mtp"),
    )
    _time(session, "random tokens", plain, Workload())
    _time(session, "random tokens, 3 MTP drafts, acceptance set to 2.5", drafted, Workload(accept=2.5))
    if offload.placement.expert_layers:
        even = offload.placement.cached_experts / session.cache.model.weights.experts
        for label, share in (("routing set to 80% hits", 0.8), ("routing set to chance", even)):
            offload.steer(share)
            _time(session, label, plain, Workload())


@torch.inference_mode()
def main(size: str, lengths: str, /, *, model: Model, prefill: bool = False, tokens: int = 128) -> None:
    """Run a Qwen3.5 model with an MTP head in SIZE of VRAM, such as 14GiB, on synthetic caches of these LENGTHS.

    Parameters
    ----------
    prefill
        First prefill random tokens, after a short prefill that compiles the kernels.
    tokens
        Of each timed answer.
    """
    with tempfile.TemporaryDirectory() as folder, closing(Session()) as session:
        base = Settings(
            model=model, device_memory=parse_bytes(size), cache_dir=folder, max_new_tokens=tokens, temperature=_HOT
        )
        config, job = session.config(base, Job()), Job(_print_notice)
        for length in map(parse_tokens, lengths.split(",")):
            if prefill:
                ids = np.random.default_rng(0).integers(config.text_config.vocab_size, size=length)
                plan = plan_tokens(ids, "random", base, config)
                estimated = _estimated(plan, base)
                session.load_plan(plan_tokens(ids[::-1][: 3 * SEGMENT_TOKENS], "warm", base, config), base, job)
                torch.cuda.reset_peak_memory_stats()
                session.open(base, job, plan=plan)
                seconds = session.cache.context.manifest.prefill_s
                print(f"{model} in {size}: a prefill of {length:,} tokens, {seconds:.1f} s")
                _compare(session, estimated)
            settings, started = replace(base, synthetic=True, context=length), time.perf_counter()
            estimated = _estimated(session.make_plan(settings, job), settings)
            session.load(settings, job)
            print(f"{model} in {size}: {length:,} synthetic tokens, loaded in {time.perf_counter() - started:.1f} s")
            torch.cuda.reset_peak_memory_stats()
            _decode(session, settings)
            _compare(session, estimated)
        print(f"  PCIe: {format_bytes(session.plan.backend.bus_bytes_per_s)}/s")
