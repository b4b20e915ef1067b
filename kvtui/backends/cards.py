"""What differs between NVIDIA GPUs: whether torch runs on one, its dtypes, and what the kernels may use."""

import functools
import os
import re
import warnings
from typing import NamedTuple

import torch

from kvtui.errors import KvtuiError


class Card(NamedTuple):
    capability: int  # 90 is sm_90
    shared_bytes: int  # the most that one program may take
    is_real: bool = True  # Triton's interpreter runs no assembly

    @property
    def has_matrix_units(self) -> bool:
        """Whether Triton uses tensor cores. Before Ampere it unrolls a product into scalar ones, and has no int8."""
        return self.capability >= 80

    @property
    def starts_early(self) -> bool:
        """Whether it has programmatic dependent launch: a kernel can start before the previous one ends."""
        return self.capability >= 90


INTERPRETER = Card(80, 2**16, is_real=False)
# How torch says that the machine has no NVIDIA card at all. Containers may have only a stub of the driver.
_NO_CARD = re.compile("Found no NVIDIA driver|No CUDA GPUs are available|stub library")


@functools.cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return INTERPRETER
    found = torch.cuda.get_device_properties(device)
    return Card(10 * found.major + found.minor, found.shared_memory_per_block_optin)


def has_bfloat16(device: torch.device) -> bool:
    return card_of(device).capability >= 80


def require_dtype(device: torch.device, dtype: str) -> None:
    if dtype == "bfloat16" and not has_bfloat16(device):
        raise KvtuiError(f"{_named(device)} has no bfloat16, which came with sm_80. Use --dtype float16 or float32.")


def has_card() -> bool:
    """Whether there is a GPU. Raises if there is one but CUDA cannot start, where torch only warns and finds none."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "CUDA initialization")
        if torch.cuda.is_available():
            return True
    if torch.version.cuda is None or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    try:
        torch.cuda.init()
    except RuntimeError as error:
        if _NO_CARD.search(str(error)):
            return False
        raise _cannot_start(str(error)) from error
    return True


def _cannot_start(cause: str) -> KvtuiError:
    if found := re.search(r"too old \(found version (\d+)\)", cause):
        driver = f"{int(found[1]) // 1000}.{int(found[1]) % 1000 // 10}"  # 12040 is 12.4
        return KvtuiError(
            f"The NVIDIA driver is too old: it is for CUDA {driver}, and this build of torch is for CUDA "
            f"{torch.version.cuda}. Update the driver, install a torch for CUDA {driver.partition('.')[0]} from "
            "pytorch.org, or use --device cpu."
        )
    return KvtuiError(
        f"The NVIDIA driver could not start CUDA {torch.version.cuda}: {cause.strip().splitlines()[0].rstrip('.')}. "
        "Check it with nvidia-smi, restart the machine if it was just updated, or use --device cpu."
    )


def require_supported(device: torch.device) -> None:
    """torch itself only warns, and then fails at its first kernel with "no kernel image"."""
    if torch.version.hip:  # it calls AMD's cards "cuda" too
        raise KvtuiError(
            f"This build of torch is for AMD's ROCm (HIP {torch.version.hip}), and kvtui's GPU kernels hold NVIDIA's "
            "assembly. Use --device cpu, or an NVIDIA card with a CUDA build of torch."
        )
    if not has_card():  # torch counts cards through NVML, which works without CUDA
        raise KvtuiError("CUDA finds no card that it can use. Check it with nvidia-smi, or use --device cpu.")
    capability, listed = card_of(device).capability, torch.cuda.get_arch_list()
    built = [(kind, int(number)) for kind, number in re.findall(r"(sm|compute)_(\d+)", " ".join(listed))]
    # Machine code runs on later cards of its generation, and PTX ("compute") on all later ones.
    runs = (number <= capability and (kind == "compute" or number // 10 == capability // 10) for kind, number in built)
    if built and not any(runs):
        raise KvtuiError(
            f"This build of torch has no code for {_named(device)}, only for {', '.join(listed)}. "
            "Install one that has, from pytorch.org, or use --device cpu."
        )


def _named(device: torch.device) -> str:
    return f"{torch.cuda.get_device_name(device)} (sm_{card_of(device).capability})"
