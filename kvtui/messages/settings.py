"""What the user has chosen."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from kvtui.errors import KvtuiError, UsageError

DEFAULT_MODEL = "ibm-granite/granite-4.0-350m"
TAILM_RETRIEVER = "native+tailm"  # the default beside an option that needs tailM or a graph
NO_TEXT = "none"  # as a dataset: the context is only what the chat template puts before the first question
BUILT_IN_DATASETS = {
    NO_TEXT: "No text: an ordinary chat, at once",
    "niah": "Needles hidden in Python's documentation",
    "squad": "SQuAD v1.1 paragraphs (a download)",
    "qdrant": "The Rust source of Qdrant (a download)",
}
INDEXES = ("hnsw", "hnsw+proj", "edge", "edge+hnsw", "qdrant")  # as a prefill offers them
DEFAULT_RETRIEVED, MAX_RETRIEVED = 128, 8192
DEFAULT_TOLERANCE, MIN_TOLERANCE = 0.00025, 0.000001
MAX_BEAM = 65536
MAX_DRAFTS = 15  # a decode pass holds 16 tokens
DRAFT_SOURCES = ("auto", "off", "lookup", "mtp")
FIXED_SEED = 0  # with the publisher's sampling outside the app, so that a script repeats
MAX_PROMPT = 1_000_000  # characters


def require_prompt_length(prompt: str) -> None:
    if len(prompt) > MAX_PROMPT:
        raise KvtuiError(
            f"The prompt is longer than the limit of {MAX_PROMPT:,} characters. "
            "Save the long part as a file, and prefill it with -d."
        )


@dataclass(frozen=True)
class Secret:
    """A value that `repr` hides. Code that serialises settings must remove it first."""

    value: str = field(repr=False)


class Sampling(Struct, frozen=True, kw_only=True):
    """How a token is chosen from the logits. The penalties count the tokens of the answer so far."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repeat_penalty: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise UsageError(f"The temperature is {self.temperature}. Give 0 for greedy, or a number above it.")
        if not 0 <= self.top_k < 2**31:
            raise UsageError(f"top-k is {self.top_k}. Give a number of tokens, or 0 for all of them.")
        if not 0 < self.top_p <= 1:
            raise UsageError(f"top-p is {self.top_p}. Give a share above 0 and at most 1.")
        if not 0 <= self.min_p <= 1:
            raise UsageError(f"min-p is {self.min_p}. Give a share from 0, which is off, to 1.")
        for what, penalty in (("presence", self.presence_penalty), ("frequency", self.frequency_penalty)):
            if not -2 <= penalty <= 2:
                raise UsageError(f"The {what} penalty is {penalty}. Give a number from -2 to 2; 0 is off.")
        if not 0.1 <= self.repeat_penalty <= 10:
            raise UsageError(f"The repeat penalty is {self.repeat_penalty}. Give a number from 0.1 to 10; 1 is off.")
        if self.seed is not None and self.seed < 0:
            raise UsageError(f"The seed is {self.seed}. Give 0 or more.")


# The settings that are fixed while a cache is open: a change takes an `Open`. The others change by `Configure`.
FIXED_WHILE_OPEN = (
    *("model", "dataset", "saved", "trust_remote_code", "context", "system", "device", "dtype", "weights"),
    *("encoding", "exclude", "cache_dir", "synthetic", "record", "record_indices", "threads", "device_memory"),
)


