import errno
import gc
import math
import shutil
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file

from kvtui.engine import prefill
from kvtui.errors import KvtuiError
from kvtui.job import Job
from kvtui.kv.catalogue import delete_cache, list_caches
from kvtui.messages import Notice
from kvtui.recording.analysis.exact import Cache
from kvtui.session.estimate import disk_bytes, saved_tokens
from kvtui.session.session import Session
from tests.tiny import prose, stock

SEGMENT = 512


@pytest.fixture(autouse=True)
def short_segments(monkeypatch):
    for module in ("kv.manifest", "kv.reuse", "kv.sketches", "engine.text_prefix", "session.estimate"):
        monkeypatch.setattr(f"kvtui.{module}.SEGMENT_TOKENS", SEGMENT)


class Book:
    """A text that changes between prefills. Its bytes are its tokens."""

    def __init__(self, settings):
        self.settings, self.session, self.events = settings, Session(), []

    def prefill(self, text, **changes):
        """Also notes how many tokens the estimate expected to be computed, and how many were."""
        Path(self.settings.dataset).write_text(text)
        settings = replace(self.settings, **changes)
        plan = self.session.make_plan(settings, Job())
        self.expected = plan.length - saved_tokens(plan)
        self.session.load(settings, Job(self.events.append))
        self.computed = self.session.prefilled
        return self.session.cache.context

    def assert_as_stock(self):
        """The logits after a question, against one pass of stock transformers over everything."""
        cache = self.session.cache
        question, sequence = cache.template.encode(" Why?")[0], cache.new_sequence()
        sequence.tokens += question
        exact = cache.residency.exact
        found = cache.runner.forward(sequence, len(question), lambda layer, query, _: exact(layer, query)).cpu()
        ids = torch.tensor([cache.text.ids.tolist() + question])
        expected = stock(self.settings.model)(ids, use_cache=False, logits_to_keep=1).logits[0]
        torch.testing.assert_close(found, expected, atol=2e-3, rtol=2e-3)


def files_on_disk(book):
    """Their sizes by inode, since a hard link takes no room."""
    files = [path.stat() for path in Path(book.settings.cache_dir).rglob("*") if path.is_file()]
    return {file.st_ino: file.st_size for file in files}


@pytest.mark.parametrize("architecture", ["llama", "granite-h", "qwen3.5", "gemma3"])
def test_the_estimate_of_the_disk_is_within_a_tenth_of_what_is_written(architecture, settings_for):
    def on_disk():
        return sum(files_on_disk(book).values())

    book, text = Book(settings_for(architecture)), ""
    for added in (400, 28, 700, 28, 0):  # in the first segment, across two more, in the last, and no change
        Path(book.settings.dataset).write_text(text := text + prose(added, seed=len(text)))
        expected, before = disk_bytes(book.session.make_plan(book.settings, Job())), on_disk()
        book.prefill(text)
        assert expected == pytest.approx(on_disk() - before, rel=0.1)


@pytest.mark.parametrize("architecture", ["llama", "granite-h", "gemma3"])
def test_a_new_chapter_is_all_that_is_prefilled(architecture, device, settings_for):
    book, text = Book(settings_for(architecture, device=str(device))), prose(700)
    book.prefill(text)
    for chapter in (prose(90, seed=1), prose(400, seed=2)):  # within a segment, then across its end
        book.prefill(text := text + chapter)
        assert book.computed == book.expected == len(chapter)
    book.assert_as_stock()


@pytest.mark.parametrize("architecture", ["llama", "granite-h"])
def test_appended_lines_write_less_than_a_block_and_outlive_the_older_caches(architecture, device, settings_for):
    book, text = Book(settings_for(architecture, device=str(device), retriever="native+tailq")), prose(900)
    folders = [book.prefill(text).folder]
    for seed in range(3):
        context = book.prefill(text := text + prose(30, seed))
        own = [path for path in context.folder.rglob("*.safetensors") if path.stat().st_nlink == 1]
        written = [load_file(path) for path in own if path.name.startswith("kv-")]
        assert sum(each["keys"].shape[2] for each in written) < 256 + 30
        assert not any(each["queries"].numel() for each in written) and "maps" not in {path.stem for path in own}
        folders.append(context.folder)
    for folder in folders[:-1]:
        delete_cache(folder)
    keys = torch.cat([span.keys for span in book.prefill(text).spans(0)], 1)
    assert book.computed == 0
    book.assert_as_stock()
    assert (Cache(folders[-1], context.manifest).rows("keys", 0, 1) == keys[1].numpy()).all()
    book.prefill(f"{text[:920]}#{text[921:]}")  # within a segment that is stored in two files
    book.assert_as_stock()


def test_deleting_the_cache_of_an_edited_text_removes_the_rows_that_only_it_had(settings_for):
    book, text = Book(settings_for()), prose(900)
    older = book.prefill(text).folder
    cut = book.prefill(text[:800]).length
    delete_cache(older)
    assert sum(load_file(path)["keys"].shape[2] for path in Path(book.settings.cache_dir).rglob("kv-*")) == cut


