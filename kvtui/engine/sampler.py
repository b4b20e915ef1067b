"""The sampler. It runs on the device but outside the CUDA graph, so a change of settings needs no new capture."""

import numpy as np
import torch
from torch import Tensor

from kvtui.messages import Sampling


def is_plain_greedy(sampling: Sampling) -> bool:
    return sampling.temperature == 0 and not _has_penalties(sampling)


def _has_penalties(sampling: Sampling) -> bool:
    return (sampling.presence_penalty, sampling.frequency_penalty, sampling.repeat_penalty) != (0, 0, 1)


def sample(logits: Tensor, sampling: Sampling, answer: list[int], uniform: float) -> Tensor:
    """logits [vocabulary], the answer's tokens so far, and a number in [0, 1) -> the next token, [1].

    On a GPU it does not wait for the logits.
    """
    logits, order = _penalised(logits, sampling, answer), None
    if sampling.temperature == 0:
        return logits.argmax(-1, keepdim=True)
    if 0 < sampling.top_k < len(logits):
        logits, order = logits.topk(sampling.top_k)
    shares = ((logits.float() - logits.max()) / max(sampling.temperature, 1e-6)).softmax(-1)
    if order is None and sampling.top_p < 1:
        shares, order = _sorted(shares, sampling.top_p)
    if sampling.top_p < 1:
        shares = shares * (shares.cumsum(-1) - shares < sampling.top_p)
    if sampling.min_p:
        shares = shares * (shares >= sampling.min_p * shares.max())
    bounds = shares.cumsum(-1, dtype=torch.float64)
    chosen = torch.searchsorted(bounds, uniform * bounds[-1:], right=True).clamp(max=len(shares) - 1)
    return chosen if order is None else order[chosen]


def _sorted(shares: Tensor, top_p: float) -> tuple[Tensor, Tensor]:
    """Sort in descending order. A full sort takes a CPU half a step, so it first drops what top-p surely would."""
    if shares.device.type != "cpu":
        return shares.sort(descending=True, stable=True)
    tokens = (~(shares < (1 - top_p) / len(shares))).nonzero()[:, 0]  # all the others add up to less than 1 - top_p
    shares, order = shares[tokens].sort(descending=True, stable=True)
    return shares, tokens[order]


def _penalised(logits: Tensor, sampling: Sampling, answer: list[int]) -> Tensor:
    """Penalise the answer's own tokens only. A long context holds nearly every token, and may be quoted."""
    presence, frequency, repeat = sampling.presence_penalty, sampling.frequency_penalty, sampling.repeat_penalty
    if not answer or not _has_penalties(sampling):
        return logits
    counted = np.array(np.unique(answer, return_counts=True), np.int64)
    tokens, counts = torch.from_numpy(counted).to(logits.device, non_blocking=True)
    seen = logits[tokens].float()
    seen = torch.where(seen > 0, seen / repeat, seen * repeat) - presence - frequency * counts
    return logits.float().index_put((tokens,), seen)
