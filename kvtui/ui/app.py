"""The app: routes the engine's events to the screens, and the user's actions to the engine.

The other screens are imported when first opened, so that the window appears sooner.
"""

import gc
import time
from collections.abc import Iterable
from functools import partial, partialmethod
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from msgspec.structs import replace
from textual.app import SystemCommand
from textual.binding import BindingType
from textual.screen import Screen

from kvtui.chat.mentions import to_add, typed_paths
from kvtui.errors import KvtuiError, UsageError
from kvtui.messages import (
    NO_TEXT,
    Add,
    Branch,
    Done,
    EngineLink,
    Event,
    NewConversation,
    NotPrefilled,
    Open,
    Ready,
    Resume,
    Settings,
    Status,
    Tokens,
    Watch,
)
from kvtui.recording.run import RunRecorder
from kvtui.recording.spool import Spool
from kvtui.ui.actions import ACTIONS, with_hints
from kvtui.ui.link import Link
from kvtui.ui.pacing import FRAME_S, Inbox
from kvtui.ui.phrases import one_line
from kvtui.ui.remembered import Display, History, Preferences
from kvtui.ui.reopening import Reopener
from kvtui.ui.screens.main import NOTHING_OPEN, STILL_RUNNING, MainScreen
from kvtui.ui.shell import Shell, bindings
from kvtui.ui.specs import has_beam, next_that_runs
from kvtui.ui.switching import Switcher, blind_spot
from kvtui.ui.turns import TurnActions
from kvtui.ui.widgets.fields import parse_arena, parse_resident
from kvtui.units import printable

if TYPE_CHECKING:
    from kvtui.chat.history import ConversationStore
    from kvtui.recording.requests import RequestLog

WARNING_S = 20


