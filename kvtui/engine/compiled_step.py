"""A CPU's step as one compiled call: all layers, `native`'s search, the live tokens and the head.

It is made of the same phases as the general path, and so gives the same logits to the bit.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from kvtui.backends.cpu import attention, searching
from kvtui.backends.cpu.threads import Phase, Program
from kvtui.backends.kv import KV
from kvtui.backends.partial import Partial, Picks
from kvtui.engine.batch import StepOutput
from kvtui.engine.sequence import Sequence
from kvtui.engine.watching import Attended, WatchOptions, digest
from kvtui.model.fused.cpu import PlainModel
from kvtui.model.loading.loader import Model
from kvtui.retrieval.native import Native


class _PatchableProgram(Program):
    def field(self, operands: Any, name: str) -> ctypes.c_int64:
        """The word of memory from which the tasks read this operand."""
        return ctypes.c_int64.from_address(self._records[id(operands)].ctypes.data + 8 * operands._fields.index(name))


class CompiledStep:
    """For one token of any sequence with this capacity. It holds one retriever's tensors, but not the retriever."""

    def __init__(
        self,
        model: Model,
        capacity: int,
        retriever: Native,
        watch: WatchOptions | None,
        instrument: Callable[[list[Phase]], list[Phase]] = list,
    ) -> None:
        """A profiler can `instrument` the phases with its own."""
        self._watch, self._computed = watch, torch.zeros(1, dtype=torch.int64)
        self._model: PlainModel = model.module.kvtui_plain
        layers, shape = self._model.layers, model.shape
        like = KV(*torch.empty(2, shape.kv_heads, capacity, shape.dim, dtype=model.dtype, device="meta"))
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
        work, phases, live_operands = attention.workspace(shape.heads, shape.dim, capacity), [], []
        for at, layer in enumerate(layers):
            fresh, its_picks = layer.split(self._rows[at]), Picks(picks.positions[at], picks.scores[at])
            found = Partial(from_context, context[at], its_picks if watch else None, read[at])
            phases += layer.before(self._x, self._angles, self._rows[at])
            phases += searching.phases(found, fresh[0], *retriever.operands(at))
            phases += attention.phases(
                fresh, like, self._computed, layer.scale, found, Partial(from_live, own[at]), merged, work
            )
            live_operands.append(phases[-1].operands)
            phases += layer.after(self._x, merged)
        head, logits = self._model.head(self._x)
        self._logits, self._program = logits[None], _PatchableProgram(instrument(phases + head))
        self._addresses = [self._program.field(each, name) for each in live_operands for name in KV._fields]

    def run(self, sequences: list[Sequence], lasting: bool) -> list[StepOutput]:
        """Unless they are `lasting`, the next step overwrites the logits and `watched`."""
        [sequence] = sequences
        position = sequence.start + sequence.computed
        x, angles = self._model.inputs(sequence.tokens[sequence.computed], position)
        self._x.copy_(x)
        self._angles.copy_(angles)
        self._computed.fill_(sequence.computed)
        for field, address in zip(self._addresses, sequence.slot.addresses, strict=True):
            field.value = address
        self._program()
        logits = self._logits.clone() if lasting else self._logits
        if self._watch is None:
            return [StepOutput(logits, [], None)]
        queries = self._rows[:, : sequence.model.shape.heads, 0] if self._watch.indices else None
        opening, newest = min(self._watch.text_start, sequence.start), torch.tensor([position])
        watched, picks = digest(sequence, self._attended, queries, sequence.last_picks, opening, newest)
        return [StepOutput(logits, [[each.clone() for each in watched] if lasting else watched], picks[None].clone())]
