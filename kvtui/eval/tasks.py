"""`kvtui eval --task`: questions with known answers, put to each retriever, and their scores from 0 to 1."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from kvtui.corpus.text import Question
from kvtui.corpus.tokens import TokenisedText
from kvtui.engine.loaded_context import LoadedContext
from kvtui.errors import KvtuiError
from kvtui.eval.paired import Difference, paired_difference
from kvtui.job import Job
from kvtui.messages import Settings, Traffic

DEFAULT_QUESTIONS = 100
_Item = TypeVar("_Item")
_SQUAD_PROMPT = "Answer with only the few words from the text that answer this question: {}"


class Graded(Struct, frozen=True):
    question: str
    answer: str
    expected: tuple[str, ...]
    kind: str
    depth: float | None
    score: float  # the share of a needle's values that were found, SQuAD's F1, or a row's own score


class TaskScore(Struct, frozen=True):
    retriever: str
    task: str
    context_tokens: int
    questions: int
    score: float  # this and the next two are out of 100
    exact_match: float | None
    f1: float | None
    streamed_bytes: int
    ran_as: str
    answers: list[Graded]
    versus_full: Difference | None = None


def task_questions(text: TokenisedText, task: str, limit: int | None) -> list[Question]:
    found = [question for question in text.questions if (question.kind == "squad") == (task == "squad")]
    if not found:
        wanted = "-d squad or a SQuAD-format JSON file" if task == "squad" else "-d niah"
        raise KvtuiError(f"This context holds no {task} questions. Use {wanted}, with a --context that reaches some.")
    return spread(found, limit)


def spread(found: list[_Item], limit: int | None) -> list[_Item]:
    count = min(len(found), limit or DEFAULT_QUESTIONS)
    return [found[index * len(found) // count] for index in range(count)]


def ask(cache: LoadedContext, settings: Settings, question: str, job: Job) -> str:
    """The greedy answer, without its reasoning."""
    retriever, prompt = cache.pool.get(settings, job), cache.template.turn(question, True, settings.thinking)
    thinking = cache.thinking_budget(prompt, settings.thinking_budget)
    tokens = cache.answer_alone(
        cache.new_sequence(), prompt, retriever, settings.max_new_tokens, job, thinking=thinking
    )
    return cache.template.decode(tokens).rpartition("</think>")[2].strip()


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


def run_task(cache: LoadedContext, settings: Settings, task: str, questions: list[Question], job: Job) -> TaskScore:
    retriever, graded = cache.pool.get(settings, job), []
    is_squad = task == "squad"
    for done, question in enumerate(questions):
        job.progress("score", f"Asking {settings.retriever}", done, len(questions), "questions")
        answer = ask(cache, settings, _SQUAD_PROMPT.format(question.text) if is_squad else question.text, job)
        score = (f1 if is_squad else needle_score)(answer, question.answers)
        graded.append(Graded(question.text, answer, question.answers, question.kind, question.depth, score))
    points = 100 * fmean(each.score for each in graded)
    return TaskScore(
        retriever=settings.retriever,
        task=task,
        context_tokens=cache.context.length,
        questions=len(graded),
        score=points,
        exact_match=100 * fmean(exact_match(each.answer, each.expected) for each in graded) if is_squad else None,
        f1=points if is_squad else None,
        streamed_bytes=(retriever.traffic() or Traffic()).streamed_bytes,
        ran_as=str(retriever.spec),
        answers=graded,
    )


NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def exact_match(answer: str, references: Sequence[str]) -> float:
    return float(any(_squad_words(answer) == _squad_words(reference) for reference in references))


def f1(answer: str, references: Sequence[str]) -> float:
    """SQuAD's F1: the overlap in words with the closest reference."""
    return max((_overlap(_squad_words(answer), _squad_words(reference)) for reference in references), default=0.0)


def needle_score(answer: str, values: Sequence[str]) -> float:
    """The share of the values that the answer holds whole: 7,391 counts for 7391, but 17391 and 7391.5 do not."""
    words = f" {_needle_words(answer)} "
    return sum(f" {_needle_words(value)} " in words for value in values) / len(values) if values else 0.0


def _squad_words(text: str) -> list[str]:
    """SQuAD's normalisation: lower case, without ASCII punctuation or articles."""
    return re.sub(r"\b(?:a|an|the)\b", " ", text.lower().translate(NO_PUNCTUATION)).split()


def _overlap(answer: list[str], reference: list[str]) -> float:
    shared = (Counter(answer) & Counter(reference)).total()
    return 2 * shared / (len(answer) + len(reference)) if shared else 0.0


def _needle_words(text: str) -> str:
    ungrouped = re.sub(r"\b\d{1,3}(?:,\d{3})+\b", lambda number: number[0].replace(",", ""), text.casefold())
    return " ".join(re.findall(r"\d+\.\d+|[^\W_]+", ungrouped))
