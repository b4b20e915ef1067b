"""Chooses the number of drafts that maximises tokens a second, from acceptance rates and the times of passes."""

import itertools
import math
import random
from collections import deque
from collections.abc import Iterable, Sequence

_KEPT_PER_TRIAL, _RETURN_PER_REST = 0.96, 0.003
_TIMES_KEPT, _STALE_ROUNDS = 8, 512
_MARGIN = 1.03  # drafts must promise this much more than a plain step, as both estimates are rough


class Acceptance:
    """The chance that a draft of each kind is accepted, given that those before it were. Recent ones count most."""

    def __init__(self, priors: Sequence[float], weight: float = 3) -> None:
        """Each prior counts as `weight` drafts."""
        self._weight = weight
        self._priors, self._trials = priors, [self._weight] * len(priors)
        self._hits = [self._weight * prior for prior in priors]

    def chances(self, kinds: Iterable[int]) -> list[float]:
        """For a run of drafts: the chance that each is reached and accepted."""
        chances, reached = [], 1.0
        for kind in kinds:
            reached *= self._hits[kind] / self._trials[kind]
            chances.append(reached)
        return chances

    def learn(self, kinds: Iterable[int], guessed: list[int], sampled: list[int]) -> None:
        for kind, guess, token in zip(kinds, guessed, sampled, strict=False):
            self._hits[kind] = self._hits[kind] * _KEPT_PER_TRIAL + (guess == token)
            self._trials[kind] = self._trials[kind] * _KEPT_PER_TRIAL + 1
            if guess != token:
                break

    def rest(self) -> None:
        """Decay towards the priors after a round without such drafts, so that they are tried again later."""
        for kind, prior in enumerate(self._priors):
            self._hits[kind] += (self._weight * prior - self._hits[kind]) * _RETURN_PER_REST
            self._trials[kind] += (self._weight - self._trials[kind]) * _RETURN_PER_REST


class PassCosts:
    """The measured time of a pass over one number of sequences, by the number of drafts in it."""

    def __init__(self, sequences: int, draft_share: float, is_padded: bool = False) -> None:
        """Until a size has been timed, each further token is taken to add `draft_share` of a one-token pass.

        A pass that `is_padded` has a power of two of tokens, as in a CUDA graph.
        """
        self._sequences, self._is_padded = sequences, is_padded
        self._slope = draft_share / (1 + draft_share * (sequences - 1))
        self._times: dict[int, deque[float]] = {}
        self._last_used: dict[int, int] = {}
        self._rounds = 0

    def _size(self, drafts: int) -> int:
        """The number of drafts after padding."""
        return (1 << (self._sequences + drafts - 1).bit_length()) - self._sequences if self._is_padded else drafts

    def add(self, drafts: int, seconds: float) -> None:
        drafts = self._size(drafts)
        self._rounds += 1
        self._times.setdefault(drafts, deque(maxlen=_TIMES_KEPT)).append(seconds)
        self._last_used[drafts] = self._rounds
        for size in [size for size, last in self._last_used.items() if self._rounds - last > _STALE_ROUNDS]:
            del self._times[size], self._last_used[size]

    def seconds(self, most: int) -> list[float] | None:
        """A pass's time with 0 to `most` drafts. None until a pass without drafts has been timed."""
        # A size's first pass may have compiled or captured, and other programs only ever make one slower.
        timed = {size: min(times) for size, times in self._times.items() if len(times) > 1}
        if (plain := timed.get(self._size(0))) is None:
            return None
        costs = [plain] * (1 + self._size(0))
        for size in range(len(costs), max(self._size(most), *timed) + 1):
            costs.append(timed.get(size, costs[-1] + self._slope * plain))
        costs = list(itertools.accumulate(reversed(costs), min))[::-1]  # more drafts never cost less
        return [costs[self._size(drafts)] for drafts in range(most + 1)]


def best_uniform(
    chances: list[float], count: int, sizes: Iterable[int], costs: list[float], draft_s: float = 0.0
) -> tuple[int, float]:
    """The best number of drafts for `count` sequences that are alike, and their tokens a second.

    Making a draft takes `draft_s`.
    """
    best = 0, _MARGIN * count / costs[0]
    for size in sizes:
        rate = count * (1 + sum(chances[:size])) / (costs[count * size] + count * size * draft_s)
        best = (size, rate) if rate > best[1] else best
    return best


def best_each(chances: list[list[float]], costs: list[float]) -> list[int]:
    """The best number of drafts for each sequence. The likeliest drafts of any sequence go first."""
    ranked = sorted(((chance, at) for at, each in enumerate(chances) for chance in each), reverse=True)
    tokens = itertools.accumulate((chance for chance, _ in ranked), initial=float(len(chances)))
    rates = [expected / cost for expected, cost in zip(tokens, costs, strict=False)]
    rates[0] *= _MARGIN
    owners = [at for _, at in ranked[: rates.index(max(rates))]]
    return [owners.count(at) for at in range(len(chances))]


class SetAcceptance:
    """For timing only: drafts are accepted at random, whatever they are, for a given mean of tokens a round."""

    def __init__(self, tokens: float, drafts: int) -> None:
        low, high = 0.0, 1.0  # the chance of each draft, given that those before it were accepted
        for _ in range(40):
            chance = (low + high) / 2
            low, high = (chance, high) if sum(chance**at for at in range(drafts + 1)) < tokens else (low, chance)
        self.drafts, self._chance, self._uniform = drafts, high, random.random()

    def draw(self) -> int:
        """How many drafts the next round accepts."""
        # Steps of the golden ratio spread evenly, so that even a short answer has the mean that was asked for.
        self._uniform = (self._uniform + (math.sqrt(5) - 1) / 2) % 1
        return sum(self._uniform < self._chance**at for at in range(1, self.drafts + 1))
