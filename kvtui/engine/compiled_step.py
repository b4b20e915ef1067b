"""A CPU's decode pass as one compiled call: all layers, `native`'s search, the live tokens and the head.

It is made of the same phases as the general path, and so gives the same logits to the bit.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvtui.backends.cpu import attention, error_bar, searching
from kvtui.backends.cpu.threads import Phase, Program
from kvtui.backends.partial import Partial, Picks
from kvtui.backends.pass_table import PASS_TOKENS
from kvtui.engine.decode_pass import Part, PassOutput, write_previous
from kvtui.engine.watching import Attended, WatchOptions, by_token, digest
from kvtui.model.fused.cpu import PlainModel
from kvtui.model.loading.loader import Model
from kvtui.retrieval.native import Native


class _Pass(NamedTuple):
    """The program for one number of tokens, and its output buffers for every layer."""

    program: Program
    rows: Tensor  # [layers, all heads of Q, K and V, tokens, dim]
    context: Partial  # [layers, heads, tokens, ...], without `out`
    live: Tensor  # the lse
    bars: Tensor | None  # as `error_bars` gives them


class CompiledStep:
    """Runs any tokens of any sequences over one retriever. It holds the retriever's tensors, but not the retriever.

    A program reads each token's slot and position from memory, so one is built for each number of tokens.
    """

    def __init__(
        self, model: Model, retriever: Native, instrument: Callable[[list[Phase]], list[Phase]] = list
    ) -> None:
        """A profiler can `instrument` the phases with its own."""
        self._model, self._instrument = model, instrument
        self._plain: PlainModel = model.module.kvtui_plain
        self._searches = [retriever.operands(at) for at in range(len(self._plain.layers))]
        x, (cos, _) = self._plain.inputs([0], [0])
        self._x, self._angles = torch.empty(PASS_TOKENS, x.shape[2]), torch.empty(PASS_TOKENS, 2, cos.shape[2])
        self._places = np.zeros((len(self._searches), PASS_TOKENS, attention.PLACE), np.int64)
        self._logits = self._plain.room_for_logits(PASS_TOKENS)
        self._memory: dict[str, Tensor] = {}
        self._passes: dict[tuple[int, bool], _Pass] = {}

    def prepare(self, tokens: int, is_watched: bool) -> _Pass:
        if (tokens, is_watched) not in self._passes:
            self._passes[tokens, is_watched] = self._build(tokens, is_watched)
        return self._passes[tokens, is_watched]

    def _build(self, tokens: int, is_watched: bool) -> _Pass:
        def room(name: str, *sizes: int, dtype: torch.dtype = torch.float32) -> Tensor:
            """The passes of all sizes share their memory."""
            if name not in self._memory:
                self._memory[name] = torch.empty(math.prod(sizes) // tokens * PASS_TOKENS, dtype=dtype)
            return self._memory[name][: math.prod(sizes)].view(sizes)

        layers, shape, (_, keys, _, n, _, _, rule) = self._plain.layers, self._model.shape, self._searches[0]
        size, n = (len(layers), shape.heads, tokens), min(n, keys.shape[1])
        context_out, live_out = (room(name, shape.heads, tokens, shape.dim) for name in ("context out", "live out"))
        lse, live, read, error = (room(name, *size) for name in ("lse", "live", "read", "error"))
        picks = Picks(room("positions", *size, n, dtype=torch.int64), room("scores", *size, n)) if is_watched else None
        counts, rows = (
            room("counts", *size, dtype=torch.int32),
            room("rows", size[0], layers[0].all_heads, tokens, shape.dim),
        )
        merged = room("merged", len(layers), tokens, shape.heads, shape.dim)
        x, angles, work = self._x[:tokens], self._angles[:tokens], attention.workspace(shape.heads, tokens, shape.dim)
        phases = []
        for at, layer in enumerate(layers):
            fresh, own = layer.split(rows[at]), Partial(live_out, live[at])
            its_picks = picks and Picks(picks.positions[at], picks.scores[at])
            found = Partial(context_out, lse[at], its_picks, read[at], *((error[at], counts[at]) if rule else ()))
            phases += layer.before(x, angles, rows[at])
            phases += attention.phases(fresh, self._places[at], self._model.dtype, layer.scale, own, work)
            phases += searching.phases(found, fresh[0], *self._searches[at], own.lse)
            phases += [attention.merging(own, found, merged[at]), *layer.after(x, merged[at])]
        bars = room("bars", tokens, 2, *size[:2]) if rule else None
        if bars is not None:
            phases.append(error_bar.phase(merged, error, counts, lse, live, bars))
        program = Program(self._instrument(phases + self._plain.head(x, self._logits[:tokens])))
        context = Partial(context_out, lse, picks, *((read, error, counts) if rule else ()))
        return _Pass(program, rows, context, live, bars)

    def run(self, parts: list[Part], watch: WatchOptions | None, lasting: bool) -> PassOutput:
        """Unless they are `lasting`, the next pass overwrites the logits."""
        ids, positions = list[int](), list[int]()
        for sequence, tokens, *_ in parts:
            places, live = self._places[:, len(ids) : len(ids) + tokens], sequence.computed
            places[..., :2] = np.array(sequence.slot.addresses).reshape(-1, 1, 2)
            places[..., 2], places[..., 3] = sequence.capacity, range(live, live + tokens)
            ids += sequence.tokens[live : live + tokens]
            positions += range(sequence.start + live, sequence.start + live + tokens)
        done = self.prepare(len(ids), watch is not None)
        x, (cos, sin) = self._plain.inputs(ids, positions)
        angles = self._angles.numpy()[: len(ids)]
        self._x.numpy()[: len(ids)], angles[:, 0], angles[:, 1] = x.numpy(), cos.numpy(), sin.numpy()
        done.program()
        logits = self._logits[: len(ids), : self._plain.vocabulary]
        hidden = self._plain.norm(self._x[: len(ids)]) if any(part.hidden for part in parts) else None
        bars = None if done.bars is None else done.bars.clone()
        output = PassOutput(logits.clone() if lasting else logits, hidden, bars)
        return output if watch is None else _watched(output, parts, watch, done, positions)


def _watched(
    output: PassOutput, parts: list[Part], watch: WatchOptions, done: _Pass, positions: list[int]
) -> PassOutput:
    sequence, context = parts[0].sequence, done.context
    assert context.picks is not None
    places, scores, lse, live = (by_token(each).clone() for each in (*context.picks, context.lse, done.live))
    read = None if context.read is None else by_token(context.read)
    queries = by_token(done.rows[:, : sequence.model.shape.heads]).clone() if watch.indices else None
    picks, attended = places.unflatten(0, (len(positions), -1)), Attended(Picks(places, scores), lse, live, read)
    write_previous(parts, previous := picks.roll(1, 0))
    opening = min(watch.text_start, sequence.start)
    watched = digest(sequence, attended, queries, previous, opening, torch.tensor(positions))
    return output._replace(watched=watched, picks=picks)
