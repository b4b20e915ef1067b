"""Tokens of the context, tinted by the attention that they got."""

from collections.abc import Iterable

from textual.content import Content

from kvtui.ui.colours import Ramp, level
from kvtui.ui.phrases import one_line

FLOOR = 0.05  # of the strongest token


def tinted(pieces: Iterable[str | None], weights: Iterable[float], strongest: float, ramp: Ramp) -> list[Content]:
    """One for each token, on one line."""
    found = []
    for piece, weight in zip(pieces, weights, strict=True):
        text = one_line((piece or "").replace("\t", "    "))
        style = ramp.tint(level(weight / strongest, FLOOR)) if strongest else ""
        found.append(Content.styled(text, style) if style and text else Content(text))
    return found
