"""Saved and branched conversations go on as if they had never been broken off."""

import shutil
import time
from contextlib import closing
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace
from transformers import AutoTokenizer

from kvtui import messages as m
from kvtui.chat import history as stores
from kvtui.chat.history import ConversationStore
from kvtui.engine.boundary import chat_tokens
from kvtui.engine.sequence import KEPT_STATES
from kvtui.errors import Interrupted, KvtuiError
from kvtui.job import Job
from kvtui.kv import store as block_store
from kvtui.kv.catalogue import delete_cache
from kvtui.retrieval.registry import RETRIEVERS
from kvtui.session.session import Session
from tests.tiny import prose, stock_choices, stock_greedy

WARM = {"temperature": 1.5, "seed": 3, "max_new_tokens": 5, "n_retrieved": 8}
SWITCHED = ("window", "native+tailq", "full", "topk")


class Chat:
    """A session whose retriever changes in the middle of every answer, while `switching`."""

    def __init__(self, settings, folder=None, switching=False, between=lambda: None):
        self.events, self.troubles, self.switching, self.between = [], [], switching, between
        self.store = folder and ConversationStore(folder, warn=self.troubles.append)
        self.job, self.session = Job(self.events.append), Session(self.between_tokens, self.store)
        self.session.open(settings, self.job)

    def between_tokens(self):
        self.between()
        if self.switching:
            spec = SWITCHED[len(self.of(m.Tokens)) // 2 % len(SWITCHED)]
            self.session.settings = replace(self.session.settings, retriever=spec)

    def of(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def do(self, command):
        self.session.handle(command, self.job)

    def ask(self, prompt, **options):
        self.session.ask(m.Ask(prompt, **options), self.job, to_the_limit=True)
        return self.session.conversation.last.tokens

    def settle(self):
        self.switching, self.session.settings = False, replace(self.session.settings, retriever="topk")

    def live(self):
        """Every bit that the model keeps of the conversation."""
        sequence = self.session.conversation.sequence
        return sequence.rows(0) | sequence.state() | {"tokens": torch.tensor(sequence.tokens)}

    def leave(self):
        self.session._chat.wait_for_files()
        self.store.close()
        return self.of(m.AnswerStarted)[-1].conversation

    def shown(self):
        return [(turn.answered.prompt, turn.branch) for turn in self.of(m.Branch)[-1].turns]

    def as_stock(self, messages):
        """The greedy tokens after a template's own rendering of these turns, with the text in the first."""
        cache, settings = self.session.cache, self.session.settings
        tokenizer, ids = AutoTokenizer.from_pretrained(settings.model), cache.text.ids.tolist()
        turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(messages)]
        turns[0]["content"] = "<TEXT>\n\n" + turns[0]["content"]
        after = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True).split("<TEXT>")[1]
        return stock_greedy(settings.model, ids + tokenizer(after, add_special_tokens=False).input_ids, 5)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("architecture", ["llama", "qwen3.5", "gemma3"])
def test_a_restored_conversation_goes_on_bit_for_bit_with_or_without_its_files(
    architecture, device, settings_for, tmp_path
):
    settings, folder = settings_for(architecture, 200, device=str(device), **WARM), tmp_path / "saved"
    unbroken = Chat(settings, folder, switching=True)
    for turn in range(3):
        unbroken.session.watching = turn == 1
        unbroken.ask(f"Question {turn}?")
    conversation, turns = unbroken.leave(), [each.turn for each in unbroken.of(m.AnswerStarted)]
    shutil.copytree(folder, kept := tmp_path / "kept")
    unbroken.settle()
    expected = unbroken.ask("And then?"), unbroken.live()
    for lost, computes in (
        ("nothing", False),
        (f"{turns[0]}.kv*", True),
        (f"{turns[2]}.state*", architecture != "llama"),
    ):
        copy = shutil.copytree(kept, tmp_path / f"copy{len(list(tmp_path.iterdir()))}")
        for path in copy.glob(f"states/{lost}"):
            path.unlink()
        restored = Chat(replace(settings, retriever="topk"), copy)
        restored.session.resume(conversation, restored.job)
        assert_same((restored.ask("And then?"), restored.live()), expected)
        assert any("Computing the earlier" in each.label for each in restored.of(m.Progress)) == computes
        restored.leave()


