"""A CPU's step as one compiled call: all layers, `native`'s search, the live tokens and the head.

It is made of the same phases as the general path, and so gives the same logits to the bit.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from kvtui.backends.cpu import attention, searching
from kvtui.backends.cpu.threads import Program
from kvtui.backends.partial import Partial, Picks
from kvtui.engine.sequence import Sequence
from kvtui.engine.watching import Attended, WatchOptions, digest
from kvtui.model.fused.cpu import PlainModel
from kvtui.retrieval.native import Native


class CompiledStep:
    """Like a graph, it holds one sequence's caches and one retriever's tensors, but neither of the two themselves."""

    def __init__(self, sequence: Sequence, retriever: Native, watch: WatchOptions | None) -> None:
        self.captured_for, self._watch = (watch, retriever.layout_version), watch
        self._model: PlainModel = sequence.model.module.kvtui_plain
        layers, shape, count = self._model.layers, sequence.model.shape, sequence.cursor.live_on_device
        self._x, self._angles = (each.contiguous() for each in self._model.inputs(0, 0))
        _, keys, _, n, _, tail = retriever.operands(0)
        size, picked = (len(layers), shape.heads), (len(layers), shape.heads, min(n, keys.shape[1]))
        picks, (context, own, read) = (
            Picks(torch.empty(picked, dtype=torch.int64), torch.empty(picked)),
            torch.empty(3, *size),
        )
        self._attended = Attended(picks, context, own, read if isinstance(tail, searching.Interleaved) else None)
        self._rows = torch.empty(len(layers), layers[0].all_heads, 1, shape.dim)
        from_context, from_live, merged = torch.empty(3, shape.heads, 1, shape.dim)
        work, self.phases = attention.workspace(shape.heads, shape.dim, sequence.capacity), []
        for at, (layer, cache) in enumerate(zip(layers, sequence.full, strict=True)):
            fresh, its_picks = layer.split(self._rows[at]), Picks(picks.positions[at], picks.scores[at])
            found = Partial(from_context, context[at], its_picks if watch else None, read[at])
            self.phases += layer.before(self._x, self._angles, self._rows[at])
            self.phases += searching.phases(found, fresh[0], *retriever.operands(at))
            self.phases += attention.phases(
                fresh, cache.kv, count, layer.scale, found, Partial(from_live, own[at]), merged, work
            )
            self.phases += layer.after(self._x, merged)
        head, self._logits = self._model.head(self._x)
        self.phases += head
        self.program: Callable[[], None] = Program(self.phases)

    def run(self, sequence: Sequence) -> tuple[Tensor, list[Tensor], Tensor | None]:
        """Compute the pending token. Gives its logits, good until the next step, and what a `Watcher` would."""
        x, angles = self._model.inputs(sequence.tokens[sequence.computed], sequence.start + sequence.computed)
        self._x.copy_(x)
        self._angles.copy_(angles)
        self.program()
        sequence.advance(1)
        if self._watch is None:
            return self._logits, [], None
        queries = self._rows[:, : sequence.model.shape.heads, 0] if self._watch.indices else None
        watched, picks = digest(
            sequence, self._attended, queries, sequence.last_picks, min(self._watch.text_start, sequence.start)
        )
        return self._logits, watched, picks.clone()
