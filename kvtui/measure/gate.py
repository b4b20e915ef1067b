"""How much of tailM each KV head should use, from its errors on real answers that it was not fitted on."""

from typing import NamedTuple

from torch import Tensor

STRENGTHS = [step / 8 for step in range(9)]


class Gate(NamedTuple):
    strength: list[float]  # each [kv_heads]
    error_before: list[float]
    error_after: list[float]


def choose_strengths(errors: Tensor, kv_heads: int) -> Gate:
    """From errors [STRENGTHS, heads, tokens]: the strength with the least squared error, and the weakest on a tie."""
    grouped = errors.reshape(len(STRENGTHS), kv_heads, -1)
    best = grouped.square().mean(-1).argmin(0)
    means = grouped.mean(-1)
    return Gate(
        [STRENGTHS[index] for index in best.tolist()], means[0].tolist(), means.gather(0, best[None])[0].tolist()
    )
