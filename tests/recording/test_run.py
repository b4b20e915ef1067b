import errno
import subprocess
import sys
import tempfile

import pytest

from kvtui import messages as m
from kvtui.errors import KvtuiError, UsageError
from kvtui.kv.atomic import Draft
from kvtui.recording import erasing
from kvtui.recording.reader import Recording
from kvtui.recording.run import RunRecorder
from kvtui.recording.writer import Recorder
from tests.recorded import MadeUp


def feed(recorder, *runs):
    heard = []
    listener = recorder.before(heard.append)
    for run in runs:
        for event in (m.Closed(), m.Progress("load", "Loading"), *run.events()):
            listener(event)
    return heard


def notices(heard):
    return [event.text for event in heard if isinstance(event, m.Notice)]


def test_another_cache_goes_to_the_next_free_number(tmp_path):
    (tmp_path / "run-2.kvrec").write_text("mine")
    recorder = RunRecorder(m.Settings(record=str(tmp_path / "run.kvrec")))
    heard = feed(recorder, MadeUp(steps=1), MadeUp(steps=3))
    recorder.close()
    assert [path.name for path in recorder.kept] == ["run.kvrec", "run-3.kvrec"]
    assert notices(heard) == [f"Recording to {path}" for path in recorder.kept]
    assert (tmp_path / "run-2.kvrec").read_text() == "mine"
    for path, steps in zip(recorder.kept, (2, 6), strict=True):
        with Recording(path) as recording:
            assert (len(recording), recording.cut) == (steps, False)


def test_a_file_in_the_way_is_refused_before_anything_runs(tmp_path):
    (tmp_path / "a").write_text("mine")
    for name, words in (("a", "never overwrites"), ("a/b", "not a folder")):
        with pytest.raises(UsageError, match=words):
            RunRecorder(m.Settings(record=str(tmp_path / name)))


def test_indices_go_to_the_caches_folder_and_say_where(tmp_path):
    recorder = RunRecorder(m.Settings(record_indices=True))
    heard = feed(recorder, MadeUp(indices=True, folder=str(tmp_path)))
    recorder.close()
    (path,) = (tmp_path / "recordings").iterdir()
    assert notices(heard) == [f"Recording to {path}"]


def test_the_spool_has_no_name_and_holds_the_open_cache(tmp_path):
    recorder, last = RunRecorder(m.Settings(cache_dir=str(tmp_path)), always=True), MadeUp(layers=2, steps=2)
    assert recorder.path is None
    assert notices(feed(recorder, MadeUp(), last)) == []
    assert recorder.step(3) == last.step(3) and not list(tmp_path.iterdir())
    with Recording(recorder.path, live=True) as recording:
        assert (len(recording), recording.step(1)) == (4, last.step(1))
    with pytest.raises(KvtuiError, match="not recorded"):
        recorder.step(4)
    recorder.close()
    feed(recorder, last)  # the engine's thread may outlive the app
    assert recorder.path is None


def test_kill_9_leaves_no_spool_of_the_app_or_of_a_request(tmp_path):
    script = f"""
import os, pathlib, sys
from kvtui.messages import Settings
from kvtui.recording.requests import RequestLog
from kvtui.recording.run import RunRecorder
recorder = RunRecorder(Settings(cache_dir={str(tmp_path)!r}), always=True)
assert "numpy" not in sys.modules, "the first frame would wait for it"
from tests.recorded import MadeUp
served = RequestLog(pathlib.Path({str(tmp_path)!r}), "").begin("Why?", 9)
for event in MadeUp().events():
    recorder.record(event)
    served(event)
assert recorder.step(0) and served.is_recorded
os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    assert not list(tmp_path.iterdir())


def test_the_spools_that_killed_runs_of_a_release_left_are_removed_at_the_start(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    running = Draft(tmp_path / "cache", ".spool-{}")
    for left in (f"cache/.spool-{'a' * 32}", f"tmp/.spool-kvtui-{'b' * 32}"):
        (tmp_path / left).mkdir(parents=True)
        (tmp_path / left / "run.kvrec").write_text("private")
    RunRecorder(m.Settings(cache_dir=str(tmp_path / "cache")))
    assert list(tmp_path.glob("*/.*")) == [running.folder]


def test_a_spool_that_cannot_be_rewritten_without_a_conversation_is_discarded(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    feed(recorder := RunRecorder(m.Settings(cache_dir=str(tmp_path)), always=True), MadeUp())
    monkeypatch.setattr(erasing, "copy_without", full)
    with pytest.raises(KvtuiError, match=r"No space left.*discarded"):
        recorder.forget("any")
    assert recorder.path is None


def test_a_full_disk_is_reported_once_and_the_chat_goes_on(tmp_path, monkeypatch):
    write = Recorder._write

    def until_full(recorder, data):
        write(recorder, data if len(recorder) < 3 else data[:50])
        if len(recorder) >= 3:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Recorder, "_write", until_full)
    recorder = RunRecorder(m.Settings(record=str(tmp_path / "a")))
    heard = feed(recorder, MadeUp())
    recorder.close()
    assert sum(isinstance(event, m.Tokens) for event in heard) == 12
    assert ["No space left" in text for text in notices(heard)] == [False, True]
    with Recording(tmp_path / "a") as recording:
        assert (len(recording), recording.cut) == (3, True)
