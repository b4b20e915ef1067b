"""Lists of settings, going on after a kill, repeating a row, and the plots."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pandas
import pytest

import kvtui
from kvtui.eval import fidelity, tasks
from kvtui.retrieval import registry
from kvtui.sweep import evaluation, journal, plot, speed
from kvtui.sweep.design import split_lengths
from tests.tiny import prose


@pytest.fixture
def usual(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("KVTUI_CACHE", str(tmp_path / "cache"))
    (text := tmp_path / "-my notes.txt").write_text(prose(700))
    return {"model": tiny["llama"], "dataset": text, "device": "cpu", "dtype": "float32", "max_new_tokens": 4}


@pytest.fixture
def command(usual, capsys):
    def call(line, status=0):
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in usual.items()]
        with pytest.raises(SystemExit) as ended:
            kvtui.main(shlex.split(line)[1:] if line.startswith("kvtui") else [*shlex.split(line), *flags])
        assert ended.value.code == status
        return capsys.readouterr().out

    return call


def rows_of(out):
    return [json.loads(line) for line in out.splitlines()]


def counting(monkeypatch, owner, name, stop_at=None):
    """Counts the calls of a function, and interrupts one of them."""
    calls, real = [], getattr(owner, name)

    def counted(*arguments, **options):
        calls.append(arguments)
        if len(calls) == stop_at:
            raise KeyboardInterrupt
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, counted)
    return calls


def test_lengths_are_a_list_unless_they_are_one_number():
    counts = {"8k,32k": 2, "256,512": 2, "512,1024": 2, "8,192": 1, "131,072": 1, "1,048,576": 1}
    assert {text: len(split_lengths(text)) for text in counts} == counts


def test_a_sweep_shares_its_reference_and_each_row_is_what_its_own_command_gives(command, monkeypatch):
    answers = counting(monkeypatch, fidelity.LoadedContext, "answer_alone")
    lists = "-n 8,32 --tolerance 0.1,0.001 --context 300,600 --system '-Be $brief' --tokens 8 --json"
    rows = rows_of(command(f"eval -r full,topk,native+tailq {lists}"))
    table = pandas.json_normalize(rows)
    assert list(table["context_tokens"]) == [300] * 5 + [600] * 5
    assert list(table["rows_read"][:3]) == [300, 8, 32] and list(table["tolerance"][3:5]) == [0.1, 0.001]
    assert table["kl.mean"][1] > table["kl.mean"][2] and table["kl.mean"][3] > table["kl.mean"][4]
    assert len(answers) == 2 * 2
    for row in (rows[1], rows[8]):
        assert rows_of(command(row["repeat"]["command"])) == [row]
    assert json.loads(json.dumps(kvtui.evaluate(**rows[4]["repeat"]["options"]))) == [rows[4]]


def test_tailm_is_fitted_for_each_n(usual):
    rows = kvtui.evaluate(**usual, retriever="topk+tailm", n_retrieved=[8, 32], prompts=["Why?"])
    assert [row["n_retrieved"] for row in rows] == [8, 32]
    assert rows[0]["repeat"]["command"] is None and kvtui.evaluate(**rows[0]["repeat"]["options"]) == rows[:1]


def test_questions_that_share_a_pass_get_the_answers_that_they_get_alone(usual, monkeypatch):
    usual |= {"dataset": None, "task": "variables", "context": 2000, "questions": 3, "retriever": "full,native+tailq"}
    prefills = counting(monkeypatch, evaluation.Session, "load")
    together = kvtui.evaluate(**usual)
    assert len(prefills) == 1 and together[0]["rows_read"] == together[0]["context_tokens"] > together[1]["rows_read"]
    monkeypatch.setattr(evaluation, "_QUESTIONS_AT_ONCE", 1)
    assert [row["answers"] for row in kvtui.evaluate(**usual)] == [row["answers"] for row in together]


KILLED = """
import os, signal, sys, kvtui
from kvtui.eval import fidelity
real, calls = fidelity._score, []
def score(*arguments):
    calls.append(1)
    if len(calls) == 4:
        os.kill(os.getpid(), signal.SIGKILL)
    return real(*arguments)
fidelity._score = score
kvtui.main()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_killed_sweep_goes_on_and_gives_the_same_rows(usual, command, tmp_path, monkeypatch):
    line = "eval -r topk,window -n 8,32 --context 300,600 --tokens 8 --json"
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in usual.items()]
    killed = subprocess.run([sys.executable, "-c", KILLED, *line.split(), *flags], capture_output=True, text=True)
    assert (killed.returncode, len(rows_of(killed.stdout))) == (-9, 4), killed.stderr
    (path,) = tmp_path.glob("cache/.sweep-*/journal.jsonl")
    path.write_text(path.read_text() + '\n[1, "cut sho')
    scored = counting(monkeypatch, fidelity, "_score")
    resumed = rows_of(command(line))
    assert len(scored) == 1 and not path.parent.exists()
    assert resumed == rows_of(command(line)) and len(scored) == 1 + 4


