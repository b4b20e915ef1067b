"""The flags that all commands share, and how they become `Settings`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter
from msgspec.structs import replace

from kvtui.corpus.decoding import encoding_named
from kvtui.corpus.names import join_sources, require_text
from kvtui.errors import UsageError
from kvtui.messages import TAILM_RETRIEVER, Sampling, Secret, Settings
from kvtui.retrieval.registry import GRAPH, LISTED, RETRIEVERS, SERVER, TAILM, TAILQ, Spec, parse_spec
from kvtui.session.environment import default_cache_dir, default_model, require_utf8, server_from_environment
from kvtui.units import parse_bytes, parse_tokens

_DEFAULT = Settings()
# The flags whose values go into `Settings` unchanged.
_AS_GIVEN = (
    *("trust_remote_code", "device", "dtype", "weights", "n_retrieved", "thinking", "tailm_dir"),
    *("tailm_check", "kv_stream", "hnsw_ef", "upsert", "qdrant_shards", "qdrant_replicas", "threads"),
    *("draft", "draft_tokens", "tolerance", "n_given", "thinking_budget"),
)
_MODEL_HELP = (
    "A hub name or a folder; a GGUF model as FILE.gguf, owner/repo:Q4_K_M or ollama:NAME; or, for timing, "
    f"random:qwen3.5-9b or random:qwen3.5-9b:Q4_K. Default: KVTUI_MODEL; in the app and ask, the one used last; "
    f"else {_DEFAULT.model}."
)
Switch = Annotated[bool, Parameter(negative="")]
Patterns = Annotated[list[str] | None, Parameter(negative="", json_list=False)]
History = Annotated[bool, Parameter(help="Save the conversation, so that it can be taken up again.")]
if TYPE_CHECKING:
    from kvtui.sweep.design import Grid

    PathText = str
else:  # it stays a string, as typed, and shells complete it as a path
    PathText = str | Path


def _retrievers(context: Any) -> list[str]:
    """Complete the last retriever of a comma-separated list."""
    earlier = "".join(context.incomplete.rpartition(",")[:2])
    return [earlier + spec for spec in dict.fromkeys((*LISTED, *RETRIEVERS))]


def as_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


@Parameter(name="*")
@dataclass(kw_only=True)
class Options:
    model: Annotated[PathText | None, Parameter(alias="-m", help=_MODEL_HELP)] = None
    trust_remote_code: Switch = False
    """Run the Python code that comes with the model. Without this, none runs."""
    dataset: Annotated[
        list[PathText] | None, Parameter(alias="-d", consume_multiple=True, negative="", json_list=False)
    ] = None
    """Files, folders, globs, git URLs; none, niah, squad or qdrant. In ask, - is stdin. Default: the last, or niah."""
    encoding: str | None = None
    """Of the text's files that are not Unicode: cp1251, gbk, shift_jis. Default: a guess for each."""
    exclude: Patterns = None
    """Leave out the files that match this pattern, as in a .gitignore. It can be repeated."""
    refresh: Switch = False
    """Fetch the clone of a git URL again."""
    context: str | None = None
    """Read at most this many tokens: 8192, 128k, 1m."""
    retriever: Annotated[str | None, Parameter(alias="-r", completer=_retrievers)] = None
    """A spec such as full, window, topk+tailm or stream+q8; for eval and bench, a list. Default: native+tailq."""
    n_retrieved: Annotated[int | None, Parameter(alias="-n")] = None
    """Keys kept per query head. Default: 128. +tailq shows so many, and if this is given, reads at least so many."""
    tolerance: float | None = None
    """+tailq reads a key exactly if its share of a head's attention is above this. Default: 0.00025."""
    max_new_tokens: Annotated[int | None, Parameter(alias="-g")] = None
    """The longest answer, without its reasoning. Default: 512; eval and bench use shorter ones."""
    temperature: float | None = None
    """0 is greedy. Default: the publisher's sampling, where the model comes with one, or else 0."""
    top_k: int | None = None
    """Sample among this many of the likeliest tokens; 0 is off. Default: the publisher's, or 0."""
    top_p: float | None = None
    """Sample among the likeliest tokens that make up this share. Default: the publisher's, or 1."""
    min_p: float | None = None
    """Leave out tokens less likely than this share of the likeliest one. Default: 0, which is off."""
    presence_penalty: float | None = None
    """Subtracted from the logit of each token already in the answer; -2 to 2. Default: 0, which is off."""
    frequency_penalty: float | None = None
    """Subtracted once for each time that the token is in the answer; -2 to 2. Default: 0, which is off."""
    repeat_penalty: float | None = None
    """Divides the logits of tokens already in the answer; 0.1 to 10. Default: 1, which is off."""
    seed: int | None = None
    """Makes sampling repeatable. Default: 0 with the publisher's temperature outside the app, else random."""
    system: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None
    """The system prompt. It stands before the text, so another one means another prefill."""
    thinking: bool | None = None
    """Reasoning, on models that have it. Default: off."""
    thinking_budget: int | None = None
    """Tokens of reasoning, beside -g. Once they are spent, the model must answer. Default: 4096."""
    draft: Literal["auto", "off", "lookup", "mtp"] | None = None
    """Where speculative decoding's drafts come from. They never change an answer. Default: auto, all that pay."""
    draft_tokens: int | None = None
    """The most drafts in a round, from 1 to 15. Default: fitted."""
    weights: Literal["int8", "int4"] | None = None
    """Quantise the model's weights while loading."""
    device: str | None = None
    """cpu, cuda or cuda:1. Default: the best there is."""
    dtype: Literal["bfloat16", "float16", "float32"] | None = None
    """Of the weights and the cache. A CPU always computes in float32."""
    device_memory: str | None = None
    """The most VRAM to take, with CUDA's context, such as 12GiB. The rest stays in RAM. Default: what is free."""
    threads: int | None = None
    """CPU threads. Default: the physical cores that this process may use."""
    cache_dir: PathText | None = None
    """Also KVTUI_CACHE. Default: ./cache if it is kvtui's, else your cache folder."""
    tailm: Switch = False
    """Add +tailm, the fitted tail, to the retriever."""
    tailm_dir: PathText | None = None
    """Where tailM's files are. Default: in the cache's folder."""
    tailm_check: Switch = False
    """After each answer, report the attention error with and without tailM."""
    kv_stream: bool | None = None
    """When full or a prefill does not fit the device: stream, or refuse. Default: stream."""
    arena: str | None = None
    """Device memory for streamed K and V: 512MiB, 8G. Default: fitted to free memory."""
    resident_tokens: str | None = None
    """Force all of the context past this token off the device."""
    exact: Annotated[bool, Parameter(name="--retriever.exact", negative="--no-retriever.exact")] = True
    """Without it, search a graph: native becomes hnsw, and edge and qdrant get +hnsw."""
    hnsw_ef: Annotated[int | None, Parameter(name="--retriever.hnsw-ef")] = None
    """The beam of a graph search. Default: 128."""
    proj: Switch = False
    """Add +proj, query-aware edges, to hnsw."""
    url: str | None = None
    """The Qdrant server, or a cluster's nodes with commas between them. Also QDRANT_URL; there is no default."""
    api_key: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = field(default=None, repr=False)
    """Its key. Also QDRANT_API_KEY, which other users of this machine cannot read."""
    upsert: Switch = False
    """Upload the cache to the Qdrant server, or what is missing of it."""
    qdrant_shards: int | None = None
    """Shards of each new collection. Default: the server's."""
    qdrant_replicas: int | None = None
    """Replicas of each new collection. Default: the server's."""
    json: Switch = False
    """One JSON object per line on stdout, and nothing else there."""
    debug: Switch = False
    """Show a traceback on failure."""

    @property
    def n_given(self) -> bool | None:
        """None without -n, like the value of any flag that was left out."""
        return None if self.n_retrieved is None else True

    def specs(self, default: str, peers: tuple[str, ...] = ()) -> tuple[list[Spec], list[str]]:
        """Return the retrievers and the peers that -r names, and refuse options that none of them would use.

        In `default`, {} stands for the default retriever.
        """
        needs_tailm = self.tailm or self.tailm_dir is not None or self.tailm_check or self.proj or not self.exact
        default = default.format(TAILM_RETRIEVER if needs_tailm else _DEFAULT.retriever)
        names = [name.strip() for name in (default if self.retriever is None else self.retriever).split(",")]
        specs = [self._modified(parse_spec(name)) for name in names if name not in peers]
        has_tail, has_beam = any(spec.has_tailm for spec in specs), any(spec.has_beam for spec in specs)
        named = {spec.name for spec in specs}
        for flag, given, used, fix in (
            ("--tailm", self.tailm, has_tail, "a retriever that selects and has no tail, such as native"),
            ("-n", self.n_retrieved is not None, any(not spec.entry.exact for spec in specs), "native, topk or hnsw"),
            ("--tolerance", self.tolerance is not None, any(spec.tail == TAILQ for spec in specs), "native+tailq"),
            ("--tailm-dir", self.tailm_dir is not None, has_tail, "a retriever with +tailm"),
            ("--tailm-check", self.tailm_check, has_tail, "a retriever with +tailm"),
            ("--resident-tokens", self.resident_tokens is not None, "stream" in named, "stream"),
            ("--no-retriever.exact", not self.exact, has_beam, "native, edge or qdrant"),
            ("--retriever.hnsw-ef", self.hnsw_ef is not None, has_beam, "hnsw, or a retriever with +hnsw"),
            ("--proj", self.proj, GRAPH in named, "hnsw"),
            ("--url", self.url is not None, SERVER in named, SERVER),
            ("--api-key", self.api_key is not None, SERVER in named, SERVER),
            ("--upsert", self.upsert, SERVER in named, SERVER),
        ):
            if given and not used:
                raise UsageError(f"{flag} has no effect with {', '.join(names)}. Leave it out, or use {fix}.")
        if SERVER in named and not self._server()["url"]:
            raise UsageError("qdrant has no default address. Give --url, or set QDRANT_URL.")
        if not self.upsert and (self.qdrant_shards, self.qdrant_replicas) != (None, None):
            raise UsageError("--qdrant-shards and --qdrant-replicas apply when collections are made. Add --upsert.")
        if self.draft == "off" and self.draft_tokens is not None:
            raise UsageError("--draft-tokens has no effect with --draft off. Leave one of them out.")
        for name in ("top_k", "top_p", "min_p"):
            if name in self.sampling() and self.temperature == 0:
                raise UsageError(
                    f"{as_flag(name)} has no effect while answers are greedy. Give a --temperature above 0."
                )
        return list(dict.fromkeys(specs)), [name for name in peers if name in names]

    def _modified(self, spec: Spec) -> Spec:
        """Apply --tailm, --proj and --no-retriever.exact. Parsing the result refuses what cannot be combined."""
        if not self.exact and spec.name == "native":
            spec = spec._replace(name=GRAPH)
        takes = spec.entry.modifiers
        spec = spec._replace(
            tail=spec.tail or (TAILM if self.tailm and TAILM in takes else None),
            graph=spec.graph or (not self.exact and GRAPH in takes),
            proj=spec.proj or (self.proj and spec.entry.index is not None),
        )
        return parse_spec(str(spec))

    def sampling(self) -> dict[str, Any]:
        """The sampling settings that flags have moved from their defaults."""
        given = {name: getattr(self, name) for name in Sampling.__struct_fields__}
        return {name: value for name, value in given.items() if value not in (None, getattr(_DEFAULT, name))}

    def left_to_publisher(self) -> tuple[str, ...]:
        return tuple(name for name in Sampling.__struct_fields__ if getattr(self, name) is None)

    def named(self) -> set[str]:
        """The fields of `Settings` that flags chose."""
        named = {name for name in Settings.__struct_fields__ if getattr(self, name, None) is not None}
        named -= set() if self.tailm_check else {"tailm_check"}
        # These flags were validated against this command line's retriever, so a saved one must not replace it.
        tied = {"n_retrieved", "tolerance", "tailm_dir", "tailm_check", "resident_tokens", "hnsw_ef", "url", "api_key"}
        modified = self.tailm or self.proj or self.upsert or not self.exact
        return named | ({"retriever"} if named & tied or modified else set())

    def _server(self) -> dict[str, Any]:
        given = {"url": self.url, "api_key": Secret(self.api_key) if self.api_key else None}
        return server_from_environment() | {name: value for name, value in given.items() if value}

    def settings(self, spec: Spec | None, max_new_tokens: int = _DEFAULT.max_new_tokens) -> Settings:
        if self.model == "" or (self.dataset is not None and not (self.dataset and all(self.dataset))):
            raise UsageError(f"{'-m' if self.model == '' else '-d'} is empty. Give a name or a path, or leave it out.")
        resident = self.resident_tokens
        settings = replace(
            _DEFAULT,
            **{name: value for name in _AS_GIVEN if (value := getattr(self, name)) is not None},
            model=self.model or default_model(),
            dataset=join_sources(self.dataset or [_DEFAULT.dataset]),
            encoding=None if self.encoding is None else encoding_named(self.encoding),
            exclude=tuple(sorted(set(self.exclude or ()))),
            context=None if self.context is None else parse_tokens(self.context),
            system=self.system or None,
            cache_dir=self.cache_dir or default_cache_dir(),
            retriever=str(spec or "full"),
            max_new_tokens=max_new_tokens if self.max_new_tokens is None else self.max_new_tokens,
            arena=None if self.arena is None else parse_bytes(self.arena),
            device_memory=None if self.device_memory is None else parse_bytes(self.device_memory),
            resident_tokens=None if resident is None else 0 if resident.strip() == "0" else parse_tokens(resident),
            **self._server(),
            **self.sampling(),
        )
        require_utf8(settings)
        return settings


