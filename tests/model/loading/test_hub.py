"""Against a hub of the test's own."""

import hashlib
import json
import re
import shutil
import socket
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest
import safetensors.torch
import torch
from huggingface_hub import constants, snapshot_download
from transformers import dynamic_module_utils

from kvtui.errors import KvtuiError
from kvtui.job import Job
from kvtui.model.config import read_config
from kvtui.model.loading import hub
from kvtui.model.loading.weights import footprint
from kvtui.session.estimate import estimate
from kvtui.session.session import Session
from tests.loaded import load, logit_error
from tests.tiny import Driven, stock
from tests.tiny_gguf import Type, tiny_model, write_model
from tests.tiny_quantised import save_quantised

COMMIT = "ab" * 20
OWN_CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM

Path({mark!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


class Hub(BaseHTTPRequestHandler):
    """`own/open` and `own/gated` hold the server's `files`."""

    def do_GET(self):
        self.server.asked.append(path := self.path.partition("?")[0])
        files = self.server.files
        if "/own/open" not in path and "/own/gated" not in path:
            self.answer(401, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in path:
            listing = [{"type": "file", "path": name, "size": len(data), "oid": COMMIT} for name, data in files.items()]
            self.answer(200, json.dumps(listing).encode())
        elif path.startswith("/api/"):
            self.answer(200, json.dumps({"id": "own/open", "sha": COMMIT}).encode())
        elif "/gated/" in path:
            self.answer(401, b"{}", {"X-Error-Code": "GatedRepo"})
        else:
            name = unquote(path.split("/", 5)[5])
            data, span = files[name], re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
            sent = data[int(span[1]) : int(span[2]) + 1] if span else data
            self.server.sent[name] += len(sent) * (self.command == "GET")
            self.answer(206 if span else 200, sent, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(data).hexdigest()})

    do_HEAD = do_GET

    def answer(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


@pytest.fixture
def point_at(monkeypatch, tmp_path):
    def point(port):
        address = f"http://127.0.0.1:{port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    return point


@pytest.fixture
def server(tiny, point_at):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.asked = {path.name: path.read_bytes() for path in tiny["llama"].iterdir()}, []
        server.sent = Counter()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        point_at(server.server_port)
        yield server
        server.shutdown()


def test_with_the_model_and_cache_on_disk_the_hub_is_never_asked(server, settings_for):
    settings = settings_for(model="own/open", length=100)
    first = Driven(settings).answer("Hello")
    assert any(path.endswith("model.safetensors") for path in server.asked)
    server.asked.clear()
    again = Driven(settings)
    assert (again.answer("Hello"), again.session.prefilled, server.asked) == (first, 0, [])


def test_a_running_engine_notices_a_newer_download_and_edited_sampling(server, tiny, tmp_path):
    config = read_config("own/open", Job())
    assert config.is_current()
    shutil.copytree(config.folder, config.folder.with_name("cd" * 20))
    (config.folder.parents[1] / "refs" / "main").write_text("cd" * 20)
    assert not config.is_current() and read_config("own/open", Job()).is_current()
    config = read_config(str(folder := shutil.copytree(tiny["llama"], tmp_path / "mine")), Job())
    assert config.is_current()
    (folder / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.5}')
    assert not config.is_current()


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("own/gated", "own/gated is gated.*hf auth login"),
        ("own/opne", "neither a folder nor a model.*spelling"),
        ("./no/such/folder", "neither a folder nor a model"),
        ("~nobody-at-all/model", "neither a folder nor a model"),
    ],
)
def test_a_refusal_by_the_hub_says_its_cause(server, name, said):
    with pytest.raises(KvtuiError, match=said):
        read_config(name, Job())


def serve(server, folder):
    server.files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.*")}


def test_a_sharded_model_loads_when_its_tokenizer_alone_was_fetched_before(server, tiny, tmp_path):
    model, folder = stock(tiny["llama"]), shutil.copytree(tiny["llama"], tmp_path / "sharded")
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="500KB")
    serve(server, folder)
    snapshot = Path(snapshot_download("own/open", allow_patterns=["*.json", "*.jinja"], ignore_patterns="*index*"))
    (snapshot / "model.safetensors.index.json").unlink(missing_ok=True)
    shutil.rmtree(snapshot.parents[1] / "trees", ignore_errors=True)  # as AutoTokenizer leaves it: with no listing
    assert logit_error(load("own/open")[0], model) < 1e-4


def estimate_of(settings):
    return estimate(Session().make_plan(settings, Job()), settings, Job())


def test_a_quantised_checkpoint_is_estimated_before_it_is_downloaded(server, settings_for, tmp_path):
    save_quantised(tiny_model("llama"), "awq", tmp_path / "awq")
    serve(server, tmp_path / "awq")
    config = read_config("own/open", Job())
    before = footprint(config, torch.float32, None, Job()).total
    assert not server.sent["model.safetensors"]
    assert before == pytest.approx(load("own/open")[1].total, rel=0.05)


