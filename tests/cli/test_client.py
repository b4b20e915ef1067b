"""`ask` as the client of a kept engine, of the app's and of the server's."""

import io
import json
import os
import queue
import shutil
import signal
import socket
import stat
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
from msgspec.structs import replace

import kvtui as api
from kvtui import messages as m
from kvtui.cli import client, run
from kvtui.engine.request import Request
from kvtui.errors import UsageError
from kvtui.job import Job
from kvtui.messages.calls import Declined, Ended, Opened, Proceed, Question
from kvtui.recording.reader import Recording
from kvtui.retrieval.registry import RETRIEVERS
from kvtui.session import sockets
from kvtui.session.answering import answer_as_owner
from kvtui.session.calls import Call
from kvtui.session.session import Session
from kvtui.session.worker import Engine, Host
from kvtui.units import parse_duration
from tests.tiny import prose
from tests.tiny_gguf import tiny_model, write_model

pytestmark = pytest.mark.skipif(not sockets.HAS_SOCKETS, reason="needs Unix sockets")
PATIENCE_S = 300  # only so that a failure does not hang; the first run compiles kernels
VARYING = ("first_token_s", "tokens_per_s", "conversation", "engine")
# The real kept engine, but for the model: it starts in a fraction of a second. The question "wait" is never answered.
WITHOUT_A_MODEL = """
import os, sys, time
sys.path.insert(0, sys.argv[4])
from kvtui import messages as m
from kvtui.messages.calls import Ended, Opened
from kvtui.session import kept

def answer(self, call):
    call.opened(Opened("kept", "", False, "cpu", os.devnull, 1, 0, ""))
    while call.question.ask.prompt == "wait" and not call.is_over:
        time.sleep(0.01)
    call.emit(m.Answered("", str(os.getpid()), ["full"], 1, 0.0, None, 1.0, "end"))
    self._device, self._until = "cpu", time.monotonic() + call.question.keep_s
    call.emit(Ended())

kept.KeptEngine._answer = answer
kept.main()
"""


def until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def hello():
    return next((said for _, said in sockets.greeted([sockets.socket_path(sockets.KEPT)], PATIENCE_S)), None)


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def steady(fields):
    return {name: value for name, value in fields.items() if name not in VARYING}


@pytest.fixture
def kvtui(tmp_path, capsys, monkeypatch):
    """Gives the exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KVTUI_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("KVTUI_KEEP")
    monkeypatch.setattr(sockets, "GREETING_S", PATIENCE_S)  # on a busy machine, a live engine may be slow to greet
    monkeypatch.setattr(client, "_STARTING_S", PATIENCE_S)
    (tmp_path / "notes.txt").write_text(prose(300))

    def call(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        return run(list(map(str, arguments))), *capsys.readouterr()

    yield call
    client.end_kept_engine(force=True)


@pytest.fixture
def flags(tiny):
    return "-m", str(tiny["llama"]), "--dtype", "float32", "--device", "cpu", "-r", "full", "--draft", "off", "-g", "8"


@pytest.fixture
def ask(kvtui, flags):
    def call(*arguments, stdin=b"", question="Why?"):
        status, out, err = kvtui("ask", question, *flags, *arguments, "--json", stdin=stdin)
        assert status == 0, err
        return json.loads(out)

    return call


@pytest.fixture
def alone(monkeypatch):
    """Meanwhile there are no sockets, as on Windows."""

    @contextmanager
    def without():
        with monkeypatch.context() as patch:
            patch.setattr(sockets, "HAS_SOCKETS", False)
            yield

    return without


@pytest.fixture
def pid_of(ask, monkeypatch):
    """Asks an engine without a model, whose answer is its process's id."""
    monkeypatch.setattr(client, "_ENGINE", WITHOUT_A_MODEL)
    return lambda *arguments: int(ask("-d", "notes.txt", *arguments)["answer"])


@contextmanager
def calling(settings, prompt="wait", path=None):
    """A caller that has asked, and reads nothing yet."""
    with closing(sockets.connect(path or sockets.socket_path(sockets.KEPT))) as channel:
        channel.receive()
        channel.send(Question(settings, m.Ask(prompt), keep_s=300))
        channel.send(Proceed())
        yield channel


