"""Compare kvtui's MTP drafts with llama.cpp's, on the same GGUF file. llama-server must be on the PATH."""

import random
import re
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import httpx
import numpy as np
import torch

from kvtui.backends.partial import empty_partial
from kvtui.bench.llama_cpp import is_ready
from kvtui.engine.drafts.mtp import MtpWindow
from kvtui.job import Job
from kvtui.messages import Settings
from kvtui.session.session import Session

_DRAFTS, _PROMPT_TOKENS = 3, 24  # few enough that kvtui's window holds all keys, as llama.cpp's cache does
_LIKELIEST = re.compile(r"draft candidate +0, pos +(\d+): +(\d+)")


def _llama_cpp(gguf: Path, prompt: list[int], tokens: int) -> tuple[list[int], list[list[int]]]:
    """Its answer, and each round's drafts from its log. No draft is accepted, so every token has a round."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host, port = probe.getsockname()
    command = ["llama-server", "-m", str(gguf), "--host", host, "--port", str(port), "-c", "1024", "-np", "1", "-v"]
    command += ["--offline", "--spec-type", "draft-mtp", "--spec-draft-n-max", str(_DRAFTS), "--spec-synth-len", "1"]
    body = {"prompt": prompt, "n_predict": tokens, "ignore_eos": True, "temperature": 0, "return_tokens": True}
    client = httpx.Client(base_url=f"http://{host}:{port}", timeout=None, trust_env=False)
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        with client, subprocess.Popen(command, stdout=log, stderr=log) as server:
            try:
                while server.poll() is None and not is_ready(client):
                    time.sleep(0.2)
                answer = client.post("/completion", json=body).raise_for_status().json()["tokens"]
            finally:
                server.terminate()
        log.seek(0)
        rounds: list[list[int]] = []
        for place, token in _LIKELIEST.findall(log.read()):
            rounds += [[]] if place == "0" else []
            rounds[-1].append(int(token))
    return answer, [each for each in rounds if len(each) == _DRAFTS]


@torch.inference_mode()
def main(gguf: Path, *, tokens: int = 44) -> None:
    """llama.cpp rounds activations to 8 bits, so near ties can fall the other way."""
    prompt = random.Random(0).choices(range(300, 1000), k=_PROMPT_TOKENS)
    answer, theirs = _llama_cpp(gguf, prompt, tokens)
    scheduler, _ = Session().load_without_text(Settings(model=str(gguf), dtype="float32"), Job())
    runner, hidden = scheduler.contexts.runner, list[torch.Tensor]()
    sequence = runner.new_sequence()
    sequence.tokens += prompt + answer
    with runner.model.module.get_decoder().norm.register_forward_hook(lambda *given: hidden.append(given[-1][0])):
        runner.forward(sequence, sequence.pending, lambda layer, query, live=None: empty_partial(query))
    window, no_context, same = MtpWindow(), np.zeros(0, np.int32), np.zeros(_DRAFTS, int)
    for known, drafts in enumerate(theirs, len(prompt)):
        window.add(live := sequence.tokens[: known + 1], hidden[0][known - 1 : known])
        ours = runner.speculation.mtp.start(window, no_context, live, _DRAFTS).tokens
        same += np.equal(ours, drafts).cumprod()
    print(f"Of {len(theirs)} rounds, those whose first 1, 2 and 3 drafts are the same: {', '.join(map(str, same))}.")
