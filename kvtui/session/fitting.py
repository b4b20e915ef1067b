"""Carrying out the memory plan: refusing what cannot fit, moving the weights, and trying again with less."""

import traceback
from collections.abc import Callable
from typing import TypeVar

import torch

from kvtui.backends.backend import HOST
from kvtui.backends.memory import CannotPin
from kvtui.engine.memory_plan import SMALLEST_CHUNK, MemoryPlan, Needs, plan_memory, token_bytes
from kvtui.errors import KvtuiError
from kvtui.job import Job
from kvtui.messages import Settings
from kvtui.model.families import experts_per_token
from kvtui.model.loading.loader import Model, load_model
from kvtui.model.loading.weights import Footprint
from kvtui.model.offload import Placement
from kvtui.retrieval.quantised import packed_row_bytes
from kvtui.retrieval.registry import parse_spec
from kvtui.session.plan import Plan
from kvtui.units import counted, format_bytes

Result = TypeVar("Result")
_RETRIES, _SHRINKING = 4, 0.025  # each try gives up twice the share of VRAM that the last one did
_CHAT_TOKENS = 32768


def needs_of(plan: Plan, weights: Footprint, settings: Settings, is_serving: bool = False) -> Needs:
    length, window = plan.length, plan.config.native_window
    if is_serving and not plan.text.files:
        length = settings.context or window
    elif not plan.has_text and plan.backend.has_own_memory:  # or cached experts would leave the chat no room to grow
        length = settings.context or min(_CHAT_TOKENS, window)
    return Needs.of(plan.config, weights, plan.backend, plan.dtype, length, settings, is_serving)


def describe(plan: Plan, weights: Footprint, placement: Placement) -> str:
    """Where the weights lie, and what that does to the speed. Empty if all are in VRAM."""
    parts, crossing = [], weights.streamed(placement)
    if placement.expert_layers:
        size = weights.pinned_experts(placement)
        cached = f"VRAM keeps the {placement.cached_experts} of each layer's {weights.experts} that were used last"
        parts.append(f"{format_bytes(size)} of experts stay in RAM, and {cached}")
        chosen = (experts_per_token(plan.config.text_config) or 1) / weights.experts
        crossing += int(size * chosen * (1 - placement.cached_experts / weights.experts))
    if placement.streamed_layers:
        size = weights.streamed(placement)
        parts.append(f"the last {counted(placement.streamed_layers, 'layer')} ({format_bytes(size)}) stay in RAM")
    if not parts:
        return ""
    rate = plan.backend.bus_bytes_per_s
    speed = (
        f"{format_bytes(crossing)} over PCIe, which at {format_bytes(rate)}/s takes {1000 * crossing / rate:,.0f} ms"
    )
    speed += f": at most {rate / crossing:,.1f} tokens/s without drafts"
    cost = (
        f"If experts are chosen at random, a step moves {speed}"
        if placement.expert_layers
        else f"Each step moves {speed}"
    )
    return f"The weights do not fit the GPU: {'; '.join(parts)}. {cost}."


def summary(weights: Footprint, placement: Placement) -> list[str]:
    """For the Cache pane."""
    in_ram = weights.pinned(placement)
    parts = {
        f"{format_bytes(weights.vram(placement))} on the GPU": weights.total,
        f"{format_bytes(in_ram)} in RAM": in_ram,
        f"{placement.cached_experts} of {weights.experts} experts cached": placement.expert_layers,
        f"{counted(placement.streamed_layers, 'layer')} streamed": placement.streamed_layers,
    }
    return [text for text, applies in parts.items() if applies]


def ways_out(needs: Needs, settings: Settings) -> str:
    """Only what would help this model and this context."""
    ways = []
    if needs.context.least > needs.weights.total // 20:
        ways.append("lower --context")
    if settings.arena:
        ways.append("lower --arena")
    if settings.device_memory:
        ways.append("raise --device-memory")
    if not needs.weights.is_quantised:
        ways.append("quantise with --weights int4")
    ways.append("choose a smaller model or a file with fewer bits")
    return f"Close other programs, {''.join(f'{way}, ' for way in ways[:-1])}or {ways[-1]}."


