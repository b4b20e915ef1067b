"""Questions that each bring their own context, read from LongBench's or RULER's JSON lines."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, NamedTuple

import msgspec

from kvtui.corpus.files import read_text
from kvtui.corpus.names import as_path
from kvtui.errors import KvtuiError
from kvtui.eval.scorers import any_found, right_class, right_numbers, share_found
from kvtui.eval.tasks import f1, spread
from kvtui.messages import require_prompt_length

Scorer = Callable[[str, Sequence[str]], float]
_Answers = Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]
_BRIEFLY = "Answer from the text above, in as few words as you can and with no explanation.\n\n{}"
_PAPER = 'Answer from the paper above in a few words, or with "yes", "no" or "unanswerable".\n\n{}'
_LIKE_THE_EXAMPLES = "Go on as in the examples above, and give only the answer.\n\n{}"
_LONGBENCH: dict[str, tuple[str, Scorer | None]] = {  # None stands for the scorer that needs the row's classes
    **dict.fromkeys(("narrativeqa", "multifieldqa_en", "hotpotqa", "2wikimqa", "musique"), (_BRIEFLY, f1)),
    "qasper": (_PAPER, f1),
    "triviaqa": (_LIKE_THE_EXAMPLES, f1),
    "trec": (_LIKE_THE_EXAMPLES, None),
    "lsht": (_LIKE_THE_EXAMPLES, None),
    "passage_count": ("Some paragraphs above repeat. How many different ones are there? Give a number.", right_numbers),
    "passage_retrieval_en": ("Which paragraph above does this summarise? Give its number only.\n\n{}", right_numbers),
    "passage_retrieval_zh": ("下面的摘要对应上文的哪个段落?只写出段落的编号。\n\n{}", right_numbers),
}
_FIRST_LINE_ONLY = ("triviaqa", "trec", "lsht")
# RULER's rows do not name their task, and hold the context and the question in one string.
_RULER_QUESTION = re.compile(r"\n(?=Question:|What (?:is|are all) the special magic)")
_RULER_QA = "Answer the question based on the given documents."


class Row(NamedTuple):
    where: str  # names the row in an error
    kind: str
    context: str
    question: str
    expected: tuple[str, ...]
    scorer: Scorer

    def score(self, answer: str) -> float:
        return self.scorer(answer.split("\n")[0] if self.kind in _FIRST_LINE_ONLY else answer, self.expected)


class _Line(msgspec.Struct):
    input: str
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
    row = _ruler(line, line.outputs, where) if line.outputs else _longbench(line, where)
    if not row.context.strip():
        raise KvtuiError(f"{where} has an empty context. Correct or remove it.")
    require_prompt_length(row.question)
    return row


def _longbench(line: _Line, where: str) -> Row:
    if line.context is None or line.dataset is None or line.answers is None:
        raise KvtuiError(f"{where} needs RULER's outputs, or LongBench's context, dataset and answers. Add them.")
    if (name := line.dataset.removesuffix("_e")) not in _LONGBENCH:
        raise KvtuiError(
            f"{where} is from {line.dataset!r}, for which kvtui has no scorer. Use one of {', '.join(_LONGBENCH)}."
        )
    wording, scorer = _LONGBENCH[name]
    if scorer is None and not line.all_classes:
        raise KvtuiError(f"{where} has no all_classes, which {name} is scored by. Add them.")
    scorer = scorer or partial(right_class, classes=line.all_classes or ())
    return Row(where, name, line.context, wording.format(line.input), line.answers, scorer)


def _ruler(line: _Line, outputs: tuple[str, ...], where: str) -> Row:
    if not (starts := [match.end() for match in _RULER_QUESTION.finditer(line.input)]):
        raise KvtuiError(f'{where} has no question after its context. Begin that on a new line, with "Question:".')
    kind, scorer = ("ruler_qa", any_found) if _RULER_QA in line.input else ("ruler", share_found)
    return Row(
        where, kind, line.input[: starts[-1] - 1], line.input[starts[-1] :] + line.answer_prefix, outputs, scorer
    )
