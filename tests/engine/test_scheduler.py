"""The server's engine against stock transformers: prefixes, restarts, hang-ups, limits and taking turns."""

import contextlib
import gc
import itertools
import queue
import random
import stat
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

from kvtui.engine import generate, prefill
from kvtui.engine.grown import GrownContext
from kvtui.engine.request import Failed, Generated, Request, Started
from kvtui.engine.runner import ModelRunner
from kvtui.errors import UsageError
from kvtui.kv import sketches
from kvtui.kv.catalogue import SERVED_PROMPTS
from kvtui.kv.store import place_in_header
from kvtui.messages import Answered, Notice
from kvtui.session.worker import Engine, Host
from tests.tiny import Driven, stock

END, NEW = 1, 5


def noise(count, seed=0):
    return random.Random(seed).choices(range(10, 250), k=count)


class Reply:
    def __init__(self, server, tokens, settings, on_event=lambda event: None, **options):
        self.prompt, self.events, self._ended = tokens, [], queue.Queue()

        def receive(event):
            self.events.append(event)
            on_event(event)
            if isinstance(event, Answered | Failed):
                self._ended.put(event)

        self.request = Request(tokens[len(server.base_tokens) :], settings, receive, logprobs=2, **options)
        server.submit(self.request)

    def wait(self):
        self.end = self._ended.get(timeout=600)
        self.started = next((each for each in self.events if isinstance(each, Started)), None)
        self.steps = [each for each in self.events if isinstance(each, Generated)]
        self.tokens = [each.token for each in self.steps if not each.is_end]
        return self


@contextlib.contextmanager
def serving(settings, with_text=False, limit=None):
    notices = []
    engine = Engine(host=Host(None, settings, with_text, limit))
    server = engine.start_serving(notices.append)
    server.warnings = lambda: [each.text for each in notices if isinstance(each, Notice) and each.warning]
    server.ask = lambda tokens, **changes: Reply(server, tokens, replace(settings, **changes)).wait()
    try:
        yield server
    finally:
        engine.close()


def stock_logprobs(folder, reply):
    ids = torch.tensor([reply.prompt + [each.token for each in reply.steps[:-1]]])
    return stock(folder)(ids, use_cache=False, logits_to_keep=len(reply.steps)).logits[0].log_softmax(-1)


def assert_exact(folder, reply):
    assert isinstance(reply.end, Answered), reply.end
    best = stock_logprobs(folder, reply).max(-1)
    assert [each.token for each in reply.steps] == best.indices.tolist()
    assert [each.logprob for each in reply.steps] == pytest.approx(best.values.tolist(), abs=2e-3)


def stored_bytes(settings):
    return sum(path.stat().st_size for path in Path(settings.cache_dir, SERVED_PROMPTS).glob("*/*.safetensors"))


@pytest.mark.parametrize("architecture", ["llama", "qwen3.5", "gemma3"])
def test_a_chat_computes_only_what_is_new_across_edits_and_a_restart(architecture, settings_for, device):
    settings = settings_for(architecture, max_new_tokens=NEW, device=str(device))
    opening = [*noise(300), END, *noise(800, 1), END, *noise(4, 2)]
    with serving(settings) as server:
        first = server.ask(opening)
        chat = [*opening, *first.tokens, END]
        second = server.ask([*chat, *noise(200, 3), END, *noise(4, 2)])
    with serving(settings) as server:
        again = server.ask(second.prompt)
        edited = server.ask([*chat, *noise(90, 3), *noise(30, 4), END, *noise(4, 2)])
        other = server.ask([*noise(300), END, *noise(50, 5)])
    replies, answered = (first, second, again, edited, other), len(chat) - 1
    parted = (len(chat) + 90, 301) if architecture == "llama" else (answered, 300)  # a state stands at a message's end
    repeated = len(second.prompt) - (1 if architecture == "llama" else 5)
    assert [each.started.cached_tokens for each in replies] == [0, answered, repeated, *parted]
    for reply in replies:
        assert_exact(settings.model, reply)


