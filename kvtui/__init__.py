"""Chat with a very long text through a KV cache on disk.

The public Python API is the names in `__all__`, as docs/api.md describes them. Every submodule is internal.
"""

from typing import TYPE_CHECKING, Any, NoReturn

from kvtui.errors import KvtuiError, UsageError

if TYPE_CHECKING:
    from collections.abc import Sequence

    from kvtui.api import Answer, Chat, Source, Token, evaluate, open_cache, retriever
    from kvtui.retrieval.custom import Layer

__all__ = ["Answer", "Chat", "KvtuiError", "Layer", "Source", "Token", "UsageError"]
__all__ += ["evaluate", "main", "open_cache", "retriever"]

# Imported on first use: every command imports this file, and the first window must not wait for torch.
_HOMES = {
    **dict.fromkeys(("Answer", "Chat", "Source", "Token", "evaluate", "open_cache"), "kvtui.api"),
    "retriever": "kvtui.api",
    "Layer": "kvtui.retrieval.custom",
}


def main(arguments: "Sequence[str] | None" = None) -> NoReturn:
    """The `kvtui` command, with the retrievers registered so far. It reads `sys.argv` by default, and then exits."""
    import sys

    from kvtui.cli import run

    if isinstance(arguments, str):
        raise UsageError('main takes a list of words, such as ["eval", "-r", "native"], and was given one string.')
    sys.exit(run(sys.argv[1:] if arguments is None else [str(word) for word in arguments]))


if not TYPE_CHECKING:  # a type checker would accept any misspelt name

    def __getattr__(name: str) -> Any:
        from importlib import import_module

        if name not in _HOMES:
            raise AttributeError(f"module 'kvtui' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return __all__
