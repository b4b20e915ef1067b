"""A few tokens times weights of any format, on the matrix units.

The weights are the left operand, rounded to float16. An input is two columns of the right one: its rounding to float16,
and what that left. Each span of 128 inputs is first scaled by a power of two, so any size keeps about 22 bits. Eight
columns serve four tokens, so a card with slow matrix units multiplies no more than it must.

A program takes a tile or two. Its warps take the spans in turn, and their sums are added in the warps' order. The
number of warps depends on the matrix alone, so a token's result is the same to the bit whatever is multiplied with it.
"""

# Triton keeps values in tuples that grow as it unrolls a loop, which mypy cannot follow.
# mypy: disable-error-code="assignment, has-type, misc, var-annotated"

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad
from triton.language.extra.cuda import gdc_wait

from kvtui.backends import cards
from kvtui.backends.cuda import ptx, unpack
from kvtui.backends.cuda.overlap import await_inputs, early
from kvtui.backends.cuda.weight_forms import FLOAT32, SPAN, Form, Weights, operands
from kvtui.backends.weight_quant import TILE, Gating

FEW_TOKENS = 16  # that share one reading of the weights
_SHARED_WORDS = 48 * 1024 // 4  # the most for a program
_MULTIPROCESSORS, _WARPS_TO_FILL = 132, 132 * 20  # of a large card


class _Plan(NamedTuple):
    """How the work is divided, as the kernel's constant."""

    card: int  # as `ptx` takes it
    warps: int  # that share a tile's columns
    teams: int  # of so many warps in a program, each with tiles of its own
    tiles: int  # for each team
    tokens: int  # for each program: 1, 4, 8 or 16
    depth: int  # spans that are copied ahead
    stage_words: int  # the slots of one span, for all of a team's tiles
    warp_words: int  # of shared memory
    grid_words: int  # of shared memory, after the warps' own
    loads_ahead: bool  # the split inputs of the next span, which takes 17 registers for each four tokens
    unroll: int  # a single tile gives a turn too little work beside its addresses


class _Gating(NamedTuple):
    slope: float
    limit: float
    shift: float
    cubic: float
    is_cut: bool


