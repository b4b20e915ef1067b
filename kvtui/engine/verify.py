"""Samples from a step's logits, and verifies its drafts.

A draft is accepted when it is the token that the sampler draws, with the random number and the penalties that it would
have had without drafts. So drafts never change an answer.
"""

from collections.abc import Callable, Collection
from functools import partial
from itertools import islice
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from kvtui.backends.backend import Work
from kvtui.engine.batch import BatchEntry, StepOutput
from kvtui.engine.sampler import is_plain_greedy, sample
from kvtui.engine.watching import StepSummary, likeliest, summarise
from kvtui.errors import KvtuiError

Allowed = Callable[[list[int]], Tensor]  # a logit mask: the answer so far -> bool [vocabulary]


class Sampled(NamedTuple):
    token: int
    summary: StepSummary | None  # if someone watches; on the host, and good until the next step
    computed: int = 0  # the live tokens that it followed
    drafted: int | None = 0  # the drafts of the round that it opens. None for a round's later tokens
    logprob: float | None = None  # the model's own, before any grammar
    alternatives: tuple[tuple[int, float], ...] = ()
    finish: Literal["end", "length", "window"] | None = None
    error_bar: Tensor | None = None  # its part of `StepOutput.error_bars`, on the host


class Rules(NamedTuple):
    """A request's stop tokens, grammar and logprobs. The other sampling parameters belong to its sequence."""

    end_tokens: Collection[int] = ()
    allowed: Allowed | None = None
    logprobs: int | None = None  # how many alternatives


NO_RULES = Rules()


class Verifier:
    """Samples and verifies the tokens of one entry, in a step that has just been launched.

    A GPU draws for all positions at once, as if every draft were right, so the host waits only once. A CPU, where
    sampling is slow and there is no sync to save, goes one by one. So does a grammar, which cannot roll back.
    """

    def __init__(self, entry: BatchEntry, output: StepOutput, rules: Rules = NO_RULES) -> None:
        self._entry, self._output, self._rules = entry, output, rules
        sequence = self._sequence = entry.sequence
        self._known = len(sequence.tokens) - entry.keep + 1  # the tokens before the drafts
        self._uniforms = [0.0] * entry.keep if sequence.sampling.temperature == 0 else sequence.peek(entry.keep)
        self._likeliest: dict[int, list[Tensor]] = {}
        self._drawn: list[int] = []

    @staticmethod
    def draw_ahead(verifiers: "list[Verifier]") -> None:
        """On a GPU, launch the draws of a whole batch, and then fetch their tokens in one copy."""
        backend = verifiers[0]._sequence.model.backend
        if not (ahead := [each for each in verifiers if backend.has_own_memory and each._rules.allowed is None]):
            return
        counts = [each._entry.keep for each in ahead]
        tokens, works = torch.empty(sum(counts), dtype=torch.int64, device=backend.device), list[Work]()
        for each, own in zip(ahead, tokens.split(counts), strict=True):
            if is_greedy := is_plain_greedy(each._sequence.sampling):
                torch.argmax(each._output.kept_logits, -1, out=own)
            if each._entry.watch or not is_greedy:
                works += (partial(each._draw_row, at, own[at : at + 1], is_greedy) for at in range(len(own)))
        backend.side_by_side(works)  # one row at a time, so that no sum's order depends on how many there are
        drawn = iter(tokens.tolist())
        for each, count in zip(ahead, counts, strict=True):
            each._drawn = list(islice(drawn, count))

    def _draw_row(self, at: int, token: Tensor, is_drawn: bool) -> None:
        if not is_drawn:
            token.copy_(self._sample(at))
        if self._entry.watch:  # fetching the tokens waits for these copies too
            shown = likeliest(self._sequence, self._output.kept_logits[at], token)
            self._likeliest[at] = [each.to("cpu", non_blocking=True) for each in shown]

    def _sample(self, at: int) -> Tensor:
        sequence, logits = self._sequence, self._output.kept_logits[at]
        answer = sequence.tokens[sequence.answer_start : self._known + at]
        if self._rules.allowed:
            if not (allowed := self._rules.allowed(answer)).any():
                raise KvtuiError("The grammar allows no token here.")
            logits = torch.where(allowed.to(logits.device, non_blocking=True), logits, -torch.inf)
        return sample(logits, sequence.sampling, answer, self._uniforms[at])

    def token(self, at: int) -> int:
        """The token that is sampled after `at` drafts."""
        while len(self._drawn) <= at:
            self._drawn.append(int(self._sample(len(self._drawn))))
        return self._drawn[at]

    def settle(self, most: int = 1, forced: int | None = None) -> list[Sampled]:
        """Return the accepted drafts and the token after them, up to `most` tokens. Rejected drafts are dropped.

        For timing, `forced` drafts are accepted whatever they are.
        """
        sequence, output, drafts = self._sequence, self._output, self._sequence.tokens[self._known :]
        count = 0
        while count < min(len(drafts), most - 1) and drafts[count] not in self._rules.end_tokens:
            if not (self.token(count) == drafts[count] if forced is None else count < forced):
                break
            count += 1
        run = [self._sampled(at, token) for at, token in enumerate([*drafts[:count], self.token(count)])]
        sequence.reject(len(drafts) - count)
        sequence.tokens.append(run[-1].token)
        sequence.last_picks = None if output.picks is None else output.picks[count]
        for _ in run:
            sequence.draw()
        return run

    def _sampled(self, at: int, token: int) -> Sampled:
        entry, logits, summary = self._entry, self._output.kept_logits[at], None
        if entry.watch:
            shown = self._likeliest.get(at) or likeliest(
                self._sequence, logits, torch.tensor([token], device=logits.device)
            )
            summary = summarise(shown, self._output.watched[at], lasting=at > 0)
        bar = None if (bars := self._output.error_bars) is None else bars[at].to("cpu", copy=at > 0)
        sampled = Sampled(token, summary, self._known + at, None if at else entry.keep - 1, error_bar=bar)
        if self._rules.logprobs is None:
            return sampled
        logprobs = logits.float().log_softmax(-1)
        best = logprobs.topk(self._rules.logprobs)
        alternatives = tuple(zip(best.indices.tolist(), best.values.tolist(), strict=True))
        return sampled._replace(logprob=float(logprobs[token]), alternatives=alternatives)
