import json
import random
import signal
import sqlite3
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from msgspec.structs import replace

from kvtui.chat import history as stores
from kvtui.chat.history import ConversationStore
from kvtui.chat.tree import ChatTree
from kvtui.errors import KvtuiError
from kvtui.messages.computation import Computation
from tests.chat.said import PLACE, say


@pytest.fixture
def troubles():
    return []


@pytest.fixture
def store(tmp_path, troubles):
    with closing(ConversationStore(tmp_path / "saved", warn=troubles.append)) as store:
        yield store


def titles(store, words=""):
    return [each.title for each in store.search(words)]


def test_a_tree_comes_back_whole_from_files_that_only_the_user_can_read(store):
    assert (store.last(), store.search(), store.path.parent.exists()) == (None, [], False)
    tree = say(store, "Où est [b]la clé[/b]?\r\n\0'; DROP TABLE turns; --", "在这里 🗝")
    say(store, "Two?", tree=tree)
    tree.undo(None)
    say(store, "Other?", tree=tree)
    tree.dropped = 1
    store.save(tree)
    assert vars(store.load(tree.id)) == vars(tree)
    assert list(store.load(tree.id).turns) == list(tree.turns)
    assert {path.stat().st_mode & 0o077 for path in (store.path.parent, *store.path.parent.iterdir())} == {0}


def test_what_was_saved_outlives_kill_9(store):
    code = (
        "import os, sys, pathlib; from kvtui.chat.history import ConversationStore;"
        "from tests.chat.said import say;"
        "store = ConversationStore(pathlib.Path(sys.argv[1])); say(store, 'Last words?'); store.last();"
        "assert 'torch' not in sys.modules; os.kill(os.getpid(), 9)"
    )
    ended = subprocess.run([sys.executable, "-c", code, store.path.parent], cwd=Path(__file__).parents[2])
    assert (ended.returncode, titles(store)) == (-signal.SIGKILL, ["Last words?"])


def test_writers_that_start_at_once_all_keep_their_turns(store, troubles):
    def write(name):
        with closing(ConversationStore(store.path.parent, warn=troubles.append)) as own:
            tree = ChatTree(PLACE, "shared")
            for number in range(10):
                say(own, f"{name} {number}", tree=tree)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, "abcd"))
    tree = store.load("shared")
    leaves = [turn.id for turn in tree.turns.values() if not tree.children()[turn.id]]
    branches = sorted([turn.answered.prompt for turn in tree.path(leaf)] for leaf in leaves)
    assert (branches, troubles) == ([[f"{name} {number}" for number in range(10)] for name in "abcd"], [])


def test_search_needs_every_word_in_any_case_and_takes_none_as_a_pattern(store):
    first = say(store, "Where is the Straße?", "100% north")
    say(store, "And the ÉCOLE?", "South", first)
    say(store, "What is 1000?", "A_number")
    assert titles(store) == titles(store, "NOTES.md") == ["What is 1000?", "Where is the Straße?"]
    assert titles(store, "école north STRASSE") == titles(store, "0%") == ["Where is the Straße?"]
    assert titles(store, "école number") == titles(store, "s_uth") == []
    assert store.search("école")[0].excerpt == "And the ÉCOLE?"
    store.rename(first.id, " The\nmap ")
    say(store, "More?", tree=first)
    assert [(each.title, each.turns) for each in store.search("map")] == [("The map", 3)]
    assert (store.last(Path("/caches")).id, store.last(Path("/elsewhere"))) == (first.id, None)