def test_a_kept_engine_answers_as_the_callers_own_process_does(kvtui, ask, flags, alone, tiny, tmp_path, monkeypatch):
    """One test, as starting an engine takes seconds."""
    with alone():  # any kernels are compiled here, where no time limit runs
        ask("-d", "niah", "--context", 200, "--cache-dir", "elsewhere")
    command = [sys.executable, "-m", "kvtui", "ask", "Why?", *flags]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    timed = [command[0], "-X", "importtime", *command[1:], "-d", "notes.txt", "--json", "--verbose"]
    monkeypatch.setenv("PYTHONPATH", str(sockets.PACKAGE.parent))
    with ThreadPoolExecutor() as pool:  # two first calls at once. They end only if the engine holds no pipe of theirs
        both = list(pool.map(lambda _: subprocess.run(timed, **streams, timeout=PATIENCE_S, check=True), range(2)))
    first, second = sorted((json.loads(each.stdout) for each in both), key=lambda each: -each["prefilled_tokens"])
    assert (first["engine"], second["engine"], second["prefilled_tokens"]) == ("kept", "kept", 0)
    assert sum(each.stderr.count("`kvtui stop`") for each in both) == 1
    assert not any(f" {name}\n" in each.stderr for each in both for name in ("torch", "numpy"))
    pid = hello().pid

    def both_ways(*arguments, **given):
        kept = ask(*arguments, **given)
        with alone():
            own = ask(*arguments, **given)
        assert (kept["engine"], own["engine"]) == ("kept", "caller")
        assert steady(kept) | {"prefilled_tokens": 0} == steady(own)
        return kept

    assert steady(both_ways()) == steady(second)
    both_ways("--temperature", 1, "--seed", 3)
    both_ways("--schema", '{"type": "boolean"}')
    assert both_ways("-d", "-", stdin=b"From a pipe.")["sources"][0]["file"] == "stdin"
    for arguments in (["-d", "notes.txt"], ["--context", 3], ["--threads", 9999], ["--schema", '{"type": "array"}']):
        kept = kvtui("ask", "Why?", *flags, *arguments)
        with alone():
            assert kvtui("ask", "Why?", *flags, *arguments) == kept
    with alone():
        unbroken = ask("--conversation", first["conversation"], question="And?")
    assert steady(ask("--conversation", second["conversation"], question="And?")) == steady(unbroken)
    recorded = []
    for way in (nullcontext, alone):
        with way():
            path = ask("-d", "notes.txt", "--record", f"run{len(recorded)}.kvrec")["recording"]
        with Recording(tmp_path / path) as recording:
            recorded.append((len(recording), replace(recording.settings, record=None)))
    assert recorded[0] == recorded[1] and recorded[0][0] == 8

    (other := tmp_path / "other[1]").mkdir()  # another working folder, changed files, and another model
    monkeypatch.chdir(other)
    shutil.copytree(tiny["qwen3"], "model")
    for price in ("10", "25"):
        (other / "notes.txt").write_text(f"It costs {price}.")
        assert both_ways("-d", "*.txt", "--cache-dir", "here")["sources"][0]["text"] == f"It costs {price}."
    assert both_ways("-d", "none")["sources"] == []
    assert both_ways("-d", "none", "--add", "notes.txt")["sources"][0]["text"] == "It costs 25."
    assert not any(json.loads(line)["in_use"] for line in kvtui("caches", "--json")[1].splitlines())
    from_root = write_model(tmp_path / "tiny.gguf", tiny_model("llama")).relative_to("/")
    assert "There is no file" in kvtui("ask", "Why?", "-m", from_root, *flags[2:], "-d", "notes.txt")[2]
    others = "-m", "model", *flags[2:], "-d", "notes.txt", "--json"
    assert json.loads(kvtui("ask", "Why?", *others)[1])["model"] == str(other / "model")

    endless = [*command[:-2], "-d", "notes.txt", "--schema", '{"type": "string", "minLength": 1500}', "-g", "1500"]
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would pass on ignoring it
    with subprocess.Popen(endless, **streams, process_group=0) as interrupted:
        signal.signal(signal.SIGINT, before)
        assert interrupted.stdout.read(1)
        os.killpg(interrupted.pid, signal.SIGINT)
        assert (interrupted.wait(PATIENCE_S), interrupted.stderr.read()) == (130, "")
    assert ask("--continue", question="And?")["answer"] == ask(question="And?")["answer"]  # that turn was undone

    cache = json.loads(kvtui("caches", "--json")[1].splitlines()[0])
    saved = Path(cache["folder"], "text.safetensors")
    saved.write_bytes(saved.read_bytes()[:-1] + b"?")
    status, _, err = kvtui("ask", "Why?", *flags)
    assert (status, "damaged" in err, cache["in_use"]) == (1, True, False)
    until(lambda: not is_running(pid))  # it has nothing open


