"""A model's files: in a folder, in the hub's local cache, or downloaded into it."""

import functools
import glob
import hashlib
import json
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import HfApi, get_session, hf_hub_url, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
)
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status
from tqdm import tqdm

from kvtui.corpus.names import as_path
from kvtui.errors import KvtuiError
from kvtui.job import FRAME_S, Job
from kvtui.model.loading.part import Part

_DESCRIPTION = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json")
_TOKENIZER_FILES = (
    *(*_TOKENIZERS, "merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json"),
)
_BLOCKS, _BLOCK_BYTES = 256, 4096
_CODE = ["*.py"]
_INDEX = "model.safetensors.index.json"
_NO_SUBFOLDERS = ["*/*"]
_LOOKING = "Looking the model up"
_PARTIAL_CONTENT = 206
SILENCE_S = 20.0  # the library sets no limit on how long a look-up waits


def _explain(name: str, error: BaseException) -> KvtuiError:
    causes = [error]
    while causes[-1].__cause__:
        causes.append(causes[-1].__cause__)
    for cause in causes:
        if isinstance(cause, GatedRepoError):
            return KvtuiError(f"{name} is gated. Accept its terms at huggingface.co/{name}, then run `hf auth login`.")
        if isinstance(cause, RepositoryNotFoundError | HFValidationError):
            return KvtuiError(
                f"{name} is neither a folder nor a model on the hub. Check the spelling (owner/name); "
                "for a private model, run `hf auth login`."
            )
        if isinstance(cause, HfHubHTTPError):
            status = cause.response.status_code
            return KvtuiError(
                f"The hub refused {name} (HTTP {status}). Check the name and your access, or give a folder."
            )
        if isinstance(cause, OfflineModeIsEnabled):
            return _no_network(name, "HF_HUB_OFFLINE is set")
        # By name, since the hub's versions use different HTTP libraries.
        if any(kind.__name__ == "TransportError" for kind in type(cause).__mro__):
            return _no_network(name, str(cause) or type(cause).__name__)
    return KvtuiError(
        f"{name} could not be downloaded: {causes[-1]}. Check the network and the disk, or give a folder."
    )


def _no_network(name: str, cause: str) -> KvtuiError:
    return KvtuiError(
        f"{name} is not on this machine yet, and the hub cannot be reached ({cause}). A first run needs the network to "
        "download the model; later ones do not. Connect, or give -m a folder with the model's files, or a GGUF file."
    )


def _snapshot(name: str, patterns: list[str], on_bytes: Any = None, **options: Any) -> Any:
    class Bar(tqdm):
        def __init__(self, *args: Any, **given: Any) -> None:
            self.counts_bytes, self.seen = given.get("unit") == "B", given.get("initial", 0)
            given.pop("name", None)
            super().__init__(*args, **{**given, "disable": True})

        def update(self, n: float | None = 1) -> None:
            self.seen += n or 0
            if on_bytes and self.counts_bytes:
                on_bytes(self.seen)

    Bar.set_lock(threading.RLock())  # tqdm's default lock starts a process, which fails under a full-screen app
    return snapshot_download(
        name, allow_patterns=patterns, tqdm_class=Bar, **{"ignore_patterns": _NO_SUBFOLDERS, **options}
    )


def _download(name: str, patterns: list[str], job: Job, label: str, total: int | None = None, **options: Any) -> Any:
    return _ask(name, functools.partial(_snapshot, name, patterns, **options), job, label, total)


def _ask(
    name: str, request: Callable[[Callable[[int], None]], Any], job: Job, label: str, total: int | None = None
) -> Any:
    """On a thread of its own, so that a stop is answered even while the network hangs. It reports its bytes so far."""
    received, heard = 0, time.monotonic()
    outcome: Future[Any] = Future()

    def on_bytes(count: int) -> None:
        nonlocal received, heard
        received, heard = max(received, int(count)), time.monotonic()
        job.check()

    def run() -> None:
        try:
            outcome.set_result(request(on_bytes))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="kvtui-download", daemon=True).start()
    while not wait([outcome], FRAME_S).done:
        job.progress("download" if total else "read", label, min(received, total or 0), total, "bytes" if total else "")
        if not total and time.monotonic() - heard > SILENCE_S:
            raise _no_network(name, f"no answer in {SILENCE_S:g} s")
    job.check()
    if error := outcome.exception():
        raise _explain(name, error) from error
    return outcome.result()


def is_folder(name: str) -> bool:
    return os.path.isdir(as_path(name))  # noqa: PTH112 (pathlib raises on an odd name)


def is_described(folder: Path) -> bool:
    return (folder / "config.json").exists() and any((folder / file).exists() for file in _TOKENIZERS)


def local_folder(name: str, with_code: bool = False) -> Path | None:
    if is_folder(name):
        return Path(name).expanduser().resolve()
    with suppress(OSError, HFValidationError):
        folder = Path(_snapshot(name, _DESCRIPTION + _CODE * with_code, local_files_only=True))
        if is_described(folder):
            return folder
    return None


