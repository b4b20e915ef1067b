"""The `native` retriever's search, as phases of a program: scan, select, score exactly and attend, and add a tail.

A *row* is one query of one head, and a *quad* is up to four rows of one KV head. A few quads go through all the phases
before the next begin, so that their scores stay in the cache of the core that made them.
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
from kvtui.backends.cpu.gemv import QUAD
from kvtui.backends.cpu.jit import inlined, kernel
from kvtui.backends.cpu.scan import SPAN, encode_query, scan_spans, weigh_spans
from kvtui.backends.cpu.select import keep_best, threshold
from kvtui.backends.cpu.simd import (
    LANES,
    address,
    at_least,
    blend,
    count_bits,
    dot,
    fill,
    load,
    splat,
    store,
    times_matrix,
)
from kvtui.backends.cpu.threads import Bytes, Floats, Longs, Phase, operands
from kvtui.backends.partial import Partial
from kvtui.backends.reference import Tail
from kvtui.backends.sketch import CANDIDATES_PER_PICK, FIRST_KEYS, LAST_KEYS, Rule, Sketch

_PART_SPANS, _MOST_PARTS = 8, 16  # a task of a pass has at least so many spans, and a quad at most so many tasks
_SCORES_BYTES = 2**18  # for each thread at once, unless one quad takes more
_SPARE = FIRST_KEYS + LAST_KEYS + 28  # candidates beyond the keys, and room for a last vector: whole lines
_ZEROS, _UNITS, _BOUNDS, _COUNTS = range(0, LANES, QUAD)  # a quad's notes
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
    query: Floats  # [rows, dim]
    scale: float
    n: int
    with_ends: int
    group: int  # rows of a KV head
    queries: int  # rows of a head
    dim: int
    width: int
    length: int  # rows of K and V
    padded: int  # keys of a sketch
    blocks: int  # its means
    parts: int
    at_once: int  # quads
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
    picked: Longs  # or None
    picked_scores: Floats
    # The workspace, with a *slot* for each row of the quads in hand.
    scaled: Floats  # [slots, dim]
    mapped: Floats  # [slots, 2 * width]
    levels: Bytes  # [slots, width]
    notes: Floats  # [quads, LANES]
    scores: Floats  # [slots, padded]
    maxima: Floats  # [slots, padded / 8]
    best: Floats  # [slots, 2, padded + _SPARE]
    positions: Longs  # [slots, padded + _SPARE]
    sums: Floats  # [quads, parts, 4, width + dim + LANES]


@inlined
def _quad(at: _Search, quad: int) -> tuple[int, int, int, int]:
    """Its KV head, its first row, how many rows it has, and its first slot."""
    kv, first = divmod(quad * QUAD, at.group + -at.group % QUAD)
    return kv, kv * at.group + first, min(QUAD, at.group - first), quad % at.at_once * QUAD


@inlined
def _row(at: _Search, task: int) -> tuple[int, int, int, Any]:
    """Its KV head; its row, or -1 where its quad is short; its slot; and its notes."""
    (kv, first, count, slot), member = _quad(at, task // QUAD), task % QUAD
    return kv, first + member if member < count else -1, slot + member, at.notes + (slot * QUAD + member)


@inlined
def _spans(at: _Search, part: int) -> range:
    spans = at.padded // SPAN
    return range(spans * part // at.parts, spans * (part + 1) // at.parts)


@inlined
def _candidates(at: _Search, slot: int) -> tuple[Any, Any]:
    return at.best + 2 * slot * (at.padded + _SPARE), at.positions + slot * (at.padded + _SPARE)


@inlined
def _sums(at: _Search, slot: int, part: int) -> Any:
    return at.sums + ((slot // QUAD * at.parts + part) * QUAD + slot % QUAD) * (at.width + at.dim + LANES)


@kernel
def _encode(given: int, task: int) -> None:
    at = operands(_Search, given)
    (kv, row, slot, notes), dim, width = _row(at, task), at.dim, at.width
    scaled, unmap = at.scaled + slot * dim, at.key_unmap + kv * dim * width
    if row >= 0:
        for column in range(0, dim, LANES):
            store(scaled, column, load(at.query, row * dim + column) * splat(at.scale))
        mapped, levels = at.mapped + 2 * slot * width, at.levels + slot * width
        notes[_ZEROS], notes[_UNITS] = encode_query(scaled, unmap, dim, width, mapped, levels)


@kernel
def _scan(given: int, task: int) -> None:
    at = operands(_Search, given)
    (kv, _, _, slot), keys, dim, width = _quad(at, task // at.parts), at.padded, at.dim, at.width
    sketch = at.key_codes + kv * keys * (width // 2), at.key_scales + kv * keys, at.key_means + kv * at.blocks * dim
    notes, scores, maxima = at.notes + slot * QUAD, at.scores + slot * keys, at.maxima + slot * (keys // SPAN * LANES)
    queries = at.scaled + slot * dim, at.levels + slot * width, notes + _ZEROS, notes + _UNITS
    scan_spans(sketch, queries, (keys, dim, width), _spans(at, task % at.parts), scores, maxima)


@inlined
def _keep_at_least(scores: Any, maxima: Any, keys: int, bound: float, best: Any, positions: Any) -> int:
    kept = 0
    for first in range(0, keys, SPAN // 2):
        if at_least(load(maxima, first // SPAN * LANES), splat(bound)):
            bits = 0
            for part in range(0, SPAN // 2, LANES):
                bits |= at_least(load(scores, first + part), splat(bound)) << part
            while bits:
                position = first + count_bits((bits & -bits) - 1)
                best[kept], positions[kept] = scores[position], position
                kept += 1
                bits &= bits - 1
    return kept


@kernel
def _select(given: int, task: int) -> None:
    """Leave a row's candidates at the front of its positions, and note their count. They leave the scanned scores."""
    at = operands(_Search, given)
    (_, row, slot, notes), keys, wanted = _row(at, task), at.padded, CANDIDATES_PER_PICK * at.n
    if row < 0:
        return
    (best, positions), groups = _candidates(at, slot), keys // SPAN * LANES
    scores, maxima = at.scores + slot * keys, at.maxima + slot * groups
    # At least `wanted` keys reach the `wanted`th largest maximum, and where maxima are many, few more do.
    sifted, size = (maxima, groups) if groups >= 2 * wanted else (scores, keys)
    count = _keep_at_least(scores, maxima, keys, threshold(carray(sifted, size), size, wanted), best, positions)
    if count > wanted:
        count = keep_best(carray(best, count), carray(positions, count), count, wanted)
    for index in range(count):
        scores[positions[index]] = -np.inf
        positions[index] -= 0 if at.with_ends else FIRST_KEYS
    if at.with_ends:
        for start, stop in ((0, min(FIRST_KEYS, at.length)), (max(FIRST_KEYS, at.length - LAST_KEYS), at.length)):
            for position in range(start, stop):
                positions[count] = position
                count += 1
    notes[_COUNTS] = count