def test_an_idle_engine_lets_its_cache_be_deleted_and_then_ends(kvtui, ask, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("KVTUI_KEEP", "0")
        assert (ask("-d", "notes.txt")["engine"], hello()) == ("caller", None)
    cache = json.loads(kvtui("caches", "--json")[1])
    idle = f"import types; self._context = types.SimpleNamespace(folder={cache['folder']!r}); call.emit(Ended())"
    monkeypatch.setattr(client, "_ENGINE", WITHOUT_A_MODEL.replace("call.emit(Ended())", idle))
    pid = int(ask()["answer"])
    assert kvtui("caches", "--delete", cache["fingerprint"])[0] == 0
    until(lambda: not is_running(pid))


def test_an_engine_stays_until_it_is_stopped_or_idle_for_long(kvtui, pid_of):
    assert kvtui("stop")[0] == 0
    pid = pid_of()
    assert pid_of() == pid
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (sockets.socket_folder(), sockets.socket_path("kept"))]
    assert modes == [0o700, 0o600]
    assert (kvtui("stop")[0], is_running(pid), list(sockets.socket_folder().iterdir())) == (0, False, [])
    pid = pid_of()
    assert pid_of("--keep", 0) == pid and not is_running(pid)
    pid = pid_of("--keep", "0.1s")
    until(lambda: not is_running(pid))


def test_a_killed_or_upgraded_engine_is_replaced(kvtui, flags, pid_of, monkeypatch):
    killed = pid_of()
    with monkeypatch.context() as patch:
        patch.setattr(client.Client, "_announce", lambda *_: os.kill(killed, signal.SIGKILL))
        status, _, err = kvtui("ask", "wait", *flags, "-d", "notes.txt")
    assert (status, "was stopped or killed" in err, sockets.socket_path("kept").exists()) == (1, True, True)
    old = pid_of()
    monkeypatch.setattr(sockets, "build_key", lambda: "newer")
    new = pid_of()
    assert len({killed, old, new}) == 3 and not is_running(old) and pid_of() == new


def test_editing_any_source_makes_another_build(tmp_path, monkeypatch):
    monkeypatch.setattr(sockets, "PACKAGE", tmp_path)
    (source := tmp_path / "deep" / "file.py").parent.mkdir()
    source.touch()
    before = sockets.build_key()
    os.utime(source, (1, 1))
    assert before != sockets.build_key() == sockets.build_key()


