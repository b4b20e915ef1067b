"""A retriever of the user's own. Their code only chooses positions; attention over those is exact, and done here."""

import pkgutil
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from kvtui.backends import reference
from kvtui.backends.partial import LiveLse, Partial, Picks, by_group, join_queries, split_queries
from kvtui.errors import KvtuiError
from kvtui.retrieval.contract import BuildContext, Prompt, Retriever, RetrieverInfo

_GATHERED_AT_ONCE = 2**24  # floats
_OBSERVED = 64  # how many of a prompt's last tokens `for_prompt` gets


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


def _follows_prompts(select: object) -> bool:
    return hasattr(select, "for_prompt")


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
        self._dense, self.reads_prompts = self._selects.count("full"), any(map(_follows_prompts, self._selects))
        self._place: tuple[Prompt | None, int] = None, 0
        self._observed = weakref.WeakKeyDictionary[Prompt, dict[int, tuple[Tensor, Tensor]]]()
        self._chosen = weakref.WeakKeyDictionary[Prompt, dict[int, Select]]()
        if build.tails is not None and (self._dense or self.reads_prompts):
            raise KvtuiError(f"{self._name} sometimes reads every key, which tailM would count twice. Remove +tailm.")
        # A graph would replay the kernels of one call, and never run the user's Python again.
        self.info = RetrieverInfo(f"{self._name}, in Python", self._n, residency.nbytes, capturable=False)
        if self._dense:  # such a layer reports as many picks as the others, so their count must be known first
            self._set_count(self._n)
            if sparse := [layer for layer in residency.layers if self._selects[layer] != "full"]:
                self._count = None
                self.attend(sparse[0], residency.context.queries(sparse[0])[:, :1].to(residency.device))

    def _set_count(self, count: int) -> None:
        length, layers = self._residency.context.length, len(self._selects)
        mean = (self._dense * length + (layers - self._dense) * count) / layers
        self._count, self.info = count, self.info._replace(keys_read=round(mean))

    def _prepare(self, factory: Any, layer: int, build: BuildContext) -> Select | Literal["full"]:
        residency, number = self._residency, self._residency.shape.layers[layer]
        build.job.progress("open", f"Preparing {self._name}", layer, len(residency.layers), "layers")
        keys, values = self._rows[layer]
        given = Layer(number, _copy(keys), _copy(residency.calibration(layer)), self._n, residency.shape.scale, values)
        with self._user_errors(f"to prepare layer {number}"):
            select: Select | Literal["full"] = factory(given)
        if not (callable(select) or (isinstance(select, str) and select == "full")):
            raise KvtuiError(
                f"The retriever {self._name} returned {type(select).__name__} for a layer. "
                'Return a function from queries to positions, or "full".'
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

    def locate(self, prompt: Prompt | None, first: int) -> None:
        self._place = prompt, first

    def attend(self, layer: int, query: Tensor, live: LiveLse | None = None) -> Partial:
        select, (prompt, first), residency = self._selects[layer], self._place, self._residency
        if isinstance(select, str):
            strongest = residency.kernels.top_n(query, *self._rows[layer], self._count or 0, residency.shape.scale)
            return self._exact(layer, query, strongest.picks)
        if prompt is None or not _follows_prompts(select):
            return self._sparse(layer, query, select)
        inside = max(0, min(prompt.end - first, query.shape[1]))
        if not inside:
            return self._sparse(layer, query, self._chosen.get(prompt, {}).get(layer, select))
        exact = self._exact(layer, query[:, :inside], None)
        lse = exact.lse if live is None else torch.logaddexp(exact.lse, live()[:, :inside])
        self._observe(layer, prompt, query[:, :inside], lse, is_last := first + inside == prompt.end)
        if not is_last:
            return exact
        # The inspector shows a prompt's last token. Its picks are those of the answer, although it has read more.
        found = self._sparse(layer, query, self._chosen[prompt][layer])
        own, after = split_queries(found, [inside, query.shape[1] - inside])
        return join_queries([exact._replace(picks=own.picks), after])

    def _observe(self, layer: int, prompt: Prompt, query: Tensor, lse: Tensor, is_last: bool) -> None:
        """Collect a prompt's last queries, and at its end let the user's code choose for the answer."""
        if layer in (chosen := self._chosen.setdefault(prompt, {})):  # a review reads the prompt again
            return
        observed, kv_heads = self._observed.setdefault(prompt, {}), self._residency.shape.kv_heads
        parts = zip(observed.pop(layer, (query[:, :0], lse[:, :0])), (query.float(), lse), strict=True)
        query, lse = (torch.cat(each, 1)[:, -_OBSERVED:] for each in parts)
        if not is_last:
            observed[layer] = query, lse
            return
        select: Any = self._selects[layer]
        with self._user_errors(f"on the prompt in layer {self._residency.shape.layers[layer]}"):
            chosen[layer] = select.for_prompt(by_group(query, kv_heads), by_group(lse, kv_heads))

    def _exact(self, layer: int, query: Tensor, picks: Picks | None) -> Partial:
        out, lse, *_ = self._residency.kernels.attend(query, *self._rows[layer], self._residency.shape.scale)
        return Partial(out, lse, picks, read=lse)

    def _sparse(self, layer: int, query: Tensor, select: Select) -> Partial:
        heads, _, dim = query.shape
        chunks = query.split(max(1, _GATHERED_AT_ONCE // (heads * self._n * dim)), dim=1)
        found = join_queries([self._attend(layer, each, select) for each in chunks])
        return found._replace(read=found.lse) if self._dense or self.reads_prompts else found  # all layers alike

    def _attend(self, layer: int, query: Tensor, select: Select) -> Partial:
        keys, values = self._rows[layer]
        rows = by_group(_copy(query), len(keys))
        with self._user_errors(f"in layer {self._residency.shape.layers[layer]}"):
            chosen = select(rows)
        positions = self._checked(chosen, rows.shape[:2]).reshape(*query.shape[:2], -1)
        scores = (reference.gather(keys, positions) @ query.float()[..., None]).squeeze(-1)
        return reference.attend_picks(Picks(positions, scores * self._residency.shape.scale), values)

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
        self._set_count(count)
        return positions
