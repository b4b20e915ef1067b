import contextlib
import gc
import os
import tempfile

if "PYTEST_XDIST_WORKER" in os.environ:  # pools that each take every core would spin against each other
    _THREADS = max(1, (os.cpu_count() or 1) // int(os.environ["PYTEST_XDIST_WORKER_COUNT"]))
    os.environ.setdefault("OMP_NUM_THREADS", str(_THREADS))
    os.environ.setdefault("NUMBA_NUM_THREADS", str(_THREADS))

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported; its kernels then run on CPU tensors
    with contextlib.suppress(ModuleNotFoundError):  # only Linux has Triton
        from tests.interpreter import speed_up

        speed_up()

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
# Started first, so that no worker is left alone with one at the end. The first three compile different kernels.
_LONGEST = (
    "test_contract.py",
    "test_cards.py",
    "test_kernels.py",
    "test_real_model.py",
    "test_strongest.py",
    "test_architectures.py",
)


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the soaks and fault runs at full size, for many minutes")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # imports make millions of objects, and no garbage
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: _LONGEST.index(item.path.name) if item.path.name in _LONGEST else len(_LONGEST))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """The engine collects garbage whenever it frees a cache. Each time it would scan all that was ever imported."""
    result = yield
    gc.collect()
    gc.freeze()
    return result


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports its objects as leaks


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture(autouse=True, scope="session")
def own_sockets():
    """No test leaves an engine running, or makes the user's give way. pytest's folders are too long for a socket."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_RUNTIME_DIR", folder)
        patch.setenv("KVTUI_KEEP", "0")
        yield


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """Keeps the app's settings, history and log out of the user's own folders."""
    monkeypatch.setenv("KVTUI_HOME", str(tmp_path_factory.mktemp("home")))
    monkeypatch.delenv("KVTUI_MODEL", raising=False)


@pytest.fixture
def long(request):
    """Whether a soak or a fault run should take its full size."""
    return request.config.getoption("--long")


@pytest.fixture
def inference():
    with torch.inference_mode():
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from tests.tiny import TinyModels  # transformers takes seconds to import, and many tests need none of it

    return TinyModels(tmp_path_factory.mktemp("models"))


@pytest.fixture
def settings_for(tiny, tmp_path, inference):
    """Settings for a tiny model, reading prose of so many bytes, which are its tokens."""
    from kvtui.messages import Settings
    from tests.tiny import prose

    def make(architecture="llama", length=600, **changes):
        text = tmp_path / f"prose{length}.txt"
        text.write_text(prose(length))
        defaults = {"dtype": "float32", "device": "cpu", "retriever": "full", "max_new_tokens": 12}
        defaults["draft"] = "off"  # or what a round holds would depend on the clock
        paths = {"model": str(tiny[architecture]), "dataset": str(text), "cache_dir": str(tmp_path / "cache")}
        return Settings(**defaults | paths | changes)

    return make
