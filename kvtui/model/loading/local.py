"""The models that are already on this machine, in the folders of the hub, Ollama, LM Studio and llama.cpp.

Those folders are only read. Nothing here imports torch.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import constants
from platformdirs import user_cache_path

from kvtui.corpus.names import as_path
from kvtui.errors import KvtuiError
from kvtui.model.loading.gguf.header import SPLIT, part_names, peek_architecture
from kvtui.model.loading.gguf.ollama import ARCHITECTURES

OLLAMA = "ollama:"
_OLLAMA_HOSTS = ("ollama.com", "registry.ollama.ai")
_OLLAMA_SERVICES = ("/usr/share/ollama/.ollama/models", "/var/lib/ollama/models")
_OLLAMA_LAYER = "application/vnd.ollama.image."
_MOST_JSON_BYTES = 2**20
_BESIDE_A_MODEL = re.compile(r"mmproj|imatrix|^mtp-", re.IGNORECASE)
_TYPE = re.compile(r"(?:^|[-._/])((?:UD-)?(?:[IT]?Q\d\w*|B?F16|FP?32|FP16|MXFP4\w*))$", re.IGNORECASE)


@dataclass(frozen=True)
class LocalModel:
    name: str  # as -m takes it
    place: str  # the program whose folder it is in
    size: int
    architecture: str  # GGUF's, or transformers' `model_type`
    is_gguf: bool = True
    paths: tuple[Path, ...] = ()  # of a GGUF's parts


def is_model_file(name: str) -> bool:
    """Whether this names a GGUF model or its first part, rather than a projector or another side file."""
    file = PurePosixPath(name).name
    return file.lower().endswith(".gguf") and not _BESIDE_A_MODEL.search(file) and part_names(name)[0] == name


def _stem(file: str) -> str:
    return SPLIT.sub("", file)[: -len(".gguf")]


def tag_of(file: str) -> str:
    """Return a file's tag, which is what follows the colon in owner/repo:Q4_K_M."""
    return found[1].upper() if (found := _TYPE.search(_stem(file))) else _stem(file)


def files_tagged(files: list[str], tag: str) -> list[str]:
    """Return the files that a tag selects, by their name, else by their type, else by part of their name."""
    models, wanted = sorted(filter(is_model_file, files)), tag.upper()
    named = [file for file in models if wanted in (file.upper(), _stem(file).upper())]
    typed = [file for file in models if tag_of(file) == wanted]
    return named or typed or [file for file in models if re.search(rf"(^|[-./]){re.escape(wanted)}[-.]", file.upper())]


def tags(files: list[str]) -> dict[str, str]:
    """Map each model's shortest unambiguous tag to its file."""
    models = sorted(filter(is_model_file, files))
    return {tag_of(file) if files_tagged(models, tag_of(file)) == [file] else _stem(file): file for file in models}


def _glob(folder: Path, pattern: str) -> list[Path]:
    """List the matching files, without unreadable folders and broken links."""
    try:
        return sorted(path for path in folder.glob(pattern) if os.path.isfile(path))  # noqa: PTH113 (it never raises)
    except OSError:
        return []


def _read_json(path: Path) -> Any:
    with path.open("rb") as file:
        return json.loads(file.read(_MOST_JSON_BYTES))


def _llama_cpp_folder() -> Path:
    return as_path(os.environ.get("LLAMA_CACHE") or str(user_cache_path("llama.cpp", appauthor=False)))


def snapshots(repo: str = "*/*") -> list[Path]:
    """List a repository's snapshot folders, newest first. llama.cpp's own folder has the same layout as the hub's."""
    pattern, found = f"models--{repo.replace('/', '--')}/snapshots/*", []
    for root in dict.fromkeys((Path(constants.HF_HUB_CACHE), _llama_cpp_folder())):
        with suppress(OSError):
            found += [(folder.stat().st_mtime, folder) for folder in root.glob(pattern)]
    return [folder for _, folder in sorted(found, reverse=True)]


def gguf_files(folder: Path) -> list[str]:
    """List the GGUF files under a folder whose parts are all present."""
    files = {path.relative_to(folder).as_posix() for path in _glob(folder, "**/*.gguf")}
    return sorted(file for file in files if files.issuperset(part_names(file)))


def _ollama_folders() -> list[Path]:
    given = os.environ.get("OLLAMA_MODELS")
    return [as_path(each) for each in ([given] if given else ["~/.ollama/models", *_OLLAMA_SERVICES])]


