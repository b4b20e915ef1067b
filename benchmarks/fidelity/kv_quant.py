"""Measure the KL of `stream`, `stream+q8` and `stream+q4`, beside plain q4_0.

Plain q4_0 has no centring, rotation or exact ends. The run is in float32, with nothing resident.
"""

import sys

from torch import Tensor

from benchmarks.common import (
    Length,
    Model,
)
from kvtui.backends.kv_quant import pack
from kvtui.backends.partial import LiveLse, Partial
from kvtui.cli import run
from kvtui.messages import DEFAULT_MODEL
from kvtui.retrieval.contract import BuildContext, Retriever, RetrieverInfo
from kvtui.retrieval.registry import RETRIEVERS, Entry


class PlainQ4(Retriever):
    def __init__(self, build: BuildContext) -> None:
        self._residency = residency = build.residency
        self._rows = [(pack(keys, 4), pack(values, 4)) for keys, values in residency.on_device(build.job)]
        self.info = RetrieverInfo("plain q4_0", residency.context.length, 0)

    def attend(self, layer: int, query: Tensor, live: LiveLse | None = None) -> Partial:
        return self._residency.kernels.attend(query, *self._rows[layer], self._residency.shape.scale)


def main(context: Length, *, model: Model = DEFAULT_MODEL) -> None:
    RETRIEVERS["plain-q4_0"] = Entry(f"{__name__}:PlainQ4", "llama.cpp's levels on the rows as they are", exact=True)
    options = "-m", model, "--context", str(context), "--dtype", "float32", "--resident-tokens", "0"
    sys.exit(run(["eval", "-r", "stream,stream+q8,stream+q4,plain-q4_0", *options]))
