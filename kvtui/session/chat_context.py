"""Tells listeners which of a chat's earlier messages are in an answer's context, and what they say."""

from itertools import pairwise, takewhile
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from kvtui.chat.context_text import ChatText, ContextText
from kvtui.chat.template import ChatTemplate
from kvtui.corpus.tokens import newlines
from kvtui.job import Job
from kvtui.messages import ChatContext, ChatSpan, FileSpan, Passage

_PLACEHOLDER = "§"  # stands for a question, so that the template's own tokens can be told from a message's


class Message(NamedTuple):
    turn: int  # `turn` and `role` are as in `ChatSpan`
    role: str
    tokens: list[int]
    file: FileSpan | None = None  # for an added file, which is in the context whole or not at all
    passage: Passage | None = None  # that file's text


def served_messages(prompt: list[int], ends: list[int]) -> list[Message]:
    """Split a served prompt at its messages' end tokens. The engine gets only tokens, so the roles are unknown."""
    bounds = pairwise([0, *ends, len(prompt)])
    return [Message(number, "", prompt[start:stop]) for number, (start, stop) in enumerate(bounds, 1)]


class ChatContextSender:
    """Sends one conversation's `ChatContext` events. Each leaves out the messages that the last one already had."""

    def __init__(self, text: ContextText, template: ChatTemplate) -> None:
        self._text, self._template = text, template
        self._sent: list[tuple[Message, int]] = []  # each with the number of its tokens that are in the context
        self._chat: ChatText | None = None

    def send(self, messages: list[Message], tokens: int, job: Job) -> ContextText:
        """The first `tokens` of these messages follow the text in the context. Returns the whole context's text."""
        if not tokens:
            return self._text
        wanted, left = [], tokens
        for message in messages:
            if count := min(len(message.tokens), left):
                wanted.append((message, count))
                left -= count
        same = _common_length(wanted, self._sent)
        start = position = self._text.length + sum(count for _, count in wanted[:same])
        spans, passages, markup = [], [], self._markup()
        for message, count in wanted[same:]:
            file = replace(message.file, start=position) if message.file else None
            spans.append(ChatSpan(position, message.turn, message.role, file))
            passages.append(replace(message.passage or self._passage(message.tokens, count, markup), start=position))
            position += count
        job.emit(event := ChatContext(self._text.length + tokens, start, spans, passages))
        self._sent, self._chat = wanted, ChatText.after(self._chat, event)
        return self._text.with_chat(self._chat)

    def _markup(self) -> list[list[int]]:
        """The runs of tokens that the template can put at either end of a message."""
        template = self._template
        turns = [template.turn(_PLACEHOLDER, first, thinking) for first in (False, True) for thinking in (False, True)]
        ends = template.message_end_tokens
        return [turn[at:] for turn in turns for at, token in enumerate(turn) if not at or token in ends]

    def _passage(self, tokens: list[int], count: int, markup: list[list[int]]) -> Passage:
        """The message's first `count` tokens. The template's get line 0, because idle heads rest on them."""
        characters, ends = self._template.spelling(tokens[:count])
        lines = 1 + np.searchsorted(newlines(characters), np.append(0, ends[:-1]))
        backwards = tokens[::-1]
        lines[: max(_common_length(tokens, run) for run in markup)] = 0
        lines[len(tokens) - max(_common_length(backwards, run[::-1]) for run in markup) :] = 0
        return Passage(0, characters, ends.astype("<i4").tobytes(), lines.astype("<i4").tobytes())


def _common_length(first: list, second: list) -> int:
    return sum(takewhile(bool, (one == other for one, other in zip(first, second, strict=False))))