@pytest.fixture
def gguf_repo(server, tmp_path):
    model, folder = tiny_model("llama"), tmp_path / "repo"
    (folder / "Q8_0").mkdir(parents=True)
    write_model(folder / "Q8_0" / "tiny[1]-Q8_0.gguf", model, Type.Q8_0, split_max_tensors=12)
    for name in ("tiny-Q4_0", "tiny-BF16", "mmproj-Q4_0", "tiny.F16", "other.F16"):
        write_model(folder / f"{name}.gguf", model, Type.Q4_0)
    serve(server, folder)
    return server


@pytest.mark.parametrize(
    ("tag", "wanted"),
    [("q4_0", ["tiny-Q4_0.gguf"]), ("Q8_0", [f"Q8_0/tiny[1]-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)])],
)
def test_a_tag_fetches_that_file_alone_and_only_its_header_for_an_estimate(tag, wanted, gguf_repo, settings_for):
    settings, sizes = settings_for(model=f"own/open:{tag}", length=100), [len(gguf_repo.files[name]) for name in wanted]
    assert estimate_of(settings).download_bytes == sum(sizes)
    assert gguf_repo.sent == dict.fromkeys(wanted, 2**16)
    gguf_repo.sent.clear()
    first = Driven(settings).answer("Hello")
    assert gguf_repo.sent == {name: 2**16 + size for name, size in zip(wanted, sizes, strict=True)}
    gguf_repo.asked.clear()
    again = Driven(settings_for(model=f"hf.co/own/open:{tag.upper()}", length=100))
    assert (again.answer("Hello"), again.session.prefilled, gguf_repo.asked) == (first, 0, [])


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("own/open:Q6_K", "has no GGUF files of the type Q6_K.*: Q8_0, other.F16, BF16, Q4_0, tiny.F16"),
        ("own/open:F16", "has 2 GGUF files of the type F16"),
        ("own/open", "holds GGUF files, so it needs a type.*-m own/open:Q8_0"),
        ("own/gated:Q4_0", "own/gated is gated"),
        ("own/opne:Q4_0", "Check the spelling"),
    ],
)
def test_a_wrong_tag_lists_the_right_ones(name, said, gguf_repo):
    with pytest.raises(KvtuiError, match=said):
        read_config(name, Job())


@pytest.mark.parametrize("network", ["refuses", "silent", "offline"])
def test_a_first_run_without_a_network_says_so(point_at, monkeypatch, network):
    monkeypatch.setattr(hub, "SILENCE_S", 0.3 if network == "silent" else 20)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", network == "offline")
    cause = {"refuses": "refused", "silent": "no answer in 0.3 s", "offline": "HF_HUB_OFFLINE"}[network]
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if network == "silent":
            port.listen()
        point_at(port.getsockname()[1])
        with pytest.raises(KvtuiError, match=f"not on this machine yet, and the hub cannot be reached .*{cause}"):
            read_config("own/open", Job())


@pytest.fixture
def with_code(tiny, tmp_path, monkeypatch):
    """A model's folder whose code leaves the file `ran`."""
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder = shutil.copytree(tiny["llama"], tmp_path / tmp_path.name)
    (folder / "own.py").write_text(OWN_CODE.format(mark=str(tmp_path / "ran")))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_a_models_own_code_is_fetched_and_run_only_with_the_flag(with_code, server, tmp_path):
    server.files = {path.name: path.read_bytes() for path in with_code.iterdir()}
    for name in (str(with_code), "own/open"):
        with pytest.raises(KvtuiError, match="--trust-remote-code"):
            read_config(name, Job())
    assert not (tmp_path / "ran").exists()
    assert not any(path.endswith(".py") for path in server.asked)
    assert read_config("own/open", Job(), trust_remote_code=True).parameters[0] > 0
    assert (tmp_path / "ran").exists()


def test_a_trusted_models_own_code_answers(with_code, settings_for):
    own = Driven(settings_for(model=str(with_code), trust_remote_code=True, length=100))
    assert type(own.session.cache.model.module).__name__ == "OwnModel"
    assert own.answer("Hello") == Driven(settings_for(length=100)).answer("Hello")


def test_the_shards_that_the_index_lists_are_fetched_whatever_their_names(server, tiny):
    weights = safetensors.torch.load(server.files.pop("model.safetensors"))
    places = {
        name: f"layers-{name.split('.')[2]}.safetensors" if "layers" in name else "outside.safetensors"
        for name in weights
    }
    for file in set(places.values()):
        server.files[file] = safetensors.torch.save({name: weights[name] for name in weights if places[name] == file})
    server.files["model.safetensors.index.json"] = json.dumps({"metadata": {}, "weight_map": places}).encode()
    server.files["model-other.safetensors"] = b"not listed"
    expected = sum(len(server.files[file]) for file in set(places.values()))
    assert read_config("own/open", Job()).missing_bytes(Job()) == expected
    assert logit_error(load("own/open")[0], stock(tiny["llama"])) < 1e-4
    assert not server.sent["model-other.safetensors"]