def test_an_engine_gets_the_paths_that_its_caller_meant(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = {"KVTUI_HOME": "/runs/10:30/home", "HF_HOME": "hub:old", "LD_LIBRARY_PATH": ":/opt/cuda/lib64"}
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    assert [sockets.variables()[name] for name in given] == [
        given["KVTUI_HOME"],
        f"{tmp_path}/hub:old",
        "/opt/cuda/lib64",
    ]
    monkeypatch.delenv("HF_HOME")
    here = sockets.environment_key()
    monkeypatch.chdir(tmp_path.parent)
    assert sockets.environment_key() == here


def test_a_file_on_the_callers_own_stdin_is_read_by_the_caller(tmp_path):
    for dataset, added in (("/dev/stdin", ()), ("none", (m.ToAdd("/dev/stdin", str(tmp_path)),))):
        question = Question(m.Settings(dataset=dataset), m.Ask("Why?", add=added), keep_s=1)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(client.Client, "_ask_kept", lambda *_: pytest.fail("an engine's stdin is not the caller's"))
            assert not client.Client(question, Job(), Mock(), Mock()).ask()


def test_a_reply_that_cannot_be_sent_ends_the_call_with_an_error():
    ours, theirs = map(sockets.Channel, socket.socketpair())
    with closing(ours), closing(theirs):
        call = Call(theirs, Question(m.Settings(), m.Ask("Why?")))
        (running := threading.Thread(target=call.run, daemon=True)).start()
        call.emit(m.Notice(object()))
        call.emit(Ended())
        last = ours.receive(20)
        ours.hang_up()
        running.join()
    assert last.error.startswith("Unexpected TypeError")


def test_a_long_question_waits_for_a_slow_reader():
    ours, theirs = map(sockets.Channel, socket.socketpair())
    with closing(ours), closing(theirs), ThreadPoolExecutor() as pool:
        theirs.send(Proceed())
        assert ours.receive(0.01) == Proceed()
        heard = pool.submit(lambda: (time.sleep(0.2), theirs.receive(20))[1])
        ours.send(question := Question(m.Settings(), m.Ask("é" * 900_000)))
        ours.hang_up(socket.SHUT_WR)
        assert heard.result() == question


def test_what_cannot_be_shared_runs_in_the_caller_and_only_an_idle_engine_gives_way(ask, pid_of, monkeypatch):
    pid = pid_of()
    with calling(m.Settings()) as busy:
        assert isinstance(busy.receive(), Opened)
        for flag in ("--no-history", "--trust-remote-code"):
            assert ask("-d", "notes.txt", flag)["engine"] == "caller"
        with monkeypatch.context() as patch:
            patch.setenv("HF_HUB_OFFLINE", "yes")
            assert ask()["engine"] == "caller"
    until(lambda: not hello().is_busy)
    sockets.claim_device("another device")
    assert is_running(pid)
    with monkeypatch.context() as patch:
        patch.setenv("KVTUI_HOME", "another home")
        assert ask("--no-history")["engine"] == "caller" and not is_running(pid)


def test_a_users_retriever_runs_in_the_caller(kvtui, flags, monkeypatch):
    monkeypatch.setitem(RETRIEVERS, "first", None)
    api.retriever("first")(lambda layer: lambda queries: queries.new_zeros(*queries.shape[:2], 1).long())
    status, out, err = kvtui("ask", "Why?", *flags[:6], "-d", "notes.txt", "-r", "first", "-g", 2, "--json")
    assert (status, json.loads(out)["engine"], hello()) == (0, "caller", None), err


@pytest.mark.parametrize("fault", ["mode", "link", "owner", "start"])
def test_without_a_private_folder_or_an_engine_the_caller_answers_and_warns(kvtui, flags, tmp_path, monkeypatch, fault):
    with monkeypatch.context() as patch:
        (folder := sockets.socket_folder()).rmdir()
        if fault == "link":
            folder.symlink_to(tmp_path)
        elif fault == "mode":
            folder.mkdir()
            folder.chmod(0o750)
        elif fault == "owner":
            patch.setattr(os, "getuid", lambda: 54321)
        else:
            patch.setattr(client, "_ENGINE", "raise SystemExit")
        try:
            status, out, err = kvtui("ask", "Why?", *flags, "-d", "notes.txt", "--json")
        finally:
            folder.unlink() if fault == "link" else shutil.rmtree(folder, ignore_errors=True)
    assert (status, json.loads(out)["engine"], "Warning: No engine" in err) == (0, "caller", True)


def test_a_folder_whose_path_is_too_long_for_a_socket_is_passed_over(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", short := os.environ["XDG_RUNTIME_DIR"])
    (long := tmp_path / ("x" * 100)).mkdir()
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(long))
    assert sockets.socket_folder().parent == Path(short)


def test_what_is_no_message_harms_no_engine(pid_of):
    pid = pid_of()
    for data in (b"\xff\n", b'{"type": "Question"}\n', b"["):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(sockets.socket_path("kept")))
            connection.sendall(data)
    assert pid_of() == pid


def test_durations_are_read_as_people_write_them():
    assert [parse_duration(each) for each in ("0", "90", "90s", "5m", "1.5H")] == [0, 90, 90, 300, 5400]
    for wrong in ("", "-1", "5 days", "inf"):
        with pytest.raises(UsageError):
            parse_duration(wrong)


def test_a_kept_engine_rests_without_its_arena_and_keeps_to_its_device(settings_for, device, monkeypatch):
    settings, session = settings_for(retriever="stream", device=str(device)), Session()
    call = Mock(question=Question(settings, m.Ask("Why?")), stop=threading.Event())
    assert answer_as_owner(call, session) == Ended()
    streaming = weakref.ref(session.cache.pool.get(session.settings, Job()))
    session.rest()
    assert (streaming(), session.conversation.turns) == (None, [])
    assert answer_as_owner(call, session) == Ended()
    first, second = (each.args[0] for each in call.emit.call_args_list if isinstance(each.args[0], m.Answered))
    assert first.answer == second.answer
    monkeypatch.setattr("kvtui.session.answering.choose_backend", lambda name: "another")
    assert answer_as_owner(call, session) == Declined()


@contextmanager
def running_app(settings):
    """Yields a function that runs a command, and gives its events."""
    engine, events = Engine(settings.device, kind="app"), queue.Queue()

    def do(command):
        engine.send(command)
        heard = [events.get(timeout=PATIENCE_S)]
        while not isinstance(heard[-1], m.Done):
            heard.append(events.get(timeout=PATIENCE_S))
        assert heard[-1].outcome == "ok", heard[-1].traceback
        return heard

    engine.start(events.put)
    with closing(engine):
        do(m.Open(settings, build=True))
        yield do
        assert events.empty()
    assert not list(sockets.socket_folder().iterdir())


def answer_in(events):
    return next(event.answer for event in events if isinstance(event, m.Answered))