def _ollama_manifests() -> dict[str, Path]:
    """Map the names that `ollama list` gives to their manifests."""
    found: dict[str, Path] = {}
    for root in _ollama_folders():
        for path in (*_glob(root, "manifests-v2/*/*/*/*"), *_glob(root, "manifests/*/*/*/*")):
            host, owner, model, tag = path.parts[-4:]
            prefix = f"{host}/{owner}/" if host not in _OLLAMA_HOSTS else "" if owner == "library" else f"{owner}/"
            found.setdefault(f"{prefix}{model}:{tag}", path)
    return found


def _ollama_layers(name: str, manifest: Path) -> tuple[list[Path], dict[str, Any]]:
    """Return a model's files, and its parameters."""

    def blob(entry: Any) -> Path:
        if not re.fullmatch("sha256:[0-9a-f]{64}", entry["digest"]):
            raise ValueError("it names a file that is not a blob")
        return manifest.parents[4] / "blobs" / str(entry["digest"]).replace(":", "-")

    def of_kind(kind: str) -> list[Path]:
        return [blob(layer) for layer in layers if layer["mediaType"] == _OLLAMA_LAYER + kind]

    try:
        listed = _read_json(manifest)
        layers = listed.get("layers") or []
        models, adapters = of_kind("model"), of_kind("adapter")
        parameters = {key: value for path in of_kind("params") for key, value in _read_json(path).items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise KvtuiError(f"Ollama's manifest {manifest} cannot be read: {error}. Run `ollama pull {name}`.") from error
    if adapters or not models:
        why = "has a LoRA adapter, which kvtui does not apply" if adapters else "has no GGUF weights on this machine"
        raise KvtuiError(f"{OLLAMA}{name} {why}. Choose another model.")
    if missing := [path for path in models if not os.path.isfile(path)]:  # noqa: PTH113
        raise KvtuiError(f"{OLLAMA}{name} lacks its file {missing[0]}. Run `ollama pull {name}`.")
    return models, parameters


def ollama_model(name: str) -> tuple[str, list[Path], dict[str, Any]]:
    """Return an Ollama model's full name, its files and its parameters."""
    manifests = _ollama_manifests()
    wanted = name.removeprefix("library/") + ":latest" * (":" not in name.rpartition("/")[2])
    for each, manifest in manifests.items():
        if each.lower() == wanted.lower():
            return OLLAMA + each, *_ollama_layers(each, manifest)
    there = f"It has {', '.join(manifests)}" if manifests else f"Nothing readable is in {_ollama_folders()[0]}"
    raise KvtuiError(
        f"Ollama has no {wanted} on this machine. {there}. Run `ollama pull {name}`, or set OLLAMA_MODELS."
    )


def _lm_studio_folders() -> list[Path]:
    homes = [as_path("~/.lmstudio"), as_path("~/.cache/lm-studio")]
    folders = [home / "models" for home in homes]
    for home in homes:
        with suppress(OSError, ValueError, LookupError, TypeError):
            folders.append(Path(_read_json(home / "settings.json")["downloadsFolder"]))
    return folders


def _gguf(name: str, place: str, paths: list[Path]) -> Iterator[LocalModel]:
    with suppress(OSError):
        if architecture := peek_architecture(paths[0]):
            architecture = ARCHITECTURES.get(architecture, architecture)
            yield LocalModel(name, place, sum(path.stat().st_size for path in paths), architecture, paths=tuple(paths))


def _in_snapshot(folder: Path) -> Iterator[LocalModel]:
    repo = folder.parents[1].name.removeprefix("models--").replace("--", "/")
    for tag, file in tags(gguf_files(folder)).items():
        yield from _gguf(f"{repo}:{tag}", "the hub", [folder / part for part in part_names(file)])
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        config, index = _read_json(folder / "config.json"), folder / "model.safetensors.index.json"
        names = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else {"model.safetensors"}
        size = sum((folder / name).stat().st_size for name in names)
        yield LocalModel(repo, "the hub", size, str(config.get("text_config", config)["model_type"]), is_gguf=False)


def local_models() -> list[LocalModel]:
    """List the complete models on this machine, whether or not kvtui supports their architecture."""
    found = [model for folder in snapshots() for model in _in_snapshot(folder)]
    for name, manifest in _ollama_manifests().items():
        with suppress(KvtuiError):
            found += _gguf(OLLAMA + name, "Ollama", _ollama_layers(name, manifest)[0])
    loose = [("LM Studio", path) for folder in _lm_studio_folders() for path in _glob(folder, "*/*/*.gguf")]
    for place, path in (*loose, *(("llama.cpp", path) for path in _glob(_llama_cpp_folder(), "*.gguf"))):
        if is_model_file(path.name):
            found += _gguf(str(path), place, [path.with_name(part) for part in part_names(path.name)])
    return list({model.name: model for model in reversed(found)}.values())[::-1]
