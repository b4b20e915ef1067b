"""The device backends. `backend` has a class for each kind of device, and `cpu` and `cuda` hold their kernels.

Both packages implement the `Kernels` protocol, and `reference` computes the same in plain torch.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from kvtui.backends.digest import Digest
    from kvtui.backends.partial import LiveLse, Partial, Picks
    from kvtui.backends.reference import Tail
    from kvtui.backends.sketch import Rule, Sketch
    from kvtui.backends.weight_quant import Mixture, Packed


class Tracker(Protocol):
    """Exact attention over each layer's keys, a range at a time, that also tracks the last queries' top n keys."""

    def attend(
        self, layer: int, query: "Tensor", keys: "Tensor", values: "Tensor", scale: float, length: int
    ) -> "Partial": ...

    def result(self) -> "tuple[Picks, Tensor]":
        """The picks [layers, heads * queries, n], and likewise the scores of the `opening` keys."""


class Kernels(Protocol):
    """Queries are [heads, queries, dim]; keys and values are contiguous [kv_heads, keys, dim]."""

    SEARCH: str
    TAIL: str  # how `search` reads the values' sketch
    TOP_N: str

    def dense_name(self, dtype: "torch.dtype") -> str: ...

    def attend(
        self, query: "Tensor", keys: "Tensor", values: "Tensor", scale: float, length: "int | Tensor | None" = None
    ) -> "Partial":
        """Exact attention over the first `length` keys. A tensor's value is read when the kernel runs."""

    def attend_causal(self, query: "Tensor", keys: "Tensor", values: "Tensor", scale: float) -> "Partial":
        """A chunk of tokens attending to itself."""

    def decode_attention(
        self,
        query: "Tensor",
        new: "tuple[Tensor, Tensor]",
        rows: Any,
        scale: float,
        find_context: "Callable[[LiveLse], Partial] | None",
        sink: "Tensor | None" = None,
        window: int = 0,
    ) -> "tuple[Tensor, Partial | None, Partial]":
        """Store a decode pass's K and V, and attend. Gives the output, the context's partial and the live tokens'.

        `rows` are `TableRows` on CUDA. On a CPU they list each span's rows, its first token's index, and its tokens.
        With a `window` they are rings, and there is no context. A learned `sink` [heads, 1] counts as live.
        """

    def normalise(self, x: "Tensor", gain: "Tensor", epsilon: float) -> "Tensor":
        """RMS norm over the last dimension, with a float32 gain."""

    def multiply(self, x: "Tensor", weight: "Packed", bias: "Tensor | None" = None) -> "Tensor":
        """float32 x [..., columns] -> [..., rows]."""

    def look_up_packed(self, table: "Packed", ids: "Tensor") -> "Tensor":
        """float32 rows [*ids.shape, columns]."""

    def fused_moe(self, x: "Tensor", chosen: "Tensor", shares: "Tensor", mixture: "Mixture") -> "Tensor":
        """x [tokens, width] through each token's chosen experts [tokens, k], summed by their shares."""

    def tracker(self, layers: int, heads: int, n: int, opening: int, queries: int = 1) -> Tracker:
        """Track the top n keys of the last `queries`. Each layer must get at least n keys, and at least `opening`."""

    def likeliest(self, logits: "Tensor", token: "Tensor", count: int) -> "tuple[Tensor, Tensor, Tensor]":
        """The sampled token's probability [1], the top `count` tokens in order, and their probabilities."""

    def digest(
        self, picks: "Picks", context: "Tensor", live: "Tensor", previous: "Tensor", text_start: int, position: "Tensor"
    ) -> "Digest": ...

    def top_n(self, query: "Tensor", keys: "Tensor", values: "Tensor", n: int, scale: float) -> "Partial": ...

    def prepare(self, keys: "Sketch", with_ends: bool) -> Any:
        """The keys' sketch on the device, as `search` reads it.

        Without the ends, `search` leaves them to its caller: its rows and its picks' positions begin after them.
        """

    def prepare_tail(self, values: "Sketch", in_ram: bool) -> Any:
        """The values' sketch, as `search` takes it for a tail. `in_ram` keeps its codes off the device."""

    def search(
        self,
        query: "Tensor",
        sketch: Any,
        keys: "Tensor",
        values: "Tensor",
        n: int,
        scale: float,
        tail: Any,
        rule: "Rule | None" = None,
        live: "LiveLse | None" = None,
    ) -> "Partial":
        """Scan the sketch, score the candidates exactly, pick n. Keys and values are in RAM, pinned for CUDA.

        `tail` is None, tailM's `Tail`, or from `prepare_tail`. The last comes with a rule, which chooses the rows in
        place of n. Without the ends, their lse belongs in `live`, and the count of rows leaves them out.
        """

    def add_tail(self, kept: "Partial", query: "Tensor", tail: "Tail", scale: float) -> "Partial": ...
