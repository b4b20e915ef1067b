"""`kvtui ask`: one question, put to the text that is named, or else to the one used last."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from kvtui.chat.history import ConversationStore, Summary
from kvtui.chat.mentions import is_in_plain_sight, mentioned, to_add
from kvtui.cli.answers import STALE, Answerer
from kvtui.cli.client import Client, end_kept_engine
from kvtui.cli.console import Reporter, describe_text, headless
from kvtui.cli.last_used import LastUsed, last_used
from kvtui.cli.options import Options
from kvtui.cli.streams import is_input_waiting
from kvtui.corpus.changes import ChangeFinder
from kvtui.corpus.datasets import CHOICES, check_local
from kvtui.corpus.decoding import decode_text
from kvtui.corpus.git import clone_folder
from kvtui.corpus.names import (
    STDIN,
    as_path,
    cache_root,
    downloads_folder,
    is_git_url,
    is_stdin_copy,
    join_sources,
    sources_of,
)
from kvtui.corpus.reading import MOST_PARSED
from kvtui.corpus.text import ReadOptions
from kvtui.errors import KvtuiError, UsageError
from kvtui.job import Job
from kvtui.kv import stdin
from kvtui.kv.manifest import prefilled_ns, read_manifest
from kvtui.messages import BUILT_IN_DATASETS, NO_TEXT, Ask, Changes, Settings, ToAdd, require_prompt_length
from kvtui.messages.calls import Opened, Question
from kvtui.session.environment import conversations_path
from kvtui.units import counted, format_bytes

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


def files_to_add(paths: list[str], argument: str, reporter: Reporter) -> tuple[ToAdd, ...]:
    """--add, and the `@path`s of a question that is an argument. A script may have put another's words there."""
    if not all(paths):
        raise UsageError("--add is empty. Give a file, a folder or a glob.")
    found = [to_add(paths)] if paths else []
    for each in mentioned(argument):
        if is_in_plain_sight(each):
            found.append(each)
        else:
            reporter.warn(f"Warning: {each.mention} is hidden or outside this folder, so it stays text. Use --add.")
    return tuple(found)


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


def read_schema(given: str) -> dict[str, Any]:
    """Read --schema, which is JSON or a file's name, and refuse a faulty one before the model loads."""
    from kvtui.chat.schemas import checked

    try:
        schema = msgspec.json.decode(given if given.lstrip().startswith("{") else _read_file(given))
        if not isinstance(schema, dict):
            raise UsageError('--schema is not a JSON object. Give one, such as {"type": "object"}.')
        checked(schema, lenient=False)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"--schema is not valid JSON: {error}. Correct it.") from error
    return schema


def _read_file(name: str) -> str:
    try:
        with as_path(name).open("rb") as file:
            return decode_text(file.read(MOST_PARSED)) or ""
    except OSError as error:
        raise UsageError(f"Cannot read --schema {name[:200]}: {error.strerror}. Give a file, or JSON.") from error


def earlier_conversation(settings: Settings, wanted: str | None, reporter: Reporter) -> Summary:
    """The conversation with this id, or else the last one."""
    root = cache_root(settings.cache_dir)
    with closing(ConversationStore(conversations_path(), warn=reporter.warn)) as store:
        if (found := store.last(root) if wanted is None else store.find(wanted)) is None:
            raise KvtuiError(f"No conversation about a cache in {root} is saved. Leave out --continue to begin one.")
    return found


def on_earlier_cache(settings: Settings, options: Options, conversation: Summary | None) -> Settings:
    """Fill in unset options from the conversation's cache, or from the text and the model used last."""
    if conversation:
        settings = LastUsed(conversation.place, conversation.place.origin).continued(settings, options.named())
    elif last := last_used(settings):
        settings = last.applied_to(settings, options.named())
    elif not (options.dataset or options.model):
        root = cache_root(settings.cache_dir)
        raise KvtuiError(
            f"There is no cache in {root} yet. Name a text with -d, or try -d niah. -d none needs no text."
        )
    return replace(settings, saved=None) if options.refresh else settings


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
    question: Ask,
    settings: Settings,
    options: Options,
    earlier: Summary | None,
    with_sources: bool,
    saves: bool,
    schema: dict[str, Any] | None,
    keep_s: float,
    reporter: Reporter,
) -> None:
    if earlier:
        reporter.say(f"Going on with “{earlier.title[:60]}”.")
    if not (options.dataset and options.model):
        about = "with no text" if settings.dataset == NO_TEXT else f"about {describe_text(settings.dataset)}"
        reporter.say(f"Asking {settings.model} {about}.")
    if (options.dataset == [NO_TEXT] or (earlier and not options.dataset)) and is_input_waiting():
        reporter.warn("stdin is not read. Add `-d -` to ask about it.")
    current, why_stale = with_current_files(settings)
    if why_stale:
        reporter.warn(f"Warning: {STALE} {why_stale}")
    elif current.saved != settings.saved:
        reporter.say("The files may have changed since the prefill, so they are read again.")
    answerer = Answerer(reporter, options.json, with_sources, stale=bool(why_stale))

    def on_open(opened: Opened) -> None:
        answerer.announce(opened)
        refuse_unread_stdin(options, earlier is not None)  # a slow command may have written by now

    with answerer.listening(current) as job:
        conversation, watching = earlier.id if earlier else None, answerer.needs_picks or saves or bool(earlier)
        _put(Question(current, question, schema, conversation, saves, watching, keep_s), job, on_open, reporter)
        if (answered := answerer.conclude(saves)) and answered.finish in _CUT_SHORT:
            cut = _CUT_SHORT[answered.finish].format(counted(answered.new_tokens, "token"))
            if schema is not None:
                raise KvtuiError(f"The JSON may be incomplete. {cut}")
            reporter.warn(cut)


def _put(question: Question, job: Job, on_open: Callable[[Opened], None], reporter: Reporter) -> None:
    """Have a running engine answer, or else this process."""
    try:
        if not Client(question, job, on_open, reporter).ask():
            with headless(reporter, job, question.settings) as (session, _):
                from kvtui.session.answering import answer_question

                answer_question(session, question, "caller", job, on_open)
                session.close()
    finally:
        if not question.keep_s:
            end_kept_engine(force=False)