@pytest.mark.parametrize(("architecture", "saves"), [("qwen3.5", False), ("granite-h", True)])
def test_a_branch_far_back_and_the_return_from_it_go_on_bit_for_bit(architecture, saves, settings_for, tmp_path):
    settings = settings_for(architecture, 200, **WARM)
    short, long = Chat(settings, switching=True), Chat(settings, switching=True)
    branched = Chat(settings, tmp_path / "saved" if saves else None, switching=True)
    for chat, count in ((short, 1), (long, KEPT_STATES + 3), (branched, KEPT_STATES + 3)):
        for turn in range(count):
            chat.ask(f"Q{turn}?")
        chat.settle()
    edited = branched.ask("Other?", instead_of=branched.of(m.AnswerStarted)[1].turn)
    assert_same((edited, branched.live()), (short.ask("Other?"), short.live()))
    branched.do(m.Flip())
    assert branched.shown()[:3] == [("Q0?", (1, 1)), ("Q1?", (1, 2)), ("Q2?", (1, 1))]
    assert_same((branched.ask("More?"), branched.live()), (long.ask("More?"), long.live()))


def test_a_resumed_answer_keeps_its_error_bar_and_its_rounds(settings_for, tmp_path):
    chat = Chat(settings := settings_for(retriever="native+tailq", tolerance=0.01), tmp_path / "saved")
    chat.ask("Why?")
    conversation, answered = chat.leave(), chat.of(m.Answered)[-1]
    resumed = Chat(settings, tmp_path / "saved")
    resumed.session.resume(conversation, resumed.job)
    shown = resumed.of(m.Branch)[-1].turns[-1].answered
    resumed.store.close()
    assert answered.estimated_error > 0 < answered.rounds
    assert (shown.estimated_error, shown.rounds) == (answered.estimated_error, answered.rounds)


def test_undo_keeps_the_turn_as_a_branch_and_one_answer_can_have_its_own_retriever(settings_for):
    chat = Chat(settings_for(length=200, max_new_tokens=3, n_retrieved=8))
    chat.ask("One?"), chat.ask("Two?")
    chat.do(m.Undo())
    assert chat.shown() == [("One?", (1, 1))]
    chat.do(m.Flip())
    assert chat.shown() == [("One?", (1, 1)), ("Two?", (1, 1))]
    chat.ask("Two?", instead_of=chat.of(m.AnswerStarted)[-1].turn, retriever="window")
    chat.ask("Three?")
    assert [each.retrievers for each in chat.of(m.Answered)] == [["full"], ["full"], ["window"], ["full"]]
    assert [each.branch for each in chat.of(m.AnswerStarted)] == [(1, 1), (1, 1), (2, 2), (1, 1)]
    chat.do(m.Examine(1, 0))
    assert torch.frombuffer(bytearray(chat.of(m.Examined)[0].mass), dtype=torch.float32).max() < 1  # the window's


