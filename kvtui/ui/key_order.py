"""Keys that arrive in one read act as they would one by one.

Textual hands each key at once to the widget that has the focus, but runs bindings and moves the focus later. So over a
slow link, or while torch is being imported, Enter would overtake the Down before it, and a letter the Backspace.
"""

import asyncio
from collections import deque
from contextlib import suppress

from textual import events
from textual.app import App
from textual.widgets import Input, TextArea

_ROUNDS = 3  # the key, the message that its handler posts, and the change of focus or screen that this asks for
_PATIENCE_S = 0.5  # a widget that is being removed never answers


class KeysInOrder(App[None]):
    def __init__(self) -> None:
        super().__init__()
        self._held_keys: deque[events.Key | events.Paste] = deque()
        self._settling: asyncio.Task[None] | None = None

    async def on_event(self, event: events.Event) -> None:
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
                self._settling = asyncio.create_task(self._settle())

    async def _settle(self) -> None:
        """Follow the key through each queue on its way up to the app."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE_S):
                for _ in range(_ROUNDS):
                    for node in (self.focused or self.screen).ancestors_with_self if self.screen_stack else ():
                        reached = asyncio.Event()
                        if node.call_later(reached.set):
                            await reached.wait()
        self.call_later(self._pass_keys_on)
