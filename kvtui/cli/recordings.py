"""`replay`, `export` and `analyze`: the commands that read a recording and load no model."""

import os
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter
from rich.console import Console
from rich.text import Text

from kvtui.cli.console import Reporter, agrees, can_ask, is_interactive, print_json
from kvtui.cli.options import PathText, Switch
from kvtui.errors import KvtuiError, UsageError
from kvtui.job import Job
from kvtui.session.environment import default_cache_dir
from kvtui.units import format_bytes

if TYPE_CHECKING:
    from kvtui.recording.analysis.report import Report

_PROSE_WIDTH = 100
_Debug = Annotated[Switch, Parameter(help="Show a traceback on failure.")]


def replay(file: Path, /, *, cache_dir: PathText | None = None, debug: _Debug = False) -> None:
    """Play a recording in the app. It needs no model, cache or GPU.

    Parameters
    ----------
    file
        A recording, from --record or the app's export.
    cache_dir
        Where the analysis looks for the recording's cache if it has moved. Also KVTUI_CACHE.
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
    debug: _Debug = False,
) -> None:
    """Write a recording in another format. An export holds passages of your text.

    Parameters
    ----------
    file
        A recording, from --record or the app's export.
    to
        The format. Default: by the extension of --output, or html.
    output
        The file to write, or its folder. Default: beside the recording.
    force
        Overwrite without asking.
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
            Reporter().say(f"Warning: {recording.cut_notice}")
        try:
            exports.export(recording, kind, path, overwrite=force)
        except exports.Exists:
            if not can_ask():
                raise
            if not agrees(f"{path} exists. Overwrite it?"):
                raise KvtuiError(f"{path} is as it was. Name another file with -o.") from None
            exports.export(recording, kind, path, overwrite=True)
    Reporter().say(f"Wrote {path} ({format_bytes(path.stat().st_size)}). {exports.HOLDS_TEXT}")


def analyze(
    file: PathText,
    /,
    *,
    output: Annotated[PathText | None, Parameter(alias="-o")] = None,
    cache_dir: PathText | None = None,
    json: Switch = False,
    force: Switch = False,
    debug: _Debug = False,
) -> None:
    """Tables and plots of what a recording's heads picked.

    Parameters
    ----------
    file
        A recording. One made with --record-indices gives every table and plot.
    output
        The folder to write to. Default: in the cache's folder, or beside the recording if the cache is absent.
    cache_dir
        Where to look for the recording's cache if it has moved. Also KVTUI_CACHE.
    json
        Print one JSON object for each table and plot, in place of the tables.
    force
        Replace an earlier analysis without asking.
    """
    from kvtui.recording.analysis import files
    from kvtui.recording.analysis.exact import find_cache
    from kvtui.recording.analysis.run import analyse
    from kvtui.recording.reader import Recording

    if cache_dir is not None and not Path(cache_dir).expanduser().is_dir():
        raise UsageError(f"--cache-dir is {cache_dir}, which is not a folder. Give the one that holds the cache.")
    reporter = Reporter()
    job = Job(reporter)
    try:
        with Recording(Path(file).expanduser()) as recording:
            cache = find_cache(recording, Path(cache_dir or default_cache_dir()).expanduser())
            folder = Path(output).expanduser() if output else files.default_folder(recording.path, cache)
            if os.path.lexists(folder) and not folder.is_dir():
                raise KvtuiError(f"{folder} is not a folder. Choose one with -o.")
            if not force and (folder / files.PAGE).exists():  # ask before the analysis, which may take minutes
                force = _agree_to_replace(f"the analysis in {folder}")
            report = analyse(recording, cache, job)
        reporter.clear()
        for note in report.notes:
            reporter.say(note)
        if not force and (existing := files.in_the_way(report, folder)):
            _agree_to_replace(f"{existing[0]}{f' and {len(existing) - 1} more' * (len(existing) > 1)}")
        try:
            written = files.write_report(report, folder, job)
        finally:  # print the figures even if the files cannot be written
            reporter.clear()
            for line in files.json_lines(report) if json else ():
                print_json(line)
            if not json:
                _print_tables(report)
        reporter.say(f"Wrote {len(written)} files to {folder}. Start with {files.PAGE}.")
    finally:
        reporter.clear()


def _agree_to_replace(what: str) -> bool:
    if can_ask() and agrees(f"Replace {what}?"):
        return True
    raise KvtuiError(f"This would replace {what}. Allow that with --force, or choose another folder with -o.")


def _print_tables(report: "Report") -> None:
    from kvtui.recording.analysis.report import Missing, one_line

    console = Console(soft_wrap=True)

    def say(text: str, style: str = "") -> None:
        width = min(console.width, _PROSE_WIDTH) if console.is_terminal else _PROSE_WIDTH
        console.print(Text(textwrap.fill(one_line(text), width, break_long_words=False, break_on_hyphens=False), style))

    say(report.subject, "bold")
    for section in report.sections:
        console.print()
        say(f"{section.title}: {section.summary}", "bold underline")
        for table in section.tables:
            if not isinstance(table, Missing):
                console.print()
                say(table.topic.title, "bold")
                say(f"{table.topic.about} {table.note}".strip(), "dim")
                rows = [["layer", *table.columns], *table.cells()]
                widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
                for number, row in enumerate(rows):
                    console.print(Text("".join(map(str.rjust, row, widths)), "bold" * (number < 2)))
        reasons: dict[str, dict[str, None]] = {}
        for item in (*section.tables, *section.plots):
            if isinstance(item, Missing):
                reasons.setdefault(item.reason, {})[item.topic.title] = None
        for reason, titles in reasons.items():
            console.print()
            say(f"Not computed: {', '.join(titles)}", "bold")
            say(reason)
