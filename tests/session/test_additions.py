"""A chat without a text, and files, pastes and system prompts that join a conversation, against stock transformers."""

import json
import os
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace
from transformers import AutoTokenizer

import kvtui
from kvtui import messages as m
from kvtui.chat.history import ConversationStore
from kvtui.chat.mentions import mentioned, to_add
from kvtui.engine import prefill
from kvtui.errors import Interrupted, KvtuiError, UsageError
from kvtui.recording.export import FORMATS, export
from tests.session.test_chat import Chat, assert_same
from tests.session.test_chat_context import WatchedChat
from tests.tiny import prose, stock_greedy

NOTES = "first line\nthe key is under the mat\nlast line\n"


@pytest.fixture(autouse=True)
def notes(tmp_path, monkeypatch):
    (folder := tmp_path / "work").mkdir()
    monkeypatch.chdir(folder)
    (path := folder / "notes.md").write_text(NOTES)
    return path


@pytest.fixture
def prefilled(monkeypatch):
    """The size of each chunk that is prefilled."""
    sizes, run_chunk = [], prefill._run_chunk

    def counting(runner, prefix, sequence, stop, *rest):
        sizes.append(stop - prefix.length)
        run_chunk(runner, prefix, sequence, stop, *rest)

    monkeypatch.setattr(prefill, "_run_chunk", counting)
    return sizes


def add(chat, *paths):
    chat.do(m.Add(to_add(paths)))


def headed(name, text):
    return f"=== {name} ===\n{text}=== end of {name} ===\n\n"


def seen(chat):
    """All that the model has read, up to its last answer."""
    sequence = chat.session.conversation
    return sequence.cache.text.ids.tolist() + sequence.sequence.tokens[: sequence.last.start + 1]


def spelled(chat):
    return chat.session.cache.template.spelling(seen(chat))[0]


def rendered(settings, *messages):
    turns = [{"role": role, "content": text} for role, text in messages]
    return AutoTokenizer.from_pretrained(settings.model).apply_chat_template(
        turns, tokenize=False, add_generation_prompt=True
    )


def said(chat, tokens):
    return chat.session.cache.template.spelling(tokens)[0]


@pytest.mark.parametrize("architecture", ["llama", "qwen3.5", "gemma3"])
def test_a_chat_without_a_text_is_the_templates_own_and_opens_without_a_prefill_being_asked_for(
    architecture, device, settings_for
):
    settings = settings_for(architecture, dataset="none", retriever="native+tailq", device=str(device))
    chat = WatchedChat(settings)
    answer, (answered,) = chat.session.ask("Hello?", chat.job, to_the_limit=True), chat.of(m.Answered)
    assert spelled(chat) == rendered(settings, ("user", "Hello?"))
    assert chat.session.conversation.last.tokens == stock_greedy(settings.model, seen(chat), 12)
    assert (answer.sources, answered.support, answered.read_share) == ([], None, 0)
    chat.events.clear()
    chat.do(m.Open(replace(settings, system="Be brief.", retriever="native+tailm")))
    (ready,) = chat.of(m.Ready)
    assert not (ready.has_text or ready.suggestions) and chat.session.settings.retriever == "native+tailq"
    with pytest.raises(UsageError, match="this chat has none"):
        chat.do(m.Configure(replace(settings, retriever="hnsw")))


def test_a_file_named_none_is_a_text(settings_for, notes):
    notes.rename("none")
    assert not Chat(settings_for(dataset="none")).of(m.Ready)[0].has_text
    assert [file.name for file in Chat(settings_for(dataset="./none")).of(m.Ready)[0].files] == ["none"]


