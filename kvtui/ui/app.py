"""The app: routes the engine's events to the screens, and the user's actions to the engine.

The other screens are imported when first opened, so that the window appears sooner.
"""

import gc
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import ClassVar, Protocol

from msgspec.structs import replace
from textual.app import SystemCommand
from textual.binding import BindingType
from textual.message import Message
from textual.screen import Screen

from kvtui.errors import UsageError
from kvtui.messages import (
    EngineLink,
    Event,
    NewConversation,
    NotPrefilled,
    Open,
    RetrieverChoice,
    Settings,
    Status,
    Step,
    Tokens,
    Watch,
)
from kvtui.ui.actions import ACTIONS
from kvtui.ui.inbox import FRAME_S, Inbox
from kvtui.ui.link import Link
from kvtui.ui.phrases import one_line
from kvtui.ui.screens.main import NOTHING_OPEN, MainScreen
from kvtui.ui.shell import Shell, bindings
from kvtui.ui.sizes import parse_arena, parse_resident
from kvtui.ui.specs import TAIL, canonical, has_beam, has_index, is_remote, next_that_runs, with_tail, without_tail


class Recorded(Protocol):
    """The recording of the open cache, while it is being written."""

    failure: str  # why it stopped early

    @property
    def path(self) -> Path | None: ...

    def step(self, index: int) -> Step: ...


class Heard(Message):
    """Events wait in the inbox."""

    def __init__(self, urgent: bool) -> None:
        super().__init__()
        self.urgent = urgent


class KvtuiApp(Shell):
    ACTIONS, LIVE = ACTIONS, True
    BINDINGS: ClassVar[list[BindingType]] = bindings(ACTIONS)
    main: MainScreen

    def __init__(
        self, engine: EngineLink, settings: Settings, first_run: bool, recorder: Recorded | None = None
    ) -> None:
        super().__init__()
        self.link = Link(engine, settings)
        self.first_run, self.recorder = first_run, recorder
        self.inbox, self.next_frame = Inbox(), 0.0

    def get_default_screen(self) -> Screen:
        self.main = MainScreen(self.link, self.recorder.step if self.recorder else None, covered=self.first_run)
        return self.main

    @property
    def recording_path(self) -> Path | None:
        return self.recorder.path if self.recorder else None

    @property
    def recording_failure(self) -> str:
        return self.recorder.failure if self.recorder else ""

    def on_load(self) -> None:
        if not self.is_headless:
            gc.disable()  # nearly everything made before the first frame is there to stay

    def on_mount(self) -> None:
        self.link.send(Watch(True))  # so that an export has sources, whichever panes were in sight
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
        if self.inbox.put(event):
            self.post_message(Heard(urgent=not isinstance(event, Tokens)))

    def on_heard(self, message: Heard) -> None:
        if message.urgent or (wait := self.next_frame - time.monotonic()) <= 0:
            self.read_inbox()
        else:
            self.set_timer(wait, self.read_inbox)

    def read_inbox(self) -> None:
        self.next_frame = time.monotonic() + FRAME_S
        for event in self.inbox.take():
            self.link.receive(event)
            if isinstance(event, NotPrefilled):
                self.offer_prefill(event.settings)

    def on_main_screen_open_failed(self, message: MainScreen.OpenFailed) -> None:
        self.offer_prefill(message.settings, message.error)

    def on_main_screen_invoked(self, message: MainScreen.Invoked) -> None:
        self.action_perform(*message.invocation)

    def get_system_commands(self, screen: Screen) -> Iterable[SystemCommand]:
        yield from super().get_system_commands(screen)
        for choice in self.link.status.choices if self.link.status else []:
            use = partial(self.action_perform, "remedy" if choice.obstacle else "retriever", choice.spec)
            yield SystemCommand(f"Use {choice.spec}", one_line(choice.obstacle or choice.summary), use)

    def offer_prefill(self, settings: Settings, error: str = "") -> None:
        from kvtui.ui.screens.prefill import PrefillScreen

        self.visit(PrefillScreen(self.link, settings, error))

    def require_cache(self) -> Status:
        if self.link.status is None:
            raise UsageError("The cache is not open yet. Wait for it." if self.link.opening else NOTHING_OPEN)
        return self.link.status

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
        # Of a spec that is not listed nothing is known, and a build that finds its index whole ends at once.
        if choice.needs_index if choice else has_index(spec):
            self.build_index(spec)
        else:
            self.link.configure(retriever=spec)

    def do_remedy(self, spec: str) -> None:
        from kvtui.ui.screens.dialog import Offer

        choice = self.choice(spec)
        if choice and choice.needs_index:
            self.build_index(spec)
        elif choice and is_remote(spec) and self.link.wanted.url and not choice.needs_tail:
            offer = Offer(f"{spec}: {choice.obstacle}", choice.remedy, "Try again")
            self.push_screen(offer, lambda accepted: self.link.configure(retriever=spec) if accepted else None)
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
            self.main.set_focus(self.main.prompt)
            self.main.stop()
        self.link.send(NewConversation())

    def do_watch(self) -> None:
        self.main.watching = not self.main.watching
        self.link.send(Watch(self.main.watching))
        self.main.show_switches()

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
