import logging
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvtui
from kvtui.cli import run
from tests.tiny import prose, stock_greedy


@pytest.fixture
def open_chat(tiny, tmp_path, monkeypatch):
    (text := tmp_path / "notes.txt").write_text(prose(300))
    monkeypatch.setenv("KVTUI_CACHE", str(tmp_path / "cache"))
    usual = {"model": tiny["llama"], "device": "cpu", "dtype": "float32", "retriever": "full", "max_new_tokens": 6}
    return lambda dataset=text, **options: kvtui.open_cache(dataset, **usual | options)


def test_an_answer_is_stock_transformers_answer_and_comes_in_pieces(open_chat, tiny):
    with open_chat() as chat:
        pieces = []
        answer, cache = chat.ask("Why?", on_text=pieces.append), chat._session.cache
        ids = cache.text.ids.tolist() + cache.template.turn("Why?", first=True, thinking=False)
    assert str(answer) == answer.text == cache.template.decode(stock_greedy(tiny["llama"], ids, 6)).strip()
    assert (answer.retriever, answer.new_tokens, answer.finish) == ("full", 6, "length")
    assert len(pieces) > 1
    assert answer.text.startswith("".join(pieces).rstrip())  # the bytes of half a character are held back


def test_turns_follow_each_other_until_a_reset_and_a_failed_one_leaves_no_trace(open_chat):
    def interrupt(_):
        raise KeyboardInterrupt

    with open_chat() as chat:
        first, second = chat.ask("Why?").text, chat.ask("Why?").text
        chat.reset()
        with pytest.raises(KeyboardInterrupt):
            chat.ask("Never mind.", on_text=interrupt)
        assert chat.ask("Why?").text == first != second


def test_the_command_line_s_cache_is_reused_and_none_is_made_unasked(open_chat, tiny, tmp_path):
    with pytest.raises(kvtui.KvtuiError, match="no cache of this text"):
        open_chat(prefill=False)
    assert not list(tmp_path.rglob("*.safetensors"))
    flags = ["-m", tiny["llama"], "-d", tmp_path / "notes.txt", "--device", "cpu", "--dtype", "float32", "-r", "full"]
    assert run(["eval", *map(str, flags), "--tokens", "1", "-g", "2"]) == 0
    with open_chat(prefill=False) as chat:
        assert (chat.prefilled_tokens, chat.context_tokens > 300) == (0, True)
        assert [chat.folder] == [path.parent for path in tmp_path.rglob("manifest.json")]


def test_several_paths_are_one_text(open_chat, tmp_path):
    (other := tmp_path / "other [1].txt").write_text(prose(200, seed=1))
    with open_chat([tmp_path / "notes.txt", str(other)]) as chat:
        assert chat.context_tokens > 300 + 200


def test_configure_changes_all_or_nothing(open_chat):
    with open_chat() as chat:
        chat.configure(retriever="WINDOW", n_retrieved=8, max_new_tokens=3)
        with pytest.raises(kvtui.KvtuiError, match="arena"):
            chat.configure(retriever="stream", arena="1k", max_new_tokens=5)
        with pytest.raises(kvtui.UsageError, match="Give it to open_cache"):
            chat.configure(context=100)
        with pytest.raises(kvtui.UsageError, match="not empty"):
            chat.ask(" ")
        answer = chat.ask("Why?")
    assert (answer.retriever, answer.new_tokens) == ("window", 3)


def test_what_was_left_out_is_a_logged_warning_and_closing_frees_the_model(open_chat, caplog):
    with caplog.at_level(logging.WARNING, "kvtui.api"), open_chat(context=128) as chat:
        module = weakref.ref(chat._session.cache.model.module)
    assert chat.context_tokens <= 128
    assert any("notes.txt" in message for message in caplog.messages), caplog.messages
    assert module() is None
    with pytest.raises(kvtui.KvtuiError, match="closed"):
        chat.ask("Why?")


@pytest.mark.parametrize(("options", "message"), [
    ({"retreiver": "full"}, "Did you mean retriever"), ({"retriever": "natve"}, "Did you mean native"),
    ({"n_retrieved": "8"}, "n_retrieved has the wrong type"), ({"n_retrieved": 0}, "n is 0"), ({"context": 0}, "128k"),
    ({"arena": "big"}, "512MiB"), ({"weights": "int3"}, "int8 or int4"), ({"model": ""}, "model is empty"),
    ({"dataset": 7}, "dataset has the wrong type"), ({"synthetic": True}, "no option"),
    ({"dataset": []}, "dataset is empty"), ({"dataset": ["a", "https://me:secret@localhost/a"]}, "holds a password"),
])  # fmt: skip
def test_a_wrong_option_is_refused_by_name(open_chat, options, message):
    with pytest.raises(kvtui.UsageError, match=message):
        open_chat(**options)


def test_importing_and_registering_load_no_torch():
    code = "import sys, kvtui; kvtui.retriever('mine')(print); print({'torch', 'textual'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_the_public_names_exist_and_no_others():
    assert all(callable(getattr(kvtui, name)) for name in dir(kvtui))
    assert not hasattr(kvtui, "Session")


def test_threads_take_turns_in_one_chat_and_do_not_disturb_another(open_chat):
    options = {"retriever": "native", "n_retrieved": 16}
    with open_chat(**options) as shared, open_chat(**options) as other:
        expected = [shared.ask("Why?").text for _ in range(4)]
        shared.reset()
        with ThreadPoolExecutor(3) as pool:
            apart = pool.submit(lambda: [other.ask("Why?").text for _ in range(4)])
            together = list(pool.map(lambda _: shared.ask("Why?").text, range(4)))
        assert (sorted(together), apart.result()) == (sorted(expected), expected)


def test_on_text_cannot_ask_and_a_seeded_turn_that_is_undone_draws_the_same_again(open_chat):
    with open_chat(temperature=1.5, seed=1) as chat:
        clean = [chat.ask(prompt).text for prompt in ("One?", "Two?")]
        chat.reset()
        first = chat.ask("One?").text
        with pytest.raises(kvtui.UsageError, match="on_text cannot ask"):
            chat.ask("Two?", on_text=chat.ask)
        with pytest.raises(kvtui.UsageError, match="on_text cannot close"):
            chat.ask("Two?", on_text=lambda _: chat.close())
        assert [first, chat.ask("Two?").text] == clean


def test_files_are_excluded_and_decoded_as_asked_and_a_path_must_be_utf8(open_chat, tmp_path):
    (folder := tmp_path / "mixed").mkdir()
    (folder / "a.txt").write_bytes("Код".encode("koi8-r"))
    (folder / "b.log").write_text("noise")
    with open_chat(folder, exclude="*.log", encoding="KOI8_R") as chat:
        assert chat._session.plan.text.characters.endswith("=== a.txt ===\nКод")
    with pytest.raises(kvtui.UsageError, match=r"caf.xe9, is not UTF-8"):
        open_chat(tmp_path / "caf\udce9")
    with pytest.raises(kvtui.UsageError, match="no git URL"):
        open_chat(refresh=True)
