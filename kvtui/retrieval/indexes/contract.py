"""The interface of an index, which a retriever builds from a saved cache, without the model, before it searches."""

import pkgutil
from collections.abc import Callable, Collection
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import Any, NamedTuple, Protocol

from kvtui.errors import IndexRefused
from kvtui.job import FRAME_S, Job
from kvtui.kv.context import Context
from kvtui.kv.manifest import Shape
from kvtui.messages import Settings
from kvtui.retrieval.registry import Spec

NOT_BUILT = "not built"


def how_to_build(spec: Spec) -> str:
    return f"To build it, run `kvtui -r {spec} --skip-prefill` with this cache's options."


def not_built(spec: Spec) -> IndexRefused:
    spec = spec._replace(tail=None)
    message = f"The index of {spec} is not built for this cache. {how_to_build(spec)}"
    return IndexRefused(NOT_BUILT, message, missing=True, action="choose_retriever")


class Cost(NamedTuple):
    size: int  # bytes
    seconds: float  # on this machine's cores


class Index(Protocol):
    def __init__(self, context: Context, spec: Spec, settings: Settings) -> None: ...

    @staticmethod
    def cost(shape: Shape, length: int, spec: Spec) -> Cost: ...

    def require(self) -> None:
        """Raise `IndexRefused` if it is unusable. This runs after every answer, so it must be quick and offline."""

    def build(self, job: Job) -> str:
        """Make what is missing, stale or damaged, keep the rest, and report in a sentence or two."""


def index_type(spec: Spec) -> type[Index]:
    assert spec.entry.index is not None
    kind: type[Index] = pkgutil.resolve_name(spec.entry.index)
    return kind


def wait_for(futures: Collection[Future[Any]], tick: Callable[[int], None]) -> None:
    """Wait for all futures, and raise the first failure. Each frame `tick` gets the count done, and may raise."""
    pending = set(futures)
    while pending:
        finished, pending = wait(pending, FRAME_S, FIRST_EXCEPTION)
        for future in finished:
            future.result()
        tick(len(futures) - len(pending))


class Head(NamedTuple):
    layer: int
    kv_head: int


def all_heads(shape: Shape) -> list[Head]:
    return [Head(layer, kv_head) for layer in range(len(shape.layers)) for kv_head in range(shape.kv_heads)]


def head_name(shape: Shape, layer: int, kv_head: int) -> str:
    return f"layer{shape.layers[layer]:02d}_head{kv_head}"
