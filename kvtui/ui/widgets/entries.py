"""The conversation's entries as rows: notes, questions, and answers as they stream in."""

import re
from typing import TYPE_CHECKING

from kvtui.messages import Answered, TailChecked
from kvtui.messages.citations import WEAK_SUPPORT, is_weak
from kvtui.messages.error_bar import HIGH_ERROR, error_phrase, is_high
from kvtui.ui.actions import key_of
from kvtui.ui.inspector.answers import AnswerTokens
from kvtui.ui.phrases import FAINT, MUTED, keep_end, one_line, percent
from kvtui.ui.widgets.rows import ADDED, Row, flowed, prefixed
from kvtui.units import counted, format_bytes, format_duration

if TYPE_CHECKING:
    from kvtui.chat.markdown import Node
    from kvtui.ui.widgets.markdown import GrowingMarkdown

ENDINGS = {
    "undone": "cut short; the model has forgotten this turn",
    "stopped": "stopped",
    "length": f"cut at the limit on new tokens (/continue goes on, {key_of('settings')} raises it)",
    "window": "the model's window is full (/trim drops the oldest turns)",
}
COMPARE = f"{HIGH_ERROR} {key_of('compare')} compares this answer with full attention."
BAND = "on $primary 15%"
REASONING, WARNING, QUESTION = f"italic {MUTED}", "$text-warning", f"bold {BAND}"
MAX_QUESTION = 2000  # characters that are shown
NAMED_SOURCES, WORTH_NAMING = 3, 0.05
FENCE_END = re.compile(r"\r?\n[ >]*(```+|~~~+)(?= *(\r?\n|$))")
DOT = Row.added(" · ", MUTED)


class TranscriptEntry:
    """A plain note in the transcript, and the base class of questions and answers."""

    def __init__(self, text: str = "", style: str = "") -> None:
        self.text, self.style = text, style
        self.turn: AnswerTokens | None = None
        self._wrapped: tuple[int, list[Row]] | None = None

    def rows(self, width: int) -> list[Row]:
        if self._wrapped is None or self._wrapped[0] != width:
            self._wrapped = width, self.wrap(width)
        return self._wrapped[1]

    def changed(self) -> None:
        self._wrapped = None

    def wrap(self, width: int) -> list[Row]:
        return [*Row.written(self.text, self.style).wrapped(width), Row()]

    def selected(self, rows: list[Row]) -> str:
        """The original text of these parts of its rows."""
        offsets = [offset for row in rows for offset in row.offsets if offset != ADDED]
        return self.between(min(offsets), max(offsets) + 1) if offsets else ""

    def between(self, start: int, stop: int) -> str:
        return self.text[start:stop]


class QuestionEntry(TranscriptEntry):
    def __init__(self, text: str) -> None:
        super().__init__(text, QUESTION)
        self.branch = (1, 1)

    def wrap(self, width: int) -> list[Row]:
        shown = Row.written(self.text[:MAX_QUESTION], QUESTION)
        if (more := len(self.text) - MAX_QUESTION) > 0:
            shown += Row.added(f"… and {more:,} more characters", QUESTION)
        rows = prefixed(
            shown.wrapped(width - 2), Row.added("› ", f"$text-accent {QUESTION}"), Row.added("  ", QUESTION)
        )
        if self.branch[1] > 1:
            arrow = f"$text-accent {QUESTION} @click=app.perform('branch', '{{}}')"
            which = Row.added("{} of {}".format(*self.branch), BAND)
            flip = Row.added(" ‹ ", arrow.format(-1)) + which + Row.added(" › ", arrow.format(1))
            last = rows.pop() if rows[-1].width + flip.width <= width else Row()
            rows.append(last.padded(width - flip.width, QUESTION) + flip)
        return [row.padded(width, QUESTION) for row in rows]  # its answer follows directly


