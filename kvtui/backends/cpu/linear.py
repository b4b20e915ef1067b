"""Linear layers and MoE on tensors. Each call goes to `gemv` or to `gemm`, by its number of tokens."""

import threading
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from kvtui.backends.cpu import gemm, gemv
from kvtui.backends.cpu.jit import kernel
from kvtui.backends.cpu.simd import LANES, load, maximum, minimum, sigmoid, splat, store
from kvtui.backends.cpu.threads import Program
from kvtui.backends.cpu.weight_formats import BIAS, CODES, FIELDS, OFFSETS, ROWS, SCALES, record
from kvtui.backends.weight_quant import TILE, Mixture, Packed

MANY_TOKENS = 32  # from here on, the prefill kernels earn back their widening and transposing

_MANY_QUANTISED = 10  # for each expert: from here on, a panel earns back its widening
_TOKENS_AT_ONCE = 512  # through experts, whose activations are several times a dense layer's
_records: WeakKeyDictionary[Mixture, ndarray] = WeakKeyDictionary()
_programs = WeakIdKeyDictionary()  # by matrix
_buffers_lock = threading.Lock()


def _products(matrices: ndarray, spans: ndarray, x: ndarray, width: int, is_gemm: bool) -> ndarray:
    out = np.empty((len(x), width), np.float32)
    if is_gemm:
        given = enumerate(zip(matrices[:, ROWS].tolist(), spans.tolist(), strict=True))
        whole = [gemm.Span(number, range(rows), range(*span[:2]), span[2]) for number, (rows, span) in given]
        each = sum(len(span.tokens) for span in whole) // len(whole)
        ready, phases = gemm.inputs(torch.from_numpy(x), torch.from_numpy(matrices), each)
        Program([*phases, gemm.product(ready, torch.from_numpy(matrices), whole, torch.from_numpy(out))])()
    else:
        Program(gemv.grouped_product(x, matrices, np.ascontiguousarray(spans), out))()
    return out


def _times_few(x: ndarray, weight: Packed | Tensor) -> ndarray:
    """A matrix keeps a program for each number of tokens, as building one takes as long as a small product."""
    if (programs := _programs.get(weight)) is None:
        programs = _programs[weight] = {}
    if (kept := programs.get(len(x))) is None:
        rows, columns = weight.shape
        given, out = gemv.buffer("x", len(x), columns), gemv.buffer("out", len(x), rows + -rows % TILE)
        phases = gemv.product(given, gemv.NO_NORM, torch.from_numpy(record(weight)[None]), gemv.SET, 1.0, out)
        kept = programs[len(x)] = Program(phases), given.numpy(), out.numpy()[:, :rows]
    program, inputs, outputs = kept
    with _buffers_lock:
        inputs[:] = x
        program()
        return outputs.copy()


def multiply(x: Tensor, weight: Packed | Tensor, bias: Tensor | None = None) -> Tensor:
    """The weights may also be plain floats [rows, columns], where columns is a multiple of 32."""
    (rows, columns), array = weight.shape, x.numpy()
    flat = array.reshape(-1, array.shape[-1])
    if flat.shape[1] != columns:
        raise ValueError(f"Weights of {columns} columns cannot multiply inputs of {flat.shape[1]}.")
    if len(flat) <= gemv.AT_ONCE:
        out = _times_few(flat, weight)
    else:
        is_gemm = isinstance(weight, Packed) or len(flat) >= MANY_TOKENS
        given = record(weight)[None], np.array([[0, len(flat), 0]]), np.ascontiguousarray(flat, np.float32)
        out = np.ascontiguousarray(_products(*given, rows if is_gemm else rows + -rows % TILE, is_gemm)[:, :rows])
    if bias is not None:
        out += bias.numpy()
    return torch.from_numpy(out.reshape(*array.shape[:-1], rows))


def look_up_packed(table: Packed, ids: Tensor) -> Tensor:
    return table.unpack(ids.flatten()).view(*ids.shape, -1)


def _expert_records(mixture: Mixture) -> ndarray:
    """[gate, up and down; experts; FIELDS]"""
    if (found := _records.get(mixture)) is None:
        found = np.empty((3, mixture.experts, FIELDS), np.int64)
        for stack, (matrix, bias) in enumerate(zip(mixture.matrices, mixture.biases or [None] * 3, strict=True)):
            rows = matrix.shape[0] // mixture.experts
            first = record(matrix.rows(0, rows), bias)
            found[stack] = first
            for field, part in (
                (CODES, matrix.codes),
                (SCALES, matrix.scales),
                (OFFSETS, matrix.offsets),
                (BIAS, bias),
            ):
                if part is not None:
                    found[stack, :, field] += np.arange(mixture.experts) * (part.nbytes // mixture.experts)
        _records[mixture] = found
    return found


@kernel
def _gated(both: ndarray, inner: int, slope: float, limit: float, shift: float, cubic: float) -> ndarray:
    """`weight_quant.Gating` of gates and ups, which lie side by side in both [tokens, 2 * inner]."""
    out, top = np.empty((len(both), inner), np.float32), splat(limit)
    for token in range(len(both)):
        for at in range(token * inner, (token + 1) * inner, LANES):
            gate = minimum(top, load(both, token * inner + at))
            up = maximum(splat(-limit), minimum(top, load(both, (token + 1) * inner + at)))
            store(out, at, gate * sigmoid(gate * (splat(slope) + splat(cubic) * gate * gate)) * (up + splat(shift)))
    return out


def fused_moe(x: Tensor, chosen: Tensor, shares: Tensor, mixture: Mixture) -> Tensor:
    if len(x) > _TOKENS_AT_ONCE:
        parts = zip(*(each.split(_TOKENS_AT_ONCE) for each in (x, chosen, shares)), strict=True)
        return torch.cat([fused_moe(some, experts, weights, mixture) for some, experts, weights in parts])
    records, width, inner = _expert_records(mixture), mixture.gate.shape[1], mixture.down.shape[1]
    picks = chosen.numpy().ravel()
    order, counts = picks.argsort(kind="stable"), np.bincount(picks)
    used = counts.nonzero()[0]
    ends, is_gemm = counts[used].cumsum(), len(x) > gemv.AT_ONCE and len(picks) >= _MANY_QUANTISED * len(used)
    spans = np.zeros((2, len(used), 3), np.int64)
    spans[:, :, 0], spans[:, :, 1], spans[1, :, 2] = ends - counts[used], ends, inner
    inputs = x.float().numpy()[order // chosen.shape[1]]
    first = np.ascontiguousarray(records[:2, used]).reshape(-1, FIELDS)
    opened = _gated(_products(first, spans.reshape(-1, 3), inputs, 2 * inner, is_gemm), inner, *mixture.gating)
    each = _products(np.ascontiguousarray(records[2, used]), spans[0], opened, width, is_gemm)
    by_token = each[order.argsort()].reshape(*chosen.shape, width)
    return torch.from_numpy(np.multiply(by_token, shares.float().numpy()[..., None], out=by_token).sum(1))
