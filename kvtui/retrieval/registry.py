"""The retrievers by name, and the parser of specs. It imports no torch, so that a wrong spec is refused at once."""

import difflib
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvtui.errors import UsageError

PACKINGS = {"q8": (8, 8), "q4": (4, 4), "q8q4": (8, 4)}  # bits of keys and of values
TAILQ, TAILM, GRAPH, PROJ, SERVER = "tailq", "tailm", "hnsw", "proj", "qdrant"
ENTRY_POINTS = "kvtui.retrievers"


@dataclass(frozen=True)
class Entry:
    factory: str  # "module:callable", taking `BuildContext`
    summary: str
    modifiers: tuple[str, ...] = ()
    exact: bool = False  # attends to every key, so n means nothing
    index: str | None = None  # "module:class", an `Index` that must be built first
    selector: Callable[..., Any] | str | None = (
        None  # the user's code that `custom.Custom` runs, or its "module:callable"
    )


_CUSTOM = "kvtui.retrieval.custom:Custom"
# Baselines from the literature, written as a user would write them. A user's retriever of the same name replaces one.
_PUBLISHED = {
    "quest": Entry(_CUSTOM, "the pages that could score highest", selector="kvtui.retrieval.quest:quest"),
    "snapkv": Entry(_CUSTOM, "the keys that the question read", selector="kvtui.retrieval.snapkv:SnapKV"),
}

RETRIEVERS = {
    "native": Entry("kvtui.retrieval.native:Native", "finds each head's best keys", (*PACKINGS, TAILQ, TAILM)),
    "topk": Entry("kvtui.retrieval.baselines:TopK", "the best keys, by exact search", (TAILM,)),
    "full": Entry("kvtui.retrieval.baselines:Full", "reads every key: the reference", exact=True),
    "stream": Entry(
        "kvtui.retrieval.streaming.stream:Stream", "reads every key, a page at a time", (*PACKINGS,), exact=True
    ),
    "window": Entry("kvtui.retrieval.baselines:Window", "ignores all but the start and the end"),
    "hnsw": Entry(
        "kvtui.retrieval.indexes.hnsw.search:Hnsw",
        "the best keys, by a graph in RAM",
        (PROJ, TAILM),
        index="kvtui.retrieval.indexes.hnsw.index:GraphIndex",
    ),
    "edge": Entry(
        "kvtui.retrieval.indexes.edge.search:Edge",
        "embedded Qdrant shards on disk",
        (GRAPH, TAILM),
        index="kvtui.retrieval.indexes.edge.index:ShardIndex",
    ),
    "qdrant": Entry(
        "kvtui.retrieval.indexes.qdrant.search:Qdrant",
        "a Qdrant server or cluster",
        (GRAPH, TAILM),
        index="kvtui.retrieval.indexes.qdrant.index:ServerIndex",
    ),
    **_PUBLISHED,
}


# The specs that the retriever pane lists. Others can be chosen with a slash command.
LISTED = (
    *("native+tailq", "native+tailm", "native", "topk+tailm", "topk", "full", "stream", "window"),
    *("hnsw+proj+tailm", "hnsw", "edge+tailm", "edge+hnsw", "qdrant+tailm"),
)
_RESERVED = (*(RETRIEVERS.keys() - _PUBLISHED.keys()), "transformers")  # the last is a peer in `bench`


def register(name: str, summary: str, selector: Callable[..., Any] | str) -> None:
    """Register a user's retriever. It replaces an earlier one of that name, so that a notebook's cell can run again."""
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_]{0,23}", name):
        raise UsageError(
            f"{name!r} cannot name a retriever. Use up to 24 small letters, digits and _, with a letter first."
        )
    if name in _RESERVED:
        raise UsageError(f"The name {name} is kvtui's own. Give the retriever another.")
    RETRIEVERS[name] = Entry(_CUSTOM, summary, (TAILM,), selector=selector)


