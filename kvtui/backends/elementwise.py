"""Batch-invariant elementwise functions: an element is rounded the same way at any position in a tensor.

On a CPU, older releases of torch compute `sigmoid`, `logaddexp` and `lerp` another way for the elements past the last
whole vector. They do not for `exp` and `log1p`.
"""

import torch
from torch import Tensor


def sigmoid(x: Tensor) -> Tensor:
    return 1 / (1 + (-x).exp_()) if x.is_cpu else torch.sigmoid(x)


def logaddexp(first: Tensor, second: Tensor) -> Tensor:
    if not first.is_cpu:
        return torch.logaddexp(first, second)
    gap = (first - second).abs_().masked_fill_(first == second, 0.0)  # equal infinities would give nan
    return torch.maximum(first, second) + gap.neg_().exp_().log1p_()


def lerp(start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    return (start * (1 - weight)).add_(end * weight) if start.is_cpu else start.lerp(end, weight)
