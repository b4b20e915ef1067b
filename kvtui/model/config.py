"""A model's configuration: what is known of it before its weights are loaded, and whether kvtui can run it."""

import copy
import functools
import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer, GenerationConfig
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from kvtui.chat.template import ChatTemplate
from kvtui.errors import KvtuiError
from kvtui.job import Job
from kvtui.model.families import (
    FAMILIES,
    FULL,
    RECURRENT,
    SLIDING,
    experts_per_token,
    layer_heads,
    layer_kinds,
    unsupported,
)
from kvtui.model.loading import hub
from kvtui.model.loading.gguf import ollama
from kvtui.model.loading.gguf.config import read_hf_config
from kvtui.model.loading.gguf.header import malformed
from kvtui.model.loading.gguf.source import GgufModel, find_gguf, require_no_gguf
from kvtui.model.loading.gguf.tensors import find_tensors, has_mtp_tensors
from kvtui.model.loading.gguf.tokenizer import read_tokenizer
from kvtui.model.loading.random_models import byte_tokenizer, random_config
from kvtui.model.loading.sampling import published_sampling
from kvtui.model.loading.shards import Shards, require_readable
from kvtui.model.loading.stored import weight_shapes
from kvtui.model.mtp import MODEL_TYPES, add_mtp_head
from kvtui.model.window import Window

__all__ = ["FULL", "RECURRENT", "SLIDING", "ModelConfig", "read_config", "unsupported"]

_SAMPLING = "general.sampling."

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


@dataclass(frozen=True)
class ModelConfig:
    name: str
    folder: Path | None  # None for random weights
    revision: str
    hf_config: Any
    template: ChatTemplate
    layer_kinds: tuple[str, ...]
    trust_remote_code: bool = False
    gguf: GgufModel | None = None
    sampling: dict[str, float] = field(default_factory=dict, compare=False)  # the publisher's, by `Sampling`'s names
    suppressed: tuple[int, ...] = ()  # tokens that the publisher bars, such as the image markers of Gemma 4 12B
    generation_file: bytes | None = field(default=None, compare=False, repr=False)  # the revision does not cover it

    @property
    def text_config(self) -> Any:
        return self.hf_config.get_text_config()

    @property
    def full_layers(self) -> tuple[int, ...]:
        return tuple(number for number, kind in enumerate(self.layer_kinds) if kind == FULL)

    @property
    def heads(self) -> tuple[int, int, int]:
        """Query heads, KV heads and their size, in the layers with full attention."""
        return layer_heads(self.text_config, self.full_layers[0])

    @property
    def auto_class(self) -> Any:
        return _auto_class(self.hf_config)

    @functools.cached_property
    def windows(self) -> Window:
        return Window(self.text_config)

    @property
    def native_window(self) -> int:
        return self.windows.native

    def is_current(self) -> bool:
        """False once its files have changed."""
        if self.gguf:
            return self.gguf.is_current()
        return not self.folder or (
            hub.local_folder(self.name, self.trust_remote_code) == self.folder
            and hub.revision(self.name, self.folder, self.trust_remote_code) == self.revision
            and _generation_file(self.folder) == self.generation_file
        )

    def missing_bytes(self, job: Job) -> int:
        """Still to be downloaded."""
        if self.gguf:
            return self.gguf.missing_bytes()
        return hub.missing_bytes(self.name, self.folder, job) if self.folder else 0

    def fetch_weights(self, job: Job) -> None:
        if self.gguf:
            self.gguf.fetch(job)
        elif self.folder:
            hub.fetch_weights(self.name, self.folder, job)

    def window(self, yarn_factor: float | None) -> int:
        return self.windows.tokens(yarn_factor)

    @property
    def yarn_factors(self) -> list[float]:
        """Those that lengthen the window, smallest first."""
        return self.windows.factors

    def config_for(self, yarn_factor: float | None) -> Any:
        hf_config = copy.deepcopy(self.hf_config)
        self.windows.stretch(hf_config.get_text_config(), yarn_factor)
        return hf_config

    def on_meta(self, yarn_factor: float | None = None, mtp: bool = True, **options: Any) -> Any:
        """The model, with no memory behind its weights. With `mtp`, it has the checkpoint's MTP head, if any."""
        with torch.device("meta"):
            hf_config = self.config_for(yarn_factor)
            model = self.auto_class.from_config(hf_config, trust_remote_code=self.trust_remote_code, **options)
            if mtp and self.has_mtp_head():
                add_mtp_head(model)
            return model

    def has_mtp_head(self) -> bool:
        """Many fine-tunes drop its weights but keep it in their configuration, so the files decide."""
        if self.text_config.model_type not in MODEL_TYPES:
            return False
        if self.gguf:
            return has_mtp_tensors(self.gguf.header(), self.hf_config)
        if self.folder and not hub.has_weights(self.folder):
            return bool(getattr(self.text_config, "mtp_num_hidden_layers", 0))
        return not self.folder or Shards(self.name, self.folder, self.hf_config).has_mtp_head()

    @functools.cached_property
    def parameters(self) -> tuple[int, int]:
        """How many a token meets, which is not the experts that it passes over; and those of the input embeddings."""
        model, chosen = self.on_meta(mtp=False), experts_per_token(self.text_config)
        count = sum(
            weight.numel() // len(weight) * chosen
            if chosen and ".experts." in name and weight.dim() == 3
            else weight.numel()
            for name, weight in model.named_parameters()
        )
        return count, model.get_input_embeddings().weight.numel()


