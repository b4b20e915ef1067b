"""A decode step as one CUDA graph. It reads its tokens, positions and slots on the GPU, so it serves any sequences."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from kvtui.backends.digest import UNKNOWN
from kvtui.backends.memory import CannotPin
from kvtui.engine.batch import BatchEntry, StepOutput
from kvtui.engine.forward import ModelInputs, forward_entries
from kvtui.engine.sequence import Sequence
from kvtui.model.families import RECURRENT
from kvtui.model.hook import RecurrentStates, SequenceStates


class CannotCapture(Exception):
    """The model waits for the host inside a step, as some mixtures of experts do to route."""


class _StagedStates:
    """transformers' own recurrent layers cannot follow an address, so a graph runs them on a copy of a slot's state."""

    def __init__(self, sequence: Sequence) -> None:
        model, kinds = sequence.model, sequence.model.config.layer_kinds
        states = RecurrentStates(kinds, model.device, torch.float32)
        states.restore(sequence.slot.recurrent.state(), sequence.start + sequence.computed)
        self.cache, pairs = states.cache, states.tensors()
        rows = [(2 * at + kind, each.data_ptr(), each.nbytes) for at in pairs for kind, each in enumerate(pairs[at])]
        self._table, self._largest = torch.tensor(rows, device=model.device), max(size for *_, size in rows)

    def copy(self, addresses: Tensor, back: bool) -> None:
        from kvtui.backends.cuda.slots import copy_states  # a CPU never needs Triton

        copy_states(addresses, self._table, self._largest, back)


class CapturedStep:
    """For one token of each entry. It holds the addresses of their retriever's tensors, but none of a sequence's."""

    def __init__(self, entries: list[BatchEntry], beside: "CapturedStep | None") -> None:
        """It shares the memory of its activations with the graph `beside`."""
        sequences, self._counts = [entry.sequence for entry in entries], [1] * len(entries)
        model, graphs = sequences[0].model, sequences[0].model.backend.graphs
        assert graphs is not None
        if pin := getattr(model.module.get_input_embeddings(), "pin", None):
            pin()  # only now, as the context's rows have first claim on pinned RAM
        fused = sum(hasattr(each, "follows_addresses") for each in model.module.modules())
        is_staged = fused < model.config.layer_kinds.count(RECURRENT)
        self._staged = [_StagedStates(sequence) for sequence in sequences if is_staged]
        self._last_picks: list[Tensor | None] = [None] * len(entries)
        with _trial(sequences):
            self._inputs = ModelInputs.pack(sequences, self._counts, with_addresses=True).to(model.device)
            like = self._forward(entries)  # compiles the kernels
            if graphs.waits_for_host(lambda: self._forward(entries)):
                raise CannotCapture
            digests = [each.watched[0] if each.watched else [] for each in like]
            try:
                self._pinned = [[model.backend.empty_in_ram(t.shape, t.dtype) for t in each] for each in digests]
            except CannotPin:  # they are then fetched from the GPU, as in a step that is not captured
                self._pinned = [[torch.empty_like(tensor) for tensor in each] for each in digests]
            self._last_picks = [
                None if each.picks is None else torch.full_like(each.picks[0], UNKNOWN) for each in like
            ]

            def work() -> None:
                self._outputs = self._forward(entries)
                for pinned, output in zip(self._pinned, self._outputs, strict=True):
                    for target, source in zip(pinned, output.watched[0] if pinned else [], strict=True):
                        target.copy_(source, non_blocking=True)

            self._graph: torch.cuda.CUDAGraph = graphs.capture(work, beside._graph if beside else None)

    def _forward(self, entries: list[BatchEntry]) -> list[StepOutput]:
        inputs = ModelInputs.unpack(self._inputs, self._counts)
        assert inputs.addresses is not None
        states = [SequenceStates(1, staged.cache) for staged in self._staged] or [
            SequenceStates(1, entry.sequence.slot.recurrent.cache, addresses)
            for entry, addresses in zip(entries, inputs.addresses, strict=True)
        ]
        for staged, addresses in zip(self._staged, inputs.addresses, strict=False):
            staged.copy(addresses, back=False)
        outputs = forward_entries(entries, self._counts, inputs, self._last_picks, states)
        for staged, addresses in zip(self._staged, inputs.addresses, strict=False):
            staged.copy(addresses, back=True)
        return outputs

    def run(self, sequences: list[Sequence], lasting: bool) -> list[StepOutput]:
        """Unless they are `lasting`, the logits and `watched` are overwritten by the next step."""
        self._inputs.copy_(ModelInputs.pack(sequences, self._counts, with_addresses=True), non_blocking=True)
        for sequence, last_picks in zip(sequences, self._last_picks, strict=True):
            if last_picks is None:
                continue
            if sequence.last_picks is not None and sequence.last_picks.shape == last_picks.shape:
                last_picks.copy_(sequence.last_picks)
            else:
                last_picks.fill_(UNKNOWN)
        self._graph.replay()
        return [
            StepOutput(
                logits.clone() if lasting else logits,
                [[each.clone() for each in watched[0]] if lasting else pinned] if watched else [],
                None if picks is None else picks.clone(),
            )
            for (logits, watched, picks, *_), pinned in zip(self._outputs, self._pinned, strict=True)
        ]


@contextmanager
def _trial(sequences: list[Sequence]) -> Iterator[None]:
    """Each sequence has a pending token meanwhile, and what passes do to its state is undone."""
    with ExitStack() as stack:
        for sequence in sequences:
            stack.enter_context(sequence.trial())
            sequence.tokens.append(0)
        yield
