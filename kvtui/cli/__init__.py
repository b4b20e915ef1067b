"""The command line: it starts the app or a headless run, and turns the outcome into an exit status."""

import atexit
import os
import signal
import sys
import traceback
from typing import NoReturn

from kvtui.cli.streams import prepare_streams, require_written
from kvtui.errors import UsageError
from kvtui.session.failures import explain
from kvtui.units import printable


def _start(arguments: list[str]) -> None:
    """Run the app or a command. The imports are inside, so that Ctrl+C during one of them is caught."""
    from kvtui.cli.console import is_interactive

    if not arguments and is_interactive():  # importing the parser is a fifth of the time to the first frame
        from kvtui.cli.screen import run_app
        from kvtui.messages import Sampling, Settings
        from kvtui.session.environment import default_cache_dir, default_model, require_utf8, server_from_environment

        settings = Settings(
            model=default_model(),
            cache_dir=default_cache_dir(),
            from_publisher=Sampling.__struct_fields__,
            **server_from_environment(),
        )
        require_utf8(settings)
        run_app(settings, resume=True, debug=False)
    else:
        from kvtui.cli.commands import dispatch

        dispatch(arguments)


def _was_interrupted(error: BaseException | None) -> bool:
    """Whether Ctrl+C caused this error. Inside an import or a compiled function, it surfaces as another exception."""
    return error is not None and (isinstance(error, KeyboardInterrupt) or _was_interrupted(error.__context__))


def run(arguments: list[str]) -> int:
    """Run a command line, and return the exit status: 0 done, 1 failed, 2 wrong usage, 130 interrupted."""
    try:
        _start(arguments)
        require_written()
    except (Exception, KeyboardInterrupt) as error:
        if _was_interrupted(error):
            return 130
        if "--debug" in arguments:
            traceback.print_exc()
        print(f"kvtui: {printable(explain(error))}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    return 0


def main() -> NoReturn:
    prepare_streams()
    status = None
    # This handler is registered first, so it runs after the threads and the other handlers have ended. It skips only
    # the interpreter's teardown, which takes seconds with torch loaded. The streams are unbuffered.
    atexit.register(lambda: status is None or os._exit(status))
    status = run(sys.argv[1:])
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl+C in one of those handlers would print a traceback
    sys.exit(status)
