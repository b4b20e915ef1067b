"""Where a prompt's context ends and its live tokens begin.

That depends only on the tokens, so a prompt gets the same answer however it arrives and whoever watches it.
"""

from typing import NamedTuple

import numpy as np

from kvtui.engine.grown import MIN_RETRIEVED_TOKENS, growth_step
from kvtui.engine.loaded_context import LoadedContext
from kvtui.engine.prefix import has_state, message_ends
from kvtui.messages import Settings
from kvtui.messages.computation import Computation
from kvtui.model.loading.loader import Model
from kvtui.retrieval.registry import parse_spec

_LIVE_AFTER_TEXT = 2048  # tokens. Up to here, all requests share the text's own context
_LATEST_TOKENS = 2048  # the last two messages stay live, if they are no longer than this
_ANSWER_OPENING = 32  # tokens: the most that a template is taken to put between the last message and the answer


class Boundary(NamedTuple):
    """It counts the tokens after the text, or all of them where there is no text."""

    context: int = 0  # these belong to the context
    exact: int = 0  # these are prefilled exactly. The K and V of later ones come through the retriever
    turn: int = 0  # the index of the chat's turn that set it


def chat_tokens(turns: list[Computation]) -> list[int]:
    return [token for turn in turns for token in turn.tokens]


def last_boundary(turns: list[Computation]) -> Boundary:
    """The one that the last of these turns ran under."""
    found, tokens = Boundary(), 0
    for index, turn in enumerate(turns):
        if turn.prefilled or turn.context != found.context:
            found = Boundary(turn.context, tokens + turn.prefilled, index)
        tokens += len(turn.tokens)
    return found


def choose_boundary(
    model: Model,
    text: LoadedContext | None,
    earlier: list[Computation] | None,
    prompt: list[int],
    settings: Settings,
    files_end: int = 0,
) -> Boundary:
    """`earlier` is None for a prompt that stands alone. A chat keeps its boundary until its context has to move.

    The tokens up to `files_end` are always prefilled exactly, and join the context if the retriever lets it grow.
    """
    tokens, start = chat_tokens(earlier or []) + prompt, text.context.length if text else 0
    ends = message_ends(model, np.array(tokens))
    # The first step computes the rest and gives the logits. A model with state has to stop at the last message's end
    # anyway, and one more exact pass would read the whole prefix again.
    earliest = max(len(tokens) - min(_ANSWER_OPENING, len(prompt)), 0 if text else 1)
    exact = ends[-1] if has_state(model.config) and ends and ends[-1] >= earliest else len(tokens) - 1
    context = tokens_in_context(text, start + exact, [start + end for end in ends], settings)
    if files_end and not parse_spec(settings.retriever).needs_fixed_text:
        context = max(context, files_end)
    if earlier is not None and (held := last_boundary(earlier)).context == context and held.exact >= files_end:
        return held
    return Boundary(context, exact, len(earlier or []))


def tokens_in_context(text: LoadedContext | None, tokens: int, ends: list[int], settings: Settings) -> int:
    """As `Boundary.context`. The length and the messages' ends that it is given count the text's tokens too.

    It ends before the last two messages, so that the next turn's context can be loaded before that turn is sent.
    """
    earliest = max(MIN_RETRIEVED_TOKENS, tokens - _LATEST_TOKENS)
    end = next((end for end in ends[-3:] if earliest <= end <= tokens), tokens)
    length = end if end < MIN_RETRIEVED_TOKENS else end - end % growth_step(end)
    if text is None:
        return length
    can_grow = text.context.saved and not parse_spec(settings.retriever).needs_fixed_text
    grown = length - text.context.length
    is_due = grown >= _LIVE_AFTER_TEXT if text.has_text else grown > 0 and length >= MIN_RETRIEVED_TOKENS
    return grown if can_grow and is_due else 0
