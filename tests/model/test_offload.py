"""Weights in RAM give the logits of weights in VRAM. Without CUDA, the cache's kernels run in Triton's interpreter."""

import random
from collections import OrderedDict

import pytest
import torch
from torch.nn.functional import linear

from kvtui.backends.backend import backend_for
from kvtui.backends.partial import empty_partial
from kvtui.engine.runner import ModelRunner
from kvtui.job import Job
from kvtui.kv.manifest import Identity
from kvtui.model.config import read_config
from kvtui.model.loading.loader import load_model
from kvtui.model.offload import Placement

pytest.importorskip("triton")
from kvtui.backends.cuda.expert_cache import ExpertCache, parts_of
from kvtui.model.fused import cuda as fused

pytestmark = pytest.mark.usefixtures("inference")
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
BACKEND = backend_for(DEVICE)


def new_cache(experts, capacity, runs=(8208, 48)):
    in_ram = BACKEND.empty_in_ram([experts * sum(runs)], torch.uint8).random_(256)
    table = torch.empty(capacity * sum(runs), dtype=torch.uint8, device=DEVICE)
    return ExpertCache(in_ram, runs, experts, table), parts_of(in_ram, runs, experts), runs


def test_the_cache_misses_as_a_plain_lru_does_and_holds_the_right_bytes():
    (cache, parts, runs), draw = new_cache(experts=20, capacity=6), random.Random(0)
    recent, misses = OrderedDict.fromkeys(range(6)), 0
    for _ in range(25):
        expert = draw.randrange(10) * 2
        misses += expert not in recent
        recent[expert] = recent.pop(expert, None)
        recent = OrderedDict.fromkeys(list(recent)[-6:])
        slots = cache.admit(torch.tensor([[expert], [expert]], device=DEVICE)).cpu()
        for held, part in zip(parts_of(cache.table.cpu(), runs, 6), parts, strict=True):
            assert torch.equal(held[slots], part[expert].expand(2, 1, -1))
    assert cache.counts() == (25, misses)


@pytest.mark.parametrize("capacity", [0, 5])
def test_a_pass_that_needs_more_experts_than_there_are_slots_gets_them_all(capacity):
    cache, parts, runs = new_cache(experts=20, capacity=capacity)
    picks = torch.randint(3, 15, (70, 2), generator=torch.Generator().manual_seed(0))
    whole = torch.zeros(20 * sum(runs), dtype=torch.uint8, device=DEVICE)
    cache.admit(picks.to(DEVICE))
    cache.gather(whole)
    for found, part in zip(parts_of(whole.cpu(), runs, 20), parts, strict=True):
        assert torch.equal(found[3:15], part[3:15])
        assert not found[15:].any()
    assert cache.counts() == (12, 12 - max(0, capacity - 3))


def test_steered_routing_has_the_hit_rate_that_was_asked_for():
    cache, *_ = new_cache(experts=32, capacity=12, runs=[16])
    for _ in range(40):
        picks = cache.steered(torch.zeros(1, 4, device=DEVICE), 0.8, seed=1)
        assert len(picks.unique()) == 4
        cache.admit(picks)
    reads, misses = cache.counts()
    assert 1 - misses / reads == pytest.approx(0.8, abs=0.04)


def runner_for(folder, placement, weights):
    config = read_config(str(folder), Job())
    identity = Identity(config.name, config.revision, "float16", weights, None)
    return ModelRunner(load_model(config, identity, BACKEND, Job(), lambda _: placement))


def logits(runner, meanwhile=lambda: None):
    """Of a chunk that streams the experts, a pass that needs more than the cache holds, and single tokens."""
    sequence, draw, found = runner.new_sequence(), random.Random(0), []

    def context(layer, query, _):
        meanwhile()
        return empty_partial(query)

    for count in (33, 3, 1, 1):
        sequence.tokens += [draw.randrange(300) for _ in range(count)]
        found.append(runner.forward(sequence, count, context).clone())
    return torch.cat(found)


@pytest.fixture
def joined_projections(monkeypatch):
    """On a CPU, join the matrices as CUDA's fused layers do, and leave the rest as it is."""

    def fuse(model, job, within=""):
        for name, block in model.get_decoder().named_modules():
            if f"{name}.".startswith(within) and hasattr(block, "q_proj"):
                block.joined = fused.Projections(block.q_proj, block.k_proj, block.v_proj)

    monkeypatch.setattr("kvtui.model.offload.dense._GROUP_BYTES", 2**14)  # so that tiny weights make several groups
    if DEVICE.type == "cpu":
        monkeypatch.setattr("kvtui.model.fused.cpu.fuse", fuse)
        # The CPU's own products keep the address of their weights.
        monkeypatch.setattr("kvtui.model.fused.cpu.linear", lambda *_: None)
        monkeypatch.setattr(BACKEND.kernels, "multiply", lambda x, weight, bias: linear(x, weight.unpack(), bias))


@pytest.mark.usefixtures("joined_projections")
@pytest.mark.parametrize(
    ("architecture", "weights"), [("qwen3.5-moe", "Q4_K"), ("gpt-oss", None), ("qwen3.5", "Q8_0"), ("llama", "int4")]
)
def test_offloading_changes_no_logit(tiny, architecture, weights):
    whole = runner_for(tiny[architecture], Placement(), weights)
    expected, layers = logits(whole), len(whole.model.weights.layers)
    with_experts = layers * bool(whole.model.weights.experts)
    runner = runner_for(tiny[architecture], Placement(with_experts, 0, layers - 1), weights)
    assert torch.equal(logits(runner), expected)
    for placement in (Placement(with_experts, 2, layers, 2), Placement(min(1, with_experts), 3, 1), Placement()):
        for each in (runner, whole):
            each.model.offload.arrange(placement)
            assert torch.equal(logits(each), expected), placement
            assert bool(each.model.offload.traffic().nbytes) == placement.is_offloaded


@pytest.mark.usefixtures("joined_projections")
def test_a_pass_between_two_layers_of_another_disturbs_neither(tiny):
    runner = runner_for(tiny["qwen3-moe"], Placement(), "Q8_0")

    def another():
        sequence = runner.new_sequence()
        sequence.tokens += [5, 6, 7]
        others.append(runner.forward(sequence, 3, lambda layer, query, _: empty_partial(query)).clone())

    others, layers = [], len(runner.model.weights.layers)
    expected = logits(runner, another)
    runner.model.offload.arrange(Placement(layers, 2, layers, 1))
    assert torch.equal(logits(runner, another), expected)
    assert all(torch.equal(each, others[0]) for each in others)
