import io
import json
import os
import shutil
import subprocess
import sys

import pytest
from safetensors.torch import load_file

from kvtui.cli import run
from kvtui.messages import Sampling
from kvtui.units import parse_bytes, parse_tokens
from tests.qdrant_server import qdrant_server
from tests.tiny import prose

KL_FIELDS = {"mean", "stderr", "max", "p999", "p99", "p95", "p90", "median", "p10", "p5", "p1", "p01", "min"}


@pytest.fixture
def kvtui(tiny, tmp_path, capsys, monkeypatch):
    """Runs the command line on a tiny model; gives the exit status, stdout and stderr."""
    (text := tmp_path / "notes [1].txt").write_text(prose(700))
    monkeypatch.setenv("KVTUI_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("QDRANT_URL", raising=False)

    def call(*arguments, stdin=b"", dataset=text):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        defaults = {"-m": tiny["llama"], "-d": dataset, "-g": 6, "--device": "cpu"}
        extra = [
            str(word) for flag, value in defaults.items() if flag not in arguments and value for word in (flag, value)
        ]
        return run([*map(str, arguments), *extra]), *capsys.readouterr()

    return call


def lines(out):
    return [json.loads(line) for line in out.split("\n") if line]


def test_a_pipe_prefills_once_and_answers_each_line_on_its_own(kvtui):
    status, out, _ = kvtui("--json", stdin=b"One?\n\nTwo?\nOne?\n")
    first, second, third = lines(out)
    assert (status, second["prompt"], first["retriever"], first["new_tokens"]) == (0, "Two?", "native+tailq", 6)
    assert first["answer"] == third["answer"]
    assert first["rounds"] + first["accepted_tokens"] == 6 and first["accepted_tokens"] <= first["drafted_tokens"]
    assert first["prefilled_tokens"] == first["context_tokens"] > 700
    assert min(first["first_token_s"], first["tokens_per_s"]) > 0
    assert lines(kvtui("--json", stdin=b"One?")[1])[0]["prefilled_tokens"] == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_prompts_are_read_as_people_save_them(kvtui, encoding):
    out = kvtui("--json", "-r", "full", stdin="Où est le café?\r\n\r\n  Two?  \r\n".encode(encoding))[1]
    assert [line["prompt"] for line in lines(out)] == ["Où est le café?", "Two?"]


def test_empty_input_only_prefills(kvtui, tmp_path):
    assert kvtui("-r", "full")[:2] == (0, "")
    assert len(list(tmp_path.glob("cache/*/llama/*/manifest.json"))) == 1


def test_plain_answers_carry_no_control_characters(kvtui):
    status, out, _ = kvtui("-r", "full", "-g", 300, "--temperature", 9, "--seed", 0, stdin=b"One?\nTwo?\n")
    assert status == 0
    assert len(out) > 100
    assert not [character for character in out if character < " " and character not in "\n\t"]


@pytest.mark.parametrize(("arguments", "message"), [
    (["-r", "natve"], "Did you mean native?"), (["-r", "full+tailm"], "full does not take +tailm"),
    (["-r", "topk+tailq"], "Use +tailm"), (["-r", "native+tailq+tailm"], "two tails"),
    (["-r", "native+tailq", "--tailm"], "--tailm has no effect"),
    (["-r", "stream+q4+q8"], "two formats"), (["-r", "full", "-n", "64"], "-n has no effect"),
    (["-r", "window", "--tailm"], "--tailm has no effect"), (["-r", "native", "--tailm-check"], "no effect"),
    (["--resident-tokens", "0"], "no effect"), (["-r", "full,topk"], "one retriever"), (["-n", "0"], "n is 0"),
    (["--context", "lots"], "128k"), (["--arena", "big"], "512MiB"), (["--temperature", "-1"], "temperature"),
    (["--device", "tpu"], "cpu, cuda"), (["--dtype", "int3"], "bfloat16"), (["--bogus"], "--bogus"),
    (["eval", "--task", "needles", "--text", "x"], "one of"), (["eval", "--tokens", "0"], "1 or more"),
    (["eval", "-n", "8,x"], "like 64,256"), (["bench", "--tolerance", "0.1,2"], "tolerance is 2"),
    (["eval", "--plot", "kl.gif"], ".png or .svg"), (["-n", "8,16"], "8,16"),
    (["eval", "-d", "none"], "nothing to measure"),
    (["bench", "-g", "1"], "2 or more"), (["bench", "--synthetic"], "no text"),
    (["-r", "edge+proj"], "Use hnsw+proj"), (["-r", "edge", "--proj"], "Use hnsw+proj"), (["--proj"], "no effect"),
    (["-r", "topk", "--no-retriever.exact"], "no effect"), (["-r", "edge", "--retriever.hnsw-ef", "9"], "no effect"),
    (["-r", "hnsw", "--retriever.hnsw-ef", "0"], "ef is 0"), (["-r", "qdrant"], "no default address"),
    (["--upsert"], "no effect"), (["--skip-prefill"], "has none"), (["--edge-only", "a", "-r", "hnsw"], "-r edge"),
    (["--temperature", "0", "--top-k", "5"], "--top-k has no effect"),
    (["--temperature", "0", "--min-p", "0.1"], "--min-p has no effect"),
    (["--temperature", "1", "--top-k", "-1"], "top-k is -1"), (["--temperature", "1", "--min-p", "nan"], "is nan"),
    (["--presence-penalty", "nan"], "-2 to 2"), (["--frequency-penalty", "-3"], "-2 to 2"),
    (["--repeat-penalty", "0"], "0.1 to 10"), (["eval", "--repeat-penalty", "2"], "Leave out --repeat-penalty."),
])  # fmt: skip
def test_wrong_usage_exits_2_with_the_way_out(kvtui, arguments, message):
    status, out, err = kvtui(*arguments)
    assert (status, out) == (2, "")
    assert message in err


def test_a_failure_exits_1_with_its_cause_and_no_traceback(kvtui, tmp_path):
    (tmp_path / "empty.txt").write_text("\n\n")
    for arguments, message in [
        (["-d", tmp_path / "missing"], "missing"),
        (["-d", tmp_path / "empty.txt"], "no text"),
        (["-m", tmp_path], "neither a config.json nor a GGUF file"),
        (["-m", "not/a/model/name"], "neither a folder nor a model"),
        (["-d", "niah", "--context", "1m"], "too long"),
        (["--cache-dir", tmp_path / "empty.txt"], "Cannot write"),
        (["eval", "--task", "squad"], "no squad questions"),
        (["eval", "--prompts", tmp_path / "empty.txt"], "no questions"),
    ]:
        status, out, err = kvtui(*arguments)
        assert (status, out, message in err, "Traceback" in err) == (1, "", True, False), err
    assert "Traceback" in kvtui("-d", tmp_path / "missing", "--debug")[2]


def test_eval_reports_every_field_of_the_contract(kvtui):
    out = kvtui(
        "eval", "-r", "full,topk,stream", "--resident-tokens", 0, "--tokens", 20, "--dtype", "float32", "--json"
    )[1]
    full, topk, stream = lines(out)
    assert set(full["kl"]) == KL_FIELDS
    assert (full["kl"]["max"], full["same_top"], full["ppl_ratio"], full["rms_delta_p"]) == (0, 1, 1, 0)
    assert (full["recall"], topk["recall"], full["streamed_bytes"]) == (None, pytest.approx(1, abs=1e-3), 0)
    assert full["scored_tokens"] >= 20
    assert stream["kl"]["max"] < 1e-8 < topk["kl"]["mean"]
    assert stream["streamed_bytes"] > 0


def test_eval_prints_tables(kvtui, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("One?\nTwo?\n")
    out = kvtui("eval", "-r", "window", "--prompts", prompts)[1]
    assert all(part in out for part in ("12 scored", "KL 99.9%", "Worst tokens of window"))
    out = kvtui("eval", "--task", "needles", "-r", "full,window", "--context", 3000, "-g", 2, dataset="niah")[1]
    assert out.count("missed") == 2 * 15  # random weights find nothing
    assert "multi-value" in out
    assert "Difference from full" in out


def test_eval_gives_each_row_its_own_context(kvtui, tmp_path):
    rows = [{"input": f"{prose(size)}\nQuestion: Who?", "outputs": ["Ada"]} for size in (300, 600)]
    (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    status, out, err = kvtui("eval", "--task", path, "-r", "full,window", "--json", dataset=None)
    assert status == 0, err
    full, window = lines(out)
    assert (full["versus_full"], window["versus_full"]["mean"], window["questions"]) == (None, 0, 2)
    assert not list((tmp_path / "cache").iterdir())
    (alone := tmp_path / "alone.txt").write_text(prose(600))
    piped = lines(kvtui("-r", "full", "--json", stdin=b"Question: Who?", dataset=alone)[1])[0]
    assert full["answers"][1]["answer"] == piped["answer"].strip()
    status, _, err = kvtui("eval", "--task", path, "--context", piped["context_tokens"] - 20, dataset=None)
    assert (status, "Line 2" in err, "--context" in err) == (1, True, True)
    assert kvtui("eval", "--task", path)[0] == kvtui("eval", "--task", "nedles", dataset=None)[0] == 2


@pytest.mark.parametrize(("task", "context"), [("variables", 2000), ("words", 4500)])
def test_eval_generates_rows(kvtui, task, context):
    status, out, err = kvtui("eval", "--task", task, "--context", context, "--questions", 2, dataset=None)
    assert (status, f"{task}: 2 questions" in out, "95% interval" in out) == (0, True, True), err


def test_eval_grades_squad_files(kvtui, tmp_path):
    question = {"id": "1", "question": "Who?", "answers": [{"text": "Ada", "answer_start": 0}]}
    paragraphs = [{"context": "Ada wrote it.", "qas": [question]}]
    (path := tmp_path / "squad.json").write_text(json.dumps({"data": [{"title": "T", "paragraphs": paragraphs}]}))
    (result,) = lines(kvtui("eval", "--task", "squad", "-r", "full", "--json", dataset=path)[1])
    assert (result["questions"], result["f1"], result["answers"][0]["expected"]) == (1, 0, ["Ada"])


def test_bench_times_retrievers_and_the_peer_on_a_synthetic_cache(kvtui, tiny, tmp_path):
    arguments = ["bench", "-m", tiny["qwen3.5"], "--synthetic", "--context", "40k", "--repeats", 1, "--arena", "4M"]
    results = lines(kvtui(*arguments, "-r", "native+tailm,stream,transformers", "--json", dataset=None)[1])
    assert [each["retriever"] for each in results] == ["native+tailm", "stream", "transformers"]
    for each in results:
        assert (each["context_tokens"], each["synthetic"], each["peak_device_bytes"]) == (40960, True, 0)
        assert min(each["tokens_per_s"], each["first_token_s"], each["peak_ram_bytes"]) > 0
    assert results[1]["streamed_bytes"] == 6 * results[1]["paging"]["streamed_tokens"] * 2 * 2 * 2 * 64 * 2
    native, stream, peer = (each["breakdown"] for each in results)
    assert (list(stream["seconds"]), stream["floor_s"], peer) == (["weights", "attention", "rest"], None, None)
    assert list(native["seconds"]) == ["weights", "scan", "select", "gather", "tail", "rest"]
    assert min(*(native["seconds"][part] for part in ("weights", "scan", "rest")), native["floor_s"]) > 0
    stored = load_file(f"{tiny['qwen3.5']}/model.safetensors").items()
    weights = sum(2 * each.numel() for name, each in stored if each.dim() == 2 and "embed" not in name)
    assert native["read_bytes"] == weights + 2 * 2 * (40960 * (64 // 2 + 4) + 40960 // 256 * 64 * 4)
    assert not list(tmp_path.glob("cache/**/*.*"))
    assert "synthetic cache" in kvtui(*arguments, "-r", "window", dataset=None)[1]


def test_bench_plots_several_lengths_and_never_overwrites(kvtui, tmp_path):
    arguments = "bench", "--synthetic", "--context", "300,2k", "--repeats", 1, "-r", "window,full", "--plot"
    status, out, _ = kvtui(*arguments, image := tmp_path / "speed.svg", dataset=None)
    assert status == 0
    assert all(shown in out for shown in ("300 tokens, synthetic", "2,048 tokens, synthetic", "o window   x full"))
    drawn = image.read_text()
    assert all(shown in drawn for shown in ("synthetic cache", "window", "2,048"))
    assert (kvtui(*arguments, image, dataset=None)[0], image.read_text()) == (2, drawn)


LLAMA_BENCH = """
import json, sys
given = dict(zip(sys.argv[1::2], sys.argv[2::2]))
if open(given["-m"]).read() != "GGUF":
    sys.exit("llama_bench: error: failed to load model")
assert (given["-d"], given["-fa"], given["-ngl"], given["-o"]) == ("512", "0,1", "0", "jsonl"), given
for flash, seconds, rates in ((0, 0.5, [9, 30, 10]), (1, 0.25, [12, 11, 13])):
    for tokens in (0, int(given["-n"])):
        test = {"model_type": "llama 1B F16", "backends": "CPU", "flash_attn": flash, "n_gen": tokens}
        print(json.dumps(test | {"samples_ns": [int(seconds * 1e9)], "samples_ts": rates if tokens else [500]}))
"""


def test_bench_reports_llama_cpp_at_its_better_setting_and_passes_on_its_errors(kvtui, tmp_path, monkeypatch):
    (gguf := tmp_path / "a model.gguf").write_text("GGUF")
    monkeypatch.setenv("PATH", str(tmp_path))

    def bench(*more):
        return kvtui("bench", "--context", 512, "-r", "llama.cpp", "--json", *more)

    assert bench()[0] == 2
    assert "llama-bench is not on the PATH" in bench("--gguf", gguf)[2]
    (program := tmp_path / "llama-bench").write_text(f"#!{sys.executable}{LLAMA_BENCH}")
    program.chmod(0o755)
    (found,) = lines(bench("--gguf", gguf)[1])
    assert (found["tokens_per_s"], found["first_token_s"], found["new_tokens"]) == (12, 0.25, 6)
    assert found["kernel"] == "llama 1B F16 on CPU, flash attention on"
    gguf.write_text("something else")
    assert "status 1: llama_bench: error: failed to load model" in bench("--gguf", gguf)[2]


LLAMA_SERVER = """
import http.server, json, os, sys
def given(flag):
    return sys.argv[sys.argv.index(flag) + 1]
assert [given(each) for each in ("--spec-type", "--spec-draft-n-max", "--spec-synth-len", "-np", "-ctk")] == [
    "draft-mtp", "3", "2.5", "2", "q4_0"
]
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self, reply=None):
        self.send_response(200 if self.headers["Authorization"] == "Bearer " + os.environ["LLAMA_API_KEY"] else 401)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        assert len(body["prompt"]) == 512
        self.do_GET([{"timings": {"predicted_n": 101, "predicted_ms": 2000, "draft_n_accepted": 60}}] * body["n_cmpl"])
http.server.HTTPServer((given("--host"), int(given("--port"))), Handler).serve_forever()
"""


def test_bench_gives_both_programs_the_same_clients_and_set_acceptance_and_says_so(kvtui, tmp_path, monkeypatch):
    (gguf := tmp_path / "model.gguf").write_text("GGUF")
    (program := tmp_path / "llama-server").write_text(f"#!{sys.executable}{LLAMA_SERVER}")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    arguments = "bench", "--context", 512, "--repeats", 1, "-g", 100, "--accept", 2.5, "--clients", 2
    peer = "-r", "full,llama.cpp", "--gguf", gguf, "--llama-args", "-ctk q4_0"
    ours, theirs = lines(kvtui(*arguments, *peer, "--json")[1])
    assert [(each["accept"], each["clients"]) for each in (ours, theirs)] == [(2.5, 2)] * 2
    assert (theirs["tokens_per_s"], theirs["round_s"], theirs["tokens_per_round"]) == (100, 0.05, 2.5)
    assert ours["tokens_per_round"] == pytest.approx(2.5, abs=0.2)
    assert ours["tokens_per_s"] == pytest.approx(2 * ours["tokens_per_round"] / ours["round_s"])
    assert "acceptance set to 2.5 tokens a round" in kvtui(*arguments, "-r", "full")[1]
    for wrong, why in ((("--draft-tokens", 1), "from 1 to 2 tokens"), (("--draft-tokens", 9), "need 20 tokens")):
        status, _, err = kvtui(*arguments, *wrong)
        assert (status, why in err) == (2, True)


def test_sampling_flags_become_settings(kvtui, monkeypatch):
    chosen = {"temperature": 0.7, "top_k": 40, "top_p": 0.9, "min_p": 0.05, "seed": 0}
    penalties = {"presence_penalty": 0.5, "frequency_penalty": -0.25, "repeat_penalty": 1.1}
    found = []
    monkeypatch.setattr("kvtui.cli.pipe.run_pipe", lambda settings, *_: found.append(settings.sampling))
    for given in ({}, penalties, chosen | penalties):
        kvtui(*(word for name, value in given.items() for word in (f"--{name.replace('_', '-')}", value)))
    assert found == [Sampling(temperature=0), Sampling(**penalties), Sampling(**chosen, **penalties)]


def test_flags_stand_for_modifiers(kvtui):
    flags = "--no-retriever.exact", "--proj", "--retriever.hnsw-ef", 200, "--json"
    (answer,) = lines(kvtui("-r", "native", *flags, stdin=b"One?")[1])
    assert (answer["retriever"], answer["kernel"]) == ("hnsw+proj", "hnswlib on the CPU, ef 200, one token a pass")


def test_indexes_are_built_checked_and_repaired_without_the_model(kvtui, tmp_path, monkeypatch):
    assert "no saved cache" in kvtui("-r", "hnsw", "--skip-prefill")[2]
    kvtui("--tailm")  # its gate records the answers that a graph's recall is measured on
    monkeypatch.setattr("kvtui.session.fitting.load_model", None)
    graphs, shards = lines(kvtui("-r", "hnsw+proj,edge", "--skip-prefill", "--json")[1])
    assert ("after projection edges" in graphs["report"], "Built 4 of 4" in shards["report"]) == (True, True)
    assert kvtui("--edge-check")[:2] == (0, "Every shard is whole.\n")
    shutil.rmtree(next(tmp_path.glob("cache/*/*/*/edge/layer01_head0")))
    status, out, _ = kvtui("--edge-check", "--json")
    assert (status, list(lines(out)[0]["faults"])) == (1, ["layer01_head0"])
    assert "Built 1 of 4" in kvtui("--edge-only", "layer01_head0")[2]
    assert kvtui("--edge-only", "layer99_head0")[0] == 2


def test_a_cache_goes_to_a_server_only_when_asked_and_its_key_is_written_nowhere(kvtui, tmp_path):
    with qdrant_server("hunter2") as server:
        flags = "--url", server.url, "--api-key", "hunter2", "--dtype", "float32", "--json", "--debug"
        refused = kvtui("-r", "qdrant", *flags)
        assert (refused[0], "--upsert" in refused[2]) == (1, True)
        record = "--record", tmp_path / "run.kvrec"
        answered = kvtui("-r", "qdrant", "--upsert", *flags, *record, stdin=b"One?")
        scored = kvtui("eval", "-r", "topk,qdrant,edge", "--tokens", 6, *flags)
    topk, *others = (each["kl"]["mean"] for each in lines(scored[1]))
    assert (answered[0], others) == (0, [pytest.approx(topk, rel=0.01)] * 2)
    assert "hunter2" not in f"{refused} {answered} {scored}"
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


def test_the_window_does_not_wait_for_torch():
    heavy = {"torch", "transformers", "numba", "plotext", "matplotlib", "hnswlib"}
    code = f"import sys, kvtui.cli.commands, kvtui.cli.screen; print({heavy} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "set()\n"


def test_sizes_are_read_as_people_write_them():
    assert [parse_tokens(text) for text in ("8192", "8,192", "128K", "1m", "1.5k")] == [8192, 8192, 131072, 2**20, 1536]
    assert [parse_bytes(text) for text in ("512MiB", "8G", "1.5 GB", "100")] == [2**29, 2**33, 1.5e9, 100]
