"""The publisher's sampling settings are the default, and give way to the user's."""

import json
import shutil

import msgspec
import pytest

import kvtui
from kvtui.cli.commands import _chat_settings
from kvtui.cli.options import Options
from kvtui.job import Job
from kvtui.messages import Notice, Sampling
from kvtui.model.config import read_config
from kvtui.server.codecs.chat import ChatRequest
from tests.tiny import Driven
from tests.tiny_gguf import metadata_of, tensors_of, tiny_model, write

PUBLISHED = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repeat_penalty": 1.05}
GENERATION = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}


@pytest.fixture
def folder(tiny, tmp_path):
    folder = shutil.copytree(tiny["llama"], tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps(GENERATION))
    return folder


def test_they_are_read_from_a_generation_config_that_samples_and_from_a_gguf(folder, tmp_path):
    assert read_config(str(folder), Job()).sampling == PUBLISHED
    (folder / "generation_config.json").write_text(json.dumps(GENERATION | {"do_sample": False}))
    assert read_config(str(folder), Job()).sampling == {}
    model, own = tiny_model("llama"), {"temp": 0.7, "top_k": 20, "top_p": 0.8, "penalty_repeat": 1.05, "min_p": -1.0}
    metadata = metadata_of(model.config) | {f"general.sampling.{key}": value for key, value in own.items()}
    assert read_config(str(write(tmp_path / "tiny.gguf", metadata, tensors_of(model))), Job()).sampling == PUBLISHED


@pytest.mark.parametrize(("given", "expected"), [
    ({}, PUBLISHED | {"seed": 0}),
    ({"top_k": 0, "seed": 5}, PUBLISHED | {"top_k": 0, "seed": 5}),
    ({"temperature": 1.5}, PUBLISHED | {"temperature": 1.5}),
    ({"temperature": 0}, {}),
])  # fmt: skip
def test_flags_and_requests_come_first(given, expected):
    flagged = _chat_settings(Options(**given), None, False)
    assert flagged.following(PUBLISHED).sampling == Sampling(**expected)
    request = msgspec.convert(given | {"messages": [{"role": "user", "content": "Hi"}]}, ChatRequest)
    defaults = _chat_settings(Options(), None, False).following(PUBLISHED)
    assert request.settings(defaults).following(PUBLISHED).sampling == Sampling(**expected)


def test_another_model_drops_them_and_measurements_never_take_them():
    assert _chat_settings(Options(), None, False).following(PUBLISHED).following({}).sampling == Sampling()
    assert Options().settings(None).following(PUBLISHED).sampling == Sampling()


def test_a_script_samples_repeats_and_is_told(folder, settings_for):
    settings = settings_for(model=str(folder), length=100)
    driven = Driven(msgspec.structs.replace(settings, from_publisher=Sampling.__struct_fields__))
    assert any("temperature 0.7, top-k 20, top-p 0.8" in notice.text for notice in driven.of(Notice))
    names = ("model", "cache_dir", "dtype", "device", "retriever", "max_new_tokens", "draft")

    def answer(**options):
        with kvtui.open_cache(settings.dataset, **{name: getattr(settings, name) for name in names}, **options) as chat:
            return chat.ask("Why?").text

    assert answer() == answer(**PUBLISHED, seed=0) != answer(temperature=0)