def test_a_chat_that_grew_answers_as_that_prompt_sent_at_once(settings_for, tmp_path, device, monkeypatch):
    monkeypatch.setattr("kvtui.kv.placement._ROWS_SHARE", 0)  # on CUDA, prefills read pinned rows
    settings = settings_for(max_new_tokens=NEW, retriever="native+tailq", device=str(device))
    with serving(settings) as server:
        for length in (200, 1100, 1500, 2400):
            grown = server.ask(noise(length))
        gc.collect()
        assert [each.length for each in gc.get_objects() if type(each) is GrownContext] == [2304]
        exact = server.ask(grown.prompt, retriever="full")
    with serving(replace(settings, cache_dir=str(tmp_path / "fresh"))) as server:
        fresh, short = server.ask(grown.prompt), server.ask(noise(200))
    assert [each.started.retriever for each in (grown, exact, short)] == ["native+tailq", "full", "full"]
    assert (grown.started.cached_tokens, fresh.started.cached_tokens, grown.tokens) == (1500, 0, fresh.tokens)
    assert grown.steps[0].logprob == pytest.approx(fresh.steps[0].logprob, abs=1e-3)
    assert 0 < abs(grown.steps[0].logprob - exact.steps[0].logprob) < 0.05
    assert_exact(settings.model, exact)


def test_a_turn_is_one_pass_and_its_context_was_opened_before_it(settings_for, monkeypatch, device):
    settings = settings_for("qwen3.5", max_new_tokens=NEW, retriever="native+tailq", device=str(device))
    run_chunk, get_ready, passes, ready = prefill._run_chunk, generate._load_next_context, [], queue.Queue()

    def held():
        return [each.context.length for each in server.scheduler.contexts.loaded if each.residency.is_held]

    def getting_ready(*arguments):
        yield from get_ready(*arguments)
        ready.put(held())

    def note(event):
        if isinstance(event, Started):
            used.append((len(passes), held()))

    monkeypatch.setattr(prefill, "_run_chunk", lambda *arguments: passes.append(run_chunk(*arguments)))
    monkeypatch.setattr(generate, "_load_next_context", getting_ready)
    with serving(settings) as server:
        chat, opened, used = noise(1900), [], []
        for turn in range(3):  # each answer comes back changed, as it does without its reasoning
            passes.clear()
            last = Reply(server, [*chat, END, *noise(4, 2)], settings, note).wait()
            opened.append(ready.get(timeout=600))
            chat += [END, *noise(20, turn), END, *noise(150, turn)]
        exact = server.ask(last.prompt, retriever="full")
    assert (opened, used[1:]) == ([[1792], [2048], [2048]], [(1, [1792]), (1, [2048])])
    assert last.steps[0].logprob == pytest.approx(exact.steps[0].logprob, abs=0.05)
    assert_exact(settings.model, exact)


@pytest.mark.parametrize("architecture", ["llama", "qwen3.5", "gemma3"])
def test_a_prompt_of_one_or_two_tokens_is_answered(architecture, settings_for):
    settings = settings_for(architecture, max_new_tokens=NEW)
    with serving(settings) as server:
        for prompt, watched in itertools.product(([7], [END], [7, END], [END, 7]), (False, True)):
            assert_exact(settings.model, Reply(server, prompt, settings, watched=watched).wait())


def test_a_server_with_a_text_has_run_a_step_with_sources_before_its_first_request(settings_for, monkeypatch):
    watches, run = [], ModelRunner.run
    monkeypatch.setattr(
        ModelRunner, "run", lambda runner, batch: watches.append(batch.entries[0].watch) or run(runner, batch)
    )
    with serving(settings_for(), with_text=True):
        assert any(watches)


def test_asking_for_sources_does_not_change_the_answer(settings_for):
    settings = settings_for(max_new_tokens=NEW, retriever="native", n_retrieved=4)  # so few that the boundary shows
    prompt = [*noise(1100), END, *noise(600, 1), END, *noise(4, 2)]
    with serving(settings) as server:
        plain, cited = (Reply(server, prompt, settings, watched=watched).wait() for watched in (False, True))
    assert cited.end.sources
    assert [each.logprob for each in cited.steps] == pytest.approx([each.logprob for each in plain.steps], abs=1e-4)


def test_requests_that_are_decoding_share_a_batch(settings_for, monkeypatch):
    settings, sizes, run = settings_for(max_new_tokens=40), [], ModelRunner.run
    monkeypatch.setattr(
        ModelRunner, "run", lambda runner, batch: sizes.append(len(batch.entries)) or run(runner, batch)
    )
    without_end = {"allowed": lambda answer: torch.arange(320) != END}
    with serving(settings) as server:
        replies = [Reply(server, noise(30, seed), settings, **without_end) for seed in range(3)]
        together = [each.wait().tokens for each in replies]
        assert max(sizes) == 3
        assert together == [Reply(server, each.prompt, settings, **without_end).wait().tokens for each in replies]


