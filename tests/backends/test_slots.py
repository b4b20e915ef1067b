"""Given addresses, a graph's kernels use the tensors there, and leave alone those that they were called with."""

import pytest
import torch

from tests.attention import assert_partial, softmax64

pytest.importorskip("triton")
from kvtui.backends.cuda import delta, live, slots

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def randn(*size):
    return torch.randn(size, device=DEVICE)


def addresses_of(*tensors):
    return torch.tensor([each.data_ptr() for each in tensors], device=DEVICE)


@pytest.mark.parametrize(("count", "row", "seen"), [(5, 5, 6), (19, 3, 8)], ids=["rows", "ring"])
def test_a_token_is_stored_and_attends_where_the_addresses_say(count, row, seen):
    torch.manual_seed(0)
    query, new, rows, like = (
        randn(4, 1, 32),
        randn(2, 2, 1, 32),
        randn(2, 2, 8, 32),
        randn(2, 2, 8, 32).fill_(torch.nan),
    )
    expected = rows.clone()
    expected[:, :, row] = new[:, :, 0]
    found = live.append_and_attend(query, new, like, torch.tensor([count], device=DEVICE), 0.2, addresses_of(*rows))
    assert_partial(found, softmax64(query, *expected[:, :, :seen], 0.2), 2e-5)
    assert torch.equal(rows, expected) and like.isnan().all()


def test_the_delta_rule_updates_the_states_that_the_addresses_name():
    torch.manual_seed(0)
    x, weight, (decays, rates), (speed, bias) = randn(1, 64), randn(64, 4), randn(2, 1, 2), randn(2, 2)
    own = randn(1, 64, 4), randn(1, 2, 16, 16)
    named, like = [each.clone() for each in own], [torch.full_like(each, torch.nan) for each in own]

    def step(past, state, addresses):
        return delta.recur(delta.convolve(x, weight, past, addresses), decays, rates, speed, bias, state, addresses)

    torch.testing.assert_close((step(*like, addresses_of(*named)), *named), (step(*own, None), *own), atol=0, rtol=0)


def test_states_are_copied_out_of_a_slot_and_back():
    own, staged = [randn(5000), randn(7), randn(12)], [randn(5000), randn(12)]
    rows = [[2 * index, each.data_ptr(), each.nbytes] for index, each in enumerate(staged)]
    table, before = torch.tensor(rows, device=DEVICE), [each.clone() for each in own]
    slots.copy_states(addresses_of(*own), table, 20000, back=False)
    for each in staged:
        each += 1
    slots.copy_states(addresses_of(*own), table, 20000, back=True)
    torch.testing.assert_close(own, [before[0] + 1, before[1], before[2] + 1], atol=0, rtol=0)
