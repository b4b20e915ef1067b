"""The little that the screens need to know of retriever specs."""

from kvtui.errors import UsageError
from kvtui.messages import TAILM_RETRIEVER, RetrieverChoice, Status
from kvtui.retrieval.registry import SERVER, parse_spec

TAILM, TAILQ = "+tailm", "+tailq"


def canonical(spec: str) -> str:
    """Raises `UsageError` for a spec that names nothing."""
    return str(parse_spec(spec))


def has_index(spec: str) -> bool:
    return parse_spec(spec).entry.index is not None


def is_remote(spec: str) -> bool:
    return parse_spec(spec).name == SERVER


def has_beam(spec: str) -> bool:
    try:
        return parse_spec(spec).has_beam
    except UsageError:  # a recording may name a retriever that this version lacks
        return False


def retrieves(spec: str) -> bool:
    """Whether this retriever attends to only n keys."""
    return spec.split("+")[0] not in ("full", "stream")


def without_tail(spec: str) -> str:
    return spec.replace(TAILM, "").replace(TAILQ, "")


def with_tailm(spec: str) -> str:
    """The spec with tailM as its tail. A retriever without a top-n search cannot have one, so `native` replaces it."""
    return TAILM_RETRIEVER if spec.split("+")[0] in ("full", "stream", "window") else without_tail(spec) + TAILM


def without_tailm(spec: str) -> str:
    """The spec without tailM. `native` gets `+tailq` instead, which needs no build."""
    return spec.replace(TAILM, TAILQ if spec.split("+")[0] == "native" else "")


def stream_serves_full(status: Status | None) -> bool:
    return status is not None and status.paging is not None and status.settings.retriever == "full"


def next_that_runs(spec: str, choices: list[RetrieverChoice]) -> str:
    specs = [choice.spec for choice in choices]
    after = specs.index(spec) + 1 if spec in specs else 0
    return next((choice.spec for choice in choices[after:] + choices[:after] if not choice.obstacle), spec)
