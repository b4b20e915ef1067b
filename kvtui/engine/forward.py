"""A forward pass over a chunk of one sequence's tokens: of a prefill, or of a long prompt."""

from typing import Any

import torch
from torch import Tensor

from kvtui.backends.kv import KV
from kvtui.engine.layer_caches import Observer
from kvtui.engine.sequence import Sequence
from kvtui.job import Job
from kvtui.model.hook import run_model
from kvtui.retrieval.contract import AttendContext


def forward_chunk(
    sequence: Sequence, count: int, context: AttendContext, observe: Observer | None, keep: int, job: Job | None
) -> Tensor:
    """The logits [keep, vocabulary] of the last tokens. The slot needs room for all, and the caller counts them."""
    model, slot, live = sequence.model, sequence.slot, sequence.computed
    position = sequence.start + live

    def attend(module: Any, query: Tensor, keys: Tensor, values: Tensor, options: dict[str, Any]) -> Tensor:
        if job:
            job.check()
        scale, cache = float(options.get("scaling") or query.shape[-1] ** -0.5), slot.attention[module.layer_idx]
        return cache.attend(query, KV(keys, values), scale, live, position, context, observe)

    slot.commit()
    ids = torch.tensor(sequence.tokens[live : live + count], device=model.device)
    positions = torch.arange(position, position + count, device=model.device)
    return run_model(model.module, ids, positions, slot.recurrent.cache, keep, kvtui_attend=attend)
