"""How a turn was computed, in enough detail to reproduce its K and V exactly. Saved conversations store it."""

from msgspec import Struct
from msgspec.structs import asdict, replace

from kvtui.messages.settings import DEFAULT_TOLERANCE, Settings


class Retrieval(Struct, frozen=True):
    """The settings that decide what a step reads of the context."""

    retriever: str
    n_retrieved: int
    tailm_dir: str | None
    hnsw_ef: int
    kv_stream: bool
    arena: int | None
    resident_tokens: int | None
    # A turn that was saved without these is computed again with their defaults.
    tolerance: float = DEFAULT_TOLERANCE
    n_given: bool = False

    @staticmethod
    def of(settings: Settings) -> "Retrieval":
        return Retrieval(*(getattr(settings, name) for name in Retrieval.__struct_fields__))

    def applied_to(self, settings: Settings) -> Settings:
        return replace(settings, **asdict(self))


class Run(Struct, frozen=True):
    """Consecutive steps that ran with the same settings. An answer's first step also reads the prompt."""

    steps: int
    retrieval: Retrieval
    watched: bool  # a watched step may run other kernels


class Computation(Struct, frozen=True):
    id: str  # the turn's
    first: bool  # it follows the context itself; any earlier turns are spelled out in its prompt
    prompt: list[int]
    answer: list[int]  # at least one token
    ended: bool  # the last token is an end token; the next turn's template supplies its own
    runs: list[Run]
    retrievers: list[str]  # as they really ran
    seed: int | None  # the random state after it
    draws: int
    context: int = 0  # how many of the chat's tokens had moved into the context
    prefilled: int = 0  # if this turn moved them: how many tokens of its prompt were prefilled exactly, like all before

    @property
    def tokens(self) -> list[int]:
        """The tokens that this turn adds to the conversation."""
        return self.prompt + self.answer[: len(self.answer) - self.ended]