@triton.jit
def _load_span(
    x: tl.tensor, span: tl.tensor, lane: tl.tensor, WIDTH: tl.constexpr, TILED: tl.constexpr, CARD: tl.constexpr
) -> tl.tensor:
    """Four of a span's inputs for each thread, in the order in which `unpack` deals out the octets."""
    column = span * SPAN + (lane // 2 % 4 * 32 + lane // 8 * 8 + lane % 2 * 4 if TILED else lane * 4)
    return ptx.load(x.to(tl.pointer_type(tl.int32)) + column, column < WIDTH, 4, False, CARD)


@triton.jit
def _split(words: tl.tensor, CARD: tl.constexpr) -> tl.tensor:
    """A warp's inputs, scaled to below 2^15: two pairs of their rounding, two of the rest, and the inverse scale."""
    sizes = ()
    for at in tl.static_range(4):
        sizes += (tl.abs(words[at].to(tl.float32, bitcast=True)),)
    largest = tl.maximum(tl.maximum(sizes[0], sizes[1]), tl.maximum(sizes[2], sizes[3])).to(tl.int32, bitcast=True)
    by_warp = tl.reshape(largest, (largest.shape[0] // 32, 32))
    largest = tl.reshape(tl.broadcast_to(tl.max(by_warp, 1, keep_dims=True), by_warp.shape), largest.shape)
    exponent, high, low = tl.maximum(largest & 0x7F800000, 15 << 23) - (14 << 23), (), ()
    scale = ((254 << 23) - exponent).to(tl.float32, bitcast=True)
    for at in tl.static_range(2):
        a, b = words[at].to(tl.float32, bitcast=True) * scale, words[at + 2].to(tl.float32, bitcast=True) * scale
        high += (ptx.pair(a, b, CARD),)
        rounded = ptx.unpair(high[at])
        low += (ptx.pair(a - rounded[0], b - rounded[1], CARD),)
    return high, low, exponent.to(tl.float32, bitcast=True)


@triton.jit
def _split_inputs(
    x: tl.tensor, halves: tl.tensor, factors: tl.tensor, WIDTH: tl.constexpr, TILED: tl.constexpr, WARPS: tl.constexpr,
    CARD: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """halves [tokens, spans, 4 octets, the rounding and the rest, 16 words] and factors [tokens, spans]."""
    SPANS: tl.constexpr = (WIDTH + SPAN - 1) // SPAN
    thread, token = tl.arange(0, 32 * WARPS), tl.program_id(1)
    lane, span = thread % 32, tl.program_id(0) * WARPS + thread // 32
    await_inputs(EARLY)
    high, low, factor = _split(_load_span(x + token * WIDTH, span, lane, WIDTH, TILED, CARD), CARD)
    halves += (token * SPANS + span) * SPAN + lane // 8 * 32 + lane % 8 * 2
    for at in tl.static_range(2):
        tl.store(halves + at, high[at], mask=span < SPANS)
        tl.store(halves + 16 + at, low[at], mask=span < SPANS)
    tl.store(factors + token * SPANS + span, factor, mask=(span < SPANS) & (lane == 0))


@triton.jit
def _columns_from_memory(
    halves: tl.tensor, factors: tl.tensor, inputs: tl.tensor, span: tl.tensor, lane: tl.tensor, SPANS: tl.constexpr,
    CARD: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """For each four `inputs`, a thread's four octets of the right operand, and the factor of its sums."""
    out, span = (), tl.minimum(span, SPANS - 1)
    for four in tl.static_range(len(inputs) // 4):
        words, octets = halves + _one_of(inputs, 4 * four, lane // 8) * (SPANS * SPAN) + lane % 8 * 4, ()
        for octet in tl.static_range(4):
            octets += (ptx.load(words + span * SPAN + octet * 32, lane >= 0, 4, False, CARD),)
        out += ((octets, tl.load(factors + _one_of(inputs, 4 * four, lane % 4) * SPANS + span)),)
    return out


@triton.jit
def _one_of(values: tl.tensor, FIRST: tl.constexpr, which: tl.tensor) -> tl.tensor:
    """values[FIRST + which], of up to four."""
    out = tl.broadcast_to(values[FIRST], which.shape)
    for at in tl.static_range(1, min(4, len(values))):
        out = tl.where(which == at, values[FIRST + at], out)
    return out


@triton.jit
def _columns_from_inputs(room: tl.tensor, loaded: tl.tensor, lane: tl.tensor, CARD: tl.constexpr) -> tl.tensor:
    """The same for one token, which the warp splits itself and passes through shared memory. That saves a kernel."""
    high, low, factor = _split(loaded, CARD)
    at, octets = lane // 8 * 32 + lane % 8 * 2, ()
    ptx.write(room, at, high, CARD)
    ptx.write(room, at + 16, low, CARD)
    ptx.await_warp(CARD)
    for octet in tl.static_range(4):
        octets += (ptx.read(room, lane % 8 * 4 + octet * 32, 4, CARD),)
    return ((octets, factor),)


@triton.jit
def _add_span(
    totals: tl.tensor, grid: tl.tensor, fetched: tl.tensor, columns: tl.tensor, FORM: tl.constexpr, CARD: tl.constexpr
) -> tl.tensor:
    """`totals` has two rows' sums for each four tokens. Float32 weights go in twice, as the inputs do."""
    scales = unpack.scaling(fetched, FORM, CARD) if FORM.bits <= 8 else ()
    late = unpack.late_scales(fetched) if FORM.scales_late else ()
    for rest in tl.static_range(1 + (FORM.kind == FLOAT32)):
        zero, sums = tl.full(totals[0][0].shape, 0, tl.float32), ()
        for _ in tl.static_range(len(columns)):
            sums += ((zero, zero, zero, zero),)
        for octet in tl.static_range(4):
            a = unpack.octet(grid, fetched, scales, 0, octet, rest, FORM, CARD)
            b, added = unpack.octet(grid, fetched, scales, 1, octet, rest, FORM, CARD), ()
            for four in tl.static_range(len(columns)):
                right = columns[four][0][octet]
                first = ptx.mma((a[0], a[1]), (b[0], b[1]), (right[0], right[1]), sums[four], CARD)
                added += (ptx.mma((a[2], a[3]), (b[2], b[3]), (right[2], right[3]), first, CARD),)
            sums = added
        added = ()
        for four in tl.static_range(len(columns)):
            own, factor = sums[four], columns[four][1] * 2.0**-11 if rest else columns[four][1]
            upper, lower = own[0] + own[1], own[2] + own[3]
            if FORM.scales_late:
                upper, lower = upper * late[0], lower * late[1]
            added += ((tl.fma(upper, factor, totals[four][0]), tl.fma(lower, factor, totals[four][1])),)
        totals = added
    return totals


@triton.jit
def _request_tiles(
    room: tl.tensor, slots: tl.tensor, matrix: tl.tensor, tile: tl.tensor, span: tl.tensor, end: tl.tensor,
    lane: tl.tensor, WIDTH: tl.constexpr, FORM: tl.constexpr, TILES: tl.constexpr, CARD: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    out = ()
    for at in tl.static_range(TILES):
        inside = (tile + at) * 16 < end
        if FORM.bits > 8:
            out += (unpack.fetch_floats(matrix, tile + at, span, inside, end, lane, WIDTH, FORM, CARD),)
        else:
            unpack.request(room, slots + at * FORM.slot_words, matrix, tile + at, span, inside, lane, WIDTH, FORM, CARD)
            out += ((lane,),)
    return out


@triton.jit
def _request(
    room: tl.tensor, stage: tl.tensor, matrix: tl.tensor, gate: tl.tensor, tile: tl.tensor, span: tl.tensor,
    end: tl.tensor, lane: tl.tensor, WIDTH: tl.constexpr, FORM: tl.constexpr, GATE_FORM: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Start to read a span of each of the warp's tiles, and then of the gate's. Floats are returned, in registers."""
    out = _request_tiles(room, stage, matrix, tile, span, end, lane, WIDTH, FORM, PLAN.tiles, PLAN.card)
    if gate is not None:
        stage += PLAN.tiles * FORM.slot_words
        out += _request_tiles(room, stage, gate, tile, span, end, lane, WIDTH, GATE_FORM, PLAN.tiles, PLAN.card)
    ptx.close_copies(PLAN.card)
    return out


@triton.jit
def _add_tiles(
    totals: tl.tensor, room: tl.tensor, slots: tl.tensor, floats: tl.tensor, grid: tl.tensor, columns: tl.tensor,
    lane: tl.tensor, FIRST: tl.constexpr, FORM: tl.constexpr, PLAN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One matrix's tiles, which are those from FIRST on."""
    TILES: tl.constexpr = PLAN.tiles
    out = ()
    for at in tl.static_range(TILES):
        if FORM.bits > 8:
            fetched = (floats[FIRST + at],)
        else:
            fetched = unpack.take(room, slots + at * FORM.slot_words, lane, FORM, PLAN.card)
        out += (_add_span(totals[FIRST + at], grid, fetched, columns, FORM, PLAN.card),)
    return out


@triton.jit
def _sharers(chosen: tl.tensor, count: tl.tensor, PICKS: tl.constexpr, TOKENS: tl.constexpr) -> tl.tensor:
    """The picks of one expert are served TOKENS at a time, by the program of the first.

    Gives the expert, whether this program is such a one, and its picks. `count` stands for none.
    """
    own = tl.program_id(1)
    expert, picks, leads = tl.load(chosen + own, volatile=True), (own,), own >= 0
    if TOKENS > 1:
        index = tl.arange(0, PICKS)
        is_same = tl.load(chosen + index, mask=index < count, other=-1, volatile=True) == expert
        leads = tl.sum((is_same & (index < own)).to(tl.int32)) % TOKENS == 0
        for at in tl.static_range(TOKENS - 1):
            picks += (tl.min(tl.where(is_same & (index > picks[at]), index, count)),)
    return expert, leads, picks


@triton.jit
def _total(
    room: tl.tensor, first: tl.tensor, bias: tl.tensor, row: tl.tensor, rows: tl.tensor, HAS_BIAS: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Two rows' products, from the sums that a team's warps have left in shared memory."""
    WARPS: tl.constexpr = PLAN.warps
    upper, lower = tl.full(row.shape, 0, tl.float32), tl.full(row.shape, 0, tl.float32)
    for warp in tl.static_range(WARPS):
        words = ptx.read(room, first + warp * PLAN.warp_words, 2, PLAN.card)
        upper += words[0].to(tl.float32, bitcast=True)
        lower += words[1].to(tl.float32, bitcast=True)
    if HAS_BIAS:
        upper += tl.load(bias + row, mask=row < rows, other=0.0)
        lower += tl.load(bias + row + 1, mask=row + 1 < rows, other=0.0)
    return upper, lower


@triton.jit
def _gated(value: tl.tensor, opening: tl.tensor, GATING: tl.constexpr) -> tl.tensor:
    if GATING.is_cut:
        opening = tl.minimum(opening, GATING.limit)
        value = tl.minimum(tl.maximum(value, -GATING.limit), GATING.limit)
    slope = GATING.slope + GATING.cubic * opening * opening if GATING.cubic != 0 else GATING.slope
    return opening * tl.sigmoid(opening * slope) * (value + GATING.shift)


@triton.jit(do_not_specialize=["count", "rows"])
def _multiply_tiles(
    matrix: tl.tensor, gate: tl.tensor, x: tl.tensor, factors: tl.tensor, chosen: tl.tensor, out: tl.tensor,
    stand_in: tl.tensor, count: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, FORM: tl.constexpr,
    GATE_FORM: tl.constexpr, GATING: tl.constexpr, USES: tl.constexpr, PICKS: tl.constexpr, PLAN: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """out [count, rows]. Output i is of input i // USES; with `chosen`, through the `rows` of expert chosen[i].

    With `factors`, x is the `halves` of `_split_inputs`.
    """
    SPANS: tl.constexpr = (WIDTH + SPAN - 1) // SPAN
    TURNS: tl.constexpr = (SPANS + PLAN.warps - 1) // PLAN.warps
    TOKENS: tl.constexpr = PLAN.tokens
    FOURS: tl.constexpr = (TOKENS + 3) // 4
    STRIPS: tl.constexpr = PLAN.tiles * (1 + (gate is not None))
    DEPTH: tl.constexpr = PLAN.depth
    STAGE: tl.constexpr = PLAN.stage_words
    CARD: tl.constexpr = PLAN.card
    GRIDS: tl.constexpr = PLAN.warps * PLAN.teams * PLAN.warp_words
    WARPS: tl.constexpr = PLAN.warps
    PIECES: tl.constexpr = PLAN.tiles * FOURS
    thread = tl.arange(0, 32 * PLAN.warps * PLAN.teams)
    lane, warp, team = thread % 32, thread // 32 % PLAN.warps, thread // (32 * PLAN.warps)
    own_tile, first_row, leads, outputs = (tl.program_id(0) * PLAN.teams + team) * PLAN.tiles, 0, True, ()
    if chosen is None:
        for at in tl.static_range(TOKENS):
            outputs += (tl.program_id(1) * TOKENS + at,)
    else:
        # Only the first of a layer's two products must wait for the router. The second starts after that wait.
        if EARLY and gate is not None:
            gdc_wait()
        expert, leads, outputs = _sharers(chosen, count, PICKS, TOKENS)
        first_row = expert * rows
    if leads:
        room = ptx.shared_memory(stand_in, thread, GRIDS + PLAN.grid_words, CARD)
        own, tile, end = thread // 32 * PLAN.warp_words, own_tile.to(tl.int64) + first_row // 16, first_row + rows
        grid = unpack.request_grid(room, matrix[4], thread, GRIDS, FORM, CARD)
        if gate is not None:
            if PLAN.grid_words == FORM.grid_words and GATE_FORM.grid_words:
                gate_grid = grid
            else:
                gate_grid = unpack.request_grid(room, gate[4], thread, GRIDS + FORM.grid_words, GATE_FORM, CARD)
        for ahead in tl.static_range(DEPTH):
            span = warp + ahead * WARPS
            floats = _request(
                room, own + ahead * STAGE, matrix, gate, tile, span, end, lane, WIDTH, FORM, GATE_FORM, PLAN
            )
        await_inputs(EARLY)
        zero, totals, sums, inputs = tl.full(thread.shape, 0, tl.float32), (), (), ()
        for _ in tl.static_range(FOURS):
            sums += ((zero, zero),)
        for _ in tl.static_range(STRIPS):
            totals += (sums,)
        for at in tl.static_range(TOKENS):
            inputs += (tl.minimum(outputs[at], count - 1) // USES,)
        if factors is None:
            loaded = _load_span(x + inputs[0] * WIDTH, warp, lane, WIDTH, FORM.is_tiled, CARD)
        elif PLAN.loads_ahead:
            loaded = _columns_from_memory(x, factors, inputs, warp, lane, SPANS, CARD)
        if PLAN.grid_words:
            ptx.await_copies(DEPTH - 1, CARD)
            tl.debug_barrier()
        stage = 0
        for turn in tl.range(TURNS, loop_unroll_factor=PLAN.unroll):
            span = warp + turn * WARPS
            if factors is None:
                columns = _columns_from_inputs(ptx.advanced(room, own + DEPTH * STAGE, CARD), loaded, lane, CARD)
                loaded = _load_span(x + inputs[0] * WIDTH, span + WARPS, lane, WIDTH, FORM.is_tiled, CARD)
            elif PLAN.loads_ahead:
                columns, loaded = loaded, _columns_from_memory(x, factors, inputs, span + WARPS, lane, SPANS, CARD)
            else:
                columns = _columns_from_memory(x, factors, inputs, span, lane, SPANS, CARD)
            ptx.await_copies(DEPTH - 1, CARD)
            ptx.await_warp(CARD)
            slots = ptx.advanced(room, stage, CARD)
            # The branch is always taken. Without it, the compiler would put off the loads above to save registers.
            if turn < rows * TURNS:
                added = _add_tiles(totals, slots, own, floats, grid, columns, lane, 0, FORM, PLAN)
                if gate is not None:
                    of_gate = own + PLAN.tiles * FORM.slot_words
                    added += _add_tiles(
                        totals, slots, of_gate, floats, gate_grid, columns, lane, PLAN.tiles, GATE_FORM, PLAN
                    )
                totals = added
            ptx.await_warp(CARD)
            floats = _request(
                slots, own, matrix, gate, tile, span + DEPTH * WARPS, end, lane, WIDTH, FORM, GATE_FORM, PLAN
            )
            stage = tl.where(stage == (DEPTH - 1) * STAGE, 0, stage + STAGE)
        ptx.await_copies(0, CARD)
        ptx.await_warp(CARD)
        for at in tl.static_range(STRIPS * FOURS):
            both = totals[at // FOURS][at % FOURS]
            words = both[0].to(tl.int32, bitcast=True), both[1].to(tl.int32, bitcast=True)
            ptx.write(room, own + lane * 2 + at * 64, words, CARD)
        tl.debug_barrier()
        for done in tl.static_range(0, PIECES, WARPS):  # a piece is a tile's sums for four tokens
            piece = tl.minimum(done + warp, PIECES - 1)
            first, token = team * (WARPS * PLAN.warp_words) + piece * 64 + lane * 2, piece % FOURS * 4 + lane % 4
            output = outputs[0] + token if chosen is None else _one_of(outputs, 0, token)
            is_output = (done + warp == piece) & (token < TOKENS) & (output < count)
            row = (own_tile + piece // FOURS) * 16 + lane // 4 * 2
            values = _total(room, first, matrix[3] + first_row, row, rows, FORM.has_bias, PLAN)
            if gate is not None:
                openings = _total(room, first + PIECES * 64, gate[3] + first_row, row, rows, GATE_FORM.has_bias, PLAN)
                values = _gated(values[0], openings[0], GATING), _gated(values[1], openings[1], GATING)
            for which in tl.static_range(2):
                tl.store(out + output * rows + row + which, values[which], mask=is_output & (row + which < rows))


@functools.cache
def _plan(card: cards.Card, forms: tuple[Form, ...], grids: int, tiles: int, spans: int, tokens: int) -> _Plan:
    """For a matrix, or one token's experts, of so many tiles in all. `grids` is their size in shared memory.

    There are as many warps as fill the card. That sets the order of the sums, so it must not depend on the tokens.
    """
    slots, room, is_wide = sum(form.slot_words for form in forms), _SHARED_WORDS - grids, any(f.bits > 8 for f in forms)

    def fits(warps: int, tiles: int, inputs: int) -> bool:
        return warps * (min(2, triton.cdiv(spans, warps)) * tiles * slots + inputs) <= room

    most = min(spans, _WARPS_TO_FILL // tiles, 16 if sum(form.bits for form in forms) <= 32 else 8)
    warps = next((n for n in (16, 8, 4) if (n <= most or n == 4 < spans) and fits(n, 1, SPAN.value)), 2)
    inputs = SPAN.value if tokens == 1 else 0
    # Two tiles share each load of the inputs, but few programs would leave some multiprocessors idle.
    is_tall = tiles >= 4 * _MULTIPROCESSORS
    own = 2 if len(forms) == 1 and not is_wide and is_tall and fits(warps, 2, inputs) else 1
    stage, depth, is_single = own * slots, 1, own * len(forms) == 1
    if not is_wide and card.capability >= 80:
        # More in flight would delay the inputs, and leave L1 less room.
        depth = max(1, min(4 if is_single else 2, triton.cdiv(spans, warps), (room // warps - inputs) // stage))
    words = max(depth * stage + inputs, own * len(forms) * triton.cdiv(tokens, 4) * 64)
    teams = 1 if card.is_real else min(32, triton.next_power_of_2(triton.cdiv(tiles, own)))  # it is quicker so
    loads_ahead, unroll = tokens == 4 and not is_wide, 2 if is_single and tokens <= 4 and not is_wide else 1
    capability = card.capability if card.is_real else 0
    return _Plan(capability, warps, teams, own, tokens, depth, stage, words, grids, loads_ahead, unroll)


def _registers(plan: _Plan, forms: tuple[Form, ...], programs: int) -> int | None:
    """The most with which all programs run at once, unless that is too few."""
    if any(form.bits > 8 for form in forms):
        return None
    at_once, is_single = triton.cdiv(programs, _MULTIPROCESSORS) * plan.warps, plan.tiles * len(forms) == 1
    least = (128 if is_single else 168) if plan.tokens > 8 else 80 if is_single else 96
    return min(max(512 // triton.cdiv(at_once, 4) // 8 * 8, least), 2048 // plan.warps, 168)


def _aligned(x: Tensor) -> Tensor:
    """The kernel reads rows in pieces of 8 numbers and 16 bytes."""
    if spare := -x.shape[1] % 8:
        return pad(x, (0, spare))
    return x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)


def _operands(weights: Weights, device: torch.device) -> tuple[tuple[Tensor, ...], Form]:
    weight, bias = weights
    return operands((_aligned(weight) if isinstance(weight, Tensor) else weight, bias), device)


def product(
    x: Tensor, weights: Weights, rows: int, gate: Weights | None = None, gating: Gating | None = None,
    chosen: Tensor | None = None, tokens: int | None = None,
) -> Tensor:  # fmt: skip
    """float32 x [inputs, width] -> [outputs, rows]; with a gate, `gating` of both products.

    With `chosen` [outputs], each output goes through its own expert, and equally many come from each input. The gated
    product comes first, and the next takes its result, with the number of `tokens` that chose.
    """
    card, x, tokens = cards.card_of(x.device), _aligned(x), tokens or len(x)
    matrix, form = _operands(weights, x.device)
    gate_matrix, gate_form = _operands(gate, x.device) if gate else (None, None)
    forms, grids = (form,), form.grid_words
    if gate_matrix and gate_form:
        assert gate_form.is_tiled == form.is_tiled  # they take the inputs in the same order
        forms, grids = (form, gate_form), grids + gate_form.grid_words * (gate_matrix[4] is not matrix[4])
    (inputs, width), count = x.shape, len(x) if chosen is None else len(chosen)
    spans, picks = triton.cdiv(width, SPAN.value), 0 if chosen is None else count // tokens
    at_once = 1 if tokens == 1 else min(max(4, triton.next_power_of_2(tokens)), 4 if picks else FEW_TOKENS)
    plan = _plan(card, forms, grids, triton.cdiv(rows, TILE) * max(picks, 1), spans, at_once)
    grid = triton.cdiv(rows, TILE * plan.tiles * plan.teams), count if picks else triton.cdiv(count, at_once)
    out, source, factors, stand_in = x.new_empty(count, rows), x, None, None
    if at_once > 1:
        source, factors = x.new_empty(inputs, spans, SPAN.value, dtype=torch.int32), x.new_empty(inputs, spans)
        _split_inputs[triton.cdiv(spans, 4), inputs](x, source, factors, width, form.is_tiled, 4, plan.card, **early(x))
    if not card.is_real:
        stand_in = x.new_empty(plan.warps * plan.teams * plan.warp_words + grids, dtype=torch.int32)
    _multiply_tiles[grid](
        matrix, gate_matrix, source, factors, chosen, out, stand_in, count, rows, width, form, gate_form,
        gating and _Gating(*gating, math.isfinite(gating.limit)), count // inputs,
        picks and triton.next_power_of_2(picks * max(tokens, FEW_TOKENS)), plan, num_warps=plan.warps, num_stages=1,
        maxnreg=_registers(plan, forms, math.prod(grid)), enable_fp_fusion=False, **early(x),
    )  # fmt: skip
    return out


@triton.jit
def _weighted_sum(
    each: tl.tensor, shares: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, PICKS: tl.constexpr, COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    token, column = tl.program_id(1), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.full([COLUMNS], 0, tl.float32)
    await_inputs(EARLY)
    for pick in tl.static_range(PICKS):
        values = tl.load(each + (token * PICKS + pick) * WIDTH + column, mask=column < WIDTH)
        total = tl.fma(values, tl.load(shares + token * PICKS + pick), total)
    tl.store(out + token * WIDTH + column, total, mask=column < WIDTH)


def weighted_sum(each: Tensor, shares: Tensor) -> Tensor:
    """each [tokens * picks, width] and shares [tokens, picks] -> [tokens, width], added in the order of the picks."""
    (tokens, picks), width = shares.shape, each.shape[1]
    out = each.new_empty(tokens, width)
    _weighted_sum[triton.cdiv(width, 256), tokens](each, shares, out, width, picks, 256, **early(each))
    return out