@kernel
def _gather(given: int, task: int) -> None:
    """Under tailq all candidates count. Otherwise only the picks do, and the weakest is noted for tailM."""
    at = operands(_Search, given)
    (kv, row, slot, notes), dim, n = _row(at, task), at.dim, at.n
    if row < 0:
        return
    (best, positions), count, out = _candidates(at, slot), int(notes[_COUNTS]), at.out + row * dim
    if count:  # only a query that is not finite leaves fewer than n
        keys = at.keys + kv * at.key_head_bytes, at.key_kind, at.key_bytes
        score_rows(at.query + row * dim, at.scale, dim, keys, positions, count, best)
    if not address(at.value_codes):
        count = keep_best(carray(best, count), carray(positions, count), count, n)
    weights, lse = best + (at.padded + _SPARE), np.float32(np.nan)
    for index in range(0, count, LANES):
        store(weights, index, load(best, index))
    if count:
        values = at.values + kv * at.value_head_bytes, at.value_kind, at.value_bytes
        lse = attend_rows(weights, values, positions, count, dim, out)
    else:
        fill(out, dim, np.nan)
    at.lse[row] = at.read[row] = notes[_BOUNDS] = lse
    if address(at.picked):
        count = keep_best(carray(best, count), carray(positions, count), count, n)
        for pick in range(n):
            at.picked[row * n + pick] = positions[pick] if pick < count else 0
            at.picked_scores[row * n + pick] = best[pick] if pick < count else np.nan


