"""The context under +q8, +q4 and +q8q4: its middle centred, rotated and quantised, and its two ends exact."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from kvtui.backends.backend import CPU
from kvtui.backends.kv import KV
from kvtui.backends.kv_quant import BLOCK, PACKED_TYPES, pack, packed_width, unpack
from kvtui.backends.partial import Partial, Picks, by_group
from kvtui.backends.sketch import FIRST_KEYS, LAST_KEYS, key_and_query_maps, mean_row, rotation
from kvtui.errors import KvtuiError
from kvtui.job import Job
from kvtui.kv.manifest import Shape
from kvtui.kv.residency import Allocate, KVResidency, concatenate, end_positions, require_room, rows_at
from kvtui.kv.tensors import mapped_empty
from kvtui.retrieval.registry import PACKINGS

_NOISE_ROWS = 256  # on which the error of packing is measured


class PackedLayer(NamedTuple):
    middle: KV  # packed, in RAM or a mapped file; its row 0 is position FIRST_KEYS
    ends: KV  # exact, on the device
    key_mean: Tensor  # [kv_heads, 1, dim]
    key_map: Tensor  # [kv_heads, dim, dim]
    query_map: Tensor
    value_mean: Tensor
    value_map: Tensor  # [dim, dim], a rotation
    noise: Tensor  # [heads, 1]: the squared error that a packed row adds to the output, over its squared weight

    def map_query(self, query: Tensor) -> Tensor:
        return (by_group(query, len(self.query_map)).float() @ self.query_map).view(query.shape)

    def shift(self, query: Tensor, scale: float) -> Tensor:
        """The amount [heads, queries] that centring the keys subtracted from each query's scores."""
        return (by_group(query, len(self.key_mean)).float() * self.key_mean).sum(-1).view(query.shape[:2]) * scale

    def restore(self, found: Partial, query: Tensor, scale: float) -> Partial:
        """A partial over the packed rows -> the same partial in the model's coordinates and positions.

        A predicted error gains that of the packed rows themselves. The picks hold nearly all of their squared weights.
        """
        if found.error is not None and found.picks:
            weights = torch.linalg.vector_norm((found.picks.scores - found.lse[..., None]).exp_(), dim=-1)
            found = found._replace(error=found.error + weights.square_() * self.noise)
        kv_heads, shift = len(self.key_mean), self.shift(query, scale)
        out = (by_group(found.out, kv_heads) @ self.value_map.T + self.value_mean).view(query.shape)
        picks = found.picks and Picks(found.picks.positions + FIRST_KEYS, found.picks.scores + shift[..., None])
        read = None if found.read is None else found.read + shift
        return found._replace(out=out, lse=found.lse + shift, picks=picks, read=read)


def middle_length(length: int) -> int:
    return max(0, length - FIRST_KEYS - LAST_KEYS)


def packed_row_bytes(shape: Shape, packing: str) -> int:
    """The bytes of one token's packed K and V in one layer."""
    return shape.kv_heads * sum(packed_width(shape.dim, bits) for bits in PACKINGS[packing])


def _middle_spans(residency: KVResidency, layer: int) -> Iterator[KV]:
    start, stop = 0, residency.context.length - LAST_KEYS
    for span in residency.context.spans(layer):
        yield span.between(max(0, FIRST_KEYS - start), max(0, stop - start)).to(residency.device)
        start += span.tokens


def _row_noise(sample: KV, bits: tuple[int, int], scaled_queries: Tensor) -> Tensor:
    """As `reference.tail_error`, for mapped rows and queries [kv_heads, samples, dim] -> [kv_heads]."""
    dim = sample.keys.shape[-1]
    of_keys, of_values = (
        (unpack(pack(rows, each), dim) - rows).square().mean((1, 2)) for rows, each in zip(sample, bits, strict=True)
    )
    query_energy, value_energy = (each.square().sum(-1).mean(-1) for each in (scaled_queries, sample.values))
    return of_values * dim + of_keys * query_energy * value_energy


def _pack_layer(residency: KVResidency, bits: tuple[int, int], allocate: Allocate, layer: int) -> PackedLayer:
    context, shape, device = residency.context, residency.shape, residency.device
    key_mean, covariance = residency.key_statistics(layer)
    value_mean = mean_row((span.values for span in context.spans(layer)), device)
    key_map, query_map = key_and_query_maps(residency.calibration(layer), covariance, shape.dim)
    # Balance the maps, so that mapped queries and keys have the size of the model's own and both fit float16.
    balance = (query_map.square().mean((1, 2), True) / key_map.square().mean((1, 2), True)) ** 0.25
    key_map, query_map = key_map * balance, query_map / balance
    value_map = rotation(shape.dim, shape.dim).to(device, torch.float32)
    sizes = ((shape.kv_heads, middle_length(context.length), packed_width(shape.dim, each)) for each in bits)
    middle = KV(*(allocate(size, PACKED_TYPES[each]) for size, each in zip(sizes, bits, strict=True)))

    def mapped(rows: KV) -> KV:
        return KV((rows.keys - key_mean) @ key_map, (rows.values - value_mean) @ value_map)

    packed = (KV(*map(pack, mapped(span), bits)) for span in _middle_spans(residency, layer) if span.tokens)
    ends = rows_at(residency, layer, end_positions(context.length, FIRST_KEYS, LAST_KEYS))
    sample = mapped(rows_at(residency, layer, torch.arange(0, context.length, -(-context.length // _NOISE_ROWS))))
    noise = _row_noise(sample, bits, residency.calibration(layer).float() @ query_map * shape.scale)
    maps = key_mean, key_map, query_map, value_mean, value_map
    return PackedLayer(
        concatenate(packed, middle), ends, *maps, noise.repeat_interleave(shape.heads // shape.kv_heads)[:, None]
    )


def packed_layers(residency: KVResidency, packing: str, job: Job, in_file: bool = False) -> list[PackedLayer]:
    shape, bits = residency.shape, PACKINGS[packing]
    if shape.dim % BLOCK:
        raise KvtuiError(f"+{packing} needs heads of a multiple of {BLOCK}, and these have {shape.dim}. Leave it out.")
    size = len(residency.layers) * residency.context.length * packed_row_bytes(shape, packing)
    allocate: Allocate = (
        functools.partial(mapped_empty, folder=residency.context.folder) if in_file else residency.backend.empty_in_ram
    )
    check = functools.partial(require_room, f"The +{packing} cache", 0 if in_file else size, CPU, "Lower --context.")
    build = functools.partial(_pack_layer, residency, bits, allocate)
    return residency.shared(f"{packing} {in_file}", job, f"Quantising the cache to {packing}", build, check)
