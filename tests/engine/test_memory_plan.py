"""The memory plan, for models of real sizes on GPUs of real sizes. It is arithmetic, so no GPU is needed."""

import dataclasses
import functools
import random

import pytest
import torch

from kvtui.backends.backend import CudaBackend
from kvtui.engine.memory_plan import Needs, place_weights, plan_memory
from kvtui.job import Job
from kvtui.messages import Settings
from kvtui.model.config import read_config
from kvtui.model.loading.weights import Footprint, footprint
from kvtui.model.offload import LayerBytes, Placement

GIB = 2**30
DENSE, MOE = "random:qwen3.5-27b:Q4_K", "random:qwen3.5-35b-a3b:Q4_K"


@functools.cache
def model(name):
    config = read_config(name, Job())
    return config, footprint(config, torch.bfloat16, None, Job())


def needs(name, length=32768, **settings):
    return Needs.of(*model(name), CudaBackend(torch.device("cuda")), torch.bfloat16, length, Settings(**settings))


@pytest.mark.parametrize("name", [DENSE, MOE])
def test_every_gpu_from_8_gb_gets_a_plan_that_fits_and_more_vram_never_streams_more(name):
    draw = random.Random(0)
    for length in (2000, 32768, 262144):
        sizes = sorted(draw.randrange(7 * GIB, 40 * GIB) for _ in range(12))
        plans = [plan_memory(needs(name, length), vram, 64 * GIB) for vram in sizes]
        assert all(plan.vram(prefills=True) <= vram for plan, vram in zip(plans, sizes, strict=True))
        streamed = [plan.decode.streamed_layers for plan in plans]
        assert streamed == sorted(streamed, reverse=True)


def test_nothing_moves_where_all_fits():
    plan = plan_memory(needs(DENSE), 79 * GIB, 64 * GIB)
    assert plan.prefill == plan.decode == Placement()
    assert plan.context.has_all_rows and plan.chunk == plan.served_chunk == 4096


def test_no_more_moves_to_ram_than_must():
    dense, moe = model(DENSE)[1], model(MOE)[1]
    placement = place_weights(dense, 10 * GIB, 64 * GIB, 1)
    assert dense.vram(placement) <= 10 * GIB < dense.vram(Placement(streamed_layers=placement.streamed_layers - 1))
    placement = place_weights(moe, 10 * GIB, 64 * GIB, 1)
    assert (placement.expert_layers, placement.streamed_layers) == (40, 0)
    assert moe.vram(placement) <= 10 * GIB < moe.vram(placement._replace(cached_experts=placement.cached_experts + 1))


def test_where_ram_is_short_whole_layers_of_experts_stay_in_vram():
    plan = plan_memory(needs(MOE), 15 * GIB, 11 * GIB)
    assert plan.vram(prefills=True) <= 15 * GIB and plan.pinned <= 11 * GIB
    assert 0 < plan.decode.expert_layers < 40


@pytest.mark.parametrize(("length", "short", "sampled"), [(2**20, 13, 13), (2**17, 1, 1), (2**17, 13, 0)])
def test_the_values_sketch_leaves_where_that_loads_pcie_less_than_streaming_layers(length, short, sampled):
    wanted = needs(DENSE, length)
    context = wanted.context.least + (16 - short) * wanted.context.value_codes
    plan = plan_memory(wanted, wanted.weights.vram(Placement()) + wanted.steps + context, 128 * GIB)
    assert (plan.context.value_layers_in_ram, plan.decode.is_offloaded) == (sampled, not sampled)


def test_the_27b_in_iq3_s_at_128k_is_planned_whole_in_16_gib():
    weights = Footprint(12_240_000_000, layers=[LayerBytes(178_000_000, 0)] * 64)  # as loaded on an H100
    vram = 16 * GIB - 980 * 2**20 - weights.gaps  # less that GPU's CUDA context
    plan = plan_memory(dataclasses.replace(needs(DENSE, 131072), weights=weights), vram, 64 * GIB)
    assert plan.prefill == plan.decode == Placement()
    assert plan.vram(prefills=True) <= vram
