import os
import subprocess
import sys

import numpy as np
import pytest

from kvtui.errors import Interrupted, KvtuiError
from kvtui.job import Job
from kvtui.kv.atomic import appearing
from kvtui.kv.catalogue import delete_cache, list_caches
from kvtui.messages import Progress
from kvtui.session.session import Session
from tests.picked import write_cache

WRITER = """
import pathlib, sys
from kvtui.kv.catalogue import list_caches
from kvtui.kv.atomic import appearing
from kvtui.kv.locks import Hold
assert "torch" not in sys.modules
hold = Hold(folder := pathlib.Path(sys.argv[1]))
with appearing(folder / "theirs") as draft:
    draft.write_text("half")
    print(flush=True)
    input()
"""


def made_up(cache_dir, number):
    rows = np.ones((1, 1, 3000, 16))
    return write_cache(cache_dir / f"text{number}" / "llama" / f"{number:016x}", rows, rows, 1)


def test_every_cache_is_listed_with_its_condition_the_last_used_first(tmp_path):
    folders = [made_up(tmp_path, number) for number in range(4)]
    (folders[1] / "kv-first.safetensors").write_bytes(b"short")
    (folders[2] / "manifest.json").write_text("{")
    (folders[3] / "kv-first.safetensors").unlink()
    (tmp_path / "downloads/git/clone").mkdir(parents=True)
    (foreign := tmp_path / "other/tool/0123456789abcdef").mkdir(parents=True)
    (foreign / "manifest.json").write_text("{}")
    for age, folder in enumerate(folders):
        os.utime(folder, (0, 1000 - age))
    listed = list_caches(tmp_path)
    assert [each.folder for each in listed] == folders
    assert [each.condition for each in listed] == ["ready", "damaged", "damaged", "unfinished"]
    assert "kv-first.safetensors" in listed[1].fault and "manifest.json" in listed[2].fault
    assert (listed[0].model, listed[0].text, listed[0].tokens, listed[0].last_used) == ("m", "text0", 3000, 1000)
    assert listed[0].size == pytest.approx(2 * 3000 * 16 * 2, rel=0.1)
    for other in (tmp_path / "downloads", foreign):
        with pytest.raises(KvtuiError, match="not a cache"):
            delete_cache(other)
    for folder in folders:
        delete_cache(folder)
    assert not list(tmp_path.glob("*/llama/*"))


def test_deleting_served_prompts_spares_a_text_and_a_users_folder_of_that_name(tmp_path):
    rows, served = np.ones((1, 1, 3000, 16)), tmp_path / "served-prompts"
    text = write_cache(served / "llama" / f"{1:016x}", rows, rows, 1)
    assert [each.folder for each in list_caches(tmp_path)] == [text]
    with pytest.raises(KvtuiError, match="not a cache"):
        delete_cache(served)
    (served / "index.sqlite").write_bytes(b"x" * 8192)
    assert {each.folder: each.size for each in list_caches(tmp_path)}[served] == 8192
    delete_cache(served)
    assert [(each.folder, each.condition) for each in list_caches(tmp_path)] == [(text, "ready")]


def test_a_running_process_keeps_its_cache_and_its_draft_and_a_killed_one_does_not(tmp_path):
    folder = made_up(tmp_path, 0)

    def drafts_after_a_write():
        with appearing(folder / "ours") as draft:
            draft.write_text("whole")
        return len(list(folder.glob(".*")))

    with subprocess.Popen(
        [sys.executable, "-c", WRITER, folder], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        assert other.stdout.readline()
        with pytest.raises(KvtuiError, match="open or is writing"):
            delete_cache(folder)
        assert list_caches(tmp_path)[0].in_use and drafts_after_a_write() == 1
        other.kill()
    assert drafts_after_a_write() == 0 and not (folder / "theirs").exists()
    delete_cache(folder)
    assert list_caches(tmp_path) == []


def test_a_cache_is_in_use_from_its_prefill_until_it_is_closed(settings_for, tmp_path):
    settings, session, during = settings_for(length=100), Session(), []

    def stop_the_prefill(event):
        if isinstance(event, Progress) and event.stage == "prefill":
            during.extend(list_caches(tmp_path / "cache"))
            raise Interrupted

    with pytest.raises(Interrupted):
        session.load(settings, Job(stop_the_prefill))
    assert [(each.condition, each.in_use, each.model) for each in during] == [("unfinished", True, settings.model)]
    assert not session.load(settings, Job(), build=False)
    session.load(settings, Job())
    with pytest.raises(KvtuiError, match="Close it there first"):
        delete_cache(during[0].folder)
    session.close()
    delete_cache(during[0].folder)
    assert not during[0].folder.exists()
