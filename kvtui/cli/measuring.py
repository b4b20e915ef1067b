"""`eval` and `bench`: build what the retrievers need, measure them, and print tables or JSON lines."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from msgspec.structs import replace
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvtui.bench import llama_cpp, plot
from kvtui.bench.breakdown import PARTS, Breakdown
from kvtui.bench.clients import Workload
from kvtui.bench.timing import Timing, time_retriever, time_transformers
from kvtui.cli import row_tasks
from kvtui.cli.console import Reporter, headless, print_json
from kvtui.corpus.files import read_text
from kvtui.engine.loaded_context import LoadedContext
from kvtui.errors import KvtuiError
from kvtui.eval import tasks
from kvtui.eval.fidelity import Fidelity, evaluate
from kvtui.eval.questions import read_questions
from kvtui.eval.rows import read_rows
from kvtui.eval.tasks import TaskScore
from kvtui.job import Job
from kvtui.messages import Settings, within_rounding
from kvtui.session import status
from kvtui.session.plan import plan_text
from kvtui.session.session import Session
from kvtui.units import NOT_MEASURED, format_bytes, printable

_KL_ROWS = {
    "mean": "mean", "stderr": "± standard error", "max": "max", "p999": "99.9%", "p99": "99%", "p95": "95%",
    "p90": "90%", "median": "median", "p10": "10%", "p5": "5%", "p1": "1%", "p01": "0.1%", "min": "min",
}  # fmt: skip
_UNWRAPPED, _PLOT_WIDTH = 400, 100


def _load(session: Session, settings: Settings, job: Job) -> None:
    session.load(settings, job)
    for notice in status.caveats(session.plan, settings):
        job.emit(notice)


def _print(results: Sequence[Any], as_json: bool, show: Callable[[Any], None]) -> None:
    for result in results if as_json else ():
        print_json(result)
    if results and not as_json:
        show(results)


def run_eval(
    each: list[Settings],
    as_json: bool,
    tokens: int | None,
    prompts: str | None,
    text: str | None,
    reference_model: str | None = None,
) -> None:
    questions = None if prompts is None else read_questions(prompts)  # read before a prefill that may take minutes
    continuation = None if text is None else read_text(Path(text).expanduser())
    with headless(Reporter()) as (session, job):
        reference = None if reference_model is None else _reference_cache(session, each[0], reference_model, job)
        _load(session, each[0], job)
        for settings in each:
            session.build_missing(settings, job)
        results = evaluate(session.cache, each, job, tokens, questions, continuation, reference)
    _print(results, as_json, show_fidelity)


def _reference_cache(session: Session, settings: Settings, model: str, job: Job) -> LoadedContext:
    """Prefill the same tokens with the reference model. `--weights` applies only to the model under test."""
    theirs = replace(settings, model=model, weights=None, retriever="full", trust_remote_code=settings.trusts(model))
    other = Session()
    config, plan = other.config(theirs, job), session.make_plan(settings, job)
    ids = plan.text.ids.tolist()
    ours, reference = ((each.text_config.vocab_size, each.template.decode(ids)) for each in (plan.config, config))
    if ours != reference:
        raise KvtuiError(
            f"{config.name} and {plan.config.name} have different vocabularies, so their tokens cannot be compared. "
            "Give --reference-model a checkpoint of the same model."
        )
    other.load_plan(plan_text(plan.text, plan.dataset, theirs, config), theirs, job)
    return other.cache


def run_task(each: list[Settings], as_json: bool, task: str, limit: int | None) -> None:
    with headless(Reporter()) as (session, job):
        questions = tasks.task_questions(session.make_plan(each[0], job).text, task, limit)
        _load(session, each[0], job)
        results = []
        for settings in each:
            session.build_missing(settings, job)
            results.append(tasks.run_task(session.cache, settings, task, questions, job))
    _print(tasks.with_differences(results), as_json, show_needles if task == "needles" else show_squad)


def run_rows(each: list[Settings], as_json: bool, task: str, limit: int | None) -> None:
    """Run a task whose rows bring their own contexts: a file's, or generated ones."""
    rows = read_rows(task, limit) if task.endswith(".jsonl") else None
    with headless(Reporter()) as (session, job):
        rows = rows or row_tasks.generate_rows(session, each[0], task, limit, job)
        results = row_tasks.score_rows(session, each, task, rows, job)
    _print(tasks.with_differences(results), as_json, show_rows)


def run_bench(
    by_length: list[list[Settings]],
    transformers: bool,
    gguf: Path | None,
    image: Path | None,
    as_json: bool,
    workload: Workload,
    llama_arguments: Sequence[str] = (),
) -> None:
    """`by_length` has a list for each context length: the settings that open its cache, then each retriever's."""
    workload.check(by_length[0][0])
    program, results = gguf and llama_cpp.find_program(gguf, by_length[0][0], workload, llama_arguments), []
    try:
        with headless(Reporter()) as (session, job):
            for base, *each in by_length:
                if each or transformers:
                    _load(session, base, job)
                    plan = session.plan
                else:
                    plan = session.make_plan(base, job)
                for settings in each:
                    results.append(time_retriever(session, settings, workload, job))
                if transformers:
                    context = session.cache.context
                    session.close()
                    results.append(time_transformers(plan, context, base, workload.repeats, job))
                if program:
                    session.close()
                    results.append(llama_cpp.time_llama_cpp(program, plan, base, workload, job))
    finally:  # print what was measured, even if a later retriever does not fit
        _print(results, as_json, show_timings)
        if image and results:
            plot.save_image(results, image)