def test_a_conversation_goes_on_over_changed_files_and_another_model(settings_for, tmp_path):
    chat = Chat(settings := settings_for(length=200, max_new_tokens=5), tmp_path / "saved")
    chat.session.watching = True
    chat.ask("One?")
    first, older = chat.of(m.Answered)[0], chat.of(m.Ready)[0].folder
    chat.do(m.Open(settings, True, update=True))
    assert (len(chat.of(m.Ready)), "up to date" in chat.of(m.Notice)[-1].text) == (1, True)
    Path(settings.dataset).write_text(prose(150, seed=1))
    chat.do(m.Open(settings, True, update=True))
    assert chat.of(m.Ready)[-1].supersedes == older
    delete_cache(Path(older))
    branch = chat.of(m.Branch)[-1]
    assert branch.note.startswith("The text was updated: prose200.txt changed.")
    assert [turn.answered for turn in branch.turns] == [first]
    assert first.sources[0].text in prose(200)
    assert chat.ask("Two?") == chat.as_stock(["One?", first.answer, "Two?"])
    chat.do(m.Open(replace(settings, model=settings_for("qwen3.5", 10).model), True))
    assert [turn.note for turn in chat.of(m.Branch)[-1].turns] == ["", branch.note]
    assert chat.of(m.Branch)[-1].note.startswith("The model is now")
    assert chat.ask("Three?") == chat.as_stock(["One?", first.answer, "Two?", chat.of(m.Answered)[1].answer, "Three?"])
    chat.do(m.Open(other := settings_for(length=100, max_new_tokens=5), True))
    assert chat.ask("Four?") == chat.as_stock(["Four?"])
    assert [(each.place.origin.dataset, each.turns) for each in chat.store.search()] == [
        (other.dataset, 1),
        (settings.dataset, 3),
    ]


def test_a_filling_window_is_announced_early_and_the_oldest_turns_can_go(settings_for, tmp_path):
    chat = Chat(settings := settings_for("short", 150, max_new_tokens=5), tmp_path / "saved")
    with pytest.raises(KvtuiError, match="Drop the oldest turns") as refusal:
        for turn in range(100):
            chat.ask(f"Question {turn}?")
    assert refusal.value.action == "trim"
    (warning,) = [each for each in chat.of(m.Notice) if each.text.startswith("The conversation takes")]
    assert any(isinstance(event, m.Answered) for event in chat.events[chat.events.index(warning) :])
    chat.do(m.Trim())
    window = chat.of(m.Status)[-1].window
    assert 0 < window.used <= window.available / 2
    chat.do(m.Trim(keep=turn - 1))
    long = "Why? " * 2
    while len(chat.session.cache.template.turn(long, True, False)) < window.available / 2:
        long += "Why? "
    chat.do(m.Trim(question=long))
    assert chat.of(m.Status)[-1].window.used <= window.available / 4  # a question of half, and room for its answer
    chat.do(m.Trim(keep=turn - 1))
    chat.do(m.Trim(keep=1))
    assert len(chat.shown()) == turn
    assert f"no longer sees the first {turn - 1} turns" in chat.of(m.Branch)[-1].note
    restored, last = Chat(settings, tmp_path / "saved"), chat.of(m.Answered)[-1]
    restored.session.resume(chat.leave(), restored.job)
    assert restored.ask("Next?") == restored.as_stock([last.prompt, last.answer, "Next?"])


def test_a_running_answer_is_in_the_file_before_its_next_token_and_can_be_gone_on_from(
    settings_for, tmp_path, monkeypatch
):
    monkeypatch.setattr(stores, "SAVE_EVERY_S", 0.01)
    settings, folder, killed = settings_for("qwen3.5", 200, **WARM), tmp_path / "saved", tmp_path / "killed"

    def stall():
        """What a kill in a long step would leave; then a stop, for the run to compare with."""
        if len(chat.of(m.Tokens)) == 3 and not killed.exists():
            with closing(ConversationStore(folder)) as other, closing(ConversationStore(killed)) as copy:
                for _ in range(3000):
                    tree = (last := other.last()) and other.load(last.id)
                    if tree and tree.turn(tree.head).answered.new_tokens == 3:
                        break
                copy.save(tree)

    chat = Chat(settings, folder, between=stall)
    chat.ask("One?")
    stopped = Chat(replace(settings, max_new_tokens=3))
    stopped.ask("One?")
    stopped.session.settings = settings
    restored = Chat(settings, killed)
    restored.session.resume(chat.leave(), restored.job)
    (turn,) = restored.of(m.Branch)[-1].turns
    assert (turn.answered.answer, turn.answered.finish) == (stopped.of(m.Answered)[0].answer, "stopped")
    assert_same((restored.ask("Two?"), restored.live()), (stopped.ask("Two?"), stopped.live()))


