"""Tokens of the context, tinted by the attention that they got."""

from collections.abc import Iterable

from textual.content import Content

from kvtui.ui.colours import LEVELS, Ramp
from kvtui.ui.phrases import one_line


def tinted(pieces: Iterable[str | None], weights: Iterable[float], strongest: float, ramp: Ramp) -> list[Content]:
    """One for each token, on one line. On a log scale a quoted line would glare from end to end, so it is linear."""
    found = []
    for piece, weight in zip(pieces, weights, strict=True):
        text = one_line((piece or "").replace("\t", "    "))
        style = ramp.tint(min(int(weight / strongest * LEVELS), LEVELS - 1)) if strongest else ""
        found.append(Content.styled(text, style) if style and text else Content(text))
    return found
