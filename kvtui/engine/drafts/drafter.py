"""`Drafter` proposes the drafts of one answer, and `Speculation` holds what all answers of one model share."""

import functools
import weakref
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from kvtui.engine.drafts.lookup import LONGEST, ContextIndex, Lookup
from kvtui.engine.drafts.mtp import MtpDrafts, MtpRunner, MtpWindow
from kvtui.engine.drafts.planning import Acceptance, PassCosts, SetAcceptance, best_each, best_uniform
from kvtui.engine.sequence import Sequence
from kvtui.messages import MAX_DRAFTS, Settings
from kvtui.model.loading.loader import Model
from kvtui.model.mtp import mtp_head, no_mtp_head
from kvtui.retrieval.contract import Retriever

# Lookup's acceptance rate is tracked in buckets, by the match's length and by where it is. The priors were measured on
# the default model: first for matches in the context, then for those in the conversation.
_LENGTHS = (1, 2, 3, 4, 6, 10, 16)  # each bucket's shortest match
_LOOKUP_PRIORS = (0.08, 0.2, 0.38, 0.6, 0.75, 0.8, 0.9, 0.22, 0.4, 0.6, 0.65, 0.8, 0.9, 0.95)
_KIND_OF_LENGTH = [sum(least <= length for least in _LENGTHS) - 1 for length in range(LONGEST + MAX_DRAFTS)]
_MTP_PRIOR = 0.7  # only where an answer's estimate starts
_MTP_GRAPHS = (1, 3, 7)  # with the sampled token, they fill the sizes of a pass
_DRAFT_SHARE = {"cpu": 0.2, "cuda": 0.03}  # see `PassCosts`


def most_drafts(settings: Settings) -> int:
    return 0 if settings.draft == "off" else settings.draft_tokens or MAX_DRAFTS


class Speculation:
    """One model's MTP head, and the measured times of its decode passes."""

    def __init__(self, model: Model) -> None:
        self._model, self.has_graphs = model, model.backend.graphs is not None
        self._has_head = mtp_head(model.module) is not None
        self._costs = weakref.WeakKeyDictionary[Retriever, dict[int, PassCosts]]()

    @functools.cached_property
    def mtp(self) -> MtpRunner:
        return MtpRunner(self._model)

    def uses_mtp(self, settings: Settings) -> bool:
        if settings.draft == "mtp" and not self._has_head:
            raise no_mtp_head(self._model.config.name)
        return self._has_head and settings.draft in ("auto", "mtp")

    def mtp_sizes(self, most: int) -> list[int]:
        """The numbers of drafts that MTP may make. On CUDA they are few, as each needs a graph to be captured."""
        return sorted({min(size, most) for size in (_MTP_GRAPHS if self.has_graphs else range(1, MAX_DRAFTS + 1))})

    def costs(self, retriever: Retriever, sequences: int) -> PassCosts:
        known = self._costs.setdefault(retriever, {})
        if sequences not in known:
            known[sequences] = PassCosts(sequences, _DRAFT_SHARE[self._model.backend.name], self.has_graphs)
        return known[sequences]

    def plan(self, drafters: "list[Drafter]", retriever: Retriever, sequences: int, room: int) -> list[int]:
        """Choose each drafter's number of drafts, for a pass of `sequences` that has `room` for so many in all."""
        costs = self.costs(retriever, sequences).seconds(room)
        for each in drafters:
            each.last_pass = _Pass(len(drafters), room, costs)
        if any(each.set_acceptance for each in drafters):
            return [each.most for each in drafters]
        if costs is None:
            return [0] * len(drafters)
        return best_each([each.chances[: min(each.most, each.spare)] for each in drafters], costs)


class _Pass(NamedTuple):
    """The last pass that a sequence was in, which predicts the next."""

    drafters: int = 1
    room: int = 0
    costs: list[float] | None = None


