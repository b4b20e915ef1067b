"""Settings and prompts from one run to the next."""

import errno
import json
import os

import pytest

from kvtui import messages as m
from kvtui.ui.remembered import MAX_CHARACTERS, MAX_PROMPTS, History, Preferences
from tests.ui.fake_engine import FakeEngine, drive, send, until


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new folder" / "settings.json"


def holding(path, data):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else json.dumps({"version": 1} | data).encode())
    return Preferences(path)


def test_what_was_changed_in_the_app_is_there_at_the_next_start_but_no_flag_refusal_or_key(path):
    preferences, history = Preferences(path), History(path.with_name("history.json"))

    @drive(FakeEngine(), preferences=preferences, history=history, max_new_tokens=7)
    async def _(app, pilot):
        for text in ("/topk+tailm", "/n 64", "/thinking", "/live", "/watch", "What is [b]here[/b]?"):
            await send(pilot, text)  # tailM is not built for n=64
            await until(pilot, lambda: not app.link.pending)
        app.theme = "nord"
        app.link.configure(url="http://localhost:6333", api_key=m.Secret("hunter2"))
        app.link.configure(url="http://me:hunter2@localhost:6333")
        await until(pilot, lambda: not app.link.pending)

    preferences.file.close()
    history.file.close()
    changed = {"retriever": "topk+tailm", "thinking": True, "url": "http://localhost:6333"}
    assert json.loads(path.read_text()) == {"version": 1, "theme": "nord", "live": False, "inspector": False} | changed
    preferences, engine = Preferences(path), FakeEngine()
    assert preferences.applied_to(m.Settings(), ()) == m.Settings(**changed)

    @drive(engine, preferences=preferences, history=History(history.file.path))
    async def _(app, pilot):
        await until(pilot, "inspector off · live off")
        await pilot.press("up")
        assert (app.main.prompt.text, app.theme, engine.watching) == ("What is [b]here[/b]?", "nord", False)


def test_what_is_added_to_a_conversation_stays_out_of_the_saved_prompts(tmp_path):
    history = History(tmp_path / "history.json")

    @drive(FakeEngine(), history=history)
    async def _(app, pilot):
        for text in ("/n 64", "/system Call me Ishmael.", f"/add {__file__}"):
            await send(pilot, text)

    history.file.close()
    assert History(history.file.path).prompts == ["/n 64"]


def test_sampling_joins_a_file_that_was_saved_before_those_settings_existed(path):
    old = {"retriever": "topk", "temperature": 0.5, "top_p": 0.9, "seed": 3}
    new = {"top_k": 40, "min_p": 0.05, "presence_penalty": 0.5, "frequency_penalty": -1.0, "repeat_penalty": 1.1}
    preferences = holding(path, old)
    assert preferences.applied_to(m.Settings(), ()) == m.Settings(**old)
    preferences.keep(new)
    preferences.file.close()
    assert Preferences(path).applied_to(m.Settings(), ()) == m.Settings(**old, **new)


def test_flags_and_the_environment_win_even_where_they_give_the_default(path):
    preferences = holding(path, {"temperature": 0.5, "seed": 3, "url": "http://saved", "trust_remote_code": True})
    given = m.Settings(url="http://environment")
    assert preferences.applied_to(given, {"temperature"}) == m.Settings(seed=3, url="http://environment")


def test_a_saved_retriever_that_this_start_lacks_gives_way_with_a_warning(path):
    preferences = holding(path, {"retriever": "mine", "n_retrieved": 64})
    assert preferences.applied_to(m.Settings(), ()) == m.Settings(n_retrieved=64)
    assert "'mine'" in preferences.file.troubles[0]


@pytest.mark.parametrize(
    "data",
    [b"", b'{"version": 1, "seed', b"\xff\xfe", b"[]", b"{}", {"n_retrieved": 0}, {"live": "no"}, {"version": 2}],
    ids=str,
)
def test_a_file_that_cannot_be_used_is_named_once_and_left_as_it_is(path, data):
    preferences = holding(path, data)
    before = path.read_bytes()
    preferences.keep({"seed": 1})
    preferences.file.close()
    assert preferences.applied_to(m.Settings(), ()) == m.Settings()
    assert [str(path) in trouble for trouble in preferences.file.troubles] == [True]
    assert path.read_bytes() == before


def test_a_full_disk_is_told_on_screen_and_costs_nothing_that_was_saved(path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    preferences = holding(path, {"seed": 3})
    monkeypatch.setattr(os, "fsync", full)

    @drive(FakeEngine(), preferences=preferences)
    async def _(app, pilot):
        await send(pilot, "/thinking")
        await until(pilot, lambda: any("No space left" in each.message for each in app._notifications))
        assert app.link.settings.thinking

    assert json.loads(path.read_text()) == {"version": 1, "seed": 3}


def test_two_running_apps_keep_each_others_changes_and_a_link_stays_a_link(path, tmp_path):
    holding(path, {"from_a_later_kvtui": 1})
    (link := tmp_path / "settings.json").symlink_to(path)
    first, second = Preferences(link), Preferences(link)
    first.keep({"seed": 1})
    second.keep({"top_p": 0.5})
    first.file.close()
    second.file.close()
    assert json.loads(path.read_text()) == {"version": 1, "from_a_later_kvtui": 1, "seed": 1, "top_p": 0.5}
    assert link.is_symlink()


def test_the_history_is_bounded_and_private(tmp_path):
    path, old = tmp_path / "history.json", [str(number) for number in range(MAX_PROMPTS)]
    path.write_text(json.dumps({"version": 1, "prompts": old}))
    history = History(path)
    for prompt in ("new\n語", "x" * (MAX_CHARACTERS + 1), "7"):
        history.keep(prompt)
    history.file.close()
    assert History(path).prompts == [*old[1:7], *old[8:], "new\n語", "7"]
    assert os.name != "posix" or path.stat().st_mode & 0o077 == 0