@kernel
def _weigh(given: int, task: int) -> None:
    at = operands(_Search, given)
    (kv, _, count, slot), keys, dim, width = _quad(at, task // at.parts), at.padded, at.dim, at.width
    means, part = at.value_means + kv * at.blocks * dim, task % at.parts
    sketch, sums = (
        (at.value_codes + kv * keys * (width // 2), at.value_scales + kv * keys, means),
        _sums(at, slot, part),
    )
    fill(sums, QUAD * (width + dim + LANES), 0)
    bounds = at.notes + (slot * QUAD + _BOUNDS)
    weigh_spans(sketch, at.scores + slot * keys, bounds, count, (keys, dim, width), _spans(at, part), sums)


@kernel
def _add_tailq(given: int, task: int) -> None:
    """Weights were taken relative to the candidates' whole mass, which therefore counts as one."""
    at = operands(_Search, given)
    (kv, row, slot, _), dim, width = _row(at, task), at.dim, at.width
    if row < 0:
        return
    sums, unmapped, out = _sums(at, slot, 0), at.mapped + 2 * slot * width, at.out + row * dim
    for part in range(1, at.parts):
        blend(sums, 1, _sums(at, slot, part), 1, width + dim + LANES)
    times_matrix(sums, at.value_unmap + kv * width * dim, width, dim, unmapped)
    whole = 1 + sums[width + dim]
    for column in range(0, dim, LANES):
        store(out, column, (load(out, column) + load(unmapped, column) + load(sums, width + column)) / splat(whole))
    at.lse[row] += np.log(whole)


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
    for pick in range(min(at.n, int(notes[_COUNTS]))):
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


def _workspace(quads: int, parts: int, keys: int, dim: int, width: int) -> tuple[Tensor, ...]:
    """A thread keeps its own: fresh pages cost as much as a scan."""
    sizes, slots = (quads, parts, keys, dim, width), quads * QUAD
    if getattr(_per_thread, "sizes", None) != sizes:
        _per_thread.sizes, _per_thread.workspace = (
            sizes,
            (
                torch.zeros(slots, dim),
                torch.zeros(slots, 2 * width),
                torch.zeros(slots, width, dtype=torch.int8),
                torch.zeros(quads, LANES),
                memory.huge_empty([slots, keys], torch.float32),
                torch.empty(slots, keys // SPAN * LANES),
                torch.empty(slots, 2, keys + _SPARE),
                torch.empty(slots, keys + _SPARE, dtype=torch.int64),
                torch.empty(quads, parts, QUAD, width + dim + LANES),
            ),
        )
    return _per_thread.workspace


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
    """They fill `into`, which needs `read`, and may lack picks."""
    (scanned, with_ends), (heads, queries, dim), (kv_heads, length, _) = sketch, query.shape, keys.shape
    group, padded, width = heads // kv_heads * queries, scanned.scales.shape[1], scanned.unmap.shape[2]
    quads, parts = kv_heads * -(-group // QUAD), min(_MOST_PARTS, -(-padded // (SPAN * _PART_SPANS)))
    at_once = min(quads, numba.get_num_threads() * max(1, _SCORES_BYTES // (4 * QUAD * padded)))
    tailq, tailm = (tail if isinstance(tail, kind) else (None,) * 4 for kind in (Interleaved, Tail))
    tailm = tuple(part if part is None else part.contiguous() for part in tailm)  # type: ignore[assignment]
    at = _Search(
        *(query, scale, min(n, length), with_ends, group, queries, dim, width, length, padded, scanned.means.shape[1]),
        *(parts, at_once, *scanned, *tailq, *tailm, *describe_rows(keys), *describe_rows(values)),  # type: ignore[arg-type]
        *(into.out, into.lse, into.read, *(into.picks or (None, None))),
        *_workspace(at_once, parts, padded, dim, width),
    )
    stages = [("scan", _encode, QUAD), ("scan", _scan, parts), ("select", _select, QUAD), ("gather", _gather, QUAD)]
    if isinstance(tail, Interleaved):
        stages += [("tail", _weigh, parts), ("tail", _add_tailq, QUAD)]
    elif tail is not None:
        stages.append(("tail", _add_tailm, QUAD))
    return [
        Phase(name, task, at, range(first * each, min(quads, first + at_once) * each))
        for first in range(0, quads, at_once)
        for name, task, each in stages
    ]
