"""Tokens a second against the context's length, as text or as an image."""

from collections.abc import Sequence
from pathlib import Path

from kvtui.bench.timing import Timing
from kvtui.kv.faults import cannot_write

_HEIGHT, _MARKERS = 18, "ox+*#@%&"


def _series(results: Sequence[Timing]) -> dict[str, list[Timing]]:
    ordered = sorted(results, key=lambda each: each.context_tokens)
    names = dict.fromkeys(each.retriever for each in results)
    return {name: [each for each in ordered if each.retriever == name] for name in names}


def _lengths(results: Sequence[Timing]) -> tuple[list[int], list[str]]:
    lengths = sorted({each.context_tokens for each in results})
    return lengths, [f"{length:,}" for length in lengths]


def as_text(results: Sequence[Timing], width: int) -> str:
    """Draw the plot as text without colour, so that it can be pasted."""
    import plotext

    plotext.clear_figure()
    plotext.limit_size(False, False)
    plotext.plot_size(width, _HEIGHT)
    markers = {name: _MARKERS[index % len(_MARKERS)] for index, name in enumerate(_series(results))}
    for name, points in _series(results).items():
        lengths, rates = [each.context_tokens for each in points], [each.tokens_per_s for each in points]
        plotext.plot(lengths, rates, marker=markers[name])
    plotext.ylim(0, max(each.tokens_per_s for each in results))
    plotext.xticks(*_lengths(results))
    legend = "   ".join(f"{marker} {name}" for name, marker in markers.items())
    return f"Tokens/s by context tokens:   {legend}\n{plotext.uncolorize(plotext.build())}"


def save_image(results: Sequence[Timing], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7, 4), layout="constrained")
    axes, first = figure.subplots(), results[0]
    for name, points in _series(results).items():
        lengths, rates = [each.context_tokens for each in points], [each.tokens_per_s for each in points]
        spread = [(each.tokens_per_s - min(each.runs), max(each.runs) - each.tokens_per_s) for each in points]
        axes.errorbar(lengths, rates, list(zip(*spread, strict=True)), label=name, marker="o", capsize=3)
    axes.set(xscale="log", xlabel="context tokens", ylabel="tokens/s", ylim=(0, None))
    axes.set_xticks(*_lengths(results))
    axes.minorticks_off()
    axes.set_title(f"{first.model}{first.made_up}\n{first.hardware}", fontsize="medium", parse_math=False)
    axes.legend()
    try:
        with path.open("xb") as file:
            figure.savefig(file, format=path.suffix[1:].lower())
    except OSError as error:
        raise cannot_write(path, error, "Name another file with --plot.") from error
