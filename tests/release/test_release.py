"""What a release stored opens whole, and what was written against it still runs. More flags and fields are fine.

One file, so that one worker runs it all and starts kvtui's process once.
"""

import hashlib
import json
import os
import shutil
import sys
import tomllib

import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import kvtui
from tests.release.recordings import check_analysis, check_exports, check_replay, known_part
from tests.release.user import ask_each, ask_once, choice, json_types

needs_terminal = pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
UP, ENTER = "\x1b[A", "\r"


def builds(user):
    """A file that is made again has another inode. Qdrant writes in its shards, so there the label stands for all."""
    paths = [path for name in ("*.safetensors", "kvtui.json") for path in user.folder.glob(f"cache/**/{name}")]
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}


def changed_builds(user, before):
    """The files that were added, removed or made again, except where `sketches/` replaces a3dcee4's `sketch/`."""
    migrating = {path.parents[1] for path in before if path.parent.name == "sketch"}
    changed = {path for path, _ in before.items() ^ builds(user).items()}
    return {path for path in changed if not (path.parents[1] in migrating and path.parent.match("sketch*"))}


def reopen(user, cache, **changes):
    return user.call(ask_each, cache["opened"]["answers"], **cache["options"] | changes)


def test_a_cache_is_reused_with_its_builds_and_gives_the_same_tokens(user, expected, stored_cache):
    cache, stored = expected["caches"][stored_cache], builds(user)
    assert reopen(user, cache) == cache["opened"]
    assert not changed_builds(user, stored)


def sealed(fields):
    text = json.dumps(fields | {"checksum": ""}, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    return fields | {"checksum": hashlib.sha256(text.encode()).hexdigest()[:16]}


def as_a3dcee4_files_it(source, model):
    """Copy a cache of one segment to where a3dcee4 puts it for a model in this folder, and return that place.

    Its name hashes the folder's path and its weights' times, so no stored fixture could hold it.
    """
    weights = (model / "model.safetensors").stat()
    stamps = repr([("model.safetensors", weights.st_size, weights.st_mtime_ns)])
    revision = hashlib.sha256((model / "config.json").read_bytes() + stamps.encode()).hexdigest()[:40]
    manifest = json.loads((source / "manifest.json").read_bytes())
    identity = manifest["identity"] | {"model": str(model), "revision": revision}
    ids = load_file(source / "text.safetensors")["ids"].astype("<i4").tobytes()
    name = hashlib.sha256(json.dumps(identity, separators=(",", ":"), ensure_ascii=False).encode() + ids).hexdigest()
    (folder := source.with_name(name[:16])).mkdir()
    shutil.copy(source / "text.safetensors", folder)
    for path in source.glob(f"*-{source.name}.safetensors"):
        renamed = folder / path.name.replace(source.name, folder.name)
        with safe_open(path, "np") as file:
            header = sealed(json.loads(file.metadata()["kvtui"]) | {"file": renamed.name})
        save_file(load_file(path), renamed, {"kvtui": json.dumps(header)})
    size = (folder / f"kv-{folder.name}.safetensors").stat().st_size
    manifest["segments"][0] |= {"name": folder.name, "size": size}
    manifest["origin"]["model"] = str(model)
    manifest |= {"fingerprint": folder.name, "identity": identity, "prefill_s": 1.0}
    (folder / "manifest.json").write_text(json.dumps(sealed(manifest)))
    return folder


def test_the_cache_of_a_model_in_a_folder_is_reused(user, expected):
    cache, model = expected["caches"]["hybrid"], user.folder / "model"
    [snapshot] = user.hub.glob("models--tiny--qwen3.5/snapshots/*")
    shutil.copytree(snapshot, model)
    folder = as_a3dcee4_files_it(user.folder / cache["opened"]["folder"], model)
    answers, stored = {"full": cache["opened"]["answers"]["full"]}, builds(user)
    found = user.call(ask_each, answers, **cache["options"] | {"model": "model"})
    assert found == cache["opened"] | {"folder": folder.relative_to(user.folder).as_posix(), "answers": answers}
    assert builds(user) == stored


def test_a_pipe_reuses_the_cache_and_prints_the_same_answers(user, expected):
    cache = expected["caches"]["plain"]
    answers = cache["opened"]["answers"]["native+tailm"]
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in cache["options"].items())
    command, prompts = f"kvtui {flags} -r native+tailm", "\n".join(answers)
    assert user.run(command, prompts).output().splitlines() == list(answers.values())
    lines = user.run(f"{command} --json", prompts).json_lines()
    assert [(line["prompt"], line["answer"], line["prefilled_tokens"]) for line in lines] == [
        (prompt, answer, 0) for prompt, answer in answers.items()
    ]


def test_a_recording_exports_as_it_did(user):
    check_exports(user)


def test_a_recording_is_analysed_as_it_was_with_its_cache_moved(user):
    check_analysis(user)


@needs_terminal
def test_a_recording_is_replayed(user):
    check_replay(user)


