"""Files of the right size that a download did not fill."""

import re

import numpy as np
import pytest

from kvtui.errors import KvtuiError
from kvtui.model.loading.part import Part
from kvtui.model.loading.zeros import Extent, require_downloaded
from tests.loaded import load, logit_error
from tests.tiny_gguf import Type, tiny_model, write_model


@pytest.mark.parametrize("kind", ["gguf", "safetensors"])
@pytest.mark.parametrize(("first", "last"), [(2 / 3, 1), (0.4, 0.6)])
def test_an_unfinished_download_is_refused_by_name(kind, first, last, tiny, tmp_path):
    if kind == "gguf":
        model = path = write_model(tmp_path / "tiny.gguf", tiny_model("llama"), Type.Q8_0)
    else:
        for each in tiny["llama"].iterdir():
            (tmp_path / each.name).write_bytes(each.read_bytes())
        model, path = tmp_path, tmp_path / "model.safetensors"
    data = np.fromfile(path, np.uint8)
    data[int(first * len(data)) : int(last * len(data))] = 0
    data.tofile(path)
    with pytest.raises(KvtuiError, match=rf"{re.escape(str(path))} is damaged: .* zeros .* unfinished download"):
        load(model)


def test_zeros_that_a_model_was_saved_with_are_loaded(tmp_path):
    model = tiny_model("llama")
    layer = model.model.layers[1]
    for zeros in (layer.self_attn.o_proj.weight, layer.mlp.down_proj.weight, layer.mlp.up_proj.weight[64:]):
        zeros.zero_()
    model.model.layers[0].mlp.down_proj.weight[:, 32:] = 0
    model.model.embed_tokens.weight[-40:] = model.lm_head.weight[-40:] = 0
    assert logit_error(load(write_model(tmp_path / "tiny.gguf", model))[0], model) < 1e-4


def pretended(start, stop, reads):
    """5 GB of experts with these bytes at zero."""
    row, size, count, header = 2304, 2304 * 512, 4300, 7_777_760

    def read(at, length):
        reads.append(length)
        data = np.ones(length, np.uint8)
        data[max(0, start - at) : max(0, stop - at)] = 0
        return bytearray(data)

    part = Part("large", header + count * size, read)
    return [Extent(f"experts.{each}.up_proj.weight", part, header + each * size, size, row) for each in range(count)]


def test_a_large_model_is_checked_in_a_megabyte_and_a_small_gap_is_found():
    require_downloaded(pretended(0, 0, reads := []))
    assert sum(reads) < 1.1e6
    for piece in np.random.default_rng(0).integers(4, 2400, 20).tolist():
        with pytest.raises(KvtuiError, match=f"from byte {piece * 2**21:,} "):
            require_downloaded(pretended(piece * 2**21, (piece + 1) * 2**21, []))
