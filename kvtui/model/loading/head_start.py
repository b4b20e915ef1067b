"""What another core can do for a CPU's model, while this one imports transformers."""

from contextlib import suppress

from kvtui.backends.backend import choose_backend
from kvtui.backends.cores import chosen_threads
from kvtui.backends.memory import HugePages
from kvtui.errors import KvtuiError
from kvtui.messages import Settings
from kvtui.model.loading import hub
from kvtui.model.loading.gguf.source import on_disk


def _file_bytes(name: str) -> int:
    if gguf := on_disk(name):
        return sum(path.stat().st_size for path in gguf.paths)
    folder = hub.local_folder(name)
    return sum(path.stat().st_size for path in hub.weight_files(folder)) if folder else 0


def compile_kernels(device: str | None, threads: int | None) -> None:
    """On a first run. Errors are ignored, because loading reports them."""
    with suppress(KvtuiError, OSError):
        if (threads or chosen_threads()) > 1 and not choose_backend(device).has_own_memory:
            from kvtui.backends.cpu import precompile

            precompile.start()


def fault_in_ram(settings: Settings) -> None:
    """Fault in pages early, as a VM can take 3 s for a gigabyte. Errors are ignored, because loading reports them."""
    with suppress(KvtuiError, OSError):
        if not settings.weights and not (backend := choose_backend(settings.device)).has_own_memory:
            HugePages.fault_in(min(_file_bytes(settings.model), backend.free_bytes() // 4))
