"""4-bit sketches of keys and of values: each row less its block's mean, mapped, and rounded with one scale.

The keys' map balances them against the queries, and then rotates them. The values' map only rotates.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

FIRST_KEYS = 4  # the attention sink
LAST_KEYS = 64
CANDIDATES_PER_PICK = 2
BLOCK_ROWS = 256  # share a mean. RoPE turns the keys' mean with the position, so one for all leaves more to round
TAIL_SAMPLES = 8192  # values that CUDA reads for each head's tail
MOST_SCRATCH_BYTES = 384 * 2**20  # for +tailq on CUDA, which past that scans for fewer tokens at a time
CODE_CENTRE = 7.5
QUERY_LEVELS = 127  # 16 products of a code and a query level still fit an int16
ROUNDING_NOISE = 1 / 12  # the variance of a column's rounding, over the square of its row's scale
DOUBLINGS = 2  # of the tolerance, after which any heads fit their budget


class Rule(NamedTuple):
    """Which keys +tailq reads exactly, beside the ends. `reference.chosen_by_weight` applies it."""

    tolerance: float  # those whose estimated share of the head's whole attention is above this
    least: int = 0  # and at least so many of the best estimates

    @property
    def budget(self) -> int:
        """Rows for each head, pooled among a token's heads of one KV head. Fewer than 1 / share keys pass a share."""
        return math.ceil(1 / (self.tolerance * 2**DOUBLINGS))


class Sketch(NamedTuple):
    """One layer's keys or values. A row is about its block's mean + scale * (code - CODE_CENTRE) @ unmap.T.

    Byte j of a row holds its column j in the low nibble, and j + width / 2 in the high one.
    """

    codes: Tensor  # [kv_heads, rows, width / 2] uint8
    scales: Tensor  # [kv_heads, rows] float32
    means: Tensor  # [kv_heads, blocks, dim] float32
    unmap: Tensor  # [kv_heads, dim, width] float32

    def to(self, device: torch.device) -> "Sketch":
        return Sketch(*(part.to(device).contiguous() for part in self))

    def rebased(self, centre: Tensor, forward: Tensor) -> "Sketch":
        """The same sketch, of (rows - centre) @ forward."""
        return self._replace(means=(self.means - centre) @ forward, unmap=forward.mT @ self.unmap)


def sketch_width(dim: int) -> int:
    """A power of two, and wide enough for an int8 matrix product over half of it."""
    return max(64, 1 << (dim - 1).bit_length())


def code_energy(width: int) -> float:
    """A rounded row's mean square, over its scale's square. The divisor is about a Gaussian row's largest square."""
    return CODE_CENTRE**2 / (2 * math.log(width) - 1.5)


def scratch_bytes(heads: int, length: int, tolerance: float) -> int:
    """What +tailq on CUDA holds for each token of a pass: every key's estimate, its rows' places, and its samples."""
    return int(heads * (2.7 * length + 20 * min(length, 1 / tolerance) + 11 * TAIL_SAMPLES))


def mean_row(blocks: Iterable[Tensor], device: torch.device) -> Tensor:
    """Blocks of [kv_heads, rows, dim] -> float32 [kv_heads, 1, dim]."""
    sums, counts = zip(
        *((rows.to(device).sum(1, True, dtype=torch.float32), rows.shape[1]) for rows in blocks), strict=True
    )
    return torch.stack(sums).sum(0) / sum(counts)


@functools.cache
def rotation(dim: int, width: int) -> Tensor:
    """float64 [dim, width] with orthonormal rows, random but always the same."""
    noise = torch.randn(width, dim, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return torch.linalg.qr(noise).Q.T


def row_statistics(blocks: Callable[[], Iterable[Tensor]], device: torch.device) -> tuple[Tensor, Tensor]:
    """The mean [kv_heads, 1, dim] and the covariance [kv_heads, dim, dim], in two passes."""
    mean, scatter, count = mean_row(blocks(), device), torch.zeros((), device=device), 0
    for rows in blocks():
        centred = rows.to(device) - mean
        scatter, count = scatter + centred.mT @ centred, count + rows.shape[1]
    return mean, scatter / count


def _power_and_inverse(matrix: Tensor, exponent: float, ridge: float) -> tuple[Tensor, Tensor]:
    """Of symmetric matrices, plus `ridge` times their mean diagonal."""
    values, axes = torch.linalg.eigh(matrix)
    values = (values.clamp(min=0) + ridge * values.mean(-1, keepdim=True) + 1e-12)[:, None] ** exponent
    return (axes * values) @ axes.mT, (axes / values) @ axes.mT


def key_and_query_maps(queries: Tensor, covariance: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Two maps [kv_heads, dim, width] that keep every q.k, from calibration queries and the keys' covariance.

    Rounding adds noise in proportion to a mapped key's length, and a score feels it in proportion to the mapped
    query's. The product of the two is least when keys and queries are mapped to the same second moment.
    """
    moment = (queries.float().mT @ queries.float()).double() / queries.shape[1]
    stretch, unstretch = _power_and_inverse(moment, 0.5, ridge=0.05)
    unflatten, flatten = _power_and_inverse(stretch @ covariance.double() @ stretch, 0.25, ridge=0.001)
    turn = rotation(queries.shape[-1], width).to(queries.device)
    return (stretch @ flatten @ turn).to(covariance), (unstretch @ unflatten @ turn).to(covariance)


def _centred(rows: Tensor) -> tuple[Tensor, Tensor]:
    """[kv_heads, rows, dim] -> the rows less their block's mean, and those means. The last block may be short."""
    count = rows.shape[1]
    blocks = pad(rows.float(), (0, 0, 0, -count % BLOCK_ROWS)).unflatten(1, (-1, BLOCK_ROWS))
    sizes = (count - torch.arange(0, count, BLOCK_ROWS, device=rows.device)).clamp(max=BLOCK_ROWS)
    means = blocks.sum(2) / sizes[:, None]
    return (blocks - means[:, :, None]).flatten(1, 2)[:, :count], means


def fit_key_maps(keys: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
    """The map and its inverse, from the first keys [kv_heads, keys, dim] and queries [kv_heads, samples, dim]."""
    centred = _centred(keys)[0]
    return key_and_query_maps(queries, centred.mT @ centred / keys.shape[1], sketch_width(keys.shape[-1]))


def value_map(kv_heads: int, dim: int, device: torch.device) -> Tensor:
    """A rotation, and so its own `unmap`."""
    return rotation(dim, sketch_width(dim)).to(device, torch.float32).expand(kv_heads, -1, -1)


def sketch_rows(rows: Tensor, forward: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, scales and means of rows [kv_heads, rows, dim] that begin a block."""
    centred, means = _centred(rows)
    return *_encode(centred @ forward), means


def _encode(mapped: Tensor) -> tuple[Tensor, Tensor]:
    """No column is clipped. Similar rows would be clipped alike, and their errors would add up in a tail."""
    step = (mapped.abs().amax(-1, keepdim=True) / CODE_CENTRE).clamp(min=1e-20)
    levels = (mapped / step).floor_().add_(8)
    scales = mapped.square().sum(-1) / ((levels - CODE_CENTRE) * mapped).sum(-1).clamp(min=1e-20)
    low, high = levels.to(torch.uint8).chunk(2, dim=-1)
    return low | (high << 4), scales


def candidate_count(n: int, keys: int, with_ends: bool = True) -> int:
    """How many keys get an exact score: the scan's best, and both ends of the context."""
    return min(keys, CANDIDATES_PER_PICK * n + (FIRST_KEYS + LAST_KEYS) * with_ends)