def test_an_append_that_was_interrupted_resumes_without_the_older_cache(settings_for, monkeypatch):
    book, text = Book(settings_for()), prose(1450)
    older, run_chunk = book.prefill(text).folder, prefill._run_chunk

    def fail_in_the_second_segment(runner, prefix, *arguments):
        if prefix.length == 3 * SEGMENT:
            raise KvtuiError("Stopped.")
        run_chunk(runner, prefix, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KvtuiError, match="Stopped"):
        patch.setattr(prefill, "_run_chunk", fail_in_the_second_segment)
        book.prefill(text := text + prose(150, seed=1))
    gc.collect()
    delete_cache(older)
    assert book.prefill(text).length - 3 * SEGMENT == book.computed == book.expected
    book.assert_as_stock()


def test_an_edit_costs_what_follows_it_and_a_cut_costs_nothing(device, settings_for):
    book, text = Book(settings_for(device=str(device))), prose(1200)
    book.prefill(text)
    book.prefill(f"{text[:800]}#{text[801:]}")
    assert book.computed == book.expected == 400
    book.assert_as_stock()
    book.prefill(text, context=2 * SEGMENT)
    assert book.computed == book.expected == 0
    book.assert_as_stock()


def test_a_model_with_state_goes_back_to_a_checkpoint_that_outlives_the_cache_it_came_from(settings_for, monkeypatch):
    monkeypatch.setattr("kvtui.engine.text_prefix.KEEP_STATE_EVERY", 1)
    book, text = Book(settings_for("granite-h")), prose(700)
    first = book.prefill(text).folder
    book.prefill(text + "More.\n")
    delete_cache(first)
    length = book.prefill(f"{text[:650]}#{text[651:]}").length
    assert book.computed == book.expected == length - SEGMENT
    book.assert_as_stock()


@pytest.mark.parametrize(("before", "after"), [(700, 1500), (1500, 700), (1100, 1200)])
def test_calibration_queries_are_as_many_as_a_fresh_prefill_has_and_stand_past_the_new_end(
    before, after, settings_for, monkeypatch
):
    monkeypatch.setattr("kvtui.engine.text_prefix.CALIBRATION_POSITIONS", 200)
    monkeypatch.setattr("kvtui.engine.text_prefix.QUERY_REACH", 1)
    book, text = Book(settings_for()), prose(1500)
    book.prefill(text[:before])
    context = book.prefill(text[:after])
    # In the first layer a query depends only on its token and position: stock's, for each token at the new end.
    model = stock(book.settings.model).model
    layer, hidden = model.layers[0], model.embed_tokens.weight[None]
    plain = layer.self_attn.q_proj(layer.input_layernorm(hidden))[0, :, :32]
    cos, sin = (part[0] for part in model.rotary_emb(hidden, torch.tensor([[context.length]])))
    expected = plain * cos + torch.cat([-plain[:, 16:], plain[:, :16]], dim=1) * sin
    queries = context.queries(0)[0]
    assert 200 <= len(queries) <= 201 + math.ceil(after / SEGMENT)
    assert (queries[:, None] - expected).norm(dim=-1).amin(1).max() < 1e-2 * expected.norm(dim=1).mean()


@pytest.mark.parametrize("links", [True, False])
def test_deleting_the_older_cache_leaves_the_newer_whole(links, settings_for, monkeypatch, tmp_path):
    def refuse(*_):
        raise OSError(errno.EPERM, "no hard links here")

    if not links:
        monkeypatch.setattr(Path, "hardlink_to", refuse)
    book, text = Book(settings_for()), prose(700)
    older = book.prefill(text).folder
    book.prefill(text + "More.\n")
    assert [each.own_size < each.size for each in list_caches(tmp_path / "cache")] == [links, links]
    delete_cache(older)
    book.prefill(text + "More.\n")
    assert book.computed == 0
    book.assert_as_stock()


def test_a_cache_whose_saved_tokens_are_another_text_s_is_not_reused(settings_for):
    first, second = Book(settings_for()), Book(settings_for())
    own, other = first.prefill(prose(600)), second.prefill(prose(600).upper())
    shutil.copy(other.folder / "text.safetensors", own.folder / "text.safetensors")
    second.session.close()
    shutil.rmtree(other.folder)
    assert second.prefill(prose(600).upper() + "More.").length == second.computed


def test_a_damaged_beginning_is_named_and_not_reused_nor_is_another_number_type(settings_for):
    book, text = Book(settings_for()), prose(700)
    context = book.prefill(text)
    path = context.folder / f"kv-{context.manifest.segments[0].name}.safetensors"
    with path.open("r+b") as file:
        file.seek(5000)
        file.write(b"oops")
    assert book.prefill(text + "More.\n").length == book.computed
    assert any(isinstance(event, Notice) and f"{path} is damaged" in event.text for event in book.events)
    assert book.prefill(text + "Less.\n", weights="int8").length == book.computed
