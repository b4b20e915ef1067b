"""The indexes that a prefill can go on to build, each with its size and time."""

from textual.containers import HorizontalGroup, VerticalGroup
from textual.content import Content
from textual.widgets import Label

from kvtui.messages import INDEXES, IndexOffer
from kvtui.ui.widgets.fields import Tick
from kvtui.units import format_bytes, format_duration

_PER_ROW = 2


class IndexOffers(VerticalGroup):
    def __init__(self) -> None:
        self.ticks = {spec: Tick(spec, False, id=f"index-{number}") for number, spec in enumerate(INDEXES)}
        ticks = list(self.ticks.values())
        super().__init__(
            *(
                HorizontalGroup(Label("" if start else "Indexes", classes="name"), *ticks[start : start + _PER_ROW])
                for start in range(0, len(ticks), _PER_ROW)
            ),
            classes="row",
        )
        for tick in ticks:
            tick.styles.width = "1fr"

    @property
    def chosen(self) -> tuple[str, ...]:
        return tuple(spec for spec, tick in self.ticks.items() if tick.value and not tick.disabled)

    def show(self, offers: list[IndexOffer]) -> None:
        """With no offers, only their names."""
        known = {offer.spec: offer for offer in offers}
        for spec, tick in self.ticks.items():
            offer = known.get(spec)
            tick.disabled = offer is not None and (offer.built or bool(offer.obstacle))
            tick.label = Content(f"{spec} {_cost(offer)}" if offer else spec)


def _cost(offer: IndexOffer) -> str:
    if offer.built or offer.obstacle:
        return f"({offer.obstacle or 'built'})"
    time = f"{round(offer.seconds / 60):,} min" if offer.seconds >= 59 else format_duration(offer.seconds)
    return f"{format_bytes(offer.size)}, {time}"
