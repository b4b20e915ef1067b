"""Once a chat has moved into its context, events, recordings, exports and the panes name its earlier turns."""

import asyncio
import json

import numpy as np
import pytest
from msgspec.structs import replace

from kvtui import messages as m
from kvtui.errors import KvtuiError
from kvtui.job import Job
from kvtui.recording.analysis.run import analyse
from kvtui.recording.erasing import copy_without
from kvtui.recording.export import FORMATS, export
from kvtui.recording.reader import Recording
from kvtui.recording.writer import Recorder
from kvtui.ui.replay import ReplayApp
from tests.recorded import MadeUp
from tests.session.test_chat import LONG, Chat, said_so_far
from tests.ui.fake_engine import screen_text

TEXT = "prose600.txt"


def readable(text):
    """A random model's answer can end inside a character."""
    return text.replace("\ufffd", "")


class WatchedChat(Chat):
    """Keeps each answer's context as the model had it, to check the events against."""

    def __init__(self, settings):
        super().__init__(settings)
        self.session.watching, self.contexts, self.prompt_ends = True, [], []

    def ask(self, prompt, **options):
        answer = super().ask(prompt, **options)
        self.prompt_ends.append(len(said_so_far(self)) - len(answer))
        cache = self.session.conversation.cache
        self.contexts.append(readable(cache.template.spelling(said_so_far(self)[: cache.context.length])[0]))

    def start_anew(self):
        self.do(m.NewConversation())
        self.events.append(m.Done(m.NewConversation()))

    def recording(self, path):
        recorder = Recorder(path)
        for event in self.events:
            recorder(event)
        recorder.close()
        return Recording(path)


def said_in(text):
    """Each earlier message's own words, without the template's."""
    found, bounds = {}, [*(span.start for span in text.files), text.length]
    for span, stop in zip(text.files[1:], bounds[2:], strict=True):
        lines = text.lines_at(np.arange(span.start, stop), turns=True)
        found[span.name] = "".join(piece for piece, line in zip(text.pieces(span.start, stop), lines) if line)  # noqa: B905
    return found


@pytest.fixture
def long_chat(settings_for):
    chat = WatchedChat(settings_for(retriever="topk", n_retrieved=16, max_new_tokens=3, record_indices=True))
    for prompt in (*LONG, "Why?"):
        chat.ask(prompt)
    return chat


def test_a_recording_has_each_answers_context_as_it_grows_and_shrinks(long_chat, tmp_path):
    chat, turns = long_chat, [event.turn for event in long_chat.of(m.AnswerStarted)]
    chat.ask("And?")
    assert sum(len(each.text) for each in chat.of(m.ChatContext)[-1].passages) < 2048  # it sends only what is new
    chat.ask("Briefly?", instead_of=turns[1])
    chat.do(m.Flip(turns[1], 0))
    chat.do(m.Trim(6))
    chat.ask("And without the first?")
    chat.start_anew()
    chat.ask("".join(reversed(LONG)))
    with chat.recording(tmp_path / "run.kvrec") as recording:
        texts = [recording.text.with_chat(turn.chat) for turn in recording.turns]
        assert [readable(text.excerpt(0, text.length)) for text in texts] == chat.contexts
        assert [text.has_turns for text in texts[:2] + texts[5:]] == [False, False, True, True, False, True, True]
        for text, numbers in ((texts[5], (1, 2, 3)), (texts[8], (2, 3))):
            for number in numbers:
                assert said_in(text)[f"turn {number}, question"].strip() == LONG[number - 1].strip()
        assert "turn 1, question" not in said_in(texts[8]) and list(said_in(texts[9])) == ["turn 1, question"]
        for turn, text, prompt_end in zip(recording.turns, texts, chat.prompt_ends, strict=True):
            assert (recording.all_picks(turn.first).positions.max() >= recording.text.length) == text.has_turns
            assert {source.file for source in turn.answered.sources} == {TEXT}
            assert text.length + recording.live_scores(turn.first).shape[-1] == prompt_end
    with (tmp_path / "run.kvrec").open("rb") as source, (tmp_path / "rest.kvrec").open("wb") as target:
        copy_without(chat.of(m.AnswerStarted)[0].conversation, source, target)
    with Recording(tmp_path / "rest.kvrec") as rest:
        (text,) = [rest.text.with_chat(turn.chat) for turn in rest.turns]
        assert readable(text.excerpt(0, text.length)) == chat.contexts[-1]


