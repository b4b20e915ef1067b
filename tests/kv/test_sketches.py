"""The sketches' files: made by the prefill, kept for a prefix, and gained by a cache that lacks them."""

import shutil
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

from kvtui.backends import reference
from kvtui.errors import KvtuiError
from kvtui.job import Job
from kvtui.kv import sketches
from kvtui.kv.placement import ContextBytes
from kvtui.messages import Notice, Progress, Status
from tests.tiny import Driven, prose

SEGMENT = 512


@pytest.fixture(autouse=True)
def short_segments(monkeypatch):
    for module in ("kv.manifest", "kv.reuse", "kv.sketches", "engine.text_prefix"):
        monkeypatch.setattr(f"kvtui.{module}.SEGMENT_TOKENS", SEGMENT)


@pytest.fixture
def sketched(monkeypatch):
    """How many rows of keys and of values have been sketched, over the two layers."""
    counts, sketch_rows = [], sketches.sketch_rows
    monkeypatch.setattr(
        sketches, "sketch_rows", lambda rows, forward: counts.append(rows.shape[1]) or sketch_rows(rows, forward)
    )
    return counts


def assert_they_are_this_context_s(driven):
    """Four bits leave about a tenth of a row; another context's rows would leave all of it."""
    residency = driven.session.cache.residency
    for layer in residency.layers:
        for kind in ("keys", "values"):
            sketch = residency.sketches.layer(layer, kind, Job()).to(torch.device("cpu"))
            rows = torch.cat([getattr(span, kind) for span in residency.context.spans(layer)], 1)
            errors = (reference.rows_of(sketch) - rows).norm(dim=-1) / rows.norm(dim=-1).mean()
            assert errors.max() < 0.3


def open_text(settings, text, **changes):
    Path(settings.dataset).write_text(text)
    return Driven(replace(settings, retriever="native+tailq", **changes))


def test_a_text_that_grows_or_is_edited_sketches_only_the_blocks_that_changed(device, settings_for, sketched):
    settings, text = settings_for(device=str(device)), prose(1400)
    first = open_text(settings, text)
    length = first.session.plan.length
    assert sum(sketched) == 4 * length
    assert "sketch" not in {event.stage for event in first.of(Progress)}
    edits = [
        (text + "One more line.\n", {}, length + 15 - 1280),
        (f"{text[:900]}#{text[901:]}", {}, length - 768),
        (text, {"context": 2 * SEGMENT}, 0),
    ]
    for changed, options, rows in edits:
        sketched.clear()
        assert_they_are_this_context_s(open_text(settings, changed, **options))
        assert sum(sketched) == 4 * rows


def test_the_maps_are_fitted_again_once_the_length_has_doubled(settings_for, sketched):
    settings, text = settings_for(), prose(1500)
    open_text(settings, text[:600])
    sketched.clear()
    grown = open_text(settings, text)
    assert grown.session.prefilled == 900
    assert sum(sketched) == 4 * grown.session.plan.length
    assert_they_are_this_context_s(grown)


def test_a_damaged_sketch_does_not_pass_into_a_longer_text_s_cache(settings_for):
    settings, text = settings_for(), prose(1100)
    plan = open_text(settings, text).session.plan
    path = plan.folder / "sketches" / f"{plan.segments[0]}.safetensors"
    whole = path.read_bytes()
    path.unlink()
    path.write_bytes(whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:])
    assert_they_are_this_context_s(open_text(settings, text + "More.\n"))


def test_saved_sketches_do_not_rest_on_torch_s_random_numbers(settings_for, monkeypatch):
    Driven(settings := settings_for(retriever="native+tailq"))
    monkeypatch.setattr(sketches, "value_map", None)
    assert_they_are_this_context_s(Driven(settings))


@pytest.mark.parametrize("lost", ["*", "maps*", "[0-9a-f]*"])
def test_a_cache_that_lacks_them_gains_them_once_with_no_prefill(lost, settings_for, sketched):
    settings = settings_for(length=700, retriever="native+tailq")
    for path in (Driven(settings).session.plan.folder / "sketches").glob(lost):
        path.unlink()
    opened = Driven(settings)
    assert opened.session.prefilled == 0
    assert_they_are_this_context_s(opened)
    sketched.clear()
    Driven(settings)
    assert not sketched


def test_where_they_cannot_be_saved_they_stay_in_ram_and_it_is_said(settings_for, monkeypatch):
    def refuse(path, *_):
        raise KvtuiError(f"Could not write {path}.")

    settings = settings_for(length=700, retriever="native+tailq")
    shutil.rmtree(Driven(settings).session.plan.folder / "sketches")
    monkeypatch.setattr(sketches, "save_tensors", refuse)
    opened = Driven(settings)
    assert sum("The sketches stay in RAM" in notice.text for notice in opened.of(Notice)) == 1
    assert_they_are_this_context_s(opened)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_values_that_do_not_fit_the_device_give_the_same_from_ram(settings_for, monkeypatch):
    settings = settings_for(length=1400, device="cuda:0", retriever="native+tailq", n_retrieved=8)
    expected = Driven(settings).answer("Why?")
    place = ContextBytes.place
    monkeypatch.setattr(ContextBytes, "place", lambda sizes, _: place(sizes, sizes.least + sizes.value_codes))
    short = Driven(settings)
    assert "from RAM in 1 of 2 layers" in short.of(Status)[-1].kernel
    assert short.answer("Why?") == expected
