"""What the user has chosen."""

import math
from dataclasses import dataclass, field

from msgspec import Struct

from kvtui.errors import KvtuiError, UsageError

DEFAULT_MODEL = "ibm-granite/granite-4.0-350m"
BUILT_IN_DATASETS = {
    "niah": "Needles hidden in Python's documentation",
    "squad": "SQuAD v1.1 paragraphs (a download)",
    "qdrant": "The Rust source of Qdrant (a download)",
}
INDEXES = ("hnsw", "hnsw+proj", "edge", "edge+hnsw", "qdrant")  # as a prefill offers them
MAX_RETRIEVED = 8192
MAX_BEAM = 65536
MAX_PROMPT = 1_000_000  # characters


def require_prompt_length(prompt: str) -> None:
    if len(prompt) > MAX_PROMPT:
        raise KvtuiError(
            f"The prompt is longer than the limit of {MAX_PROMPT:,} characters. "
            "Save the long part as a file, and prefill it with -d."
        )


@dataclass(frozen=True)
class Secret:
    """No printing of it shows its value. Whoever encodes settings leaves it out first."""

    value: str = field(repr=False)


class Settings(Struct, frozen=True, kw_only=True):
    # These choose the cache: a change takes an `Open`.
    model: str = DEFAULT_MODEL
    dataset: str = "niah"  # several paths, globs or git URLs stand one on a line
    saved: str | None = None  # a cache's folder: its own tokens are opened, whatever has become of `dataset`
    trust_remote_code: bool = False  # for this run only: it is never stored to be used again
    context: int | None = None
    system: str | None = None
    device: str | None = None
    dtype: str | None = None
    weights: str | None = None
    cache_dir: str = "cache"
    synthetic: bool = False
    record: str | None = None
    record_indices: bool = False
    # These can change between two tokens, by `Configure`.
    retriever: str = "native+tailm"
    n_retrieved: int = 128
    max_new_tokens: int = 512
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    thinking: bool = False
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

    def trusts(self, model: str) -> bool:
        """The user vouched for one model's code, not for any name typed later."""
        return self.trust_remote_code and model == self.model

    def __post_init__(self) -> None:
        if not 1 <= self.n_retrieved <= MAX_RETRIEVED:
            raise UsageError(f"n is {self.n_retrieved}. Give a number of keys from 1 to {MAX_RETRIEVED:,}.")
        if self.max_new_tokens < 1:
            raise UsageError(f"The limit on new tokens is {self.max_new_tokens}. Give 1 or more.")
        if not 0 <= self.temperature < math.inf:
            raise UsageError(f"The temperature is {self.temperature}. Give 0 for greedy, or a number above it.")
        if not 0 < self.top_p <= 1:
            raise UsageError(f"top-p is {self.top_p}. Give a share above 0 and at most 1.")
        if self.seed is not None and self.seed < 0:
            raise UsageError(f"The seed is {self.seed}. Give 0 or more.")
        if self.resident_tokens is not None and self.resident_tokens < 0:
            raise UsageError(f"The number of resident tokens is {self.resident_tokens}. Give 0 or more.")
        if not 1 <= self.hnsw_ef <= MAX_BEAM:
            raise UsageError(f"ef is {self.hnsw_ef}. Give a beam from 1 to {MAX_BEAM:,}.")
        for what, count in (("shards", self.qdrant_shards), ("replicas", self.qdrant_replicas)):
            if count is not None and count < 1:
                raise UsageError(f"The number of {what} is {count}. Give 1 or more.")
