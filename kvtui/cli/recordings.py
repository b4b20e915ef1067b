"""The commands that need only a recording: no model, no cache and no torch."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from kvtui.cli.options import Switch
from kvtui.cli.surroundings import agrees, can_ask, is_interactive
from kvtui.engine.environment import default_cache_dir
from kvtui.errors import KvtuiError, UsageError
from kvtui.units import format_bytes, printable


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def replay(file: Path, /, *, cache_dir: str | None = None, debug: Switch = False) -> None:
    """Play a recording in the app. It needs no model, cache or GPU.

    Parameters
    ----------
    file
        A recording, from --record or Ctrl+S.
    cache_dir
        Where the analysis looks for the recording's cache if it has moved. Also KVTUI_CACHE.
    debug
        Show a traceback on failure.
    """
    from kvtui.recording.reader import Recording

    with Recording(file.expanduser()) as recording:
        recording.require_ready()
        if not is_interactive():
            raise UsageError("A replay needs a terminal. To read a recording without one, use `kvtui export`.")
        from kvtui.ui.replay import ReplayApp

        app = ReplayApp(recording, Path(cache_dir or default_cache_dir()).expanduser())
        app.run()
    if app.return_code:
        raise KvtuiError("The replay failed; the reason is above.")


def export(
    file: Path,
    /,
    *,
    to: Literal["html", "md", "json", "csv", "npz"] | None = None,
    output: Annotated[Path | None, Parameter(alias="-o")] = None,
    force: Switch = False,
    debug: Switch = False,
) -> None:
    """Write a recording in another format. An export holds passages of your text.

    Parameters
    ----------
    file
        A recording, from --record or Ctrl+S.
    to
        The format. Default: by the extension of --output, or html.
    output
        The file to write, or its folder. Default: beside the recording.
    force
        Overwrite without asking.
    debug
        Show a traceback on failure.
    """
    from kvtui.recording import export as exports
    from kvtui.recording.reader import Recording

    file = file.expanduser()
    path = output.expanduser() if output else file.parent
    kind = to or ("html" if output is None or path.is_dir() else path.suffix.lower().removeprefix("."))
    if kind not in exports.FORMATS:
        raise UsageError(f"The name {path.name} tells no format. Add --to with one of {', '.join(exports.FORMATS)}.")
    with Recording(file) as recording:
        if output is None or path.is_dir():
            path /= f"{file.stem}.{kind}"
        if recording.cut:
            _say(f"Warning: {recording.cut_notice}")
        try:
            exports.export(recording, kind, path, overwrite=force)
        except exports.Exists:
            if not can_ask():
                raise
            if not agrees(f"{path} exists. Overwrite it?"):
                raise KvtuiError(f"{path} is as it was. Name another file with -o.") from None
            exports.export(recording, kind, path, overwrite=True)
    _say(f"Wrote {path} ({format_bytes(path.stat().st_size)}). {exports.HOLDS_TEXT}")