def test_the_app_lends_its_model_and_its_own_conversation_goes_on(kvtui, flags, alone, settings_for, tiny, device):
    settings = settings_for(temperature=1.0, seed=1, device=str(device))
    flags = [str(device) if word == "cpu" else word for word in flags]

    def ask(*arguments):
        return json.loads(kvtui("ask", "Why?", *flags, *arguments, "--json")[1])

    with alone():
        with running_app(settings) as do:
            expected = [answer_in(do(m.Ask(question))) for question in ("One?", "Two?")]
        own = [steady(ask("-d", text)) for text in (settings.dataset, "notes.txt", "notes.txt")]
    with running_app(settings) as do:
        assert answer_in(do(m.Ask("One?"))) == expected[0]
        lent = [ask("-d", text) for text in (settings.dataset, "notes.txt")]
        assert [each["engine"] for each in lent] == ["app", "app"] and list(map(steady, lent)) == own[::2]
        assert kvtui("ask", "Why?", *flags, "--context", 3)[0] == 1
        for other in (["-m", tiny["qwen3"], *flags[2:]], [*flags[:2], *flags[4:]]):  # another model, another dtype
            assert json.loads(kvtui("ask", "Why?", *other, "--keep", 0, "--json")[1]).get("engine") == "caller"
        assert kvtui("stop")[0] == 0
        events = do(m.Ask("Two?"))
        assert answer_in(events) == expected[1] and not any(isinstance(each, m.Ready | m.Closed) for each in events)


def test_the_app_lends_a_model_by_the_full_name_that_its_caches_have(kvtui, flags, settings_for, tmp_path):
    (tmp_path / "model").mkdir()
    write_model(tmp_path / "model" / "tiny.gguf", tiny_model("llama"))
    with running_app(settings_for(model=str(tmp_path / "model"), length=100)):
        status, out, err = kvtui("ask", "Why?", *flags[2:], "--keep", 0, "--json")
    assert (status, json.loads(out)["engine"]) == (0, "app"), err


@pytest.mark.parametrize("stage", ["prefill", "answer"])
def test_the_apps_user_does_not_wait_for_a_caller_even_one_that_reads_nothing(kvtui, settings_for, monkeypatch, stage):
    settings, theirs, emit = settings_for(), settings_for(length=900, max_new_tokens=40), Call.emit
    reached, order = threading.Event(), []
    with running_app(settings) as do:

        def pause_until_the_user_asks(call, message):
            is_there = getattr(message, "stage", "") == stage or isinstance(message, m.Tokens)
            if is_there and not reached.is_set():
                reached.set()
                until(lambda: order)
            order.extend(["caller"] * isinstance(message, m.Answered))
            emit(call, message)

        send, execute = Engine.send, Engine._execute
        monkeypatch.setattr(Call, "emit", pause_until_the_user_asks)
        monkeypatch.setattr(Engine, "send", lambda *given: (send(*given), order.append("sent")))
        monkeypatch.setattr(Engine, "_execute", lambda *given: (execute(*given), order.append("user")))
        with calling(theirs, "Why?", sockets.socket_path(str(os.getpid()))) as channel:
            assert reached.wait(PATIENCE_S)
            do(m.Ask("One?"))
            until(lambda: "caller" in order)
            while not isinstance(last := channel.receive(), Ended):
                assert last is not None
    assert (order, last.error) == (["sent", "user", "caller"], "")


def test_an_app_that_is_still_loading_the_model_is_waited_for(ask, settings_for, monkeypatch):
    engine, load = Engine("cpu", kind="app"), Session.open
    monkeypatch.setattr(Session, "open", lambda *given, **named: (until(lambda: engine._calls), load(*given, **named)))
    engine.send(m.Open(settings_for(), build=True))
    with closing(engine):
        engine.start(lambda event: None)
        until(sockets.socket_path(str(os.getpid())).exists)
        assert ask("-d", "notes.txt")["engine"] == "app"


def test_the_server_lends_its_model_and_serves_on(ask, alone, settings_for):
    settings, events = replace(settings_for(), max_new_tokens=4), queue.Queue()
    with closing(Engine(host=Host(None, settings, False, None), kind="server")) as engine:
        endpoint = engine.start_serving(lambda event: None)
        lent = ask("-d", "notes.txt")
        endpoint.submit(Request(list(range(40, 80)), settings, events.put, ignore_end=True))
        until(lambda: isinstance(events.get(timeout=PATIENCE_S), m.Answered))
    with alone():
        assert (lent["engine"], steady(lent) | {"prefilled_tokens": 0}) == ("server", steady(ask("-d", "notes.txt")))
