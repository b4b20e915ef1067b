"""The budget of an answer's reasoning. When it is spent, the tokens that close the reasoning are forced.

It depends on the answer's tokens alone, so drafts change nothing. A forced token is sampled under a mask, and is then
computed, saved and reported like any other.
"""

from enum import Enum, auto

import torch
from torch import Tensor

from kvtui.chat.reasoning import CLOSES, OPENS
from kvtui.chat.template import ChatTemplate
from kvtui.engine.verify import Allowed

_PROMPT_END = 16  # tokens, enough to spell an opening marker
_GRACE = 8  # tokens past the budget, to finish a character or a message's header


class _Phase(Enum):
    UNDECIDED = auto()  # the text so far may still become the opening marker
    REASONING = auto()
    CLOSING = auto()
    ANSWERING = auto()


class ThinkingBudget:
    """Follows one answer. `add` must get each of its tokens."""

    def __init__(self, template: ChatTemplate, prompt: list[int], budget: int, vocabulary: int) -> None:
        self._template, self._budget, self._vocabulary = template, budget, vocabulary
        is_open = template.decode(prompt[-_PROMPT_END:]).rstrip().endswith(OPENS)
        self._phase = _Phase.REASONING if is_open else _Phase.UNDECIDED
        self._piece, self._text, self._is_mid_text = template.piecewise_decoder(), "", False
        self._forced = self._tokens = 0
        self.spent = 0  # the tokens of reasoning with its markers, which the answer's own limit leaves out

    def add(self, token: int) -> None:
        was_due = self._is_due()
        self._tokens += 1
        if self._phase is _Phase.ANSWERING:
            return
        closing = self._template.reasoning_end
        if was_due and token == closing[self._forced]:
            self._forced, self.spent = self._forced + 1, self._tokens
            self._phase = _Phase.CLOSING if self._forced < len(closing) else _Phase.ANSWERING
            return
        piece = self._piece(token)
        self._text, self._is_mid_text = self._text[-len(CLOSES) :] + piece, not piece or piece.endswith("\ufffd")
        if self._phase is _Phase.UNDECIDED:
            self._text = self._text.lstrip()
            if self._text.startswith(OPENS):
                self._phase = _Phase.REASONING
            elif not OPENS.startswith(self._text):
                self._phase = _Phase.ANSWERING
        if self._phase is _Phase.CLOSING:  # a grammar wanted something else, such as a tool call
            self._phase = _Phase.ANSWERING
        elif self._phase is _Phase.REASONING:
            self.spent = self._tokens
            # gpt-oss has ended its reasoning's message before the next one's header shows what follows.
            if CLOSES in self._text or (token == closing[0] and token in self._template.markup_tokens):
                self._phase = _Phase.ANSWERING

    def _is_due(self) -> bool:
        over = self._tokens - self._budget
        is_spent = self._phase is _Phase.REASONING and over >= (_GRACE if self._is_mid_text else 0)
        return is_spent or self._phase is _Phase.CLOSING

    def run_limit(self) -> int | None:
        """The most tokens that the next round may add, so that none passes a place where one is forced."""
        if self._phase is _Phase.ANSWERING:
            return None
        return 1 if self._phase is _Phase.CLOSING else max(1, self._budget - self._tokens)

    def allowed(self, grammar: Allowed | None) -> Allowed | None:
        """The mask for the next round. Where the grammar forbids the forced token, the grammar decides."""
        if not self._is_due():
            return grammar
        forced = torch.arange(self._vocabulary) == self._template.reasoning_end[self._forced]

        def mask(answer: list[int]) -> Tensor:
            own = grammar(answer) if grammar else forced
            return forced if (own & forced).any() else own

        return mask
