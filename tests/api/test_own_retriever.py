"""A user's retriever: by a decorator, by an entry point, and as docs/api.md writes it."""

import asyncio
import json
import re
import runpy
import sys
import tomllib
from pathlib import Path

import pytest
import torch

import kvtui
from kvtui.retrieval import custom as own
from kvtui.retrieval.registry import listed, parse_spec, register_installed
from kvtui.session.worker import Engine
from tests.attention import assert_partial, random_context, random_query, recall_of, retriever_for
from tests.tiny import Driven

ROOT = Path(__file__).parents[2]


def from_the_docs(language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs/api.md").read_text(encoding="utf-8"), re.DOTALL)[1]


def exact_top(layer):
    return lambda queries: (queries @ layer.keys.mT).topk(layer.n).indices


@pytest.fixture
def script(tiny, tmp_path, monkeypatch, capsys):
    """Runs the docs' example as a program, with a tiny model where the default one would be downloaded."""
    (tmp_path / "mine.py").write_text(from_the_docs("python"))
    (tmp_path / "LICENSE").write_bytes((ROOT / "LICENSE").read_bytes())
    (tmp_path / "ibm-granite").mkdir()
    (tmp_path / "ibm-granite/granite-4.0-350m").symlink_to(tiny["llama"])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KVTUI_CACHE", str(tmp_path / "cache"))

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["mine.py", *arguments])
        try:
            runpy.run_path("mine.py", run_name="__main__")
        except SystemExit as error:
            assert error.code == 0, capsys.readouterr().err
        return capsys.readouterr().out

    return call


def test_the_example_is_short_and_asks_and_is_measured_by_eval_and_bench(script):
    assert len(from_the_docs("python").splitlines()) < 30
    assert script().strip()
    shared = "-d", "LICENSE", "-g", "4", "--json"
    mine, window = map(json.loads, script("eval", *shared, "--tokens", "8", "-r", "lowrank,window").splitlines())
    assert (mine["retriever"], mine["kernel"]) == ("lowrank", "lowrank, in Python")
    assert 1 > mine["recall"] > 3 * window["recall"]
    assert mine["kl"]["mean"] < window["kl"]["mean"]
    timing = json.loads(script("bench", *shared, "--repeats", "1", "-r", "lowrank"))
    assert (timing["ran_as"], timing["tokens_per_s"] > 0) == ("lowrank", True)


def test_it_is_listed_in_the_app_and_answers_with_sources(settings_for):
    from kvtui.ui.app import KvtuiApp  # here, so that the others run on a GPU machine without Textual
    from tests.ui.fake_engine import send
    from tests.ui.test_with_the_engine import shown

    kvtui.retriever("mine")(lambda layer: lambda queries: exact_top(layer)(queries)[..., :11])  # fewer than n
    engine = Engine("cpu")

    async def scenario():
        app = KvtuiApp(engine, settings_for(length=200, n_retrieved=16, max_new_tokens=3), first_run=True)
        async with app.run_test(size=(120, 40)) as pilot:
            await pilot.press("enter")
            await shown(pilot, "● full")
            prompt = app.focused
            app.screen.query_one("RetrieverPane").focus()  # it lists the others only then
            await shown(pilot, "○ mine")
            prompt.focus()
            await send(pilot, "/mine")
            await shown(pilot, "● mine")
            await send(pilot, "Why?")
            await shown(pilot, "prose200.txt:")

    try:
        asyncio.run(scenario())
    finally:
        engine.close(30)


@pytest.mark.parametrize(("length", "dtype"), [(20, torch.float32), (500, torch.float32), (500, torch.bfloat16)])
def test_attention_is_exact_over_its_picks_whatever_it_does_to_its_tensors(
    length, dtype, device, inference, tmp_path, monkeypatch
):
    @kvtui.retriever("mine")
    class Careless:
        def __init__(self, layer):
            self.keys, self.n = layer.keys.neg_(), layer.n

        def __call__(self, queries):
            return (queries.neg_() @ self.keys.mT).topk(self.n).indices.int().cpu()

    monkeypatch.setattr(own, "_GATHERED_AT_ONCE", 2 * 8 * 32 * 64)  # two queries at a time
    context = random_context(tmp_path, length, dtype=dtype)
    retriever = retriever_for("mine", context, device)
    assert not retriever.info.capturable
    for layer, queries in ((0, 1), (1, 5)):
        query = random_query(context, device, queries)
        found = retriever.attend(layer, query)
        assert found.picks.positions.shape == (8, queries, min(32, length))
        assert recall_of(found.picks.positions, query, context.keys[layer]) == 1
        assert_partial(found, context.exact(layer, query, found.picks.positions), 2e-5)


def test_it_gets_a_copy_of_the_values_and_may_choose_fewer_than_n(inference, tmp_path):
    @kvtui.retriever("mine")
    def longest_values(layer):
        kept = layer.values.neg_().norm(dim=-1).topk(5 + layer.number).indices
        return lambda queries: kept[:, None].expand(-1, queries.shape[1], -1)

    context, cpu = random_context(tmp_path, 100), torch.device("cpu")
    retriever, query = retriever_for("mine", context, cpu), random_query(context, cpu)
    expected = context.values[0].norm(dim=-1).topk(5).indices.repeat_interleave(4, 0)[:, None]
    assert_partial(retriever.attend(0, query), context.exact(0, query, expected), 2e-5)
    assert retriever.info.keys_read == 5
    with pytest.raises(kvtui.KvtuiError, match="6 positions for a query, after 5"):
        retriever.attend(1, query)


