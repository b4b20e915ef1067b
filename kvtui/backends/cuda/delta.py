"""The gated delta rule of Qwen3.5's linear-attention layers, and the convolution before it. Both update in place.

In a decode pass, the states stop before a sequence's drafts, whose inputs go to its log. Its next pass first replays
those that were accepted, through the same instructions as any other token.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvtui.backends import cards, pass_table
from kvtui.backends.cuda.overlap import await_inputs, early
from kvtui.backends.cuda.slots import located

_TOKENS, _CHANNELS, _SPAN_CHANNELS = 8, 128, 64
_COLUMNS, _WARPS = 16, 2  # of one head's state, for each program
_STEP, _STEP_COLUMNS = 64, 32  # tokens that go through matrix products at once, and a program's share of the state
_FIELDS, _FIRST, _COUNT = map(tl.constexpr, (pass_table.SPAN_FIELDS, pass_table.FIRST, pass_table.TOKENS))
_DRAFTS, _REPLAYED = tl.constexpr(pass_table.DRAFTS), tl.constexpr(pass_table.REPLAYED)
_ROW, _PADDING = tl.constexpr(pass_table.ROW), tl.constexpr(pass_table.PADDING)


@triton.jit
def _inputs(
    x: tl.tensor, past: tl.tensor, token: tl.tensor, channel: tl.tensor, tokens: tl.tensor, WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[tokens, channels]. Tokens before the first come from `past`."""
    inside = channel < WIDTH
    given = tl.load(x + token.to(tl.int64) * WIDTH + channel, mask=inside & (token >= 0) & (token < tokens), other=0.0)
    earlier = tl.load(past + channel * TAPS + TAPS + token, mask=inside & (token < 0), other=0.0)
    return given.to(tl.float32) + earlier.to(tl.float32)


