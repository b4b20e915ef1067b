"""One new token, and what each head read for it. Arrays are little-endian bytes; recordings store them as they are."""

from msgspec import Struct

STRONGEST = 8
WEIGHT_CODES_PER_HALVING, NO_WEIGHT = 16, 255  # a weight is 2 ** (-code / 16)
# What `Step.metrics` holds for each head, in order. One that a retriever cannot know is nan.
# `full` and `stream` read every key, and their picks are the n strongest. After a `ChatContext` event, "the text" here
# includes the earlier turns that are in the context: a step reports too few picks to tell the two shares apart.
METRICS = (
    "text",  # the share of its attention that went to picks in the text; under `full` and `stream`, to all of the text
    "sink",  # the share that went to the sink and the template
    "kept",  # the picks' share of the context's mass: by the tail's estimate, nan where a head has none, 1 where exact
    "tail",  # the share of its attention that went to the tail's estimate; 0 without one
    "entropy",  # in bits, of its attention among its picks
    "distance",  # log2 of the tokens that it looked back: the mean over its picks in the text, weighted by attention
    "new",  # the share of its picks that it did not pick at the step before; nan at an answer's first
)
ERROR = "error"  # `Step.errors`, which is shown as one more metric
SHOWN_METRICS = (*METRICS, ERROR)


class Alternative(Struct, frozen=True):
    text: str
    probability: float


class Indices(Struct, frozen=True):
    """All that `--record-indices` adds to a step. Scores are scaled, as softmax takes them."""

    positions: bytes  # int32 [layers, heads, n]: every pick
    scores: bytes  # float32 [layers, heads, n]
    queries: bytes  # float32 [layers, heads, dim], after RoPE
    # The live tokens' scores follow from these. An answer's first step has all their keys, and later ones the new key.
    keys: bytes = b""  # float32 [tokens, layers, KV heads, dim], after RoPE
    first_key: int = 0  # the number of live tokens before `keys`, counted from the end of this answer's context
    scale: float = 1.0
    live_scores: bytes = b""  # float16 [layers, heads, live tokens]: what a recording of format 1 has in their place


class Step(Struct, frozen=True):
    """One generated token. The fields after `retriever` are empty unless the step was watched."""

    token: int
    text: str
    retriever: str
    probability: float | None = None  # of this token, before temperature and top-p
    alternatives: list[Alternative] = []  # the five likeliest tokens, likeliest first
    metrics: bytes = b""  # float16 [METRICS, layers, heads]
    positions: bytes = b""  # int32 [layers, heads, up to STRONGEST]: its strongest picks past the sink and the template
    weights: bytes = b""  # uint8 codes, shaped alike: their share of that head's attention, strongest first
    indices: Indices | None = None
    errors: bytes = b""  # float16 [layers, heads]: each output's expected relative error, if the retriever predicts it
