"""Up to 16 tokens times weights of any format, on the matrix units.

The weights are the left operand, rounded to float16. An input is two columns of the right one: its rounding to float16,
and what that left. Each span of 128 inputs is first scaled by a power of two, so any size keeps about 22 bits. Eight
columns serve four tokens, so a card with slow matrix units multiplies no more than it must.

A program takes a tile or two. Its warps take the spans in turn, and their sums are added in the warps' order. The
number of warps depends on the matrix alone, so a token's result is the same to the bit whatever is multiplied with it.
"""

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

FEW_TOKENS = 16
_SHARED_WORDS, _WARP_WORDS = 48 * 1024 // 4, 2560  # the most for a program, and for each of its warps
_MULTIPROCESSORS, _WARPS_TO_FILL = 132, 132 * 20  # of a large card


class _Plan(NamedTuple):
    """How the work is divided, as the kernel's constant."""

    card: int  # as `ptx` takes it
    warps: int  # that share a tile's columns
    teams: int  # of so many warps in a program, each with tiles of its own
    tiles: int  # for each team
    tokens: int  # for each program: 1, 2, or a multiple of 4
    depth: int  # spans that are copied ahead
    stage_words: int  # the slots of one span, for all of a team's tiles
    warp_words: int  # of shared memory
    is_split: bool  # whether a kernel of its own has split the inputs


