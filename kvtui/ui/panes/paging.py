"""The evidence of streaming, as the cache pane words it."""

from textual.content import Content

from kvtui.messages import Paging, Traffic
from kvtui.ui.phrases import brief, one_line
from kvtui.units import NOT_MEASURED, format_bytes, format_duration

RESIDENT = Content.styled("▆", "$primary")  # short of the top, so that the legend below stays apart
STREAMED = Content.styled("░", "$text-accent")


def page_map(paging: Paging, width: int) -> Content:
    """The context from left to right, then its number of pages."""
    resident, streamed = (
        -(-tokens // max(paging.page_tokens, 1)) for tokens in (paging.resident_tokens, paging.streamed_tokens)
    )
    count = f" {resident + streamed:,}"
    cells = max(width - len(count), 2)
    # Each kind keeps a cell, so that one page among thousands still shows.
    filled = min(max(round(cells * resident / max(resident + streamed, 1)), resident > 0), cells - (streamed > 0))
    return Content("").join([*[RESIDENT] * filled, *[STREAMED] * (cells - filled), Content(count)])


def wait(seconds: float | None) -> str:
    if seconds is None or seconds >= 1:
        return format_duration(seconds)
    return f"{seconds * 1000:.{1 if seconds < 0.1 else 0}f} ms"


def figures(paging: Paging, traffic: Traffic | None) -> dict[str, list[Content | str]]:
    """By label, the parts that a line may break between."""
    resident = RESIDENT + f" {brief(paging.resident_tokens)} resident"
    arena: list[Content | str] = [
        format_bytes(paging.arena_bytes),
        f"{format_bytes(paging.resident_bytes)} resident",
        f"{format_bytes(paging.ring_bytes)} ring",
        f"{format_bytes(paging.live_bytes)} live",
    ]
    if not paging.streamed_tokens:
        return {"tokens": [resident], "arena": arena, "": ["nothing is streamed"]}
    copied = bus = stall = stall_in_all = NOT_MEASURED
    if traffic and traffic.passes:
        copied = f"{format_bytes(traffic.streamed_bytes / traffic.passes)}/token"
        stall, stall_in_all = f"{wait(traffic.stall_s / traffic.passes)}/token", f"{wait(traffic.stall_s)} in all"
    if traffic and traffic.copy_s > 0:
        bus = f"{format_bytes(traffic.streamed_bytes / traffic.copy_s)}/s"
    return {
        "tokens": [resident, STREAMED + f" {brief(paging.streamed_tokens)} streamed"],
        "arena": arena,
        "bus": [bus, f"from {one_line(paging.source)}"],
        "copied": [copied],
        "stall": [stall] if stall == NOT_MEASURED else [stall, stall_in_all],
    }
