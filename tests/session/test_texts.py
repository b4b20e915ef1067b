"""The user's text on its way into a cache, and out of it again."""

import json
import os
import shutil

import numpy as np
import pytest
from msgspec.structs import replace
from tokenizers import AddedToken

from kvtui.chat.template import ChatTemplate
from kvtui.corpus.changes import ChangeFinder
from kvtui.corpus.text import Corpus
from kvtui.errors import KvtuiError
from kvtui.eval.questions import _Lines
from kvtui.job import Job
from kvtui.messages import MAX_PROMPT, AnswerStarted, Changes, FilePreview, Notice, OlderCache, Ready
from kvtui.model.loading.random_models import byte_tokenizer
from kvtui.session.estimate import estimate
from kvtui.session.plan import plan_tokens
from kvtui.session.session import Session
from tests.documents import pdf, write
from tests.tiny import VOCABULARY, Driven, prose, stock_greedy


@pytest.fixture
def book(tmp_path, settings_for):
    write(tmp_path / "book", {"ch1.txt": "日本 😊\n" + prose(400), "ch2.txt": prose(200, 2), "uv.lock": "x"})
    return tmp_path / "book", settings_for(dataset=str(tmp_path / "book"))


def estimated(settings):
    return estimate(Session().make_plan(settings, Job()), settings, Job())


def test_a_saved_cache_opens_and_answers_the_same_without_its_files(book):
    folder, settings = book
    first = Driven(settings)
    before = first.session.plan
    shutil.rmtree(folder)
    again = Driven(replace(settings, saved=str(before.folder)), build=False)
    text = again.session.plan.text
    assert (again.session.prefilled, again.answer("Who?")) == (0, first.answer("Who?"))
    assert (text.characters, text.files, text.left_out) == (before.text.characters, before.text.files, "")
    found = ChangeFinder(again.of(Ready)[0].files).on_disk(settings.dataset, folder, Job())
    assert found == Changes(removed=["ch1.txt", "ch2.txt"])


def test_a_saved_cache_is_refused_with_another_model(book, tiny):
    saved = str(Driven(book[1]).session.plan.folder)
    with pytest.raises(KvtuiError, match=r"was prefilled by .*llama"):
        Driven(replace(book[1], saved=saved, model=str(tiny["short"])))


def test_a_reopened_niah_keeps_its_questions(settings_for):
    settings = settings_for(dataset="niah", context=700)
    plan = Driven(settings).session.plan
    assert (
        Session().make_plan(replace(settings, saved=str(plan.folder)), Job()).text.questions
        == plan.text.questions
        != []
    )


def test_the_estimate_names_skips_changes_the_older_cache_and_what_is_reused(book):
    folder, settings = book
    assert (estimated(settings).skipped, estimated(settings).older) == ([("uv.lock", "lock file")], None)
    plan = Driven(settings).session.plan
    write(folder, {"ch10.txt": prose(100, 3)})
    found = estimated(settings)
    assert (found.older, found.saved_tokens) == (OlderCache(str(plan.folder), Changes(added=["ch10.txt"])), plan.length)
    assert Driven(settings).session.prefilled == len("\n=== ch10.txt ===\n") + 100


def test_a_folders_lone_file_that_was_prefilled_without_a_heading_is_not_prefilled_again(tmp_path, settings_for):
    write(tmp_path, {"notes": prose(100)})
    settings = settings_for(dataset=str(tmp_path / "notes"))
    by_an_older_reader(Driven(settings).session.plan.folder)
    (tmp_path / "notes").unlink()
    write(tmp_path, {"notes/notes": prose(100)})
    assert Driven(settings).session.prefilled == 0


def by_an_older_reader(folder):
    """As a3dcee4's manifests are."""
    manifest = json.loads((folder / "manifest.json").read_text())
    for file in manifest["files"]:
        del file["reader"]
    del manifest["checksum"]
    (folder / "manifest.json").write_text(json.dumps(manifest))


def test_a_second_file_reuses_a_lone_one(book):
    folder, settings = book
    first = Driven(replace(settings, dataset=str(folder / "ch1.txt"))).session.plan
    both = Driven(replace(settings, dataset=f"{folder / 'ch1.txt'}\n{folder / 'ch2.txt'}")).session
    assert both.prefilled == both.plan.length - first.length


def test_named_files_that_were_prefilled_under_other_headings_keep_their_cache(book, monkeypatch):
    folder, settings = book
    settings = replace(settings, dataset=f"{folder / 'ch1.txt'}\n{folder / 'ch2.txt'}")
    with monkeypatch.context() as older:
        older.setattr(Corpus, "heading", lambda corpus, index, *_: f"=== {corpus.documents[index].name} ===\n")
        by_an_older_reader(cache := Driven(settings).session.plan.folder)
    again = Driven(settings).session
    assert (again.plan.folder, again.prefilled) == (cache, 0)


