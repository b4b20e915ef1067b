"""`kvtui bench`: time the engine with its sampling and events, and stock transformers for comparison."""

import importlib
from statistics import fmean, median
from typing import Any

import psutil
from msgspec import Struct
from msgspec.structs import replace

from kvtui.bench.breakdown import Breakdown
from kvtui.bench.clients import Workload, run_clients
from kvtui.bench.rows import count_rows
from kvtui.engine.synthetic import QUESTION
from kvtui.errors import UsageError
from kvtui.job import Job
from kvtui.kv.context import Context
from kvtui.messages import Event, Paging, Settings, Traffic
from kvtui.model.stock import StockModel
from kvtui.session.plan import Plan
from kvtui.session.session import Session

_WARM_UP_TOKENS = 2


class Timing(Struct, frozen=True):
    retriever: str
    context_tokens: int
    tokens_per_s: float  # the median of `runs`
    first_token_s: float | None
    peak_device_bytes: int | None  # torch's peak reservation, weights included; 0 on a CPU, None if not known
    peak_ram_bytes: int
    synthetic: bool
    random_weights: bool
    runs: list[float]
    new_tokens: int
    kernel: str
    ran_as: str
    model: str
    device: str
    hardware: str
    dtype: str
    weights: str | None
    clients: int = 1  # `tokens_per_s` is their sum
    draft: str = "off"  # as `--draft`
    accept: float | None = None  # the tokens a round that acceptance was set to; None where it is real
    round_s: float | None = None  # the mean time of a round, with its drafting and sampling
    tokens_per_round: float = 1.0  # for each client
    streamed_bytes: int = 0  # over all the timed runs
    rows_read: float | None = None  # as in `RowCounts`; None for a peer
    new_rows: float | None = None  # under +tailq
    bus_bytes: int | None = None  # of rows and weights that cross PCIe for a token; None where none are counted
    expert_hit_rate: float | None = None  # the share of the experts' reads that found them in VRAM, if some are in RAM
    expert_hits: float | None = None  # the share that routing was set to; None where it is real
    traffic: Traffic | None = None
    paging: Paging | None = None
    breakdown: Breakdown | None = None  # of one token alone, if any round was so. On CUDA, only of `native` and `full`
    n_retrieved: int | None = None
    tolerance: float | None = None
    repeat: dict[str, Any] | None = None

    @property
    def made_up(self) -> str:
        """A suffix for the model's name, which says what is random or set, and not real."""
        made_up = ", synthetic cache" * self.synthetic + ", random weights" * self.random_weights
        made_up += "" if self.expert_hits is None else f", routing set to {self.expert_hits:.0%} hits"
        return made_up if self.accept is None else f"{made_up}, acceptance set to {self.accept:g} tokens a round"


class _Meter:
    """Tracks peak VRAM and RAM from its creation. RAM is sampled at each event, and includes mapped files."""

    def __init__(self, plan: Plan, job: Job) -> None:
        self._plan, self._emit, self._process, self._peak_ram = plan, job.emit, psutil.Process(), 0
        self.job = Job(self._sample)
        self._peak_device = plan.backend.reset_peak()

    def _sample(self, event: Event) -> None:
        self._peak_ram = max(self._peak_ram, self._process.memory_info().rss)
        self._emit(event)

    def timing(self, name: str, settings: Settings, rates: list[float], first: list[float], **details: Any) -> Timing:
        plan = self._plan
        return Timing(
            retriever=name,
            context_tokens=plan.length,
            tokens_per_s=median(rates),
            first_token_s=median(first),
            peak_device_bytes=self._peak_device(),
            peak_ram_bytes=max(self._peak_ram, self._process.memory_info().rss),
            synthetic=settings.synthetic,
            random_weights=plan.config.folder is None,
            runs=rates,
            new_tokens=settings.max_new_tokens,
            model=plan.config.name,
            device=str(plan.device),
            hardware=plan.backend.describe(),
            dtype=plan.identity.dtype,
            weights=None if name == "transformers" else plan.identity.weights,
            **details,
        )


