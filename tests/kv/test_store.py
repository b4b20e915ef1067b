import random
import sqlite3
from contextlib import closing

import numpy as np
import pytest
import torch

from kvtui.job import Job
from kvtui.kv.blocks import Place, common_length
from kvtui.kv.manifest import Identity
from kvtui.kv.store import BlockStore
from kvtui.kv.tensors import save_tensors
from kvtui.session.migrate import served_places

IDENTITY, ROWS = Identity("model", "1", "float32", None, None), {"keys": torch.ones(1, 1, 2, 4)}


def opened(folder, conversation, mode="write"):
    store = BlockStore(folder, pytest.fail, mode)
    store.switch_to(conversation)
    return store


def serving(folder, warn=pytest.fail):
    store = BlockStore(folder, warn, "write")
    store.serve(lambda _: 10**9, served_places(folder))
    return store


def put(store, tokens, start=0):
    """Each key is the sum of all tokens up to it."""
    keys = torch.tensor(tokens).cumsum(0)[None, None, start:, None]
    return store.put_block(store.chain(IDENTITY, np.array(tokens)), start, {"keys": keys, "values": -keys}, 1.0)


def found(store, tokens):
    match = store.longest_prefix(store.chain(IDENTITY, np.array(tokens)), needs_state=False)
    return [key for span in store.open(match, 2.0, Job())[1].spans(0, 0, match.tokens) for key in span.keys[0, :, 0]]


def test_a_look_up_finds_the_longest_prefix_among_files_that_branch_anywhere(tmp_path):
    draw, store, prompts = random.Random(0), serving(tmp_path), [[]]

    def branch():
        return (other := draw.choice(prompts))[: draw.randint(0, len(other))] + draw.choices(
            (1, 2), k=draw.randint(1, 900)
        )

    for _ in range(40):
        known = len(found(store, tokens := branch()))
        assert known == max(common_length(np.array(tokens), np.array(each)) for each in prompts)
        put(store, tokens, known // 256 * 256) if known < len(tokens) else None
        prompts.append(tokens)
    store.close()
    again = serving(tmp_path)  # its index is built from the files
    assert all(found(again, tokens) == np.cumsum(tokens).tolist() for tokens in prompts[1:])


def test_a_look_up_finds_only_exact_blocks_of_its_own_conversation(tmp_path):
    put(store := opened(tmp_path, "a"), [5, 6])
    store.put_turn("turn", "kv", ROWS)
    store.close()
    again = opened(tmp_path, "a")
    assert (found(again, [5, 6]), found(opened(tmp_path, "b"), [5, 6])) == ([5, 11], [])
    assert again.get("turn.kv", 2.0) is None
    torch.testing.assert_close(again.get_turn("turn", "kv"), ROWS)


def test_conversations_in_two_programs_keep_to_one_limit(tmp_path):
    stores, rows = [opened(tmp_path, name) for name in "ab"], {"keys": torch.ones(25_000)}
    for turn in range(8):
        (store := stores[turn % 2]).limit = 350_000
        store.put_turn(f"turn{turn}", "kv", rows)
        store.wait()
    assert sorted(path.name[:5] for path in tmp_path.glob("*.safetensors")) == ["turn5", "turn6", "turn7"]


def test_a_server_does_not_evict_what_another_has_just_used(tmp_path):
    first = serving(tmp_path)
    for name, used in (("aa", 1.0), ("bb", 5.0)):
        first.put(name, ROWS, used, Place())
    first.wait()
    assert serving(tmp_path).get("aa", 10.0)
    first.limit = first.nbytes
    first.put("cc", ROWS, 20.0, Place())
    first.close()
    assert sorted(path.stem for path in tmp_path.glob("*/*.safetensors")) == ["aa", "cc"]


def test_without_history_blocks_stay_in_ram(tmp_path):
    for store in (BlockStore(tmp_path, pytest.fail), opened(tmp_path, "a", "read")):
        put(store, [5, 6])
        store.put_turn("turn", "kv", ROWS)
        store.close()
        assert found(store, [5, 6]) == [5, 11]
    assert not list(tmp_path.iterdir())


@pytest.fixture
def indexed(tmp_path):
    """A file whose place only an SQLite index knows, one whose header says it too, and a row without a file."""
    store, rows = serving(tmp_path), [("gone", "", b"secret", 0, 0, 1.0)]
    for tokens in ([5, 6], [7, 8]):
        place = store.chain(IDENTITY, np.array(tokens)).place(0, 2)
        rows.append(((block := put(store, tokens)).name, *place, 0, 1.0))
    store.close()
    save_tensors(path := tmp_path / block.name[:2] / f"{block.name}.safetensors", block.stored.tensors)
    with closing(sqlite3.connect(tmp_path / "index.sqlite")) as index, index:
        index.execute("PRAGMA journal_mode = WAL")
        index.execute("CREATE TABLE files (name, parent, tokens, position, bytes, used)")
        index.executemany("INSERT INTO files VALUES (?, ?, ?, ?, ?, ?)", rows)
    return path


@pytest.mark.parametrize("can_write", [True, False])
def test_an_old_index_serves_until_its_last_file_is_evicted(indexed, tmp_path, can_write, monkeypatch):
    index = tmp_path / "index.sqlite"
    monkeypatch.setattr("os.access", lambda *_: can_write)
    for _ in range(2):
        assert [found(serving(tmp_path), tokens) for tokens in ([5, 6], [7, 8])] == [[5, 11], [7, 15]]
    assert (b"secret" in index.read_bytes()) != can_write
    indexed.unlink()
    serving(tmp_path)
    assert not index.exists()


def test_a_damaged_old_index_loses_only_its_own_files_and_says_so(indexed, tmp_path):
    (tmp_path / "index.sqlite").write_bytes(bytes(8192))
    store = serving(tmp_path, (warnings := []).append)
    assert [found(store, tokens) for tokens in ([5, 6], [7, 8])] == [[5, 11], []]
    assert ["1 file" in warning for warning in warnings] == [True] and not indexed.exists()
