"""The independent programs that kvtui is compared with: transformers on a GGUF's weights, and `llama-server`."""

import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import gguf
import httpx
import psutil
import torch
from transformers import AutoModelForCausalLM


@contextmanager
def llama_server(program: Path | str, file: str, window: int, flash: str = "off") -> Iterator[tuple[str, psutil.Popen]]:
    """Start llama.cpp's server on a free loopback port, and give its URL and process once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, sizes = f"http://127.0.0.1:{port}", ("-c", window, "-t", psutil.cpu_count(logical=False), "-np", 1)
    command = [str(each) for each in (program, "-m", file, "--host", "127.0.0.1", "--port", port, "-fa", flash, *sizes)]
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    if httpx.get(f"{url}/health", trust_env=False).is_success:
                        break
                time.sleep(0.2)
            else:
                sys.exit(f"This ended with status {process.returncode} before it was ready: {' '.join(command)}")
            yield url, process
        finally:
            process.terminate()


def dequantised(original: str, file: str) -> Any:
    """The original model in transformers, with the file's weights as the `gguf` package dequantises them."""
    model = AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
    config, tensors = model.config, {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        name = name.replace("shared_mlp.output_linear", "mlp.down_proj")
        halves = [name.replace("shared_mlp.input_linear", f"mlp.{role}_proj") for role in ("gate", "up")]
        stored = (tensors[str(names.get_name(each, [".weight"]))] for each in dict.fromkeys(halves))
        values = torch.cat([torch.tensor(gguf.dequantize(each.data, each.tensor_type)) for each in stored])
        if re.search("[qk]_proj", name):
            pairs = config.hidden_size // config.num_attention_heads // 2
            values = values.unflatten(0, (-1, pairs, 2)).transpose(1, 2).flatten(0, 2)
        weight.data = values
    return model
