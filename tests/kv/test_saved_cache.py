import json

import pytest
from msgspec.structs import replace

from kvtui.errors import KvtuiError
from tests.tiny import Driven


def test_the_folder_is_as_the_interface_says_and_holds_no_pickle(settings_for, tmp_path):
    folder = Driven(settings_for(retriever="native+tailm")).session.cache.context.folder
    manifest = json.loads((folder / "manifest.json").read_text())
    assert folder.relative_to(tmp_path / "cache").parts[1:] == ("llama", manifest["fingerprint"])
    assert manifest["version"] == 2
    assert {path.suffix for path in folder.rglob("[!.]*.*")} == {".json", ".safetensors"}
    assert {path.name for path in folder.iterdir() if path.is_dir()} == {"sketches", "tailm"}


def test_two_models_texts_or_number_types_never_share_a_cache(settings_for):
    base = settings_for(length=100)
    variants = [
        base,
        settings_for("smollm2", length=100),
        replace(base, dtype="bfloat16"),
        replace(base, weights="int8"),
        replace(base, context=99),
    ]
    assert len({Driven(each).session.cache.context.fingerprint for each in variants}) == 5


def test_a_truncated_segment_is_named_and_computed_again_once_deleted(settings_for):
    driven = Driven(settings := settings_for())
    expected, (path,) = driven.answer("Why?"), driven.session.cache.context.folder.glob("kv-*")
    whole = path.read_bytes()
    path.unlink()
    path.write_bytes(whole[:-10])
    with pytest.raises(KvtuiError, match=f"{path.name} is damaged"):
        Driven(settings)
    path.unlink()
    assert Driven(settings).answer("Why?") == expected


def test_a_newer_format_is_refused_by_name(settings_for):
    path = Driven(settings_for()).session.cache.context.folder / "manifest.json"
    path.write_text('{"version": 99}')
    with pytest.raises(KvtuiError, match=r"format 99.*Update kvtui"):
        Driven(settings_for())
