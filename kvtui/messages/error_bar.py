"""An answer's error bar in words: how far its attention is estimated to be from exact."""

HIGH_ABOVE = 0.01  # over twice the highest that was measured near the default tolerance; see docs/fidelity.md
HIGH_ERROR = "Unusually high error."


def is_high(estimated_error: float | None) -> bool:
    return estimated_error is not None and estimated_error > HIGH_ABOVE


def error_phrase(estimated_error: float | None) -> str:
    """Empty where there is no estimate."""
    if estimated_error is None:
        return ""
    if estimated_error < 0.0001:
        return "under 0.01% from exact attention"
    return f"about {estimated_error:.{1 if estimated_error >= 0.001 else 2}%} from exact attention"