def describe_files(name: str, job: Job, with_code: bool = False) -> Path:
    """The folder with the model's configuration and tokenizer. What is on disk is used without asking the hub."""
    return local_folder(name, with_code) or Path(_download(name, _DESCRIPTION + _CODE * with_code, job, _LOOKING))


def weight_files(folder: Path) -> list[Path]:
    if not (index := folder / _INDEX).exists():
        return [folder / "model.safetensors"]
    try:
        names = sorted({PurePosixPath(name) for name in json.loads(index.read_bytes())["weight_map"].values()})
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise KvtuiError(f"{index} is damaged: it does not list the model's files. Download it again.") from error
    if outside := [name for name in names if name.is_absolute() or ".." in name.parts]:
        raise KvtuiError(f"{index} lists {outside[0]}, which is outside the model's folder. Choose another model.")
    return [folder / name for name in names]


def has_weights(folder: Path) -> bool:
    return all(path.exists() for path in weight_files(folder))


def revision(name: str, folder: Path, with_code: bool = False) -> str:
    """The hub's commit, or for a folder a hash of its files' contents and times."""
    if not is_folder(name):
        return folder.name
    paths = sorted([*folder.glob("*.safetensors"), *(folder.glob("*.py") if with_code else ())])
    stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    digest = hashlib.sha256((folder / "config.json").read_bytes() + repr(stamps).encode())
    for path in paths:
        digest.update(sample_bytes(path))
    for path in sorted(path for pattern in _TOKENIZER_FILES for path in folder.glob(pattern)):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:40]


def sample_bytes(path: Path) -> bytes:
    """Evenly spaced blocks: reading all the weights would take as long as loading them."""
    blocks, size = [], path.stat().st_size
    with path.open("rb", buffering=0) as file:
        for start in range(0, size, max(_BLOCK_BYTES, size // _BLOCKS)):
            file.seek(start)
            blocks.append(file.read(_BLOCK_BYTES))
    return b"".join(blocks)


def _weights_on_hub(name: str, folder: Path, job: Job) -> list[Any]:
    """The files that the index lists, whatever their names."""
    files = []
    if not is_folder(name):
        if not (folder / _INDEX).exists():  # another program may have fetched only the configuration
            _download(name, [_INDEX], job, _LOOKING, revision=folder.name)
        patterns = [glob.escape(file) for file in _weight_names(folder)]
        files = _download(name, patterns, job, _LOOKING, revision=folder.name, dry_run=True, ignore_patterns=None)
    found = {file.filename for file in files}
    if lacking := [file for file in _weight_names(folder) if file not in found and not (folder / file).exists()]:
        raise KvtuiError(
            f"{name} has no complete model.safetensors weights: it lacks {lacking[0]}. "
            "Choose another, or a GGUF file of it."
        )
    return list(files)


def _weight_names(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in weight_files(folder)]


def weight_bytes(name: str, folder: Path, job: Job) -> int:
    """Of a model that is not all here yet."""
    return sum(file.file_size for file in _weights_on_hub(name, folder, job))


def missing_bytes(name: str, folder: Path, job: Job) -> int:
    if has_weights(folder):
        return 0
    return sum(file.file_size for file in _weights_on_hub(name, folder, job) if file.will_download)


def fetch_weights(name: str, folder: Path, job: Job) -> None:
    if total := missing_bytes(name, folder, job):
        fetch_files(name, folder.name, _weight_names(folder), total, job)


def list_files(name: str, job: Job) -> tuple[str, dict[str, int]]:
    """The repository's latest commit, and the size of each file in it."""

    def request(_: object) -> tuple[str, dict[str, int]]:
        commit = str(HfApi().repo_info(name).sha)
        entries: Any = HfApi().list_repo_tree(name, recursive=True, revision=commit)
        return commit, {entry.path: entry.size for entry in entries if hasattr(entry, "size")}

    listing: tuple[str, dict[str, int]] = _ask(name, request, job, _LOOKING)
    return listing


def part_on_hub(name: str, commit: str, file: str, size: int, job: Job) -> Part:
    """For its header: an estimate must not download the weights."""

    def request(start: int, count: int, on_bytes: Callable[[int], None]) -> bytearray:
        headers = build_hf_headers() | {"Range": f"bytes={start}-{start + count - 1}", "Accept-Encoding": "identity"}
        url, data = hf_hub_url(name, file, revision=commit), bytearray()
        with get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=SILENCE_S) as response:
            hf_raise_for_status(response)
            skipped = 0 if response.status_code == _PARTIAL_CONTENT else start  # a mirror may ignore the range
            for chunk in response.iter_bytes():
                data += chunk
                on_bytes(len(data))
                if len(data) >= skipped + count:
                    return data[skipped : skipped + count]
        raise OSError(f"{file} is shorter than the hub says")

    return Part(f"{name}/{file}", size, lambda *span: _ask(name, functools.partial(request, *span), job, _LOOKING))


def fetch_files(name: str, commit: str, files: list[str], total: int, job: Job) -> None:
    patterns = [glob.escape(file) for file in files]
    _download(name, patterns, job, "Downloading the model", total, revision=commit, ignore_patterns=None)