class Drafter:
    """Proposes a sequence's drafts, by lookup or by MTP, and tracks the acceptance rate of each."""

    def __init__(
        self,
        speculation: Speculation,
        sequence: Sequence,
        index: Callable[[], ContextIndex],
        window: MtpWindow,
        context: np.ndarray,
    ) -> None:
        self._speculation, self._sequence, self._index = speculation, sequence, index
        self._window, self._context = window, context
        self._searched: int | None = None
        self._lookup_rates = Acceptance(_LOOKUP_PRIORS, weight=8)
        self._mtp_rates = Acceptance([_MTP_PRIOR] * MAX_DRAFTS)
        self._copied, self._kinds = list[int](), list[int]()
        self._predicted: MtpDrafts | None = None
        self._uses_lookup = self.uses_mtp = False
        self.most, self.chances, self.last_pass = 0, list[float](), _Pass()
        self.set_acceptance: SetAcceptance | None = None

    def for_timing(self, accept: float | None, drafts: int) -> None:
        """A timed answer may loop, as those of random weights do, so lookup does not copy from the answer itself."""
        self._searched = len(self._sequence.tokens)
        self.set_acceptance = None if accept is None else SetAcceptance(accept, drafts)

    def configure(self, settings: Settings) -> None:
        """Apply the current settings. Call it before each round."""
        self._uses_lookup, self.uses_mtp = settings.draft in ("auto", "lookup"), self._speculation.uses_mtp(settings)
        self.most = self.set_acceptance.drafts if self.set_acceptance else most_drafts(settings)

    @functools.cached_property
    def _lookup(self) -> Lookup:
        return Lookup(self._index(), self._searched)

    @property
    def spare(self) -> int:
        """How many drafts fit in the sequence's slot, which is never enlarged for drafts alone."""
        return max(0, self._sequence.capacity - len(self._sequence.tokens))

    def advance(self, sampled: list[int], hidden: Tensor | None, wanted: int) -> None:
        """Learn from the tokens `sampled` in a round, and start on the next drafts, `wanted` at the most.

        `hidden` has the final hidden states of the tokens that the round computed and kept.
        """
        self._lookup_rates.learn(self._kinds, self._copied, sampled)  # whether or not they were drafted
        if self._predicted:
            self._mtp_rates.learn(range(MAX_DRAFTS), self._predicted.tokens, sampled)
        elif self.uses_mtp:
            self._mtp_rates.rest()
        if hidden is not None:
            self._window.add(self._sequence.tokens, hidden)
        self._copied, self._kinds, self._predicted, wanted = [], [], None, min(wanted, self.most)
        if self._uses_lookup and wanted:
            self._copied, length, is_live = self._lookup.guess(self._sequence.tokens, wanted)
            self._kinds = [kind + is_live * len(_LENGTHS) for kind in _KIND_OF_LENGTH[length:][: len(self._copied)]]
        self.chances = self._lookup_rates.chances(self._kinds)
        if self.uses_mtp and wanted and (steps := self._mtp_steps(wanted)):
            self._predicted = self._speculation.mtp.start(self._window, self._context, self._sequence.tokens, steps)
            self.chances = self._mtp_rates.chances(range(min(steps, wanted)))
        self._window.keep()

    def _mtp_steps(self, wanted: int) -> int:
        """How many MTP steps to run: 0 unless they promise more tokens a second than lookup's drafts."""
        drafters, room, costs = self.last_pass
        if self.set_acceptance:
            return self.most
        if costs is None or room < drafters:
            return 0
        most, speculation = min(self.most, room // drafters), self._speculation
        chances, sizes = self._mtp_rates.chances(range(min(wanted, most))), speculation.mtp_sizes(most)
        steps, rate = best_uniform(chances, drafters, sizes, costs, speculation.mtp.step_s)
        _, by_lookup = best_uniform(self.chances, drafters, range(1, min(most, len(self.chances)) + 1), costs)
        return steps if rate > by_lookup else 0

    def on_device(self, count: int) -> Tensor | None:
        """The drafts, if a GPU is making them. Its pass can then be launched without waiting for them."""
        found = self._predicted.on_device if self._predicted else None
        return found[:count] if found is not None and 0 < count <= len(found) else None

    def drafts(self, count: int) -> list[int]:
        """Exactly `count` drafts. They are padded for `bench --accept`, which may ask for more than were proposed."""
        guess = self._predicted.tokens if self._predicted else self._copied
        return (guess + [0] * count)[:count]
