"""A step's breakdown on CUDA. A clock between two kernels would stop them overlapping, so each part is a graph."""

import functools
from collections.abc import Callable
from statistics import median

import torch
from torch import Tensor

from kvtui.backends.backend import CudaGraphs, backend_for
from kvtui.bench.breakdown import PROBE_BYTES, STAGES, Breakdown, by_stage, linear_layers, with_floor
from kvtui.engine.loaded_context import LoadedContext
from kvtui.engine.watching import QueryRecorder
from kvtui.job import Job
from kvtui.model.loading.loader import Model
from kvtui.retrieval.baselines import Full
from kvtui.retrieval.contract import Retriever
from kvtui.retrieval.native import Native

_STEPS, _REPLAYS = 8, 5  # several steps' queries, so that no cache holds a step's rows from the replay before
Attend = Callable[[int, Tensor], object]


def graph_seconds(work: Callable[[], object]) -> float:
    work()  # compiles
    replay, times = CudaGraphs().capture(work).replay, []
    for _ in range(_REPLAYS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3)
    return median(times)


@functools.cache
def memory_bandwidth(device: torch.device) -> float:
    from kvtui.backends.cuda import multiply

    size = min(PROBE_BYTES, max(PROBE_BYTES // 4, backend_for(device).free_bytes() // 2))  # the plan may leave little
    matrix = torch.randn(size // 8192, 4096, dtype=torch.float16, device=device)
    x = matrix[0].float()
    return 4 * matrix.nbytes / graph_seconds(lambda: [multiply(x, matrix) for _ in range(4)])


def _weights_seconds(model: Model) -> float:
    inputs = [(layer, torch.randn(1, layer.in_features, device=model.device)) for layer in linear_layers(model)]
    return graph_seconds(lambda: [layer(x) for layer, x in inputs])


def _cuts(retriever: Retriever) -> list[Attend]:
    from kvtui.backends import cuda

    if not isinstance(retriever, Native) or retriever.is_packed:
        return [retriever.attend]

    def cut_short(stages: int, layer: int, query: Tensor) -> object:
        return cuda.search(query, *retriever.operands(layer), stages=stages)

    return [functools.partial(cut_short, stages) for stages in range(1, len(STAGES) + 1)]


def profile(cache: LoadedContext, retriever: Retriever, tokens: list[int], step_s: float, job: Job) -> Breakdown | None:
    """On the queries of the last tokens. The rest is what the parts leave of a timed step."""
    if not isinstance(retriever, Native | Full):
        return None
    model = cache.model
    cache.runner.read(cache.new_sequence(), tokens, retriever, job, recorder := QueryRecorder(len(model.shape.layers)))
    by_layer = [recorder.layer(layer).query[:, -_STEPS:].split(1, dim=1) for layer in range(len(model.shape.layers))]
    steps = [[query.contiguous() for query in step] for step in zip(*by_layer, strict=True)]

    def run(attend: Attend) -> None:
        for held in retriever.row_caches if isinstance(retriever, Native) else ():
            held.clear()
        for step in steps:
            for layer, query in enumerate(step):
                attend(layer, query)

    cuts = [graph_seconds(functools.partial(run, attend)) / len(steps) for attend in _cuts(retriever)]
    seconds = {"weights": _weights_seconds(model), **by_stage(cuts)}
    seconds["rest"] = max(0.0, step_s - sum(seconds.values()))
    return with_floor(seconds, model, retriever, memory_bandwidth(model.device))
