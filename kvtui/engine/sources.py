"""From positions in the context back to files and lines."""

import numpy as np

from kvtui.corpus.tokens import TokenisedText
from kvtui.model.chat import Chat

_MAX_EXCERPT_TOKENS = 48


class Lines:
    def __init__(self, text: TokenisedText, chat: Chat) -> None:
        self._text, self._chat = text, chat
        self._file_starts = [file.start for file in text.files]
        begins = np.diff(text.lines, prepend=-1) != 0
        begins[self._file_starts] = True
        self.starts = np.append(np.flatnonzero(begins), len(begins))  # of each line, and then the end
        self.of_position = np.cumsum(begins, dtype=np.int32) - 1
        self.is_text = text.lines[self.starts[:-1]] > 0  # and not the template or a file's heading

    def excerpt(self, line: int, around: int | None = None) -> str:
        start, stop = self.starts[line], self.starts[line + 1]
        if around is not None and stop - start > _MAX_EXCERPT_TOKENS:
            start = max(start, around - _MAX_EXCERPT_TOKENS // 6)
        return " ".join(
            self._chat.decode(self._text.ids[start : min(stop, start + _MAX_EXCERPT_TOKENS)].tolist()).split()
        )
