"""Cards that are not at hand: their kernels compile and fit, and what they lack is named."""

import json
import os
import platform
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from kvtui.backends import cards, memory
from kvtui.backends.backend import choose_backend
from kvtui.backends.sketch import Sketch, fit_key_maps, sketch_rows
from kvtui.errors import KvtuiError

# The most shared memory for one block, from NVIDIA's table of compute capabilities.
SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 120: 99}
CUDA = torch.device("cuda", 0)


def test_every_kernel_compiles_for_each_card_and_fits_its_shared_memory():
    pytest.importorskip("triton")
    # Shared memory is laid out before LLVM and ptxas optimise, which would take a quarter of the time.
    quick = dict.fromkeys(["DISABLE_LLVM_OPT", "DISABLE_PTXAS_OPT", "TRITON_DISABLE_LINE_INFO"], "1")
    program = [sys.executable, Path(__file__).with_name("cards.py"), json.dumps(SHARED_KIB)]
    done = subprocess.run(program, env=os.environ | quick | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    for capability, limit in SHARED_KIB.items():
        needs = found["shared"][str(capability)]
        unused = ["delta._chain_steps", "delta._solve_steps"] * (capability < 80)  # they are for matrix units
        assert sorted([*needs, *unused]) == found["kernels"], "cards.py must launch every kernel"
        assert {name: size for name, size in needs.items() if size > limit * 1024} == {}, f"sm_{capability}"


def pretend(monkeypatch, capability):
    monkeypatch.setattr(cards, "card_of", lambda _: cards.Card(capability, 2**16, is_real=False))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "The card")


def test_the_scan_without_int8_products_gives_the_same_estimates(monkeypatch, device):
    scan = pytest.importorskip("kvtui.backends.cuda.scan")
    if device.type == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off")
    torch.manual_seed(0)
    keys, query = torch.randn(1, 600, 128, device=device), torch.randn(10, 1, 128, device=device)
    forward, unmap = fit_key_maps(keys, torch.randn(1, 300, 128, device=device))
    sketch = Sketch(*sketch_rows(keys, forward), unmap)
    expected = scan.scan(query, sketch, 0.1)
    monkeypatch.setattr(scan, "_products", lambda _: "float16")
    assert torch.equal(scan.scan(query, sketch, 0.1).peaks, expected.peaks)


def test_wide_heads_attend_in_smaller_tiles_without_matrix_units(monkeypatch, device):
    dense = pytest.importorskip("kvtui.backends.cuda.dense")
    if device.type == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off")
    pretend(monkeypatch, 75)
    torch.manual_seed(0)
    query, (keys, values) = torch.randn(6, 1, 512, device=device), torch.randn(2, 1, 40, 512, device=device).half()
    expected = (0.05 * query.double() @ keys.double().mT).softmax(-1) @ values.double()
    torch.testing.assert_close(dense.attend(query, keys, values, 0.05, 40).out, expected.float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("built", "runs", "refused"),
    [
        (["sm_75", "sm_80", "sm_86", "sm_90a", "sm_120"], [75, 86, 89, 90, 121], [61, 70, 100, 130]),
        (["sm_70", "sm_90", "compute_90"], [70, 75, 120], [61, 86]),
    ],
)
def test_a_card_that_torch_has_no_code_for_is_named(monkeypatch, built, runs, refused):
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for capability in runs:
        pretend(monkeypatch, capability)
        cards.require_supported(CUDA)
    for capability in refused:
        pretend(monkeypatch, capability)
        with pytest.raises(KvtuiError, match=rf"no code for The card \(sm_{capability}\).*--device cpu"):
            cards.require_supported(CUDA)


def failing_driver(monkeypatch, words):
    """As torch's `c10/cuda/CUDAFunctions.cpp` behaves: counting only warns, and starting raises."""

    def count():
        warnings.warn(f"CUDA initialization: {words}", stacklevel=1)
        return False

    def start():
        raise RuntimeError(words)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.2")
    monkeypatch.setattr(torch.cuda, "is_available", count)
    monkeypatch.setattr(torch.cuda, "init", start)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # NVML still sees the card


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", [None, "cuda"])
@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("The NVIDIA driver on your system is too old (found version 12040). Please", r"CUDA 12\.4.*13\.2.*Update"),
        ("Error 803: system has unsupported display driver / cuda driver combination", "Error 803.*nvidia-smi"),
    ],
)
def test_a_driver_that_cannot_start_cuda_is_named(monkeypatch, words, said, name):
    pytest.importorskip("triton")
    failing_driver(monkeypatch, words)
    with pytest.raises(KvtuiError, match=f"{said}.*--device cpu"):
        choose_backend(name)
    assert choose_backend("cpu").name == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not cards.has_card()


@pytest.mark.parametrize("words", ["Found no NVIDIA driver on your system.", "No CUDA GPUs are available"])
def test_a_machine_without_a_card_is_no_fault(monkeypatch, words):
    failing_driver(monkeypatch, words)
    assert not cards.has_card()


@pytest.mark.parametrize("name", [None, "cuda"])
def test_an_amd_card_is_refused_before_any_kernel(monkeypatch, name):
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.version, "hip", "7.1.25424")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(KvtuiError, match=r"ROCm \(HIP 7\.1\.25424\).*--device cpu"):
        choose_backend(name)
    assert choose_backend("cpu").name == "cpu"


def test_bfloat16_is_refused_before_ampere(monkeypatch):
    cards.require_dtype(torch.device("cpu"), "bfloat16")
    pretend(monkeypatch, 75)
    cards.require_dtype(CUDA, "float16")
    with pytest.raises(KvtuiError, match="no bfloat16"):
        cards.require_dtype(CUDA, "bfloat16")


@pytest.mark.parametrize(
    ("release", "words", "cause"),
    [
        ("6.6.87.2-microsoft-standard-WSL2", "out of memory", "WSL2 limits pinned memory, whatever RAM is free"),
        ("6.8.0-generic", "out of memory", "the driver's or the system's limit on pinned memory is reached"),
        ("6.8.0-generic", "operation not supported", "CUDA says: operation not supported"),
    ],
)
def test_a_refused_pinning_names_its_true_cause(monkeypatch, release, words, cause):
    def refuse(*_, **__):
        raise RuntimeError(words)

    runtime = SimpleNamespace(
        cudaHostRegister=lambda *_: 2, cudaError=SimpleNamespace(success=0), cudaGetErrorString=lambda _: words
    )
    monkeypatch.setattr(platform, "release", lambda: release)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch, "empty", refuse)
    monkeypatch.setattr(torch, "zeros", refuse)
    for pin in (memory.pinned_empty, memory.pinned_briefly):
        with pytest.raises(memory.CannotPin) as refusal:
            pin([500, 1000], torch.float32)
        assert str(refusal.value) == f"2.0 MB of RAM could not be pinned: {cause}."
