"""The server's figures, in Prometheus's format."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from starlette.responses import Response

from kvtui.server.protocol import Ending

_COUNTERS = {
    "prompt_tokens": "Tokens in prompts.",
    "cached_tokens": "Tokens in prompts that came from the prefix cache.",
    "generated_tokens": "Tokens in answers.",
    "drafted_tokens": "Tokens that were drafted.",
    "accepted_tokens": "Drafted tokens that were accepted.",
    "prefill_seconds": "Time spent on prefills.",
}


class Metrics:
    def __init__(self, running: Callable[[], int], waiting: Callable[[], int]) -> None:
        self._registry = registry = CollectorRegistry()
        Gauge("kvtui_requests_running", "Requests in the engine.", registry=registry).set_function(running)
        Gauge("kvtui_requests_waiting", "Requests in the queue.", registry=registry).set_function(waiting)
        self.outcomes = Counter("kvtui_requests", "Requests that have ended.", ["status"], registry=registry)
        self._counters = {name: Counter(f"kvtui_{name}", text, registry=registry) for name, text in _COUNTERS.items()}
        seconds, speeds = [0.01 * 4**power for power in range(9)], [2**power for power in range(11)]
        self._first_token = Histogram(
            "kvtui_first_token_seconds", "Time to the first token.", registry=registry, buckets=seconds
        )
        self._speed = Histogram("kvtui_tokens_per_second", "Each answer's speed.", registry=registry, buckets=speeds)

    def add(self, ending: Ending) -> None:
        report = ending.report
        amounts = {
            "prompt_tokens": ending.prompt_tokens,
            "cached_tokens": ending.cached_tokens,
            "generated_tokens": ending.new_tokens,
            "drafted_tokens": report["drafted_tokens"],
            "accepted_tokens": report["accepted_tokens"],
            "prefill_seconds": report["first_token_parts_s"].get("prefill", 0.0),
        }
        for name, amount in amounts.items():
            self._counters[name].inc(amount)
        self._first_token.observe(report["first_token_s"] or 0.0)
        if report["tokens_per_s"]:
            self._speed.observe(report["tokens_per_s"])

    def response(self) -> Response:
        return Response(generate_latest(self._registry), media_type="text/plain; version=0.0.4")