@pytest.mark.parametrize("change", ["nothing", "text", "setting", "version"])
def test_it_goes_on_only_with_the_same_inputs_settings_and_code(usual, monkeypatch, change):
    usual |= {"retriever": "window", "tokens": 8}
    scored = counting(monkeypatch, fidelity, "_score", stop_at=2)
    with pytest.raises(KeyboardInterrupt):
        kvtui.evaluate(**usual)
    if change == "text":
        usual["dataset"].write_text(prose(700)[:-9] + "Other end")
    elif change == "setting":
        usual["n_retrieved"] = 9
    elif change == "version":
        monkeypatch.setitem(journal.versions(), "kvtui", "0.2.0")
    kvtui.evaluate(**usual)
    assert len(scored) == (3 if change == "nothing" else 4)


def test_a_retriever_of_ones_own_is_known_by_its_file_and_a_closure_never(usual, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(registry.RETRIEVERS, "mine", None)  # so that it is removed afterwards
    (file := tmp_path / "sweep_mine.py").write_text("def top(it): return lambda q: (q @ it.keys.mT).topk(it.n).indices")
    registry.register("mine", "", "sweep_mine:top")

    def scored_after(change):
        with monkeypatch.context() as patch:
            calls = counting(patch, fidelity, "_score", stop_at=2)
            with pytest.raises(KeyboardInterrupt):
                kvtui.evaluate(**usual, retriever="mine", tokens=8)
            change()
            kvtui.evaluate(**usual, retriever="mine", tokens=8)
        return len(calls) - 2

    assert scored_after(lambda: None) == 1
    assert scored_after(lambda: file.write_text(file.read_text() + "  # edited")) == 2
    registry.register("mine", "", lambda layer: sys.modules["sweep_mine"].top(layer))
    assert scored_after(lambda: None) == 2


def test_a_task_goes_on_without_the_prefills_that_it_has_finished(usual, command, tmp_path, monkeypatch):
    rows = [{"input": f"{prose(size)}\nQuestion: Who?", "outputs": ["e"]} for size in (200, 300)]
    (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    del usual["dataset"]
    line = f"eval --task {path} -r full,window -n 8,32 --plot {tmp_path / 'score.png'} --json"
    asked, prefills = counting(monkeypatch, tasks, "ask", stop_at=5), counting(monkeypatch, evaluation.Session, "load")
    command(line, status=130)
    _, _, wide = rows_of(command(line))
    assert (len(asked), len(prefills), (tmp_path / "score.png").exists()) == (7, 3, True)
    assert rows_of(command(wide["repeat"]["command"])) == [wide | {"versus_full": None}]


def test_bench_sweeps_goes_on_and_names_a_command_for_each_row(command, monkeypatch):
    line = "bench -r window,full -n 8,32 --context 300,600 --repeats 1 --json"
    timed = counting(monkeypatch, speed, "time_retriever", stop_at=5)
    before, rows = rows_of(command(line, status=130)), rows_of(command(line))
    assert (rows[:4], len(timed)) == (before, 7)
    assert [row["rows_read"] for row in rows] == [8, 32, 300, 8, 32, 600]
    (again,) = rows_of(command(rows[3]["repeat"]["command"]))
    assert (again["repeat"], again["rows_read"], again["new_tokens"]) == (rows[3]["repeat"], 8, 4)


def test_the_plot_shows_each_curve_with_its_errors_and_the_noise_floor(command, tmp_path, monkeypatch):
    saved = counting(monkeypatch, plot, "save_image")
    out = command(f"eval -r full,topk,window -n 8,32,128 --tokens 8 --plot {tmp_path / 'kl.svg'}")
    assert all(shown in out for shown in ("topk n=32", "o topk   x window   ┄ noise floor", "full is 0", "┄┄┄"))
    assert all(shown in Path(tmp_path, "kl.svg").read_text() for shown in ("noise floor", "rows read", "window"))
    _, *rows = rows_of(command("eval -r full,topk -n 8,32,128 --tokens 8 --json"))
    (panel,) = saved[0][0].panels
    kls = [(row["rows_read"], row["kl"]["mean"], row["kl"]["mean"] + row["kl"]["stderr"]) for row in rows]
    assert ([(each.x, each.y, each.high) for each in panel.series["topk"]], panel.level) == (
        kls,
        rows[0]["noise_floor"],
    )
