"""Token counts, sizes and durations as people type and read them."""

import re

from kvtui.errors import UsageError

NOT_MEASURED = "—"


def parse_tokens(text: str) -> int:
    """`8192`, `8,192`, `128k` or `1m`, where k is 1,024."""
    match = re.fullmatch(r"(\d{1,12}(?:\.\d+)?)([km]?)", re.sub(r"[,_](?=\d{3}\b)", "", text.strip().lower()))
    count = float(match[1]) * {"": 1, "k": 2**10, "m": 2**20}[match[2]] if match else 0
    if match is None or count < 1 or (not match[2] and count % 1):
        raise UsageError(f"{text!r} is not a number of tokens. Write it like 8192, 128k or 1m.")
    return int(count)


def parse_bytes(text: str) -> int:
    """`512MiB`, `8G` or `1.5GB`. A bare letter is binary, as for a GPU's memory; `MB` and `GB` are decimal."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])(ib|i|b)?|b)?", text.strip().lower())
    if match is None:
        raise UsageError(f"{text!r} is not a size. Write it like 512MiB or 8G.")
    return int(float(match[1]) * (1000 if match[3] == "b" else 1024) ** " kmgt".index(match[2] or " "))


def parse_duration(text: str) -> float:
    """`90s`, `5m` or `1.5h`, in seconds. A bare number is seconds."""
    if (match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?(s|m|min|h)?", text.strip().lower())) is None:
        raise UsageError(f"{text!r} is not a duration. Write it like 90s, 5m or 1h.")
    return float(match[1]) * {"m": 60, "min": 60, "h": 3600}.get(match[2], 1)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_bytes(count: float | None) -> str:
    if count is None:
        return NOT_MEASURED
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.{1 if count < 100 * size else 0}f} {unit}"
    return f"{count:.0f} B"


def format_duration(seconds: float | None) -> str:
    if seconds is None:
        return NOT_MEASURED
    if seconds < 10:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60:02d} min"
    return f"{minutes} min {rest:02d} s" if minutes else f"{rest} s"


def printable(text: str) -> str:
    """Without the control characters that a terminal would obey. New lines and tabs stay."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "", text)