def test_a_question_that_got_no_answer_is_kept_and_the_model_never_sees_it(settings_for, tmp_path):
    chat = Chat(settings_for(length=200, max_new_tokens=5), tmp_path / "saved")
    (stopped := Job()).stop()
    with pytest.raises(Interrupted):
        chat.session.ask("Never mind", stopped)
    assert chat.ask("One?") == chat.as_stock(["One?"])
    turns = chat.store.load(chat.store.last().id).turns.values()
    assert [(turn.answered.prompt, turn.answered.finish) for turn in turns] == [
        ("Never mind", "undone"),
        ("One?", "length"),
    ]


def test_the_files_of_k_and_v_are_bounded_private_and_computed_again_if_damaged(settings_for, tmp_path):
    chat = Chat(settings := settings_for(length=200, max_new_tokens=5), folder := tmp_path / "saved")
    chat.ask("Q0?")
    chat.session._chat.wait_for_files()
    (first,) = folder.glob("states/*")
    chat.session._chat._blocks.limit = limit = 4 * first.stat().st_size
    for turn in range(1, 6):
        chat.ask(f"Q{turn}?")
    conversation, files = chat.leave(), list(folder.glob("states/*"))
    assert limit / 2 < sum(path.stat().st_size for path in files) <= limit
    assert {path.stat().st_mode & 0o077 for path in (folder, *folder.rglob("*"))} == {0}
    first.write_bytes(b"not tensors")
    restored = Chat(settings, folder)
    restored.session.resume(conversation, restored.job)
    assert_same((restored.ask("More?"), restored.live()), (chat.ask("More?"), chat.live()))
    assert restored.troubles == [f"{first} is damaged or cannot be read, so its tokens are computed again."]


def test_a_retriever_that_is_gone_gives_way_with_a_warning(settings_for, tmp_path, monkeypatch):
    chat = Chat(settings := settings_for(length=200, max_new_tokens=2), tmp_path / "saved")
    with monkeypatch.context() as patch:
        patch.setitem(RETRIEVERS, "gone", RETRIEVERS["full"])
        chat.ask("One?", retriever="gone")
    conversation = chat.leave()
    shutil.rmtree(tmp_path / "saved" / "states")
    restored = Chat(settings, tmp_path / "saved")
    restored.session.resume(conversation, restored.job)
    assert restored.ask("Two?") == chat.ask("Two?")
    assert restored.of(m.Notice)[-1].text.startswith("An earlier answer came from gone, which cannot run now.")


def test_a_thinking_switch_before_the_text_offers_a_prefill_that_keeps_the_turns(settings_for, tmp_path):
    settings = settings_for(length=200, max_new_tokens=5)
    template = shutil.copytree(settings.model, tmp_path / "model") / "chat_template.jinja"
    template.write_text("{% if enable_thinking %}Think first.{% endif %}" + template.read_text())
    chat = Chat(settings := replace(settings, model=str(template.parent)))
    chat.ask("One?")
    chat.do(m.Configure(settings := replace(settings, thinking=True)))
    assert chat.of(m.Notice)[-1].action == "update"
    chat.do(m.Open(settings, True, update=True))
    assert (chat.shown(), chat.session.plan.text.characters[:12]) == ([("One?", (1, 1))], "Think first.")


def test_no_state_of_a_deleted_conversation_is_written_after_it(settings_for, tmp_path, monkeypatch):
    save = block_store.save_tensors
    monkeypatch.setattr(block_store, "save_tensors", lambda *given: (time.sleep(0.2), save(*given)))  # a slow disk
    chat = Chat(settings_for("llama", 200, **WARM), tmp_path / "saved")
    chat.ask("Why?")
    chat.do(m.NewConversation())
    chat.store.delete(chat.of(m.AnswerStarted)[-1].conversation)
    chat.leave()
    assert not list(chat.store.states.iterdir())


