"""Drafts from a model's MTP head. On CUDA, all the steps of a round are one graph.

The head's attention reads the context's first keys and a window of recent ones, which are made here. So a cache holds
nothing for it, and a step's cost does not depend on the context's length.
"""

import functools
import itertools
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from kvtui.backends.kv import KV
from kvtui.backends.sketch import FIRST_KEYS
from kvtui.backends.weight_quant import TILE, Packed
from kvtui.messages import MAX_DRAFTS
from kvtui.model.hook import Attend, RecurrentStates, cache_keyword
from kvtui.model.linear import PackedLinear
from kvtui.model.loading.loader import Model
from kvtui.model.mtp import mtp_head

RECENT_KEYS = 1024
PRIMED_TOKENS = {"cpu": 28, "cuda": 252}  # the context's last tokens, which are recomputed to fill a new window
COMMON_TOKENS, OTHER_TOKENS = 32768, 8192  # the vocabulary of drafts: a tokenizer's first tokens, and those in use
_KEYS = FIRST_KEYS + RECENT_KEYS
_UNUSED_ROW = _KEYS + MAX_DRAFTS  # the rows before it hold the drafts' own keys, and padding is written here
_STEP_TOKENS = 8  # the tokens that a round's first step can take in
_LONGEST_GAP = 16  # a window that has missed more tokens than this is rebuilt


class MtpWindow:
    """The head's KV cache for one sequence: the sink's keys, and then a ring buffer. Keys are stored after RoPE."""

    def __init__(self) -> None:
        self.rows: Tensor | None = None  # [2, KV heads, rows, dim]
        self.stored = 0  # how many keys were ever written
        self.tokens: list[int] = []  # the live tokens whose hidden states it has had
        self.waiting: list[Tensor] = []  # the last of those, [tokens, width] each, that have no keys yet
        self._is_borrowed = False

    def add(self, tokens: list[int], hidden: Tensor) -> None:
        """`hidden` [count, width] are the final hidden states of the live `tokens` before the last.

        The next pass may overwrite them, so start the drafts or call `keep` before it.
        """
        first, known = len(tokens) - 1 - len(hidden), len(self.tokens)
        if not (0 <= first - known <= _LONGEST_GAP and tokens[:known] == self.tokens):
            self.rows, self.tokens = None, []
        if first != len(self.tokens) or not self.tokens:
            self.waiting = []
        self.tokens += tokens[len(self.tokens) : -1]
        self.waiting.append(hidden)
        self._is_borrowed = True

    def keep(self) -> None:
        if self.waiting and self._is_borrowed:
            self.waiting[-1], self._is_borrowed = self.waiting[-1][-RECENT_KEYS:].clone(), False
            del self.waiting[:-RECENT_KEYS]

    def places(self, count: int) -> list[int]:
        """Allocate the rows for the next `count` keys."""
        first, self.stored = self.stored, self.stored + count
        return [at if at < _KEYS else FIRST_KEYS + (at - FIRST_KEYS) % RECENT_KEYS for at in range(first, self.stored)]


class MtpDrafts:
    """Drafts that a GPU may still be computing, while the host reports the last round and launches the next."""

    def __init__(self, tokens: Tensor) -> None:
        self.on_device, self._on_host = tokens if tokens.is_cuda else None, tokens.to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream(tokens.device).record_event() if tokens.is_cuda else None

    @functools.cached_property
    def tokens(self) -> list[int]:
        """Wait for the drafts, but not for a pass that was launched after them."""
        if self._copied:
            self._copied.synchronize()
        return self._on_host.tolist()


