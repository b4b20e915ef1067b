"""Built-in questions about any text. Fitting, gating and scoring each use different wordings and lines."""

import itertools
import random
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kvtui.chat.template import ChatTemplate
from kvtui.corpus.tokens import TokenisedText, newlines
from kvtui.engine.loaded_context import LoadedContext

SUGGESTED = ["What is this text about?", "List its main parts in order.", "What does it say first, and what last?"]
_QUOTED_WORDS = 7
_TRIES = 50
_MAX_EXCERPT_TOKENS = 48


class QuestionSet(NamedTuple):
    general: tuple[str, ...]
    about_a_line: tuple[str, ...]
    residue: int  # it quotes the lines whose number modulo 3 is this


SCORING = QuestionSet(
    (
        "Summarise the text above in a few sentences.",
        "List the main topics that the text covers, in order.",
        "Which names and numbers appear in the text, and what do they stand for?",
    ),
    ('Explain the passage that contains "{}".', 'What does the text say right after "{}"? Give the details.'),
    0,
)
GATING = QuestionSet(
    ("What are the most important points made above?", "Write three quiz questions about this document, with answers."),
    ('Describe in your own words the part that mentions "{}".', 'Find "{}" above and quote what surrounds it.'),
    1,
)
FITTING = QuestionSet(
    ("What is this about, and who is it for?", "Give one specific fact from the material, and say where it stands."),
    ('What can you tell me about "{}"?', 'According to the text, what is meant by "{}"? Answer briefly.'),
    2,
)


class _Lines:
    """The context's tokens, line by line."""

    def __init__(self, text: TokenisedText, template: ChatTemplate) -> None:
        self._text, self._template = text, template
        begins = np.diff(text.lines, prepend=-1) != 0
        # In a PDF the numbers are those of pages, which hold several lines.
        line_ends = np.searchsorted(text.ends, newlines(text.characters), side="right")
        begins[1:] |= np.isin(np.arange(len(begins) - 1), line_ends) & (text.lines[1:] > 0)
        begins[[file.start for file in text.files]] = True
        self.starts = np.append(np.flatnonzero(begins), len(begins))  # line starts, and then the end
        self.is_text = text.lines[self.starts[:-1]] > 0  # False for the template's lines and files' headings

    def excerpt(self, line: int) -> str:
        start, stop = self.starts[line], self.starts[line + 1]
        return " ".join(
            self._template.decode(self._text.ids[start : min(stop, start + _MAX_EXCERPT_TOKENS)].tolist()).split()
        )


def built_in_questions(kind: QuestionSet, cache: LoadedContext) -> Iterator[str]:
    """Yield questions without end. The same text always gives the same ones."""
    draw, lines = random.Random(kind.residue), _Lines(cache.text, cache.template)
    candidates = [line for line in range(kind.residue, len(lines.is_text), 3) if lines.is_text[line]]
    for index in itertools.count():
        if index % 3 == 0 and index // 3 < len(kind.general):
            yield kind.general[index // 3]
            continue
        quotes = (
            lines.excerpt(draw.choice(candidates)).split()[:_QUOTED_WORDS] for _ in range(_TRIES if candidates else 0)
        )
        words = next((quote for quote in quotes if len(quote) == _QUOTED_WORDS), None)
        wording = kind.about_a_line[index % len(kind.about_a_line)]
        yield wording.format(" ".join(words)) if words else f"{draw.choice(kind.general)} Begin with point {index}."
