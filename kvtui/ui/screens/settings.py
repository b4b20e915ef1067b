"""The settings that can change between two tokens, and the system prompt, which changes between two turns."""

from collections.abc import Callable
from typing import Any

from textual import on
from textual.app import ComposeResult
from textual.containers import HorizontalGroup, VerticalGroup, VerticalScroll
from textual.suggester import SuggestFromList
from textual.widgets import Button, Input

from kvtui.errors import UsageError
from kvtui.messages import Done, Sampling, Secret
from kvtui.messages.settings import DEFAULT_RETRIEVED
from kvtui.ui.link import Link
from kvtui.ui.phrases import one_line
from kvtui.ui.screens.dialog import Dialog
from kvtui.ui.widgets.fields import Editor, Field, Outcome, Tick, exact_size, labelled, parse_arena, parse_resident

# By the name of the setting: its label and its hint.
SAMPLING = {
    "temperature": ("Temperature", "0 always takes the likeliest"),
    "top_k": ("Top-k", "draw from so many; 0 is all"),
    "top_p": ("Top-p", "draw from this share; 1 is all"),
    "min_p": ("Min-p", "drop unlikely tokens; 0 is off"),
    "presence_penalty": ("Presence", "penalty, -2 to 2; 0 is off"),
    "frequency_penalty": ("Frequency", "penalty, -2 to 2; 0 is off"),
    "repeat_penalty": ("Repeat", "penalty, 0.1 to 10; 1 is off"),
}


class SettingsScreen(Dialog[None]):
    AUTO_FOCUS = ""

    def __init__(self, link: Link, first_field: str, set_system: Callable[[str], None]) -> None:
        super().__init__()
        self.link, self.first_field, self.set_system = link, first_field, set_system
        self.given = link.wanted
        self.given_system = (link.branch and link.branch.system) or self.given.system or ""
        self.system = Editor(self.given_system, id="system", placeholder="the model's own")
        self.error = Outcome()

    def compose(self) -> ComposeResult:
        given = self.given
        retriever = Field(given.retriever, id="retriever")
        if self.link.status:
            retriever.suggester = SuggestFromList([one_line(choice.spec) for choice in self.link.status.choices])
        arena = Field(exact_size(given.arena), id="arena", placeholder="fit free memory")
        resident = Field(given.resident_tokens, id="resident", placeholder="all that fit")
        key = Field(None, id="key", placeholder="set; type to replace it" if given.api_key else "none")
        key.password = True
        with VerticalGroup(classes="dialog") as box:
            box.border_title, box.border_subtitle = "Settings", "Enter saves · Esc closes"
            with VerticalScroll(can_focus=False):
                yield labelled("Retriever", retriever, hint="how the text is searched")
                yield labelled("Keys kept (n)", Field(given.n_retrieved, id="n"), hint="per head; +tailq may read more")
                tolerance = Field(given.tolerance, id="tolerance")
                yield labelled("Tolerance", tolerance, hint="+tailq reads keys above this share")
                yield labelled("Graph beam (ef)", Field(given.hnsw_ef, id="ef"), hint="wider finds more, more slowly")
                yield labelled("KV streaming", Tick("Stream a cache that does not fit", given.kv_stream, id="stream"))
                yield labelled("Arena", arena, hint="streaming's memory: 512MiB, 8G")
                yield labelled("Resident tokens", resident, hint="kept in it, not streamed: 0, 8k")
                yield labelled("New tokens", Field(given.max_new_tokens, id="limit"), hint="at most, per answer")
                for name, (label, hint) in SAMPLING.items():
                    field = Field(getattr(given, name), id=name.replace("_", "-")).add_class("number")
                    yield labelled(label, field, hint=hint)
                yield labelled("Seed", Field(given.seed, id="seed", placeholder="random"))
                yield labelled("tailM folder", Field(given.tailm_dir, id="folder", placeholder="inside the cache"))
                yield labelled("Qdrant server", Field(given.url, id="url", placeholder="its URL"))
                yield labelled("Qdrant API key", key)
                yield labelled("System prompt", self.system)
                yield labelled("Thinking", Tick("Reason first, on models that can", given.thinking, id="thinking"))
                yield labelled("Thinking budget", Field(given.thinking_budget, id="budget"), hint="tokens of reasoning")
                yield labelled(
                    "tailM check", Tick("Measure what the fitted correction gains", given.tailm_check, id="check")
                )
                yield labelled("Live", Tick("Show an answer while it is written", self.link.live, id="live"))
            yield self.error
            with HorizontalGroup(classes="buttons"):
                yield Button("Save", id="save", variant="primary", compact=True)
                yield Button("Close", compact=True, action="screen.close")

    def on_mount(self) -> None:
        self.query_one(self.first_field).focus()

    def field(self, id: str) -> Field:
        return self.query_one(f"#{id}", Field)

    def ticked(self, id: str) -> bool:
        return self.query_one(f"#{id}", Tick).value

    def sampling(self, name: str) -> float:
        """Validate a sampling field here, so that a value out of range is scrolled into view."""
        field, label = self.field(name.replace("_", "-")), SAMPLING[name][0]
        value: Any = field.number(label, int if name == "top_k" else float)
        field.parsed(lambda _: Sampling(**{name: value}))
        return value

    def entered(self) -> dict[str, Any]:
        return {
            "retriever": self.field("retriever").entered.lower(),
            "n_retrieved": (n := self.field("n").number("n") if self.field("n").entered else DEFAULT_RETRIEVED),
            "n_given": bool(self.field("n").entered) and (self.given.n_given or n != self.given.n_retrieved),
            "tolerance": self.field("tolerance").number("The tolerance", float),
            "hnsw_ef": self.field("ef").number("ef"),
            "url": self.field("url").entered or None,
            "api_key": Secret(key) if (key := self.field("key").entered) else self.given.api_key,
            "kv_stream": self.ticked("stream"),
            "arena": self.field("arena").parsed(parse_arena),
            "resident_tokens": self.field("resident").parsed(parse_resident),
            "max_new_tokens": self.field("limit").number("The limit on new tokens"),
            **{name: self.sampling(name) for name in SAMPLING},
            "seed": self.field("seed").number("The seed") if self.field("seed").entered else None,
            "tailm_dir": self.field("folder").entered or None,
            "thinking": self.ticked("thinking"),
            "thinking_budget": self.field("budget").number("The thinking budget"),
            "tailm_check": self.ticked("check"),
        }

    @on(Input.Submitted)
    @on(Editor.Submitted)
    @on(Button.Pressed, "#save")
    def save(self) -> None:
        try:
            changes = {name: value for name, value in self.entered().items() if value != getattr(self.given, name)}
            if changes:
                self.link.configure(self, **changes)
            else:
                self.saved()
        except UsageError as error:
            self.error.tell(str(error), "error")

    def finished(self, done: Done) -> None:
        if done.outcome == "ok":
            self.saved()
        else:
            self.error.tell(done.error, "error")

    def saved(self) -> None:
        self.link.set_live(self.ticked("live"))
        self.action_close()
        if self.system.entered != self.given_system:
            self.app.call_later(self.set_system, self.system.entered)
