"""A passage of the text: in its surroundings, or as a saved answer cited it."""

from collections.abc import Sequence
from typing import ClassVar

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.content import Content
from textual.widgets import Static

from kvtui.messages.citations import Citation
from kvtui.ui.actions import key_of
from kvtui.ui.colours import ramp_for
from kvtui.ui.inspector.state import View
from kvtui.ui.panes.sources import tinted
from kvtui.ui.phrases import FAINT, MUTED, keep_end, lines, one_line, percent, plain
from kvtui.ui.screens.dialog import Dialog

REACH = 600  # tokens on each side
AS_CITED = "As it read when the answer was given. The file may have changed since."
NOT_HELD = "A recording holds only the passages that were attended to, and this is not among them."


class PassageScreen(Dialog[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left", "source(-1)", priority=True),
        Binding("right", "source(1)", priority=True),
        Binding("enter", "close"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self.text = Static()
        self.box = VerticalScroll(self.text, classes="dialog")

    def compose(self) -> ComposeResult:
        yield self.box

    @property
    def shown(self) -> Citation:
        raise NotImplementedError

    @property
    def in_turn(self) -> bool:
        """Whether it shows an earlier turn of the conversation, which no editor can open."""
        return False

    def show(self) -> None:
        raise NotImplementedError

    def name_frame(self, where: str, after: str) -> None:
        room = max(self.box.scrollable_content_region.width - len(after), 12)
        self.box.border_title = Content(keep_end(one_line(where), room) + after)
        editor = f"{key_of('source')} editor · " * ("source" in getattr(self.app, "ACTIONS", ()) and not self.in_turn)
        self.box.border_subtitle = f"← → other sources · ↑ ↓ scroll · {editor}Esc closes"

    def on_resize(self) -> None:
        self.call_after_refresh(self.show)

    def on_click(self, event: events.Click) -> None:
        if event.widget is self:
            self.action_close()


class SavedPassageScreen(PassageScreen):
    def __init__(self, cited: Sequence[Citation], rank: int) -> None:
        super().__init__()
        self.cited, self.rank = cited, rank
        self.box.styles.height = "auto"

    @property
    def shown(self) -> Citation:
        return self.cited[self.rank]

    def show(self) -> None:
        self.name_frame(self.shown.place, f" · source {self.rank + 1}, {percent(self.shown.share)}")
        self.text.update(lines(plain(self.shown.text.expandtabs(4)), Content(""), Content.styled(AS_CITED, MUTED)))

    def action_source(self, by: int) -> None:
        self.rank = (self.rank + by) % len(self.cited)
        self.show()


class ContextPassageScreen(PassageScreen):
    def __init__(self, view: View, position: int) -> None:
        super().__init__()
        self.view, self.position, self.top = view, position, 0

    def on_mount(self) -> None:
        self.watch(self.box, "virtual_size", self.scroll_to_passage, init=False)  # once the text is laid out

    def scroll_to_passage(self) -> None:
        self.box.scroll_to(y=self.top, animate=False, force=True)

    @property
    def shown(self) -> Citation:
        text = self.view.digest.text
        file, line = text.place(self.position) or ("", 0)
        return Citation(file, line, 0, "", paged=any(each.paged for each in text.files if each.name == file))

    @property
    def in_turn(self) -> bool:
        return bool(self.view.digest.text.in_turn(self.position))

    @property
    def rank(self) -> int | None:
        sources = self.view.digest.sources
        return next((at for at, source in enumerate(sources) if source.start <= self.position < source.stop), None)

    def show(self) -> None:
        digest, rank, width = self.view.digest, self.rank, self.box.scrollable_content_region.width
        share = "" if rank is None else f" · source {rank + 1}, {percent(digest.sources[rank].share)}"
        self.name_frame(self.shown.place or "chat template", f"{share} · {self.view.when}")
        rows, at = self.rows(width)
        self.text.update(lines(*rows) if rows else Content.styled(NOT_HELD, MUTED))
        self.top = max(min(at - self.box.size.height // 2, len(rows) - self.box.size.height), 0)
        self.box.set_scroll(None, self.top)  # `scroll_to` would clamp this to the old height
        self.scroll_to_passage()

    def rows(self, width: int) -> tuple[list[Content], int]:
        """The wrapped rows, and the index of the one that holds the position."""
        digest, ramp = self.view.digest, ramp_for(self.app)
        around = digest.text.surroundings(self.position, REACH)
        strongest = max((float(source.weights.max()) for source in digest.sources), default=1.0)
        digits = len(str(max((line.line for line in around), default=0)))
        rows: list[Content] = []
        at, expected, after = 0, around[0].start if around else 0, 0
        for line in around:
            stop = line.start + len(line.pieces)
            if line.start != expected:
                rows.append(Content.styled(f"  {'⋮':>{digits}}", MUTED))
            elif after:  # blank lines have no token of their own
                blank = range(after, min(line.line, after + 3))
                rows += [Content.assemble((f"  {number:>{digits}}", MUTED), (" │", FAINT)) for number in blank]
            after = line.line and line.line + 1
            tokens = tinted(line.pieces, digest.weights(line.start, stop), strongest, ramp)
            room, chosen, expected = max(width - digits - 5, 8), line.start <= self.position < stop, stop
            if chosen:
                at = len(rows) + sum(map(len, tokens[: self.position - line.start])) // room
            for index, row in enumerate(Content("").join(tokens).rstrip().wrap(room) or [Content("")]):
                sign = f"{'▸' if chosen and not index else ' '} {'' if index else line.line or '':>{digits}}"
                rows.append(Content.assemble((sign, "bold $text-accent" if chosen else MUTED), (" │ ", FAINT), row))
        return rows, at

    def action_source(self, by: int) -> None:
        if sources := self.view.digest.sources:
            self.position = sources[0 if self.rank is None else (self.rank + by) % len(sources)].peak
            self.show()
