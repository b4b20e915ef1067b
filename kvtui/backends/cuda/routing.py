"""An MoE layer's router for a decode pass. cuBLAS and torch's reductions would round by the number of tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvtui.backends.cuda.overlap import await_inputs, early

_ROWS = 2


@triton.jit
def _router_logits(
    weight: tl.tensor, bias: tl.tensor, x: tl.tensor, out: tl.tensor, COUNT: tl.constexpr, WIDTH: tl.constexpr,
    PADDED: tl.constexpr, ROWS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    token, row, column = tl.program_id(1), tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, PADDED)[None, :]
    tile = tl.load(weight + row[:, None] * WIDTH + column, (row < COUNT)[:, None] & (column < WIDTH), 0.0)
    await_inputs(EARLY)
    sums = tl.sum(tile * tl.load(x + token * WIDTH + column, column < WIDTH, 0.0), 1)
    if bias is not None:
        sums += tl.load(bias + row, row < COUNT)
    tl.store(out + token * COUNT + row, sums, row < COUNT)


@triton.jit
def _choose_experts(
    logits: tl.tensor, chosen: tl.tensor, shares: tl.tensor, STRIDE: tl.constexpr, EXPERTS: tl.constexpr,
    PADDED: tl.constexpr, K: tl.constexpr, PADDED_K: tl.constexpr, AMONG_CHOSEN: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    token, expert, rank = tl.program_id(0), tl.arange(0, PADDED), tl.arange(0, PADDED_K)
    await_inputs(EARLY)
    scores = tl.load(logits + token * STRIDE + expert, expert < EXPERTS, float("-inf"))
    bits = scores.to(tl.int32, bitcast=True)  # a warp finds the largest integer in one instruction
    keys = tl.where(expert < EXPERTS, bits ^ ((bits >> 31) & 0x7FFFFFFF), -0x7FFFFFFF)
    best, places = tl.zeros([PADDED_K], tl.int32), tl.zeros([PADDED_K], tl.int32)
    for at in tl.static_range(K):
        key = tl.max(keys, 0)
        place = tl.minimum(tl.min(tl.where(keys == key, expert, PADDED), 0), EXPERTS - 1)
        best, places = tl.where(rank == at, key, best), tl.where(rank == at, place, places)
        keys = tl.where(expert == place, -0x7FFFFFFF, keys)
    top = tl.where(rank < K, (best ^ ((best >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True), float("-inf"))
    peak = tl.max(top, 0)
    odds = tl.exp(top - peak)
    total = tl.sum(odds, 0) if AMONG_CHOSEN else tl.sum(tl.exp(scores - peak), 0)
    tl.store(chosen + token * K + rank, places, rank < K)
    tl.store(shares + token * K + rank, odds / total, rank < K)


def route(
    x: Tensor, weight: Tensor, bias: Tensor | None, experts: int, k: int, among_chosen: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """x [tokens, width] -> logits [tokens, rows], then the shares and the numbers [tokens, k] of the best experts.

    The first rows of `weight` are the experts'. The softmax is over all of those, or `among_chosen`.
    """
    (tokens, width), rows, padded = x.shape, len(weight), triton.next_power_of_2
    logits, shares, chosen = (
        x.new_empty(tokens, rows),
        x.new_empty(tokens, k),
        x.new_empty(tokens, k, dtype=torch.int64),
    )
    _router_logits[triton.cdiv(rows, _ROWS), tokens](
        weight, bias, x.contiguous(), logits, rows, width, padded(width), _ROWS, **early(x)
    )
    _choose_experts[(tokens,)](
        logits, chosen, shares, rows, experts, padded(experts), k, padded(k), among_chosen, num_warps=1, **early(x)
    )
    return logits, shares, chosen
