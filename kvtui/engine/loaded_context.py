"""A model with one context open: what every conversation, build and measurement starts from."""

import functools
from collections.abc import Callable

import numpy as np

from kvtui.backends.sketch import FIRST_KEYS
from kvtui.corpus.tokens import TokenisedText
from kvtui.engine.batch import BatchEntry
from kvtui.engine.decode import decode, run_alone
from kvtui.engine.drafts.lookup import ContextIndex
from kvtui.engine.grown import MIN_RETRIEVED_TOKENS, GrownContext
from kvtui.engine.layer_caches import Observer
from kvtui.engine.runner import ModelRunner
from kvtui.engine.sequence import Sequence, Snapshot
from kvtui.engine.synthetic import SyntheticContext
from kvtui.engine.thinking import ThinkingBudget
from kvtui.engine.verify import Rules, Sampled
from kvtui.engine.watching import WatchOptions
from kvtui.errors import KvtuiError
from kvtui.job import Job
from kvtui.kv.context import Context
from kvtui.kv.residency import KVResidency
from kvtui.messages import Settings
from kvtui.retrieval.contract import Retriever
from kvtui.retrieval.pool import RetrieverPool, with_retriever
from kvtui.units import counted

ONE_TOKEN = "one token a pass"


class LoadedContext:
    def __init__(self, runner: ModelRunner, context: Context, text: TokenisedText, has_text: bool = True) -> None:
        """Without `has_text`, the context is only the chat template's opening."""
        self.has_text = has_text
        self.runner, model = runner, runner.model
        self.model, self.context, self.text, self.template = model, context, text, model.config.template
        self.residency = KVResidency(context, model.device)
        self.pool = RetrieverPool(self.residency, model.identity)
        # A synthetic cache only has to be timed, so it may pass the model's window.
        self.window = 2**31 if isinstance(context, SyntheticContext) else model.window
        self._state = context.state()

    def new_sequence(self) -> Sequence:
        return self.runner.new_sequence(self.context.length, self._state, self.context.fingerprint)

    def watch_options(self, n: int, indices: bool = False) -> WatchOptions:
        opening = self.text.files[0].start if self.text.files else 0 if self.has_text else self.context.length
        return WatchOptions(n, indices, max(FIRST_KEYS, opening))

    def usable(self, settings: Settings) -> Settings:
        """The settings to run with. A short prompt gets `full`, as retrieval would read most of its keys anyway."""
        is_short = isinstance(self.context, GrownContext) and self.context.length < MIN_RETRIEVED_TOKENS
        return with_retriever(settings, "full") if is_short else settings

    def kernel_name(self, retriever: Retriever) -> str:
        runner, kernel = self.runner, retriever.info.kernel
        if runner.pass_tokens(retriever) == 1:
            kernel += f", {ONE_TOKEN}"
        if self.model.backend.graphs is not None:
            return f"{kernel}, {'one CUDA graph' if runner.captures(retriever) else 'no CUDA graph'}"
        if retriever.spec.name != "native":  # no other is ever compiled
            return kernel
        return f"{kernel}, {'one call a step' if runner.compiles(retriever) else 'layer by layer'}"

    @functools.cached_property
    def spelling(self) -> tuple[str, np.ndarray]:
        """The context's tokens as text, and where each of them ends in it."""
        return self.template.spelling(self.text.ids.tolist())

    @functools.cached_property
    def lookup_index(self) -> ContextIndex:
        return ContextIndex(self.text.ids)

    def room(self, live_tokens: int) -> int:
        """How many more tokens the model's window holds."""
        return self.window - self.context.length - live_tokens

    def require_room(self, live_tokens: int, prompt_tokens: int) -> None:
        if prompt_tokens >= (room := self.room(live_tokens)):
            way_out = (
                "Drop the oldest turns, start a new conversation" if live_tokens else "Prefill less with --context"
            )
            raise KvtuiError(
                f"This prompt takes {prompt_tokens:,} tokens, and the model's window of {self.model.window:,} has "
                f"{max(room, 0):,} left. {way_out}, or shorten it.",
                action="trim" if live_tokens else "",
            )

    def warn_if_short_of_room(self, live_tokens: int, prompt_tokens: int, max_new_tokens: int, job: Job) -> None:
        """Warn if the context window may cut the answer short."""
        if (room := self.room(live_tokens + prompt_tokens)) < max_new_tokens:
            way_out = "drop the oldest turns" if live_tokens else "shorten the prompt"
            job.notice(
                f"The model's window of {self.model.window:,} leaves {counted(room, 'token')} for this answer, "
                f"of the {max_new_tokens:,} allowed. For more, {way_out} or lower --context.",
                warning=True,
                action="trim" if live_tokens else "",
            )

    def thinking_budget(self, prompt: list[int], tokens: int) -> ThinkingBudget:
        return ThinkingBudget(self.template, prompt, tokens, self.model.config.text_config.vocab_size)

    def answer_alone(
        self,
        sequence: Sequence,
        prompt: list[int],
        retriever: Retriever,
        limit: int,
        job: Job,
        observe: Observer | None = None,
        thinking: ThinkingBudget | None = None,
    ) -> list[int]:
        """Empty the sequence, and answer this prompt in it. The token that ends the answer is included."""
        self.require_room(0, len(prompt))
        sequence.rewind(Snapshot())
        sequence.tokens += prompt
        return self.generate(BatchEntry(sequence, retriever, job, observe=observe), limit, thinking=thinking)

    def generate(
        self,
        entry: BatchEntry,
        limit: int,
        on_token: Callable[[int], object] = lambda count: None,
        thinking: ThinkingBudget | None = None,
    ) -> list[int]:
        """Answer the sequence's pending tokens outside the scheduler. `on_token` gets the count so far."""
        tokens: list[int] = []

        def add(sampled: Sampled) -> None:
            tokens.append(sampled.token)
            on_token(len(tokens))

        rules, job = Rules(self.template.end_tokens), entry.job
        steps = decode(lambda: (entry, limit), rules, self.window, add, lambda: job.stopped, thinking=thinking)
        run_alone(self.runner, steps)
        job.check()
        return tokens
