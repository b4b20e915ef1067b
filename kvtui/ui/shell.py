"""What the live app and the replay share: how actions are reached, and those that need no engine.

Screens are imported when first opened, so that the window appears sooner.
"""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from textual.app import SystemCommand
from textual.binding import Binding, BindingType
from textual.screen import Screen

from kvtui.errors import UsageError
from kvtui.recording.spool import Spool
from kvtui.ui.actions import REPLAY_ACTIONS, AppAction, key_label
from kvtui.ui.inspector.answers import Scope
from kvtui.ui.inspector.metrics import EXACT, METRICS
from kvtui.ui.screens.panes import PaneScreen
from kvtui.ui.terminal import TerminalApp

MAIN_SCREEN_ONLY = ("next", "view", "new", "stop", "inspect", "copy", "code", "regenerate", "edit", "branch", "update")
# In the conversation, if they come too soon.
_LEAVE_NO_TRACE = ("inspect", "exact", "copy", "code", "source", "regenerate", "edit", "undo", "branch")


def bindings(actions: dict[str, AppAction]) -> list[BindingType]:
    # Esc has no priority: every other screen gives it a meaning of its own.
    return [
        Binding(action.key, f"perform('{action.name}')", action.title, priority=action.key != "escape", id=action.name)
        for action in actions.values()
        if action.key
    ]


class Shell(TerminalApp):
    TITLE = "kvtui"
    CSS_PATH = Path(__file__).with_name("kvtui.tcss")
    ACTIONS: ClassVar[dict[str, AppAction]]
    LIVE: ClassVar[bool]
    main: PaneScreen
    cache_dir: Path | None = None

    @property
    def panes(self) -> PaneScreen:
        """The main screen, or a served request's above it."""
        return next((each for each in reversed(self.screen_stack) if isinstance(each, PaneScreen)), self.main)

    def recorded(self) -> tuple[Path | Spool | None, str]:
        """The recording's file, and the reason if recording stopped early."""
        raise NotImplementedError

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "command_palette" or (action == "perform" and parameters[0] in MAIN_SCREEN_ONLY):
            return self.screen is (self.panes if parameters and parameters[0] in REPLAY_ACTIONS else self.main)
        return True

    def get_system_commands(self, screen: Screen) -> Iterable[SystemCommand]:
        for action in self.ACTIONS.values():
            ways = ", ".join(filter(None, (key_label(action.key), action.usage * self.LIVE)))
            run = partial(self.action_perform, action.name)
            yield SystemCommand(action.title, action.help + f" ({ways})" * bool(ways), run)
        for name, metric in METRICS.items():
            colour = partial(self.action_perform, "metric", name)
            yield SystemCommand(f"Colour heads by {metric.title}", metric.meaning.capitalize(), colour)
        yield SystemCommand("Theme", "Change the colours", self.action_change_theme)

    def action_perform(self, name: str, argument: str = "") -> None:
        """Run an action by name. Keys, slash commands and the palette all call this."""
        try:
            getattr(self, f"do_{name.replace('-', '_')}")(*filter(None, [argument]))
        except UsageError as error:
            if name in _LEAVE_NO_TRACE:
                PaneScreen.complain(self.main, str(error))
            else:
                self.panes.complain(str(error))

    def uncover(self) -> bool:
        """Close the other screens, unless one is in the middle of a job."""
        if any(screen.has_class("-working") for screen in self.screen_stack):
            self.notify("A job is running. Wait for it, or press Esc to cancel it.", markup=False)
            return False
        while self.screen is not self.main:
            self.pop_screen()
        return True

    def visit(self, screen: Screen, then: Callable[[Any], None] | None = None) -> None:
        """Open a screen in place of the one that is open."""
        if type(screen) is not type(self.screen) and self.uncover():
            self.push_screen(screen, then)

    def do_help(self) -> None:
        from kvtui.ui.screens.help import HelpScreen

        if isinstance(self.screen, HelpScreen):
            self.screen.dismiss()
        else:
            self.push_screen(HelpScreen(self.ACTIONS, self.LIVE))

    def do_export(self) -> None:
        from kvtui.ui.screens.export import ExportScreen

        # Over whatever is open, since that is what the screenshot shows.
        if not any(isinstance(screen, ExportScreen) for screen in self.screen_stack):
            path, failure = self.recorded()
            link = self.panes.link
            shown = (link.settings, link.branch) if link.branch else None
            self.push_screen(ExportScreen(path, self.export_screenshot(), self.LIVE, failure, shown))

    def do_analyze(self) -> None:
        from kvtui.ui.screens.analysis import AnalysisScreen

        path, failure = self.recorded()
        if path is None:
            raise UsageError("There is no recording to analyze yet. Open a text and ask a question.")
        self.visit(AnalysisScreen(path, self.LIVE and not failure, self.cache_dir))

    def do_view(self) -> None:
        self.panes.next_view()

    def do_stop(self) -> None:
        self.panes.stop()

    def do_inspect(self) -> None:
        self.panes.inspect()

    def do_copy(self) -> None:
        self.panes.copy_answer()

    def do_code(self, number: str = "") -> None:
        self.panes.copy_code(number)

    def do_source(self, number: str = "") -> None:
        self.panes.edit_source(number)

    def do_exact(self) -> None:
        self.panes.inspector.examine()

    def do_metric(self, name: str = "") -> None:
        if not name:
            self.panes.action_metric(1)
        elif (name := name.lower()) not in METRICS:
            raise UsageError(f"There is no metric {name[:40]!r}. The metrics are {', '.join(METRICS)}.")
        else:
            if name in EXACT and self.panes.inspector.cursor is not None:
                self.panes.inspector.examine()
            self.panes.inspector.colour_by(name)

    def do_pin(self, numbers: str = "") -> None:
        ready, words = self.panes.inspector.ready, numbers.replace(",", " ").split()
        if ready is None:
            raise UsageError("There are no heads to pin until a text is open.")
        layers, heads = list(map(str, ready.layers)), list(map(str, range(ready.heads)))
        if len(words) > 2 or any(word not in known for word, known in zip(words, (layers, heads), strict=False)):
            whole = ready.layers == list(range(len(layers)))
            listed = f"0 to {layers[-1]}" if whole else ", ".join(layers)
            raise UsageError(
                f"Write it like /pin {layers[-1]} 0, or /pin {layers[-1]} for a layer, or /pin for all heads. "
                f"The layers are {listed}, and the heads 0 to {heads[-1]}."
            )
        chosen = (known.index(word) for word, known in zip(words, (layers, heads), strict=False))
        self.panes.inspector.pin(Scope(*chosen))

    def do_quit(self) -> None:
        self.exit()
