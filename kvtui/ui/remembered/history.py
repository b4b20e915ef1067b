"""The prompts that Up walks through."""

from pathlib import Path

import msgspec

from kvtui.ui.remembered.user_file import Fields, UserFile
from kvtui.units import printable

MAX_PROMPTS = 500
MAX_CHARACTERS = 10_000  # a longer prompt can be recalled until the app is left


def _prompts(fields: Fields) -> list[str]:
    return msgspec.convert(fields.get("prompts", []), list[str])


class History:
    def __init__(self, path: Path) -> None:
        self.file = UserFile(path, _prompts)
        self.prompts = [printable(prompt) for prompt in _prompts(self.file.read())]  # the oldest first

    def keep(self, prompt: str) -> None:
        def with_it_last(fields: Fields) -> Fields:
            others = [each for each in _prompts(fields) if each != prompt]
            return fields | {"prompts": [*others, prompt][-MAX_PROMPTS:]}

        if len(prompt) <= MAX_CHARACTERS:
            self.file.change(with_it_last)
