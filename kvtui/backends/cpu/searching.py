"""The `native` retriever's search, as phases of a program: scan, select, score exactly and attend, and add a tail.

A *row* is one query of one head, and a *quad* is up to four rows of one KV head. A few KV heads go through all the
phases before the next begin, so that their scores stay in the cache of the core that made them. The order of a row's
sums depends on the context's length alone, so its result is the same beside any other rows and on any threads.
"""

import math
import threading
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from numba import carray
from torch import Tensor
from torch.nn.functional import pad

from kvtui.backends import memory
from kvtui.backends.cpu.attention import attend_rows, describe_rows, merge_partial, score_rows
from kvtui.backends.cpu.jit import inlined, kernel
from kvtui.backends.cpu.scan import BOUNDS, NOISES, NOTES, QUAD, SPAN, encode_query, scan_spans, sums_width, weigh_spans
from kvtui.backends.cpu.select import STRETCH, collect_above, collect_best, keep_best
from kvtui.backends.cpu.simd import (
    LANES,
    address,
    blend,
    dot,
    exp,
    fill,
    largest,
    load,
    maximum,
    splat,
    store,
    times_matrix,
    total,
)
from kvtui.backends.cpu.threads import Bytes, Floats, Ints, Longs, Phase, operands
from kvtui.backends.partial import Partial
from kvtui.backends.reference import Tail
from kvtui.backends.sketch import (
    CANDIDATES_PER_PICK,
    DOUBLINGS,
    FIRST_KEYS,
    LAST_KEYS,
    ROUNDING_NOISE,
    Rule,
    Sketch,
    code_energy,
)

_PART_SPANS, _MOST_PARTS = 4, 16  # a task of a pass has at least so many spans, and a KV head at most so many tasks
_MOST_TOKENS = 16  # that share one reading of the codes
_SCORES_BYTES = 2**20  # for each thread at once, unless one KV head takes more. With less, threads wait more often
_MOST_BYTES = 2**29  # of scores at once, unless one token's take more
_SPARE = FIRST_KEYS + LAST_KEYS + STRETCH + 44  # the ends, what collecting overruns by, and last vectors: whole lines
# More of a row's notes: how many candidates it has beside the ends, the least estimate that the rule reads, and how
# many keys pass the tolerance before each of its doublings.
_COUNTS, _CUTS, _PASSING = range(LANES, LANES + 3 * QUAD, QUAD)
assert _PASSING + DOUBLINGS * QUAD <= NOTES
_per_thread = threading.local()


class Interleaved(NamedTuple):
    """A sketch, laid out for `scan`, and padded to whole spans."""

    codes: Tensor
    scales: Tensor
    means: Tensor
    unmap: Tensor  # of keys, [kv_heads, dim, width]; of values, transposed


def _together(*parts: Tensor) -> Interleaved:
    """In one run of huge pages."""
    sizes = [part.nbytes + -part.nbytes % 64 for part in parts]
    rooms = memory.huge_empty([sum(sizes)], torch.uint8).split(sizes)
    placed = (room[: part.nbytes].view(part.dtype).view(part.shape) for room, part in zip(rooms, parts, strict=True))
    return Interleaved(*map(Tensor.copy_, placed, parts))


def prepare(keys: Sketch, with_ends: bool) -> tuple[Interleaved, bool]:
    """A line holds four bytes of sixteen keys. The ends and the padding get a scale of nan, so no scan picks them."""
    length = keys.codes.shape[1]
    words = pad(keys.codes, (0, 0, 0, -length % SPAN)).view(torch.int32).unflatten(1, (-1, LANES))
    scales = pad(keys.scales, (0, -length % SPAN)).clone()
    scales[:, :FIRST_KEYS] = scales[:, max(0, length - LAST_KEYS) :] = torch.nan
    return _together(words.mT, scales, keys.means, keys.unmap), with_ends