def _console() -> Console:
    console = Console(markup=False, emoji=False, highlight=False)
    return console if console.is_terminal else Console(markup=False, emoji=False, highlight=False, width=_UNWRAPPED)


def _table(title: str, header: Iterable[str], rows: Iterable[Iterable[str | Text]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, name in enumerate(header):
        table.add_column(name, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    _console().print(Text(printable(title), "bold"), table)


def _name(result: Any) -> str:
    return str(result.retriever if result.ran_as == result.retriever else f"{result.retriever} (by {result.ran_as})")


def _format_kl(value: float) -> str:
    return f"{value:.6f}" if value >= 1e-5 or value == 0 else f"{value:.1e}"


def _optional(value: float | None, spec: str) -> str:
    return NOT_MEASURED if value is None else format(value, spec)


def show_fidelity(results: list[Fidelity]) -> None:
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
    sizes = f"{first.context_tokens:,} tokens of context, {first.scored_tokens:,} scored against {first.reference}"
    sizes += f" of {first.reference_model}" * (first.reference_model != first.model)
    _table(f"{first.model} on {first.device} in {first.dtype}: {sizes}", ["", *map(_name, results)], rows)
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


def show_needles(results: list[TaskScore]) -> None:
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
    rows.append(["points", "", *(f"{result.score:.1f}" for result in results)])
    _table(f"Needles in {results[0].context_tokens:,} tokens", ["needle", "depth", *map(_name, results)], rows)
    _show_differences(results)


def show_rows(results: list[TaskScore]) -> None:
    first = results[0]
    title = f"{first.task}: {first.questions} rows, with a mean of {first.context_tokens:,} tokens of context"
    _table(title, ["retriever", "points"], ([_name(each), f"{each.score:.1f}"] for each in results))
    _show_differences(results)


def _show_differences(results: list[TaskScore]) -> None:
    rows = [
        [
            _name(each),
            f"{gap.mean:+.1f}",
            "{:+.1f} to {:+.1f}".format(*gap.interval) if gap.interval else "no spread",
            *map(str, (gap.better, gap.worse, each.questions - gap.better - gap.worse)),
        ]
        for each in results
        if (gap := each.versus_full)
    ]
    if rows:
        header = ["retriever", "points", "95% interval", "better", "worse", "same"]
        _table("Difference from full, question by question", header, rows)


def show_squad(results: list[TaskScore]) -> None:
    title = f"SQuAD: {results[0].questions} questions about {results[0].context_tokens:,} tokens"
    _table(
        title,
        ["retriever", "exact match", "F1"],
        ([_name(each), f"{each.exact_match:.1f}", f"{each.f1:.1f}"] for each in results),
    )
    _show_differences(results)


def show_timings(results: list[Timing]) -> None:
    lengths = dict.fromkeys(each.context_tokens for each in results)
    for length in lengths:
        _show_length([each for each in results if each.context_tokens == length])
    if len(lengths) > 1:
        console = _console()
        console.print(plot.as_text(results, min(console.width, _PLOT_WIDTH)))


def _show_length(results: list[Timing]) -> None:
    first = results[0]
    rows = (
        [
            _name(each),
            f"{each.tokens_per_s:.2f}",
            f"{min(each.runs):.2f} to {max(each.runs):.2f}",
            NOT_MEASURED if each.round_s is None else f"{each.round_s * 1e3:.1f} ms",
            f"{each.tokens_per_round:.2f}" + " (set)" * (each.accept is not None)
            if each.draft != "off"
            else "no drafts",
            NOT_MEASURED if each.first_token_s is None else f"{each.first_token_s:.2f} s",
            format_bytes(each.peak_device_bytes or None),
            format_bytes(each.peak_ram_bytes),
            format_bytes(each.streamed_bytes),
            each.kernel,
        ]
        for each in results
    )
    header = [
        "retriever",
        "tokens/s",
        "range",
        "round",
        "tokens a round",
        "first token",
        "device",
        "RAM",
        "streamed",
        "kernel",
    ]
    title = f"{first.model} in {first.dtype}, {first.context_tokens:,} tokens{first.made_up}; {first.hardware}"
    _table(title + f"; {first.clients} clients in all" * (first.clients > 1), header, rows)
    if searched := [each for each in results if each.rows_read is not None or each.bus_bytes]:
        header = ["retriever", "rows a head", "new rows a KV head", "bytes over PCIe", "expert hits"]
        counts = (
            [
                _name(each),
                _optional(each.rows_read, ".0f"),
                _optional(each.new_rows, ".0f"),
                format_bytes(each.bus_bytes),
                _optional(each.expert_hit_rate, ".1%"),
            ]
            for each in searched
        )
        _table("For each token", header, counts)
    if steps := {_name(each): each.breakdown for each in results if each.breakdown}:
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
