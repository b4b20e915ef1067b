"""A model's folder changes under its caches."""

import json
import os
import shutil

import pytest
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from kvtui.errors import KvtuiError
from tests.tiny import Driven


def other_template(folder):
    path = folder / "chat_template.jinja"
    path.write_text("Hello. " + path.read_text())


def other_tokenizer(folder):
    tokenizer = json.loads((path := folder / "tokenizer.json").read_text())
    tokens = tokenizer["model"]["vocab"]
    tokens["q"], tokens["z"] = tokens["z"], tokens["q"]
    path.write_text(json.dumps(tokenizer))


def other_weights_of_the_same_size_and_time(folder):
    before = (path := folder / "model.safetensors").stat()
    save_file({name: -weight for name, weight in load_file(path).items()}, path, {"format": "pt"})
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


@pytest.mark.parametrize("change", [other_template, other_tokenizer, other_weights_of_the_same_size_and_time])
def test_its_saved_cache_is_refused_and_the_text_is_prefilled_again(change, settings_for, tiny, tmp_path):
    folder = shutil.copytree(tiny["llama"], tmp_path / "model")
    running = Driven(settings := settings_for(model=str(folder)))
    bare = replace(settings, saved=str(running.session.plan.folder))
    assert Driven(bare).session.prefilled == 0
    change(folder)
    with pytest.raises(KvtuiError, match=r"weights, tokenizer or template are not the same\. Prefill the text again"):
        Driven(bare)
    running.session.open(settings, running.job)
    assert running.session.prefilled == running.session.plan.length
