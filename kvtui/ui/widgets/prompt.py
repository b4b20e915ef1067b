"""The prompt, with its history and the hints for slash commands."""

from textual.content import Content
from textual.widget import Widget

from kvtui.ui.actions import completions
from kvtui.ui.link import Link
from kvtui.ui.phrases import MUTED, lines, one_line
from kvtui.ui.remembered import History, without
from kvtui.ui.widgets.fields import Editor

HINT_ROWS = 6


class Hints(Widget):
    def __init__(self) -> None:
        super().__init__()
        self.matches: list[tuple[str, str]] = []
        self.chosen = 0
        self.display = False

    def offer(self, matches: list[tuple[str, str]]) -> None:
        if matches != self.matches:
            self.matches, self.chosen, self.display = matches, 0, bool(matches)
            self.refresh(layout=True)

    def move(self, by: int) -> None:
        self.chosen = (self.chosen + by) % len(self.matches)
        self.refresh()

    def render(self) -> Content:
        first = max(0, self.chosen - HINT_ROWS + 1)
        rows, column = [], max((len(usage) for usage, _ in self.matches), default=0) + 1
        for index, (usage, summary) in enumerate(self.matches[first : first + HINT_ROWS], first):
            style = "bold reverse $text-primary" if index == self.chosen else "bold"
            rows.append(Content.assemble((f" {one_line(usage):<{column}}", style), (f" {one_line(summary)}", MUTED)))
        return lines(*rows)


class Prompt(Editor):
    def __init__(self, link: Link, hints: Hints, history: History | None) -> None:
        super().__init__(id="prompt", placeholder="Ask about the text, or type / for commands")
        self.link, self.hints, self.kept = link, hints, history
        self.cursor_blink = False  # each blink is a frame, which a running model pays for
        self.sent = list(history.prompts) if history else []
        self.recalled = 0  # how far back in `sent`; 0 is the draft
        self.draft = ""

    def put(self, text: str) -> None:
        self.load_text(text)
        self.move_cursor(self.document.end)

    def give_back(self, text: str) -> None:
        """Put a refused prompt back, in front of whatever has been typed since."""
        self.put(f"{text}\n{self.text}" if self.text else text)

    def submit(self) -> None:
        if self.hints.matches:
            usage = self.hints.matches[self.hints.chosen][0]
            exact = usage.split()[0] == self.text.lower()
            self.complete()
            if " " in usage and not exact:
                return  # its argument is still to be typed
        text = self.text.strip()
        if text and self.sent[-1:] != [text]:
            self.sent.append(text)
            if self.kept and text not in ("/quit", "/exit"):  # Up and Enter should not end the next run
                self.kept.keep(text)
        self.recalled = 0
        self.clear()
        self.post_message(self.Submitted(text))

    def forget(self, questions: list[str]) -> None:
        if self.recalled and not without([self.text], questions):
            self.put(self.draft)
        self.sent, self.recalled = without(self.sent, questions), 0

    def complete(self) -> None:
        word, *argument = self.hints.matches[self.hints.chosen][0].split()
        self.put(word + " " * len(argument))

    def take_key(self, key: str) -> bool:
        self.update_hints()  # keys can arrive faster than `Changed` messages
        if self.hints.matches and key in ("up", "down"):
            self.hints.move(1 if key == "down" else -1)
        elif self.hints.matches and key == "tab":
            self.complete()
        elif key == "up" and self.navigator.is_first_wrapped_line(self.cursor_location):
            self.recall(self.recalled + 1)
        elif key == "down" and self.recalled and self.navigator.is_last_wrapped_line(self.cursor_location):
            self.recall(self.recalled - 1)
        elif key == "down" and not self.text:
            self.submit()  # an empty prompt leads to the suggestions
        else:
            return super().take_key(key)
        return True

    def recall(self, back: int) -> None:
        if back <= len(self.sent):
            if not self.recalled:
                self.draft = self.text
            self.recalled = back
            self.put(self.sent[-back] if back else self.draft)

    def update_hints(self) -> None:
        choices = self.link.status.choices if self.link.status else []
        retrievers = {choice.spec: choice.obstacle or choice.summary for choice in choices}
        # Hints would take Up and Down away from the history.
        browsing = self.recalled and self.text == self.sent[-self.recalled]
        self.hints.offer([] if browsing else completions(self.text, retrievers))

    def on_text_area_changed(self) -> None:
        self.update_hints()
