import contextlib
import json
import re
import shutil

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from kvtui.backends.reference import Tail
from kvtui.errors import KvtuiError
from kvtui.job import Job
from kvtui.kv.manifest import read_manifest
from kvtui.kv.tensors import map_tensors, save_tensors
from kvtui.messages import TailMap
from kvtui.recording.analysis.exact import Cache
from kvtui.retrieval.tail.files import TailBuild, TailFolder
from kvtui.session.session import Session
from tests.picked import write_cache
from tests.tiny import Driven


@contextlib.contextmanager
def flipped(path, offset, bit=1):
    whole = path.read_bytes()
    changed = bytearray(whole)
    changed[offset] ^= bit
    path.unlink()
    path.write_bytes(changed)
    yield
    path.unlink()
    path.write_bytes(whole)


def naming(path):
    return pytest.raises(KvtuiError, match=re.escape(str(path)))


def test_any_changed_byte_of_a_tensor_file_or_a_manifest_is_refused_by_name(tmp_path):
    tensors = {"a": torch.ones(2, 3, dtype=torch.bfloat16), "b": torch.tensor(7), "none": torch.ones(0, 2)}
    save_tensors(path := tmp_path / "some.safetensors", tensors)
    torch.testing.assert_close(load_file(path), tensors)
    rows = np.ones((1, 1, 3, 16))
    manifest = write_cache(tmp_path / "cache", rows, rows, 1) / "manifest.json"
    for file, read in ((path, map_tensors), (manifest, lambda file: read_manifest(file.parent))):
        read(file)
        for offset in range(file.stat().st_size):
            with flipped(file, offset, 1 << offset % 8), naming(file):
                read(file)


def test_equal_tensors_make_equal_files(tmp_path):
    files = set()
    for _ in range(8):
        save_tensors(path := tmp_path / "some.safetensors", {"a": torch.ones(2), "b": torch.zeros(3)})
        files.add(path.read_bytes())
    assert len(files) == 1


def test_a_file_under_another_ones_name_is_refused(tmp_path):
    save_tensors(tmp_path / "kv-1.safetensors", {"keys": torch.ones(2)})
    with pytest.raises(KvtuiError, match=r"kv-2\.safetensors is damaged .*saved as kv-1"):
        map_tensors(shutil.copy(tmp_path / "kv-1.safetensors", tmp_path / "kv-2.safetensors"))


def test_each_file_of_a_cache_is_checked_before_use_and_computed_again_once_deleted(settings_for):
    settings, session = settings_for("granite-h", length=200, retriever="native"), Session()
    session.open(settings, Job())
    folder, keys = session.cache.context.folder, next(session.cache.context.spans(0)).keys.clone()
    paths = [folder / "manifest.json", *folder.rglob("*.safetensors")]
    assert len(paths) == 6
    for path in paths:
        with flipped(path, -40), naming(path):
            session.open(settings, Job())
    (segment,) = folder.glob("kv-*")
    with flipped(segment, segment.stat().st_size // 8), naming(segment):
        Cache(folder, read_manifest(folder)).rows("keys", 0, 0)
    np.testing.assert_array_equal(Cache(folder, read_manifest(folder)).rows("keys", 0, 1), keys[1])
    for path in paths:
        path.unlink()
    session.open(settings, Job())
    torch.testing.assert_close(next(session.cache.context.spans(0)).keys, keys)


def test_a_changed_tail_is_refused_by_name(tmp_path):
    folder = TailFolder(tmp_path, "cache", "model", "revision")
    folder.save(TailBuild([Tail(*torch.ones(4, 2))], TailMap(8, "", True, [[1.0]], None, None, 0, 0.0)))
    with flipped(folder.file(8), -1), naming(folder.file(8)) as refused:
        folder.load(8, torch.device("cpu"))
    assert refused.value.obstacle == "damaged"


def test_a_cache_saved_without_checksums_opens_and_is_reused(settings_for):
    driven = Driven(settings := settings_for(length=400))
    expected, folder = driven.answer("Why?"), driven.session.cache.context.folder
    for path in folder.glob("*.safetensors"):
        save_file({name: each.clone() for name, each in load_file(path).items()}, path, {"kvtui": '{"version":1}'})
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["checksum"]
    manifest["segments"][0]["size"] = next(folder.glob("kv-*")).stat().st_size
    (folder / "manifest.json").write_text(json.dumps(manifest))
    again = Driven(settings)
    assert (again.session.prefilled, again.answer("Why?")) == (0, expected)
    again.session.load(replace(settings, context=300), Job())
    assert again.session.prefilled == 0
