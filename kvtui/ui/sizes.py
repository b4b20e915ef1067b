"""The arena's size and the resident tokens as they are typed, in the settings and after a slash command."""

from kvtui.units import parse_bytes, parse_tokens

UNITS = (("GiB", 2**30), ("GB", 10**9), ("MiB", 2**20), ("MB", 10**6), ("KiB", 2**10))


def exact_size(count: int | None) -> str:
    """Reads back as the same number of bytes, which a rounded size would not."""
    if count is None:
        return ""
    return next((f"{count // size}{unit}" for unit, size in UNITS if count and count % size == 0), str(count))


def parse_arena(text: str) -> int | None:
    return None if text.lower() in ("", "auto") else parse_bytes(text)


def parse_resident(text: str) -> int | None:
    if text.lower() in ("", "auto"):
        return None
    return 0 if text == "0" else parse_tokens(text)