def shortfall(plan: Plan, needs: Needs, memory: MemoryPlan, vram: int, ram: int, prefills: bool) -> str:
    """Why the plan cannot run, or nothing."""
    name, context = plan.config.name, plan.backend.context_bytes + needs.weights.gaps
    if (needed := memory.vram(prefills)) > vram:
        sizes = f"{format_bytes(needed + context)} of VRAM, and {format_bytes(max(0, vram + context))} is free"
        return f"Even with its layers in RAM, {name} at {plan.length:,} tokens needs {sizes}."
    if (memory.prefill.is_offloaded or memory.decode.is_offloaded) and memory.pinned > ram:
        sizes = f"{format_bytes(memory.pinned)} of them in RAM, where {format_bytes(ram)} is free"
        return f"The weights of {name} take {format_bytes(needs.weights.total)}, so this GPU needs {sizes}."
    return ""


def packing_offer(plan: Plan, memory: MemoryPlan, settings: Settings, ram: int) -> str:
    """Where RAM cannot hold the rows that a GPU reads from it."""
    spec, left = parse_spec(settings.retriever), max(0, ram - memory.pinned)
    if spec.name != "native" or memory.context.ram <= left:
        return ""
    sizes = {each: len(plan.shape.layers) * plan.length * packed_row_bytes(plan.shape, each) for each in ("q8", "q4")}
    fitting = [
        f"With -r {spec._replace(packing=each)} they take {format_bytes(size)}."
        for each, size in sizes.items()
        if size <= left
    ]
    way_out = fitting[0] if fitting else "Lower --context, or use `stream`, which reads them from the disk."
    return f"K and V need {format_bytes(memory.context.ram)} of RAM, and {format_bytes(left)} is left. {way_out}"