@functools.cache
def register_installed() -> list[str]:
    """Register installed plugins without importing them, and return the refusals. It is slow, so it runs on demand."""
    from importlib.metadata import entry_points

    refusals = []
    for point in entry_points(group=ENTRY_POINTS):
        package = point.dist.name if point.dist else point.module
        try:
            if RETRIEVERS.get(point.name) is not _PUBLISHED.get(point.name):
                raise UsageError("Another retriever has that name. Rename one of them, or uninstall it.")
            register(point.name, f"from {package}", point.value)
        except UsageError as error:
            refusals.append(f"The retriever {point.name!r} of the package {package} is left out. {error}")
    return refusals


def is_users_own(name: str) -> bool:
    return RETRIEVERS[name].selector is not None and RETRIEVERS[name] is not _PUBLISHED.get(name)


def listed() -> list[str]:
    """Return the specs to list: the built-in ones, then the user's own, then those that need an index."""
    register_installed()
    own = [name for name in RETRIEVERS if is_users_own(name)]
    return sorted([*LISTED, *own], key=lambda text: parse_spec(text).entry.index is not None)


class Spec(NamedTuple):
    name: str
    packing: str | None = None
    tail: str | None = None  # TAILQ or TAILM
    graph: bool = False
    proj: bool = False

    def __str__(self) -> str:
        parts = self.name, self.packing, GRAPH * self.graph, PROJ * self.proj, self.tail
        return "+".join(filter(None, parts))

    @property
    def summary(self) -> str:
        extras = {
            ", by graph": self.graph,
            ", with query-aware edges": self.proj,
            "; estimates the rest": self.tail == TAILQ,
            "; a fitted guess for the rest": self.has_tailm,
        }
        return self.entry.summary + "".join(text for text, applies in extras.items() if applies)

    @property
    def needs_fixed_text(self) -> bool:
        """tailM and the indexes are built for one text, so they cannot follow a context that grows."""
        return self.has_tailm or self.entry.index is not None

    @property
    def has_tailm(self) -> bool:
        return self.tail == TAILM

    @property
    def has_beam(self) -> bool:
        return self.graph or self.name == GRAPH

    @property
    def entry(self) -> Entry:
        return RETRIEVERS[self.name]


def parse_spec(text: str) -> Spec:
    name, *modifiers = (part.strip() for part in text.lower().split("+"))
    if RETRIEVERS.get(name) is _PUBLISHED.get(name):  # unknown, or a name that a package may take
        register_installed()
    if name not in RETRIEVERS:
        guess = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name, RETRIEVERS, 1))
        raise UsageError(f"There is no retriever {name!r}.{guess} The retrievers are {', '.join(RETRIEVERS)}.")
    allowed = RETRIEVERS[name].modifiers
    for modifier in modifiers:
        if modifier == PROJ and GRAPH in allowed:
            raise UsageError(
                f"Qdrant gives no access to its graph's links, so {name} cannot take +proj. Use hnsw+proj."
            )
        if modifier == TAILQ and TAILQ not in allowed and TAILM in allowed:
            raise UsageError(f"+tailq needs the scan's estimate of every key, and {name} makes none. Use +tailm.")
        if modifier not in allowed:
            takes = ", ".join(f"+{each}" for each in allowed) or "no modifier"
            raise UsageError(f"{name} does not take +{modifier}. It takes {takes}.")
    packings = sorted({modifier for modifier in modifiers if modifier in PACKINGS})
    if len(packings) > 1:
        raise UsageError(f"{text} names two formats. Keep one; +q8q4 is 8-bit keys with 4-bit values.")
    tails = [each for each in (TAILQ, TAILM) if each in modifiers]
    if len(tails) > 1:
        raise UsageError(f"{text} names two tails. Keep one.")
    return Spec(name, packings[0] if packings else None, next(iter(tails), None), GRAPH in modifiers, PROJ in modifiers)