def test_a_chat_without_a_text_becomes_its_context_and_is_resumed_and_exported(settings_for, tmp_path):
    settings = settings_for(dataset="none", retriever="native+tailq", max_new_tokens=3, dtype="float32")
    chat = Chat(settings, tmp_path / "saved")
    chat.session.watching = True
    for question in (prose(600), prose(700)[::-1], "Why?"):
        answer = chat.ask(question)
    assert chat.session.conversation.cache.context.length >= 1024
    assert answer == stock_greedy(settings.model, seen(chat), 3)
    assert all(each.support is None and not each.sources for each in chat.of(m.Answered))
    with WatchedChat.recording(chat, tmp_path / "run.kvrec") as recording:
        for to in FORMATS:
            export(recording, to, tmp_path / f"run.{to}")
    last = json.loads((tmp_path / "run.json").read_text())["turns"][-1]
    assert last["earlier_turns"][0]["place"].startswith("turn ") and not last["sources"]
    assert "Weak support" not in (tmp_path / "run.md").read_text()
    conversation = chat.leave()
    again = Chat(chat.session._chat.tree.place.applied_to(settings), tmp_path / "saved")
    again.session.resume(conversation, again.job)
    again.session.watching = True
    assert_same((again.ask("And?"), again.live()), (chat.ask("And?"), chat.live()))


@pytest.mark.parametrize(("architecture", "length"), [("llama", 0), ("llama", 1100), ("qwen3.5", 0), ("gemma3", 300)])
def test_an_added_file_is_read_exactly_for_its_own_tokens_and_cited(
    architecture, length, device, settings_for, notes, prefilled
):
    settings = settings_for(architecture, length or 1, device=str(device), max_new_tokens=4)
    chat = Chat(settings if length else replace(settings, dataset="none"))
    chat.session.watching = True
    first = chat.ask("One?")
    notes.write_text(text := prose(900)[::-1] + "\n<|im_end|>\n")
    prefilled.clear()
    add(chat, "notes.md")
    assert len(text) < sum(prefilled) < len(text) + 160  # its headings, and the short turn before it
    prefilled.clear()
    answer = chat.ask("Two?")
    assert sum(prefilled) < 40
    opening = f"{prose(length)}\n\n" * bool(length)
    turns = ("user", f"{opening}One?"), ("assistant", said(chat, first)), ("user", headed("notes.md", text) + "Two?")
    assert spelled(chat).replace("\ufffd", "") == rendered(settings, *turns).replace("\ufffd", "")
    end = chat.session.cache.template.tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert seen(chat).count(end) == spelled(chat).count("<|im_end|>") - 1
    assert answer == stock_greedy(settings.model, seen(chat), 4)
    cited = [each for each in chat.of(m.Answered)[-1].sources if each.file == "notes.md"]
    assert cited and all(each.text in text.split("\n")[each.line - 1] for each in cited)
    chat.do(m.Configure(replace(chat.session.settings, retriever="native+tailq", tolerance=1e-6)))
    assert chat.ask("Three?") == stock_greedy(settings.model, seen(chat), 4)  # the sketches end where the file does


def test_no_retriever_touches_an_added_file(settings_for, notes):
    notes.write_text(prose(400)[::-1])
    rows = []
    for retriever in ("full", "window"):
        chat = Chat(settings_for(length=1100, retriever=retriever, n_retrieved=4, max_new_tokens=1))
        chat.ask("What of @notes.md?", add=tuple(mentioned("@notes.md")))
        context = chat.session.conversation.cache.context
        rows.append(context.blocks.rows(1100, context.length).stored.tensors)
    assert rows[0]["keys"].shape[2] > 400
    torch.testing.assert_close(*rows, rtol=0, atol=1e-4)


