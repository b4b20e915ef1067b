"""A model's plain layers in Triton: norms, RoPE, gates and embeddings kept in RAM."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvtui.backends.cuda.overlap import await_inputs, early

_NORMED_AT_ONCE = 2048


@triton.jit(do_not_specialize=["rows"])
def _normalise(
    x: tl.tensor, gain: tl.tensor, gate: tl.tensor, residual: tl.tensor, shared: tl.tensor, opening: tl.tensor,
    out: tl.tensor, rows: tl.tensor, epsilon: tl.tensor, stride: tl.tensor, GATE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    row, column = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, PADDED)[None, :]
    inside = (row < rows) & (column < DIM)
    factors = tl.load(gain + column, mask=column < DIM, other=0.0)
    await_inputs(EARLY)
    tile = tl.load(x + row * stride + column, mask=inside, other=0.0).to(tl.float32)
    if shared is not None:
        share = tl.sigmoid(tl.load(opening + row * GATE_STRIDE, mask=row < rows, other=0.0))
        tile += share * tl.load(shared + row * DIM + column, mask=inside, other=0.0)
    if residual is not None:
        tile += tl.load(residual + row * DIM + column, mask=inside, other=0.0)
        tl.debug_barrier()
        tl.store(x + row * stride + column, tile, mask=inside)
    if gate is not None:
        gates = tl.load(gate + row // HEADS * GATE_STRIDE + row % HEADS * DIM + column, mask=inside, other=0.0)
        factors = factors * gates.to(tl.float32) * tl.sigmoid(gates.to(tl.float32))
    tile *= tl.rsqrt(tl.sum(tile * tile, 1) / DIM + epsilon)[:, None]
    tl.store(out + row * DIM + column, tile * factors, mask=inside)


def normalise(
    x: Tensor,
    gain: Tensor,
    epsilon: float,
    gate: Tensor | None = None,
    residual: Tensor | None = None,
    shared: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """RMS norm of x [..., dim]; with a gate [tokens, heads * dim], times silu(gate) too.

    A residual is first added to x, in place, and with it a `shared` expert's output times the sigmoid of its gate
    [tokens]. Only the gates may then be strided.
    """
    dim, padded = len(gain), triton.next_power_of_2(len(gain))
    rows, out = x.reshape(-1, dim), x.new_empty(x.shape)
    rows, at_once = rows if rows.stride(1) == 1 else rows.contiguous(), max(1, _NORMED_AT_ONCE // padded)
    gate_stride = gate.stride(0) if gate is not None else shared[1].stride(0) if shared else 0
    _normalise[(triton.cdiv(len(rows), at_once),)](
        rows, gain, gate, residual, *shared or (None, None), out, len(rows), epsilon, rows.stride(0), gate_stride,
        1 if gate is None else gate.shape[1] // dim, dim, padded, at_once, num_warps=8, **early(x),
    )  # fmt: skip
    return out


@triton.jit
def _phases(
    positions: tl.tensor, frequencies: tl.tensor, cos: tl.tensor, sin: tl.tensor, factor: tl.tensor,
    PAIRS: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    token, column = tl.program_id(0), tl.arange(0, PADDED)
    angle = tl.load(positions + token).to(tl.float32) * tl.load(frequencies + column % PAIRS)
    tl.store(cos + token * 2 * PAIRS + column, tl.cos(angle) * factor, column < 2 * PAIRS)
    tl.store(sin + token * 2 * PAIRS + column, tl.sin(angle) * factor, column < 2 * PAIRS)


def phases(positions: Tensor, frequencies: Tensor, factor: float) -> tuple[Tensor, Tensor]:
    """RoPE's cos and sin [1, tokens, 2 * pairs], times a factor, for positions [tokens]."""
    width = 2 * len(frequencies)
    cos, sin = (frequencies.new_empty(1, len(positions), width) for _ in range(2))
    _phases[(len(positions),)](
        positions.contiguous(), frequencies, cos, sin, factor, width // 2, triton.next_power_of_2(width), num_warps=1
    )
    return cos, sin


