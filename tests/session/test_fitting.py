"""Opening a model that does not fit: refusals, second tries, rows from a mapped file, and the picker."""

import dataclasses
import functools
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from kvtui.backends.backend import HOST, CpuBackend, CudaBackend
from kvtui.backends.memory import CannotPin
from kvtui.engine.sequence import KEPT_STATES
from kvtui.errors import KvtuiError
from kvtui.job import Job
from kvtui.messages import Notice, Settings, Status
from kvtui.model.config import read_config
from kvtui.model.loading.weights import footprint
from kvtui.model.offload import Placement
from kvtui.session import survey
from kvtui.session.estimate import estimate
from kvtui.session.fitting import Fitting, needs_of
from kvtui.session.plan import plan_tokens, program_bytes
from tests.conftest import needs_cuda
from tests.tiny import Driven
from tests.tiny_gguf import Type, tiny_model, write_model

GIB = 2**30
DENSE, MOE = "random:qwen3.5-27b:Q4_K", "random:qwen3.5-35b-a3b:Q4_K"


class MockGpu(CudaBackend):
    context_bytes, bus_bytes_per_s, operations_per_s = GIB // 2, 25e9, 1e14

    def __init__(self, size):
        super().__init__(torch.device("cuda"))
        self.size = size - self.context_bytes

    def free_bytes(self):
        return self.size

    def empty_in_ram(self, size, dtype):
        raise CannotPin("1 GB of RAM could not be pinned: WSL2 limits pinned memory, whatever RAM is free.")

    def describe(self):
        return "a mock"

    held_bytes = stranded_bytes = activate = empty_cache = limit = lambda *_: 0


@functools.cache
def config_of(model):
    return read_config(model, Job())


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def plan_on(model, vram, ram, length=32768):
        monkeypatch.setattr(CpuBackend, "total_bytes", lambda _: ram * GIB)
        monkeypatch.setattr(CpuBackend, "free_bytes", lambda _: ram * GIB)
        monkeypatch.setattr(CpuBackend, "held_bytes", lambda _: program_bytes())  # and not what earlier tests left
        settings = Settings(model=model, device="cpu", cache_dir=str(tmp_path))
        plan = plan_tokens(np.zeros(length), "text", settings, config_of(model))
        return dataclasses.replace(plan, backend=MockGpu(vram * GIB)), settings

    return plan_on


def test_the_estimate_says_how_slow_streamed_layers_will_be(machine):
    found = estimate(*machine(DENSE, vram=12, ram=64), Job())
    assert 11.5 * GIB < found.device.used <= found.device.available == 12 * GIB
    said = re.search(r"layers \(([\d.]+) GB\).* at 25.0 GB/s.* at most ([\d.]+) tokens/s", found.warnings[0])
    assert 5 < float(said[1]) < 8 and float(said[2]) == pytest.approx(25 / float(said[1]), abs=0.1)


def test_a_chat_without_a_text_gets_the_room_of_a_text_of_32k(machine):
    (text, settings), (opening, _) = machine(MOE, 8, 64, length=32768), machine(MOE, 8, 64, length=8)
    chat = dataclasses.replace(opening, origin=replace(opening.origin, dataset="none"))
    weights = footprint(text.config, text.dtype, None, Job())
    assert needs_of(chat, weights, settings).context == needs_of(text, weights, settings).context


def test_rows_that_ram_cannot_hold_are_offered_in_8_bits(machine):
    found = estimate(*machine(DENSE, vram=24, ram=18, length=250_000), Job())
    assert any("With -r native+q8+tailq" in text for text in found.warnings)


@pytest.mark.parametrize(
    ("vram", "ram", "cause"),
    [(8, 8, r"needs .* of them in RAM, where 6.4 GB is free"), (2, 64, "of VRAM, and 2.1 GB is free"), (8, 64, "WSL2")],
)
def test_what_cannot_run_is_refused_by_name_before_a_weight_is_loaded(machine, vram, ram, cause):
    plan, settings = machine(MOE, vram, ram)
    with pytest.raises(KvtuiError, match=cause) as refusal:  # without CUDA, loading one would fail otherwise
        Fitting(plan, settings, prefills=True).load(None, Job())
    assert MOE in str(refusal.value) and "--weights" not in str(refusal.value)


def test_running_out_of_memory_leads_to_smaller_plans_and_then_to_a_message(machine, monkeypatch):
    (plan, settings), cached, events = machine(MOE, vram=12, ram=64), [], []

    weights = footprint(plan.config, plan.dtype, None, Job())

    def load_model(config, identity, backend, job, place):
        cached.append(place(weights).cached_experts)
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr("kvtui.session.fitting.load_model", load_model)
    with pytest.raises(KvtuiError, match=r"ran out of memory for random.* a file with fewer bits"):
        Fitting(plan, settings, prefills=False).load(None, Job(events.append))
    assert len(set(cached)) == 5 and cached == sorted(cached, reverse=True)
    assert sum("Trying again" in event.text for event in events) == 4


