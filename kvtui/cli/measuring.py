"""`eval` and `bench` on the command line: their rows as JSON lines, tables and plots."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvtui.bench.breakdown import PARTS, Breakdown
from kvtui.bench.clients import Workload
from kvtui.bench.timing import Timing
from kvtui.cli.console import Reporter, headless, print_json
from kvtui.eval.fidelity import Fidelity
from kvtui.eval.tasks import TaskScore
from kvtui.job import Job
from kvtui.messages import within_rounding
from kvtui.session.session import Session
from kvtui.sweep import plot
from kvtui.sweep.design import Evaluation, Grid
from kvtui.sweep.evaluation import run_evaluation
from kvtui.sweep.speed import run_timings
from kvtui.units import NOT_MEASURED, counted, format_bytes, printable

_KL_ROWS = {
    "mean": "mean", "stderr": "± standard error", "max": "max", "p999": "99.9%", "p99": "99%", "p95": "95%",
    "p90": "90%", "median": "median", "p10": "10%", "p5": "5%", "p1": "1%", "p01": "0.1%", "min": "min",
}  # fmt: skip
_UNWRAPPED, _PLOT_WIDTH = 400, 100


def run_eval(grid: Grid, what: Evaluation, as_json: bool, image: Path | None = None) -> None:
    show = show_task if what.task else show_fidelity
    _run(lambda session, job: run_evaluation(session, grid, what, job), show, as_json, image)


def run_bench(
    grid: Grid,
    transformers: bool,
    gguf: Path | None,
    llama_arguments: Sequence[str],
    workload: Workload,
    as_json: bool,
    image: Path | None,
) -> None:
    def measure(session: Session, job: Job) -> Iterator[Timing]:
        return run_timings(session, grid, transformers, gguf, llama_arguments, workload, job)

    _run(measure, show_timings, as_json, image, always_draws=len(grid) > 1)


def _run(
    measure: Callable[[Session, Job], Iterator[Any]],
    show: Callable[[list[Any]], None],
    as_json: bool,
    image: Path | None,
    always_draws: bool = False,
) -> None:
    results, reporter = [], Reporter()
    try:
        with headless(reporter) as (session, job):
            for result in measure(session, job):
                results.append(result)
                if as_json:
                    reporter.clear()
                    print_json(result)
    except KeyboardInterrupt:
        image = None  # the same command will go on, and must find the file's name free
        raise
    finally:  # show what was measured, even if a later row fails
        for rows in () if as_json else plot.by_length(results):
            show(rows)
        if results and (image or (always_draws and not as_json)):
            chart, console = plot.chart_of(results), _console(stderr=as_json)
            if console.is_terminal or not as_json:
                console.print(plot.as_text(chart, min(console.width, _PLOT_WIDTH)), soft_wrap=True)
            if image:
                plot.save_image(chart, image)


def _console(stderr: bool = False) -> Console:
    console = Console(markup=False, emoji=False, highlight=False, stderr=stderr)
    if not console.is_terminal:
        console.width = _UNWRAPPED
    return console


def _table(title: str, header: Iterable[str], rows: Iterable[Iterable[str | Text]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 0, 0, 1))
    for index, name in enumerate(header):
        table.add_column(name, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    _console().print(Text(printable(title), "bold"), table)


def _format_kl(value: float) -> str:
    return f"{value:.6f}" if value >= 1e-5 or value == 0 else f"{value:.1e}"


def _optional(value: float | None, spec: str) -> str:
    return NOT_MEASURED if value is None else format(value, spec)


def _is_sweep(results: Sequence[Any]) -> bool:
    return len({each.retriever for each in results}) < len(results)


def show_fidelity(results: list[Fidelity]) -> None:
    first = results[0]
    sizes = f"{first.context_tokens:,} tokens of context, {first.scored_tokens:,} scored against {first.reference}"
    sizes += f" of {first.reference_model}" * (first.reference_model != first.model)
    title = f"{first.model} on {first.device} in {first.dtype}: {sizes}"
    if not _is_sweep(results):
        _show_percentiles(title, results)
        return
    rows = (
        [
            name,
            f"{each.rows_read:,.0f}",
            _format_kl(each.kl["mean"]),
            _format_kl(each.kl["stderr"]),
            f"{each.same_top:.1%}",
            _optional(each.recall, ".2f"),
        ]
        for name, each in zip(plot.names(results), results, strict=True)
    )
    header = ["retriever", "rows", "mean KL", "± s.e.", "same top", "recall"]
    _table(f"{title}; noise floor {_format_kl(first.noise_floor)}", header, rows)


def _show_percentiles(title: str, results: list[Fidelity]) -> None:
    first = results[0]
    others: dict[str, Callable[[Fidelity], str]] = {
        "same top token": lambda each: f"{each.same_top:.2%}",
        "perplexity ratio": lambda each: f"{each.ppl_ratio:.4f}",
        "RMS Δp": lambda each: f"{each.rms_delta_p:.3%}",
        f"recall@{first.n_retrieved}": lambda each: NOT_MEASURED if each.recall is None else f"{each.recall:.3f}",
        "attention error": lambda each: f"{each.attention_error:.2%}",
        "estimated error": lambda each: _optional(each.estimated_error, ".2%"),
        "rows read": lambda each: f"{each.rows_read:,.0f}",
        "tolerance": lambda each: _optional(each.tolerance, "g"),
        "streamed": lambda each: format_bytes(each.streamed_bytes),
    }
    rows = [[f"KL {label}", *(_format_kl(each.kl[name]) for each in results)] for name, label in _KL_ROWS.items()]
    floor = first.noise_floor
    verdicts = (f"{'within' if within_rounding(each.kl['mean'], floor) else 'above'} rounding" for each in results)
    rows.insert(2, [f"noise floor {_format_kl(floor)}", *verdicts])
    rows += [[label, *map(cell, results)] for label, cell in others.items()]
    _table(title, ["", *plot.names(results)], rows)
    console = _console()
    for each in results:
        worst = [token for token in each.worst if token.kl > 1e-9]
        if worst:
            console.print(Text(f"Worst tokens of {each.retriever}", "bold"))
        for token in worst:
            before, text, after = (
                printable(part).replace("\n", "⏎") for part in (token.before, token.token, token.after)
            )
            console.print(
                Text.assemble(f"  {_format_kl(token.kl)}  …{before}", (f"«{text or 'end'}»", "reverse"), after)
            )


def _needle_cell(share: float) -> Text:
    return Text("found", "green") if share == 1 else Text(f"{share:.0%}", "yellow") if share else Text("missed", "red")


def _show_needles(results: list[TaskScore]) -> None:
    cells = sorted(
        {(each.kind, each.depth or 0.0) for each in results[0].answers}, key=lambda cell: (len(cell[0]), cell)
    )
    rows: list[list[str | Text]] = []
    for kind, depth in cells:
        scores = (
            [each.score for each in result.answers if (each.kind, each.depth or 0.0) == (kind, depth)]
            for result in results
        )
        rows.append([kind, f"{depth:.0%}", *(_needle_cell(fmean(each)) for each in scores)])
    _table(f"Needles in {results[0].context_tokens:,} tokens", ["needle", "depth", *plot.names(results)], rows)


def show_task(results: list[TaskScore]) -> None:
    first, named = results[0], list(zip(plot.names(results), results, strict=True))
    if first.task == "needles" and not _is_sweep(results):
        _show_needles(results)
    is_squad = first.exact_match is not None
    points = (
        [name, f"{each.rows_read:,.0f}", f"{each.score:.1f}", _optional(each.stderr, ".1f")]
        + [_optional(each.exact_match, ".1f")] * is_squad
        for name, each in named
    )
    header = ["retriever", "rows", "F1" if is_squad else "points", "± s.e."] + ["exact match"] * is_squad
    _table(
        f"{first.task}: {counted(first.questions, 'question')} about {first.context_tokens:,} tokens", header, points
    )
    rows = [
        [
            name,
            f"{gap.mean:+.1f}",
            "{:+.1f} to {:+.1f}".format(*gap.interval) if gap.interval else "no spread",
            *map(str, (gap.better, gap.worse, each.questions - gap.better - gap.worse)),
        ]
        for name, each in named
        if (gap := each.versus_full)
    ]
    if rows:
        header = ["retriever", "points", "95% interval", "better", "worse", "same"]
        _table("Difference from full, question by question", header, rows)


def show_timings(results: list[Timing]) -> None:
    first, named = results[0], list(zip(plot.names(results), results, strict=True))
    columns: dict[str, Callable[[Timing], str | None]] = {
        "tokens/s": lambda each: f"{each.tokens_per_s:.2f}",
        "range": lambda each: f"{min(each.runs):.2f} to {max(each.runs):.2f}",
        "round": lambda each: None if each.round_s is None else f"{each.round_s * 1e3:.1f} ms",
        "tokens a round": lambda each: (
            None if each.draft == "off" else f"{each.tokens_per_round:.2f}" + " (set)" * (each.accept is not None)
        ),
        "first token": lambda each: None if each.first_token_s is None else f"{each.first_token_s:.2f} s",
        "device": lambda each: format_bytes(each.peak_device_bytes) if each.peak_device_bytes else None,
        "RAM": lambda each: format_bytes(each.peak_ram_bytes),
        "streamed": lambda each: format_bytes(each.streamed_bytes) if each.streamed_bytes else None,
    }
    columns = {label: cell for label, cell in columns.items() if any(map(cell, results))}  # so that it fits 80 columns
    rows = ([name, *(cell(each) or NOT_MEASURED for cell in columns.values())] for name, each in named)
    title = f"{first.model} in {first.dtype}, {first.context_tokens:,} tokens{first.made_up}; {first.hardware}"
    _table(title + f"; {first.clients} clients in all" * (first.clients > 1), ["retriever", *columns], rows)
    kernels = dict.fromkeys(f"{each.retriever}: {each.kernel}" for each in results)
    _console().print(printable("\n".join(kernels)), end="\n\n")
    if searched := [(name, each) for name, each in named if each.tolerance or each.bus_bytes]:
        header = ["retriever", "rows a head", "new rows a KV head", "bytes over PCIe", "expert hits"]
        counts = (
            [
                name,
                _optional(each.rows_read, ".0f"),
                _optional(each.new_rows, ".0f"),
                format_bytes(each.bus_bytes),
                _optional(each.expert_hit_rate, ".1%"),
            ]
            for name, each in searched
        )
        _table("For each token", header, counts)
    if steps := {name: each.breakdown for name, each in named if each.breakdown}:
        _show_steps(steps)


def _show_steps(steps: dict[str, Breakdown]) -> None:
    def cell(seconds: float | None) -> str:
        return NOT_MEASURED if seconds is None else f"{seconds * 1e3:.1f}"

    parts = [part for part in PARTS if any(part in each.seconds for each in steps.values())]
    rows = (
        [name, *(cell(each.seconds.get(part)) for part in parts), cell(each.floor_s)] for name, each in steps.items()
    )
    bandwidth = format_bytes(next(iter(steps.values())).memory_bytes_per_s)
    _table(f"One step in ms, and its floor at {bandwidth}/s", ["retriever", *parts, "floor"], rows)