class Fitting:
    """One model's use of the GPU. A CPU has one memory and nothing to move, so there it only sizes the prefill."""

    def __init__(self, plan: Plan, settings: Settings, prefills: bool, is_serving: bool = False) -> None:
        self._plan, self._settings, self._prefills, self._is_serving = plan, settings, prefills, is_serving
        self._backend, self._failures, self._withheld, self._announced = plan.backend, 0, 0, ""
        self._model: Model | None = None

    def load(self, loaded: Model | None, job: Job) -> Model:
        """Load the model, or take the one that is loaded. No context may be open, and free memory must be released."""
        plan = self._plan

        def place(weights: Footprint) -> Placement:
            self._measure(weights, -weights.gaps, 0)
            self._require_room()
            memory = self.memory
            if plan.config.folder is None:  # random weights are drawn a whole matrix at a time
                drawn = plan.config.text_config.vocab_size * plan.config.text_config.hidden_size * plan.dtype.itemsize
                memory = plan_memory(self.needs, self._vram - self._withheld - drawn, self._ram)
            return memory.prefill if self._prefills else memory.decode

        def load() -> Model:
            return load_model(
                plan.config, plan.identity, self._backend, job, place if self._backend.has_own_memory else None
            )

        try:
            self._model = model = loaded or self.retrying(load, job)
        except CannotPin as error:
            way_out = "Choose a smaller model or a file with fewer bits, or use --device cpu."
            raise KvtuiError(f"{error} {plan.config.name} does not fit the GPU, so it needs that. {way_out}") from error
        self._failures = 0  # from here on, what the weights take is measured
        self._measure(
            model.weights, model.weights.vram(model.offload.allocated), model.weights.pinned(model.offload.placement)
        )
        if self._backend.has_own_memory:
            if loaded:
                self._require_room()
            self._announce(job)
            if not self._is_serving and (offer := packing_offer(plan, self.memory, self._settings, self._ram)):
                job.notice(offer, warning=True)
        return model

    def _require_room(self) -> None:
        if problem := shortfall(self._plan, self.needs, self.memory, self._vram, self._ram, self._prefills):
            raise KvtuiError(f"{problem} {ways_out(self.needs, self._settings)}")

    def _measure(self, weights: Footprint, in_vram: int, pinned: int) -> None:
        """The memory that there is, with what the weights hold already."""
        backend, self._weights = self._backend, weights
        self._vram = backend.free_bytes() - backend.stranded_bytes() + in_vram
        self._ram = HOST.spare_bytes() + pinned + (weights.in_ram if self._model else 0)
        self._make_plan()

    def _make_plan(self) -> None:
        self.needs = needs_of(self._plan, self._weights, self._settings, self._is_serving)
        self._withheld = int(self._vram * _SHRINKING * (2**self._failures - 1))
        self.memory = plan_memory(self.needs, self._vram - self._withheld, self._ram)

    def for_prefill(self) -> tuple[int, int]:
        """Arrange the weights. Returns the most tokens of a chunk, and the room for K and V with the chunk's own."""
        token = token_bytes(self._plan.shape, self._plan.dtype)
        if self._backend.has_own_memory:
            self._arrange(self.memory.prefill)
            chunk, room = self.memory.chunk, self.memory.arena + self.memory.chunk * token
        else:
            chunk, room = self._backend.prefill_chunk, self._backend.spare_bytes()
        if self._settings.arena is None and self._backend.has_own_memory:
            return chunk, room
        room = min(room, self._settings.arena or room)
        while chunk > SMALLEST_CHUNK and 4 * chunk * token > room:
            chunk //= 2
        return chunk, room

    def for_answers(self, settings: Settings, job: Job, before_moving: Callable[[], None] = lambda: None) -> None:
        """Arrange the weights for this retriever."""
        if not self._backend.has_own_memory:
            return
        assert self._model is not None
        self._settings = settings
        self._make_plan()
        memory = self.memory
        if memory.decode_vram > self._vram or (memory.decode.is_offloaded and memory.pinned > self._ram):
            return  # the retriever's own refusal names what it lacks
        if memory.decode != self._model.offload.allocated:
            self._announce(job)
            before_moving()
            self._arrange(memory.decode)
        working = memory.decode_vram - self._weights.vram(memory.decode) - memory.context.vram
        self._backend.kept_bytes = working - self.needs.states + self._withheld
        self._backend.served_chunk = memory.served_chunk

    def _announce(self, job: Job) -> None:
        text = describe(self._plan, self._weights, self.memory.decode)
        if text and text != self._announced:
            job.notice(text, warning=self.memory.decode.streamed_layers > 0)
        self._announced = text

    def _arrange(self, placement: Placement) -> None:
        assert self._model is not None
        try:
            if placement != self._model.offload.allocated:
                self._model.offload.arrange(placement)
        except CannotPin as error:
            raise KvtuiError(
                f"{error} Weights must move there to make room. {ways_out(self.needs, self._settings)}"
            ) from error

    def give_way(self, job: Job) -> None:
        """A served request has run out of VRAM, and its client may try again. The next one gets a smaller plan."""
        self._failures = min(self._failures + 1, _RETRIES)
        try:
            self.retrying(lambda: self.for_answers(self._settings, job), job)
        except KvtuiError as error:
            job.notice(str(error), warning=True)
        else:
            job.notice(
                f"A request ran out of VRAM, so the plan now takes {format_bytes(self._withheld)} less.", warning=True
            )

    def retrying(self, work: Callable[[], Result], job: Job, adapt: Callable[[], None] = lambda: None) -> Result:
        """If the GPU runs out of memory, make a smaller plan, `adapt` to it, and run `work` again."""
        is_retry = False
        while True:
            try:
                if is_retry:
                    self._backend.release()
                    adapt()
                return work()
            except torch.OutOfMemoryError as error:
                if not hasattr(self, "needs"):  # there is no plan yet to make smaller
                    raise
                traceback.clear_frames(error.__traceback__)  # they hold the failed attempt's tensors
            is_retry = True
            self._failures += 1
            self._make_plan()
            if self._failures > _RETRIES or self.memory.pinned > self._ram:
                self._failures, plan = 0, self._plan
                raise KvtuiError(
                    f"The GPU ran out of memory for {plan.config.name} at {plan.length:,} tokens, even with a smaller "
                    f"plan. {ways_out(self.needs, self._settings)}"
                )
            job.notice(
                f"The GPU ran out of memory. Trying again with {format_bytes(self._withheld)} less.", warning=True
            )
