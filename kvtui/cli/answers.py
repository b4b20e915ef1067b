"""Print answers and their sources on stdout, as text or JSON, for a pipe and for `ask`."""

import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from rich.cells import cell_len, set_cell_size

from kvtui.cli.console import Reporter, print_json
from kvtui.cli.last_used import mark_used_here
from kvtui.cli.streams import stdout_failure
from kvtui.errors import KvtuiError
from kvtui.job import Job
from kvtui.messages import Answered, AnswerStarted, Branch, Event, Settings, Status, TailChecked, Tokens
from kvtui.messages.calls import Opened
from kvtui.messages.citations import READS_AS_ZERO, WEAK_SUPPORT, Citation, is_weak, source_fields
from kvtui.messages.error_bar import HIGH_ERROR, error_phrase, is_high
from kvtui.recording.run import RunRecorder
from kvtui.units import printable

STALE = "The files are gone or cannot be read, so this answer is from the text as it was prefilled."
_LOWER_IT = f" {HIGH_ERROR} Lower --tolerance, or ask again with -r full."
_LEAST_TEXT = 20  # columns for a source's text, however long its place is


def source_lines(sources: list[Citation], width: int | None) -> Iterator[str]:
    """Format a line for each source, cut to `width` columns. Sources that would show as 0% are left out."""
    sources = sources[:1] + [source for source in sources[1:] if source.share > READS_AS_ZERO]
    places = [printable(source.place) for source in sources]
    widest = max(map(cell_len, places), default=0)
    for source, place in zip(sources, places, strict=True):
        start = f"{source.share:5.0%}  {set_cell_size(place, widest)}  "
        text = " ".join(printable(source.text).split())
        if width and cell_len(text) > (room := max(_LEAST_TEXT, width - cell_len(start) - 1)):
            text = set_cell_size(text, room - 1) + "…"
        yield (start + text).rstrip()


class _Printer:
    def __init__(self, reporter: Reporter, as_json: bool) -> None:
        self._reporter, self._as_json = reporter, as_json
        self.details: dict[str, Any] = {}
        self.conversation = self.retriever = ""
        self.answered: Answered | None = None
        self.stop, self._begun = threading.Event(), False

    def __call__(self, event: Event) -> None:
        if isinstance(event, Tokens) and not self._as_json:
            self._reporter.clear()
            text = printable("".join(step.text for step in event.steps))
            text = text if self._begun else text.lstrip()
            self._begun = self._begun or bool(text)
            print(text, end="", flush=True)
            if stdout_failure():
                self.stop.set()
        elif isinstance(event, Answered):
            self.answered = event
            if not self._as_json:
                print(flush=True)
        elif isinstance(event, AnswerStarted):
            self.conversation, self.answered, self._begun = event.conversation, None, False
            self.details.pop("attention_error", None)
        elif isinstance(event, Branch) and event.note:
            self._reporter.say(event.note)
        elif isinstance(event, Status):
            self.retriever = event.settings.retriever
            self.details |= {"kernel": event.kernel, "attention": event.attention}
        elif isinstance(event, TailChecked):
            self.details["attention_error"] = {"without_tail": event.without_tail, "with_tail": event.with_tail}
            self._reporter.warn(
                f"Attention error: {event.without_tail:.2%} without tailM, {event.with_tail:.2%} with it."
            )
        else:
            self._reporter(event)


class Answerer:
    """Prints answers from an engine's events, whichever process it runs in."""

    def __init__(self, reporter: Reporter, as_json: bool, with_sources: bool, stale: bool | None = None) -> None:
        """`stale` says whether the text's files could not be read. It is None in a pipe, which always reads them."""
        self._reporter, self._as_json, self._with_sources, self._stale = reporter, as_json, with_sources, stale
        self._printer = _Printer(reporter, as_json)

    @contextmanager
    def listening(self, settings: Settings) -> Iterator[Job]:
        """Yield the job whose events are printed and recorded. It stops when the reader of stdout has closed it."""
        with closing(recorder := RunRecorder(settings)):
            self._recorder = recorder
            try:
                yield Job(recorder.before(self._printer), self._printer.stop)
            finally:
                self._reporter.clear()
        if recorder.failure:
            raise KvtuiError("Every prompt was answered, but the recording is not whole; the reason is above.")

    @property
    def needs_picks(self) -> bool:
        return self._recorder.wanted or self._with_sources

    def announce(self, opened: Opened) -> None:
        self._opened = opened
        mark_used_here(Path(opened.folder))
        self._reporter.say(
            f"{opened.context_tokens:,} tokens of context, {opened.prefilled_tokens:,} of them prefilled now, "
            f"in {opened.folder}"
        )

    def conclude(self, is_saved: bool = False) -> Answered | None:
        """Print what follows the latest answer: its sources, or its JSON. Returns None if it was stopped."""
        self._reporter.clear()
        if (answered := self._printer.answered) is None or answered.finish in ("stopped", "undone"):
            return None
        if self._as_json:
            print_json(self._fields(answered, is_saved))
        elif self._with_sources and answered.support is not None:  # without files there is nothing to cite
            width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
            heading = "Sources:" if answered.sources else "Sources: none. The answer read nothing of the text."
            warning = [STALE] * bool(self._stale) + [WEAK_SUPPORT] * is_weak(answered.support)
            print("", *warning, heading, *source_lines(answered.sources, width), sep="\n", flush=True)
        if not self._as_json and (error := answered.estimated_error) is not None:
            tell = self._reporter.warn if is_high(error) else self._reporter.say
            tell(f"This answer is {error_phrase(error)}." + _LOWER_IT * is_high(error))
        return answered

    def _fields(self, answered: Answered, is_saved: bool) -> dict[str, Any]:
        opened = self._opened
        cited = {
            "sources": source_fields(answered.sources),
            "support": answered.support,
            "weak_support": is_weak(answered.support),
        }
        conversation = self._printer.conversation if is_saved else None
        of_ask = {"stale": self._stale, "conversation": conversation, "engine": opened.engine}
        return {
            "prompt": answered.prompt,
            "answer": answered.answer.strip(),
            "retriever": self._printer.retriever,
            "ran_as": answered.retrievers[0],
            "context_tokens": opened.context_tokens,
            "prefilled_tokens": opened.prefilled_tokens,
            "new_tokens": answered.new_tokens,
            "first_token_s": answered.first_token_s,
            "tokens_per_s": answered.tokens_per_s,
            "rounds": answered.rounds,
            "drafted_tokens": answered.drafted_tokens,
            "accepted_tokens": answered.accepted_tokens,
            "finish": answered.finish,
            "streamed_bytes": answered.streamed_bytes,
            "estimated_error": answered.estimated_error,
            "left_out": opened.left_out or None,
            "model": opened.model,
            "random_weights": opened.random_weights,
            "device": opened.device,
            **({"recording": str(self._recorder.path)} if self._recorder.path else {}),
            **({} if self._stale is None else of_ask),
            **self._printer.details,
            **(cited if self._with_sources else {}),
        }
