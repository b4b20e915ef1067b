"""The vector instructions on processors that this machine is not. Each runs in a process with another numba target."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="the targets are x86-64's")


def convert_every_float16():
    import numpy as np
    from numba import njit

    from kvtui.backends.cpu import simd

    @njit
    def widen(kind, row, floats):
        for at in range(0, len(floats), simd.NARROW):
            simd.store(floats, at, simd.load_row_narrow(kind, simd.as_bytes(simd.start_of(row)), at, len(floats)))

    @njit
    def narrow(floats, halves):
        for at in range(0, len(floats), simd.LANES):
            simd.store_row(simd.FLOAT16, simd.as_bytes(simd.start_of(halves)), at, simd.load(floats, at))

    halves, floats = np.arange(2**16, dtype=np.uint16), np.empty(2**16, np.float32)
    widen(simd.FLOAT16, halves, floats)
    np.testing.assert_array_equal(floats, halves.view(np.float16))
    ties = floats / 2 + np.roll(floats, 1) / 2
    anything = np.random.default_rng(0).integers(2**32, size=2**16, dtype=np.uint32).view(np.float32)
    for given in (floats, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), anything, floats * 0 + 65520):
        narrow(given, halves)
        np.testing.assert_array_equal(halves.view(np.float16), given.astype(np.float16))
    widen(simd.INT8, np.concatenate([np.arange(32, dtype=np.int8), np.float16([-0.25]).view(np.int8)]), floats[:32])
    assert floats[:8].tolist() == [-0.25 * level for level in range(8)]


def arm_assembly(code):
    import llvmlite.binding as llvm

    assert "llvm.x86" not in code
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    for triple in ("aarch64-unknown-linux-gnu", "arm64-apple-darwin"):
        machine = llvm.Target.from_triple(triple).create_target_machine()
        module = llvm.parse_assembly(re.sub(r'"target-(cpu|features)"="[^"]*"', "", code))
        module.triple, module.data_layout = triple, str(machine.target_data)
        yield machine.emit_assembly(module)


def emit_for_arm():
    import numpy as np
    from numba import njit, typeof

    from kvtui.backends.cpu import microkernel, scan
    from kvtui.backends.cpu import simd as s

    six_rows = microkernel.make_microkernel(microkernel.MICRO_ROWS, prefetches=True)

    @njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)  # numba's reference counts are for this CPU
    def everything(x, stored, kind):
        floats, codes = s.start_of(x), s.start_of(stored)
        s.prefetch(x, 16)
        s.prefetch_far(codes, 16)
        a, b = s.load_narrow(x, 0), s.load_row_narrow(kind, codes, 0, 32)
        a = s.exp(s.totals((a, b, a, b, s.minimum(a, b), s.maximum(a, b), s.swap_halves(a), s.splat_narrow(x[0]))))
        s.store_totals(floats, scan.nibble_products(codes, codes + 3, len(x)))
        row = s.finite_or(s.load_row(kind, codes, len(x), len(stored)), s.load(floats, 0))
        s.store_largest(floats, (row, s.rough_exp(row), s.linear_exp(row), row))
        x[9] = s.largest(s.store_levels(codes, row, row)) + s.at_least(row, s.splat(x[1]))
        s.store_row(kind, codes, 0, row)
        s.store(x, 0, s.fma(s.load_wide(x, 0), s.exp2(s.load_wide(x, 1)), s.sigmoid(s.splat_wide(x[2]))))
        six_rows((x, 0, len(x), 1), (x, 8, len(stored)), (x, 16, s.load_wide(x, 0)), None)
        return s.total(a) + s.count_bits(s.at_least(a, b))

    everything.compile((typeof(np.zeros(1, "f4")), typeof(np.zeros(1, "u1")), typeof(0)))
    for assembly in arm_assembly(*everything.inspect_llvm().values()):
        assert "fmla" in assembly and "fcvtl" in assembly
        assert not (calls := re.findall(r"\bbl\s+\S+", assembly)), calls  # numba may lack a runtime function


def multiply_packed_weights():
    """Without AVX2 the products are portable IR, which must also compile for Arm."""
    import numpy as np
    import torch
    from numba import njit

    from kvtui.backends.cpu import jit, weight_formats
    from tests.backends.formats import KINDS, random_matrix, relative

    @njit(no_cfunc_wrapper=True, _nrt=False)
    def product(matrix, x, rounded, tokens, out):
        for block in range(3 * tokens):
            weight_formats.round_block((x + 128 * block, rounded + 4 * weight_formats.ROUNDED * block))
        weight_formats.multiply_tile((matrix, 0, x, rounded, tokens, out))

    torch.manual_seed(0)
    x, rounded, out = torch.randn(2, 96), np.empty(6 * weight_formats.ROUNDED, np.int32), torch.empty(2, 16)
    for form in KINDS.values():
        packed, values = random_matrix(form, 16, 96)
        matrix = weight_formats.record(packed)
        for tokens in (1, 2):  # one token has a loop of its own
            product(matrix.ctypes.data, x.data_ptr(), rounded.ctypes.data, tokens, out.zero_().data_ptr())
            assert relative(out[:tokens], x[:tokens].double() @ values.T) < 1e-4, (form, tokens)
    if "+avx2" not in jit.FEATURES:
        for assembly in arm_assembly(*product.inspect_llvm().values()):
            assert "smlal" in assembly and "tbl" in assembly
            assert not (calls := re.findall(r"\bbl\s+(?!\S*(?:Py|numba|product))\S+", assembly)), calls


def multiply_int16():
    import numpy as np
    from numba import njit

    from kvtui.backends.cpu import activation_quant as quant
    from kvtui.backends.cpu import microkernel, simd

    one_row = microkernel.make_microkernel(1)

    @njit
    def product(x, panel, step, out):
        quant.round_row(x, x, step)
        steps = quant.round_vectors(panel, 0, len(x), quant.sum_squares(panel, 0, len(x)))
        one_row((x, 0, 0, 1), (panel, 0, len(x) // 2), (out, 0, None), (step, 0, 0, steps))

    panel = np.random.default_rng(0).standard_normal((quant.ROUNDING_GROUP, simd.WIDE), np.float32)
    x, out = panel[:, 0].copy(), np.empty(simd.WIDE, np.float32)
    expected = x.astype(np.float64) @ panel
    product(x, panel, np.empty(1, np.float32), out)
    np.testing.assert_allclose(out, expected, atol=0.01)


def multiply_nibbles():
    import numpy as np
    from numba import njit

    from kvtui.backends.cpu import scan, simd

    @njit
    def product(codes, levels, out):
        for row, sums in enumerate(scan.nibble_products(simd.start_of(codes), simd.start_of(levels), 64)):
            simd.store(out, row * simd.LANES, sums)

    draw, out = np.random.default_rng(0), np.empty((4, 16), np.float32)
    codes, levels = draw.integers(256, size=(8, 16, 4), dtype=np.uint8), draw.integers(-127, 128, (4, 2, 8, 4), np.int8)
    product(codes, levels, out)
    assert (out == np.einsum("hwlb,rhwb->rl", np.stack([codes & 15, codes >> 4]), levels, dtype=int)).all()


def as_with_avx2():
    multiply_nibbles()
    multiply_packed_weights()
    multiply_int16()


def as_on_arm():
    emit_for_arm()
    multiply_packed_weights()


def has_avx2():
    from llvmlite.binding import get_host_cpu_features

    return get_host_cpu_features().get("avx2", False)


@pytest.mark.parametrize(
    ("check", "features"),
    [
        pytest.param(convert_every_float16, "", id="no-f16c"),
        pytest.param(as_on_arm, "+avx,+f16c", id="arm"),
        pytest.param(
            as_with_avx2,
            "+avx,+avx2,+fma,+f16c",
            id="avx2",
            marks=pytest.mark.skipif(not has_avx2(), reason="needs AVX2"),
        ),
    ],
)
def test_another_processor(check, features):
    """With F16C and without AVX2, the instructions take the branches that they take on Arm."""
    target = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features}
    command = [sys.executable, "-m", "tests.backends.test_other_processors", check.__name__]
    done = subprocess.run(
        command, env=os.environ | target, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    globals()[sys.argv[1]]()