def test_the_question_is_not_among_its_own_sources(settings_for):
    settings = settings_for(max_new_tokens=NEW)
    with serving(settings) as server:
        encode = server.config.template.encode
        prompt = [*encode("The code is 7.\nWhat is the code?")[0], END, *encode("\nAnswer:")[0]]
        reply = Reply(server, prompt, settings, watched=True).wait()
    assert [(each.line, each.text) for each in reply.end.sources] == [(1, "The code is 7.")]


@pytest.mark.parametrize("architecture", ["llama", "qwen3.5"])
def test_requests_follow_a_text_and_cite_its_lines(architecture, settings_for):
    settings = settings_for(architecture, max_new_tokens=NEW)
    with serving(settings, with_text=True) as server:
        base = server.base_tokens
        short = Reply(server, base + noise(40), settings, watched=True).wait()
        long = server.ask(base + noise(2400))
        retrieved = server.ask(long.prompt, retriever="native+tailq")
    assert (short.started.cached_tokens, long.started.cached_tokens) == (
        len(base),
        len(base) + 40 - (architecture != "llama"),
    )
    lines = Path(settings.dataset).read_text().splitlines()
    assert short.end.sources and all(each.text in lines[each.line - 1] for each in short.end.sources)
    assert retrieved.steps[0].logprob == pytest.approx(long.steps[0].logprob, abs=0.05)
    for reply in (short, long):
        assert_exact(settings.model, reply)


def test_a_client_cannot_tell_which_texts_are_cached(settings_for):
    settings = settings_for(length=600, max_new_tokens=1)
    text = Driven(settings).session.cache.text.ids.tolist()
    with serving(settings) as server:
        assert server.ask(text + noise(9)).started.cached_tokens == 0


def test_two_servers_share_their_prompts_and_the_limit(settings_for):
    settings, limit = settings_for(max_new_tokens=1), 5 * 330_000
    with serving(settings, limit=limit) as idle:
        with serving(settings, limit=limit) as other:
            other.ask(noise(769, 1))
        assert [idle.ask(noise(769, seed)).started.cached_tokens for seed in (1, 2)] == [768, 0]
    assert limit / 2 < stored_bytes(settings) <= limit


def test_long_chunks_are_few_files_and_a_prompt_goes_on_from_inside_one(settings_for, monkeypatch, device):
    settings = settings_for(max_new_tokens=1, device=str(device))
    monkeypatch.setattr("kvtui.engine.prefix._chunk_tokens", lambda backend: 4096)
    with serving(settings) as server:
        server.ask(noise(301))
        long = server.ask(noise(4700))
    files = Path(settings.cache_dir, SERVED_PROMPTS).glob("*/*.safetensors")
    assert sorted(place_in_header(path).position for path in files) == [256, 302, 4096, 4352, 4608, 4701]
    with serving(settings) as server:
        edited = server.ask(noise(1500) + noise(900, 1))
        searched = server.ask(edited.prompt, retriever="native+tailq")
    monkeypatch.setattr("kvtui.engine.prefix._chunk_tokens", lambda backend: 256)
    with serving(replace(settings, cache_dir=f"{settings.cache_dir}2")) as server:
        fresh = server.ask(edited.prompt, retriever="native+tailq")
    assert [each.started.cached_tokens for each in (long, edited, searched)] == [301, 1500, 2399]
    assert searched.steps[0].logprob == pytest.approx(fresh.steps[0].logprob, abs=1e-3)
    for reply in (long, edited):
        assert_exact(settings.model, reply)


