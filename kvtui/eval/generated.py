"""Variable tracking and word counting, after RULER (Hsieh et al., 2024). Their answers are spread over the text."""

import itertools
import random
import string
from collections.abc import Callable

from kvtui.corpus.text import CountTokens
from kvtui.errors import KvtuiError
from kvtui.eval.rows import Row
from kvtui.eval.scorers import share_found

DEFAULT_CONTEXT = 8192
_CHAIN, _COMMON_WORDS, _COMMON_TIMES, _RARE_TIMES = 5, 10, 30, 3
_LEAST_FILLER, _PROBE = 10, 100
_NOISE = "The tide comes in. The tide goes out. The boats lie still. The day goes by."
_SYLLABLES = ["".join(pair) for pair in itertools.product("bdfgklmnprstvz", "aeiou")]
_Sample = tuple[str, str, list[str]]  # the context, the question and the answers


def _variables(draw: random.Random, filler: int) -> _Sample:
    letters = draw.sample(string.ascii_uppercase, 5 * _CHAIN)
    names, value = ["".join(letters[start::_CHAIN]) for start in range(_CHAIN)], draw.randrange(10_000, 100_000)
    sources = [str(value), *(f"VAR {name}" for name in names[:-1])]
    lines = [_NOISE] * (filler + _CHAIN)
    for place, name, source in zip(sorted(draw.sample(range(len(lines)), _CHAIN)), names, sources, strict=True):
        lines[place] = f"VAR {name} = {source}"
    question = f"{_CHAIN} variables above hold the value {value}, directly or through another. Give only their names."
    return "\n".join(["Keep track of the assignments to variables in this text.", *lines]), question, names


def _words(draw: random.Random, filler: int) -> _Sample:
    """The words are made up and equally long, so that none is found inside another."""
    base = len(_SYLLABLES)
    numbers = draw.sample(range(base**3), _COMMON_WORDS + filler)
    words = ["".join(_SYLLABLES[number // base**place % base] for place in range(3)) for number in numbers]
    listed = words[:_COMMON_WORDS] * _COMMON_TIMES + words[_COMMON_WORDS:] * _RARE_TIMES
    draw.shuffle(listed)
    lines = (f"{number}. {word}" for number, word in enumerate(listed, 1))
    question = f"Which {_COMMON_WORDS} words occur most often in the list above? Give only the words."
    return "\n".join(["Count how often each word occurs in this list.", *lines]), question, words[:_COMMON_WORDS]


_TASKS: dict[str, Callable[[random.Random, int], _Sample]] = {"variables": _variables, "words": _words}


def generate_row(task: str, seed: int, index: int, budget: int, count_tokens: CountTokens) -> Row:
    """A row whose context nearly fills `budget` tokens. The same arguments give the same row."""

    def sample(filler: int) -> _Sample:
        return _TASKS[task](random.Random(f"{seed} {index}"), filler)

    least = count_tokens(sample(_LEAST_FILLER)[0])
    if least > budget:
        raise KvtuiError(f"The {task} task needs about {least - budget:,} more tokens. Give a larger --context.")
    each = (count_tokens(sample(_LEAST_FILLER + _PROBE)[0]) - least) / _PROBE
    filler = _LEAST_FILLER + int((budget - least) / each)
    while (excess := count_tokens(sample(filler)[0]) - budget) > 0:
        filler = max(_LEAST_FILLER, filler - 1 - int(excess / each))
    context, question, answers = sample(filler)
    return Row(f"Row {index + 1:,} of {task}", task, context, question, tuple(answers), share_found)
