"""Where one decode step's time goes, and the floor that memory bandwidth sets for it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Struct
from torch import nn

from kvtui.model.linear import Linear
from kvtui.model.loading.loader import Model
from kvtui.model.mtp import mtp_head
from kvtui.retrieval.baselines import Full
from kvtui.retrieval.contract import Retriever
from kvtui.retrieval.native import Native

STAGES = ("scan", "select", "gather", "tail")
PARTS = ("weights", *STAGES, "attention", "rest")
PROBE_BYTES = 2**29  # larger than any CPU or GPU cache


class Breakdown(Struct, frozen=True):
    seconds: dict[str, float]  # by part: `weights`, then `native`'s stages or else `attention`, and `rest`
    read_bytes: int | None  # the weights, and the sketch or all of K and V; None for other retrievers, and with experts
    memory_bytes_per_s: float
    floor_s: float | None


def linear_layers(model: Model) -> list[Any]:
    """The linear layers that a decode step runs, which leaves out a vision tower's and the MTP head's."""
    parts = [each for each in model.module.get_decoder().children() if each is not mtp_head(model.module)]
    parts.append(model.module.get_output_embeddings())
    return [each for part in parts for each in part.modules() if isinstance(each, nn.Linear | Linear)]


def by_stage(cuts: Sequence[float]) -> dict[str, float]:
    """Turn the cumulative times of a search into a time for each stage. A single time counts as `attention`."""
    steps = np.diff(np.maximum.accumulate(cuts), prepend=0).tolist()  # noise can make a later time smaller
    return dict(zip(STAGES if len(cuts) > 1 else ("attention",), steps, strict=True))


def with_floor(seconds: dict[str, float], model: Model, retriever: Retriever, bandwidth: float) -> Breakdown:
    has_experts = any("experts" in name for name, _ in model.module.named_modules())  # a step reads only some experts
    if has_experts or not isinstance(retriever, Native | Full):
        return Breakdown(seconds, None, bandwidth, None)
    context = retriever.step_bytes if isinstance(retriever, Native) else retriever.info.device_bytes
    read = sum(module.weight.nbytes for module in linear_layers(model)) + context
    return Breakdown(seconds, read, bandwidth, read / bandwidth)
