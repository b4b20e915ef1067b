"""The flags that all commands share, and how they become `Settings`."""

from dataclasses import dataclass
from typing import Annotated, Literal

from cyclopts import Parameter
from msgspec.structs import replace

from kvtui.cli.surroundings import default_cache_dir
from kvtui.errors import UsageError
from kvtui.messages import Settings
from kvtui.retrieval.registry import TAIL, Spec, parse_spec
from kvtui.units import parse_bytes, parse_tokens

_DEFAULT = Settings()
Switch = Annotated[bool, Parameter(negative="")]


@Parameter(name="*")
@dataclass(kw_only=True)
class Options:
    model: Annotated[str | None, Parameter(alias="-m")] = None
    """Hub name or folder; or random:qwen3.5-9b for timing. Default: ibm-granite/granite-4.0-350m."""
    dataset: Annotated[str | None, Parameter(alias="-d")] = None
    """niah, squad, a file or a folder. Default: niah."""
    context: str | None = None
    """Read at most this many tokens: 8192, 128k, 1m."""
    retriever: Annotated[str | None, Parameter(alias="-r")] = None
    """A spec such as full, window, topk+tailm or stream+q8; for eval and bench, a list. Default: native+tailm."""
    n_retrieved: Annotated[int | None, Parameter(alias="-n")] = None
    """Keys kept per query head. Default: 128."""
    max_new_tokens: Annotated[int | None, Parameter(alias="-g")] = None
    """The longest answer. Default: 512; eval and bench use shorter ones."""
    temperature: float = 0.0
    """0 is greedy."""
    top_p: float = 1.0
    """Sample among the likeliest tokens that make up this share."""
    seed: int | None = None
    """Makes sampling repeatable."""
    system: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None
    """The system prompt. It stands before the text, so another one means another prefill."""
    thinking: bool = False
    """Reasoning, on models that have it."""
    weights: Literal["int8", "int4"] | None = None
    """Quantise the model's weights while loading."""
    device: str | None = None
    """cpu, cuda or cuda:1. Default: the best there is."""
    dtype: Literal["bfloat16", "float16", "float32"] | None = None
    """Of the weights and the cache. A CPU always computes in float32."""
    cache_dir: str | None = None
    """Also KVTUI_CACHE. Default: ./cache if it exists, else your cache folder."""
    tailm: Switch = False
    """Add +tailm to the retriever."""
    tailm_dir: str | None = None
    """Where tailM's files are. Default: in the cache's folder."""
    tailm_check: Switch = False
    """After each answer, report the attention error with and without tailM."""
    kv_stream: bool = True
    """When full or a prefill does not fit the device: stream, or refuse."""
    arena: str | None = None
    """Device memory for streamed K and V: 512MiB, 8G. Default: fitted to free memory."""
    resident_tokens: str | None = None
    """Force all of the context past this token off the device."""
    json: Switch = False
    """One JSON object per line on stdout, and nothing else there."""
    debug: Switch = False
    """Show a traceback on failure."""

    def specs(self, default: str, peers: tuple[str, ...] = ()) -> tuple[list[Spec], list[str]]:
        """The retrievers and the peers that -r names. An option that none of them would use is an error."""
        names = [name.strip() for name in (default if self.retriever is None else self.retriever).split(",")]
        specs = [parse_spec(name) for name in names if name not in peers]
        takes_tail = [TAIL in spec.entry.modifiers for spec in specs]
        specs = [
            spec._replace(tail=spec.tail or (self.tailm and takes))
            for spec, takes in zip(specs, takes_tail, strict=True)
        ]
        selects, has_tail = any(not spec.entry.exact for spec in specs), any(spec.tail for spec in specs)
        for flag, given, used, fix in (
            ("--tailm", self.tailm, any(takes_tail), "native or topk"),
            ("-n", self.n_retrieved is not None, selects, "native, topk or window"),
            ("--tailm-dir", self.tailm_dir is not None, has_tail, "a retriever with +tailm"),
            ("--tailm-check", self.tailm_check, has_tail, "a retriever with +tailm"),
            (
                "--resident-tokens",
                self.resident_tokens is not None,
                any(spec.name == "stream" for spec in specs),
                "stream",
            ),
        ):
            if given and not used:
                raise UsageError(f"{flag} has no effect with {', '.join(names)}. Leave it out, or use {fix}.")
        if not self.temperature and self.top_p != 1:
            raise UsageError("--top-p has no effect while answers are greedy. Add a --temperature above 0.")
        return list(dict.fromkeys(specs)), [name for name in peers if name in names]

    def settings(self, spec: Spec | None, max_new_tokens: int = _DEFAULT.max_new_tokens) -> Settings:
        if self.dataset == "" or self.model == "":
            raise UsageError(
                f"{'-d' if self.dataset == '' else '-m'} is empty. Give a name or a path, or leave it out."
            )
        resident = self.resident_tokens
        return replace(
            _DEFAULT,
            model=self.model or _DEFAULT.model,
            dataset=self.dataset or _DEFAULT.dataset,
            context=None if self.context is None else parse_tokens(self.context),
            system=self.system or None,
            device=self.device,
            dtype=self.dtype,
            weights=self.weights,
            cache_dir=self.cache_dir or default_cache_dir(),
            retriever=str(spec or "full"),
            n_retrieved=_DEFAULT.n_retrieved if self.n_retrieved is None else self.n_retrieved,
            max_new_tokens=max_new_tokens if self.max_new_tokens is None else self.max_new_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            seed=self.seed,
            thinking=self.thinking,
            tailm_dir=self.tailm_dir,
            tailm_check=self.tailm_check,
            kv_stream=self.kv_stream,
            arena=None if self.arena is None else parse_bytes(self.arena),
            resident_tokens=None if resident is None else 0 if resident.strip() == "0" else parse_tokens(resident),
        )