@triton.jit(do_not_specialize=["tokens"])
def _convolve(
    x: tl.tensor, weight: tl.tensor, past: tl.tensor, out: tl.tensor, tokens: tl.tensor, WIDTH: tl.constexpr,
    TAPS: tl.constexpr, TOKENS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS))[:, None]
    channel = (tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    sums = tl.zeros([TOKENS, CHANNELS], tl.float32)
    for tap in tl.static_range(TAPS):
        factor = tl.load(weight + channel * TAPS + tap, mask=channel < WIDTH, other=0.0).to(tl.float32)
        sums += factor * _inputs(x, past, token + tap + 1 - TAPS, channel, tokens, WIDTH, TAPS)
    tl.store(out + token.to(tl.int64) * WIDTH + channel, sums * tl.sigmoid(sums), (token < tokens) & (channel < WIDTH))
    if tl.program_id(0) == 0:  # the only program that reads `past`
        last = _inputs(x, past, token + tokens - TAPS, channel, tokens, WIDTH, TAPS)
        tl.debug_barrier()
        tl.store(past + channel * TAPS + token, last, mask=(token < TAPS) & (channel < WIDTH))


def convolve(x: Tensor, weight: Tensor, past: Tensor) -> Tensor:
    """silu of each channel's causal convolution. x is [tokens, channels]; weight and past hold up to 8 taps each."""
    (tokens, width), out = x.shape, x.new_empty(x.shape)
    _convolve[triton.cdiv(tokens, _TOKENS), triton.cdiv(width, _CHANNELS)](
        x.contiguous(), weight, past, out, tokens, width, past.shape[-1], _TOKENS, _CHANNELS
    )
    return out


@triton.jit
def _logged_or_given(
    given: tl.tensor, stride: tl.tensor, log: tl.tensor, row: tl.tensor, replayed: tl.tensor, rows: tl.tensor,
    inside: tl.tensor, LOGGED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A span's rows of inputs: first the replayed ones, then its own. All others are 0."""
    own = tl.load(given + (row - replayed) * stride, inside & (row >= replayed) & (row < rows), 0.0)
    return own + tl.load(log + row * LOGGED, inside & (row >= 0) & (row < replayed), 0.0)


@triton.jit(do_not_specialize=["layer", "x_stride", "decay_stride", "rate_stride"])
def _convolve_spans(
    x: tl.tensor, decays: tl.tensor, rates: tl.tensor, weight: tl.tensor, spans: tl.tensor, out: tl.tensor,
    layer: tl.tensor, x_stride: tl.tensor, decay_stride: tl.tensor, rate_stride: tl.tensor, WIDTH: tl.constexpr,
    HEADS: tl.constexpr, TAPS: tl.constexpr, TOKENS: tl.constexpr, CHANNELS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """A row of the log and of `out` has WIDTH channels, then the decays and the rates, which pass unchanged."""
    LOGGED: tl.constexpr = WIDTH + 2 * HEADS
    fields, channel = (
        spans + tl.program_id(1) * _FIELDS,
        (tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS))[None, :],
    )
    replayed, drafts = tl.load(fields + _REPLAYED).to(tl.int32), tl.load(fields + _DRAFTS).to(tl.int32)
    rows, first = replayed + tl.load(fields + _COUNT).to(tl.int32), tl.load(fields + _FIRST)
    if rows > 0:
        inside, is_mixed, lane = channel < LOGGED, channel < WIDTH, tl.arange(0, TOKENS)[:, None]
        past, log = located(out, fields, layer, 0) + channel * TAPS, located(out, fields, layer, 2) + channel
        given = tl.where(channel < WIDTH + HEADS, decays + (channel - WIDTH), rates + (channel - WIDTH - HEADS))
        stride = tl.where(is_mixed, x_stride, tl.where(channel < WIDTH + HEADS, decay_stride, rate_stride))
        given = tl.where(is_mixed, x + channel, given) + first * stride
        target, factors = out + tl.load(fields + _ROW) * LOGGED + channel, ()
        for tap in tl.static_range(TAPS):
            factors += (tl.load(weight + channel * TAPS + tap, is_mixed, 0.0).to(tl.float32),)  # type: ignore[assignment]
        await_inputs(EARLY)
        row = rows - drafts - TAPS + lane
        last = _logged_or_given(given, stride, log, row, replayed, rows, is_mixed & (lane < TAPS), LOGGED)
        last += tl.load(past + TAPS + row, is_mixed & (row < 0), 0.0)
        for start in range(0, rows, TOKENS):
            sums = tl.zeros([TOKENS, CHANNELS], tl.float32)
            for tap in tl.static_range(TAPS):
                at = start + lane + tap + 1 - TAPS
                inputs = _logged_or_given(given, stride, log, at, replayed, rows, inside, LOGGED)
                inputs += tl.load(past + TAPS + at, is_mixed & (at < 0), 0.0)
                sums = tl.fma(factors[tap], inputs, sums)
            found = tl.where(is_mixed, sums * tl.sigmoid(sums), inputs)
            tl.store(target + (start + lane) * LOGGED, found, inside & (start + lane < rows))
        tl.debug_barrier()
        tl.store(past + lane, last, is_mixed & (lane < TAPS))
        for start in range(0, drafts, TOKENS):
            is_draft = inside & (start + lane < drafts)
            draft = tl.load(given + (rows - replayed - drafts + start + lane) * stride, is_draft)
            tl.store(log + (start + lane) * LOGGED, draft, is_draft)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0) + tl.log(1 + tl.exp(-tl.abs(x)))


@triton.jit(do_not_specialize=["tokens", "layer"])
def _recur(
    mixed: tl.tensor, decays: tl.tensor, rates: tl.tensor, log_speed: tl.tensor, bias: tl.tensor, state: tl.tensor,
    spans: tl.tensor, out: tl.tensor, tokens: tl.tensor, layer: tl.tensor, STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    head, inner, column = tl.program_id(1), tl.arange(0, KEY_DIM), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    replayed, drafts, padding = 0, 0, 0
    if spans is not None:
        fields = spans + tl.program_id(2) * _FIELDS
        replayed, drafts = tl.load(fields + _REPLAYED).to(tl.int32), tl.load(fields + _DRAFTS).to(tl.int32)
        tokens, row = replayed + tl.load(fields + _COUNT).to(tl.int32), tl.load(fields + _ROW)
        mixed, decays, rates = mixed + row * STRIDE, decays + row * GATE_STRIDE, rates + row * GATE_STRIDE
        out += (tl.load(fields + _FIRST) - replayed) * HEADS * VALUE_DIM
        padding = tl.load(fields + _PADDING).to(tl.int32)
    if tokens > 0:
        speed, shift = tl.exp(tl.load(log_speed + head).to(tl.float32)), tl.load(bias + head).to(tl.float32)
        cells = state if spans is None else located(state, fields, layer, 1)
        cells += (head * KEY_DIM + inner[None, :]) * VALUE_DIM + column[:, None]
        memory = tl.load(cells).to(tl.float32)  # [COLUMNS, KEY_DIM]. An earlier pass wrote it, so it need not wait
        await_inputs(EARLY)
        queries = mixed + head // (HEADS // KEY_HEADS) * KEY_DIM + inner
        keys, values = queries + KEY_HEADS * KEY_DIM, mixed + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + column
        target, found = out + head * VALUE_DIM + column, tl.zeros([COLUMNS], tl.float32)
        coming = tl.load(queries), tl.load(keys), tl.load(values), tl.load(decays + head), tl.load(rates + head)
        for token in range(tokens):
            q, k, v = coming[0].to(tl.float32), coming[1].to(tl.float32), coming[2].to(tl.float32)
            decay, rate = coming[3].to(tl.float32) + shift, coming[4].to(tl.float32)
            ahead = tl.minimum(token + 1, tokens - 1)  # loaded now, so that the next round does not wait
            coming = (
                tl.load(queries + ahead * STRIDE), tl.load(keys + ahead * STRIDE), tl.load(values + ahead * STRIDE),
                tl.load(decays + head + ahead * GATE_STRIDE), tl.load(rates + head + ahead * GATE_STRIDE),
            )  # fmt: skip
            q *= tl.rsqrt((tl.sum(q * q, 0) + 1e-6) * KEY_DIM)
            k *= tl.rsqrt(tl.sum(k * k, 0) + 1e-6)
            memory *= tl.exp(-speed * _softplus(decay))
            memory += ((v - tl.sum(memory * k[None, :], 1)) * tl.sigmoid(rate))[:, None] * k[None, :]
            found = tl.sum(memory * q[None, :], 1)
            if token >= replayed:
                tl.store(target + token * HEADS * VALUE_DIM, found)
            if token == tokens - drafts - 1:
                tl.store(cells, memory)
        for token in range(tokens, tokens + padding):
            tl.store(target + token * HEADS * VALUE_DIM, found)


def recur(mixed: Tensor, decays: Tensor, rates: Tensor, log_speed: Tensor, bias: Tensor, state: Tensor) -> Tensor:
    """Gives [tokens, heads, value_dim]. state is [1, heads, key_dim, value_dim], and both dims are powers of two.

    Each row of mixed [tokens, width] holds queries, keys, then values. decays and rates are [tokens, heads], before
    their softplus and sigmoid.
    """
    (tokens, width), (heads, key_dim, value_dim) = mixed.shape, state.shape[1:]
    out, key_heads = mixed.new_empty(tokens, heads, value_dim), (width - heads * value_dim) // (2 * key_dim)
    _recur[value_dim // _COLUMNS, heads](
        mixed, decays.contiguous(), rates.contiguous(), log_speed, bias, state, None, out, tokens, 0, width, heads,
        heads, key_heads, key_dim, value_dim, _COLUMNS, False, num_warps=_WARPS, num_stages=1,
    )  # fmt: skip
    return out


def decode(
    x: Tensor,
    decays: Tensor,
    rates: Tensor,
    weight: Tensor,
    gates: tuple[Tensor, Tensor],
    dims: tuple[int, int],
    spans: Tensor,
    layer: int,
) -> Tensor:
    """`convolve` and `recur` for all the `spans` of a pass. The rows of the inputs may be strided.

    `gates` are `log_speed` and `bias`, and `dims` are a key's and a value's.
    """
    (tokens, width), heads, (key_dim, value_dim) = x.shape, decays.shape[1], dims
    logged, key_heads = width + 2 * heads, (width - heads * value_dim) // (2 * key_dim)
    rows, out = x.new_empty(tokens * pass_table.PASS_TOKENS, logged), x.new_empty(tokens, heads, value_dim)
    _convolve_spans[triton.cdiv(logged, _SPAN_CHANNELS), tokens](
        x, decays, rates, weight, spans, rows, layer, x.stride(0), decays.stride(0), rates.stride(0), width, heads,
        weight.shape[-1], _TOKENS, _SPAN_CHANNELS, num_stages=1, **early(x),
    )  # fmt: skip
    _recur[value_dim // _COLUMNS, heads, tokens](
        rows, rows[:, width:], rows[:, width + heads :], *gates, rows, spans, out, 0, layer, logged, logged, heads,
        key_heads, key_dim, value_dim, _COLUMNS, num_warps=_WARPS, num_stages=1, **early(x),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens"])
def _solve_steps(
    mixed: tl.tensor, decays: tl.tensor, rates: tl.tensor, log_speed: tl.tensor, bias: tl.tensor, rows: tl.tensor,
    squares: tl.tensor, faded: tl.tensor, tokens: tl.tensor, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """All of one head's step that does not depend on the state. Tokens past the end neither write nor fade."""
    head, lane, inner = tl.program_id(1), tl.arange(0, STEP), tl.arange(0, KEY_DIM)[None, :]
    width: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    token, step = tl.program_id(0).to(tl.int64) * STEP + lane, head.to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    inside, i, j = token < tokens, lane[:, None], lane[None, :]
    queries = mixed + token[:, None] * width + head // (HEADS // KEY_HEADS) * KEY_DIM + inner
    q, k = tl.load(queries, inside[:, None], 0.0), tl.load(queries + KEY_HEADS * KEY_DIM, inside[:, None], 0.0)
    q = (q * tl.rsqrt((tl.sum(q * q, 1) + 1e-6) * KEY_DIM)[:, None]).to(tl.float16)
    k = (k * tl.rsqrt(tl.sum(k * k, 1) + 1e-6)[:, None]).to(tl.float16)
    decay = tl.load(decays + token * HEADS + head, inside, 0.0) + tl.load(bias + head).to(tl.float32)
    fade = tl.cumsum(tl.where(inside, -tl.exp(tl.load(log_speed + head).to(tl.float32)) * _softplus(decay), 0.0), 0)
    rate = tl.where(inside, tl.sigmoid(tl.load(rates + token * HEADS + head, inside, 0.0)), 0.0)
    between = tl.where(i >= j, tl.exp(tl.minimum(fade[:, None] - fade[None, :], 0.0)), 0.0)
    overlap = (tl.dot(k, tl.trans(k)) * between * rate[:, None]).to(tl.float16)
    # The inverse of 1 + overlap's lower part, by blocks that double. A power series would overflow on equal keys.
    inverse = tl.where(i == j, 1.0, tl.where(((i ^ j) == 1) & (i > j), -overlap.to(tl.float32), 0.0))
    size = 2
    while size < STEP:
        known, corner = inverse.to(tl.float16), ((i ^ j) >= size) & ((i ^ j) < 2 * size) & (i > j)
        inverse -= tl.dot(tl.dot(known, tl.where(corner, overlap, 0.0).to(tl.float16)).to(tl.float16), known)
        size *= 2
    tl.store(rows + (2 * step * STEP + i) * KEY_DIM + inner, q)
    tl.store(rows + ((2 * step + 1) * STEP + i) * KEY_DIM + inner, k)
    tl.store(squares + (2 * step * STEP + i) * STEP + j, inverse * rate[None, :])
    tl.store(squares + ((2 * step + 1) * STEP + i) * STEP + j, tl.dot(q, tl.trans(k)) * between)
    tl.store(faded + step * STEP + lane, fade)


@triton.jit(do_not_specialize=["tokens"])
def _chain_steps(
    mixed: tl.tensor, rows: tl.tensor, squares: tl.tensor, faded: tl.tensor, state: tl.tensor, out: tl.tensor,
    tokens: tl.tensor, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    STEP: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    head, lane, inner = tl.program_id(1), tl.arange(0, STEP), tl.arange(0, KEY_DIM)
    width: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    column, steps = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.cdiv(tokens, STEP)
    cells, i = state + (head * KEY_DIM + inner[:, None]) * VALUE_DIM + column, lane[:, None]
    memory = tl.load(cells).to(tl.float32)  # [KEY_DIM, COLUMNS]
    for number in range(steps):
        step, token = head.to(tl.int64) * steps + number, (number * STEP + i).to(tl.int64)
        q = tl.load(rows + (2 * step * STEP + i) * KEY_DIM + inner[None, :])
        k = tl.load(rows + ((2 * step + 1) * STEP + i) * KEY_DIM + inner[None, :])
        solve = tl.load(squares + (2 * step * STEP + i) * STEP + lane[None, :])
        within = tl.load(squares + ((2 * step + 1) * STEP + i) * STEP + lane[None, :])
        v = tl.load(mixed + token * width + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + column, token < tokens, 0.0)
        fade, last = tl.load(faded + step * STEP + i), tl.load(faded + step * STEP + STEP - 1)
        known = memory.to(tl.float16)
        written = tl.dot(solve, (v - tl.exp(fade) * tl.dot(k, known)).to(tl.float16))
        found = tl.dot(within, written.to(tl.float16), tl.exp(fade) * tl.dot(q, known))
        tl.store(out + (token * HEADS + head) * VALUE_DIM + column, found, token < tokens)
        memory = tl.dot(tl.trans(k), (written * tl.exp(last - fade)).to(tl.float16), memory * tl.exp(last))
    tl.store(cells, memory)


def recur_in_steps(
    mixed: Tensor, decays: Tensor, rates: Tensor, log_speed: Tensor, bias: Tensor, state: Tensor
) -> Tensor:
    """`recur` for a prefill, 64 tokens at a time on the matrix units. Operands are rounded to float16; sums are not.

    What a step's tokens write depends on each other through a triangular system, which is solved for all steps at once.
    """
    (tokens, width), (heads, key_dim, value_dim) = mixed.shape, state.shape[1:]
    sizes = tokens, heads, (width - heads * value_dim) // (2 * key_dim), key_dim, value_dim, _STEP
    steps, columns, out = (
        triton.cdiv(tokens, _STEP),
        min(_STEP_COLUMNS, value_dim),
        mixed.new_empty(tokens, heads, value_dim),
    )
    rows, squares = (mixed.new_empty(heads, steps, 2, _STEP, last, dtype=torch.float16) for last in (key_dim, _STEP))
    solved = rows, squares, mixed.new_empty(heads, steps, _STEP)
    _solve_steps[steps, heads](mixed, decays.contiguous(), rates.contiguous(), log_speed, bias, *solved, *sizes)
    stages = 2 if cards.card_of(mixed.device).shared_bytes > 160 * 1024 else 1
    _chain_steps[value_dim // columns, heads](mixed, *solved, state, out, *sizes, columns, num_stages=stages)
    return out
