"""Checks of a release's `run.kvrec` against what the release itself made of it, in `exports/`."""

import csv
import json

import numpy as np
import pytest

from tests.release.user import json_types


def known_part(found, released):
    """`found` without the fields that `released` lacks, at any depth."""
    if isinstance(found, dict) and isinstance(released, dict):
        return {name: known_part(found[name], value) for name, value in released.items() if name in found}
    if isinstance(found, list) and isinstance(released, list) and len(found) == len(released):
        return list(map(known_part, found, released))
    return found


def roughly(value):
    if isinstance(value, dict):
        return {name: roughly(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(roughly, value))
    return pytest.approx(value, rel=1e-3, abs=2e-4) if isinstance(value, float) else value


def check_exports(user):
    released = json.loads((user.folder / "exports/run.json").read_bytes())
    assert known_part(user.exported("run.kvrec"), released) == roughly(released)

    assert user.run("kvtui export run.kvrec --to csv").status == 0
    found, released = (
        list(csv.DictReader((user.folder / name).read_text(encoding="utf-8-sig").splitlines(keepends=True)))
        for name in ("run.csv", "exports/run.csv")
    )
    assert known_part(found, released) == released

    assert user.run("kvtui export run.kvrec --to npz").status == 0
    with np.load(user.folder / "run.npz") as found, np.load(user.folder / "exports/run.npz") as released:
        assert "all_positions" in released
        for name, array in released.items():
            if array.dtype.kind == "f":
                np.testing.assert_allclose(found[name], array, rtol=1e-5, err_msg=name, strict=True)
            else:
                np.testing.assert_array_equal(found[name], array, err_msg=name)


def check_analysis(user):
    def figures(lines):
        return {(line["kind"], line["name"], line["retriever"], line["n"]): line for line in lines}

    lines = (user.folder / "exports/analysis.jsonl").read_bytes().splitlines()
    released = figures(map(json.loads, lines))
    found = figures(user.run("kvtui analyze run.kvrec --json").json_lines())
    assert {key: json_types(line) - json_types(found.get(key)) for key, line in released.items()} == {
        key: set() for key in released
    }
    # A plot counts in bins, whose edges a last digit can cross.
    tables = {key: {"steps": line["steps"], "all": line["all"]} for key, line in released.items() if "all" in line}
    assert tables
    assert known_part(found, tables) == roughly(tables)


def check_replay(user):
    first = json.loads((user.folder / "exports/run.json").read_bytes())["turns"][0]
    with user.terminal("-m kvtui replay run.kvrec") as replay:
        replay.until(lambda: first["prompt"] in replay.text and first["answer"] in replay.text)