def test_exports_analysis_and_the_panes_name_earlier_turns(long_chat, tmp_path):
    with long_chat.recording(tmp_path / "run.kvrec") as recording:
        for to in FORMATS:
            export(recording, to, tmp_path / f"run.{to}")
        turns, arrays = json.loads((tmp_path / "run.json").read_text())["turns"], np.load(tmp_path / "run.npz")
        first, last = turns[0], turns[-1]
        assert not first["earlier_turns"] and first["context_tokens"] == recording.text.length
        assert last["earlier_turns"] and arrays["turn_context_tokens"][-1] == last["context_tokens"]
        for read in last["earlier_turns"]:
            number, role = read["place"].removeprefix("turn ").split(", ")
            assert role == "answer" or read["text"].strip() in LONG[int(number) - 1]
        answered = long_chat.of(m.Answered)[-1]
        assert [each["place"] for each in last["sources"]] == [each.place for each in answered.sources]
        assert last["support"] == answered.support and arrays["chat_span_names"][0] == "turn 1, question"

        moved = [number for number, turn in enumerate(recording.turns, 1) if turn.chat]
        report = analyse(recording, "No cache.", Job())
        assert report.notes[0].startswith(
            f"Left out: {3 * len(moved)} of 18 steps, those of the recording's answers {moved[0]} to 6."
        )
        assert [section.steps for section in report.sections] == [18 - 3 * len(moved)]

        async def replay():
            app = ReplayApp(recording, playing=False)
            async with app.run_test(size=(140, 44)) as pilot:
                await pilot.press("end")
                await pilot.pause()
                inspector = app.main.inspector
                assert ", question" in screen_text(app) and "attention on text and turns" in screen_text(app)
                assert {source.file for source in inspector.text_sources} == {TEXT}
                read = next(source for source in inspector.sources if source.in_turn)
                app.main.action_open_passage(read.peak)
                await pilot.pause()
                assert f"{read.place} · source" in screen_text(app)
                with pytest.raises(KvtuiError, match="of this conversation, and not a file"):
                    app.main.edit_source("")
                await pilot.press("escape")
                app.main.trace.mark = last["context_tokens"] - 1
                app.main.action_zoom(0)
                inspector.choose(inspector.turns[0], None)  # its context ends before the mark
                await pilot.pause()
                assert ", question" not in screen_text(app) and app.main.trace.mark is None

        asyncio.run(replay())


def test_a_recording_whose_earlier_turns_do_not_fit_is_refused(long_chat, tmp_path):
    events, (first, *_, last) = list(long_chat.events), long_chat.of(m.ChatContext)
    for name, (event, changed, cause) in enumerate(
        [
            (first, replace(first, start=first.start + 1), "some earlier turns are missing"),
            (first, replace(first, spans=first.spans[::-1]), "out of order"),
            (first, replace(first, context_tokens=2**27), "context has"),
            (first, replace(first, context_tokens=first.context_tokens - 1), "a passage lies outside"),
            (last, m.Notice(""), "a pick lies outside"),
        ]
    ):
        long_chat.events[:] = [changed if each is event else each for each in events]
        with pytest.raises(KvtuiError, match=cause), long_chat.recording(tmp_path / str(name)) as recording:
            recording.step(len(recording) - 1)


@pytest.mark.parametrize("architecture", ["llama", "qwen3.5"])
def test_a_step_is_examined_against_the_context_that_it_had(architecture, settings_for):
    chat = WatchedChat(settings_for(architecture, retriever="topk", n_retrieved=16, max_new_tokens=3))
    for prompt in (*LONG[:4], "Why?"):
        chat.ask(prompt)
    chat.do(m.Examine(4, 1))
    examined = chat.of(m.Examined)[-1]
    assert chat.of(m.ChatContext) and (np.frombuffer(examined.recall, "<f4") == 1).all()  # `topk` is exact
    with pytest.raises(KvtuiError, match="the context has changed"):
        chat.do(m.Examine(0, 0))


def test_the_format_holds_a_chat_without_a_text_and_cites_a_file_that_was_added(tmp_path):
    run, recorder = MadeUp(turns=1), Recorder(tmp_path / "run.kvrec")
    added = m.FileSpan("added.md", run.context // 2)
    spans = [m.ChatSpan(0, 1, "question"), m.ChatSpan(added.start, 2, "question", added)]
    recorder(replace(run.ready(), context_tokens=0, files=[]))
    for event in run.events():
        if not isinstance(event, m.Ready | m.Passage):
            recorder(event)
        if isinstance(event, m.AnswerStarted):
            recorder(m.ChatContext(run.context, 0, spans, [run.passage()]))
    recorder.close()
    with Recording(tmp_path / "run.kvrec") as recording:
        for to in FORMATS:
            export(recording, to, tmp_path / f"run.{to}")
    (turn,) = json.loads((tmp_path / "run.json").read_text())["turns"]
    assert turn["sources"][0]["place"] == f"added.md:{run.needle_line}"
    assert {each["place"] for each in turn["earlier_turns"]} == {"turn 1, question"}
