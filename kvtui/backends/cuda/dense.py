"""Exact attention in Triton, for what a library's kernel cannot do: float32 queries, a length on the device, packed
rows, and scores.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvtui.backends import cards
from kvtui.backends.cuda.overlap import await_inputs, early
from kvtui.backends.kv_quant import bits_of
from kvtui.backends.partial import Partial
from kvtui.backends.pass_table import PASS_TOKENS

EXACT_TOKENS = 64  # up to so many in a pass, nothing is rounded to 16 bits. A prefill's chunks are, for speed
_PROGRAMS = 256  # enough to fill a large card
_OVERLAPPED_STAGES = 3


@triton.jit
def load_rows(
    rows: tl.tensor, starts: tl.tensor, valid: tl.tensor, DIM: tl.constexpr, PADDED: tl.constexpr, BITS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The rows at element offsets `starts`, unpacked as `backends.packing` describes: [rows, PADDED]."""
    column = tl.arange(0, PADDED)
    if BITS == 0:
        tile = tl.load(rows + starts[:, None] + column, mask=valid[:, None] & (column < DIM), other=0.0)
    else:
        if BITS == 8:
            levels = tl.load(rows + starts[:, None] + column, mask=valid[:, None] & (column < DIM), other=0)
        else:
            byte = tl.arange(0, PADDED // 2)
            pairs = tl.load(rows + starts[:, None] + byte, mask=valid[:, None] & (byte < DIM // 2), other=0)
            levels = tl.interleave(pairs & 15, pairs >> 4).to(tl.int8) - 8
        block = tl.arange(0, PADDED // 32)
        halves = rows.to(tl.pointer_type(tl.float16)) + ((starts + DIM * BITS // 8) // 2)[:, None] + block
        steps = tl.load(halves, mask=valid[:, None] & (block < DIM // 32), other=0.0)
        blocks = tl.reshape(levels.to(tl.float16), (starts.shape[0], PADDED // 32, 32)) * steps[:, :, None]
        tile = tl.reshape(blocks, (starts.shape[0], PADDED))
    return tile


@triton.jit
def _product(wide: tl.tensor, narrow: tl.tensor) -> tl.tensor:
    """float32 times any type. The matrix unit takes 16 bits, so `wide` goes in as its rounding and what that left."""
    high = wide.to(narrow.dtype)
    product = tl.dot(high, narrow, input_precision="ieee")
    if narrow.dtype != tl.float32:
        product = tl.dot((wide - high.to(tl.float32)).to(narrow.dtype), narrow, product)
    return product


@triton.jit
def attend_tile(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, seen: tl.tensor, scale: tl.tensor, peak: tl.tensor, mass: tl.tensor,
    sums: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """One round of the online softmax. Gives the tile's scores, and the new peak, mass and sums."""
    scores = tl.where(seen[None, :], _product(q, tl.trans(k)) * scale, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    decay, weights = tl.exp(peak - new_peak), tl.exp(scores - new_peak[:, None])
    return scores, new_peak, mass * decay + tl.sum(weights, 1), sums * decay[:, None] + _product(weights, v)


@triton.jit(do_not_specialize=["length", "rows", "key_count"])
def _attend(
    query: tl.tensor, keys: tl.tensor, values: tl.tensor, length: tl.tensor, out: tl.tensor, lse: tl.tensor,
    kept: tl.tensor, kept_width: tl.tensor, scale: tl.tensor, rows: tl.tensor, key_count: tl.tensor,
    KEY_STRIDE: tl.constexpr, VALUE_STRIDE: tl.constexpr, KEY_BITS: tl.constexpr,
    VALUE_BITS: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    LENGTH_ON_DEVICE: tl.constexpr, KEEPS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    part, head = tl.program_id(1), tl.program_id(2).to(tl.int64)
    await_inputs(EARLY)
    count = tl.load(length).to(tl.int32) if LENGTH_ON_DEVICE else length
    share = tl.cdiv(tl.cdiv(count, tl.num_programs(1)), KEYS) * KEYS
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, PADDED)
    q = load_rows(query, (head * rows + row) * DIM, row < rows, DIM, PADDED, 0).to(tl.float32)
    peak, mass = tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS], tl.float32)
    sums = tl.zeros([ROWS, PADDED], tl.float32)
    for first in range(part * share, tl.minimum(count, (part + 1) * share), KEYS):
        key = first + tl.arange(0, KEYS)
        k = load_rows(keys, (head * key_count + key) * KEY_STRIDE, key < count, DIM, PADDED, KEY_BITS)
        v = load_rows(values, (head * key_count + key) * VALUE_STRIDE, key < count, DIM, PADDED, VALUE_BITS)
        scores, peak, mass, sums = attend_tile(q, k, v, key < count, scale, peak, mass, sums)
        if KEEPS:
            tl.store(kept + ((head * rows + row) * kept_width)[:, None] + key[None, :], scores, (row < rows)[:, None])
    slot = (head * rows + row) * tl.num_programs(1) + part
    mass = tl.maximum(mass, 1.0)  # 0 in a part with no keys, at least 1 otherwise
    tl.store(out + slot[:, None] * DIM + column, sums / mass[:, None], mask=(row < rows)[:, None] & (column < DIM))
    tl.store(lse + slot, peak + tl.log(mass), mask=row < rows)


@triton.jit
def _merge_parts(
    parts_out: tl.tensor, parts_lse: tl.tensor, out: tl.tensor, lse: tl.tensor, parts: tl.tensor, DIM: tl.constexpr,
    PARTS: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    row, part = tl.program_id(0).to(tl.int64), tl.arange(0, PARTS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    await_inputs(EARLY)
    each = tl.load(parts_lse + row * parts + part, mask=part < parts, other=float("-inf"))
    peak = tl.max(each, 0)
    weights = tl.exp(each - tl.maximum(peak, -1e30))
    mass = tl.maximum(tl.sum(weights, 0), 1.0)
    has_keys = (each != float("-inf"))[:, None]  # a part without them need not be written
    tile = tl.load(parts_out + (row * parts + part)[:, None] * DIM + column, mask=has_keys, other=0.0)
    tl.store(out + row * DIM + column, tl.sum(tile * weights[:, None], 0) / mass)
    tl.store(lse + row, peak + tl.log(mass))


def row_stride(rows: Tensor) -> int:
    """Twice the width where keys and values are paired. Heads always follow each other with no gap."""
    return rows.shape[2] if rows.is_contiguous() else rows.stride(1)


def new_parts(query: Tensor, parts: int) -> tuple[Tensor, Tensor]:
    heads, queries, dim = query.shape
    return (
        query.new_empty(heads, queries, parts, dim, dtype=torch.float32),
        query.new_empty(heads, queries, parts, dtype=torch.float32),
    )


def merge_parts(parts_out: Tensor, parts_lse: Tensor, columns: int = 16) -> Partial:
    heads, queries, parts, dim = parts_out.shape
    if parts == 1:
        return Partial(parts_out.squeeze(2), parts_lse.squeeze(2))
    out, lse = parts_out.new_empty(heads, queries, dim), parts_lse.new_empty(heads, queries)
    _merge_parts[heads * queries, dim // columns](
        parts_out, parts_lse, out, lse, parts, dim, triton.next_power_of_2(parts), columns, **early(out)
    )
    return Partial(out, lse)


def keys_at_once(keys: Tensor, dim: int, device: torch.device) -> int:
    if not cards.card_of(device).has_matrix_units:
        return 16
    return max(16, min(64, 2**14 // (triton.next_power_of_2(dim) * max(2, keys.element_size()))))


def rows_at_once(dim: int, device: torch.device) -> int:
    """Without matrix units a product's operands are float32, and 16 queries of 512 would not fit shared memory."""
    return 16 if dim <= 256 or cards.card_of(device).has_matrix_units else 4


def stages_for(keys: Tensor, dim: int, wanted: int) -> int:
    """A stage holds a tile of K and one of V. At 512 dimensions, 99 KiB of shared memory has room for fewer."""
    return wanted if dim <= 256 else min(wanted, 1 if keys.dtype == torch.float32 else 3)


def attend(
    query: Tensor, keys: Tensor, values: Tensor, scale: float, length: int | Tensor, kept: Tensor | None = None
) -> Partial:
    """kept [heads, queries, width] gets the scores. Its width is a multiple of 64, and at least `length`."""
    (heads, queries, dim), (kv_heads, key_count, _) = query.shape, keys.shape
    rows, padded = heads // kv_heads * queries, triton.next_power_of_2(dim)
    together = rows_at_once(dim, query.device)
    tiles = triton.cdiv(rows, together)
    reach = key_count if isinstance(length, Tensor) else length
    # In a decode pass the keys are split as for one query, so that a query's sums do not depend on the others.
    counted = triton.cdiv(heads // kv_heads, together) if queries <= PASS_TOKENS else tiles
    parts = max(1, min(_PROGRAMS // (counted * kv_heads), reach // 128))
    out, lse = new_parts(query, parts)
    has_matrix_units = cards.card_of(query.device).has_matrix_units
    # Over a long context it must load the next keys while it computes: a second buffer, from Ampere on.
    stages = _OVERLAPPED_STAGES if isinstance(length, int) and not bits_of(keys) and has_matrix_units else 2
    _attend[tiles, parts, kv_heads](
        query.contiguous(), keys, values, length, out, lse, kept, 0 if kept is None else kept.shape[2], scale, rows,
        key_count, row_stride(keys), row_stride(values), bits_of(keys), bits_of(values), dim, padded, together,
        keys_at_once(keys, dim, query.device), isinstance(length, Tensor), kept is not None,
        num_stages=stages_for(keys, dim, stages), **early(query),
    )  # fmt: skip
    return merge_parts(out, lse)
