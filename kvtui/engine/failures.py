"""Putting any exception into words for the user. No torch, so that a usage error is quick."""

from kvtui.errors import KvtuiError


def explain(error: BaseException) -> str:
    if isinstance(error, KvtuiError):
        return str(error)
    text = str(error).strip()
    if isinstance(error, MemoryError) or "out of memory" in text.lower() or "can't allocate memory" in text:
        return (
            "Out of memory. Lower --arena or --context, shrink the model with --weights int4, "
            "or choose `native+q8` or `stream`, which hold less."
        )
    return f"Unexpected {type(error).__name__}: {text.splitlines()[0] if text else 'no message'}. --debug shows where."
