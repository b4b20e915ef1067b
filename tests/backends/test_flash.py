"""The trial that chooses a prefill's attention. Without CUDA, the libraries are stood for by plain torch."""

import pytest
import torch

from tests.attention import assert_partial, softmax64
from tests.conftest import needs_cuda

flash = pytest.importorskip("kvtui.backends.cuda.flash")


def plain(query, keys, values, causal, scale):
    scores = query @ keys.mT * scale
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf)
    return scores.softmax(-1) @ values, scores.logsumexp(-1)


def test_only_a_library_that_is_right_and_faster_is_chosen(monkeypatch):
    def absent(*_):
        raise ImportError("no such module\nand more")

    libraries = {
        "standard": plain,
        "slow": lambda *given: plain(*given),
        "fast": lambda *given: plain(*given),
        "base 2": lambda *given: (plain(*given)[0], plain(*given)[1] * 1.4427),
        "no mask": lambda query, keys, values, _, scale: plain(query, keys, values, False, scale),
        "absent": absent,
    }
    seconds = {libraries["standard"]: 2, libraries["slow"]: 3, libraries["fast"]: 1}
    monkeypatch.setattr(flash, "_LIBRARIES", libraries)
    monkeypatch.setattr(flash, "_seconds", lambda work: seconds[work.func])
    tensors = torch.randn(3, 1, 2, 40, 16, generator=torch.Generator().manual_seed(0))
    found = flash.compare("standard", list(libraries)[1:], *tensors)
    assert found.fastest(is_planned=True) == "fast"
    wrong = dict.fromkeys(["base 2", "no mask"], "gave other results")
    assert found.refused == wrong | {"absent": "failed (ImportError: no such module)"}
    assert flash.compare("standard", ["slow", "base 2"], *tensors).fastest(is_planned=True) == "standard"


def test_cudnn_is_given_only_a_few_shapes():
    chosen = flash.Trial({"flash": 1.0, flash.CUDNN: 2.0}, {}, "flash")
    found = [(name, run.start, run.stop) for name, run in flash.runs(chosen, 8192, 82_000)]
    assert found == [("cuDNN", 0, 65536), ("cuDNN", 65536, 73728), ("cuDNN", 73728, 81920), ("flash", 81920, 82_000)]
    assert list(flash.runs(chosen, 8000, 82_000)) == [("flash", slice(0, 82_000))]


@needs_cuda
@pytest.mark.parametrize(("dtype", "dim"), [(torch.bfloat16, 256), (torch.float16, 64)])
def test_a_chunk_s_attention_is_a_float64_softmax_and_the_trial_is_kept(dtype, dim, monkeypatch):
    from kvtui.backends import cuda

    torch.manual_seed(0)
    query, (keys, values) = torch.randn(8, 1024, dim).to(dtype).cuda(), torch.randn(2, 2, 90_000, dim).to(dtype).cuda()
    found = cuda.attend(query.float(), keys, values, 0.2, 74_000)
    expected = softmax64(query[:, ::256], keys[:, :74_000], values[:, :74_000], 0.2)
    assert_partial(found._replace(out=found.out[:, ::256], lse=found.lse[:, ::256]), expected, 1e-2)
    first = flash.trial(keys.device, dtype, dim)
    monkeypatch.setattr(flash, "compare", None)
    assert flash.trial.__wrapped__(keys.device, dtype, dim) == first
