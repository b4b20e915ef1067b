"""Choose a model and a text, see what it will cost, and prefill."""

from pathlib import PurePath
from typing import TYPE_CHECKING

from msgspec.structs import replace
from textual import events, on
from textual.app import ComposeResult
from textual.containers import Horizontal, HorizontalGroup, Vertical, VerticalGroup, VerticalScroll
from textual.content import Content
from textual.timer import Timer
from textual.widgets import Button, Checkbox, Input, Static, TextArea

from kvtui.corpus.names import WITHOUT_FILES, is_git_url, join_sources, sources_of
from kvtui.corpus.text import AS_FOUND, ReadOptions
from kvtui.errors import UsageError
from kvtui.messages import (
    BUILT_IN_DATASETS,
    NO_TEXT,
    Done,
    Estimate,
    Estimated,
    Event,
    Machine,
    OlderCache,
    Open,
    Settings,
    Stage,
)
from kvtui.session.environment import require_utf8
from kvtui.ui.link import Link
from kvtui.ui.phrases import MUTED, one_line, plain
from kvtui.ui.screens.job import JobScreen
from kvtui.ui.specs import TAILM, with_tailm, without_tail, without_tailm
from kvtui.ui.widgets.estimate import IndexOffers, describe
from kvtui.ui.widgets.fields import Choice, Editor, Field, Picker, SourcesField, Tick, labelled
from kvtui.units import parse_tokens

if TYPE_CHECKING:
    from kvtui.ui.screens.preview import PreviewScreen

DEBOUNCE_S = 0.4
WEIGHTS = {None: "as published", "int8": "int8", "int4": "int4"}
TAIL_STAGES: tuple[Stage, ...] = ("fit", "record", "gate", "write")


def title_of(model: str) -> str:
    """A model's title in the list. A file's folders are left out, as they would push its name out of view."""
    return path.name if (path := PurePath(model)).is_absolute() else model


