"""`kvtui bench`: time the engine with its sampling and events, and stock transformers for comparison."""

import importlib
from statistics import median
from typing import Any

import psutil
from msgspec import Struct
from msgspec.structs import replace

from kvtui.bench.breakdown import Breakdown
from kvtui.bench.rows import count_rows
from kvtui.engine.synthetic import QUESTION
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
    first_token_s: float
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
    streamed_bytes: int = 0  # over all the timed runs
    rows_read: float | None = None  # under +tailq, as in `RowCounts`
    new_rows: float | None = None
    bus_bytes: int | None = None  # of rows that cross PCIe for a token; None where they are not counted
    traffic: Traffic | None = None
    paging: Paging | None = None
    breakdown: Breakdown | None = None  # on CUDA, only of `native` and `full`

    @property
    def made_up(self) -> str:
        """A suffix for the model's name, which says whether the cache or the weights are random."""
        return ", synthetic cache" * self.synthetic + ", random weights" * self.random_weights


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


def time_retriever(session: Session, settings: Settings, repeats: int, job: Job) -> Timing:
    """Time a retriever with no other in memory. Its peaks cover opening and answering, but not building tailM."""
    cache = session.cache
    session.build_missing(settings, job)
    cache.pool.clear(keep=settings)
    meter = _Meter(session.plan, job)
    session.prepare(settings, meter.job)
    retriever, answers = cache.pool.get(settings, job), []
    before = retriever.traffic()
    for repeat in range(repeats):
        job.progress("score", f"Timing {settings.retriever}", repeat, repeats, "runs")
        session.conversation.reset()
        answers.append(session.ask(QUESTION, meter.job, to_the_limit=True))
    details: dict[str, Any] = {}
    if before and (after := retriever.traffic()):
        traffic = after.since(before)
        details = {"streamed_bytes": traffic.streamed_bytes, "traffic": traffic, "paging": retriever.paging()}
    rates, first = [each.tokens_per_s or 0.0 for each in answers], [each.first_token_s or 0.0 for each in answers]
    kernel = cache.kernel_name(retriever)
    timing = meter.timing(
        settings.retriever, settings, rates, first, kernel=kernel, ran_as=str(retriever.spec), **details
    )
    job.progress("score", f"Profiling {settings.retriever}")
    sequence = session.conversation.sequence
    tokens = sequence.tokens[: sequence.computed]
    session.conversation.reset()
    profile = importlib.import_module(f"kvtui.bench.{cache.model.backend.name}_profile").profile
    step_s = 1 / max(timing.tokens_per_s, 1e-9)
    rows = count_rows(cache, retriever, tokens, answers[-1].new_tokens - 1, settings.tolerance, job)
    return replace(timing, **rows._asdict(), breakdown=profile(cache, retriever, tokens, step_s, job))


def time_transformers(plan: Plan, context: Context, settings: Settings, repeats: int, job: Job) -> Timing:
    """Time stock transformers on the same context. Close the session first, so that its model does not count."""
    meter = _Meter(plan, job)
    model = StockModel(plan.config, context, plan.backend, meter.job)
    prompt = plan.config.template.turn(QUESTION, first=True, thinking=False)
    model.generate(prompt[:2], _WARM_UP_TOKENS, meter.job)
    runs = [model.generate(prompt, settings.max_new_tokens, meter.job)[1] for _ in range(repeats)]
    rates = [(len(times) - 1) / (times[-1] - times[0]) for times in runs]
    return meter.timing(
        "transformers", settings, rates, [times[0] for times in runs], kernel="stock SDPA", ran_as="transformers"
    )
