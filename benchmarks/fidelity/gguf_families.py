"""Convert a tiny model of each family with llama.cpp's converter, and check that kvtui reads the same model back.

It also checks the tests' own writers against that converter: tests/tiny_gguf.py must write the same tensors and keys,
and the checkpoints of tests/tiny_quantised.py must convert to the values that they were packed from. Each line ends
with the names that differ. For Qwen3.5 those are tensors that newer converters join.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from kvtui.backends.backend import HOST
from kvtui.job import Job
from kvtui.model.config import read_config
from kvtui.model.loading.weights import load_weights
from tests import tiny_gguf
from tests.tiny import VOCABULARY, stock
from tests.tiny_quantised import METHODS, save_quantised

# In a process of its own, since the converter brings its own `gguf`. It does not know the tiny tokenizer.
_CONVERT = """
import json, sys
source, root = sys.argv[1:3]
sys.path[:0] = [source, source + "/gguf-py"]
import gguf, convert_hf_to_gguf
from conversion import base

def set_vocab(self, writer=None):
    writer = getattr(self, "impl", self).gguf_writer
    for key, value in json.load(open(root + "/tokenizer.json")).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

prepare = base.TextModel.prepare_metadata
def prepare_metadata(self, vocab_only):
    self.set_vocab = lambda: set_vocab(self)
    prepare(self, vocab_only)
base.TextModel.prepare_metadata = prepare_metadata
for name in sys.argv[3:]:
    sys.argv = ["", f"{root}/{name}", "--outtype", "f32", "--outfile", f"{root}/{name}.gguf"]
    sys.argv += ["--no-mtp"] * name.startswith("qwen3.5")
    try:
        convert_hf_to_gguf.main()
    except Exception as error:
        print(name, "was not converted:", repr(error))
"""


def save(model: Any, folder: Path) -> None:
    """Save the model with the names that published configurations have, where transformers now writes others."""
    model.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] == "granitemoehybrid":
        config["layer_types"] = ["mamba" if "linear" in kind else "attention" for kind in config["layer_types"]]
    (folder / "config.json").write_text(json.dumps(config))
    vocabulary = {"model": {"vocab": dict.fromkeys(map(str, range(VOCABULARY)), 0)}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(vocabulary))


def differences(model: Any, header: Any) -> list[str]:
    """The tensors and keys that the tests' writer and the converter write differently."""
    ours, theirs = tiny_gguf.tensors_of(model), {name: info.floats() for name, info in header.tensors.items()}
    found = [
        name
        for name in ours | theirs
        if np.shape(ours.get(name)) != np.shape(theirs.get(name)) or not np.allclose(ours[name], theirs[name])
    ]
    for key, value in tiny_gguf.keys_of(model.config).items():
        if (given := header.get(key)) is None or not (
            given == value if isinstance(value, str) else np.allclose(given, value)
        ):
            found.append(key)
    return sorted({name.split(".", 2)[-1] if name.startswith("blk") else name for name in found})


@torch.no_grad()
def main(source: str) -> None:
    """
    Parameters
    ----------
    source
        A checkout of llama.cpp.
    """
    models = {name: tiny_gguf.tiny_model(name) for name in tiny_gguf.CONFIGS}
    ids, worst = torch.randint(VOCABULARY, (1, 300)), 0.0
    with tempfile.TemporaryDirectory() as root:
        for name, model in models.items():
            save(model, Path(root, name))
        for method in sorted(METHODS.keys() - {"awq"}):  # the converter reads no AWQ
            model = models["gpt-oss" if method == "mxfp4" else "llama"]
            models[method] = stock(save_quantised(model, method, Path(root, method))).requires_grad_(False)
        Path(root, "tokenizer.json").write_text(json.dumps(tiny_gguf.tokenizer_keys()))
        done = subprocess.run(
            [sys.executable, "-c", _CONVERT, source, root, *models], stderr=subprocess.PIPE, text=True
        )
        if done.returncode:
            sys.exit(done.stderr[-3000:])
        for name, model in models.items():
            if not Path(root, f"{name}.gguf").exists():
                worst = 1.0
                continue
            config = read_config(f"{root}/{name}.gguf", Job())
            assert config.gguf is not None
            factor = config.yarn_factors[-1] if config.windows.is_longrope else None
            loaded = load_weights(config, HOST, torch.float32, Job(), yarn_factor=factor, stock=True)
            found, expected = (each(ids, use_cache=False).logits for each in (loaded, model))
            worst = max(worst, error := float((found - expected).norm() / expected.norm()))
            header = config.gguf.header()
            print(f"{name:18} {header.architecture:14} logits off by {error:.1e}", *differences(model, header))
    sys.exit(worst > 1e-4)
