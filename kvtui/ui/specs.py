"""The little that the screens need to know of retriever specs."""

from kvtui.messages import RetrieverChoice, Settings, Status

TAIL = "+tailm"


def without_tail(spec: str) -> str:
    return spec.replace(TAIL, "")


def with_tail(spec: str) -> str:
    """The default stands in for a retriever that does not select, as that has no tail to correct."""
    if TAIL in spec:
        return spec
    return Settings().retriever if spec.split("+")[0] in ("full", "stream", "window") else spec + TAIL


def stream_serves_full(status: Status | None) -> bool:
    return status is not None and status.paging is not None and status.settings.retriever == "full"


def next_that_runs(spec: str, choices: list[RetrieverChoice]) -> str:
    specs = [choice.spec for choice in choices]
    after = specs.index(spec) + 1 if spec in specs else 0
    return next((choice.spec for choice in choices[after:] + choices[:after] if not choice.obstacle), spec)
