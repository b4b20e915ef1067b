"""The keys and slash commands."""

from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.content import Content
from textual.widgets import Static

from kvtui.ui.actions import ACTIONS, key_label
from kvtui.ui.phrases import lines
from kvtui.ui.screens.dialog import Dialog

MORE_COMMANDS = [
    ("/SPEC", "Use a retriever: /full, /topk+tailm, …"),
    ("//TEXT", "Send a prompt that begins with a slash"),
]
SECTIONS = {
    "Prompt": [
        ("Enter, Ctrl+J", "Send; start a new line"),
        ("↑ ↓", "Earlier prompts; ↓ when empty: suggestions"),
        ("Tab", "Complete a command; go to the next pane"),
        ("PgUp, PgDn", "Scroll the conversation"),
        ("Ctrl+P", "Command palette, with the themes"),
    ],
    "Heads: layers across, heads down, lit by attention on the text": [
        ("Arrows, click", "Pin a head, to see where it looked"),
        ("f", "Follow the strongest head again"),
        ("m", "Mean or peak over the answer"),
    ],
}


def row(key: str, command: str, meaning: str) -> Content:
    return Content.assemble((f"{key:<8}", "bold $text-accent"), (command.ljust(22 - max(len(key), 8)), "bold"), meaning)


class HelpScreen(Dialog[None]):
    def compose(self) -> ComposeResult:
        rows = [row(key_label(action.key), action.usage, action.help) for action in ACTIONS.values()]
        rows += [row("", command, meaning) for command, meaning in MORE_COMMANDS]
        for title, keys in SECTIONS.items():
            rows += [Content(""), Content.styled(title, "bold $text-primary")]
            rows += [row(key, "", meaning) for key, meaning in keys]
        with VerticalScroll(classes="dialog") as box:
            box.border_title, box.border_subtitle = "Keys and commands", "↑ ↓ scroll · Esc closes"
            yield Static(lines(*rows))
