"""Every action once: the keys, slash commands, palette and help are all made from this table."""

import re
from typing import NamedTuple

from kvtui.errors import UsageError


class Action(NamedTuple):
    name: str  # the slash command
    title: str
    help: str
    key: str = ""
    argument: str = ""

    @property
    def usage(self) -> str:
        return f"/{self.name} {self.argument}".rstrip()


ACTIONS = {
    action.name: action
    for action in (
        Action("help", "Help", "List the keys and commands", "f1"),
        Action("next", "Retriever", "Go to the next retriever, also in mid-answer", "ctrl+r"),
        Action("view", "View", "Go to the next view", "ctrl+t"),
        Action("inspect", "Inspect", "Put a cursor on the answer's tokens", "f3"),
        Action("prefill", "Prefill", "Choose a model and a text to read", "ctrl+o"),
        Action("caches", "Caches", "Open or delete a saved cache", "ctrl+l"),
        Action("tailm", "tailM", "Build or inspect the tail correction", "f4"),
        Action("compare", "Compare", "Score the last answer against full", "f8"),
        Action("export", "Export", "Save the conversation and its sources", "ctrl+s"),
        Action("analyze", "Analyze", "Tables and plots of the picks so far", "f9"),
        Action("new", "New", "Start a new conversation", "ctrl+n"),
        Action("settings", "Settings", "Change retrieval, streaming and sampling", "f2"),
        Action("stop", "Stop", "Stop the answer or job; close a screen", "escape"),
        Action("metric", "Next metric", "Colour the heads by kept, tail, entropy, …", argument="NAME"),
        Action("pin", "Pin heads", "Pin a head or a layer; alone, all heads", argument="L H"),
        Action("exact", "Exact mass and recall", "Hold the token against exact attention"),
        Action("watch", "Inspector on or off", "Collect picks, or answer without sources"),
        Action("live", "Live rendering", "Render while generating, or at the end"),
        Action("thinking", "Thinking", "Turn reasoning on or off"),
        Action("tailm-check", "tailM check", "Report attention error after each answer"),
        Action("n", "Keys kept", "Keep N keys per query head", argument="N"),
        Action("ef", "Beam", "Give graph search a beam of N", argument="N"),
        Action("kv-stream", "KV streaming", "Stream a full that does not fit, or refuse"),
        Action("arena", "Arena", "Memory for streamed KV: 512MiB, 8G, auto", argument="SIZE"),
        Action("resident", "Resident tokens", "Stream all past token N; auto undoes it", argument="N"),
        Action("system", "System prompt", "Prefill again with this system prompt", argument="TEXT"),
        Action("quit", "Quit", "Leave kvtui", "ctrl+q"),
    )
}
REPLAY_ACTIONS = {
    name: ACTIONS[name] for name in ("help", "view", "inspect", "export", "analyze", "stop", "metric", "exact", "quit")
} | {"stop": Action("stop", "Back", "Drop the cursor; close a screen", "escape")}


class Invocation(NamedTuple):
    """An action's name, or `retriever` with a spec as its argument."""

    name: str
    argument: str = ""


def key_label(key: str) -> str:
    return "Esc" if key == "escape" else key.title()


def parse(text: str) -> Invocation | str:
    """What was typed: a slash command, or the prompt to send."""
    text = text.strip()
    if not text.startswith("/"):
        return text
    if text.startswith("//"):
        return text[1:]
    word, *rest = text.split(maxsplit=1)
    name, argument = word[1:].lower(), "".join(rest)
    if name in ACTIONS:
        if argument and not ACTIONS[name].argument:
            raise UsageError(f"/{name} takes nothing after it. To send this as a prompt, begin it with //.")
        return Invocation(name, argument)
    if not argument and re.fullmatch(r"[a-z]\w*(\+\w+)*", name):
        return Invocation("retriever", name)
    raise UsageError(f"There is no command {word[:40]}. F1 lists them. To send this as a prompt, begin it with //.")


def completions(typed: str, retrievers: dict[str, str]) -> list[tuple[str, str]]:
    """Usage and help of each command that begins as typed, an exact match first."""
    if not re.fullmatch(r"/[\w+-]*", typed):
        return []
    typed = typed.lower()
    known = [(action.usage, action.help) for action in ACTIONS.values()]
    known += [(f"/{spec}", summary) for spec, summary in retrievers.items()]
    return sorted((pair for pair in known if pair[0].startswith(typed)), key=lambda pair: pair[0].split()[0] != typed)
