"""Which GGUF model a name means: a file, a folder with one, owner/repo:Q4_K_M or ollama:NAME."""

import hashlib
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from kvtui.corpus.names import as_path
from kvtui.errors import KvtuiError
from kvtui.job import Job
from kvtui.model.loading import hub, local
from kvtui.model.loading.gguf import ollama
from kvtui.model.loading.gguf.header import Header, part_names, parts_of, read_files, read_header

_ON_HUB = re.compile(r"(?:(?:hf|huggingface)\.co/)?(\w[\w.-]*/\w[\w.-]*):(.+)")


@dataclass(frozen=True)
class Download:
    repo: str
    sizes: dict[str, int]  # by file name
    header: Header


@dataclass(frozen=True)
class GgufModel:
    name: str
    revision: str  # the hub's commit, the digest of Ollama's file, or a hash of a file's contents and time
    paths: list[Path]  # where its parts are, or will be
    download: Download | None = None
    parameters: dict[str, Any] = field(default_factory=dict, compare=False)  # Ollama keeps them beside the file

    def header(self) -> Header:
        """In llama.cpp's layout, whoever wrote the file."""
        return ollama.translate(self.stored_header())[0]

    def stored_header(self) -> Header:
        return self.download.header if self.download and self.missing_bytes() else read_files(self.paths)

    def missing_bytes(self) -> int:
        sizes = self.download.sizes.values() if self.download else ()
        return sum(size for size, path in zip(sizes, self.paths, strict=False) if not path.exists())

    def fetch(self, job: Job) -> None:
        if self.download and (total := self.missing_bytes()):
            hub.fetch_files(self.download.repo, self.revision, list(self.download.sizes), total, job)

    def is_current(self) -> bool:
        if self.download:
            return True
        try:
            found = on_disk(self.name)
        except KvtuiError:
            return False
        return found is not None and (found.revision, found.parameters) == (self.revision, self.parameters)


def _from_file(path: Path) -> GgufModel:
    paths = parts_of(path)
    digest = hashlib.sha256(read_files(paths).digest.encode())
    for part in paths:
        digest.update(repr([part.stat().st_size, part.stat().st_mtime_ns]).encode() + hub.sample_bytes(part))
    return GgufModel(str(paths[0]), digest.hexdigest()[:40], paths)


def on_disk(name: str) -> GgufModel | None:
    """Find a GGUF model on disk. Returns None for another kind of model, or one that has to be downloaded."""
    path = as_path(name)
    if os.path.isdir(path):  # noqa: PTH112
        files = [each for each in sorted(path.glob("*.gguf")) if local.is_model_file(each.name)]
        if not files or hub.has_weights(path):
            return None
        if len(files) > 1:
            raise KvtuiError(f"{name} holds {len(files)} GGUF models. Give one of them, such as {files[0]}.")
        return _from_file(files[0])
    if os.path.lexists(path):
        return _from_file(path)
    if name.startswith(local.OLLAMA):
        whole, paths, parameters = local.ollama_model(name.removeprefix(local.OLLAMA))
        read_files(paths)
        return GgufModel(whole, "".join(each.name[-40:] for each in paths), paths, parameters=parameters)
    if found := _ON_HUB.fullmatch(name):
        repo, tag = found.groups()
        for folder in local.snapshots(repo):
            if len(files_here := local.files_tagged(local.gguf_files(folder), tag)) == 1:
                paths = [folder / part for part in part_names(files_here[0])]
                read_files(paths)
                return GgufModel(_hub_name(repo, tag, files_here[0]), folder.name, paths)
        return None
    return _from_file(path) if name.lower().endswith(".gguf") else None


def _hub_name(repo: str, tag: str, file: str) -> str:
    """Normalise the model's name, so that q4_k_m finds the caches of Q4_K_M."""
    return f"{repo}:{local.tag_of(file) if local.tag_of(file) in (tag.upper(), f'UD-{tag.upper()}') else tag}"


def find_gguf(name: str, job: Job) -> GgufModel | None:
    """Find a GGUF model on disk, or else on the hub. Returns None for any other kind of model."""
    if (model := on_disk(name)) or not (found := _ON_HUB.fullmatch(name)) or hub.is_folder(name):
        return model
    repo, tag = found.groups()
    commit, sizes = hub.list_files(repo, job)
    if len(files := local.files_tagged(list(sizes), tag)) != 1:
        raise KvtuiError(f"{repo} has {len(files) or 'no'} GGUF files of the type {tag}. {_choices(repo, list(sizes))}")
    names = part_names(files[0])
    if missing := [each for each in names if each not in sizes]:
        raise KvtuiError(f"{repo} lacks {missing[0]}, one of this model's {len(names)} parts. Choose another.")
    header = read_header([hub.part_on_hub(repo, commit, each, sizes[each], job) for each in names])
    folder = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}", "snapshots", commit)
    download = Download(repo, {each: sizes[each] for each in names}, header)
    return GgufModel(_hub_name(repo, tag, files[0]), commit, [folder / each for each in names], download)


def _choices(repo: str, files: list[str]) -> str:
    if not (tags := list(local.tags(files))):
        return f"For its safetensors, give -m {repo}."
    return f"Give one of its own, as in -m {repo}:{'Q4_K_M' if 'Q4_K_M' in tags else tags[0]}: {', '.join(tags)}."


def require_no_gguf(repo: str, job: Job) -> None:
    """Refuse a repository of GGUF files that was named without a type, and list the types that it has."""
    if not hub.is_folder(repo) and local.tags(files := list(hub.list_files(repo, job)[1])):
        raise KvtuiError(f"{repo} holds GGUF files, so it needs a type. {_choices(repo, files)}")