class Settings(Sampling, frozen=True, kw_only=True):
    """Sampling, what names a cache, and retrieval. It is flat, because recordings store it so."""

    # What names a cache.
    model: str = DEFAULT_MODEL
    dataset: str = "niah"  # several paths, globs or git URLs stand one on a line
    encoding: str | None = None  # of its files that are not Unicode; None is a guess for each
    exclude: tuple[str, ...] = ()  # patterns for files that are left out of it
    saved: str | None = None  # a cache's folder: its own tokens are opened, whatever has become of `dataset`
    trust_remote_code: bool = False  # for this run only: it is never stored to be used again
    context: int | None = None
    system: str | None = None
    device: str | None = None
    device_memory: int | None = None  # bytes, with CUDA's context; None is what is free
    dtype: str | None = None
    weights: str | None = None
    cache_dir: str = "cache"
    synthetic: bool = False
    record: str | None = None
    record_indices: bool = False
    threads: int | None = None  # None is the physical cores that the process may use
    # The answer.
    from_publisher: tuple[str, ...] = ()  # the sampling settings that the user left to the model's publisher
    max_new_tokens: int = 512
    thinking: bool = False
    thinking_budget: int = 4096  # tokens of reasoning, which `max_new_tokens` does not count
    # Speculative decoding, which never changes the answer.
    draft: str = "auto"
    draft_tokens: int | None = None  # the most in a round; None is fitted
    # Retrieval.
    retriever: str = "native+tailq"
    n_retrieved: int = DEFAULT_RETRIEVED
    n_given: bool = False  # the user chose n, even if it is the default
    tolerance: float = DEFAULT_TOLERANCE  # +tailq reads a key exactly if its share of a head's attention is above this
    tailm_dir: str | None = None
    tailm_check: bool = False
    kv_stream: bool = True
    arena: int | None = None  # bytes; None is fitted to free memory
    resident_tokens: int | None = None
    hnsw_ef: int = 128  # a graph search's beam; it is never narrower than n
    url: str | None = None
    api_key: Secret | None = None
    upsert: bool = False  # upload the cache when it is opened
    qdrant_shards: int | None = None  # of each new collection; None leaves it to the server
    qdrant_replicas: int | None = None

    @property
    def sampling(self) -> Sampling:
        return Sampling(**{name: getattr(self, name) for name in Sampling.__struct_fields__})

    def choosing(self, **changes: Any) -> "Settings":
        """With the user's own choices, which the publisher's no longer replace."""
        left = tuple(name for name in self.from_publisher if name not in changes)
        return replace(self, **changes, from_publisher=left)

    def following(self, published: Mapping[str, float]) -> "Settings":
        """With this model's published sampling, wherever the user chose none.

        A user's temperature of 0 asks for the likeliest token, so it drops the published penalties too. One above 0
        asks for variety, so it gets no fixed seed.
        """
        has_own, values = "temperature" not in self.from_publisher, dict[str, Any](published)
        if has_own and not self.temperature:
            values = {}
        elif not has_own and values.get("temperature"):
            values["seed"] = FIXED_SEED
        return replace(self, **{name: values.get(name, getattr(Sampling(), name)) for name in self.from_publisher})

    @property
    def least_rows(self) -> int:
        """The least that a head reads under +tailq, beside the ends: n if the user chose it."""
        return self.n_retrieved if self.n_given or self.n_retrieved != DEFAULT_RETRIEVED else 0

    def trusts(self, model: str) -> bool:
        """`--trust-remote-code` applies only to the model that it was given with."""
        return self.trust_remote_code and model == self.model

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= self.n_retrieved <= MAX_RETRIEVED:
            raise UsageError(f"n is {self.n_retrieved}. Give a number of keys from 1 to {MAX_RETRIEVED:,}.")
        if not MIN_TOLERANCE <= self.tolerance <= 1:
            raise UsageError(
                f"The tolerance is {self.tolerance:g}. Give a share from {MIN_TOLERANCE:f} to 1, "
                "or use `full` to read every key."
            )
        if self.max_new_tokens < 1:
            raise UsageError(f"The limit on new tokens is {self.max_new_tokens}. Give 1 or more.")
        if self.thinking_budget < 0:
            raise UsageError(f"The thinking budget is {self.thinking_budget}. Give a number of tokens, 0 or more.")
        if self.draft not in DRAFT_SOURCES:
            raise UsageError(f"Drafts cannot come from {self.draft!r}. Give one of {', '.join(DRAFT_SOURCES)}.")
        if self.draft_tokens is not None and not 1 <= self.draft_tokens <= MAX_DRAFTS:
            raise UsageError(
                f"The most drafts in a round is {self.draft_tokens}. Give 1 to {MAX_DRAFTS}, or use --draft off."
            )
        if self.resident_tokens is not None and self.resident_tokens < 0:
            raise UsageError(f"The number of resident tokens is {self.resident_tokens}. Give 0 or more.")
        if not 1 <= self.hnsw_ef <= MAX_BEAM:
            raise UsageError(f"ef is {self.hnsw_ef}. Give a beam from 1 to {MAX_BEAM:,}.")
        for what, count in (
            ("shards", self.qdrant_shards),
            ("replicas", self.qdrant_replicas),
            ("threads", self.threads),
            ("bytes of device memory", self.device_memory),
        ):
            if count is not None and count < 1:
                raise UsageError(f"The number of {what} is {count}. Give 1 or more.")
