"""`kvtui eval --task`: questions with known answers, put to a retriever, and their scores."""

from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from kvtui.corpus.tokens import TokenisedText
from kvtui.engine.batch import BatchEntry
from kvtui.engine.decode import Steps, decode, run_together
from kvtui.engine.loaded_context import LoadedContext
from kvtui.engine.verify import Rules, Sampled
from kvtui.errors import KvtuiError
from kvtui.eval.paired import Difference, paired_difference
from kvtui.eval.rows import Row, spread
from kvtui.eval.scorers import exact_match, f1, needle_score
from kvtui.job import Job
from kvtui.messages import Settings, Traffic

_SQUAD_PROMPT = "Answer with only the few words from the text that answer this question: {}"


class Graded(Struct, frozen=True):
    question: str
    answer: str
    expected: tuple[str, ...]
    kind: str
    depth: float | None
    score: float  # from 0 to 1


class Answers(Struct, frozen=True):
    """What one retriever made of some questions."""

    graded: list[Graded]
    tokens: int
    rows_read: float  # the sum over those tokens of the mean for a head
    streamed_bytes: int
    ran_as: str


class TaskScore(Struct, frozen=True, kw_only=True):
    retriever: str
    task: str
    context_tokens: int
    questions: int
    score: float  # this and the next three are out of 100
    stderr: float | None  # of the score; None for one question
    exact_match: float | None
    f1: float | None
    rows_read: float  # exactly: the mean for a head and a token of the answers, with the ends
    n_retrieved: int | None
    tolerance: float | None
    streamed_bytes: int
    ran_as: str
    model: str
    random_weights: bool
    device: str
    dtype: str
    answers: list[Graded]
    versus_full: Difference | None = None
    repeat: dict[str, Any]


def task_rows(text: TokenisedText, task: str, limit: int | None) -> list[Row]:
    """The questions that came with a text."""
    wording, scorer = (_SQUAD_PROMPT, f1) if task == "squad" else ("{}", needle_score)
    found = [
        Row(each.document, each.kind, "", wording.format(each.text), each.answers, scorer, each.text, each.depth)
        for each in text.questions
        if (each.kind == "squad") == (task == "squad")
    ]
    if not found:
        wanted = "-d squad or a SQuAD-format JSON file" if task == "squad" else "-d niah"
        raise KvtuiError(f"This context holds no {task} questions. Use {wanted}, with a --context that reaches some.")
    return spread(found, limit)


def ask(cache: LoadedContext, settings: Settings, rows: Sequence[Row], job: Job) -> Answers:
    """Grade the greedy answers, without their reasoning. Each question begins a conversation of its own."""
    retriever, rules, read = cache.pool.get(settings, job), Rules(cache.template.end_tokens), list[float]()
    before = retriever.traffic() or Traffic()

    def answer(row: Row) -> Steps[Graded]:
        prompt, tokens = cache.template.turn(row.question, True, settings.thinking), list[int]()
        cache.require_room(0, len(prompt))
        entry = BatchEntry(cache.new_sequence(), retriever, job)
        entry.sequence.tokens += prompt

        def add(sampled: Sampled) -> None:
            job.check()
            tokens.append(sampled.token)
            bar = sampled.error_bar
            read.append(retriever.info.keys_read if bar is None else float(bar[1].mean()))

        limit, thinking = settings.max_new_tokens, cache.thinking_budget(prompt, settings.thinking_budget)
        yield from decode(lambda: (entry, limit), rules, cache.window, add, lambda: False, thinking=thinking)
        text = cache.template.decode(tokens).rpartition("</think>")[2].strip()
        return Graded(row.shown or row.question, text, row.expected, row.kind, row.depth, row.score(text))

    # Sharing a pass changes no token, and saves reading the weights again. A GPU's memory is planned for one sequence.
    width = 1 if cache.model.backend.has_own_memory or retriever.paging() else cache.runner.pass_tokens(retriever)
    groups = ([answer(row) for row in rows[start : start + width]] for start in range(0, len(rows), width))
    graded = [each for group in groups for each in run_together(cache.runner, group)]
    streamed = (retriever.traffic() or Traffic()).since(before).streamed_bytes
    return Answers(graded, len(read), sum(read), streamed, str(retriever.spec))


def summarise(task: str, parts: Sequence[Answers], **settings: Any) -> TaskScore:
    """`settings` are the fields that the answers do not tell."""
    graded, is_squad = [each for part in parts for each in part.graded], task == "squad"
    points = [100 * each.score for each in graded]
    return TaskScore(
        task=task,
        questions=len(graded),
        score=fmean(points),
        stderr=stdev(points) / len(points) ** 0.5 if len(points) > 1 else None,
        exact_match=100 * fmean(exact_match(each.answer, each.expected) for each in graded) if is_squad else None,
        f1=fmean(points) if is_squad else None,
        rows_read=sum(part.rows_read for part in parts) / sum(part.tokens for part in parts),
        streamed_bytes=sum(part.streamed_bytes for part in parts),
        ran_as=", ".join(dict.fromkeys(part.ran_as for part in parts)),
        answers=graded,
        **settings,
    )


def with_differences(results: list[TaskScore]) -> list[TaskScore]:
    """Compare each retriever with `full`, question by question, if `full` is among them."""
    full = next((each for each in results if each.retriever == "full"), None)
    if full is None:
        return results
    reference = [answer.score for answer in full.answers]
    return [
        each
        if each is full
        else replace(each, versus_full=paired_difference([answer.score for answer in each.answers], reference))
        for each in results
    ]
