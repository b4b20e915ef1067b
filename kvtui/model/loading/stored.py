"""Lazy views of a checkpoint's tensors. Each reads a range of rows on demand, so none is ever whole in RAM."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from kvtui.backends.weight_layout import dequantised
from kvtui.backends.weight_quant import BLOCK, FORMATS, Format, Parts, round_to
from kvtui.model.experts import is_experts, stacks
from kvtui.model.loading.part import Part

ROLES = ("gate_proj", "up_proj", "down_proj")  # the matrices of an expert
WIDER = FORMATS["Q8_0"]  # the format for types that have no kernel of their own
_SKIPPED_ROWS = 16  # reading this many unwanted rows is quicker than seeking past them

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class RowsInFile:
    """A `Stored.read` of floats that lie in a file just as they will in memory."""

    part: Part
    offset: int
    dtype: torch.dtype
    columns: int

    def __call__(self, start: int, stop: int) -> Parts:
        size = self.columns * self.dtype.itemsize
        data = self.part.read(self.offset + start * size, (stop - start) * size)
        return torch.frombuffer(data, dtype=self.dtype).view(-1, self.columns), None, None

    def read_into(self, start: int, rows: Tensor) -> None:
        target = rows.view(torch.uint8).view(-1).numpy().data
        self.part.read_into(self.offset + start * self.columns * self.dtype.itemsize, target)


@dataclass(frozen=True)
class Stored:
    """A matrix that is read on demand. Any other tensor is flattened to [all other dimensions, last dimension]."""

    shape: tuple[int, int]
    read: Callable[[int, int], Parts]  # (start, stop)
    form: Format | None = None  # None for floats, which `read` returns in place of codes
    widened: str = ""  # the file's type, where `form` takes more memory than that
    order: Callable[[], Tensor] | None = None  # column i multiplies input order()[i]

    @staticmethod
    def of(tensor: Tensor) -> "Stored":
        rows = tensor.detach().reshape(as_matrix(tensor.shape))
        return Stored(as_matrix(tensor.shape), lambda start, stop: (rows[start:stop], None, None))

    @staticmethod
    def of_stack(stack: Tensor) -> "Stored":
        """Wrap a view [experts, rows, columns] without reshaping it, which would copy all of it."""
        rows = stack.shape[1]

        def read(start: int, stop: int) -> Parts:
            met = range(start // rows, -(-stop // rows))
            return (
                torch.cat([stack[each, max(0, start - each * rows) : stop - each * rows] for each in met]),
                None,
                None,
            )

        return Stored(as_matrix(stack.shape), read)

    def floats(self, start: int = 0, stop: int | None = None) -> Tensor:
        """Read rows as floats: in their stored type, or dequantised to float32."""
        parts = self.read(start, self.shape[0] if stop is None else stop)
        if not self.form:
            return parts[0]
        values = dequantised(self.form, parts)
        return values[:, self.order().argsort()] if self.order else values

    def copy_into(self, start: int, rows: Tensor) -> None:
        """Fill contiguous rows of floats. Where nothing needs converting, the file is read straight into them."""
        if isinstance(self.read, RowsInFile) and rows.is_cpu and rows.dtype == self.read.dtype:
            self.read.read_into(start, rows)
        else:
            rows.copy_(self.floats(start, start + len(rows)))

    def changed(self, change: Callable[[Tensor], Tensor]) -> "Stored":
        return Stored(self.shape, lambda start, stop: (change(self.floats(start, stop).float()), None, None))

    def wider(self, kind: str) -> "Stored":
        """Requantise to 8 bits, or to float32 if the rows do not divide into blocks."""
        if not WIDER.holds(self.shape[1]):
            return replace(self.changed(Tensor.float), widened=kind)
        return Stored(self.shape, lambda start, stop: round_to(WIDER, self.floats(start, stop)), WIDER, kind)

    def rows(self, count: int, source: Callable[[Tensor], Tensor]) -> "Stored":
        """Return a view with `count` rows, whose row i is row `source(i)` of this one."""

        def read(start: int, stop: int) -> Parts:
            wanted = source(torch.arange(start, stop))
            ascending = wanted.sort().values
            runs = ascending.tensor_split((ascending.diff() > _SKIPPED_ROWS).nonzero().flatten() + 1)
            spans = [(int(run[0]), int(run[-1]) + 1) for run in runs]
            places = torch.searchsorted(torch.cat([torch.arange(*span) for span in spans]), wanted)
            return _mapped(_concatenated([self.read(*span) for span in spans]), lambda part: part[places])

        return replace(self, shape=(count, self.shape[1]), read=read)

    def columns(self, width: int, source: Tensor) -> "Stored":
        """Return a view whose columns are reordered in runs of `width`: its run i is run `source[i]` of this one."""
        whole = self if self.form is None or width % self.form.group == 0 else self._in_groups_of(width)

        def moved(part: Tensor) -> Tensor:
            return part.unflatten(1, (len(source), -1))[:, source].flatten(1)

        return replace(whole, read=lambda start, stop: _mapped(whole.read(start, stop), moved))

    def _in_groups_of(self, width: int) -> "Stored":
        """Repeat the scales of wider groups, or else dequantise."""
        assert self.form is not None
        times, form = self.form.group // width, replace(self.form, group=width)
        if self.form.group % width or width % BLOCK or not form.holds(self.shape[1]):
            return self.changed(Tensor.float)

        def read(start: int, stop: int) -> Parts:
            codes, *rest = self.read(start, stop)
            scales, offsets = (None if part is None else part.repeat_interleave(times, 1) for part in rest)
            return codes, scales, offsets

        return replace(self, read=read, form=form)

    def scaled(self, count: int, factors: Callable[[], Tensor]) -> "Stored":
        """Multiply each of `count` equal runs of rows by its factor."""
        run = self.shape[0] // count

        def read(start: int, stop: int) -> Parts:
            codes, scales, offsets = self.read(start, stop)
            each = factors()[torch.arange(start, stop) // run, None].to(codes.device)
            if scales is None:
                return codes * each, None, None
            return codes, scales * each, None if offsets is None else offsets * each

        return replace(self, read=read)

    def half(self, which: int, rows: int) -> "Stored":
        """Select gate (0) or up (1) from a fused matrix in which they alternate every `rows` rows."""
        return self.rows(self.shape[0] // 2, lambda row: (row // rows * 2 + which) * rows + row % rows)


def as_matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    return math.prod(shape[:-1]), math.prod(shape[-1:])


def joined(pieces: list[Stored]) -> Stored:
    """Concatenate matrices by rows. If their formats differ, they are all requantised to 8 bits."""
    if len(pieces) > 1 and (len({piece.form for piece in pieces}) > 1 or any(piece.order for piece in pieces)):
        pieces = [piece.wider("mixed") for piece in pieces]
    starts = [0, *accumulate(piece.shape[0] for piece in pieces)]

    def read(start: int, stop: int) -> Parts:
        spans = zip(pieces, starts, starts[1:], strict=False)
        met = [(piece, first, last) for piece, first, last in spans if first < stop and start < last]
        return _concatenated([piece.read(max(start - first, 0), min(stop, last) - first) for piece, first, last in met])

    return replace(pieces[0], shape=(starts[-1], pieces[0].shape[1]), read=read)


def _mapped(parts: Parts, change: Callable[[Tensor], Tensor]) -> Parts:
    codes, scales, offsets = parts
    return change(codes), None if scales is None else change(scales), None if offsets is None else change(offsets)


def _concatenated(pieces: list[Parts]) -> Parts:
    if len(pieces) == 1:
        return pieces[0]
    codes, scales, offsets = ([part for part in each if part is not None] for each in zip(*pieces, strict=True))
    return torch.cat(codes), torch.cat(scales) if scales else None, torch.cat(offsets) if offsets else None


def fields(words: Tensor, bits: int) -> Tensor:
    """Unpack 4-bit or 8-bit fields, lowest first: integers [..., n] -> uint8 [..., n * fields]."""
    data = words.contiguous().view(torch.uint8)
    return data if bits == 8 else torch.stack([data & 15, data >> 4], -1).flatten(-2)


def is_tied(model: Any) -> bool:
    """Whether the model's output layer shares its weights with the input embeddings."""
    return getattr(model.get_output_embeddings(), "weight", None) is model.get_input_embeddings().weight


def own_shapes(module: Any) -> Shapes:
    """The shapes of a module's own weights. Experts have one stack [experts, rows, columns] for each role."""
    if is_experts(module):
        shapes = {role: tuple(stack.shape) for role, stack in zip(ROLES, stacks(module), strict=True)}
        biases = {f"{role}_bias": shape[:2] for role, shape in shapes.items()}
        return shapes | biases if hasattr(module, "down_proj_bias") else shapes
    tensors = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    return {leaf: tuple(each.shape) for leaf, each in tensors if leaf not in module._non_persistent_buffers_set}


def weight_shapes(model: Any) -> Shapes:
    """The shapes of all the weights that a checkpoint must hold."""
    head = model.get_output_embeddings() if is_tied(model) else None
    return {
        f"{name}.{leaf}".lstrip("."): shape
        for name, module in model.named_modules()
        for leaf, shape in own_shapes(module).items()
        if module is not head or leaf != "weight"
    }
