"""Real keys, values and decode queries of the default model.

A machine without the model can test its kernels on a file made elsewhere, named by KVTUI_TEST_CAPTURE:

    uv run python -m tests.capture FILE CACHE_DIR CONTEXT
"""

import sys

import torch
from safetensors.torch import save_file

from kvtui.engine.watching import QueryRecorder
from kvtui.messages import Settings
from tests.tiny import Driven

LAYERS = (2, 14, 25)


def capture(driven):
    cache, job = driven.session.cache, driven.job
    full, sequence = cache.pool.get(driven.session.settings, job), cache.new_sequence()
    prompt = cache.template.turn("What is this text about?", first=True, thinking=False)
    answer = cache.answer_alone(sequence, prompt, full, 24, job)
    sequence.trim(0)
    cache.runner.read(sequence, prompt + answer, full, job, recorder := QueryRecorder(len(cache.residency.layers)))
    layers = [
        {
            "keys": torch.cat([span.keys for span in cache.context.spans(layer)], 1),
            "values": torch.cat([span.values for span in cache.context.spans(layer)], 1),
            "calibration": cache.context.queries(layer)[:, ::2],
            "queries": recorder.layer(layer).query,
        }
        for layer in LAYERS
    ]
    tensors = {name: torch.stack([layer[name] for layer in layers]).to("cpu", torch.bfloat16) for name in layers[0]}
    return tensors | {"scale": torch.tensor(cache.model.shape.scale)}


if __name__ == "__main__":
    with torch.inference_mode():
        save_file(
            capture(Driven(Settings(cache_dir=sys.argv[2], context=int(sys.argv[3]), retriever="full"))), sys.argv[1]
        )
