"""`kvtui ask`: one question, put to the text that is named, or else to the one used last."""

import re
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from msgspec.structs import asdict, replace

from kvtui.chat.history import ConversationStore, Summary
from kvtui.cli.answers import STALE, Answerer
from kvtui.cli.console import Reporter, describe_text
from kvtui.cli.options import Options
from kvtui.cli.streams import is_input_waiting
from kvtui.corpus.changes import ChangeFinder
from kvtui.corpus.datasets import CHOICES, check_local
from kvtui.corpus.decoding import decode_text
from kvtui.corpus.git import clone_folder
from kvtui.corpus.names import (
    STDIN,
    cache_root,
    downloads_folder,
    from_anywhere,
    is_git_url,
    is_stdin_copy,
    join_sources,
    sources_of,
)
from kvtui.corpus.reading import MOST_PARSED
from kvtui.corpus.text import ReadOptions
from kvtui.errors import Interrupted, KvtuiError, UsageError
from kvtui.job import Job
from kvtui.kv import stdin
from kvtui.kv.manifest import MANIFEST, Origin, last_used_cache, prefilled_ns, read_manifest
from kvtui.messages import BUILT_IN_DATASETS, Changes, Settings, require_prompt_length
from kvtui.session.environment import conversations_path
from kvtui.units import counted, format_bytes

# When a flag names another text or model, these settings of the earlier cache no longer apply.
_DEPENDENT_SETTINGS = {"dataset": ("context", "encoding", "exclude"), "model": ("dtype", "weights")}
_CUT_SHORT = {
    "length": "The answer was cut after {}. Allow a longer one with -g.",
    "window": "The answer was cut after {}, where the model's window is full. Ask without --continue.",
}


def read_question(given: str, options: Options) -> str:
    reads_text = STDIN in (options.dataset or ())
    if given == STDIN and reads_text:
        raise UsageError("stdin can be the question or the text, but not both. Write out the question, or name a file.")
    if given == STDIN:
        if (question := decode_text(_read_stdin("question"))) is None:
            raise KvtuiError("The question on stdin is not text. Give it as UTF-8 or UTF-16.")
    elif found := re.search("[\udc80-\udcff]", question := given):
        raise UsageError(f"The question is not UTF-8 at character {found.start() + 1}. Convert it to UTF-8.")
    if not question.strip():
        raise UsageError('The question is empty. Give one: kvtui ask "What is this about?"')
    require_prompt_length(question)
    return re.sub(r"\A\s*\n", "", question).rstrip()  # the first line keeps its indentation


def _read_stdin(what: str) -> bytes:
    if sys.stdin.isatty():
        print(f"Type the {what}, and end it with Ctrl+D on a line of its own.", file=sys.stderr, flush=True)
    if len(data := sys.stdin.buffer.read(MOST_PARSED + 1)) > MOST_PARSED:
        raise KvtuiError(
            f"The {what} passes the limit of {format_bytes(MOST_PARSED)} for stdin. Save it, and name the file with -d."
        )
    return data


def refuse_unread_stdin(options: Options, go_on: bool) -> None:
    """Refuse piped input without `-d -`. The user expects an answer about it, not about the text used last."""
    if not (options.dataset or go_on) and is_input_waiting():
        raise UsageError(
            "Data is waiting on stdin, and no text is named. Add `-d -` to ask about it, or `</dev/null` to ignore it."
        )


def last_conversation(settings: Settings) -> Summary:
    root = cache_root(settings.cache_dir)
    with closing(ConversationStore(conversations_path())) as store:
        if (last := store.last(root)) is None:
            raise KvtuiError(f"No conversation about a cache in {root} is saved. Leave out --continue to begin one.")
    return last