def test_deleting_leaves_no_word_behind_and_an_app_that_goes_on_saves_it_whole_again(store):
    kept, tree = say(store, "Kept?"), say(store, "The secret is xyzzy")
    store.last()
    store.states.mkdir()
    for each in (kept, tree):
        (store.states / f"{each.head}.kv.safetensors").touch()
    store.delete(tree.id)
    assert not any(b"xyzzy" in path.read_bytes() for path in store.path.parent.glob("*.sqlite*"))
    assert [path.name for path in store.states.iterdir()] == [f"{kept.head}.kv.safetensors"]
    with pytest.raises(KvtuiError, match="has been deleted"):
        store.load(tree.id)
    say(store, "Still here?", tree=tree)
    assert vars(store.load(tree.id)) == vars(tree)


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_deleting_leaves_no_copy_of_rows_that_have_moved_between_pages(store, seed):
    chance, trees = random.Random(seed), {}
    for _ in range(400):
        mark = f"<q{chance.randrange(40)}>"
        said = mark * chance.randrange(1, 9), mark * chance.choice([1, 5, 30, 100, 900])
        trees[mark] = say(store, *said, trees.get(mark))
    for mark in chance.sample(list(trees), len(trees)):
        store.delete(trees[mark].id)
        assert not any(mark.encode() in path.read_bytes() for path in store.path.parent.glob("*.sqlite"))
        assert store.path.with_name("conversations.sqlite-wal").stat().st_size == 0


def test_deleting_removes_the_state_that_a_killed_run_left_half_written(store):
    tree = say(store, "One?")
    (draft := store.states / f".{'a' * 32}.draft").mkdir(parents=True)
    (draft / "file").touch()
    store.delete(tree.id)
    assert not list(store.states.iterdir())


@pytest.mark.parametrize(
    "fault",
    [
        "UPDATE conversations SET place = '{' WHERE id = ?",
        "UPDATE conversations SET place = '{}' WHERE id = ?",
        "UPDATE conversations SET title = x'00ff' WHERE id = ?",
        "UPDATE conversations SET updated = 'soon' WHERE id = ?",
        "UPDATE conversations SET updated = 1e300 WHERE id = ?",
        "UPDATE conversations SET head = 'gone' WHERE id = ?",
        "UPDATE conversations SET dropped = 'some' WHERE id = ?",
        "UPDATE turns SET rest = 'null' WHERE conversation = ?",
        "UPDATE turns SET rest = json_set(rest, '$.parent', id) WHERE conversation = ?",
        "UPDATE turns SET answer = x'00' WHERE conversation = ?",
        "UPDATE turns SET prompt = CAST(x'ff' AS TEXT) WHERE conversation = ?",
    ],
)
def test_a_malformed_conversation_is_named_once_and_the_others_are_found(store, troubles, fault):
    good, bad = say(store, "Where is the key?", "Under the mat."), say(store, "When?")
    store.last()
    with closing(sqlite3.connect(store.path)) as db, db:
        db.execute(fault, (bad.id,))
    assert (store.last().id, titles(store, "mat")) == (good.id, ["Where is the key?"])
    assert troubles and all(bad.id in trouble for trouble in troubles) and len(set(troubles)) == len(troubles)
    assert {each.id for each in store.search(with_damaged=True)} == {good.id, bad.id}
    assert len(store.questions(bad.id)) == 1
    store.delete(bad.id)
    assert [each.id for each in store.search(with_damaged=True)] == [good.id]


def test_past_its_limit_the_oldest_unnamed_conversations_go_with_a_warning(store, troubles, monkeypatch):
    monkeypatch.setattr(stores, "MAX_BYTES", 400_000)
    for number in range(12):
        tree = say(store, f"Q{number}", "x" * 50_000)
        if number == 0:
            store.rename(tree.id, "Named")
    *latest, named = titles(store)
    assert (latest, named) == ([f"Q{number}" for number in range(11, 11 - len(latest), -1)], "Named")
    assert 4 <= len(latest) <= 6 and "the oldest" in troubles[0]
    store.close()
    assert store.path.stat().st_size <= 400_000


@pytest.mark.parametrize(("fault", "words"), [("damaged", "is damaged"), ("newer", "has format 4")])
def test_a_file_that_cannot_be_understood_is_left_alone_and_the_turns_wait_for_a_good_one(
    fault, words, store, troubles
):
    store.path.parent.mkdir()
    if fault == "damaged":
        store.path.write_bytes(b"something else entirely" * 100)
    else:
        with closing(sqlite3.connect(store.path)) as db:
            db.execute("PRAGMA user_version = 4")
    before, tree = store.path.read_bytes(), say(store, "One?")
    say(store, "Two?", tree=tree)
    with pytest.raises(KvtuiError, match=words):
        store.last()
    assert (store.path.read_bytes(), [words in trouble for trouble in troubles]) == (before, [True])
    store.path.unlink()
    say(store, "Another conversation?")
    assert (vars(store.load(tree.id)), store.trouble) == (vars(tree), "")


