import re
import subprocess
import sys

import pytest
from msgspec.structs import replace

from kvtui.errors import KvtuiError
from kvtui.messages import BuildIndex, IndexBuilt, Notice, Status
from kvtui.session.estimate import estimate
from tests.tiny import Driven


@pytest.fixture
def settings(settings_for):
    return settings_for(length=500, retriever="hnsw+proj", n_retrieved=16)


def choice(driven, spec):
    return next(each for each in driven.of(Status)[-1].choices if each.spec == spec)


def test_a_graph_is_built_once_and_reports_its_recall_before_and_after(settings):
    driven = Driven(replace(settings, hnsw_ef=1024))
    assert "Recall@16 at ef 1024 is 1.000 before and 1.000 after" in driven.of(IndexBuilt)[0].report
    assert driven.answer("One?") == Driven(replace(settings, retriever="topk")).answer("One?")
    assert not Driven(settings).of(IndexBuilt)


def test_the_app_opens_without_a_missing_index_and_can_build_it(settings):
    Driven(replace(settings, retriever="full"))
    driven = Driven(settings, build=False)
    assert driven.session.settings.retriever == "native"
    assert "hnsw+proj is not built" in driven.of(Notice)[-1].text
    assert choice(driven, "hnsw").needs_index
    assert (choice(driven, "qdrant+tailm").obstacle, choice(driven, "qdrant+tailm").needs_index) == ("no --url", False)
    driven.session.handle(BuildIndex("hnsw"), driven.job)
    assert not choice(driven, "hnsw").obstacle
    assert choice(driven, "hnsw+proj+tailm").needs_index
    offers = estimate(driven.session.plan, settings, driven.job).indexes
    assert [offer.built for offer in offers] == [True, False, False, False, False]
    on_disk = sum(path.stat().st_size for path in driven.session.cache.context.folder.glob("hnsw/*"))
    assert offers[0].size == pytest.approx(on_disk, rel=0.1)


def test_the_beam_changes_between_two_tokens(settings):
    changes = []
    driven = Driven(settings, between_tokens=lambda: changes and driven.session.configure(changes.pop(), driven.job))
    changes += [replace(settings, hnsw_ef=300), settings, settings]
    assert len(driven.answer("One?")) == 12
    assert driven.of(Status)[-1].kernel.endswith("ef 300, one token a pass")


def test_damage_that_only_opening_shows_is_offered_for_repair(settings):
    path = Driven(settings).session.cache.context.folder / "hnsw" / "layer00_head0.safetensors"
    path.write_bytes(path.read_bytes()[:-4] + b"\x7f" * 4)
    driven = Driven(replace(settings, retriever="native"), indexes=("edge",))
    assert not choice(driven, "hnsw").obstacle
    assert choice(driven, "edge+tailm").needs_tail
    tensors = sum(each.stat().st_size for each in path.parents[1].rglob("*.safetensors"))
    assert driven.of(Status)[-1].disk.used > tensors + 4 * 500 * 16 * 4  # the shards' keys count too
    with pytest.raises(KvtuiError, match="layer00_head0"):
        driven.session.configure(settings, driven.job)
    assert (choice(driven, "hnsw").obstacle, choice(driven, "hnsw").needs_index) == ("damaged", True)
    assert any("Building it again" in notice.text for notice in Driven(settings).of(Notice))


WITHOUT_AN_INDEX = """
import pkgutil, runpy, sys
try:
    runpy.run_module("kvtui", run_name="__main__")
except SystemExit as end:
    assert not end.code
from kvtui.retrieval.registry import RETRIEVERS
indexes = [pkgutil.resolve_name(entry.index) for entry in RETRIEVERS.values() if entry.index]  # as `Status` does
print(len(indexes), {"hnswlib", "qdrant_edge"} & set(sys.modules))
"""


def test_a_run_without_an_index_imports_no_index_library(settings):
    options = ["-m", settings.model, "-d", settings.dataset, "--cache-dir", settings.cache_dir, "--device", "cpu"]
    command = [sys.executable, "-c", WITHOUT_AN_INDEX, "bench", "-r", "full", "-g", "2", "--repeats", "1", *options]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1:] == ["3 set()"], done.stderr


@pytest.mark.parametrize(
    ("spec", "action"), [("hnsw", "choose_retriever"), ("edge", "choose_retriever"), ("qdrant", "edit_settings")]
)
def test_a_refusal_names_an_action_and_no_key_or_pane(settings, spec, action):
    driven = Driven(replace(settings, retriever="full"))
    with pytest.raises(KvtuiError) as refusal:
        driven.session.configure(replace(settings, retriever=spec, url=None), driven.job)
    assert (refusal.value.action, re.findall(r"Press|Ctrl|\bF\d\b|\bpane\b", str(refusal.value))) == (action, [])
