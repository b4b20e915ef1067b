"""Starting the full-screen app, and leaving it at once whatever the engine is doing."""

import os
import sys
import traceback
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from kvtui.chat.history import ConversationStore
from kvtui.chat.tree import ChatTree
from kvtui.cli.last_used import LastUsed, last_used, mark_used_here
from kvtui.corpus.names import cache_root
from kvtui.errors import KvtuiError
from kvtui.messages import BUILT_IN_DATASETS, NO_TEXT, Done, Event, Listener, Notice, Ready, Settings
from kvtui.recording.run import RunRecorder
from kvtui.session.environment import conversations_path, history_path, log_path, settings_path
from kvtui.session.failures import explain
from kvtui.session.worker import Engine, Host
from kvtui.ui.app import KvtuiApp
from kvtui.ui.remembered import History, Preferences
from kvtui.units import printable

_GRACE_S = 0.5


class _RecordedEngine(Engine):
    """Records each event before the app gets it, and keeps tracebacks for --debug to print at the end."""

    def __init__(
        self, settings: Settings, recorder: RunRecorder, store: ConversationStore | None, host: Host | None
    ) -> None:
        super().__init__(settings.device, log_path(), store, settings.threads, host, settings.device_memory, "app")
        self._recorder = recorder
        self._recording = True
        self.tracebacks: list[str] = []

    def start(self, listener: Listener) -> None:
        def record_and_pass_on(event: Event) -> None:
            if isinstance(event, Done) and event.traceback:
                self.tracebacks.append(event.traceback)
            elif isinstance(event, Ready):
                mark_used_here(Path(event.folder))
            notice = self._record(event)
            listener(event)
            if notice:
                listener(notice)

        super().start(record_and_pass_on)

    def _record(self, event: Event) -> Notice | None:
        try:
            return self._recorder.record(event) if self._recording else None
        except Exception as error:  # the app must still get the event, or it would wait for ever
            self._recording, self._recorder.failure = False, f"Recording stopped. {explain(error, self._log)}"
            return Notice(self._recorder.failure, warning=True)


def _last_conversation(store: ConversationStore, settings: Settings, used: LastUsed | None) -> ChatTree | None:
    """The last one about this working folder's text. A folder without one takes the last of all.

    A chat without a text comes back if the app was left in it, though `none` never becomes the folder's text.
    """
    root = cache_root(settings.cache_dir)
    try:
        last = store.last(root)
        plain = store.last(root, NO_TEXT) if used and used.model.dataset == NO_TEXT else None
        if plain and plain.via == "app":
            last = plain
        elif last and used and (used.is_local or last.place.origin.dataset in BUILT_IN_DATASETS):
            last = store.last(root, used.text.origin.dataset)
        return store.load(last.id) if last else None
    except KvtuiError as error:  # the app warns of it, and can still be used
        store.trouble = str(error)
        return None


def run_app(
    settings: Settings,
    resume: bool,
    debug: bool,
    named: Collection[str] = (),
    keep_history: bool = True,
    host: Host | None = None,
) -> NoReturn:
    """Run the app. `resume` opens the last conversation. Saved settings apply, except those in `named`."""
    preferences = Preferences(settings_path())
    history, store = (
        (History(history_path()), ConversationStore(conversations_path())) if keep_history else (None, None)
    )
    settings = preferences.applied_to(settings.choosing(seed=settings.seed), named)  # here no seed means a random one
    last = last_used(settings)
    tree = _last_conversation(store, settings, last) if store and resume else None
    if tree and tree.place:
        model = last.model if last and last.is_local else tree.place.origin
        settings = LastUsed(tree.place, model).continued(settings, named)
    elif last:
        settings = last.applied_to(settings, named)
    restored = tree.branch(tree.head) if tree else None
    recorder = RunRecorder(settings, always=True)
    engine = _RecordedEngine(settings, recorder, store, host)
    status, exit_lines, requests = 0, [], host.requests if host else None
    try:
        KvtuiApp(engine, settings, not (last or tree), recorder, preferences, history, store, restored, requests).run()
    except SystemExit as leaving:
        status = int(leaving.code or 0)
    except Exception as error:
        status, exit_lines = 1, [f"kvtui: {explain(error, log_path())}"]
        engine.tracebacks.append(traceback.format_exc())
    with suppress(KeyboardInterrupt, OSError):  # a second Ctrl+C, or a terminal that has closed
        engine.close(_GRACE_S)
        recorder.close()
        if requests:
            requests.close()
        if store:
            store.close()
            exit_lines += filter(None, [store.trouble])
        for file in (each.file for each in (preferences, history) if each):
            file.close()
            exit_lines += file.troubles
        exit_lines += [f"Recorded to {path}. Watch it with `kvtui replay`." for path in recorder.kept]
        exit_lines += [recorder.failure] if recorder.wanted and recorder.failure else []
        for line in (*(engine.tracebacks if debug else ()), *exit_lines):
            print(printable(line), file=sys.stderr, flush=True)
        sys.stdout.flush()
    # The engine's thread may be inside an import or a kernel, where an ordinary exit would hang or abort. Files are
    # written atomically, so none is left damaged.
    os._exit(status)
