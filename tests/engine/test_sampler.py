"""The samplers against transformers' logits processors, and the penalties against OpenAI's formula."""

from collections import Counter

import pytest
import torch
import transformers as hf

from kvtui.engine.sampler import sample
from kvtui.messages import Sampling

DRAWS, ANSWER = 1000, [3, 9, 3, 3, 17, 0]


@pytest.fixture
def logits():
    return 2 * torch.randn(40, generator=torch.Generator().manual_seed(0))


def shares(logits, sampling, device):
    """Evenly spaced numbers in place of random ones give each token's share to within one draw."""
    logits = logits.to(device)
    tokens = [int(sample(logits, sampling, ANSWER, (draw + 0.5) / DRAWS)) for draw in range(DRAWS)]
    return torch.tensor(tokens).bincount(minlength=len(logits)) / DRAWS


@pytest.mark.parametrize(("top_k", "top_p", "min_p", "repeat"), [
    (0, 1, 0, 1), (5, 1, 0, 1), (0, 0.7, 0, 1), (0, 1, 0.1, 1), (0, 1, 0, 1.8), (12, 0.9, 0.05, 1.3), (99, 1, 0, 1),
])  # fmt: skip
def test_tokens_are_drawn_as_transformers_weighs_them(top_k, top_p, min_p, repeat, logits, device):
    processors = hf.LogitsProcessorList([
        hf.RepetitionPenaltyLogitsProcessor(float(repeat)), hf.TemperatureLogitsWarper(1.4),
        hf.TopKLogitsWarper(top_k or len(logits)), hf.TopPLogitsWarper(top_p), hf.MinPLogitsWarper(min_p),
    ])  # fmt: skip
    expected = processors(torch.tensor([ANSWER]), logits[None].clone())[0].softmax(-1)
    sampling = Sampling(temperature=1.4, top_k=top_k, top_p=top_p, min_p=min_p, repeat_penalty=repeat)
    torch.testing.assert_close(shares(logits, sampling, device), expected, atol=1.01 / DRAWS, rtol=0)


def test_presence_costs_once_and_frequency_each_time(logits, device):
    expected = logits.clone()
    for token, count in Counter(ANSWER).items():
        expected[token] -= -1.5 + 0.4 * count
    sampling = Sampling(temperature=1.0, presence_penalty=-1.5, frequency_penalty=0.4)
    torch.testing.assert_close(shares(logits, sampling, device), expected.softmax(-1), atol=1.01 / DRAWS, rtol=0)


def test_a_penalty_breaks_a_greedy_loop_and_leaves_the_logits_alone():
    logits = torch.tensor([0.0, 3.0, 2.5])
    assert [int(sample(logits, Sampling(frequency_penalty=0.2), [1] * count, 0.0)) for count in (2, 3)] == [1, 2]
    assert logits.tolist() == [0.0, 3.0, 2.5]
