"""Questions from files: one on each line, or with contexts and answers in LongBench's or RULER's JSON lines."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, NamedTuple

import msgspec

from kvtui.corpus.files import read_text
from kvtui.corpus.names import as_path
from kvtui.errors import KvtuiError
from kvtui.eval.scorers import any_found, code_similarity, f1, right_class, right_numbers, rouge_l, share_found
from kvtui.messages import require_prompt_length

DEFAULT_QUESTIONS = 100
Scorer = Callable[[str, Sequence[str]], float]
_Answers = Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]
_BRIEFLY = "Answer from the text above, in as few words as you can and with no explanation.\n\n{}"
_PAPER = 'Answer from the paper above in a few words, or with "yes", "no" or "unanswerable".\n\n{}'
_LIKE_THE_EXAMPLES = "Go on as in the examples above, and give only the answer.\n\n{}"
_HOW_MANY = "Some paragraphs above repeat. How many different ones are there? Give a number."
_WHICH = "Which paragraph above does this summarise? Give its number only.\n\n{}"
# Each dataset's wording, its scorer and LongBench's limit on an answer's tokens. None is the scorer of classes.
_LONGBENCH: dict[str, tuple[str, Scorer | None, int]] = {
    "narrativeqa": (_BRIEFLY, f1, 128),
    "qasper": (_PAPER, f1, 128),
    "multifieldqa_en": (_BRIEFLY, f1, 64),
    **dict.fromkeys(("hotpotqa", "2wikimqa", "musique"), (_BRIEFLY, f1, 32)),
    "gov_report": ("Summarise the report above on one page.", rouge_l, 512),
    "qmsum": ("Answer from the meeting above, in a sentence or a few.\n\n{}", rouge_l, 512),
    "multi_news": ("Summarise all of the news above on one page.", rouge_l, 512),
    "triviaqa": (_LIKE_THE_EXAMPLES, f1, 32),
    "samsum": (_LIKE_THE_EXAMPLES, rouge_l, 128),
    **dict.fromkeys(("trec", "lsht"), (_LIKE_THE_EXAMPLES, None, 64)),
    "passage_count": (_HOW_MANY, right_numbers, 32),
    "passage_retrieval_en": (_WHICH, right_numbers, 32),
    "passage_retrieval_zh": ("下面的摘要对应上文的哪个段落?只写出段落的编号。\n\n{}", right_numbers, 32),
    **dict.fromkeys(("lcc", "repobench-p"), ("{}\nGive only the line of code that comes next.", code_similarity, 64)),
}
_NEEDS_JIEBA = ("multifieldqa_zh", "dureader", "vcsum")
_FIRST_LINE_ONLY = ("triviaqa", "samsum", "trec", "lsht")
# RULER's rows do not name their task, and hold the context and the question in one string.
_RULER_QUESTION = re.compile(r"\n(?=Question:|What (?:is|are all) the special magic)")
_RULER_QA = "Answer the question based on the given documents."


class Row(NamedTuple):
    where: str  # names the row in an error
    kind: str
    context: str  # empty for a question about the text that is open
    question: str  # as it is asked
    expected: tuple[str, ...]
    scorer: Scorer
    shown: str = ""  # the question in a report, if that differs
    depth: float | None = None
    answer_tokens: int = 128  # the most, unless the user says

    def score(self, answer: str) -> float:
        is_cut = self.kind in _FIRST_LINE_ONLY
        return self.scorer(answer.lstrip("\n").split("\n")[0] if is_cut else answer, self.expected)


def spread(found: list[Row], limit: int | None) -> list[Row]:
    count = min(len(found), limit or DEFAULT_QUESTIONS)
    return [found[index * len(found) // count] for index in range(count)]


class _Line(msgspec.Struct):
    input: str | None = None
    choice_a: str | None = msgspec.field(default=None, name="choice_A")
    context: str | None = None
    dataset: str | None = None
    answers: _Answers | None = None
    all_classes: list[str] | None = None
    outputs: _Answers | None = None
    answer_prefix: str = ""


def read_rows(path: str, limit: int | None) -> list[Row]:
    """Every line is checked, so that a bad one is refused before the first prefill."""
    rows = []
    for number, line in enumerate(read_text(as_path(path)).split("\n"), 1):
        if line.strip():
            rows.append(_parse(line, f"Line {number:,} of {path}"))
    if not rows:
        raise KvtuiError(f"{path} holds no rows. Give a file of LongBench's or RULER's, with a JSON object a line.")
    if len(kinds := sorted({row.kind for row in rows})) > 1:
        raise KvtuiError(f"{path} mixes {' and '.join(kinds)}, which are scored apart. Give each a file of its own.")
    return spread(rows, limit)


def _parse(text: str, where: str) -> Row:
    try:
        line = msgspec.json.decode(text, type=_Line)
    except msgspec.DecodeError as error:
        raise KvtuiError(f"{where} is not a row of LongBench v1 or RULER: {error}. Correct or remove it.") from error
    if line.choice_a is not None:
        raise KvtuiError(f"{where} is from LongBench v2, which kvtui does not score. Use a file of LongBench v1.")
    if line.input is None:
        raise KvtuiError(f"{where} is not a row of LongBench v1 or RULER: it has no input. Correct or remove it.")
    row = _ruler(line.input, line.answer_prefix, line.outputs, where) if line.outputs else _longbench(line, where)
    if not row.context.strip():
        raise KvtuiError(f"{where} has an empty context. Correct or remove it.")
    require_prompt_length(row.question)
    return row


def _longbench(line: _Line, where: str) -> Row:
    if line.context is None or line.dataset is None or line.answers is None:
        raise KvtuiError(f"{where} needs RULER's outputs, or LongBench's context, dataset and answers. Add them.")
    if (name := line.dataset.removesuffix("_e")) not in _LONGBENCH:
        why = ", as its words are cut by jieba" * (name in _NEEDS_JIEBA)
        raise KvtuiError(
            f"{where} is from {line.dataset!r}, for which kvtui has no scorer{why}. Use one of {', '.join(_LONGBENCH)}."
        )
    wording, scorer, longest = _LONGBENCH[name]
    if scorer is None and not line.all_classes:
        raise KvtuiError(f"{where} has no all_classes, which {name} is scored by. Add them.")
    scorer = scorer or partial(right_class, classes=line.all_classes or ())
    return Row(where, name, line.context, wording.format(line.input), line.answers, scorer, answer_tokens=longest)


def _ruler(text: str, answer_prefix: str, outputs: tuple[str, ...], where: str) -> Row:
    if not (starts := [match.end() for match in _RULER_QUESTION.finditer(text)]):
        raise KvtuiError(f'{where} has no question after its context. Begin that on a new line, with "Question:".')
    kind, scorer = ("ruler_qa", any_found) if _RULER_QA in text else ("ruler", share_found)
    return Row(where, kind, text[: starts[-1] - 1], text[starts[-1] :] + answer_prefix, outputs, scorer)


def read_questions(path: str) -> list[str]:
    questions = [line.strip() for line in read_text(as_path(path)).split("\n") if line.strip()]
    if not questions:
        raise KvtuiError(f"{path} holds no questions. Write one on each line.")
    require_prompt_length(max(questions, key=len))
    return questions