@pytest.mark.parametrize(
    ("vram", "ram", "best"),
    [
        *[(6, 16, "4B-"), (7.4, 16, "9B-"), (12, 16, "9B-"), (12, 32, "35B-A3B-")],  # a desktop takes some of 8 GiB
        *[(16, 16, "27B-GGUF:UD-Q3"), (24, 16, "27B-GGUF:UD-Q4")],
    ],
)
def test_the_picker_recommends_the_best_model_that_runs_well(machine, monkeypatch, vram, ram, best):
    plan, _ = machine(MOE, vram, ram)
    monkeypatch.setattr(survey, "choose_backend", lambda _: plan.backend)
    first = survey.survey("cuda").models[0]
    assert first.recommended and first.fits and f"-{best}" in first.name


def test_a_cpu_refuses_packed_weights_that_ram_cannot_hold_and_maps_floats(settings_for, monkeypatch, tmp_path):
    path, settings = write_model(tmp_path / "tiny.gguf", tiny_model("llama"), Type.Q8_0), settings_for(length=50)
    expected = Driven(settings).answer("Why?")
    small = SimpleNamespace(total_bytes=lambda: 200_000, free_bytes=lambda: 200_000)
    monkeypatch.setattr("kvtui.model.loading.weights.HOST", small)
    assert Driven(settings).answer("Why?") == expected
    for changes in ({"model": str(path)}, {"weights": "int8"}):
        with pytest.raises(KvtuiError, match=r"weights of .* take .* of RAM, and 200.* is free.* a smaller model"):
            Driven(replace(settings, **changes))


def test_a_cpu_reads_rows_that_ram_cannot_hold_from_a_file(settings_for, monkeypatch):
    settings = settings_for(length=8000, retriever="native+tailq")
    expected = Driven(settings).answer("Why?")
    monkeypatch.setattr(HOST, "spare_bytes", lambda: 3_000_000)
    driven = Driven(settings)
    assert any("read from a mapped file" in notice.text for notice in driven.of(Notice))
    assert driven.answer("Why?") == expected
    assert driven.of(Status)[-1].ram.used < 3_000_000


@needs_cuda
@pytest.mark.parametrize("architecture", ["qwen3.5-moe", "llama"])
def test_a_prefill_and_a_captured_step_give_the_same_with_the_weights_in_ram(settings_for, monkeypatch, architecture):
    settings = settings_for(
        architecture, 5000, device="cuda:0", dtype="float16", weights="int8", retriever="native+tailq"
    )
    expected = Driven(settings).answer("Why?")

    def offloaded(weights, vram, ram, buffers):
        return Placement(len(weights.layers) * bool(weights.experts), 2, len(weights.layers), buffers)

    monkeypatch.setattr("kvtui.engine.memory_plan.place_weights", offloaded)
    monkeypatch.setattr(
        "kvtui.engine.memory_plan._plan_prefill",
        lambda needs, *_: (offloaded(needs.weights, 0, 0, 2), needs.chunk, needs.arena),
    )
    driven = Driven(replace(settings, cache_dir=settings.cache_dir + "2"))
    assert driven.answer("Why?") == expected
    assert "one CUDA graph" in driven.of(Status)[-1].kernel and "streamed" in driven.of(Status)[-1].weights[-1]


@needs_cuda
def test_loading_strands_no_more_vram_than_the_plan_sets_aside(tmp_path):
    settings, model = Settings(device="cuda:0", cache_dir=str(tmp_path)), "random:qwen3.5-9b:Q4_K"
    plan = plan_tokens(np.zeros(4096), "text", replace(settings, model=model), config_of(model))
    plan.backend.release()
    before = plan.backend.stranded_bytes()
    loaded = Fitting(plan, settings, prefills=False).load(None, Job())
    assert plan.backend.stranded_bytes() - before <= loaded.weights.gaps


@needs_cuda
def test_a_long_chat_keeps_one_snapshot_in_vram(settings_for):
    driven = Driven(settings_for("qwen3.5", device="cuda:0"))
    for _ in range(KEPT_STATES + 2):
        driven.answer("Why?", new=False)
    places = [next(iter(each.values())).device.type for each in driven.session.conversation.sequence._states.values()]
    assert places == ["cpu"] * KEPT_STATES + ["cuda"]


@needs_cuda
def test_an_answer_that_runs_out_of_vram_is_tried_again(settings_for, monkeypatch):
    driven = Driven(settings_for("qwen3.5", device="cuda:0"))
    expected, run, failures = driven.answer("Why?"), driven.session.cache.runner.run, [torch.OutOfMemoryError()]

    def failing_once(batch):
        if failures:
            raise failures.pop()
        return run(batch)

    monkeypatch.setattr(driven.session.cache.runner, "run", failing_once)
    assert driven.answer("Why?") == expected
    assert any("Trying again" in notice.text for notice in driven.of(Notice))
