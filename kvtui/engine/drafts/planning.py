"""How many drafts a round gets: those that give the most tokens a second, by their chances and a pass's cost."""

import itertools
import math
import random
from collections import deque
from collections.abc import Iterable, Sequence

GRAPH_DRAFTS = (3, 7)  # each size of a pass is a CUDA graph of its own, and capturing one holds up an answer
_PRIOR_WEIGHT, _KEPT_PER_TRIAL, _KEPT_PER_REST = 3.0, 0.96, 0.997
_TIMES_KEPT, _STALE_ROUNDS = 8, 512
_MARGIN = 1.03  # drafts must promise this much more than a plain step, as both estimates are rough


class Acceptance:
    """The chance that a draft of each kind is accepted, given that those before it were. Recent ones count most."""

    def __init__(self, priors: Sequence[float]) -> None:
        self._priors, self._hits, self._trials = priors, [0.0] * len(priors), [0.0] * len(priors)

    def chances(self, kinds: Iterable[int]) -> list[float]:
        """For a run of drafts: the chance that each is reached and accepted."""
        chances, reached = [], 1.0
        for kind in kinds:
            reached *= (self._hits[kind] + _PRIOR_WEIGHT * self._priors[kind]) / (self._trials[kind] + _PRIOR_WEIGHT)
            chances.append(reached)
        return chances

    def learn(self, kinds: Iterable[int], guessed: list[int], sampled: list[int]) -> None:
        for kind, guess, token in zip(kinds, guessed, sampled, strict=False):
            self._hits[kind] = self._hits[kind] * _KEPT_PER_TRIAL + (guess == token)
            self._trials[kind] = self._trials[kind] * _KEPT_PER_TRIAL + 1
            if guess != token:
                break

    def rest(self) -> None:
        """After a round without such drafts. The priors slowly return, so that they are tried again."""
        self._hits, self._trials = ([n * _KEPT_PER_REST for n in each] for each in (self._hits, self._trials))


class PassCosts:
    """The measured time of a pass over one number of sequences, by the number of drafts in it."""

    def __init__(self, sequences: int, draft_share: float) -> None:
        """Until a size has been timed, each further token is taken to add `draft_share` of a one-token pass."""
        self._slope = draft_share / (1 + draft_share * (sequences - 1))
        self._times: dict[int, deque[float]] = {}
        self._last_used: dict[int, int] = {}
        self._rounds = 0

    def add(self, drafts: int, seconds: float) -> None:
        self._rounds += 1
        self._times.setdefault(drafts, deque(maxlen=_TIMES_KEPT)).append(seconds)
        self._last_used[drafts] = self._rounds
        for size in [size for size, last in self._last_used.items() if self._rounds - last > _STALE_ROUNDS]:
            del self._times[size], self._last_used[size]

    def seconds(self, most: int) -> list[float] | None:
        """For 0 to `most` drafts. None until a plain pass has been timed, as nothing can be compared with it."""
        # A size's first pass may have compiled or captured, and other programs only ever make one slower.
        timed = {size: min(times) for size, times in self._times.items() if len(times) > 1}
        if 0 not in timed:
            return None
        costs = [timed[0]]
        for size in range(1, max(most, *timed) + 1):
            costs.append(timed.get(size, costs[-1] + self._slope * timed[0]))
        return list(itertools.accumulate(reversed(costs), min))[::-1][: most + 1]  # more drafts never cost less


def graph_sizes(most: int) -> list[int]:
    """The numbers of drafts that a sequence may have in a CUDA graph."""
    return sorted({min(size, most) for size in GRAPH_DRAFTS} | {most})


def best_uniform(
    chances: list[list[float]], sizes: Iterable[int], costs: list[float], draft_s: float = 0.0
) -> tuple[int, float]:
    """The best number of drafts for every sequence, and its tokens a second. Making a draft takes `draft_s`."""
    count = len(chances)
    best = 0, _MARGIN * count / costs[0]
    for size in sizes:
        rate = (count + sum(sum(each[:size]) for each in chances)) / (costs[count * size] + count * size * draft_s)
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