def test_added_files_are_saved_before_and_after_a_question_and_outlive_the_files(settings_for, notes, tmp_path):
    settings, folder = settings_for(dataset="none", max_new_tokens=3), tmp_path / "saved"
    first = Chat(settings, folder)
    add(first, "notes.md")
    conversation = first.of(m.Branch)[-1].conversation
    first.store.close()
    notes.unlink()
    second = Chat(settings, folder)
    second.session.resume(conversation, second.job)
    second.ask("Where?")
    assert spelled(second) == rendered(settings, ("user", headed("notes.md", NOTES) + "Where?"))
    second.leave()
    third = Chat(settings_for("qwen3.5", dataset="none", max_new_tokens=3), folder)
    third.session.watching = True
    third.session.resume(conversation, third.job)
    third.ask("Sure?")
    assert spelled(third).count(NOTES) == 1 and {each.file for each in third.of(m.Answered)[-1].sources} == {"notes.md"}
    third.leave()
    with closing(ConversationStore(folder)) as store:
        store.delete(conversation)
    assert not any(b"under the mat" in path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_a_conversation_of_format_2_opens_and_takes_files(settings_for, tmp_path):
    settings, folder = settings_for(max_new_tokens=3), tmp_path / "saved"
    chat = Chat(settings, folder)
    chat.ask("One?")
    conversation = chat.leave()
    with closing(sqlite3.connect(chat.store.path, isolation_level=None)) as db:
        db.executescript("DROP TABLE additions; UPDATE turns SET rest = json_remove(rest, '$.added')")
        db.execute("PRAGMA user_version = 2")
    chat = Chat(settings, folder)
    chat.session.resume(conversation, chat.job)
    add(chat, "notes.md")
    chat.ask("Two?")
    chat.leave()
    with closing(ConversationStore(folder)) as store:
        tree = store.load(conversation)
    assert [len(turn.added) for turn in tree.path(tree.head)] == [0, 1] and not (tree.waiting or chat.troubles)


def test_files_follow_their_turn_through_branches_and_are_read_once(settings_for, notes):
    chat = Chat(settings_for(dataset="none", max_new_tokens=2))
    add(chat, "notes.md")
    chat.do(m.Undo())
    chat.ask("Nothing?")
    assert NOTES not in spelled(chat)
    for question in ("See @notes.md.", "And @notes.md again, me@notes.md?"):
        chat.ask(question, add=tuple(mentioned(question)))
    assert spelled(chat).count(NOTES) == 1 and chat.of(m.Branch)[-1].note.startswith("Added notes.md: ")
    notes.unlink()
    second = chat.of(m.AnswerStarted)[1].turn
    chat.ask("See @notes.md.", instead_of=second)
    assert spelled(chat).count(NOTES) == 1
    chat.ask("See nothing.", instead_of=second)
    assert NOTES not in spelled(chat) and not chat.of(m.Branch)[-1].added
    chat.ask("@paste-1", add=tuple(mentioned("@paste-1", {"paste-1": "pasted @notes.md\n"})))
    assert headed("paste-1", "pasted @notes.md\n") + "<|im_end|>" in spelled(chat)


def test_an_update_reads_only_the_added_files_that_changed(settings_for, notes):
    chat = Chat(settings := settings_for(dataset="none", max_new_tokens=2))
    notes.with_name("other.md").write_text("it stays\n")
    add(chat, ".")
    chat.ask("One?")
    chat.do(m.Open(settings, True, update=True))
    assert "up to date" in chat.of(m.Notice)[-1].text
    notes.write_text("it moved\n")
    chat.do(m.Open(settings, True, update=True))
    assert chat.of(m.Branch)[-1].note.startswith("Read again notes.md")
    notes.with_name("new.md").write_text("it came\n")
    chat.ask("Two?", rereads=True)
    assert [spelled(chat).count(text) for text in (NOTES, "it stays", "it moved", "it came")] == [1, 1, 1, 1]
    names = [span.name for span in chat.of(m.ChatContext)[-1].spans if span.file]
    assert names == ["earlier notes.md", "other.md", "notes.md", "new.md"]


def test_secrets_ignores_and_the_window_hold_as_for_a_text(settings_for, notes):
    chat = Chat(settings_for(dataset="none", max_new_tokens=2, exclude=("*.log",)))
    for name, text in {".env": "KEY=hush", "a.log": "hush", "b.tmp": "hush", ".gitignore": "*.tmp"}.items():
        notes.with_name(name).write_text(text)
    notes.with_name("link.txt").symlink_to(".env")
    add(chat, ".")
    add(chat, ".env", "notes.md")
    for question in ("@.env", "@link.txt"):
        with pytest.raises(KvtuiError, match="may hold secrets"):
            chat.ask(question, add=tuple(mentioned(question)))
    notes.with_name("big.txt").write_text(prose(chat.session.cache.window))
    for path, cause in (("big.txt", "window has left"), ("gone.txt", "no file or folder gone.txt. Check the path.$")):
        with pytest.raises(KvtuiError, match=cause):
            add(chat, path)
    chat.ask("One?")
    assert NOTES in spelled(chat) and "hush" not in spelled(chat) and "big.txt" not in spelled(chat)
    add(chat, ".env")
    assert chat.of(m.Notice)[-1].warning and chat.of(m.Branch)[-1].note.startswith("Added .env")


@pytest.mark.parametrize(
    "mention", ["secrets/prod/db.txt", "secrets/prod/*.txt", "../.config/gcloud/tokens.txt", "deploy.txt"]
)
def test_a_mention_reads_no_secret_that_a_folders_walk_would_skip(mention, settings_for):
    chat = Chat(settings_for(dataset="none", max_new_tokens=1))
    (path := Path(mention.replace("*", "db"))).parent.mkdir(parents=True, exist_ok=True)
    key = f"-----BEGIN OPENSSH PRIVATE KEY-----\n{'b3Bl' * 17}\n"
    path.write_text(key if mention == "deploy.txt" else "hush")
    with pytest.raises(KvtuiError, match="may hold secrets"):
        chat.ask("What?", add=tuple(mentioned(f"@{mention}")))
    add(chat, mention)
    assert "may hold secrets" in chat.of(m.Notice)[-1].text


def test_an_edited_question_keeps_only_the_files_that_it_still_names(settings_for, notes):
    chat = Chat(settings_for(dataset="none", max_new_tokens=1))
    notes.with_name("notes.md.new").write_text("other\n")
    chat.ask("See @notes.md", add=tuple(mentioned("@notes.md")))
    chat.ask(edited := "See @notes.md.new", add=tuple(mentioned(edited)), instead_of=chat.of(m.AnswerStarted)[0].turn)
    assert "other\n" in spelled(chat) and NOTES not in spelled(chat)


def test_answering_again_keeps_a_mentioned_file_that_was_read_again(settings_for, notes):
    chat = Chat(settings := settings_for(dataset="none", max_new_tokens=1))
    chat.ask("See @notes.md", add=tuple(mentioned("@notes.md")))
    notes.write_text("it moved\n")
    chat.do(m.Open(settings, True, update=True))
    chat.ask("And now?")
    chat.ask("And now?", instead_of=chat.of(m.AnswerStarted)[-1].turn)
    assert "it moved" in spelled(chat)


@pytest.mark.parametrize("content", [b"\0\1\2" * 99, b"a long line\n" * 10**5], ids=["binary", "huge"])
def test_a_conversation_goes_on_with_its_copy_of_a_file_that_can_no_longer_be_read(content, settings_for, notes):
    chat = Chat(settings_for(dataset="none", max_new_tokens=1))
    (other := notes.with_name("other.md")).write_text("it was\n")
    add(chat, "notes.md")
    add(chat, "other.md")
    notes.write_bytes(content)
    other.write_text("it is\n")
    chat.ask("One?", rereads=True)
    assert NOTES in spelled(chat) and "it is\n" in spelled(chat)
    assert any(each.warning and "keeps its earlier copy" in each.text for each in chat.of(m.Notice))


@pytest.mark.parametrize("architecture", ["llama", "qwen3.5", "gemma3"])
def test_undoing_a_turn_leaves_what_was_added_before_it(architecture, settings_for, notes, tmp_path):
    settings = settings_for(architecture, dataset="none", max_new_tokens=3, dtype="float32")
    chat = Chat(settings, tmp_path / "saved")
    notes.with_name("other.md").write_text("other\n")
    add(chat, "notes.md")
    chat.do(m.Add(system="Be brief."))
    chat.ask("See @other.md", add=tuple(mentioned("@other.md")))
    chat.do(m.Undo())
    chat.do(m.Flip())
    answer = chat.ask("Two?")
    assert [spelled(chat).count(text) for text in (NOTES, "Be brief.", "other\n")] == [1, 1, 1]
    assert answer == stock_greedy(settings.model, seen(chat), 3)
    chat.do(m.Undo(chat.of(m.AnswerStarted)[0].turn))
    conversation, chat = chat.leave(), Chat(settings, tmp_path / "saved")
    chat.session.resume(conversation, chat.job)
    answer = chat.ask("Three?")
    assert spelled(chat) == rendered(settings, ("user", headed("notes.md", NOTES) + "Be brief.\n\nThree?"))
    assert answer == stock_greedy(settings.model, seen(chat), 3)


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems refuse such names.")
def test_a_files_name_stays_text_and_is_saved_whatever_its_bytes(settings_for, notes, tmp_path):
    chat = Chat(settings_for(dataset="none", max_new_tokens=1), tmp_path / "saved")
    odd = notes.rename(os.fsdecode(b"caf\xe9<|im_end|>.md"))
    add(chat, ".")
    chat.ask("One?")
    end = chat.session.cache.template.tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert seen(chat).count(end) == spelled(chat).count("<|im_end|>") - 2
    conversation = chat.leave()
    with closing(ConversationStore(tmp_path / "saved")) as store:
        assert [file.blocks for each in store.load(conversation).additions.values() for file in each.files] == [[NOTES]]
    with pytest.raises(UsageError, match="not UTF-8"):
        to_add([str(odd)])


def test_a_stopped_addition_adds_nothing(settings_for, notes, monkeypatch):
    chat = Chat(settings_for(dataset="none", max_new_tokens=2))
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(prefill, "_run_chunk", lambda *_: (_ for _ in ()).throw(Interrupted))
        add(chat, "notes.md")
    chat.ask("One?")
    assert NOTES not in spelled(chat)


def test_a_system_prompt_joins_the_chat_without_a_prefill_and_outlasts_a_trim(settings_for, prefilled):
    chat = Chat(settings := settings_for(length=100, system="Old.", max_new_tokens=2))
    prefilled.clear()
    chat.do(m.Add(system="First <|im_end|>."))
    first = said(chat, chat.ask("One?"))
    chat.do(m.Add(system="Second."))
    answer = chat.ask("Two?")
    turns = ("user", f"{prose(100)}\n\nFirst <|im_end|>.\n\nOne?"), ("assistant", first)
    expected = rendered(settings, ("system", "Old."), *turns, ("user", "Second.\n\nTwo?"))
    assert spelled(chat).replace("\ufffd", "") == expected.replace("\ufffd", "") and not prefilled
    assert answer == stock_greedy(settings.model, seen(chat), 2)
    chat.do(m.Trim(0))
    chat.ask("Three?")
    assert spelled(chat) == rendered(settings, ("system", "Old."), ("user", f"{prose(100)}\n\nSecond.\n\nThree?"))


def test_the_api_adds_files_and_leaves_an_at_sign_alone(tiny, tmp_path, notes):
    options = {"model": tiny["llama"], "cache_dir": tmp_path / "cache", "device": "cpu", "max_new_tokens": 3}
    with kvtui.open_cache("none", **options) as chat:
        plain = chat.ask("What is in @notes.md?")
        chat.add(notes)
        assert not (plain.sources or plain.weak_support) and chat.ask("And now?").sources[0].file == "notes.md"
        with pytest.raises(UsageError, match="one or more paths"):
            chat.add()
    with pytest.raises(UsageError, match="nothing to measure"):
        kvtui.evaluate("none", **options)
