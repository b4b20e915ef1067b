"""What b8e1fb8 stored goes on with nothing computed again: long caches, served prompts, conversations, a recording.

`make_store.py` made the files. kvtui may add to them or migrate them, but it may not rewrite a cache's K and V.
"""

import json
import sys
from pathlib import Path

import pytest

from tests.release import store_user as su
from tests.release.recordings import check_analysis, check_exports, check_replay
from tests.release.user import User

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the files must lie in /tmp, where they were made")
PIN = Path(__file__).parent / "b8e1fb8"
RELEASED = json.loads((PIN / "store.json").read_bytes())


@pytest.fixture(scope="module")
def user_of():
    """Gives the user in a fresh copy of one case's files."""
    with su.own_folder():
        user = User(su.FOLDER / "hub")

        def restored(case):
            su.restore(user, PIN / f"{case}.tar.xz")
            return user

        try:
            restored("hub")
            yield restored
        finally:
            user.close()


def same_as(answer):
    """The probabilities show a fault in K, V or a state that is too small to change a token."""
    return {"text": answer["text"], "probabilities": pytest.approx(answer["probabilities"], abs=2e-3)}


def stamps(paths):
    return {path: (path.stat().st_ino, path.stat().st_size, path.stat().st_mtime_ns) for path in paths}


@pytest.mark.parametrize("name", RELEASED["caches"])
def test_a_long_cache_opens_whole_and_answers_as_it_did(user_of, name):
    user, released = user_of(f"cache-{name}"), RELEASED["caches"][name]
    segments = stamps(user.folder.glob("cache/**/kv-*.safetensors"))
    assert len(segments) >= 2
    listed = user.run("kvtui caches --json").json_lines()
    assert sorted((line["fingerprint"], line["condition"]) for line in listed) == [
        (fingerprint, "ready") for fingerprint in released["fingerprints"]
    ]

    lines, turns = su.recorded(user, released["command"], "\n".join(released["answers"]))
    assert {(line["context_tokens"], line["prefilled_tokens"]) for line in lines} == {(released["tokens"], 0)}
    if name == "bfloat16":  # processors round it differently, so only tokens that win by far are pinned
        assert [turn["answer"] for turn in turns] == [answer["text"] for answer in released["answers"].values()]
    else:
        assert list(map(su.answer_of, turns)) == list(map(same_as, released["answers"].values()))

    assert su.kl_from_full(user, released["flags"], "native+tailq") < released["kl"]["bound"]
    assert stamps(segments) == segments


def test_a_cache_made_by_prefix_reuse_outlives_the_one_that_it_came_from(user_of):
    user, released = user_of("cache-appended"), RELEASED["caches"]["appended"]
    listed = user.run("kvtui caches --json").json_lines()
    [older] = [line["fingerprint"] for line in listed if line["context_tokens"] < released["tokens"]]
    user.run(f"kvtui caches --delete {older}").output()
    lines, turns = su.recorded(user, released["command"], "\n".join(released["answers"]))
    assert {line["prefilled_tokens"] for line in lines} == {0}
    assert list(map(su.answer_of, turns)) == list(map(same_as, released["answers"].values()))


@pytest.mark.parametrize("name", RELEASED["served"])
def test_a_served_chat_goes_on_or_is_edited_from_its_cached_tokens(user_of, name):
    user, released = user_of(f"served-{name}"), RELEASED["served"][name]
    requests = [su.request(chat, retriever) for retriever in ("full", "native+tailq") for chat in released["chats"]]
    replies = user.call(su.serve, released["flags"], requests)
    full, with_tail = replies[:2], replies[2:]
    assert list(map(su.cached_tokens, full)) == released["cached_tokens"]
    assert list(map(su.served_answer, full)) == list(map(same_as, released["answers"]))
    assert [reply["kvtui"]["ran_as"] for reply in with_tail] == ["native+tailq"] * 2
    assert su.served_kl(full, with_tail) < released["kl"]["bound"]


@pytest.mark.parametrize("name", RELEASED["conversations"])
def test_both_branches_of_a_conversation_go_on_with_no_turn_computed_again(user_of, name):
    """The saved turns came through a retriever that is not here, so computing them again gives another answer."""
    user, released = user_of(f"conversation-{name}"), RELEASED["conversations"][name]

    def check(branch):
        prefilled, [*earlier, last] = su.go_on(user, branch["question"])
        assert [[turn["prompt"], turn["answer"]] for turn in earlier] == branch["earlier"]
        assert (prefilled, su.answer_of(last)) == (0, same_as(branch["answer"]))

    check(released["in_view"])
    su.flip_branch(user, released["other"]["earlier"][-1][0])
    check(released["other"])


@pytest.mark.parametrize("check", [check_exports, check_analysis, check_replay])
def test_a_recording_of_format_2_reads_as_it_did(user_of, check):
    check(user_of("recording"))
