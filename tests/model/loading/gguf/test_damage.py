"""Truncated, foreign and lying files."""

import re
import struct
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from kvtui.errors import KvtuiError
from kvtui.job import Job
from kvtui.model.config import read_config
from kvtui.model.loading.gguf.header import read_header
from kvtui.model.loading.part import Part
from tests.loaded import load, logit_error
from tests.tiny_gguf import Type, metadata_of, tensors_of, tiny_model, write

BILLIONS = 4_000_000_000


@pytest.fixture(scope="module")
def parts():
    model = tiny_model("llama")
    return metadata_of(model.config), tensors_of(model)


@pytest.fixture(scope="module")
def sound(parts, tmp_path_factory):
    return write(tmp_path_factory.mktemp("gguf") / "sound.gguf", *parts, Type.Q8_0).read_bytes()


def patched(after, skip, code, value):
    def patch(data):
        at = data.index(after) + len(after) + skip
        return data[:at] + struct.pack(code, value) + data[at + struct.calcsize(code) :]

    return patch


def refusal(path):
    tracemalloc.start()
    try:
        with pytest.raises(KvtuiError) as caught:
            read_config(str(path), Job())
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
    assert str(path) in str(caught.value)
    return str(caught.value)


TENSOR = b"blk.1.ffn_up.weight"  # then: dimensions u32, two of u64, type u32, offset u64
BYTES = {
    "it is empty": lambda data: b"",
    "Git LFS pointer": lambda data: b"version https://git-lfs.github.com/spec/v1\n",
    "a web page": lambda data: b"\n<!DOCTYPE html>",
    "of another format": lambda data: b"\x08" + data,
    "ends inside its header": lambda data: data[:2000],
    r"cut short or damaged: \S+ ends at byte": lambda data: data[:-1000],
    "GGUF version 1": patched(b"GGUF", 0, "<I", 1),
    "big-endian": patched(b"GGUF", 0, ">I", 3),
    "4,000,000,000 tensors": patched(b"GGUF", 4, "<Q", BILLIONS),
    "4,000,000,000 keys": patched(b"GGUF", 12, "<Q", BILLIONS),
    "its header claims 4,000,000,032 bytes": patched(b"GGUF", 20, "<Q", BILLIONS),
    "4,000,000,000 entries in tokenizer.ggml.tokens": patched(b"ggml.tokens", 8, "<Q", BILLIONS),
    "unknown type 77": patched(b"llama.block_count", 0, "<I", 77),
    "4,000,000,000 dimensions": patched(TENSOR, 0, "<I", BILLIONS),
    "which Q8_0 cannot hold": patched(TENSOR, 4, "<Q", 100),
    "blk.1.ffn_up.weight ends at byte 544,": patched(TENSOR, 12, "<Q", BILLIONS),
    "blk.1.ffn_up.weight as Q8_K, which kvtui cannot read": patched(TENSOR, 20, "<I", Type.Q8_K),
    "as type 200": patched(TENSOR, 20, "<I", 200),
    "blk.1.ffn_up.weight ends at byte 4,000,": patched(TENSOR, 24, "<Q", BILLIONS),
    "overlaps": patched(TENSOR, 24, "<Q", 0),
}


@pytest.mark.parametrize("said", BYTES)
def test_wrong_bytes_are_refused_by_name_in_little_memory(said, sound, tmp_path):
    (path := tmp_path / "bad.gguf").write_bytes(BYTES[said](sound))
    assert re.search(said, refusal(path))