@triton.jit
def _turn_head(
    head: tl.tensor, gain: tl.tensor, cos: tl.tensor, sin: tl.tensor, out: tl.tensor, epsilon: tl.tensor,
    DIM: tl.constexpr, PADDED: tl.constexpr, TURNED: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, PADDED)
    inside, is_turned, is_first = column < DIM, column < TURNED, column < TURNED // 2
    partner = tl.where(is_first, column + TURNED // 2, column - TURNED // 2)
    x = tl.load(head + column, mask=inside, other=0.0)
    own = x * tl.load(gain + column, mask=inside, other=0.0) * tl.load(cos + column, mask=is_turned, other=1.0)
    other = tl.load(head + partner, mask=is_turned, other=0.0) * tl.load(gain + partner, mask=is_turned, other=0.0)
    other *= tl.load(sin + column, mask=is_turned, other=0.0)
    tl.store(
        out + column, (own + tl.where(is_first, -other, other)) * tl.rsqrt(tl.sum(x * x, 0) / DIM + epsilon), inside
    )


@triton.jit(do_not_specialize=["tokens"])
def _turn_heads(
    queries: tl.tensor, keys: tl.tensor, query_gain: tl.tensor, key_gain: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    out: tl.tensor, epsilon: tl.tensor, tokens: tl.tensor, query_stride: tl.tensor, key_stride: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr, TURNED: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    cos, sin, out = cos + token * TURNED, sin + token * TURNED, out + (head * tokens + token) * DIM
    await_inputs(EARLY)
    if head < HEADS:
        query = queries + token * query_stride + head * 2 * DIM
        _turn_head(query, query_gain, cos, sin, out, epsilon, DIM, PADDED, TURNED)
    else:
        key = keys + token * key_stride + (head - HEADS) * DIM
        _turn_head(key, key_gain, cos, sin, out, epsilon, DIM, PADDED, TURNED)


def turn_heads(
    queries: Tensor, keys: Tensor, gains: tuple[Tensor, Tensor], epsilon: float, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor]:
    """RMS norm, then RoPE on the first columns. Gives both as [heads, tokens, dim].

    queries are [tokens, heads * 2 * dim], each followed by its gate, and keys are [tokens, kv_heads * dim].
    """
    tokens, dim = len(keys), len(gains[0])
    heads, kv_heads = queries.shape[1] // (2 * dim), keys.shape[1] // dim
    out = keys.new_empty(heads + kv_heads, tokens, dim)
    _turn_heads[tokens, heads + kv_heads](
        queries, keys, *gains, cos.contiguous(), sin.contiguous(), out, epsilon, tokens, queries.stride(0),
        keys.stride(0), heads, dim, triton.next_power_of_2(dim), cos.shape[-1], num_warps=1, **early(keys),
    )  # fmt: skip
    return out[:heads], out[heads:]


@triton.jit(do_not_specialize=["tokens"])
def _gate_heads(
    attended: tl.tensor, queries: tl.tensor, out: tl.tensor, tokens: tl.tensor, stride: tl.tensor,
    DIM: tl.constexpr, PADDED: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    token, head, column = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), tl.arange(0, PADDED)
    at, inside = token * tl.num_programs(1) + head, column < DIM
    await_inputs(EARLY)
    gate = tl.sigmoid(tl.load(queries + token * stride + (2 * head + 1) * DIM + column, mask=inside, other=0.0))
    tl.store(out + at * DIM + column, tl.load(attended + (head * tokens + token) * DIM + column, inside) * gate, inside)


def gate_heads(attended: Tensor, queries: Tensor) -> Tensor:
    """[heads, tokens, dim] times the sigmoid of the gates among `turn_heads`' queries -> [tokens, heads * dim]."""
    heads, tokens, dim = attended.shape
    out = queries.new_empty(tokens, heads * dim)
    _gate_heads[tokens, heads](
        attended.contiguous(), queries, out, tokens, queries.stride(0), dim, triton.next_power_of_2(dim), num_warps=1,
        **early(out),
    )  # fmt: skip
    return out


@triton.jit
def _look_up(table: tl.tensor, ids: tl.tensor, out: tl.tensor, DIM: tl.constexpr, PADDED: tl.constexpr) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    row = tl.load(table + tl.load(ids + token).to(tl.int64) * DIM + column, mask=column < DIM)
    tl.store(out + token * DIM + column, row, mask=column < DIM)


def look_up(table: Tensor, ids: Tensor) -> Tensor:
    """float32 rows of a table in pinned RAM, for ids on the device."""
    dim = table.shape[1]
    out = torch.empty(*ids.shape, dim, device=ids.device)
    _look_up[(ids.numel(),)](table, ids.contiguous(), out, dim, triton.next_power_of_2(dim))
    return out
