import numpy as np
import pytest
import torch

from kvtui.kv.store import BlockStore, ConversationCache

ROWS, TOKENS = {"keys": torch.ones(1, 1, 2, 4)}, np.array([5, 6], "<i4")


def opened(folder, conversation, read_only=False):
    store = ConversationCache(folder, pytest.fail, read_only)
    store.switch_to(conversation)
    return store


def test_a_look_up_finds_only_exact_blocks_of_its_own_conversation(tmp_path):
    store = opened(tmp_path, "a")
    store.put(name := store.name_of("block"), ROWS, 1.0, 2, "root", TOKENS.tobytes())
    store.put_turn("turn", "kv", ROWS)
    store.close()
    again = opened(tmp_path, "a")  # its index is rebuilt from the files
    assert again.nearest("root", TOKENS) == (name, 2)
    assert again.get("turn.kv", 2.0) is None
    torch.testing.assert_close(again.get_turn("turn", "kv"), ROWS)
    assert opened(tmp_path, "b").nearest("root", TOKENS) == ("", 0)


def test_without_history_blocks_stay_in_ram(tmp_path):
    for store in (BlockStore(tmp_path, pytest.fail), opened(tmp_path, "a", read_only=True)):
        store.put(name := store.name_of("block"), ROWS, 1.0, 2, "root", TOKENS.tobytes())
        store.wait()
        torch.testing.assert_close(store.get(name, 2.0).tensors, ROWS)
    store.put_turn("turn", "kv", ROWS)
    store.close()
    assert not list(tmp_path.iterdir())
