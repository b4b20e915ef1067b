"""A recording's tables and plots. It needs no engine, so the live app and a replay open it alike."""

import math
import threading
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

from textual import on
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, HorizontalGroup, Vertical, VerticalScroll
from textual.content import Content
from textual.widget import Widget
from textual.widgets import Button, OptionList, Static
from textual.widgets.option_list import Option

from kvtui.errors import Interrupted, KvtuiError
from kvtui.job import Job
from kvtui.messages import Event, Progress
from kvtui.recording.analysis import files, topics
from kvtui.recording.analysis.exact import find_cache
from kvtui.recording.analysis.report import Missing, Report, Table
from kvtui.recording.analysis.run import analyse
from kvtui.recording.reader import Recording
from kvtui.recording.spool import Spool
from kvtui.session.environment import log_path
from kvtui.session.failures import explain
from kvtui.ui.phrases import MUTED, bar, lines, one_line, plain, progress_figures
from kvtui.ui.screens.dialog import Offer
from kvtui.ui.screens.job import heading
from kvtui.ui.textual_internals import FrugalScreen
from kvtui.ui.widgets.analysis_plot import PlotView
from kvtui.ui.widgets.fields import Outcome
from kvtui.ui.widgets.key_bar import KeyBar, key_for
from kvtui.units import counted

LABEL, FIGURE, GAP, SHORTEST_BAR, LONGEST_BAR = 5, 7, 2, 3, 20
PAGES = len(topics.TABLES) + len(topics.PLOTS)
LIST_FROM_WIDTH = 100


class TableView(Widget):
    """Its `header` is a widget of its own, to stay in place while the rows scroll."""

    DEFAULT_CSS = "TableView { height: auto; text-wrap: nowrap; text-overflow: ellipsis; }"

    def __init__(self) -> None:
        super().__init__()
        self.table: Table | None = None
        self.header = Static()
        self.header.styles.height = 1

    def show(self, table: Table | None) -> None:
        self.table = table
        self.header.display = table is not None
        self.on_resize()
        self.refresh(layout=True)

    def on_resize(self) -> None:
        if self.table:
            width, length = self._widths(self.table)
            names = (name.center(width) if length else name.rjust(width) for name in self.table.columns)
            self.header.update(Content.styled((" " * GAP).join(["layer".rjust(LABEL), *names]), "bold"))

    def _widths(self, table: Table) -> tuple[int, int]:
        """The width of a column, and of the bar in it."""
        room = (self.size.width - LABEL) // len(table.columns) - GAP
        length = min(room - FIGURE - 1, LONGEST_BAR)
        length = length if length >= SHORTEST_BAR else 0
        return max(FIGURE + 1 + length if length else FIGURE, *map(len, table.columns)), length

    def render(self) -> Content:
        if self.table is None:
            return Content()
        width, length = self._widths(self.table)
        rows: list[Content] = []
        for (label, *figures), shares in zip(self.table.cells(), self.table.shares.tolist(), strict=True):
            style = "" if rows else "bold"
            cells = [Content.styled(label.rjust(LABEL), style or MUTED)]
            for figure, share in zip(figures, shares, strict=True):
                beside = Content(" " * length) if math.isnan(share) else bar(share, length)
                figure = figure.rjust(width - length - 1) + " " if length else figure.rjust(width)
                cells.append(Content.styled(figure, style) + beside)
            rows.append(Content(" " * GAP).join(cells))
        return lines(*rows)


