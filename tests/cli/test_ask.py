"""`kvtui ask`, a pipe's sources and `kvtui caches`, on a tiny model."""

import io
import json
import os
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import pytest

import kvtui as api
from kvtui.cli import asking, commands, pipe, run, screen
from kvtui.cli.answers import STALE, source_lines
from kvtui.cli.streams import is_input_waiting
from kvtui.kv.locks import Hold
from kvtui.kv.store import BlockStore
from kvtui.messages.citations import WEAK_SUPPORT, Citation
from kvtui.messages.error_bar import error_phrase
from kvtui.session.environment import conversations_path
from kvtui.session.session import Session
from kvtui.session.survey import survey
from tests.documents import pdf, write
from tests.tiny import prose

LAST_LINE = "The code of the vault is 7391, and nothing else is."
WINDOW = "-r", "window", "-n", 16  # of the text, it can read only the last line


@pytest.fixture
def kvtui(tmp_path, capsys, monkeypatch):
    """Gives the exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KVTUI_CACHE", str(tmp_path / "caches"))
    (tmp_path / "notes.txt").write_text(f"one\ntwo\n{LAST_LINE}\n")

    def call(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        return run(list(map(str, arguments))), *capsys.readouterr()

    return call


@pytest.fixture
def model(tiny):
    return "-m", tiny["llama"], "--dtype", "float32"


@pytest.fixture
def ask(kvtui):
    def call(*arguments, stdin=b""):
        retriever = () if "-r" in arguments else ("-r", "full")
        status, out, err = kvtui("ask", *arguments, *retriever, "-g", 8, "--device", "cpu", "--json", stdin=stdin)
        assert status == 0, err
        return json.loads(out) | {"stderr": err}

    return call


def listed(kvtui):
    return [json.loads(line) for line in kvtui("caches", "--json")[1].splitlines()]


def test_every_way_in_gives_the_line_that_was_read(kvtui, ask, model, tiny):
    expected = {"file": "notes.txt", "line": 3, "share": 1, "text": LAST_LINE}
    asked = ask("Why?", *model, "-d", "notes.txt", *WINDOW)
    flags = *model, "-d", "notes.txt", *WINDOW, "-g", 8, "--device", "cpu", "--json"
    piped, plain = (json.loads(kvtui(*flags, *more, stdin=b"Why?")[1]) for more in (["--sources"], []))
    assert asked["sources"] == piped["sources"] == [expected]
    assert asked["answer"] == piped["answer"] == plain["answer"]
    assert set(asked) - {"stderr", "stale", "conversation", "engine"} == set(piped) > set(plain)
    assert "sources" not in plain
    assert (asked["support"], asked["weak_support"]) == (1, False)
    options = {"retriever": "window", "n_retrieved": 16, "max_new_tokens": 8, "dtype": "float32", "device": "cpu"}
    with api.open_cache("notes.txt", model=tiny["llama"], **options) as chat:
        assert chat.ask("Why?").sources == (api.Source(**expected, place="notes.txt:3"),)


def test_every_way_in_gives_the_same_error_bar(kvtui, ask, model, tiny, tmp_path):
    (tmp_path / "long.txt").write_text(prose(900))
    flags = *model, "-d", "long.txt", "-r", "native+tailq", "--tolerance", 0.01
    error = ask("Why?", *flags)["estimated_error"]
    assert error > 0 and ask("Why?", *model, "-d", "long.txt")["estimated_error"] is None
    assert f"This answer is {error_phrase(error)}." in kvtui(*flags, "-g", 8, "--device", "cpu", stdin=b"Why?")[2]
    options = {"tolerance": 0.01, "max_new_tokens": 8, "dtype": "float32", "device": "cpu"}
    with api.open_cache("long.txt", model=tiny["llama"], **options) as chat:
        assert chat.ask("Why?").estimated_error == pytest.approx(error, rel=1e-4)


def test_an_answer_that_no_passage_stands_behind_is_marked(kvtui, model, tiny, tmp_path):
    (tmp_path / "long.txt").write_text(prose(900))  # random weights attend all over it
    out = kvtui("ask", "Why?", *model, "-d", "long.txt", "-r", "full", "-g", 8, "--device", "cpu")[1]
    assert f"\n\n{WEAK_SUPPORT}\nSources:\n" in out
    options = {"retriever": "full", "max_new_tokens": 8, "dtype": "float32", "device": "cpu"}
    with api.open_cache("long.txt", model=tiny["llama"], **options) as chat:
        assert chat.ask("Why?").weak_support


def test_a_pdf_on_stdin_is_cited_by_page_after_the_answer_and_asked_again(kvtui, model):
    flags = *WINDOW, "-g", 4, "--device", "cpu"
    status, out, _ = kvtui("ask", "Why?", *model, "-d", "-", *flags, stdin=pdf("First.", LAST_LINE))
    answer, _, sources = out.partition("\nSources")
    assert (status, sources.splitlines()[1:]) == (0, [f" 100%  stdin p. 2  {LAST_LINE}"])
    _, again, err = kvtui("ask", "Why?", *flags, "--no-sources", "--verbose")
    assert (again, "a text from stdin" in err, " 0 of them prefilled" in err) == (answer, True, True)


def test_the_cache_used_last_answers_even_if_its_file_is_gone_and_flags_change_it(ask, model, tmp_path):
    (tmp_path / "other.txt").write_text(prose(200))
    ask("Why?", *model, "-d", "notes.txt")
    first = ask("Why?", *model, "-d", "other.txt")
    shorter = ask("Why?", "--context", 100)
    assert (shorter["context_tokens"], shorter["sources"][0]["file"]) == (100, "other.txt")
    assert "Warning" not in ask("Why?", *model, "-d", "other.txt")["stderr"]
    (tmp_path / "other.txt").unlink()
    again = ask("-", stdin="\n  Où?\r\nWhy?\r\n".encode("utf-16"))
    assert (again["prompt"], again["prefilled_tokens"]) == ("  Où?\nWhy?", 0)
    assert again["context_tokens"] == first["context_tokens"]
    assert (first["stale"], again["stale"], "no file or folder" in again["stderr"]) == (False, True, True)


@pytest.mark.parametrize("flags", [[], ["--continue"]])
def test_changed_files_are_read_again_and_an_answer_without_them_says_so(kvtui, ask, model, tmp_path, flags):
    write(folder := tmp_path / "shop", {"a.txt": "Hello.", "b.txt": "The price of the lamp is 10 euros."})
    ask("Why?", *model, "-d", "shop")
    (folder / "b.txt").write_text(price := "The price of the lamp is 25 euros.")
    changed = ask("Why?", *flags, *WINDOW)
    assert (changed["sources"][0]["text"], changed["stale"]) == (price, False)
    assert ask("Why?", *flags)["prefilled_tokens"] == 0
    (folder / "a.txt").unlink()
    fewer = ask("Why?", *flags)
    assert (fewer["context_tokens"] < changed["context_tokens"], fewer["stale"]) == (True, False)
    (folder / "b.txt").unlink()
    status, out, _ = kvtui("ask", "Why?", *flags, *WINDOW, "-g", 4, "--device", "cpu")
    assert (status, STALE in out, price in out) == (0, True, True)


@pytest.fixture
def piped(monkeypatch):
    """Makes stdin a pipe, and gives its other end."""
    reading, writing = os.pipe()
    with os.fdopen(reading) as stdin, os.fdopen(writing, "wb", buffering=0) as writer:
        monkeypatch.setattr(sys, "stdin", stdin)
        yield writer


def test_data_on_stdin_is_refused_unless_a_text_is_named_and_an_idle_pipe_is_not(
    ask, model, piped, capsys, monkeypatch
):
    stdin, bare = sys.stdin, ["ask", "Why?", "-r", "full", "-g", "2", "--device", "cpu"]
    ask("Why?", *model, "-d", "notes.txt")
    sys.stdin = stdin
    assert run(bare) == 0
    capsys.readouterr()
    opened = Session.open
    with monkeypatch.context() as patch:  # as a slow command writes, while the model loads
        patch.setattr(Session, "open", lambda *given, **named: (piped.write(b"notes"), opened(*given, **named)))
        assert run(bare) == 2
    out, err = capsys.readouterr()
    assert (out, "`-d -`" in err, "`</dev/null`" in err) == ("", True, True)
    assert [run(bare + more) for more in ([], ["-c"], [*map(str, model), "-d", "notes.txt"])] == [2, 0, 0]
    assert os.read(stdin.fileno(), 9) == b"notes"


def test_only_unread_data_counts_as_waiting(piped, tmp_path):
    piped.close()
    found = [is_input_waiting()]
    (tmp_path / "questions").write_text("Why?")
    for path in (os.devnull, tmp_path / "questions"):
        with open(path) as sys.stdin:  # noqa: PTH123
            found.append(is_input_waiting())
            sys.stdin.read()
            found.append(is_input_waiting())
    assert found == [False, False, False, True, False]


def test_continue_gives_the_answers_of_an_unbroken_conversation_and_no_history_leaves_none(kvtui, ask, model, tiny):
    options = {"retriever": "full", "max_new_tokens": 8, "dtype": "float32", "device": "cpu"}
    with api.open_cache("notes.txt", model=tiny["llama"], **options) as chat:
        unbroken = [chat.ask("Why?").text for _ in range(3)]
    assert len(set(unbroken)) == 3
    assert ask("Why?", "--no-history")["answer"] == unbroken[0]
    assert not os.listdir(os.environ["KVTUI_HOME"])  # noqa: PTH208
    assert kvtui("ask", "Why?", "--continue")[:2] == (1, "")
    asked = [ask("Why?", *flags)["answer"] for flags in ([], ["-c", "--no-history"], ["--continue"], ["-c"], [])]
    assert asked == [unbroken[at] for at in (0, 1, 1, 2, 0)]


@pytest.mark.parametrize(("arguments", "stdin", "status", "said"), [
    (["ask"], b"", 2, "No question"), (["ask", " "], b"", 2, "empty"), (["ask", "-"], b"\n", 2, "empty"),
    (["ask", "-d", "notes.txt", "Why?"], b"", 2, "right after `ask`"), (["ask", "Why", "so?"], b"", 2, "in quotes"),
    (["Why so?"], b"", 2, "kvtui ask"), (["ask", "-", "-d", "-"], b"x", 2, "not both"),
    (["ask", "caf\udce9"], b"", 2, "not UTF-8"), (["ask", "-"], b"\x89PNG\r\n\x1a\n\0", 1, "not text"),
    (["ask", "-"], b"x" * 1_000_001, 1, "1,000,000"), (["ask", "Why?"], b"", 1, "no cache in"),
    (["ask", "Why?", "-d", "missing"], b"", 1, "no file or folder missing"),
    (["ask", "Why?", "-d", "-"], b" \n", 1, "stdin is empty"),
    (["ask", "Why?", "-d", "-"], b"\x89PNG\r\n\x1a\n\0", 1, "kvtui: stdin is binary"),
    (["ask", "Why?", "-r", "full,topk"], b"", 2, "one retriever"),
    (["-d", "-"], b"x", 2, "Only `ask`"), (["eval", "-d", "-"], b"x", 2, "Only `ask`"),
    (["list"], b"", 2, "no command 'list'. Did you mean `kvtui models`"), (["cahces"], b"", 2, "`kvtui caches`?"),
    (["notes.txt"], b"", 2, "`kvtui -d notes.txt`"), (["ask", "Why?", "--conversation", "f0"], b"", 1, "kvtui logs"),
    (["ask", "Why?", "--schema", "{"], b"", 2, "not valid JSON"), (["ask", "Why?", "--schema", "no"], b"", 2, "read"),
    (["logs", "--conversation", ""], b"", 1, "No saved"), (["logs", "a", "--conversation", "b"], b"", 2, "one of"),
    (["caches", "--delete"], b"", 2, "delete"), (["caches", "--delete", ".."], b"", 1, "nothing was deleted"),
], ids=lambda value: str(value)[:30])  # fmt: skip
def test_what_cannot_be_done_is_refused_before_a_model_loads(
    kvtui, monkeypatch, tmp_path, arguments, stdin, status, said
):
    monkeypatch.setattr(Session, "open", lambda *_, **__: pytest.fail("opened"))
    found, out, err = kvtui(*arguments, stdin=stdin)
    assert (found, out, said in err) == (status, "", True), err
    assert {path.name for path in tmp_path.glob("caches/**/*") if path.is_file()} <= {".gitignore", "CACHEDIR.TAG"}


def test_the_model_and_the_text_each_stay_as_they_were_last(ask, model, tiny, tmp_path, monkeypatch):
    def used(*flags):
        answer = ask("Why?", *flags)
        return answer["model"], answer["sources"][0]["file"]

    first, second = str(tiny["llama"]), str(shutil.copytree(tiny["llama"], tmp_path / "second"))
    write(tmp_path, {"other.txt": "Another text.", "a/own.txt": "A third text.", "b/unused.txt": "None."})
    ask("Why?", *model, "-d", "notes.txt")
    assert used("-d", "other.txt") == (first, "other.txt")
    assert used("-m", second) == (second, "other.txt")
    monkeypatch.chdir("a")
    ask("Why?", *model, "-d", "own.txt")
    ask("Why?", "-d", "niah", "--context", 1200)
    assert used() == (first, "own.txt")
    monkeypatch.chdir("../b")  # it has none of its own
    assert used() == (first, "own.txt")
    monkeypatch.chdir("..")
    assert used() == (second, "other.txt")
    monkeypatch.setenv("KVTUI_MODEL", first)
    assert [used("-m", second), used()] == [(second, "other.txt"), (first, "other.txt")]


def test_the_app_starts_with_this_folders_model_text_and_conversation(kvtui, ask, model, tiny, tmp_path, monkeypatch):
    def started(*flags):
        assert kvtui(*flags)[0] == 0
        _, settings, *_, restored, _ = app.call_args.args
        return settings.model, Path(settings.dataset).name, restored and restored.conversation

    monkeypatch.setattr(screen, "KvtuiApp", app := Mock())
    monkeypatch.setattr(screen, "_RecordedEngine", Mock())
    monkeypatch.setattr(commands, "is_interactive", lambda: True)
    monkeypatch.setattr(os, "_exit", lambda _: None)
    name = str(tiny["llama"])
    write(tmp_path, {"a/own.txt": "Another text."})
    here = ask("Why?", *model, "-d", "notes.txt")["conversation"]
    monkeypatch.chdir("a")
    there = ask("Why?", "-d", "own.txt")["conversation"]
    assert started() == (name, "own.txt", there)
    monkeypatch.chdir("..")
    assert started() == (name, "notes.txt", here)
    assert (started("-d", "a"), started("-m", "a/b")) == ((name, "a", None), ("a/b", "notes.txt", None))
    plain = ask("Why?", "-d", "none")["conversation"]
    assert started() == (name, "notes.txt", here)
    with closing(sqlite3.connect(conversations_path() / "conversations.sqlite")) as db, db:
        db.execute("UPDATE conversations SET via = 'app' WHERE id = ?", (plain,))
    assert started() == (name, "none", plain)
    monkeypatch.setenv("KVTUI_MODEL", "c/d")
    assert started("--system", "Hi")[:2] == ("c/d", "notes.txt")


def test_none_is_no_text_and_only_an_argument_in_plain_sight_adds_files(kvtui, ask, model, tmp_path):
    write(tmp_path, {".private/key.txt": "It is hidden."})
    flags = *model, "-d", "none", "-g", 2, "--device", "cpu"
    status, out, _ = kvtui("ask", "Why?", *flags)
    assert status == 0 and "Sources" not in out and WEAK_SUPPORT not in out
    assert {each["file"] for each in ask("What is in @notes.txt?")["sources"]} == {"notes.txt"}
    hidden, piped = ask("And @.private/key.txt?"), kvtui(*flags, "--json", "--sources", stdin=b"And @notes.txt?")[1]
    assert "stays text" in hidden["stderr"]
    for each in (hidden, json.loads(piped), ask("-", stdin=b"What is in @notes.txt?")):
        assert (each["sources"], each["support"], each["weak_support"]) == ([], None, False)
    assert ask("And?", "--add", ".private")["sources"][0]["file"] == ".private/key.txt"
    for command in (
        ("text", "none"),
        ("eval", "-d", "none"),
        ("bench", "-d", "none"),
        ("-d", "none", "--skip-prefill"),
    ):
        status, _, err = kvtui(*command)
        assert status == 2 and "none means no text" in err


def test_stderr_has_only_warnings_unless_it_is_a_terminal_and_nothing_with_q(ask, model, monkeypatch):
    ask("Why?", *model, "-d", "notes.txt")
    assert ask("Why?")["stderr"] == "The answer was cut after 8 tokens. Allow a longer one with -g.\n"
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "tokens of context" in ask("Why?")["stderr"]
    assert ask("Why?", "-q", "--context", 60)["stderr"] == ""


def test_a_schema_makes_stdout_its_json_and_a_cut_one_fails(kvtui, model, tmp_path):
    schema = json.dumps({"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]})
    (tmp_path / "schema.json").write_text(schema)
    flags = "ask", "Why?", *model, "-d", "notes.txt", "-r", "full", "--device", "cpu", "--schema"
    for given in (schema, "schema.json"):
        status, out, _ = kvtui(*flags, given)
        assert (status, json.loads(out) in ({"ok": True}, {"ok": False})) == (0, True)
    status, _, err = kvtui(*flags, schema, "-g", 3)
    assert (status, "incomplete" in err) == (1, True)


def test_logs_lists_searches_and_prints_and_a_conversation_goes_on_by_its_id(kvtui, ask, model):
    def logged(*arguments):
        return [json.loads(line) for line in kvtui("logs", *arguments, "--json")[1].split("\n")[:-1]]

    assert kvtui("logs")[:2] == (0, "")
    first, second = ask("Which apple?", *model, "-d", "notes.txt"), ask("Which plum?")
    one, two = first["conversation"], second["conversation"]
    more = ask("And \x1b[2Jpears?", "--conversation", one[:8])
    assert (more["conversation"], ask("Why?", "--no-history")["conversation"]) == (one, None)
    assert [(each["conversation"], each["turns"]) for each in logged()] == [(one, 2), (two, 1)]
    assert [each["conversation"] for each in logged("which", "PLUM")] == [two]
    assert [each["answer"] for each in logged("--conversation", one)] == [first["answer"], more["answer"]]
    assert [line.split()[0] for line in kvtui("logs")[1].splitlines()] == [one[:8], two[:8]]
    printed = kvtui("logs", "--conversation", one)[1]
    assert printed.startswith("> Which apple?\n") and "notes.txt:" in printed and "\x1b" not in printed


def test_models_lists_what_the_picker_does(kvtui):
    offered = [model.name for model in survey("cpu").models]
    rows = [json.loads(line) for line in kvtui("models", "--device", "cpu", "--json")[1].splitlines()]
    assert ([row["name"] for row in rows], rows[0]["fits"]) == (offered, True)
    assert kvtui("models", "--device", "cpu")[1].split()[:2] == [offered[0], "recommended"]


def test_a_pipe_names_the_text_that_nobody_chose(kvtui, monkeypatch):
    monkeypatch.setattr(pipe, "run_pipe", lambda *_: None)
    assert ("niah" in kvtui()[2], kvtui("-d", "niah")[2]) == (True, "")


def test_caches_are_listed_and_deleted_with_the_copy_of_their_stdin(kvtui, ask, model, tiny, tmp_path):
    assert kvtui("caches")[:2] == (0, "")
    notes = ask("Why?", *model, "-d", "notes.txt", "--record-indices")
    ask("Why?", *model, "-d", "-", stdin=b"A secret.")
    piped, named = listed(kvtui)
    (folder,) = tmp_path.glob("caches/notes.txt/llama/*/")
    assert (named["fingerprint"], named["model"]) == (folder.name, str(tiny["llama"]))
    assert (named["dataset"], named["context_tokens"]) == (str(tmp_path / "notes.txt"), notes["context_tokens"])
    assert named["bytes"] >= sum(path.stat().st_size for path in folder.glob("*.safetensors")) > 0
    both = [piped["fingerprint"], folder.name]
    assert [line.split()[0] for line in kvtui("caches")[1].splitlines()] == ["Fingerprint", *both]

    assert "1 recording, so nothing was deleted" in kvtui("caches", "--delete", *both)[2]
    hold = Hold(folder)
    assert "open, so nothing was deleted" in kvtui("caches", "--delete", *both, "--force")[2]
    hold.release()
    assert (len(listed(kvtui)), [path.read_text() for path in tmp_path.rglob("*/stdin/*/stdin")]) == (2, ["A secret."])
    assert kvtui("caches", "--delete", both[0])[:2] == (0, "")
    assert [each["fingerprint"] for each in listed(kvtui)] == both[1:]
    assert not list(tmp_path.glob("caches/downloads/stdin/*/"))
    assert (kvtui("caches", "--delete", both[1], "--force")[0], folder.exists()) == (0, False)


def test_served_prompts_are_one_row_and_are_deleted_unless_a_server_has_them(kvtui, tmp_path):
    store = BlockStore(tmp_path / "caches" / "served-prompts", pytest.fail, "write")
    store.serve(lambda _: 10**9, {})
    (store.folder / "ab").mkdir()
    (store.folder / "ab/ab12.safetensors").write_bytes(b"kv" * 500_000)
    (row,) = listed(kvtui)
    assert (row["fingerprint"], row["kind"], row["in_use"]) == ("served-prompts", "served", True)
    assert 1_000_000 <= row["bytes"] < 1_200_000
    assert "open, so nothing was deleted" in kvtui("caches", "--delete", "served-prompts")[2]
    store.close()
    assert [line.split()[0] for line in kvtui("caches")[1].splitlines()] == ["Fingerprint", "served-prompts"]
    assert kvtui("caches", "--delete", "served-prompts")[0] == 0
    assert (listed(kvtui), store.folder.exists()) == ([], False)


def test_sources_line_up_fit_the_terminal_and_stay_text():
    sources = [Citation("本.pdf", 12, 0.9, "wide 字" * 20), Citation("a\x1b[2J.py", 3, 0.051, "\tx = 1\n\x9b")]
    assert list(source_lines([*sources, Citation("b", 1, 0.004, "faint")], 45)) == [
        "  90%  本.pdf p. 12  wide 字wide 字wide 字w…",
        "   5%  a[2J.py:3     x = 1",
    ]


@pytest.mark.parametrize(("arguments", "question", "dataset", "system"), [
    (["Why?", "-d", "a", "-", "b", "--json"], "Why?", ["a", "-", "b"], None),
    (["-c", "-", "--system", "-"], "-", None, "-"),
    (["- one\n- two", "-d", "a", "--system=- be brief"], "- one\n- two", ["a"], "- be brief"),
    (["-d", "-", "--", "--json"], "--json", ["-"], None),
])  # fmt: skip
def test_a_hyphen_can_be_a_value(kvtui, monkeypatch, arguments, question, dataset, system):
    monkeypatch.setattr(asking, "read_question", lambda given, options: sys.exit((given, options)))
    with pytest.raises(SystemExit) as read:
        kvtui("ask", *arguments)
    given, options = read.value.code
    assert (given, options.dataset, options.system) == (question, dataset, system)
