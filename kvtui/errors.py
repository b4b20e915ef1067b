"""Failures that the user can act on. Their text names the cause, the numbers and the way out."""


class KvtuiError(Exception):
    """Shown as it is, without a traceback."""


class UsageError(KvtuiError):
    """An option is wrong whatever the machine and the files; the exit status is 2."""


class IndexRefused(KvtuiError):
    """`obstacle` is a few words for a list. Where it is `missing`, a build removes it and loses nothing."""

    def __init__(self, obstacle: str, message: str, missing: bool = False) -> None:
        super().__init__(message)
        self.obstacle, self.missing = obstacle, missing


class Interrupted(Exception):
    """Raised inside a job to unwind it after the user asked to stop."""
