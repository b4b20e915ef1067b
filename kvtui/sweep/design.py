"""What a sweep measures, as the command line and the Python API both state it. It imports no torch."""

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from kvtui.errors import UsageError
from kvtui.eval.generated import GENERATED
from kvtui.eval.rows import Row, read_rows
from kvtui.messages import Sampling, Settings, require_prompt_length
from kvtui.retrieval.registry import TAILQ, parse_spec

_ON_ONE_TEXT = ("needles", "squad")
_ANSWER_TOKENS = {None: 96, "needles": 40, "squad": 40, "variables": 128, "words": 128}
Grid = list[list[Settings]]  # for each context length, the settings of each row


def split_lengths(text: str) -> list[str]:
    """`8k,32k` and `256,512` are lists, and `8,192` and `131,072` are one number each."""
    parts = text.split(",")
    if re.fullmatch(r"\d{1,3}(,\d{3})+", text) and not 100 <= int(parts[0]) < int(parts[1]):
        return [text]
    return parts


def make_grid(
    each: Sequence[Settings], contexts: Sequence[int | None], counts: Sequence[int], tolerances: Sequence[float]
) -> Grid:
    """Every retriever at each n and tolerance that has an effect on it. An empty list leaves its setting alone."""
    specs, rows = [parse_spec(settings.retriever) for settings in each], []
    # To +tailq, n is only a floor, which would flatten its curve beside that of a retriever with a fixed n.
    are_apart = len(tolerances) > 1 and any(not spec.entry.exact and spec.tail != TAILQ for spec in specs)
    for settings, spec in zip(each, specs, strict=True):
        takes_n = not (spec.entry.exact or (are_apart and spec.tail == TAILQ))
        by_n = [{"n_retrieved": n, "n_given": True} for n in counts if takes_n]
        by_tolerance = [{"tolerance": share} for share in tolerances if spec.tail == TAILQ]
        rows += [replace(settings, **n, **share) for n, share in itertools.product(by_n or [{}], by_tolerance or [{}])]
    lengths = dict.fromkeys(contexts or [each[0].context])
    return [[replace(settings, context=length) for settings in dict.fromkeys(rows)] for length in lengths]


@dataclass(frozen=True)
class Evaluation:
    """What `eval` scores. The fields are named as the arguments of `kvtui.evaluate`."""

    tokens: int | None = None
    prompts: Sequence[str] | None = None
    continuation: str | None = None
    task: str | None = None
    questions: int | None = None
    reference_model: str | None = None
    file: str | None = None  # that the prompts or the continuation came from

    def check(self, sampling: Sequence[str], has_text: bool, spell: Callable[[str], str]) -> None:
        """`sampling` names the sampling settings that were given. `spell` writes an option's name as its user would."""
        task, others = spell("task"), f"{spell('prompts')}, {spell('continuation')}"
        if unwanted := [spell(name) for name in sampling if name in Sampling.__struct_fields__ and name != "seed"]:
            raise UsageError(f"eval is greedy, with no penalties. Leave out {' and '.join(unwanted)}.")
        modes = sum(given is not None for given in (self.prompts, self.continuation, self.task))
        if modes > 1 or (self.task and self.tokens is not None):
            raise UsageError(f"Give one of {others} and {task}; {spell('tokens')} goes with the first two only.")
        if self.questions is not None and not self.task:
            raise UsageError(f"{spell('questions')} has no effect without {task}. Use {spell('tokens')}.")
        if self.reference_model == "":
            raise UsageError(f"{spell('reference_model')} is empty. Give a name or a path, or leave it out.")
        if self.reference_model and self.task:
            raise UsageError(f"{spell('reference_model')} is for the KL table. Leave out {task}.")
        for name, count in (("tokens", self.tokens), ("questions", self.questions)):
            if count is not None and (type(count) is not int or count < 1):
                raise UsageError(f"{spell(name)} is {count!r}. Give 1 or more, as a whole number.")
        if self.task not in _ANSWER_TOKENS and not str(self.task).endswith(".jsonl"):
            raise UsageError(f"There is no task {self.task!r}. Use needles, squad, variables, words or a FILE.jsonl.")
        if self.brings_contexts and has_text:
            raise UsageError(f"Each row of {self.task} has its own context. Leave out {spell('dataset')}.")
        if self.prompts:
            require_prompt_length(max(self.prompts, key=len))

    @property
    def brings_contexts(self) -> bool:
        return self.task is not None and self.task not in _ON_ONE_TEXT

    @cached_property
    def rows(self) -> list[Row]:
        """Those of a task's file, or none."""
        has_file = self.task and self.brings_contexts and self.task not in GENERATED
        return read_rows(str(self.task), self.questions) if has_file else []

    @property
    def default_retrievers(self) -> str:
        """{} stands for the default retriever."""
        return "full,{},window" if self.task else "{}"

    @property
    def default_dataset(self) -> str:
        return "squad" if self.task == "squad" else Settings().dataset

    @property
    def answer_tokens(self) -> int:
        """The longest answer, unless the user says."""
        return self.rows[0].answer_tokens if self.rows else _ANSWER_TOKENS[self.task]
