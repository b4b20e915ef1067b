"""Queries of real questions and answers, kept so that an index can be checked without loading the model."""

from pathlib import Path

import torch
from torch import Tensor

from kvtui.store.context import Context
from kvtui.store.faults import Damaged
from kvtui.store.manifest import FORMAT_VERSION, Versioned
from kvtui.store.tensors import read_file, save_tensors

KEPT_TOKENS = 64


class _Header(Versioned, frozen=True):
    fingerprint: str


def _path(context: Context) -> Path:
    return context.folder / "answer-queries.safetensors"


def save_answer_queries(context: Context, layers: list[Tensor]) -> None:
    """From [heads, tokens, dim] for each layer, evenly thinned."""
    tokens = layers[0].shape[1]
    kept = torch.linspace(0, tokens - 1, min(tokens, KEPT_TOKENS)).long()
    queries = torch.stack([each[:, kept].to("cpu", context.dtype) for each in layers])
    save_tensors(_path(context), {"queries": queries}, _Header(FORMAT_VERSION, context.fingerprint))


def read_answer_queries(context: Context) -> Tensor | None:
    """[layers, heads, tokens, dim]."""
    if not (path := _path(context)).exists():
        return None
    header, tensors = read_file(path, _Header)
    if header.fingerprint != context.fingerprint:
        raise Damaged(path, "it belongs to another cache")
    return tensors["queries"]