def test_it_may_take_the_name_of_a_published_baseline():
    kvtui.retriever("quest")(exact_top)
    assert parse_spec("quest+tailm").entry.selector is exact_top
    assert ("quest" in listed(), "snapkv" in listed()) == (True, False)


def test_with_fewer_than_n_it_answers_as_topk_does_with_that_many(settings_for):
    kvtui.retriever("mine")(lambda layer: lambda queries: (queries @ layer.keys.mT).topk(5).indices)
    mine, top = (Driven(settings_for(retriever=name, n_retrieved=n)) for name, n in (("mine", 16), ("topk", 5)))
    assert mine.answer("Why?") == top.answer("Why?")


def test_tailm_is_refused_where_it_reads_every_key(inference, tmp_path):
    kvtui.retriever("mine")(lambda layer: exact_top(layer) if layer.number else "full")
    with pytest.raises(kvtui.KvtuiError, match="count twice"):
        retriever_for("mine+tailm", random_context(tmp_path, 100), torch.device("cpu"))


def test_tailm_corrects_it(device, inference, tmp_path):
    kvtui.retriever("mine")(exact_top)
    context = random_context(tmp_path, 1000, layers=1, samples=600)
    query = random_query(context, device)
    plain, corrected = (
        (retriever_for(spec, context, device).attend(0, query).out.cpu() - context.exact(0, query)[0]).norm()
        for spec in ("mine", "mine+tailm")
    )
    assert corrected < plain / 2


@pytest.mark.parametrize(("spoil", "message"), [
    (lambda good: good.float(), "gave torch.float32"), (lambda good: good.tolist(), "gave list"),
    (lambda good: good[..., :0], r"\[2, 4, 0\].*\[2, 4, 32\]"), (lambda good: good[0], r"shape \[4, 32\]"),
    (lambda good: good.repeat(1, 1, 2), r"\[2, 4, 64\].*\[2, 4, 32\]"), (lambda good: good * 0 - 1, "position -1\\."),
    (lambda good: good * 0 + 100, "position 100. .* 0 to 99"), (lambda good: good * 0 + 7, "position 7 twice"),
    (lambda good: 1 / 0, r"mine failed in layer 1 \(.*test_own_retriever.py, line \d+\): ZeroDivisionError"),
])  # fmt: skip
def test_a_mistake_in_it_is_named(spoil, message, inference, tmp_path):
    kvtui.retriever("mine")(lambda layer: lambda queries: spoil(exact_top(layer)(queries)))
    context, cpu = random_context(tmp_path, 100), torch.device("cpu")
    with pytest.raises(kvtui.KvtuiError, match=message):
        retriever_for("mine", context, cpu).attend(1, random_query(context, cpu))


@pytest.mark.parametrize("name", ["native", "transformers", "Mine", "a+b", "a,b", "", "x" * 25, exact_top])
def test_a_name_that_a_spec_could_not_hold_is_refused(name):
    with pytest.raises(kvtui.UsageError):
        kvtui.retriever(name)(exact_top)
    assert parse_spec("native").entry.selector is None


def test_registering_again_replaces_it_in_an_open_chat(settings_for):
    settings = settings_for(length=200)
    kvtui.retriever("mine")(exact_top)
    options = {"model": settings.model, "cache_dir": settings.cache_dir, "max_new_tokens": 2}
    with kvtui.open_cache(settings.dataset, retriever="mine", **options) as chat:
        assert chat.ask("Why?").retriever == "mine"
        kvtui.retriever("mine")(lambda layer: None)
        with pytest.raises(kvtui.KvtuiError, match="returned NoneType for a layer"):
            chat.ask("Why?")


def test_an_installed_package_s_is_found_and_a_bad_one_costs_only_itself(inference, tmp_path, monkeypatch):
    ((group, points),) = tomllib.loads(from_the_docs("toml"))["project"]["entry-points"].items()
    points |= {"broken": "absent_module:x", "full": "mine:lowrank", "Bad-Name": "mine:lowrank"}
    (about := tmp_path / "theirs-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: theirs\nVersion: 1\n")
    (about / "entry_points.txt").write_text("\n".join([f"[{group}]", *map(" = ".join, points.items())]))
    (tmp_path / "mine.py").write_text(from_the_docs("python"))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "mine", raising=False)

    assert (parse_spec("lowrank+tailm").entry.summary, "lowrank" in listed()) == ("from theirs", True)
    assert "mine" not in sys.modules
    assert [refusal.split("'")[1] for refusal in register_installed()] == ["full", "Bad-Name"]
    assert parse_spec("full").entry.exact
    context, cpu = random_context(tmp_path, 100), torch.device("cpu")
    assert retriever_for("lowrank", context, cpu).attend(0, random_query(context, cpu)).out.isfinite().all()
    with pytest.raises(kvtui.KvtuiError, match="broken failed to load: ModuleNotFoundError"):
        retriever_for("broken", context, cpu)


def test_through_the_model_it_answers_as_topk_does(device, settings_for):
    kvtui.retriever("mine")(exact_top)
    mine, top = (Driven(settings_for("qwen3.5", device=str(device), retriever=name)) for name in ("mine", "topk"))
    assert mine.answer("Why?") == top.answer("Why?")
