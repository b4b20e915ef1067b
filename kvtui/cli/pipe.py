"""Answer each line of stdin on stdout, in a conversation of its own."""

import codecs
import sys
from collections.abc import Iterable, Iterator

from kvtui.cli.answers import Answerer
from kvtui.cli.console import Reporter, headless
from kvtui.cli.streams import stdout_failure
from kvtui.corpus.decoding import decode_text
from kvtui.corpus.reading import MOST_PARSED
from kvtui.errors import Interrupted, KvtuiError
from kvtui.messages import MAX_PROMPT, Done, NewConversation, Settings, require_prompt_length
from kvtui.units import format_bytes


def _prompts() -> Iterator[str]:
    """Read prompts line by line, so that a program can wait for each answer. UTF-16 input has to be read whole."""
    while line := sys.stdin.buffer.readline(MOST_PARSED + 1):
        if line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in line:
            line += sys.stdin.buffer.read(MOST_PARSED + 1 - len(line))
        if len(line) > MOST_PARSED:
            raise KvtuiError(
                f"The input passes the limit of {format_bytes(MOST_PARSED)} for one line, or for all of it in UTF-16. "
                "Give one question on each line, and name the text with -d."
            )
        if (text := decode_text(line)) is None:
            raise KvtuiError("The input is not text. Give one question on each line, as UTF-8 or UTF-16.")
        yield from filter(None, map(str.strip, text.split("\n")))


def _checked_prompts(reporter: Reporter) -> Iterable[str]:
    """If stdin is a file, read it now, so that its faults are reported before a prefill that may take minutes."""
    if not sys.stdin.buffer.seekable() or sys.stdin.isatty():
        return _prompts()
    prompts = list(_prompts())
    if prompts and min(map(len, prompts)) > MAX_PROMPT:
        require_prompt_length(prompts[0])
    if too_long := sum(len(prompt) > MAX_PROMPT for prompt in prompts):
        reporter.say(f"{too_long:,} of the prompts pass the limit of {MAX_PROMPT:,} characters and get no answer.")
    return prompts


def run_pipe(settings: Settings, as_json: bool, with_sources: bool) -> None:
    prompts = _checked_prompts(reporter := Reporter())
    answerer, failures = Answerer(reporter, as_json, with_sources), 0
    with answerer.listening(settings) as job, headless(reporter, job, settings) as (session, _):
        session.watching = answerer.needs_picks
        session.open(settings, job, strict=True)
        answerer.announce(session.describe("caller"))
        for prompt in prompts:
            session.conversation.reset()
            job.emit(Done(NewConversation()))
            try:
                session.ask(prompt, job)
            except Interrupted:
                break
            except KvtuiError as error:  # one prompt that is too long should not cost the others their answers
                reporter.say(f"Not answered: {prompt[:40]}…: {error}")
                failures += 1
                continue
            answerer.conclude()
            if with_sources and not as_json:
                print(flush=True)  # separates these sources from the next answer
            if stdout_failure():  # nobody is reading the answers any more
                break
        session.close()
        if failures:
            raise KvtuiError(f"{failures} of the prompts could not be answered; the reasons are above.")