def in_format_1(folder):
    """The tree of a conversation that is saved there without the fields that format 2 added."""
    with closing(ConversationStore(folder)) as store:
        tree = say(store, "Old?")
        computation = Computation(tree.head, True, [1, 2], [3], True, [], ["full"], None, 0)
        tree.put(turn := replace(tree.turn(tree.head), computation=computation))
        store.save(tree, turn)
    with closing(sqlite3.connect(store.path)) as db, db:
        rest = json.loads(db.execute("SELECT rest FROM turns").fetchone()[0])
        del rest["computation"]["context"], rest["computation"]["prefilled"]
        db.execute("UPDATE turns SET rest = ?", (json.dumps(rest),))
        db.execute("DROP TABLE additions")
        db.execute("PRAGMA user_version = 1")
    return tree


def format_of(path):
    with closing(sqlite3.connect(path)) as db:
        return db.execute("PRAGMA user_version").fetchone()[0]


def test_format_1_is_read_as_it_is_and_becomes_format_3_with_the_first_save(store, troubles):
    tree = in_format_1(store.path.parent)
    assert (vars(store.load(tree.id)), format_of(store.path)) == (vars(tree), 1)
    say(store, "New?", tree=tree)
    assert (vars(store.load(tree.id)), format_of(store.path), troubles) == (vars(tree), 3, [])


def test_a_kill_during_the_first_save_leaves_format_1_whole(store):
    tree = in_format_1(store.path.parent)
    code = (
        "import os, sys, pathlib; from kvtui.chat.history import ConversationStore; from tests.chat.said import say;"
        "ConversationStore._prune = lambda *_: os.kill(os.getpid(), 9);"
        "store = ConversationStore(pathlib.Path(sys.argv[1])); say(store, 'Lost?'); store.close()"
    )
    ended = subprocess.run([sys.executable, "-c", code, store.path.parent], cwd=Path(__file__).parents[2])
    assert (ended.returncode, titles(store), format_of(store.path)) == (-signal.SIGKILL, ["Old?"], 1)
    assert vars(store.load(tree.id)) == vars(tree)


def test_format_1_is_read_from_a_folder_that_cannot_be_written():
    code = (
        "import os, sys, pathlib; from kvtui.chat.history import ConversationStore;"
        "os.getuid() or os.setuid(65534);"  # root may write anywhere
        "print(ConversationStore(pathlib.Path(sys.argv[1])).last().title)"
    )
    with tempfile.TemporaryDirectory(" #?%41") as name:  # only its owner can enter `tmp_path`
        in_format_1(folder := Path(name))
        before = (path := folder / "conversations.sqlite").read_bytes()
        path.chmod(0o444)
        folder.chmod(0o555)
        assert subprocess.check_output([sys.executable, "-c", code, folder], text=True) == "Old?\n"
        assert (list(folder.iterdir()), path.read_bytes()) == ([path], before)


def test_a_read_only_store_saves_nothing(tmp_path):
    with closing(ConversationStore(tmp_path / "saved", read_only=True)) as store:
        say(store, "One?")
    assert list(tmp_path.iterdir()) == []


def test_flipping_goes_round_the_nearest_fork_and_down_to_the_latest_turn(store):
    tree = say(store, "1")
    second = say(store, "2a", tree=tree).head
    say(store, "3a", tree=tree)
    for name in ("2b", "2c"):
        tree.undo(second)
        say(store, name, tree=tree)

    def after_flip(by):
        tree.flip(None, by)
        return [(turn.answered.prompt, turn.branch) for turn in tree.branch(tree.head).turns[1:]]

    assert after_flip(1) == [("2a", (1, 3)), ("3a", (1, 1))]
    assert after_flip(1) == [("2b", (2, 3))]
    assert after_flip(-1) == [("2a", (1, 3)), ("3a", (1, 1))]
    with pytest.raises(KvtuiError, match="no other branch"):
        tree.flip(next(iter(tree.turns)), 1)