class DraftVocabulary:
    """The output head costs more than the rest of a step, so drafts come from a part of it.

    Tokenizers number their commonest tokens first. The rows of other tokens are copied as those turn up.
    """

    def __init__(self, head: Any) -> None:
        self._head, self._slots, self._turn = head, dict[int, int](), itertools.cycle(range(OTHER_TOKENS))
        self._is_whole = head.out_features <= COMMON_TOKENS + OTHER_TOKENS
        self._is_whole |= head.bias is not None or getattr(head, "order", None) is not None
        if not self._is_whole:
            self._common, self._others = _rows(head, 0, COMMON_TOKENS), _rows(head, 0, OTHER_TOKENS, copy=True)
            self._held = list(range(OTHER_TOKENS))
            self._ids = torch.tensor([*range(COMMON_TOKENS), *self._held], device=head.weight.device)

    def include(self, tokens: Iterable[int]) -> None:
        """Add these tokens to the draft vocabulary, in place of the oldest additions."""
        new = [each for each in dict.fromkeys(tokens) if each >= COMMON_TOKENS and each not in self._slots]
        if self._is_whole or not (new := new[-OTHER_TOKENS:]):
            return
        slots = list(itertools.islice(self._turn, len(new)))
        for slot, token in zip(slots, new, strict=True):
            self._slots.pop(self._held[slot], None)
            self._slots[token], self._held[slot] = slot, token
        places = np.array([slots, new])
        given = torch.from_numpy(np.concatenate([places, places // TILE, places % TILE]))
        to, source, to_tile, source_tile, to_lane, source_lane = given.to(self._ids.device, non_blocking=True)
        self._ids[COMMON_TOKENS:][to] = source
        others, whole = self._others.weight, self._head.weight
        if not isinstance(whole, Packed):
            others[to] = whole[source]
            return
        for target, part in zip(_by_lane(others), _by_lane(whole), strict=True):
            target[to_tile, ..., to_lane] = part[source_tile, ..., source_lane]

    def likeliest(self, hidden: Tensor) -> Tensor:
        """hidden [1, width] -> a token, [1]."""
        if self._is_whole:
            return self._head(hidden).argmax(-1)
        return self._ids.index_select(0, torch.cat([self._common(hidden), self._others(hidden)], -1).argmax(-1))


def _by_lane(weight: Packed) -> list[Tensor]:
    """Views [tiles, ..., TILE] of a packed matrix's tensors. A compact block has its words, and then extra bytes."""
    form, codes = weight.format, [weight.codes]
    if form.is_compact:
        count = form.bits * TILE
        words, extra = weight.codes[..., :count], weight.codes.view(torch.uint8)[..., 4 * count :]
        codes = [each.unflatten(2, (-1, TILE)) for each in (words, extra) if each.numel()]
    return [part for part in (*codes, weight.scales, weight.offsets) if part is not None]


def _rows(head: Any, start: int, stop: int, copy: bool = False) -> Any:
    """A linear layer of the same kind, on some of this one's rows."""
    change: Callable[[Tensor], Tensor] = Tensor.clone if copy else Tensor.detach
    if isinstance(head, PackedLinear):
        return PackedLinear(head.weight.rows(start, stop).map(change))
    if type(head) is not torch.nn.Linear:
        return type(head)(change(head.weight[start:stop]), None)
    part = torch.nn.Linear(head.in_features, stop - start, bias=False, device="meta")
    part.weight = torch.nn.Parameter(change(head.weight[start:stop]), requires_grad=False)
    return part


class MtpRunner:
    """Runs one model's MTP head. Each sequence's window is copied into a static buffer, so one graph serves all."""

    def __init__(self, model: Model) -> None:
        self._model, self._backend, self._decoder = model, model.backend, model.module.get_decoder()
        self._head, self._embed = mtp_head(model.module), model.module.get_input_embeddings()
        self.vocabulary = DraftVocabulary(model.module.get_output_embeddings())
        size = 2, model.shape.kv_heads, _UNUSED_ROW + 1, model.shape.dim
        self._rows = torch.zeros(size, dtype=model.dtype, device=model.device)
        self._hidden = torch.zeros(_STEP_TOKENS, model.config.text_config.hidden_size, device=model.device)
        # The first step's tokens; then for those and each later step, the position, the row and the count of keys.
        self._inputs = torch.zeros(4 * (_STEP_TOKENS + MAX_DRAFTS), dtype=torch.int64, device=model.device)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._primed: tuple[weakref.ref[np.ndarray], MtpWindow] | None = None  # of the context that was last used
        self._user: weakref.ref[MtpWindow] | None = None
        self.step_s = 0.0  # the shortest measured time for a draft

    def start(self, window: MtpWindow, context: np.ndarray, tokens: list[int], steps: int) -> MtpDrafts:
        """Start on the `steps` drafts that follow the `context` and the live `tokens`. It does not wait for CUDA."""
        with self._backend.lock:
            if window.rows is None:
                self._begin(window, context, tokens[: -sum(map(len, window.waiting))])
            waiting, window.waiting = window.waiting, []
            hidden = waiting[0] if len(waiting) == 1 else torch.cat(waiting)
            ids, end = tokens[-min(len(hidden), RECENT_KEYS) :], len(context) + len(tokens)
            self._take_over(window)
            if len(ids) > _STEP_TOKENS:
                earlier = slice(-len(ids), -_STEP_TOKENS)
                self._store(window, ids[earlier], list(range(end)[earlier]), hidden[earlier])
                self.vocabulary.include(ids)
                hidden, ids = hidden[-_STEP_TOKENS:], ids[-_STEP_TOKENS:]
            self._hidden[-len(ids) :].copy_(hidden)
            self._set_inputs(window, ids, end)
            drafts = MtpDrafts(self._run(steps))
            self.vocabulary.include(ids)
            return drafts

    def warm_up(self, context: np.ndarray, sizes: list[int]) -> None:
        """Prime the context's window, and compile and capture these numbers of steps."""
        for steps in sizes:
            tokens, window = [0] * 2 * _STEP_TOKENS, MtpWindow()
            window.add(tokens, self._hidden.new_ones(len(tokens) - 1, self._hidden.shape[1]))
            self.start(window, context, tokens, steps)

    def _take_over(self, window: MtpWindow) -> None:
        """Load this window into the static buffer `_rows`, after copying out the one that was there."""
        assert window.rows is not None
        if window.rows is self._rows:
            return
        if self._user and (last := self._user()) and last.rows is self._rows:
            last.rows = self._rows.clone()
        window.rows, self._user = self._rows.copy_(window.rows), weakref.ref(window)

    def _set_inputs(self, window: MtpWindow, ids: list[int], end: int) -> None:
        """`end` is the position after the last token. Padding goes in front."""
        padding, places = _STEP_TOKENS - len(ids), window.places(len(ids))
        later = range(keys := min(window.stored, _KEYS), keys + MAX_DRAFTS)
        flat = [0] * padding + ids + [0] * MAX_DRAFTS + [*range(end - _STEP_TOKENS, end + MAX_DRAFTS)]
        flat += [_UNUSED_ROW] * padding + places + [*later, *later] + [0] * _STEP_TOKENS
        self._inputs.copy_(torch.from_numpy(np.array(flat, np.int64)), non_blocking=True)

    def _run(self, steps: int) -> Tensor:
        if (graphs := self._backend.graphs) is None:
            return self._timed(steps, functools.partial(self._steps, steps))
        if steps not in self._graphs:
            if pin := getattr(self._embed, "pin", None):
                pin()
            drafts = self._steps(steps)  # compiles the kernels. Running twice only writes the same rows again
            beside = next((graph for graph, _ in self._graphs.values()), None)
            graph = graphs.capture(lambda: drafts.copy_(self._steps(steps)), beside)
            self._graphs[steps] = graph, drafts
            for _ in range(2):  # the first replay uploads the graph
                self._timed(steps, lambda: self._replay(steps).cpu())
        return self._replay(steps)

    def _replay(self, steps: int) -> Tensor:
        graph, drafts = self._graphs[steps]
        graph.replay()
        return drafts.clone()

    def _timed(self, steps: int, work: Callable[[], Tensor]) -> Tensor:
        started = time.perf_counter()
        drafts = work()
        seconds = (time.perf_counter() - started) / steps
        self.step_s = min(self.step_s or seconds, seconds)
        return drafts

    def _steps(self, steps: int) -> Tensor:
        """The head has one layer, so all but the last token of a step only add their keys, and need no causal mask."""
        ids, positions, rows, lengths = self._inputs.view(4, -1)
        ids, hidden, drafts = ids[:_STEP_TOKENS], self._hidden, []
        cos, sin = self._angles(positions)
        for step in range(steps):
            span = slice(_STEP_TOKENS + step - len(ids), _STEP_TOKENS + step)
            attend = self._attention(self._rows, rows[span], lengths[step : step + 1])
            hidden = self._head(self._embed(ids), hidden, (cos[:, span], sin[:, span]), attend)[-1:]
            drafts.append(ids := self.vocabulary.likeliest(hidden))
        return torch.cat(drafts)

    def _angles(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        return self._decoder.rotary_emb(self._hidden, positions.expand(3, 1, -1))

    def _attention(self, window: Tensor, rows: Tensor, length: Tensor | None) -> Attend:
        """It stores the new K and V in these rows, and attends to the first `length`, if that is given."""

        def attend(module: Any, query: Tensor, keys: Tensor, values: Tensor, options: dict[str, Any]) -> Tensor:
            window.index_copy_(2, rows, torch.stack([keys, values]).to(window.dtype))
            if length is None:
                return query
            last = query[:, -1:].contiguous()
            return self._backend.kernels.attend(last, *KV(*window), options["scaling"], length).out.expand_as(query)

        return attend

    def _store(self, window: MtpWindow, ids: list[int], positions: list[int], hidden: Tensor) -> None:
        assert window.rows is not None
        given = torch.tensor([ids, positions, window.places(len(ids))], device=self._model.device)
        self._head(self._embed(given[0]), hidden, self._angles(given[1]), self._attention(window.rows, given[2], None))

    def _begin(self, window: MtpWindow, context: np.ndarray, live: list[int]) -> None:
        """Fill a new window up to the end of `live`. That of a chat's first turn is cached for each context."""
        if not self._primed or self._primed[0]() is not context:
            self._primed = weakref.ref(context), MtpWindow()
            counts = np.bincount(context)
            counts[:COMMON_TOKENS] = 0
            commonest = np.argsort(counts)[-OTHER_TOKENS // 2 :]
            self.vocabulary.include(commonest[counts[commonest] > 0].tolist())
        self.vocabulary.include([*self._model.config.template.end_tokens, *live])
        if len(live) > 1:
            self._prime(window, np.concatenate([context, live]))
            return
        if (primed := self._primed[1]).rows is None:
            primed.waiting = self._prime(primed, context)
        assert primed.rows is not None
        window.rows, window.stored, window.waiting = primed.rows.clone(), primed.stored, primed.waiting + window.waiting

    def _prime(self, window: MtpWindow, tokens: np.ndarray) -> list[Tensor]:
        """Recompute the hidden states of the first and last tokens, which no cache holds, and fill the window.

        Skipping the tokens between can only lower the acceptance rate. Returns the last token's hidden state, if any.
        """
        model, everywhere = self._model, range(len(tokens))
        positions = sorted({*everywhere[:FIRST_KEYS], *everywhere[-PRIMED_TOKENS[self._backend.name] :]})
        window.rows, window.stored = torch.zeros_like(self._rows), 0
        if not positions:
            return []
        given = torch.tensor([[ids := tokens[positions].tolist()], [positions]], device=model.device)
        cache = RecurrentStates(model.config.layer_kinds, model.device, torch.float32).cache
        options = {cache_keyword(type(self._decoder).forward, "past_key_values"): cache}
        with model.offload.one_pass():
            hidden = self._decoder(given[0], position_ids=given[1], kvtui_attend=self._attend_causally, **options)[0][0]
        self._store(window, ids, positions, pad(hidden[:-1], (0, 0, 1, 0)))  # zeros precede token 0, as in llama.cpp
        return [hidden[-1:].clone()]

    def _attend_causally(self, module: Any, query: Tensor, keys: Tensor, values: Tensor, options: Any) -> Tensor:
        keys, values = (each.to(self._model.dtype).contiguous() for each in (keys, values))
        return self._backend.kernels.attend_causal(query, keys, values, options["scaling"]).out
