"""A decode pass's kernels find each sequence's tensors through the pass's table."""

import pytest
import torch

from kvtui.backends.kv import KV
from kvtui.backends.partial import Partial
from kvtui.backends.pass_table import PassTable, TableRows, TableSpan
from tests.attention import assert_partial, softmax64

pytest.importorskip("triton")
from kvtui.backends.cuda import delta, live, routing, slots

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def randn(*size):
    return torch.randn(size, device=DEVICE)


def slot_of(*tensors):
    """The slot's table, for one layer."""
    return torch.tensor([each.data_ptr() for each in tensors], device=DEVICE)


def table_of(spans, size):
    return PassTable.unpack(PassTable.pack(spans, size).to(DEVICE))


@pytest.mark.parametrize("window", [0, 5])
def test_each_token_is_stored_in_its_own_slot_and_attends_to_those_before_it(window, monkeypatch):
    monkeypatch.setattr(live, "_PARTS", 32 if DEVICE == "cuda" else 3)
    torch.manual_seed(0)
    before, counts, sizes = (127, 0), (2, 1), (8, 8) if window else (130, 4)
    whole = [randn(2, 2, first + count, 48) for first, count in zip(before, counts, strict=True)]
    rows = [randn(2, 2, size, 48).fill_(torch.nan) for size in sizes]
    for index in range(before[0]):
        rows[0][:, :, index % sizes[0]] = whole[0][:, :, index]
    tables = [slot_of(*each) for each in rows]
    spans = zip(tables, counts, before, sizes, strict=True)
    table = table_of([TableSpan(slot.data_ptr(), [0] * count, at, at, size) for slot, count, at, size in spans], 4)
    query, new = randn(6, 3, 48)[:, [0, 1, 2, 2]], torch.cat([whole[0][:, :, -2:], whole[1], whole[1]], 2)
    found = live.decode_attention(query, new, TableRows(table.tokens, 0, KV(*rows[0])), 0.2, None, None, window)[2]
    for token, seen in enumerate([whole[0][:, :, :-1], whole[0], whole[1], whole[1]]):
        own = Partial(found.out[:, [token]], found.lse[:, [token]])
        assert_partial(own, softmax64(query[:, [token]], *seen[:, :, -window:], 0.2), 2e-5)
    assert rows[1][:, :, 1:].isnan().all()


def test_replaying_the_accepted_drafts_gives_the_bits_of_one_token_at_a_time():
    torch.manual_seed(0)
    inputs, weight, gates = randn(14, 68), randn(64, 4), tuple(randn(2, 2) - 2)
    start = randn(1, 64, 4), randn(1, 2, 16, 16), randn(16, 68)
    chunk, plain, drafted, other = ([each.clone() for each in start] for _ in range(4))
    tables = [slot_of(*each) for each in (plain, drafted, other)]

    def run(rows, *spans):
        table = table_of(
            [TableSpan(tables[at].data_ptr(), [0] * n, 0, 0, 0, *rest) for at, n, *rest in spans], len(rows)
        )
        return delta.decode(*rows.split([64, 2, 2], 1), weight, gates, (16, 16), table.spans, 0)

    x, decays, rates = inputs.split([64, 2, 2], 1)
    expected = torch.cat([run(row[None], (0, 1)) for row in inputs])
    torch.testing.assert_close(
        expected, delta.recur(delta.convolve(x, weight, chunk[0]), decays, rates, *gates, chunk[1])
    )
    first = run(torch.cat([inputs[:10], randn(2, 68)]), (1, 12, 11))  # two of its eleven drafts are wrong
    second = run(inputs[[0, 10, 11, 12, 13, 13]], (2, 1), (1, 4, 2, 9))  # after another sequence, and with padding
    run(inputs[:1], (1, 0, 0, 2))
    assert torch.equal(torch.cat([first[:10], second[1:5]]), expected)
    assert torch.equal(second[0], expected[0]) and torch.equal(second[5], expected[13])
    torch.testing.assert_close(drafted[:2], plain[:2], atol=0, rtol=0)


@pytest.mark.parametrize("among_chosen", [False, True])
def test_the_router_chooses_as_torch_does(among_chosen):
    torch.manual_seed(0)
    x, weight, bias = randn(3, 40), randn(8, 40), randn(8) - 6
    logits, shares, chosen = routing.route(x, weight, bias, 7, 3, among_chosen)
    best = (expected := x.double() @ weight.double().T + bias)[:, :7].softmax(-1).topk(3)
    assert torch.equal(chosen, best.indices)
    wanted = best.values / best.values.sum(-1, keepdim=True) if among_chosen else best.values
    torch.testing.assert_close((logits, shares), (expected.float(), wanted.float()))


def test_states_are_copied_out_of_a_slot_and_back():
    own, staged = [randn(5000), randn(7), randn(3), randn(12)], [randn(5000), randn(12)]
    rows = [[index, 0, each.data_ptr(), each.nbytes] for index, each in enumerate(staged)]
    table, before = torch.tensor(rows, device=DEVICE), [each.clone() for each in own]
    slot = slot_of(*own)
    spans = slot_of(slot)
    slots.copy_states(spans, table, 20000, back=False)
    for each in staged:
        each += 1
    slots.copy_states(spans, table, 20000, back=True)
    torch.testing.assert_close(own, [before[0] + 1, before[1], before[2], before[3] + 1], atol=0, rtol=0)
