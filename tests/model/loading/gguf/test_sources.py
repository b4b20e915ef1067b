"""Files, parts and other programs' folders. The hub is in `test_hub.py`."""

import hashlib
import json
import os
import shutil

import pytest
from huggingface_hub import constants

from kvtui.backends.backend import CpuBackend
from kvtui.errors import KvtuiError
from kvtui.job import Job
from kvtui.messages import DEFAULT_MODEL
from kvtui.model.config import read_config
from kvtui.model.loading import local
from kvtui.session.survey import survey
from tests.loaded import load, logit_error
from tests.tiny import Driven, stock_greedy
from tests.tiny_gguf import Type, metadata_of, random_blocks, tiny_model, write, write_model


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A home folder in which every program keeps its models in the usual place."""
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "llama.cpp"))
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    monkeypatch.setattr(local, "_OLLAMA_SERVICES", ())
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path


def placed(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def pull(home, manifest, file, kinds=("model",)):
    root, digest = home / ".ollama" / "models", hashlib.sha256(file.read_bytes()).hexdigest()
    layers = [{"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"} for kind in kinds]
    placed(root / manifest).write_text(json.dumps({"schemaVersion": 2, "layers": layers}))
    return shutil.copy(file, placed(root / "blobs" / f"sha256-{digest}"))


def test_a_file_answers_as_transformers_does_and_its_cache_lasts_until_it_changes(model, settings_for, tmp_path):
    model.save_pretrained(tmp_path / "stock")
    path = write_model(tmp_path / "my [modèle] 1.GGUF", model)
    settings = settings_for(model=str(path), length=200)
    driven = Driven(settings)
    assert driven.answer("Why?") == stock_greedy(tmp_path / "stock", driven.ids("Why?"), 12)
    assert Driven(settings).session.prefilled == 0
    # Other weights, under the same name, size and time.
    before, data = path.stat(), path.read_bytes()
    path.write_bytes(data[:-20_000] + data[-40_000:-20_000])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    driven.session.open(settings, driven.job)
    assert driven.session.prefilled == driven.session.plan.length


def test_any_part_or_their_folder_names_a_split_model_and_none_may_be_missing(model, tmp_path):
    write_model(tmp_path / "tiny.gguf", model, split_max_tensors=8)
    first, second, third = sorted(tmp_path.glob("*.gguf"))
    assert logit_error(load(second)[0], model) < 1e-4
    assert [read_config(str(each), Job()).name for each in (third, tmp_path)] == [str(first)] * 2
    with pytest.raises(KvtuiError, match="is part 1 of 3, but its name makes it part 1 of 1"):
        read_config(str(shutil.copy(first, tmp_path / "renamed.gguf")), Job())
    with pytest.raises(KvtuiError, match="holds 2 GGUF models"):
        read_config(str(tmp_path), Job())
    second.unlink()
    with pytest.raises(KvtuiError, match=f"one of 3 parts, and {second.name} is missing"):
        read_config(str(first), Job())


def test_a_file_that_is_not_there_is_not_looked_for_on_the_hub():
    with pytest.raises(KvtuiError, match=r"There is no file models/my\.Q4_K_M\.gguf"):
        read_config("models/my.Q4_K_M.gguf", Job())


def test_ollamas_models_go_by_ollamas_names(model, machine):
    small, large = (write_model(machine / f"{kind.name}.gguf", model, kind) for kind in (Type.Q4_0, Type.F32))
    blob = pull(machine, "manifests/registry.ollama.ai/library/tiny/latest", small, ["model", "template"])
    pull(machine, "manifests-v2/ollama.com/someone/tiny/1B", large)
    pull(machine, "manifests/hf.co/own/tiny/Q4_0", small, ["model", "adapter"])
    config = read_config("ollama:tiny", Job())
    assert (config.name, config.gguf.paths) == ("ollama:tiny:latest", [blob])
    assert logit_error(load("ollama:someone/tiny:1b")[0], model) < 1e-4
    refusals = {"tiny:7b": "no tiny:7b.*It has someone/tiny:1B, .*ollama pull tiny:7b", "hf.co/own/tiny:Q4_0": "LoRA"}
    for name, said in refusals.items():
        with pytest.raises(KvtuiError, match=said):
            read_config(f"ollama:{name}", Job())
    assert config.is_current()
    pull(machine, "manifests/registry.ollama.ai/library/tiny/latest", large)
    assert not config.is_current()


def test_the_picker_lists_the_whole_models_that_can_run_and_writes_nothing(model, tiny, machine, monkeypatch):
    small = write_model(machine / "small.gguf", model, Type.Q4_0)
    snapshot = machine / "hub" / "models--own--tiny-GGUF" / "snapshots" / "abc"
    shutil.copy(small, placed(snapshot / "tiny-UD-Q4_K_XL.gguf"))
    shutil.copy(small, snapshot / "tiny-Q8_0-00001-of-00002.gguf")  # without its second part
    shutil.copytree(tiny["llama"], machine / "hub" / "models--own--plain" / "snapshots" / "abc")
    shutil.copy(
        tiny["llama"] / "config.json", placed(machine / "hub" / "models--own--unfetched/snapshots/abc/config.json")
    )
    pull(machine, "manifests/registry.ollama.ai/library/tiny/latest", small)
    placed(machine / ".ollama/models/manifests/registry.ollama.ai/library/broken/latest").write_text("[1")
    studio = write_model(placed(machine / ".lmstudio/models/own/tiny/tiny-F32.gguf"), model)
    write(studio.with_name("embeddings.gguf"), {"general.architecture": "bert"}, {})
    write(studio.with_name("eyes.gguf"), {"general.architecture": "clip"}, {})
    studio.with_name("empty.gguf").touch()
    loose = shutil.copy(small, placed(machine / "llama.cpp" / "own_tiny_Q4_0.gguf"))
    monkeypatch.setattr(CpuBackend, "total_bytes", lambda _: 10**6)

    def files():
        return {path: path.stat().st_mtime_ns for path in machine.rglob("*")}

    before, choices = files(), survey("cpu").models
    assert files() == before
    assert choices[0].name == DEFAULT_MODEL
    assert [(each.name, each.note, each.fits) for each in choices if "folder" in each.note] == [
        ("own/tiny-GGUF:UD-Q4_K_XL", "166 kB, in the hub's folder", True),
        ("ollama:tiny:latest", "166 kB, in Ollama's folder", True),
        (str(loose), "166 kB, in llama.cpp's folder", True),
        ("own/plain", "1.1 MB, in the hub's folder", False),
        (str(studio), "1.1 MB, in LM Studio's folder", False),
    ]
    assert read_config(choices[1].name, Job()).gguf.paths == [snapshot / "tiny-UD-Q4_K_XL.gguf"]


def test_the_picker_counts_what_low_bits_take_on_a_cpu(model, machine, monkeypatch):
    for kind in (Type.IQ2_XS, Type.Q4_K):  # about 300 KB each, of which the first becomes 650
        rows = 1024 if kind == Type.IQ2_XS else 528
        tensors = {"token_embd.weight": (random_blocks(kind, 16, 1024).repeat(rows // 16, 0), kind)}
        write(placed(machine / "llama.cpp" / f"{kind.name}.gguf"), metadata_of(model.config), tensors)
    monkeypatch.setattr(CpuBackend, "total_bytes", lambda _: 600_000)
    fits = {each.name.rpartition("/")[2]: each.fits for each in survey("cpu").models}
    assert fits["Q4_K.gguf"] and not fits["IQ2_XS.gguf"]
