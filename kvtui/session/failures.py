"""Putting any exception into words for the user, and its traceback into a log. No torch, so a usage error is quick."""

import re
import time
import traceback
from pathlib import Path

from kvtui.corpus.private import make_folders, private_opener
from kvtui.errors import KvtuiError

MAX_LOG_BYTES = 2**20
UNEXPECTED = "Unexpected"


def explain(error: BaseException, log: Path | None = None) -> str:
    """The message for the user. An unexpected error's traceback is appended to `log`."""
    if isinstance(error, KvtuiError):
        return str(error)
    text, where = str(error).strip(), _logged(error, log) if log else "--debug shows where."
    if isinstance(error, MemoryError) or re.search("out of memory|can('t|not) allocate memory", text.lower()):
        return "Out of memory. Close other programs, lower --context, or choose a smaller model or fewer bits."
    cause = text.splitlines()[0].rstrip(".") if text else "no message"
    return f"{UNEXPECTED} {type(error).__name__}: {cause}. {where}"


def _logged(error: BaseException, log: Path) -> str:
    """Log the traceback, and return a sentence that says where it is."""
    try:
        make_folders(log.parent)
        if log.exists() and log.stat().st_size > MAX_LOG_BYTES:
            log.replace(log.with_name(f"{log.name}.1"))
        with open(log, "a", encoding="utf-8", errors="backslashreplace", opener=private_opener) as file:
            file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S %z')}\n{_without_messages(error)}\n")
    except OSError as refusal:
        return f"Its traceback could not be written to {log} ({refusal.strerror})."
    return f"Its traceback is in {log}"


def _without_messages(error: BaseException) -> str:
    """The traceback. A message can quote a question, which must not outlive its conversation."""
    cause = error.__cause__ or error.__context__
    frames = "".join(traceback.format_tb(error.__traceback__))
    return f"{_without_messages(cause) if cause else ''}{frames}{type(error).__name__}\n"
