"""The prompt, with its history, its long pastes, and the hints for slash commands and paths."""

import os

from textual import events
from textual.content import Content
from textual.widget import Widget

from kvtui.chat.mentions import PASTE, being_typed, path_completions
from kvtui.corpus.names import as_path
from kvtui.messages import NO_TEXT
from kvtui.ui.actions import completions
from kvtui.ui.link import Link
from kvtui.ui.phrases import MUTED, lines, one_line
from kvtui.ui.remembered import History, without
from kvtui.ui.widgets.fields import Editor
from kvtui.units import counted

HINT_ROWS = 6
LONG_PASTE = 2000  # characters: a longer paste is added as a file is
_NOT_KEPT = "/quit", "/exit", "/system", "/add"  # the last two would outlive their conversation's deletion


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
        super().__init__(id="prompt")
        self.link, self.hints, self.kept = link, hints, history
        self.cursor_blink = False  # each blink is a frame, which a running model pays for
        self.sent = list(history.prompts) if history else []
        self.recalled = 0  # how far back in `sent`; 0 is the draft
        self.draft = ""
        self.pastes: dict[str, str] = {}  # by the name that stands for each in a question
        self.path: str | None = None  # the beginning of a path at the cursor, which the hints complete
        self.show_placeholder()

    def show_placeholder(self) -> None:
        has_text = self.link.ready.has_text if self.link.ready else self.link.wanted.dataset != NO_TEXT
        self.placeholder = f"Ask {'about the text' if has_text else 'anything'}. @ adds a file, and / lists commands"

    def on_paste(self, event: events.Paste) -> None:
        """It runs before the handlers of the base classes, which insert whatever text the event then has."""
        if len(event.text) <= LONG_PASTE or (self.text.startswith("/") and not self.text.startswith("//")):
            return
        used = (number for turn in self.link.asked for _, number in PASTE.findall(turn.prompt))
        name = f"paste-{max([0, *map(int, used), *(int(name[6:]) for name in self.pastes)]) + 1}"
        self.pastes[name] = text = event.text.replace("\r\n", "\n").replace("\r", "\n")
        event.text = " " * bool(self.before_cursor[-1:].strip()) + f"@{name} "
        self.notify(f"@{name} stands for the {counted(len(text), 'character')} that you pasted.", markup=False)

    @property
    def before_cursor(self) -> str:
        return self.get_text_range((0, 0), min(self.selection))

    def put(self, text: str) -> None:
        self.load_text(text)
        self.move_cursor(self.document.end)

    def give_back(self, text: str) -> None:
        """Put a refused prompt back, in front of whatever has been typed since."""
        self.put(f"{text}\n{self.text}" if self.text else text)

    def submit(self) -> None:
        if self.hints.matches and self.path is not None:
            is_whole = not self.path or os.path.lexists(as_path(self.path))
            if self.hints.chosen or not is_whole:
                self.complete()
                return
        elif self.hints.matches:
            usage = self.hints.matches[self.hints.chosen][0]
            exact = usage.split()[0] == self.text.lower()
            self.complete()
            if " " in usage and not exact:
                return  # its argument is still to be typed
        text = self.text.strip()
        if text and self.sent[-1:] != [text]:
            self.sent.append(text)
            # Up and Enter should not end the next run, nor name a paste that only this run has.
            if self.kept and text.split()[0].lower() not in _NOT_KEPT and not PASTE.search(text):
                self.kept.keep(text)
        self.recalled = 0
        self.clear()
        self.post_message(self.Submitted(text))

    def forget(self, questions: list[str]) -> None:
        if self.recalled and not without([self.text], questions):
            self.put(self.draft)
        self.sent, self.recalled = without(self.sent, questions), 0
        for name, _ in PASTE.findall(" ".join(questions)):
            if not any(f"@{name}" in text for text in (self.text, *self.sent)):
                self.pastes.pop(name, None)

    def complete(self) -> None:
        if self.path is not None:
            path, (row, column) = self.hints.matches[self.hints.chosen][0], self.cursor_location
            start = row, column - len(self.path)
            self.replace(path + " " * (path[-1] != "/"), start, (row, column), maintain_selection_offset=False)
            return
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
        self.path = None if browsing or not self.selection.is_empty else being_typed(self.before_cursor)
        if self.path is not None:
            paths = path_completions(self.path)
            self.hints.offer([(path, "") for path in paths if paths != [self.path]])
        else:
            self.hints.offer([] if browsing else completions(self.text, retrievers))

    def on_text_area_changed(self) -> None:
        self.update_hints()

    def on_text_area_selection_changed(self) -> None:
        self.update_hints()
