"""Caches that a3dcee4 made of a model in a folder. tests/release/ has the release's own files."""

import errno
import hashlib
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

from kvtui.errors import KvtuiError
from tests.session.test_changed_model import other_template, other_weights_of_the_same_size_and_time
from tests.tiny import Driven


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copytree(tiny["llama"], tmp_path / "model")


@pytest.fixture
def settings(settings_for, model):
    return settings_for(model=str(model))


@pytest.fixture
def old(settings, model, monkeypatch):
    """The folder of a cache that is named by the files' times, and has sketches of whole layers."""
    weights = (model / "model.safetensors").stat()
    times = repr([("model.safetensors", weights.st_size, weights.st_mtime_ns)])
    revision = hashlib.sha256((model / "config.json").read_bytes() + times.encode()).hexdigest()[:40]
    with monkeypatch.context() as release:
        release.setattr("kvtui.model.loading.hub.revision", lambda *_: revision)
        folder = Driven(settings).session.plan.folder
    (folder / "sketch").mkdir()
    (folder / "sketch/layer00.safetensors").write_bytes(b"codes")
    assert not (folder / "model.json").exists()
    return folder


def files(folder, pattern="**/*"):
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.glob(pattern) if path.is_file()}


def opened(settings):
    session = Driven(settings).session
    return session.plan.folder, session.prefilled


def test_it_is_adopted_where_it_lies_and_a_later_change_of_the_model_is_noticed(old, settings, model):
    by_name, tensors = replace(settings, saved=str(old)), files(old, "*.safetensors")
    assert opened(by_name) == opened(settings) == (old, 0)
    assert files(old, "*.safetensors") == tensors != {}
    assert not (old / "sketch").exists()
    other_weights_of_the_same_size_and_time(model)
    with pytest.raises(KvtuiError, match="are not the same"):
        Driven(by_name)
    assert opened(settings)[0] != old


def test_a_longer_text_reuses_it(old, settings):
    with Path(settings.dataset).open("a") as text:
        text.write("x" * 100)
    assert opened(settings)[1] == 100


def test_before_it_is_stamped_a_changed_template_is_noticed(old, settings, model):
    other_template(model)
    with pytest.raises(KvtuiError, match=r"template of .* has changed"):
        Driven(replace(settings, saved=str(old)))


def test_the_older_sketches_stay_until_every_segment_has_its_own(old, settings):
    (old / f"sketches/{old.name}.safetensors").unlink()
    assert (opened(settings), (old / "sketch/layer00.safetensors").exists()) == ((old, 0), True)


def test_on_a_read_only_disk_it_opens_unchanged(old, settings, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    before = files(old)
    for call in ("mkdir", "rename", "replace", "utime", "unlink"):
        monkeypatch.setattr(f"os.{call}", refuse)
    assert opened(settings) == (old, 0)
    assert files(old) == before


@pytest.mark.parametrize("call", ["os.replace", "os.rename", "shutil.rmtree"])
def test_the_next_opening_finishes_a_migration_that_was_killed(call, old, settings, monkeypatch):
    def die(*_, **__):
        raise SystemExit

    with monkeypatch.context() as dying, pytest.raises(SystemExit):
        dying.setattr("shutil.rmtree", lambda *_, **__: None)  # a killed process clears nothing away
        dying.setattr(call, die)
        Driven(settings)
    assert opened(settings) == (old, 0)
    assert ((old / "model.json").exists(), list(old.rglob("layer00.safetensors"))) == (True, [])