def test_a_context_that_grew_from_a_text_sketches_only_what_it_added(settings_for, monkeypatch):
    settings, counts, sketch_rows = (
        settings_for(length=2700, max_new_tokens=1, retriever="native+tailq"),
        [],
        sketches.sketch_rows,
    )
    with serving(settings, with_text=True) as server:
        monkeypatch.setattr(
            sketches, "sketch_rows", lambda *given: counts.append(given[0].shape[1]) or sketch_rows(*given)
        )
        reply = server.ask(server.base_tokens + noise(2300))
        exact = server.ask(reply.prompt, retriever="full")
    assert sum(counts) == 4 * (len(reply.prompt) // 256 - len(server.base_tokens) // 256) * 256  # two kinds, two layers
    assert reply.steps[0].logprob == pytest.approx(exact.steps[0].logprob, abs=0.05)


@pytest.mark.parametrize("architecture", ["llama", "qwen3.5"])
def test_a_short_request_overtakes_a_prefill_whose_retry_carries_on(architecture, settings_for, monkeypatch):
    settings, run_chunk, titles = settings_for(architecture, max_new_tokens=1), prefill._run_chunk, queue.Queue()

    def with_a_title_after_two_chunks(runner, prefix, *arguments):
        run_chunk(runner, prefix, *arguments)
        if prefix.length == 512:
            titles.put(Reply(server, noise(20, 1), settings, lambda event: long.request.cancel()))

    monkeypatch.setattr(prefill, "_run_chunk", with_a_title_after_two_chunks)
    with serving(settings) as server:
        long = Reply(server, noise(3000), settings)
        title = titles.get(timeout=600).wait()
        retry = server.ask(long.prompt)
    assert long.events == [] and 512 <= retry.started.cached_tokens < 2999
    for reply in (title, retry):
        assert_exact(settings.model, reply)


def test_requests_at_once_each_get_their_own_tokens(settings_for):
    settings = settings_for("qwen3.5", max_new_tokens=NEW, temperature=1.0)
    prompts = [noise(1100) + noise(7 * index, index) for index in range(10)]
    with serving(settings) as server:
        together = [Reply(server, each, replace(settings, seed=len(each))) for each in prompts]
        together = [each.wait() for each in together]
        assert sum(each.started.cached_tokens == 0 for each in together) == 1
        assert [server.ask(each, seed=len(each)).tokens for each in prompts] == [each.tokens for each in together]


def test_the_limit_evicts_the_oldest_prompt_s_end_first(settings_for, tmp_path):
    settings, limit = settings_for(max_new_tokens=1), 5 * 330_000  # a block has 262 kB of K and V, and its queries
    with serving(settings, limit=limit) as server:
        old, new = noise(769, 1), noise(769, 2)
        cached = [server.ask(each).started.cached_tokens for each in (old, new, new, old)]
        assert cached == [0, 0, 768, 512] and not server.warnings()
        assert_exact(settings.model, server.ask(noise(2000)))
        assert server.warnings() == ["--cache-limit is 1.6 MB, so only a part of a prompt is saved."]
    assert limit / 2 < stored_bytes(settings) <= limit
    assert stat.S_IMODE((tmp_path / "cache" / SERVED_PROMPTS).stat().st_mode) == 0o700


def test_damaged_and_missing_blocks_are_computed_again(settings_for, tmp_path):
    settings = settings_for(max_new_tokens=1)
    with serving(settings) as server:
        server.ask(noise(600))
    for index, path in enumerate((tmp_path / "cache" / SERVED_PROMPTS).glob("*/*.safetensors")):
        path.write_bytes(path.read_bytes()[:-4] + b"oops") if index else path.unlink()
    with serving(settings) as server:
        reply = server.ask(noise(600))
        assert (reply.started.cached_tokens, server.ask(noise(600)).started.cached_tokens) == (0, 599)
    assert_exact(settings.model, reply)


def test_a_failed_request_leaves_the_server_serving(settings_for):
    def out_of_memory(answer):
        raise MemoryError

    settings, only_7 = settings_for(max_new_tokens=NEW), torch.arange(320) == 7
    with serving(settings) as server:
        failed = Reply(server, noise(50), settings, allowed=out_of_memory).wait()
        forced = Reply(server, noise(50), settings, allowed=lambda answer: only_7).wait()
        assert_exact(settings.model, server.ask(noise(50)))
        with pytest.raises(UsageError, match="one fixed text"):
            server.check(replace(settings, retriever="native+tailm"))
    assert failed.end.message.startswith("Out of memory") and forced.tokens == [7] * NEW
    own = stock_logprobs(settings.model, forced)[:, 7].tolist()
    assert [each.logprob for each in forced.steps] == pytest.approx(own, abs=2e-3)


def test_a_request_that_runs_out_of_vram_makes_the_plan_smaller_for_the_next(settings_for):
    def out_of_memory(answer):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    settings = settings_for(max_new_tokens=NEW)
    with serving(settings) as server:
        assert Reply(server, noise(50), settings, allowed=out_of_memory).wait().end.message.startswith("Out of memory")
        assert_exact(settings.model, server.ask(noise(50)))
        assert ["ran out of VRAM" in warning for warning in server.warnings()] == [True]