class AnswerEntry(TranscriptEntry):
    turn: AnswerTokens

    def __init__(self, turn: AnswerTokens, thinking: bool) -> None:
        super().__init__()
        self.turn, self.thinking = turn, thinking
        self.warnings: list[str] = []
        self.figures: list[str] = []
        self.remarks: list[tuple[str, str]] = []
        self._markdown: GrowingMarkdown | None = None

    def catch_up(self) -> None:
        self.text = "".join(self.turn.pieces)

    def parts(self) -> tuple[slice, int]:
        """The reasoning, and where the reply starts."""
        from kvtui.chat.markdown import OPENS_REASONING, split_reasoning

        if self.turn.running and OPENS_REASONING.startswith(self.text.lstrip()):
            return slice(0, 0), len(self.text)
        return split_reasoning(self.text, self.thinking)

    @property
    def reply(self) -> str:
        return self.text[self.parts()[1] :]

    def code_blocks(self) -> "list[tuple[Node, str]]":
        """The code blocks, each with its original text. Their offsets count from the reply's start."""
        from kvtui.chat.markdown import code_blocks, parse

        fences = [node for block in parse(self.reply) for node in block.walk() if node.kind == "fence"]
        return list(zip(fences, code_blocks(self.reply), strict=True))

    def wrap(self, width: int) -> list[Row]:
        from kvtui.ui.widgets.markdown import GrowingMarkdown  # the first window does not wait for its libraries

        reasoning, reply = self.parts()
        rows: list[Row] = []
        if thought := self.text[reasoning].lstrip():
            bar = Row.added("│ ", FAINT)
            rows += prefixed(
                Row.written(thought.rstrip(), REASONING, reasoning.stop - len(thought)).wrapped(width - 2), bar, bar
            )
        if self._markdown is None or self._markdown.width != width:
            self._markdown = GrowingMarkdown(width)
        rows += self._markdown.rows(self.text, reply, self.turn.running)
        foot: list[Row] = []
        for warning in self.warnings:
            foot += prefixed(Row.added(warning, WARNING).wrapped(width - 2), Row.added("! ", WARNING))
        foot += flowed(self.sources(width), width, DOT) + flowed(
            (Row.added(each, MUTED) for each in self.figures), width, DOT
        )
        foot += [row for text, style in self.remarks for row in Row.added(text, style).wrapped(width)]
        return [*rows, *[Row()] * bool(foot and len(rows) > 3), *foot, Row()]

    def sources(self, width: int) -> list[Row]:
        parts = [
            Row.added(
                keep_end(one_line(cited.place), max(width - 10, 8)), f"$text-primary @click=screen.open_cited({rank})"
            )
            + Row.added(f" {percent(cited.share)}", MUTED)
            for rank, cited in enumerate(self.turn.cited[:NAMED_SOURCES])
            if not rank or cited.share >= WORTH_NAMING
        ]
        return [Row.added("from ", MUTED) + parts[0], *parts[1:]] if parts else []

    def between(self, start: int, stop: int) -> str:
        """Code comes without its fence and its list's indentation. Markdown comes with the marks around it."""
        text, reply = self.text, self.parts()[1]
        opening, closing = start, None
        for fence in (fence for fence, _ in self.code_blocks() if fence.offsets):
            first, last = fence.offsets[0] + reply, fence.offsets[-1] + reply
            if first <= start and stop <= last + 1:
                own = zip(fence.text, (offset + reply for offset in fence.offsets), strict=True)
                return "".join(
                    "\r\n" if text.startswith("\r\n", at) else each for each, at in own if start <= at < stop
                )
            opening = fence.start + reply if start == first else opening
            closing = FENCE_END.match(text, stop) if first < stop <= last else closing
        shown = {offset for row in (self._wrapped or (0, []))[1] for offset in row.offsets}
        if all(at in shown or text[at].isspace() for at in range(opening, stop)):
            return text[start:stop]
        while opening > reply and opening - 1 not in shown and text[opening - 1] != "\n":
            opening -= 1
        end = stop
        while end < len(text) and end not in shown and text[end] not in "\r\n":
            end += 1
        return text[opening if text[opening:start].strip() else start : stop] + (
            closing[0] if closing else text[stop:end].rstrip()
        )

    def finish(self, answered: Answered) -> None:
        self.catch_up()
        if answered.answer.startswith(self.text):  # a stop can fall inside a character, and a saved turn has no tokens
            self.text = answered.answer
        self._markdown = None  # code that was coloured in parts is coloured whole
        rate = f", {answered.tokens_per_s:.1f}/s" if answered.tokens_per_s else ""
        parts = [
            one_line(" → ".join(answered.retrievers)),
            counted(answered.new_tokens, "token") + rate if answered.new_tokens else "",
            f"{answered.tokens_per_round:.1f} a round" if answered.tokens_per_round else "",
            f"first token {format_duration(answered.first_token_s)}" if answered.first_token_s is not None else "",
            f"read {percent(answered.read_share)} of keys" if answered.read_share else "",
            error_phrase(answered.estimated_error),
            f"streamed {format_bytes(answered.streamed_bytes)}" if answered.streamed_bytes > 0 else "",
        ]
        self.figures = list(filter(None, parts))
        self.warnings = [WEAK_SUPPORT] * is_weak(answered.support) + [COMPARE] * is_high(answered.estimated_error)
        if answered.finish in ENDINGS:
            self.remarks.append((ENDINGS[answered.finish], WARNING))

    def add_check(self, check: TailChecked) -> None:
        text = (
            f"tailM check: attention is {percent(check.with_tail)} from exact with the tail, "
            f"{percent(check.without_tail)} without, over {counted(check.tokens, 'token')}"
        )
        self.remarks.append((text, MUTED))
