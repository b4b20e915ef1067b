"""Run `eval`, for the command line and the Python API. A length's rows share its prefill and its reference."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from kvtui.corpus.names import cache_root
from kvtui.errors import KvtuiError
from kvtui.eval import fidelity, tasks
from kvtui.eval.fidelity import Fidelity
from kvtui.eval.generated import DEFAULT_CONTEXT, GENERATED, generate_rows
from kvtui.eval.rows import DEFAULT_QUESTIONS, Row
from kvtui.eval.tasks import Answers, TaskScore
from kvtui.job import Job
from kvtui.kv.atomic import Draft
from kvtui.kv.faults import cannot_write
from kvtui.messages import Notice, Settings
from kvtui.session import status
from kvtui.session.plan import Plan, plan_text
from kvtui.session.session import Session
from kvtui.sweep import recipe
from kvtui.sweep.design import Evaluation, Grid
from kvtui.sweep.journal import Journal

_MARGIN = 16  # tokens; a text may be tokenised differently where it meets the template
_QUESTIONS_AT_ONCE = 8  # a kill loses at most so many answers


class _Context(NamedTuple):
    """The questions that share one prefill."""

    fingerprint: str
    length: int
    rows: list[Row]


def run_evaluation(session: Session, grid: Grid, what: Evaluation, job: Job) -> Iterator[Fidelity | TaskScore]:
    """Yield each length's rows as soon as it has them. What any length refuses is refused before the first prefill."""
    run = _Run(session, what, Journal(itertools.chain(*grid), what, job), job)
    if what.task:
        asked = [run.contexts(each[0]) for each in grid]
        for each, (plan, contexts) in zip(grid, asked, strict=True):
            yield from run.scores(each, plan, contexts)
    else:
        plans = [session.make_plan(each[0], job) for each in grid]
        for each, plan in zip(grid, plans, strict=True):
            yield from run.divergences(each, plan)
    run.journal.remove()


