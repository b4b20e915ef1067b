"""tailM builds on disk: one file for each n, and the reasons to refuse one."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from kvtui.backends.reference import Tail
from kvtui.errors import Action, KvtuiError
from kvtui.job import Job
from kvtui.kv.context import Context
from kvtui.kv.faults import Damaged
from kvtui.kv.locks import sole_writer
from kvtui.kv.manifest import FORMAT_VERSION, Identity, Versioned
from kvtui.kv.tensors import read_file, read_header, save_tensors
from kvtui.messages import Settings, TailMap
from kvtui.retrieval.registry import TAILM


class TailRefused(KvtuiError):
    def __init__(self, obstacle: str, message: str, missing: bool = False, action: Action = "build_tail") -> None:
        super().__init__(message, action=action)
        self.obstacle, self.missing = obstacle, missing


class TailBuild(NamedTuple):
    fitted: list[Tail]  # every head at full strength
    summary: TailMap

    def gated_tails(self) -> list[Tail]:
        return [
            with_strength(tail, torch.tensor(row)) for tail, row in zip(self.fitted, self.summary.strength, strict=True)
        ]


def with_strength(tail: Tail, strength: Tensor) -> Tail:
    """Scale a tail's estimated mass by strength [kv_heads]."""
    per_head = strength.to(tail.log_mass).repeat_interleave(len(tail.log_mass) // len(strength))
    return tail._replace(log_mass=tail.log_mass + per_head.log())


class _Header(Versioned, frozen=True):
    fingerprint: str
    model: str
    revision: str
    summary: TailMap


class TailFolder:
    """The tailM builds in one folder, checked against one cache."""

    def __init__(self, path: Path, fingerprint: str, model: str, revision: str) -> None:
        self.path, self._fingerprint, self._model, self._revision = path, fingerprint, model, revision

    def file(self, n: int) -> Path:
        return self.path / f"n{n}.safetensors"

    def built(self) -> list[int]:
        names = (re.fullmatch(r"n(\d+)\.safetensors", path.name) for path in self.path.glob("n*.safetensors"))
        return sorted(int(name[1]) for name in names if name)

    def require_ours(self) -> None:
        """Refuse a folder with another cache's builds, so that a build never overwrites them."""
        for n in self.built():
            with contextlib.suppress(Damaged):  # damage is reported on use, and such a file may be replaced
                self._require_our_cache(read_header(self.file(n), _Header))

    def _require_our_cache(self, header: _Header) -> None:
        way_out = "Point --tailm-dir at another folder or leave it out, and then build this cache's own."
        if (header.model, header.revision) != (self._model, self._revision):
            theirs = f"{header.model} at {header.revision[:8]}, not {self._model} at {self._revision[:8]}"
            raise TailRefused(
                "other model",
                f"The tailM files in {self.path} were built for the model {theirs}. {way_out}",
                action="edit_settings",
            )
        if header.fingerprint != self._fingerprint:
            theirs = f"{header.fingerprint}, not {self._fingerprint}"
            raise TailRefused(
                "other cache",
                f"The tailM files in {self.path} were built for the cache {theirs}. {way_out}",
                action="edit_settings",
            )

    def summary(self, n: int) -> TailMap:
        """Read the summary of the build for n, whether or not it was gated."""
        with self._reading(n) as path:
            return self._summary_in(read_header(path, _Header), n)

    @contextlib.contextmanager
    def _reading(self, n: int) -> Iterator[Path]:
        if not self.file(n).exists():
            self.require_ours()
            if not (others := self.built()):
                raise TailRefused("not built", "tailM is not built for this cache.", missing=True)
            raise TailRefused(
                f"not for n={n}",
                f"The tailM files were built for n={', '.join(map(str, others))}, but n is {n}. "
                f"Build them for {n}, or start with -n {others[-1]}.",
                missing=True,
            )
        try:
            yield self.file(n)
        except Damaged as error:
            raise TailRefused("damaged", str(error)) from error

    def _summary_in(self, header: _Header, n: int) -> TailMap:
        self._require_our_cache(header)
        if (summary := header.summary).n_retrieved != n:
            wrong = f"{self.file(n)} was built for n={summary.n_retrieved}, but n is {n}."
            raise TailRefused(f"not for n={n}", f"{wrong} Build it for {n}.")
        return summary

    def require_gated(self, n: int) -> None:
        if not self.summary(n).gated:
            unchecked = f"The tailM files for n={n} were built without gating, so they are not validated."
            raise TailRefused("not validated", f"{unchecked} Gate them in the app.")

    def load(self, n: int, device: torch.device) -> TailBuild:
        with self._reading(n) as path:
            header, tensors = read_file(path, _Header)
        summary = self._summary_in(header, n)
        layers = zip(*(tensors[name].to(device, copy=True) for name in Tail._fields), strict=True)
        return TailBuild([Tail(*parts) for parts in layers], summary)

    def save(self, build: TailBuild) -> None:
        tensors = dict(zip(Tail._fields, map(torch.stack, zip(*build.fitted, strict=True)), strict=True))
        header = _Header(FORMAT_VERSION, self._fingerprint, self._model, self._revision, build.summary)
        save_tensors(self.file(build.summary.n_retrieved), tensors, header)


class TailStore:
    """The tailM builds of one open cache. A synthetic cache has no folder, so its builds stay in memory."""

    def __init__(self, context: Context, identity: Identity, device: torch.device) -> None:
        self._context, self._identity, self._device = context, identity, device
        self._unsaved: dict[int, TailBuild] = {}

    def folder(self, settings: Settings) -> TailFolder:
        path = Path(settings.tailm_dir).expanduser().resolve() if settings.tailm_dir else self._context.folder / TAILM
        return TailFolder(path, self._context.fingerprint, self._identity.model, self._identity.revision)

    def sole_builder(self, settings: Settings, job: Job) -> contextlib.AbstractContextManager[None]:
        if not self._context.saved:
            return contextlib.nullcontext()
        return sole_writer(self.folder(settings).path, job, "fit", "Waiting for another kvtui that is building tailM")

    def require(self, settings: Settings) -> None:
        if self._context.saved:
            self.folder(settings).require_gated(settings.n_retrieved)
        elif settings.n_retrieved not in self._unsaved:
            raise TailRefused("not built", "tailM is not built for this synthetic cache.", missing=True)

    def load(self, settings: Settings) -> TailBuild:
        n = settings.n_retrieved
        return self._unsaved.get(n) or self.folder(settings).load(n, self._device)

    def save(self, settings: Settings, build: TailBuild) -> None:
        if self._context.saved:
            self.folder(settings).save(build)
        else:
            self._unsaved[settings.n_retrieved] = build

    def summary(self, settings: Settings) -> TailMap | None:
        if build := self._unsaved.get(settings.n_retrieved):
            return build.summary
        try:
            return self.folder(settings).summary(settings.n_retrieved)
        except KvtuiError:  # `require` says why
            return None
