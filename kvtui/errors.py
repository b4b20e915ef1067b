"""Failures that the user can act on. Their text names the cause, the numbers and the way out."""


class KvtuiError(Exception):
    """Shown as it is, without a traceback."""


class UsageError(KvtuiError):
    """An option is wrong whatever the machine and the files; the exit status is 2."""


class Interrupted(Exception):
    """Raised inside a job to unwind it after the user asked to stop."""