class AnalysisScreen(FrugalScreen):
    AUTO_FOCUS = ""
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "back"),
        Binding("left", "turn(-1)", priority=True),
        Binding("right", "turn(1)", priority=True),
        Binding("r", "next_section"),
        Binding("s", "save"),
    ]
    DEFAULT_CSS = """
    AnalysisScreen {
        #analysis-progress, #findings { display: none; }
        #analysis-progress { padding: 0 1; }
        #analysis-progress Static { width: 1fr; text-wrap: nowrap; text-overflow: ellipsis; }
        #contents { width: 31; height: 1fr; max-height: 100%; }
        #contents > .option-list--option-highlighted { text-style: bold; }
        #finding { width: 1fr; }
        #about { margin-bottom: 1; }
        #rows, PlotView { height: 1fr; }
        #remarks { max-height: 4; padding: 0 1; }
        &.-working #analysis-progress, &.-analysed #findings { display: block; }
        &.-narrow #contents { display: none; }
        &.-narrow #about { margin-bottom: 0; }
    }
    """

    def __init__(self, path: Path | Spool, live: bool = False, cache_dir: Path | None = None) -> None:
        """With `live`, the recording is still being written. `cache_dir` is searched if its cache has moved."""
        super().__init__()
        self.path, self.live, self.cache_dir = path, live, cache_dir
        self.report: Report | None = None
        self.folder = Path()
        self.section = self.page = 0
        self.saving = False
        self._stop = threading.Event()
        self.heading, self.progress, self.remarks = Static(classes="title"), Static(), Outcome("remarks")
        self.tell = self.remarks.tell
        self.contents, self.about = OptionList(id="contents", classes="pane"), Static(id="about")
        self.table, self.plot = TableView(), PlotView()
        self.rows = VerticalScroll(self.table, id="rows")
        self.finding = Vertical(self.about, self.table.header, self.rows, self.plot, id="finding", classes="pane")
        self.keys = KeyBar(("Esc", "Cancel or close", "screen.back"), key_for("help"))

    def compose(self) -> ComposeResult:
        yield self.heading
        yield Horizontal(self.contents, self.finding, id="findings")
        with HorizontalGroup(self.progress, id="analysis-progress"):
            yield Button("Cancel", compact=True, action="screen.back")
        yield self.remarks
        yield self.keys

    def on_mount(self) -> None:
        self.heading.update(heading("Analysis", "Tables and plots of the picks: the keys that each head retrieved"))
        self.begin(self.compute, "Opening the recording")

    def on_unmount(self) -> None:
        self._stop.set()

    def on_resize(self) -> None:
        self.set_class(self.app.size.width < LIST_FROM_WIDTH, "-narrow")
        self.show()

    def begin(self, work: Callable[[Job], None], label: str) -> None:
        def listen(event: Event) -> None:
            self.call_later(self.advance, event)  # safe from any thread, also once the screen is closed

        def run() -> None:
            try:
                work(Job(listen, self._stop))
            except Interrupted:
                self.call_later(self.tell, "Stopped. The files written so far are whole.", "warning")
            except Exception as error:
                self.call_later(self.tell, explain(error, log_path()), "error")
            self.call_later(self.finish)

        self._stop.clear()
        self.tell("")
        self.progress.update(plain(label))
        self.add_class("-working")
        self.run_worker(run, thread=True)

    def advance(self, event: Event) -> None:
        if isinstance(event, Progress):
            done = bar(event.done / (event.total or 1), self.size.width // 8)
            self.progress.update(done + plain(f" {one_line(event.label)}  ") + plain(progress_figures(event), MUTED))

    def finish(self) -> None:
        self.saving = False
        self.remove_class("-working")

    def compute(self, job: Job) -> None:
        def present(report: Report) -> None:
            self.call_later(self.present, report, files.default_folder(self.path, cache))

        with Recording(self.path, live=self.live) as recording:
            if self.live and not len(recording):
                raise KvtuiError("There is no answer to analyze yet. Close this screen and ask a question.")
            cache = find_cache(recording, self.cache_dir)
            present(analyse(recording, cache, job, early=present))

    def present(self, report: Report, folder: Path) -> None:
        self.report, self.folder = report, folder
        self.heading.update(heading("Analysis", f"{report.subject} · picks are the keys retrieved"))
        self.tell(" ".join(report.notes))
        others = [("R", "Next retriever", "screen.next_section")] * (len(report.sections) > 1)
        turn, save = ("←→", "Page", "screen.turn(1)"), ("S", "Save", "screen.save")
        self.keys.show(turn, *others, save, ("Esc", "Close", "screen.back"), key_for("help"))
        self.add_class("-analysed")
        self.list_contents()

    def list_contents(self) -> None:
        assert self.report
        section = self.report.sections[self.section]
        options: list[Option] = []
        for kind, items in (("Tables", section.tables), ("Plots", section.plots)):
            options.append(Option(Content.styled("\n" * bool(options) + kind, "bold"), disabled=True))
            for item in items:
                absent = isinstance(item, Missing)
                title = plain(f"– {item.topic.title}", MUTED) if absent else plain(f"  {item.topic.title}")
                options.append(Option(title, id=str(sum(not option.disabled for option in options))))
        self.contents.set_options(options)
        self.contents.border_title = Content(one_line(section.title))
        self.action_turn(0)

    @on(OptionList.OptionHighlighted)
    def choose(self, message: OptionList.OptionHighlighted) -> None:
        if message.option_index == self.contents.highlighted and self.page != int(message.option_id or 0):
            self.action_turn(int(message.option_id or 0) - self.page)

    def show(self) -> None:
        if self.report is None:
            return
        section = self.report.sections[self.section]
        item = (*section.tables, *section.plots)[self.page]
        self.finding.border_title = Content(f"{item.topic.title} ({self.page + 1} of {PAGES})")
        self.finding.border_subtitle = Content(one_line(f"{section.title}: {section.summary}"))
        if isinstance(item, Missing):
            why = Content.assemble(("\n\nNot computed. ", "bold $text-warning"), plain(item.reason))
            self.about.update(plain(item.topic.about, MUTED) + why)
        else:
            self.about.update(plain(f"{item.topic.about} {item.note}".strip(), MUTED))
        self.table.show(item if isinstance(item, Table) else None)
        self.plot.show(None if isinstance(item, Table | Missing) else item)
        self.rows.display = isinstance(item, Table)
        self.set_focus((self.rows if self.rows.display else None) if self.has_class("-narrow") else self.contents)

    def action_turn(self, pages: int) -> None:
        if self.report:
            self.page = (self.page + pages) % PAGES
            if pages:
                self.rows.scroll_home(animate=False)
            self.contents.highlighted = self.contents.get_option_index(str(self.page))
            self.show()

    def action_next_section(self) -> None:
        if self.report:
            self.section = (self.section + 1) % len(self.report.sections)
            self.list_contents()

    def action_save(self) -> None:
        if self.report is None or self.has_class("-working"):
            self.notify("There is nothing to save until the work is done.", markup=False)
            return
        report = self.report

        def write(job: Job) -> None:
            written = files.write_report(report, self.folder, job)
            self.call_later(self.tell, f"Wrote {counted(len(written), 'file')} to {self.folder}")

        def proceed(agreed: bool | None) -> None:
            if agreed:
                self.saving = True
                self.begin(write, "Writing tables and plots")

        if existing := files.in_the_way(report, self.folder):
            question = f"Saving replaces {counted(len(existing), 'file')} in {self.folder}."
            self.app.push_screen(Offer("Replace the earlier analysis?", question, "Replace"), proceed)
        else:
            proceed(True)

    def action_back(self) -> None:
        self._stop.set()
        if not self.saving:  # a save is only stopped: the report stays
            self.dismiss()
