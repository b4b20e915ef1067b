"""`kvtui text`, which prints what would be prefilled, and the checks of a text that run before a model loads."""

import os
import sys
from typing import Annotated

from cyclopts import Parameter

from kvtui.cli.console import Reporter
from kvtui.cli.options import Options, PathText, Patterns, Switch
from kvtui.cli.streams import stdout_failure
from kvtui.corpus.names import STDIN, cache_root, downloads_folder, require_text, sources_of
from kvtui.errors import UsageError
from kvtui.job import Job
from kvtui.kv.catalogue import protect_caches
from kvtui.messages import Event, Progress, Settings
from kvtui.session.environment import require_sound_file
from kvtui.units import printable


def show_text(
    *paths: Annotated[PathText, Parameter(name="PATH")],
    encoding: str | None = None,
    exclude: Patterns = None,
    refresh: Switch = False,
    cache_dir: PathText | None = None,
    debug: Switch = False,
) -> None:
    """Print the text that -d would prefill. What was skipped, and how files were read, goes to stderr.

    Parameters
    ----------
    paths
        Files, folders, globs or git URLs.
    encoding
        Of the files that are not Unicode: cp1251, gbk, shift_jis. Default: a guess for each.
    exclude
        Leave out what matches this pattern, as in a .gitignore. It can be repeated.
    refresh
        Fetch the clone of a git URL again.
    cache_dir
        Where clones are kept.
    debug
        Show a traceback on failure.
    """
    from kvtui.corpus.datasets import load_corpus
    from kvtui.corpus.text import ReadOptions, by_reason

    if not paths or not all(paths):
        raise UsageError("No text is named. Give files, folders, globs or a git URL: `kvtui text notes/`.")
    if paths == ("niah",):
        raise UsageError("niah is made to fit a model's tokens. See it in the app, or name a file as ./niah.")
    options = Options(dataset=list(paths), encoding=encoding, exclude=exclude, cache_dir=cache_dir)
    settings, reporter = options.settings(None), Reporter()
    require_text(settings.dataset, "print")
    if refresh:
        fetch_again(settings)
    protect_caches(cache_root(settings.cache_dir))
    downloads = downloads_folder(settings.cache_dir)
    corpus = load_corpus(settings.dataset, 0, len, downloads, _cloning_job(reporter), ReadOptions.of(settings))
    reporter.clear()
    for block in corpus.text():
        if sys.stdout.isatty():
            sys.stdout.write(printable(block))
        else:
            sys.stdout.buffer.write(block.encode())
        if stdout_failure():
            return
    for note in corpus.all_notes():
        reporter.say(note)
    for why, names in by_reason(corpus.all_skipped()).items():
        reporter.say(f"Skipped, {why}: {', '.join(names)}")


def check_text(settings: Settings, options: Options, reporter: Reporter | None = None) -> None:
    """Refuse a missing text or a damaged model file before torch is imported, which takes seconds."""
    from kvtui.corpus.datasets import check_local
    from kvtui.corpus.text import ReadOptions

    refuse_stdin(sources_of(settings.dataset))
    require_sound_file(settings.model)
    protect_caches(cache_root(settings.cache_dir))  # or a folder that holds the caches would be read with them
    if options.refresh:
        fetch_again(settings, reporter)
    if settings.saved is None:  # a saved cache holds its own tokens
        check_local(settings.dataset, ReadOptions.of(settings))


def refuse_stdin(sources: list[str]) -> None:
    if STDIN in sources and not os.path.lexists(STDIN):
        raise UsageError('Only `ask` reads its text from stdin: kvtui ask "What is this?" -d -. Or name a file.')


def fetch_again(settings: Settings, reporter: Reporter | None = None) -> None:
    from kvtui.corpus.datasets import refresh_clones

    reporter = reporter or Reporter()
    try:
        refresh_clones(settings.dataset, downloads_folder(settings.cache_dir), _cloning_job(reporter))
    finally:
        reporter.clear()


def _cloning_job(reporter: Reporter) -> Job:
    """Return a job that reports the progress of cloning only. Listing files is too quick to be worth a line."""

    def report(event: Event) -> None:
        if isinstance(event, Progress) and event.label.startswith("Cloning"):
            reporter(event)

    return Job(report)
