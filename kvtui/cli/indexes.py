"""`--skip-prefill`: build or check indexes from a saved cache, without loading the model."""

from collections.abc import Sequence

from kvtui.cli.console import Reporter, headless, print_json
from kvtui.errors import KvtuiError
from kvtui.job import Job
from kvtui.kv.context import Context
from kvtui.messages import Event, IndexBuilt, Settings
from kvtui.retrieval.indexes.edge.index import ShardIndex
from kvtui.retrieval.registry import parse_spec
from kvtui.session.builds import build_index
from kvtui.session.estimate import saved_context
from kvtui.session.session import Session
from kvtui.session.texts import cached_plan


def _context(session: Session, settings: Settings, job: Job) -> Context:
    plan = session.make_plan(settings, job)
    if (context := saved_context(cached_plan(plan, job) or plan)) is None:
        raise KvtuiError(
            f"This model and text have no saved cache in {plan.folder}. "
            "Give the options that it was prefilled with, or prefill it first."
        )
    return context


def build_indexes(each: list[Settings], only: Sequence[str], as_json: bool) -> None:
    reporter = Reporter()

    def listen(event: Event) -> None:
        reporter(event)
        if isinstance(event, IndexBuilt) and as_json:
            print_json({"retriever": event.spec, "report": event.report})

    with headless(reporter, Job(listen)) as (session, job):
        context = _context(session, each[0], job)
        for settings in each:
            spec = parse_spec(settings.retriever)
            build_index(context, spec, settings, job, only)
            if spec.has_tailm:
                job.notice(f"tailM needs the model, so it is left to the first run of {spec}.")


def check_shards(settings: Settings, as_json: bool) -> None:
    spec = parse_spec(settings.retriever)._replace(tail=None)
    with headless(Reporter()) as (session, job):
        faults = ShardIndex(_context(session, settings, job), spec, settings).check(job)
    if as_json:
        print_json({"faults": faults})
    else:
        print("\n".join(f"{name}: {fault}" for name, fault in faults.items()) or "Every shard is whole.")
    if faults:
        raise KvtuiError(f"{len(faults)} shards are not usable. `-r {spec} --skip-prefill` builds just those again.")
