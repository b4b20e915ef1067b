"""Run `bench`: time each retriever and peer at each length."""

import itertools
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from kvtui.bench import llama_cpp
from kvtui.bench.clients import Workload
from kvtui.bench.timing import Timing, time_retriever, time_transformers
from kvtui.errors import KvtuiError
from kvtui.job import Job
from kvtui.messages import Settings
from kvtui.session import status
from kvtui.session.plan import Plan
from kvtui.session.session import Session
from kvtui.sweep import recipe
from kvtui.sweep.design import Grid
from kvtui.sweep.journal import Journal


def run_timings(
    session: Session,
    grid: Grid,
    transformers: bool,
    gguf: Path | None,
    llama_arguments: Sequence[str],
    workload: Workload,
    job: Job,
) -> Iterator[Timing]:
    """Each length's first settings open its cache, and are the peers'. The others are timed."""
    workload.check(grid[0][0])
    program = llama_cpp.find_program(gguf, grid[0][0], workload, llama_arguments) if gguf else []
    stamps = [Path(name).stat().st_mtime_ns for name in program[:3:2]]  # of the program and its model
    journal = Journal(itertools.chain(*grid), (transformers, program, stamps, workload), job)

    def once(settings: Settings, plan: Plan, work: Callable[[], Timing], **more: Any) -> Timing:
        options = recipe.options_of(settings, plan) | asdict(workload) | more
        repeat = {"command": recipe.command_line("bench", options), **recipe.origin(plan, plan.folder.name)}
        own = {"n_retrieved": recipe.n_of(settings), "tolerance": recipe.tolerance_of(settings), "repeat": repeat}
        return replace(journal.once(repeat, Timing, work), **own)

    def load(base: Settings, plan: Plan) -> None:
        if not (session.is_open and session.plan is plan):
            session.load(base, job, plan=plan)

    def ours(base: Settings, plan: Plan, settings: Settings) -> Timing:
        load(base, plan)
        return time_retriever(session, settings, workload, job)

    def stock(base: Settings, plan: Plan) -> Timing:
        load(base, plan)
        context = session.cache.context
        session.close()
        return time_transformers(plan, context, base, workload.repeats, job)

    def llama(base: Settings, plan: Plan) -> Timing:
        session.close()
        return llama_cpp.time_llama_cpp(program, plan, base, workload, job)

    try:
        for base, *each in grid:
            plan = session.make_plan(base, job)
            for notice in status.caveats(plan, base) if each or transformers else ():
                job.emit(notice)
            for settings in each:
                yield once(settings, plan, partial(ours, base, plan, settings))
            if transformers:
                yield once(base, plan, partial(stock, base, plan), retriever="transformers")
            if program:
                peer = {"gguf": program[2], "llama_args": shlex.join(llama_arguments) or None}
                yield once(base, plan, partial(llama, base, plan), retriever=llama_cpp.NAME, **peer)
    except KvtuiError:
        journal.remove()  # a sweep that always fails at its end would otherwise never be timed anew
        raise
    journal.remove()
