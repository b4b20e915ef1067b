"""What a prefill will cost, and the indexes that it can go on to build."""

from msgspec.structs import asdict
from textual.containers import HorizontalGroup, VerticalGroup
from textual.content import Content
from textual.widgets import Label

from kvtui.corpus.text import by_reason, reread_notice, some_of
from kvtui.messages import INDEXES, Estimated, IndexOffer, OlderCache, Usage
from kvtui.ui.phrases import MUTED, lines, plain, usage_bar
from kvtui.ui.widgets.fields import Tick
from kvtui.units import counted, format_bytes, format_duration

COLUMN = 36
NAMED_CHANGES, NAMED_SKIPS = 6, 100
_PER_ROW = 2


def describe(estimate: Estimated) -> Content:
    """Warnings come first: on a small terminal the end may need scrolling to."""
    whole = estimate.saved_tokens >= estimate.context_tokens
    size = Content.styled(counted(estimate.context_tokens, "token"), "bold")
    size += f" from {counted(estimate.files, 'file')}" if estimate.files else ""
    if estimate.saved_tokens:
        size += Content.styled(f" · {'all' if whole else f'{estimate.saved_tokens:,}'} already prefilled", "$success")
    size += f" · {len(estimate.skipped):,} skipped, listed below" if estimate.skipped else ""
    places = [place("GPU", estimate.device), place("RAM", estimate.ram), place("disk", estimate.disk)]
    costs = [
        ("download", format_bytes(estimate.download_bytes) if estimate.download_bytes else "nothing"),
        ("prefill", "done" if whole else f"about {format_duration(estimate.prefill_s)}"),
        ("extras", f"about {format_duration(estimate.build_s)}" if estimate.build_s else "nothing"),
    ]
    table = [
        Content.assemble(left, " " * max(2, COLUMN + 4 - left.cell_length), (f"{name:<9}", MUTED), cost)
        for left, (name, cost) in zip(places, costs, strict=True)
    ]
    warnings = [plain(f"! {text}", "$text-warning") for text in (*estimate.warnings, estimate.left_out) if text]
    notes = [plain(note, MUTED) for note in estimate.notes]
    return lines(*warnings, *since_older(estimate.older), size, *table, *skipped(estimate.skipped), *notes)


def since_older(older: OlderCache | None) -> list[Content]:
    if older is None:
        return []
    by_kind = asdict(older.changes)
    sentences = [reread_notice(names) for names in [by_kind.pop("reread")] if names]
    changes = [f"{kind} {some_of(names, NAMED_CHANGES)}" for kind, names in by_kind.items() if names]
    sentences += [f"Since the last prefill: {'; '.join(changes)}."] if changes else []
    return [plain(f"! {sentence}", "$text-warning") for sentence in sentences]


def skipped(files: list[tuple[str, str]]) -> list[Content]:
    """List the skipped files by reason. The rarest reason comes first, as it is the least expected."""
    groups = sorted(by_reason(files).items(), key=lambda group: len(group[1]))
    return [plain(f"skipped, {why}: ", MUTED) + plain(some_of(names, NAMED_SKIPS)) for why, names in groups]


def place(name: str, usage: Usage | None) -> Content:
    label = Content.styled(f"{name:<7}", MUTED)
    if usage is None:
        return label + Content.styled("none: runs on the CPU", MUTED)
    return label + usage_bar(usage, 10) + f" {format_bytes(usage.used)} of {format_bytes(usage.available)}"


class IndexOffers(VerticalGroup):
    def __init__(self) -> None:
        self.ticks = {spec: Tick(spec, False, id=f"index-{number}") for number, spec in enumerate(INDEXES)}
        ticks = list(self.ticks.values())
        super().__init__(
            *(
                HorizontalGroup(
                    Label("" if start else "Extra indexes", classes="name"), *ticks[start : start + _PER_ROW]
                )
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
        """Show the indexes with their costs, or only their names if there is no estimate."""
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