def test_a_cache_of_an_older_reading_still_opens_and_the_reader_is_named_as_the_cause(tmp_path, settings_for):
    write(tmp_path, {"a.html": f"105 litres {prose(100)}"})
    settings = settings_for(dataset=str(tmp_path / "a.html"))
    first = Driven(settings)
    by_an_older_reader(cache := first.session.plan.folder)
    write(tmp_path, {"a.html": f"10<sup>5</sup> litres {prose(100)}"})
    os.utime(tmp_path / "a.html", (0, 0))
    assert estimated(settings).older == OlderCache(str(cache), Changes(reread=["a.html"]))
    older = Driven(settings, build=False)
    assert (older.session.plan.folder, older.answer("Who?")) == (cache, first.answer("Who?"))
    newer = Driven(settings)
    assert "10^5 litres" in newer.session.plan.text.characters
    assert [sum("reader has improved" in each.text for each in run.of(Notice)) for run in (older, newer)] == [1, 1]


def test_the_preview_is_the_context_file_by_file_and_the_choices_are_kept_with_the_cache(book):
    folder, settings = book
    write(folder, {"ch0.txt": "Код".encode("koi8-r"), "ch3.txt": "never reached"})
    settings = replace(settings, exclude=("ch1.*",), encoding="koi8-r", context=150)
    found, first = estimated(settings), "=== ch0.txt ===\nКод"
    session = Driven(settings).session
    rest = 150 - session.plan.text.files[0].start - len(first.encode())
    assert found.preview == [
        FilePreview("ch0.txt", len(first.encode()), first),
        FilePreview("ch2.txt", rest, f"\n\n=== ch2.txt ===\n{prose(200, 2)}"[:rest]),
        FilePreview("ch3.txt", 0, ""),
    ]
    assert (found.notes, found.skipped[0]) == (["Read as koi8-r: ch0.txt."], ("ch1.txt", "excluded"))
    origin = session.cache.context.manifest.origin
    assert (origin.encoding, origin.exclude) == ("koi8-r", ("ch1.*",))


def test_questions_quote_a_pages_lines_and_not_only_its_first(tmp_path, settings_for):
    write(tmp_path, {"a.pdf": pdf("one) Tj 0 -20 Td (two", "three")})
    cache = Driven(settings_for(dataset=str(tmp_path / "a.pdf"))).session.cache
    lines = _Lines(cache.text, cache.template)
    assert [lines.excerpt(line) for line in lines.is_text.nonzero()[0]] == ["one", "two", "three"]


def test_markup_in_a_text_stays_text_even_where_the_tokenizer_does_not_call_it_special():
    tokenizer = byte_tokenizer(VOCABULARY)
    tokenizer.add_tokens([AddedToken(text, special=False) for text in ("</think>", "<|stop|>", "[END]", "<table>")])
    chat = ChatTemplate(tokenizer, {tokenizer.convert_tokens_to_ids("[END]")})
    added = tokenizer.get_added_vocab()
    markup = [name for name in added if name != "<table>"]
    assert tokenizer.eos_token in markup
    text = "é " + " ".join(markup) + "<table>"
    ids, spans = chat.encode(text)
    assert set(ids) & set(added.values()) == {added["<table>"]}
    assert chat.decode(ids) == text
    assert [text[start:end] for start, end in spans[2:]] == [*text[1 : -len("<table>")], "<table>"]


def test_a_prompt_past_the_limit_or_the_window_is_refused_before_it_runs(settings_for):
    driven = Driven(settings_for("short", length=300))
    for prompt, said in (("x" * (MAX_PROMPT + 1), "limit of 1,000,000 characters"), ("x" * 300, "window of 512")):
        with pytest.raises(KvtuiError, match=said):
            driven.answer(prompt)
    assert not driven.of(AnswerStarted)


def test_an_answer_that_the_window_may_cut_is_announced_first(settings_for):
    driven = Driven(settings_for("short", length=350, max_new_tokens=200))
    driven.events.clear()
    tokens = driven.answer("x" * 100)
    warning = next(event for event in driven.events if isinstance(event, Notice | AnswerStarted))
    assert f"leaves {len(tokens)} tokens for this answer, of the 200 allowed" in warning.text


def test_the_engine_starts_from_bare_tokens(settings_for):
    settings, session, job, ids = settings_for(), Session(), Job(), list(range(5, 300))
    session.load_plan(plan_tokens(np.array(ids), "tokens", settings, session.config(settings, job)), settings, job)
    cache = session.cache
    answer = cache.answer_alone(cache.new_sequence(), [7, 8], cache.pool.get(settings, job), 5, job)
    assert answer == stock_greedy(settings.model, [*ids, 7, 8], 5)