class _Gating(NamedTuple):
    slope: float
    limit: float
    shift: float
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
    halves: tl.tensor, factors: tl.tensor, span: tl.tensor, count: tl.tensor, lane: tl.tensor, SPANS: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """For each four tokens, a thread's four octets of the right operand, and the factor of its sums."""
    out, span = (), tl.minimum(span, SPANS - 1)
    for four in tl.static_range((PLAN.tokens + 3) // 4):
        words, octets = halves + tl.minimum(4 * four + lane // 8, count - 1) * (SPANS * SPAN) + lane % 8 * 4, ()
        for octet in tl.static_range(4):
            octets += (ptx.load(words + span * SPAN + octet * 32, lane >= 0, 4, False, PLAN.card),)
        out += ((octets, tl.load(factors + tl.minimum(4 * four + lane % 4, count - 1) * SPANS + span)),)
    return out


@triton.jit
def _columns_from_inputs(
    room: tl.tensor, own: tl.tensor, loaded: tl.tensor, lane: tl.tensor, PLAN: tl.constexpr
) -> tl.tensor:
    """The same for up to four tokens, which the warp splits itself and passes through shared memory."""
    TOKENS: tl.constexpr = PLAN.tokens
    for token in tl.static_range(TOKENS):
        high, low, its_factor = _split(loaded[token], PLAN.card)
        at = own + lane // 8 * 32 + lane % 8 * 2 + token * SPAN
        ptx.write(room, at, high, PLAN.card)
        ptx.write(room, at + 16, low, PLAN.card)
        factor = its_factor if token == 0 else tl.where(lane % 4 == token, its_factor, factor)  # noqa: F821
    ptx.await_warp(PLAN.card)
    octets = ()
    for octet in tl.static_range(4):
        octets += (ptx.read(room, own + lane // 8 % TOKENS * SPAN + lane % 8 * 4 + octet * 32, 4, PLAN.card),)
    return ((octets, factor),)


@triton.jit
def _load_spans(
    x: tl.tensor,
    inputs: tl.tensor,
    span: tl.tensor,
    lane: tl.tensor,
    WIDTH: tl.constexpr,
    TILED: tl.constexpr,
    CARD: tl.constexpr,
) -> tl.tensor:
    out = ()
    for token in tl.static_range(len(inputs)):
        out += (_load_span(x + inputs[token] * WIDTH, span, lane, WIDTH, TILED, CARD),)
    return out


@triton.jit
def _add_span(
    totals: tl.tensor, grid: tl.tensor, fetched: tl.tensor, columns: tl.tensor, FORM: tl.constexpr, CARD: tl.constexpr
) -> tl.tensor:
    """`totals` has two rows' sums for each four tokens. Float32 weights go in twice, as the inputs do."""
    scales = unpack.scaling(fetched, FORM, CARD) if FORM.bits <= 8 else ()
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
            added += (
                (tl.fma(own[0] + own[1], factor, totals[four][0]), tl.fma(own[2] + own[3], factor, totals[four][1])),
            )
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
    expert, picks, leads = tl.load(chosen + own), (own,), own >= 0
    if TOKENS > 1:
        index = tl.arange(0, PICKS)
        is_same = tl.load(chosen + index, mask=index < count, other=-1) == expert
        leads = tl.sum((is_same & (index < own)).to(tl.int32)) % TOKENS == 0
        for at in tl.static_range(TOKENS - 1):
            picks += (tl.min(tl.where(is_same & (index > picks[at]), index, count)),)
    return expert, leads, picks


@triton.jit
def _across_warps(room: tl.tensor, first: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """Two rows' totals, from the sums that a team's warps have left in shared memory."""
    WARPS: tl.constexpr = PLAN.warps
    for warp in tl.static_range(WARPS):
        words = ptx.read(room, first + warp * PLAN.warp_words, 2, PLAN.card)
        a, b = words[0].to(tl.float32, bitcast=True), words[1].to(tl.float32, bitcast=True)
        out = (a, b) if warp == 0 else (out[0] + a, out[1] + b)  # noqa: F821
    return out


@triton.jit(do_not_specialize=["count", "rows"])
def _product(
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
    WARPS: tl.constexpr = PLAN.warps
    PIECES: tl.constexpr = PLAN.tiles * FOURS
    thread = tl.arange(0, 32 * PLAN.warps * PLAN.teams)
    lane, warp, team = thread % 32, thread // 32 % PLAN.warps, thread // (32 * PLAN.warps)
    own_tile, first_row, leads, outputs = (tl.program_id(0) * PLAN.teams + team) * PLAN.tiles, 0, True, ()
    if chosen is None:
        for token in tl.static_range(TOKENS):
            outputs += (tl.full([], token, tl.int32),)
    else:
        # Only the first of a layer's two products must wait for the router. The second starts after that wait.
        if EARLY and gate is not None:
            gdc_wait()
        expert, leads, outputs = _sharers(chosen, count, PICKS, TOKENS)
        first_row = expert * rows
    if leads:
        room = ptx.shared_memory(stand_in, thread, PLAN.warps * PLAN.teams * PLAN.warp_words, PLAN.card)
        own, tile, end = thread // 32 * PLAN.warp_words, own_tile.to(tl.int64) + first_row // 16, first_row + rows
        for ahead in tl.static_range(DEPTH):
            floats = _request(
                room, own + ahead * PLAN.stage_words, matrix, gate, tile, warp + ahead * PLAN.warps, end, lane, WIDTH,
                FORM, GATE_FORM, PLAN,
            )  # fmt: skip
        await_inputs(EARLY)
        zero, totals, sums, inputs = tl.full(thread.shape, 0, tl.float32), (), (), ()
        for _ in tl.static_range(FOURS):
            sums += ((zero, zero),)
        for _ in tl.static_range(STRIPS):
            totals += (sums,)
        if factors is None:
            for token in tl.static_range(TOKENS):
                inputs += (tl.minimum(outputs[token], count - 1) // USES,)
            loaded = _load_spans(x, inputs, warp, lane, WIDTH, FORM.is_tiled, PLAN.card)
        elif FOURS == 1:
            loaded = _columns_from_memory(x, factors, warp, count, lane, SPANS, PLAN)
        stage = 0
        for turn in range(TURNS):
            span = warp + turn * PLAN.warps
            if factors is None:
                columns = _columns_from_inputs(room, own + DEPTH * PLAN.stage_words, loaded, lane, PLAN)
                loaded = _load_spans(x, inputs, span + PLAN.warps, lane, WIDTH, FORM.is_tiled, PLAN.card)
            elif FOURS == 1:
                columns = loaded
                loaded = _columns_from_memory(x, factors, span + PLAN.warps, count, lane, SPANS, PLAN)
            else:
                columns = _columns_from_memory(x, factors, span, count, lane, SPANS, PLAN)
            ptx.await_copies(DEPTH - 1, PLAN.card)
            ptx.await_warp(PLAN.card)
            # The branch is always taken. Without it, the compiler would put off the loads above to save registers.
            if turn < rows * TURNS:
                added = _add_tiles(totals, room, own + stage, floats, matrix[4], columns, lane, 0, FORM, PLAN)
                if gate is not None:
                    slots = own + stage + PLAN.tiles * FORM.slot_words
                    added += _add_tiles(
                        totals, room, slots, floats, gate[4], columns, lane, PLAN.tiles, GATE_FORM, PLAN
                    )
                totals = added
            ptx.await_warp(PLAN.card)
            floats = _request(
                room,
                own + stage,
                matrix,
                gate,
                tile,
                span + DEPTH * PLAN.warps,
                end,
                lane,
                WIDTH,
                FORM,
                GATE_FORM,
                PLAN,
            )
            stage = tl.where(stage == (DEPTH - 1) * PLAN.stage_words, 0, stage + PLAN.stage_words)
        ptx.await_copies(0, PLAN.card)
        ptx.await_warp(PLAN.card)
        for at in tl.static_range(STRIPS * FOURS):
            both = totals[at // FOURS][at % FOURS]
            words = both[0].to(tl.int32, bitcast=True), both[1].to(tl.int32, bitcast=True)
            ptx.write(room, own + lane * 2 + at * 64, words, PLAN.card)
        tl.debug_barrier()
        for done in tl.static_range(0, PIECES, WARPS):
            piece = tl.minimum(done + warp, PLAN.tiles * FOURS - 1)
            first, output = team * (PLAN.warps * PLAN.warp_words) + piece * 64 + lane * 2, piece % FOURS * 4 + lane % 4
            is_output = (done + warp == piece) & (output < TOKENS)
            if chosen is not None:
                for token in tl.static_range(TOKENS):
                    output = tl.where(lane % 4 == token, outputs[token], output)
            products = _across_warps(room, first, PLAN)
            if gate is not None:
                openings = _across_warps(room, first + PLAN.tiles * FOURS * 64, PLAN)
            for which in tl.static_range(2):
                row, value = (own_tile + piece // FOURS) * 16 + lane // 4 * 2 + which, products[which]
                if FORM.has_bias:
                    value += tl.load(matrix[3] + first_row + row, mask=row < rows, other=0.0)
                if gate is not None:
                    opening = openings[which]
                    if GATE_FORM.has_bias:
                        opening += tl.load(gate[3] + first_row + row, mask=row < rows, other=0.0)
                    if GATING.is_cut:
                        opening = tl.minimum(opening, GATING.limit)
                        value = tl.minimum(tl.maximum(value, -GATING.limit), GATING.limit)
                    value = opening * tl.sigmoid(opening * GATING.slope) * (value + GATING.shift)
                tl.store(out + output * rows + row, value, mask=is_output & (output < count) & (row < rows))


def _warps(forms: list[Form], tiles: int, spans: int) -> int:
    """As many as fill the card for one token. This sets the order of the sums, so it must not depend on the tokens."""
    words = 2 * sum(form.slot_words for form in forms) + 4 * SPAN.value  # the least that a warp can work with
    most = min(spans, _WARPS_TO_FILL // tiles, _SHARED_WORDS // words, 16 if sum(f.bits for f in forms) <= 32 else 8)
    return next((warps for warps in (16, 8) if warps <= most), 4 if spans > 4 and 4 * words <= _SHARED_WORDS else 2)


@functools.cache
def _plan(card: cards.Card, forms: tuple[Form, ...], tiles: int, spans: int, picks: int, tokens: int) -> _Plan:
    """Each token picks so many matrices of `tiles`, or with 0 there is only one."""
    reads, slots = max(picks, 1), sum(form.slot_words for form in forms)
    warps, is_split = _warps(list(forms), tiles * reads, spans), not picks and tokens > 2
    inputs, is_wide = 0 if is_split else tokens * SPAN.value, any(form.bits > 8 for form in forms)
    # Two tiles share each load of the inputs, but few programs would leave some multiprocessors idle.
    is_tall = tiles * reads >= (2 if tokens > 4 else 4) * _MULTIPROCESSORS
    own = 2 if len(forms) == 1 and not is_wide and is_tall and warps * (4 * slots + inputs) <= _SHARED_WORDS else 1
    room = min(_SHARED_WORDS // warps, _WARP_WORDS) - inputs
    depth = 1 if is_wide or card.capability < 80 else max(1, min(4, triton.cdiv(spans, warps), room // (own * slots)))
    words = max(depth * own * slots + inputs, own * len(forms) * triton.cdiv(tokens, 4) * 64)
    teams = 1 if card.is_real else min(32, triton.next_power_of_2(triton.cdiv(tiles, own)))  # it is quicker so
    return _Plan(card.capability * card.is_real, warps, teams, own, tokens, depth, own * slots, words, is_split)


def _registers(plan: _Plan, forms: tuple[Form, ...], programs: int) -> int | None:
    """The most with which all programs run at once, unless that is too few."""
    if any(form.bits > 8 for form in forms):
        return None
    at_once = triton.cdiv(programs, _MULTIPROCESSORS) * plan.warps
    least = 128 if plan.tokens > 8 else 96 if plan.tiles * len(forms) > 1 else 80
    return min(max(512 // triton.cdiv(at_once, 4) // 8 * 8, least), 2048 // plan.warps, 168)


def _aligned(x: Tensor) -> Tensor:
    """The kernel reads rows in pieces of 8 numbers and 16 bytes."""
    if spare := -x.shape[1] % 8:
        return pad(x, (0, spare))
    return x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)


def product(
    x: Tensor, weights: Weights, rows: int, gate: Weights | None = None, gating: Gating | None = None,
    chosen: Tensor | None = None, tokens: int | None = None,
) -> Tensor:  # fmt: skip
    """float32 x [inputs, width] -> [outputs, rows]; with a gate, `gating` of both products.

    With `chosen` [outputs], each output goes through its own expert, and equally many come from each input. The gated
    product comes first, and the next takes its result, with the number of `tokens` that chose.
    """
    card, x, tokens = cards.card_of(x.device), _aligned(x), tokens or len(x)
    given = [
        (_aligned(each) if isinstance(each, Tensor) else each, bias) for each, bias in filter(None, (weights, gate))
    ]
    (matrix, form), (gate_matrix, gate_form) = (*(operands(each, x.device) for each in given), (None, None))[:2]
    assert tokens <= FEW_TOKENS and form is not None
    (inputs, width), count = x.shape, len(x) if chosen is None else len(chosen)
    spans, at_once = (
        triton.cdiv(width, SPAN.value),
        tokens if tokens <= 2 else 4 if chosen is not None else tokens + -tokens % 4,
    )
    forms, picks = (form, gate_form) if gate_form else (form,), 0 if chosen is None else count // tokens
    plan = _plan(card, forms, triton.cdiv(rows, TILE), spans, picks, at_once)
    grid = triton.cdiv(rows, TILE * plan.tiles * plan.teams), count if picks else 1
    out, factors, source = x.new_empty(count, rows), None, x
    if plan.is_split:
        source, factors = x.new_empty(inputs, spans, SPAN.value, dtype=torch.int32), x.new_empty(inputs, spans)
        _split_inputs[triton.cdiv(spans, 4), inputs](x, source, factors, width, form.is_tiled, 4, plan.card, **early(x))
    stand_in = None if card.is_real else x.new_empty(plan.warps * plan.teams * plan.warp_words, dtype=torch.int32)
    _product[grid](
        matrix, gate_matrix, source, factors, chosen, out, stand_in, count, rows, width, form, gate_form,
        gating and _Gating(*gating, math.isfinite(gating.limit)), count // inputs,
        picks and triton.next_power_of_2(picks * FEW_TOKENS), plan, num_warps=plan.warps, num_stages=1,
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