def time_retriever(session: Session, settings: Settings, workload: Workload, job: Job) -> Timing:
    """Time a retriever with no other in memory. Its peaks cover opening and answering, but not building tailM."""
    cache = session.cache
    session.build_missing(settings, job)
    cache.pool.clear(keep=settings)
    meter = _Meter(session.plan, job)
    session.prepare(settings, meter.job)
    retriever, answers = cache.pool.get(settings, job), []
    offload = cache.model.offload
    if workload.expert_hits is not None:
        if not offload.placement.expert_layers:
            raise UsageError("--expert-hits has no effect while no experts are in RAM. Lower --device-memory.")
        offload.steer(workload.expert_hits)
    if workload.clients > 1 or workload.expert_hits is not None:  # such a pass is captured on its first use
        run_clients(session, QUESTION, settings, workload, meter.job)
    before = retriever.traffic()
    for repeat in range(workload.repeats):
        job.progress("score", f"Timing {settings.retriever}", repeat, workload.repeats, "runs")
        session.conversation.reset()
        answers.append(run_clients(session, QUESTION, settings, workload, meter.job))
    rounds = [each for answer in answers for each in answer.rounds]
    details: dict[str, Any] = {
        "clients": workload.clients,
        "draft": settings.draft,
        "accept": workload.accept,
        "round_s": median(fmean(each.seconds for each in answer.rounds) for answer in answers),
        "tokens_per_round": fmean(each.tokens for each in rounds) / workload.clients,
    }
    if crossed := [each.bus_bytes for each in answers if each.bus_bytes is not None]:
        details["bus_bytes"] = round(fmean(crossed))
    if hit_rates := [each.expert_hit_rate for each in answers if each.expert_hit_rate is not None]:
        details |= {"expert_hit_rate": fmean(hit_rates), "expert_hits": workload.expert_hits}
    if before and (after := retriever.traffic()):
        traffic = after.since(before)
        details |= {"streamed_bytes": traffic.streamed_bytes, "traffic": traffic, "paging": retriever.paging()}
    rates, first = [each.tokens_per_s for each in answers], [each.first_token_s for each in answers]
    kernel = cache.kernel_name(retriever)
    timing = meter.timing(
        settings.retriever, settings, rates, first, kernel=kernel, ran_as=str(retriever.spec), **details
    )
    job.progress("score", f"Profiling {settings.retriever}")
    sequence = session.conversation.sequence
    tokens = sequence.tokens[:-1]
    session.conversation.reset()
    profile = importlib.import_module(f"kvtui.bench.{cache.model.backend.name}_profile").profile
    plain = [each.seconds for each in rounds if workload.clients == 1 and not each.drafts]
    rows = count_rows(cache, retriever, tokens, answers[-1].new_tokens - 1, settings.tolerance, job)
    # With weights in RAM a step waits for PCIe, which is none of the parts, and the plan leaves no VRAM for the trials.
    is_profiled = plain and not offload.placement.is_offloaded
    breakdown = profile(cache, retriever, tokens, median(plain), job) if is_profiled else None
    rows = rows._replace(rows_read=rows.rows_read or retriever.info.keys_read)
    return replace(timing, **rows._asdict(), breakdown=breakdown)


def time_transformers(plan: Plan, context: Context, settings: Settings, repeats: int, job: Job) -> Timing:
    """Time stock transformers on the same context. Close the session first, so that its model does not count."""
    meter = _Meter(plan, job)
    model = StockModel(plan.config, context, plan.backend, meter.job)
    prompt = plan.config.template.turn(QUESTION, first=True, thinking=False)
    model.generate(prompt[:2], _WARM_UP_TOKENS, meter.job)
    runs = [model.generate(prompt, settings.max_new_tokens, meter.job)[1] for _ in range(repeats)]
    rates = [(len(times) - 1) / (times[-1] - times[0]) for times in runs]
    details = {"kernel": "stock SDPA", "ran_as": "transformers", "round_s": 1 / median(rates)}
    return meter.timing("transformers", settings, rates, [times[0] for times in runs], **details)
