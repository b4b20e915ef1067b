"""Taking the conversation to another cache, and offering to delete the one that it leaves behind."""

import asyncio
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from kvtui.errors import KvtuiError, UsageError
from kvtui.messages import Open, Resume, Settings
from kvtui.ui.actions import key_of
from kvtui.ui.link import Link
from kvtui.ui.phrases import short
from kvtui.ui.screens.main import STILL_RUNNING, MainScreen
from kvtui.units import format_bytes

if TYPE_CHECKING:
    from kvtui.chat.history import ConversationStore, Summary


class Reopener:
    def __init__(self, link: Link, main: MainScreen) -> None:
        self.link, self.main = link, main
        self.left_behind: Path | None = None  # the cache whose deletion was offered last

    @property
    def _settings(self) -> Settings:
        """The settings with the preferred retriever, since the running one may be a fallback for this cache only."""
        return replace(self.link.wanted, retriever=self.link.preferred, saved=None)

    def update(self) -> None:
        self._open(Open(self._settings, build=True, update=True))

    def change_model(self, name: str) -> None:
        """Switch models. If the new one has no cache of this text, the prefill screen opens with an estimate."""
        self._open(Open(replace(self._settings, model=name, trust_remote_code=self._settings.trusts(name))))

    def _open(self, command: Open) -> None:
        if self.link.answering:
            raise UsageError(STILL_RUNNING)
        if self.link.opening:
            raise UsageError("A cache is being opened. Wait for it, or press Esc to stop it.")
        self.link.send(command)
        self.main.activity.refresh()

    def resume(self, store: "ConversationStore", summary: "Summary") -> None:
        link = self.link
        is_there = link.ready and link.ready.folder == summary.place.folder and not link.opening
        if is_there and summary.id == link.conversation:
            return
        self.main.show_conversation()
        link.stop()
        if link.machine is None:  # the engine is still starting, and would show it many seconds from now
            with suppress(KvtuiError):  # the engine then says why
                tree = store.load(summary.id)
                link.receive(tree.branch(tree.head))
        link.send(Resume(summary.id))
        if not is_there:
            link.send(Open(summary.place.applied_to(self._settings)))

    async def offer_deletion(self, folder: Path) -> None:
        """Offer it in a note, because a dialog would capture the keys of someone typing the next question."""
        from kvtui.kv.catalogue import listed

        try:
            cache = await asyncio.to_thread(listed, folder)
        except OSError:  # it is gone already
            return
        self.left_behind = folder
        self.main.conversation.note(
            f"The earlier cache of {cache.text} for {short(cache.model)} still takes {format_bytes(cache.own_size)}. "
            f"To delete it, press {key_of('caches')} and then D."
        )