class PrefillScreen(JobScreen):
    AUTO_FOCUS = "#start"

    def __init__(self, link: Link, settings: Settings, error: str = "") -> None:
        super().__init__(link)
        self.given, self.error = settings, error
        self.model = Picker(
            "Model", Field(settings.model, id="model", placeholder="A hub name, a folder or a .gguf file")
        )
        self.dataset = Picker(
            "Text", SourcesField(settings.dataset, id="dataset", placeholder="Paths, globs or git URLs, with ; between")
        )
        self.weights = Choice(WEIGHTS, settings.weights, id="weights")
        self.context = Field(settings.context, id="context", placeholder="default")
        self.system = Editor(settings.system, id="system", placeholder="the model's own")
        # The engine drops +tailm while its files are missing, but the user still wants it.
        preferred = link.preferred
        wanted = TAILM in settings.retriever or (TAILM in preferred and settings.retriever == without_tail(preferred))
        self.tail = Tick("Estimate skipped keys: less memory, less exact", wanted, id="tail")
        self.indexes = IndexOffers()
        self.start = Button("Start", id="start", variant="primary", compact=True)
        self.open_older = Button("Open the older cache", id="older", compact=True)
        self.open_older.display = False
        self.look = Button("Preview", id="preview", compact=True)
        self.look.display = False
        self.plain = Button("Chat with no text", id="plain", compact=True)
        self.reading = settings.dataset, ReadOptions.of(settings)  # with the text that they were chosen for
        self.estimated: Estimated | None = None
        self.preview: PreviewScreen | None = None
        self.older: OlderCache | None = None
        self.estimate = Static(id="estimate")
        self.asked: Settings | None = None  # what the estimate on screen, or on its way, is for
        self.timer: Timer | None = None

    def compose(self) -> ComposeResult:
        yield self.heading("Prefill", "Read a text once, then ask about it as often as you like")
        with Vertical(classes="page"):
            yield Horizontal(self.model, self.dataset, id="pickers", classes="form")
            with VerticalGroup(classes="pane form") as options:
                options.border_title = "Options"
                yield labelled("Weights", self.weights, hint="fewer bits, less memory")
                yield labelled("Context", self.context, hint="tokens at most: 8192, 128k, 1m")
                yield labelled("System prompt", self.system)
                yield labelled("tailM", self.tail)
                yield self.indexes
            with VerticalScroll(self.estimate, id="cost", classes="pane") as cost:
                cost.border_title = "Estimate"
            yield self.progress_panel()
            yield self.outcome
            close = Button("Close", compact=True, action="screen.back")
            yield HorizontalGroup(self.start, self.open_older, self.look, self.plain, close, classes="buttons form")
        yield self.key_bar(("Enter", "Start or choose", ""), ("Tab", "Next field", "app.focus_next"))

    def on_mount(self) -> None:
        built_in = [(name, Content(name), note) for name, note in BUILT_IN_DATASETS.items()]
        self.dataset.offer([(None, Content("Browse…"), "A file or a folder of your own"), *built_in])
        self.list_models()
        self.tell(self.error, "error")
        self.request_estimate()

    def on_key(self, event: events.Key) -> None:
        """Typing outside a field goes to the Text field, or from the list of models to the Model field."""
        field = (self.model if self.model.has_focus_within else self.dataset).field
        if event.is_printable and not self.job and (event.key != "space" or field.has_focus):
            event.stop()
            self.set_focus(field)  # which selects its text, so that the key replaces it
            field.post_message(events.Key(event.key, event.character))

    def tell(self, text: str, kind: str = "notice") -> None:
        """A short terminal has room for the whole of an error only in the estimate's place."""
        super().tell(text, kind)
        self.set_class(bool(text) and kind == "error", "-failed")

    def list_models(self) -> None:
        machine = self.link.machine
        if machine is None:
            self.model.offer([(self.given.model, Content(one_line(self.given.model)), "Looking at this machine…")])
            return
        self.query_one("#cost").border_subtitle = Content(one_line(machine.description))
        self.model.offer(
            [
                (
                    model.name,
                    Content.styled(one_line(title_of(model.name)), "" if model.fits else MUTED)
                    + Content.styled(" ★" * model.recommended, "$text-success"),
                    ("recommended · " if model.recommended else "" if model.fits else "too large · ") + model.note,
                )
                for model in machine.models
            ]
        )

    def chosen(self) -> Settings:
        if not self.model.field.entered:
            raise UsageError("No model is chosen. Pick one, or type a hub name, a folder or a .gguf file.")
        if not self.dataset.field.entered:
            raise UsageError("No text is chosen. Pick one, or type the path of a file or a folder.")
        dataset = join_sources(sources_of(self.dataset.field.entered))
        is_same_text = sources_of(dataset)[:1] == sources_of(self.reading[0])[:1] and dataset not in WITHOUT_FILES
        reading = self.reading[1] if is_same_text else AS_FOUND
        settings = replace(
            self.given,
            model=self.model.field.entered,
            trust_remote_code=self.given.trusts(self.model.field.entered),
            dataset=dataset,
            encoding=reading.encoding,
            exclude=reading.exclude,
            saved=None,
            weights=self.weights.value,
            context=parse_tokens(self.context.entered) if self.context.entered else None,
            system=self.system.entered or (None if self.given.system else self.given.system),
            retriever=(with_tailm if self.tail.value else without_tailm)(self.given.retriever),
        )
        require_utf8(settings)
        return settings

    @on(Input.Changed)
    @on(Input.Blurred, "#dataset")
    @on(TextArea.Changed)
    @on(Checkbox.Changed)
    @on(Choice.Changed)
    def edited(self) -> None:
        try:
            if self.job or self.chosen() == self.asked:
                return
        except UsageError:
            pass  # said once the typing pauses
        self.asked = None
        self.tell("")
        self.indexes.show([])
        self.offer_older(None)
        self.look.disabled = True
        self.estimate.update(Content.styled("Estimating…", MUTED))
        if self.timer:
            self.timer.stop()
        self.timer = self.set_timer(DEBOUNCE_S, self.request_estimate)

    def request_estimate(self) -> None:
        if self.job:
            return
        if self.dataset.field.has_focus and any(map(is_git_url, sources_of(self.dataset.field.entered))):
            # Half a URL names another repository, or another host.
            self.estimate.update(Content.styled("Press Enter when the URL is whole, to clone it.", MUTED))
            return
        try:
            self.asked = self.chosen()
        except UsageError as error:
            self.estimate.update(plain(f"✗ {error}", "$text-error"))
            return
        self.drop_estimates()
        self.estimate.update(Content.styled("Estimating… Enter starts without waiting for it.", MUTED))
        self.link.send(Estimate(self.asked), self)

    def drop_estimates(self) -> None:
        """Stop pending estimates: a half-typed path can name a huge folder."""
        if self.link.jobs and all(isinstance(job, Estimate) for job in self.link.jobs):
            self.link.stop()

    def on_unmount(self) -> None:
        self.drop_estimates()

    def hear(self, event: Event) -> None:
        super().hear(event)
        if isinstance(event, Machine):
            self.list_models()
        elif isinstance(event, Estimated) and event.settings == self.asked:
            self.estimate.update(describe(event))
            self.indexes.show(event.indexes)
            self.offer_older(event.older)
            self.estimated, self.look.disabled = event, False
            self.look.display = bool(event.preview) and event.settings.dataset not in WITHOUT_FILES
            if self.preview:
                self.preview.show(event)
            self.add_class("-estimated")
            is_saved = event.saved_tokens >= event.context_tokens
            self.start.label = "Chat" if event.settings.dataset == NO_TEXT else "Open" if is_saved else "Start"

    def offer_older(self, older: OlderCache | None) -> None:
        self.older, self.open_older.display = older, older is not None
        self.plain.display = older is None  # a small terminal has no room for both

    def finished(self, done: Done) -> None:
        if isinstance(done.command, Estimate) and done.command.settings == self.asked and done.outcome == "failed":
            self.remove_class("-estimated")
            self.estimate.update(plain(f"✗ {done.error}", "$text-error"))
            if self.preview:
                self.preview.say(done.error)
            if done.error in str(self.outcome.content):
                self.tell("")  # once is enough
        super().finished(done)

    @on(Input.Submitted)
    @on(Editor.Submitted)
    @on(Choice.Submitted)
    def confirmed(self) -> None:
        self.start.focus()

    @on(Button.Pressed, "#preview")
    def open_preview(self) -> None:
        from kvtui.ui.screens.preview import PreviewScreen

        if self.estimated and not self.job:
            self.preview = PreviewScreen(self.estimated, self.read_with)
            self.app.push_screen(self.preview, self.previewed)

    def read_with(self, options: ReadOptions) -> None:
        self.reading = self.dataset.field.entered, options
        self.request_estimate()

    def previewed(self, _: None) -> None:
        self.preview = None
        self.start.focus()

    def on_picker_picked(self, event: Picker.Picked) -> None:
        from kvtui.ui.screens.browse import BrowseScreen

        if event.value is None:
            self.app.push_screen(BrowseScreen(self.dataset.field.entered), self.browsed)
        elif event.value == NO_TEXT:
            self.chat_without_text()
        else:
            self.start.focus()

    def browsed(self, path: str | None) -> None:
        if path:
            self.dataset.field.fill(path)
            self.start.focus()

    @on(Button.Pressed, "#plain")
    def chat_without_text(self) -> None:
        self.dataset.field.fill(NO_TEXT)
        self.start.press()

    @on(Button.Pressed, "#start, #older")
    def prefill(self, pressed: Button.Pressed) -> None:
        if self.job:
            return
        try:
            settings = self.chosen()
        except UsageError as error:
            self.tell(str(error), "error")
            return
        if settings != self.asked or any(isinstance(job, Estimate) for job in self.link.jobs):
            self.remove_class("-estimated")
        if self.older and pressed.button is self.open_older:
            settings = replace(settings, saved=self.older.folder)
            self.remove_class("-estimated")
        if self.link.jobs:
            self.link.stop()
        if settings.dataset == NO_TEXT:  # there is no prefill to follow, and the first question can be typed meanwhile
            self.link.send(Open(settings))
            self.leave()
            return
        tail = TAIL_STAGES if TAILM in settings.retriever else ()
        index: list[Stage] = ["index"] if self.indexes.chosen else []
        plan: list[Stage] = ["read", "download", "load", "prefill", *tail, *index, "open"]
        self.begin(Open(settings, True, self.indexes.chosen), f"{settings.model} · {self.dataset.field.value}", plan)

    def ended(self, done: Done) -> None:
        if done.outcome == "ok":
            self.leave()
            return
        if done.outcome == "stopped" and self.stages.current and self.stages.current.stage in TAIL_STAGES:
            self.tell("Stopped. The prefill is saved: untick tailM and start again to chat without it.", "warning")
        elif done.outcome == "stopped" and self.stages.current and self.stages.current.stage == "index":
            self.tell("Stopped. The prefill is saved, and so is what was finished of the index.", "warning")
        self.start.focus()
        self.request_estimate()  # some of it may be saved by now
