"""The models to offer: a few suggestions, and those that are already on this machine."""

from contextlib import suppress

from kvtui.backends.backend import choose_backend
from kvtui.backends.cores import choose_threads
from kvtui.errors import UsageError
from kvtui.messages import DEFAULT_MODEL, Machine, ModelChoice
from kvtui.model.families import FAMILIES
from kvtui.model.loading.local import local_models
from kvtui.units import format_bytes

# Each has a name, a note, and gigabytes of 16-bit weights. They are ordered from the weakest to the best.
_SUGGESTED = [
    ("HuggingFaceTB/SmolLM2-360M-Instruct", "8K window", 0.7),
    (DEFAULT_MODEL, "32K window, quick on a CPU", 0.7),
    ("Qwen/Qwen3.5-0.8B", "256K window", 1.7),
    ("Qwen/Qwen3.5-4B", "256K window", 9.3),
    ("Qwen/Qwen3.5-9B", "256K window", 18.0),
]
_ROOM_FOR_CACHE = 4e9
_REPACKING = 1.1  # the ratio of a GGUF's loaded weights to its file size


def survey(device_name: str | None, threads: int | None = None) -> Machine:
    with suppress(UsageError):  # the estimate reports it
        choose_threads(threads)
    backend = choose_backend(device_name)
    room = backend.total_bytes() - min(_ROOM_FOR_CACHE, backend.total_bytes() / 4)
    fitting = [name for name, _, size in _SUGGESTED if size * 1e9 + _ROOM_FOR_CACHE <= backend.total_bytes()]
    # On a CPU it is time that limits the model, long before memory does.
    best = fitting[-1] if fitting and backend.has_own_memory else DEFAULT_MODEL
    architectures = {family.gguf.architecture for family in FAMILIES.values() if family.gguf}
    here = {
        model.name: model
        for model in sorted(local_models(), key=lambda model: model.size)
        if model.architecture in (architectures if model.is_gguf else FAMILIES)
    }
    suggested = [
        ModelChoice(
            name,
            f"{size:g} GB, {'on this machine, ' * (name in here)}{note}",
            name in fitting or name == best,
            name == best,
        )
        for name, note, size in _SUGGESTED
    ]
    own = [
        ModelChoice(
            name,
            f"{format_bytes(model.size)}, in {model.place}'s folder",
            model.size * (_REPACKING if model.is_gguf else 1) <= room,
            False,
        )
        for name, model in here.items()
        if all(name != choice.name for choice in suggested)
    ]
    choices = sorted([*own, *suggested], key=lambda choice: (not choice.recommended, choice.name not in here))
    return Machine(backend.describe(), choices)
