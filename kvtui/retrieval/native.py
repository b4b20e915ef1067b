"""The `native` retriever: scan a 4-bit sketch on the device, then read only the candidates' rows, perhaps from RAM."""

import functools
from typing import Any

import torch
from torch import Tensor

from kvtui.backends import reference
from kvtui.backends.memory import CannotPin
from kvtui.backends.partial import LiveLse, Partial, Picks, by_group, join_queries, merge, split_queries
from kvtui.backends.pass_table import PASS_TOKENS
from kvtui.backends.sketch import FIRST_KEYS, LAST_KEYS, Rule, sketch_width
from kvtui.errors import KvtuiError
from kvtui.job import Job
from kvtui.kv.manifest import Shape
from kvtui.kv.placement import ContextBytes
from kvtui.kv.residency import end_positions, require_room
from kvtui.kv.sketches import sketch_bytes
from kvtui.retrieval.contract import BuildContext, Retriever, RetrieverInfo
from kvtui.retrieval.quantised import PackedLayer, middle_length, packed_layers, packed_row_bytes
from kvtui.retrieval.registry import TAILQ


def _join(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def search_bytes(shape: Shape, dtype: torch.dtype, length: int, packing: str | None, has_tailq: bool) -> ContextBytes:
    row = packed_row_bytes(shape, packing) if packing else 2 * shape.kv_heads * shape.dim * dtype.itemsize
    layers, codes = len(shape.layers), shape.kv_heads * length * sketch_width(shape.dim) // 2
    return ContextBytes.for_search(
        layers * length * row, sketch_bytes(shape, length), codes * has_tailq, layers, bool(packing)
    )


class Native(Retriever):
    adds_tail = is_invariant = True

    def __init__(self, build: BuildContext) -> None:
        self._residency = residency = build.residency
        length, job = residency.context.length, build.job
        self._n, self._tails = min(build.n, length), build.tails
        # With no more than n keys in the middle there is nothing to choose among, and little to save.
        packing = build.spec.packing if middle_length(length) > build.n else None
        if build.spec.packing and not packing:
            job.notice(f"This context is too short for +{build.spec.packing} to save anything; its rows stay exact.")
        size, has_tailq = sketch_bytes(residency.shape, length), build.spec.tail == TAILQ
        sizes = search_bytes(residency.shape, residency.context.dtype, length, packing, has_tailq)
        self._placed = placed = residency.place(sizes, packing)
        try:
            self._packed = packed_layers(residency, packing, job) if packing else None
            self._rows = (
                [layer.middle for layer in self._packed]
                if self._packed
                else residency.nearest(job, placed.has_all_rows)
            )
        except CannotPin as error:
            way_out = "Lower --context" if packing else "Add +q8, which halves them"
            raise KvtuiError(f"{error} `native` reads its rows from pinned RAM. {way_out}, or use `stream`.") from error
        check = functools.partial(
            require_room, "The sketch", size, residency.device, "Use `stream`, or lower --context."
        )
        prepare = functools.partial(self._prepare_keys, job)
        label = "Reading the keys' sketch"
        self._sketches = residency.shared(f"sketch {packing}", job, label, prepare, check, copies=True)
        self._end_positions = end_positions(length, FIRST_KEYS, LAST_KEYS).to(residency.device)
        self.info = RetrieverInfo(residency.kernels.SEARCH, self._n, size, sum(rows.nbytes for rows in self._rows))
        self._crosses_bus = self._rows[0].keys.device.type != residency.device.type
        if residency.is_mapped(self._rows):
            self.info = self.info._replace(kernel=f"{self.info.kernel}, rows in a mapped file", ram_bytes=0)
        if residency.backend.has_own_memory and not self._crosses_bus:
            kernel = f"{self.info.kernel}, rows on the device"
            self.info = self.info._replace(kernel=kernel, device_bytes=size + self.info.ram_bytes, ram_bytes=0)
        self._rule = Rule(build.settings.tolerance, min(build.settings.least_rows, length)) if has_tailq else None
        self.step_bytes = size * (2 if has_tailq and not residency.backend.has_own_memory else 1)  # CUDA samples values
        self._tailq = self._read_tailq(self._rule, packing, job) if self._rule else None

    def _prepare_keys(self, job: Job, layer: int) -> Any:
        sketch = self._residency.sketches.layer(layer, "keys", job)
        if self._packed:  # the search then gets the middle's rows alone, and queries that are already mapped
            sketch = sketch.rebased(self._packed[layer].key_mean, self._packed[layer].key_map)
        return self._residency.kernels.prepare(sketch, with_ends=not self._packed)

    def _read_tailq(self, rule: Rule, packing: str | None, job: Job) -> list[Any]:
        """Load the values' sketch and make the row caches. The first layers' codes stay in RAM if VRAM is short."""
        residency, info, layers = self._residency, self.info, len(self._residency.layers)
        size = sketch_bytes(residency.shape, residency.context.length)
        codes = residency.shape.kv_heads * residency.context.length * sketch_width(residency.shape.dim) // 2

        def prepare(layer: int) -> tuple[Any, bool]:
            sketch = residency.sketches.layer(layer, "values", job)
            if self._packed:
                sketch = sketch.rebased(self._packed[layer].value_mean, self._packed[layer].value_map)
            return residency.kernels.prepare_tail(sketch, layer < moved), layer < moved

        def check() -> None:
            require_room(
                "The values' sketch", size - moved * codes, residency.device, "Use +tailm, or lower --context."
            )

        token_bytes = info.ram_bytes // self._rows[0].tokens
        slots = min(self._rows[0].tokens, self._placed.rows // token_bytes) if self._crosses_bus else 0
        moved = self._placed.value_layers_in_ram if residency.backend.has_own_memory else 0
        fits = residency.backend.has_own_memory and moved < layers
        try:
            label, guard = "Reading the values' sketch", (lambda: None) if fits else check
            self._held = residency.shared(f"values {packing}", job, label, prepare, guard, copies=not moved)
        except CannotPin as error:
            raise KvtuiError(f"{error} The values' sketch fits neither there nor on the device. Use +tailm.") from error
        moved = sum(in_ram for _, in_ram in self._held)
        self.info = info._replace(
            kernel=f"{info.kernel}, {residency.kernels.TAIL}"
            + f" (from RAM in {moved} of {layers} layers)" * bool(moved),
            keys_read=min(residency.context.length, FIRST_KEYS + LAST_KEYS + rule.least),  # at least
            device_bytes=info.device_bytes + size - moved * codes + slots * token_bytes,
            ram_bytes=info.ram_bytes + moved * codes,
        )
        if not slots:
            return [prepared for prepared, _ in self._held]
        from kvtui.backends.cuda.row_cache import RowCache

        residency.backend.release()  # so that the rows take the place of what building left free
        caches = (RowCache.for_rows(*rows, slots, residency.device) for rows in self._rows)
        return [prepared._replace(row_cache=cache) for (prepared, _), cache in zip(self._held, caches, strict=True)]

    @property
    def row_caches(self) -> list[Any]:
        return [tail.row_cache for tail in self._tailq or () if self._crosses_bus]

    def forget_rows(self) -> None:
        for cache in self.row_caches:
            cache.clear()

    def bus_bytes(self) -> int | None:
        """The bytes of all rows that it has read over PCIe so far. Only a row cache counts them. Waits for the GPU."""
        if not self._crosses_bus:
            return 0
        kv_heads, length, _ = self._rows[0].keys.shape
        fetched = sum(int(cache.fetched) for cache in self.row_caches)
        return fetched * self._rows[0].nbytes // (kv_heads * length) if self._tailq else None

    @property
    def is_packed(self) -> bool:
        return bool(self._packed)

    def operands(self, layer: int) -> tuple[Any, Tensor, Tensor, int, float, Any, Rule | None]:
        """What the kernels' `search` takes between the query and the live tokens' lse."""
        (keys, values), tails = self._rows[layer], self._tailq or self._tails
        scale = self._residency.shape.scale
        return self._sketches[layer], keys, values, self._n, scale, tails and tails[layer], self._rule

    def attend(self, layer: int, query: Tensor, live: LiveLse | None = None) -> Partial:
        if self._packed:
            return self._attend_packed(self._packed[layer], layer, query, live)
        return self._residency.kernels.search(query, *self.operands(layer), live)

    def attend_only(self, layer: int, query: Tensor, live: LiveLse | None = None) -> Partial:
        if self._packed or not self._rule:
            return self.attend(layer, query, live)
        sketch, keys, values, _, scale, tail, rule = self.operands(layer)
        return self._residency.kernels.search(query, sketch, keys, values, 0, scale, tail, rule, live)

    def _attend_packed(self, packed: PackedLayer, layer: int, query: Tensor, live: LiveLse | None) -> Partial:
        """Search quantised rows. The torch operators around the search go token by token, for batch invariance."""
        kernels, (sketch, keys, values, n, scale, tail, rule) = self._residency.kernels, self.operands(layer)
        counts = [1] * query.shape[1] if query.shape[1] <= PASS_TOKENS else [query.shape[1]]
        queries = [each.contiguous() for each in query.split(counts, 1)]
        end_scores = [reference.scores(each, packed.ends.keys, scale) for each in queries]

        def beside() -> Tensor:
            """The lse of all but the middle, less what centring the keys took from the middle's scores."""
            lse = [scores.logsumexp(-1) for scores in end_scores]
            if live:
                lse = [torch.logaddexp(a, b.contiguous()) for a, b in zip(lse, live().split(counts, 1), strict=True)]
            return _join([each - packed.shift(own, scale) for each, own in zip(lse, queries, strict=True)])

        def finish(middle: Partial, query: Tensor, scores: Tensor) -> Partial:
            kept, picks = self._with_ends(packed.restore(middle, query, scale), scores, packed.ends.values)
            whole = kernels.add_tail(kept, query, tail, scale) if self._tails else kept
            return whole._replace(picks=picks, read=kept.read)

        mapped, given = _join([packed.map_query(each) for each in queries]), (tail, rule, beside) if rule else (None,)
        found = kernels.search(mapped, sketch, keys, values, n, scale, *given)
        return join_queries(list(map(finish, split_queries(found, counts), queries, end_scores)))

    def _with_ends(self, middle: Partial, scores: Tensor, values: Tensor) -> tuple[Partial, Picks]:
        """Add the ends. Without tailq, only those that beat the weakest pick: tailM covers the weaker ones.

        The partial keeps the middle's picks, for tailM. The n strongest of all the keys kept come beside it.
        """
        assert middle.picks is not None
        if not self._tailq:
            scores = scores.masked_fill(scores < middle.picks.scores.amin(-1, keepdim=True), -torch.inf)
        out = by_group(scores.softmax(-1).nan_to_num_(0.0), len(values)) @ values.float()
        kept = merge(middle, ends := Partial(out.view_as(middle.out), scores.logsumexp(-1)))
        read = kept.lse if middle.read is None else torch.logaddexp(middle.read, ends.lse)
        rows = None if middle.rows is None else middle.rows + scores.shape[-1]
        best, slots = torch.cat([middle.picks.scores, scores], -1).topk(self._n, sorted=False)
        positions = torch.cat([middle.picks.positions, self._end_positions.expand_as(scores)], -1)
        return kept._replace(read=read, rows=rows), Picks(positions.gather(-1, slots), best)
