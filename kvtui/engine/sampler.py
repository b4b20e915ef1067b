"""Choosing a token on the device. It runs after the captured graph, so a change of settings captures nothing."""

from collections import Counter

import torch
from torch import Tensor

from kvtui.messages import Sampling


def sample(logits: Tensor, sampling: Sampling, answer: list[int], uniform: float) -> Tensor:
    """logits [vocabulary], the answer's tokens so far, and a number in [0, 1) -> the next token, [1]."""
    logits = _penalised(logits, sampling, answer)
    if sampling.temperature == 0:
        return logits.argmax(-1, keepdim=True)
    shares, order = ((logits.float() - logits.max()) / max(sampling.temperature, 1e-6)).softmax(-1), None
    if 0 < sampling.top_k < len(shares):
        shares, order = shares.topk(sampling.top_k)
        shares = shares / shares.sum()
    elif sampling.top_p < 1:
        shares, order = shares.sort(descending=True)
    if sampling.top_p < 1:
        shares = shares * (shares.cumsum(-1) - shares < sampling.top_p)
    if sampling.min_p:
        shares = shares * (shares >= sampling.min_p * shares.max())
    bounds = shares.cumsum(-1, dtype=torch.float64)
    chosen = torch.searchsorted(bounds, uniform * bounds[-1:], right=True).clamp(max=len(shares) - 1)
    return chosen if order is None else order[chosen]


def _penalised(logits: Tensor, sampling: Sampling, answer: list[int]) -> Tensor:
    """The context is left out: a long one holds nearly every token, and an answer should be free to quote it."""
    presence, frequency, repeat = sampling.presence_penalty, sampling.frequency_penalty, sampling.repeat_penalty
    if not answer or (presence, frequency, repeat) == (0, 0, 1):
        return logits
    tokens, counts = torch.tensor(list(Counter(answer).items()), device=logits.device).T
    seen = logits[tokens].float()
    seen = torch.where(seen > 0, seen / repeat, seen * repeat) - presence - frequency * counts
    return logits.float().index_put((tokens,), seen)