def on_earlier_cache(settings: Settings, options: Options, conversation: Summary | None) -> Settings:
    """Fill in unset options from the conversation's cache or, with no -d or -m, from the cache used last."""
    if conversation:
        folder, origin = Path(conversation.place.folder), conversation.place.origin
    elif options.dataset or options.model:
        return settings
    elif last := last_used_cache(root := cache_root(settings.cache_dir)):
        folder, origin = last[0], last[1].origin
    else:
        raise KvtuiError(f"There is no cache in {root} yet. Name a text with -d, or try the built-in one: -d niah.")
    chosen = options.named() & {*Origin.__struct_fields__}
    for name, others in _DEPENDENT_SETTINGS.items():
        if name in chosen and not _is_same(name, settings, origin):
            chosen.update(others)
    settings = replace(settings, **{name: value for name, value in asdict(origin).items() if name not in chosen})
    as_saved = not (options.dataset or options.refresh) and all(_is_same(name, settings, origin) for name in chosen)
    return replace(settings, saved=str(folder)) if as_saved and (folder / MANIFEST).exists() else settings


def _is_same(name: str, settings: Settings, origin: Origin) -> bool:
    value = from_anywhere(settings.dataset) if name == "dataset" else getattr(settings, name)
    return bool(value == getattr(origin, name))


@contextmanager
def with_stdin(settings: Settings) -> Iterator[Settings]:
    """Save stdin to a file, and yield settings that name that file in place of `-d -`."""
    if STDIN not in (sources := sources_of(settings.dataset)):
        yield settings
        return
    if not (data := _read_stdin("text")).strip():
        raise KvtuiError("stdin is empty, so `-d -` has no text. Check the command before the pipe.")
    with stdin.kept(data, cache_root(settings.cache_dir)) as path:
        try:
            yield replace(settings, dataset=join_sources(str(path) if each == STDIN else each for each in sources))
        except KvtuiError as error:  # errors should name stdin, not the copy
            error.args = (str(error).replace(str(path), "stdin"),)
            raise


def with_current_files(settings: Settings) -> tuple[Settings, str]:
    """Drop the saved cache if its files have changed. If they cannot be read, keep it, and also return the reason."""
    sources = sources_of(settings.dataset)
    if settings.saved is None or settings.dataset in BUILT_IN_DATASETS or all(map(is_stdin_copy, sources)):
        return settings, ""
    manifest = read_manifest(folder := Path(settings.saved))
    if manifest is None or not manifest.files:
        return settings, ""
    downloads, options = downloads_folder(settings.cache_dir), ReadOptions.of(settings)
    try:
        if all(file.digest for file in manifest.files):  # the oldest manifests have no digests
            finder = ChangeFinder(manifest.files, prefilled_ns(folder))
            if finder.on_disk(settings.dataset, downloads, Job(), options) == Changes():
                return settings, ""
        on_disk = (str(clone_folder(source, downloads)) if is_git_url(source) else source for source in sources)
        check_local(join_sources(on_disk), options)
    except KvtuiError as error:
        return settings, str(error).removesuffix(CHOICES).rstrip()
    return replace(settings, saved=None), ""


def run_ask(
    question: str, settings: Settings, options: Options, earlier: Summary | None, with_sources: bool, saves: bool
) -> None:
    reporter = Reporter()
    if earlier:
        reporter.say(f"Going on with “{earlier.title[:60]}”.")
    if not options.dataset:
        reporter.say(f"Asking {settings.model} about {describe_text(settings.dataset)}.")
        if earlier and is_input_waiting():
            reporter.say("stdin is not read. Add `-d -` to ask about it.")
    current, why_stale = with_current_files(settings)
    if why_stale:
        reporter.say(f"Warning: {STALE} {why_stale}")
    elif current.saved != settings.saved:
        reporter.say("The files may have changed since the prefill, so they are read again.")
    answerer = Answerer(reporter, options.json, with_sources, stale=bool(why_stale))
    store = ConversationStore(conversations_path(), via="ask", warn=reporter.say, read_only=not saves)
    with closing(store), answerer.opening(current, store if saves or earlier else None) as (session, job):
        refuse_unread_stdin(options, earlier is not None)  # a slow command may have written by now
        if earlier:
            session.resume(earlier.id, job)
        with suppress(Interrupted):
            answered = answerer.ask(question)
            if answered.finish in _CUT_SHORT:
                reporter.say(_CUT_SHORT[answered.finish].format(counted(answered.new_tokens, "token")))
