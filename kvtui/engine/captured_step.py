"""A decode pass as one CUDA graph. It reads its tokens, spans and slots on the GPU, so only its size is fixed."""

import torch
from torch import Tensor

from kvtui.backends.digest import UNKNOWN
from kvtui.backends.memory import CannotPin
from kvtui.backends.pass_table import PassTable
from kvtui.engine import decode_pass
from kvtui.engine.decode_pass import Part, PassOutput
from kvtui.engine.sequence import Sequence
from kvtui.engine.watching import WatchOptions
from kvtui.model.hook import RecurrentStates
from kvtui.retrieval.contract import Retriever


class CannotCapture(Exception):
    """The model syncs with the host inside a step, as some MoE routers do."""


class _StagedStates:
    """Static buffers for transformers' own recurrent layers, which cannot find a slot's state through a pointer."""

    def __init__(self, sequence: Sequence) -> None:
        model, kinds = sequence.model, sequence.model.config.layer_kinds
        states = RecurrentStates(kinds, model.device, torch.float32)
        states.restore(sequence.slot.recurrent.state(), sequence.start + sequence.computed)
        self.layers, pairs = states.cache.layers, states.tensors()
        rows = [(at, kind, each.data_ptr(), each.nbytes) for at in pairs for kind, each in enumerate(pairs[at])]
        self._copies, self._largest = torch.tensor(rows, device=model.device), max(size for *_, size in rows)

    def copy(self, spans: Tensor, back: bool) -> None:
        from kvtui.backends.cuda.slots import copy_states  # a CPU never needs Triton

        copy_states(spans, self._copies, self._largest, back)


def _for_host(output: PassOutput) -> list[Tensor]:
    return [each for each in (output.error_bars, *(output.watched or ())) if each is not None]


class CapturedStep:
    """A graph for up to `size` tokens. It is tied to a retriever's tensors, but serves any sequence."""

    def __init__(
        self,
        sequence: Sequence,
        retriever: Retriever,
        size: int,
        watch: WatchOptions | None,
        beside: "CapturedStep | None",
    ) -> None:
        """Warm up and capture on `sequence`, which is left unchanged. It shares the memory pool of `beside`."""
        model, graphs, parts = sequence.model, sequence.model.backend.graphs, [Part(sequence)]
        assert graphs is not None
        for table in model.module.get_decoder().modules():
            if pin := getattr(table, "pin", None):
                pin()  # only now, as the context's rows have first claim on pinned RAM
        self._staged = None if sequence.slot.can_replay else _StagedStates(sequence)
        self._size = size
        self._previous: Tensor | None = None
        with sequence.trial():
            sequence.tokens.append(0)
            self._inputs = decode_pass.pack(parts, size).to(model.device)
            like = self._forward(parts, retriever, watch)  # compiles the kernels
            if beside is None and graphs.waits_for_host(lambda: self._forward(parts, retriever, watch)):
                raise CannotCapture
            try:
                self._pinned = [model.backend.empty_in_ram(each.shape, each.dtype) for each in _for_host(like)]
            except CannotPin:  # they are then fetched from the GPU, as in a step that is not captured
                self._pinned = [each.new_empty(each.shape) for each in _for_host(like)]

            def work() -> None:
                self._output = self._forward(parts, retriever, watch)
                for target, source in zip(self._pinned, _for_host(self._output), strict=True):
                    target.copy_(source, non_blocking=True)

            self._previous = None if like.picks is None else torch.full_like(like.picks, UNKNOWN)
            self._graph: torch.cuda.CUDAGraph = graphs.capture(work, beside._graph if beside else None)

    def _forward(self, parts: list[Part], retriever: Retriever, watch: WatchOptions | None) -> PassOutput:
        table, staged = PassTable.unpack(self._inputs), self._staged
        layers = staged and staged.layers
        if staged:
            staged.copy(table.spans, back=False)
        if watch:
            output = decode_pass.forward_watched(parts, table, retriever, watch, self._previous, layers)
        else:
            output = decode_pass.forward(parts, table, retriever.attend_only, None, layers)
        if staged:
            staged.copy(table.spans, back=True)
        return output

    def run(self, parts: list[Part], watch: WatchOptions | None, lasting: bool) -> PassOutput:
        """Replay the graph. The next pass overwrites all outputs but the picks, unless `lasting` copies them."""
        self._inputs.copy_(decode_pass.pack(parts, self._size), non_blocking=True)
        decode_pass.write_late_drafts(parts, self._inputs, self._size)
        if self._previous is not None:
            decode_pass.write_previous(parts, self._previous)
        self._graph.replay()
        logits, hidden, bars, _, picks = self._output
        fetched = self._pinned
        if lasting:
            fetched, logits = [each.clone() for each in _for_host(self._output)], logits.clone()
            hidden = hidden.clone() if hidden is not None and any(part.hidden for part in parts) else None
        bars, watched = (None, fetched) if bars is None else (fetched[0], fetched[1:])
        return PassOutput(logits, hidden, bars, watched, None if picks is None else picks.clone())
