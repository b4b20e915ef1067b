"""Terminal handling: tolerating any size, keeping keys in order, and restoring the terminal on every exit."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from textual import events
from textual.geometry import Size
from textual.widgets import Input, TextArea

from kvtui.ui.textual_internals import PatchedApp

MIN_WIDTH = 30  # below it frames can leave a widget no columns, and Textual fails to wrap text to none
_ROUNDS = 3  # the key, the message that its handler posts, and the change of focus or screen that this asks for
_DRAIN_TIMEOUT_S = 0.5  # a widget that is being removed never answers
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT") if hasattr(signal, name)]
_DEADLINE_S = 3.0
_AGAIN_S = 2.0
# Off: the mouse, focus and size reports, bracketed paste, the key protocol and the other screen. On: wrap and cursor.
_RESET = "".join(f"\x1b[?{mode}l" for mode in (1000, 1003, 1015, 1006, 1016, 1004, 2048, 2026, 2004))
_RESET += "\x1b[<u\x1b[?1049l\x1b[?7h\x1b[?25h\x1b[m"
_KILLED = "kvtui ended abruptly. If memory ran out, lower --context or use --weights int4. Finished caches are kept."
_WATCH = 'read -r _ || { printf "%s\\r\\n%s\\r\\n" "$1" "$2"; stty icanon echo isig iexten icrnl ixon <&1; }'


def _widened(size: Size) -> Size:
    """Pad the size to the minimum width. A narrower terminal shows the left part of the screen."""
    return size.with_width(max(size.width, MIN_WIDTH))


@contextmanager
def _restored_if_killed() -> Iterator[None]:
    """No code of ours runs after a segfault or the out-of-memory killer, so a shell waits for its pipe to close."""
    if os.name != "posix":
        yield
        return
    command = ["/bin/sh", "-c", _WATCH, "kvtui", _RESET, _KILLED]
    watcher = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True)
    try:
        yield
    finally:
        watcher.communicate(b"\n")


class TerminalApp(PatchedApp):
    """Holds each key back until the one before it has taken effect.

    Textual hands a key to the focused widget at once, but runs bindings and moves the focus later. So over a slow link,
    or while torch is being imported, Enter would overtake the Down before it, and a letter the Backspace.
    """

    def __init__(self) -> None:
        super().__init__()
        self._held_keys: deque[events.Key | events.Paste] = deque()
        self._settling: asyncio.Task[None] | None = None
        self._interrupted_at = -_AGAIN_S

    @property
    def size(self) -> Size:
        return _widened(super().size)

    async def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.Resize):
            event.size = event.virtual_size = event.container_size = _widened(event.size)
            if event.size == self.size and self.screen_stack:
                self.screen.refresh()  # the terminal has changed, though Textual will see no change
        if not isinstance(event, events.Key | events.Paste) or event.is_forwarded:
            await super().on_event(event)
            return
        self._held_keys.append(event)
        if self._settling is None:
            await self._pass_keys_on()

    async def _pass_keys_on(self) -> None:
        self._settling = None
        while self._held_keys and self._settling is None:
            event = self._held_keys.popleft()
            typed = isinstance(event, events.Key) and event.is_printable and isinstance(self.focused, Input | TextArea)
            await super().on_event(event)
            if not typed:
                self._settling = asyncio.create_task(self._drain_queues())

    async def _drain_queues(self) -> None:
        """Wait until the key has passed through each widget's message queue up to the app."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_TIMEOUT_S):
                for _ in range(_ROUNDS):
                    for node in (self.focused or self.screen).ancestors_with_self if self.screen_stack else ():
                        reached = asyncio.Event()
                        if node.call_later(reached.set):
                            await reached.wait()
        self.call_later(self._pass_keys_on)

    def run(self, **options: Any) -> None:
        """Raises what crashed the app, or `SystemExit` after a signal, once the terminal is restored."""
        if options.get("headless"):
            return super().run(**options)
        # Textual draws on standard error, which `2> log` would take off the screen.
        stderr, sys.__stderr__ = sys.__stderr__, sys.__stdout__  # type: ignore[misc]
        deadline = threading.Timer(_DEADLINE_S, lambda: os._exit(self.return_code or 1))

        def leave(number: int, frame: object) -> None:
            if not os.isatty(1):  # it hung up, and a failed write would leave Textual waiting for its writer
                for descriptor in (1, 2):
                    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
            if self.return_code is None:
                self.exit_from_signal(128 + number)
                deadline.start()

        def notice_hang_up() -> None:
            """A process that has left the terminal's session gets no SIGHUP when the window closes."""
            while not ended.wait(1):
                if not os.isatty(1):
                    os.kill(os.getpid(), signal.SIGHUP)
                    return

        ended = threading.Event()
        if hasattr(signal, "SIGHUP") and os.isatty(1):
            threading.Thread(target=notice_hang_up, name="kvtui-hang-up", daemon=True).start()
        handlers = {number: signal.signal(number, leave) for number in _SIGNALS}
        try:
            with _restored_if_killed():
                super().run(**options)
        finally:
            ended.set()
            deadline.cancel()
            sys.__stderr__ = stderr  # type: ignore[misc]
            for number, handler in handlers.items():
                signal.signal(number, handler)
        if self.crash:
            raise self.crash
        if self.return_code:
            raise SystemExit(self.return_code)
        return None

    def action_help_quit(self) -> None:
        """Handle Ctrl+C when there is no selection to copy."""
        if time.monotonic() - self._interrupted_at < _AGAIN_S:
            self.exit(return_code=128 + signal.SIGINT)
        else:
            self._interrupted_at = time.monotonic()
            self.notify("Press Ctrl+C again to quit.", timeout=_AGAIN_S, markup=False)
