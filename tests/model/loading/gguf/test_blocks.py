"""Each type against `gguf`'s dequantiser."""

import gguf
import numpy as np
import pytest
import torch

from kvtui.backends.weight_quant import pack_rows
from kvtui.model.loading.gguf.blocks import stored_tensor
from kvtui.model.loading.gguf.header import TensorInfo
from kvtui.model.loading.part import Part
from tests.tiny_gguf import Type, random_blocks

KEPT = ("Q4_0", "Q4_1", "Q4_K", "Q5_0", "Q5_1", "Q5_K", "Q6_K", "Q8_0", "IQ4_NL", "IQ4_XS", "MXFP4")
WIDENED = sorted(kind.name for kind in Type if hasattr(gguf.quants, kind.name) and kind.name not in (*KEPT, "BF16"))
ROWS, COLUMNS = 48, 512


def repacked(name):
    """With the file's bytes, and the largest error of a block against its largest value."""
    data = random_blocks(Type[name], ROWS, COLUMNS)
    part = Part("", data.size, lambda start, count: bytearray(data.tobytes()[start : start + count]))
    stored = stored_tensor(TensorInfo(name, (ROWS, COLUMNS), Type[name], part, 0), torch.device("cpu"))
    packed = pack_rows(stored.form, stored.shape, stored.read, torch.device("cpu"))
    expected = gguf.dequantize(data, Type[name])
    found, expected = (
        each.reshape(-1, gguf.GGML_QUANT_SIZES[Type[name]][0]) for each in (packed.unpack().numpy(), expected)
    )
    assert np.array_equal(stored.floats(17, 30), stored.floats()[17:30])
    return stored, packed.nbytes / data.size, (np.abs(found - expected).max(1) / np.abs(expected).max(1)).max()


@pytest.mark.parametrize("name", KEPT)
def test_a_listed_type_keeps_its_values_in_little_more_than_its_size(name):
    stored, growth, error = repacked(name)
    assert error <= (3 * 2**-11 if name.endswith(("_K", "_XS")) else 0)  # two levels of scale become one of 16 bits
    assert growth <= 1.15
    assert not stored.widened


@pytest.mark.parametrize("name", WIDENED)
def test_any_other_type_that_gguf_reads_loads_wider_and_says_so(name):
    stored, _, error = repacked(name)
    assert error <= (3 * 2**-11 if name in ("Q2_K", "Q3_K") else 0.57 / 127)
    assert stored.widened == name
