"""A test that uses `pin` runs once for each release that `make.py` has pinned."""

import json
import tarfile
from pathlib import Path

import pytest

from tests.release.user import User

pytest.register_assert_rewrite("tests.release.recordings")

PINS = {path.parent: json.loads(path.read_bytes()) for path in sorted(Path(__file__).parent.glob("*/expected.json"))}


def pytest_generate_tests(metafunc):
    """`@pytest.mark.parametrize` cannot do this: each release has caches and commands of its own."""
    parts = {"stored_cache": "caches", "flagged": "flags", "json_command": "json", "flags_alone": "choices"}
    if argument := next((name for name in parts if name in metafunc.fixturenames), None):
        cases = [(pin, key) for pin, expected in PINS.items() for key in expected[parts[argument]]]
        metafunc.parametrize(("pin", argument), cases, ids=[f"{pin.name}-{key}" for pin, key in cases])
    elif "pin" in metafunc.fixturenames:
        metafunc.parametrize("pin", PINS, ids=[pin.name for pin in PINS])


def unpack(archive, folder):
    with tarfile.open(archive) as packed:
        packed.extractall(folder, filter="data")


@pytest.fixture
def expected(pin):
    return PINS[pin]


@pytest.fixture(scope="session")
def users():
    """One for each release, kept since a new process takes seconds to import torch."""
    yield (started := {})
    for user in started.values():
        user.close()


@pytest.fixture
def user(pin, users, tmp_path, tmp_path_factory):
    """In a fresh copy of all that the release left on the disk."""
    if pin not in users:
        unpack(pin / "hub.tar.xz", hub := tmp_path_factory.mktemp("hub"))
        users[pin] = User(hub)
    unpack(pin / "files.tar.xz", tmp_path)
    users[pin].folder = tmp_path.resolve()
    return users[pin]
