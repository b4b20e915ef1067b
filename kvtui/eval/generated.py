"""Variable tracking and word counting, after RULER (Hsieh et al., 2024). Their answers are spread over the text."""

import itertools
import random
import string
from collections.abc import Callable, Sequence

from kvtui.corpus.text import CountTokens
from kvtui.errors import KvtuiError
from kvtui.eval.rows import Row
from kvtui.eval.scorers import share_found

DEFAULT_CONTEXT = 8192
_CHAINS, _CHAIN = 8, 5  # a context has several chains, so that one prefill serves several questions
_COMMON_WORDS, _COMMON_TIMES, _RARE_TIMES = 10, 30, 3
_LEAST_FILLER, _PROBE = 10, 100
_NOISE = "The tide comes in. The tide goes out. The boats lie still. The day goes by."
_SYLLABLES = ["".join(pair) for pair in itertools.product("bdfgklmnprstvz", "aeiou")]
_Sample = tuple[str, dict[str, list[str]]]  # the context, and each question's answers


def _spelled(number: int, alphabet: Sequence[str], length: int) -> str:
    return "".join(alphabet[number // len(alphabet) ** place % len(alphabet)] for place in range(length))


def _variables(draw: random.Random, filler: int) -> _Sample:
    count = _CHAINS * _CHAIN
    names = [_spelled(number, string.ascii_uppercase, 5) for number in draw.sample(range(26**5), count)]
    lines, asked = [_NOISE] * (filler + count), {}
    values, places = draw.sample(range(10_000, 100_000), _CHAINS), draw.sample(range(len(lines)), count)
    for index, value in enumerate(values):
        chain = names[index::_CHAINS]
        sources = [str(value), *(f"VAR {name}" for name in chain[:-1])]
        for place, name, source in zip(sorted(places[index::_CHAINS]), chain, sources, strict=True):
            lines[place] = f"VAR {name} = {source}"
        question = f"{_CHAIN} variables above hold the value {value}, directly or through another."
        asked[f"{question} Give only their names."] = chain
    return "\n".join(["Keep track of the assignments to variables in this text.", *lines]), asked


def _words(draw: random.Random, filler: int) -> _Sample:
    """The words are made up and equally long, so that none is found inside another."""
    numbers = draw.sample(range(len(_SYLLABLES) ** 3), _COMMON_WORDS + filler)
    words = [_spelled(number, _SYLLABLES, 3) for number in numbers]
    listed = words[:_COMMON_WORDS] * _COMMON_TIMES + words[_COMMON_WORDS:] * _RARE_TIMES
    draw.shuffle(listed)
    lines = (f"{number}. {word}" for number, word in enumerate(listed, 1))
    question = f"Which {_COMMON_WORDS} words occur most often in the list above? Give only the words."
    return "\n".join(["Count how often each word occurs in this list.", *lines]), {question: words[:_COMMON_WORDS]}


GENERATED: dict[str, Callable[[random.Random, int], _Sample]] = {"variables": _variables, "words": _words}


def generate_rows(task: str, seed: int, index: int, budget: int, count_tokens: CountTokens) -> list[Row]:
    """The rows of one context, which nearly fills `budget` tokens. The same arguments give the same rows."""

    def sample(filler: int) -> _Sample:
        return GENERATED[task](random.Random(f"{seed} {index}"), filler)

    least = count_tokens(sample(_LEAST_FILLER)[0])
    if least > budget:
        raise KvtuiError(f"The {task} task needs about {least - budget:,} more tokens. Give a larger --context.")
    each = (count_tokens(sample(_LEAST_FILLER + _PROBE)[0]) - least) / _PROBE
    filler = _LEAST_FILLER + int((budget - least) / each)
    while (excess := count_tokens(sample(filler)[0]) - budget) > 0:
        filler = max(_LEAST_FILLER, filler - 1 - int(excess / each))
    (context, asked), where = sample(filler), f"Context {index + 1:,} of {task}"
    return [Row(where, task, context, question, tuple(answers), share_found) for question, answers in asked.items()]