@Parameter(name="*")
@dataclass(kw_only=True)
class SweepOptions(Options):
    """As `eval` and `bench` take them."""

    context: str | None = None
    """Read at most this many tokens: 8192, 128k, 1m. A list such as 8k,32k measures each."""
    n_retrieved: Annotated[str | None, Parameter(alias="-n")] = None  # type: ignore[assignment]
    """Keys kept per query head, or a list such as 64,256. Default: 128. If given, +tailq reads at least so many."""
    tolerance: str | None = None  # type: ignore[assignment]
    """+tailq reads a key exactly if its share of a head's attention is above this, or a list. Default: 0.00025."""

    def grid(self, specs: Sequence[Spec | None], max_new_tokens: int) -> "Grid":
        from kvtui.sweep.design import make_grid, split_lengths

        require_text(join_sources(self.dataset or []), "measure")
        swept = "context", "n_retrieved", "tolerance"
        shared = Options(**{each.name: getattr(self, each.name) for each in fields(self) if each.name not in swept})
        return make_grid(
            [shared.settings(spec, max_new_tokens) for spec in specs],
            [] if self.context is None else list(map(parse_tokens, split_lengths(self.context))),
            _numbers("-n", self.n_retrieved, int, "64,256"),
            _numbers("--tolerance", self.tolerance, float, "0.001,0.0001"),
        )


def _numbers(flag: str, text: str | None, kind: type, example: str) -> list[Any]:
    try:
        return [] if text is None else list(map(kind, text.split(",")))
    except ValueError:
        raise UsageError(f"{flag} is {text!r}. Give one number, or a list like {example}.") from None
