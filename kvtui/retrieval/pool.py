"""The retrievers of one open cache: built on first use, and kept while memory allows, so that switching is instant."""

from typing import NamedTuple

from msgspec.structs import replace

from kvtui.errors import IndexRefused, KvtuiError
from kvtui.job import Job
from kvtui.kv.manifest import Identity
from kvtui.kv.residency import HOLD_LESS, DoesNotFit, KVResidency
from kvtui.messages import RetrieverChoice, Secret, Settings
from kvtui.retrieval.contract import BuildContext, Retriever, build_retriever
from kvtui.retrieval.indexes.contract import index_type
from kvtui.retrieval.registry import SERVER, TAILM, TAILQ, Spec, listed, parse_spec
from kvtui.retrieval.streaming.stream import require_workable_arena
from kvtui.retrieval.tail.files import TailBuild, TailStore
from kvtui.units import format_bytes

_Server = tuple[str | None, Secret | None] | None


class _Key(NamedTuple):
    """A spec, and only those settings that it depends on."""

    spec: Spec
    n: int | None
    rule: tuple[float, int] | None
    tailm_dir: str | None
    paging: tuple[bool, int | None, int | None] | None
    beam: int | None
    server: _Server


def _server(spec: Spec, settings: Settings) -> _Server:
    return (settings.url, settings.api_key) if spec.name == SERVER else None


def _key(settings: Settings) -> _Key:
    spec = parse_spec(settings.retriever)
    paging = (settings.kv_stream, settings.arena, settings.resident_tokens) if spec.entry.exact else None
    return _Key(
        spec,
        None if spec.entry.exact else settings.n_retrieved,
        (settings.tolerance, settings.least_rows) if spec.tail == TAILQ else None,
        settings.tailm_dir if spec.has_tailm else None,
        paging,
        settings.hnsw_ef if spec.has_beam else None,
        _server(spec, settings),
    )


def with_retriever(settings: Settings, spec: Spec | str) -> Settings:
    return replace(settings, retriever=str(spec))


class RetrieverPool:
    def __init__(self, residency: KVResidency, identity: Identity) -> None:
        self.residency, self.tails = residency, TailStore(residency.context, identity, residency.device)
        self._built: dict[_Key, Retriever] = {}
        self._room = residency.backend.spare_bytes()  # the spare memory while the pool is empty
        # These are the refusals that only opening an index reveals, such as damage or a server that is down.
        self._refused: dict[tuple[str, _Server], IndexRefused] = {}

    def get(self, settings: Settings, job: Job) -> Retriever:
        key = _key(settings)
        if key not in self._built:
            self.require_index(key.spec, settings)
            if not self.residency.is_held:  # the weights may have moved
                self._room = self.residency.backend.spare_bytes()
            if key.spec.has_tailm:
                self.tails.require(settings)
            for old in [old for old in self._built if old.paging and old.paging != key.paging and key.paging]:
                del self._built[old]  # otherwise both arenas would be in memory
            self._built[key] = self._build(key.spec, settings, job)
            # Drop this spec's other variants. Doing so after the build keeps the data that they share.
            self._built = {each: built for each, built in self._built.items() if each.spec != key.spec or each == key}
            self._refused.pop((key.spec.name, key.server), None)
        return self._built[key]

    def clear(self, keep: Settings | None = None) -> None:
        """Free every retriever but `keep`'s, and those that differ from it only by a tail that takes no memory."""
        spec = keep and parse_spec(keep.retriever)
        kept = (spec, spec._replace(tail=None), spec._replace(tail=TAILM)) if spec else ()
        self._built = {key: each for key, each in self._built.items() if key.spec in kept}
        self.residency.backend.release()

    def drop_all(self) -> None:
        """Drop every retriever, like `clear` but without collecting garbage."""
        self._built = {}

    def drop_arenas(self) -> None:
        """Drop the retrievers that stream, whose arena is by default all the memory that was free."""
        self._built = {key: each for key, each in self._built.items() if each.paging() is None}

    def _build(self, spec: Spec, settings: Settings, job: Job) -> Retriever:
        tails = self.tails.load(settings).gated_tails() if spec.has_tailm else None
        sizes = settings.arena, settings.resident_tokens, self.residency.backend.min_live_capacity
        build = BuildContext(spec, self.residency, job, settings.n_retrieved, tails, *sizes, settings)
        if spec.name == "stream":
            require_workable_arena(
                self.residency.shape,
                self.residency.context.dtype,
                self.residency.context.length,
                self.residency.backend,
                settings,
            )
            if settings.arena is None and self.residency.nbytes > self.residency.backend.spare_bytes():
                self.clear()  # the default arena is whatever is free
        try:
            return build_retriever(build)
        except IndexRefused as error:
            self._refused[spec.name, _server(spec, settings)] = IndexRefused(
                error.obstacle, str(error), error.missing, error.action
            )  # a copy: the traceback would keep the retriever's memory
            raise
        except DoesNotFit as error:
            if self._built and (error.device != self.residency.device or error.needed <= self._room):
                self.clear()
                return self._build(spec, settings, job)
            if spec.name != "full" or not settings.kv_stream:
                raise
            job.notice(f"{error.shortfall} `full` is served by `stream`, which is exact too.", warning=True)
        return self._build(Spec("stream"), settings, job)

    def require_index(self, spec: Spec, settings: Settings) -> None:
        if spec.entry.index:
            index_type(spec)(self.residency.context, spec, settings).require()

    def forget(self, name: str) -> None:
        """Drop the retrievers of this name, before their index or their code changes."""
        self._built = {key: each for key, each in self._built.items() if key.spec.name != name}
        self._refused = {key: each for key, each in self._refused.items() if key[0] != name}
        self.residency.backend.release()

    def keep_tail(self, settings: Settings, build: TailBuild) -> None:
        """Save a tailM build, and drop the retrievers that hold the previous one."""
        self.tails.save(settings, build)
        self._built = {
            key: each for key, each in self._built.items() if not key.spec.has_tailm or key.n != settings.n_retrieved
        }

    def choices(self, settings: Settings) -> list[RetrieverChoice]:
        specs = [parse_spec(text) for text in listed()]
        if (current := parse_spec(settings.retriever)) not in specs:
            specs.append(current)
        return [self._choice(spec, settings) for spec in specs]

    def _choice(self, spec: Spec, settings: Settings) -> RetrieverChoice:
        choice = RetrieverChoice(str(spec), spec.summary)
        size = self.residency.nbytes
        holds_all = {"topk": True, "full": not settings.kv_stream}
        if holds_all.get(spec.name, spec.entry.selector is not None) and size > self._room:
            sizes = f"{format_bytes(size)}, and there is room for {format_bytes(self._room)}"
            return replace(choice, obstacle="does not fit", remedy=f"{spec} needs {sizes}. {HOLD_LESS}")
        refused = self._refused.get((spec.name, _server(spec, settings)))
        try:
            self.require_index(spec, settings)
            if spec.has_tailm and not refused:
                self.tails.require(settings)
        except IndexRefused as error:
            refused = error.with_traceback(None)
        except KvtuiError as error:
            obstacle = getattr(error, "obstacle", "unreadable")
            return replace(choice, obstacle=obstacle, remedy=str(error), needs_tail=True, action=error.action)
        if refused is None:
            return choice
        remedy = str(refused)
        return replace(
            choice, obstacle=refused.obstacle, remedy=remedy, needs_index=refused.missing, action=refused.action
        )
