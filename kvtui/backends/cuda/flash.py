"""A prefill's attention with its log-sum-exp, from whichever library is right and fastest in a trial on this card."""

import functools
import hashlib
import importlib.metadata
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
import torch
from torch import Tensor
from triton.runtime.cache import get_cache_manager

from kvtui.backends import cards
from kvtui.backends.partial import Partial, merge

# Each takes [1, heads, tokens, dim] tensors, whether the mask is causal, and the scale. Causal calls are square,
# where the libraries' different alignments of the mask agree.
Attention = Callable[[Tensor, Tensor, Tensor, bool, float], tuple[Tensor, Tensor]]

_VERSION = 1  # of a kept trial
_TRIAL_HEADS, _TRIAL_KEYS, _TRIAL_ROUNDS = 4, 8192, 5
_TOLERANCE = 2e-2  # two right kernels differ by the rounding of their 16-bit weights and outputs
# cuDNN builds a plan for each new shape, so it gets only whole chunks of queries, and keys in runs of these lengths.
_PLANNED_ROWS, _PLANNED_KEYS = 4096, (65536, 8192)
_WIDEST_FLASH_HEAD = 256  # Gemma 4's have 512 dimensions
CUDNN = "cuDNN"


def _sdpa_flash(query: Tensor, keys: Tensor, values: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    return torch.ops.aten._scaled_dot_product_flash_attention(query, keys, values, is_causal=causal, scale=scale)[:2]


def _sdpa_efficient(query: Tensor, keys: Tensor, values: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    efficient = torch.ops.aten._scaled_dot_product_efficient_attention
    out, lse = efficient(query, keys, values, None, True, is_causal=causal, scale=scale)[:2]
    return out, lse[..., : query.shape[2]]  # padded to a multiple of 32


def _cudnn(query: Tensor, keys: Tensor, values: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    cudnn = torch.ops.aten._scaled_dot_product_cudnn_attention
    out, lse = cudnn(query, keys, values, None, True, is_causal=causal, scale=scale)[:2]
    return out, lse.view(query.shape[:3])


def _flash_attn_2(query: Tensor, keys: Tensor, values: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    from flash_attn import flash_attn_func

    tensors = (rows.transpose(1, 2) for rows in (query, keys, values))
    out, lse, _ = flash_attn_func(*tensors, softmax_scale=scale, causal=causal, return_attn_probs=True)
    return out.transpose(1, 2), lse


def _flash_attn_4(query: Tensor, keys: Tensor, values: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    from flash_attn.cute import flash_attn_func

    tensors = (rows.transpose(1, 2) for rows in (query, keys, values))
    out, lse = flash_attn_func(*tensors, softmax_scale=scale, causal=causal, return_lse=True)
    return out.transpose(1, 2), lse


_LIBRARIES: dict[str, Attention] = {
    "SDPA (flash)": _sdpa_flash,
    "SDPA (memory-efficient)": _sdpa_efficient,
    CUDNN: _cudnn,
    "flash-attn": _flash_attn_2,
    "flash-attn-4": _flash_attn_4,
}


class Trial(msgspec.Struct, frozen=True):
    rates: dict[str, float]  # operations a second of each library that was right. Empty where there is no choice
    refused: dict[str, str]  # the others, with the cause
    standard: str  # what they were checked against

    def fastest(self, is_planned: bool) -> str:
        names = [name for name in self.rates if is_planned or name != CUDNN]
        return max(names, key=self.rates.__getitem__, default=self.standard)

    def __str__(self) -> str:
        found = [f"{name} {rate / 1e12:.0f} TFLOP/s" for name, rate in self.rates.items()]
        found += [f"{name} {cause}" for name, cause in self.refused.items()]
        return self.fastest(is_planned=True) + f". In a trial on this card: {'; '.join(found)}" * bool(found)


def _versions() -> dict[str, str]:
    """Of the libraries that can stand in for SDPA's flash kernel."""
    optional = "flash-attn", "flash-attn-4"
    installed = {name: each.version for name in optional for each in importlib.metadata.distributions(name=name)}
    return {CUDNN: str(torch.backends.cudnn.version()), **installed}


def _seconds(work: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def compare(standard: str, others: list[str], query: Tensor, keys: Tensor, values: Tensor) -> Trial:
    """Times each library that gives what the standard one gives, with and without a causal mask."""
    rates, refused, scale = {}, {}, 2 * query.shape[-1] ** -0.5

    def results(name: str) -> Iterator[Tensor]:
        for causal in (False,) if name == CUDNN else (False, True):
            yield from (each.float() for each in _LIBRARIES[name](query, keys, values, causal, scale))

    for name in (standard, *others):
        try:
            pairs = zip(results(name), results(standard), strict=False)
            if not all((found - right).norm() <= _TOLERANCE * (right - right.mean()).norm() for found, right in pairs):
                refused[name] = "gave other results"
                continue
        except torch.OutOfMemoryError:  # that says nothing of the library
            raise
        except Exception as error:  # each has its own ways to refuse a card or a head size
            refused[name] = f"failed ({type(error).__name__}: {str(error).partition(chr(10))[0][:120]})"
            continue
        work = functools.partial(_LIBRARIES[name], query, keys, values, False, scale)
        rates[name] = 4 * query.numel() * keys.shape[2] / min(_seconds(work) for _ in range(_TRIAL_ROUNDS))
    return Trial(rates, refused, standard)


@functools.cache
def trial(device: torch.device, dtype: torch.dtype, dim: int) -> Trial:
    """Kept beside Triton's compiled kernels, so that every prefill on this machine rounds alike."""
    # Flash kernels need 16 bits and Ampere.
    if dtype == torch.float32 or not cards.has_bfloat16(device) or dim > _WIDEST_FLASH_HEAD:
        return Trial({}, {}, "SDPA (memory-efficient)")
    versions = _versions()
    key = repr((_VERSION, torch.cuda.get_device_name(device), torch.__version__, versions, dtype, dim))
    kept = get_cache_manager(hashlib.sha256(key.encode()).hexdigest())
    if path := kept.get_file("attention.json"):
        return msgspec.json.decode(Path(path).read_bytes(), type=Trial)
    draw, size = torch.Generator(device).manual_seed(0), (3, 1, _TRIAL_HEADS, _TRIAL_KEYS, dim)
    found = compare("SDPA (flash)", list(versions), *torch.randn(size, generator=draw, device=device, dtype=dtype))
    kept.put(msgspec.json.encode(found), "attention.json")
    return found


def _call(name: str, query: Tensor, keys: Tensor, values: Tensor, causal: bool, scale: float) -> Partial:
    out, lse = _LIBRARIES[name](query[None], keys[None], values[None], causal, scale)
    return Partial(out[0].float(), lse[0])


def attend_causal(query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Partial:
    name = trial(query.device, keys.dtype, keys.shape[2]).fastest(is_planned=False)
    return _call(name, query, keys, values, True, scale)


def runs(chosen: Trial, rows: int, length: int, can_plan: bool = True) -> Iterator[tuple[str, slice]]:
    """Which library takes which keys."""
    start = 0
    if can_plan and rows % _PLANNED_ROWS == 0 and chosen.fastest(is_planned=True) == CUDNN:
        for size in _PLANNED_KEYS:
            while length - start >= size:
                yield CUDNN, slice(start, start := start + size)
    if start < length:
        yield chosen.fastest(is_planned=False), slice(start, length)


def attend(query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Partial:
    """All have the same heads."""
    chosen, can_plan = trial(query.device, keys.dtype, keys.shape[2]), len(keys) * keys.stride(0) < 2**31
    each = runs(chosen, query.shape[1], keys.shape[1], can_plan)
    return functools.reduce(
        merge, (_call(name, query, keys[:, run], values[:, run], False, scale) for name, run in each)
    )