def answered(user, app, keys):
    """Press the keys once the app is ready, and wait for the answer to be in its recording."""

    def recorded():
        return user.exported("new.kvrec") or {"settings": None, "turns": []}

    app.until(lambda: recorded()["settings"])
    app.press(keys)
    app.until(lambda: any(turn["finish"] for turn in recorded()["turns"]))
    return recorded()


@needs_terminal
def test_the_app_opens_the_last_cache_with_the_saved_settings_and_history(user, expected):
    saved = json.loads((user.folder / "home/settings.json").read_bytes())
    history = json.loads((user.folder / "home/history.json").read_bytes())["prompts"]
    os.utime(user.folder / expected["caches"]["plain"]["opened"]["folder"])
    stored = builds(user)
    with user.terminal("-m kvtui --record new.kvrec") as app:
        run = answered(user, app, UP * len(history) + ENTER)
    assert [(turn["prompt"], turn["retrievers"]) for turn in run["turns"]] == [(history[0], ["native+tailm"])]
    del saved["version"]
    assert known_part(run["settings"], saved) == saved
    assert (run["model"], changed_builds(user, stored)) == ("tiny/llama", set())


def test_a_command_has_every_flag_that_it_had(user, expected, flagged):
    assert set(expected["flags"][flagged]) - set(user.flags(flagged)) == set()


def test_a_command_prints_every_json_field_that_it_did(user, expected, json_command):
    released = expected["json"][json_command]
    assert set(released["fields"]) - json_types(user.run(released["command"], "Why?").json_lines()) == set()


def give_tails_a_folder(user, expected):
    shutil.copytree(user.folder / expected["caches"]["plain"]["opened"]["folder"] / "tailm", user.folder / "tails")


def test_a_flag_that_needs_tailm_or_a_graph_chooses_the_retriever_that_it_did(user, expected, flags_alone):
    give_tails_a_folder(user, expected)
    assert choice(user.run(flags_alone, "Why?")) == expected["choices"][flags_alone]


def test_the_option_tailm_dir_chooses_the_retriever_that_it_did(user, expected):
    give_tails_a_folder(user, expected)
    answer = user.call(ask_once, "Why?", **expected["caches"]["plain"]["options"], tailm_dir="tails")
    assert answer["retriever"] == expected["choice_of_tailm_dir"]


def test_the_api_has_its_names_and_takes_its_options(user, expected):
    assert [name for name in expected["names"] if not hasattr(kvtui, name)] == []
    assert issubclass(kvtui.UsageError, kvtui.KvtuiError)
    cache = expected["caches"]["plain"]
    prompt, text = next(iter(cache["opened"]["answers"]["native+tailm"].items()))
    fixed = {"context": "8k", "system": None, "device": "cpu", "weights": None, "trust_remote_code": False}
    fixed |= {"cache_dir": user.folder / "cache", "prefill": False}
    changed = {"retriever": "native+tailm", "temperature": 0, "top_p": 1, "seed": 1, "thinking": False}
    changed |= {"tailm_dir": None, "kv_stream": True, "arena": "64M", "resident_tokens": None, "hnsw_ef": 64}
    changed |= {"url": None, "api_key": None, "upsert": False}
    answer = user.call(ask_once, prompt, changed, **cache["options"] | fixed, retriever="full")
    assert answer.pop("first_token_s") > 0 and answer.pop("tokens_per_s") > 0
    assert answer == {
        "text": text,
        "pieces": text,
        "retriever": "native+tailm",
        "new_tokens": len(text),
        "finish": "length",
    }


def test_the_script_of_the_docs_answers_as_it_did(user, expected):
    programs = expected["programs"]
    [answer] = user.run(programs["script"]).output().splitlines()
    assert (answer[: len(programs["answer_begins"])], len(answer)) == (programs["answer_begins"], 40)


@pytest.mark.parametrize("command", ["eval", "bench"])
def test_the_script_of_the_docs_measures_its_retriever(user, expected, command):
    assert choice(user.run(f"{expected['programs'][command]} --json")) == ["lowrank", "native"]


@needs_terminal
def test_the_script_of_the_docs_starts_the_app(user, expected):
    programs = expected["programs"]
    shutil.rmtree(user.folder / "home")  # its settings sample
    user.run(programs["app"]).output()  # as a pipe it only prefills; the app would ask first
    limit = len(programs["answer_begins"])
    with user.terminal(f"{programs['app']} -g {limit} --record new.kvrec") as app:
        [turn] = answered(user, app, programs["question"] + ENTER)["turns"]
    assert (turn["retrievers"], turn["answer"]) == (["lowrank"], programs["answer_begins"])


def test_the_entry_point_of_the_docs_makes_its_retriever_known(user, expected):
    programs = expected["programs"]
    [(group, points)] = tomllib.loads((user.folder / "pyproject.toml").read_text())["project"]["entry-points"].items()
    (installed := user.folder / "mine-1.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (installed / "entry_points.txt").write_text(f"[{group}]\n" + "".join(f"{n} = {at}\n" for n, at in points.items()))
    command = f"-m kvtui -d LICENSE -r lowrank -g {len(programs['answer_begins'])} --json"
    [line] = user.run_afresh(command, programs["question"]).json_lines()
    assert (line["ran_as"], line["answer"]) == ("lowrank", programs["answer_begins"])
