"""One answer as it streams in."""

from textual.containers import VerticalGroup
from textual.content import Content
from textual.geometry import Size
from textual.reactive import Reactive
from textual.widget import Widget
from textual.widgets import Static

from kvtui.messages import Answered, TailChecked
from kvtui.ui.phrases import counted, flow, lines, one_line, percent, plain, speed
from kvtui.units import format_bytes, format_duration

BLOCK_CHARACTERS = 1200
ENDINGS = {
    "undone": "cut short; the model has forgotten this turn",
    "stopped": "stopped",
    "length": "cut at the limit on new tokens (F2 raises it)",
    "window": "the model's window is full (Ctrl+N starts anew)",
}


class Figures(Widget):
    """An answer's footer. Its lines break between the figures, never inside one."""

    def __init__(self, parts: list[str]) -> None:
        super().__init__()
        self.parts = parts

    def get_content_height(self, container: object, viewport: object, width: int) -> int:
        return len(flow(self.parts, width))

    def render(self) -> Content:
        return lines(*flow(self.parts, self.size.width))


class Block(Static):
    # Textual answers a change of this, which a layout makes, with a second layout of the whole screen.
    virtual_size = Reactive(Size(0, 0), repaint=False)


class Answer(VerticalGroup):
    """Text goes into blocks, and only the last is wrapped again, so a frame costs the same however long it gets."""

    virtual_size = Reactive(Size(0, 0), repaint=False)  # as for a block

    def __init__(self, thinking: bool) -> None:
        super().__init__()
        self.thinking = thinking
        self.tokens = 0
        self.text = ""  # of the open block, and what is not drawn yet
        self.block: Block | None = None
        self.fresh = True  # nothing is drawn yet of the reasoning, or of the reply after it

    def extend(self, pieces: list[str]) -> None:
        self.tokens += len(pieces)
        self.text += "".join(pieces)

    def draw(self) -> None:
        if self.fresh and self.text.lstrip().startswith("<think>"):
            self.close_block("")
            self.thinking, self.text = True, self.text.lstrip().removeprefix("<think>")
        if self.thinking and "</think>" in self.text:
            reasoning, self.text = self.text.split("</think>", 1)
            self.close_block(reasoning.strip())
            self.thinking, self.fresh = False, True
        if self.fresh:
            self.text = self.text.lstrip()
            self.fresh = "<think>".startswith(self.text)
        if len(self.text) > BLOCK_CHARACTERS and "\n" in self.text.strip():
            cut = self.text.rstrip().rindex("\n")
            self.close_block(self.text[:cut])
            self.text = self.text[cut + 1 :]
        self.write(self.text.rstrip())

    def write(self, text: str) -> None:
        content = plain(text)
        if self.block:
            # Laying the screen out is most of a frame's cost, and is needed only when a line is added.
            width, height = self.block.size
            self.block.update(content, layout=not width or content.get_height({}, width) != height)
        elif text:
            self.block = Block(content, classes="reasoning" if self.thinking else "reply")
            self.mount(self.block)

    def close_block(self, text: str) -> None:
        if self.block and not text:
            self.block.remove()
        self.write(text)
        self.block = None

    def finish(self, answered: Answered) -> None:
        if not self.tokens:
            self.text = answered.answer
        self.draw()
        parts = [
            one_line(" → ".join(answered.retrievers)),
            counted(answered.new_tokens, "token"),
            speed(answered.tokens_per_s),
            f"first token {format_duration(answered.first_token_s)}",
            f"read {percent(answered.read_share if answered.new_tokens else None)}",
            f"streamed {format_bytes(answered.streamed_bytes)}" if answered.streamed_bytes > 0 else "",
        ]
        self.mount(Figures([part for part in parts if part]))
        if answered.finish in ENDINGS:
            self.mount(Static(Content(ENDINGS[answered.finish]), classes="ending"))

    def add_check(self, check: TailChecked) -> None:
        text = (
            f"tailM check: attention is {percent(check.with_tail)} from exact with the tail, "
            f"{percent(check.without_tail)} without, over {counted(check.tokens, 'token')}"
        )
        self.mount(Static(Content(text), classes="figures"))
