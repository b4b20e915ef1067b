"""Generate with stock transformers from a kvtui context, for `bench` to compare with."""

import time
from typing import Any

import torch
from transformers import DynamicCache

from kvtui.backends.backend import Backend
from kvtui.job import Job
from kvtui.kv.context import Context
from kvtui.model.config import ModelConfig
from kvtui.model.families import SLIDING
from kvtui.model.hook import RecurrentStates, run_model
from kvtui.model.loading.weights import load_weights


class StockModel:
    def __init__(self, config: ModelConfig, context: Context, backend: Backend, job: Job) -> None:
        self._config, self._context, self._device, self._dtype = config, context, backend.device, context.dtype
        self._module = load_weights(config, backend, context.dtype, job, stock=True)

    def _cache(self) -> Any:
        """Build transformers' own cache, as if the model had just prefilled the context."""
        context, device = self._context, self._device
        state = context.state()
        recurrent = RecurrentStates(self._config.layer_kinds, device, self._dtype)
        recurrent.restore(state, context.length)
        cache = DynamicCache(config=self._module.config)
        for number, kind in enumerate(self._config.layer_kinds):
            if number in context.shape.layers:
                spans = zip(*context.spans(context.shape.layers.index(number)), strict=True)
                cache.update(*(torch.cat(rows, dim=1)[None].to(device, self._dtype) for rows in spans), number)
            elif kind == SLIDING:
                ring = state[f"window.{number}"]
                slots = torch.arange(max(0, context.length - ring.shape[2]), context.length) % ring.shape[2]
                cache.update(*ring[:, None, :, slots].to(device, self._dtype), number)
                cache.layers[number].cumulative_length = context.length
            else:
                cache.layers[number] = recurrent.cache.layers[number]
        return cache

    def generate(self, prompt: list[int], count: int, job: Job) -> tuple[list[int], list[float]]:
        """Generate greedily. Returns the tokens, and for each the seconds since the start of the prompt."""
        cache, ids, position = self._cache(), torch.tensor(prompt, device=self._device), self._context.length
        tokens: list[int] = []
        times, started = [], time.perf_counter()
        for _ in range(count):
            job.progress("score", "Timing transformers", len(tokens), count, "tokens")
            positions = torch.arange(position, position + len(ids), device=self._device)
            position += len(ids)
            ids = run_model(self._module, ids, positions, cache).argmax(-1)
            tokens.append(int(ids))
            times.append(time.perf_counter() - started)
        return tokens, times