LONG = [prose(900, seed) for seed in range(1, 6)]


def said_so_far(chat):
    return chat.session.cache.text.ids.tolist() + chat_tokens(
        chat.session._chat._past(chat.session._chat.tree.head, chat.session._chat.tree.dropped).computed
    )


@pytest.mark.parametrize("architecture", ["llama", "qwen3.5", "gemma3"])
def test_a_long_chat_moves_into_its_context_and_answers_as_stock_transformers(architecture, settings_for, device):
    chat, lengths = Chat(settings_for(architecture, max_new_tokens=4, device=str(device))), []
    for prompt in (*LONG, "Why?"):
        answer = chat.ask(prompt)
        lengths.append(chat.session.conversation.cache.context.length)
        assert answer == stock_choices(chat.session.settings.model, said_so_far(chat)[: -len(answer)], answer)
    text = chat.session.cache.context.length
    assert lengths[:2] == [text, text] and text + 2048 <= lengths[3] < lengths[4]
    assert len(chat.session.conversation.sequence.tokens) < 2048
    chat.do(m.Compare(confirmed=True))
    assert chat.of(m.Compared)[-1].mean < 1e-6
    chat.do(m.NewConversation())
    assert chat.ask("Why?") == Chat(chat.session.settings).ask("Why?")


@pytest.mark.parametrize("architecture", ["llama", "qwen3.5"])
def test_a_chat_that_moved_into_its_context_goes_on_exactly(architecture, settings_for, tmp_path, monkeypatch):
    settings = settings_for(architecture, retriever="native+tailq", **WARM)
    unbroken = Chat(settings, tmp_path / "history")
    for prompt in (*LONG[:4], "Why?"):
        unbroken.ask(prompt)
    conversation = unbroken.of(m.AnswerStarted)[-1].conversation
    unbroken.session._chat.wait_for_files()
    resumed = Chat(settings, tmp_path / "history")
    resumed.session.resume(conversation, resumed.job)
    with monkeypatch.context() as patch:
        patch.setattr("kvtui.engine.prefill._run_chunk", None)  # nothing may be prefilled
        answer = resumed.ask("And?")
    assert answer == unbroken.ask("And?")
    assert resumed.session.conversation.cache is not resumed.session.cache
    torch.testing.assert_close(resumed.live(), unbroken.live(), rtol=0, atol=0)
    for chat in (unbroken, resumed):
        chat.leave()
    assert list(resumed.store.states.glob(f"{conversation}.*"))
    Chat(settings, tmp_path / "history").store.delete(conversation)
    assert not list(resumed.store.states.iterdir())


@pytest.mark.parametrize("draft", ["off", "lookup"])
def test_a_continued_answer_is_the_one_that_was_never_cut(settings_for, draft):
    whole = Chat(settings_for(max_new_tokens=15))
    whole.ask("Why?")
    chat = Chat(settings_for(max_new_tokens=5, draft=draft))
    chat.ask("Why?")
    for _ in range(2):
        chat.ask("Why?", instead_of=chat.of(m.AnswerStarted)[-1].turn, continues=True)
    assert chat.session.conversation.last.tokens == whole.session.conversation.last.tokens
    chat.session.settings = replace(chat.session.settings, temperature=5.0, seed=1)  # what was written still stands
    tokens = chat.ask("Why?", instead_of=chat.of(m.AnswerStarted)[-1].turn, continues=True)
    assert (tokens[:15], len(tokens)) == (whole.session.conversation.last.tokens, 20)


def test_an_answer_that_ended_is_not_continued(settings_for):
    chat = Chat(settings_for(max_new_tokens=40))
    chat.session.ask("Why?", chat.job, schema={"type": "boolean"})  # which ends even a random model's answer
    with pytest.raises(KvtuiError, match="was not cut"):
        chat.ask("Why?", instead_of=chat.of(m.AnswerStarted)[-1].turn, continues=True)
