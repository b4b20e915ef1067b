"""A `Backend` holds all that differs between a CPU and a GPU: kernels, memory, sizes and graph capture."""

import functools
import gc
import importlib.util
import platform
import sys
import threading
import timeit
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import cast

import psutil
import torch
from torch import Tensor

from kvtui.backends import Kernels, cards, cores, memory
from kvtui.backends.lanes import CudaLane, Lane, ThreadLane
from kvtui.backends.ram import ram
from kvtui.errors import KvtuiError, UsageError
from kvtui.units import counted, format_bytes

CPU = torch.device("cpu")
Work = Callable[[], object]


class Backend(ABC):
    name: str  # of its packages in `backends` and `model.fused`
    compiler: str
    has_own_memory: bool  # if not, "on the device" means in RAM
    reads_pass_table = False  # whether its kernels find a decode pass's slots through a `PassTable`
    prefill_chunk: int  # tokens
    copies_at_once: int  # layers that are read, or segments that are saved, side by side
    min_live_capacity: int  # tokens
    page_bytes: int  # of one page that is streamed
    ram_bytes_per_s: float  # roughly how fast it reads RAM, for estimates
    prefill_efficiency: float  # the share of a bare matrix product's speed that a whole prefill was measured to reach

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # Forward passes take turns: numba's default thread pool aborts on two callers, and a capture must be alone.
        self.lock = threading.RLock()
        # The memory plan sets these: the bytes reserved for decoding, and the chunk size of a served prefill.
        self.kept_bytes: int | None = None
        self.served_chunk: int | None = None
        self._limit: int | None = None

    @functools.cached_property
    def kernels(self) -> Kernels:
        """Imported on first use, so that a CPU never needs Triton, and CUDA never waits for numba."""
        return cast(Kernels, importlib.import_module(f"kvtui.backends.{self.name}"))

    @abstractmethod
    def activate(self) -> None:
        """Call this on each thread that runs the model."""

    @abstractmethod
    def describe(self) -> str: ...

    @property
    def unique_name(self) -> str:
        """The same in every process, however CUDA_VISIBLE_DEVICES numbers the cards."""
        return self.name

    @abstractmethod
    def default_dtype(self) -> str: ...

    @abstractmethod
    def default_context(self) -> int:
        """A length that prefills in about a minute. From fixed facts only, so that the next start finds its cache."""

    @abstractmethod
    def total_bytes(self) -> int: ...

    @abstractmethod
    def free_bytes(self) -> int:
        """The memory that is still available for tensors."""

    @abstractmethod
    def held_bytes(self) -> int:
        """The memory that this process holds and could free."""

    def limit(self, most: int | None) -> None:
        """Take at most this much of the device, as `--device-memory` says."""
        self._limit = most

    @property
    def context_bytes(self) -> int:
        """The VRAM that the CUDA context takes, beside any tensors."""
        return 0

    def stranded_bytes(self) -> int:
        """The part of the free memory that is lost to fragmentation."""
        return 0

    def spare_bytes(self) -> int:
        """Free memory for a context, less a reserve: for decoding or, without a plan, for other programs."""
        free = self.free_bytes()
        return free - (min(free // 2, 2 * 2**30) if self.kept_bytes is None else min(free, self.kept_bytes))

    @property
    def bus_bytes_per_s(self) -> float:
        """How fast the device reads pinned RAM. For a GPU, that is the PCIe bandwidth."""
        return self.ram_bytes_per_s

    def empty_cache(self) -> None:  # noqa: B027
        """Give back the memory that the allocator keeps for later tensors."""

    def side_by_side(self, works: Sequence[Work]) -> None:
        """Run independent functions. A GPU puts them on separate streams, so that their small kernels overlap."""
        for work in works:
            work()

    def wait(self) -> None:  # noqa: B027 (a CPU has nothing queued)
        """Block until the work that this thread has queued is done."""

    def release(self) -> None:
        """Give back the memory of tensors that nothing refers to."""
        gc.collect()
        self.empty_cache()

    @abstractmethod
    def reset_peak(self) -> Callable[[], int]:
        """Gives a function that reads the peak of the device's own memory since this call."""

    @abstractmethod
    def empty(self, size: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Allocate on the device."""

    @abstractmethod
    def empty_in_ram(self, size: Sequence[int], dtype: torch.dtype) -> Tensor:
        """RAM that the kernels can read in place. Raises `CannotPin`."""

    @abstractmethod
    def new_lane(self) -> Lane: ...

    @property
    def graphs(self) -> "CudaGraphs | None":
        """None where a step cannot be captured."""
        return None

    def prefill_attention(self, dtype: torch.dtype, dim: int) -> str | None:
        """Which library a prefill uses and why, where there is a choice."""
        return None

    def live_capacity(self, tokens: int) -> int:
        return max(self.min_live_capacity, 1 << (tokens - 1).bit_length())

    @functools.cached_property
    def operations_per_s(self) -> float:
        """A prefill's expected FLOP/s, from timing one matrix product."""
        size, square = self._trial_product()
        best = min(timeit.repeat(lambda: float(square()[0, 0]), number=1, repeat=4))
        return 2 * size**3 / best * self.prefill_efficiency

    @abstractmethod
    def _trial_product(self) -> tuple[int, Callable[[], Tensor]]: ...

    @abstractmethod
    def step_seconds(self, weight_bytes: int) -> float:
        """A rough figure for one token, without its attention."""


class CpuBackend(Backend):
    name, compiler, has_own_memory = "cpu", "numba", False
    prefill_chunk, min_live_capacity, copies_at_once = 1024, 256, 1
    page_bytes = 4 * 2**20  # so that the ring stays in the last-level cache
    ram_bytes_per_s, prefill_efficiency = 10e9, 0.9

    def activate(self) -> None:
        from kvtui.backends.cpu import use_threads

        use_threads(cores.chosen_threads())

    def describe(self) -> str:
        threads = counted(torch.get_num_threads(), "thread")
        return f"{platform.machine()} CPU, {threads}, {format_bytes(self.total_bytes())} RAM"

    def default_dtype(self) -> str:
        return "bfloat16"

    def default_context(self) -> int:
        return 8192 if cores.TORCH_THREADS > 4 else 4096

    def total_bytes(self) -> int:
        return min(ram().total, self._limit or sys.maxsize)

    def free_bytes(self) -> int:
        return ram().free if self._limit is None else max(0, min(ram().free, self._limit - self.held_bytes()))

    def held_bytes(self) -> int:
        own = psutil.Process().memory_info()  # the pages of mapped files can be dropped, so they do not count
        return own.rss - getattr(own, "shared", 0)

    def reset_peak(self) -> Callable[[], int]:
        return lambda: 0

    def empty(self, size: Sequence[int], dtype: torch.dtype) -> Tensor:
        return memory.huge_empty(size, dtype)

    empty_in_ram = empty

    def new_lane(self) -> Lane:
        return ThreadLane()

    def _trial_product(self) -> tuple[int, Callable[[], Tensor]]:
        from kvtui.backends import cpu

        self.activate()
        matrix = torch.randn(1024, 1024)
        return len(matrix), functools.partial(cpu.multiply, matrix, matrix.bfloat16())

    def step_seconds(self, weight_bytes: int) -> float:
        return 1.7 * weight_bytes / self.ram_bytes_per_s


class CudaBackend(Backend):
    name, compiler, has_own_memory = "cuda", "Triton", True
    prefill_chunk, copies_at_once = 4096, 4
    reads_pass_table, min_live_capacity = True, 1024
    page_bytes = 64 * 2**20  # so that a copy dwarfs its launch
    ram_bytes_per_s, prefill_efficiency = 20e9, 0.65

    def activate(self) -> None:
        torch.cuda.set_device(self.device)

    @functools.cached_property
    def _side_streams(self) -> list[torch.cuda.Stream]:
        return [torch.cuda.Stream(self.device) for _ in range(4)]

    def side_by_side(self, works: Sequence[Work]) -> None:
        if len(works) < 2:
            return super().side_by_side(works)
        own, streams = torch.cuda.current_stream(self.device), self._side_streams[: len(works)]
        try:
            for first, stream in enumerate(streams):
                stream.wait_stream(own)
                with torch.cuda.stream(stream):
                    super().side_by_side(works[first :: len(streams)])
        finally:
            for stream in streams:
                own.wait_stream(stream)

    def wait(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()

    def describe(self) -> str:
        return f"{torch.cuda.get_device_name(self.device)}, {format_bytes(self.total_bytes())}"

    @property
    def unique_name(self) -> str:
        return str(torch.cuda.get_device_properties(self.device).uuid)

    def default_dtype(self) -> str:
        return "bfloat16" if cards.has_bfloat16(self.device) else "float16"

    def default_context(self) -> int:
        return 131072 if self.total_bytes() > 20e9 else 32768

    def total_bytes(self) -> int:
        allowed = torch.cuda.get_per_process_memory_fraction(self.device)
        return int(torch.cuda.get_device_properties(self.device).total_memory * allowed)

    def limit(self, most: int | None) -> None:
        if most is not None and most <= self.context_bytes:
            sizes = f"{format_bytes(most)}, and CUDA itself takes about {format_bytes(self.context_bytes)}"
            raise UsageError(f"--device-memory is {sizes}. Give more, such as 8GiB.")
        if most != self._limit:
            total = torch.cuda.get_device_properties(self.device).total_memory
            share = 1.0 if most is None else min(1.0, (most - self.context_bytes) / total)
            torch.cuda.set_per_process_memory_fraction(share, self.device)
        self._limit = most

    @property
    def context_bytes(self) -> int:
        """Kernels, graphs and each multiprocessor's stacks. CUDA does not say how much, so this follows an H100's."""
        return (320 + 5 * torch.cuda.get_device_properties(self.device).multi_processor_count) * 2**20

    def free_bytes(self) -> int:
        growth = self.context_bytes // 4  # CUDA's context grows as kernels and graphs load
        room = torch.cuda.mem_get_info(self.device)[0] + torch.cuda.memory_reserved(self.device) - growth
        return min(room, self.total_bytes()) - torch.cuda.memory_allocated(self.device)

    def held_bytes(self) -> int:
        return torch.cuda.memory_allocated(self.device)

    def stranded_bytes(self) -> int:
        return torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)

    @functools.cached_property
    def bus_bytes_per_s(self) -> float:
        """From a short trial, since a laptop's four lanes and a server's sixteen differ tenfold."""
        try:
            source = memory.pinned_empty([2**26], torch.uint8)
        except memory.CannotPin:
            return self.ram_bytes_per_s
        target = source.to(self.device)
        return source.nbytes / min(timeit.repeat(lambda: target.copy_(source), number=1, repeat=4))

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def reset_peak(self) -> Callable[[], int]:
        torch.cuda.reset_peak_memory_stats(self.device)
        return functools.partial(torch.cuda.max_memory_reserved, self.device)

    def empty(self, size: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(size, dtype=dtype, device=self.device)

    def empty_in_ram(self, size: Sequence[int], dtype: torch.dtype) -> Tensor:
        return memory.pinned_empty(size, dtype)

    def new_lane(self) -> Lane:
        return CudaLane(self.device)

    def _trial_product(self) -> tuple[int, Callable[[], Tensor]]:
        matrix = torch.randn(4096, 4096, dtype=torch.float16, device=self.device)
        return len(matrix), functools.partial(torch.matmul, matrix, matrix)

    def step_seconds(self, weight_bytes: int) -> float:
        return 0.02

    def prefill_attention(self, dtype: torch.dtype, dim: int) -> str:
        from kvtui.backends.cuda.flash import trial

        return str(trial(self.device, dtype, dim))

    @property
    def graphs(self) -> "CudaGraphs":
        return CudaGraphs()


class CudaGraphs:
    def waits_for_host(self, work: Work) -> bool:
        """Whether `work` syncs with the host, as some MoE routers do. Ask first: a failed capture cannot be undone."""
        waits, thread = [], threading.get_ident()

        def note(message: Warning | str, *_: object) -> None:
            waits.append(threading.get_ident() == thread and "synchronizing CUDA operation" in str(message))

        with warnings.catch_warnings(action="always"):
            warnings.showwarning = note  # type: ignore[assignment]
            torch.cuda.set_sync_debug_mode("warn")  # the mode holds for every thread, so it must not raise
            try:
                work()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return any(waits)

    def capture(self, work: Work, beside: torch.cuda.CUDAGraph | None = None) -> torch.cuda.CUDAGraph:
        """Records the kernels of `work` without running them. A replay does not wait.

        It shares the memory pool of the graph `beside`, so a replay of either may overwrite the other's results.
        """
        graph, collects = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # unpinning by the garbage collector would spoil a capture
        try:
            with torch.cuda.graph(graph, beside.pool() if beside else None, capture_error_mode="thread_local"):
                work()
        finally:
            if collects:
                gc.enable()
        return graph


@functools.cache
def backend_for(device: torch.device) -> Backend:
    return {"cpu": CpuBackend, "cuda": CudaBackend}[device.type](device)


HOST = backend_for(CPU)  # for questions about RAM, whichever device runs the model


def choose_backend(name: str | None) -> Backend:
    """The backend that `--device` names. Without a name, CUDA if there is a GPU."""
    try:
        device = torch.device(name or ("cuda" if cards.has_card() else "cpu"))
    except RuntimeError:
        device = torch.device("meta")
    if device.type == "cpu":
        return HOST
    if device.type != "cuda":
        raise UsageError(f"There is no device {name!r}. Use cpu, cuda or cuda:1.")
    index, count = device.index or 0, torch.cuda.device_count()
    if index >= count:
        raise KvtuiError(f"--device {name} was asked for, but torch sees {count} CUDA devices. Use --device cpu.")
    if importlib.util.find_spec("triton") is None:  # torch brings it on Linux only
        raise KvtuiError("The CUDA kernels need Triton, which is not installed. Install it, or use --device cpu.")
    cards.require_supported(torch.device("cuda", index))
    return backend_for(torch.device("cuda", index))
