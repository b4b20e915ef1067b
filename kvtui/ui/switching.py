"""Switching retriever, with the index or tailM screen first if it needs a build."""

from collections.abc import Callable

from kvtui.messages import RetrieverChoice, Settings, Status
from kvtui.retrieval.registry import parse_spec
from kvtui.ui.link import Link
from kvtui.ui.shell import Shell
from kvtui.ui.specs import TAILM, canonical, has_index, is_remote, with_tailm, without_tail


def blind_spot(settings: Settings, context_tokens: int) -> str:
    """Return a warning if the retriever restored from the last run ignores most of the text."""
    spec, n = parse_spec(settings.retriever), settings.n_retrieved
    if spec.entry.exact or spec.tail or 2 * n >= context_tokens:
        return ""
    kept = "only the first and the last" if spec.name == "window" else "only the best"
    return (
        f"The retriever is {spec}, as you left it. It reads {kept} {n:,} of the text's {context_tokens:,} tokens and "
        f"ignores the rest, so answers may be wrong. Type /{Settings().retriever} for the default."
    )


class Switcher:
    def __init__(self, app: Shell, link: Link, status: Callable[[], Status]) -> None:
        """`status` raises `UsageError` while no cache is open."""
        self.app, self.link, self.status = app, link, status

    def use(self, spec: str) -> None:
        spec = canonical(spec)
        choice = self._choice(spec) or self._choice(without_tail(spec)) or self._choice(with_tailm(spec))
        # An unlisted spec may lack its index. If the index is there, the build ends at once.
        if choice.needs_index if choice else has_index(spec):
            self._build_index(spec)
        else:
            self.link.configure(retriever=spec)

    def remedy(self, spec: str) -> None:
        """Say why this retriever cannot run, and offer to fix the cause."""
        from kvtui.ui.screens.dialog import Offer

        choice = self._choice(spec)
        if choice and choice.needs_index:
            self._build_index(spec)
        elif choice and is_remote(spec) and self.link.wanted.url and not choice.needs_tail:
            offer = Offer(f"{spec}: {choice.obstacle}", choice.remedy, "Try again")
            self.app.push_screen(offer, lambda accepted: self.link.configure(retriever=spec) if accepted else None)
        elif choice:
            accept = "Open the tailM screen" if choice.needs_tail else ""
            offer = Offer(f"{spec}: {choice.obstacle}", choice.remedy or choice.obstacle, accept)
            self.app.push_screen(offer, lambda accepted: self._build_tail(spec) if accepted else None)

    def _choice(self, spec: str) -> RetrieverChoice | None:
        return next((choice for choice in self.status().choices if choice.spec == spec), None)

    def _build_index(self, spec: str) -> None:
        from kvtui.ui.screens.index import IndexScreen

        self.app.visit(IndexScreen(self.link, spec), lambda built: self._use_index(spec) if built else None)

    def _use_index(self, spec: str) -> None:
        tail = self.status().tail
        if TAILM in spec and not (tail and tail.gated):
            self._build_tail(spec)
        else:
            self.link.configure(retriever=spec)

    def _build_tail(self, spec: str) -> None:
        """A finished build adds the tail to the retriever that runs."""
        self.link.configure(retriever=without_tail(spec))
        self.app.action_perform("tailm")
