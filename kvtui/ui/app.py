"""The app: routes the engine's events to the screens, and the user's actions to the engine.

The other screens are imported when first opened, so that the window appears sooner.
"""

import gc
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, ClassVar

from msgspec.structs import replace
from textual.app import App, SystemCommand
from textual.binding import Binding, BindingType
from textual.message import Message
from textual.screen import Screen

from kvtui.errors import UsageError
from kvtui.messages import EngineLink, Event, NewConversation, NotPrefilled, Open, RetrieverChoice, Settings, Status
from kvtui.ui.actions import ACTIONS, key_label
from kvtui.ui.link import Link
from kvtui.ui.phrases import one_line
from kvtui.ui.screens.main import NOTHING_OPEN, MainScreen
from kvtui.ui.sizes import parse_arena, parse_resident
from kvtui.ui.specs import TAIL, canonical, has_beam, next_that_runs, with_tail, without_tail

MAIN_SCREEN_ONLY = ("next", "view", "new", "stop")


class Heard(Message):
    """An event on its way from the engine's thread."""

    def __init__(self, event: Event) -> None:
        super().__init__()
        self.event = event


class KvtuiApp(App[None]):
    TITLE = "kvtui"
    CSS_PATH = "kvtui.tcss"
    BINDINGS: ClassVar[list[BindingType]] = [
        # Esc has no priority: every other screen gives it a meaning of its own.
        Binding(action.key, f"perform('{action.name}')", action.title, priority=action.key != "escape", id=action.name)
        for action in ACTIONS.values()
        if action.key
    ]

    def __init__(self, engine: EngineLink, settings: Settings, first_run: bool) -> None:
        super().__init__()
        self.link = Link(engine, settings)
        self.first_run = first_run

    def get_default_screen(self) -> Screen:
        self.main = MainScreen(self.link, covered=self.first_run)
        return self.main

    def on_load(self) -> None:
        if not self.is_headless:
            gc.disable()  # nearly everything made before the first frame is there to stay

    def on_mount(self) -> None:
        if self.first_run:
            self.do_prefill()
        else:
            self.link.send(Open(self.link.settings))

    def on_ready(self) -> None:
        # Importing torch holds the GIL for seconds, so the engine starts once there is something to look at.
        self.call_after_refresh(self.start_engine)

    async def start_engine(self) -> None:
        await self.main.furnish()
        if not self.is_headless:
            gc.freeze()  # nor need later collections, which hold the GIL, go through it
            gc.enable()
        self.link.start(self.listen)

    def listen(self, event: Event) -> None:
        self.post_message(Heard(event))

    def on_heard(self, message: Heard) -> None:
        self.link.receive(message.event)
        if isinstance(message.event, NotPrefilled):
            self.offer_prefill(message.event.settings)

    def on_main_screen_open_failed(self, message: MainScreen.OpenFailed) -> None:
        self.offer_prefill(message.settings, message.error)

    def on_main_screen_invoked(self, message: MainScreen.Invoked) -> None:
        self.action_perform(*message.invocation)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "command_palette" or (action == "perform" and parameters[0] in MAIN_SCREEN_ONLY):
            return self.screen is self.main
        return True

    def get_system_commands(self, screen: Screen) -> Iterable[SystemCommand]:
        for action in ACTIONS.values():
            ways = ", ".join(filter(None, (key_label(action.key), action.usage)))
            yield SystemCommand(action.title, f"{action.help} ({ways})", partial(self.action_perform, action.name))
        for choice in self.link.status.choices if self.link.status else []:
            use = partial(self.action_perform, "remedy" if choice.obstacle else "retriever", choice.spec)
            yield SystemCommand(f"Use {choice.spec}", one_line(choice.obstacle or choice.summary), use)
        yield SystemCommand("Theme", "Change the colours", self.action_change_theme)

    def action_perform(self, name: str, argument: str = "") -> None:
        """Where keys, slash commands and the palette all end up."""
        try:
            getattr(self, f"do_{name.replace('-', '_')}")(*filter(None, [argument]))
        except UsageError as error:
            self.main.complain(str(error))

    def visit(self, screen: Screen, then: Callable[[Any], None] | None = None) -> None:
        """Open a screen in place of the one that is open, unless that is in the middle of a job."""
        if any(open_screen.has_class("-working") for open_screen in self.screen_stack):
            self.notify("A job is running. Wait for it, or press Esc to cancel it.", markup=False)
        elif type(screen) is not type(self.screen):
            while self.screen is not self.main:
                self.pop_screen()
            self.push_screen(screen, then)

    def offer_prefill(self, settings: Settings, error: str = "") -> None:
        from kvtui.ui.screens.prefill import PrefillScreen

        self.visit(PrefillScreen(self.link, settings, error))

    def require_cache(self) -> Status:
        if self.link.status is None:
            raise UsageError("The cache is not open yet. Wait for it." if self.link.opening else NOTHING_OPEN)
        return self.link.status

    def do_help(self) -> None:
        from kvtui.ui.screens.help import HelpScreen

        if isinstance(self.screen, HelpScreen):
            self.screen.dismiss()
        else:
            self.push_screen(HelpScreen())

    def do_prefill(self) -> None:
        self.offer_prefill(self.link.wanted)

    def do_system(self, text: str = "") -> None:
        if text:
            self.offer_prefill(replace(self.link.wanted, system=text))
        else:
            self.do_settings("#system")

    def do_tailm(self) -> None:
        from kvtui.ui.screens.tail import TailScreen

        self.require_cache()
        self.visit(TailScreen(self.link))

    def do_compare(self) -> None:
        from kvtui.ui.screens.compare import CompareScreen

        self.require_cache()
        if self.link.answering:
            self.notify("The answer is still running. Wait for it, or press Esc to stop it.", markup=False)
        else:
            self.visit(CompareScreen(self.link))

    def do_settings(self, focus: str = "#retriever") -> None:
        from kvtui.ui.screens.settings import SettingsScreen

        self.visit(SettingsScreen(self.link, focus, self.offer_prefill))

    def do_n(self, number: str = "") -> None:
        if not number:
            self.do_settings("#n")
        elif number.isdecimal() and len(number) < 20:
            self.link.configure(n_retrieved=int(number))
        else:
            raise UsageError(f"{number[:40]!r} is not a number of keys. Write it like /n 256.")

    def do_ef(self, number: str = "") -> None:
        if not (number.isdecimal() and len(number) < 20):
            raise UsageError(f"The beam is {self.link.wanted.hnsw_ef}. To change it, write it like /ef 256.")
        self.link.configure(hnsw_ef=int(number))
        if not has_beam(spec := self.link.wanted.retriever):
            self.main.conversation.note(f"ef applies to graph search, so {spec} is as it was. Type /hnsw.", "warning")

    def do_kv_stream(self) -> None:
        self.link.configure(kv_stream=not self.link.wanted.kv_stream)

    def do_arena(self, size: str = "") -> None:
        if size:
            self.link.configure(arena=parse_arena(size))
        else:
            self.do_settings("#arena")

    def do_resident(self, tokens: str = "") -> None:
        if tokens:
            self.link.configure(resident_tokens=parse_resident(tokens))
        else:
            self.do_settings("#resident")

    def choice(self, spec: str) -> RetrieverChoice | None:
        return next((choice for choice in self.require_cache().choices if choice.spec == spec), None)

    def do_retriever(self, spec: str) -> None:
        spec = canonical(spec)
        choice = self.choice(spec) or self.choice(without_tail(spec)) or self.choice(with_tail(spec))
        if choice and choice.needs_index:
            self.build_index(spec)
        else:
            self.link.configure(retriever=spec)

    def do_remedy(self, spec: str) -> None:
        from kvtui.ui.screens.dialog import Offer

        choice = self.choice(spec)
        if choice and choice.needs_index:
            self.build_index(spec)
        elif choice:
            accept = "Open the tailM screen" if choice.needs_tail else ""
            offer = Offer(f"{spec}: {choice.obstacle}", choice.remedy or choice.obstacle, accept)
            self.push_screen(offer, lambda accepted: self.build_tail_for(spec) if accepted else None)

    def build_index(self, spec: str) -> None:
        from kvtui.ui.screens.index import IndexScreen

        self.visit(IndexScreen(self.link, spec), lambda built: self.use_index(spec) if built else None)

    def use_index(self, spec: str) -> None:
        tail = self.require_cache().tail
        if TAIL in spec and not (tail and tail.gated):
            self.build_tail_for(spec)
        else:
            self.link.configure(retriever=spec)

    def build_tail_for(self, spec: str) -> None:
        """A finished build adds the tail to the retriever that runs."""
        self.link.configure(retriever=without_tail(spec))
        self.do_tailm()

    def do_next(self) -> None:
        self.do_retriever(next_that_runs(self.link.wanted.retriever, self.require_cache().choices))

    def do_new(self) -> None:
        self.require_cache()
        if self.link.answering:
            self.main.stop()
        self.link.send(NewConversation())

    def do_view(self) -> None:
        self.main.next_view()

    def do_stop(self) -> None:
        self.main.stop()

    def do_live(self) -> None:
        self.link.live = not self.link.live
        self.main.show_switches()
        self.notify(f"Rendering {'while generating' if self.link.live else 'at the end'}", timeout=2, markup=False)

    def do_thinking(self) -> None:
        self.link.configure(thinking=not self.link.wanted.thinking)

    def do_tailm_check(self) -> None:
        self.link.configure(tailm_check=not self.link.wanted.tailm_check)

    def do_quit(self) -> None:
        self.link.stop()
        self.exit()
