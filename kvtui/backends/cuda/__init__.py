"""The kernels for CUDA. None waits for the host, so each can be captured in a graph."""

import torch
from torch import Tensor

from kvtui.backends import reference
from kvtui.backends.cuda import dense, flash
from kvtui.backends.cuda.digesting import digest as digest
from kvtui.backends.cuda.layers import normalise as normalise
from kvtui.backends.cuda.live import decode_attention as decode_attention
from kvtui.backends.cuda.quant_matmul import fused_moe as fused_moe
from kvtui.backends.cuda.quant_matmul import look_up_packed as look_up_packed
from kvtui.backends.cuda.quant_matmul import multiply as multiply
from kvtui.backends.cuda.rows import attend_picks, score_rows
from kvtui.backends.cuda.searching import in_chunks
from kvtui.backends.cuda.searching import search as search
from kvtui.backends.cuda.strongest import Tracker
from kvtui.backends.cuda.tailm import add_tail as add_tail
from kvtui.backends.cuda.tailq import SampledValues
from kvtui.backends.digest import likeliest as likeliest
from kvtui.backends.kv_quant import bits_of
from kvtui.backends.memory import pinned_empty
from kvtui.backends.partial import Partial, Picks, by_group, empty_partial
from kvtui.backends.sketch import TAIL_SAMPLES, Sketch

SEARCH = "Triton 4-bit scan"
TAIL = f"{TAIL_SAMPLES:,} values sampled"
TOP_N = "torch.topk + Triton"


def dense_name(dtype: torch.dtype) -> str:
    return "Triton"


def attend(query: Tensor, keys: Tensor, values: Tensor, scale: float, length: int | Tensor | None = None) -> Partial:
    length = keys.shape[1] if length is None else length
    if isinstance(length, int) and length == 0:
        return empty_partial(query)
    if isinstance(length, Tensor) or bits_of(keys) or query.shape[1] <= dense.EXACT_TOKENS:
        return dense.attend(query, keys, values, scale, length)
    rows = by_group(query, len(keys)).to(keys.dtype)
    found = flash.attend(rows, keys[:, :length], values[:, :length], scale)
    return Partial(found.out.reshape(query.shape), found.lse.reshape(query.shape[:2]))


def attend_causal(query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Partial:
    if query.shape[1] <= dense.EXACT_TOKENS:
        keys, values = keys.float(), values.float()
    keys, values = (rows.repeat_interleave(len(query) // len(rows), dim=0) for rows in (keys, values))
    return flash.attend_causal(query.to(keys.dtype), keys, values, scale)


def tracker(layers: int, heads: int, n: int, opening: int, queries: int = 1) -> Tracker:
    return Tracker(layers, n, opening, queries, attend)


def top_n(query: Tensor, keys: Tensor, values: Tensor, n: int, scale: float) -> Partial:
    def exact(chunk: Tensor) -> Tensor:
        if keys.dtype == torch.float32:
            return reference.scores(chunk, keys, scale)
        rows = by_group(chunk, len(keys)).to(keys.dtype)
        return torch.bmm(rows, keys.mT, out_dtype=torch.float32).view(*chunk.shape[:2], -1)

    chunks = in_chunks(query, *keys.shape[:2])
    positions = torch.cat([exact(chunk).topk(min(n, keys.shape[1])).indices for chunk in chunks], dim=1)
    return attend_picks(query, Picks(positions, score_rows(query, keys, positions, scale)), values)


def prepare(keys: Sketch, with_ends: bool) -> tuple[Sketch, bool]:
    return keys.to(keys.unmap.device), with_ends


def prepare_tail(values: Sketch, in_ram: bool) -> SampledValues:
    values = values.to(values.unmap.device)
    codes = pinned_empty(values.codes.shape, torch.uint8).copy_(values.codes) if in_ram else values.codes
    return SampledValues(values._replace(codes=codes))