def prepare_tail(values: Sketch, in_ram: bool) -> Interleaved:
    """A line holds four bytes of sixteen columns, and a byte two keys that are half a span apart."""
    padding = -values.codes.shape[1] % SPAN
    low, high = pad(values.codes, (0, 0, 0, padding)).unflatten(1, (-1, 2, SPAN // 8, 4)).unbind(2)
    pairs = torch.cat([(low & 15) | (high << 4), (low >> 4) | (high & 0xF0)], -1)  # [kv_heads, spans, words, 4, width]
    codes = pairs.unflatten(-1, (-1, LANES)).permute(0, 1, 4, 2, 5, 3)
    return _together(codes, pad(values.scales, (0, padding)), values.means, values.unmap.mT)


class _Search(NamedTuple):
    query: Floats  # [heads, queries, dim]
    live: Floats  # [heads, queries]: the live tokens' lse, or None
    scale: float
    energy: float  # a rounded row's squared length, over its scale's square
    n: int
    log_tolerance: float  # tailq's rule
    least: int
    budget: int
    ends: int  # how many keys they are; 0 if they are the caller's
    group: int  # heads of a KV head
    queries: int
    first: int  # of the queries in hand
    tokens: int  # how many those are
    dim: int
    width: int
    length: int  # rows of K and V
    padded: int  # keys of a sketch
    blocks: int  # its means
    parts: int
    slots: int  # of a KV head: its rows in hand, in whole quads
    at_once: int  # KV heads
    most: int  # candidates of a row, beside the ends
    key_codes: Bytes
    key_scales: Floats
    key_means: Floats
    key_unmap: Floats
    value_codes: Bytes  # tailq's, or None
    value_scales: Floats
    value_means: Floats
    value_unmap: Floats
    tailm_mean: Floats  # or None
    tailm_covariance: Floats
    tailm_weights: Floats
    tailm_log_mass: Floats
    keys: Bytes
    key_kind: int
    key_bytes: int
    key_head_bytes: int
    values: Bytes
    value_kind: int
    value_bytes: int
    value_head_bytes: int
    out: Floats
    lse: Floats
    read: Floats
    error: Floats  # or None, like the next three
    rows_read: Ints
    picked: Longs
    picked_scores: Floats
    # The workspace, with a *slot* for each row in hand. A token's heads are neighbours there.
    scaled: Floats  # [slots, dim]
    mapped: Floats  # [slots, 2 * width]
    levels: Bytes  # [slots, width]
    notes: Floats  # [quads, NOTES]
    scores: Floats  # [slots, stride]
    maxima: Floats  # [slots, stride / 16]
    best: Floats  # [slots, 2, room]
    positions: Longs  # [slots, room]
    masses: Floats  # [KV heads, parts, their slots, 2, LANES]
    sums: Floats  # [KV heads, parts, their slots, sums_width]


@inlined
def _stride(padded: int) -> int:
    """From one row's scores to the next. Without the gap, rows would often compete for the same sets of the cache."""
    return padded + SPAN


@inlined
def _room(most: int) -> int:
    return 2 * (most + -most % LANES) + _SPARE


@inlined
def _notes(at: _Search, slot: int) -> Any:
    return at.notes + (slot // QUAD * NOTES + slot % QUAD)


@inlined
def _row(at: _Search, task: int) -> tuple[int, int, int, Any]:
    """Its KV head; its row, or -1 where its quad is short; its slot; and its notes."""
    kv, index = divmod(task, at.slots)
    (token, head), slot = divmod(index, at.group), kv % at.at_once * at.slots + index
    row = (kv * at.group + head) * at.queries + at.first + token
    return kv, row if token < at.tokens else -1, slot, _notes(at, slot)


@inlined
def _part(at: _Search, task: int) -> tuple[int, int, int, range]:
    """Its KV head, that head's first slot, its number and its spans."""
    (kv, part), spans = divmod(task, at.parts), at.padded // SPAN
    return kv, kv % at.at_once * at.slots, part, range(spans * part // at.parts, spans * (part + 1) // at.parts)


@inlined
def _of_part(at: _Search, slot: int, part: int) -> int:
    """Where a slot's results of one part are, in `masses` and `sums`."""
    return (slot // at.slots * at.parts + part) * at.slots + slot % at.slots


@inlined
def _scanned(at: _Search, slot: int) -> tuple[Any, Any]:
    return at.scores + slot * _stride(at.padded), at.maxima + slot * (_stride(at.padded) // SPAN * LANES)


@inlined
def _candidates(at: _Search, slot: int) -> tuple[Any, Any]:
    """Their scores and positions. The ends come first."""
    return at.best + 2 * slot * _room(at.most), at.positions + slot * _room(at.most)


@inlined
def _sums(at: _Search, slot: int, part: int) -> Any:
    return at.sums + _of_part(at, slot, part) * sums_width(at.dim, at.width)


@kernel
def _encode(given: int, task: int) -> None:
    at = operands(_Search, given)
    (kv, row, slot, notes), dim, width = _row(at, task), at.dim, at.width
    scaled, unmap = at.scaled + slot * dim, at.key_unmap + kv * dim * width
    for column in range(0, dim, LANES):
        store(scaled, column, load(at.query, row * dim + column) * splat(at.scale) if row >= 0 else splat(0))
    mapped = at.mapped + 2 * slot * width
    encode_query(scaled, unmap, dim, width, mapped, at.levels + slot * width, notes)
    notes[NOISES] = at.energy * dot(mapped, mapped, width)


@kernel
def _scan(given: int, task: int) -> None:
    at = operands(_Search, given)
    (kv, slot, part, spans), keys, dim, width = _part(at, task), at.padded, at.dim, at.width
    sketch = at.key_codes + kv * keys * (width // 2), at.key_scales + kv * keys, at.key_means + kv * at.blocks * dim
    queries, (scores, maxima) = (at.scaled + slot * dim, at.levels + slot * width, _notes(at, slot)), _scanned(at, slot)
    masses = at.masses + (2 * LANES * _of_part(at, slot, part) if address(at.masses) else 0)
    scan_spans(sketch, queries, (at.group * at.tokens, _stride(keys), dim, width), spans, scores, maxima, masses)


@kernel
def _score(given: int, kv: int, row: int, positions: Any, count: int, scores: Any) -> None:
    at = operands(_Search, given)
    if count:
        keys = at.keys + kv * at.key_head_bytes, at.key_kind, at.key_bytes
        score_rows(at.query + row * at.dim, at.scale, at.dim, keys, positions, count, scores)


@inlined
def _scanned_lse(at: _Search, slot: int) -> float:
    masses, step = at.masses + 2 * LANES * _of_part(at, slot, 0), 2 * LANES * at.slots
    peaks, sums = splat(-np.inf), splat(0)
    for part in range(at.parts):
        peaks = maximum(load(masses, part * step), peaks)
    peak = largest(peaks)
    for part in range(at.parts):
        sums = sums + load(masses, part * step + LANES) * exp(load(masses, part * step) - splat(peak))
    return peak + np.log(total(sums))


@inlined
def _lse(scores: Any, count: int) -> float:
    """`scores` has room for sixteen more."""
    peaks, sums = splat(-np.inf), splat(0)
    store(scores, count, peaks)
    for index in range(0, count, LANES):
        peaks = maximum(load(scores, index), peaks)
    peak = largest(peaks)
    for index in range(0, count, LANES):
        sums = sums + exp(load(scores, index) - splat(peak))
    return peak + np.log(total(sums))


@kernel
def _select(given: int, task: int) -> None:
    """Score the ends, and put the row's other candidates after them: by weight under tailq, and otherwise by rank."""
    at = operands(_Search, given)
    (kv, row, slot, notes), ends = _row(at, task), at.ends
    if row < 0:
        return
    (best, positions), (scores, maxima) = _candidates(at, slot), _scanned(at, slot)
    for index in range(ends):
        positions[index] = index if index < FIRST_KEYS else at.length - ends + index
    _score(given, kv, row, positions, ends, best)
    if not address(at.value_codes):
        notes[_COUNTS] = collect_best(scores, maxima, at.padded, best + ends, positions + ends, at.most)
        return
    notes[BOUNDS] = _scanned_lse(at, slot)
    whole = np.logaddexp(notes[BOUNDS], _lse(best, ends))
    notes[_CUTS] = (np.logaddexp(whole, at.live[row]) if address(at.live) else whole) + at.log_tolerance
    count = collect_above(scores, maxima, at.padded, notes[_CUTS], best + ends, positions + ends, at.most)
    notes[_COUNTS] = count
    for doubling in range(DOUBLINGS):
        cut, passing = notes[_CUTS] + np.float32(doubling * math.log(2)), 0
        for index in range(ends, ends + count):
            passing += best[index] >= cut
        notes[_PASSING + doubling * QUAD] = passing


@inlined
def _within_budget(at: _Search, slot: int, notes: Any) -> int:
    """Double the tolerance as `reference.chosen_by_weight` does. Gives how many candidates are left."""
    (best, positions), first, count = _candidates(at, slot), slot - slot % at.slots % at.group, int(notes[_COUNTS])
    doublings = 0
    for doubling in range(DOUBLINGS):
        wanted = 0
        for other in range(first, first + at.group):
            wanted += int(_notes(at, other)[_PASSING + doubling * QUAD])
        doublings += wanted > at.group * at.budget
    if not doublings:
        return count
    notes[_CUTS] += np.float32(doublings * math.log(2))
    kept = at.ends
    for index in range(at.ends, at.ends + count):
        positions[kept] = positions[index]
        kept += best[index] >= notes[_CUTS]
    return kept - at.ends


@kernel
def _gather(given: int, task: int) -> None:
    """Under tailq all candidates count, and leave the scanned scores. Otherwise only the picks count."""
    at = operands(_Search, given)
    (kv, row, slot, notes), dim, n, ends = _row(at, task), at.dim, at.n, at.ends
    if row < 0:
        return
    (best, positions), (scores, maxima), out = _candidates(at, slot), _scanned(at, slot), at.out + row * dim
    has_tailq, shift = address(at.value_codes) != 0, 0 if ends else FIRST_KEYS
    count = ends + (_within_budget(at, slot, notes) if has_tailq else int(notes[_COUNTS]))
    if count - ends < at.least:
        count = ends + collect_best(scores, maxima, at.padded, best + ends, positions + ends, at.least)
    spare, spares = count + LANES, 0  # the best estimates, for a row that reads fewer keys than it must pick
    if has_tailq and address(at.picked) and count - ends < n:
        spares = collect_best(scores, maxima, at.padded, best + spare, positions + spare, n)
    for index in range(ends, count):
        scores[positions[index]] = -np.inf
        positions[index] -= shift
    _score(given, kv, row, positions + ends, count - ends, best + ends)
    if not has_tailq:
        count = keep_best(carray(best, count), carray(positions, count), count, n)
    weights, lse = best + _room(at.most), np.float32(-np.inf if has_tailq else np.nan)
    for index in range(0, count, LANES):
        store(weights, index, load(best, index))
    if count:
        values = at.values + kv * at.value_head_bytes, at.value_kind, at.value_bytes
        lse = attend_rows(weights, values, positions, count, dim, out)
    else:  # without tailq, only a query that is not finite has no candidates
        fill(out, dim, 0 if has_tailq else np.nan)
    at.lse[row] = at.read[row] = lse
    if has_tailq:
        notes[BOUNDS] = max(lse, min(notes[BOUNDS], notes[_CUTS]))  # no estimate in the tail is far above either
    else:
        notes[_COUNTS] = count
    if address(at.rows_read):
        at.rows_read[row] = count
    if address(at.picked):
        for index in range(spare, spare + spares):
            position = positions[index]
            best[count], positions[count] = best[index], position - shift
            count += scores[position] > -np.inf
        count = keep_best(carray(best, count), carray(positions, count), count, n)
        for pick in range(n):
            at.picked[row * n + pick] = positions[pick] if pick < count else 0
            at.picked_scores[row * n + pick] = best[pick] if pick < count else np.nan


@kernel
def _weigh(given: int, task: int) -> None:
    at = operands(_Search, given)
    (kv, slot, part, spans), keys, dim, width = _part(at, task), at.padded, at.dim, at.width
    codes, means = at.value_codes + kv * keys * (width // 2), at.value_means + kv * at.blocks * dim
    sketch, sums = (codes, at.value_scales + kv * keys, means), _sums(at, slot, part)
    fill(sums, at.slots * sums_width(dim, width), 0)
    sizes = at.group * at.tokens, _stride(keys), dim, width
    weigh_spans(sketch, at.key_scales + kv * keys, _scanned(at, slot)[0], _notes(at, slot), sizes, spans, sums)


@kernel
def _add_tailq(given: int, task: int) -> None:
    at = operands(_Search, given)
    (kv, row, slot, notes), dim, width = _row(at, task), at.dim, at.width
    if row < 0:
        return
    sums, unmapped, out = _sums(at, slot, 0), at.mapped + 2 * slot * width, at.out + row * dim
    for part in range(1, at.parts):
        blend(sums, 1, _sums(at, slot, part), 1, sums_width(dim, width))
    times_matrix(sums, at.value_unmap + kv * width * dim, width, dim, unmapped)
    blend(unmapped, 1, sums + width, 1, dim)
    kept = np.exp(at.lse[row] - notes[BOUNDS])
    whole = kept + sums[width + dim]
    blend(out, kept / whole, unmapped, 1 / whole, dim)
    at.lse[row] = notes[BOUNDS] + np.log(whole)
    if address(at.error):
        at.error[row] = ROUNDING_NOISE * total(load(sums, width + dim + LANES)) / whole / whole


@inlined
def _log_normal_cdf(z: float) -> float:
    if z > -30:
        return math.log(0.5 * math.erfc(-z / math.sqrt(2)))
    return -z * z / 2 - math.log(-(z + 1 / z) * math.sqrt(2 * math.pi))  # erfc would underflow


@kernel
def _add_tailm(given: int, task: int) -> None:
    at = operands(_Search, given)
    (kv, row, slot, notes), dim, scale = _row(at, task), at.dim, np.float64(at.scale)
    if row < 0:
        return
    query, mapped, best = at.query + row * dim, at.mapped + 2 * slot * at.width, _candidates(at, slot)[0]
    weakest = np.float32(np.inf)
    for pick in range(int(notes[_COUNTS])):
        weakest = min(weakest, best[pick])
    times_matrix(query, at.tailm_covariance + kv * dim * dim, dim, dim, mapped)
    variance = max(scale * scale * dot(query, mapped, dim), 1e-12)
    centre, head = scale * dot(query, at.tailm_mean + kv * dim, dim), row // at.queries
    below = _log_normal_cdf((weakest - centre - variance) / math.sqrt(variance))
    weights = at.tailm_weights + head * (dim + 1) * dim
    times_matrix(query, weights, dim, dim, mapped)
    blend(mapped, 1 / max(math.sqrt(dot(query, query, dim)), 1e-12), weights + dim * dim, 1, dim)
    log_mass = at.tailm_log_mass[head] + centre + variance / 2 + below
    at.lse[row] = merge_partial(at.out + row * dim, np.float64(at.lse[row]), mapped, log_mass, dim)


def _workspace(slots: int, parts: int, padded: int, most: int, dim: int, width: int) -> list[Tensor]:
    """A thread keeps the largest that it has needed: fresh pages cost as much as a scan."""
    stride, room, sums = _stride.py_func(padded), _room.py_func(most), sums_width.py_func(dim, width)
    floats = dim, 2 * width, width // 4, NOTES // QUAD, stride, stride // SPAN * LANES, 2 * room, 2 * room
    sizes = [slots * each for each in (*floats, parts * 2 * LANES, parts * sums)]
    if len(getattr(_per_thread, "workspace", ())) < sum(sizes):
        _per_thread.workspace = memory.huge_empty([sum(sizes)], torch.float32)
    return list(_per_thread.workspace[: sum(sizes)].split(sizes))


def phases(
    into: Partial,
    query: Tensor,
    sketch: tuple[Interleaved, bool],
    keys: Tensor,
    values: Tensor,
    n: int,
    scale: float,
    tail: Tail | Interleaved | None,
    rule: Rule | None = None,
    live: Tensor | None = None,
) -> list[Phase]:
    """They fill `into`, which needs `read`, and may lack picks, the error and the count of rows.

    `live` [heads, queries] is the live tokens' lse, which is read when the phases run.
    """
    (scanned, with_ends), (heads, queries, dim), (kv_heads, length, _) = sketch, query.shape, keys.shape
    group, padded, width, n = heads // kv_heads, scanned.scales.shape[1], scanned.unmap.shape[2], min(n, length)
    ends, parts = min(length, FIRST_KEYS + LAST_KEYS) * with_ends, min(_MOST_PARTS, -(-padded // (SPAN * _PART_SPANS)))
    tailq, tailm = (tail if isinstance(tail, kind) else (None,) * 4 for kind in (Interleaved, Tail))
    tailm = tuple(part if part is None else part.contiguous() for part in tailm)  # type: ignore[assignment]
    most, ruled, last = CANDIDATES_PER_PICK * n, (0.0, 0, 0), [] if tail is None else [(_add_tailm, False)]
    if isinstance(tail, Interleaved):
        assert rule is not None
        most = max(2 * n, rule.least, min(padded, math.ceil(1 / rule.tolerance)))
        ruled, last = (math.log(rule.tolerance), rule.least, rule.budget), [(_weigh, True), (_add_tailq, False)]
    stages = [("scan", _encode, False), ("scan", _scan, True), ("select", _select, False), ("gather", _gather, False)]
    stages += [("tail", *stage) for stage in last]
    together, found = min(_MOST_TOKENS, max(1, _MOST_BYTES // (4 * group * padded))), []
    for first in range(0, queries, together):
        tokens = min(together, queries - first)
        slots = group * tokens + -(group * tokens) % QUAD
        in_cache, in_all = (max(1, limit // (4 * slots * padded)) for limit in (_SCORES_BYTES, _MOST_BYTES))
        at_once = min(kv_heads, numba.get_num_threads() * in_cache, in_all)
        at = _Search(  # type: ignore[call-arg]
            *(query, live, scale, width * code_energy(width), n, *ruled),
            *(ends, group, queries, first, tokens, dim, width, length, padded),
            *(scanned.means.shape[1], parts, slots, at_once, most, *scanned, *tailq, *tailm),  # type: ignore[arg-type]
            *(*describe_rows(keys), *describe_rows(values), into.out, into.lse, into.read, into.error, into.rows),
            *(into.picks or (None, None)),
            *_workspace(at_once * slots, parts, padded, most, dim, width),
        )
        at = at if isinstance(tail, Interleaved) else at._replace(masses=None)
        for kv in range(0, kv_heads, at_once):
            for name, task, by_part in stages:
                each = parts if by_part else slots
                found.append(Phase(name, task, at, range(kv * each, min(kv_heads, kv + at_once) * each)))
    return found
