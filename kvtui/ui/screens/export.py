"""Saving the conversation so far, in a format of the user's choice."""

import re
import threading
import time
from pathlib import Path

from textual import on
from textual.app import ComposeResult
from textual.containers import HorizontalGroup, VerticalGroup
from textual.widgets import Button, Input, Static

from kvtui.corpus.names import folder_safe, sources_of
from kvtui.errors import Interrupted, KvtuiError
from kvtui.messages import Branch, Settings
from kvtui.recording.export import HOLDS_TEXT, Exists, export, writing
from kvtui.recording.reader import Recording
from kvtui.recording.spool import Spool
from kvtui.session.environment import log_path
from kvtui.session.failures import explain
from kvtui.ui.actions import key_of
from kvtui.ui.phrases import plain
from kvtui.ui.screens.dialog import Confirm, Dialog
from kvtui.ui.widgets.fields import Choice, Field, Outcome, Tick, labelled
from kvtui.units import format_bytes

FORMATS = {
    "html": "One page for any browser: click a word to see what it read.",
    "md": "Markdown: the questions, the answers and their sources.",
    "json": "Every token with its sources and alternatives, for scripts.",
    "csv": "One row for each token, for spreadsheets.",
    "npz": "Every head's picks, for notebooks. It may hold all of your text.",
    "kvrec": "The whole recording, for `kvtui replay`. It may hold all of your text.",
    "svg": "A picture of the screen behind this box.",
}
_WEB_FONTS = re.compile(r',\s+url\("https://[^"]+"\) format\("woff2?"\)')  # Rich's SVG would fetch them when opened
_UNWIND_S = 0.3


class ExportScreen(Dialog[Path]):
    """With `live`, the recording is still being written, unless a `failure` cut it.

    Before a cache is open there is no recording, and what can be exported is the saved conversation that is `shown`.
    """

    AUTO_FOCUS = "#format"
    DEFAULT_CSS = """
    ExportScreen #about { height: auto; margin: 1 0; color: $text-muted; }
    ExportScreen #privacy { margin-top: 1; }
    """

    def __init__(
        self,
        recording: Path | Spool | None,
        svg: str,
        live: bool = True,
        failure: str = "",
        shown: tuple[Settings, Branch] | None = None,
    ) -> None:
        super().__init__()
        self.recording, self.svg, self.live, self.failure = recording, svg, live and not failure, failure
        self.saved = shown if shown and shown[1].turns else None
        first = "html" if recording or self.saved else "svg"
        self.format = Choice({name: name for name in FORMATS}, first, id="format")
        self.file = Field(f"{time.strftime('kvtui-%Y%m%d-%H%M%S')}.{first}", id="file")
        self.earlier = Tick("Earlier conversations too", False, id="earlier")
        self.outcome = Outcome()
        self.share: float | None = None  # of a running export
        self.cancelled = threading.Event()
        self.writer: threading.Thread | None = None

    def compose(self) -> ComposeResult:
        with VerticalGroup(classes="dialog") as box:
            box.border_title, box.border_subtitle = "Export", "← → format · Enter exports · Esc closes"
            yield self.format
            yield Static(id="about")
            yield labelled("File", self.file)
            yield labelled("Include", self.earlier)
            yield Static(f"{HOLDS_TEXT} Look through it before you share it.", id="privacy", classes="warning")
            yield self.outcome
            with HorizontalGroup(classes="buttons"):
                yield Button("Export", id="export", variant="primary", compact=True)
                yield Button("Close", compact=True, action="screen.close")

    def on_mount(self) -> None:
        self.earlier.value = not self.live
        if self.failure:
            self.outcome.tell(f"An export will lack the conversation's end. {self.failure}", "error")
        self.follow_format()
        self.set_interval(0.2, self.show_progress)

    def on_unmount(self) -> None:
        self.cancelled.set()
        if self.writer:
            self.writer.join(_UNWIND_S)  # so that its draft is removed, even if the app is quitting

    @on(Choice.Changed)
    def follow_format(self) -> None:
        chosen = str(self.format.value)
        self.query_one("#about", Static).update(plain(FORMATS[chosen]))
        self.earlier.query_ancestor(".row").display = bool(self.recording) and chosen not in ("kvrec", "svg")
        stem, _, extension = self.file.entered.rpartition(".")
        if extension in FORMATS:
            self.file.fill(f"{stem}.{chosen}")

    @on(Input.Changed)
    def follow_name(self) -> None:
        extension = self.file.entered.rpartition(".")[2]
        if extension in FORMATS and extension != self.format.value:
            self.format.action_choose(self.format.values.index(extension))

    def show_progress(self) -> None:
        if self.share is not None:
            self.outcome.tell(f"Writing: {self.share:.0%}. Esc cancels.")

    @on(Input.Submitted)
    @on(Choice.Submitted)
    @on(Button.Pressed, "#export")
    def submit(self) -> None:
        if self.file.entered:
            self.start(overwrite=False)
        else:
            self.outcome.tell("The file has no name. Type one.", "error")
            self.file.focus()

    def start(self, overwrite: bool) -> None:
        if self.share is None:
            self.share = 0.0
            choices = self.file.entered, str(self.format.value), overwrite, not self.earlier.value
            # Not one of Textual's workers: quitting would wait for it.
            self.writer = threading.Thread(target=self.write, args=choices, name="kvtui-export", daemon=True)
            self.writer.start()

    def write(self, name: str, to: str, overwrite: bool, last_conversation: bool) -> None:
        """Write the export. This runs on its own thread."""
        path = Path(name)
        try:
            path = path.expanduser().absolute()
            if to == "svg":
                with writing(path, overwrite) as file:
                    file.write(_WEB_FONTS.sub("", self.svg).encode())
            else:
                with self.open_recording() as recording:
                    export(recording, to, path, overwrite, last_conversation, self.advance)
        except Exception as error:
            self.call_later(self.conclude, path, error)
        else:
            self.call_later(self.conclude, path, None)

    def open_recording(self) -> Recording:
        if self.recording:
            return Recording(self.recording, self.live)
        if self.saved:
            settings, branch = self.saved
            name = ", ".join(folder_safe(Path(source).name) for source in sources_of(settings.dataset))
            return Recording.of_saved(settings.model, name, branch)
        raise KvtuiError(f"Nothing is recorded, as no text is open. Open one with {key_of('prefill')}, or choose svg.")

    def advance(self, share: float) -> None:
        if self.cancelled.is_set():
            raise Interrupted
        self.share = share

    def conclude(self, path: Path, error: Exception | None) -> None:
        self.share, self.outcome.display = None, False
        if isinstance(error, Exists):
            question = Confirm("The file exists", f"{path} exists. Overwrite it?", "Overwrite")
            self.app.push_screen(question, lambda agreed: self.start(overwrite=True) if agreed else None)
        elif error:
            self.outcome.tell(explain(error, log_path()), "error")
        else:
            wrote = f"Wrote {path} ({format_bytes(path.stat().st_size)})"
            self.app.notify(plain(wrote).plain, markup=False, timeout=8)
            if self.app.screen is self:
                self.dismiss(path)