def read_config(name: str, job: Job, trust_remote_code: bool = False) -> ModelConfig:
    if name.startswith("random:"):
        hf_config = random_config(name)
        template = ChatTemplate(byte_tokenizer(hf_config.vocab_size), set())
        return ModelConfig(name, None, torch.__version__, hf_config, template, _layer_kinds(name, hf_config))
    if gguf := find_gguf(name, job):
        return _from_gguf(gguf)
    folder = hub.describe_files(name, job, trust_remote_code)
    if not hub.is_described(folder):
        require_no_gguf(name, job)
    if not (folder / "config.json").exists():
        raise unsupported(name, "it has neither a config.json nor a GGUF file")
    try:
        hf_config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        kinds = _layer_kinds(name, hf_config, trust_remote_code)
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        stored = _generation_file(folder)
        ends = getattr(hf_config if stored is None else GenerationConfig.from_pretrained(folder), "eos_token_id", None)
        generation = json.loads(stored) if stored else {}
    except (ValueError, OSError, ImportError) as error:
        if "trust_remote_code" in str(error):
            raise _needs_its_code(name) from error
        raise unsupported(name, str(error).strip().splitlines()[0].rstrip(".")) from error
    if not tokenizer.is_fast or len(tokenizer) < 64:  # without its files, a tokenizer is built empty in silence
        raise unsupported(name, "it has no tokenizer.json")
    template = ChatTemplate(tokenizer, {ends} if isinstance(ends, int) else set(ends or ()))
    revision = hub.revision(name, folder, trust_remote_code)
    name = str(folder) if hub.is_folder(name) else name
    sampling = published_sampling(generation) if generation.get("do_sample") else {}
    barred = _token_ids(generation.get("suppress_tokens"), hf_config)
    described = name, folder, revision, hf_config, template, kinds
    return ModelConfig(*described, trust_remote_code, None, sampling, barred, stored)


def _generation_file(folder: Path) -> bytes | None:
    return path.read_bytes() if (path := folder / "generation_config.json").exists() else None


def _from_gguf(gguf: GgufModel) -> ModelConfig:
    header, is_changed = ollama.translate(gguf.stored_header())
    hf_config = read_hf_config(header)
    kinds = _layer_kinds(gguf.name, hf_config)
    try:
        with torch.device("meta"):
            shapes = weight_shapes(AutoModelForCausalLM.from_config(copy.deepcopy(hf_config)))
    except (ArithmeticError, RuntimeError, TypeError, ValueError) as error:
        raise malformed(header.name, f"its metadata makes no model ({str(error).splitlines()[0][:200]})") from error
    find_tensors(header, hf_config, shapes, torch.device("cpu"))  # before the tokenizer, which takes seconds
    tokenizer, ends = read_tokenizer(header)
    if (tokens := len(header.metadata["tokenizer.ggml.tokens"])) > hf_config.vocab_size:
        raise malformed(header.name, f"it has {tokens:,} tokens, and embeddings for {hf_config.vocab_size:,}")
    template, revision = ChatTemplate(tokenizer, ends), gguf.revision
    if is_changed:  # a cache that was made from the untranslated file has other tokens or other K and V
        revision = hashlib.sha256(f"{revision} translated".encode()).hexdigest()[:40]
    own = {key.rpartition(".")[2]: value for key, value in header.metadata.items() if key.startswith(_SAMPLING)}
    sampling = published_sampling(own | gguf.parameters)
    folder, barred = gguf.paths[0].parent, _token_ids(header.metadata.get("tokenizer.ggml.suppress_tokens"), hf_config)
    return ModelConfig(gguf.name, folder, revision, hf_config, template, kinds, False, gguf, sampling, barred)


def _token_ids(listed: Any, hf_config: Any) -> tuple[int, ...]:
    """Those of a file's list that are in the vocabulary, which is all that llama.cpp and transformers take."""
    ids = listed.tolist() if hasattr(listed, "tolist") else listed if isinstance(listed, list) else []
    return tuple(each for each in ids if isinstance(each, int) and 0 <= each < hf_config.get_text_config().vocab_size)


def _needs_its_code(name: str) -> KvtuiError:
    return KvtuiError(
        f"{name} comes with Python code of its own, which would run on this machine with your rights. "
        "Read that code, and add --trust-remote-code if you trust it."
    )


def _auto_class(hf_config: Any) -> Any:
    """transformers has no text-only class for Mistral's checkpoints with a vision tower."""
    if type(hf_config) in AutoModelForCausalLM._model_mapping or hf_config.get_text_config().model_type not in FAMILIES:
        return AutoModelForCausalLM
    return AutoModelForImageTextToText


def _model_class(name: str, hf_config: Any, trust_remote_code: bool) -> Any:
    """The one that transformers will load, or None."""
    own = getattr(hf_config, "auto_map", {}).get("AutoModelForCausalLM")
    if own and trust_remote_code:
        return get_class_from_dynamic_module(own, hf_config.name_or_path)
    if type(hf_config) in (mapping := _auto_class(hf_config)._model_mapping):
        return mapping[type(hf_config)]
    if own:
        raise _needs_its_code(name)
    return None


def _layer_kinds(name: str, hf_config: Any, trust_remote_code: bool = False) -> tuple[str, ...]:
    """Also refuses what the attention hook cannot reproduce."""
    model_class = _model_class(name, hf_config, trust_remote_code)
    if model_class is None or getattr(hf_config, "is_encoder_decoder", False):
        raise unsupported(name, f"{hf_config.model_type} is not a causal language model")
    if not model_class._can_set_attn_implementation():
        raise unsupported(name, f"{hf_config.model_type} does not attend through transformers' AttentionInterface")
    require_readable(name, hf_config)
    return layer_kinds(name, hf_config.get_text_config())
