"""`stream` and its packed forms beside plain q4_0, with no centring, rotation or exact ends.

uv run python benchmarks/plain_q4.py eval -r stream,stream+q8,stream+q4,plain-q4_0 --dtype float32
"""

from torch import Tensor

from kvtui.backends.kv_quant import pack
from kvtui.backends.partial import Partial
from kvtui.cli import main
from kvtui.retrieval.contract import BuildContext, Retriever, RetrieverInfo
from kvtui.retrieval.registry import RETRIEVERS, Entry


class PlainQ4(Retriever):
    def __init__(self, build: BuildContext) -> None:
        self._residency = residency = build.residency
        self._rows = [(pack(keys, 4), pack(values, 4)) for keys, values in residency.on_device(build.job)]
        self.info = RetrieverInfo("plain q4_0", residency.context.length, 0)

    def attend(self, layer: int, query: Tensor) -> Partial:
        return self._residency.kernels.attend(query, *self._rows[layer], self._residency.shape.scale)


if __name__ == "__main__":
    RETRIEVERS["plain-q4_0"] = Entry("__main__:PlainQ4", "llama.cpp's levels on the rows as they are", exact=True)
    main()
