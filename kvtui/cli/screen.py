"""Starting the full-screen app, and leaving it at once whatever the engine is doing."""

import os
import sys
from pathlib import Path

from msgspec.structs import asdict, replace

from kvtui.engine.worker import Engine
from kvtui.messages import Done, Event, Listener, Settings
from kvtui.recording.run import RunRecorder
from kvtui.store.manifest import last_used
from kvtui.ui.app import KvtuiApp
from kvtui.units import printable

_GRACE_S = 0.5


class _RecordedEngine(Engine):
    """Records each event before the app hears of it, and keeps tracebacks for --debug to print at the end."""

    def __init__(self, device: str | None, recorder: RunRecorder) -> None:
        super().__init__(device)
        self._recorder = recorder
        self.tracebacks: list[str] = []

    def start(self, listener: Listener) -> None:
        def keep(event: Event) -> None:
            if isinstance(event, Done) and event.traceback:
                self.tracebacks.append(event.traceback)
            listener(event)

        super().start(self._recorder.before(keep))


def run_app(settings: Settings, resume: bool, debug: bool) -> None:
    """With `resume`, on the cache that was used last."""
    origin = last_used(Path(settings.cache_dir).expanduser())
    if origin and resume:
        settings = replace(settings, **asdict(origin))
    recorder = RunRecorder(settings, always=True)
    engine = _RecordedEngine(settings.device, recorder)
    app = KvtuiApp(engine, settings, first_run=origin is None, recorder=recorder)
    try:
        app.run()
    finally:
        engine.close(_GRACE_S)
        recorder.close()
    for path in recorder.kept:
        print(printable(f"Recorded to {path}. Watch it with `kvtui replay`."), file=sys.stderr)
    if recorder.wanted and recorder.failure:
        print(printable(recorder.failure), file=sys.stderr)
    if debug:
        print(printable("\n".join(engine.tracebacks)), end="", file=sys.stderr)
    sys.stdout.flush()
    sys.stderr.flush()
    # The thread may be deep in an import or a kernel, where an ordinary exit would hang or abort. Files are atomic.
    os._exit(app.return_code or 0)
