"""Print answers and their sources on stdout, as text or JSON, for a pipe and for `ask`."""

import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

from rich.cells import cell_len, set_cell_size

from kvtui.cli.console import Reporter, headless, print_json
from kvtui.cli.last_used import mark_used_here
from kvtui.cli.streams import stdout_failure
from kvtui.errors import KvtuiError
from kvtui.job import Job
from kvtui.messages import Answered, AnswerStarted, Branch, Event, Settings, Status, TailChecked, Tokens
from kvtui.messages.citations import READS_AS_ZERO, WEAK_SUPPORT, Citation, is_weak, source_fields
from kvtui.messages.error_bar import HIGH_ERROR, error_phrase, is_high
from kvtui.recording.run import RunRecorder
from kvtui.units import printable

if TYPE_CHECKING:
    from kvtui.chat.history import ConversationStore
    from kvtui.session.session import Session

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
        self.conversation = ""
        self.stop = threading.Event()
        self.begin()

    def begin(self) -> None:
        self._begun = False
        self.details.pop("attention_error", None)

    def __call__(self, event: Event) -> None:
        if isinstance(event, Tokens) and not self._as_json:
            self._reporter.clear()
            text = printable("".join(step.text for step in event.steps))
            text = text if self._begun else text.lstrip()
            self._begun = self._begun or bool(text)
            print(text, end="", flush=True)
            if stdout_failure():
                self.stop.set()
        elif isinstance(event, Answered) and not self._as_json:
            print(flush=True)
        elif isinstance(event, AnswerStarted):
            self.conversation = event.conversation
        elif isinstance(event, Branch) and event.note:
            self._reporter.say(event.note)
        elif isinstance(event, Status):
            self.details |= {"kernel": event.kernel, "attention": event.attention}
        elif isinstance(event, TailChecked):
            self.details["attention_error"] = {"without_tail": event.without_tail, "with_tail": event.with_tail}
            self._reporter.warn(
                f"Attention error: {event.without_tail:.2%} without tailM, {event.with_tail:.2%} with it."
            )
        else:
            self._reporter(event)


class Answerer:
    """Opens a cache, and prints the answers to questions about it."""

    def __init__(self, reporter: Reporter, as_json: bool, with_sources: bool, stale: bool | None = None) -> None:
        """`stale` says whether the text's files could not be read. It is None in a pipe, which always reads them."""
        self._reporter, self._as_json, self._with_sources, self._stale = reporter, as_json, with_sources, stale
        self._printer = _Printer(reporter, as_json)

    @contextmanager
    def opening(
        self, settings: Settings, history: "ConversationStore | None" = None
    ) -> Iterator[tuple["Session", Job]]:
        with (
            closing(recorder := RunRecorder(settings)),
            headless(self._reporter, recorder.before(self._printer), self._printer.stop, history, settings) as engine,
        ):
            session, job = engine
            self._session, self._job, self._recorder = session, job, recorder
            session.watching = recorder.wanted or self._with_sources or history is not None
            session.open(settings, job, strict=True)
            mark_used_here(session.plan.folder)
            self._is_saved = history is not None and not history.read_only
            self._reporter.say(
                f"{session.plan.length:,} tokens of context, {session.prefilled:,} of them prefilled now, "
                f"in {session.plan.folder}"
            )
            yield session, job
            session.close()
        if recorder.failure:
            raise KvtuiError("Every prompt was answered, but the recording is not whole; the reason is above.")

    def ask(self, prompt: str, schema: dict[str, Any] | None = None) -> Answered:
        """Answer and print one prompt. Raises `Interrupted` if the reader of stdout has closed it."""
        self._printer.begin()
        answered = self._session.ask(prompt, self._job, schema=schema)
        self._reporter.clear()
        if self._as_json:
            print_json(self._fields(prompt, answered))
        elif self._with_sources:
            width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
            heading = "Sources:" if answered.sources else "Sources: none. The answer read nothing of the text."
            warning = [STALE] * bool(self._stale) + [WEAK_SUPPORT] * is_weak(answered.support)
            print("", *warning, heading, *source_lines(answered.sources, width), sep="\n", flush=True)
        if not self._as_json and (error := answered.estimated_error) is not None:
            tell = self._reporter.warn if is_high(error) else self._reporter.say
            tell(f"This answer is {error_phrase(error)}." + _LOWER_IT * is_high(error))
        return answered

    def _fields(self, prompt: str, answered: Answered) -> dict[str, Any]:
        session, plan = self._session, self._session.plan
        cited = {
            "sources": source_fields(answered.sources),
            "support": answered.support,
            "weak_support": is_weak(answered.support),
        }
        of_ask = {"stale": self._stale, "conversation": self._printer.conversation if self._is_saved else None}
        return {
            "prompt": prompt,
            "answer": answered.answer.strip(),
            "retriever": session.settings.retriever,
            "ran_as": answered.retrievers[0],
            "context_tokens": plan.length,
            "prefilled_tokens": session.prefilled,
            "new_tokens": answered.new_tokens,
            "first_token_s": answered.first_token_s,
            "tokens_per_s": answered.tokens_per_s,
            "rounds": answered.rounds,
            "drafted_tokens": answered.drafted_tokens,
            "accepted_tokens": answered.accepted_tokens,
            "finish": answered.finish,
            "streamed_bytes": answered.streamed_bytes,
            "estimated_error": answered.estimated_error,
            "left_out": plan.text.left_out or None,
            "model": plan.config.name,
            "random_weights": plan.config.folder is None,
            "device": str(plan.device),
            **({"recording": str(self._recorder.path)} if self._recorder.path else {}),
            **({} if self._stale is None else of_ask),
            **self._printer.details,
            **(cited if self._with_sources else {}),
        }
