"""The interface of a retriever, which computes a layer's attention over the context."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from torch import Tensor

from kvtui.backends.partial import LiveLse, Partial, Picks
from kvtui.backends.reference import Tail
from kvtui.job import Job
from kvtui.kv.residency import KVResidency
from kvtui.messages import Paging, Settings, Traffic
from kvtui.retrieval.registry import TAILM, Spec


class AttendContext(Protocol):
    """As `Retriever.attend`."""

    def __call__(self, layer: int, query: Tensor, live: LiveLse | None = None, /) -> Partial: ...


@dataclass(frozen=True, eq=False)
class Prompt:
    """Where a prompt lies among a sequence's live tokens. The sequence's forks share the object."""

    start: int
    end: int


class RetrieverInfo(NamedTuple):
    kernel: str
    keys_read: int  # by one head at one step
    device_bytes: int  # on a CPU this is RAM too
    ram_bytes: int = 0
    capturable: bool = True  # in a CUDA graph


class Watched(NamedTuple):
    """What a retriever tells the inspector beyond its partials, for the last queries in every layer."""

    picks: Picks | None = None  # [layers, heads * queries, n], from a retriever that reads every key
    opening: Tensor | None = None  # [layers, heads * queries, keys]: with those, the scores of the context's first keys


class WatchedPass(NamedTuple):
    """One watched pass through the layers. `result` runs once at the end, which is far cheaper than in each layer."""

    attend: AttendContext
    result: Callable[[], Watched] = Watched


@dataclass(frozen=True)
class BuildContext:
    """All that a retriever is built from."""

    spec: Spec
    residency: KVResidency
    job: Job
    n: int
    tails: list[Tail] | None = None  # one for each layer, under +tailm
    arena: int | None = None
    resident_tokens: int | None = None
    live_tokens: int = 0  # how many the arena must leave room for
    settings: Settings = field(default_factory=Settings)  # for the beam, and the server's address


class Retriever(ABC):
    """Most retrievers need only `info` and `attend`. Most other members are for those that stream through an arena."""

    spec: Spec  # what really runs: `stream` may be serving a `full` that does not fit
    info: RetrieverInfo
    adds_tail = False  # whether it applies `BuildContext.tails` itself
    prompt_chunk = 64  # the most tokens in one pass
    is_invariant = False  # batch invariance: a query's result is bit-identical whatever shares its decode pass
    short_prompt = 256  # a prompt of up to so many tokens is read by replaying the decode graphs
    reads_prompts = False  # whether it attends to every key for a prompt's tokens, whatever it does for an answer's
    layout_version = 0  # changes whenever its tensors move, as a CUDA graph holds their addresses

    @abstractmethod
    def attend(self, layer: int, query: Tensor, live: LiveLse | None = None) -> Partial:
        """Attend to the context with query [heads, queries, dim]. A retriever that selects keys reports its picks.

        One that chooses keys by their share of the whole attention needs the live tokens' lse, if there are any.
        """

    def attend_only(self, layer: int, query: Tensor, live: LiveLse | None = None) -> Partial:
        """`attend` for a caller that needs no picks. The output must be bit-identical."""
        return self.attend(layer, query, live)

    def locate(self, prompt: Prompt | None, first: int) -> None:  # noqa: B027
        """The next pass begins with this live token, which is in this prompt or in the answer to it."""

    def watch(self, n: int, opening: int, queries: int = 1) -> WatchedPass:
        """Start a pass for the inspector. A retriever that reads every key reports its n strongest as picks.

        It does so for the last `queries`. The context holds at least `opening` keys.
        """
        return WatchedPass(self.attend)

    def require_room(self, live_tokens: int) -> None:  # noqa: B027
        """Raises if `make_room` would."""

    def make_room(self, live_tokens: int) -> None:  # noqa: B027
        """Give up device memory, so that this many live tokens fit beside it."""

    def bus_bytes(self) -> int | None:
        """The bytes of all rows that a search has read over PCIe so far, or None if it does not count them."""
        return None

    def forget_rows(self) -> None:  # noqa: B027
        """Empty its cache of rows, which a benchmark's repeated answer would otherwise find warm."""

    def paging(self) -> Paging | None:
        return None

    def traffic(self) -> Traffic | None:
        """Return the total of all its streaming so far, or None if it does not stream."""
        return None


class WithTail(Retriever):
    """Any selecting retriever, plus tailM's partial for the keys that it dropped."""

    def __init__(self, selector: Retriever, tails: list[Tail], residency: KVResidency) -> None:
        self._selector, self._tails = selector, tails
        self._add_tail, self._scale = residency.kernels.add_tail, residency.shape.scale
        self.spec, self.info = selector.spec._replace(tail=TAILM), selector.info

    def attend(self, layer: int, query: Tensor, live: LiveLse | None = None) -> Partial:
        kept = self._selector.attend(layer, query)
        self.info = self._selector.info  # a user's retriever tells how many keys it reads only by running
        return self._add_tail(kept, query, self._tails[layer], self._scale)


def build_retriever(build: BuildContext) -> Retriever:
    retriever: Retriever = pkgutil.resolve_name(build.spec.entry.factory)(build)
    retriever.spec = build.spec
    return (
        retriever if build.tails is None or retriever.adds_tail else WithTail(retriever, build.tails, build.residency)
    )
