"""Attention over one set of keys, in a form that merges exactly with attention over another."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kvtui.backends.elementwise import lerp, logaddexp, sigmoid

# Gives the live tokens' lse [heads, queries]. On CUDA a call may wait for another stream, so a kernel calls it late.
LiveLse = Callable[[], Tensor]


class Picks(NamedTuple):
    positions: Tensor  # [heads, queries, n] int64, in no order
    scores: Tensor  # [heads, queries, n] float32, scaled


class Partial(NamedTuple):
    out: Tensor  # [heads, queries, dim] float32
    lse: Tensor  # [heads, queries] float32: the log of the set's softmax mass
    picks: Picks | None = None
    read: Tensor | None = None  # the lse without the tail, where the keys read exactly are not the picks
    error: Tensor | None = None  # [heads, queries] float32: the expected squared error of `out`, where it is predicted
    rows: Tensor | None = None  # [heads, queries] int32: how many rows were read exactly, where that varies


def empty_partial(query: Tensor) -> Partial:
    out = torch.zeros_like(query, dtype=torch.float32, memory_format=torch.contiguous_format)
    return Partial(out, out.new_full(query.shape[:-1], -torch.inf))


def merge(first: Partial, second: Partial) -> Partial:
    """Attention over the union of two disjoint sets of keys. The picks and the count of rows are the first's."""
    share = sigmoid(second.lse - first.lse).nan_to_num_(0.0)  # two empty sets give nan
    out, lse = lerp(first.out, second.out, share[..., None]), logaddexp(first.lse, second.lse)
    error = None if first.error is None else first.error * (1 - share).square()
    if second.error is not None:
        error = second.error * share.square() + (0 if error is None else error)
    return Partial(out, lse, first.picks, None, error, first.rows)


def with_sink(partial: Partial, sink: Tensor | None) -> Partial:
    """Merge in a learned sink [heads, 1]: the partial of one key whose score is fixed and whose value is zero."""
    if sink is None:
        return partial
    return Partial(partial.out * torch.sigmoid(partial.lse - sink)[..., None], torch.logaddexp(partial.lse, sink))


def join_queries(parts: list[Partial]) -> Partial:
    """Partials of some queries each -> the partial of all those queries."""
    if len(parts) == 1:
        return parts[0]
    out, lse, picks, *rest = zip(*parts, strict=True)
    joined_picks = picks[0] and Picks(*(torch.cat(each, 1) for each in zip(*picks, strict=True)))
    optional = (None if each[0] is None else torch.cat(each, 1) for each in rest)
    return Partial(torch.cat(out, 1), torch.cat(lse, 1), joined_picks, *optional)


def split_queries(whole: Partial, counts: list[int]) -> list[Partial]:
    """The inverse of `join_queries`, into contiguous parts."""
    if len(counts) == 1:
        return [whole]

    def split(field: Tensor | None) -> list:
        return [None] * len(counts) if field is None else [part.contiguous() for part in field.split(counts, dim=1)]

    picks = map(Picks, *map(split, whole.picks)) if whole.picks else split(None)
    return list(map(Partial, split(whole.out), split(whole.lse), picks, *map(split, whole[3:])))


def relative_error(found: Tensor, exact: Tensor) -> Tensor:
    """Two outputs [heads, queries, dim] -> [heads, queries]."""
    return (found - exact).norm(dim=-1) / exact.norm(dim=-1).clamp(min=1e-12)


def by_group(query: Tensor, kv_heads: int) -> Tensor:
    """[heads, queries, ...] -> [kv_heads, group * queries, ...]: the rows that share one KV head."""
    return query.reshape(kv_heads, -1, *query.shape[2:])
