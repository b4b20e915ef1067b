"""The table of actions, from which the keys, slash commands, palette and help are all generated."""

import re
from typing import NamedTuple

from msgspec.structs import replace

from kvtui.errors import Action, UsageError
from kvtui.messages import Done, Event, Notice, Status


class AppAction(NamedTuple):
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
        AppAction("help", "Help", "List the keys and commands", "f1"),
        AppAction("next", "Retriever", "Go to the next retriever, also in mid-answer", "ctrl+r"),
        AppAction("view", "View", "Go to the next view", "ctrl+t"),
        AppAction("inspect", "Inspect", "Put a cursor on the answer's tokens", "f3"),
        AppAction("prefill", "Prefill", "Choose a model and a text to read", "ctrl+o"),
        AppAction("add", "Add files", "Read files into the chat here; or write @path", argument="PATH"),
        AppAction("caches", "Caches", "Open or delete a saved cache", "ctrl+l"),
        AppAction("tailm", "tailM", "Build or inspect the fitted tail correction", "f4"),
        AppAction("compare", "Compare", "Score the last answer against full", "f8"),
        AppAction("export", "Export", "Save the conversation and its sources", "ctrl+s"),
        AppAction("analyze", "Analyze", "Tables and plots of the picks so far", "f9"),
        AppAction("copy", "Copy", "Copy the last answer, or the chosen one", "ctrl+y"),
        AppAction("code", "Copy code", "Copy one of the answer's code blocks", "f6", "N"),
        AppAction("source", "Edit source", "Open a source in $EDITOR at its line", "f7", "N"),
        AppAction("new", "New", "Start a new conversation", "ctrl+n"),
        AppAction("conversations", "History", "Find, open, rename or delete a conversation", "ctrl+f", "WORDS"),
        AppAction("requests", "Requests", "See what each served request read", "f10"),
        AppAction("regenerate", "Retry", "Answer again, with this retriever if named", "ctrl+g", "SPEC"),
        AppAction("continue", "Continue", "Go on with an answer that was cut"),
        AppAction("edit", "Edit", "Change an earlier question and ask it again", "ctrl+e", "N"),
        AppAction("undo", "Undo", "Take back the last turn, or the chosen one"),
        AppAction("branch", "Other branch", "Flip to another answer, or to what was undone", "f12"),
        AppAction("trim", "Drop old turns", "Go on without the oldest turns, or keep N", argument="N"),
        AppAction("update", "Update the text", "Read the changed files again, and go on", "f5"),
        AppAction("model", "Model", "Go on with another model", argument="NAME"),
        AppAction("settings", "Settings", "Change retrieval, streaming and sampling", "f2"),
        AppAction("stop", "Stop", "Stop the answer or job; close a screen", "escape"),
        AppAction("metric", "Next metric", "Colour the heads by another measure", argument="NAME"),
        AppAction("pin", "Pin heads", "Pin a head or a layer; alone, all heads", argument="L H"),
        AppAction("exact", "Exact mass and recall", "Check this token's keys against exact attention"),
        AppAction("watch", "Inspector on or off", "Collect picks, or answer without sources"),
        AppAction("live", "Live rendering", "Render while generating, or at the end"),
        AppAction("thinking", "Thinking", "Turn reasoning on or off"),
        AppAction("temperature", "Temperature", "Sample at this temperature; 0 is greedy", argument="T"),
        AppAction("top-k", "Top-k", "Draw from the K likeliest; 0 is all", argument="K"),
        AppAction("top-p", "Top-p", "Draw from this share; 1 is all", argument="P"),
        AppAction("min-p", "Min-p", "Drop unlikely tokens; 0 is off", argument="P"),
        AppAction("presence-penalty", "Presence penalty", "From -2 to 2; 0 is off", argument="P"),
        AppAction("frequency-penalty", "Frequency penalty", "From -2 to 2; 0 is off", argument="F"),
        AppAction("repeat-penalty", "Repeat penalty", "From 0.1 to 10; 1 is off", argument="R"),
        AppAction("seed", "Seed", "Make sampling repeatable; random undoes it", argument="N"),
        AppAction("tailm-check", "tailM check", "Report attention error after each answer"),
        AppAction("n", "Keys kept", "Keep N keys per query head", argument="N"),
        AppAction("ef", "Beam", "Let graph search keep N candidates", argument="N"),
        AppAction("kv-stream", "KV streaming", "Stream a full that does not fit, or refuse"),
        AppAction("arena", "Arena", "Memory for streamed KV: 512MiB, 8G, auto", argument="SIZE"),
        AppAction("resident", "Resident tokens", "Stream all past token N; auto undoes it", argument="N"),
        AppAction("system", "System prompt", "Use this system prompt from here on", argument="TEXT"),
        AppAction("quit", "Quit", "Leave kvtui", "ctrl+q"),
    )
}
ALIASES = {"exit": "quit", "clear": "new", "save": "export", "history": "conversations", "retry": "regenerate"}
REPLAY_ACTIONS = {
    name: ACTIONS[name]
    for name in ("help", "view", "inspect", "export", "analyze", "copy", "code", "stop", "metric", "exact", "quit")
} | {"stop": AppAction("stop", "Back", "Drop the cursor; close a screen", "escape")}