class _Run:
    def __init__(self, session: Session, what: Evaluation, journal: Journal, job: Job) -> None:
        self._session, self._what, self.journal, self._job = session, what, journal, job
        self._said = set[Notice]()

    def _warn(self, plan: Plan, settings: Settings) -> None:
        for notice in status.caveats(plan, settings):
            if notice not in self._said:
                self._said.add(notice)
                self._job.emit(notice)

    def _repeat(self, settings: Settings, plan: Plan, origin: dict[str, str]) -> dict[str, Any]:
        what = self._what
        given = {
            "tokens": what.tokens,
            "task": recipe.from_any_folder(str(what.task)) if what.rows else what.task,
            "questions": what.questions,
            "reference_model": what.reference_model and recipe.from_any_folder(what.reference_model),
        }
        options = recipe.options_of(settings, plan, not what.brings_contexts)
        options |= {name: value for name, value in given.items() if value is not None}
        flags, command = dict(options), None
        if what.prompts is not None:
            options["prompts"], flags["prompts"] = list(what.prompts), what.file and recipe.from_any_folder(what.file)
        if what.continuation is not None:
            options["continuation"] = fidelity.enough_text(what.continuation, what.tokens)
            flags["text"] = what.file and recipe.from_any_folder(what.file)
        if None not in flags.values():  # strings that were given in Python have no file to name
            command = recipe.command_line("eval", flags)
        return {"command": command, "options": options, **origin}

    def divergences(self, each: list[Settings], plan: Plan) -> list[Fidelity]:
        what, job = self._what, self._job
        self._warn(plan, each[0])
        other = None if what.reference_model is None else self._reference(each[0], plan, what.reference_model)
        inputs = plan.folder.name, other and other[1].folder.name, what.prompts and list(what.prompts)
        text = fidelity.enough_text(what.continuation or "", what.tokens)
        origin = recipe.origin(plan, recipe.digest([ascii((inputs, text)).encode()]))

        def once(key: object, kind: Any, work: Any) -> Any:
            return self.journal.once((origin, each[0].context, key), kind, work)

        def measure() -> list[Fidelity]:
            if other:
                other[0].load_plan(*other[1:], job)
            self._session.load(each[0], job, plan=plan)
            for settings in each:
                self._session.build_missing(settings, job)
            ours, reference = self._session.cache, other[0].cache if other else None
            return fidelity.evaluate(ours, each, job, what.tokens, what.prompts, what.continuation, reference, once)

        rows = zip(once("rows", list[Fidelity], measure), each, strict=True)
        return [replace(row, repeat=self._repeat(settings, plan, origin)) for row, settings in rows]

    def _reference(self, settings: Settings, plan: Plan, model: str) -> tuple[Session, Plan, Settings]:
        """The same tokens for the reference model. `--weights` applies only to the model under test."""
        trusted = settings.trusts(model)
        theirs = replace(settings, model=model, weights=None, retriever="full", trust_remote_code=trusted)
        config, ids = (other := Session()).config(theirs, self._job), plan.text.ids.tolist()
        ours, reference = ((each.text_config.vocab_size, each.template.decode(ids)) for each in (plan.config, config))
        if ours != reference:
            raise KvtuiError(
                f"{config.name} and {plan.config.name} have different vocabularies, so their tokens cannot be "
                "compared. Give --reference-model a checkpoint of the same model."
            )
        return other, plan_text(plan.text, plan.dataset, theirs, config), theirs

    def contexts(self, settings: Settings) -> tuple[Plan, list[_Context]]:
        """The task's questions at this length, and the plan of the last context."""
        what, task = self._what, str(self._what.task)
        if not what.brings_contexts:
            plan = self._session.make_plan(settings, self._job)
            return plan, [_Context(plan.folder.name, plan.length, tasks.task_rows(plan.text, task, what.questions))]
        self._session.config(settings, self._job)  # a fault of the model is no fault of a row
        by_text, contexts = dict[str, list[Row]](), []
        for row in self._generated(settings, task) if task in GENERATED else what.rows:
            by_text.setdefault(row.context, []).append(row)
        for rows in by_text.values():
            plan = self._whole_plan(settings, rows[0])
            contexts.append(_Context(plan.folder.name, plan.length, rows))
        return plan, contexts

    def _generated(self, settings: Settings, task: str) -> list[Row]:
        template, count = self._session.config(settings, self._job).template, self._what.questions or DEFAULT_QUESTIONS
        opening, rows = template.opening(settings.system, settings.thinking), list[Row]()
        budget = (settings.context or DEFAULT_CONTEXT) - len(opening) - _MARGIN
        for index in range(count):
            if len(rows) >= count:  # a context may bring several
                break
            self._job.progress("read", "Generating the rows", len(rows), count, "rows")
            rows += generate_rows(task, settings.seed or 0, index, budget, lambda text: len(template.encode(text)[0]))
        return rows[:count]

    def _whole_plan(self, settings: Settings, row: Row) -> Plan:
        with _on_disk(row, settings) as place:
            try:
                plan = self._session.make_plan(replace(settings, **place), self._job)
            except KvtuiError as error:
                raise KvtuiError(f"{row.where}: {error}") from error
        if plan.text.left_out:
            raise KvtuiError(
                f"{row.where} has more than {plan.length:,} tokens of context, and cutting it could lose the answer. "
                "Give a larger --context or a model with a longer window, or remove the row."
            )
        return plan

    def scores(self, each: list[Settings], plan: Plan, contexts: list[_Context]) -> list[TaskScore]:
        self._warn(plan, each[0])
        asked = [(one.fingerprint, [(row.question, row.expected) for row in one.rows]) for one in contexts]
        origin = recipe.origin(plan, recipe.digest([ascii(asked).encode()]))
        answers, done, total = [list[Answers]() for _ in each], 0, len(each) * sum(len(one.rows) for one in contexts)
        for context in contexts:
            with _on_disk(context.rows[0], each[0]) as place:
                here = replace(each[0], **place)
                load = cache(partial(self._session.load, here, self._job, plan=None if place else plan))
                starts = range(0, len(context.rows), _QUESTIONS_AT_ONCE)
                for index, start in itertools.product(range(len(each)), starts):
                    rows, settings = context.rows[start : start + _QUESTIONS_AT_ONCE], replace(each[index], **place)
                    key = origin, each[0].context, context.fingerprint, index, start
                    ask = partial(self._ask, load, settings, rows, done, total)
                    answers[index].append(self.journal.once(key, Answers, ask))
                    done += len(rows)
        length = round(sum(one.length * len(one.rows) for one in contexts) / sum(len(one.rows) for one in contexts))
        scores = [
            tasks.summarise(
                str(self._what.task),
                parts,
                retriever=settings.retriever,
                context_tokens=length,
                n_retrieved=recipe.n_of(settings),
                tolerance=recipe.tolerance_of(settings),
                model=plan.config.name,
                random_weights=plan.config.folder is None,
                device=str(plan.device),
                dtype=plan.identity.dtype,
                repeat=self._repeat(settings, plan, origin),
            )
            for settings, parts in zip(each, answers, strict=True)
        ]
        return tasks.with_differences(scores)

    def _ask(self, load: Callable[[], object], settings: Settings, rows: list[Row], done: int, total: int) -> Answers:
        load()  # only once, and not at all if the journal has every answer
        self._session.build_missing(settings, self._job)
        self._job.progress("score", "Asking the retrievers", done, total, "answers")
        return tasks.ask(self._session.cache, settings, rows, self._job)


@contextmanager
def _on_disk(row: Row, settings: Settings) -> Iterator[dict[str, str]]:
    """The settings that open a row's own context, if it has one. It lies with the caches, as /tmp may be RAM."""
    if not row.context:
        yield {}
        return
    try:
        draft = Draft(root := cache_root(settings.cache_dir))  # the next one removes what a kill leaves
        (text := draft.folder / "row.txt").write_bytes(row.context.encode())
    except OSError as error:
        raise cannot_write(root, error) from error
    with draft as folder:
        yield {"dataset": str(text), "cache_dir": str(folder / "cache")}
