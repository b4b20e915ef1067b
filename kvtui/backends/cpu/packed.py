"""Packed weights on a CPU: from tensors to the records and spans that `products` takes."""

from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from kvtui.backends.cpu import panels, products, tiles
from kvtui.backends.cpu.team import Program
from kvtui.backends.weight_quant import TILE, Mixture, Packed

_MANY_TOKENS = 10  # for each matrix: from here on, a panel earns back its widening
_TOKENS_AT_ONCE = 512  # through experts, whose activations are several times a dense layer's
_records: WeakKeyDictionary[Packed | Mixture, ndarray] = WeakKeyDictionary()


def _address(part: Tensor | None) -> int:
    assert part is None or (part.is_cpu and part.is_contiguous())
    return 0 if part is None else part.data_ptr()


def record(weight: Packed | Tensor, bias: Tensor | None = None) -> ndarray:
    """int64 [FIELDS]. It holds bare addresses, so its owner must keep the weights and the float32 bias alive."""
    fields = np.zeros(tiles.FIELDS, np.int64)
    fields[[tiles.ROWS, tiles.COLUMNS, tiles.BIAS]] = *weight.shape, _address(bias)
    if isinstance(weight, Tensor):
        coding = {torch.bfloat16: products.BFLOAT16_ROWS, torch.float16: products.FLOAT16_ROWS}[weight.dtype]
        fields[[tiles.CODING, tiles.CODES]] = coding, _address(weight)
        return fields
    form = weight.format
    name = "table" if form.table else str(form.floats or form.bits).removeprefix("torch.")
    fields[[tiles.CODING, tiles.GROUP]] = list(tiles.CODINGS).index(name), form.group or weight.shape[1]
    fields[[tiles.CODES, tiles.SCALES, tiles.OFFSETS]] = (
        *map(_address, (weight.codes, weight.scales, weight.offsets)),
    )
    fields[tiles.ZERO] = 128 if form.table else form.zero  # the kernels read levels as unsigned bytes
    if form.table:
        fields[tiles.TABLE :] = (np.array(form.table) + 128).astype(np.uint8).view(np.int64)
    return fields


def _products(matrices: ndarray, spans: ndarray, x: ndarray, width: int, is_tiled: bool) -> ndarray:
    out = np.empty((len(x), width), np.float32)
    if is_tiled:
        given = enumerate(zip(matrices[:, tiles.ROWS].tolist(), spans.tolist(), strict=True))
        whole = [panels.Span(number, range(rows), range(*span[:2]), span[2]) for number, (rows, span) in given]
        each = sum(len(span.tokens) for span in whole) // len(whole)
        ready, phases = panels.inputs(torch.from_numpy(x), torch.from_numpy(matrices), each)
        Program([*phases, panels.product(ready, torch.from_numpy(matrices), whole, torch.from_numpy(out))])()
    else:
        products.times_tokens(matrices, spans, x, out)
    return out


def multiply(x: Tensor, weight: Packed, bias: Tensor | None = None) -> Tensor:
    if (matrix := _records.get(weight)) is None:
        matrix = _records[weight] = record(weight)[None]
    (rows, columns), array = weight.shape, x.numpy()
    flat = np.ascontiguousarray(array, np.float32).reshape(-1, array.shape[-1])
    if flat.shape[1] != columns:
        raise ValueError(f"Weights of {columns} columns cannot multiply inputs of {flat.shape[1]}.")
    is_tiled = len(flat) >= _MANY_TOKENS
    width = rows if is_tiled else rows + -rows % TILE
    out = np.ascontiguousarray(_products(matrix, np.array([[0, len(flat), 0]]), flat, width, is_tiled)[:, :rows])
    if bias is not None:
        out += bias.numpy()
    return torch.from_numpy(out.reshape(*array.shape[:-1], rows))


def times_rows(x: ndarray, weight: ndarray) -> ndarray:
    """Many tokens [tokens, columns] times 16-bit weights [rows, columns], as `as_array` gives them."""
    tensor = torch.from_numpy(weight).view(torch.bfloat16 if weight.dtype == np.int16 else torch.float16)
    return _products(record(tensor)[None], np.array([[0, len(x), 0]]), x, len(weight), is_tiled=True)


def look_up_packed(table: Packed, ids: Tensor) -> Tensor:
    return table.unpack(ids.flatten()).view(*ids.shape, -1)


def _expert_records(mixture: Mixture) -> ndarray:
    """[gate, up and down; experts; FIELDS]"""
    if (found := _records.get(mixture)) is None:
        found = np.empty((3, mixture.experts, tiles.FIELDS), np.int64)
        for stack, (matrix, bias) in enumerate(zip(mixture.matrices, mixture.biases or [None] * 3, strict=True)):
            rows = matrix.shape[0] // mixture.experts
            first = record(matrix.rows(0, rows), bias)
            found[stack] = first
            for field, part in (
                (tiles.CODES, matrix.codes),
                (tiles.SCALES, matrix.scales),
                (tiles.OFFSETS, matrix.offsets),
                (tiles.BIAS, bias),
            ):
                if part is not None:
                    found[stack, :, field] += np.arange(mixture.experts) * (part.nbytes // mixture.experts)
        _records[mixture] = found
    return found


def fused_moe(x: Tensor, chosen: Tensor, shares: Tensor, mixture: Mixture) -> Tensor:
    if len(x) > _TOKENS_AT_ONCE:
        parts = zip(*(each.split(_TOKENS_AT_ONCE) for each in (x, chosen, shares)), strict=True)
        return torch.cat([fused_moe(some, experts, weights, mixture) for some, experts, weights in parts])
    records, width, inner = _expert_records(mixture), mixture.gate.shape[1], mixture.down.shape[1]
    picks = chosen.numpy().ravel()
    order, counts = picks.argsort(kind="stable"), np.bincount(picks)
    used = counts.nonzero()[0]
    ends, is_tiled = counts[used].cumsum(), len(picks) >= _MANY_TOKENS * len(used)
    spans = np.zeros((2, len(used), 3), np.int64)
    spans[:, :, 0], spans[:, :, 1], spans[1, :, 2] = ends - counts[used], ends, inner
    inputs = x.float().numpy()[order // chosen.shape[1]]
    first = np.ascontiguousarray(records[:2, used]).reshape(-1, tiles.FIELDS)
    opened = products.gated(_products(first, spans.reshape(-1, 3), inputs, 2 * inner, is_tiled), inner, *mixture.gating)
    each = _products(records[2, used], spans[0], opened, width, is_tiled)
    by_token = each[order.argsort()].reshape(*chosen.shape, width)
    return torch.from_numpy(np.einsum("tk,tkw->tw", shares.float().numpy(), by_token))