# For each kind of help that the engine can suggest: the app's actions that give it, and what pressing them does.
_HINTS: dict[Action, dict[str, str]] = {
    "open_text": {"prefill": "prefill a text", "caches": "open a saved one"},
    "new_conversation": {"new": "start anew"},
    "trim": {"trim": "go on without the oldest turns", "new": "start anew"},
    "flip_branch": {"branch": "bring back what was undone"},
    "update": {"update": "read the text again and go on"},
    "requests": {"requests": "see them"},
    "build_tail": {"tailm": "open the tailM screen"},
    "edit_settings": {"settings": "open the settings"},
    "choose_retriever": {"next": "change the retriever"},
}


class Invocation(NamedTuple):
    """An action's name, or `retriever` with a spec as its argument."""

    name: str
    argument: str = ""


def key_label(key: str) -> str:
    return "Esc" if key == "escape" else key.title()


def key_of(name: str) -> str:
    """The key that is bound to an action, as a message names it; or else its command."""
    return key_label(ACTIONS[name].key) or f"/{name}"


def with_hint(text: str, action: Action) -> str:
    hints = _HINTS.get(action, {})
    ways = ", or ".join(f"{key_of(name)} to {effect}" for name, effect in hints.items())
    return f"{text} {'Press' if ACTIONS[next(iter(hints))].key else 'Use'} {ways}." if hints else text


def with_hints(event: Event) -> Event:
    """The event as the live app shows it. Recordings keep the engine's text, since a replay lacks these keys."""
    match event:
        case Done():
            return replace(event, error=with_hint(event.error, event.action))
        case Notice():
            return replace(event, text=with_hint(event.text, event.action))
        case Status():
            choices = [replace(choice, remedy=with_hint(choice.remedy, choice.action)) for choice in event.choices]
            return replace(event, choices=choices)
    return event


def parse(text: str) -> Invocation | str:
    """Parse typed text into a slash command, or into the prompt to send."""
    text = text.strip()
    if not text.startswith("/"):
        return text
    if text.startswith("//"):
        return text[1:]
    word, *rest = text.split(maxsplit=1)
    name, argument = word[1:].lower(), "".join(rest)
    if action := ACTIONS.get(ALIASES.get(name, name)):
        if argument and not action.argument:
            raise UsageError(f"/{name} takes nothing after it. To send this as a prompt, begin it with //.")
        return Invocation(action.name, argument)
    if not argument and re.fullmatch(r"[a-z]\w*(\+\w+)*", name):
        return Invocation("retriever", name)
    raise UsageError(
        f"There is no command {word[:40]}. {key_of('help')} lists them. To send this as a prompt, begin it with //."
    )


def completions(typed: str, retrievers: dict[str, str]) -> list[tuple[str, str]]:
    """Usage and help of each command that begins as typed, an exact match first."""
    if not re.fullmatch(r"/[\w+-]*", typed):
        return []
    typed = typed.lower()
    known = [(action.usage, action.help) for action in ACTIONS.values()]
    known += [(f"/{alias}", ACTIONS[name].help) for alias, name in ALIASES.items() if len(typed) > 2]
    known += [(f"/{spec}", summary) for spec, summary in retrievers.items()]
    known.sort(key=lambda pair: pair[0].startswith("/top-"))  # so that `/top` and Enter still choose the retriever
    return sorted((pair for pair in known if pair[0].startswith(typed)), key=lambda pair: pair[0].split()[0] != typed)