CONTENTS = {
    "vision or audio projector": {"general.architecture": "clip"},
    "LoRA adapter": {"general.type": "adapter"},
    "architecture 'bert'": {"general.architecture": "bert"},
    "4,000,000,000 for block_count": {"llama.block_count": BILLIONS},
    "1,000 for block_count": {"llama.block_count": 1000},
    "lacks the tensor blk.2.attn_q.weight": {"llama.block_count": 3},
    "no place for its tensor blk.1": {"llama.block_count": 1},
    r"ffn_gate.weight has the shape \[128, 128\].*4000000000": {"llama.feed_forward_length": BILLIONS},
    "makes no model": {"llama.attention.head_count": "four"},
    "lacks the key llama.context_length": {"llama.context_length": None},
    "lacks tokenizer.ggml.merges": {"tokenizer.ggml.merges": None},
    r"key 'prism.hadamard.version' \(and 1 more\)": {"prism.hadamard.version": 1, "prism.hadamard.block_size": 512},
    "key 'llama.rope.scaling.novel'": {"llama.rope.scaling.novel": 2.0},
    "key 'llama.rope.scaling.attn_factor'": {"llama.rope.scaling.attn_factor": 1.2},
    "key 'llama.attention.clamp_kqv'": {"llama.attention.clamp_kqv": 8.0},
    "key 'llama.attention.value_scale'": {"llama.attention.value_scale": [1.0, 2.0]},
    "key 'llama.num_loops'": {"llama.num_loops": 2},
    "by the rule 'novel'": {"tokenizer.ggml.pre": "novel"},
    "lacks the tensor blk.0.ffn_down.weight": {"blk.0.ffn_down.weight": None},
    "no place for its tensor blk.0.attn_sub_norm.weight": {"blk.0.attn_sub_norm.weight": np.ones(8, np.float32)},
}


@pytest.mark.parametrize("said", CONTENTS)
def test_wrong_contents_are_refused_by_name_in_little_memory(said, parts, tmp_path):
    metadata, tensors = dict(parts[0]), dict(parts[1])
    for key, value in CONTENTS[said].items():
        (tensors if key.startswith("blk") else metadata)[key] = value
    kept = ({key: value for key, value in each.items() if value is not None} for each in (metadata, tensors))
    assert re.search(said, refusal(write(tmp_path / "bad.gguf", *kept)))


def test_keys_that_converters_write_and_that_change_nothing_are_accepted(parts, tmp_path):
    own = {"vocab_size": 300, "attention.value_length": 32, "attention.head_dim": 32, "attention.clamp_kqv": 0.0}
    own |= {"rope.scaling.attn_factor": 1.0, "rope.scaling.finetuned": True, "vision.attention.head_count": 4}
    notes = {"quantize.imatrix.file": "a.dat", "general.sampling.temp": 0.6, "someone.convert_host": "b"}
    path = write(tmp_path / "a.gguf", parts[0] | {f"llama.{key}": each for key, each in own.items()} | notes, parts[1])
    assert logit_error(load(path)[0], tiny_model("llama")) < 1e-4


def test_no_changed_byte_of_the_header_gives_any_other_error(sound):
    draw, length = np.random.default_rng(0), sound.index(b"output.weight", sound.index(b"output_norm"))
    refused = 0
    for at, value in zip(draw.integers(0, length, 300), draw.integers(0, 256, 300), strict=True):
        data = bytearray(sound)
        data[at] = value
        try:
            read_header([Part("bad", len(data), lambda start, count, data=data: data[start : start + count])])
        except KvtuiError:
            refused += 1
    assert 50 < refused < 300


def test_a_scale_that_is_not_a_number_is_refused_while_loading(sound, tmp_path):
    (path := tmp_path / "bad.gguf").write_bytes(sound[:-68] + b"\xff" * 68)
    with pytest.raises(KvtuiError, match="damaged in lm_head: a scale is not a number"):
        load(path)


def test_the_command_refuses_a_bad_file_before_it_imports_torch(sound, tmp_path):
    (path := tmp_path / "bad.gguf").write_bytes(sound[:-1000])
    command = [sys.executable, "-X", "importtime", "-m", "kvtui", "ask", "Why?", "-m", str(path), "-d", "niah"]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=120)
    assert done.returncode == 1
    assert "is cut short" in done.stderr
    assert not re.search(r"\| +torch$", done.stderr, re.MULTILINE)