class KvtuiApp(Shell):
    ACTIONS, LIVE = ACTIONS, True
    BINDINGS: ClassVar[list[BindingType]] = bindings(ACTIONS)
    main: MainScreen

    def __init__(
        self,
        engine: EngineLink,
        settings: Settings,
        first_run: bool,
        recorder: RunRecorder | None = None,
        preferences: Preferences | None = None,
        history: History | None = None,
        store: "ConversationStore | None" = None,
        restored: Branch | None = None,
        requests: "RequestLog | None" = None,
    ) -> None:
        """Without `preferences`, `history` and `store`, nothing is saved. `restored` is a conversation to resume."""
        super().__init__()
        self.link = Link(engine, settings)
        self.first_run, self.recorder = first_run and settings.dataset != NO_TEXT, recorder
        self.preferences, self.history = preferences, history
        self.store, self.restored, self.requests = store, restored, requests
        self.check_retriever = bool(preferences and "retriever" in preferences.restored)  # once a cache is open
        self.superseded = ""  # a cache's folder, until its deletion has been offered
        self.switcher = Switcher(self, self.link, self.require_cache)
        self.inbox, self.next_frame = Inbox(), 0.0
        self.not_prefilled: Settings | None = None
        if preferences:
            self.link.remember = preferences.keep
        self.remembered = preferences.display if preferences else Display()
        self.link.live = self.remembered.live
        if self.remembered.theme in self.available_themes:
            self.theme = self.remembered.theme

    def get_default_screen(self) -> Screen:
        read = self.recorder.step if self.recorder else None
        self.main = MainScreen(self.link, read, self.first_run, self.history, self.action_perform, self.offer_prefill)
        self.main.watching = self.remembered.inspector
        self.main.preferred_view = self.remembered.view
        self.main.restored = self.restored
        self.turns, self.reopener = TurnActions(self.link, self.main), Reopener(self.link, self.main)
        return self.main

    def recorded(self) -> tuple[Path | Spool | None, str]:
        if recording := getattr(self.panes, "recording", None):
            return recording.path, ""
        return (self.recorder.path, self.recorder.failure) if self.recorder else (None, "")

    def on_load(self) -> None:
        if not self.is_headless:
            gc.disable()  # nearly every object made before the first frame is long-lived

    def on_mount(self) -> None:
        self.link.send(Watch(self.main.watching))  # so that an export has sources, whichever panes were in sight
        self.watch(self, "theme", lambda theme: self.link.remember({"theme": theme}), init=False)
        for file in (each.file for each in (self.preferences, self.history) if each):
            file.warn = self.warn
            for trouble in file.troubles:
                self.warn(trouble)
        if self.store:
            self.store.on_trouble = self.warn
            for trouble in filter(None, (*self.store.damaged, self.store.trouble)):
                self.warn(trouble)
        if self.restored:
            self.link.send(Resume(self.restored.conversation))
        if self.first_run:
            self.do_prefill()
        else:
            self.link.send(Open(self.link.settings))

    def warn(self, trouble: str) -> None:
        """Show a warning. Any thread may call this."""
        self.notify(printable(trouble), severity="warning", timeout=WARNING_S, markup=False)

    def on_ready(self) -> None:
        # Importing torch holds the GIL for seconds, so the engine starts once there is something to look at.
        self.call_after_refresh(self.start_engine)

    async def start_engine(self) -> None:
        await self.main.mount_panes()
        if not self.is_headless:
            gc.freeze()  # later collections hold the GIL, and can skip those objects
            gc.enable()
        self.link.start(self.listen)

    def listen(self, event: Event) -> None:
        """Receive an event. This runs on the engine's thread."""
        if self.inbox.put(event):
            self.call_later(self.read_at_next_frame if isinstance(event, Tokens) else self.read_inbox)

    def read_at_next_frame(self) -> None:
        if (wait := self.next_frame - time.monotonic()) <= 0:
            self.read_inbox()
        else:
            self.set_timer(wait, self.read_inbox)

    def read_inbox(self) -> None:
        self.next_frame = time.monotonic() + FRAME_S
        for event in self.inbox.take():
            self.link.receive(with_hints(event))
            match event:
                case NotPrefilled():
                    self.not_prefilled = event.settings
                case Ready():
                    self.superseded = event.supersedes
                case Done(command=Open()):
                    self.opened()

    def opened(self) -> None:
        """Called once a cache has opened, and no screen is still waiting for that."""
        if self.not_prefilled:
            self.offer_prefill(self.not_prefilled)
        if self.superseded:
            self.run_worker(self.reopener.offer_deletion(Path(self.superseded)))
        if self.check_retriever and self.link.ready:
            self.check_retriever = False
            if warning := blind_spot(self.link.settings, self.link.ready.context_tokens):
                self.main.conversation.note(warning, "warning")
        self.not_prefilled, self.superseded = None, ""

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "perform" and parameters == ("edit",) and self.main.has_draft:
            return False  # there the key goes to the end of the line
        return super().check_action(action, parameters)

    def get_system_commands(self, screen: Screen) -> Iterable[SystemCommand]:
        yield from super().get_system_commands(screen)
        for choice in self.link.status.choices if self.link.status else []:
            use = partial(self.action_perform, "remedy" if choice.obstacle else "retriever", choice.spec)
            yield SystemCommand(f"Use {choice.spec}", one_line(choice.obstacle or choice.summary), use)

    def offer_prefill(self, settings: Settings, error: str = "", focus: str = "") -> None:
        from kvtui.ui.screens.prefill import PrefillScreen

        screen = PrefillScreen(self.link, settings, error)
        screen.AUTO_FOCUS = focus or screen.AUTO_FOCUS  # type: ignore[misc]
        self.visit(screen)

    def require_cache(self) -> Status:
        if self.link.status is None:
            raise UsageError("The cache is not open yet. Wait for it." if self.link.opening else NOTHING_OPEN)
        return self.link.status

    def do_prefill(self) -> None:
        self.offer_prefill(self.link.wanted)

    def do_caches(self) -> None:
        from kvtui.ui.screens.caches import CachesScreen

        self.visit(CachesScreen(self.link, self.offer_prefill, self.reopener.left_behind))

    def do_conversations(self, words: str = "") -> None:
        from kvtui.ui.screens.conversations import ConversationsScreen

        if self.store is None:
            raise UsageError("This run keeps no history. Start without --no-history to see the saved conversations.")
        resume, delete = partial(self.reopener.resume, self.store), partial(self.delete_conversation, self.store)
        self.visit(ConversationsScreen(self.link, self.store, resume, delete, words))

    def delete_conversation(self, store: "ConversationStore", conversation: str) -> None:
        """Runs on a worker thread. The store's copy is deleted last, so that an interrupted deletion can be retried."""
        questions, troubles = store.questions(conversation), []
        self.call_from_thread(self.main.prompt.forget, questions)
        steps = [partial(self.history.forget, questions)] if self.history else []
        steps += [partial(self.recorder.forget, conversation)] if self.recorder else []
        for step in (*steps, partial(store.delete, conversation)):
            try:
                step()
            except KvtuiError as error:  # still delete the other copies
                troubles.append(str(error))
        if troubles:
            raise KvtuiError(" ".join(troubles))

    def do_requests(self) -> None:
        from kvtui.ui.screens.requests import RequestsScreen

        if self.requests is None:
            raise UsageError("This run serves no requests. Start it with --port 8000.")
        self.visit(RequestsScreen(self.requests))

    def do_update(self) -> None:
        self.reopener.update()

    def do_model(self, name: str = "") -> None:
        if name:
            self.reopener.change_model(name)
        else:
            self.offer_prefill(self.link.wanted, focus="#model")

    def do_regenerate(self, spec: str = "") -> None:
        self.turns.regenerate(spec)

    def do_continue(self) -> None:
        self.turns.go_on()

    def do_edit(self, number: str = "") -> None:
        self.turns.edit(number)

    def do_undo(self) -> None:
        self.turns.undo()

    def do_branch(self, by: str = "") -> None:
        self.turns.flip(by)

    def do_trim(self, keep: str = "") -> None:
        self.turns.trim(keep)

    def do_system(self, text: str = "") -> None:
        if text:
            self.set_system(text)
        else:
            self.do_settings("#system")

    def set_system(self, text: str) -> None:
        """With no chat to join, it goes in front of the text that is opened next. Only a prefill takes one out."""
        if text and not self.main.nothing_open:
            self.main.add(Add(system=text))
        elif not text and self.link.branch and self.link.branch.system:
            self.main.complain("The model has read that system prompt. Set another, or start a new conversation.")
        else:
            self.offer_prefill(replace(self.link.wanted, system=text or None, saved=None))

    def do_add(self, paths: str = "") -> None:
        if paths:
            self.main.add(Add(to_add(typed_paths(paths))))
        else:
            self.main.set_focus(self.main.prompt)
            self.main.prompt.give_back("/add ")

    def do_tailm(self) -> None:
        from kvtui.ui.screens.tail import TailScreen

        self.require_cache()
        self.visit(TailScreen(self.link))

    def do_compare(self) -> None:
        from kvtui.ui.screens.compare import CompareScreen

        self.require_cache()
        if self.link.answering:
            self.notify(STILL_RUNNING, markup=False)
        else:
            self.visit(CompareScreen(self.link))

    def do_settings(self, focus: str = "#retriever") -> None:
        from kvtui.ui.screens.settings import SettingsScreen

        self.visit(SettingsScreen(self.link, focus, self.set_system))

    def do_n(self, number: str = "") -> None:
        if not number:
            self.do_settings("#n")
        elif number.isdecimal() and len(number) < 20:
            self.link.configure(n_retrieved=int(number), n_given=True)
        else:
            raise UsageError(f"{number[:40]!r} is not a number of keys. Write it like /n 256.")

    def do_ef(self, number: str = "") -> None:
        if not (number.isdecimal() and len(number) < 20):
            raise UsageError(f"The beam is {self.link.wanted.hnsw_ef}. To change it, write it like /ef 256.")
        self.link.configure(hnsw_ef=int(number))
        if not has_beam(spec := self.link.wanted.retriever):
            self.main.conversation.note(f"ef applies to graph search, so {spec} is as it was. Type /hnsw.", "warning")

    def set_sampling(self, name: str, kind: type, text: str = "") -> None:
        command = name.replace("_", "-")
        if not text:
            self.do_settings(f"#{command}")
            return
        try:
            value = None if (name, text.lower()) == ("seed", "random") else kind(text)
        except ValueError:
            wanted = "a whole number" if kind is int else "a number"
            raise UsageError(f"/{command} takes {wanted}, and {text[:40]!r} is not one.") from None
        self.link.configure(**{name: value})
        note = f"{ACTIONS[command].title}: {'random' if value is None else value}."
        if name in ("top_k", "top_p", "min_p", "seed") and not self.link.wanted.temperature:
            note += " It has no effect while answers are greedy. Set a /temperature above 0."
        self.main.conversation.note(note)

    do_temperature = partialmethod(set_sampling, "temperature", float)
    do_top_k = partialmethod(set_sampling, "top_k", int)
    do_top_p = partialmethod(set_sampling, "top_p", float)
    do_min_p = partialmethod(set_sampling, "min_p", float)
    do_presence_penalty = partialmethod(set_sampling, "presence_penalty", float)
    do_frequency_penalty = partialmethod(set_sampling, "frequency_penalty", float)
    do_repeat_penalty = partialmethod(set_sampling, "repeat_penalty", float)
    do_seed = partialmethod(set_sampling, "seed", int)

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

    def do_retriever(self, spec: str) -> None:
        self.switcher.use(spec)

    def do_remedy(self, spec: str) -> None:
        self.switcher.remedy(spec)

    def do_next(self) -> None:
        self.do_retriever(next_that_runs(self.link.wanted.retriever, self.require_cache().choices))

    def do_new(self) -> None:
        if not self.link.conversation:
            self.require_cache()
        if self.link.answering:
            self.main.set_focus(self.main.prompt)
            self.main.stop()
        self.link.send(NewConversation())

    def do_watch(self) -> None:
        self.main.watching = not self.main.watching
        self.link.send(Watch(self.main.watching), changes={"inspector": self.main.watching})
        self.main.show_switches()

    def do_live(self) -> None:
        self.link.set_live(not self.link.live)
        self.main.show_switches()
        self.notify(f"Rendering {'while generating' if self.link.live else 'at the end'}", timeout=2, markup=False)

    def do_thinking(self) -> None:
        self.link.configure(thinking=not self.link.wanted.thinking)

    def do_tailm_check(self) -> None:
        self.link.configure(tailm_check=not self.link.wanted.tailm_check)

    def action_help_quit(self) -> None:
        self.link.stop()
        super().action_help_quit()

    def do_quit(self) -> None:
        self.link.stop()
        self.exit()
