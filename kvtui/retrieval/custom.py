"""A retriever of the user's own. Their code only chooses positions; attention over those is exact, and done here."""

import pkgutil
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from kvtui.backends import reference
from kvtui.backends.partial import LiveLse, Partial, Picks, by_group
from kvtui.errors import KvtuiError
from kvtui.retrieval.contract import BuildContext, Retriever, RetrieverInfo

_GATHERED_AT_ONCE = 2**24  # floats


@dataclass(frozen=True)
class Layer:
    """One attention layer of the context. The tensors are float32 copies on the model's device."""

    number: int  # among all the model's layers
    keys: Tensor  # [kv_heads, tokens, dim], after RoPE
    queries: Tensor  # [kv_heads, samples, dim]: calibration queries, like those that will come
    n: int  # the most positions to choose; never more than there are keys
    scale: float  # a score is scale * query . key
    _values: Tensor = field(repr=False)

    @cached_property
    def values(self) -> Tensor:
        """[kv_heads, tokens, dim]. They are copied on first use, so they cost nothing to code that ignores them."""
        return _copy(self._values)


Select = Callable[[Tensor], Tensor]  # queries [kv_heads, rows, dim] -> distinct positions [kv_heads, rows, at most n]


def _copy(tensor: Tensor) -> Tensor:
    """Copy to float32, because other retrievers share the original and the user's code may work in place."""
    return tensor.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


class Custom(Retriever):
    def __init__(self, build: BuildContext) -> None:
        self._name, selector = build.spec.name, build.spec.entry.selector
        self._residency = residency = build.residency
        self._n = min(build.n, residency.context.length)
        self._count: int | None = None  # how many positions it chooses, which its first call tells
        with self._user_errors("to load"):
            factory = pkgutil.resolve_name(selector) if isinstance(selector, str) else selector
        self._rows = residency.on_device(build.job)
        self._selects = [self._prepare(factory, layer, build) for layer in residency.layers]
        # A graph would replay the kernels of one call, and never run the user's Python again.
        self.info = RetrieverInfo(f"{self._name}, in Python", self._n, residency.nbytes, capturable=False)

    def _prepare(self, factory: Any, layer: int, build: BuildContext) -> Select:
        residency, number = self._residency, self._residency.shape.layers[layer]
        build.job.progress("open", f"Preparing {self._name}", layer, len(residency.layers), "layers")
        keys, values = self._rows[layer]
        given = Layer(number, _copy(keys), _copy(residency.calibration(layer)), self._n, residency.shape.scale, values)
        with self._user_errors(f"to prepare layer {number}"):
            select: Select = factory(given)
        if not callable(select):
            raise KvtuiError(
                f"The retriever {self._name} returned {type(select).__name__} for a layer. "
                "Return a function from queries to positions."
            )
        return select

    @contextmanager
    def _user_errors(self, when: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            theirs = [frame for frame in frames if frame.filename not in (__file__, pkgutil.__file__)]
            where = "".join(f" ({frame.filename}, line {frame.lineno})" for frame in theirs[:1] if when != "to load")
            raise KvtuiError(
                f"The retriever {self._name} failed {when}{where}: {type(error).__name__}: {error}"
            ) from error

    def attend(self, layer: int, query: Tensor, live: LiveLse | None = None) -> Partial:
        heads, _, dim = query.shape
        chunks = query.split(max(1, _GATHERED_AT_ONCE // (heads * self._n * dim)), dim=1)
        out, lse, *picks = (
            torch.cat(parts, dim=1) for parts in zip(*(self._attend(layer, each) for each in chunks), strict=True)
        )
        return Partial(out, lse, Picks(*picks))

    def _attend(self, layer: int, query: Tensor) -> tuple[Tensor, ...]:
        keys, values = self._rows[layer]
        rows = by_group(_copy(query), len(keys))
        with self._user_errors(f"in layer {self._residency.shape.layers[layer]}"):
            chosen = self._selects[layer](rows)
        positions = self._checked(chosen, rows.shape[:2]).reshape(*query.shape[:2], -1)
        scores = (reference.gather(keys, positions) @ query.float()[..., None]).squeeze(
            -1
        ) * self._residency.shape.scale
        out, lse, *_ = reference.attend_picks(Picks(positions, scores), values)
        return out, lse, positions, scores

    def _checked(self, chosen: Any, shape: tuple[int, ...]) -> Tensor:
        """Validate the user's positions. A negative or repeated one would give a wrong answer without any error."""
        gave, length = f"The retriever {self._name} gave", self._residency.context.length
        if not isinstance(chosen, Tensor) or chosen.dtype not in (torch.int32, torch.int64):
            kind = chosen.dtype if isinstance(chosen, Tensor) else type(chosen).__name__
            raise KvtuiError(f"{gave} {kind}. Return positions as a tensor of int64 or int32.")
        if chosen.shape[:-1] != shape or not 1 <= (count := chosen.shape[-1]) <= self._n:
            raise KvtuiError(
                f"{gave} positions of shape {list(chosen.shape)}. "
                f"Return [kv_heads, rows, n]: {[*shape, self._n]}, or fewer in each row, but at least one."
            )
        if self._count not in (None, count):  # the inspector and recordings stack the picks of all layers and steps
            raise KvtuiError(
                f"{gave} {count} positions for a query, after {self._count}. Return as many in every layer and step."
            )
        positions = chosen.to(self._residency.device, torch.int64).sort().values
        if (outside := positions[(positions < 0) | (positions >= length)]).numel():
            raise KvtuiError(f"{gave} the position {int(outside[0]):,}. Return positions from 0 to {length - 1:,}.")
        if (repeated := positions[..., 1:][positions.diff() == 0]).numel():
            raise KvtuiError(f"{gave} one query the position {int(repeated[0]):,} twice. Return {count} distinct ones.")
        self._count, self.info = count, self.info._replace(keys_read=count)
        return positions
