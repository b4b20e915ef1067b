"""The process that compiles a first run's kernels."""

import sys
from unittest.mock import Mock

from kvtui.backends.cpu import precompile, threads
from kvtui.job import Job
from kvtui.session.session import Session


def test_it_compiles_the_kernels_of_a_default_answer_but_for_a_layers_small_ones(settings_for, monkeypatch):
    monkeypatch.setattr(threads, "_compiled", compiled := Mock(wraps=threads._compiled))
    (session := Session()).watching = True
    session.open(settings_for(retriever="native+tailq", dtype="bfloat16"), Job())
    session.ask("Why?", Job())
    left = {call.args[0] for call in compiled.call_args_list} - set(precompile.tasks())
    assert {kernel.py_func.__module__ for kernel in left} == {"kvtui.backends.cpu.layer"}


def test_it_is_started_until_it_has_finished_once(tmp_path, monkeypatch):
    monkeypatch.setattr(precompile, "_mark", lambda kernel: tmp_path / "mark")
    for name in ("subprocess", "atexit", "threads", "threading", "os", "gc"):
        monkeypatch.setattr(precompile, name, Mock())
    start, started = precompile.start.__wrapped__, precompile.subprocess.Popen
    start()
    assert started.call_args.args[0][0] == sys.executable
    precompile.main()
    start()
    assert (started.call_count, precompile.threads._compiled.call_count) == (1, len(precompile.tasks()))
