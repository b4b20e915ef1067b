"""Tasks with a context for each row: prefill it once, ask every retriever, and delete its cache."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from kvtui.corpus.names import cache_root
from kvtui.errors import KvtuiError
from kvtui.eval.generated import DEFAULT_CONTEXT, generate_row
from kvtui.eval.rows import Row
from kvtui.eval.tasks import DEFAULT_QUESTIONS, Graded, TaskScore, ask
from kvtui.job import Job
from kvtui.messages import Settings, Traffic
from kvtui.session import status
from kvtui.session.session import Session

_MARGIN = 16  # tokens; a text may be tokenised differently where it meets the template


def generate_rows(session: Session, settings: Settings, task: str, limit: int | None, job: Job) -> list[Row]:
    template, rows, count = session.config(settings, job).template, [], limit or DEFAULT_QUESTIONS
    budget = (settings.context or DEFAULT_CONTEXT) - len(template.opening(settings.system, settings.thinking)) - _MARGIN
    for index in range(count):
        job.progress("read", "Generating the rows", index, count, "rows")
        rows.append(generate_row(task, settings.seed or 0, index, budget, lambda text: len(template.encode(text)[0])))
    return rows


@contextmanager
def _on_disk(row: Row, settings: Settings) -> Iterator[dict[str, str]]:
    """The settings that open this row. Its folder lies with the caches, because /tmp may be held in RAM."""
    (root := cache_root(settings.cache_dir)).mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix="task-", dir=root) as folder:
        (text := Path(folder, "row.txt")).write_bytes(row.context.encode())
        yield {"dataset": str(text), "cache_dir": str(Path(folder, "cache"))}


def _require_whole(session: Session, settings: Settings, row: Row, job: Job) -> None:
    with _on_disk(row, settings) as place:
        try:
            plan = session.make_plan(replace(settings, **place), job)
        except KvtuiError as error:
            raise KvtuiError(f"{row.where}: {error}") from error
    if plan.text.left_out:
        raise KvtuiError(
            f"{row.where} has more than {plan.length:,} tokens of context, and cutting it could lose the answer. "
            "Give a larger --context or a model with a longer window, or remove the row."
        )


def score_rows(session: Session, each: list[Settings], task: str, rows: list[Row], job: Job) -> list[TaskScore]:
    session.config(each[0], job)  # a fault of the model is no fault of a row
    for row in rows:
        _require_whole(session, each[0], row, job)
    graded: list[list[Graded]] = [[] for _ in each]
    streamed, ran_as, lengths = [0] * len(each), [dict[str, None]() for _ in each], []
    for done, row in enumerate(rows):
        with _on_disk(row, each[0]) as place:
            here = [replace(settings, **place) for settings in each]
            session.load(here[0], job)
            for notice in () if done else status.caveats(session.plan, here[0]):
                job.emit(notice)
            lengths.append(session.plan.length)
            for index, settings in enumerate(here):
                session.build_missing(settings, job)
                job.progress("score", f"Asking {settings.retriever}", done, len(rows), "rows")
                answer, streamed_bytes, spec = _answer(session, settings, row, job)
                graded[index].append(Graded(row.question, answer, row.expected, row.kind, None, row.score(answer)))
                streamed[index] += streamed_bytes
                ran_as[index][spec] = None
    return [
        TaskScore(
            retriever=settings.retriever,
            task=task,
            context_tokens=round(fmean(lengths)),
            questions=len(rows),
            score=100 * fmean(answer.score for answer in answers),
            exact_match=None,
            f1=None,
            streamed_bytes=streamed_bytes,
            ran_as=", ".join(specs),
            answers=answers,
        )
        for settings, answers, streamed_bytes, specs in zip(each, graded, streamed, ran_as, strict=True)
    ]


def _answer(session: Session, settings: Settings, row: Row, job: Job) -> tuple[str, int, str]:
    """The retriever is held only here, so that its memory is free for the next one."""
    retriever = session.cache.pool.get(settings, job)
    answer = ask(session.cache, settings, row.question, job)
    return answer, (retriever.traffic() or Traffic()).streamed_bytes, str(retriever.spec)
