"""Detect the zeros that an unfinished download leaves in a file of the right size.

Intact models have zeros too: padded vocabularies, pruned experts, and new layers that add nothing yet. Those fill whole
rows, whereas a download stops at any byte.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from kvtui.errors import KvtuiError
from kvtui.model.loading.part import Part
from kvtui.units import format_bytes

_PROBES, _PROBE_BYTES, _LEAST_STEP = 4096, 256, 2**14
_CHUNK = 2**20
_SHORTEST_GAP, _LONGEST_VALID = 2**16, 2**30
_SLACK = 64  # the rows beside a run may begin or end with a few zero bytes of their own
# No model works if much of one of these tensors is zero.
_VITAL = re.compile(
    r"(^|\.)(attn_(q|k|v|qkv)|(q|k|v|qkv)_proj|token_embd|embed_tokens|lm_head|output|output_norm)\.q?weight(_packed)?$"
)


@dataclass(frozen=True)
class Extent:
    """The bytes that a tensor takes in its file."""

    name: str
    part: Part
    start: int
    size: int
    row_bytes: int


def require_downloaded(extents: Iterable[Extent]) -> None:
    """Refuse files with a gap of zeros. Sampling at even steps and at each end finds every gap longer than a step."""
    files: dict[Part, list[Extent]] = {}
    for extent in sorted(extents, key=lambda each: each.start):
        if extent.size:
            files.setdefault(extent.part, []).append(extent)
    step = max(_LEAST_STEP, sum(part.size for part in files) // _PROBES)
    for part, tensors in files.items():
        first, last, checked = tensors[0].start, tensors[-1].start + tensors[-1].size - _PROBE_BYTES, 0
        for at in [*range(first, last, step), max(first, last)]:
            if at < checked or part.read(at, min(_PROBE_BYTES, part.size - at)).strip(b"\0"):
                continue
            start, checked = _run_around(part, at)
            if name := _damaged_tensor(tensors, start, checked):
                raise KvtuiError(
                    f"{part.name} is damaged: from byte {start:,} it holds {format_bytes(checked - start)}"
                    f"{' or more' * (checked - at >= _LONGEST_VALID)} of zeros where {name} should be, as an "
                    "unfinished download leaves it. Let the download finish, or download it again."
                )


def _run_around(part: Part, at: int) -> tuple[int, int]:
    start = stop = at
    while start > 0:
        data = part.read(max(0, start - _CHUNK), min(start, _CHUNK))
        start -= len(data) - (kept := len(data.rstrip(b"\0")))
        if kept:
            break
    while stop < min(part.size, at + _LONGEST_VALID):
        data = part.read(stop, min(part.size - stop, _CHUNK))
        stop += len(data) - (kept := len(data.lstrip(b"\0")))
        if kept:
            break
    return start, stop


def _damaged_tensor(tensors: list[Extent], start: int, stop: int) -> str | None:
    """Return the name of the first tensor that this run of zeros has damaged, or None."""
    for tensor in tensors:
        first, last = max(start - tensor.start, 0), min(stop - tensor.start, tensor.size)
        if last - first <= _SLACK:
            continue
        cuts_a_row = max(-first % tensor.row_bytes, last % tensor.row_bytes) > _SLACK
        if (
            stop - start >= _LONGEST_VALID
            or (cuts_a_row and stop - start >= max(_SHORTEST_GAP, 2 * tensor.row_bytes))
            or (4 * (last - first) > tensor.size and _VITAL.search(tensor.name))
        ):
            return tensor.name
    return None
