"""Measure what a CPU prefill's 16-bit integer products cost in KL.

The reference is transformers on the GGUF file's dequantised weights. The context is kvtui's docs, and the README's
first 256 tokens are scored after it.
"""

from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.common import (
    ROOT,
    Length,
    Original,
)
from benchmarks.peers import dequantised
from benchmarks.sessions import (
    describe_kl,
    logits_of,
    temporary_session,
)
from kvtui.backends.cpu import activation_quant
from kvtui.eval.divergence import Divergence
from kvtui.messages import DEFAULT_MODEL

SCORED = 256


def score_readme(gguf: str, length: int) -> tuple[list[int], Tensor]:
    """The ids of the context and the scored tokens together, and the logits of the scored tokens."""
    with temporary_session(model=gguf, dataset=str(ROOT / "docs"), context=length, retriever="full") as session:
        scored = session.cache.template.encode((ROOT / "README.md").read_text())[0][:SCORED]
        return session.cache.text.ids.tolist() + scored, logits_of(session, scored)


@torch.inference_mode()
def main(gguf: str, length: Length, *, original: Original = DEFAULT_MODEL) -> None:
    with patch.object(activation_quant, "_IS_FASTER", False):
        ids, in_floats = score_readme(gguf, length)
    in_integers = score_readme(gguf, length)[1]
    expected = dequantised(original, gguf)(torch.tensor([ids]), use_cache=False, logits_to_keep=SCORED).logits[0]
    for name, found in (("float32", in_floats), ("16-bit integers", in_integers)):
        (divergence := Divergence()).add(expected[:-1], found[:-1], torch.tensor(ids[1 - SCORED :]))
        print(f"{name}: {describe_kl(divergence)}")
