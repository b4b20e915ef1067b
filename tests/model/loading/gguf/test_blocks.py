"""Each type against `gguf`'s dequantiser."""

import gguf
import pytest
import torch

from kvtui.backends.weight_quant import pack_rows
from tests.backends.formats import GGUF_TYPES, random_gguf_tensor

CPU, ROWS, COLUMNS = torch.device("cpu"), 37, 512
EXACT = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "MXFP4", "NVFP4", "TQ1_0", "TQ2_0")
NARROW_ON_A_CPU = {*EXACT[:8], "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"}


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("name", GGUF_TYPES)
def test_a_type_keeps_its_values_and_its_size_or_says_that_it_is_wider(name, compact):
    stored, expected = random_gguf_tensor(name, ROWS, COLUMNS, compact)
    packed = pack_rows(stored.form, stored.shape, stored.read, CPU)
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]

    def error(found):
        return ((found - expected).view(-1, weights).abs().amax(1) / expected.view(-1, weights).abs().amax(1)).max()

    assert error(stored.floats()) <= 2**-22 and torch.equal(stored.floats(17, 30), stored.floats()[17:30])
    # On a CPU, two levels of scale become one of 16 bits.
    assert error(packed.unpack()) <= (0 if name in EXACT else 2**-22 if compact else 3 * 2**-11)
    assert packed.nbytes == sum(
        part.nbytes for part in (packed.codes, packed.scales, packed.offsets) if part is not None
    )
    is_narrow = name != "IQ1_S" if compact else name in NARROW_ON_A_CPU
    assert (packed.nbytes / 48 <= 1.15 * COLUMNS / weights * size) == is_narrow
    assert stored.widened == ("" if is_narrow else name)


@pytest.mark.parametrize("name", ["Q4_K", "IQ3_S", "TQ2_0"])
def test_heads_are_reordered_without_widening_their_blocks(name):
    (stored, expected), order = random_gguf_tensor(name, 16, COLUMNS, compact=True), torch.tensor([2, 0, 3, 1])
    moved = stored.columns(128, order)
    packed = pack_rows(moved.form, moved.shape, moved.read, CPU)
    torch.testing.assert_close(packed.unpack(), expected.view(16, 4, 128)[:, order].flatten(1))
    assert packed.nbytes < 1.04 * stored.form.nbytes(16, COLUMNS)
