"""Translate each model family's reasoning markers into one form: `<think>reasoning</think>answer`."""

from collections.abc import Callable, Collection
from typing import Protocol

OPENS, CLOSES = "<think>", "</think>"
_TAGS = {OPENS: OPENS, CLOSES: CLOSES, "[THINK]": OPENS, "[/THINK]": CLOSES, "<|channel>": OPENS, "<channel|>": CLOSES}
_RESPONSE, _RESPONSE_END = "<response>", "</response>"


class Reader(Protocol):
    """Translates the markers of one answer, token by token."""

    held: str  # text that the next token may turn into markup

    def __call__(self, special: str | None, text: str) -> str:
        """Return the text to show for a token. A special token is passed by name, with empty text."""


class _Tags:
    """For models whose reasoning tags are special tokens, which decoding would drop."""

    def __init__(self) -> None:
        self.held, self._in_name = "", False

    def __call__(self, special: str | None, text: str) -> str:
        if special:
            self._in_name = special == "<|channel>"  # Gemma 4 follows it with `thought` and a newline
        elif self._in_name:
            _, ended, text = text.partition("\n")
            self._in_name = not ended
        return _TAGS.get(special or "", text)


class _Channels:
    """gpt-oss writes several messages, each with a header that names its channel. Only `final` is the answer."""

    held = ""

    def __init__(self) -> None:
        self._in_header, self._reasons = False, False
        self._channel: str | None = None

    def __call__(self, special: str | None, text: str) -> str:
        if special in ("<|start|>", "<|channel|>"):
            self._in_header, self._channel = True, "" if special == "<|channel|>" else None
        elif special == "<|message|>":
            channel, self._in_header, self._channel = self._channel, False, None
            return "" if channel is None else self._enter(reasons=not channel.strip().startswith("final"))
        elif self._channel is not None:
            self._channel += text
        return "" if self._in_header else text

    def _enter(self, reasons: bool) -> str:
        reasoned, self._reasons = self._reasons, reasons
        if reasons:
            return "\n\n" if reasoned else OPENS
        return CLOSES if reasoned else ""


class _Response:
    """granite 3.3 puts the answer after its reasoning between tags, and spells them in ordinary tokens."""

    def __init__(self) -> None:
        self.held, self._awaited = "", [CLOSES, _RESPONSE, _RESPONSE_END]

    def __call__(self, special: str | None, text: str) -> str:
        shown, text = "", self.held + _TAGS.get(special or "", text)
        while self._awaited and self._awaited[0] in text:
            before, tag, text = text.partition(self._awaited.pop(0))
            shown += before + tag * (tag == CLOSES)
        tag = self._awaited[0] if self._awaited else ""
        self.held = next((tag[:size] for size in range(len(tag) - 1, 0, -1) if text.endswith(tag[:size])), "")
        return shown + text.removesuffix(self.held)


def has_channels(special_tokens: Collection[str]) -> bool:
    return all(name in special_tokens for name in ("<|channel|>", "<|message|>", "<|end|>", "<|return|>"))


def closing_for(tokens: Collection[str]) -> str:
    """The markup that ends a model's reasoning and begins its answer, by the names of its added tokens."""
    if has_channels(tokens):
        return "<|end|><|start|>assistant<|channel|>final<|message|>"
    return next((name for name in ("[/THINK]", "<channel|>") if name in tokens), f"\n{CLOSES}\n\n")


def reader_for(special_tokens: Collection[str], template: str) -> Callable[[], Reader] | None:
    """Choose the reader for a model, or None if its decoded text needs no change."""
    if has_channels(special_tokens):
        return _Channels
    if _RESPONSE + _RESPONSE_END in template:
        return _Response
    return _Tags if any(name in special_tokens for name in _TAGS) else None
