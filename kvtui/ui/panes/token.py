"""The token under the cursor with its alternatives, or an answer's least sure tokens."""

import heapq

from textual import events
from textual.content import Content

from kvtui.messages import Step
from kvtui.ui.actions import key_of
from kvtui.ui.colours import Ramp
from kvtui.ui.inspector.state import View
from kvtui.ui.panes.inspecting import Inspecting
from kvtui.ui.panes.sources import excerpt, share_of
from kvtui.ui.phrases import CURSOR, MUTED, bar, keep_end, one_line, percent, token_label
from kvtui.ui.widgets.picture import Line, segments

ROWS = 5
Candidate = tuple[str, float | None, bool]  # its text, its probability, and whether it was taken


def candidates(step: Step) -> list[Candidate]:
    """The step's likeliest tokens. A sampled token that is not among them takes the last row."""
    others = step.alternatives
    alike = [at for at, other in enumerate(others) if abs(other.probability - (step.probability or -1)) < 1e-6]
    # An end token has no text of its own, and neither has the first part of a character.
    taken = next((at for at in alike if others[at].text == step.text), alike[0] if alike else None)
    found: list[Candidate] = [(other.text, other.probability, at == taken) for at, other in enumerate(others)]
    return found[:ROWS] if taken is not None else [*found[: ROWS - 1], (step.text, step.probability, True)]


def least_sure(view: View) -> list[int]:
    known = ((probability, at) for at, probability in enumerate(view.turn.probabilities) if probability is not None)
    return [at for _, at in heapq.nsmallest(ROWS, known)]


class TokenPane(Inspecting):
    BORDER_TITLE = "Token"
    PURPOSE = "Each token of an answer, and what the model might have said in its place."

    spans: tuple[tuple[int, int], ...] = ()  # on one line: where each of the least sure tokens ends, and its step

    @property
    def framed(self) -> bool:
        return not self.screen.has_class("-tabs")

    def frame(self, view: View, ramp: Ramp) -> tuple[str, Content]:
        if view.step is None:
            return "Least sure tokens", Content(f"{key_of('inspect')} or a click picks a token")
        return f"Token {view.steps[0] + 1:,} of {view.length:,}: the odds", Content(one_line(view.step.retriever))

    def draw(self, ramp: Ramp, width: int, height: int) -> list[Line]:
        if height > 1 or self.view:
            return super().draw(ramp, width, height)
        return [segments(self, Content.styled(self.PURPOSE, MUTED))] if self.framed else []

    def paint(self, view: View, ramp: Ramp, width: int, height: int) -> list[Line]:
        if height == 1:
            return [segments(self, self.in_one_line(view, ramp, width))]
        if view.step:
            rows = [("▸" if each[2] else "", each) for each in candidates(view.step)]
        else:
            turn = view.turn
            rows = [(f"{at + 1:,}", (turn.pieces[at], turn.probabilities[at], False)) for at in least_sure(view)]
        signs, names = max((len(sign) for sign, _ in rows), default=0), min(max(width // 3, 4), 16)
        found = []
        for sign, (text, chance, taken) in rows:
            name = Content.styled(token_label(text), "bold" if taken else "").truncate(names, ellipsis=True, pad=True)
            share = round(chance, 2) if chance and 0 < chance <= 1 else 0
            gauge = bar(share, max(width - signs - names - 9, 0), "$accent" if taken else "$primary")
            lead = (f"{sign:>{signs}} ", "$text-accent" if taken else MUTED)
            figure = (f" {percent(chance):>6}", "bold" if taken else MUTED)
            found.append(segments(self, Content.assemble(lead, name, " ", gauge, figure)))
        return found

    def in_one_line(self, view: View, ramp: Ramp, width: int) -> Content:
        """A small screen has no pane for sources beside the conversation, so there the first one is quoted here."""
        if view.step is None and self.framed:
            row, self.spans = Content(), ()
            for at in least_sure(view):
                row += Content.assemble(
                    token_label(view.turn.pieces[at]), (f" {percent(view.turn.probabilities[at])}   ", MUTED)
                )
                self.spans += ((row.cell_length, at),)
            return row
        if view.step is None:
            if not (view.digest.sources and self.screen.has_class("-chat")):
                return Content.styled(f"{key_of('inspect')} picks a token of the answer", MUTED)
            first = view.digest.sources[0]
            place = Content.styled(keep_end(f"{one_line(first.place)}  ", 30), "$text-primary")
            head = Content.styled("Read " if first.in_turn else "Source ", MUTED) + share_of(first) + place
            return head + excerpt(view, first, ramp, max(width - head.cell_length, 4), 1)[0]
        parts = [
            Content.assemble((token_label(text), CURSOR if taken else ""), (f" {percent(chance)}", MUTED))
            for text, chance, taken in candidates(view.step)
        ]
        title = "" if self.framed else f"Token {view.steps[0] + 1:,} of {view.length:,}  "
        return Content.styled(title, "bold") + Content("   ").join(parts)

    async def on_click(self, event: events.Click) -> None:
        view, offset = self.view, event.get_content_offset(self)
        if view and view.step is None and self.size.height == 1 and self.framed:
            self.inspector.choose(view.turn, next((at for end, at in self.spans if offset and offset.x < end), 0))
        elif view and view.step is None and self.size.height == 1:
            await self.run_action("screen.open_source" if self.screen.has_class("-chat") else "app.perform('inspect')")
        elif view and view.step is None and offset is not None:
            for at in least_sure(view)[offset.y : offset.y + 1]:
                self.inspector.choose(view.turn, at)
