"""torch's private operators that kvtui calls, with the arguments that it passes and the results that it reads."""

import re
from pathlib import Path

import pytest
import torch

import kvtui

FLASH = "backends/cuda/flash.py"
OPERATORS = {
    "_scaled_dot_product_flash_attention": (
        FLASH, "query key value dropout_p is_causal return_debug_mask scale", "output logsumexp"
    ),
    "_scaled_dot_product_efficient_attention": (
        FLASH, "query key value attn_bias compute_log_sumexp dropout_p is_causal scale", "output log_sumexp"
    ),
    "_scaled_dot_product_cudnn_attention": (
        FLASH, "query key value attn_bias compute_log_sumexp dropout_p is_causal return_debug_mask scale",
        "output logsumexp",
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", OPERATORS)
def test_the_operator_is_as_kvtui_calls_it(name):
    (_, arguments, results), schema = OPERATORS[name], getattr(torch.ops.aten, name).default._schema
    assert " ".join(each.name for each in schema.arguments) == arguments
    assert " ".join(each.name for each in schema.returns[:2]) == results


def test_no_other_is_called_and_each_in_one_file():
    root = Path(kvtui.__file__).parent
    found = {
        (name, path.relative_to(root).as_posix())
        for path in root.rglob("*.py")
        for name in re.findall(r"\b(?:torch|aten)\.(_[a-zA-Z]\w*)", path.read_text(encoding="utf-8"))
    }
    assert found == {(name, path) for name, (path, *_) in OPERATORS.items()}
