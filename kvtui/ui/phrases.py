"""Formats numbers and untrusted text for the screens."""

import re
import time
from collections.abc import Iterable
from pathlib import PurePath

from textual.app import App
from textual.content import Content

from kvtui.messages import Progress, Usage
from kvtui.units import NOT_MEASURED, format_bytes, format_duration, printable

MUTED = "$foreground 60%"  # inside `Content`, $text-muted comes out at full strength
FAINT = "$foreground 25%"
CURSOR = "bold reverse $text-primary"


def plain(text: str, style: str = "") -> Content:
    """Show text from a user, a file or a model literally, without markup or terminal control codes."""
    return Content.styled(printable(text), style) if style else Content(printable(text))


def one_line(text: str) -> str:
    return re.sub(r"\s", " ", printable(text))


def short(name: str) -> str:
    """A model or a text without its folders. Several texts stand one on a line."""
    first, *others = name.split("\n")
    return one_line(PurePath(first).name or first) + f" +{len(others)}" * bool(others)


def token_label(piece: str) -> str:
    """A token by itself, with what would be invisible made visible."""
    return one_line(piece.replace("\n", "↵").replace("\t", "→")).replace(" ", "␣") or "∅"


def keep_end(text: str, width: int) -> str:
    """Truncate from the left, because the end of a path says more than its beginning."""
    return text if len(text) <= width else "…" + text[len(text) - max(width - 1, 0) :]


def lines(*rows: Content) -> Content:
    return Content("\n").join(rows)


def brief(position: int) -> str:
    """Abbreviate a token count as `--context` takes it, where k is 1,024."""
    for unit, size in (("m", 2**20), ("k", 2**10)):
        if position >= size:
            return f"{position / size:.{1 if position < 10 * size else 0}f}".removesuffix(".0") + unit
    return str(position)


def flow(parts: Iterable[Content | str], width: int) -> list[Content]:
    """Lines that break between the parts, and inside one only if it is too long by itself."""
    rows: list[Content] = []
    for part in (Content(part) if isinstance(part, str) else part for part in parts):
        if rows and rows[-1].cell_length + 3 + part.cell_length <= width:
            rows[-1] = Content.assemble(rows[-1], " · ", part)
        else:
            rows.append(part)
    return [line for row in rows for line in ([row] if row.cell_length <= width else row.wrap(max(width, 1)))]


def percent(share: float | None) -> str:
    if share is None or share != share:
        return NOT_MEASURED
    if 0 < share < 0.0001:
        return "<0.01%"
    return f"{share:.{0 if share >= 0.0995 or share == 0 else 1 if share >= 0.001 else 2}%}"


def speed(tokens_per_s: float | None) -> str:
    return f"{NOT_MEASURED if tokens_per_s is None else format(tokens_per_s, '.1f')} tok/s"


def bar(share: float, width: int, style: str = "$primary") -> Content:
    """Draw a bar. Any share above 0 fills a cell, and the filled glyph differs, so that it reads without colour."""
    filled = min(width, max(round(share * width), share > 0))
    return Content.assemble(("━" * filled, style), ("─" * (width - filled), FAINT))


def usage_bar(usage: Usage, width: int) -> Content:
    share = usage.used / max(usage.available, 1)
    return bar(share, width, "$error" if share > 1 else "$warning" if share > 0.85 else "$primary")


def progress_figures(progress: Progress) -> str:
    """Format progress as `1,024 of 8,192 tokens · 40 s left`."""
    show = format_bytes if progress.unit == "bytes" else "{:,}".format
    amount = show(progress.done) + (f" of {show(progress.total)}" if progress.total else "")
    unit = "" if progress.unit == "bytes" else f" {progress.unit}".rstrip()
    parts = [amount + unit] if progress.done or progress.total else []
    if progress.eta_s is not None:
        parts.append(f"{format_duration(progress.eta_s)} left")
    return " · ".join(parts)


def spinner(app: App) -> str:
    return "●" if app.animation_level == "none" else "◐◓◑◒"[int(time.monotonic() * 2.5) % 4]
