"""The models to offer: a few suggestions, and those that are already on this machine."""

from contextlib import suppress
from typing import NamedTuple

from kvtui.backends.backend import HOST, Backend, choose_backend
from kvtui.backends.cores import choose_threads
from kvtui.errors import KvtuiError, UsageError
from kvtui.messages import DEFAULT_MODEL, Machine, ModelChoice
from kvtui.model.families import FAMILIES
from kvtui.model.loading.gguf.blocks import loaded_bytes
from kvtui.model.loading.gguf.header import read_files
from kvtui.model.loading.local import LocalModel, local_models
from kvtui.units import format_bytes

# The ratio of a GGUF's weights on a CPU to its file size: as a rule, and at most, which is for IQ1.
_REPACKING, _MOST_REPACKING = 1.1, 3


class _Suggestion(NamedTuple):
    name: str
    note: str
    gigabytes: float  # of its files
    in_experts: float = 0.0  # the share of them
    on_cpu: float = _REPACKING  # how many times larger a GGUF's weights are there


# From the weakest to the best.
_SUGGESTED = [
    _Suggestion("HuggingFaceTB/SmolLM2-360M-Instruct", "8K window", 0.7),
    _Suggestion(DEFAULT_MODEL, "32K window, quick on a CPU", 0.7),
    _Suggestion("Qwen/Qwen3.5-0.8B", "256K window", 1.7),
    _Suggestion("unsloth/Qwen3.5-4B-GGUF:Q4_K_M", "256K window", 2.7),
    _Suggestion("unsloth/Qwen3.5-9B-GGUF:Q4_K_M", "256K window", 5.7),
    _Suggestion("unsloth/Qwen3.6-35B-A3B-GGUF:UD-Q4_K_M", "256K window, MoE", 22, in_experts=0.9),
    _Suggestion("unsloth/Qwen3.8-27B-GGUF:UD-Q3_K_XL", "256K window", 13.1, on_cpu=1.35),
    _Suggestion("unsloth/Qwen3.8-27B-GGUF:UD-Q4_K_M", "256K window", 17),
]
# Before a model's header is read, these stand in for the memory plan.
_BESIDE_WEIGHTS, _FOR_ROWS = 1.5e9, 4e9  # in VRAM, for sketches and steps; and in RAM
_NEVER_MOVED = 0.12  # the share of the weights that stays in VRAM when all layers are streamed
_CACHED_SHARE = 0.25  # of the experts, below which an MoE model is not worth recommending


class _Room(NamedTuple):
    vram: float | None  # for weights. None on a CPU
    ram: float

    def loaded(self, size: float, is_gguf: bool, on_cpu: float = _REPACKING) -> float:
        """On a GPU a GGUF grows by about 3%, and as much of it stays in RAM: the input embeddings."""
        return size * (on_cpu if is_gguf and self.vram is None else 1)

    def holds(self, size: float) -> bool:
        return size <= (self.ram if self.vram is None else self.vram)

    def runs(self, size: float) -> bool:
        can_offload = self.vram is not None and _NEVER_MOVED * size <= self.vram and size - self.vram <= self.ram
        return self.holds(size) or can_offload

    def runs_fast(self, size: float, in_experts: float) -> bool:
        """Streamed layers make every token slow. Experts in RAM do not, while VRAM can cache enough of them."""
        if self.holds(size) or not in_experts:
            return self.holds(size)
        return self.holds(size * (1 - in_experts * (1 - _CACHED_SHARE))) and size * in_experts <= self.ram

    def note(self, size: float) -> str:
        return ", partly in RAM" * (self.runs(size) and not self.holds(size))


def _room(backend: Backend) -> _Room:
    ram = min(HOST.total_bytes(), HOST.free_bytes())
    return _Room(
        backend.free_bytes() - _BESIDE_WEIGHTS if backend.has_own_memory else None, ram - min(_FOR_ROWS, ram / 4)
    )


def _own_bytes(model: LocalModel, room: _Room) -> float:
    """A header takes a while to read, so a GGUF's types are counted only where they could decide whether it fits."""
    most = _MOST_REPACKING if room.vram is None else 1.2
    if model.is_gguf and room.holds(model.size) and not room.holds(most * model.size):
        with suppress(KvtuiError):  # choosing the model reports it
            tensors = read_files(list(model.paths)).tensors.values()
            return sum(loaded_bytes(each, compact=room.vram is not None) for each in tensors)
    return room.loaded(model.size, model.is_gguf)


def survey(device_name: str | None, threads: int | None = None, device_memory: int | None = None) -> Machine:
    with suppress(UsageError):  # the estimate reports it
        choose_threads(threads)
    backend = choose_backend(device_name)
    with suppress(UsageError):
        backend.limit(device_memory)
    room = _room(backend)
    sizes = {each.name: room.loaded(each.gigabytes * 1e9, "GGUF" in each.name, each.on_cpu) for each in _SUGGESTED}
    fast = [each.name for each in _SUGGESTED if room.runs_fast(sizes[each.name], each.in_experts)]
    # On a CPU it is time that limits the model, long before memory does.
    best = fast[-1] if fast and backend.has_own_memory else DEFAULT_MODEL
    architectures = {family.gguf.architecture for family in FAMILIES.values() if family.gguf}
    here = {
        model.name: model
        for model in sorted(local_models(), key=lambda model: model.size)
        if model.architecture in (architectures if model.is_gguf else FAMILIES)
    }
    suggested = [
        ModelChoice(
            name,
            f"{size:g} GB, {'on this machine, ' * (name in here)}{note}{room.note(sizes[name])}",
            room.runs(sizes[name]) or name == best,
            name == best,
        )
        for name, note, size, *_ in _SUGGESTED
    ]
    own = [
        ModelChoice(
            name,
            f"{format_bytes(model.size)}, in {model.place}'s folder{room.note(size)}",
            room.runs(size),
            False,
        )
        for name, model in here.items()
        for size in [_own_bytes(model, room)]
        if all(name != choice.name for choice in suggested)
    ]
    choices = sorted([*own, *suggested], key=lambda choice: (not choice.recommended, choice.name not in here))
    return Machine(backend.describe(), choices)
